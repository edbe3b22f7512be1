//! `ringlane inspect` and `ringlane repair`.

use std::io::BufRead;
use std::path::PathBuf;
use std::sync::mpsc;

use bytesize::ByteSize;
use clap::{Args, value_parser};
use indicatif::{ProgressBar, ProgressStyle};
use ringlane_broker::offline::{
    Damage, InspectReport, RefoundPlan, RefoundedPartition, RepairPlan, StoppedNode,
};
use ringlane_cli::output::{self, Output, count, list, printable, table};
use ringlane_cli::record_format::Format;
use ringlane_cli::{DataDirOptions, Outcome};
use ringlane_client::TopicPartition;
use ringlane_protocol::batch::Batch;
use ringlane_protocol::{NodeId, Offset};
use ringlane_runtime::start_thread;
use serde_json::json;

#[derive(Args)]
pub struct Inspect {
    #[command(flatten)]
    options: DataDirOptions,
    /// Check only this topic
    #[arg(long)]
    topic: Option<String>,
    /// Check only this partition of it
    #[arg(long, value_name = "N", requires = "topic")]
    partition: Option<i32>,
    /// Print each intact batch's header, as a line of JSON, in place of the summary
    #[arg(long)]
    batches: bool,
    /// Print each intact record, as `consume --json` does, in place of the summary
    #[arg(long)]
    records: bool,
}

#[derive(Args)]
pub struct Repair {
    #[command(flatten)]
    options: DataDirOptions,
    /// Show what would be lost, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Do not ask
    #[arg(long, short, conflicts_with = "dry_run")]
    yes: bool,
    /// The other nodes' copies are gone: repair what would be left to them, too
    #[arg(long)]
    no_peers: bool,
    /// Most voters have lost their disks: make this node the only voter, for the others to join again
    #[arg(long, conflicts_with = "no_peers")]
    refound: bool,
    /// With --refound: other voters that still have their data, and are to come back with it
    #[arg(
        long,
        value_name = "NODE,...",
        value_delimiter = ',',
        requires = "refound"
    )]
    #[arg(value_parser = value_parser!(i32).range(0..))]
    intact: Vec<i32>,
}

fn on_executor(
    path: PathBuf,
    work: impl AsyncFnOnce(StoppedNode) -> Outcome + Send + 'static,
) -> Outcome {
    let (finish, finished) = mpsc::channel();
    start_thread("offline".into(), None, move || async move {
        let _ = finish.send(async { work(StoppedNode::open(&path).await?).await }.await);
        std::future::pending::<()>().await;
    })?;
    finished.recv()?
}

/// Draws on standard error, if that is a terminal.
async fn with_progress<T>(doing: &'static str, work: impl AsyncFnOnce(&ProgressBar) -> T) -> T {
    let style =
        ProgressStyle::with_template("{msg} {wide_bar} {bytes} of {total_bytes}, {bytes_per_sec}");
    let bar = ProgressBar::new(0)
        .with_style(style.expect("the template is valid"))
        .with_message(doing);
    let outcome = work(&bar).await;
    bar.finish_and_clear();
    outcome
}

fn offsets(first: Offset, next: Offset) -> String {
    match next - first {
        1 => format!("offset {first}"),
        _ => format!("offsets {first} to {}", next - 1),
    }
}

fn node_list(nodes: &[NodeId]) -> String {
    list(&NodeId::to_raw_list(nodes))
}

fn describe(damage: &Damage) -> String {
    let place = match (
        &damage.topic,
        damage.partition,
        damage.offset,
        damage.next_offset,
    ) {
        (Some(topic), Some(partition), Some(first), Some(next)) => {
            format!(
                "topic {topic}, partition {partition}, {}",
                offsets(first, next)
            )
        }
        _ => damage.shard.map_or("the node's metadata".into(), |shard| {
            format!("shard {shard}")
        }),
    };
    printable(
        format!(
            "Damaged: {}: {place}: {}",
            damage.file.display(),
            damage.problem
        )
        .as_bytes(),
    ) + "\n"
}

