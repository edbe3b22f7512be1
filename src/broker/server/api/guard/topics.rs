//! Creating, growing, trimming and deleting topics.

use super::*;

impl Guarded for CreateTopicsRequest {
    fn authorize(&mut self, access: &Access, _: i16) -> Ruling<CreateTopicsResponse> {
        let may_create_any = access.may_on_cluster(Create);
        sift::<Self::Response, _, _>(
            &mut self.topics,
            |topic| {
                if may_create_any {
                    Ok(())
                } else {
                    access.require(Create, Topic, &topic.name)
                }
            },
            |topic, error_code| {
                with!(CreatableTopicResult {
                    name: topic.name,
                    error_code,
                    error_message: message(error_code)
                })
            },
            |response| &mut response.topics,
        )?
        .and_censor(|response, access| {
            for topic in &mut response.topics {
                if topic.error_code.is_ok() && !access.may(DescribeConfigs, Topic, &topic.name) {
                    *topic = with!(CreatableTopicResult {
                        name: topic.name.clone(),
                        topic_id: topic.topic_id,
                        error_message: None,
                        topic_config_error_code: ErrorCode::TOPIC_AUTHORIZATION_FAILED
                    });
                }
            }
        })
    }
}

impl Guarded for CreatePartitionsRequest {
    fn authorize(&mut self, access: &Access, _: i16) -> Ruling<CreatePartitionsResponse> {
        sift(
            &mut self.topics,
            |topic| access.require(Alter, Topic, &topic.name),
            |topic, error_code| CreatePartitionsTopicResult {
                name: topic.name,
                error_code,
                error_message: message(error_code),
            },
            |response| &mut response.results,
        )
    }
}

impl Guarded for DeleteTopicsRequest {
    fn authorize(&mut self, access: &Access, _: i16) -> Ruling<DeleteTopicsResponse> {
        if access.may_on_cluster(Delete) {
            return pass();
        }
        let check = |name: &str, id| {
            access.require_on_topic(Delete, name, id).map_err(|code| {
                let is_seen_missing =
                    access.image.topic(name).is_none() && access.may(Describe, Topic, name);
                if id.is_nil() && is_seen_missing {
                    ErrorCode::UNKNOWN_TOPIC_OR_PARTITION
                } else {
                    code
                }
            })
        };
        let refuse = |DeleteTopicState { name, topic_id }, error_code| {
            let known = access
                .image
                .topic_by_id(topic_id)
                .filter(|_| access.may_on_id(Describe, topic_id));
            let name = name.or(known.map(|topic| topic.name.to_string()));
            with!(DeletableTopicResult {
                name,
                topic_id,
                error_code
            })
        };
        // Each version has only one of the two lists.
        if self.topics.is_empty() {
            return sift(
                &mut self.topic_names,
                |name| check(name, uuid::Uuid::nil()),
                |name, code| refuse(with!(DeleteTopicState { name: Some(name) }), code),
                |response| &mut response.responses,
            );
        }
        sift(
            &mut self.topics,
            |topic| check(topic.name.as_deref().unwrap_or_default(), topic.topic_id),
            refuse,
            |response| &mut response.responses,
        )
    }
}

impl Guarded for DeleteRecordsRequest {
    fn authorize(&mut self, access: &Access, _: i16) -> Ruling<DeleteRecordsResponse> {
        sift(
            &mut self.topics,
            |topic| access.require(Delete, Topic, &topic.name),
            |DeleteRecordsTopic { name, partitions }, error_code| DeleteRecordsTopicResult {
                name,
                partitions: each(partitions, |asked| DeleteRecordsPartitionResult {
                    partition_index: asked.partition_index,
                    low_watermark: -1,
                    error_code,
                }),
            },
            |response| &mut response.topics,
        )
    }
}
