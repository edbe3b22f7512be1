//! The leader's end of a follower's connection: sends each subscribed partition's news, in turns.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use rustc_hash::FxHashMap;

use crate::peer::{Caller, Link, garbage};
use crate::shard::replica::Replica;
use crate::shard::{Shard, Store};
use ringlane_metadata::BrokerSession;
use ringlane_runtime::{Signal, race, sleep, spawn, timeout, yield_if_due};
use ringlane_schema::cluster::LogEndT;
use ringlane_schema::peer::{
    FollowT, HeadT, Lane, PieceKind, PieceProducersT, PieceT, PieceTimeT, PiecesT,
};
use ringlane_storage::{Plan, ReadError, Slice, Want};

/// A high watermark waits this long for records to travel with.
const WATERMARK_DELAY: Duration = Duration::from_millis(50);
/// The same, for a follower that has a rack, and so may have consumers.
const RACK_WATERMARK_DELAY: Duration = Duration::from_millis(1);
const RETRY_AFTER: Duration = Duration::from_millis(100);
/// A throttled packet holds this part of a second's bytes.
const THROTTLED_PACKETS_PER_SECOND: i64 = 8;

pub(super) struct Feed {
    pub follower: BrokerSession,
    lane: Lane,
    pub subscriptions: RefCell<FxHashMap<u64, Rc<Subscription>>>,
    /// Requests of a follower whose image is ahead of this shard's, by ticket.
    pub parked: RefCell<BTreeMap<u64, FollowT>>,
    due: RefCell<VecDeque<Rc<Subscription>>>,
    reminded: RefCell<Vec<Rc<Subscription>>>,
    changed: Signal,
    is_closed: Cell<bool>,
    closed: Signal,
}

pub struct Subscription {
    pub(super) feed: Rc<Feed>,
    pub(in crate::shard) replica: Rc<Replica>,
    ticket: u64,
    /// The next to send.
    pub(super) offset: Cell<i64>,
    /// Where the follower's log must be cut. It is sent that, and nothing else.
    pub(super) divergence: Option<(PieceKind, LogEndT)>,
    /// The follower starts after deleted records, and has yet to be sent their producers.
    lacks_producers: Cell<bool>,
    is_due: Cell<bool>,
    is_reminded: Cell<bool>,
    is_over: Cell<bool>,
}

impl Subscription {
    pub(super) fn start(
        feed: &Rc<Feed>,
        replica: &Rc<Replica>,
        follow: &FollowT,
        divergence: Option<(PieceKind, LogEndT)>,
        lacks_producers: bool,
    ) {
        let subscription = Rc::new(Self {
            feed: feed.clone(),
            replica: replica.clone(),
            ticket: follow.ticket,
            offset: Cell::new(follow.end.offset),
            divergence,
            lacks_producers: Cell::new(lacks_producers),
            is_due: Cell::new(false),
            is_reminded: Cell::new(false),
            is_over: Cell::new(false),
        });
        subscription.alert();
        replica
            .subscriptions
            .borrow_mut()
            .push(subscription.clone());
        let replaced = feed.subscriptions.borrow_mut().remove(&follow.ticket);
        replaced.inspect(|replaced| replaced.end());
        feed.subscriptions
            .borrow_mut()
            .insert(follow.ticket, subscription);
    }

    /// There is news that must go at once.
    pub fn alert(self: &Rc<Self>) {
        if !self.is_due.replace(true) {
            self.feed.due.borrow_mut().push_back(self.clone());
            self.feed.changed.notify();
        }
    }

    /// There is news that can wait.
    pub fn remind(self: &Rc<Self>) {
        if !self.is_due.get() && !self.is_reminded.replace(true) {
            let reminded = &mut *self.feed.reminded.borrow_mut();
            if reminded.is_empty() {
                self.feed.changed.notify();
            }
            reminded.push(self.clone());
        }
    }

    pub fn end(&self) {
        if !self.is_over.replace(true) {
            self.feed.subscriptions.borrow_mut().remove(&self.ticket);
            self.replica
                .subscriptions
                .borrow_mut()
                .retain(|other| !other.is_over.get());
        }
    }

    fn piece(&self, kind: PieceKind, at: LogEndT, bytes: usize) -> PieceT {
        let replica = &self.replica;
        PieceT {
            ticket: self.ticket,
            kind,
            bytes: bytes as u32,
            at,
            start_offset: replica.log.start_offset(),
            high_watermark: replica.high_watermark(),
            floor: replica.log.floor(),
        }
    }
}

impl Feed {
    fn close(&self) {
        self.is_closed.set(true);
        self.closed.notify();
    }

    async fn unless_closed<T>(&self, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
        let closed = async {
            self.closed.until(|| self.is_closed.get()).await;
            Err(io::ErrorKind::ConnectionAborted.into())
        };
        race(closed, work).await
    }

    async fn until_news(&self, delay: Duration) -> io::Result<()> {
        let is_due = || !self.due.borrow().is_empty();
        self.changed
            .until(|| is_due() || !self.reminded.borrow().is_empty())
            .await;
        timeout(delay, self.changed.until(is_due)).await;
        for subscription in self.reminded.take() {
            subscription.is_reminded.set(false);
            subscription.alert();
        }
        Ok(())
    }

