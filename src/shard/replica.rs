//! One partition on this shard: its log, its place in the cluster, and who is waiting for it.

use std::cell::{Cell, RefCell};
use std::cmp::Ordering;
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::watch::Watch;
use super::{Bounds, Log, Store, Token, WatchId};
use crate::cluster::Partition;
use crate::config::TopicSettings;
use crate::protocol::ErrorCode;
use crate::protocol::batch::Batch;
use crate::storage::RollRule;

/// Told once, that its records are committed or that they may never be.
type Waiter = Box<dyn FnOnce(Result<(), ErrorCode>)>;

pub(super) struct Replica {
    pub log: Rc<Log>,
    pub settings: RefCell<Arc<TopicSettings>>,
    pub partition: RefCell<Arc<Partition>>,
    pub watchers: RefCell<FxHashMap<WatchId, (Rc<Watch>, Token)>>,
    /// The epoch and sequence at which unknown producers were refused for a cause that passes.
    pub turned_away: RefCell<FxHashMap<i64, (i16, i32)>>,
    high_watermark: Cell<i64>,
    /// By the offset that the high watermark must reach, which never falls along the queue.
    waiters: RefCell<VecDeque<(i64, Waiter)>>,
    is_removed: Cell<bool>,
}

impl Replica {
    pub fn new(log: Rc<Log>, settings: Arc<TopicSettings>, partition: Arc<Partition>) -> Self {
        Self {
            high_watermark: Cell::new(log.flushed_offset()),
            log,
            settings: RefCell::new(settings),
            partition: RefCell::new(partition),
            watchers: RefCell::default(),
            turned_away: RefCell::default(),
            waiters: RefCell::default(),
            is_removed: Cell::new(false),
        }
    }

    /// Records before it are committed: they never vanish, and consumers may see them.
    pub fn high_watermark(&self) -> i64 {
        self.high_watermark.get()
    }

    pub fn bounds(&self) -> Bounds {
        Bounds {
            log_start: self.log.start_offset(),
            high_watermark: self.high_watermark(),
        }
    }

    pub fn leader_epoch(&self) -> i32 {
        self.partition.borrow().leader_epoch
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

    /// Gives the batch its offset and epoch, and appends it.
    pub fn append(&self, store: &Store, batch: &mut Batch, now_ms: i64) {
        (batch.header.base_offset, batch.header.leader_epoch) =
            (self.log.end_offset(), self.leader_epoch());
        let settings = self.settings.borrow();
        let rule = RollRule {
            segment_bytes: settings.segment_bytes as u64,
            segment_ms: settings.segment_ms,
        };
        store.append(&self.log, batch, rule, now_ms);
    }

    /// Calls `waiter` once all that has been appended is committed, which may be at once.
    pub fn when_committed(&self, waiter: impl FnOnce(Result<(), ErrorCode>) + 'static) {
        match self.log.end_offset() {
            end if end <= self.high_watermark() => waiter(Ok(())),
            end => self.waiters.borrow_mut().push_back((end, Box::new(waiter))),
        }
    }

    /// Moves the high watermark after a flush. Watches that should now report are added to `woken`.
    pub fn advance(&self, woken: &mut Vec<Rc<Watch>>) {
        let high_watermark = self.log.flushed_offset();
        if self.high_watermark.replace(high_watermark) < high_watermark {
            self.alert_watchers(woken);
            let next = || {
                self.waiters
                    .borrow_mut()
                    .pop_front_if(|(offset, _)| *offset <= high_watermark)
            };
            std::iter::from_fn(next).for_each(|(_, waiter)| waiter(Ok(())));
        }
    }

    pub fn alert_watchers(&self, woken: &mut Vec<Rc<Watch>>) {
        for (watch, token) in self.watchers.borrow().values() {
            if watch.alert(*token) {
                woken.push(watch.clone());
            }
        }
    }

    pub fn remove(&self, woken: &mut Vec<Rc<Watch>>) {
        self.is_removed.set(true);
        self.alert_watchers(woken);
        self.watchers.take();
        self.waiters
            .take()
            .into_iter()
            .for_each(|(_, waiter)| waiter(Err(ErrorCode::NOT_LEADER_OR_FOLLOWER)));
    }
}
