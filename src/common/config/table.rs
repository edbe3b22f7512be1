//! Every setting. A row's name is Kafka's, with underscores for dots. After changing one, run
//! `UPDATE_DOCS=1 cargo test --lib config` to bring docs/settings.md up to date.

use ringlane_protocol::batch::{Compression as Codec, Encoding};

use super::layers::Layers;
use super::object_store::CredentialSource;
use super::overrides::Overrides;
use super::schema::Relation::{AtLeast, AtMost, Below};
use super::schema::{Scope, Setting, settings};
use super::share::{BackoffMode, IsolationLevel, OffsetReset, Ordering};
use super::value::{
    AddressLimits, AssignorKind, CleanupPolicy, ClientAuth, Compression, Mechanism,
    MigrationPolicy, Principals, ReplicaList, SubjectStrategy, TimestampType, TlsVersion,
    ValidationLevel,
};
use crate::security::tls::{CipherSuite, PrincipalRules};

const MINUTE_MS: i64 = 60_000;
const HOUR_MS: i64 = 60 * MINUTE_MS;

settings! {
    /// The broker's own settings. Those that are only defaults for topics or groups are read from
    /// [`TopicSettings`] and [`GroupSettings`].
    BrokerSettings in Scope::Broker;
    honoured {
        auto_create_topics_enable: bool = "true", "Create a topic when a client first asks for it.", dynamic();
        delete_topic_enable: bool = "true", "Allow topics to be deleted.", dynamic();
        num_partitions: i32 = "1", "Partitions of a topic created without a count.", min(1), dynamic();
        default_replication_factor: i32 = "1", "Replicas of a topic created without a count. The default is the number of voters, up to 3.", range(1, 32767), dynamic();
        broker_rack: Option<String>, "This broker's rack. Replicas are spread over racks, and a consumer with `client.rack` reads from a replica in its own.";

        broker_heartbeat_interval_ms: i32 = "500", "How often a node tells the controller that its shards are working.", min(10), must_be(Below, "broker.session.timeout.ms");
        broker_session_timeout_ms: i32 = "3000", "The controller moves leadership away from a node that has been silent this long.", min(100);
        controlled_shutdown_enable: bool = "true", "Hand leadership over before stopping.";
        auto_leader_rebalance_enable: bool = "true", "Give leadership back to preferred replicas that are in sync.", dynamic();
        leader_imbalance_check_interval_seconds: i64 = "300", "How often leadership is given back.", range(1, 31536000), dynamic();
        auto_rebalance_enable: bool = "false", "The controller moves replicas by itself when a node joins, when its disk fills, or when it is gone. Set it on every node, or for the cluster.", dynamic();
        auto_rebalance_interval_ms: i64 = "5000", "How often nodes report their disks, and the controller may start automatic moves.", range(100, 86400000), dynamic();
        auto_rebalance_max_moves: i32 = "5", "Most automatic moves at once. Swapping two replicas takes two.", range(2, 1000), dynamic();
        auto_rebalance_node_gone_ms: i64 = "1800000", "With `auto.rebalance.enable`, the replicas of a node that has been down this long are copied to others.", range(1000, 31536000000), dynamic();
        replica_lag_time_max_ms: i64 = "30000", "A follower that has been behind this long leaves the ISR.", min(1), dynamic();
        leader_replication_throttled_rate: i64 = "9223372036854775807", "Bytes a second that this broker sends to throttled replicas.", min(1), dynamic();
        follower_replication_throttled_rate: i64 = "9223372036854775807", "Bytes a second that this broker's throttled replicas take in.", min(1), dynamic();

        socket_request_max_bytes: i32 = "104857600", "Largest request. A larger one closes its connection.", min(1);
        connections_max_idle_ms: i64 = "600000", "Close a connection after this long without traffic. Negative: never.";
        max_connections: i32 = "2147483647", "Most client connections at once.", min(0), dynamic();
        max_connections_per_ip: i32 = "2147483647", "Most client connections from one address.", min(0), dynamic();
        max_connections_per_ip_overrides: AddressLimits = "", "Addresses with a limit of their own.", dynamic();
        max_connection_creation_rate: i32 = "2147483647", "Most new client connections a second. Further ones wait.", min(1), dynamic();
        fetch_max_bytes: i32 = "57671680", "Most record bytes in a fetch response, unless its first batch is larger.", min(1024), dynamic();
        max_incremental_fetch_session_cache_slots: i32 = "1000", "Most fetch sessions. Further consumers send full requests.", min(0);
        max_request_partition_size_limit: i32 = "2000", "Most partitions in one page of DescribeTopicPartitions.", min(1);
        producer_id_expiration_ms: i32 = "86400000", "A partition forgets an idempotent producer after this long without a write from it.", min(1), dynamic();
        producer_id_expiration_check_interval_ms: i32 = "600000", "How often to look for expired producers.", min(1);

        ssl_client_auth: Option<ClientAuth>, "Whether clients of `ssl` listeners must show a certificate. The default is `required` with `--tls-client-ca`, and otherwise `none`.";
        ssl_enabled_protocols: Vec<TlsVersion> = "TLSv1.2,TLSv1.3", "The versions of TLS that this node's ports accept.";
        ssl_cipher_suites: Vec<CipherSuite> = "", "The [cipher suites](security.md#tls) that this node's ports accept. Empty: all.";
        ssl_principal_mapping_rules: PrincipalRules = "DEFAULT", "[Rules](security.md#tls) that turn the subject of a client's certificate into a user name.";
        sasl_enabled_mechanisms: Vec<Mechanism> = "SCRAM-SHA-256,SCRAM-SHA-512,PLAIN", "How clients of SASL listeners may log in.";
        sasl_oauthbearer_jwks_endpoint_url: Option<String>, "Where the keys that sign [tokens](security.md#oauth) are: a JWKS at `https://` or `file://`, or an OIDC discovery document. `http://` only on loopback.";
        sasl_oauthbearer_jwks_endpoint_ca_location: Option<String>, "A PEM file with the authorities to trust for that URL. The default is the system's. Not in Kafka.";
        sasl_oauthbearer_jwks_endpoint_refresh_ms: i64 = "3600000", "How often the keys are fetched. A token with an unknown key has them fetched sooner.", range(100, 31536000000);
        sasl_oauthbearer_jwks_endpoint_retry_backoff_ms: i64 = "100", "The first pause after a failed fetch of the keys. It doubles with each further one.", range(1, 86400000);
        sasl_oauthbearer_jwks_endpoint_retry_backoff_max_ms: i64 = "10000", "The longest such pause.", range(1, 86400000);
        sasl_oauthbearer_expected_issuer: Option<String>, "The `iss` that a token must have. OAUTHBEARER needs it.";
        sasl_oauthbearer_expected_audience: Vec<String> = "", "A token's `aud` must have one of these. OAUTHBEARER needs it.";
        sasl_oauthbearer_sub_claim_name: String = "sub", "The claim that holds the user's name.";
        sasl_oauthbearer_groups_claim_name: Option<String>, "The claim whose values become `Group:` principals. Dots lead into nested claims. Not in Kafka.";
        sasl_oauthbearer_clock_skew_seconds: i32 = "30", "How far the provider's clock may differ from this node's.", range(0, 86400);
        sasl_oauthbearer_allow_scram_user_names: bool = "false", "Admit a token whose subject is the name of a SCRAM user. It gets that user's rights. Not in Kafka.";
        sasl_server_max_receive_size: i32 = "524288", "Largest request before a login.", min(1024);
        connection_setup_timeout_ms: i32 = "30000", "Close a connection that has not finished TLS and SASL after this long.", min(1);
        connection_failed_authentication_delay_ms: i32 = "100", "Pause before a client is told that its login failed.", min(0);
        connections_max_reauth_ms: i64 = "0", "A SASL client must log in again this often. 0: never.", min(0);
        authorizer_enable: bool = "false", "Refuse whatever no ACL allows. Give every node the same value.";
        super_users: Principals = "", "Principals that no ACL binds, besides the first user.";
        allow_everyone_if_no_acl_found: bool = "false", "Let everyone use a resource to which no ACL applies.";
        audit_log_enable: bool = "false", "Keep an [audit log](security.md#audit-log) of this node's logins, denials and changes. Give every node the same value.";
        audit_log_retention_ms: i64 = "31536000000", "How long the audit log keeps a record. -1: for ever. Give every node the same value.", min(-1);
        admin_tls_enable: bool = "false", "Serve the admin port over TLS only.";
        admin_login_enable: bool = "false", "Ask for a login on the admin port whatever the listeners ask for, except for the probes and `/metrics`.";
        admin_allowed_hosts: String = "", "Names, separated by commas, under which the console, or the schema registry on loopback, may be reached without a login. Addresses, `localhost`, and this node's own and advertised names always may.";
        admin_metrics_login_enable: bool = "false", "Ask for a login for `/metrics` too.";
        registry_tls_enable: Option<bool>, "Serve `--registry-listen` over TLS only. The default is true if any Kafka listener has TLS.";

        object_store_endpoint: Option<String>, "The URL of an S3 server other than Amazon's, for `--object-store` and `--restore-from`. The default is `AWS_ENDPOINT_URL`.";
        object_store_region: Option<String>, "The bucket's region. The default is `AWS_REGION`, or else us-east-1.";
        object_store_credentials: CredentialSource = "environment", "Where [S3's credentials](object-store.md#s3) come from.";
        object_store_backup_enable: bool = "false", "Keep a [backup](object-store.md#backup) of the whole cluster in the object store. Set it on every node, or for the cluster.", dynamic();
        object_store_backup_interval_ms: i64 = "300000", "How often to make a restore point.", range(100, 31536000000), dynamic();
        object_store_backup_grace_ms: i64 = "86400000", "How long a restore point, and all that it names, stays once there is a later one.", range(1000, 315360000000), dynamic();
        remote_log_manager_task_interval_ms: i64 = "30000", "How often to apply retention to uploaded records, and to delete objects that are no longer needed. Uploads start within a second.", min(1), dynamic();
        remote_log_manager_copy_max_bytes_per_second: i64 = "9223372036854775807", "Bytes a second that this broker uploads.", min(1), dynamic();
        remote_log_manager_fetch_max_bytes_per_second: i64 = "9223372036854775807", "Bytes a second that this broker downloads for consumers.", min(1), dynamic();
        remote_fetch_max_wait_ms: i32 = "500", "A fetch with no records waits this long for the object store, even if its own wait is shorter.", min(1), dynamic();
        remote_list_offsets_request_timeout_ms: i64 = "30000", "How long ListOffsets may wait for the object store.", min(1), dynamic();

        mirror_refresh_interval_ms: i64 = "5000", "How often a [mirror](mirrors.md) asks its source for new topics, settings, groups' offsets and ACLs.", range(100, 3600000), dynamic();
        mirror_token_files: Vec<String> = "", "The files on this node from which a [mirror](mirrors.md#security) may read its OAuth token.";

        log_retention_check_interval_ms: i64 = "300000", "How often to look for segments to delete.", min(1), dynamic();
        log_cleaner_enable: bool = "true", "Run compaction. Without it, compacted and internal topics grow for ever.";
        log_cleaner_backoff_ms: i64 = "15000", "Pause of compaction when it finds nothing to do.", min(0), dynamic();
        log_scrubber_enable: bool = "true", "Read all stored data in the background, to find damage while other replicas can still repair it.";
        log_scrubber_interval_ms: i64 = "604800000", "How often the scrubber reads everything. It spreads its reads over this time.", min(1000);

        offsets_topic_num_partitions: i32 = "16", "Partitions of `__consumer_offsets`, read when that topic is created.", range(1, 1000);
        offsets_topic_replication_factor: i16 = "1", "Replicas of `__consumer_offsets`, which gains them as nodes join. The default is the number of voters, up to 3.", min(1);
        offsets_commit_timeout_ms: i32 = "5000", "How long a coordinator waits for its records to be replicated.", min(1);
        offsets_topic_segment_bytes: i32 = "104857600", "`segment.bytes` of `__consumer_offsets`, read when that topic is created.", min(1024);
        offsets_retention_minutes: i32 = "10080", "How long offsets outlive their group's last member, or its subscription to their topic.", min(1), dynamic();
        offsets_retention_check_interval_ms: i64 = "600000", "How often to look for expired offsets and groups.", min(1);
        offset_metadata_max_bytes: i32 = "4096", "Longest metadata beside a committed offset.", range(0, 32767), dynamic();

        transaction_max_timeout_ms: i32 = "900000", "Longest transaction timeout that a producer may ask for.", min(1), dynamic();
        transactional_id_expiration_ms: i32 = "604800000", "A transactional id is forgotten after this long without a transaction.", min(1), dynamic();
        transaction_remove_expired_transaction_cleanup_interval_ms: i32 = "3600000", "How often to look for expired transactional ids.", min(1);
        transaction_state_log_num_partitions: i32 = "16", "Partitions of `__transaction_state`, read when that topic is created.", range(1, 1000);
        transaction_state_log_replication_factor: i16 = "1", "Replicas of `__transaction_state`, which gains them as nodes join. The default is the number of voters, up to 3.", min(1);
        transaction_state_log_segment_bytes: i32 = "104857600", "`segment.bytes` of `__transaction_state`, read when that topic is created.", min(1024);

        group_initial_rebalance_delay_ms: i32 = "3000", "How long an empty classic group waits for more members before its first rebalance.", min(0), dynamic();
        group_min_session_timeout_ms: i32 = "6000", "Shortest session timeout that a classic member may ask for.", min(0), must_be(AtMost, "group.max.session.timeout.ms"), dynamic();
        group_max_session_timeout_ms: i32 = "1800000", "Longest session timeout that a classic member may ask for.", min(1), dynamic();
        group_max_size: i32 = "10000", "Most members of a classic group.", min(1), dynamic();
        group_consumer_max_size: i32 = "10000", "Most members of a consumer-protocol group.", min(1), dynamic();
        group_consumer_assignors: Vec<AssignorKind> = "uniform,range", "Assignors that members may choose. The first is the default.";
        group_consumer_migration_policy: MigrationPolicy = "bidirectional", "Whether a running group may move to the consumer protocol (upgrade) and back (downgrade).", dynamic();
        group_consumer_min_session_timeout_ms: i32 = "45000", "Lower bound of `consumer.session.timeout.ms`.", min(1);
        group_consumer_max_session_timeout_ms: i32 = "60000", "Upper bound of `consumer.session.timeout.ms`.", min(1);
        group_consumer_min_heartbeat_interval_ms: i32 = "5000", "Lower bound of `consumer.heartbeat.interval.ms`.", min(1);
        group_consumer_max_heartbeat_interval_ms: i32 = "15000", "Upper bound of `consumer.heartbeat.interval.ms`.", min(1);
        group_consumer_min_assignment_interval_ms: i32 = "0", "Lower bound of `consumer.assignment.interval.ms`.", min(0);
        group_consumer_max_assignment_interval_ms: i32 = "15000", "Upper bound of `consumer.assignment.interval.ms`.", min(0);

        group_share_max_size: i32 = "200", "Most members of a share group.", min(1), dynamic();
        group_share_max_share_sessions: i32 = "2000", "Most share sessions on this broker. A share consumer has one on each broker that it reads from.", min(1), dynamic();
        group_share_min_session_timeout_ms: i32 = "45000", "Lower bound of `share.session.timeout.ms`.", min(1);
        group_share_max_session_timeout_ms: i32 = "60000", "Upper bound of `share.session.timeout.ms`.", min(1);
        group_share_min_heartbeat_interval_ms: i32 = "5000", "Lower bound of `share.heartbeat.interval.ms`.", min(1);
        group_share_max_heartbeat_interval_ms: i32 = "15000", "Upper bound of `share.heartbeat.interval.ms`.", min(1);
        group_share_min_record_lock_duration_ms: i32 = "15000", "Lower bound of `share.record.lock.duration.ms`.", min(1);
        group_share_max_record_lock_duration_ms: i32 = "60000", "Upper bound of `share.record.lock.duration.ms`.", min(1);
        group_share_min_delivery_count_limit: i32 = "2", "Lower bound of `share.delivery.count.limit`.", range(1, 1000);
        group_share_max_delivery_count_limit: i32 = "10", "Upper bound of `share.delivery.count.limit`.", range(1, 1000);
        group_share_min_partition_max_record_locks: i32 = "100", "Lower bound of `share.partition.max.record.locks`.", min(1);
        group_share_max_partition_max_record_locks: i32 = "4000", "Upper bound of `share.partition.max.record.locks`.", range(1, 100000);
        errors_deadletterqueue_topic_name_prefix: String = "dlq.", "What the name of a dead-letter topic must start with. Empty: anything.", dynamic();
        errors_deadletterqueue_auto_create_topics_enable: bool = "false", "Create a group's dead-letter topic when it is first needed.", dynamic();
    }
    no effect {
        "Each shard does all of its own work: see `--shards`." {
            background_threads: i32 = "10", min(1), dynamic();
            group_coordinator_background_threads: i32 = "2", min(1);
            group_coordinator_threads: i32 = "4", min(1);
            log_cleaner_threads: i32 = "1", min(0), dynamic();
            num_io_threads: i32 = "8", min(1), dynamic();
            num_network_threads: i32 = "3", min(1), dynamic();
            num_recovery_threads_per_data_dir: i32 = "2", min(1), dynamic();
            num_replica_fetchers: i32 = "1", min(1), dynamic();
        }
        "Buffers and queues are sized from `--memory`." {
            group_coordinator_cached_buffer_max_bytes: i32 = "1048588", min(0);
            log_cleaner_dedupe_buffer_size: i64 = "134217728", dynamic();
            log_cleaner_io_buffer_size: i32 = "524288", min(0), dynamic();
            offsets_load_buffer_size: i32 = "5242880", min(1);
            transaction_state_log_load_buffer_size: i32 = "5242880", min(1);
            queued_max_request_bytes: i64 = "-1";
            queued_max_requests: i32 = "500", min(1);
        }
        "A quota allows a burst of one second, and is then held to evenly." {
            quota_window_num: i32 = "11", min(1);
            quota_window_size_seconds: i32 = "1", min(1);
        }
        "The kernel sizes socket buffers." {
            socket_receive_buffer_bytes: i32 = "102400";
            socket_send_buffer_bytes: i32 = "102400";
        }
        "Every write is flushed before it is acknowledged, with no linger timer." {
            group_coordinator_append_linger_ms: i32 = "-1", min(-1);
            log_flush_offset_checkpoint_interval_ms: i32 = "60000", min(0);
            log_flush_scheduler_interval_ms: i64 = "9223372036854775807";
        }
        "Background work starts at once and yields to client traffic." {
            log_cleaner_io_max_bytes_per_second: f64 = "1.7976931348623157E308", dynamic();
            log_initial_task_delay_ms: i64 = "30000", min(0);
        }
        "A leader sends records to its followers as soon as it has them, in amounts sized from `--memory`." {
            replica_fetch_backoff_ms: i32 = "1000", min(0);
            replica_fetch_max_bytes: i32 = "1048576", min(0);
            replica_fetch_min_bytes: i32 = "1";
            replica_fetch_response_max_bytes: i32 = "10485760", min(0);
            replica_fetch_wait_max_ms: i32 = "500";
        }
        "A consumer with `client.rack` is always sent to a replica in its rack." {
            replica_selector_class: Option<String>;
        }
        "Tiered storage is built in, and is on whenever `--object-store` is given." {
            remote_log_storage_system_enable: bool = "false";
            remote_log_storage_manager_class_name: Option<String>;
            remote_log_storage_manager_class_path: Option<String>;
            remote_log_storage_manager_impl_prefix: String = "rsm.config.";
            remote_log_metadata_manager_class_name: Option<String>;
            remote_log_metadata_manager_class_path: Option<String>;
            remote_log_metadata_manager_impl_prefix: String = "rlmm.config.";
            remote_log_metadata_manager_listener_name: Option<String>;
            remote_log_metadata_custom_metadata_max_bytes: i32 = "128", min(0);
        }
        "Uploads and downloads are sized from `--memory`." {
            remote_log_index_file_cache_total_size_bytes: i64 = "1073741824", min(1), dynamic();
            remote_log_manager_copier_thread_pool_size: i32 = "10", min(1), dynamic();
            remote_log_manager_expiration_thread_pool_size: i32 = "10", min(1), dynamic();
            remote_log_manager_follower_thread_pool_size: i32 = "2", min(1), dynamic();
            remote_log_manager_thread_pool_size: i32 = "2", min(1);
            remote_log_reader_max_pending_tasks: i32 = "100", min(1);
            remote_log_reader_threads: i32 = "10", min(1), dynamic();
        }
        "Uploads and downloads are held to their rates evenly." {
            remote_log_manager_copy_quota_window_num: i32 = "11", min(1);
            remote_log_manager_copy_quota_window_size_seconds: i32 = "1", min(1);
            remote_log_manager_fetch_quota_window_num: i32 = "11", min(1);
            remote_log_manager_fetch_quota_window_size_seconds: i32 = "1", min(1);
        }
        "A token's scope grants nothing: ACLs do. To name scopes in ACLs, set `sasl.oauthbearer.groups.claim.name=scope`." {
            sasl_oauthbearer_scope_claim_name: String = "scope";
        }
        "A node has one data directory." {
            replica_alter_log_dirs_io_max_bytes_per_second: i64 = "9223372036854775807", min(0), dynamic();
        }
        "Regular expressions are matched again whenever topics change." {
            group_consumer_regex_refresh_interval_ms: i32 = "600000", min(1);
        }
        "Only the rare large changes in `__consumer_offsets` are compressed, with LZ4." {
            offsets_topic_compression_codec: i32 = "0", range(0, 4);
        }
        "The classic, consumer and share protocols are always on." {
            group_coordinator_rebalance_protocols: Vec<String> = "classic,consumer";
        }
        "A transaction is aborted as soon as it times out, which is within any interval." {
            transaction_abort_timed_out_transaction_cleanup_interval_ms: i32 = "10000", min(1);
        }
        "Every write that opens a transaction is checked with its coordinator." {
            transaction_partition_verification_enable: bool = "true", dynamic();
        }
        "`__transaction_state` follows `min.insync.replicas`, as other topics do." {
            transaction_state_log_min_isr: i32 = "1", min(1);
        }
        "Every member of a share group is assigned all partitions of its topics, at once." {
            group_share_assignors: Vec<String> = "simple";
            group_share_initialize_retry_interval_ms: i32 = "30000", min(1);
            group_share_max_assignment_interval_ms: i32 = "15000", min(0);
            group_share_min_assignment_interval_ms: i32 = "0", min(0);
        }
        "Queues are stored with their groups, in `__consumer_offsets`." {
            share_coordinator_append_linger_ms: i32 = "-1", min(-1);
            share_coordinator_cached_buffer_max_bytes: i32 = "1048588", min(0);
            share_coordinator_cold_partition_snapshot_interval_ms: i32 = "300000", min(1);
            share_coordinator_load_buffer_size: i32 = "5242880", min(1);
            share_coordinator_snapshot_update_records_per_snapshot: i32 = "500", min(0);
            share_coordinator_state_topic_compression_codec: i32 = "0", range(0, 4);
            share_coordinator_state_topic_num_partitions: i32 = "50", min(1);
            share_coordinator_state_topic_prune_interval_ms: i32 = "300000", min(1);
            share_coordinator_state_topic_segment_bytes: i32 = "104857600", min(1);
            share_coordinator_threads: i32 = "1", min(1);
            share_coordinator_write_timeout_ms: i32 = "5000", min(1);
            share_coordinator_state_topic_min_isr: i16 = "1", min(1);
            share_coordinator_state_topic_replication_factor: i16 = "1", min(1);
        }
    }
}

