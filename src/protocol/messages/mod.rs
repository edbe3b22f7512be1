//! Every request and response, declared once, with Kafka 4.4's names, versions and defaults.
//!
//! Where Kafka gives one name to different structs, the most used keeps it. Where it repeats a
//! struct, one declaration serves all. A nullable field defaults to `Some` of empty, not `None`,
//! wherever its declaration says `empty()`.

use bytes::Bytes;
use uuid::Uuid;

use super::declare::{empty, structs};
use super::{ErrorCode, Records};

mod backup;
mod classic_groups;
mod cluster;
mod configs;
mod consumer_groups;
mod fetch;
mod group_admin;
mod handshake;
mod load;
mod mirrors;
mod monitoring;
mod offsets;
mod produce;
mod registry;
mod security;
mod share_groups;
mod share_state;
mod topics;
mod transactions;

pub use backup::*;
pub use classic_groups::*;
pub use cluster::*;
pub use configs::*;
pub use consumer_groups::*;
pub use fetch::*;
pub use group_admin::*;
pub use handshake::*;
pub use load::*;
pub use mirrors::*;
pub use monitoring::*;
pub use offsets::*;
pub use produce::*;
pub use registry::*;
pub use security::*;
pub use share_groups::*;
pub use share_state::*;
pub use topics::*;
pub use transactions::*;

/// FindCoordinator's key types, and its first version that takes several keys.
pub const GROUP_KEY: i8 = 0;
pub const TRANSACTION_KEY: i8 = 1;
pub const FIRST_WITH_MANY_KEYS: i16 = 4;
/// What ListOffsets takes in place of a timestamp.
pub const LATEST: i64 = -1;
pub const EARLIEST: i64 = -2;
pub const EARLIEST_LOCAL: i64 = -4;
/// ShareFetch's mode in which `max_records` is a hard limit.
pub const RECORD_LIMIT_MODE: i8 = 1;
/// Kafka's name for the metadata log.
pub const METADATA_TOPIC: &str = "__cluster_metadata";
/// The feature in ApiVersions whose level is Ringlane's cluster version.
pub const CLUSTER_VERSION_FEATURE: &str = "ringlane.version";

/// Gathers neighbours with the same topic, as messages list them.
pub fn by_topic<K: PartialEq, T>(
    items: impl IntoIterator<Item = (K, T)>,
) -> impl Iterator<Item = (K, Vec<T>)> {
    let mut topics: Vec<(K, Vec<T>)> = Vec::new();
    for (topic, item) in items {
        match topics.last_mut() {
            Some((last, items)) if *last == topic => items.push(item),
            _ => topics.push((topic, vec![item])),
        }
    }
    topics.into_iter()
}
