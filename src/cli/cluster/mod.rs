//! `ringlane cluster`. Every command but `top` can do with Kafka's own APIs, so it works against Kafka too.

mod describe;
mod elect;
mod fault_tolerance;
mod layout;
mod progress;
mod reassign;
mod status;
mod throttle;
mod top;
pub mod wait;

use bytesize::ByteSize;
use clap::{Args, Subcommand, value_parser};
use ringlane_client::{Client, Election, TopicPartition};

use super::output::Output;
use super::{Outcome, values};

#[derive(Subcommand)]
pub enum Command {
    /// Show the cluster's id, its controller, its nodes, what each holds and what is wrong with it
    Describe,
    /// Show the busiest topics, partitions, users and client ids of the last ten seconds
    Top {
        /// How many of each
        #[arg(long, value_name = "N", default_value_t = 10, value_parser = value_parser!(u16).range(1..=1000))]
        limit: u16,
    },
    /// Wait until every node is healthy, so that the next may be stopped; gives up after --timeout, by default 10m
    Wait,
    /// Give leadership back to each partition's first replica
    Elect {
        #[command(flatten)]
        selection: Selection,
        /// Instead, let a replica that may lack records lead where none does; those records are lost
        #[arg(long)]
        unclean: bool,
    },
    /// Move the replicas of a topic or a partition to given nodes
    Reassign {
        #[command(flatten)]
        selection: Selection,
        /// The nodes to hold each partition, the preferred leader first; partitions of a whole topic take turns
        #[arg(
            long,
            value_name = "NODE,...",
            value_delimiter = ',',
            requires = "topic"
        )]
        #[arg(required_unless_present = "cancel", value_parser = value_parser!(i32).range(0..))]
        to: Vec<i32>,
        /// Stop the moves of the partition, the topic or the cluster, and keep the earlier replicas
        #[arg(long, conflicts_with_all = ["to", "throttle", "no_wait", "dry_run"])]
        cancel: bool,
        #[command(flatten)]
        options: ReassignOptions,
    },
    /// Show how far the moves of replicas have come
    Reassignments {
        /// Wait until nothing moves, then remove every throttle
        #[arg(long)]
        wait: bool,
    },
    /// Spread each topic's replicas and leaders over the live nodes and their racks, and even out their bytes
    Rebalance {
        /// First give this many replicas to the partitions that have fewer
        #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..))]
        replication_factor: Option<u16>,
        #[command(flatten)]
        options: ReassignOptions,
    },
    /// Move a node's replicas to others, and remove it from the cluster
    Retire {
        #[arg(value_parser = value_parser!(i32).range(0..))]
        node: i32,
        /// Drop the replicas that no other node can take
        #[arg(long)]
        shrink: bool,
        /// Go on even if the quorum, or a partition, would then not survive one failure
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        options: ReassignOptions,
    },
}

#[derive(Args)]
pub struct Selection {
    /// Only this topic
    #[arg(long, value_parser = values::name)]
    topic: Option<String>,
    /// Only this partition of it
    #[arg(long, requires = "topic")]
    partition: Option<i32>,
}

#[derive(Args)]
pub struct ReassignOptions {
    /// The most bytes a second that each node sends and takes in for the move, such as 50MiB
    #[arg(long, value_name = "RATE", value_parser = rate)]
    throttle: Option<u64>,
    /// Return once the move has started
    #[arg(long)]
    no_wait: bool,
    /// Show what would move, and change nothing
    #[arg(long)]
    dry_run: bool,
}

fn rate(text: &str) -> Result<u64, &'static str> {
    match text.trim_end_matches("/s").parse() {
        Ok(ByteSize(bytes)) if (1..=i64::MAX as u64).contains(&bytes) => Ok(bytes),
        _ => Err("expected bytes a second, more than zero, such as 50MiB"),
    }
}

impl Selection {
    async fn partitions(&self, client: &Client) -> Outcome<Vec<TopicPartition>> {
        let topics = match &self.topic {
            Some(name) => vec![client.topic(name).await?],
            None => client.topics().await?,
        };
        let mut partitions = Vec::new();
        for topic in topics {
            partitions.extend(topic.select(self.partition.as_slice())?);
        }
        Ok(partitions)
    }
}

pub async fn run(command: Command, client: &Client, output: Output) -> Outcome {
    match command {
        Command::Describe => describe::run(client, output).await,
        Command::Top { limit } => top::run(limit.into(), client, output).await,
        Command::Wait => unreachable!("it starts without a connection"),
        Command::Elect { selection, unclean } => {
            let election = if unclean {
                Election::Unclean
            } else {
                Election::Preferred
            };
            elect::run(election, &selection, client, output).await
        }
        Command::Reassign {
            selection,
            cancel: true,
            ..
        } => reassign::cancel(&selection, client, output).await,
        Command::Reassign {
            selection,
            to,
            options,
            ..
        } => reassign::reassign(&selection, &to, &options, client, output).await,
        Command::Reassignments { wait } => progress::run(wait, client, output).await,
        Command::Rebalance {
            replication_factor,
            options,
        } => {
            reassign::rebalance(
                replication_factor.unwrap_or(1).into(),
                &options,
                client,
                output,
            )
            .await
        }
        Command::Retire {
            node,
            shrink,
            force,
            options,
        } => reassign::retire(node, shrink, force, &options, client, output).await,
    }
}
