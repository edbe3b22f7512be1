//! One queue on its partition's leader: its life, its clock and its timers.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::join4;

use super::stock::Stock;
use super::{Claim, Demand};
use crate::shard::replica::Replica;
use crate::shard::{Shard, Store};
use ringlane_common::config::{GroupSettings, IsolationLevel, Ordering};
use ringlane_coordinator::SharePartition;
use ringlane_protocol::ApiError;
use ringlane_protocol::ErrorCode;
use ringlane_protocol::messages::InspectedQueue;
use ringlane_runtime::{Charge, Gate, Signal, now, race, timeout_at, wall_ms, yield_if_due};

/// The struct, its task, and the first node of each of its trees.
pub(super) const HOST_BYTES: usize = 6 << 10;
/// A queue of which nothing has been asked for this long gives back the records that it has read.
const STOCK_LIFE: Duration = Duration::from_secs(5);
/// One that has stored nothing for this long asks whether it still exists.
const QUIET_LIFE: Duration = Duration::from_secs(25);

pub(super) struct QueueHost {
    pub shard: Rc<Shard>,
    pub store: Rc<Store>,
    pub replica: Rc<Replica>,
    pub group: Arc<str>,
    pub leader_epoch: i32,
    pub is_ordered: bool,
    /// With the index of the image that they come from.
    settings: RefCell<(u64, Rc<GroupSettings>)>,
    born: (Instant, i64),
    ending: RefCell<Option<ApiError>>,
    /// Notified of every change.
    pub stirred: Signal,

    /// Blank until the first store.
    pub queue: RefCell<SharePartition>,
    pub stock: RefCell<Stock>,
    charge: RefCell<Charge>,
    /// Fetches, in the order of their arrival. Some may have been answered by other queues.
    pub waiting: RefCell<VecDeque<(Demand, Claim)>>,
    pub reading: Gate,
    pub last_wanted: Cell<Instant>,

    /// Stores are numbered from 1.
    pub stores_asked: Cell<i64>,
    pub stores_begun: Cell<i64>,
    pub stores_done: Cell<i64>,
    pub last_stored: Cell<Instant>,
}

pub(super) fn deposed() -> ApiError {
    ApiError::new(
        ErrorCode::NOT_LEADER_OR_FOLLOWER,
        "This broker no longer leads the partition.",
    )
}

/// Under the code on which clients look the leader up and try again.
pub(super) fn fenced() -> ApiError {
    ApiError::new(
        ErrorCode::NOT_LEADER_OR_FOLLOWER,
        "The queue was changed, which ends all locks.",
    )
}

impl QueueHost {
    pub fn new(
        shard: &Rc<Shard>,
        store: &Rc<Store>,
        replica: Rc<Replica>,
        group: &Arc<str>,
    ) -> Self {
        let image = shard.image();
        let settings = image.group_settings(group);
        Self {
            shard: shard.clone(),
            store: store.clone(),
            leader_epoch: replica.leader_epoch(),
            replica,
            group: group.clone(),
            is_ordered: settings.share_ordering == Ordering::Key,
            settings: RefCell::new((image.index, Rc::new(settings))),
            born: (now(), wall_ms()),
            ending: RefCell::default(),
            stirred: Signal::default(),
            queue: RefCell::default(),
            stock: RefCell::default(),
            charge: RefCell::new(shard.pools.queues.overdraw(HOST_BYTES)),
            waiting: RefCell::default(),
            reading: Gate::default(),
            last_wanted: Cell::new(now()),
            stores_asked: Cell::new(1),
            stores_begun: Cell::new(0),
            stores_done: Cell::new(0),
            last_stored: Cell::new(now()),
        }
    }

    pub async fn run(self: Rc<Self>) {
        // No part is cancelled, since each may be in the middle of a read.
        join4(
            self.keep_stored(),
            self.keep_time(),
            self.serve(),
            self.post_dead_letters(),
        )
        .await;
    }

    /// Nothing is delivered before the start is stored, or a crash could move it.
    pub fn is_loaded(&self) -> bool {
        self.stores_done.get() > 0
    }

    pub fn is_over(&self) -> bool {
        self.ending.borrow().is_some()
    }

    pub fn is_current(&self) -> bool {
        self.replica.leads()
            && self.replica.leader_epoch() == self.leader_epoch
            && self.replica.check_online().is_ok()
            && !self.shard.is_stopping.get()
            && self.is_ordered == (self.settings().share_ordering == Ordering::Key)
    }

