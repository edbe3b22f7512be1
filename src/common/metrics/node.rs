//! The metrics of a node as a whole. Each series has the label `node_id`, in place of `shard`.

use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType;

/// Each series' own label values, and its value.
pub type Series = Vec<(Vec<String>, f64)>;

macro_rules! node_metrics {
    ($($kind:ident $name:ident [$($label:ident),*], $help:literal;)*) => {
        /// Each metric is published as `ringlane_NAME`. A metric whose value is unknown has no series.
        #[derive(Debug, Default)]
        pub struct NodeMetrics {
            pub node_id: i32,
            $(#[doc = $help] pub $name: Series,)*
        }

        impl Collector for NodeMetrics {
            fn encode(&self, mut descriptors: DescriptorEncoder) -> fmt::Result {
                $(
                    let family = Family {
                        name: concat!("ringlane_", stringify!($name)),
                        help: $help,
                        kind: MetricType::$kind,
                        labels: &[$(stringify!($label)),*],
                    };
                    family.encode(&mut descriptors, self.node_id, &self.$name)?;
                )*
                Ok(())
            }
        }
    };
}

node_metrics! {
    Gauge build_info [version], "1, with the program's version.";
    Gauge ready [], "1 while /ready answers 200.";
    Gauge has_controller [], "1 while the node hears a controller, or is one that a majority answers.";
    Gauge disk_stalled [], "1 while the node's disk makes no progress.";
    Gauge disk_full [], "1 while the node's disk is too full for produces.";
    Gauge fenced_nodes [], "Nodes of the cluster that are not live, as far as this node knows.";
    Gauge unreachable_nodes [], "Live nodes that others cannot dial, or that cannot dial others.";
    Gauge leaderless_partitions [], "Partitions of the cluster that have no leader, as far as this node knows.";
    Gauge certificate_expiry_timestamp_seconds [file], "When the first of the certificates that were loaded from a file expires.";
    Gauge cluster_port_exception [admits], "1 while the cluster port admits nodes without the secret, with the previous one, or without TLS.";
    Gauge oauth_keys [], "The keys with which the node can check tokens. Only with OAUTHBEARER.";
    Gauge oauth_refresh_failing [], "1 while the node cannot refresh those keys.";
    Gauge audit_backlog_bytes [], "Audit records, of this node and of the cluster's changes, that are not yet in the audit topic. Only with the audit log.";
    Gauge schemas [], "Schemas that this node has of the registry.";
    Gauge schema_bytes [], "The memory that they take.";
    Counter object_store_requests [operation], "Requests to the object store.";
    Counter object_store_failures [operation], "Those that failed, or had no answer in time.";
    Counter object_store_bytes [direction], "Bytes that were uploaded and downloaded.";
    Gauge backup_age_seconds [], "Time since the latest restore point, or since 1970 if there is none. Only while the backup is on.";
    Gauge backup_interval_seconds [], "object.store.backup.interval.ms, while the backup is on.";
    Counter topic_produced_bytes [topic], "Bytes of record batches that producers appended on this node.";
    Counter topic_produced_records [topic], "Records that producers appended on this node.";
    Counter topic_fetched_bytes [topic], "Bytes of record batches that consumers were sent by this node.";
    Gauge topic_stored_bytes [topic], "Bytes of record batches in this node's replicas.";
    Gauge top_partition_bytes_per_second [topic, partition, direction], "Recent traffic of the busiest partitions.";
    Gauge top_user_bytes_per_second [user, direction], "Recent traffic of the busiest users.";
    Gauge top_user_requests_per_second [user], "Recent requests of the busiest users.";
    Gauge top_client_bytes_per_second [client_id, direction], "Recent traffic of the busiest client ids.";
    Gauge top_client_requests_per_second [client_id], "Recent requests of the busiest client ids.";
}

struct Family {
    name: &'static str,
    help: &'static str,
    kind: MetricType,
    labels: &'static [&'static str],
}

impl Family {
    fn encode(&self, to: &mut DescriptorEncoder, node_id: i32, series: &Series) -> fmt::Result {
        let mut encoder = to.encode_descriptor(self.name, self.help, None, self.kind)?;
        let node_id = node_id.to_string();
        for (values, value) in series {
            assert_eq!(values.len(), self.labels.len(), "{}", self.name);
            let own = (self.labels.iter().copied()).zip(values.iter().map(String::as_str));
            let labels: Vec<_> = [("node_id", &*node_id)].into_iter().chain(own).collect();
            let mut encoder = encoder.encode_family(&labels)?;
            match self.kind {
                MetricType::Counter => {
                    encoder.encode_counter::<NoLabelSet, _, u64>(&(*value as u64), None)?
                }
                _ if value.fract() == 0.0 => encoder.encode_gauge(&(*value as i64))?,
                _ => encoder.encode_gauge(value)?,
            }
        }
        Ok(())
    }
}
