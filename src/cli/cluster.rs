//! `ringlane cluster`.

use clap::Subcommand;
use serde::Serialize;

use super::Outcome;
use super::output::{Output, fields, optional, table};
use crate::client::{Client, address};

#[derive(Subcommand)]
pub enum Command {
    /// Show the cluster's id, its brokers and what each holds
    Describe,
}

#[derive(Serialize)]
struct Cluster {
    cluster_id: Option<String>,
    controller_id: i32,
    topics: usize,
    partitions: usize,
    under_replicated_partitions: usize,
    leaderless_partitions: usize,
    brokers: Vec<Broker>,
}

#[derive(Serialize)]
struct Broker {
    id: i32,
    host: String,
    port: i32,
    rack: Option<String>,
    leaders: usize,
    replicas: usize,
}

pub async fn run(Command::Describe: Command, client: &Client, output: Output) -> Outcome {
    let mut metadata = client.metadata(None, false).await?;
    metadata.brokers.sort_by_key(|broker| broker.node_id);
    let partitions = || metadata.topics.iter().flat_map(|topic| &topic.partitions);
    let brokers = metadata.brokers.iter().map(|broker| Broker {
        id: broker.node_id,
        host: broker.host.clone(),
        port: broker.port,
        rack: broker.rack.clone(),
        leaders: partitions()
            .filter(|partition| partition.leader_id == broker.node_id)
            .count(),
        replicas: partitions()
            .filter(|partition| partition.replica_nodes.contains(&broker.node_id))
            .count(),
    });
    let cluster = Cluster {
        cluster_id: metadata.cluster_id.clone(),
        controller_id: metadata.controller_id,
        topics: metadata.topics.len(),
        partitions: partitions().count(),
        under_replicated_partitions: partitions()
            .filter(|partition| partition.isr_nodes.len() < partition.replica_nodes.len())
            .count(),
        leaderless_partitions: partitions()
            .filter(|partition| partition.leader_id < 0)
            .count(),
        brokers: brokers.collect(),
    };
    output.show(&cluster, || {
        let summary = fields([
            ("Cluster", optional(cluster.cluster_id.as_ref())),
            ("Controller", cluster.controller_id.to_string()),
            ("Topics", cluster.topics.to_string()),
            ("Partitions", cluster.partitions.to_string()),
            (
                "Under-replicated",
                cluster.under_replicated_partitions.to_string(),
            ),
            ("Leaderless", cluster.leaderless_partitions.to_string()),
        ]);
        let rows = cluster.brokers.iter().map(|broker| {
            [
                broker.id.to_string(),
                address(&broker.host, broker.port),
                optional(broker.rack.as_ref()),
                broker.leaders.to_string(),
                broker.replicas.to_string(),
            ]
        });
        format!(
            "{summary}\n{}",
            table(["BROKER", "ADDRESS", "RACK", "LEADERS", "REPLICAS"], rows)
        )
    })
}
