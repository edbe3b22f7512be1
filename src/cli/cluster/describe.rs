//! `ringlane cluster describe`.

use ringlane_client::{Client, address};
use serde::Serialize;

use super::status::Status;
use crate::Outcome;
use crate::output::{Output, fields, list, optional, table};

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
    damaged_replicas: usize,
    brokers: Vec<Broker>,
}

#[derive(Serialize)]
struct Broker {
    id: i32,
    host: String,
    port: i32,
    rack: Option<String>,
    fenced: bool,
    disk_full: bool,
    unreachable: bool,
    cannot_dial: bool,
    /// Empty if the broker is healthy.
    problems: Vec<String>,
    leaders: usize,
    replicas: usize,
}

impl Broker {
    fn state(&self) -> String {
        let states = [
            (self.fenced, "fenced"),
            (self.disk_full, "disk-full"),
            (self.unreachable, "unreachable"),
            (self.cannot_dial, "cannot-dial"),
        ];
        let held: Vec<_> = states.iter().filter(|it| it.0).map(|it| it.1).collect();
        match (held.is_empty(), self.problems.is_empty()) {
            (true, true) => "live".to_owned(),
            (true, false) => "unhealthy".to_owned(),
            (false, _) => held.join(","),
        }
    }
}

pub async fn run(client: &Client, output: Output) -> Outcome {
    let status = Status::ask(client).await?;
    let brokers = status.nodes.iter().map(|broker| {
        let impairment = status.impairment(broker.broker_id);
        Broker {
            id: broker.broker_id,
            host: broker.host.clone(),
            port: broker.port,
            rack: broker.rack.clone(),
            fenced: broker.is_fenced,
            disk_full: impairment.is_disk_full,
            unreachable: impairment.is_unreachable,
            cannot_dial: impairment.cannot_dial,
            problems: status.problems(broker),
            leaders: (status.partitions())
                .filter(|partition| partition.leader_id == broker.broker_id)
                .count(),
            replicas: (status.partitions())
                .filter(|partition| partition.replica_nodes.contains(&broker.broker_id))
                .count(),
        }
    });
    let cluster = Cluster {
        cluster_id: status.metadata.cluster_id.clone(),
        cluster_version: client.cluster_version().await?,
        controller_id: status.quorum.as_ref().map(|quorum| quorum.leader_id),
        voters: status.voters(),
        topics: status.metadata.topics.len(),
        partitions: status.partitions().count(),
        under_replicated_partitions: status.under_replicated_count(),
        leaderless_partitions: status.leaderless_count(),
        damaged_replicas: status.damaged_count(),
        brokers: brokers.collect(),
    };
    let unknown_controller = match status.has_controller() {
        true => "unknown",
        false => "none answers",
    };
    output.show(&cluster, || {
        let summary = fields([
            ("Cluster", optional(cluster.cluster_id.as_ref())),
            ("Version", optional(cluster.cluster_version.as_ref())),
            (
                "Controller",
                cluster
                    .controller_id
                    .map_or(unknown_controller.to_owned(), |id| id.to_string()),
            ),
            ("Voters", list(&cluster.voters)),
            ("Topics", cluster.topics.to_string()),
            ("Partitions", cluster.partitions.to_string()),
            (
                "Under-replicated",
                cluster.under_replicated_partitions.to_string(),
            ),
            ("Leaderless", cluster.leaderless_partitions.to_string()),
            ("Damaged replicas", cluster.damaged_replicas.to_string()),
        ]);
        let rows = cluster.brokers.iter().map(|broker| {
            [
                broker.id.to_string(),
                address(&broker.host, broker.port),
                optional(broker.rack.as_ref()),
                broker.leaders.to_string(),
                broker.replicas.to_string(),
                broker.state(),
            ]
        });
        let heading = ["BROKER", "ADDRESS", "RACK", "LEADERS", "REPLICAS", "STATE"];
        let mut sections = vec![summary, table(heading, rows)];
        let problems: Vec<_> = (cluster.brokers.iter())
            .flat_map(|broker| {
                (broker.problems.iter()).map(|it| [broker.id.to_string(), it.clone()])
            })
            .collect();
        if !problems.is_empty() {
            sections.push(table(["BROKER", "PROBLEM"], problems));
        }
        sections.join("\n")
    })?;
    match status.has_controller() {
        true => Ok(()),
        false => Err("no controller answers, so this may be out of date".into()),
    }
}
