//! A follower's fetch loop: one connection to one leader shard, for all the partitions that it leads.

use std::cell::{Cell, RefCell};
use std::error::Error;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use rustc_hash::FxHashMap;

use crate::peer::{Link, garbage};
use crate::shard::replica::Replica;
use crate::shard::{Log, Shard};
use ringlane_runtime::{Signal, race, sleep, spawn, yield_if_due};
use ringlane_schema::cluster::LogEndT;
use ringlane_schema::peer::{FollowT, HeadT, HelloT, Lane, ProgressT, WantsT};

const RECONNECT_AFTER: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Source {
    node: i32,
    /// Of its session, since a node that starts again may have another address, and other shards.
    epoch: i64,
    shard: u32,
    lane: Lane,
}

pub(super) struct Fetcher {
    source: Source,
    followings: RefCell<FxHashMap<u64, Rc<Following>>>,
    /// Those of which the leader has yet to be told something.
    unreported: RefCell<Vec<Rc<Following>>>,
    forgotten: RefCell<Vec<u64>>,
    changed: Signal,
}

/// One replica's request to its leader.
pub struct Following {
    fetcher: Rc<Fetcher>,
    pub(super) replica: Rc<Replica>,
    ticket: u64,
    leader_epoch: i32,
    /// The leader's log start and high watermark, as last heard. The replica takes them on as it flushes.
    pub(super) leader_bounds: Cell<(i64, i64)>,
    is_asked: Cell<bool>,
    is_unreported: Cell<bool>,
}

impl Following {
    pub(super) fn report(self: &Rc<Self>) {
        if !self.is_unreported.replace(true) {
            self.fetcher.unreported.borrow_mut().push(self.clone());
            self.fetcher.changed.notify();
        }
    }

    pub fn end(&self) {
        self.fetcher.followings.borrow_mut().remove(&self.ticket);
        if self.is_asked.get() {
            self.fetcher.forgotten.borrow_mut().push(self.ticket);
        }
        self.fetcher.changed.notify();
    }
}

impl Replica {
    pub(in crate::shard) fn lag(&self) -> i64 {
        let committed = self
            .following
            .borrow()
            .as_ref()
            .map_or(0, |following| following.leader_bounds.get().1);
        (committed - self.log.end_offset()).max(0)
    }
}

pub fn log_end(log: &Log) -> LogEndT {
    LogEndT {
        epoch: log.last_epoch().unwrap_or(-1),
        offset: log.end_offset(),
    }
}

impl Fetcher {
    fn take_wants(&self) -> WantsT {
        let mut wants = WantsT {
            forgotten: self.forgotten.take(),
            ..WantsT::default()
        };
        let followings = self.followings.borrow();
        for following in self
            .unreported
            .take()
            .iter()
            .filter(|following| followings.contains_key(&following.ticket))
        {
            following.is_unreported.set(false);
            let (replica, ticket) = (&following.replica, following.ticket);
            let (flushed_offset, start_offset) =
                (replica.log.flushed_offset(), replica.durable_start.get());
            if following.is_asked.replace(true) {
                wants.progress.push(ProgressT {
                    ticket,
                    flushed_offset,
                    start_offset,
                });
            } else {
                let (partition, leader_epoch) = (replica.log.key().into(), following.leader_epoch);
                wants.follows.push(FollowT {
                    ticket,
                    partition,
                    leader_epoch,
                    end: log_end(&replica.log),
                    flushed_offset,
                    start_offset,
                });
            }
        }
        wants
    }

    /// Ends when no partition is left.
    async fn send_wants(&self, link: &Link) -> io::Result<()> {
        loop {
            let is_done = || self.followings.borrow().is_empty();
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
            link.send(HeadT::Wants(Box::new(self.take_wants())), Vec::new())
                .await?;
        }
    }
}

impl Shard {
    /// Asks the partition's leader for its records, unless that has been done or cannot be.
    pub(super) fn follow(self: &Rc<Self>, replica: &Rc<Replica>) {
        let (source, leader_epoch) = (self.source_of(replica), replica.leader_epoch());
        let is_current = |following: &Rc<Following>| {
            Some(following.fetcher.source) == source && following.leader_epoch == leader_epoch
        };
        if replica.following.borrow().as_ref().is_some_and(is_current) {
            return;
        }
        replica.stop_following();
        let Some(source) = source else { return };
        let start = || {
            let fetcher = Rc::new(Fetcher {
                source,
                followings: RefCell::default(),
                unreported: RefCell::default(),
                forgotten: RefCell::default(),
                changed: Signal::default(),
            });
            spawn(self.clone().fetch(fetcher.clone()));
            fetcher
        };
        let fetcher = self
            .replication
            .fetchers
            .borrow_mut()
            .entry(source)
            .or_insert_with(start)
            .clone();
        self.replication.last_ticket.update(|ticket| ticket + 1);
        let following = Rc::new(Following {
            fetcher,
            replica: replica.clone(),
            ticket: self.replication.last_ticket.get(),
            leader_epoch,
            leader_bounds: Cell::new((0, 0)),
            is_asked: Cell::new(false),
            is_unreported: Cell::new(false),
        });
        following
            .fetcher
            .followings
            .borrow_mut()
            .insert(following.ticket, following.clone());
        following.report();
        replica.following.replace(Some(following));
    }

