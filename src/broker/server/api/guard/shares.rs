//! Share groups.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};

use uuid::Uuid;

use super::groups::{HIDDEN_TOPICS, require_to_subscribe, shows_hidden_topics};
use super::*;
use crate::server::throttle::{self, Flow};

const OPENING_EPOCH: i32 = 0;

/// The topics that a connection's share session has named, and whether each could be read then.
#[derive(Default)]
pub(in crate::server) struct SharedTopics(RefCell<BTreeMap<Uuid, bool>>);

impl Guarded for ShareGroupHeartbeatRequest {
    fn authorize(&mut self, access: &Access, _: i16) -> Ruling<ShareGroupHeartbeatResponse> {
        require_to_subscribe(access, &self.group_id, &self.subscribed_topic_names)
            .map_err(|error_code| with!(ShareGroupHeartbeatResponse { error_code }))?;
        pass()
    }
}

impl Guarded for ShareGroupDescribeRequest {
    fn authorize(&mut self, access: &Access, _: i16) -> Ruling<ShareGroupDescribeResponse> {
        sift::<Self::Response, _, _>(
            &mut self.group_ids,
            |group| access.require(Describe, Group, group),
            |group_id, error_code| {
                with!(DescribedShareGroup {
                    group_id,
                    error_code
                })
            },
            |response| &mut response.groups,
        )?
        .and_censor(|response, access| {
            for group in &mut response.groups {
                access.narrow(&mut group.authorized_operations, Group, &group.group_id);
                if group
                    .members
                    .iter()
                    .any(|member| shows_hidden_topics(access, &member.assignment))
                {
                    *group = with!(DescribedShareGroup {
                        group_id: group.group_id.clone(),
                        error_code: ErrorCode::TOPIC_AUTHORIZATION_FAILED,
                        error_message: Some(HIDDEN_TOPICS.into())
                    });
                }
            }
        })
    }
}

impl Guarded for ShareFetchRequest {
    /// A session goes on taking records from topics that later requests do not name. So when the
    /// right to one of them changes, the client is made to open another.
    fn authorize(&mut self, access: &Access, _: i16) -> Ruling<ShareFetchResponse> {
        let refuse = |error_code| with!(ShareFetchResponse { error_code });
        access
            .require(Read, Group, self.group_id.as_deref().unwrap_or_default())
            .map_err(refuse)?;
        let named = &mut *access.peer.shared_topics.0.borrow_mut();
        named.retain(|&id, _| {
            self.share_session_epoch != OPENING_EPOCH && access.image.topic_by_id(id).is_some()
        });
        if self.share_session_epoch > OPENING_EPOCH
            && named
                .iter()
                .any(|(&id, &could)| access.may_on_id(Read, id) != could)
        {
            return Err(refuse(ErrorCode::SHARE_SESSION_NOT_FOUND).into());
        }
        let check = |topic: &ShareFetchTopic| {
            let response = access.require_on_id(Read, topic.topic_id);
            // The session keeps an unknown topic, whose records are checked if any come.
            if response == Err(ErrorCode::UNKNOWN_TOPIC_ID) {
                return Ok(());
            }
            named.insert(topic.topic_id, response.is_ok());
            response
        };
        let refused = take_denied(&mut self.topics, check, |topic, error_code| {
            ShareFetchableTopicResponse {
                topic_id: topic.topic_id,
                partitions: each(topic.partitions, |asked| {
                    let acknowledge_error_code = if asked.acknowledgement_batches.is_empty() {
                        ErrorCode::NONE
                    } else {
                        error_code
                    };
                    with!(ShareFetchPartitionData {
                        partition_index: asked.partition_index,
                        error_code,
                        acknowledge_error_code
                    })
                }),
            }
        });
        if !refused.is_empty() {
            self.max_wait_ms = 0;
        }
        pass::<Self::Response>()?.and_censor(|response, access| {
            for topic in &mut response.responses {
                if topic.partitions.iter().any(|data| !data.records.is_empty()) {
                    let response = access.require_on_id(Read, topic.topic_id);
                    // As readable, so that the next request finds that this has changed.
                    access
                        .peer
                        .shared_topics
                        .0
                        .borrow_mut()
                        .insert(topic.topic_id, true);
                    for (data, code) in topic
                        .partitions
                        .iter_mut()
                        .filter_map(|data| Some((data, response.err()?)))
                    {
                        (data.error_code, data.records, data.acquired_records) =
                            (code, Default::default(), Vec::new());
                    }
                }
            }
            response.responses.extend(refused);
        })
    }

    fn throttle(&mut self, exchange: &Exchange, image: &Image) -> Ruling<ShareFetchResponse> {
        let Some(meter) = throttle::meter(exchange, image, Flow::Fetched) else {
            return pass();
        };
        if throttle::owed_on_arrival(&exchange.peer, &meter) > 0 {
            self.max_records = 0;
        }
        self.max_bytes = self.max_bytes.min(meter.burst_bytes());
        pass::<Self::Response>()?.and(move |response, exchange| {
            let bytes = |topic: &ShareFetchableTopicResponse| {
                topic
                    .partitions
                    .iter()
                    .map(|data| data.records.len())
                    .sum::<usize>()
            };
            let bytes = response.responses.iter().map(bytes).sum();
            response.throttle_time_ms =
                throttle::charge(&exchange.peer, &meter, Flow::Fetched, bytes);
        })
    }
}

