//! Carries out what [`FollowerState`](crate::partition::FollowerState) decides: appends the leader's records,
//! takes its offsets, or truncates.

use std::rc::Rc;

use bytes::Bytes;
use ringlane_metadata::is_internal;
use ringlane_protocol::{LeaderEpoch, Offset, Timestamp, batch};
use ringlane_runtime::spawn;
use ringlane_schema::peer::{AppendTimeT, PartitionDataKind, PartitionDataT};
use ringlane_storage::ReadError;

use super::{FollowerFetch, ReplicaFetcherManager};
use crate::partition::{Divergence, FollowerAction, LeaderResponse, Truncation};
use crate::replica::{DeletionReason, Replica, ShardDelayedFetch, log_deletion};
use crate::shard::Store;

impl ReplicaFetcherManager {
    pub(super) fn process_partition_data(
        self: &Rc<Self>,
        store: &Rc<Store>,
        fetch: &Rc<FollowerFetch>,
        data: &PartitionDataT,
        batches: &Bytes,
        times: &[AppendTimeT],
    ) {
        let replica = &fetch.replica;
        // The leader may have seen the cluster version rise before this node has.
        let times = if self.context.has_cluster_version_2() {
            times
        } else {
            &[]
        };
        let (start_offset, high_watermark) =
            (Offset(data.start_offset), Offset(data.high_watermark));
        let response = match data.kind {
            PartitionDataKind::Records => LeaderResponse::Records {
                base_offset: Offset(data.at.offset),
                high_watermark,
            },
            PartitionDataKind::DivergingEpoch => LeaderResponse::Diverged(Divergence::Epoch {
                epoch: LeaderEpoch(data.at.epoch),
                end_offset: Offset(data.at.offset),
            }),
            PartitionDataKind::OutOfRange => LeaderResponse::Diverged(Divergence::OutOfRange),
            _ => LeaderResponse::Unknown,
        };
        let action = fetch
            .state
            .borrow_mut()
            .on_response(&*replica.log, start_offset, response);
        match action {
            FollowerAction::Append => {
                replica.set_leader_offsets(start_offset, high_watermark);
                replica.log.set_fully_replicated_offset(Offset(data.floor));
                if let Some(first) = times.first() {
                    store.set_unknown_append_times(&replica.log, Timestamp(first.time_ms));
                }
                let mut woken = Vec::new();
                // Before the append, since advancing the log start offset may be what frees a full disk.
                self.apply_leader_offsets(store, fetch, &mut woken);
                self.fetches.complete_delayed_fetches(woken);
                if !batches.is_empty() && !self.append_as_follower(store, replica, batches, times) {
                    // The periodic replica check starts another fetch.
                    replica.stop_fetching();
                }
            }
            FollowerAction::Truncate(truncation) => {
                replica.begin_truncation();
                spawn(
                    self.clone()
                        .truncate(store.clone(), replica.clone(), truncation),
                );
            }
            FollowerAction::Ignore => {}
            FollowerAction::FetchAgain => {
                replica.stop_fetching();
                self.start_fetching(replica);
            }
        }
    }

    /// False if the disk has no room for the snapshot, in which case the records after it must not be appended.
    pub(super) fn load_producer_snapshot(
        &self,
        store: &Rc<Store>,
        fetch: &Rc<FollowerFetch>,
        packed: &[u8],
    ) -> Result<bool, String> {
        if !self.context.has_cluster_version_2() {
            return Err("the leader is of a cluster version that this node has yet to see".into());
        }
        if !packed.is_empty() && !self.replicas.has_disk_space(store, packed.len()) {
            // The periodic replica check starts another fetch.
            fetch.replica.stop_fetching();
            return Ok(false);
        }
        store.load_producer_snapshot(&fetch.replica.log, packed)?;
        self.replicas.count_producers(&fetch.replica);
        let (store, fetch) = (store.clone(), fetch.clone());
        spawn(async move {
            store.until_durable().await;
            fetch.report();
        });
        Ok(true)
    }

