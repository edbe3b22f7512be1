//! Requests in Kafka's format between the nodes of a cluster, this one included.
//!
//! Calls on one connection start in order, and are answered as they finish. Each belongs to a client's
//! request or a coordinator's record, whose own limits bound their number.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::rc::Rc;

use bytes::Bytes;
use ringlane_protocol::{BrokerEpoch, NodeId};
use ringlane_runtime::{Budget, Inbox, ReplyTo, Sender, Signal, inbox, race, spawn, yield_if_due};
use ringlane_schema::peer::{CallT, ConnectionKind, HeadT, HelloT};
use rustc_hash::FxHashMap;

use super::ShardContext;
use crate::peer::{Caller, Link, protocol_error};

/// For one connection. Past it, a caller's calls fail, and a callee stops reading.
const MAX_CALLS: usize = 16_384;

/// A request without its size, and where the response goes, with its size.
pub type Relayed = (Bytes, ReplyTo<Vec<Bytes>>);

pub(super) struct Relay {
    context: Rc<ShardContext>,
    to_server: Sender<Relayed>,
    calls: Cell<Option<Inbox<Relayed>>>,
    /// By node and broker epoch.
    connections: RefCell<BTreeMap<(NodeId, BrokerEpoch), Rc<Connection>>>,
}

/// Either end of a connection: the frames to send, and on the caller's end the calls that await a response.
#[derive(Default)]
struct Connection {
    outgoing: RefCell<VecDeque<(u64, Vec<Bytes>)>>,
    filled: Signal,
    awaited: RefCell<FxHashMap<u64, ReplyTo<Vec<Bytes>>>>,
    last_number: Cell<u64>,
}

impl Connection {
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
        _ => Err(protocol_error("a node sent something other than a call")),
    }
}

impl Relay {
    pub fn new(context: Rc<ShardContext>) -> Rc<Self> {
        let (to_server, calls) = inbox();
        Rc::new(Self {
            context,
            to_server,
            calls: Cell::new(Some(calls)),
            connections: RefCell::default(),
        })
    }

    /// The calls that this shard's server is to answer.
    pub fn take_calls(&self) -> Inbox<Relayed> {
        self.calls.take().expect("a shard has one server")
    }

    /// If the node cannot be asked, the reply is dropped.
    pub fn send(self: &Rc<Self>, node: NodeId, frame: Bytes, reply: ReplyTo<Vec<Bytes>>) {
        if node == self.context.node.session.node {
            self.to_server.send((frame, reply));
        } else if let Some(connection) = self
            .connection_to(node)
            .filter(|connection| connection.awaited.borrow().len() < MAX_CALLS)
        {
            connection.last_number.update(|last_number| last_number + 1);
            connection
                .awaited
                .borrow_mut()
                .insert(connection.last_number.get(), reply);
            connection.push(connection.last_number.get(), vec![frame]);
        }
    }

    fn connection_to(self: &Rc<Self>, node: NodeId) -> Option<Rc<Connection>> {
        let broker = self.context.image().live_broker(node)?.clone();
        let open = || {
            let (relay, connection, broker) =
                (self.clone(), Rc::<Connection>::default(), broker.clone());
            let own = connection.clone();
            spawn(async move {
                let peers = &relay.context.node.peers;
                let hello = HelloT {
                    connection_kind: ConnectionKind::Calls,
                    shard: relay.context.index as u32 % broker.shards,
                    ..peers.hello(node)
                };
                let exchange = async {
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
                    relay
                        .context
                        .image_changed()
                        .until(|| {
                            relay
                                .context
                                .image()
                                .live_broker(node)
                                .is_none_or(|live| live.epoch != broker.epoch)
                        })
                        .await;
                    Ok(())
                };
                let ended = race(exchange, fenced).await;
                tracing::debug!(%node, ?ended, "a connection for calls ended");
                relay.connections.borrow_mut().remove(&(node, broker.epoch));
            });
            connection
        };
        Some(
            self.connections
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
        let (connection, slots) = (Rc::<Connection>::default(), Budget::new(MAX_CALLS));
        let take_calls = async {
            loop {
                let unsent = connection.outgoing.borrow().len();
                let slot = slots.reserve(1 + unsent).await;
                let (number, frame) = read(&link).await?;
                let (awaited, connection) = (
                    self.to_server.ask(|reply| (frame, reply)),
                    connection.clone(),
                );
                spawn(async move {
                    connection.push(number, awaited.await.unwrap_or_default());
                    drop(slot);
                });
            }
        };
        let ended = race(connection.write(&link), take_calls).await;
        tracing::debug!(?ended, "a connection for calls ended");
    }
}
