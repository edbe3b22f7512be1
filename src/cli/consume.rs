//! `ringlane consume`: where to start and stop, and the life of a group's member.
//!
//! In a group, an offset is committed only once the records before it have been written out.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::io::IsTerminal;
use std::time::Duration;

use clap::Args;
use ringlane_client::{Client, Member, Offsets, Position};
use tokio::sync::watch;

use super::output::Output;
use super::printer::{Printer, StopReason};
use super::record_format::Format;
use super::registry::Decoder;
use super::share_consume::{Acknowledge, Worker};
use super::{Interrupts, Outcome, values, warn};

/// Partitions tend to be assigned soon after a change, so heartbeats start at this interval and slow down.
const MIN_HEARTBEAT_INTERVAL: Duration = Duration::from_millis(50);
/// How long an interrupted member has to commit and leave.
pub(super) const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Args)]
pub struct Arguments {
    #[arg(required = true, value_name = "TOPIC", value_parser = values::name)]
    topics: Vec<String>,
    #[arg(long, value_name = "POSITION", default_value = "start", allow_hyphen_values = true, value_parser = values::position)]
    #[arg(help = format!("Where to start, unless the group has an offset: {}", values::POSITION_HELP))]
    from: Position,
    /// Share the partitions with this consumer group, and commit what is printed
    #[arg(short, long, value_parser = values::name)]
    group: Option<String>,
    /// Take records as jobs of this share group, and acknowledge each once it is printed
    #[arg(short, long, value_name = "GROUP", value_parser = values::name, conflicts_with_all = ["group", "partition"])]
    share_group: Option<String>,
    /// What a share group is told of each record [default: accept]
    #[arg(long, value_name = "OUTCOME", requires = "share_group")]
    acknowledge: Option<Acknowledge>,
    /// Only these partitions
    #[arg(
        short,
        long,
        value_name = "N",
        value_delimiter = ',',
        conflicts_with = "group"
    )]
    partition: Vec<i32>,
    /// Stop after this many records
    #[arg(short = 'n', long, value_name = "N")]
    max_records: Option<u64>,
    /// Stop at the present end of each partition, instead of waiting for more
    #[arg(short = 'e', long)]
    until_end: bool,
    /// Print each key, then this, before the value; \t is a tab
    #[arg(short = 'K', long, value_name = "TEXT", value_parser = values::separator, conflicts_with = "json")]
    key_separator: Option<String>,
    /// Start each line with the headers, as NAME=VALUE,NAME=VALUE and a tab
    #[arg(long, conflicts_with = "json")]
    headers: bool,
    /// Print the bytes of keys and values that have a schema, and not their JSON
    #[arg(long)]
    raw: bool,
}

pub async fn run(arguments: Arguments, client: &Client, output: Output) -> Outcome {
    let (mut topics, mut partitions) = (Vec::new(), Vec::new());
    for name in BTreeSet::from_iter(&arguments.topics) {
        let topic = client.topic(name).await?;
        partitions.extend(topic.select(&arguments.partition)?);
        topics.push(topic);
    }
    let starts = client.offsets_in_log(&partitions, arguments.from).await?;
    let mut ends = None;
    if arguments.until_end {
        ends = Some(client.offsets(&partitions, Position::End).await?);
    }
    let format = if output.json {
        Format::Json
    } else {
        let escaped = std::io::stdout().is_terminal();
        Format::Text {
            key_separator: arguments.key_separator,
            headers: arguments.headers,
            escaped,
        }
    };
    let decoder = Decoder::new(client, !arguments.raw).await?;
    if let Some(group) = arguments.share_group {
        let worker = Worker {
            client,
            group,
            format,
            decoder,
            acknowledge: arguments.acknowledge.unwrap_or(Acknowledge::Accept),
            ends,
            records_left: arguments.max_records.unwrap_or(u64::MAX),
        };
        return worker.run(topics, starts).await;
    }
    let printer = Printer::new(client, format, decoder, ends, arguments.max_records);
    let Some(group) = arguments.group else {
        return printer.print(starts).await.map(drop);
    };

    let mut interrupts = Interrupts::catch()?;
    let interrupted = Cell::new(false);
    let mut consumer = GroupConsumer {
        member: Member::new(client, &group, topics),
        printer: &printer,
        starts,
        committed: Offsets::new(),
        interrupted: &interrupted,
    };
    let shutdown_deadline = async {
        interrupts.next().await;
        interrupted.set(true);
        printer.stop();
        let _ = tokio::time::timeout(SHUTDOWN_TIMEOUT, interrupts.next()).await;
    };
    tokio::select! {
        outcome = consumer.run() => outcome,
        () = shutdown_deadline => Err("interrupted before the last offsets were committed".into()),
    }
}

