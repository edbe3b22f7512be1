//! The state of one connection that outlives its requests, and that handlers can reach.

use std::cell::RefCell;
use std::net::SocketAddr;
use std::rc::Rc;

use super::Server;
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
    pub throttle: Throttle,
    pub activity: Activity,
}

impl ConnectionContext {
    pub fn new(
        server: Rc<Server>,
        address: SocketAddr,
        listener: usize,
        authenticator: Authenticator,
    ) -> Self {
        Self {
            server,
            address,
            listener,
            is_node: false,
            fetch_sessions: RefCell::default(),
            share_sessions: ConnectionShareSessions::default(),
            authenticator,
            throttle: Throttle::default(),
            activity: Activity::default(),
        }
    }
}
