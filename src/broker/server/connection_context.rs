//! The state of one connection that outlives its requests, and that handlers can reach.

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::rc::Rc;

use ringlane_runtime::now;

use super::Server;
use super::affinity::Affinity;
use super::api::{ConnectionFetchSessions, ConnectionShareSessions};
use super::authenticator::Authenticator;
use super::isolation::Activity;
use super::throttle::Throttle;

pub(super) struct ConnectionContext {
    pub server: Rc<Server>,
    pub address: SocketAddr,
    /// The index of its listener in `--listen`.
    pub listener: usize,
    /// Its requests come from a node of the cluster, so no ACL or quota applies to them.
    pub is_node: bool,
    pub fetch_sessions: RefCell<ConnectionFetchSessions>,
    pub share_sessions: ConnectionShareSessions,
    pub authenticator: Authenticator,
    /// Its last request was AlterUserScramCredentials.
    pub is_altering_users: Cell<bool>,
    pub throttle: Throttle,
    pub activity: Activity,
    pub affinity: Affinity,
}

impl ConnectionContext {
    pub fn new(
        server: Rc<Server>,
        address: SocketAddr,
        listener: usize,
        authenticator: Authenticator,
    ) -> Self {
        Self {
            affinity: Affinity::new(server.shard.index, now()),
            server,
            address,
            listener,
            is_node: false,
            fetch_sessions: RefCell::default(),
            share_sessions: ConnectionShareSessions::default(),
            authenticator,
            is_altering_users: Cell::new(false),
            throttle: Throttle::default(),
            activity: Activity::default(),
        }
    }

    /// Whether nothing ties the connection to this shard. Its share sessions would end, and a quota's pause is timed
    /// here.
    pub fn can_move(&self) -> bool {
        self.authenticator.is_ready()
            && !self.share_sessions.is_used()
            && !self.throttle.has_quota()
    }
}
