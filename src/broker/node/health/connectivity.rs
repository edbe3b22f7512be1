//! Decides whether this node is cut off, so that the other nodes may have elected new leaders without it.

use std::collections::BTreeMap;

use ringlane_metadata::Image;
use ringlane_protocol::NodeId;
use ringlane_schema::cluster::BrokerState;

use crate::controller::Health;
use crate::shard::Connectivity;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PeerState {
    Answering {
        has_controller: bool,
    },
    /// It has closed its connection, and its ports refuse new ones.
    Down,
    /// It may be down, or out of this node's reach.
    Silent,
}

pub fn assess(image: &Image, health: Health, peers: &BTreeMap<NodeId, PeerState>) -> Connectivity {
    if (image.brokers.get(&image.node_id)).is_some_and(|own| own.state == BrokerState::Fenced) {
        return Connectivity::Fenced;
    }
    // The node still gets new images, from the controller or from a node that has one.
    let is_informed = health.has_controller && !health.is_disk_stalled
        || (peers.values()).any(|&it| {
            it == PeerState::Answering {
                has_controller: true,
            }
        });
    let is_silent = |node: &NodeId| peers.get(node) == Some(&PeerState::Silent);
    let voters = || image.brokers.values().filter(|it| it.is_voter);
    if is_informed || 2 * voters().filter(|it| is_silent(&it.id)).count() <= voters().count() {
        return Connectivity::Informed;
    }
    let is_answering = |state: &PeerState| matches!(state, PeerState::Answering { .. });
    let lost = peers.iter().filter(|(_, state)| !is_answering(state));
    Connectivity::CutOff {
        from: lost.map(|(&node, _)| node).collect(),
    }
}
