//! Takes a request to whoever can answer it: the shards that own its partitions, a coordinator on
//! this node, or the controller.

pub(super) mod controller;
pub(super) mod group_coordinator;
pub(super) mod partitions;
pub(super) mod transaction_coordinator;
