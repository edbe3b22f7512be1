//! A fetch session's subscription to one owning shard. While none of the session's partitions on that shard
//! changes, the session's fetches send the shard no message.
//!
//! The shard ends a subscription before it acknowledges the produce that caused the change. So a fetch that
//! follows an acknowledgement always asks the shard. Test:
//! `a_fetch_after_an_acknowledgement_finds_the_record_on_every_shard`.

use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::SeqCst;

/// The shard has not yet found that it has nothing to return.
const REQUESTED: u8 = 0;
/// A fetch is waiting, and the shard sends it the next change.
const WAITING: u8 = 1;
/// Between two fetches. Records are not read then, since they would hold memory until the consumer came back.
const PAUSED: u8 = 2;
const ENDED: u8 = 3;

/// The state that the connection's shard and the owning shard share.
#[derive(Clone)]
pub struct Subscription(Arc<AtomicU8>);

impl Default for Subscription {
    fn default() -> Self {
        Self(Arc::new(AtomicU8::new(REQUESTED)))
    }
}

impl Subscription {
    /// For the owning shard, when it has too little to return.
    pub(super) fn start(&self) {
        self.0.store(WAITING, SeqCst);
    }

    /// For the owning shard, when a partition changes. Returns whether a fetch is waiting for the change.
    pub(super) fn end(&self) -> bool {
        self.0.swap(ENDED, SeqCst) == WAITING
    }

    pub fn has_started(&self) -> bool {
        self.0.load(SeqCst) != REQUESTED
    }

    /// At the end of a fetch. False if the next fetch must ask the shard.
    pub fn pause(&self) -> bool {
        (self.0.compare_exchange(WAITING, PAUSED, SeqCst, SeqCst)).is_ok()
    }

    /// At the start of a fetch. False if it must ask the shard.
    pub fn resume(&self) -> bool {
        (self.0.compare_exchange(PAUSED, WAITING, SeqCst, SeqCst)).is_ok()
    }
}
