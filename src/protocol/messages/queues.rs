//! Ringlane's own requests about queues, which only the nodes of a cluster may make of each other.

use super::*;

structs! {
    /// A partition's leader takes charge of a queue, which fences whoever had it.
    ReadShareStateRequest {
        group_id: String,
        topic_id: Uuid,
        partition: i32,
        leader_epoch: i32,
    }
    ReadShareStateResponse {
        error_code: ErrorCode,
        /// To be shown with each store.
        state_epoch: i64,
        /// -1 if `share.auto.offset.reset` is yet to decide.
        start_offset: i64,
        /// Empty if nothing is known of the records from the start on.
        window: Bytes,
    }
}

structs! {
    WriteShareStateRequest {
        group_id: String,
        topic_id: Uuid,
        partition: i32,
        state_epoch: i64,
        /// Grows within a state epoch, so that a store that was overtaken changes nothing.
        sequence: i64,
        start_offset: i64,
        window: Bytes,
    }
    WriteShareStateResponse {
        error_code: ErrorCode,
    }
}

structs! {
    /// Asks the leader of some partitions how a group's queues stand.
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
        queues: Vec<InspectedQueue>,
    }
    InspectedQueue {
        error_code: ErrorCode,
        start_offset: i64,
        counts: QueueCounts,
    }
    /// Each is -1 if unknown.
    QueueCounts {
        /// All that is not settled, which includes the next three.
        depth: i64 = -1,
        in_flight: i64 = -1,
        retrying: i64 = -1,
        /// Waiting for the dead-letter topic.
        dying: i64 = -1,
        /// Given up since the queue began.
        dead: i64 = -1,
    }
}
