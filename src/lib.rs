//! The parts of the `ringlane` binary. This is not a public API: it changes without notice.

#[path = "../bench/src/mod.rs"]
pub mod bench;
pub mod cli;
pub mod client;
pub mod config;
pub mod coordinator;
pub mod protocol;
pub mod runtime;
pub mod schema;
pub mod storage;
