//! The table of a shard's logs, and the counter that numbers the changes to them.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use ringlane_protocol::TopicIdPartition;
use rustc_hash::FxHashMap;

use crate::journal::entry::Change;
use crate::log::contents::Contents;
use crate::log::producer_tracker::ProducerTracker;
use crate::log::{Log, LogName};
use crate::store::Store;

pub(crate) struct LogTable<S> {
    by_incarnation: RefCell<FxHashMap<u64, Rc<Log<S>>>>,
    next_change: Cell<u64>,
}

impl<S: ProducerTracker> LogTable<S> {
    pub fn new(by_incarnation: FxHashMap<u64, Rc<Log<S>>>, next_change: u64) -> Self {
        Self {
            by_incarnation: RefCell::new(by_incarnation),
            next_change: Cell::new(next_change),
        }
    }

    pub fn all(&self) -> Vec<Rc<Log<S>>> {
        self.by_incarnation.borrow().values().cloned().collect()
    }

    pub fn incarnations(&self) -> Vec<u64> {
        self.by_incarnation.borrow().keys().copied().collect()
    }

    pub fn get(&self, incarnation: u64) -> Option<Rc<Log<S>>> {
        self.by_incarnation.borrow().get(&incarnation).cloned()
    }

    pub fn count(&self) -> usize {
        self.by_incarnation.borrow().len()
    }

    pub fn size_bytes(&self) -> u64 {
        self.by_incarnation
            .borrow()
            .values()
            .map(|log| log.size_bytes())
            .sum()
    }

    /// The number that the next change will get.
    pub fn next_change(&self) -> u64 {
        self.next_change.get()
    }

    fn take_change_number(&self) -> u64 {
        self.next_change.replace(self.next_change.get() + 1)
    }

    fn contains(&self, incarnation: u64) -> bool {
        self.by_incarnation.borrow().contains_key(&incarnation)
    }

    fn insert(&self, log: Rc<Log<S>>) {
        let incarnation = log.name().incarnation;
        self.by_incarnation.borrow_mut().insert(incarnation, log);
    }

    fn remove(&self, incarnation: u64) {
        self.by_incarnation.borrow_mut().remove(&incarnation);
    }
}

impl<S: ProducerTracker> Store<S> {
    pub fn logs(&self) -> Vec<Rc<Log<S>>> {
        self.log_table().all()
    }

    pub fn create(&self, key: TopicIdPartition, slot: u32) -> Rc<Log<S>> {
        let name = LogName {
            key,
            slot,
            incarnation: fastrand::u64(..),
        };
        let number = self.take_change_number();
        let log = Rc::new(Log::new(name, Contents::new(number)));
        self.log_table().insert(log.clone());
        self.enqueue(&log, number, Change::Create { key, slot }, Vec::new());
        log
    }

    /// Deletes the log and, once that is durable, its files. The log must not be changed afterwards.
    pub fn delete(&self, log: &Rc<Log<S>>) {
        self.log_table().remove(log.name().incarnation);
        let mut segments = Vec::from(log.contents().segments().clone());
        segments.extend(std::mem::take(&mut log.contents_mut().drafts).into_values());
        self.enqueue(log, self.take_change_number(), Change::Delete, segments);
    }

    /// False once the log is deleted.
    pub(crate) fn holds(&self, log: &Log<S>) -> bool {
        self.log_table().contains(log.name().incarnation)
    }

    pub(crate) fn is_serving(&self, log: &Log<S>) -> bool {
        self.holds(log) && log.damage().is_none()
    }

    pub(crate) fn take_change_number(&self) -> u64 {
        self.log_table().take_change_number()
    }
}