settings! {
    TopicSettings in Scope::Topic;
    honoured {
        cleanup_policy: CleanupPolicy = "delete", "`delete` drops old segments; `compact` keeps the latest record of each key. Empty: keep everything.", broker("log.cleanup.policy"), dynamic();
        retention_ms: i64 = "604800000", "Delete a segment once its newest record is this old. -1: never.", min(-1), broker("log.retention.ms"), or_in_units("log.retention.minutes", MINUTE_MS), or_in_units("log.retention.hours", HOUR_MS), dynamic();
        retention_bytes: i64 = "-1", "Delete a partition's oldest segments while at least this much would remain. Negative: no limit.", broker("log.retention.bytes"), dynamic();
        segment_bytes: i32 = "1073741824", "Start a new segment at this size.", min(1024), broker("log.segment.bytes"), dynamic();
        internal_segment_bytes: Option<i32>, "Takes the place of `segment.bytes`. Tests written for Kafka use it for small segments.", min(1), dynamic();
        segment_ms: i64 = "604800000", "Start a new segment at this age, or for a record dated this long after its first.", min(1), broker("log.roll.ms"), or_in_units("log.roll.hours", HOUR_MS), dynamic();
        delete_retention_ms: i64 = "86400000", "How long compaction keeps a tombstone.", min(0), broker("log.cleaner.delete.retention.ms"), dynamic();
        min_cleanable_dirty_ratio: f64 = "0.5", "Compact once this share of a partition is uncompacted.", range(0, 1), broker("log.cleaner.min.cleanable.ratio"), dynamic();
        min_compaction_lag_ms: i64 = "0", "Records younger than this are not compacted.", min(0), must_be(AtMost, "max.compaction.lag.ms"), broker("log.cleaner.min.compaction.lag.ms"), dynamic();
        max_compaction_lag_ms: i64 = "9223372036854775807", "Records older than this are compacted whatever the dirty ratio.", min(1), broker("log.cleaner.max.compaction.lag.ms"), dynamic();
        max_message_bytes: i32 = "1048588", "Largest record batch, both as sent and as stored.", min(0), broker("message.max.bytes"), dynamic();
        max_decompressed_message_bytes: i32 = "2147483639", "Largest record of a compressed batch, once decompressed.", range(1, 2147483639), broker("max.decompressed.message.bytes"), dynamic();
        compression_type: Compression = "producer", "The codec that batches are stored in. One that arrives in another is compressed anew. `producer`: as it arrives.", broker("compression.type"), dynamic();
        compression_gzip_level: i32 = "-1", "The level at which the broker compresses with gzip. -1: 6.", range(-1, 9), broker("compression.gzip.level"), dynamic();
        compression_lz4_level: i32 = "9", "The same for LZ4. As in Kafka, 9 is the fast compressor, and any other level is LZ4 HC.", range(1, 17), broker("compression.lz4.level"), dynamic();
        compression_zstd_level: i32 = "3", "The same for zstd. Above 15, a shard's other work can wait for tens of milliseconds.", range(-131072, 22), broker("compression.zstd.level"), dynamic();
        message_timestamp_type: TimestampType = "CreateTime", "Whether records carry the producer's time or the broker's.", broker("log.message.timestamp.type"), dynamic();
        message_timestamp_before_max_ms: i64 = "9223372036854775807", "Refuse a CreateTime this far behind the broker's clock.", min(0), broker("log.message.timestamp.before.max.ms"), dynamic();
        message_timestamp_after_max_ms: i64 = "3600000", "Refuse a CreateTime this far ahead of the broker's clock.", min(0), broker("log.message.timestamp.after.max.ms"), dynamic();
        min_insync_replicas: i32 = "1", "In-sync replicas that a write with `acks=all` needs, and without which consumers see nothing new. The default is 2 with three replicas or more.", min(1), broker("min.insync.replicas"), dynamic();
        unclean_leader_election_enable: bool = "false", "Let a replica lead that may lack acknowledged records, when no other can. Those records are lost.", broker("unclean.leader.election.enable"), dynamic();
        remote_storage_enable: bool = "false", "Keep older records in the [object store](object-store.md). Not with `compact`.";
        local_retention_ms: i64 = "-2", "Delete the local copy of an uploaded segment once its newest record is this old. -1: never. -2: `retention.ms`.", min(-2), broker("log.local.retention.ms"), dynamic();
        local_retention_bytes: i64 = "-2", "Delete the local copies of the oldest uploaded segments while at least this much would remain. -1: no limit. -2: `retention.bytes`.", min(-2), broker("log.local.retention.bytes"), dynamic();
        remote_copy_lag_ms: i64 = "0", "Upload a closed segment once its newest record is this old, or `remote.copy.lag.bytes` is reached. -1: `local.retention.ms`.", min(-1), broker("log.remote.copy.lag.ms"), dynamic();
        remote_copy_lag_bytes: i64 = "-1", "Upload a closed segment once this much follows it, or `remote.copy.lag.ms` is reached. -1: `local.retention.bytes`.", min(-1), broker("log.remote.copy.lag.bytes"), dynamic();
        remote_log_copy_disable: bool = "false", "Upload no more, and keep the rest on the local disk. What is uploaded stays readable.";
        remote_log_delete_on_disable: bool = "false", "Allow `remote.storage.enable` to be turned off, which deletes the uploaded records.";
        confluent_key_schema_validation: bool = "false", "Refuse a record whose key names no [schema that is registered for the topic](schemas.md#validation). Not in Kafka.";
        confluent_value_schema_validation: bool = "false", "The same for its value.";
        confluent_key_subject_name_strategy: SubjectStrategy = "io.confluent.kafka.serializers.subject.TopicNameStrategy", "Which subjects count as the topic's, for keys. The class's package may be left out.";
        confluent_value_subject_name_strategy: SubjectStrategy = "io.confluent.kafka.serializers.subject.TopicNameStrategy", "The same for values.";
        schema_validation_level: ValidationLevel = "id", "With `payload`, what `confluent.key.schema.validation` or `confluent.value.schema.validation` checks must also decode by its schema. Not in Kafka.";
        errors_deadletterqueue_group_enable: bool = "false", "Let share groups write their dead letters to this topic.";
        leader_replication_throttled_replicas: ReplicaList = "", "Throttle the followers of these leaders while they are out of sync.";
        follower_replication_throttled_replicas: ReplicaList = "", "Throttle these followers while they are out of sync.";
    }
    no effect {
        "Every write is flushed before it is acknowledged." {
            flush_messages: i64 = "9223372036854775807", min(1), broker("log.flush.interval.messages"), dynamic();
            flush_ms: i64 = "9223372036854775807", min(0), broker("log.flush.interval.ms"), dynamic();
        }
        "Storage lays out, indexes and removes its files in its own way." {
            file_delete_delay_ms: i64 = "60000", min(0), broker("log.segment.delete.delay.ms"), dynamic();
            index_interval_bytes: i32 = "4096", min(0), broker("log.index.interval.bytes"), dynamic();
            preallocate: bool = "false", broker("log.preallocate"), dynamic();
            segment_index_bytes: i32 = "10485760", min(4), broker("log.index.size.max.bytes"), dynamic();
            segment_jitter_ms: i64 = "0", min(0), broker("log.roll.jitter.ms"), or_in_units("log.roll.jitter.hours", HOUR_MS), dynamic();
        }
            }
}

