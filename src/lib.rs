//! The parts of the `ringlane` binary. This is not a public API: it changes without notice.

pub mod admin;
#[path = "../bench/src/mod.rs"]
pub mod bench;
pub mod cli;
pub mod client;
pub mod cluster;
pub mod config;
pub mod coordinator;
pub mod doctor;
#[cfg(any(test, fuzzing))]
#[path = "../tests/fuzz/targets/mod.rs"]
pub mod fuzz;
pub mod metrics;
pub mod node;
pub mod offline;
pub mod partition;
pub mod peer;
pub mod protocol;
pub mod runtime;
pub mod schema;
pub mod security;
pub mod server;
pub mod shard;
pub mod storage;
