//! Administering brokers (KIP-700), log directories (KIP-113), the quorum (KIP-595), leader elections
//! (KIP-460) and reassignments (KIP-455).

use super::*;

structs! {
    DescribeClusterRequest {
        include_cluster_authorized_operations: bool,
        endpoint_type: i8 [1..] = 1,
        include_fenced_brokers: bool [2..],
    }
    DescribeClusterResponse {
        throttle_time_ms: i32,
        error_code: ErrorCode,
        error_message: Option<String>,
        endpoint_type: i8 [1..] = 1,
        cluster_id: String,
        controller_id: i32 = -1,
        brokers: Vec<DescribeClusterBroker>,
        cluster_authorized_operations: i32 = i32::MIN,
    }
    DescribeClusterBroker {
        broker_id: i32,
        host: String,
        port: i32,
        rack: Option<String>,
        is_fenced: bool [2..],
    }
}

structs! {
    AlterReplicaLogDirsRequest {
        dirs: Vec<AlterReplicaLogDir>,
    }
    AlterReplicaLogDir {
        path: String,
        topics: Vec<AlterReplicaLogDirTopic>,
    }
    AlterReplicaLogDirTopic {
        name: String,
        partitions: Vec<i32>,
    }
    AlterReplicaLogDirsResponse {
        throttle_time_ms: i32,
        results: Vec<AlterReplicaLogDirTopicResult>,
    }
    AlterReplicaLogDirTopicResult {
        topic_name: String,
        partitions: Vec<AlterReplicaLogDirPartitionResult>,
    }
    AlterReplicaLogDirPartitionResult {
        partition_index: i32,
        error_code: ErrorCode,
    }
    DescribeLogDirsRequest {
        topics: Option<Vec<DescribableLogDirTopic>> = empty(),
    }
    DescribableLogDirTopic {
        topic: String,
        partitions: Vec<i32>,
    }
    DescribeLogDirsResponse {
        throttle_time_ms: i32,
        error_code: ErrorCode [3..],
        results: Vec<DescribeLogDirsResult>,
    }
    DescribeLogDirsResult {
        error_code: ErrorCode,
        log_dir: String,
        topics: Vec<DescribeLogDirsTopic>,
        total_bytes: i64 [4..] = -1,
        usable_bytes: i64 [4..] = -1,
        is_cordoned: bool [5..],
    }
    DescribeLogDirsTopic {
        name: String,
        partitions: Vec<DescribeLogDirsPartition>,
    }
    DescribeLogDirsPartition {
        partition_index: i32,
        partition_size: i64,
        offset_lag: i64,
        is_future_key: bool,
    }
}

structs! {
    DescribeQuorumRequest {
        topics: Vec<DescribeQuorumRequestTopic>,
    }
    DescribeQuorumRequestTopic {
        topic_name: String,
        partitions: Vec<DescribeQuorumRequestPartition>,
    }
    DescribeQuorumRequestPartition {
        partition_index: i32,
    }
    DescribeQuorumResponse {
        error_code: ErrorCode,
        error_message: Option<String> [2..] = empty(),
        topics: Vec<DescribeQuorumResponseTopic>,
        nodes: Vec<Node> [2..],
    }
    DescribeQuorumResponseTopic {
        topic_name: String,
        partitions: Vec<DescribeQuorumResponsePartition>,
    }
    DescribeQuorumResponsePartition {
        partition_index: i32,
        error_code: ErrorCode,
        error_message: Option<String> [2..] = empty(),
        leader_id: i32,
        leader_epoch: i32,
        high_watermark: i64,
        current_voters: Vec<QuorumReplicaState>,
        observers: Vec<QuorumReplicaState>,
    }
    QuorumReplicaState {
        replica_id: i32,
        replica_directory_id: Uuid [2..],
        log_end_offset: i64,
        last_fetch_timestamp: i64 [1..] = -1,
        last_caught_up_timestamp: i64 [1..] = -1,
    }
    Node {
        node_id: i32,
        listeners: Vec<Listener>,
    }
    Listener {
        name: String,
        host: String,
        port: u16,
    }
}

structs! {
    UnregisterBrokerRequest {
        broker_id: i32,
        /// Ringlane's own: unregister the broker even if the cluster would then not survive one failure.
        is_forced: bool [0.., tag 10000],
    }
    UnregisterBrokerResponse {
        throttle_time_ms: i32,
        error_code: ErrorCode,
        error_message: Option<String> = empty(),
    }
}

structs! {
    ElectLeadersRequest {
        election_type: i8 [1..],
        topic_partitions: Option<Vec<ElectLeadersTopic>> = empty(),
        timeout_ms: i32 = 60000,
    }
    ElectLeadersTopic {
        topic: String,
        partitions: Vec<i32>,
    }
    ElectLeadersResponse {
        throttle_time_ms: i32,
        error_code: ErrorCode [1..],
        replica_election_results: Vec<ReplicaElectionResult>,
    }
    ReplicaElectionResult {
        topic: String,
        partition_result: Vec<PartitionResult>,
    }
    PartitionResult {
        partition_id: i32,
        error_code: ErrorCode,
        error_message: Option<String> = empty(),
    }
}

structs! {
    AlterPartitionReassignmentsRequest {
        timeout_ms: i32 = 60000,
        allow_replication_factor_change: bool [1..] = true,
        topics: Vec<ReassignableTopic>,
    }
    ReassignableTopic {
        name: String,
        partitions: Vec<ReassignablePartition>,
    }
    ReassignablePartition {
        partition_index: i32,
        replicas: Option<Vec<i32>>,
    }
    AlterPartitionReassignmentsResponse {
        throttle_time_ms: i32,
        allow_replication_factor_change: bool [1..] = true,
        error_code: ErrorCode,
        error_message: Option<String> = empty(),
        responses: Vec<ReassignableTopicResponse>,
    }
    ReassignableTopicResponse {
        name: String,
        partitions: Vec<ReassignablePartitionResponse>,
    }
    ReassignablePartitionResponse {
        partition_index: i32,
        error_code: ErrorCode,
        error_message: Option<String> = empty(),
    }
}

structs! {
    ListPartitionReassignmentsRequest {
        timeout_ms: i32 = 60000,
        topics: Option<Vec<ListPartitionReassignmentsTopics>>,
    }
    ListPartitionReassignmentsTopics {
        name: String,
        partition_indexes: Vec<i32>,
    }
    ListPartitionReassignmentsResponse {
        throttle_time_ms: i32,
        error_code: ErrorCode,
        error_message: Option<String> = empty(),
        topics: Vec<OngoingTopicReassignment>,
    }
    OngoingTopicReassignment {
        name: String,
        partitions: Vec<OngoingPartitionReassignment>,
    }
    OngoingPartitionReassignment {
        partition_index: i32,
        replicas: Vec<i32>,
        adding_replicas: Vec<i32>,
        removing_replicas: Vec<i32>,
    }
}
