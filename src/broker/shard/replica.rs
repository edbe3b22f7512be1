//! One partition on this shard: its log, its place in the cluster, and who is waiting for it.

use std::cell::{Cell, RefCell};
use std::cmp::Ordering;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use rustc_hash::FxHashMap;

use super::replication::{Following, Subscription};
use super::waiters::Waiters;
use super::watch::Watch;
use super::{Bounds, Log, Store, Token, WatchId};
use crate::partition::{Holding, Leadership};
use ringlane_common::config::TopicSettings;
use ringlane_metadata::Partition;
use ringlane_protocol::ErrorCode;
use ringlane_protocol::batch::Batch;
use ringlane_runtime::Signal;
use ringlane_storage::RollRule;

pub(super) struct Replica {
    pub log: Rc<Log>,
    pub settings: RefCell<Arc<TopicSettings>>,
    pub partition: RefCell<Arc<Partition>>,
    pub watchers: RefCell<FxHashMap<WatchId, (Rc<Watch>, Token)>>,
    /// What the shard has counted of its producers' memory, and of its aborted transactions'.
    pub producer_memory: Cell<(usize, usize)>,
    pub leadership: RefCell<Option<Leadership>>,
    /// Of its followers, while it leads.
    pub subscriptions: RefCell<Vec<Rc<Subscription>>>,
    pub following: RefCell<Option<Rc<Following>>>,
    /// The log start and high watermark that a leader last sent it.
    pub leader_bounds: Cell<Option<(i64, i64)>>,
    /// Its end is being cut off, so it can neither lead nor follow.
    pub is_cutting: Cell<bool>,
    /// The log's start as a restart would find it, while it follows.
    pub durable_start: Cell<i64>,
    /// Notified when its readable records or its role may have changed.
    pub changed: Signal,
    pub flush_waiters: Waiters,
    pub commit_waiters: Waiters,
    high_watermark: Cell<i64>,
    is_removed: Cell<bool>,
}

impl Replica {
    pub fn new(log: Rc<Log>, settings: Arc<TopicSettings>, partition: Arc<Partition>) -> Self {
        log.set_floor(0);
        Self {
            high_watermark: Cell::new(log.start_offset()),
            durable_start: Cell::new(log.start_offset()),
            log,
            settings: RefCell::new(settings),
            partition: RefCell::new(partition),
            watchers: RefCell::default(),
            producer_memory: Cell::default(),
            leader_bounds: Cell::new(None),
            leadership: RefCell::default(),
            subscriptions: RefCell::default(),
            following: RefCell::default(),
            is_cutting: Cell::new(false),
            changed: Signal::default(),
            flush_waiters: Waiters::default(),
            commit_waiters: Waiters::default(),
            is_removed: Cell::new(false),
        }
    }

    /// Records before it are committed: they never vanish, and consumers may see them.
    pub fn high_watermark(&self) -> i64 {
        self.high_watermark.get()
    }

    /// Every record before it is committed, and so is the end of its transaction, if it has one.
    pub fn last_stable_offset(&self) -> i64 {
        let unstable = self.log.state().transactions().first_unstable_offset();
        let bound = unstable.map_or(i64::MAX, |offset| offset.max(self.log.start_offset()));
        bound.min(self.high_watermark())
    }

    pub fn bounds(&self) -> Bounds {
        Bounds {
            log_start: self.log.start_offset(),
            last_stable: self.last_stable_offset(),
            high_watermark: self.high_watermark(),
        }
    }

    pub fn leader_epoch(&self) -> i32 {
        self.partition.borrow().leader_epoch
    }

    pub fn leads(&self) -> bool {
        self.leadership.borrow().is_some()
    }

    /// Whether an earlier leader may have committed more than this one yet knows of.
    pub fn is_watermark_behind(&self) -> bool {
        self.leadership
            .borrow()
            .as_ref()
            .is_none_or(|leadership| self.high_watermark() < leadership.epoch_start)
    }

    pub fn is_removed(&self) -> bool {
        self.is_removed.get()
    }

    /// Whoever has waited must ask again before changing the log.
    pub fn check_online(&self) -> Result<(), ErrorCode> {
        if self.is_removed.get() {
            Err(ErrorCode::NOT_LEADER_OR_FOLLOWER)
        } else if self.log.damage().is_some() {
            Err(ErrorCode::KAFKA_STORAGE_ERROR)
        } else {
            Ok(())
        }
    }

    /// Compares the epoch that a client knows, if it gave one.
    pub fn check_epoch(&self, known: i32) -> Result<(), ErrorCode> {
        match known.cmp(&self.leader_epoch()) {
            Ordering::Less if known != -1 => Err(ErrorCode::FENCED_LEADER_EPOCH),
            Ordering::Greater => Err(ErrorCode::UNKNOWN_LEADER_EPOCH),
            _ => Ok(()),
        }
    }

