//! Logs when this node's clock disagrees with the majority's, which suspends all deletion by time.

use std::rc::Rc;
use std::time::Duration;

use ringlane_metadata::ClockCheck;
use ringlane_runtime::{now, sleep};

use super::ShardContext;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// A node that has just started waits this long for the other nodes' times before it warns.
const PENDING_GRACE: Duration = Duration::from_secs(15);
const REMINDER_INTERVAL: Duration = Duration::from_secs(600);

impl ShardContext {
    /// Only one shard of a node runs this.
    pub(super) async fn report_clock_forever(self: Rc<Self>) {
        self.image_changed()
            .until(|| self.image_ref().brokers.len() > 1)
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
