//! Answers the requests that nodes make of each other, with the handlers that answer clients.

use std::net::{Ipv4Addr, SocketAddr};
use std::rc::Rc;

use super::connection::Peer;
use super::login::Login;
use super::{Server, api};
use ringlane_common::security::Principal;
use ringlane_runtime::spawn;

pub(super) async fn answer_forever(server: Rc<Server>) {
    let calls = server.shard.take_calls();
    let address = SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0));
    let login = Login::new(Principal::anonymous(address.ip()), None);
    let peer = Rc::new(Peer {
        is_node: true,
        ..Peer::new(server, address, 0, login)
    });
    while let Some((frame, reply)) = calls.next().await {
        let peer = peer.clone();
        // Even starting a call may wait for another.
        spawn(async move {
            if let Ok(started) = api::start(&peer, frame, None).await
                && let Ok(outgoing) = started.response.await
            {
                reply.send(outgoing.parts.into());
            }
        });
    }
}
