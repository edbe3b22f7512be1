//! The load generator behind `ringlane bench`. It speaks plain Kafka protocol.
//!
//! This file owns a run from its topic to its report.

mod backlog;
mod export;
mod html;
mod payload;
mod reader;
mod run;
mod schedule;
mod seen;
mod stats;
mod timer;
mod transactional_writer;
mod workers;
mod writer;

use std::cell::Cell;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use backlog::DrainReport;
pub use export::histogram_log;
use hdrhistogram::Histogram;
pub use html::html_page;
use indicatif::ProgressBar;
pub use payload::{SCHEMA_PREFIX_BYTES, STAMP_BYTES};
use ringlane_client as client;
use ringlane_client::{Acks, Client, NewTopic, Position, Topic, TopicPartition};
use ringlane_protocol::ErrorCode;
use run::{Run, RunState};
use rustix::time::{ClockId, clock_gettime};
use serde::Serialize;
pub use stats::Percentiles;
use workers::Workers;

const DEFAULT_PARTITIONS: i32 = 8;
/// Kafka's default `max.message.bytes`, rounded down.
const USUAL_BATCH_LIMIT: usize = 1 << 20;
/// More than the batch's header, the record's framing and its key.
const BATCH_OVERHEAD_BYTES: usize = 128;
/// How long an acknowledged record may take to become readable before it counts as lost.
const READABLE_WITHIN: Duration = Duration::from_secs(5);
const DRAIN_CHECK_INTERVAL: Duration = Duration::from_millis(20);
const PROGRESS_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Clone, Debug)]
pub struct Workload {
    /// `None` for a topic of the run's own, which is deleted afterwards.
    pub topic: Option<String>,
    pub partitions: Option<i32>,
    pub threads: usize,
    pub producers: usize,
    /// The number of consumers in each group.
    pub consumers: usize,
    /// The number of consumer groups, each of which reads every record.
    pub groups: usize,
    /// Consumers start at the topic's start, and the run ends when they have read what it held.
    pub drains: bool,
    pub record_bytes: usize,
    pub schema_id: Option<u32>,
    pub batch_bytes: usize,
    pub keys: Option<u64>,
    pub acks: Acks,
    /// Records in each transaction.
    pub transaction_size: Option<usize>,
    pub rate: Option<u64>,
    pub length: Length,
    pub warmup: Duration,
}

#[derive(Clone, Copy, Debug)]
pub enum Length {
    Records(u64),
    Duration(Duration),
}

/// The results of a run. Figures that need consumers are `None` in a run without them.
#[derive(Debug, Serialize)]
pub struct Report {
    pub topic: String,
    pub partitions: usize,
    pub rate: Option<u64>,
    pub sent: u64,
    /// Records received by all groups together.
    pub received: u64,
    pub lost: Option<u64>,
    pub duplicated: u64,
    pub seconds: f64,
    pub records_per_s: f64,
    pub bytes_per_s: f64,
    pub consumed_records_per_s: Option<f64>,
    pub produce_latency_us: Percentiles,
    pub end_to_end_latency_us: Option<Percentiles>,
    pub transactions_per_s: Option<f64>,
    pub commit_to_visible_us: Option<Percentiles>,
    pub backlog: Option<DrainReport>,
    pub cpu_seconds: f64,
    /// The latency histograms that are not empty, in microseconds.
    #[serde(skip)]
    histograms: Vec<(LatencyKind, Histogram<u64>)>,
}

#[derive(Clone, Copy, Debug)]
enum LatencyKind {
    Produce,
    EndToEnd,
    CommitToVisible,
}

/// The tag in an HdrHistogram log.
impl fmt::Display for LatencyKind {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::Produce => "produce",
            Self::EndToEnd => "end_to_end",
            Self::CommitToVisible => "commit_to_visible",
        })
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Client(#[from] client::Error),
    #[error("topic {topic:?} already exists with {has} partitions, not {wanted}")]
    PartitionCount {
        topic: String,
        has: usize,
        wanted: i32,
    },
    #[error("the record at offset {offset} in {partition} is not as it was written")]
    Altered {
        partition: TopicPartition,
        offset: i64,
    },
    #[error("cannot set a timer: {0}")]
    Timer(std::io::Error),
    #[error("cannot start a thread: {0}")]
    Thread(std::io::Error),
    #[error("interrupted")]
    Interrupted,
}

/// Finds or creates the topic of a run.
pub async fn prepare_topic(client: &Client, workload: &Workload) -> Result<Topic, Error> {
    let name = workload
        .topic
        .clone()
        .unwrap_or_else(|| format!("bench-{:08x}", fastrand::u32(..)));
    let largest_batch = workload
        .batch_bytes
        .max(workload.record_bytes + BATCH_OVERHEAD_BYTES);
    let limit = (largest_batch > USUAL_BATCH_LIMIT)
        .then(|| ("max.message.bytes".to_owned(), largest_batch.to_string()));
    let new_topic = NewTopic {
        name: &name,
        partitions: Some(workload.partitions.unwrap_or(DEFAULT_PARTITIONS)),
        replication_factor: None,
        settings: limit.as_slice(),
    };
    match client.create_topic(&new_topic, false).await {
        Err(error) if error.code() != Some(ErrorCode::TOPIC_ALREADY_EXISTS) => {
            return Err(error.into());
        }
        _ => {}
    }
    let topic = client.await_topic(&name, false).await?;
    match workload.partitions {
        Some(wanted) if wanted as usize != topic.partitions.len() => Err(Error::PartitionCount {
            topic: name,
            has: topic.partitions.len(),
            wanted,
        }),
        _ => Ok(topic),
    }
}

