//! `ringlane bench`: its flags and its report. The load generator itself is under `bench/`.

use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use clap::{Args, value_parser};
use ringlane_bench as bench;
use ringlane_bench::{Length, Percentiles, Report, STAMP_BYTES, Workload};
use ringlane_client::{Acks, Client, Topic};

use super::output::{Output, count, fields, optional, table};
use super::{Interrupts, Outcome, values, warn};

const MAX_BYTES: u64 = 64 << 20;
const MAX_CLIENTS: i64 = 10_000;
const MAX_GROUPS: i64 = 100;
const MAX_RATE: u64 = 1_000_000_000;
/// Fits the 48 bits that a record's stamp has for its number.
const MAX_RECORDS: u64 = 1 << 47;

#[derive(Args)]
pub struct Arguments {
    /// The topic to create or reuse [default: a new one, deleted afterwards]
    #[arg(long, value_parser = values::name)]
    topic: Option<String>,
    /// The topic's partitions [default: 8, or as the topic has]
    #[arg(long, value_name = "N", value_parser = value_parser!(i32).range(1..))]
    partitions: Option<i32>,
    /// Threads that share the producers and consumers [default: one for each CPU]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// Producers, each with its own connections
    #[arg(long, value_name = "N", default_value = "1", value_parser = value_parser!(u16).range(1..=MAX_CLIENTS))]
    producers: u16,
    /// Consumers, which share the partitions; with 0 nothing is read back
    #[arg(long, value_name = "N", default_value = "1", value_parser = value_parser!(u16).range(0..=MAX_CLIENTS))]
    consumers: u16,
    /// Groups of that many consumers, each of which reads every record
    #[arg(long, value_name = "N", default_value = "1", value_parser = value_parser!(u16).range(1..=MAX_GROUPS))]
    groups: u16,
    /// Read what earlier runs left in the topic while writing, and stop once it has been read
    #[arg(long, requires = "topic", conflicts_with_all = ["groups", "warmup", "sweep", "transaction_size"])]
    drain: bool,
    /// The size of each record's value, at least 16
    #[arg(long, value_name = "BYTES", default_value = "1024", value_parser = |text: &str| size(text, STAMP_BYTES as u64))]
    record_size: usize,
    /// Begin each value with this schema's id, for a topic that validates ids
    #[arg(long, value_name = "N")]
    schema_id: Option<u32>,
    /// The largest batch; at or under the record size, each record is a batch
    #[arg(long, value_name = "BYTES", default_value = "131072", value_parser = |text: &str| size(text, 0))]
    batch_size: usize,
    /// Give each record one of N keys at random; 0 for none
    #[arg(long, value_name = "N", default_value = "0")]
    keys: u64,
    /// 0, 1 or all; with all, producers are idempotent
    #[arg(long, default_value = "all", allow_hyphen_values = true, value_parser = values::acks)]
    acks: Acks,
    /// Commit every N records as a transaction, and read only committed ones
    #[arg(long, value_name = "N", conflicts_with = "acks", value_parser = value_parser!(u16).range(1..))]
    transaction_size: Option<u16>,
    /// Records per second from all producers together [default: as many as the broker takes]
    #[arg(long, value_name = "PER_S", value_parser = value_parser!(u64).range(1..=MAX_RATE))]
    rate: Option<u64>,
    /// Run once at each of these rates; --json then prints a list
    #[arg(
        long,
        value_name = "PER_S,...",
        conflicts_with = "rate",
        value_delimiter = ','
    )]
    #[arg(value_parser = value_parser!(u64).range(1..=MAX_RATE))]
    sweep: Vec<u64>,
    /// Measure this many records, from all producers together
    #[arg(long, value_name = "N", conflicts_with = "duration", value_parser = value_parser!(u64).range(1..=MAX_RECORDS))]
    records: Option<u64>,
    /// Measure for this long
    #[arg(long, default_value = "10s", value_parser = values::positive_duration)]
    duration: Duration,
    /// First write for this long without measuring
    #[arg(long, value_name = "DURATION", default_value = "0s", value_parser = values::duration)]
    warmup: Duration,
    /// Write a report with plots, as one page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Write the latencies as an HdrHistogram log
    #[arg(long, value_name = "FILE")]
    histograms: Option<PathBuf>,
}

fn size(text: &str, least: u64) -> Result<usize, String> {
    let ByteSize(bytes) = text
        .parse()
        .map_err(|_| "expected a size, such as 1024 or 16KiB")?;
    if (least..=MAX_BYTES).contains(&bytes) {
        Ok(bytes as usize)
    } else {
        Err(format!("expected {least} bytes to {} MiB", MAX_BYTES >> 20))
    }
}

