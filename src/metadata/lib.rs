//! The cluster's metadata, as every node and the commands see it, and the planner that places replicas.
//!
//! Nothing here does I/O. The broker's controller changes an [`Image`] by applying records to it.

mod audit;
mod broker;
mod clock;
mod encoding;
mod exclusions;
mod image;
mod impairment;
mod invariants;
mod memory;
mod mirrors;
mod partition;
pub mod planner;
mod remote;
mod remote_log;
mod rights;
mod tolerance;

pub use audit::{AUDIT_TOPIC, AuditOutbox};
pub use broker::{Broker, BrokerSession, Impairment};
pub use clock::{ClockCheck, MAX_SKEW_MS, MajorityClock, Time, majority_ms};
pub use encoding::{BatchEncoder, decode_records, encode_records};
pub use exclusions::{lost_directory, retired_directory};
pub use image::{
    GROUPS_TOPIC, Image, REGISTRY_TOPIC, TRANSACTIONS_TOPIC, Topic, Usage, is_internal,
    is_reserved, settings_record,
};
pub use mirrors::MirrorImage;
pub use partition::{Doubt, LogEnd, Partition, Replica};
pub use remote::{RemoteImage, is_backed_up, remote_log_record};
pub use remote_log::{CatalogEntry, ObjectId, RemoteLog};
pub use ringlane_schema::ClusterVersion;
pub use ringlane_schema::cluster::{BrokerState, EndpointT as Endpoint};
pub use tolerance::{check_replicas_left, check_voters_left, effective_min_isr};
