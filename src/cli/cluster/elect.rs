//! `ringlane cluster elect`.

use ringlane_client::{Client, Election};
use serde::Serialize;

use super::Selection;
use crate::Outcome;
use crate::output::{Output, count, table};

#[derive(Serialize)]
struct Row<'a> {
    topic: &'a str,
    partition: i32,
    error: Option<String>,
}

pub async fn run(
    election: Election,
    selection: &Selection,
    client: &Client,
    output: Output,
) -> Outcome {
    let partitions = selection.partitions(client).await?;
    let outcomes = client.elect(election, &partitions).await?;
    let rows: Vec<_> = outcomes
        .iter()
        .map(|(partition, outcome)| Row {
            topic: &partition.topic,
            partition: partition.partition,
            error: outcome.as_ref().err().map(ToString::to_string),
        })
        .collect();
    output.show(&rows, || {
        if rows.is_empty() {
            return "No partition needs an election.\n".to_owned();
        }
        let cells = rows.iter().map(|row| {
            let result = if row.error.is_some() {
                "failed"
            } else {
                "elected"
            };
            [
                row.topic.to_owned(),
                row.partition.to_string(),
                result.to_owned(),
            ]
        });
        table(["TOPIC", "PARTITION", "RESULT"], cells)
    })?;
    let errors: Vec<_> = rows.into_iter().filter_map(|row| row.error).collect();
    match errors.first() {
        Some(first) => Err(format!("{} failed: {first}", count(errors.len(), "election")).into()),
        None => Ok(()),
    }
}