pub async fn run(arguments: Arguments, client: &Client, output: Output) -> Outcome {
    let workload = Workload {
        topic: arguments.topic,
        partitions: arguments.partitions,
        threads: match arguments.threads {
            Some(threads) => threads.into(),
            None => std::thread::available_parallelism()?.get(),
        },
        producers: arguments.producers.into(),
        consumers: arguments.consumers.into(),
        groups: arguments.groups.into(),
        drains: arguments.drain,
        record_bytes: arguments.record_size.max(
            STAMP_BYTES
                + arguments
                    .schema_id
                    .map_or(0, |_| ringlane_bench::SCHEMA_PREFIX_BYTES),
        ),
        schema_id: arguments.schema_id,
        batch_bytes: arguments.batch_size,
        keys: Some(arguments.keys).filter(|keys| *keys > 0),
        acks: arguments.acks,
        transaction_size: arguments.transaction_size.map(usize::from),
        rate: arguments.rate,
        length: arguments
            .records
            .map_or(Length::Duration(arguments.duration), Length::Records),
        warmup: arguments.warmup,
    };
    if workload.drains && workload.consumers == 0 {
        return Err("--drain needs at least one consumer".into());
    }
    // The output files are created first, so that a bad path does not waste a whole run.
    let page = arguments.html.map(Destination::create).transpose()?;
    let log = arguments.histograms.map(Destination::create).transpose()?;
    let topic = bench::prepare_topic(client, &workload).await?;
    let mut interrupts = Interrupts::catch()?;
    let outcome = sweep(client, &topic, &workload, &arguments.sweep, &mut interrupts).await;
    if workload.topic.is_none() {
        let deleted = tokio::select! {
            deleted = client.delete_topic(&topic.name) => deleted.map_err(|error| error.to_string()),
            () = interrupts.next() => Err("interrupted".to_owned()),
        };
        if let Err(cause) = deleted {
            warn(format!("topic {:?} is left behind: {cause}", topic.name));
        }
    }
    let reports = outcome?;
    let with_heading = |(rate, report)| format!("At {rate} records/s:\n{}", to_text(report));
    let text = || {
        arguments
            .sweep
            .iter()
            .zip(&reports)
            .map(with_heading)
            .collect::<Vec<_>>()
            .join("\n")
    };
    match arguments.sweep.is_empty() {
        true => output.show(&reports[0], || to_text(&reports[0]))?,
        false => output.show(&reports, text)?,
    }
    if let Some(page) = page {
        page.fill(bench::html_page(&workload, &reports).as_bytes())?;
    }
    if let Some(log) = log {
        log.fill(&bench::histogram_log(&reports))?;
    }
    let lost = reports.iter().filter_map(|report| report.lost).sum();
    let duplicated =
        |it: &Report| it.duplicated + it.backlog.as_ref().map_or(0, |it| it.duplicated);
    match (lost, reports.iter().map(duplicated).sum::<u64>()) {
        (0, 0) => Ok(()),
        (lost, duplicated) => {
            Err(format!("{} lost and {duplicated} duplicated", count(lost, "record")).into())
        }
    }
}

/// One run, or one for each rate. An interrupt makes the current run the last.
async fn sweep(
    client: &Client,
    topic: &Topic,
    workload: &Workload,
    rates: &[u64],
    interrupts: &mut Interrupts,
) -> Result<Vec<Report>, bench::Error> {
    let rates = match rates {
        [] => vec![workload.rate],
        rates => rates.iter().copied().map(Some).collect(),
    };
    let (mut reports, mut is_last) = (Vec::new(), false);
    for rate in rates {
        let workload = Workload {
            rate,
            ..workload.clone()
        };
        let interrupt = async || {
            interrupts.next().await;
            is_last = true;
        };
        reports.push(bench::run(client, topic, &workload, interrupt).await?);
        if is_last {
            break;
        }
    }
    Ok(reports)
}

struct Destination(PathBuf);

impl Destination {
    fn create(path: PathBuf) -> Outcome<Self> {
        let destination = Self(path);
        destination.fill(&[]).map(|()| destination)
    }

    fn fill(&self, bytes: &[u8]) -> Outcome {
        std::fs::write(&self.0, bytes)
            .map_err(|error| format!("cannot write {}: {error}", self.0.display()).into())
    }
}

fn to_text(report: &Report) -> String {
    let summary = fields([
        (
            "Sent",
            format!(
                "{} in {:.2} s",
                count(report.sent, "record"),
                report.seconds
            ),
        ),
        (
            "Throughput",
            format!(
                "{:.0} records/s, {:.1} MB/s",
                report.records_per_s,
                report.bytes_per_s / 1e6
            ),
        ),
        ("Received", report.received.to_string()),
        ("Lost", optional(report.lost)),
        ("Duplicated", report.duplicated.to_string()),
        ("Own CPU", format!("{:.2} s", report.cpu_seconds)),
    ]);
    let row = |name: &str,
               Percentiles {
                   p50,
                   p90,
                   p99,
                   p999,
                   max,
               }| {
        let [p50, p90, p99, p999, max] =
            [p50, p90, p99, p999, max].map(|us| format!("{:.3}", us as f64 / 1e3));
        [name.to_owned(), p50, p90, p99, p999, max]
    };
    let end_to_end = report
        .end_to_end_latency_us
        .map(|latency| row("end to end", latency));
    let visible = report
        .commit_to_visible_us
        .map(|latency| row("commit to visible", latency));
    let rows = std::iter::once(row("produce", report.produce_latency_us))
        .chain(end_to_end)
        .chain(visible);
    let drained = report.backlog.as_ref().map(|backlog| {
        let (records, speed) = (count(backlog.records, "record"), backlog.bytes_per_s / 1e6);
        format!(
            "Drained {records} in {:.2} s, at {speed:.1} MB/s\n",
            backlog.seconds
        )
    });
    format!(
        "{summary}{}\n{}",
        drained.unwrap_or_default(),
        table(["LATENCY (ms)", "P50", "P90", "P99", "P99.9", "MAX"], rows)
    )
}
