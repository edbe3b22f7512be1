//! When the controller rebalances, and what it must remember for that: disk reports, and who has been down.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use ringlane_metadata::Image;
use ringlane_protocol::NodeId;
use ringlane_schema::peer::DiskUsageT;

use crate::controller::decide::{Draft, Observations};

/// A report counts for this many intervals.
const REPORT_INTERVALS: u32 = 3;

/// A round reads every partition, on the thread that sends Raft's heartbeats. After one that changed
/// nothing, the next waits this long for each replica: a minute for 200,000 partitions of three.
const PAUSE_PER_REPLICA: Duration = Duration::from_micros(100);

pub struct Balancer {
    last_round: Instant,
    least_pause: Duration,
    reports: BTreeMap<NodeId, (DiskUsageT, Instant)>,
    /// When this controller first saw each node down. A new controller starts again, which only delays moves.
    down_since: BTreeMap<NodeId, Instant>,
    had_other_moves: bool,
    /// What rebalancing waits for, as last logged.
    obstacle: Option<String>,
}

impl Balancer {
    pub fn new(now: Instant) -> Self {
        Self {
            last_round: now,
            least_pause: Duration::ZERO,
            reports: BTreeMap::new(),
            down_since: BTreeMap::new(),
            had_other_moves: true,
            obstacle: None,
        }
    }

    pub fn take_report(&mut self, image: &Image, usage: DiskUsageT, now: Instant) {
        if image.broker_of((&usage.session).into()).is_some() {
            self.reports
                .insert(NodeId(usage.session.node), (usage, now));
        }
    }

    /// Call this often, because it also notes the nodes that are live: one that was live for a moment is not
    /// gone.
    pub fn is_due(&mut self, image: &Image, now: Instant) -> bool {
        self.down_since.retain(|&node, _| !image.is_live(node));
        (image.rebalance_interval())
            .is_some_and(|interval| now - self.last_round >= interval.max(self.least_pause))
    }

    pub fn run(&mut self, draft: &mut Draft, now: Instant) {
        let image = draft.image.clone();
        let Some(interval) = image.rebalance_interval() else {
            return;
        };
        self.last_round = now;
        self.reports.retain(|_, (usage, at)| {
            image.broker_of((&usage.session).into()).is_some()
                && now - *at < REPORT_INTERVALS * interval
        });
        // A node that was removed by force may still be named as a replica.
        let holders = image
            .usage
            .iter()
            .filter(|(_, it)| it.replicas > 0)
            .map(|(node, _)| node);
        let down = image
            .brokers
            .keys()
            .chain(holders)
            .filter(|&&it| !image.is_live(it));
        let since = |&node: &NodeId| (node, self.down_since.get(&node).copied().unwrap_or(now));
        self.down_since = down.map(since).collect();
        let gone_after = Duration::from_millis(image.settings.auto_rebalance_node_gone_ms as u64);
        let gone = self
            .down_since
            .iter()
            .filter(|(_, since)| now - **since >= gone_after);

        let records_before = draft.records.len();
        let obstacle = draft.rebalance(&Observations {
            usage: self
                .reports
                .iter()
                .map(|(&node, (usage, _))| (node, usage))
                .collect(),
            gone: gone.map(|(&node, _)| node).collect(),
            had_other_moves: std::mem::replace(&mut self.had_other_moves, image.has_other_moves()),
        });
        self.least_pause = match draft.records.len() == records_before {
            true => PAUSE_PER_REPLICA * image.usage.values().map(|it| it.replicas).sum::<u32>(),
            false => Duration::ZERO,
        };
        if let Some(reason) = obstacle.as_ref().filter(|_| obstacle != self.obstacle) {
            tracing::info!("waiting to rebalance, since {reason}");
        }
        self.obstacle = obstacle;
    }
}
