//! What a coordinator is told about the world, and what it asks its host to do.

use std::time::Instant;

use uuid::Uuid;

use ringlane_common::config::{BrokerSettings, GroupSettings};
use ringlane_common::security::Principal;
use ringlane_metadata::ClockCheck;

/// The host's name for a call. Each is answered exactly once, perhaps by a later call or tick.
pub type CallId = u64;
/// A reply to this is an errand for the host itself, to run once the records so far are committed.
pub const HOST_TASK: CallId = CallId::MAX;

#[derive(Clone, Copy)]
pub struct Context<'a> {
    /// For timeouts.
    pub now: Instant,
    /// Since the Unix epoch, for times that are stored.
    pub wall_ms: i64,
    pub clock: ClockCheck,
    pub settings: &'a BrokerSettings,
    pub metadata: &'a dyn MetadataView,
    /// How much more the coordinator may hold. What would add more is refused.
    pub spare_bytes: usize,
}

/// Stored in place of a time from an unchecked clock. Nothing expires by it, and a later sweep replaces it.
pub(super) const UNKNOWN_MS: i64 = i64::MAX;

impl Context<'_> {
    pub(super) fn may_expire(&self) -> bool {
        self.clock == ClockCheck::Passed
    }

    /// The time to store where offsets will expire by it. A slow clock's would lose them early.
    pub(super) fn retention_start_ms(&self) -> i64 {
        match self.clock {
            ClockCheck::Pending => UNKNOWN_MS,
            _ => self.wall_ms,
        }
    }
}

/// The cluster's metadata. It must be at least as new as the change that made the host this
/// partition's leader, because the offsets of a topic that it lacks are deleted.
pub trait MetadataView {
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
    pub replies: Vec<(CallId, R)>,
}

impl<R> Default for Effects<R> {
    fn default() -> Self {
        Self {
            records: Vec::new(),
            replies: Vec::new(),
        }
    }
}
