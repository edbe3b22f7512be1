//! What the broker and the commands share: settings, metrics and security.

pub mod config;
pub mod metrics;
pub mod position;
pub mod security;
