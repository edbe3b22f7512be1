//! The shard's time of day: what it may date and delete by, and what it says when its clock is wrong.

use std::rc::Rc;
use std::time::Duration;

use super::{Shard, Store};
use ringlane_metadata::{ClockCheck, ClusterVersion, Time};
use ringlane_runtime::{now, sleep, yield_if_due};

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// A node that has just started waits for the other nodes' times without a word for this long.
const PENDING_GRACE: Duration = Duration::from_secs(15);
const REMINDER_INTERVAL: Duration = Duration::from_secs(600);

impl Shard {
    pub fn time(&self) -> Time {
        let node_count = self.image.borrow().brokers.len();
        self.node.controller.clock().time(node_count)
    }

    /// Whether all nodes, and this one's directory, take append times and the other records of format 2.
    pub(super) fn has_format_2(&self) -> bool {
        self.image.borrow().version() >= ClusterVersion::V2
    }

    /// The time to store and replicate with an append, unless that has to be left for later.
    pub(super) fn append_ms(&self, time: Time) -> Option<i64> {
        time.checked_ms().filter(|_| self.has_format_2())
    }

    /// Dates the records that have no append time, as soon as this node leads them with a good clock.
    pub(super) async fn date_logs_forever(self: Rc<Self>, store: Rc<Store>) {
        self.image_changed.until(|| self.has_format_2()).await;
        loop {
            // A node on its own has only the records of format 1 to date, and those of a repair.
            let was_alone = self.image.borrow().brokers.len() == 1;
            for replicas in self.all_replicas().chunks(64) {
                let Some(time_ms) = self
                    .append_ms(self.time())
                    .filter(|_| !self.is_stopping.get())
                else {
                    break;
                };
                for replica in replicas {
                    if (was_alone || replica.leads()) && store.date_unknown(&replica.log, time_ms) {
                        replica.alert_followers();
                    }
                }
                yield_if_due().await;
            }
            self.image_changed
                .until(|| !was_alone || self.image.borrow().brokers.len() > 1)
                .await;
            sleep(CHECK_INTERVAL).await;
        }
    }

    /// One shard speaks for the node.
    pub(super) async fn report_clock_forever(self: Rc<Self>) {
        self.image_changed
            .until(|| self.image.borrow().brokers.len() > 1)
            .await;
        let (started, mut warned) = (now(), None);
        loop {
            sleep(CHECK_INTERVAL).await;
            let check = self.time().check;
            let kind = std::mem::discriminant(&check);
            let is_due =
                warned.is_none_or(|(told, at)| told != kind || now() - at >= REMINDER_INTERVAL);
            match check {
                ClockCheck::Passed if warned.take().is_some() => {
                    tracing::info!(
                        "this node's clock agrees with the majority's, so it deletes by time again"
                    );
                }
                ClockCheck::Skewed { by_ms } if is_due => {
                    tracing::error!(
                        offset_seconds = by_ms / 1000,
                        "this node's clock is over five minutes from the majority's, so it deletes nothing by time: set its clock"
                    );
                    warned = Some((kind, now()));
                }
                ClockCheck::Pending if is_due && now() - started >= PENDING_GRACE => {
                    tracing::warn!(
                        "no majority of nodes agrees on the time, so this node deletes nothing by time: check their clocks, and that they run and are upgraded"
                    );
                    warned = Some((kind, now()));
                }
                _ => {}
            }
        }
    }
}
