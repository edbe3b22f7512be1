//! The schema registry, with no I/O: the three formats, the state that its log describes, and its REST API.

pub mod api;
mod avro;
mod catalog;
mod containment;
mod format;
mod incompatibility;
mod json;
mod limits;
mod log;
mod protobuf;
mod references;
mod state;
#[cfg(test)]
mod tests;
pub mod wire;

pub use catalog::Catalog;
pub use containment::is_panic_contained;
pub use format::{Format, Parsed, Source};
pub use incompatibility::Incompatibility;
pub use limits::{MAX_REQUEST_BYTES, parsed_json_bytes};
pub use log::{Change, Config, Entry, Level, Mode, Reference, Schema};
pub use references::Referred;
pub use state::{State, Version};
