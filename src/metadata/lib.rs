//! The cluster's metadata, as every node and the commands see it, and the planner that places replicas.
//!
//! Nothing here does I/O. The broker's controller changes an [`Image`] by applying records to it.

mod clock;
mod encoding;
mod exclusions;
mod image;
mod impairment;
pub mod planner;
mod rights;
mod tolerance;

pub use clock::{ClockCheck, MAX_SKEW_MS, MajorityClock, Time, majority_ms};
pub use encoding::{decode_changes, encode_changes};
pub use exclusions::{lost_directory, retired_directory};
pub use image::{
    GROUPS_TOPIC, Image, TRANSACTIONS_TOPIC, Topic, Usage, is_internal, settings_change,
};
pub use ringlane_schema::cluster::{
    BrokerSessionT as BrokerSession, BrokerT as Broker, EndpointT as Endpoint,
    PartitionT as Partition,
};
pub use ringlane_schema::{ClusterVersion, Impairment, NO_LEADER};
pub use tolerance::{check_replicas_left, check_voters_left, effective_min_isr};