impl Inspect {
    pub fn run(self) -> Outcome {
        on_executor(self.options.data_dir.clone(), async move |stopped| {
            if let Some(topic) = self
                .topic
                .as_ref()
                .filter(|topic| !stopped.has_topic(topic))
            {
                return Err(format!("there is no topic {topic:?}").into());
            }
            if let Some((topic, partition)) = self.topic.as_ref().zip(self.partition)
                && !stopped.has_replica(topic, partition)
            {
                return Err(format!("this node has no partition {partition} of {topic:?}").into());
            }
            let wanted = |topic: &str, partition| {
                self.topic.as_ref().is_none_or(|it| it == topic)
                    && self.partition.is_none_or(|it| it == partition)
            };
            let print = |topic: &str, partition, batch: &Batch| self.print(topic, partition, batch);
            let report = with_progress("Checking", async |bar| {
                stopped.inspect(wanted, bar, print).await
            })
            .await?;
            if self.batches || self.records {
                report
                    .damage
                    .iter()
                    .for_each(|damage| eprint!("{}", describe(damage)));
            } else {
                Output {
                    json: self.options.json,
                }
                .show(&report, || summary(&report))?;
            }
            match report.damage.len() {
                0 => Ok(()),
                places => Err(format!(
                    "damage in {}; `ringlane repair --dry-run` shows what can be done",
                    count(places, "place")
                )
                .into()),
            }
        })
    }

    fn print(&self, topic: &str, partition: i32, batch: &Batch) -> Outcome {
        let (header, mut text) = (&batch.header, Vec::new());
        if self.batches {
            let line = json!({
                "topic": topic,
                "partition": partition,
                "base_offset": header.base_offset,
                "last_offset": header.last_offset(),
                "records": header.record_count,
                "bytes": header.size,
                "compression": header.compression()?.name(),
                "max_timestamp": header.max_timestamp,
                "leader_epoch": header.leader_epoch,
                "producer_id": header.producer_id,
                "producer_epoch": header.producer_epoch,
                "base_sequence": header.base_sequence,
                "transactional": header.is_transactional(),
                "control": header.is_control(),
            });
            text = format!("{line}\n").into();
        }
        if self.records && !header.is_control() {
            let (place, mut records) = (TopicPartition::new(topic, partition), batch.records()?);
            while let Some(record) = records.next_record()? {
                Format::Json.print(&place, &record, [None, None], &mut text)?;
            }
        }
        if text.is_empty() {
            Ok(())
        } else {
            output::write(&text)
        }
    }
}

fn summary(
    InspectReport {
        partitions,
        damage,
        shards_in_doubt,
        ..
    }: &InspectReport,
) -> String {
    let rows = partitions.iter().map(|it| {
        [
            it.topic.clone(),
            it.partition.to_string(),
            it.start_offset.to_string(),
            it.end_offset.to_string(),
            it.records.to_string(),
            ByteSize(it.bytes).to_string(),
        ]
    });
    let mut conclusion = match damage.is_empty() {
        true => format!("No damage in {}.\n", count(partitions.len(), "partition")),
        false => damage.iter().map(describe).collect(),
    };
    for shard in shards_in_doubt {
        conclusion += &format!(
            "Shard {shard} was cut off while it wrote, so damage to its last commit would pass for a write that was never acknowledged.\n"
        );
    }
    table(
        [
            "TOPIC",
            "PARTITION",
            "START",
            "END",
            "INTACT RECORDS",
            "SIZE",
        ],
        rows,
    ) + "\n"
        + &conclusion
}

impl Repair {
    pub fn run(self) -> Outcome {
        on_executor(self.options.data_dir.clone(), async move |mut stopped| {
            if self.refound {
                return self.refound(&stopped).await;
            }
            stopped.has_peers = !self.no_peers;
            let make_plan = async |bar: &ProgressBar| {
                let report = stopped.inspect(|_, _| true, bar, |_, _, _| Ok(())).await?;
                stopped.plan(report, bar).await
            };
            let plan = with_progress("Checking", make_plan).await?;
            Output {
                json: self.options.json,
            }
            .show(&plan, || explain(&plan))?;
            if plan.to_repair.is_empty() || self.dry_run {
                return Ok(());
            }
            self.confirm(match plan.losses.is_empty() {
                true => "Repair that?",
                false => "Give those records up?",
            })?;
            let aside =
                with_progress("Repairing", async |bar| stopped.repair(&plan, bar).await).await?;
            eprintln!(
                "Repaired. The damaged files are kept in {}.",
                printable(aside.as_os_str().as_encoded_bytes())
            );
            Ok(())
        })
    }

