//! What a follower does with its leader's news: it appends, trims, or cuts its log back.

use std::rc::Rc;

use bytes::Bytes;

use super::Following;
use crate::shard::replica::Replica;
use crate::shard::watch::Watch;
use crate::shard::{Shard, Store};
use ringlane_metadata::is_internal;
use ringlane_protocol::batch;
use ringlane_runtime::spawn;
use ringlane_schema::peer::{PieceKind, PieceT, PieceTimeT};
use ringlane_storage::ReadError;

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
        times: &[PieceTimeT],
    ) {
        let replica = &following.replica;
        // The leader may have seen the cluster version rise before this node has.
        let times = if self.has_format_2() { times } else { &[] };
        match piece.kind {
            PieceKind::Records if piece.at.offset == replica.log.end_offset() => {
                following
                    .leader_bounds
                    .set((piece.start_offset, piece.high_watermark));
                replica
                    .leader_bounds
                    .set(Some(following.leader_bounds.get()));
                replica.log.set_floor(piece.floor);
                if let Some(first) = times.first() {
                    store.date_unknown(&replica.log, first.time_ms);
                }
                let mut woken = Vec::new();
                // First, since a trim may be what frees a full disk.
                self.take_on_bounds(store, following, &mut woken);
                self.report_to(woken);
                if !batches.is_empty() && !self.copy(store, replica, batches, times) {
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

    /// False if the disk has no room for them, so that the records after them must not be taken.
    pub(super) fn take_producers(
        &self,
        store: &Rc<Store>,
        following: &Rc<Following>,
        packed: &[u8],
    ) -> Result<bool, String> {
        if !self.has_format_2() {
            return Err("the leader is of a cluster version that this node has yet to see".into());
        }
        if !packed.is_empty() && !self.has_disk_space(store, packed.len()) {
            // The next review asks again.
            following.replica.stop_following();
            return Ok(false);
        }
        store.inherit(&following.replica.log, packed)?;
        self.count_producers(&following.replica);
        let (store, following) = (store.clone(), following.clone());
        spawn(async move {
            store.settled().await;
            following.report();
        });
        Ok(true)
    }

    fn copy(
        &self,
        store: &Store,
        replica: &Replica,
        batches: &Bytes,
        times: &[PieceTimeT],
    ) -> bool {
        let key = replica.log.key();
        let is_internal = || {
            self.image()
                .topic_by_id(key.topic_id)
                .is_some_and(|topic| is_internal(&topic.name))
        };
        let are_markers =
            || batch::batches(batches).all(|it| it.is_ok_and(|it| it.header.is_control()));
        if !self.has_disk_space(store, batches.len())
            && !((is_internal() || are_markers()) && store.spare_bytes_for_own_records() > 0)
        {
            return false;
        }
        let rule = replica.roll_rule();
        let copied = batch::batches(batches).try_for_each(|batch| {
            let batch = batch.map_err(|error| error.to_string())?;
            let place = times.partition_point(|it| it.end_offset <= batch.header.last_offset());
            store.append_copy(
                &replica.log,
                &batch,
                rule,
                times.get(place).map(|it| it.time_ms),
            )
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
            let offsets = replica.log.start_offset()..start.min(flushed);
            self.log_deletion(replica.log.key(), offsets, "the leader has deleted them");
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
        assert!(!replica.leads(), "a leader never takes records back");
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
                self.log_deletion(
                    key,
                    offset..log.end_offset(),
                    "the leader has others in their place, or none",
                );
                match store.truncate(log, offset).await {
                    Err(ReadError::Damaged(_)) => {
                        self.repair(&store, &replica, Some(offset)).await.1.is_ok()
                    }
                    outcome => outcome.is_ok(),
                }
            }
            Cut::StartAnewAt(offset) => {
                let reason = "they cannot be continued from the leader's log, which is copied from its start";
                self.log_deletion(key, log.start_offset()..log.end_offset(), reason);
                // It may stay in sync, and come to lead before it has been sent the leader's producers.
                let keeps_producers = self.has_format_2() && offset <= log.end_offset();
                let producers = keeps_producers.then(|| log.state().packed_before(offset));
                store.restart_at(log, offset);
                (store.inherit(log, &producers.unwrap_or_default()))
                    .expect("they were just packed");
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
