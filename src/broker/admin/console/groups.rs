//! Consumer groups with their lag, and share groups with their queues.

use futures::future::join_all;
use hyper::StatusCode;
use ringlane_common::security::acl::{Operation, Resource};
use ringlane_coordinator::MAX_ID_BYTES;
use ringlane_protocol::Offset;
use ringlane_protocol::messages::{ListedGroup, SharePartitionCounts};
use serde_json::{Value, json};

use super::{Answer, Console, exact, page_of, search};
use crate::admin::http::{Request, Response};
use crate::admin::progress::{KnownBounds, Progress, is_share_group, progress_of};

fn unanswered() -> Response {
    Response::error(
        StatusCode::NOT_FOUND,
        "There is no such group, or its coordinator does not answer.",
    )
}

/// A total is null if any part of it is unknown.
fn totals<'a>(counts: impl Iterator<Item = &'a SharePartitionCounts> + Clone) -> Value {
    let total = |pick: fn(&SharePartitionCounts) -> i64| {
        counts
            .clone()
            .map(pick)
            .map(|it| (it >= 0).then_some(it))
            .sum::<Option<i64>>()
    };
    json!({
        "depth": total(|it| it.depth),
        "in_flight": total(|it| it.in_flight),
        "retrying": total(|it| it.retrying),
        "dying": total(|it| it.dead_letters_waiting),
        "dead": total(|it| it.dead),
    })
}

impl Console<'_> {
    async fn listed(&self, request: &Request, queues: bool) -> (Vec<ListedGroup>, Value) {
        let (nodes, is_wanted) = (
            self.lookups.image.live_brokers().map(|it| it.id),
            search(request),
        );
        let mut groups = self.lookups.groups(nodes).await;
        groups.retain(|group| {
            let name = &group.group_id;
            is_share_group(group) == queues
                && is_wanted(name)
                && self.visitor.may(Operation::Describe, Resource::Group, name)
        });
        page_of(request, groups)
    }

    fn named_group(&self, request: &Request) -> Result<String, Response> {
        let name = request.parameter("name");
        self.visitor
            .require(Operation::Describe, Resource::Group, &name)?;
        (name.len() <= MAX_ID_BYTES)
            .then_some(name)
            .ok_or_else(unanswered)
    }

    pub(super) async fn groups(&self, request: &Request) -> Answer {
        let (groups, place) = self.listed(request, false).await;
        let mut progress = progress_of(
            self.lookups,
            groups.iter().map(|it| it.group_id.as_str()),
            &mut KnownBounds::new(),
        )
        .await;
        let row = |group: ListedGroup| {
            let lag = progress.remove(&group.group_id).and_then(|rows| {
                let visible = rows.iter().filter(|it| self.may_describe(&it.topic));
                visible.map(Progress::lag).sum::<Option<i64>>()
            });
            json!({"name": group.group_id, "type": group.group_type, "state": group.group_state, "lag": lag})
        };
        Ok(json!({"place": place, "rows": groups.into_iter().map(row).collect::<Value>()}))
    }

    pub(super) async fn group(&self, request: &Request) -> Answer {
        let name = self.named_group(request)?;
        let mut progress = progress_of(
            self.lookups,
            [name.as_str()].into_iter(),
            &mut KnownBounds::new(),
        )
        .await;
        let mut rows = progress.remove(&name).ok_or_else(unanswered)?;
        rows.retain(|it| self.may_describe(&it.topic));
        let (rows, place) = page_of(request, rows);
        let row = |it: &Progress| {
            json!({
                "topic": it.topic,
                "partition": it.partition,
                "committed": exact(Some(it.committed)),
                "end": exact(it.end),
                "lag": it.lag(),
            })
        };
        Ok(json!({"place": place, "rows": rows.iter().map(row).collect::<Value>()}))
    }

    fn dead_letter_topic(&self, group: &str) -> Option<String> {
        let overrides = self.lookups.image.group_overrides.get(group)?;
        let topic = overrides.get(ringlane_protocol::dead_letter::NAME)?.trim();
        (!topic.is_empty() && self.may_describe(topic)).then(|| topic.into())
    }

    pub(super) async fn queues(&self, request: &Request) -> Answer {
        let (groups, place) = self.listed(request, true).await;
        let row = async |group: ListedGroup| {
            let counts = self.lookups.queues(&group.group_id).await.map(|topics| {
                let visible = topics.iter().filter(|it| self.may_describe(&it.topic_name));
                totals(visible.flat_map(|it| &it.partitions).map(|it| &it.counts))
            });
            json!({
                "dead_letter_topic": self.dead_letter_topic(&group.group_id),
                "name": group.group_id,
                "state": group.group_state,
                "counts": counts,
            })
        };
        Ok(json!({"place": place, "rows": join_all(groups.into_iter().map(row)).await}))
    }

    pub(super) async fn queue(&self, request: &Request) -> Answer {
        let topics = self
            .lookups
            .queues(&self.named_group(request)?)
            .await
            .ok_or_else(unanswered)?;
        let visible = topics.iter().filter(|it| self.may_describe(&it.topic_name));
        let queues = visible.flat_map(|topic| {
            topic
                .partitions
                .iter()
                .map(move |it| (&topic.topic_name, it))
        });
        let (queues, place) = page_of(request, queues.collect());
        let rows = queues.into_iter().map(|(topic, queue)| {
            json!({
                "topic": topic,
                "partition": queue.partition_index,
                "start": exact(Some(Offset(queue.start_offset))),
                "counts": totals([&queue.counts].into_iter()),
            })
        });
        Ok(json!({"place": place, "rows": rows.collect::<Value>()}))
    }
}
