//! The progress of reassignments: `ringlane cluster reassignments`, and the wait that other commands end
//! with.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytesize::ByteSize;
use indicatif::{ProgressBar, ProgressStyle};
use ringlane_client::{Client, Reassignment, TopicPartition};
use serde::Serialize;

use super::throttle;
use crate::output::{Output, count, list, table};
use crate::{Interrupts, Outcome};

const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// A frozen node must not hold up the report on the others.
const SIZE_TIMEOUT: Duration = Duration::from_secs(3);

type Moves = BTreeMap<TopicPartition, Reassignment>;

#[derive(Serialize)]
struct Row {
    topic: String,
    partition: i32,
    target: Vec<i32>,
    adding: Vec<i32>,
    removing: Vec<i32>,
    /// Summed over all the replicas that are being added.
    copied_bytes: u64,
    total_bytes: u64,
}

/// A node that does not answer counts as holding nothing.
async fn measure(client: &Client, moves: Moves) -> Vec<Row> {
    let nodes_of = |ongoing: &Reassignment| [&ongoing.target[..], &ongoing.removing].concat();
    let mut sizes = BTreeMap::new();
    for node in BTreeSet::from_iter(moves.values().flat_map(nodes_of)) {
        let answer = tokio::time::timeout(SIZE_TIMEOUT, client.replica_sizes(node, moves.keys()));
        if let Ok(Ok(held)) = answer.await {
            sizes.insert(node, held);
        }
    }
    let row = |(partition, ongoing): (TopicPartition, Reassignment)| {
        let held = |node: &i32| sizes.get(node)?.get(&partition).copied();
        let whole = nodes_of(&ongoing).iter().filter_map(held).max();
        Row {
            copied_bytes: ongoing.adding.iter().filter_map(held).sum(),
            total_bytes: whole.unwrap_or(0) * ongoing.adding.len() as u64,
            topic: partition.topic,
            partition: partition.partition,
            target: ongoing.target,
            adding: ongoing.adding,
            removing: ongoing.removing,
        }
    };
    moves.into_iter().map(row).collect()
}

/// Returns once none of the partitions that `is_awaited` picks is moving. A terminal gets a bar.
pub async fn wait(client: &Client, is_awaited: impl Fn(&TopicPartition) -> bool) -> Outcome {
    let style = ProgressStyle::with_template("{bar:30} {bytes} of {total_bytes}, {msg} left")?;
    let bar = ProgressBar::new(0).with_style(style);
    let follow = async {
        // Finished moves keep their part of the bar.
        let mut totals = BTreeMap::new();
        loop {
            let mut moves = client.reassignments().await?;
            moves.retain(|partition, _| is_awaited(partition));
            if moves.is_empty() {
                return Ok(());
            }
            if !bar.is_hidden() {
                bar.set_message(count(moves.len(), "partition"));
                let mut left = 0;
                for row in measure(client, moves).await {
                    left += row.total_bytes - row.copied_bytes;
                    totals.insert((row.topic, row.partition), row.total_bytes);
                }
                let total = totals.values().sum();
                bar.set_length(total);
                bar.set_position(total - left);
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    };
    let mut interrupts = Interrupts::catch()?;
    let outcome = tokio::select! {
        outcome = follow => outcome,
        () = interrupts.next() => Err("interrupted, but the moves go on: `cluster reassignments --wait` \
            follows them, and `cluster reassign --cancel` stops them".into()),
    };
    bar.finish_and_clear();
    outcome
}

pub async fn run(waits: bool, client: &Client, output: Output) -> Outcome {
    if waits {
        wait(client, |_| true).await?;
        let topics = client.topics().await?;
        throttle::clear(client, topics.iter().map(|topic| &*topic.name)).await?;
    }
    let rows = measure(client, client.reassignments().await?).await;
    output.show(&rows, || {
        if rows.is_empty() {
            return "No partition is moving.\n".to_owned();
        }
        let cells = rows.iter().map(|row| {
            [
                row.topic.clone(),
                row.partition.to_string(),
                list(&row.target),
                list(&row.adding),
                list(&row.removing),
                ByteSize(row.copied_bytes).to_string(),
                ByteSize(row.total_bytes).to_string(),
            ]
        });
        table(
            [
                "TOPIC",
                "PARTITION",
                "TARGET",
                "ADDING",
                "REMOVING",
                "COPIED",
                "OF",
            ],
            cells,
        )
    })
}
