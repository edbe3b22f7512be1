//! What the handlers of share requests ask of a shard.

use std::sync::{Arc, Mutex};

use super::ShareSession;
use ringlane_protocol::ApiError;
use ringlane_protocol::Records;
use ringlane_protocol::TopicIdPartition;
use ringlane_protocol::messages::{AcknowledgementBatch, AcquiredRecords, InspectedQueue};
use ringlane_runtime::{Charge, ReplyTo};

pub enum QueueMessage {
    /// Takes effect at once, and is answered when that is stored.
    Acknowledge(
        ShareMember,
        Vec<Acknowledging>,
        ReplyTo<Vec<Result<(), ApiError>>>,
    ),
    /// Loads a group's share partitions, or confirms with its coordinator those that are loaded.
    Inspect(
        Arc<str>,
        Vec<TopicIdPartition>,
        ReplyTo<Vec<Result<InspectedQueue, ApiError>>>,
    ),
    /// Acquires what these share partitions have now, in this order.
    Take(Demand, Vec<TopicIdPartition>, ReplyTo<Findings>),
    /// Acquires from the first of these share partitions to have records or to fail.
    Await(Demand, Vec<TopicIdPartition>, Claim),
    /// Releases every record that the member has acquired.
    Release(ShareMember),
    /// Answered with the member's session, if it is here, and the number of the others.
    GiveUpSession(ShareMember, ReplyTo<(Option<ShareSession>, usize)>),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ShareMember {
    pub group: Arc<str>,
    pub id: Arc<str>,
}

/// The batches have passed `check_acknowledgements`.
pub type Acknowledging = (TopicIdPartition, Vec<AcknowledgementBatch>);

#[derive(Clone, Debug)]
pub struct Demand {
    pub member: ShareMember,
    pub max_records: usize,
    /// The first batch may be larger.
    pub max_bytes: usize,
    /// Otherwise the last batch is finished, even past `max_records`.
    pub is_exact: bool,
}

impl Demand {
    /// Lowers it by what has been found, and says whether there is room for more.
    pub fn deduct(&mut self, found: &Result<Grant, ApiError>) -> bool {
        if let Ok(grant) = found {
            self.max_records = self.max_records.saturating_sub(grant.count);
            self.max_bytes = self.max_bytes.saturating_sub(grant.records.len());
            return self.max_records > 0 && self.max_bytes > 0;
        }
        true
    }
}

/// Records that are locked for a member. The batches may hold others too.
pub struct Grant {
    pub records: Records,
    pub acquired: Vec<AcquiredRecords>,
    pub count: usize,
    pub charge: Charge,
}

/// Only the partitions that had records, or failed.
pub type Findings = Vec<(TopicIdPartition, Result<Grant, ApiError>)>;

/// The right to answer a delayed share fetch, which waits on several share partitions, perhaps on several
/// shards. Acquiring records cannot be undone, so only the one that takes this may acquire.
#[derive(Clone)]
pub struct Claim(Arc<Mutex<Option<ReplyTo<Findings>>>>);

impl Claim {
    pub fn new(reply: ReplyTo<Findings>) -> Self {
        Self(Arc::new(Mutex::new(Some(reply))))
    }

    pub fn take(&self) -> Option<ReplyTo<Findings>> {
        self.0.lock().expect("no panic happens under it").take()
    }

    pub(super) fn is_open(&self) -> bool {
        self.0.lock().expect("no panic happens under it").is_some()
    }
}
