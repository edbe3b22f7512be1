//! Serves the Kafka requests that nodes send to each other, with the handlers that serve clients.

use std::net::{Ipv4Addr, SocketAddr};
use std::rc::Rc;

use ringlane_common::security::Principal;
use ringlane_runtime::spawn;

use super::authenticator::Authenticator;
use super::connection_context::ConnectionContext;
use super::{Server, api};

pub(super) async fn serve(server: Rc<Server>) {
    let calls = server.shard.take_calls();
    let address = SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0));
    let authenticator = Authenticator::new(Principal::anonymous(address.ip()), None);
    let connection = Rc::new(ConnectionContext {
        is_node: true,
        ..ConnectionContext::new(server, address, 0, authenticator)
    });
    while let Some((frame, reply)) = calls.next().await {
        let connection = connection.clone();
        // Each request has a task, because starting one can wait for another: a produce waits for
        // its transaction to be verified.
        spawn(async move {
            if let Ok(started) = api::start(&connection, frame, None).await
                && let Ok(outgoing) = started.response.await
            {
                reply.send(outgoing.parts.into());
            }
        });
    }
}
