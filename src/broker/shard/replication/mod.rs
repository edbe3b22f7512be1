//! Replication. Each shard has a fetch loop for each leader shard that it follows, on a connection of
//! its own, and feeds those that follow it.
//!
//! A follower asks for a partition once per leader epoch. From then on the leader sends records as they
//! are appended, and the follower reports what it has flushed. An idle partition causes no traffic.

mod copying;
mod feed;
mod fetcher;
mod losses;
mod orphans;
mod ranges;
mod refill_pace;
mod repairs;
mod review;
mod subscribing;
mod throttle;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use slab::Slab;

pub(super) use feed::Subscription;
pub(super) use fetcher::Following;
pub use fetcher::log_end;
pub use losses::give_up_store;
pub use throttle::Throttle;

use super::Shard;
use super::replica::Replica;
use super::watch::Watch;
use crate::partition::Leadership;
use feed::Feed;
use fetcher::{Fetcher, Source};
use ringlane_protocol::ErrorCode;
use ringlane_runtime::{Signal, now};

const MIN_PACKET_BYTES: usize = 32 << 10;
const MAX_PACKET_BYTES: usize = 1 << 20;

#[derive(Default)]
pub(super) struct Replication {
    feeds: RefCell<Slab<Rc<Feed>>>,
    fetchers: RefCell<BTreeMap<Source, Rc<Fetcher>>>,
    last_ticket: Cell<u64>,
    refill_pace: refill_pace::RefillPace,
    /// Leaders with a proposal for the controller.
    proposers: RefCell<Vec<Rc<Replica>>>,
    proposed: Signal,
    /// Notified when followers have reported, and after each review.
    pub progressed: Signal,
}

impl Shard {
    /// Makes the replica lead or follow, as its partition's record says.
    pub(super) fn assume_role(self: &Rc<Self>, replica: &Rc<Replica>, woken: &mut Vec<Rc<Watch>>) {
        let partition = replica.partition.borrow().clone();
        if partition.leader != self.node.session.node || replica.is_cutting.get() {
            replica.abdicate();
            return self.follow(replica);
        }
        replica.stop_following();
        if replica
            .leadership
            .borrow()
            .as_ref()
            .is_some_and(|leadership| leadership.epoch != partition.leader_epoch)
        {
            replica.end_epoch();
        }
        let end_offset = replica.log.end_offset();
        match &mut *replica.leadership.borrow_mut() {
            Some(leadership) => leadership.take_record(&partition, end_offset, now()),
            none => *none = Some(Leadership::new(&partition, end_offset, now())),
        }
        replica.advance(woken);
        if !partition.has_min_isr() {
            replica
                .commit_waiters
                .fail(ErrorCode::NOT_ENOUGH_REPLICAS_AFTER_APPEND, |deadline| {
                    deadline.is_some()
                });
        }
    }

    /// Each connection holds one packet at a time, so together they stay within their share of memory.
    fn packet_bytes(&self) -> usize {
        let Replication {
            feeds, fetchers, ..
        } = &self.replication;
        let connections = feeds.borrow().len() + fetchers.borrow().len();
        (self.node.memory.replication() / connections.max(1))
            .clamp(MIN_PACKET_BYTES, MAX_PACKET_BYTES)
    }
}
