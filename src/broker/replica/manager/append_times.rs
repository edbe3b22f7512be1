//! Gives an append time to the records that were stored without one, so that retention can expire them.

use std::rc::Rc;
use std::time::Duration;

use ringlane_runtime::{sleep, yield_if_due};

use super::ReplicaManager;
use crate::shard::Store;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);

impl ReplicaManager {
    /// Assigns the times as soon as this node leads the records and its clock agrees with the majority's.
    pub(super) async fn assign_append_times_forever(self: Rc<Self>, store: Rc<Store>) {
        self.context
            .image_changed()
            .until(|| self.context.has_cluster_version_2())
            .await;
        loop {
            // A single node needs one pass: only records of format 1, or from a repair, can lack an append time
            // there.
            let was_alone = self.context.image_ref().brokers.len() == 1;
            for replicas in self.all_replicas().chunks(64) {
                let Some(time_ms) = self
                    .context
                    .append_ms(self.context.time())
                    .filter(|_| !self.context.is_stopping())
                else {
                    break;
                };
                for replica in replicas {
                    if (was_alone || replica.is_leader())
                        && store.set_unknown_append_times(&replica.log, time_ms)
                    {
                        replica.wake_followers();
                    }
                }
                yield_if_due().await;
            }
            self.context
                .image_changed()
                .until(|| !was_alone || self.context.image_ref().brokers.len() > 1)
                .await;
            sleep(CHECK_INTERVAL).await;
        }
    }
}
