//! Asks the cluster's nodes about groups and offsets, as a client would, but with no regard to ACLs.
//!
//! What a node does not tell in time is left out.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::future::{join, join_all};

use crate::shard::{Message, call_through};
use ringlane_coordinator::partition_for;
use ringlane_metadata::{GROUPS_TOPIC, Image, Partition};
use ringlane_protocol::Request;
use ringlane_protocol::messages::*;
use ringlane_runtime::Sender;

const TIMEOUT: Duration = Duration::from_millis(1500);

/// By topic and partition.
pub(super) type Offsets = BTreeMap<(String, i32), i64>;

/// The start and end of each partition that has been asked about.
pub(super) type KnownBounds = BTreeMap<(String, i32), (Option<i64>, Option<i64>)>;

#[derive(Clone, Copy)]
pub(super) struct Survey<'a> {
    pub shard: &'a Sender<Message>,
    pub image: &'a Image,
}

/// Where a consumer group stands in one partition.
pub(super) struct Progress {
    pub topic: String,
    pub partition: i32,
    pub committed: i64,
    pub start: Option<i64>,
    pub end: Option<i64>,
}

impl Progress {
    pub fn lag(&self) -> Option<i64> {
        Some(lag(self.committed, self.start?, self.end?))
    }
}

pub(super) fn is_queue(group: &ListedGroup) -> bool {
    group.group_type.eq_ignore_ascii_case("share")
}

impl Survey<'_> {
    pub async fn call<R: Request>(
        self,
        node: i32,
        version: i16,
        request: R,
    ) -> Option<R::Response> {
        call_through(
            |message| self.shard.send(message),
            node,
            version,
            &request,
            TIMEOUT,
        )
        .await
    }

    pub fn home_of(&self, group: &str) -> Option<&Partition> {
        let topic = self.image.topic(GROUPS_TOPIC)?;
        Some(topic.partition(partition_for(group, topic.partitions.len() as i32))?)
    }

    /// The groups that these nodes coordinate, in order of name.
    pub async fn groups(self, nodes: impl Iterator<Item = i32>) -> Vec<ListedGroup> {
        let lists =
            join_all(nodes.map(|node| self.call(node, 5, ListGroupsRequest::default()))).await;
        let mut groups: Vec<_> = lists
            .into_iter()
            .flatten()
            .flat_map(|it| it.groups)
            .collect();
        groups.sort_unstable_by(|one, other| one.group_id.cmp(&other.group_id));
        groups
    }

    pub async fn offsets(self, partitions: BTreeSet<(&str, i32)>, timestamp: i64) -> Offsets {
        let mut by_leader = BTreeMap::<i32, Vec<ListOffsetsTopic>>::new();
        for (name, partition_index) in partitions {
            let Some(placed) = self
                .image
                .topic(name)
                .and_then(|it| it.partition(partition_index))
            else {
                continue;
            };
            let topics = by_leader.entry(placed.leader).or_default();
            let mut topic = topics.pop_if(|it| it.name == name).unwrap_or_default();
            name.clone_into(&mut topic.name);
            topic.partitions.push(ListOffsetsPartition {
                partition_index,
                timestamp,
                ..Default::default()
            });
            topics.push(topic);
        }
        let ask = |(leader, topics)| {
            self.call(
                leader,
                7,
                ListOffsetsRequest {
                    replica_id: -1,
                    topics,
                    ..Default::default()
                },
            )
        };
        let mut offsets = Offsets::new();
        for topic in join_all(by_leader.into_iter().map(ask))
            .await
            .into_iter()
            .flatten()
            .flat_map(|it| it.topics)
        {
            let found = topic.partitions.iter().filter(|it| it.error_code.is_ok());
            offsets.extend(found.map(|it| ((topic.name.clone(), it.partition_index), it.offset)));
        }
        offsets
    }

    /// Of consumer groups, by name.
    pub async fn progress(
        self,
        groups: impl Iterator<Item = &str>,
    ) -> BTreeMap<String, Vec<Progress>> {
        self.progress_with(groups, &mut KnownBounds::new()).await
    }

    /// Asks no leader about a partition that is in `bounds`, and adds the others.
    pub async fn progress_with(
        self,
        groups: impl Iterator<Item = &str>,
        bounds: &mut KnownBounds,
    ) -> BTreeMap<String, Vec<Progress>> {
        let mut by_node = BTreeMap::<i32, Vec<_>>::new();
        for (group, home) in groups.filter_map(|group| Some((group, self.home_of(group)?))) {
            let asked = OffsetFetchRequestGroup {
                group_id: group.into(),
                topics: None,
                ..Default::default()
            };
            by_node.entry(home.leader).or_default().push(asked);
        }
        let ask = |(node, groups)| {
            self.call(
                node,
                8,
                OffsetFetchRequest {
                    groups,
                    ..Default::default()
                },
            )
        };
        let answers = join_all(by_node.into_iter().map(ask))
            .await
            .into_iter()
            .flatten();
        let mut all = BTreeMap::<_, Vec<_>>::new();
        for group in answers
            .flat_map(|it| it.groups)
            .filter(|it| it.error_code.is_ok())
        {
            let rows = all.entry(group.group_id).or_default();
            for topic in group.topics {
                rows.extend(
                    topic
                        .partitions
                        .iter()
                        .filter(|it| it.committed_offset >= 0)
                        .map(|it| Progress {
                            topic: topic.name.clone(),
                            partition: it.partition_index,
                            committed: it.committed_offset,
                            start: None,
                            end: None,
                        }),
                );
            }
        }
        let partitions = all
            .values()
            .flatten()
            .filter(|it| !bounds.contains_key(&(it.topic.clone(), it.partition)))
            .map(|it| (it.topic.as_str(), it.partition));
        let at = |timestamp| self.offsets(partitions.clone().collect(), timestamp);
        let (starts, ends) = join(at(EARLIEST), at(LATEST)).await;
        for row in all.values_mut().flatten() {
            let key = (row.topic.clone(), row.partition);
            let told = (starts.get(&key).copied(), ends.get(&key).copied());
            (row.start, row.end) = *bounds.entry(key).or_insert(told);
        }
        all
    }

    /// Of one share group.
    pub async fn queues(self, group: &str) -> Option<Vec<DescribeShareGroupOffsetsResponseTopic>> {
        let groups = vec![DescribeShareGroupOffsetsRequestGroup {
            group_id: group.into(),
            topics: None,
        }];
        let node = self.home_of(group)?.leader;
        let described = self
            .call(node, 1, DescribeShareGroupOffsetsRequest { groups })
            .await?
            .groups
            .pop()?;
        described.error_code.is_ok().then_some(described.topics)
    }
}
