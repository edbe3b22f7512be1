//! Writing and reading records, and the quotas on both.

use super::*;
use crate::server::throttle::{self, Flow};
use ringlane_protocol::batch::BatchHeader;

const FIRST_INCREMENTAL_EPOCH: i32 = 1;

impl Guarded for ProduceRequest {
    /// Never refuses a request whole, since the handler knows what `acks` calls for.
    fn authorize(&mut self, access: &Access, _: i16) -> Ruling<ProduceResponse> {
        let batches = self
            .topic_data
            .iter()
            .flat_map(|topic| &topic.partition_data);
        let is_transactional = batches
            .filter_map(|partition| BatchHeader::parse(partition.records.as_ref()?).ok())
            .any(|header| header.is_transactional());
        let transaction = match &self.transactional_id {
            _ if !is_transactional => Ok(()),
            Some(id) => access.require(Write, TransactionalId, id),
            None => Err(ErrorCode::TRANSACTIONAL_ID_AUTHORIZATION_FAILED),
        };
        let refused = take_denied(
            &mut self.topic_data,
            |topic| {
                transaction
                    .and_then(|()| access.require_on_topic(Write, &topic.name, topic.topic_id))
            },
            |TopicProduceData {
                 name,
                 topic_id,
                 partition_data,
             },
             error_code| TopicProduceResponse {
                name,
                topic_id,
                partition_responses: each(partition_data, |data| {
                    with!(PartitionProduceResponse {
                        index: data.index,
                        error_code,
                        base_offset: -1
                    })
                }),
            },
        );
        append(refused, |response| &mut response.responses)
    }

    fn throttle(&mut self, exchange: &Exchange, image: &Image) -> Ruling<ProduceResponse> {
        let Some(meter) = throttle::meter(exchange, image, Flow::Produced) else {
            return pass();
        };
        let batches = self
            .topic_data
            .iter()
            .flat_map(|topic| &topic.partition_data);
        let bytes = batches
            .flat_map(|partition| &partition.records)
            .map(|records| records.len())
            .sum();
        let pause_ms = throttle::charge(&exchange.peer, &meter, Flow::Produced, bytes);
        pass::<Self::Response>()?.and(move |response, _| response.throttle_time_ms = pause_ms)
    }
}

fn unread(partition_index: i32, error_code: ErrorCode) -> PartitionData {
    with!(PartitionData {
        partition_index,
        error_code,
        high_watermark: -1
    })
}

impl Guarded for FetchRequest {
    /// A request need not name what its session reads, so the session checks each topic. What was
    /// revoked while the fetch waited is taken out here.
    fn authorize(&mut self, access: &Access, _: i16) -> Ruling<FetchResponse> {
        if self.replica_id.max(self.replica_state.replica_id) >= 0
            && access.require_on_cluster(ClusterAction).is_err()
        {
            let responses = each(
                std::mem::take(&mut self.topics),
                |FetchTopic {
                     topic,
                     topic_id,
                     partitions,
                 }| {
                    let partitions = each(partitions, |asked| {
                        unread(asked.partition, ErrorCode::TOPIC_AUTHORIZATION_FAILED)
                    });
                    FetchableTopicResponse {
                        topic,
                        topic_id,
                        partitions,
                    }
                },
            );
            return Err(with!(FetchResponse { responses }).into());
        }
        pass::<Self::Response>()?.and_censor(|response, access| {
            for topic in &mut response.responses {
                if topic.partitions.iter().any(|data| data.error_code.is_ok())
                    && let Err(code) = access.require_on_topic(Read, &topic.topic, topic.topic_id)
                {
                    topic
                        .partitions
                        .iter_mut()
                        .for_each(|data| *data = unread(data.partition_index, code));
                }
            }
        })
    }

    fn throttle(&mut self, exchange: &Exchange, image: &Image) -> Ruling<FetchResponse> {
        let Some(meter) = throttle::meter(exchange, image, Flow::Fetched) else {
            return pass();
        };
        if let throttle_time_ms @ 1.. = throttle::owed_on_arrival(&exchange.peer, &meter) {
            // This request does not advance its session, so the client must open another.
            let error_code = match self.session_epoch < FIRST_INCREMENTAL_EPOCH {
                true => ErrorCode::NONE,
                false => ErrorCode::FETCH_SESSION_ID_NOT_FOUND,
            };
            return Err(with!(FetchResponse {
                throttle_time_ms,
                error_code
            })
            .into());
        }
        self.max_bytes = self.max_bytes.min(meter.burst_bytes());
        pass::<Self::Response>()?.and(move |response, exchange| {
            let partitions = response
                .responses
                .iter()
                .flat_map(|topic| &topic.partitions);
            let bytes = partitions.map(|data| data.records.len()).sum();
            response.throttle_time_ms =
                throttle::charge(&exchange.peer, &meter, Flow::Fetched, bytes);
        })
    }
}

impl Guarded for ListOffsetsRequest {
    fn authorize(&mut self, access: &Access, _: i16) -> Ruling<ListOffsetsResponse> {
        sift(
            &mut self.topics,
            |topic| access.require(Describe, Topic, &topic.name),
            |ListOffsetsTopic { name, partitions }, error_code| ListOffsetsTopicResponse {
                name,
                partitions: each(partitions, |asked| {
                    with!(ListOffsetsPartitionResponse {
                        partition_index: asked.partition_index,
                        error_code
                    })
                }),
            },
            |response| &mut response.topics,
        )
    }
}

impl Guarded for OffsetForLeaderEpochRequest {
    fn authorize(&mut self, access: &Access, _: i16) -> Ruling<OffsetForLeaderEpochResponse> {
        if access.may_on_cluster(ClusterAction) {
            return pass();
        }
        sift(
            &mut self.topics,
            |topic| access.require(Describe, Topic, &topic.topic),
            |OffsetForLeaderTopic { topic, partitions }, error_code| OffsetForLeaderTopicResult {
                topic,
                partitions: each(partitions, |asked| {
                    with!(EpochEndOffset {
                        partition: asked.partition,
                        error_code
                    })
                }),
            },
            |response| &mut response.topics,
        )
    }
}
