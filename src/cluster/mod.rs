//! The cluster's metadata, and the controller that changes it.
//!
//! The controller decides each petition against the present [`Image`], and puts the resulting
//! records in a Raft log. Once they commit, every shard gets a new image, and then the petitioner
//! gets its verdict. A single node is a cluster of one voter.

mod controller;
mod decide;
mod encoding;
mod image;
mod raft_log;

pub use controller::{Controller, ControllerLink, Ruling, Update};
pub use decide::{Fault, ResourceType, check_topic_name, names_this_node};
pub use image::{GROUPS_TOPIC, Image, Topic, is_internal};

pub use crate::schema::cluster::{
    BrokerT as Broker, EndpointT as Endpoint, PartitionT as Partition, PetitionT as Petition,
    VerdictT as Verdict,
};
