//! Drives the repair of damaged replicas, one at a time. A replica keeps its role meanwhile, and
//! only the reads that meet its damage fail.

use std::rc::Rc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::losses::report;
use super::ranges::RangeClient;
use crate::shard::replica::Replica;
use crate::shard::{Shard, Store};
use ringlane_metadata::{ClusterVersion, MAX_SKEW_MS};
use ringlane_protocol::TopicIdPartition;
use ringlane_runtime::{now, sleep};
use ringlane_storage::{Repair, RepairError, RewriteError};

const CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// Attempts that fail write no more than this, on average.
const WASTED_BYTES_PER_SECOND: f64 = 10e6;
/// The pause after a failed copy of a whole log doubles up to this. Each such attempt seals a segment.
const LONGEST_PAUSE: Duration = Duration::from_secs(600);
const RESIGNATION_INTERVAL: Duration = Duration::from_secs(30);

/// Of one replica, since it was last whole.
struct Attempts {
    next_at: Instant,
    pause: Duration,
    logged: String,
    resigned_at: Option<Instant>,
}

impl Shard {
    pub(in crate::shard) async fn repair_forever(self: Rc<Self>, store: Rc<Store>) {
        let mut attempts = FxHashMap::<TopicIdPartition, Attempts>::default();
        loop {
            self.image_changed
                .until(|| self.image.borrow().brokers.len() > 1)
                .await;
            sleep(CHECK_INTERVAL).await;
            let mut damaged = self.all_replicas();
            damaged.retain(|it| it.log.is_damaged() && it.partition.borrow().replicas.len() > 1);
            let mut earlier = std::mem::take(&mut attempts);
            for replica in damaged {
                let mut own = earlier.remove(&replica.log.key()).unwrap_or(Attempts {
                    next_at: now(),
                    pause: CHECK_INTERVAL,
                    logged: String::new(),
                    resigned_at: None,
                });
                if own.next_at <= now() && !self.is_stopping.get() && !replica.is_removed() {
                    self.attempt_repair(&store, &replica, &mut own).await;
                }
                attempts.insert(replica.log.key(), own);
            }
        }
    }

    /// With `cut_at`, it also truncates the log there. Returns the bytes that it wrote.
    pub(super) async fn repair(
        &self,
        store: &Store,
        replica: &Replica,
        cut_at: Option<i64>,
    ) -> (u64, Result<(), RepairError>) {
        let others = RangeClient::new(self, replica.partition.borrow().clone());
        let is_compacted = replica.settings.borrow().cleanup_policy.compact;
        let mut repair = Repair::new(store, &replica.log, others, is_compacted);
        if let Some(now_ms) = self.time().checked_ms() {
            let retention_ms = replica.settings.borrow().delete_retention_ms;
            // Another replica may act on a clock that is ahead of this one's.
            let latest_ms = now_ms.saturating_add_unsigned(2 * MAX_SKEW_MS);
            repair.unexpired_from = replica
                .log
                .end_at_time(latest_ms.saturating_sub(retention_ms));
        }
        let outcome = match cut_at {
            Some(offset) => repair.truncate(offset).await,
            None => repair.run().await,
        };
        let (key, fetched_bytes) = (replica.log.key(), repair.fetched_bytes);
        self.metrics.borrow_mut().repair_fetched_bytes += fetched_bytes;
        if outcome.is_ok() {
            tracing::warn!(
                topic = self.topic_name(key),
                topic_id = %key.topic_id,
                partition = key.partition,
                fetched_bytes,
                "repaired a damaged replica"
            );
        }
        // Their reads may have stopped at a segment that is now whole.
        replica.alert_followers();
        (repair.written_bytes, outcome)
    }

    async fn attempt_repair(&self, store: &Store, replica: &Replica, attempts: &mut Attempts) {
        let (written_bytes, Err(error)) = self.repair(store, replica, None).await else {
            return;
        };
        attempts.pause = match error {
            RepairError::CompactedApart => LONGEST_PAUSE.min(2 * attempts.pause),
            _ => CHECK_INTERVAL,
        };
        attempts.next_at = now()
            + attempts.pause
            + Duration::from_secs_f64(written_bytes as f64 / WASTED_BYTES_PER_SECOND);
        let (image, key) = (self.image(), replica.log.key());
        let problem = match error {
            RepairError::Rewrite(RewriteError::Overtaken) => return,
            RepairError::Missing(_) if image.version() < ClusterVersion::V2 => {
                format!(
                    "that needs cluster version 2, which nodes {:?} hold back",
                    image.outdated_nodes()
                )
            }
            RepairError::Missing(_) | RepairError::CompactedApart => format!(
                "{error}. If every copy is gone for good, stop one node and run `ringlane repair --no-peers`"
            ),
            ref error => error.to_string(),
        };
        if attempts.logged != problem {
            tracing::error!(
                topic = self.topic_name(key),
                topic_id = %key.topic_id,
                partition = key.partition,
                "cannot repair a damaged replica yet, and keeps trying: {problem}"
            );
            attempts.logged = problem;
        }
        if self.should_resign(replica, &error)
            && attempts
                .resigned_at
                .is_none_or(|at| now() - at >= RESIGNATION_INTERVAL)
        {
            attempts.resigned_at = Some(now());
            let partition = replica.partition.borrow().clone();
            report(&self.node, [&partition].into_iter()).await;
        }
    }

    /// Whether clients would fare better with another leader. This one then leaves the ISR
    /// until it has compared its log with that one's, and keeps all its files.
    fn should_resign(&self, replica: &Replica, error: &RepairError) -> bool {
        let (image, partition) = (self.image(), replica.partition.borrow());
        let is_successor =
            |node| node != partition.leader && partition.is_candidate(node) && image.is_live(node);
        let would_help = match error {
            // Followers cannot get past records that only the leader had. They are not committed, so it can truncate them.
            RepairError::Missing(offsets) => {
                offsets.end > replica.high_watermark() || image.version() < ClusterVersion::V2
            }
            _ => true,
        };
        would_help
            && replica.leads()
            && replica.log.damage_met().is_some()
            && partition.nodes().any(is_successor)
    }
}
