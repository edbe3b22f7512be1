//! Puts a connection's logins, denials and changes in the audit log.

use futures::channel::oneshot;
use ringlane_common::security::Principal;
use ringlane_runtime::spawn;

use super::Server;
use super::connection_context::ConnectionContext;
use super::request_context::RequestContext;
use crate::audit::{Actor, Event};

impl Server {
    pub fn listener_name(&self, listener: usize) -> &'static str {
        self.shared.listeners[listener].scheme.name()
    }

    pub fn audit_login(
        &self,
        actor: impl FnOnce() -> Actor,
        mechanism: &str,
        outcome: Result<&Principal, String>,
    ) {
        (self.shard.node.audit).record(&self.shard.image_ref(), || {
            Event::login(actor(), mechanism, outcome)
        });
    }
}

impl ConnectionContext {
    pub fn actor_named(&self, user: &str) -> Actor {
        Actor::client(user, self.address, self.server.listener_name(self.listener))
    }
}

impl RequestContext {
    pub fn actor(&self) -> Actor {
        let connection = &self.connection;
        match connection.is_node {
            true => Actor::internal(format!("Node:{}", self.shard().node.session.node)),
            false => (connection.actor_named(connection.authenticator.principal().user()))
                .with_client_id(&self.header.client_id),
        }
    }
}

/// Runs `work` to its end even if the caller is dropped, so that a client cannot hide a change's outcome by hanging up.
pub(super) async fn uncancelled<T: 'static>(work: impl Future<Output = T> + 'static) -> T {
    let (reply, outcome) = oneshot::channel();
    spawn(async move { drop(reply.send(work.await)) });
    match outcome.await {
        Ok(outcome) => outcome,
        // The thread is stopping.
        Err(_) => std::future::pending().await,
    }
}
