//! The parts of the `ringlane` binary. This is not a public API: it changes without notice.

pub mod config;
pub mod protocol;
pub mod runtime;
pub mod schema;
