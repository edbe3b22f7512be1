//! Every request and response, declared once, with Kafka 4.4's names, versions and defaults.
//!
//! Where Kafka gives one name to different structs, the most used keeps it. Where it repeats a
//! struct, one declaration serves all. A nullable field defaults to `Some` of empty, not `None`,
//! wherever its declaration says `empty()`.

use bytes::Bytes;
use uuid::Uuid;

use super::declare::{empty, structs};
use super::{ErrorCode, Records};

mod classic_groups;
mod cluster;
mod configs;
mod consumer_groups;
mod fetch;
mod group_admin;
mod handshake;
mod load;
mod offsets;
mod produce;
mod queues;
mod security;
mod share_groups;
mod topics;
mod transactions;

pub use classic_groups::*;
pub use cluster::*;
pub use configs::*;
pub use consumer_groups::*;
pub use fetch::*;
pub use group_admin::*;
pub use handshake::*;
pub use load::*;
pub use offsets::*;
pub use produce::*;
pub use queues::*;
pub use security::*;
pub use share_groups::*;
pub use topics::*;
pub use transactions::*;
