//! What a follower does with its leader's news: it appends, trims, or cuts its log back.

use std::rc::Rc;

use bytes::Bytes;

use super::Following;
use crate::cluster::is_internal;
use crate::protocol::batch;
use crate::runtime::{spawn, wall_ms};
use crate::schema::peer::{PieceKind, PieceT};
use crate::shard::replica::Replica;
use crate::shard::watch::Watch;
use crate::shard::{Shard, Store};

enum Cut {
    At(i64),
    StartAnewAt(i64),
}

impl Shard {
    pub(super) fn take_piece(
        self: &Rc<Self>,
        store: &Rc<Store>,
        following: &Rc<Following>,
        piece: &PieceT,
        batches: &Bytes,
    ) {
        let replica = &following.replica;
        match piece.kind {
            PieceKind::Records if piece.at.offset == replica.log.end_offset() => {
                following
                    .leader_bounds
                    .set((piece.start_offset, piece.high_watermark));
                replica.log.set_floor(piece.floor);
                let mut woken = Vec::new();
                // First, since a trim may be what frees a full disk.
                self.take_on_bounds(store, following, &mut woken);
                self.report_to(woken);
                if !batches.is_empty() && !self.copy(store, replica, batches, piece.high_watermark)
                {
                    // The next review asks again.
                    replica.stop_following();
                }
            }
            PieceKind::Diverged => {
                let (_, own_end) = replica.log.end_of_epoch(piece.at.epoch);
                let settled = replica.log.state().transactions().settled_offset();
                let cut = match own_end.min(piece.at.offset) {
                    // After an unclean election, transactions would open again that it has forgotten.
                    offset if offset < settled => Cut::StartAnewAt(piece.start_offset),
                    offset if offset < replica.log.end_offset() => Cut::At(offset),
                    // It differs in records that it has deleted, after an unclean election.
                    _ => Cut::StartAnewAt(piece.start_offset),
                };
                self.start_cut(store, replica, cut);
            }
            PieceKind::OutOfRange => {
                self.start_cut(store, replica, Cut::StartAnewAt(piece.start_offset))
            }
            _ => {
                replica.stop_following();
                self.follow(replica);
            }
        }
    }

    fn copy(&self, store: &Store, replica: &Replica, batches: &Bytes, committed: i64) -> bool {
        let key = replica.log.key();
        let is_internal = || {
            self.image()
                .topic_by_id(key.topic_id)
                .is_some_and(|topic| is_internal(&topic.name))
        };
        let are_markers =
            || batch::batches(batches).all(|it| it.is_ok_and(|it| it.header.is_control()));
        if !self.has_disk_space(store, batches.len())
            && !((is_internal() || are_markers()) && store.spare_bytes_with_reserve() > 0)
        {
            return false;
        }
        let (rule, now_ms) = (replica.roll_rule(), wall_ms());
        let copied = batch::batches(batches).try_for_each(|batch| {
            let batch = batch.map_err(|error| error.to_string())?;
            // In a refill, producers that ended long ago must not look like the latest.
            let is_old = batch.header.base_offset < committed && batch.header.max_timestamp >= 0;
            let time_ms = if is_old {
                now_ms.min(batch.header.max_timestamp)
            } else {
                now_ms
            };
            store.append_copy(&replica.log, &batch, rule, time_ms)
        });
        self.count_producers(replica);
        copied.inspect_err(|problem| tracing::warn!(%key.topic_id, key.partition, problem, "cannot copy the leader's records")).is_ok()
    }

    /// Call when a follower's log has been flushed.
    pub(in crate::shard) fn note_flush(
        &self,
        store: &Rc<Store>,
        replica: &Replica,
        woken: &mut Vec<Rc<Watch>>,
    ) {
        let following = replica.following.borrow().clone();
        if let Some(following) = following.filter(|_| !self.is_stopping.get()) {
            self.take_on_bounds(store, &following, woken);
            following.report();
        }
    }

    fn take_on_bounds(&self, store: &Rc<Store>, following: &Following, woken: &mut Vec<Rc<Watch>>) {
        let (replica, (start, high_watermark)) =
            (&following.replica, following.leader_bounds.get());
        let flushed = replica.log.flushed_offset();
        replica.raise_high_watermark(high_watermark.min(flushed), woken);
        if start.min(flushed) > replica.log.start_offset() {
            store.trim(&replica.log, start.min(flushed));
            replica.confine_high_watermark();
            replica.alert_watchers(woken);
        }
        // It may also have been trimmed while it led.
        let start = replica.log.start_offset();
        if start > replica.durable_start.get() {
            let (store, replica) = (store.clone(), replica.clone());
            spawn(async move {
                store.settled().await;
                replica
                    .durable_start
                    .update(|before| before.max(start).min(replica.log.start_offset()));
                replica
                    .following
                    .borrow()
                    .as_ref()
                    .inspect(|following| following.report());
            });
        }
    }

    fn start_cut(self: &Rc<Self>, store: &Rc<Store>, replica: &Rc<Replica>, cut: Cut) {
        replica.is_cutting.set(true);
        replica.stop_following();
        spawn(self.clone().cut(store.clone(), replica.clone(), cut));
    }

    async fn cut(self: Rc<Self>, store: Rc<Store>, replica: Rc<Replica>, cut: Cut) {
        let (log, key) = (&replica.log, replica.log.key());
        let is_done = match cut {
            Cut::At(offset) => {
                if offset < replica.high_watermark() {
                    tracing::error!(%key.topic_id, key.partition, offset, "dropping committed records, which the leader lacks after an unclean election");
                }
                store.truncate(log, offset).await.is_ok()
            }
            Cut::StartAnewAt(offset) => {
                store.restart_at(log, offset);
                store.settled().await;
                true
            }
        };
        replica.is_cutting.set(false);
        replica.confine_high_watermark();
        replica
            .durable_start
            .update(|start| start.min(log.start_offset()));
        self.count_producers(&replica);
        // After a failure, the next review tries again.
        if is_done && replica.check_online().is_ok() {
            let mut woken = Vec::new();
            self.assume_role(&replica, &mut woken);
            self.retry_parked(&mut woken);
            replica.alert_watchers(&mut woken);
            self.report_to(woken);
            self.review_coordinator_of(&replica);
        }
    }
}