    /// Gives each partition that is due one turn, until the packet is full.
    async fn gather(&self, store: &Store, max_bytes: usize) -> (PiecesT, Vec<Bytes>) {
        let (mut times, mut producers) = (Vec::new(), Vec::new());
        let (mut pieces, mut payload, mut bytes) = (Vec::new(), Vec::new(), 0);
        let turns = self.due.borrow().len();
        for _ in 0..turns {
            let subscription = self
                .due
                .borrow_mut()
                .pop_front()
                .expect("only this task takes from the queue");
            subscription.is_due.set(false);
            let (log, offset) = (&subscription.replica.log, subscription.offset.get());
            let out_of_range = || {
                (offset < log.start_offset()).then_some((PieceKind::OutOfRange, LogEndT::default()))
            };
            if subscription.is_over.get() || log.damage().is_some() {
                continue;
            } else if let Some((kind, at)) = subscription.divergence.clone().or_else(out_of_range) {
                pieces.push(subscription.piece(kind, at, 0));
                subscription.end();
                continue;
            }
            let want = Want {
                offset,
                end_offset: log.end_offset(),
                max_bytes: max_bytes.saturating_sub(bytes),
                at_least_one: bytes == 0,
                every_batch: true,
            };
            let slice: Slice = match log.plan(want) {
                Plan::Resident(slice) => slice,
                Plan::Stored { .. } => match store.read(log, want).await {
                    Ok(slice) if !subscription.is_over.get() => slice,
                    // Its repair alerts the followers.
                    Err(ReadError::Damaged(_)) => continue,
                    outcome => {
                        if let Err(ReadError::Unavailable(_)) = outcome {
                            sleep(RETRY_AFTER).await;
                        }
                        subscription.alert();
                        continue;
                    }
                },
            };
            if slice.bytes == 0 && offset < want.end_offset {
                if !subscription.is_due.replace(true) {
                    self.due.borrow_mut().push_front(subscription);
                }
                break;
            }
            let piece = pieces.len() as u32;
            if subscription.lacks_producers.take() {
                let packed = log.state().packed_before(offset);
                bytes += packed.len();
                producers.push(PieceProducersT { piece, packed });
            }
            log.append_times(offset - 1..slice.next_offset, |end_offset, time_ms| {
                times.push(PieceTimeT {
                    piece,
                    end_offset,
                    time_ms,
                })
            });
            pieces.push(subscription.piece(
                PieceKind::Records,
                LogEndT { epoch: -1, offset },
                slice.bytes,
            ));
            payload.extend(slice.parts);
            bytes += slice.bytes;
            subscription.offset.set(slice.next_offset);
            if slice.next_offset < want.end_offset {
                subscription.alert();
            }
        }
        let times = Some(times).filter(|it| !it.is_empty());
        let producers = Some(producers).filter(|it| !it.is_empty());
        (
            PiecesT {
                pieces,
                times,
                producers,
            },
            payload,
        )
    }
}

impl Shard {
    pub(in crate::shard) async fn feed(self: Rc<Self>, Caller { hello, socket }: Caller) {
        let Ok(link) = Link::open(&*socket).map(Rc::new) else {
            return;
        };
        drop(socket);
        let feed = Rc::new(Feed {
            follower: hello.from,
            lane: hello.lane,
            subscriptions: RefCell::default(),
            parked: RefCell::default(),
            due: RefCell::default(),
            reminded: RefCell::default(),
            changed: Signal::default(),
            is_closed: Cell::new(false),
            closed: Signal::default(),
        });
        let place = self.replication.feeds.borrow_mut().insert(feed.clone());
        let (shard, heard, incoming) = (self.clone(), feed.clone(), link.clone());
        spawn(async move {
            let ended = heard.unless_closed(shard.listen(&heard, &incoming)).await;
            tracing::debug!(
                follower = heard.follower.node,
                ?ended,
                "a follower's connection ended"
            );
            heard.close();
        });
        // It ends only with the connection, which the other task reports.
        let _ = self.send_news(&feed, &link).await;
        feed.close();
        self.replication.feeds.borrow_mut().remove(place);
        feed.subscriptions
            .take()
            .values()
            .for_each(|subscription| subscription.end());
        feed.due.take();
        feed.reminded.take();
    }

    async fn listen(self: &Rc<Self>, feed: &Rc<Feed>, link: &Link) -> io::Result<()> {
        loop {
            let (HeadT::Wants(wants), _) = link.receive().await? else {
                return Err(garbage("a follower sent something other than its wants"));
            };
            self.take_wants(feed, *wants);
            if feed.parked.borrow().len() > self.node.memory.replicas() {
                return Err(garbage(
                    "a follower asks for more partitions than this node can hold",
                ));
            }
            yield_if_due().await;
        }
    }

    async fn send_news(&self, feed: &Feed, link: &Link) -> io::Result<()> {
        let rate = || match feed.lane {
            Lane::Throttled => {
                self.image
                    .borrow()
                    .settings
                    .leader_replication_throttled_rate
            }
            _ => i64::MAX,
        };
        loop {
            let has_rack = self
                .image
                .borrow()
                .brokers
                .get(&feed.follower.node)
                .is_some_and(|broker| broker.rack.is_some());
            feed.unless_closed(feed.until_news(if has_rack {
                RACK_WATERMARK_DELAY
            } else {
                WATERMARK_DELAY
            }))
            .await?;
            let store = self.store.as_ref().expect("a subscription has a log");
            let max_bytes = self
                .packet_bytes()
                .min((rate() / THROTTLED_PACKETS_PER_SECOND) as usize);
            let (packet, payload) = feed.gather(store, max_bytes).await;
            let bytes: usize = payload.iter().map(Bytes::len).sum();
            if !packet.pieces.is_empty() {
                feed.unless_closed(link.send(HeadT::Pieces(Box::new(packet)), payload))
                    .await?;
                self.metrics.borrow_mut().replication_sent_bytes += bytes as u64;
                self.metrics.borrow_mut().replication_packets += 1;
            }
            if feed.lane == Lane::Throttled {
                let paid = async {
                    self.node.leader_throttle.pay(bytes, rate).await;
                    Ok(())
                };
                feed.unless_closed(paid).await?;
            }
            yield_if_due().await;
        }
    }
}
