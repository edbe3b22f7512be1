//! Keeps the number of connections between two nodes from growing with their shards.
//!
//! The first few links of each kind to a node are direct: each has a connection, which its shard reads and
//! writes itself. Further links are streams on a few shared connections for that kind. Carrier threads move
//! those, so that a shard that stalls holds up no other. It takes cluster version 2.

mod connection;
mod streams;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use connection::SharedConnection;
use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::Shared;
use ringlane_protocol::{BrokerEpoch, NodeId};
use ringlane_runtime::{Budget, Charge, Sender};
use ringlane_schema::peer::{ConnectionKind, HelloT};
use streams::MAX_WINDOW_BYTES;

use super::{Caller, DialError, Link, Peers, Socket};

/// Enough for every pair of shards of two nodes with four.
const DIRECT_LIVE_LINKS: usize = 16;
/// The other kinds get this fraction of that. Nothing waits for a refill, and calls are few.
const LIVE_LINKS_PER_OTHER: usize = 4;
/// Nearly all the bytes are live replication, and one connection takes at most one core.
const SHARED_LIVE_CONNECTIONS: usize = 4;
/// Refill, throttled, calls and repair, which get one shared connection each.
const OTHER_KINDS: usize = 4;
const SHARED_CONNECTIONS: usize = SHARED_LIVE_CONNECTIONS + OTHER_KINDS;
/// One for the controller, and two while the probes' is being replaced.
const UNSHARED_CONNECTIONS: usize = 3;
/// A carrier thread serves this many shards, and only copies bytes.
const SHARDS_PER_CARRIER: usize = 8;

#[derive(Clone, Copy)]
pub struct LinkLimits {
    /// Direct links for live replication, to all other nodes together.
    pub direct_links: usize,
    /// The most credit that one shared connection gets.
    pub window_bytes: usize,
}

impl LinkLimits {
    pub const DEFAULT: Self = Self {
        direct_links: 2 * DIRECT_LIVE_LINKS,
        window_bytes: MAX_WINDOW_BYTES,
    };

    fn direct_links_to_one(self, kind: ConnectionKind, others: usize) -> usize {
        let live = (self.direct_links / others.max(1)).min(DIRECT_LIVE_LINKS);
        match kind {
            ConnectionKind::Live => live,
            _ => live / LIVE_LINKS_PER_OTHER,
        }
    }

    /// The most connections, in both directions, with each of that many other nodes.
    pub fn connections_with_one(self, others: usize) -> usize {
        let direct = |kind| self.direct_links_to_one(kind, others);
        let direct = direct(ConnectionKind::Live) + OTHER_KINDS * direct(ConnectionKind::Calls);
        2 * (direct + SHARED_CONNECTIONS + UNSHARED_CONNECTIONS)
    }
}

pub fn carrier_threads(shards: usize) -> usize {
    shards.div_ceil(SHARDS_PER_CARRIER)
}

type Dialled = Result<(), DialError>;

/// A shared connection that this node dials.
#[derive(Clone)]
pub(super) struct Outbound {
    connection: Arc<SharedConnection>,
    dialled: Shared<oneshot::Receiver<Dialled>>,
}

/// A shared connection that needs a thread.
pub struct CarrierJob(Job);

enum Job {
    Dial(
        HelloT,
        String,
        Arc<SharedConnection>,
        oneshot::Sender<Dialled>,
    ),
    Serve(Caller),
}

/// Counts a link as direct for as long as it is held.
pub(super) type DirectPermit = Arc<()>;

pub(super) enum Route {
    Direct(DirectPermit),
    Shared(Outbound),
}

/// The links of one kind to one node.
#[derive(Default)]
struct Lane {
    direct: DirectPermit,
    shared: [Option<Outbound>; SHARED_LIVE_CONNECTIONS],
    streams_opened: usize,
}

#[derive(Default)]
struct State {
    lanes: BTreeMap<(NodeId, ConnectionKind), Lane>,
    /// The epoch under which each node was last live.
    epochs: BTreeMap<NodeId, BrokerEpoch>,
    /// The live nodes besides this one.
    others: usize,
}

struct Carriers {
    jobs: Sender<CarrierJob>,
    /// For the credit of all shared connections.
    windows: Budget,
}

pub(super) struct Sharing {
    limits: LinkLimits,
    state: Mutex<State>,
    carriers: OnceLock<Carriers>,
}

