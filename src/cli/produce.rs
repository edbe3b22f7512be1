//! `ringlane produce`.

use std::io::IsTerminal;

use clap::{Args, ValueEnum};
use ringlane_client as client;
use ringlane_client::{Acks, Client, NewRecord, Producer, ProducerOptions};
use ringlane_common::security::acl::Operation;
use ringlane_protocol::batch::{Compression, Header};
use serde_json::json;

use super::output::{Output, count};
use super::record_format::{Format, InputRecord};
use super::{Outcome, input, values, warn};

const BATCH_BYTES: usize = 256 << 10;
/// Input is not read while this much waits to be sent.
const UNSENT_BYTES: usize = 8 << 20;

#[derive(Args)]
pub struct Arguments {
    #[arg(value_parser = values::name)]
    topic: String,
    /// The key of every record
    #[arg(short, long, conflicts_with = "key_separator")]
    key: Option<String>,
    /// Split each line into key and value where this first occurs; \t is a tab
    #[arg(short = 'K', long, value_name = "TEXT", value_parser = values::separator)]
    key_separator: Option<String>,
    /// A header for every record; may be repeated
    #[arg(short = 'H', long, value_name = "NAME=VALUE", value_parser = values::pair)]
    header: Vec<(String, String)>,
    /// Write to this partition [default: by the key's hash, as Java clients do]
    #[arg(short, long, value_name = "N")]
    partition: Option<i32>,
    /// What a line holds
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    input: Input,
    /// Who must have a record before it counts as written: 0, 1 or all
    #[arg(long, default_value = "all", allow_hyphen_values = true, value_parser = values::acks)]
    acks: Acks,
    /// none, gzip, snappy, lz4 or zstd
    #[arg(short = 'z', long, value_name = "CODEC", default_value = "none", value_parser = values::compression)]
    compression: Compression,
}

#[derive(Clone, Copy, ValueEnum)]
enum Input {
    /// The record's value
    Text,
    /// A whole record, as `consume --json` prints it
    Json,
}

pub async fn run(arguments: Arguments, client: &Client, output: Output) -> Outcome {
    let format = match (arguments.input, arguments.key_separator.clone()) {
        (Input::Text, key_separator) => Format::Text {
            key_separator,
            headers: false,
            escaped: false,
        },
        (Input::Json, None) => Format::Json,
        (Input::Json, Some(_)) => {
            return Err("--key-separator has no meaning with --input json".into());
        }
    };
    let topic = client.await_topic(&arguments.topic, true).await?;
    if let Some(index) = arguments.partition {
        topic.partition(index)?;
    }
    let batch_bytes = batch_limit(client, &topic.name)
        .await
        .unwrap_or(usize::MAX)
        .min(BATCH_BYTES);
    let options = ProducerOptions {
        acks: arguments.acks,
        compression: arguments.compression,
        batch_bytes,
    };
    let mut producer = Producer::open(client, topic, options).await?;
    if std::io::stdin().is_terminal() {
        warn("type one record to a line, and Ctrl-D to finish");
    }

    let mut written = 0;
    match copy(format, &arguments, &mut producer, &mut written).await {
        Ok(()) => output.show(
            &json!({ "topic": arguments.topic, "records": written }),
            String::new,
        ),
        Err(cause) => Err(format!("{cause}; {} acknowledged", count(written, "record")).into()),
    }
}

/// The topic's `max.message.bytes`, so that records that each fit are not rejected as a batch. `None` if the
/// user may not read the topic's settings, which does not prevent writing.
async fn batch_limit(client: &Client, topic: &str) -> Option<usize> {
    client
        .may_on_topic(Operation::DescribeConfigs, topic)
        .await
        .then_some(())?;
    let settings = client.topic_settings(topic).await.ok()?;
    settings
        .into_iter()
        .find(|setting| setting.name == "max.message.bytes")?
        .value?
        .parse()
        .ok()
}

/// Writes standard input to the end, or up to its first bad line.
async fn copy(
    format: Format,
    arguments: &Arguments,
    producer: &mut Producer,
    written: &mut usize,
) -> Outcome {
    let mut input = input::read_records(move |line| format.parse(line));
    let mut end_of_input = None;
    let mut acknowledged = Vec::new();
    while end_of_input.is_none() || producer.unacknowledged_records() > 0 {
        let mut progress = Ok(());
        tokio::select! {
            records = input.recv(), if end_of_input.is_none() && producer.unsent_bytes() < UNSENT_BYTES => {
                match records {
                    Some(Ok(records)) => push(&records, arguments, producer),
                    Some(Err(cause)) => end_of_input = Some(Err(cause)),
                    None => end_of_input = Some(Ok(())),
                }
            }
            outcome = producer.progress(&mut acknowledged) => progress = outcome,
        }
        *written += acknowledged
            .drain(..)
            .map(|batch| batch.records)
            .sum::<usize>();
        progress?;
    }
    end_of_input.unwrap_or(Ok(()))
}

fn push(records: &[InputRecord], arguments: &Arguments, producer: &mut Producer) {
    let now = client::timestamp_now();
    let mut headers = Vec::new();
    for record in records {
        let own = record
            .headers
            .iter()
            .map(|(name, value)| (name, value.as_deref()));
        let common = arguments
            .header
            .iter()
            .map(|(name, value)| (name, Some(value.as_bytes())));
        headers.clear();
        headers.extend(own.chain(common).map(|(name, value)| Header {
            key: name.as_bytes(),
            value,
        }));
        let record = NewRecord {
            timestamp: record.timestamp.unwrap_or(now),
            key: arguments
                .key
                .as_ref()
                .map(String::as_bytes)
                .or(record.key.as_deref()),
            value: record.value.as_deref(),
            headers: &headers,
        };
        producer.push(arguments.partition.map(|index| index as usize), record);
    }
}
