//! Ringlane's own requests for its commands. ApiVersions does not list them, so that Kafka's clients
//! meet no unknown key: a node that states [`CLUSTER_VERSION_FEATURE`] serves them.

use super::*;

structs! {
    DescribeHealthRequest {}
    /// The health of the node that is asked.
    DescribeHealthResponse {
        node_id: i32,
        has_controller: bool,
        /// What `/healthy` would list.
        problems: Vec<String>,
        /// The node's damaged replicas, in the topics that the client may describe.
        damaged: Vec<DamagedReplica>,
        /// The impaired nodes of the whole cluster, as far as this node knows.
        impaired: Vec<ImpairedNode>,
    }
    DamagedReplica {
        topic: String,
        partition: i32,
    }
    ImpairedNode {
        node_id: i32,
        is_disk_full: bool,
        is_unreachable: bool,
        cannot_dial: bool,
    }
}

structs! {
    DescribeTrafficRequest {}
    /// The busiest of each kind on the node that is asked.
    DescribeTrafficResponse {
        error_code: ErrorCode,
        topics: Vec<TrafficRate>,
        partitions: Vec<TrafficRate>,
        users: Vec<TrafficRate>,
        clients: Vec<TrafficRate>,
    }
    /// Recent amounts per second.
    TrafficRate {
        name: String,
        /// -1 unless the rate is a partition's.
        partition: i32 = -1,
        produced_bytes: f64,
        produced_records: f64,
        fetched_bytes: f64,
        requests: f64,
    }
}
