//! A coordinator's transactional ids, and which of them to forget first.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use super::record::Transaction;
use ringlane_protocol::batch::Serial;

pub type Id = Rc<str>;

#[derive(Default)]
pub struct Table {
    by_id: BTreeMap<Id, Transaction>,
    /// The ids with no transaction under way, by the time of their last change. The first set has
    /// those that have run one transaction at most.
    idle: [BTreeSet<(i64, Id)>; 2],
    held_bytes: usize,
}

fn class(transaction: &Transaction) -> usize {
    usize::from(!matches!(transaction.serial, Serial::NONE | Serial(0)))
}

impl Table {
    pub fn get(&self, id: &str) -> Option<&Transaction> {
        self.by_id.get(id)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Id, &Transaction)> {
        self.by_id.iter()
    }

    pub fn len(&self) -> usize {
        self.by_id.len()
    }

    pub fn held_bytes(&self) -> usize {
        self.held_bytes
    }

    /// Returns the id as the table shares it.
    pub fn set(&mut self, id: &str, transaction: Option<Transaction>) -> Id {
        let id = match self.by_id.remove_entry(id) {
            Some((id, before)) => {
                self.held_bytes -= before.weight(&id);
                self.idle[class(&before)].remove(&(before.updated_ms, id.clone()));
                id
            }
            None => id.into(),
        };
        if let Some(transaction) = transaction {
            self.held_bytes += transaction.weight(&id);
            if transaction.is_idle() {
                self.idle[class(&transaction)].insert((transaction.updated_ms, id.clone()));
            }
            self.by_id.insert(id.clone(), transaction);
        }
        id
    }

    /// The id that has been idle longest, if that is since before the time given for its class.
    pub fn idle_since_before(&self, brief_ms: i64, established_ms: i64) -> Option<Id> {
        let oldest = |(idle, before_ms): (&BTreeSet<(i64, Id)>, i64)| {
            idle.first()
                .filter(|(since_ms, _)| *since_ms < before_ms)
                .map(|(_, id)| id.clone())
        };
        self.idle
            .iter()
            .zip([brief_ms, established_ms])
            .find_map(oldest)
    }
}