struct GroupConsumer<'a> {
    member: Member,
    printer: &'a Printer,
    /// Where to start in the partitions for which the group has no committed offset.
    starts: Offsets,
    committed: Offsets,
    interrupted: &'a Cell<bool>,
}

impl GroupConsumer<'_> {
    async fn run(&mut self) -> Outcome {
        self.member.heartbeat().await?;
        let outcome = loop {
            match self.read_assignment().await {
                Ok(true) => {}
                outcome => break outcome,
            }
        };
        let left = self.member.leave().await;
        outcome?;
        Ok(left?)
    }

    /// Prints from the present assignment, and returns whether another follows it.
    async fn read_assignment(&mut self) -> Outcome<bool> {
        self.committed = self.member.committed().await?;
        if self.interrupted.get() {
            return Ok(false);
        }
        let starts = self.member.assignment().iter().map(|partition| {
            let start = self.committed.get(partition).or(self.starts.get(partition));
            (partition.clone(), start.copied().unwrap_or(0))
        });
        let printer = self.printer;
        let printing = printer.print(starts.collect());
        let (report, ended) = watch::channel(None);
        // Neither side is cancelled: a write or a heartbeat cut short would leave its effect unknown.
        let (printed, reassigned) = tokio::join!(
            async {
                let outcome = printing.await;
                report.send_replace(Some(*outcome.as_ref().unwrap_or(&StopReason::Stopped)));
                outcome
            },
            async {
                let outcome = self.stay_in_group(ended).await;
                printer.stop();
                outcome
            },
        );
        let reassigned = reassigned?;
        self.commit().await?;
        Ok(printed? != StopReason::LimitReached && reassigned)
    }

    /// Commits and heartbeats until the assignment changes (`true`) or the work is done.
    async fn stay_in_group(
        &mut self,
        mut ended: watch::Receiver<Option<StopReason>>,
    ) -> Outcome<bool> {
        let assignment = self.member.assignment().clone();
        let mut pause = MIN_HEARTBEAT_INTERVAL;
        loop {
            let _ = tokio::time::timeout(pause, ended.changed()).await;
            let stop_reason = *ended.borrow();
            match stop_reason {
                _ if self.interrupted.get() => return Ok(false),
                Some(StopReason::LimitReached | StopReason::Stopped) => return Ok(false),
                Some(StopReason::AtEnd) if self.member.is_reconciled().await? => return Ok(false),
                Some(StopReason::AtEnd) | None => {}
            }
            self.commit().await?;
            self.member.heartbeat().await?;
            if *self.member.assignment() != assignment {
                return Ok(true);
            }
            let slowest = if stop_reason.is_some() {
                4 * MIN_HEARTBEAT_INTERVAL
            } else {
                self.member.interval()
            };
            pause = (pause * 2).min(slowest).max(MIN_HEARTBEAT_INTERVAL);
        }
    }

    async fn commit(&mut self) -> Outcome {
        let mut offsets = self.printer.printed();
        offsets.retain(|partition, offset| self.committed.get(partition) != Some(offset));
        if offsets.is_empty() {
            return Ok(());
        }
        if self.member.commit(&offsets).await? {
            self.committed.extend(offsets);
        } else {
            warn("the group moved on before a commit, so some records may be printed twice");
        }
        Ok(())
    }
}
