//! Describes the cluster to the planner, from what Kafka's protocol tells of it.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::future::join_all;

use crate::warn;
use ringlane_client::{Assignment, Client, TopicPartition};
use ringlane_metadata::planner::{
    Availability, DiskSpace, Layout, NodeInfo, Placement, StoredReplica,
};

const SIZE_TIMEOUT: Duration = Duration::from_secs(10);

/// Nodes, with their racks.
pub type Racks = BTreeMap<i32, Option<String>>;

/// Its partitions are numbered in the order of `headed`. `leaving` need not be live.
pub async fn measure(
    client: &Client,
    headed: &Assignment,
    (live, fenced): (&Racks, &Racks),
    leaving: Option<i32>,
) -> Layout {
    let ask =
        |&node: &i32| tokio::time::timeout(SIZE_TIMEOUT, client.disk_usage(node, headed.keys()));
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
        nodes.insert(node, info);
    }
    for (&node, rack) in fenced {
        let info = NodeInfo {
            rack: rack.clone(),
            availability: Availability::Down,
            ..NodeInfo::default()
        };
        nodes.insert(node, info);
    }
    if let Some(node) = leaving {
        nodes.entry(node).or_default().availability = Availability::Leaving;
    }

    let placement = |&(partition, nodes): &(&TopicPartition, &Vec<i32>)| {
        let stored = sizes.iter().filter_map(|(&node, held)| {
            Some(StoredReplica {
                node,
                bytes: *held.get(partition)?,
                shard: None,
            })
        });
        Placement {
            nodes: nodes.clone(),
            stored: stored.collect(),
            is_pinned: false,
        }
    };
    let partitions = Vec::from_iter(headed);
    let topics = partitions.chunk_by(|one, next| one.0.topic == next.0.topic);
    Layout::new(
        nodes,
        topics
            .map(|it| it.iter().map(placement).collect())
            .collect(),
    )
}

/// What a layout that was made from `headed` has come to.
pub fn assignment(headed: &Assignment, layout: Layout) -> Assignment {
    headed.keys().cloned().zip(layout.into_nodes()).collect()
}