    fn source_of(&self, replica: &Replica) -> Option<Source> {
        let (partition, settings, own) = (
            replica.partition.borrow(),
            replica.settings.borrow(),
            self.node.session.node,
        );
        if partition.leader == own
            || replica.is_cutting.get()
            || replica.check_online().is_err()
            || self.is_stopping.get()
        {
            return None;
        }
        let is_throttled = settings
            .follower_replication_throttled_replicas
            .has(partition.index, own)
            || settings
                .leader_replication_throttled_replicas
                .has(partition.index, partition.leader);
        let lane = match partition.isr.contains(&own) {
            true => Lane::Live,
            false if is_throttled => Lane::Throttled,
            false => Lane::Refill,
        };
        let leader = self.image.borrow().brokers.get(&partition.leader)?.clone();
        Some(Source {
            node: leader.id,
            epoch: leader.epoch,
            shard: partition.slot_on(leader.id)? % leader.shards,
            lane,
        })
    }

    /// A fetcher lasts for one connection. Its partitions then ask anew, from wherever their logs end.
    async fn fetch(self: Rc<Self>, fetcher: Rc<Fetcher>) {
        if let Err(error) = self.converse(&fetcher).await {
            tracing::debug!(source = ?fetcher.source, %error, "a connection to a leader ended");
            sleep(RECONNECT_AFTER).await;
        }
        self.replication
            .fetchers
            .borrow_mut()
            .remove(&fetcher.source);
        for following in fetcher.followings.take().into_values() {
            following.replica.stop_following();
            self.follow(&following.replica);
        }
        fetcher.unreported.take();
    }

    async fn converse(self: &Rc<Self>, fetcher: &Fetcher) -> Result<(), Box<dyn Error>> {
        let (
            Source {
                node, shard, lane, ..
            },
            peers,
        ) = (fetcher.source, &self.node.peers);
        let address = self
            .image()
            .brokers
            .get(&node)
            .map(|leader| leader.peer_address.clone())
            .unwrap_or_default();
        let from = self.node.session.clone();
        let link = peers
            .dial(
                HelloT {
                    from,
                    lane,
                    shard,
                    ..peers.hello(node)
                },
                &address,
            )
            .await?;
        Ok(race(fetcher.send_wants(&link), self.take_packets(fetcher, &link)).await?)
    }

    /// While the store has no room nothing is read, which pushes back on the leader.
    async fn take_packets(self: &Rc<Self>, fetcher: &Fetcher, link: &Link) -> io::Result<()> {
        let store = self.store.as_ref().expect("a replica has a store");
        loop {
            let (HeadT::Pieces(packet), mut payload) = link.receive().await? else {
                return Err(garbage("a leader sent something other than pieces"));
            };
            let bytes = payload.len();
            if fetcher.source.lane != Lane::Live && bytes > 0 {
                self.replication.refill_pace.admit(store, bytes).await;
            }
            let mut later_times = packet.times.as_deref().unwrap_or_default();
            let mut later_producers = packet.producers.iter().flatten().peekable();
            for (place, piece) in (0..).zip(&packet.pieces) {
                let count = later_times.partition_point(|it| it.piece <= place);
                let times = later_times.split_off(..count).unwrap_or_default();
                let producers = later_producers.next_if(|it| it.piece == place);
                if piece.bytes as usize > payload.len() {
                    return Err(garbage("a piece is longer than its packet"));
                }
                let batches = payload.split_to(piece.bytes as usize);
                if !batches.is_empty() && !store.has_room() {
                    store.until_room().await;
                }
                let following = fetcher.followings.borrow().get(&piece.ticket).cloned();
                if let Some(following) = following
                    .filter(|following| following.is_asked.get() && !self.is_stopping.get())
                {
                    let taken =
                        producers.map(|it| self.take_producers(store, &following, &it.packed));
                    if taken.unwrap_or(Ok(true)).map_err(garbage)? {
                        self.take_piece(store, &following, piece, &batches, times);
                    }
                }
                yield_if_due().await;
            }
            drop(payload);
            self.metrics.borrow_mut().replication_received_bytes += bytes as u64;
            if fetcher.source.lane == Lane::Throttled {
                self.node
                    .follower_throttle
                    .pay(bytes, || {
                        self.image
                            .borrow()
                            .settings
                            .follower_replication_throttled_rate
                    })
                    .await;
            }
        }
    }
}
