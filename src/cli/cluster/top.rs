//! `ringlane cluster top`.

use bytesize::ByteSize;
use ringlane_client::Client;
use ringlane_common::metrics::{Flow, busiest};
use ringlane_protocol::messages::{DescribeTrafficResponse, TrafficRate};
use serde::Serialize;

use crate::output::{Output, table};
use crate::{Outcome, warn};

#[derive(Serialize)]
struct Top {
    topics: Vec<Row>,
    partitions: Vec<Row>,
    users: Vec<Row>,
    clients: Vec<Row>,
    /// The nodes that did not report, whose traffic is missing from the rows.
    silent_nodes: Vec<i32>,
}

#[derive(Serialize)]
struct Row {
    name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    partition: Option<i32>,
    produced_bytes_per_s: f64,
    produced_records_per_s: f64,
    fetched_bytes_per_s: f64,
    /// Requests are not counted by topic.
    #[serde(skip_serializing_if = "Option::is_none")]
    requests_per_s: Option<f64>,
}

fn rows<'a>(rates: impl Iterator<Item = &'a TrafficRate>, limit: usize) -> Vec<Row> {
    let flows = rates.map(|rate| {
        let flow = Flow {
            produced_bytes: rate.produced_bytes,
            produced_records: rate.produced_records,
            fetched_bytes: rate.fetched_bytes,
            requests: rate.requests,
        };
        ((&rate.name, rate.partition), flow)
    });
    let row = |((name, partition), flow): ((&String, i32), Flow)| Row {
        name: name.clone(),
        partition: (partition >= 0).then_some(partition),
        produced_bytes_per_s: flow.produced_bytes,
        produced_records_per_s: flow.produced_records,
        fetched_bytes_per_s: flow.fetched_bytes,
        requests_per_s: (flow.requests > 0.0).then_some(flow.requests),
    };
    busiest(flows, limit).into_iter().map(row).collect()
}

impl Row {
    fn cells(&self) -> [String; 4] {
        let name = match self.partition {
            Some(partition) => format!("{}-{partition}", self.name),
            None => self.name.clone(),
        };
        [
            name,
            ByteSize(self.produced_bytes_per_s as u64).to_string(),
            format!("{:.1}", self.produced_records_per_s),
            ByteSize(self.fetched_bytes_per_s as u64).to_string(),
        ]
    }
}

fn data_table(kind: &str, rows: &[Row]) -> String {
    let heading = [kind, "PRODUCED/S", "RECORDS/S", "FETCHED/S"];
    table(heading, rows.iter().map(Row::cells))
}

fn client_table(kind: &str, rows: &[Row]) -> String {
    let cells = |row: &Row| {
        let [name, produced, records, fetched] = row.cells();
        let requests = format!("{:.1}", row.requests_per_s.unwrap_or(0.0));
        [name, produced, records, fetched, requests]
    };
    let heading = [kind, "PRODUCED/S", "RECORDS/S", "FETCHED/S", "REQUESTS/S"];
    table(heading, rows.iter().map(cells))
}

pub async fn run(limit: usize, client: &Client, output: Output) -> Outcome {
    let mut nodes = client.nodes().await?;
    nodes.retain(|node| !node.is_fenced);
    let (mut reports, mut silent_nodes) = (Vec::new(), Vec::new());
    for (node, answer) in client.traffic(&nodes).await {
        let problem = match answer {
            Ok(Some(report)) => {
                reports.push(report);
                continue;
            }
            Ok(None) => "it runs Kafka, or a release of Ringlane that does not count it".to_owned(),
            Err(error) if error.is_retriable() => error.to_string(),
            Err(error) => return Err(error.into()),
        };
        warn(format!("node {node} does not tell its traffic: {problem}"));
        silent_nodes.push(node);
    }
    if reports.is_empty() {
        return Err("no node tells its traffic".into());
    }
    let of = |kind: fn(&DescribeTrafficResponse) -> &Vec<TrafficRate>| {
        rows(reports.iter().flat_map(kind), limit)
    };
    let top = Top {
        topics: of(|report| &report.topics),
        partitions: of(|report| &report.partitions),
        users: of(|report| &report.users),
        clients: of(|report| &report.clients),
        silent_nodes,
    };
    output.show(&top, || {
        [
            data_table("TOPIC", &top.topics),
            data_table("PARTITION", &top.partitions),
            client_table("USER", &top.users),
            client_table("CLIENT-ID", &top.clients),
        ]
        .join("\n")
    })
}
