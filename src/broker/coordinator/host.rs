//! One coordinator and its partition: loading it, appending its records, and holding its replies
//! back until those are committed.

use std::cell::{Cell, RefCell};
use std::error::Error;
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use ringlane_coordinator::{Context, Coordinator, Effects, HOST_TASK, Unpacker, pack};
use ringlane_protocol::batch::Batch;
use ringlane_protocol::{ErrorCode, LeaderEpoch, Offset, Timestamp};
use ringlane_runtime::{ReplyTo, Signal, now, wall_ms};
use slab::Slab;

use super::{CoordinatorKind, CoordinatorRuntime};
use crate::replica::Replica;
use crate::shard::Store;

/// Storage does not announce damage, so a coordinator with waiting calls checks its log this often.
const HEALTH_INTERVAL: Duration = Duration::from_secs(1);

/// Where a reply goes. With `None` it goes to [`CoordinatorKind::start_task`].
type Destination<M> = Option<ReplyTo<<M as Coordinator>::Reply>>;
type Replies<M> = Vec<(Destination<M>, <M as Coordinator>::Reply)>;

pub struct CoordinatorHost<M: CoordinatorKind> {
    runtime: Weak<CoordinatorRuntime<M>>,
    pub replica: Rc<Replica>,
    pub store: Rc<Store>,
    pub leader_epoch: LeaderEpoch,
    commit_timeout: Duration,
    /// The coordinator once it is loaded, or else the error that calls get.
    pub coordinator: RefCell<Result<M, ErrorCode>>,
    /// Set for good once it is unloaded, or a commit has failed.
    pub is_ended: Cell<bool>,
    pub held_bytes: Cell<usize>,
    /// Calls that the coordinator has yet to answer.
    pub pending_calls: RefCell<Slab<ReplyTo<M::Reply>>>,
    /// The replies of each step that is not yet committed.
    uncommitted: RefCell<Slab<Replies<M>>>,
    /// When the host's task will next tick, unless `wakeup` is notified.
    pub next_tick: Cell<Option<Instant>>,
    pub wakeup: Signal,
}

impl<M: CoordinatorKind> CoordinatorHost<M> {
    pub fn new(
        runtime: &Rc<CoordinatorRuntime<M>>,
        replica: Rc<Replica>,
        store: Rc<Store>,
    ) -> Self {
        let timeout_ms = runtime.context.image().settings.offsets_commit_timeout_ms;
        Self {
            runtime: Rc::downgrade(runtime),
            commit_timeout: Duration::from_millis(timeout_ms as u64),
            leader_epoch: replica.leader_epoch(),
            replica,
            store,
            coordinator: RefCell::new(Err(ErrorCode::COORDINATOR_LOAD_IN_PROGRESS)),
            is_ended: Cell::new(false),
            held_bytes: Cell::new(0),
            pending_calls: RefCell::default(),
            uncommitted: RefCell::default(),
            next_tick: Cell::new(None),
            wakeup: Signal::default(),
        }
    }

    pub(super) fn needs_earlier_tick(&self) -> bool {
        self.next_deadline().is_some_and(|next| {
            self.next_tick
                .get()
                .is_none_or(|next_tick| next < next_tick)
        })
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        let deadline = self.coordinator.borrow().as_ref().ok()?.next_deadline();
        let is_awaited =
            !self.pending_calls.borrow().is_empty() || !self.uncommitted.borrow().is_empty();
        let check = is_awaited.then(|| now() + HEALTH_INTERVAL);
        deadline.into_iter().chain(check).min()
    }

    /// Waits until the log is committed to its end. False if it may never be, or the coordinator is unloaded.
    async fn until_committed(self: &Rc<Self>) -> bool {
        let outcome = Rc::new(Cell::new(None));
        let (host, result) = (self.clone(), outcome.clone());
        self.replica.when_committed(None, move |committed| {
            result.set(Some(committed.is_ok()));
            host.wakeup.notify();
        });
        let finished = || self.is_ended.get().then_some(false).or(outcome.get());
        self.wakeup.until_some(finished).await
    }

