//! `ringlane produce`.

use std::io::IsTerminal;

use clap::{Args, ValueEnum};
use ringlane_client as client;
use ringlane_client::{Acks, Client, NewRecord, Producer, ProducerOptions};
use ringlane_common::security::acl::Operation;
use ringlane_protocol::batch::{Compression, Header};
use ringlane_registry::wire::Part;
use serde_json::json;

use super::output::{Output, count};
use super::record_format::{Format, InputRecord};
use super::registry::{Decoder, Encoder, framed};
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
    /// Take each value as JSON, and encode it with the latest schema of this subject [default: TOPIC-value]
    #[arg(long, value_name = "SUBJECT", num_args = 0..=1, require_equals = true)]
    value_schema: Option<Option<String>>,
    /// The same for each key [default: TOPIC-key]
    #[arg(long, value_name = "SUBJECT", num_args = 0..=1, require_equals = true)]
    key_schema: Option<Option<String>>,
    /// Which message of a Protobuf schema the values are [default: the first]
    #[arg(long, value_name = "NAME", requires = "value_schema")]
    message: Option<String>,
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
    let mut encoders = [None, None];
    for (part, subject, message) in [
        (Part::Key, &arguments.key_schema, None),
        (
            Part::Value,
            &arguments.value_schema,
            arguments.message.clone(),
        ),
    ] {
        if let Some(subject) = subject {
            let subject = subject
                .clone()
                .unwrap_or_else(|| part.subject(&arguments.topic));
            encoders[part as usize] = Some(Encoder::new(client, &subject, message).await?);
        }
    }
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

    let (decoder, mut written) = (
        Decoder::new(client, matches!(format, Format::Json)).await?,
        0,
    );
    match copy(
        format,
        encoders,
        &decoder,
        &arguments,
        &mut producer,
        &mut written,
    )
    .await
    {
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
    encoders: [Option<Encoder>; 2],
    decoder: &Decoder,
    arguments: &Arguments,
    producer: &mut Producer,
    written: &mut usize,
) -> Outcome {
    let common_key = arguments.key.clone();
    let mut input = input::read_records(move |line| {
        let is_skipped = encoders[Part::Value as usize].is_some() && line.trim_ascii().is_empty();
        let record = if is_skipped {
            None
        } else {
            format.parse(line)?
        };
        record
            .map(|it| finished(it, common_key.as_deref(), &encoders))
            .transpose()
    });
    let mut end_of_input = None;
    let mut acknowledged = Vec::new();
    while end_of_input.is_none() || producer.unacknowledged_records() > 0 {
        let mut progress = Ok(());
        tokio::select! {
            records = input.recv(), if end_of_input.is_none() && producer.unsent_bytes() < UNSENT_BYTES => {
                match records {
                    Some(Ok(mut records)) => {
                        end_of_input = cut_at_edit(&mut records, decoder).await.err().map(Err);
                        push(&records, arguments, producer);
                    }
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

/// Leaves the records before the first whose JSON has been edited in vain.
async fn cut_at_edit(records: &mut Vec<InputRecord>, decoder: &Decoder) -> Outcome {
    for place in 0..records.len() {
        decoder
            .check_unedited(&records[place])
            .await
            .inspect_err(|_| records.truncate(place))?;
    }
    Ok(())
}

/// Gives the record its `--key`, and encodes its parts that have a schema.
fn finished(
    mut record: InputRecord,
    common_key: Option<&str>,
    encoders: &[Option<Encoder>; 2],
) -> Outcome<InputRecord> {
    if let Some(key) = common_key {
        (record.key, record.json[Part::Key as usize]) = (Some(key.into()), None);
    }
    for (part, bytes) in [
        (Part::Key, &mut record.key),
        (Part::Value, &mut record.value),
    ] {
        let (name, json) = (
            part.name(),
            record.json[part as usize]
                .as_ref()
                .map(|it| it.get().as_bytes()),
        );
        match (&encoders[part as usize], json.or(bytes.as_deref())) {
            (Some(encoder), Some(json)) => {
                let original = bytes
                    .as_deref()
                    .and_then(|it| framed(part, it, &record.headers));
                *bytes = Some(
                    encoder
                        .encode(json, original)
                        .map_err(|it| format!("its {name} {it}"))?,
                );
                // A header would name the schema in place of the new prefix.
                record
                    .headers
                    .retain(|it| it.0 != format!("__{name}_schema_id"));
                record.json[part as usize] = None;
            }
            (None, Some(_)) if bytes.is_none() => {
                return Err(format!("its {name}_json needs --{name}-schema").into());
            }
            _ => {}
        }
    }
    Ok(record)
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
            key: record.key.as_deref(),
            value: record.value.as_deref(),
            headers: &headers,
        };
        producer.push(arguments.partition.map(|index| index as usize), record);
    }
}