impl Guarded for ShareAcknowledgeRequest {
    /// The handler runs even if every topic is denied, since the session's epoch must advance.
    fn authorize(&mut self, access: &Access, _: i16) -> Ruling<ShareAcknowledgeResponse> {
        (access.require(Read, Group, self.group_id.as_deref().unwrap_or_default()))
            .map_err(|error_code| with!(ShareAcknowledgeResponse { error_code }))?;
        let refused = take_denied(
            &mut self.topics,
            |topic| access.require_on_id(Read, topic.topic_id),
            |topic, error_code| ShareAcknowledgeTopicResponse {
                topic_id: topic.topic_id,
                partitions: each(topic.partitions, |asked| {
                    with!(ShareAcknowledgePartitionData {
                        partition_index: asked.partition_index,
                        error_code
                    })
                }),
            },
        );
        append(refused, |response| &mut response.responses)
    }
}

impl Guarded for DescribeShareGroupOffsetsRequest {
    fn authorize(&mut self, access: &Access, _: i16) -> Ruling<Self::Response> {
        let amendments = sift::<Self::Response, _, _>(
            &mut self.groups,
            |group| access.require(Describe, Group, &group.group_id),
            |group, error_code| {
                with!(DescribeShareGroupOffsetsResponseGroup {
                    group_id: group.group_id,
                    error_code
                })
            },
            |response| &mut response.groups,
        )?;
        let refuse = |topic: DescribeShareGroupOffsetsRequestTopic, error_code| {
            let partitions = each(topic.partitions, |partition_index| {
                with!(DescribeShareGroupOffsetsResponsePartition {
                    partition_index,
                    start_offset: -1,
                    error_code
                })
            });
            with!(DescribeShareGroupOffsetsResponseTopic {
                topic_name: topic.topic_name,
                partitions
            })
        };
        let mut refused = HashMap::<String, Vec<_>>::new();
        for group in &mut self.groups {
            if let Some(topics) = &mut group.topics {
                let denied = take_denied(
                    topics,
                    |topic| access.require(Describe, Topic, &topic.topic_name),
                    refuse,
                );
                refused
                    .entry(group.group_id.clone())
                    .or_default()
                    .extend(denied);
            }
        }
        amendments.and_censor(move |response, access| {
            for group in &mut response.groups {
                group
                    .topics
                    .retain(|topic| access.may(Describe, Topic, &topic.topic_name));
                group
                    .topics
                    .extend(refused.remove(&group.group_id).unwrap_or_default());
            }
        })
    }
}

impl Guarded for AlterShareGroupOffsetsRequest {
    fn authorize(&mut self, access: &Access, _: i16) -> Ruling<AlterShareGroupOffsetsResponse> {
        access
            .require(Read, Group, &self.group_id)
            .map_err(|error_code| with!(AlterShareGroupOffsetsResponse { error_code }))?;
        sift(
            &mut self.topics,
            |topic| access.require(Read, Topic, &topic.topic_name),
            |topic, error_code| {
                let partitions = each(topic.partitions, |asked| {
                    with!(AlterShareGroupOffsetsResponsePartition {
                        partition_index: asked.partition_index,
                        error_code
                    })
                });
                with!(AlterShareGroupOffsetsResponseTopic {
                    topic_name: topic.topic_name,
                    partitions
                })
            },
            |response| &mut response.responses,
        )
    }
}

impl Guarded for DeleteShareGroupOffsetsRequest {
    fn authorize(&mut self, access: &Access, _: i16) -> Ruling<DeleteShareGroupOffsetsResponse> {
        access
            .require(Delete, Group, &self.group_id)
            .map_err(|error_code| with!(DeleteShareGroupOffsetsResponse { error_code }))?;
        sift(
            &mut self.topics,
            |topic| access.require(Read, Topic, &topic.topic_name),
            |topic, error_code| {
                with!(DeleteShareGroupOffsetsResponseTopic {
                    topic_name: topic.topic_name,
                    error_code
                })
            },
            |response| &mut response.responses,
        )
    }
}

// A client that makes one of these is disconnected before it gets this far.
needs! {
    ReadShareStateRequest => ReadShareStateResponse: ClusterAction on Cluster;
    WriteShareStateRequest => WriteShareStateResponse: ClusterAction on Cluster;
}

impl Guarded for InspectQueuesRequest {
    fn authorize(&mut self, access: &Access, _: i16) -> Ruling<InspectQueuesResponse> {
        access
            .require_on_cluster(ClusterAction)
            .map_err(|_| InspectQueuesResponse::default())?;
        pass()
    }
}
