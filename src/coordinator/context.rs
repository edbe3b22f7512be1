//! What a coordinator is told about the world, and what it asks its host to do.

use std::time::Instant;

use uuid::Uuid;

use crate::config::{BrokerSettings, GroupSettings};
use crate::security::Principal;

/// The host's name for a call. Each is answered exactly once, perhaps by a later call or tick.
pub type Ticket = u64;
/// A reply to this is an errand for the host itself, to run once the records so far are committed.
pub const ERRAND: Ticket = Ticket::MAX;

#[derive(Clone, Copy)]
pub struct Context<'a> {
    /// For timeouts.
    pub now: Instant,
    /// Since the Unix epoch, for times that are stored.
    pub wall_ms: i64,
    pub settings: &'a BrokerSettings,
    pub catalog: &'a dyn Catalog,
    /// How much more the coordinator may hold. What would add more is refused.
    pub spare_bytes: usize,
}

/// The cluster's metadata. It must be at least as new as the change that made the host this
/// partition's leader, because the offsets of a topic that it lacks are deleted.
pub trait Catalog {
    fn topic_by_name(&self, name: &str) -> Option<TopicInfo<'_>>;
    fn topic_by_id(&self, id: Uuid) -> Option<TopicInfo<'_>>;
    fn topics(&self) -> Box<dyn Iterator<Item = TopicInfo<'_>> + '_>;
    fn may_describe(&self, who: &Principal, topic: &str) -> bool;
    /// Called for every consumer-protocol heartbeat.
    fn group_settings(&self, group_id: &str) -> GroupSettings;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TopicInfo<'a> {
    pub name: &'a str,
    pub id: Uuid,
    pub partitions: i32,
}

impl TopicInfo<'_> {
    pub(super) fn has_partition(&self, index: i32) -> bool {
        (0..self.partitions).contains(&index)
    }
}

/// A record for a compacted topic. One without a value deletes its key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoredRecord {
    pub key: Vec<u8>,
    pub value: Option<Vec<u8>>,
}

/// The coordinator's memory already reflects `records`. If the host cannot store them, it must
/// drop the coordinator and load a new one from the log.
#[derive(Debug)]
#[must_use]
pub struct Effects<R> {
    /// To [`pack`](super::pack) and append after those of earlier effects.
    pub records: Vec<StoredRecord>,
    /// To hold back until these records and all earlier ones are committed.
    pub replies: Vec<(Ticket, R)>,
}

impl<R> Default for Effects<R> {
    fn default() -> Self {
        Self {
            records: Vec::new(),
            replies: Vec::new(),
        }
    }
}
