//! Each node dials every other, and asks how it is. That shows which nodes cannot be dialled, and
//! gives the current metadata to a node whose own log is held up. It takes cluster version 2.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringlane_metadata::{Broker, BrokerSession, ClusterVersion, Image};
use ringlane_protocol::NodeId;
use ringlane_runtime::{now, sleep, spawn, timeout, yield_if_due};
use ringlane_schema::peer::{ConnectionKind, HeadT, HelloT, ProbeAnswerT, ProbeT};

use super::connectivity::PeerState;
use crate::controller::{ControllerLink, decode_image, encode_image};
use crate::peer::{Caller, DialError, Link, protocol_error};
use crate::shard::NodeShared;

/// A firewall may keep old connections and refuse new ones, so a probe's connection is opened anew this
/// often, in a cluster of three.
const REDIAL_AFTER: Duration = Duration::from_secs(2);
/// The largest image is tens of megabytes.
const IMAGE_TIMEOUT: Duration = Duration::from_secs(10);
/// A write of the metadata log that takes longer leaves the shards with an image that is too old.
const SLOW_LOG_WRITE: Duration = Duration::from_millis(500);

/// What is known of one start of another node.
struct ProbedNode {
    session: BrokerSession,
    state: Cell<PeerState>,
    /// Since when no probe has been answered, and why.
    failure: RefCell<Option<(Instant, String)>>,
    is_reported: Cell<bool>,
}

pub struct Probes {
    node: Arc<NodeShared>,
    peers: RefCell<BTreeMap<NodeId, Rc<ProbedNode>>>,
    is_fetching_image: Cell<bool>,
}

impl Probes {
    pub fn new(node: Arc<NodeShared>) -> Rc<Self> {
        Rc::new(Self {
            node,
            peers: RefCell::default(),
            is_fetching_image: Cell::new(false),
        })
    }

    /// Starts to probe the nodes that have registered since the last call.
    pub fn follow(self: &Rc<Self>, image: &Image) {
        let peers = &mut *self.peers.borrow_mut();
        peers.retain(|_, peer| image.broker_of(peer.session).is_some());
        for broker in image.brokers.values().filter(|it| it.id != image.node_id) {
            peers.entry(broker.id).or_insert_with(|| {
                let peer = Rc::new(ProbedNode {
                    session: broker.session(),
                    state: Cell::new(PeerState::Silent),
                    failure: RefCell::default(),
                    is_reported: Cell::new(false),
                });
                spawn(self.clone().probe_forever(peer.clone()));
                peer
            });
        }
    }

    pub fn states(&self) -> BTreeMap<NodeId, PeerState> {
        let peers = self.peers.borrow();
        (peers.iter().map(|(&node, it)| (node, it.state.get()))).collect()
    }

    /// The nodes that have answered no probe for half a session. Also logs the failures that the controller
    /// has confirmed.
    pub fn failed_dials(&self, image: &Image) -> Vec<BrokerSession> {
        // A node that has been retired has no record, and runs until its next heartbeat is answered.
        let cannot_dial =
            (image.brokers.get(&image.node_id)).is_some_and(|own| own.impairment.cannot_dial);
        let mut failed = Vec::new();
        for (&node, peer) in &*self.peers.borrow() {
            let Some((since, cause)) = &*peer.failure.borrow() else {
                if peer.is_reported.take() {
                    tracing::info!(%node, "this node can dial the node again");
                }
                continue;
            };
            if now() - *since >= image.session_timeout() / 2 {
                failed.push(peer.session);
            }
            let is_unreachable = image
                .live_broker(node)
                .is_some_and(|it| it.impairment.is_unreachable);
            if (is_unreachable || cannot_dial) && !peer.is_reported.replace(true) {
                tracing::warn!(%node, cause, "this node cannot dial a node that is running");
            }
        }
        failed
    }

    fn image(&self) -> Arc<Image> {
        super::image_of(&self.node)
    }

    async fn probe_forever(self: Rc<Self>, peer: Rc<ProbedNode>) {
        let (mut link, mut may_be_filtered) = (None, false);
        while let Some(broker) = self.image().broker_of(peer.session).cloned() {
            let (image, started) = (self.image(), now());
            let next = sleep(image.heartbeat_interval());
            if image.version() < ClusterVersion::V2 {
                if !self.node.controller.health().has_controller {
                    peer.state.set(self.state_of_silent(&broker).await);
                }
            } else {
                let was_connected = link.is_some();
                match self.probe(&broker, &mut link, &image).await {
                    Ok(state) => {
                        (may_be_filtered, _) = (false, peer.failure.take());
                        peer.state.set(state);
                    }
                    Err(error) => {
                        let since = peer.failure.take().map_or(started, |(since, _)| since);
                        peer.failure.replace(Some((since, error.to_string())));
                        // A process that ends closes its connections. If this one timed out or was reset
                        // instead, the refusals may come from a firewall.
                        let was_closed = matches!(
                            error.kind(),
                            ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe
                        );
                        may_be_filtered |= was_connected && !was_closed;
                        let is_refused = error.kind() == ErrorKind::ConnectionRefused;
                        peer.state.set(match is_refused && !may_be_filtered {
                            true => self.state_of_silent(&broker).await,
                            false => PeerState::Silent,
                        });
                    }
                }
            }
            next.await;
        }
    }

