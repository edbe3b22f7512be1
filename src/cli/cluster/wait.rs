//! `ringlane cluster wait`.

use std::time::Duration;

use ringlane_client::{Client, ClientConfig, Result};
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

use super::status::Status;
use crate::output::{Output, count};
use crate::{Outcome, warn};

/// Replicas can take far longer to catch up than the usual timeout for a response.
pub const DEFAULT_LIMIT: Duration = Duration::from_secs(600);
/// Short, so that a frozen node does not keep the command from asking the others.
pub const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// Limits how often progress is printed, since the counts change with every poll while replicas catch up.
const REPORT_INTERVAL: Duration = Duration::from_secs(2);

fn health_problems(status: &Status) -> Vec<String> {
    let mut found = Vec::new();
    if !status.has_controller() {
        found.push("no controller answers".to_owned());
    }
    for node in &status.nodes {
        let problems = status.problems(node);
        if !problems.is_empty() {
            found.push(format!("node {}: {}", node.broker_id, problems.join(", ")));
        }
    }
    // Kafka's nodes, and those of the first release, tell no more than this.
    for (number, state) in [
        (status.leaderless_count(), "without a leader"),
        (status.under_replicated_count(), "under-replicated"),
    ] {
        if number > 0 {
            found.push(format!("{} {state}", count(number, "partition")));
        }
    }
    found
}

/// Warns of a quorum or partitions that will be unavailable while a node is stopped, however long the command
/// waits.
fn warn_of_too_few_copies(status: &Status) {
    if let voters @ 1..3 = status.voters().len() {
        warn(format!(
            "with {}, there is no controller while one is stopped",
            count(voters, "voter")
        ));
    }
    let alone = status.partitions().filter(|it| it.replica_nodes.len() == 1);
    if let alone @ 1.. = alone.count() {
        warn(format!(
            "{} with one replica will be offline while its node is stopped",
            count(alone, "partition")
        ));
    }
}

async fn poll(config: &ClientConfig, client: &mut Option<Client>) -> Result<Status> {
    if client.is_none() {
        *client = Some(Client::connect(config.clone()).await?);
    }
    Status::ask(client.as_ref().expect("it has just been reached")).await
}

/// Polls until the cluster is healthy. `awaited` always says what is still wrong, for a caller that times
/// out.
async fn until_healthy(config: &ClientConfig, awaited: &mut String) -> Result<Status> {
    let (mut client, mut reported, mut next_report) = (None, String::new(), Instant::now());
    loop {
        *awaited = match poll(config, &mut client).await {
            Ok(status) => match health_problems(&status).join("; ") {
                none if none.is_empty() => return Ok(status),
                some => some,
            },
            // The only node that was named may be the one that is starting.
            Err(error) if error.is_retriable() => error.to_string(),
            Err(error) => return Err(error),
        };
        if *awaited != reported && Instant::now() >= next_report {
            warn(format!("waiting: {awaited}"));
            (reported, next_report) = (awaited.clone(), Instant::now() + REPORT_INTERVAL);
        }
        sleep(POLL_INTERVAL).await;
    }
}

pub async fn run(config: ClientConfig, limit: Duration, output: Output) -> Outcome {
    let mut awaited = "no controller or node has answered yet".to_owned();
    let Ok(status) = timeout(limit, until_healthy(&config, &mut awaited)).await else {
        let limit = humantime::format_duration(limit);
        return Err(format!("no node may be stopped yet, after {limit}: {awaited}").into());
    };
    let status = status?;
    warn_of_too_few_copies(&status);
    let nodes = status.nodes.len();
    output.show(&json!({ "healthy_nodes": nodes }), || {
        format!(
            "{} healthy: the next may be stopped\n",
            count(nodes, "node")
        )
    })
}
