//! A node as the controller has registered it: Kafka's `BrokerRegistration`.

use ringlane_protocol::{BrokerEpoch, NodeId};
use ringlane_schema::cluster::{
    BrokerSessionT, BrokerState, BrokerT, MetadataRecordT, VersionRangeT,
};
use uuid::Uuid;

use crate::Endpoint;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Broker {
    pub id: NodeId,
    pub epoch: BrokerEpoch,
    /// The id of its data directory, which is new after a wipe (KIP-858).
    pub directory: Uuid,
    /// One for each listener, in the order of `--listen`.
    pub endpoints: Vec<Endpoint>,
    pub rack: Option<String>,
    /// As many as its memory allows.
    pub max_replicas: u32,
    /// Random, and new for each start of the process.
    pub incarnation: u64,
    /// Its id in Raft, which belongs to its copy of the metadata log.
    pub member: u64,
    /// Empty without `--cluster-listen`.
    pub peer_address: String,
    pub shards: u32,
    /// Whether it is to vote. Raft's own membership follows, one step at a time.
    pub is_voter: bool,
    pub state: BrokerState,
    /// The cluster versions that it knows. The first release states none.
    pub versions: Option<VersionRangeT>,
    pub impairment: Impairment,
    /// The controller has rebalanced since the node joined, or last counted as gone.
    pub has_share: bool,
}

/// What keeps a live node from doing all its work. The controller sets it from heartbeats.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Impairment {
    pub is_disk_full: bool,
    /// Other nodes cannot dial it.
    pub is_unreachable: bool,
    /// It cannot dial other nodes.
    pub cannot_dial: bool,
}

/// One registration of a node. What a node says under an earlier epoch is void.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct BrokerSession {
    pub node: NodeId,
    pub epoch: BrokerEpoch,
}

impl Broker {
    pub fn session(&self) -> BrokerSession {
        BrokerSession {
            node: self.id,
            epoch: self.epoch,
        }
    }

    /// An impaired node leads a partition only if no other replica can.
    pub fn is_impaired(&self) -> bool {
        self.impairment != Impairment::default()
    }

    /// A follower dials its leader, so a node that is only unreachable can still follow.
    pub fn can_follow(&self) -> bool {
        !self.impairment.is_disk_full && !self.impairment.cannot_dial
    }
}

impl From<BrokerT> for Broker {
    fn from(record: BrokerT) -> Self {
        Self {
            id: NodeId(record.id),
            epoch: BrokerEpoch(record.epoch),
            directory: Uuid::from(&record.directory),
            endpoints: record.endpoints,
            rack: record.rack,
            max_replicas: record.max_replicas,
            incarnation: record.incarnation,
            member: record.member,
            peer_address: record.peer_address,
            shards: record.shards,
            is_voter: record.is_voter,
            state: record.state,
            versions: record.versions,
            impairment: Impairment {
                is_disk_full: record.is_disk_full,
                is_unreachable: record.is_unreachable,
                cannot_dial: record.cannot_dial,
            },
            has_share: record.has_share,
        }
    }
}

impl From<Broker> for BrokerT {
    fn from(broker: Broker) -> Self {
        Self {
            id: broker.id.0,
            epoch: broker.epoch.0,
            directory: broker.directory.into(),
            endpoints: broker.endpoints,
            rack: broker.rack,
            max_replicas: broker.max_replicas,
            incarnation: broker.incarnation,
            member: broker.member,
            peer_address: broker.peer_address,
            shards: broker.shards,
            is_voter: broker.is_voter,
            state: broker.state,
            versions: broker.versions,
            is_disk_full: broker.impairment.is_disk_full,
            is_unreachable: broker.impairment.is_unreachable,
            cannot_dial: broker.impairment.cannot_dial,
            has_share: broker.has_share,
        }
    }
}

impl From<Broker> for MetadataRecordT {
    fn from(broker: Broker) -> Self {
        Self::Broker(Box::new(broker.into()))
    }
}

impl From<&BrokerSessionT> for BrokerSession {
    fn from(session: &BrokerSessionT) -> Self {
        Self {
            node: NodeId(session.node),
            epoch: BrokerEpoch(session.epoch),
        }
    }
}

impl From<BrokerSession> for BrokerSessionT {
    fn from(session: BrokerSession) -> Self {
        Self {
            node: session.node.0,
            epoch: session.epoch.0,
        }
    }
}
