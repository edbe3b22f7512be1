//! What clients have been told, and the promises that it must keep.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};

use super::groups::Members;
use super::queues::Jobs;
use super::retention::Retained;
use super::retries::Retries;
use super::table::Table;
use super::topics::Topics;
use super::transactions::Ledger;

#[derive(Default)]
pub struct History {
    /// By partition and offset: every record that was acknowledged with acks=all, or read.
    promised: RefCell<BTreeMap<(i32, i64), String>>,
    /// By partition: the highest start that was asked for, and the highest that was acknowledged.
    pub trims: RefCell<BTreeMap<i32, (i64, i64)>>,
    /// Acknowledged offsets, with their groups.
    pub commits: RefCell<Vec<(String, i64)>>,
    pub ledger: Ledger,
    pub table: Table,
    pub retained: Retained,
    pub retries: Retries,
    pub jobs: Jobs,
    pub topics: Topics,
    pub members: Members,
    pub is_ending: Cell<bool>,
    pub clients: Cell<usize>,
}

impl History {
    pub fn promise(&self, partition: i32, offset: i64, value: String) {
        let earlier = self
            .promised
            .borrow_mut()
            .insert((partition, offset), value.clone());
        assert!(
            earlier.as_ref().is_none_or(|earlier| *earlier == value),
            "offset {offset} of partition {partition} was {earlier:?}, and is now {value:?}"
        );
    }

    /// The offset after the last that is known to be committed.
    pub fn end(&self, partition: i32) -> i64 {
        self.promised
            .borrow()
            .range((partition, 0)..(partition + 1, 0))
            .next_back()
            .map_or(0, |((_, offset), _)| offset + 1)
    }

    pub fn check_replica(
        &self,
        node: i32,
        partition: i32,
        start: i64,
        log: &BTreeMap<i64, String>,
    ) {
        let (asked, acknowledged) = self
            .trims
            .borrow()
            .get(&partition)
            .copied()
            .unwrap_or_default();
        assert!(
            (acknowledged..=asked).contains(&start),
            "partition {partition} starts at {start} on node {node}, not within {acknowledged}..={asked}"
        );
        for (&(_, offset), value) in self
            .promised
            .borrow()
            .range((partition, start)..(partition + 1, 0))
        {
            assert_eq!(
                log.get(&offset),
                Some(value),
                "offset {offset} of partition {partition} on node {node}"
            );
        }
        let mut seen = BTreeSet::new();
        for value in log.values().filter(|value| value.starts_with("once")) {
            assert!(
                seen.insert(value),
                "{value} is twice in partition {partition} on node {node}"
            );
        }
    }

    pub fn digest(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.promised.borrow().hash(&mut hasher);
        hasher.finish()
    }
}