settings! {
    GroupSettings in Scope::Group;
    honoured {
        consumer_session_timeout_ms: i32 = "45000", "Remove a consumer-protocol member after this long without a heartbeat.", min(1), must_be(AtLeast, "group.consumer.min.session.timeout.ms"), must_be(AtMost, "group.consumer.max.session.timeout.ms"), broker("group.consumer.session.timeout.ms");
        consumer_heartbeat_interval_ms: i32 = "5000", "How often consumer-protocol members send a heartbeat. One that is waiting for partitions sends one at least every 500 ms.", min(1), must_be(AtLeast, "group.consumer.min.heartbeat.interval.ms"), must_be(AtMost, "group.consumer.max.heartbeat.interval.ms"), must_be(Below, "consumer.session.timeout.ms"), broker("group.consumer.heartbeat.interval.ms");
        consumer_assignment_interval_ms: i32 = "1000", "Least time between two runs of a group's assignor, so that a burst of joins shares one.", min(0), must_be(AtLeast, "group.consumer.min.assignment.interval.ms"), must_be(AtMost, "group.consumer.max.assignment.interval.ms"), broker("group.consumer.assignment.interval.ms"), dynamic();
        share_session_timeout_ms: i32 = "45000", "Remove a share group's member after this long without a heartbeat.", min(1), must_be(AtLeast, "group.share.min.session.timeout.ms"), must_be(AtMost, "group.share.max.session.timeout.ms"), broker("group.share.session.timeout.ms");
        share_heartbeat_interval_ms: i32 = "5000", "How often a share group's members send a heartbeat.", min(1), must_be(AtLeast, "group.share.min.heartbeat.interval.ms"), must_be(AtMost, "group.share.max.heartbeat.interval.ms"), must_be(Below, "share.session.timeout.ms"), broker("group.share.heartbeat.interval.ms");
        share_record_lock_duration_ms: i32 = "30000", "How long a consumer holds a record before it is delivered again.", min(1), must_be(AtLeast, "group.share.min.record.lock.duration.ms"), must_be(AtMost, "group.share.max.record.lock.duration.ms"), broker("group.share.record.lock.duration.ms");
        share_delivery_count_limit: i32 = "5", "Give a record up after this many deliveries.", min(1), must_be(AtLeast, "group.share.min.delivery.count.limit"), must_be(AtMost, "group.share.max.delivery.count.limit"), broker("group.share.delivery.count.limit");
        share_partition_max_record_locks: i32 = "2000", "Most records of a partition that consumers hold at once.", min(1), must_be(AtLeast, "group.share.min.partition.max.record.locks"), must_be(AtMost, "group.share.max.partition.max.record.locks"), broker("group.share.partition.max.record.locks");
        share_partition_max_look_ahead: i32 = "10000", "Most unsettled records of a partition that are tracked. Later ones wait. Not in Kafka.", range(100, 50000), broker("group.share.partition.max.look.ahead"), dynamic();
        share_auto_offset_reset: OffsetReset = "latest", "Where a share group starts in a topic that is new to it.";
        share_isolation_level: IsolationLevel = "read_uncommitted", "With `read_committed`, the records of open transactions wait and those of aborted ones are passed over.";
        share_renew_acknowledge_enable: bool = "true", "Let consumers renew their locks.";
        share_ordering: Ordering = "none", "With `key`, one record of a key is out at a time, in order. Not in Kafka.";
        share_release_backoff_mode: BackoffMode = "off", "Whether a released or expired record waits before it is delivered again. Not in Kafka.";
        share_release_backoff_ms: i32 = "1000", "The wait before a record's second delivery.", min(0);
        share_release_backoff_max_ms: i32 = "300000", "The longest wait in `exponential` mode.", min(0);
        errors_deadletterqueue_topic_name: String = "", "The topic for the records that a share group gives up. Empty: they are dropped.";
        errors_deadletterqueue_copy_record_enable: bool = "false", "Copy a record's key, value and headers into its dead letter.";
    }
    no effect {
        "Each shard does all of its own work: see `--shards`." {
            consumer_assignor_offload_enable: bool = "true", broker("group.consumer.assignor.offload.enable"), dynamic();
        }
        "Every member of a share group is assigned all partitions of its topics, at once." {
            share_assignment_interval_ms: i32 = "1000", min(0), broker("group.share.assignment.interval.ms"), dynamic();
            share_assignor_offload_enable: bool = "true", broker("group.share.assignor.offload.enable"), dynamic();
        }
    }
}

impl TopicSettings {
    /// `None` if batches are stored as they arrive.
    pub fn encoding(&self) -> Option<Encoding> {
        let (codec, level) = match self.compression_type {
            Compression::Producer => return None,
            Compression::Uncompressed => (Codec::None, 0),
            Compression::Gzip => (Codec::Gzip, self.compression_gzip_level),
            Compression::Snappy => (Codec::Snappy, 0),
            Compression::Lz4 => (Codec::Lz4, self.compression_lz4_level),
            Compression::Zstd => (Codec::Zstd, self.compression_zstd_level),
        };
        Some(Encoding { codec, level })
    }
}

impl BrokerSettings {
    /// `None` if the scrubber is off.
    pub fn scrub_interval(&self) -> Option<std::time::Duration> {
        let interval = std::time::Duration::from_millis(self.log_scrubber_interval_ms as u64);
        self.log_scrubber_enable.then_some(interval)
    }
}
