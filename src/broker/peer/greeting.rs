//! Opening a connection: the caller says who it is and whom it wants, and may be refused.

use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::{AtomicU16, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use ringlane_protocol::{BrokerEpoch, ErrorCode, NodeId};
use ringlane_runtime::{Budget, Sender, timeout};
use ringlane_schema::ClusterVersion;
use ringlane_schema::cluster::{BrokerSessionT, ErrorResponseT, VersionRangeT};
use ringlane_schema::peer::{ConnectionKind, HeadT, HelloT};

use super::backoff::Backoff;
use super::shared::{CarrierJob, Route, Sharing};
use super::{Link, Network, Socket, protocol_error};

const GREETING_BYTES: usize = 1024;
const GREETING_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Credentials {
    pub node_id: NodeId,
    /// Unset until the node has founded or joined a cluster.
    pub cluster_id: OnceLock<String>,
    /// The number of the cluster version.
    version: AtomicU16,
}

/// This node's identity, and the means to dial the other nodes.
pub struct Peers {
    pub own: Credentials,
    /// The addresses in `--voters`.
    pub listed: BTreeMap<NodeId, String>,
    pub network: Arc<dyn Network>,
    backoff: Backoff,
    pub(super) sharing: Sharing,
}

/// A connection that has been welcomed.
pub struct Caller {
    pub hello: HelloT,
    pub socket: Box<dyn Socket>,
}

#[derive(Debug, thiserror::Error)]
pub enum DialError {
    #[error("{address} refused this node: {reason}")]
    Refused {
        address: String,
        code: ErrorCode,
        reason: String,
    },
    #[error("cannot reach {address}: {cause}")]
    Unreachable { address: String, cause: io::Error },
}

impl DialError {
    /// Whether a dial of any other kind of connection would fail too.
    pub(super) fn concerns_every_connection(&self) -> bool {
        !matches!(
            self,
            Self::Refused {
                code: ErrorCode::UNSUPPORTED_VERSION | ErrorCode::BROKER_NOT_AVAILABLE,
                ..
            }
        )
    }
}

impl Clone for DialError {
    fn clone(&self) -> Self {
        match self {
            Self::Refused {
                address,
                code,
                reason,
            } => Self::Refused {
                address: address.clone(),
                code: *code,
                reason: reason.clone(),
            },
            Self::Unreachable { address, cause } => Self::Unreachable {
                address: address.clone(),
                cause: io::Error::new(cause.kind(), cause.to_string()),
            },
        }
    }
}

async fn secured(socket: &dyn Socket) -> io::Result<Link> {
    (timeout(GREETING_TIMEOUT, socket.secure()).await).ok_or(io::ErrorKind::TimedOut)??;
    Link::open(socket)
}

async fn greeting(link: &Link) -> io::Result<HeadT> {
    let received = timeout(GREETING_TIMEOUT, link.receive_at_most(GREETING_BYTES)).await;
    Ok(received.ok_or(io::ErrorKind::TimedOut)??.0)
}

async fn greet(
    socket: impl Future<Output = io::Result<Box<dyn Socket>>>,
    address: &str,
    hello: &HelloT,
) -> Result<Link, DialError> {
    let exchange = async {
        let link = secured(&*socket.await?).await?;
        link.send(HeadT::Hello(Box::new(hello.clone())), Vec::new())
            .await?;
        match greeting(&link).await? {
            HeadT::Welcome(_) => Ok(Ok(link)),
            HeadT::ErrorResponse(refusal) => Ok(Err(refusal)),
            _ => Err(protocol_error(
                "it answers with neither a welcome nor a refusal",
            )),
        }
    };
    let (outcome, address) = (exchange.await, address.to_owned());
    match outcome {
        Ok(Ok(link)) => Ok(link),
        Ok(Err(refusal)) => Err(DialError::Refused {
            address,
            code: ErrorCode(refusal.code),
            reason: refusal.message,
        }),
        Err(cause) => Err(DialError::Unreachable { address, cause }),
    }
}

impl Peers {
    pub fn new(
        own: Credentials,
        listed: BTreeMap<NodeId, String>,
        network: Arc<dyn Network>,
    ) -> Self {
        Self {
            own,
            listed,
            sharing: Sharing::new(network.link_limits()),
            network,
            backoff: Backoff::default(),
        }
    }

    /// From now on links may share connections, which `jobs` must run. Frames that have arrived on those and
    /// that no shard has asked for take at most `windows`.
    pub fn start_sharing(&self, jobs: Sender<CarrierJob>, windows: Budget) {
        self.sharing.start(jobs, windows);
    }

    /// The live nodes, with their sessions' epochs. One that is back is dialled without a pause.
    pub fn set_live(&self, live: BTreeMap<NodeId, BrokerEpoch>) {
        self.sharing.set_live(self.own.node_id, &live);
        self.backoff.set_live(live);
    }

    /// The greeting for another node's controller.
    pub fn hello(&self, to: NodeId) -> HelloT {
        HelloT {
            version: self.own.version().number(),
            cluster_id: self.own.cluster_id.get().cloned().unwrap_or_default(),
            from: BrokerSessionT {
                node: self.own.node_id.0,
                epoch: 0,
            },
            to: to.0,
            connection_kind: ConnectionKind::Controller,
            shard: 0,
            versions: Some(VersionRangeT::OWN),
        }
    }

    /// Opens a link, on a connection of its own or on a shared one.
    pub async fn dial(&self, hello: HelloT, registered: &str) -> Result<Link, DialError> {
        // A node has one link of each of these kinds to another, and a probe is there to test dialling.
        if matches!(
            hello.connection_kind,
            ConnectionKind::Controller | ConnectionKind::Probes
        ) {
            return self.dial_direct(hello, registered).await;
        }
        let may_share = self.own.version() >= ClusterVersion::V2;
        match self.sharing.route(&hello, registered, may_share) {
            Route::Direct(permit) => Ok(self.dial_direct(hello, registered).await?.holding(permit)),
            Route::Shared(outbound) => {
                let stream = outbound.open_stream(registered).await?;
                greet(async { Ok(stream) }, registered, &hello).await
            }
        }
    }

    /// While the node is down, this waits up to half a second for the next attempt, which all threads
    /// share. The controller's dial never waits: it has one connection, and elections depend on it.
    pub(super) async fn dial_direct(
        &self,
        hello: HelloT,
        registered: &str,
    ) -> Result<Link, DialError> {
        let (node, connection_kind) = (NodeId(hello.to), hello.connection_kind);
        let dial = self.dial_now(hello, registered);
        match connection_kind {
            ConnectionKind::Controller => dial.await.inspect(|_| self.backoff.clear(node)),
            _ => self.backoff.pace(&(node, registered.into()), dial).await,
        }
    }

    /// Tries the node's address in `--voters`, if it has one there, and then the one it registered.
    async fn dial_now(&self, hello: HelloT, registered: &str) -> Result<Link, DialError> {
        let first = self
            .listed
            .get(&NodeId(hello.to))
            .filter(|_| NodeId(hello.to) != self.own.node_id)
            .map_or(registered, String::as_str);
        match self.dial_at(first, &hello).await {
            Err(_) if !registered.is_empty() && registered != first => {
                self.dial_at(registered, &hello).await
            }
            outcome => outcome,
        }
    }

    async fn dial_at(&self, address: &str, hello: &HelloT) -> Result<Link, DialError> {
        greet(self.network.connect(address), address, hello).await
    }

    /// Reads a new connection's greeting, and answers it.
    pub async fn admit(&self, socket: Box<dyn Socket>) -> io::Result<Caller> {
        let link = secured(&*socket).await?;
        let HeadT::Hello(hello) = greeting(&link).await? else {
            return Err(protocol_error("its first packet is not a greeting"));
        };
        if let Some((code, message)) = self.own.reason_to_refuse(&hello) {
            let kind = if code == ErrorCode::BROKER_NOT_AVAILABLE {
                io::ErrorKind::NotConnected
            } else {
                io::ErrorKind::PermissionDenied
            };
            let error = io::Error::new(kind, message.clone());
            link.send(
                HeadT::ErrorResponse(Box::new(ErrorResponseT {
                    code: code.0,
                    message,
                })),
                Vec::new(),
            )
            .await?;
            return Err(error);
        }
        link.send(HeadT::Welcome(Box::default()), Vec::new())
            .await?;
        Ok(Caller {
            hello: *hello,
            socket,
        })
    }
}

impl Credentials {
    /// An empty `cluster_id` is for a node that has yet to join a cluster.
    pub fn new(node_id: NodeId, cluster_id: &str, version: ClusterVersion) -> Self {
        Self {
            node_id,
            cluster_id: match cluster_id {
                "" => OnceLock::new(),
                id => id.to_owned().into(),
            },
            version: version.number().into(),
        }
    }

    pub fn version(&self) -> ClusterVersion {
        ClusterVersion::known(self.version.load(Ordering::Relaxed))
            .expect("only known versions are stored")
    }

    /// From now on, this node and those that do not know the version refuse each other's connections.
    pub fn raise_version(&self, version: ClusterVersion) {
        self.version.fetch_max(version.number(), Ordering::Relaxed);
    }

    fn reason_to_refuse(&self, hello: &HelloT) -> Option<(ErrorCode, String)> {
        let (own, caller) = (self.node_id, NodeId(hello.from.node));
        let cluster = self.cluster_id.get().map_or("", String::as_str);
        let one_is_new = cluster.is_empty() || hello.cluster_id.is_empty();
        if ClusterVersion::known(hello.version).is_none()
            || hello.connection_kind.variant_name().is_none()
        {
            let problem = format!(
                "node {caller} speaks peer protocol version {}, but node {own} knows only versions up to {}",
                hello.version,
                ClusterVersion::LATEST
            );
            Some((ErrorCode::UNSUPPORTED_VERSION, problem))
        } else if one_is_new && hello.connection_kind != ConnectionKind::Controller {
            Some((
                ErrorCode::BROKER_NOT_AVAILABLE,
                format!("node {own} or node {caller} has yet to join the cluster"),
            ))
        } else if hello.cluster_id != cluster && !one_is_new {
            let problem = format!(
                "node {caller} belongs to another cluster than node {own}: their cluster ids are {:?} and {cluster:?}",
                hello.cluster_id
            );
            Some((ErrorCode::INCONSISTENT_CLUSTER_ID, problem))
        } else if let Err(problem) =
            VersionRangeT::or_first_release(&hello.versions).check(caller, self.version())
        {
            Some((ErrorCode::UNSUPPORTED_VERSION, problem))
        } else if NodeId(hello.to) != own {
            let problem = format!(
                "node {caller} expects node {} at the address of node {own}; check --voters",
                hello.to
            );
            Some((ErrorCode::INVALID_VOTER_KEY, problem))
        } else {
            None
        }
    }
}
