//! Keeps queues loaded while nobody reads them, and counts them for the metrics.
//!
//! A queue without consumers is the one whose depth matters most, and it may still owe dead letters.

use std::rc::Rc;
use std::time::Duration;

use crate::shard::Shard;
use ringlane_common::metrics::Metrics;
use ringlane_metadata::GROUPS_TOPIC;
use ringlane_protocol::messages::*;
use ringlane_runtime::sleep;

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const PAUSE: Duration = Duration::from_secs(10);
const TIMEOUT: Duration = Duration::from_secs(10);

impl Shard {
    /// Describes each share group that this shard coordinates, which has its queues loaded.
    pub(in crate::shard) async fn rouse_queues_forever(self: Rc<Self>) {
        sleep(FIRST_PAUSE).await;
        while !self.is_stopping.get() {
            for group_id in self.share_groups().await {
                let request = DescribeShareGroupOffsetsRequest {
                    groups: vec![DescribeShareGroupOffsetsRequestGroup {
                        group_id,
                        topics: None,
                    }],
                };
                self.internal_client()
                    .call(self.node.session.node, &request, TIMEOUT)
                    .await;
            }
            sleep(PAUSE).await;
        }
    }

    async fn share_groups(self: &Rc<Self>) -> Vec<String> {
        let (topic, mut ids) = (self.image().topic(GROUPS_TOPIC).cloned(), Vec::new());
        for partition in topic.iter().flat_map(|topic| &topic.partitions) {
            if self.serving(partition.key()).is_ok() {
                let request = ListGroupsRequest {
                    types_filter: vec!["share".into()],
                    ..Default::default()
                };
                let listed = self
                    .ask_groups_of(self.index, partition.index, request)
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

    pub(in crate::shard) fn measure_queues(&self, metrics: &mut Metrics) {
        let image = self.image();
        for host in self.queues.all().iter().filter(|host| host.is_loaded()) {
            let Some(topic) = image.topic_by_id(host.replica.log.key().topic_id) else {
                continue;
            };
            let counts = host.inspect().counts;
            for (metric, count) in [
                (&mut metrics.queue_depth, counts.depth),
                (&mut metrics.queue_in_flight, counts.in_flight),
                (&mut metrics.queue_retrying, counts.retrying),
                (&mut metrics.queue_dead_letters_waiting, counts.dying),
                (&mut metrics.queue_dead, counts.dead),
            ] {
                *metric
                    .entry((host.group.clone(), topic.name.clone()))
                    .or_default() += count as u64;
            }
        }
    }
}
