//! The data directories with which no node may register again: retired, or left out of a refounding.

use ringlane_protocol::{ApiError, ErrorCode, NodeId};

use crate::{Broker, Image};

const WAY_BACK: &str = "To add it again on purpose, start it with an empty --data-dir";

/// Why a node stops whose directory a refounding has left out.
pub fn lost_directory(node: NodeId) -> String {
    format!(
        "the cluster was refounded without this data directory of node {node}, which may hold records \
        that the cluster lacks: `ringlane inspect --records` prints them. {WAY_BACK}"
    )
}

/// Why a node stops that has been retired.
pub fn retired_directory(node: NodeId) -> String {
    format!("node {node} has been retired, and this is the data directory that it had. {WAY_BACK}")
}

impl Image {
    pub fn is_refounded(&self) -> bool {
        self.exclusions.values().any(|it| it.is_lost)
    }

    /// Fails if the node's directory is recorded as retired or lost. That is never taken back, so any
    /// node's image may be asked.
    pub fn check_directory(&self, broker: &Broker) -> Result<(), ApiError> {
        let problem = match self.exclusions.get(&broker.directory) {
            None => return Ok(()),
            Some(exclusion) if exclusion.is_lost => lost_directory(broker.id),
            Some(_) => retired_directory(broker.id),
        };
        Err(ApiError::new(ErrorCode::BROKER_ID_NOT_REGISTERED, problem))
    }
}