    pub fn end(&self, fault: ApiError) {
        if self.is_over() {
            return;
        }
        self.ending.replace(Some(fault.clone()));
        self.shard.queues.remove(self);
        for reply in self
            .waiting
            .take()
            .iter()
            .filter_map(|(_, claim)| claim.take())
        {
            reply.send(vec![(self.replica.log.key(), Err(fault.clone()))]);
        }
        self.stirred.notify();
    }

    /// Waits for a condition on the queue or its replica. False if the host is over.
    pub async fn until(&self, condition: impl Fn() -> bool) -> bool {
        let check = || {
            if !self.is_current() {
                self.end(deposed());
            }
            self.is_over() || condition()
        };
        // The second only has the task woken, which then looks at the condition again.
        race(
            self.stirred.until(check),
            self.replica.changed.until(|| false),
        )
        .await;
        !self.is_over()
    }

    pub async fn pause(&self, duration: Duration) {
        timeout_at(now() + duration, self.until(|| false)).await;
    }

    pub fn settings(&self) -> Rc<GroupSettings> {
        let (image, cached) = (self.shard.image.borrow(), &mut *self.settings.borrow_mut());
        if cached.0 != image.index {
            *cached = (image.index, Rc::new(image.group_settings(&self.group)));
        }
        cached.1.clone()
    }

    pub fn now_ms(&self) -> i64 {
        self.born.1 + (now() - self.born.0).as_millis() as i64
    }

    pub fn reads_committed(&self) -> bool {
        self.settings().share_isolation_level == IsolationLevel::ReadCommitted
    }

    /// Of the records that the group may read.
    pub fn end_offset(&self) -> i64 {
        match self.reads_committed() {
            true => self.replica.last_stable_offset(),
            false => self.replica.high_watermark(),
        }
    }

    pub fn change<T>(
        &self,
        change: impl FnOnce(&mut SharePartition, i64, &GroupSettings) -> T,
    ) -> T {
        let result = change(
            &mut self.queue.borrow_mut(),
            self.now_ms(),
            &self.settings(),
        );
        self.weigh();
        self.stirred.notify();
        result
    }

    pub fn weigh(&self) {
        let bytes = HOST_BYTES + self.queue.borrow().held_bytes() + self.stock.borrow().bytes();
        self.charge.borrow_mut().resize(bytes);
    }

    /// Returns the number of a store that will hold all changes so far.
    pub fn ask_for_store(&self) -> i64 {
        self.stores_asked.set(self.stores_begun.get() + 1);
        self.stirred.notify();
        self.stores_asked.get()
    }

    pub async fn until_stored(&self, store: i64) -> Result<(), ApiError> {
        let outcome = || match self.stores_done.get() >= store {
            true => Some(Ok(())),
            false => self.ending.borrow().clone().map(Err),
        };
        self.stirred.until_some(outcome).await
    }

    pub fn inspect(&self) -> InspectedQueue {
        self.drop_deleted();
        let queue = self.queue.borrow();
        InspectedQueue {
            error_code: ErrorCode::NONE,
            start_offset: queue.start_offset(),
            counts: queue.counts(self.replica.log.start_offset()..self.end_offset()),
        }
    }

    fn next_alarm(&self) -> Instant {
        let instant =
            |ms: i64| self.born.0 + Duration::from_millis((ms - self.born.1).max(0) as u64);
        let due = self.queue.borrow().next_deadline_ms().map(instant);
        let stale = (self.stock.borrow().bytes() > 0).then(|| self.last_wanted.get() + STOCK_LIFE);
        (due.into_iter().chain(stale)).fold(self.last_stored.get() + QUIET_LIFE, Instant::min)
    }

    async fn keep_time(&self) {
        while !self.is_over() {
            let alarm = self.next_alarm();
            timeout_at(alarm, self.until(|| self.next_alarm() < alarm)).await;
            if self.last_wanted.get() + STOCK_LIFE <= now() {
                self.stock.take();
                self.last_wanted.set(now());
            }
            if self.last_stored.get() + QUIET_LIFE <= now() {
                self.last_stored.set(now());
                self.ask_for_store();
            }
            self.change(SharePartition::tick);
            yield_if_due().await;
        }
    }
}
