//! `ringlane transaction`.

use std::collections::BTreeMap;

use clap::Subcommand;
use ringlane_client::{Client, Position, timestamp_now};
use serde::Serialize;
use serde_json::json;

use super::output::{Output, optional, table};
use super::{Outcome, values};

#[derive(Subcommand)]
pub enum Command {
    /// List the transactional ids and their states
    List,
    /// Show the open transactions that hold back readers of committed records
    Blocking {
        /// Only in these topics [default: all]
        #[arg(value_name = "TOPIC", value_parser = values::name)]
        topics: Vec<String>,
    },
    /// Abort an id's open transaction, and fence its producer
    Abort {
        #[arg(value_name = "TRANSACTIONAL_ID", value_parser = values::name)]
        id: String,
    },
}

pub async fn run(command: Command, client: &Client, output: Output) -> Outcome {
    match command {
        Command::List => list(client, output).await,
        Command::Blocking { topics } => blocking(&topics, client, output).await,
        Command::Abort { id } => abort(&id, client, output).await,
    }
}

#[derive(Serialize)]
struct Listed {
    transactional_id: String,
    producer_id: i64,
    state: String,
}

async fn list(client: &Client, output: Output) -> Outcome {
    let listed = client
        .transactions(&[])
        .await?
        .into_iter()
        .map(|it| Listed {
            transactional_id: it.transactional_id,
            producer_id: it.producer_id,
            state: it.transaction_state,
        });
    let listed: Vec<_> = listed.collect();
    output.show(&listed, || {
        let row = |it: &Listed| {
            [
                it.transactional_id.clone(),
                it.producer_id.to_string(),
                it.state.clone(),
            ]
        };
        table(
            ["TRANSACTIONAL ID", "PRODUCER", "STATE"],
            listed.iter().map(row),
        )
    })
}

/// An open transaction in one partition. The optional fields come from the coordinator, and are `None` if
/// none knows the producer.
#[derive(Serialize)]
struct OpenTransaction {
    topic: String,
    partition: i32,
    first_offset: i64,
    offsets_held_back: i64,
    producer_id: i64,
    transactional_id: Option<String>,
    state: Option<String>,
    open_ms: Option<i64>,
    timeout_ms: Option<i32>,
}

async fn blocking(names: &[String], client: &Client, output: Output) -> Outcome {
    let mut topics = if names.is_empty() {
        client.topics().await?
    } else {
        Vec::new()
    };
    for name in names {
        topics.push(client.topic(name).await?);
    }
    let mut partitions: Vec<_> = topics
        .iter()
        .flat_map(|topic| topic.led_partitions())
        .collect();
    partitions.sort();
    partitions.dedup();
    let open = client.open_transactions(&partitions).await?;
    partitions.retain(|partition| open.binary_search_by_key(&partition, |(at, _)| at).is_ok());
    let ends = client.offsets(&partitions, Position::End).await?;
    let mut states = BTreeMap::new();
    if !open.is_empty() {
        let producer_ids: Vec<_> = open.iter().map(|(_, it)| it.producer_id).collect();
        for listed in client.transactions(&producer_ids).await? {
            states.insert(
                listed.producer_id,
                client.transaction(&listed.transactional_id).await?,
            );
        }
    }
    let blockers = open.into_iter().map(|(at, producer)| {
        let state = states.get(&producer.producer_id);
        let started_ms = state
            .map(|it| it.transaction_start_time_ms)
            .filter(|ms| *ms >= 0);
        OpenTransaction {
            first_offset: producer.current_txn_start_offset,
            offsets_held_back: (ends[&at] - producer.current_txn_start_offset).max(0),
            topic: at.topic,
            partition: at.partition,
            producer_id: producer.producer_id,
            transactional_id: state.map(|it| it.transactional_id.clone()),
            state: state.map(|it| it.transaction_state.clone()),
            open_ms: started_ms.map(|ms| (timestamp_now() - ms).max(0)),
            timeout_ms: state.map(|it| it.transaction_timeout_ms),
        }
    });
    let blockers: Vec<_> = blockers.collect();
    output.show(&blockers, || {
        let seconds = |ms: i64| format!("{:.1} s", ms as f64 / 1e3);
        let row = |it: &OpenTransaction| {
            [
                it.topic.clone(),
                it.partition.to_string(),
                it.first_offset.to_string(),
                it.offsets_held_back.to_string(),
                it.producer_id.to_string(),
                optional(it.transactional_id.as_ref()),
                optional(it.state.as_ref()),
                optional(it.open_ms.map(seconds)),
                optional(it.timeout_ms.map(|ms| seconds(ms.into()))),
            ]
        };
        let heading = [
            "TOPIC",
            "PARTITION",
            "FROM",
            "HELD BACK",
            "PRODUCER",
            "TRANSACTIONAL ID",
            "STATE",
            "OPEN FOR",
            "TIMEOUT",
        ];
        match blockers.is_empty() {
            true => "No transaction holds readers back.\n".into(),
            false => table(heading, blockers.iter().map(row)),
        }
    })
}

async fn abort(id: &str, client: &Client, output: Output) -> Outcome {
    let found = client.transaction(id).await?;
    if found.transaction_state != "Ongoing" {
        return Err(format!(
            "transactional id {id:?} has no open transaction: it is {}",
            found.transaction_state
        )
        .into());
    }
    client
        .init_transactions(id, Some(found.transaction_timeout_ms))
        .await?;
    output.show(&json!({ "fenced": id }), || {
        format!("Fenced the producer of {id:?}. What it had not committed is aborted.\n")
    })
}