    async fn refound(&self, stopped: &StoppedNode) -> Outcome {
        let intact = self.intact.iter().copied().map(NodeId).collect();
        let plan = stopped.plan_refounding(&intact).await?;
        let json = self.options.json;
        Output { json }.show(&plan, || explain_refounding(&plan))?;
        if self.dry_run {
            return Ok(());
        }
        self.confirm("Give that up, and refound the cluster on this node?")?;
        let aside = stopped.refound(&plan).await?;
        eprintln!(
            "Refounded. Start this node with its usual flags, and then the others. The earlier metadata log is kept in {}.",
            printable(aside.as_os_str().as_encoded_bytes())
        );
        Ok(())
    }

    fn confirm(&self, question: &str) -> Outcome {
        if self.yes {
            return Ok(());
        }
        eprint!("{question} [y/N] ");
        let answer = std::io::stdin().lock().lines().next().transpose()?;
        match answer.unwrap_or_default().trim().to_lowercase().as_str() {
            "y" | "yes" => Ok(()),
            _ => Err("nothing was changed; --yes repairs without asking".into()),
        }
    }
}

fn explain_refounding(plan: &RefoundPlan) -> String {
    let at_risk = |refounded: &RefoundedPartition| {
        let which = match refounded.end_offset {
            Some(end) if refounded.kept_on.is_empty() => {
                return format!(
                    "all, up to offset {end}: it is here, but not in this node's metadata"
                );
            }
            _ if refounded.kept_on.is_empty() => return "all: no replica is left".to_owned(),
            Some(end) => format!("any from offset {end} on"),
            None => "any that those nodes lack".to_owned(),
        };
        match refounded.was_in_sync {
            true => format!("{which} (last known to be in sync)"),
            false => format!("{which} (was OUT OF SYNC)"),
        }
    };
    let rows = plan.partitions.iter().map(|it| {
        let partition = it.partition.to_string();
        [
            it.topic.clone(),
            partition,
            node_list(&it.kept_on),
            at_risk(it),
        ]
    });
    let heads = ["TOPIC", "PARTITION", "KEPT ON", "RECORDS THAT MAY BE LOST"];
    let mut text = table(heads, rows);
    text += &format!(
        "\nNode {} would be the only voter. Its metadata ends at term {}, index {}.\n\
        Any later change is lost: settings, users, ACLs, and topics with their records on every node.\n",
        plan.node, plan.metadata_term, plan.metadata_index
    );
    for (nodes, heading) in [
        (
            &plan.lost_nodes,
            "Shut out until they start with empty directories",
        ),
        (&plan.kept_nodes, "To come back with their data"),
    ] {
        if !nodes.is_empty() {
            text += &format!("{heading}: node(s) {}.\n", node_list(nodes));
        }
    }
    text
}

fn explain(
    RepairPlan {
        losses,
        transactions,
        left_to_peers,
        to_repair,
        ..
    }: &RepairPlan,
) -> String {
    let mut text: String = left_to_peers.iter().map(describe).collect();
    if !left_to_peers.is_empty() {
        text += "Another node has a replica of that, which was not checked. Start this one, and it refills itself if that is intact.\nIf the log then says that no replica has it, or that node is gone, add --no-peers.\n\n";
    }
    if to_repair.is_empty() {
        return text + "There is nothing to repair.\n";
    }
    let rows = losses.iter().map(|it| {
        let lost = it.next_offset.map_or_else(
            || format!("any from offset {} on", it.offset),
            |next| offsets(it.offset, next),
        );
        [it.topic.clone(), it.partition.to_string(), lost]
    });
    text.extend(to_repair.iter().map(describe));
    if losses.is_empty() {
        return text + "\nNo records would be lost.\n";
    }
    text = text + "\n" + &table(["TOPIC", "PARTITION", "RECORDS THAT WOULD BE LOST"], rows);
    if transactions.is_empty() {
        return text;
    }
    let rows = transactions.iter().map(|it| {
        [
            it.topic.clone(),
            it.partition.to_string(),
            it.producer_id.to_string(),
            offsets(it.first_offset, it.last_offset + 1),
            it.outcome.name().to_owned(),
        ]
    });
    let heads = [
        "TOPIC",
        "PARTITION",
        "PRODUCER",
        "RECORDS AMONG",
        "WOULD BE",
    ];
    text + "\nThese transactions may have lost their markers:\n" + &table(heads, rows)
}