    /// The state of a node whose cluster port refuses connections. A firewall may have closed only that port,
    /// so its clients' port is tried too. That matters only while this node has no controller.
    async fn state_of_silent(&self, broker: &Broker) -> PeerState {
        if self.node.controller.health().has_controller {
            return PeerState::Down;
        }
        let endpoint = &broker.endpoints[0];
        let address = match endpoint.host.contains(':') {
            true => format!("[{}]:{}", endpoint.host, endpoint.port),
            false => format!("{}:{}", endpoint.host, endpoint.port),
        };
        match self.node.peers.network.connect(&address).await {
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => PeerState::Down,
            _ => PeerState::Silent,
        }
    }

    /// `link` is left empty if it fails.
    async fn probe(
        &self,
        broker: &Broker,
        link: &mut Option<(Link, Instant)>,
        image: &Image,
    ) -> io::Result<PeerState> {
        let open = match link.take() {
            Some(open) => open,
            None => (self.dial(broker).await?, now()),
        };
        let (answer, _) = ask(&open.0, false, image.session_timeout() / 2).await?;
        if answer.index > self.image().index && self.is_log_held_up() {
            self.is_fetching_image.set(true);
            let fetched = self.fetch_image(&open.0).await;
            self.is_fetching_image.set(false);
            fetched?;
        }
        // The more nodes there are, the less often each is dialled.
        *link = Some(
            match now() - open.1 >= REDIAL_AFTER * image.brokers.len() as u32 / 3 {
                true => (self.dial(broker).await?, now()),
                false => open,
            },
        );
        Ok(PeerState::Answering {
            has_controller: answer.has_controller,
        })
    }

    async fn dial(&self, broker: &Broker) -> io::Result<Link> {
        let peers = &self.node.peers;
        let hello = HelloT {
            from: self.node.session.into(),
            connection_kind: ConnectionKind::Probes,
            ..peers.hello(broker.id)
        };
        let dialled = peers.dial(hello, &broker.peer_address).await;
        dialled.map_err(|error| match &error {
            DialError::Unreachable { cause, .. } => io::Error::new(cause.kind(), error.to_string()),
            _ => io::Error::other(error.to_string()),
        })
    }

    fn is_log_held_up(&self) -> bool {
        let status = self.node.controller.status();
        let is_slow = |since| now() - since >= SLOW_LOG_WRITE;
        !self.is_fetching_image.get()
            && (!status.health().has_controller || status.log_busy_since().is_some_and(is_slow))
    }

    async fn fetch_image(&self, link: &Link) -> io::Result<()> {
        let (answer, records) = ask(link, true, IMAGE_TIMEOUT).await?;
        let own = self.image();
        let image = decode_image(&own, &records, answer.index)
            .await
            .map_err(protocol_error)?;
        // An image of a new cluster version is not used, because the manifest must be raised first. Nor is
        // one in which this node's session is over, because the shards would delete its replicas.
        if image.version() == own.version() && image.broker_of(self.node.session).is_some() {
            let status = self.node.controller.status();
            status.publish_fetched(Arc::new(image));
        }
        Ok(())
    }
}

async fn ask(
    link: &Link,
    wants_image: bool,
    limit: Duration,
) -> io::Result<(ProbeAnswerT, bytes::Bytes)> {
    let exchange = async {
        let probe = HeadT::Probe(Box::new(ProbeT { wants_image }));
        link.send(probe, Vec::new()).await?;
        loop {
            match link.receive().await? {
                (HeadT::ProbeAnswer(answer), records) if records.is_empty() != wants_image => {
                    return Ok((*answer, records));
                }
                (HeadT::ProbeAnswer(_), _) => {}
                _ => return Err(protocol_error("a node sent something other than an answer")),
            }
        }
    };
    timeout(limit, exchange).await.ok_or(ErrorKind::TimedOut)?
}

pub async fn answer_probes(caller: Caller, controller: ControllerLink) {
    let Ok(link) = Link::open(&*caller.socket) else {
        return;
    };
    drop(caller);
    while let Ok((HeadT::Probe(probe), _)) = link.receive().await
        && let Some(image) = controller.image()
    {
        let answer = ProbeAnswerT {
            has_controller: controller.health().has_controller,
            index: image.index,
        };
        let records = match probe.wants_image {
            true => vec![encode_image(&image).await],
            false => Vec::new(),
        };
        let sent = link.send(HeadT::ProbeAnswer(Box::new(answer)), records);
        if sent.await.is_err() {
            return;
        }
        yield_if_due().await;
    }
}
