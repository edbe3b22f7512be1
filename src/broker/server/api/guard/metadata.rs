//! Finding topics and coordinators. A topic that may not be described is in no listing.

use std::collections::BTreeSet;

use super::*;

impl Guarded for MetadataRequest {
    fn authorize(&mut self, access: &Access, version: i16) -> Ruling<MetadataResponse> {
        let creates =
            self.allow_auto_topic_creation && access.image.settings.auto_create_topics_enable;
        let check = |asked: &MetadataRequestTopic| {
            let name = asked.name.as_deref().unwrap_or_default();
            access.require_on_topic(Describe, name, asked.topic_id)?;
            let is_new = creates && asked.topic_id.is_nil() && access.image.topic(name).is_none();
            match is_new && !access.may_on_cluster(Create) {
                true => access.require(Create, Topic, name),
                false => Ok(()),
            }
        };
        let refuse = |MetadataRequestTopic { topic_id, name }, error_code| {
            with!(MetadataResponseTopic {
                error_code,
                name: name.filter(|_| topic_id.is_nil()),
                topic_id
            })
        };
        let refused = self
            .topics
            .as_mut()
            .map(|topics| take_denied(topics, check, refuse))
            .unwrap_or_default();
        // In version 0, the handler takes a list that has been emptied for all topics.
        let is_emptied =
            version == 0 && !refused.is_empty() && self.topics.iter().all(Vec::is_empty);
        pass::<Self::Response>()?.and_censor(move |response, access| {
            response.topics.retain_mut(|topic| {
                let name = topic.name.as_deref().unwrap_or_default();
                access.narrow(&mut topic.topic_authorized_operations, Topic, name);
                !is_emptied && access.may(Describe, Topic, name)
            });
            response.topics.extend(refused);
            access.narrow_on_cluster(&mut response.cluster_authorized_operations);
        })
    }
}

impl Guarded for DescribeTopicPartitionsRequest {
    /// The handler is given the names that it may show, since its cursor would name any other.
    fn authorize(&mut self, access: &Access, _: i16) -> Ruling<Self::Response> {
        let first = self.cursor.clone().unwrap_or_default().topic_name;
        let named: BTreeSet<_> = self.topics.iter().map(|topic| topic.name.clone()).collect();
        if self.cursor.is_some() && !named.is_empty() && !named.contains(&first) {
            // The handler refuses this without looking at a topic.
            return pass();
        }
        let mut names: Vec<String> = named.range(first.clone()..).cloned().collect();
        let refused = take_denied(
            &mut names,
            |name| access.require(Describe, Topic, name),
            |name, error_code| {
                with!(DescribeTopicPartitionsResponseTopic {
                    error_code,
                    name: Some(name)
                })
            },
        );
        if named.is_empty() {
            let visible = access
                .image
                .topics_from(&first)
                .filter(|topic| access.may(Describe, Topic, &topic.name));
            // One more than fits in a page, for the next cursor to name.
            let enough = access.image.settings.max_request_partition_size_limit as usize + 2;
            names = visible
                .take(enough)
                .map(|topic| topic.name.to_string())
                .collect();
        }
        if names.is_empty() {
            return Err(with!(DescribeTopicPartitionsResponse { topics: refused }).into());
        }
        self.cursor.take_if(|_| names[0] != first);
        self.topics = names
            .into_iter()
            .map(|name| TopicRequest { name })
            .collect();
        pass::<Self::Response>()?.and_censor(|response, access| {
            for topic in &mut response.topics {
                let name = topic.name.as_deref().unwrap_or_default();
                access.narrow(&mut topic.topic_authorized_operations, Topic, name);
            }
            response.topics.extend(refused);
        })
    }
}

impl Guarded for FindCoordinatorRequest {
    fn authorize(&mut self, access: &Access, version: i16) -> Ruling<FindCoordinatorResponse> {
        let check = |key: &String| match self.key_type {
            GROUP_KEY => access.require(Describe, Group, key),
            TRANSACTION_KEY => access.require(Describe, TransactionalId, key),
            _ => access.require_on_cluster(ClusterAction),
        };
        if version < FIRST_WITH_MANY_KEYS {
            check(&self.key).map_err(|error_code| {
                with!(FindCoordinatorResponse {
                    error_code,
                    error_message: message(error_code),
                    node_id: -1,
                    port: -1
                })
            })?;
        } else if self.coordinator_keys.is_empty() {
            // The handler would create an internal topic even so.
            return Err(Box::default());
        }
        sift(
            &mut self.coordinator_keys,
            check,
            |key, error_code| {
                with!(Coordinator {
                    key,
                    error_code,
                    node_id: -1,
                    port: -1
                })
            },
            |response| &mut response.coordinators,
        )
    }
}
