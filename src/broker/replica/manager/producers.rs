//! Expires producers by `producer.id.expiration.ms`.

use std::rc::Rc;
use std::time::Duration;

use ringlane_runtime::{sleep, yield_if_due};

use super::ReplicaManager;

impl ReplicaManager {
    pub(super) async fn expire_producers(self: Rc<Self>) {
        loop {
            let interval_ms = self
                .context
                .image()
                .settings
                .producer_id_expiration_check_interval_ms;
            sleep(Duration::from_millis(interval_ms as u64)).await;
            let (expiration_ms, mut expired) =
                (self.context.image().settings.producer_id_expiration_ms, 0);
            for replica in self.all_replicas() {
                let Some(now_ms) = self.context.time().checked_ms() else {
                    break;
                };
                let cutoff_ms = now_ms - i64::from(expiration_ms);
                let cutoff_offset = replica.log.end_at_time(cutoff_ms);
                expired += replica
                    .log
                    .producer_state_mut()
                    .expire(cutoff_offset, cutoff_ms);
                self.count_producers(&replica);
                yield_if_due().await;
            }
            if expired > 0 {
                tracing::info!(
                    shard = self.context.index,
                    count = expired,
                    "forgot producers that have been silent for producer.id.expiration.ms"
                );
            }
        }
    }
}
