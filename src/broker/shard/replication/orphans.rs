//! Removing the segments that a reset of the store has kept, each once its records are durable elsewhere.

use std::rc::Rc;
use std::time::Duration;

use super::ranges::RangeClient;
use crate::shard::replica::Replica;
use crate::shard::{Shard, Store};
use ringlane_protocol::batch;
use ringlane_runtime::{sleep, yield_if_due};
use ringlane_storage::{Orphan, OtherReplicas, RangeWanted};

const CHECK_INTERVAL: Duration = Duration::from_millis(500);

impl Shard {
    /// Ends when none is left.
    pub(in crate::shard) async fn remove_orphans(self: Rc<Self>, store: Rc<Store>) {
        while !store.orphans().is_empty() && !self.is_stopping.get() {
            sleep(CHECK_INTERVAL).await;
            for (key, orphan) in store.orphans() {
                let replica = self.replicas.borrow().get(&key).cloned();
                let reason = match replica {
                    None => "its replica is no longer on this node",
                    Some(replica) if self.has_copied(&replica, &orphan) => {
                        "its replica has been copied from the leader"
                    }
                    Some(replica)
                        if self.health().is_disk_full
                            && self.leader_holds(&store, &replica, &orphan).await =>
                    {
                        "the disk is full, and the leader has its records intact"
                    }
                    Some(_) => continue,
                };
                let (topic, offset) = (self.topic_name(key), orphan.base_offset);
                match store.remove_orphan(key, &orphan).await {
                    Ok(()) => tracing::info!(
                        topic,
                        partition = key.partition,
                        offset,
                        reason,
                        "deleted a segment that a reset had kept"
                    ),
                    Err(error) => {
                        return tracing::warn!(%error, "segments that a reset has kept stay on disk until the next start");
                    }
                }
                yield_if_due().await;
            }
        }
    }

    fn has_copied(&self, replica: &Replica, orphan: &Orphan) -> bool {
        let flushed_offset = replica.log.flushed_offset();
        let is_in_sync = replica
            .partition
            .borrow()
            .isr
            .contains(&self.node.session.node);
        orphan.next_offset.is_some_and(|next| flushed_offset >= next)
            // One that leads after an unclean election is in sync with nobody.
            || (is_in_sync && (flushed_offset > orphan.base_offset || !replica.leads()))
    }

    /// Reads the orphan's offsets from the leader. Without this, orphans could leave no room for their own replacements.
    async fn leader_holds(&self, store: &Store, replica: &Replica, orphan: &Orphan) -> bool {
        let Ok(end_offset) = store.orphan_end(orphan).await else {
            return false;
        };
        let (partition, Some((start_offset, high_watermark))) = (
            replica.partition.borrow().clone(),
            replica.leader_bounds.get(),
        ) else {
            return false;
        };
        // A leader that has just started may know too low a high watermark, so the rest may be committed too.
        if end_offset > high_watermark {
            return false;
        }
        let mut leader = RangeClient::of_leader(self, partition);
        let mut offsets = orphan.base_offset.max(start_offset)..end_offset;
        while !offsets.is_empty() {
            let wanted = RangeWanted {
                offsets: offsets.clone(),
                leader_epoch: None,
                is_of_whole: false,
            };
            let answer = leader.fetch(0, wanted).await.unwrap_or_default();
            match batch::batches(&answer).map_while(Result::ok).last() {
                Some(last) if last.header.next_offset() > offsets.start => {
                    offsets.start = last.header.next_offset()
                }
                _ => return false,
            }
        }
        true
    }
}
