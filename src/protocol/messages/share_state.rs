//! Ringlane's own requests about share partitions (KIP-932), which only the nodes of a cluster may make of
//! each other.

use super::*;

structs! {
    /// A partition's leader loads a share partition's state, which fences the previous leader's writes.
    ReadShareStateRequest {
        group_id: String,
        topic_id: Uuid,
        partition: i32,
        leader_epoch: i32,
    }
    ReadShareStateResponse {
        error_code: ErrorCode,
        /// The leader sends this with each WriteShareState request.
        state_epoch: i64,
        /// -1 if `share.auto.offset.reset` is yet to decide.
        start_offset: i64,
        /// The encoded state of the records from the start offset on. Empty if none is stored.
        snapshot: Bytes,
    }
}

structs! {
    WriteShareStateRequest {
        group_id: String,
        topic_id: Uuid,
        partition: i32,
        state_epoch: i64,
        /// Grows within a state epoch, so that a write that was overtaken by a later one changes nothing.
        sequence: i64,
        start_offset: i64,
        snapshot: Bytes,
    }
    WriteShareStateResponse {
        error_code: ErrorCode,
    }
}

structs! {
    /// Asks the leader of some partitions for the start offsets and counts of a group's share partitions.
    InspectQueuesRequest {
        group_id: String,
        partitions: Vec<InspectedPartition>,
    }
    InspectedPartition {
        topic_id: Uuid,
        partition: i32,
    }
    InspectQueuesResponse {
        /// In the order of the request.
        queues: Vec<InspectedSharePartition>,
    }
    InspectedSharePartition {
        error_code: ErrorCode,
        start_offset: i64,
        counts: SharePartitionCounts,
    }
    /// A share partition's records, counted by state. Each count is -1 if unknown.
    SharePartitionCounts {
        /// All records that are not settled, including those in the next three counts.
        depth: i64 = -1,
        in_flight: i64 = -1,
        retrying: i64 = -1,
        /// Records that wait to be written to the dead-letter topic.
        dead_letters_waiting: i64 = -1,
        /// Records that were given up since the share partition began.
        dead: i64 = -1,
    }
}
