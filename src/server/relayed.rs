//! Answers the requests that nodes make of each other, with the handlers that answer clients.

use std::cell::RefCell;
use std::net::Ipv4Addr;
use std::rc::Rc;

use super::connection::Peer;
use super::{Server, api};
use crate::runtime::spawn;

pub(super) async fn answer_forever(server: Rc<Server>) {
    let calls = server.shard.take_calls();
    let peer = Rc::new(Peer {
        server,
        address: (Ipv4Addr::UNSPECIFIED, 0).into(),
        listener: 0,
        is_node: true,
        sessions: RefCell::default(),
    });
    while let Some((frame, reply)) = calls.next().await {
        if let Ok(started) = api::start(&peer, frame).await {
            spawn(async move {
                if let Ok(outgoing) = started.response.await {
                    reply.send(outgoing.parts.into());
                }
            });
        }
    }
}
