//! The state of one connection to a leader's shard, and the requests that the follower sends on it.

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::Rc;

use ringlane_metadata::LogEnd;
use ringlane_protocol::{BrokerEpoch, LeaderEpoch, NodeId};
use ringlane_runtime::Signal;
use ringlane_schema::peer::{
    ConnectionKind, HeadT, ReplicaFetchPartitionT, ReplicaFetchProgressT, ReplicaFetchRequestT,
};
use rustc_hash::FxHashMap;

use crate::partition::FollowerState;
use crate::peer::Link;
use crate::replica::Replica;
use crate::shard::Log;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Source {
    pub node: NodeId,
    /// The leader's broker epoch. A node that restarts may have another address, and another number of shards.
    pub epoch: BrokerEpoch,
    pub shard: u32,
    pub connection_kind: ConnectionKind,
}

pub(super) struct Fetcher {
    pub source: Source,
    fetches: RefCell<FxHashMap<u64, Rc<FollowerFetch>>>,
    /// The fetches that have a request or a progress report to send.
    unreported: RefCell<Vec<Rc<FollowerFetch>>>,
    forgotten: RefCell<Vec<u64>>,
    changed: Signal,
}

/// One replica's open fetch from its leader.
pub struct FollowerFetch {
    fetcher: Rc<Fetcher>,
    pub(super) replica: Rc<Replica>,
    fetch_id: u64,
    leader_epoch: LeaderEpoch,
    pub(super) state: RefCell<FollowerState>,
    is_unreported: Cell<bool>,
}

impl FollowerFetch {
    pub(super) fn start(fetcher: Rc<Fetcher>, replica: &Rc<Replica>, fetch_id: u64) {
        let fetch = Rc::new(Self {
            fetcher,
            replica: replica.clone(),
            fetch_id,
            leader_epoch: replica.leader_epoch(),
            state: RefCell::default(),
            is_unreported: Cell::new(false),
        });
        fetch
            .fetcher
            .fetches
            .borrow_mut()
            .insert(fetch_id, fetch.clone());
        fetch.report();
        replica.make_follower(fetch);
    }

    /// Whether it fetches from this source, in the replica's present leader epoch.
    pub(super) fn is_current(&self, source: Option<Source>) -> bool {
        Some(self.fetcher.source) == source && self.leader_epoch == self.replica.leader_epoch()
    }

    pub fn lag(&self) -> i64 {
        self.state.borrow().lag(self.replica.log.log_end_offset())
    }

    /// Queues the first request, or a report of the replica's offsets.
    pub(super) fn report(self: &Rc<Self>) {
        if !self.is_unreported.replace(true) {
            self.fetcher.unreported.borrow_mut().push(self.clone());
            self.fetcher.changed.notify();
        }
    }

    pub fn end(&self) {
        self.fetcher.fetches.borrow_mut().remove(&self.fetch_id);
        if self.state.borrow().is_requested() {
            self.fetcher.forgotten.borrow_mut().push(self.fetch_id);
        }
        self.fetcher.changed.notify();
    }
}

pub fn log_end(log: &Log) -> LogEnd {
    LogEnd {
        epoch: log.latest_epoch(),
        offset: log.log_end_offset(),
    }
}

impl Fetcher {
    pub fn new(source: Source) -> Self {
        Self {
            source,
            fetches: RefCell::default(),
            unreported: RefCell::default(),
            forgotten: RefCell::default(),
            changed: Signal::default(),
        }
    }

    pub fn get(&self, fetch_id: u64) -> Option<Rc<FollowerFetch>> {
        self.fetches.borrow().get(&fetch_id).cloned()
    }

    /// Ends every fetch, and calls `restart` with its replica.
    pub fn close(&self, restart: impl Fn(&Rc<Replica>)) {
        for fetch in self.fetches.take().into_values() {
            fetch.replica.stop_fetching();
            restart(&fetch.replica);
        }
        self.unreported.take();
    }

    fn build_request(&self) -> ReplicaFetchRequestT {
        let mut request = ReplicaFetchRequestT {
            forgotten: self.forgotten.take(),
            ..ReplicaFetchRequestT::default()
        };
        let fetches = self.fetches.borrow();
        for fetch in self
            .unreported
            .take()
            .iter()
            .filter(|fetch| fetches.contains_key(&fetch.fetch_id))
        {
            fetch.is_unreported.set(false);
            let (replica, fetch_id) = (&fetch.replica, fetch.fetch_id);
            // Only flushed records are reported, since the leader acknowledges by them.
            // Test: `what_all_acknowledged_survives_on_the_followers_alone`.
            let (flushed_offset, start_offset) =
                (replica.log.flushed_offset().0, replica.durable_start().0);
            if !fetch.state.borrow_mut().begin_request() {
                request.progress.push(ReplicaFetchProgressT {
                    fetch_id,
                    flushed_offset,
                    start_offset,
                });
            } else {
                let (partition, leader_epoch) = (replica.log.key().into(), fetch.leader_epoch.0);
                request.partitions.push(ReplicaFetchPartitionT {
                    fetch_id,
                    partition,
                    leader_epoch,
                    end: log_end(&replica.log).into(),
                    flushed_offset,
                    start_offset,
                });
            }
        }
        request
    }

    /// Ends when no partition is left.
    pub async fn send_requests(&self, link: &Link) -> io::Result<()> {
        loop {
            let is_done = || self.fetches.borrow().is_empty();
            self.changed
                .until(|| {
                    is_done()
                        || !self.unreported.borrow().is_empty()
                        || !self.forgotten.borrow().is_empty()
                })
                .await;
            if is_done() {
                return Ok(());
            }
            link.send(
                HeadT::ReplicaFetchRequest(Box::new(self.build_request())),
                Vec::new(),
            )
            .await?;
        }
    }
}
