//! Forgetting idempotent producers: when they have long been silent, or when there are too many.

use std::rc::Rc;
use std::time::Duration;

use super::Shard;
use super::replica::Replica;
use crate::runtime::{breathe, sleep, wall_ms};

/// Longer than clients retry a batch by default. Forgetting a producer sooner could double its records.
const RETRY_WINDOW_MS: i64 = 5 * 60 * 1000;
/// Producers within that window may take this many times their share, out of the margin above `--memory`.
const OVERDRAFT: usize = 4;

impl Shard {
    pub(super) async fn expire_producers(self: Rc<Self>) {
        loop {
            let interval_ms = self
                .image()
                .settings
                .producer_id_expiration_check_interval_ms;
            sleep(Duration::from_millis(interval_ms as u64)).await;
            let settings = self.image().settings.clone();
            let cutoff_ms = wall_ms() - i64::from(settings.producer_id_expiration_ms);
            for replica in self.all_replicas() {
                self.forget_producers(&replica, cutoff_ms);
                breathe().await;
            }
        }
    }

    /// Call after a replica's producers have changed, or it has been dropped.
    fn recount(&self, replica: &Replica) -> bool {
        let is_hosted = self
            .replicas
            .borrow()
            .get(&replica.log.key())
            .is_some_and(|hosted| std::ptr::eq(&**hosted, replica));
        let count = if is_hosted {
            replica.log.state().weight()
        } else {
            0
        };
        let before = replica.producers_counted.replace(count);
        self.producer_count.update(|total| total + count - before);
        count > before
    }

    /// Past the limit, old aborts leave memory, and then the quarter of the producers that has been
    /// silent longest is forgotten, except for those that may still retry while the overdraft lasts.
    pub(super) fn count_producers(&self, replica: &Replica) {
        let share = self.node.memory.producers_per_shard();
        if !self.recount(replica)
            || self.producer_count.get() <= share.max(self.producer_limit.get())
        {
            return;
        }
        self.shed_producers(share);
        // Looking again after every new producer would cost their number squared.
        self.producer_limit
            .set(self.producer_count.get() + share / 8);
    }

    fn shed_producers(&self, share: usize) {
        let replicas = self.all_replicas();
        for replica in &replicas {
            replica.log.state_mut().forget_older_aborts();
            self.recount(replica);
        }
        if self.producer_count.get() <= share / 8 * 7 {
            return;
        }
        let mut times = Vec::new();
        for replica in &replicas {
            times.extend(
                replica
                    .log
                    .state()
                    .summaries()
                    .filter(|producer| producer.open_since.is_none())
                    .map(|producer| producer.last_append_ms),
            );
        }
        if times.is_empty() {
            return;
        }
        let quarter = times.len() / 4;
        let mut newest_forgotten = *times.select_nth_unstable(quarter).1;
        if self.producer_count.get() <= OVERDRAFT * share {
            newest_forgotten = newest_forgotten.min(wall_ms() - RETRY_WINDOW_MS);
        }
        if times.iter().all(|&time| time > newest_forgotten) {
            return;
        }
        replicas
            .iter()
            .for_each(|replica| self.forget_producers(replica, newest_forgotten + 1));
        let silent_ms = wall_ms() - newest_forgotten;
        tracing::warn!(
            shard = self.index,
            silent_ms,
            "forgot the producers that were silent longest; more --memory would keep them"
        );
    }

    fn forget_producers(&self, replica: &Replica, cutoff_ms: i64) {
        replica.log.state_mut().expire(cutoff_ms);
        self.recount(replica);
    }
}
