//! Clusters of real processes.
//!
//! On a busy machine any node may be fenced at any time, so the tests assert only on what settles.

mod addresses;
mod balance;
mod commands;
mod failover;
#[allow(dead_code, reason = "each test binary uses a part of it")]
#[path = "../broker/files.rs"]
mod files;
mod harness;
mod load;
mod membership;
mod mending;
mod namespace;
mod object_store;
mod open_port;
mod probes;
mod queues;
mod refounding;
mod refusals;
mod replication;
mod restores;
mod retention;
mod rotation;
mod schemas;
mod security;
mod sharing;
mod sickness;
#[path = "../broker/support/mod.rs"]
mod support;
