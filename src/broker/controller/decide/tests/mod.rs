//! The controller's rules, with no Raft, network or clock.

mod elections;
mod quorum;
mod version;

use std::collections::BTreeSet;
use std::rc::Rc;

use ringlane_metadata::{Broker, BrokerSession, Endpoint, Image};
use ringlane_protocol::{BrokerEpoch, NodeId};
use ringlane_schema::cluster::{RecoveredLogT, RegistrationT};

use super::{ControllerContext, Draft};
use crate::controller::{ControllerRequest, ControllerResponse};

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
fn register(
    draft: &mut Draft,
    broker: Broker,
    doubted_logs: Option<Vec<RecoveredLogT>>,
) -> Result<BrokerSession, ControllerResponse> {
    let (node, previous) = (broker.id, draft.image.brokers.get(&broker.id));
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
    match draft.decide(ControllerRequest::Registration(Box::new(registration))) {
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
