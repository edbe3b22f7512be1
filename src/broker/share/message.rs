//! What the handlers of share requests ask of a shard.

use std::sync::{Arc, Mutex};

use ringlane_protocol::messages::{AcknowledgementBatch, AcquiredRecords, InspectedSharePartition};
use ringlane_protocol::{ApiError, Records, TopicIdPartition};
use ringlane_runtime::{Charge, ReplyTo};

use super::ShareSession;

pub enum ShareMessage {
    /// Takes effect at once, and is answered when that is stored.
    Acknowledge(
        ShareMember,
        Vec<PartitionAcknowledgements>,
        ReplyTo<Vec<Result<(), ApiError>>>,
    ),
    /// Loads a group's share partitions, or confirms with its coordinator those that are loaded.
    Inspect(
        Arc<str>,
        Vec<TopicIdPartition>,
        ReplyTo<Vec<Result<InspectedSharePartition, ApiError>>>,
    ),
    /// Acquires what these share partitions have now, in this order.
    Acquire(
        ShareFetchParams,
        Vec<TopicIdPartition>,
        ReplyTo<ShareFetchResult>,
    ),
    /// Acquires from the first of these share partitions to have records or to fail.
    DelayFetch(ShareFetchParams, Vec<TopicIdPartition>, CompletionClaim),
    /// Releases every record that the member has acquired.
    Release(ShareMember),
    /// Answered with the member's session, if it is here, and the number of the others.
    TakeSession(ShareMember, ReplyTo<(Option<ShareSession>, usize)>),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ShareMember {
    pub group: Arc<str>,
    pub id: Arc<str>,
}

/// The batches have passed `check_acknowledgements`.
pub type PartitionAcknowledgements = (TopicIdPartition, Vec<AcknowledgementBatch>);

#[derive(Clone, Debug)]
pub struct ShareFetchParams {
    pub member: ShareMember,
    pub max_records: usize,
    /// The first batch may be larger.
    pub max_bytes: usize,
    /// Otherwise the last batch is finished, even past `max_records`.
    pub is_exact: bool,
    /// Whether the response holds memory already, on any shard. It then waits for no more, or it could deadlock.
    pub holds_memory: bool,
}

impl ShareFetchParams {
    /// Lowers the limits by what has been acquired, and says whether there is room for more.
    pub fn deduct(&mut self, found: &Result<Acquisition, ApiError>) -> bool {
        if let Ok(acquisition) = found {
            self.holds_memory = true;
            self.max_records = self.max_records.saturating_sub(acquisition.count);
            self.max_bytes = self.max_bytes.saturating_sub(acquisition.records.len());
            return self.max_records > 0 && self.max_bytes > 0;
        }
        true
    }
}

/// Records that are locked for a member. The batches may hold others too.
pub struct Acquisition {
    pub records: Records,
    pub acquired: Vec<AcquiredRecords>,
    pub count: usize,
    pub charge: Charge,
}

/// Only the partitions that had records, or failed.
pub type ShareFetchResult = Vec<(TopicIdPartition, Result<Acquisition, ApiError>)>;

/// The right to answer a delayed share fetch, which waits on several share partitions, perhaps on several
/// shards. Acquiring records cannot be undone, so only the one that takes this may acquire.
#[derive(Clone)]
pub struct CompletionClaim(Arc<Mutex<Option<ReplyTo<ShareFetchResult>>>>);

impl CompletionClaim {
    pub fn new(reply: ReplyTo<ShareFetchResult>) -> Self {
        Self(Arc::new(Mutex::new(Some(reply))))
    }

    pub fn take(&self) -> Option<ReplyTo<ShareFetchResult>> {
        self.0.lock().expect("no panic happens under it").take()
    }

    pub(super) fn is_open(&self) -> bool {
        self.0.lock().expect("no panic happens under it").is_some()
    }
}