/// Runs the workload. The first `interrupt` ends the writing early, and the
/// second abandons the run.
pub async fn run(
    client: &Client,
    topic: &Topic,
    workload: &Workload,
    mut interrupt: impl AsyncFnMut(),
) -> Result<Report, Error> {
    let partitions = topic.select(&[])?;
    let ends = client.offsets(&partitions, Position::End).await?;
    let starts = match workload.drains {
        true => client.offsets(&partitions, Position::Start).await?,
        false => ends.clone(),
    };
    let run = Arc::new(Run::new(workload, topic, starts, ends));
    let mut workers = Workers::start(client.config(), &run).await?;

    let cpu_at_start = Cell::new(cpu_seconds());
    let finish = async {
        workers.all_done().await?;
        tokio::select! {
            outcome = await_readers(client, &partitions, &run) => outcome,
            failure = workers.failure() => failure,
        }
    };
    let interruptions = async {
        interrupt().await;
        run.stop_writing();
        interrupt().await;
    };
    let progress = ProgressBar::new_spinner();
    let watch = async {
        let warmup = tokio::time::timeout(
            workload.warmup,
            show_progress(&progress, &run, "warming up"),
        );
        let _ = warmup.await;
        cpu_at_start.set(cpu_seconds());
        show_progress(&progress, &run, "measuring").await;
    };
    let outcome = tokio::select! {
        outcome = finish => outcome,
        () = interruptions => Err(Error::Interrupted),
        () = watch => unreachable!("progress is shown until the run ends"),
    };
    progress.finish_and_clear();
    outcome.map(|()| report(topic, &run, cpu_seconds() - cpu_at_start.get()))
}

/// Waits until the consumers have read every record and the log to its end, where duplicates
/// would be, or until no more of this run's records arrive.
async fn await_readers(
    client: &Client,
    partitions: &[TopicPartition],
    run: &Run,
) -> Result<(), Error> {
    if run.workload.consumers == 0 {
        return Ok(());
    }
    let written_at_us = run.now_us();
    let ends = client.offsets(partitions, Position::End).await?;
    loop {
        let is_at_end =
            |positions: &Vec<i64>| ends.values().zip(positions).all(|(end, at)| at >= end);
        let (at_end, has_all, last_arrival_us) = {
            let RunState {
                stats, positions, ..
            } = &*run.state();
            let has_all = stats.received == stats.sent * positions.len() as u64;
            (
                positions.iter().all(is_at_end),
                has_all,
                stats.consume.last_us.max(written_at_us),
            )
        };
        let idle_timeout = if at_end {
            READABLE_WITHIN
        } else {
            client.timeout()
        };
        if at_end && has_all || Duration::from_micros(run.now_us() - last_arrival_us) > idle_timeout
        {
            return Ok(());
        }
        tokio::time::sleep(DRAIN_CHECK_INTERVAL).await;
    }
}

/// Draws on standard error, if that is a terminal, for ever.
async fn show_progress(bar: &ProgressBar, run: &Run, phase: &str) {
    loop {
        let (sent, received, rate) = {
            let stats = &run.state().stats;
            (
                stats.sent,
                stats.received,
                stats.records_per_second(&stats.produce),
            )
        };
        let seconds = run.now_us() / 1_000_000;
        bar.set_message(format!(
            "{seconds} s, {phase}: {sent} sent, {received} received, {rate:.0} records/s"
        ));
        bar.tick();
        tokio::time::sleep(PROGRESS_INTERVAL).await;
    }
}

fn cpu_seconds() -> f64 {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

fn report(topic: &Topic, run: &Run, cpu_seconds: f64) -> Report {
    let RunState {
        stats,
        backlog,
        positions,
    } = &*run.state();
    let was_read = run.workload.consumers > 0;
    let records_per_s = stats.records_per_second(&stats.produce);
    Report {
        topic: topic.name.clone(),
        partitions: topic.partitions.len(),
        rate: run.workload.rate,
        sent: stats.sent,
        received: stats.received,
        lost: was_read.then(|| stats.sent * positions.len() as u64 - stats.received),
        duplicated: stats.duplicated,
        seconds: stats.seconds(&stats.produce),
        records_per_s,
        bytes_per_s: records_per_s * run.workload.record_bytes as f64,
        consumed_records_per_s: was_read.then(|| stats.records_per_second(&stats.consume)),
        produce_latency_us: stats.produce.percentiles(),
        end_to_end_latency_us: was_read.then(|| stats.consume.percentiles()),
        transactions_per_s: run
            .workload
            .transaction_size
            .map(|size| records_per_s / size as f64),
        commit_to_visible_us: (was_read && run.workload.transaction_size.is_some())
            .then(|| stats.visibility.percentiles()),
        backlog: backlog
            .as_ref()
            .map(|it| it.report(run.workload.record_bytes)),
        cpu_seconds,
        histograms: [
            (LatencyKind::Produce, &stats.produce),
            (LatencyKind::EndToEnd, &stats.consume),
            (LatencyKind::CommitToVisible, &stats.visibility),
        ]
        .into_iter()
        .filter(|(_, events)| !events.latency_us.is_empty())
        .map(|(kind, events)| (kind, events.latency_us.clone()))
        .collect(),
    }
}
