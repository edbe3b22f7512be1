//! The broker: its shards, its controller, its listeners, and the work on a stopped node's data.

mod admin;
mod audit;
mod backup;
mod controller;
mod coordinator;
#[cfg(any(test, feature = "fuzz"))]
#[path = "../../tests/fuzz/targets/mod.rs"]
pub mod fuzz;
mod http;
mod internal_client;
mod mirror;
pub mod node;
pub mod offline;
mod partition;
mod peer;
mod registry;
mod remote;
mod replica;
mod replication;
mod server;
mod shard;
mod share;
mod tiering;
