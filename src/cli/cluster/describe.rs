//! `ringlane cluster describe`.

use serde::Serialize;

use crate::cli::Outcome;
use crate::cli::output::{Output, fields, list, optional, table};
use crate::client::{Client, address};

#[derive(Serialize)]
struct Cluster {
    cluster_id: Option<String>,
    cluster_version: Option<i16>,
    /// `None`, with no voters, if no controller answers.
    controller_id: Option<i32>,
    voters: Vec<i32>,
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
    fenced: bool,
    leaders: usize,
    replicas: usize,
}

pub async fn run(client: &Client, output: Output) -> Outcome {
    let quorum = client.quorum().await;
    let (metadata, nodes) = (client.metadata(None, false).await?, client.nodes().await?);
    let voters = quorum.iter().flat_map(|quorum| &quorum.current_voters);
    let mut voters: Vec<_> = voters.map(|voter| voter.replica_id).collect();
    voters.sort_unstable();
    let partitions = || metadata.topics.iter().flat_map(|topic| &topic.partitions);
    let brokers = nodes.iter().map(|broker| Broker {
        id: broker.broker_id,
        host: broker.host.clone(),
        port: broker.port,
        rack: broker.rack.clone(),
        fenced: broker.is_fenced,
        leaders: partitions()
            .filter(|partition| partition.leader_id == broker.broker_id)
            .count(),
        replicas: partitions()
            .filter(|partition| partition.replica_nodes.contains(&broker.broker_id))
            .count(),
    });
    let cluster = Cluster {
        cluster_id: metadata.cluster_id.clone(),
        cluster_version: client.cluster_version().await?,
        controller_id: quorum.map(|quorum| quorum.leader_id),
        voters,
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
            ("Version", optional(cluster.cluster_version.as_ref())),
            (
                "Controller",
                cluster
                    .controller_id
                    .map_or("none answers".to_owned(), |id| id.to_string()),
            ),
            ("Voters", list(&cluster.voters)),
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
                if broker.fenced { "fenced" } else { "live" }.to_owned(),
            ]
        });
        format!(
            "{summary}\n{}",
            table(
                ["BROKER", "ADDRESS", "RACK", "LEADERS", "REPLICAS", "STATE"],
                rows
            )
        )
    })
}
