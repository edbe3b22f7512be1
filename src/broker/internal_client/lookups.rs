//! Questions whose answers are spread over the cluster: each goes to the leaders or coordinators that the
//! image names. What a node does not tell in time is left out.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::future::join_all;
use ringlane_coordinator::partition_for;
use ringlane_metadata::{GROUPS_TOPIC, Image, Partition};
use ringlane_protocol::messages::*;
use ringlane_protocol::{NodeId, Offset};

use super::{InternalClient, InternalRequest};

const TIMEOUT: Duration = Duration::from_millis(1500);

/// By topic and partition.
pub type Offsets = BTreeMap<(String, i32), Offset>;

/// Each group's topics, partitions and offsets.
type Committed = BTreeMap<String, Vec<(String, i32, Offset)>>;

#[derive(Clone, Copy)]
pub struct Lookups<'a> {
    pub client: InternalClient<'a>,
    pub image: &'a Image,
}

impl Lookups<'_> {
    pub async fn call<R: InternalRequest>(self, node: NodeId, request: R) -> Option<R::Response> {
        self.client.call(node, &request, TIMEOUT).await
    }

    /// The partition of `__consumer_offsets` whose leader coordinates the group.
    pub fn coordinator_partition(&self, group: &str) -> Option<&Partition> {
        let topic = self.image.topic(GROUPS_TOPIC)?;
        Some(topic.partition(partition_for(group, topic.partitions.len() as i32))?)
    }

    /// The groups that these nodes coordinate, in order of name, and the nodes whose groups may be missing.
    pub async fn groups(
        self,
        nodes: impl Iterator<Item = NodeId>,
    ) -> (Vec<ListedGroup>, Vec<NodeId>) {
        let ask = async |node| (node, self.call(node, ListGroupsRequest::default()).await);
        let (mut groups, mut silent) = (Vec::new(), Vec::new());
        for (node, list) in join_all(nodes.map(ask)).await {
            if list.as_ref().is_none_or(|it| it.error_code.is_error()) {
                silent.push(node);
            }
            groups.extend(list.into_iter().flat_map(|it| it.groups));
        }
        groups.sort_unstable_by(|one, other| one.group_id.cmp(&other.group_id));
        (groups, silent)
    }

    pub async fn offsets(self, partitions: BTreeSet<(&str, i32)>, timestamp: i64) -> Offsets {
        let mut by_leader = BTreeMap::<NodeId, Vec<ListOffsetsTopic>>::new();
        for (name, partition_index) in partitions {
            let Some(leader) = self
                .image
                .topic(name)
                .and_then(|it| it.partition(partition_index))
                .and_then(|it| it.leader)
            else {
                continue;
            };
            let topics = by_leader.entry(leader).or_default();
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
            offsets.extend(
                found.map(|it| ((topic.name.clone(), it.partition_index), Offset(it.offset))),
            );
        }
        offsets
    }

    /// Each group's topics, partitions and committed offsets.
    pub async fn committed_offsets(self, groups: impl Iterator<Item = &str>) -> Committed {
        let mut by_node = BTreeMap::<NodeId, Vec<_>>::new();
        for (group, leader) in
            groups.filter_map(|group| Some((group, self.coordinator_partition(group)?.leader?)))
        {
            let asked = OffsetFetchRequestGroup {
                group_id: group.into(),
                topics: None,
                ..Default::default()
            };
            by_node.entry(leader).or_default().push(asked);
        }
        let ask = |(node, groups)| self.committed_offsets_on(node, groups);
        let answers = join_all(by_node.into_iter().map(ask)).await;
        answers.into_iter().flatten().collect()
    }

    /// A coordinator answers for as many groups as fit in a response, so this asks again for the rest.
    async fn committed_offsets_on(
        self,
        node: NodeId,
        mut groups: Vec<OffsetFetchRequestGroup>,
    ) -> Committed {
        let mut all = Committed::new();
        while !groups.is_empty() {
            let request = OffsetFetchRequest {
                groups: groups.clone(),
                ..Default::default()
            };
            let answers = self.call(node, request).await.into_iter();
            let answers = answers.flat_map(|it| it.groups);
            for group in answers.filter(|it| it.error_code.is_ok()) {
                let rows = group.topics.iter().flat_map(|topic| {
                    let committed = topic
                        .partitions
                        .iter()
                        .filter(|it| it.committed_offset >= 0);
                    committed.map(|it| {
                        let offset = Offset(it.committed_offset);
                        (topic.name.clone(), it.partition_index, offset)
                    })
                });
                all.insert(group.group_id, rows.collect());
            }
            let asked = groups.len();
            groups.retain(|it| !all.contains_key(&it.group_id));
            if groups.len() == asked {
                break;
            }
        }
        all
    }

    /// Of one share group.
    pub async fn queues(self, group: &str) -> Option<Vec<DescribeShareGroupOffsetsResponseTopic>> {
        let groups = vec![DescribeShareGroupOffsetsRequestGroup {
            group_id: group.into(),
            topics: None,
        }];
        let node = self.coordinator_partition(group)?.leader?;
        let described = self
            .call(node, DescribeShareGroupOffsetsRequest { groups })
            .await?
            .groups
            .pop()?;
        described.error_code.is_ok().then_some(described.topics)
    }
}
