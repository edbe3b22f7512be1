//! The cluster's metadata, and the controller that changes it.
//!
//! Every node keeps a copy of one Raft log, and the voter that leads it is the controller. It decides
//! each petition against the present [`Image`], and puts the resulting records in the log. As they
//! commit, each node gives its shards a new image. A single node is a cluster of one voter.

mod clock;
pub(crate) mod controller;
mod decide;
mod image;
mod impairment;
mod partition;
pub mod planner;
mod rights;
mod status;

pub use clock::{ClockCheck, MAX_SKEW_MS, MajorityClock, Time};
pub use controller::{
    Controller, ControllerLink, Ending, Event, NodeReport, RaftLog, Ruling, StoredLog, Update,
};
pub use decide::{
    Fault, HeldLog, Refounding, ResourceType, check_replicas_left, check_topic_name,
    check_voters_left, names_this_node,
};
pub use image::{GROUPS_TOPIC, Image, TRANSACTIONS_TOPIC, Topic, is_internal};
pub use impairment::Impairment;
pub use partition::NO_LEADER;
pub use status::{Health, Status};

pub use crate::schema::ClusterVersion;
pub use crate::schema::cluster::{
    BrokerT as Broker, EndpointT as Endpoint, PartitionT as Partition, PetitionT as Petition,
    SessionT as Session, VerdictT as Verdict,
};
