//! Requests in Kafka's format between the nodes of a cluster, this one included.
//!
//! Calls on one connection start in order, and are answered as they finish. Each belongs to a client's
//! request or a coordinator's record, whose own limits bound their number.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::rc::Rc;

use bytes::Bytes;
use rustc_hash::FxHashMap;

use super::Shard;
use crate::internal_client::InternalClient;
use crate::peer::{Caller, Link, garbage};
use ringlane_runtime::{Budget, Inbox, ReplyTo, Sender, Signal, inbox, race, spawn, yield_if_due};
use ringlane_schema::peer::{CallT, HeadT, HelloT, Lane};

/// For one connection. Past it, a caller's calls fail, and a callee stops reading.
const MAX_CALLS: usize = 16_384;

/// A request without its size, and where the response goes, with its size.
pub type Relayed = (Bytes, ReplyTo<Vec<Bytes>>);

pub(super) struct Relay {
    to_server: Sender<Relayed>,
    calls: Cell<Option<Inbox<Relayed>>>,
    /// By node and the epoch of its session.
    lines: RefCell<BTreeMap<(i32, i64), Rc<Line>>>,
}

impl Default for Relay {
    fn default() -> Self {
        let (to_server, calls) = inbox();
        Self {
            to_server,
            calls: Cell::new(Some(calls)),
            lines: RefCell::default(),
        }
    }
}

/// One end of a connection.
#[derive(Default)]
struct Line {
    outgoing: RefCell<VecDeque<(u64, Vec<Bytes>)>>,
    filled: Signal,
    awaited: RefCell<FxHashMap<u64, ReplyTo<Vec<Bytes>>>>,
    made: Cell<u64>,
}

impl Line {
    fn push(&self, number: u64, payload: Vec<Bytes>) {
        self.outgoing.borrow_mut().push_back((number, payload));
        self.filled.notify();
    }

    async fn write(&self, link: &Link) -> io::Result<()> {
        loop {
            let (number, payload) = self
                .filled
                .until_some(|| self.outgoing.borrow_mut().pop_front())
                .await;
            link.send(HeadT::Call(Box::new(CallT { number })), payload)
                .await?;
        }
    }
}

async fn read(link: &Link) -> io::Result<(u64, Bytes)> {
    yield_if_due().await;
    match link.receive().await? {
        (HeadT::Call(call), payload) => Ok((call.number, payload)),
        _ => Err(garbage("a node sent something other than a call")),
    }
}

impl Shard {
    /// The calls that this shard's server is to answer.
    pub fn take_calls(&self) -> Inbox<Relayed> {
        self.relay.calls.take().expect("a shard has one server")
    }

    pub fn internal_client(self: &Rc<Self>) -> InternalClient<'_> {
        InternalClient::OnShard(self)
    }

    /// If the node cannot be asked, the reply is dropped.
    pub(super) fn relay_to(self: &Rc<Self>, node: i32, frame: Bytes, reply: ReplyTo<Vec<Bytes>>) {
        if node == self.node.session.node {
            self.relay.to_server.send((frame, reply));
        } else if let Some(line) = self
            .line_to(node)
            .filter(|line| line.awaited.borrow().len() < MAX_CALLS)
        {
            line.made.update(|made| made + 1);
            line.awaited.borrow_mut().insert(line.made.get(), reply);
            line.push(line.made.get(), vec![frame]);
        }
    }

    fn line_to(self: &Rc<Self>, node: i32) -> Option<Rc<Line>> {
        let broker = self.image().live_broker(node)?.clone();
        let open = || {
            let (shard, line, broker) = (self.clone(), Rc::<Line>::default(), broker.clone());
            let own = line.clone();
            spawn(async move {
                let peers = &shard.node.peers;
                let hello = HelloT {
                    lane: Lane::Calls,
                    shard: shard.index as u32 % broker.shards,
                    ..peers.hello(node)
                };
                let converse = async {
                    let link = peers
                        .dial(hello, &broker.peer_address)
                        .await
                        .map_err(io::Error::other)?;
                    let take_answers = async {
                        loop {
                            let (number, response) = read(&link).await?;
                            own.awaited
                                .borrow_mut()
                                .remove(&number)
                                .into_iter()
                                .for_each(|reply| reply.send(vec![response.clone()]));
                        }
                    };
                    race(own.write(&link), take_answers).await
                };
                let fenced = async {
                    shard
                        .image_changed
                        .until(|| {
                            shard
                                .image()
                                .live_broker(node)
                                .is_none_or(|live| live.epoch != broker.epoch)
                        })
                        .await;
                    Ok(())
                };
                let ended = race(converse, fenced).await;
                tracing::debug!(node, ?ended, "a connection for calls ended");
                shard.relay.lines.borrow_mut().remove(&(node, broker.epoch));
            });
            line
        };
        Some(
            self.relay
                .lines
                .borrow_mut()
                .entry((node, broker.epoch))
                .or_insert_with(open)
                .clone(),
        )
    }

    pub(super) async fn answer_calls(self: Rc<Self>, caller: Caller) {
        let Ok(link) = Link::open(&*caller.socket) else {
            return;
        };
        drop(caller);
        let (line, places) = (Rc::<Line>::default(), Budget::new(MAX_CALLS));
        let take_calls = async {
            loop {
                let unsent = line.outgoing.borrow().len();
                let place = places.reserve(1 + unsent).await;
                let (number, frame) = read(&link).await?;
                let (awaited, line) = (
                    self.relay.to_server.ask(|reply| (frame, reply)),
                    line.clone(),
                );
                spawn(async move {
                    line.push(number, awaited.await.unwrap_or_default());
                    drop(place);
                });
            }
        };
        let ended = race(line.write(&link), take_calls).await;
        tracing::debug!(?ended, "a connection for calls ended");
    }
}
