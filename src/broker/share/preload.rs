//! Keeps share partitions loaded while they have no consumers, and counts their records for the metrics.
//!
//! That is when a backlog matters most, and records may still be waiting for the dead-letter topic.

use std::rc::Rc;
use std::time::Duration;

use ringlane_common::metrics::Metrics;
use ringlane_metadata::GROUPS_TOPIC;
use ringlane_protocol::messages::*;
use ringlane_runtime::sleep;

use super::SharePartitionManager;

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const PAUSE: Duration = Duration::from_secs(10);
const TIMEOUT: Duration = Duration::from_secs(10);

impl SharePartitionManager {
    /// Describes the offsets of each share group that this shard coordinates, which makes the leaders load its
    /// partitions.
    pub(super) async fn preload_forever(self: Rc<Self>) {
        sleep(FIRST_PAUSE).await;
        while !self.context.is_stopping() {
            for group_id in self.share_groups().await {
                let request = DescribeShareGroupOffsetsRequest {
                    groups: vec![DescribeShareGroupOffsetsRequestGroup {
                        group_id,
                        topics: None,
                    }],
                };
                self.client
                    .call(self.context.node.session.node, &request, TIMEOUT)
                    .await;
            }
            sleep(PAUSE).await;
        }
    }

    async fn share_groups(&self) -> Vec<String> {
        let (topic, mut ids) = (
            self.context.image().topic(GROUPS_TOPIC).cloned(),
            Vec::new(),
        );
        for partition in topic.iter().flat_map(|topic| &topic.partitions) {
            if self.replicas.leader_replica(partition.key()).is_ok() {
                let request = ListGroupsRequest {
                    types_filter: vec!["share".into()],
                    ..Default::default()
                };
                let listed = self
                    .client
                    .ask_groups_of(self.context.index, partition.index, request)
                    .await;
                ids.extend(
                    listed
                        .into_iter()
                        .flat_map(|it| it.groups)
                        .map(|it| it.group_id),
                );
            }
        }
        ids
    }

    pub fn measure(&self, metrics: &mut Metrics) {
        let image = self.context.image();
        for host in self.all().iter().filter(|host| host.is_loaded()) {
            let Some(topic) = image.topic_by_id(host.key().topic_id) else {
                continue;
            };
            let counts = host.inspect().counts;
            for (metric, count) in [
                (&mut metrics.queue_depth, counts.depth),
                (&mut metrics.queue_in_flight, counts.in_flight),
                (&mut metrics.queue_retrying, counts.retrying),
                (
                    &mut metrics.queue_dead_letters_waiting,
                    counts.dead_letters_waiting,
                ),
                (&mut metrics.queue_dead, counts.dead),
            ] {
                *metric
                    .entry((host.group().clone(), topic.name.clone()))
                    .or_default() += count as u64;
            }
        }
    }
}
