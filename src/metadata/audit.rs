//! The audit outbox: records of changes that are durable in the metadata log, and not yet in the audit topic.

use std::sync::Arc;

use imbl::OrdMap;
use ringlane_protocol::NodeId;
use ringlane_schema::cluster::{AuditEntryT, MetadataRecordT};
use uuid::Uuid;

use crate::Image;

/// It has one partition.
pub const AUDIT_TOPIC: &str = "__ringlane_audit";

#[derive(Clone, Debug, Default)]
pub struct AuditOutbox {
    entries: OrdMap<Uuid, Arc<AuditEntryT>>,
    held_bytes: usize,
}

fn bytes_of(entry: &AuditEntryT) -> usize {
    256 + entry.records.iter().map(|it| 32 + it.len()).sum::<usize>()
}

impl AuditOutbox {
    pub(crate) fn add(&mut self, entry: AuditEntryT) {
        let id = Uuid::from(&entry.id);
        self.remove(id);
        self.held_bytes += bytes_of(&entry);
        self.entries.insert(id, entry.into());
    }

    pub(crate) fn remove(&mut self, id: Uuid) {
        self.held_bytes -= self.entries.remove(&id).map_or(0, |it| bytes_of(&it));
    }

    /// In about the order in which they were made.
    pub fn entries(&self) -> &OrdMap<Uuid, Arc<AuditEntryT>> {
        &self.entries
    }

    pub fn held_bytes(&self) -> usize {
        self.held_bytes
    }

    pub(crate) fn records(&self) -> impl Iterator<Item = MetadataRecordT> {
        (self.entries.values())
            .map(|it| MetadataRecordT::AuditEntry(Box::new(AuditEntryT::clone(it))))
    }
}

impl Image {
    pub fn audit_leader(&self) -> Option<NodeId> {
        self.topic(AUDIT_TOPIC)?.partition(0)?.leader
    }
}
