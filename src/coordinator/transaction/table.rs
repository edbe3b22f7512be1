//! A coordinator's transactional ids, indexed by idle time for expiration.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use ringlane_protocol::Timestamp;
use ringlane_protocol::batch::Serial;

use super::record::TransactionMetadata;

pub type Id = Rc<str>;

#[derive(Default)]
pub struct Table {
    by_id: BTreeMap<Id, TransactionMetadata>,
    /// The ids with no transaction under way, by the time of their last change. The first set has
    /// those that have run one transaction at most.
    idle: [BTreeSet<(Timestamp, Id)>; 2],
    held_bytes: usize,
}

fn class(transaction: &TransactionMetadata) -> usize {
    usize::from(!matches!(transaction.serial, Serial::NONE | Serial(0)))
}

impl Table {
    pub fn get(&self, id: &str) -> Option<&TransactionMetadata> {
        self.by_id.get(id)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Id, &TransactionMetadata)> {
        self.by_id.iter()
    }

    pub fn len(&self) -> usize {
        self.by_id.len()
    }

    pub fn held_bytes(&self) -> usize {
        self.held_bytes
    }

    /// Returns the table's own copy of the id.
    pub fn set(&mut self, id: &str, transaction: Option<TransactionMetadata>) -> Id {
        let id = match self.by_id.remove_entry(id) {
            Some((id, before)) => {
                self.held_bytes -= before.held_bytes(&id);
                self.idle[class(&before)].remove(&(before.updated_ms, id.clone()));
                id
            }
            None => id.into(),
        };
        if let Some(transaction) = transaction {
            self.held_bytes += transaction.held_bytes(&id);
            if transaction.is_idle() {
                self.idle[class(&transaction)].insert((transaction.updated_ms, id.clone()));
            }
            self.by_id.insert(id.clone(), transaction);
        }
        id
    }

    /// The longest idle id, if its last change was before the cutoff: `brief_ms` for ids that have run at
    /// most one transaction, which go first, and `established_ms` for the others.
    pub fn idle_since_before(&self, brief_ms: Timestamp, established_ms: Timestamp) -> Option<Id> {
        let oldest = |(idle, before_ms): (&BTreeSet<(Timestamp, Id)>, Timestamp)| {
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
