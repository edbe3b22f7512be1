//! Traffic by topic, partition, user and client id. Each shard counts its own, and a report adds them up.

use std::time::{Duration, Instant};

use futures::future::join_all;
use ringlane_common::metrics::{Flow, Rates};
use ringlane_metadata::Image;
use ringlane_protocol::TopicIdPartition;
use ringlane_runtime::{Sender, coarse_now};
use rustc_hash::FxHashMap;
use uuid::Uuid;

use super::{Message, Shard};

/// With the next, this keeps a shard's two tables of names within 400 KiB.
const NAMES_PER_SHARD: usize = 256;
const NAME_BYTES: usize = 200;

pub struct Traffic {
    started: Instant,
    /// Since the start, for as long as the topic exists.
    topics: FxHashMap<Uuid, Flow>,
    partitions: Rates<TopicIdPartition>,
    users: Rates<String>,
    clients: Rates<String>,
}

/// A key may appear once for each shard.
#[derive(Default)]
pub struct TrafficReport {
    pub topic_totals: Vec<(Uuid, Flow)>,
    pub stored_bytes: Vec<(Uuid, u64)>,
    pub partition_rates: Vec<(TopicIdPartition, Flow)>,
    pub user_rates: Vec<(String, Flow)>,
    pub client_rates: Vec<(String, Flow)>,
}

impl Default for Traffic {
    fn default() -> Self {
        Self {
            started: coarse_now(),
            topics: FxHashMap::default(),
            // The node's limit on replicas bounds these.
            partitions: Rates::new(usize::MAX),
            users: Rates::new(NAMES_PER_SHARD),
            clients: Rates::new(NAMES_PER_SHARD),
        }
    }
}

impl Traffic {
    fn elapsed(&self) -> Duration {
        coarse_now() - self.started
    }

    pub fn count_partition(&mut self, key: TopicIdPartition, flow: Flow) {
        *self.topics.entry(key.topic_id).or_default() += flow;
        self.partitions.add(&key, flow, self.elapsed());
    }

    pub fn count_client(&mut self, user: &str, client_id: &str, flow: Flow) {
        let elapsed = self.elapsed();
        for (rates, name) in [(&mut self.users, user), (&mut self.clients, client_id)] {
            rates.add(&name[..name.floor_char_boundary(NAME_BYTES)], flow, elapsed);
        }
    }

    pub(super) fn forget_topic(&mut self, id: Uuid, image: &Image) {
        self.topics.remove(&id);
        // A fetch that ends after its topic was deleted brings the entry back.
        if self.topics.len() > 2 * image.topics().len() {
            self.topics.retain(|&id, _| image.topic_by_id(id).is_some());
        }
    }
}

impl TrafficReport {
    /// `None` if a shard has ended.
    pub async fn of_node(shards: &[Sender<Message>]) -> Option<Self> {
        let mut all = Self::default();
        for report in join_all(shards.iter().map(|shard| shard.ask(Message::Traffic))).await {
            let report = report?;
            all.topic_totals.extend(report.topic_totals);
            all.stored_bytes.extend(report.stored_bytes);
            all.partition_rates.extend(report.partition_rates);
            all.user_rates.extend(report.user_rates);
            all.client_rates.extend(report.client_rates);
        }
        Some(all)
    }
}

impl Shard {
    pub(super) fn report_traffic(&self) -> TrafficReport {
        let (traffic, mut stored) = (self.traffic.borrow(), FxHashMap::default());
        for (key, replica) in self.replicas.table().iter() {
            *stored.entry(key.topic_id).or_default() += replica.log.size_bytes();
        }
        let elapsed = traffic.elapsed();
        TrafficReport {
            topic_totals: traffic.topics.clone().into_iter().collect(),
            stored_bytes: stored.into_iter().collect(),
            partition_rates: traffic.partitions.per_second(elapsed),
            user_rates: traffic.users.per_second(elapsed),
            client_rates: traffic.clients.per_second(elapsed),
        }
    }
}
