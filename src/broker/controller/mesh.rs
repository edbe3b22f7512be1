//! The connections between the nodes' controller threads. Any message may be lost; its sender repeats it.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use ringlane_protocol::NodeId;
use ringlane_runtime::{Budget, Sender, Signal, now, race, sleep, spawn, timeout, yield_if_due};
use ringlane_schema::peer::HeadT;

use super::Event;
use super::encoding::{refer_to_payload, take_in_payload};
use crate::peer::{Caller, DialError, Link, Peers, protocol_error};

/// The messages that may wait for one connection. The queue fills in some seconds if the other node is
/// frozen.
const MAX_QUEUED: usize = 1024;
const MAX_UNREAD: usize = 1024;
const MAX_CHANNELS: usize = 4096;
const FIRST_PAUSE: Duration = Duration::from_millis(20);
/// The longest pause between dials. It is shorter than an election timeout, so that a restarted voter hears
/// from the leader before it stands for election.
const LONGEST_PAUSE: Duration = Duration::from_millis(320);

/// A connection is suspect after this long without a message, which is several of Raft's heartbeats. A
/// firewall may have dropped it, and the kernel would notice only after many elections.
const SILENCE: Duration = Duration::from_millis(400);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ChannelId(u64);

#[derive(Default)]
struct Channel {
    queue: RefCell<VecDeque<(HeadT, Bytes)>>,
    filled: Signal,
    heard_at: Cell<Option<Instant>>,
    /// Empty unless this node dialled the connection.
    address: RefCell<String>,
}

pub struct Mesh {
    peers: Arc<Peers>,
    events: Sender<Event>,
    unread: Budget,
    channels: RefCell<BTreeMap<ChannelId, Rc<Channel>>>,
    opened: Cell<u64>,
    by_node: RefCell<BTreeMap<NodeId, ChannelId>>,
    by_member: RefCell<BTreeMap<u64, ChannelId>>,
}

impl Mesh {
    pub(super) fn new(peers: Arc<Peers>, events: Sender<Event>) -> Rc<Self> {
        Rc::new(Self {
            peers,
            events,
            unread: Budget::new(MAX_UNREAD),
            channels: RefCell::default(),
            opened: Cell::new(0),
            by_node: RefCell::default(),
            by_member: RefCell::default(),
        })
    }

    pub fn send(&self, to: ChannelId, head: HeadT) {
        self.send_with(to, head, Bytes::new());
    }

    /// `snapshot_data` is empty, or else belongs to the snapshot in `head`.
    pub fn send_with(&self, to: ChannelId, head: HeadT, snapshot_data: Bytes) {
        if let Some(channel) = self
            .channels
            .borrow()
            .get(&to)
            .filter(|channel| channel.queue.borrow().len() < MAX_QUEUED)
        {
            channel.queue.borrow_mut().push_back((head, snapshot_data));
            channel.filled.notify();
        }
    }

    /// Notes the connection on which a Raft member was heard. An earlier one stays in use for as long as it
    /// carries messages, so that a copy of the node cannot take the member's traffic.
    pub fn note_member(&self, member: u64, channel: ChannelId) {
        if self.channels.borrow().contains_key(&channel) {
            let by_member = &mut *self.by_member.borrow_mut();
            by_member.retain(|&other, id| match other == member {
                true => !self.is_silent(*id),
                false => *id != channel,
            });
            by_member.entry(member).or_insert(channel);
        }
    }

    pub fn is_silent(&self, channel: ChannelId) -> bool {
        let heard_at = self
            .channels
            .borrow()
            .get(&channel)
            .and_then(|it| it.heard_at.get());
        heard_at.is_none_or(|at| now() - at >= SILENCE)
    }

    pub fn to_member(&self, member: u64) -> Option<ChannelId> {
        self.by_member.borrow().get(&member).copied()
    }

    /// Dials if need be.
    pub fn to_node(self: &Rc<Self>, node: NodeId, address: &str) -> ChannelId {
        let id = *self.by_node.borrow_mut().entry(node).or_insert_with(|| {
            let (id, channel) = self.open();
            channel.address.replace(address.into());
            spawn(self.clone().dial(node, id, channel));
            id
        });
        if !address.is_empty() {
            address.clone_into(&mut self.channels.borrow()[&id].address.borrow_mut());
        }
        id
    }

    pub fn accept(self: &Rc<Self>, caller: Caller) {
        if self.channels.borrow().len() < MAX_CHANNELS
            && let Ok(link) = Link::open(&*caller.socket)
        {
            let ((id, channel), mesh) = (self.open(), self.clone());
            spawn(async move {
                mesh.carry(id, &channel, link).await;
                mesh.close(id);
            });
        }
    }

    fn open(&self) -> (ChannelId, Rc<Channel>) {
        let (id, channel) = (
            ChannelId(self.opened.replace(self.opened.get() + 1)),
            Rc::<Channel>::default(),
        );
        self.channels.borrow_mut().insert(id, channel.clone());
        (id, channel)
    }

    fn close(&self, id: ChannelId) {
        self.channels.borrow_mut().remove(&id);
        self.by_node.borrow_mut().retain(|_, other| *other != id);
        self.by_member.borrow_mut().retain(|_, other| *other != id);
    }

    async fn dial(self: Rc<Self>, node: NodeId, id: ChannelId, channel: Rc<Channel>) {
        let (mut pause, mut reported) = (FIRST_PAUSE, String::new());
        loop {
            let address = channel.address.borrow().clone();
            let error = match self.peers.dial(self.peers.hello(node), &address).await {
                Ok(link) => {
                    self.events.send(Event::Dialled(node, None));
                    self.carry(id, &channel, link).await;
                    break;
                }
                Err(error) => error,
            };
            if std::mem::replace(&mut reported, error.to_string()) != reported {
                match error {
                    DialError::Refused { .. } => tracing::error!(%node, "{reported:?}"),
                    DialError::Unreachable { .. } => tracing::info!(%node, "{reported}"),
                }
            }
            self.events.send(Event::Dialled(node, Some(error)));
            channel.queue.take();
            sleep(pause).await;
            pause = LONGEST_PAUSE.min(2 * pause);
            let wanted = channel.filled.until(|| !channel.queue.borrow().is_empty());
            if timeout(10 * LONGEST_PAUSE, wanted).await.is_none() {
                break;
            }
        }
        self.close(id);
    }

    async fn carry(&self, id: ChannelId, channel: &Channel, link: Link) {
        let write = async {
            loop {
                let (mut head, payload) = channel
                    .filled
                    .until_some(|| channel.queue.borrow_mut().pop_front())
                    .await;
                refer_to_payload(&mut head, &payload);
                let payload = Some(payload).filter(|it| !it.is_empty());
                link.send(head, Vec::from_iter(payload)).await?;
            }
        };
        let read = async {
            loop {
                let (mut head, payload) = link.receive().await?;
                take_in_payload(&mut head, payload).map_err(protocol_error)?;
                channel.heard_at.set(Some(now()));
                self.events
                    .send(Event::Heard(id, head, self.unread.reserve(1).await));
                yield_if_due().await;
            }
        };
        let ended: io::Result<()> = race(write, read).await;
        tracing::debug!(?ended, "a controller's connection ended");
    }
}
