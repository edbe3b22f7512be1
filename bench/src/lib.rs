//! The load generator behind `ringlane bench`. It speaks plain Kafka protocol.
//!
//! This file owns a run from its topic to its report.

mod alarm;
mod backlog;
mod crew;
mod export;
mod page;
mod payload;
mod reader;
mod run;
mod schedule;
mod seen;
mod tally;
mod transactor;
mod writer;

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use hdrhistogram::Histogram;
use indicatif::ProgressBar;
use rustix::time::{ClockId, clock_gettime};
use serde::Serialize;

pub use export::histogram_log;
pub use page::html_page;
pub use payload::STAMP_BYTES;
pub use tally::Percentiles;

use backlog::Drained;
use crew::Crews;
use ringlane_client as client;
use ringlane_client::{Acks, Client, NewTopic, Position, Topic, TopicPartition};
use ringlane_protocol::ErrorCode;
use run::{Ledger, Run};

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
    /// In each group.
    pub consumers: usize,
    /// Each reads every record.
    pub groups: usize,
    /// Consumers start at the topic's start, and the run ends when they have read what it held.
    pub drains: bool,
    pub record_bytes: usize,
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

/// What only consumers can tell is `None` in a run without them.
#[derive(Debug, Serialize)]
pub struct Report {
    pub topic: String,
    pub partitions: usize,
    pub rate: Option<u64>,
    pub sent: u64,
    /// By all groups together.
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
    pub backlog: Option<Drained>,
    pub cpu_seconds: f64,
    /// Those that have any value, by name, in microseconds.
    #[serde(skip)]
    pub histograms: Vec<(&'static str, Histogram<u64>)>,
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
    let mut crews = Crews::start(client.contact(), &run).await?;

    let cpu_at_start = Cell::new(cpu_seconds());
    let finish = async {
        crews.all_done().await?;
        tokio::select! {
            outcome = await_readers(client, &partitions, &run) => outcome,
            failure = crews.failure() => failure,
        }
    };
    let interruptions = async {
        interrupt().await;
        run.cut_short();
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
        let (at_end, has_all, last_news_us) = {
            let Ledger {
                tally, positions, ..
            } = &*run.ledger();
            let has_all = tally.received == tally.sent * positions.len() as u64;
            (
                positions.iter().all(is_at_end),
                has_all,
                tally.consume.last_us.max(written_at_us),
            )
        };
        let patience = if at_end {
            READABLE_WITHIN
        } else {
            client.timeout()
        };
        if at_end && has_all || Duration::from_micros(run.now_us() - last_news_us) > patience {
            return Ok(());
        }
        tokio::time::sleep(DRAIN_CHECK_INTERVAL).await;
    }
}

/// Draws on standard error, if that is a terminal, for ever.
async fn show_progress(bar: &ProgressBar, run: &Run, phase: &str) {
    loop {
        let (sent, received, rate) = {
            let tally = &run.ledger().tally;
            (
                tally.sent,
                tally.received,
                tally.records_per_second(&tally.produce),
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
    let Ledger {
        tally,
        backlog,
        positions,
    } = &*run.ledger();
    let was_read = run.workload.consumers > 0;
    let records_per_s = tally.records_per_second(&tally.produce);
    Report {
        topic: topic.name.clone(),
        partitions: topic.partitions.len(),
        rate: run.workload.rate,
        sent: tally.sent,
        received: tally.received,
        lost: was_read.then(|| tally.sent * positions.len() as u64 - tally.received),
        duplicated: tally.duplicated,
        seconds: tally.seconds(&tally.produce),
        records_per_s,
        bytes_per_s: records_per_s * run.workload.record_bytes as f64,
        consumed_records_per_s: was_read.then(|| tally.records_per_second(&tally.consume)),
        produce_latency_us: tally.produce.percentiles(),
        end_to_end_latency_us: was_read.then(|| tally.consume.percentiles()),
        transactions_per_s: run
            .workload
            .transaction_size
            .map(|size| records_per_s / size as f64),
        commit_to_visible_us: (was_read && run.workload.transaction_size.is_some())
            .then(|| tally.visibility.percentiles()),
        backlog: backlog
            .as_ref()
            .map(|it| it.report(run.workload.record_bytes)),
        cpu_seconds,
        histograms: [
            ("produce", &tally.produce),
            ("end_to_end", &tally.consume),
            ("commit_to_visible", &tally.visibility),
        ]
        .into_iter()
        .filter(|(_, flow)| !flow.latency_us.is_empty())
        .map(|(name, flow)| (name, flow.latency_us.clone()))
        .collect(),
    }
}
