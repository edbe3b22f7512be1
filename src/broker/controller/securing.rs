//! Securing the cluster ports of a cluster that has client logins and no secret.
//!
//! The controller first records a secret, which each node stores. Once every registered node has said
//! that it holds the secret, a second record makes all require it. So no node is locked out.

use ringlane_common::security::random_text;
use ringlane_metadata::{ClusterVersion, Image};
use ringlane_protocol::NodeId;
use ringlane_schema::cluster::{ClusterSecretT, PortSecurityT};

use super::sessions::Sessions;
use crate::controller::decide::Quorum;

/// Whether a stranger could get past some node's logins or ACLs by acting as a node.
pub fn bypasses_logins<'a>(nodes: impl Iterator<Item = &'a PortSecurityT>) -> bool {
    let (has_logins, is_open) = nodes.fold((false, false), |(has_logins, is_open), node| {
        (has_logins || node.has_logins, is_open || node.is_port_open)
    });
    has_logins && is_open
}

/// The nodes, fenced or not, that keep a recorded secret from being required.
pub fn nodes_without_secret(image: &Image, sessions: &Sessions) -> Vec<NodeId> {
    let is_pending = image.secret.as_ref().is_some_and(|it| !it.is_required);
    let holds = |broker| {
        sessions
            .last_heartbeat(broker)
            .is_some_and(|it| it.holds_secret)
    };
    image
        .brokers
        .values()
        .filter(|broker| is_pending && !holds(broker))
        .map(|broker| broker.id)
        .collect()
}

/// The record to write now, if any.
pub fn due_secret(
    image: &Image,
    sessions: &Sessions,
    quorum: impl FnOnce() -> Quorum,
) -> Option<ClusterSecretT> {
    match &image.secret {
        None if image.version() >= ClusterVersion::V2 => {
            let heartbeats = image
                .brokers
                .values()
                .filter_map(|it| sessions.last_heartbeat(it));
            bypasses_logins(heartbeats.filter_map(|heartbeat| heartbeat.port_security.as_ref()))
                .then(|| ClusterSecretT {
                    text: random_text(),
                    is_required: false,
                })
        }
        Some(secret) if !secret.is_required => {
            let is_due =
                nodes_without_secret(image, sessions).is_empty() && quorum().is_registered(image);
            is_due.then(|| ClusterSecretT {
                is_required: true,
                ..secret.clone()
            })
        }
        _ => None,
    }
}
