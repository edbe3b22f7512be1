//! Producer ids and transactions.

use super::*;
use crate::server::api::transactions::FIRST_FOR_BROKERS;
use ringlane_metadata::is_internal;

needs! {
    EndTxnRequest => EndTxnResponse: Write on TransactionalId transactional_id;
}

impl Guarded for InitProducerIdRequest {
    fn authorize(&mut self, access: &Access, _: i16) -> Ruling<InitProducerIdResponse> {
        let is_open = access.image.settings.allow_everyone_if_no_acl_found;
        let response = match &self.transactional_id {
            Some(id) => access.require(Write, TransactionalId, id),
            None if access
                .image
                .acls
                .allow_somewhere(&access.principal, Write, Topic, is_open) =>
            {
                Ok(())
            }
            None => access.require_on_cluster(IdempotentWrite),
        };
        response.map_err(|error_code| {
            with!(InitProducerIdResponse {
                error_code,
                producer_epoch: -1
            })
        })?;
        pass()
    }
}

impl Guarded for AddPartitionsToTxnRequest {
    /// Partitions are added all together, or not at all.
    fn authorize(&mut self, access: &Access, version: i16) -> Ruling<AddPartitionsToTxnResponse> {
        if version >= FIRST_FOR_BROKERS {
            access
                .require_on_cluster(ClusterAction)
                .map_err(|error_code| with!(AddPartitionsToTxnResponse { error_code }))?;
            return pass();
        }
        let transaction =
            access.require(Write, TransactionalId, &self.v3_and_below_transactional_id);
        let check = |topic: &AddPartitionsToTxnTopic| {
            transaction.and_then(|()| match is_internal(&topic.name) {
                true => Err(ErrorCode::TOPIC_AUTHORIZATION_FAILED),
                false => access.require(Write, Topic, &topic.name),
            })
        };
        let verdicts: Vec<_> = self.v3_and_below_topics.iter().map(check).collect();
        if transaction.is_ok() && verdicts.iter().all(Result::is_ok) {
            return pass();
        }
        let refuse = |(topic, response): (AddPartitionsToTxnTopic, Result<(), ErrorCode>)| {
            AddPartitionsToTxnTopicResult {
                name: topic.name,
                results_by_partition: each(topic.partitions, |partition_index| {
                    AddPartitionsToTxnPartitionResult {
                        partition_index,
                        partition_error_code: response
                            .err()
                            .unwrap_or(ErrorCode::OPERATION_NOT_ATTEMPTED),
                    }
                }),
            }
        };
        let topics = self.v3_and_below_topics.drain(..).zip(verdicts);
        Err(with!(AddPartitionsToTxnResponse {
            results_by_topic_v3_and_below: topics.map(refuse).collect()
        })
        .into())
    }
}

fn require_to_commit(
    access: &Access,
    transactional_id: &str,
    group: &str,
) -> Result<(), ErrorCode> {
    access.require(Write, TransactionalId, transactional_id)?;
    access.require(Read, Group, group)
}

impl Guarded for AddOffsetsToTxnRequest {
    fn authorize(&mut self, access: &Access, _: i16) -> Ruling<AddOffsetsToTxnResponse> {
        require_to_commit(access, &self.transactional_id, &self.group_id)
            .map_err(|error_code| with!(AddOffsetsToTxnResponse { error_code }))?;
        pass()
    }
}

impl Guarded for TxnOffsetCommitRequest {
    fn authorize(&mut self, access: &Access, _: i16) -> Ruling<TxnOffsetCommitResponse> {
        let whole = require_to_commit(access, &self.transactional_id, &self.group_id);
        if self.topics.is_empty() {
            whole.map_err(|_| TxnOffsetCommitResponse::default())?;
        }
        sift(
            &mut self.topics,
            |topic| whole.and_then(|()| access.require_on_topic(Read, &topic.name, topic.topic_id)),
            |TxnOffsetCommitRequestTopic {
                 name,
                 topic_id,
                 partitions,
             },
             error_code| TxnOffsetCommitResponseTopic {
                name,
                topic_id,
                partitions: each(partitions, |asked| TxnOffsetCommitResponsePartition {
                    partition_index: asked.partition_index,
                    error_code,
                }),
            },
            |response| &mut response.topics,
        )
    }
}

impl Guarded for WriteTxnMarkersRequest {
    fn authorize(&mut self, access: &Access, _: i16) -> Ruling<WriteTxnMarkersResponse> {
        if access.may_on_cluster(Alter) {
            return pass();
        }
        access
            .require_on_cluster(ClusterAction)
            .map_err(|error_code| {
                let refuse = |topic: WritableTxnMarkerTopic| WritableTxnMarkerTopicResult {
                    name: topic.name,
                    partitions: each(topic.partition_indexes, |partition_index| {
                        WritableTxnMarkerPartitionResult {
                            partition_index,
                            error_code,
                        }
                    }),
                };
                WriteTxnMarkersResponse {
                    markers: each(std::mem::take(&mut self.markers), |marker| {
                        WritableTxnMarkerResult {
                            producer_id: marker.producer_id,
                            topics: each(marker.topics, refuse),
                        }
                    }),
                }
            })?;
        pass()
    }
}

impl Guarded for DescribeProducersRequest {
    fn authorize(&mut self, access: &Access, _: i16) -> Ruling<DescribeProducersResponse> {
        sift(
            &mut self.topics,
            |topic| access.require(Read, Topic, &topic.name),
            |topic, error_code| TopicResponse {
                name: topic.name,
                partitions: each(topic.partition_indexes, |partition_index| {
                    with!(PartitionResponse {
                        partition_index,
                        error_code
                    })
                }),
            },
            |response| &mut response.topics,
        )
    }
}

impl Guarded for DescribeTransactionsRequest {
    fn authorize(&mut self, access: &Access, _: i16) -> Ruling<DescribeTransactionsResponse> {
        sift::<Self::Response, _, _>(
            &mut self.transactional_ids,
            |id| access.require(Describe, TransactionalId, id),
            |transactional_id, error_code| {
                with!(TransactionState {
                    transactional_id,
                    error_code
                })
            },
            |response| &mut response.transaction_states,
        )?
        .and_censor(|response, access| {
            for state in &mut response.transaction_states {
                state
                    .topics
                    .retain(|topic| access.may(Describe, Topic, &topic.topic));
            }
        })
    }
}

impl Guarded for ListTransactionsRequest {
    fn authorize(&mut self, _: &Access, _: i16) -> Ruling<ListTransactionsResponse> {
        pass::<Self::Response>()?.and_censor(|response, access| {
            (response.transaction_states)
                .retain(|state| access.may(Describe, TransactionalId, &state.transactional_id))
        })
    }
}
