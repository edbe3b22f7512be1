//! Moves a connection to another shard, between two requests. The client notices nothing. [`super::affinity`]
//! decides when.

use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use ringlane_common::security::DetachedChannel;
use ringlane_runtime::{Inbox, Sender, inbox, load, now, sleep, spawn};

use super::acceptor::ConnectionPermit;
use super::affinity::{LOAD_INTERVAL, MoveLimits};
use super::authenticator::Login;
use super::{Server, connection};

/// All that a connection takes with it. Its fetch sessions follow when it next uses them.
pub(super) struct MovingConnection {
    pub channel: DetachedChannel,
    /// What has been read of its next requests.
    pub unread: Bytes,
    pub login: Login,
    pub address: SocketAddr,
    pub listener: usize,
    pub home: usize,
    pub permit: ConnectionPermit,
}

#[derive(Clone)]
pub(super) struct Handovers {
    inboxes: Arc<[(Sender<MovingConnection>, Inbox<MovingConnection>)]>,
    pub limits: Arc<[MoveLimits]>,
}

impl Handovers {
    pub fn new(shards: usize) -> Self {
        Self {
            inboxes: (0..shards).map(|_| inbox()).collect(),
            limits: (0..shards).map(|_| MoveLimits::default()).collect(),
        }
    }

    pub fn send(&self, shard: usize, connection: MovingConnection) {
        self.inboxes[shard].0.send(connection);
    }

    /// Starts the tasks that take in connections, and tell other shards this one's load.
    pub fn start(server: &Rc<Server>) {
        let (server, index) = (server.clone(), server.shard.index);
        let limits = server.shared.handovers.limits.clone();
        spawn(async move {
            while let Some(moving) = server.shared.handovers.inboxes[index].1.next().await {
                spawn(connection::resume(server.clone(), moving));
            }
        });
        spawn(async move {
            loop {
                let (started, busy) = (now(), load().busy);
                sleep(LOAD_INTERVAL).await;
                limits[index].renew((load().busy - busy).div_duration_f64(now() - started));
            }
        });
    }
}