    fn append_as_follower(
        &self,
        store: &Store,
        replica: &Replica,
        batches: &Bytes,
        times: &[AppendTimeT],
    ) -> bool {
        let key = replica.log.key();
        let is_internal = || {
            self.context
                .image()
                .topic_by_id(key.topic_id)
                .is_some_and(|topic| is_internal(&topic.name))
        };
        let are_markers =
            || batch::batches(batches).all(|it| it.is_ok_and(|it| it.header.is_control()));
        if !self.replicas.has_disk_space(store, batches.len())
            && !((is_internal() || are_markers()) && store.spare_bytes_for_own_records() > 0)
        {
            return false;
        }
        let config = replica.roll_config();
        let copied = batch::batches(batches).try_for_each(|batch| {
            let batch = batch.map_err(|error| error.to_string())?;
            let index = times.partition_point(|it| it.end_offset <= batch.header.last_offset());
            store.append_as_follower(
                &replica.log,
                &batch,
                config,
                times.get(index).map(|it| Timestamp(it.time_ms)),
            )
        });
        self.replicas.count_producers(replica);
        self.replicas.count_segments(replica);
        copied.inspect_err(|problem| tracing::warn!(%key.topic_id, key.partition, problem, "cannot copy the leader's records")).is_ok()
    }

    /// Call when a follower's log has been flushed.
    pub fn on_flush(
        &self,
        store: &Rc<Store>,
        replica: &Replica,
        woken: &mut Vec<Rc<ShardDelayedFetch>>,
    ) {
        let fetch = replica.follower_fetch();
        if let Some(fetch) = fetch.filter(|_| !self.context.is_stopping()) {
            self.apply_leader_offsets(store, &fetch, woken);
            fetch.report();
        }
    }

    fn apply_leader_offsets(
        &self,
        store: &Rc<Store>,
        fetch: &FollowerFetch,
        woken: &mut Vec<Rc<ShardDelayedFetch>>,
    ) {
        let (replica, state) = (&fetch.replica, *fetch.state.borrow());
        let flushed = replica.log.flushed_offset();
        replica.raise_high_watermark(state.high_watermark(flushed), woken);
        let start = state.log_start_offset(flushed);
        if start > replica.log.log_start_offset() {
            let offsets = replica.log.log_start_offset()..start;
            log_deletion(
                &self.context,
                replica.log.key(),
                offsets,
                DeletionReason::LeaderLogStart,
            );
            store.advance_log_start_offset(&replica.log, start);
            replica.clamp_high_watermark();
            replica.wake_delayed_fetches(woken);
        }
        // The leader is told only a durable log start offset. That may also have advanced while this replica
        // led.
        let start = replica.log.log_start_offset();
        if start > replica.durable_start() {
            let (store, replica) = (store.clone(), replica.clone());
            spawn(async move {
                store.until_durable().await;
                replica.advance_durable_start(start);
                replica.follower_fetch().inspect(|fetch| fetch.report());
            });
        }
    }

    async fn truncate(
        self: Rc<Self>,
        store: Rc<Store>,
        replica: Rc<Replica>,
        truncation: Truncation,
    ) {
        let (log, key) = (&replica.log, replica.log.key());
        let is_done = match truncation {
            Truncation::To(offset) => {
                if offset < replica.high_watermark() {
                    tracing::error!(%key.topic_id, key.partition, %offset, "dropping committed records, which the leader lacks after an unclean election");
                }
                log_deletion(
                    &self.context,
                    key,
                    offset..log.log_end_offset(),
                    DeletionReason::Truncation,
                );
                match store.truncate(log, offset).await {
                    Err(ReadError::Damaged(_)) => self
                        .repairs
                        .repair(&store, &replica, Some(offset))
                        .await
                        .1
                        .is_ok(),
                    outcome => outcome.is_ok(),
                }
            }
            Truncation::FullyAndStartAt(offset) => {
                log_deletion(
                    &self.context,
                    key,
                    log.log_start_offset()..log.log_end_offset(),
                    DeletionReason::FullTruncation,
                );
                // The replica may stay in the ISR, and become leader before it has the leader's producer
                // snapshot. So it keeps its own state of the producers before `offset`.
                // Test: `a_late_retry_is_stored_once`.
                let keeps_producers =
                    self.context.has_cluster_version_2() && offset <= log.log_end_offset();
                let producers =
                    keeps_producers.then(|| log.producer_state().snapshot_before(offset));
                store.truncate_fully_and_start_at(log, offset);
                (store.load_producer_snapshot(log, &producers.unwrap_or_default()))
                    .expect("they were just packed");
                store.until_durable().await;
                true
            }
        };
        replica.end_truncation();
        self.replicas.count_producers(&replica);
        // After a failure, the periodic replica check tries again.
        if is_done && replica.check_online().is_ok() {
            (self.on_truncated)(&replica);
        }
    }
}
