//! What the nodes say of themselves. The image alone would call a frozen node live, and a damaged partition well.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::future::join_all;
use ringlane_metadata::Partition;
use ringlane_protocol::NodeId;
use ringlane_protocol::messages::{DescribeHealthRequest, DescribeHealthResponse};
use serde_json::{Value, json};

use crate::internal_client::Lookups;

pub(super) struct Health {
    /// A node that has not answered is left out.
    pub reports: BTreeMap<NodeId, DescribeHealthResponse>,
    /// Each topic and partition with a node whose replica is damaged.
    damaged: BTreeSet<(String, i32, NodeId)>,
}

impl Health {
    pub async fn ask(lookups: Lookups<'_>) -> Self {
        let ask = async |node| Some((node, lookups.call(node, DescribeHealthRequest {}).await?));
        let reports = BTreeMap::from_iter(
            join_all(lookups.image.live_brokers().map(|it| ask(it.id)))
                .await
                .into_iter()
                .flatten(),
        );
        let damaged = reports
            .iter()
            .flat_map(|(node, it)| {
                it.damaged
                    .iter()
                    .map(|it| (it.topic.clone(), it.partition, *node))
            })
            .collect();
        Self { reports, damaged }
    }

    /// Why the partition cannot be used, if it cannot.
    pub fn outage(&self, topic: &str, partition: &Partition) -> Option<&'static str> {
        match partition.leader {
            None => Some("it has no leader"),
            Some(leader) if !self.reports.contains_key(&leader) => {
                Some("its leader does not answer")
            }
            Some(_)
                if !self.damaged.is_empty()
                    && partition
                        .nodes()
                        .all(|it| self.is_damaged(topic, partition, it)) =>
            {
                Some("every replica is damaged")
            }
            Some(_) => None,
        }
    }

    pub fn is_damaged(&self, topic: &str, partition: &Partition, node: NodeId) -> bool {
        !self.damaged.is_empty()
            && self
                .damaged
                .contains(&(topic.into(), partition.index, node))
    }

    pub fn totals<'a>(
        &self,
        partitions: impl Iterator<Item = (&'a str, &'a Arc<Partition>)>,
    ) -> Value {
        let (mut count, mut offline, mut damaged, mut under_replicated) = (0, 0, 0, 0);
        for (topic, partition) in partitions {
            count += 1;
            offline += usize::from(self.outage(topic, partition).is_some());
            damaged += usize::from(
                partition
                    .nodes()
                    .any(|it| self.is_damaged(topic, partition, it)),
            );
            // With no controller, the ISR keeps nodes that are dead.
            let in_sync = partition
                .isr
                .iter()
                .filter(|it| self.reports.contains_key(it));
            under_replicated += usize::from(in_sync.count() < partition.replication_factor());
        }
        json!({"partitions": count, "offline": offline, "damaged": damaged, "under_replicated": under_replicated})
    }
}
