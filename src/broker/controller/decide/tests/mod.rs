//! The controller's rules, with no Raft, network or clock.

mod elections;
mod quorum;
mod rounds;
mod version;

use std::collections::BTreeSet;
use std::rc::Rc;

use ringlane_metadata::{Broker, BrokerSession, Endpoint, Image};
use ringlane_protocol::{BrokerEpoch, NodeId};
use ringlane_schema::cluster::{RecoveredLogT, RegistrationT};

use super::{Backlog, ControllerContext, Draft, Steps, done};
use crate::controller::{ControllerRequest, ControllerResponse};

/// For rules whose tests fit in one round.
impl Draft {
    fn finish<T: 'static>(&mut self, begin: impl FnOnce(&mut Self) -> Steps<T>) -> T {
        begin(self).advance(self).expect("the round has room")
    }

    fn decide(&mut self, request: ControllerRequest) -> ControllerResponse {
        self.finish(|draft| draft.begin(request))
    }

    fn reconcile_all(&mut self) {
        Backlog::<()>::new().advance(self);
    }
}

fn broker(id: NodeId, directory: u64) -> Broker {
    Broker {
        id,
        directory: uuid::Uuid::from_u64_pair(id.0 as u64, directory),
        endpoints: vec![Endpoint::default()],
        max_replicas: 100,
        member: id.0 as u64,
        shards: 1,
        ..Broker::default()
    }
}

fn draft(image: &Image, present: BTreeSet<NodeId>) -> Draft {
    let context = ControllerContext {
        present,
        ..ControllerContext::default()
    };
    Draft::new(image, Rc::new(context))
}

/// As a new start of the node.
fn registration(
    draft: &Draft,
    broker: Broker,
    doubted_logs: Option<Vec<RecoveredLogT>>,
) -> ControllerRequest {
    let previous = draft.image.brokers.get(&broker.id);
    let registration = RegistrationT {
        previous_epoch: previous.map_or(0, |it| it.epoch.0),
        broker: Box::new(
            Broker {
                incarnation: previous.map_or(0, |it| it.incarnation + 1),
                ..broker
            }
            .into(),
        ),
        doubted_logs,
        founders: previous.is_none().then(String::new),
        ..RegistrationT::default()
    };
    ControllerRequest::Registration(Box::new(registration))
}

fn register(
    draft: &mut Draft,
    broker: Broker,
    doubted_logs: Option<Vec<RecoveredLogT>>,
) -> Result<BrokerSession, ControllerResponse> {
    session_in(
        broker.id,
        draft.decide(registration(draft, broker, doubted_logs)),
    )
}

fn session_in(
    node: NodeId,
    response: ControllerResponse,
) -> Result<BrokerSession, ControllerResponse> {
    match response {
        ControllerResponse::Registered(registered) => Ok(BrokerSession {
            node,
            epoch: BrokerEpoch(registered.epoch),
        }),
        other => Err(other),
    }
}

/// What a node makes of a snapshot of the image.
fn restored(image: &Image) -> Image {
    let mut copy = Image::empty(image.node_id, image.layers.startup.clone());
    for change in image.records() {
        copy.apply(change, &mut Vec::new()).unwrap();
    }
    copy.index = image.index;
    copy
}
