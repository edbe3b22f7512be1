//! Describes the cluster to the planner, from what Kafka's protocol tells of it.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::future::join_all;
use ringlane_client::{Assignment, Client, TopicPartition};
use ringlane_metadata::planner::{
    Availability, DiskSpace, Layout, NodeInfo, Placement, StoredReplica,
};
use ringlane_protocol::NodeId;

use crate::warn;

const SIZE_TIMEOUT: Duration = Duration::from_secs(10);

/// Nodes, with their racks.
pub type Racks = BTreeMap<i32, Option<String>>;

/// Builds the planner's layout, with its partitions numbered in the order of `planned`. The `leaving` node
/// need not be live.
pub async fn measure(
    client: &Client,
    planned: &Assignment,
    (live, fenced): (&Racks, &Racks),
    leaving: Option<i32>,
) -> Layout {
    let ask =
        |&node: &i32| tokio::time::timeout(SIZE_TIMEOUT, client.disk_usage(node, planned.keys()));
    let answers = join_all(live.keys().map(ask)).await;
    let (mut nodes, mut sizes) = (BTreeMap::new(), BTreeMap::new());
    for ((&node, rack), answer) in live.iter().zip(answers) {
        let mut info = NodeInfo {
            rack: rack.clone(),
            ..NodeInfo::default()
        };
        if let Ok(Ok(usage)) = answer {
            let space = usage.total_bytes.zip(usage.free_bytes);
            info.disk = space.map(|(total_bytes, free_bytes)| DiskSpace {
                total_bytes,
                free_bytes,
            });
            if usage.is_cordoned {
                info.availability = Availability::Impaired;
            }
            sizes.insert(node, usage.replicas);
        } else {
            warn(format!(
                "node {node} does not tell its free space, so it gets only what no other node can take"
            ));
            info.availability = Availability::Impaired;
        }
        nodes.insert(NodeId(node), info);
    }
    for (&node, rack) in fenced {
        let info = NodeInfo {
            rack: rack.clone(),
            availability: Availability::Down,
            ..NodeInfo::default()
        };
        nodes.insert(NodeId(node), info);
    }
    if let Some(node) = leaving {
        nodes.entry(NodeId(node)).or_default().availability = Availability::Leaving;
    }

    let placement = |&(partition, nodes): &(&TopicPartition, &Vec<i32>)| {
        let stored = sizes.iter().filter_map(|(&node, held)| {
            Some(StoredReplica {
                node: NodeId(node),
                bytes: *held.get(partition)?,
                shard: None,
            })
        });
        Placement {
            nodes: NodeId::from_raw_list(nodes),
            stored: stored.collect(),
            is_pinned: false,
        }
    };
    let partitions = Vec::from_iter(planned);
    let topics = partitions.chunk_by(|one, next| one.0.topic == next.0.topic);
    Layout::new(
        nodes,
        topics
            .map(|it| it.iter().map(placement).collect())
            .collect(),
    )
}

/// The replicas of each partition in a layout that [`measure`] built from `planned`.
pub fn assignment(planned: &Assignment, layout: Layout) -> Assignment {
    let nodes = layout.into_nodes().into_iter();
    planned
        .keys()
        .cloned()
        .zip(nodes.map(|it| NodeId::to_raw_list(&it)))
        .collect()
}
