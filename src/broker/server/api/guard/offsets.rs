//! A consumer group's committed offsets.

use std::collections::HashMap;

use super::*;

const FIRST_WITH_GROUP_ERROR: i16 = 2;
const FIRST_WITH_MANY_GROUPS: i16 = 8;

impl Guarded for OffsetCommitRequest {
    fn authorize(&mut self, access: &Access, _: i16) -> Ruling<OffsetCommitResponse> {
        let group = access.require(Read, Group, &self.group_id);
        if self.topics.is_empty() {
            group.map_err(|_| OffsetCommitResponse::default())?;
        }
        sift(
            &mut self.topics,
            |topic| group.and_then(|()| access.require_on_topic(Read, &topic.name, topic.topic_id)),
            |OffsetCommitRequestTopic {
                 name,
                 topic_id,
                 partitions,
             },
             error_code| OffsetCommitResponseTopic {
                name,
                topic_id,
                partitions: each(partitions, |asked| OffsetCommitResponsePartition {
                    partition_index: asked.partition_index,
                    error_code,
                }),
            },
            |response| &mut response.topics,
        )
    }
}

impl Guarded for OffsetDeleteRequest {
    fn authorize(&mut self, access: &Access, _: i16) -> Ruling<OffsetDeleteResponse> {
        access
            .require(Delete, Group, &self.group_id)
            .map_err(|error_code| with!(OffsetDeleteResponse { error_code }))?;
        let refused = take_denied(
            &mut self.topics,
            |topic| access.require(Read, Topic, &topic.name),
            |OffsetDeleteRequestTopic { name, partitions }, error_code| OffsetDeleteResponseTopic {
                name,
                partitions: each(partitions, |asked| OffsetDeleteResponsePartition {
                    partition_index: asked.partition_index,
                    error_code,
                }),
            },
        );
        append(refused, |response| &mut response.topics)
    }
}

impl Guarded for OffsetFetchRequest {
    fn authorize(&mut self, access: &Access, version: i16) -> Ruling<OffsetFetchResponse> {
        if version >= FIRST_WITH_MANY_GROUPS {
            return of_many_groups(&mut self.groups, access);
        }
        let group = access.require(Describe, Group, &self.group_id);
        if version >= FIRST_WITH_GROUP_ERROR {
            group.map_err(|error_code| with!(OffsetFetchResponse { error_code }))?;
        }
        let refused = take_denied(
            self.topics.as_mut().unwrap_or(&mut Vec::new()),
            |topic| group.and_then(|()| access.require(Describe, Topic, &topic.name)),
            |OffsetFetchRequestTopic {
                 name,
                 partition_indexes,
             },
             error_code| OffsetFetchResponseTopic {
                name,
                partitions: each(partition_indexes, |partition_index| {
                    with!(OffsetFetchResponsePartition {
                        partition_index,
                        committed_offset: -1,
                        error_code
                    })
                }),
            },
        );
        if group.is_err() {
            return Err(with!(OffsetFetchResponse { topics: refused }).into());
        }
        pass::<Self::Response>()?.and_censor(|response, access| {
            response
                .topics
                .retain(|topic| access.may(Describe, Topic, &topic.name));
            response.topics.extend(refused);
        })
    }
}

fn of_many_groups(
    groups: &mut Vec<OffsetFetchRequestGroup>,
    access: &Access,
) -> Ruling<OffsetFetchResponse> {
    let amendments = sift::<OffsetFetchResponse, _, _>(
        groups,
        |group| access.require(Describe, Group, &group.group_id),
        |group, error_code| {
            with!(OffsetFetchResponseGroup {
                group_id: group.group_id,
                error_code
            })
        },
        |response| &mut response.groups,
    )?;
    let mut refused = HashMap::<String, Vec<_>>::new();
    for group in groups {
        refused
            .entry(group.group_id.clone())
            .or_default()
            .extend(take_denied(
                group.topics.as_mut().unwrap_or(&mut Vec::new()),
                |topic| access.require_on_topic(Describe, &topic.name, topic.topic_id),
                |OffsetFetchRequestTopics {
                     name,
                     topic_id,
                     partition_indexes,
                 },
                 error_code| OffsetFetchResponseTopics {
                    name,
                    topic_id,
                    partitions: each(partition_indexes, |partition_index| {
                        with!(OffsetFetchResponsePartitions {
                            partition_index,
                            committed_offset: -1,
                            error_code
                        })
                    }),
                },
            ));
    }
    amendments.and_censor(move |response, access| {
        for group in response
            .groups
            .iter_mut()
            .filter(|group| group.error_code.is_ok())
        {
            // A topic without a name was asked for by its id, and has been checked.
            group
                .topics
                .retain(|topic| topic.name.is_empty() || access.may(Describe, Topic, &topic.name));
            group
                .topics
                .extend(refused.remove(&group.group_id).unwrap_or_default());
        }
    })
}
