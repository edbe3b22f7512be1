//! Ringlane's own requests about mirrors.

use super::*;

/// What AlterMirror does.
pub const CREATE_MIRROR: i8 = 0;
pub const CHANGE_MIRROR: i8 = 1;
pub const PROMOTE_MIRROR: i8 = 2;
pub const DELETE_MIRROR: i8 = 3;

structs! {
    /// It is served as those in `monitoring` are, and passed on to the node that coordinates mirrors.
    AlterMirrorRequest {
        action: i8,
        name: String,
        /// Empty to keep the source's addresses.
        bootstrap: Vec<String>,
        /// One, or none to keep what the mirror has.
        security: Vec<MirrorSecurity>,
        /// One, or none to keep what the mirror has.
        registry: Vec<MirrorRegistry>,
        topic_pattern: Option<String>,
        group_pattern: Option<String>,
        /// Bytes a second for each node, or -1 to keep the limit.
        throttle: i64 = -1,
        /// The topics to promote. Empty for the whole mirror.
        topics: Vec<String>,
        force: bool,
    }

    /// As in MirrorSource of schema/cluster.fbs.
    MirrorSecurity {
        has_tls: bool,
        checks_name: bool,
        authorities: Option<String>,
        certificate: Option<String>,
        key: Option<String>,
        mechanism: Option<String>,
        user: Option<String>,
        password: Option<String>,
        token_url: Option<String>,
        token_scope: Option<String>,
        token_authorities: Option<String>,
        extensions: Vec<String>,
    }

    /// As in schema/cluster.fbs. Without a URL, the mirror copies no registry.
    MirrorRegistry {
        url: String,
        user_info: Option<String>,
        shares_login: bool,
    }

    AlterMirrorResponse {
        error_code: ErrorCode,
        error_message: Option<String>,
        /// What a promotion waits for. It is then asked for again.
        waiting_for: Option<String>,
        promoted: Vec<String>,
        /// What a promotion aborted, and what may be missing.
        warnings: Vec<String>,
    }
}

structs! {
    DescribeMirrorsRequest {
        /// Without it, all.
        name: Option<String>,
    }

    DescribeMirrorsResponse {
        error_code: ErrorCode,
        error_message: Option<String>,
        mirrors: Vec<DescribedMirror>,
    }

    DescribedMirror {
        name: String,
        bootstrap: Vec<String>,
        source_cluster_id: String,
        security_protocol: String,
        user: Option<String>,
        topic_pattern: Option<String>,
        group_pattern: Option<String>,
        throttle: i64,
        is_promoted: bool,
        /// Since the source's topics, groups and ACLs were last followed, or -1.
        refreshed_ago_ms: i64 = -1,
        groups: i32,
        problems: Vec<String>,
        /// The source's SCRAM users that this cluster lacks.
        missing_users: Vec<String>,
        topics: Vec<DescribedMirrorTopic>,
    }

    DescribedMirrorTopic {
        name: String,
        /// `following`, `promoting`, `promoted` or `refused`.
        state: String,
        problem: Option<String>,
        partitions: Vec<MirrorPartition>,
    }

    MirrorPartition {
        topic_id: Uuid,
        partition: i32,
        leader_epoch: i32 = -1,
        /// The high watermark here, and the latest that the source has told. -1 if it is not known.
        end_offset: i64 = -1,
        source_end_offset: i64 = -1,
        /// Since the source last answered for it, or -1.
        silent_ms: i64 = -1,
        problem: Option<String>,
        /// The problem does not pass by itself.
        is_stopped: bool,
        /// Its ISR has exactly its leader's records, and no transaction is open.
        is_sealed: bool,
        transactions: Vec<MirrorTransaction>,
    }

    /// The first batch of an open transaction, or a marker.
    MirrorTransaction {
        producer_id: i64,
        producer_epoch: i16,
        offset: i64,
        timestamp: i64,
        commits: bool,
    }
}

structs! {
    /// Asks a node about the mirrored partitions that it leads. Only nodes may send it.
    MirrorStepRequest {
        step: i8,
        topic_ids: Vec<Uuid>,
        /// For the step that finds markers.
        producer_ids: Vec<i64>,
    }

    MirrorStepResponse {
        error_code: ErrorCode,
        partitions: Vec<MirrorPartition>,
    }
}