impl Sharing {
    pub fn new(limits: LinkLimits) -> Self {
        Self {
            limits,
            state: Mutex::default(),
            carriers: OnceLock::new(),
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no panic happens under this lock")
    }

    pub fn start(&self, jobs: Sender<CarrierJob>, windows: Budget) {
        let started = self.carriers.set(Carriers { jobs, windows });
        assert!(started.is_ok(), "sharing starts once");
    }

    /// Ends the shared connections to nodes that have restarted. The old process may have gone without a word,
    /// and new streams would then wait until the kernel gives up on it.
    pub fn set_live(&self, own: NodeId, live: &BTreeMap<NodeId, BrokerEpoch>) {
        let state = &mut *self.state();
        state.others = live.keys().filter(|&&node| node != own).count();
        for (&node, &epoch) in live {
            if state
                .epochs
                .insert(node, epoch)
                .is_some_and(|it| it != epoch)
            {
                let lanes = state.lanes.iter().filter(|((to, _), _)| *to == node);
                for outbound in lanes.flat_map(|(_, lane)| lane.shared.iter().flatten()) {
                    outbound
                        .connection
                        .streams()
                        .fail(ErrorKind::ConnectionReset);
                }
            }
        }
        // Their credit is wanted back, also if the node is never dialled again.
        for place in state.lanes.values_mut().flat_map(|lane| &mut lane.shared) {
            place.take_if(|it| it.connection.streams().has_failed());
        }
    }

    /// An even part of the node's credit. A connection that finds none left works too, with offers alone.
    fn window(&self, windows: &Budget, others: usize) -> Charge {
        let even = windows.capacity() / (2 * SHARED_CONNECTIONS * others.max(1));
        let window = windows.try_reserve(even.min(self.limits.window_bytes));
        window.unwrap_or_else(|| windows.overdraw(0))
    }

    /// Chooses how a new link goes, and starts to dial a shared connection if it needs one.
    pub fn route(&self, hello: &HelloT, address: &str, may_share: bool) -> Route {
        let (state, kind) = (&mut *self.state(), hello.connection_kind);
        let lane = state.lanes.entry((NodeId(hello.to), kind)).or_default();
        let is_full =
            Arc::strong_count(&lane.direct) > self.limits.direct_links_to_one(kind, state.others);
        let Some(carriers) = self.carriers.get().filter(|_| may_share && is_full) else {
            return Route::Direct(lane.direct.clone());
        };
        lane.streams_opened += 1;
        let place = match kind {
            ConnectionKind::Live => &mut lane.shared[lane.streams_opened % SHARED_LIVE_CONNECTIONS],
            _ => &mut lane.shared[0],
        };
        place.take_if(|it| it.connection.streams().has_failed());
        let dial = || {
            let window = self.window(&carriers.windows, state.others);
            let connection = SharedConnection::new(true, address.into(), window);
            let (report, dialled) = oneshot::channel();
            let hello = HelloT {
                connection_kind: ConnectionKind::Shared,
                ..hello.clone()
            };
            let job = Job::Dial(hello, address.into(), connection.clone(), report);
            carriers.jobs.send(CarrierJob(job));
            Outbound {
                connection,
                dialled: dialled.shared(),
            }
        };
        Route::Shared(place.get_or_insert_with(dial).clone())
    }
}

impl Outbound {
    /// Waits until the connection has been dialled.
    pub async fn open_stream(self, address: &str) -> Result<Box<dyn Socket>, DialError> {
        self.dialled.await.map_err(|_| DialError::Unreachable {
            address: address.into(),
            cause: ErrorKind::NotConnected.into(),
        })??;
        Ok(self.connection.open_stream())
    }
}

impl CarrierJob {
    /// For a connection of the kind `Shared` that has been welcomed.
    pub fn serve(caller: Caller) -> Self {
        Self(Job::Serve(caller))
    }

    /// Runs until the connection ends. `take` gets the streams that the other node opens, yet to be admitted.
    pub async fn run(self, peers: &Peers, take: impl Fn(Box<dyn Socket>)) {
        match self.0 {
            Job::Dial(hello, address, connection, report) => {
                // Nobody may be waiting for the report any more.
                match peers.dial_direct(hello, &address).await {
                    Ok(link) => {
                        let _ = report.send(Ok(()));
                        connection.carry(link, take).await
                    }
                    Err(error) => {
                        connection.streams().fail(ErrorKind::NotConnected);
                        let _ = report.send(Err(error));
                    }
                }
            }
            Job::Serve(Caller { socket, .. }) => {
                let sharing = &peers.sharing;
                let carriers = sharing.carriers.get().expect("a carrier runs this");
                let others = sharing.state().others;
                let window = sharing.window(&carriers.windows, others);
                if let Ok(link) = Link::open(&*socket) {
                    let connection = SharedConnection::new(false, socket.origin(), window);
                    drop(socket);
                    connection.carry(link, take).await
                }
            }
        }
    }
}
