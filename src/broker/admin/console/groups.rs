//! Consumer groups with their lag, and share groups with their queues.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::join_all;
use futures::{StreamExt, stream};
use hyper::StatusCode;
use ringlane_common::security::acl::{Operation, Resource};
use ringlane_coordinator::MAX_ID_BYTES;
use ringlane_protocol::Offset;
use ringlane_protocol::messages::{EARLIEST, LATEST, ListedGroup, SharePartitionCounts};
use serde_json::{Value, json};

use super::members::{Member, members_of};
use super::{Answer, Console, exact, page_of, search};
use crate::admin::progress::{KnownBounds, Progress, is_share_group, progress_of};
use crate::http::{Request, Response};

const LISTED_MEMBERS: usize = 1000;
const DESCRIBED_AT_ONCE: usize = 8;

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
        let (lookups, is_wanted) = (self.lookups, search(request));
        let (mut groups, silent) = lookups
            .groups(lookups.image.live_brokers().map(|it| it.id))
            .await;
        groups.retain(|group| {
            let name = &group.group_id;
            is_share_group(group) == queues
                && is_wanted(name)
                && self.visitor.may(Operation::Describe, Resource::Group, name)
        });
        let (groups, mut place) = page_of(request, groups);
        place["silent_nodes"] = json!(silent);
        (groups, place)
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
        let read_topics = async |group: &ListedGroup| match &*group.group_state {
            "Empty" => Some(BTreeSet::new()),
            _ => {
                let (_, members) = members_of(self.lookups, &group.group_id).await?;
                Some(
                    members
                        .iter()
                        .flat_map(Member::read_topics)
                        .map(String::from)
                        .collect(),
                )
            }
        };
        let read: Vec<_> = stream::iter(&groups)
            .map(read_topics)
            .buffered(DESCRIBED_AT_ONCE)
            .collect()
            .await;
        let row = |(group, read): (ListedGroup, Option<BTreeSet<String>>)| {
            let mut rows = progress.remove(&group.group_id);
            rows.iter_mut()
                .for_each(|all| all.retain(|it| self.may_describe(&it.topic)));
            let uncommitted = rows.as_ref().zip(read).map(|(all, mut topics)| {
                topics.extend(all.iter().map(|it| it.topic.clone()));
                topics
                    .iter()
                    .filter(|it| self.may_describe(it))
                    .filter_map(|it| self.lookups.image.topic(it))
                    .map(|it| it.partitions.len())
                    .sum::<usize>()
                    .saturating_sub(all.len())
            });
            let lag = rows
                .filter(|all| !all.is_empty())
                .and_then(|all| all.iter().map(Progress::lag).sum::<Option<i64>>());
            json!({"name": group.group_id, "type": group.group_type, "state": group.group_state, "lag": lag, "uncommitted": uncommitted})
        };
        Ok(
            json!({"place": place, "rows": groups.into_iter().zip(read).map(row).collect::<Value>()}),
        )
    }

    /// It lists every partition of the topics that the group reads or has read, with or without a commit.
    pub(super) async fn group(&self, request: &Request) -> Answer {
        let name = self.named_group(request)?;
        let (mut committed, members) = futures::join!(
            self.lookups.committed_offsets([name.as_str()].into_iter()),
            members_of(self.lookups, &name)
        );
        let (committed, (state, members)) = committed
            .remove(&name)
            .zip(members)
            .ok_or_else(unanswered)?;
        let committed = BTreeMap::from_iter(
            committed
                .iter()
                .map(|(topic, partition, offset)| ((&**topic, *partition), *offset)),
        );
        let owners = BTreeMap::from_iter(members.iter().flat_map(|member| {
            member
                .partitions
                .iter()
                .map(move |it| ((&*it.0, it.1), member))
        }));
        let names = committed
            .keys()
            .map(|it| it.0)
            .chain(members.iter().flat_map(Member::read_topics));
        let topics = BTreeSet::from_iter(names)
            .into_iter()
            .filter(|it| self.may_describe(it))
            .filter_map(|it| self.lookups.image.topic(it));
        let (rows, place) = page_of(
            request,
            topics
                .flat_map(|topic| topic.partitions.iter().map(|it| (&*topic.name, it.index)))
                .collect(),
        );
        let bounds = |timestamp| {
            self.lookups
                .offsets(rows.iter().copied().collect(), timestamp)
        };
        let (starts, ends) = futures::join!(bounds(EARLIEST), bounds(LATEST));
        let row = |key @ &(topic, partition): &(&str, i32)| {
            let [start, end] =
                [&starts, &ends].map(|it| it.get(&(topic.into(), partition)).copied());
            let progress = committed.get(key).map(|&committed| Progress {
                topic: topic.into(),
                partition,
                committed,
                start,
                end,
            });
            json!({
                "topic": topic,
                "partition": partition,
                "owner": owners.get(key).map(|it| [&it.client_id, &it.id]),
                "committed": exact(committed.get(key).copied()),
                "records": start.zip(end).map(|(start, end)| end.0 - start.0),
                "end": exact(end),
                "lag": progress.and_then(|it| it.lag()),
            })
        };
        let member = |it: &Member| json!({"id": it.id, "instance_id": it.instance_id, "client_id": it.client_id, "host": it.host, "partitions": it.partitions.iter().filter(|it| self.may_describe(&it.0)).count()});
        Ok(
            json!({"place": place, "state": state, "member_count": members.len(), "members": Value::from_iter(members.iter().take(LISTED_MEMBERS).map(member)), "rows": rows.iter().map(row).collect::<Value>()}),
        )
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
