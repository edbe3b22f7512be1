//! A coordinator's transactional ids, indexed by idle time for expiration.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use ringlane_protocol::Timestamp;

use super::record::TransactionMetadata;

pub type Id = Rc<str>;

#[derive(Default)]
pub struct Table {
    by_id: BTreeMap<Id, TransactionMetadata>,
    /// The ids with no transaction under way, by the time of their last change.
    idle: BTreeSet<(Timestamp, Id)>,
    held_bytes: usize,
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
                self.idle.remove(&(before.updated_ms, id.clone()));
                id
            }
            None => id.into(),
        };
        if let Some(transaction) = transaction {
            self.held_bytes += transaction.held_bytes(&id);
            if transaction.is_idle() {
                self.idle.insert((transaction.updated_ms, id.clone()));
            }
            self.by_id.insert(id.clone(), transaction);
        }
        id
    }

    /// The longest idle id, if its last change was before `cutoff_ms`.
    pub fn idle_since_before(&self, cutoff_ms: Timestamp) -> Option<Id> {
        let (since_ms, id) = self.idle.first()?;
        (*since_ms < cutoff_ms).then(|| id.clone())
    }
}
