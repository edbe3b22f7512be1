//! Greets the connections of other nodes, and hands each to the thread that it is for.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringlane_runtime::{Budget, Inbox, Sender, inbox, now, race, sleep, spawn};
use ringlane_schema::peer::ConnectionKind;

use super::carriers;
use super::health::answer_probes;
use super::lifecycle::NodeContext;
use crate::controller::ControllerLink;
use crate::peer::{Caller, CarrierJob, Peers, Socket};
use crate::shard::Message;

/// The limit on connections that have yet to say who they are. The oldest give way, so that silent ones shut
/// nobody out.
const MAX_UNGREETED: usize = 32;
const GRACE: Duration = Duration::from_millis(50);
/// A refused node keeps calling, so its refusal is logged only this often.
const LOG_INTERVAL: Duration = Duration::from_secs(10);
const MAX_REASONS_LOGGED: usize = 16;

#[derive(Default)]
struct Refusals(RefCell<Vec<(String, Instant)>>);

impl Refusals {
    fn log(&self, from: &str, reason: String) {
        let recent = &mut *self.0.borrow_mut();
        recent.retain(|(_, at)| now() - *at < LOG_INTERVAL);
        if recent.len() < MAX_REASONS_LOGGED && recent.iter().all(|(logged, _)| *logged != reason) {
            tracing::warn!(from, "refused a connection to the cluster port: {reason:?}");
            recent.push((reason, now()));
        }
    }
}

#[derive(Clone)]
pub(super) struct PeerPort {
    pub peers: Arc<Peers>,
    controller: ControllerLink,
    shards: Arc<[Sender<Message>]>,
    carriers: Sender<CarrierJob>,
}

impl PeerPort {
    fn hand_over(&self, caller: Caller) {
        match caller.hello.connection_kind {
            ConnectionKind::Controller => self.controller.take_caller(caller),
            ConnectionKind::Probes => spawn(answer_probes(caller, self.controller.clone())),
            ConnectionKind::Shared => self.carriers.send(CarrierJob::serve(caller)),
            _ => self.hand_to_shard(caller),
        }
    }

    pub fn hand_to_shard(&self, caller: Caller) {
        // The caller may know this node from a start with more shards.
        if let Some(shard) = self.shards.get(caller.hello.shard as usize) {
            shard.send(Message::Caller(caller));
        }
    }
}

pub(super) fn start(
    sockets: Inbox<Box<dyn Socket>>,
    peers: &Arc<Peers>,
    context: &Arc<NodeContext>,
) {
    let (carriers, jobs) = inbox();
    let credit = context.config.resources.memory.stream_credit();
    peers.start_sharing(carriers.clone(), Budget::new(credit));
    let port = PeerPort {
        peers: peers.clone(),
        controller: context.controller.clone(),
        shards: context.shards.clone().into(),
        carriers,
    };
    spawn(carriers::assign_forever(
        jobs,
        context.clone(),
        port.clone(),
    ));
    spawn(admit_forever(sockets, port));
}

async fn admit_forever(sockets: Inbox<Box<dyn Socket>>, port: PeerPort) {
    let (refusals, places) = (Rc::new(Refusals::default()), Budget::new(MAX_UNGREETED));
    while let Some(socket) = sockets.next().await {
        let place = places.reserve(1).await;
        let (port, refusals) = (port.clone(), refusals.clone());
        spawn(async move {
            let from = socket.origin();
            let crowded_out = async {
                loop {
                    sleep(GRACE).await;
                    if place.has_waiters() {
                        return Err(io::Error::other(
                            "it sent no greeting, and others are waiting",
                        ));
                    }
                }
            };
            match race(port.peers.admit(socket), crowded_out).await {
                Ok(caller) => port.hand_over(caller),
                Err(error)
                    if matches!(
                        error.kind(),
                        io::ErrorKind::UnexpectedEof | io::ErrorKind::NotConnected
                    ) => {}
                Err(error) => refusals.log(&from, error.to_string()),
            }
        });
    }
}
