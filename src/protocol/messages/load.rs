//! Ringlane's own request for a node's load, which only the nodes of a cluster may make of each other.

use super::*;

structs! {
    DescribeLoadRequest {}
    DescribeLoadResponse {
        error_code: ErrorCode,
        shards: Vec<ShardLoad>,
    }
    /// Totals since the node started, and present levels.
    ShardLoad {
        busy_us: i64,
        produced_bytes: i64,
        fetched_bytes: i64,
        /// The buckets of `ringlane_produce_seconds`.
        produce_counts: Vec<i64>,
        connections: i64,
        replicas: i64,
        leaders: i64,
        stored_bytes: i64,
        memory_bytes: i64,
    }
}
