//! Whether a cluster would still survive one failure after `cluster retire`, asked before anything moves.

use std::collections::BTreeSet;

use ringlane_client::{Assignment, Client};
use ringlane_metadata::{check_replicas_left, check_voters_left, effective_min_isr};

use crate::Outcome;

/// Kafka's code for a setting that nobody has set.
const DEFAULT_SOURCE: i8 = 5;

/// `running` are the other live nodes. `shrunk` has the partitions that would lose a replica.
pub async fn check(
    node: i32,
    running: &BTreeSet<i32>,
    shrunk: &Assignment,
    client: &Client,
) -> Outcome {
    let error_message = |remedy: &str, problem: String| {
        format!("without node {node}, {problem}: {remedy} first, or accept that with --force")
    };
    let count_running = |nodes: &[i32]| nodes.iter().filter(|it| running.contains(it)).count();
    let quorum = client.quorum().await?;
    let quorum = quorum.ok_or("no controller answers. It needs a majority of the voters")?;
    let mut voters = Vec::from_iter(quorum.current_voters.iter().map(|it| it.replica_id));
    if voters.contains(&node) {
        voters.retain(|&voter| voter != node);
        check_voters_left(voters.len(), count_running(&voters))
            .map_err(|problem| error_message("add or start a voter", problem))?;
    }
    let shrunk = Vec::from_iter(shrunk);
    for of_topic in shrunk.chunk_by(|(one, _), (next, _)| one.topic == next.topic) {
        let given = given_min_isr(&of_topic[0].0.topic, client).await?;
        for (partition, nodes) in of_topic {
            let min_isr = effective_min_isr(given, nodes.len()).max(1);
            check_replicas_left(partition, count_running(nodes), min_isr)
                .map_err(|problem| error_message("add or start a node", problem))?;
        }
    }
    Ok(())
}

/// The topic's `min.insync.replicas`, or `None` for the default, which follows the number of replicas.
async fn given_min_isr(topic: &str, client: &Client) -> Outcome<Option<usize>> {
    let mut settings = client.topic_settings(topic).await?.into_iter();
    let given =
        settings.find(|it| it.name == "min.insync.replicas" && it.config_source != DEFAULT_SOURCE);
    Ok(given.and_then(|it| it.value?.parse().ok()))
}
