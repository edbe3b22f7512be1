//! One coordinator and its partition: loading it, appending its records, and holding its replies
//! back until those are committed.

use std::cell::{Cell, RefCell};
use std::error::Error;
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use slab::Slab;

use super::Hosted;
use crate::shard::replica::Replica;
use crate::shard::{Shard, Store};
use ringlane_coordinator::{Context, Coordinator, Effects, HOST_TASK, Unpacker, pack};
use ringlane_protocol::ErrorCode;
use ringlane_protocol::batch::Batch;
use ringlane_runtime::{ReplyTo, Signal, now, wall_ms};

/// Storage tells nobody when it finds damage, so a host on which calls wait looks this often.
const HEALTH_INTERVAL: Duration = Duration::from_secs(1);

/// Where a reply goes. `None` makes it an errand.
type Asker<M> = Option<ReplyTo<<M as Coordinator>::Reply>>;
type Replies<M> = Vec<(Asker<M>, <M as Coordinator>::Reply)>;

pub(in crate::shard) struct Host<M: Coordinator> {
    shard: Weak<Shard>,
    pub replica: Rc<Replica>,
    pub store: Rc<Store>,
    pub leader_epoch: i32,
    commit_patience: Duration,
    /// Or the error that calls get instead.
    pub coordinator: RefCell<Result<M, ErrorCode>>,
    /// Set for good once it is unloaded, or a commit has failed.
    pub is_over: Cell<bool>,
    pub held_bytes: Cell<usize>,
    /// Calls that the coordinator has yet to answer.
    pub tickets: RefCell<Slab<ReplyTo<M::Reply>>>,
    /// The replies of each step that is not yet committed.
    uncommitted: RefCell<Slab<Replies<M>>>,
    /// When the host's task will next tick, unless `hurried` is notified.
    pub alarm: Cell<Option<Instant>>,
    pub hurried: Signal,
}

impl<M: Hosted> Host<M> {
    pub fn new(shard: &Rc<Shard>, replica: Rc<Replica>, store: Rc<Store>) -> Self {
        let patience_ms = shard.image().settings.offsets_commit_timeout_ms;
        Self {
            shard: Rc::downgrade(shard),
            commit_patience: Duration::from_millis(patience_ms as u64),
            leader_epoch: replica.leader_epoch(),
            replica,
            store,
            coordinator: RefCell::new(Err(ErrorCode::COORDINATOR_LOAD_IN_PROGRESS)),
            is_over: Cell::new(false),
            held_bytes: Cell::new(0),
            tickets: RefCell::default(),
            uncommitted: RefCell::default(),
            alarm: Cell::new(None),
            hurried: Signal::default(),
        }
    }

    pub fn wants_earlier_alarm(&self) -> bool {
        self.next_alarm()
            .is_some_and(|next| self.alarm.get().is_none_or(|alarm| next < alarm))
    }

    pub fn next_alarm(&self) -> Option<Instant> {
        let deadline = self.coordinator.borrow().as_ref().ok()?.next_deadline();
        let is_awaited = !self.tickets.borrow().is_empty() || !self.uncommitted.borrow().is_empty();
        let check = is_awaited.then(|| now() + HEALTH_INTERVAL);
        deadline.into_iter().chain(check).min()
    }

    /// Waits until the log is committed to its end. False if it may never be, or the host is over.
    async fn until_committed(self: &Rc<Self>) -> bool {
        let outcome = Rc::new(Cell::new(None));
        let (host, told) = (self.clone(), outcome.clone());
        self.replica.when_committed(None, move |committed| {
            told.set(Some(committed.is_ok()));
            host.hurried.notify();
        });
        let settled = || self.is_over.get().then_some(false).or(outcome.get());
        self.hurried.until_some(settled).await
    }

    /// Also returns what must be appended first, if the log ends in the middle of a step.
    pub async fn replay(self: &Rc<Self>) -> Result<(M, Vec<Batch>), Box<dyn Error>> {
        if !self.until_committed().await {
            return Err("the end of its log was not committed".into());
        }
        let mut coordinator = M::new(fastrand::u64(..));
        let mut apply = |key: &[u8], value: Option<&[u8]>| coordinator.replay(key, value);
        let (log, mut unpacker) = (&self.replica.log, Unpacker::default());
        let visit = |batch: &Batch, _| {
            if self.is_over.get() {
                return Some("it was unloaded".into());
            }
            let error = unpacker.unpack(batch, &mut apply).err()?;
            Some(format!("at offset {}: {error}", batch.header.base_offset))
        };
        if let Some(problem) = self.store.scan(log, 0, log.end_offset(), visit).await? {
            return Err(problem.into());
        }
        let remainder = unpacker.remainder(wall_ms())?;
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
        let append_ms = (self.shard.upgrade()).and_then(|shard| shard.append_ms(shard.time()));
        for mut batch in batches {
            self.replica.append(&self.store, &mut batch, append_ms);
        }
        let (host, place) = (self.clone(), self.uncommitted.borrow_mut().insert(replies));
        self.replica
            .when_committed(Some(now() + self.commit_patience), move |committed| {
                if committed.is_err() {
                    host.is_over.set(true);
                    host.hurried.notify();
                } else if !host.is_over.get() {
                    let replies = host.uncommitted.borrow_mut().remove(place);
                    for (asker, reply) in replies {
                        match (asker, host.shard.upgrade()) {
                            (Some(asker), _) => asker.send(reply),
                            (None, Some(shard)) => M::start_errand(shard, host.clone(), reply),
                            (None, None) => {}
                        }
                    }
                }
            });
    }

    pub fn carry_out(self: &Rc<Self>, Effects { records, replies }: Effects<M::Reply>) {
        let asker = |ticket| self.tickets.borrow_mut().remove(ticket as usize);
        let redeem = |(ticket, reply)| ((ticket != HOST_TASK).then(|| asker(ticket)), reply);
        let replies = replies.into_iter().map(redeem).collect();
        self.commit(pack(records, wall_ms()), replies);
    }

    /// Ends it for good, and refuses every call that waits.
    pub fn unload(&self, context: &Context) {
        const ERROR: ErrorCode = ErrorCode::NOT_COORDINATOR;
        self.is_over.set(true);
        if let Ok(coordinator) = self.coordinator.replace(Err(ERROR)) {
            let mut tickets = self.tickets.take();
            for (ticket, reply) in coordinator.unload(ERROR, context) {
                if let Some(asker) = tickets.try_remove(ticket as usize) {
                    asker.send(reply);
                }
            }
        }
        for (asker, mut reply) in self.uncommitted.take().drain().flatten() {
            if let Some(asker) = asker {
                M::fail(&mut reply, ERROR);
                asker.send(reply);
            }
        }
        self.hurried.notify();
    }
}
