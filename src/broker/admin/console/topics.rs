//! Topics and their partitions.

use std::sync::Arc;

use hyper::StatusCode;
use ringlane_common::security::acl::{Operation, Resource};
use ringlane_metadata::{Partition, Topic, is_internal};
use ringlane_protocol::messages::{EARLIEST, LATEST};
use serde_json::{Value, json};

use super::{Answer, Console, exact, page_of, search};
use crate::admin::http::{Request, Response};

pub(super) fn health<'a>(partitions: impl Iterator<Item = &'a Arc<Partition>>) -> Value {
    let (mut count, mut leaderless, mut under_replicated) = (0, 0, 0);
    for partition in partitions {
        count += 1;
        leaderless += usize::from(partition.leader.is_none());
        under_replicated += usize::from(partition.isr.len() < partition.replication_factor());
    }
    json!({"partitions": count, "leaderless": leaderless, "under_replicated": under_replicated})
}

impl Console<'_> {
    pub(super) fn may_describe(&self, topic: &str) -> bool {
        self.visitor
            .may(Operation::Describe, Resource::Topic, topic)
    }

    /// Rights come before existence, so that a refusal does not tell whether there is such a topic.
    pub(super) fn named_topic(
        &self,
        request: &Request,
        operation: Operation,
    ) -> Result<&Topic, Response> {
        let name = request.parameter("name");
        self.visitor.require(operation, Resource::Topic, &name)?;
        let topic = self.lookups.image.topic(&name);
        Ok(topic
            .ok_or_else(|| Response::error(StatusCode::NOT_FOUND, "There is no such topic."))?)
    }

    pub(super) fn topics(&self, request: &Request) -> Answer {
        let is_wanted = search(request);
        let mut topics: Vec<_> = self.lookups.image.topics().collect();
        topics.retain(|topic| is_wanted(&topic.name) && self.may_describe(&topic.name));
        topics.sort_by_key(|topic| is_internal(&topic.name));
        let (topics, place) = page_of(request, topics);
        let row = |topic: &Arc<Topic>| {
            json!({
                "name": *topic.name,
                "replicas": topic.partition(0).map(|it| it.replication_factor()),
                "is_compacted": topic.settings.cleanup_policy.compact,
                "health": health(topic.partitions.iter()),
            })
        };
        Ok(json!({"place": place, "rows": topics.into_iter().map(row).collect::<Value>()}))
    }

    pub(super) async fn topic(&self, request: &Request) -> Answer {
        let topic = self.named_topic(request, Operation::Describe)?;
        let (partitions, place) = page_of(request, topic.partitions.iter().collect());
        let named = || {
            partitions
                .iter()
                .map(|it| (&*topic.name, it.index))
                .collect()
        };
        let (starts, ends) = futures::join!(
            self.lookups.offsets(named(), EARLIEST),
            self.lookups.offsets(named(), LATEST)
        );
        let row = |partition: &&Arc<Partition>| {
            let key = (topic.name.to_string(), partition.index);
            json!({
                "partition": partition.index,
                "leader": partition.leader,
                "replicas": Vec::from_iter(partition.nodes()),
                "in_sync": partition.isr,
                "start": exact(starts.get(&key).copied()),
                "end": exact(ends.get(&key).copied()),
            })
        };
        let may_see_settings =
            self.visitor
                .may(Operation::DescribeConfigs, Resource::Topic, &topic.name);
        let settings: Vec<_> = topic
            .overrides
            .iter()
            .filter(|_| may_see_settings)
            .collect();
        Ok(
            json!({"place": place, "settings": settings, "rows": partitions.iter().map(row).collect::<Value>()}),
        )
    }
}
