//! Settings of the broker, of topics and of groups, and the options of `ringlane serve`.
//!
//! `table` declares each setting once. The typed structs, validation, descriptions and
//! docs/settings.md all follow from it. Settings are stored and passed around as text
//! ([`Overrides`]), and [`Layers`] turns that text into the structs.

mod client;
mod client_login;
pub mod convert;
mod describe;
mod error;
mod kafka_only;
mod layers;
#[cfg(test)]
mod manual;
mod object_store;
mod overrides;
mod properties;
mod schema;
mod security;
mod serve;
mod share;
mod sources;
mod table;
#[cfg(test)]
mod tests;
mod tiering;
mod units;
mod value;

pub use client::ClientProperties;
pub use describe::{Description, Synonym};
pub use error::ConfigError;
pub use layers::{Layers, Source};
pub use object_store::{CredentialSource, RestoreSource, StoreUrl};
pub use overrides::{Operation, Overrides};
pub use schema::Scope;
pub use security::{OptionalProtection, SecurityOptions, TlsFiles};
pub use serve::{DEFAULT_DATA_DIR, HostPort, ListenerSpec, ServeFlags, Startup, is_localhost};
pub use share::{BackoffMode, IsolationLevel, OffsetReset, Ordering};
pub use sources::StartupError;
pub use table::{BrokerSettings, GroupSettings, TopicSettings};
pub use tiering::AgeAndSize;
pub use units::in_plain_units;
pub(crate) use value::Value;
pub use value::{
    AssignorKind, CleanupPolicy, ClientAuth, Kind, Mechanism, MigrationPolicy, Scheme,
    SubjectStrategy, TimestampType, TlsVersion, ValidationLevel,
};