    /// Rebuilds the coordinator from its log. If that ends in the middle of a write of several batches, it also
    /// returns the batches that finish the write.
    /// Test: `a_commit_of_many_batches_is_loaded_wholly_or_not_at_all`.
    pub async fn replay(self: &Rc<Self>) -> Result<(M, Vec<Batch>), Box<dyn Error>> {
        if !self.until_committed().await {
            return Err("the end of its log was not committed".into());
        }
        let mut coordinator = M::new(fastrand::u64(..));
        let mut apply = |key: &[u8], value: Option<&[u8]>| coordinator.replay(key, value);
        let (log, mut unpacker) = (&self.replica.log, Unpacker::default());
        let visit = |batch: &Batch, _| {
            if self.is_ended.get() {
                return Some("it was unloaded".into());
            }
            let error = unpacker.unpack(batch, &mut apply).err()?;
            Some(format!("at offset {}: {error}", batch.header.base_offset))
        };
        if let Some(problem) = self
            .store
            .scan(log, Offset::ZERO, log.log_end_offset(), visit)
            .await?
        {
            return Err(problem.into());
        }
        let remainder = unpacker.remainder(Timestamp(wall_ms()))?;
        for batch in &remainder {
            unpacker.unpack(batch, &mut apply)?;
        }
        Ok((coordinator, remainder))
    }

    /// Appends the batches, and sends the replies once those and all before them are committed.
    pub fn commit(self: &Rc<Self>, batches: Vec<Batch>, replies: Replies<M>) {
        if batches.is_empty() && replies.is_empty() {
            return;
        }
        let append_ms =
            (self.runtime.upgrade()).and_then(|it| it.context.append_ms(it.context.time()));
        for mut batch in batches {
            self.replica.append(&self.store, &mut batch, append_ms);
        }
        let (host, slot) = (self.clone(), self.uncommitted.borrow_mut().insert(replies));
        self.replica
            .when_committed(Some(now() + self.commit_timeout), move |committed| {
                if committed.is_err() {
                    host.is_ended.set(true);
                    host.wakeup.notify();
                } else if !host.is_ended.get() {
                    let replies = host.uncommitted.borrow_mut().remove(slot);
                    for (reply_to, reply) in replies {
                        match (reply_to, host.runtime.upgrade()) {
                            (Some(reply_to), _) => reply_to.send(reply),
                            (None, Some(runtime)) => M::start_task(runtime, host.clone(), reply),
                            (None, None) => {}
                        }
                    }
                }
            });
    }

    pub(super) fn apply_effects(self: &Rc<Self>, Effects { records, replies }: Effects<M::Reply>) {
        let reply_to = |call_id| self.pending_calls.borrow_mut().remove(call_id as usize);
        let address = |(call_id, reply)| ((call_id != HOST_TASK).then(|| reply_to(call_id)), reply);
        let replies = replies.into_iter().map(address).collect();
        self.commit(pack(records, Timestamp(wall_ms())), replies);
    }

    /// Unloads the coordinator for good, and fails every waiting call.
    pub(super) fn unload(&self, context: &Context) {
        const ERROR: ErrorCode = ErrorCode::NOT_COORDINATOR;
        self.is_ended.set(true);
        if let Ok(coordinator) = self.coordinator.replace(Err(ERROR)) {
            let mut pending_calls = self.pending_calls.take();
            for (call_id, reply) in coordinator.unload(ERROR, context) {
                if let Some(reply_to) = pending_calls.try_remove(call_id as usize) {
                    reply_to.send(reply);
                }
            }
        }
        for (reply_to, mut reply) in self.uncommitted.take().drain().flatten() {
            if let Some(reply_to) = reply_to {
                M::fail(&mut reply, ERROR);
                reply_to.send(reply);
            }
        }
        self.wakeup.notify();
    }
}