    /// The largest epoch that is not above `epoch`, and where it ends.
    pub fn end_of_epoch(&self, epoch: i32) -> Option<(i32, i64)> {
        match epoch.cmp(&self.leader_epoch()) {
            Ordering::Less if epoch >= 0 => Some(self.log.end_of_epoch(epoch)),
            Ordering::Equal => Some((epoch, self.log.end_offset())),
            _ => None,
        }
    }

    pub fn roll_rule(&self) -> RollRule {
        let settings = self.settings.borrow();
        RollRule {
            segment_bytes: settings
                .internal_segment_bytes
                .unwrap_or(settings.segment_bytes) as u64,
            segment_ms: settings.segment_ms,
        }
    }

    /// Gives the batch its offset and epoch, and appends it. Followers get it while it is being flushed.
    pub fn append(&self, store: &Store, batch: &mut Batch, append_ms: Option<i64>) {
        assert!(self.leads(), "only a leader gives records their offsets");
        assert!(
            self.log.last_epoch() <= Some(self.leader_epoch()),
            "leader epochs never fall within a log"
        );
        (batch.header.base_offset, batch.header.leader_epoch) =
            (self.log.end_offset(), self.leader_epoch());
        store.append(&self.log, batch, self.roll_rule(), append_ms);
        self.alert_followers();
    }

    /// Calls `waiter` once all that has been appended is committed, which may be at once. With no
    /// deadline it waits for as long as the replica leads, however few are in sync.
    pub fn when_committed(
        &self,
        deadline: Option<Instant>,
        waiter: impl FnOnce(Result<(), ErrorCode>) + 'static,
    ) {
        match self.log.end_offset() {
            end if end <= self.high_watermark() => waiter(Ok(())),
            end => self.commit_waiters.add(end, deadline, waiter),
        }
    }

    /// What all in-sync replicas hold, if this one leads and enough are in sync.
    pub fn common_holding(&self) -> Option<Holding> {
        let own = Holding {
            start: self.log.start_offset(),
            flushed: self.log.flushed_offset(),
        };
        self.leadership
            .borrow()
            .as_ref()?
            .common(&self.partition.borrow(), own)
    }

    /// Moves a leader's high watermark. Watches that should now report are added to `woken`.
    pub fn advance(&self, woken: &mut Vec<Rc<Watch>>) {
        self.flush_waiters.reach(self.log.flushed_offset());
        let moved = self
            .common_holding()
            .is_some_and(|common| self.raise_high_watermark(common.flushed, woken));
        let floor = match &*self.leadership.borrow() {
            Some(leadership) if self.settings.borrow().cleanup_policy.compact => {
                leadership.floor(self.high_watermark())
            }
            _ => self.log.floor(),
        };
        if self.log.set_floor(floor) || moved {
            self.subscriptions
                .borrow()
                .iter()
                .for_each(Subscription::remind);
            self.commit_waiters.reach(self.high_watermark());
        }
    }

    pub fn raise_high_watermark(&self, offset: i64, woken: &mut Vec<Rc<Watch>>) -> bool {
        let is_higher = offset > self.high_watermark();
        if is_higher {
            assert!(
                offset <= self.log.flushed_offset(),
                "what is committed is flushed here"
            );
            self.high_watermark.set(offset);
            self.log.state_mut().settle(offset);
            self.alert_watchers(woken);
        }
        is_higher
    }

    /// After a cut, which lowers it only if an election was unclean.
    pub fn confine_high_watermark(&self) {
        self.high_watermark
            .update(|offset| offset.clamp(self.log.start_offset(), self.log.end_offset()));
    }

    pub fn alert_watchers(&self, woken: &mut Vec<Rc<Watch>>) {
        self.changed.notify();
        for (watch, token) in self.watchers.borrow().values() {
            if watch.alert(*token) {
                woken.push(watch.clone());
            }
        }
    }

    pub fn alert_followers(&self) {
        self.subscriptions
            .borrow()
            .iter()
            .for_each(Subscription::alert);
    }

    /// Its followers ask again when they see the new epoch.
    pub fn end_epoch(&self) {
        self.leadership.take();
        self.changed.notify();
        self.subscriptions
            .take()
            .iter()
            .for_each(|subscription| subscription.end());
    }

    pub fn abdicate(&self) {
        self.end_epoch();
        for waiters in [&self.flush_waiters, &self.commit_waiters] {
            waiters.fail(ErrorCode::NOT_LEADER_OR_FOLLOWER, |_| true);
        }
    }

    pub fn stop_following(&self) {
        self.following.take().inspect(|following| following.end());
    }

    pub fn remove(&self, woken: &mut Vec<Rc<Watch>>) {
        self.is_removed.set(true);
        self.alert_watchers(woken);
        self.watchers.take();
        self.abdicate();
        self.stop_following();
    }
}
