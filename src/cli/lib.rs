//! The commands that need none of the broker's code, and the options that they share.

mod acl;
mod backup;
mod bench;
mod cluster;
mod config;
mod consume;
mod doctor;
mod group;
mod input;
mod mirror;
pub mod output;
mod printer;
mod produce;
pub mod record_format;
mod redrive;
mod registry;
mod schema;
mod security;
mod share_consume;
mod share_group;
mod topic;
mod transaction;
mod user;
mod values;

use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand};
use output::Output;
use ringlane_client::{Client, ClientConfig};
use tokio::signal::unix::{Signal, SignalKind, signal};

/// A command's result. An error's text is the one line that the user sees.
type Failure = Box<dyn std::error::Error + Send + Sync>;
pub type Outcome<T = ()> = Result<T, Failure>;

const DEFAULT_BOOTSTRAP: &str = "127.0.0.1:9092";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Subcommand)]
pub enum Command {
    /// Create, inspect, change and delete topics
    #[command(after_help = examples(&["topic create orders --partitions 6 --set retention.ms=86400000", "topic describe orders", "topic trim orders --before 7d"]))]
    Topic(Nested<topic::Command>),
    /// Inspect, configure, reset and delete consumer groups and queues
    #[command(after_help = examples(&["group describe billing", "group reset billing --to start --topic orders", "group alter senders --set share.ordering=key"]))]
    Group(Nested<group::Command>),
    /// List transactions, and find and abort those that hold readers back
    #[command(after_help = examples(&["transaction list"]))]
    Transaction(Nested<transaction::Command>),
    /// Inspect the cluster, elect leaders, move replicas and retire nodes
    #[command(after_help = examples(&["cluster describe", "cluster top", "cluster wait --timeout 1h", "cluster rebalance --throttle 50MiB"]))]
    Cluster(Nested<cluster::Command>),
    /// Describe and check the backup in the object store
    #[command(after_help = examples(&["backup describe", "backup verify", "backup verify --object-store s3://backups/orders-cluster"]))]
    Backup(Nested<backup::Command>),
    /// Copy another cluster's topics at the same offsets, and take over from it
    #[command(after_help = examples(&["mirror create old --source kafka-1:9092,kafka-2:9092", "mirror describe old", "mirror promote old"]))]
    Mirror(Nested<mirror::Command>),
    /// Register, read, check and delete schemas
    #[command(after_help = examples(&["schema register orders-value order.avsc", "schema check orders-value order.avsc", "schema get orders-value", "schema list"]))]
    Schema(Nested<schema::Command>),
    /// Create, change and delete the users that log in with SASL
    #[command(after_help = examples(&["user create shop < shop.password", "user list"]))]
    User(Nested<user::Command>),
    /// Say who may do what
    #[command(after_help = examples(&["acl allow --principal shop --operation read,write --topic orders", "acl list --principal shop"]))]
    Acl(Nested<acl::Command>),
    /// Write each line of standard input to a topic as one record
    #[command(after_help = examples(&["produce orders < lines.txt", "produce orders --key-separator : --compression zstd < keyed.txt"]))]
    Produce(Plain<produce::Arguments>),
    /// Print the records of topics, one to a line
    #[command(after_help = examples(&["consume orders --from -10 --until-end", "consume orders --group billing --json"]))]
    Consume(Plain<consume::Arguments>),
    /// Measure a broker's throughput and latency, and check every record
    #[command(after_help = examples(&["bench --duration 30s --warmup 5s", "bench --sweep 10000,50000,100000 --html report.html"]))]
    Bench(Plain<bench::Arguments>),
    /// Convert a Kafka broker's settings
    #[command(subcommand, after_help = examples(&["config convert server.properties > ringlane.toml"]))]
    Config(config::Command),
    /// Check this host, and say what to change
    #[command(after_help = examples(&["doctor --data-dir /var/lib/ringlane"]))]
    Doctor(DataDirOptions),
}

impl Command {
    pub fn run(self) -> Outcome {
        match self {
            Command::Config(command) => config::run(command),
            Command::Doctor(options) => doctor::run(options),
            Command::Topic(Nested { command, client }) => client.run(command, topic::run),
            Command::Group(Nested { command, client }) => client.run(command, group::run),
            Command::Transaction(Nested { command, client }) => {
                client.run(command, transaction::run)
            }
            Command::Cluster(Nested {
                command: cluster::Command::Wait,
                client,
            }) => {
                let limit = client.timeout.unwrap_or(cluster::wait::DEFAULT_LIMIT);
                let timeout = cluster::wait::ANSWER_TIMEOUT;
                ClientOptions {
                    timeout: Some(timeout),
                    ..client
                }
                .run_unconnected(async |config, output| {
                    cluster::wait::run(config, limit, output).await
                })
            }
            Command::Cluster(Nested { command, client }) => client.run(command, cluster::run),
            Command::Backup(Nested { command, client }) if command.names_store() => {
                backup::run_on_store(command, Output { json: client.json })
            }
            Command::Backup(Nested { command, client }) => client.run(command, backup::run),
            Command::Mirror(Nested { command, client }) => {
                let timeout = client.timeout.or(Some(mirror::DEFAULT_TIMEOUT));
                ClientOptions { timeout, ..client }.run(command, mirror::run)
            }
            Command::Schema(Nested { command, client }) => client.run(command, schema::run),
            Command::User(Nested { command, client }) => client.run(command, user::run),
            Command::Acl(Nested { command, client }) => client.run(command, acl::run),
            Command::Produce(Plain { arguments, client }) => client.run(arguments, produce::run),
            Command::Consume(Plain { arguments, client }) => client.run(arguments, consume::run),
            Command::Bench(Plain { arguments, client }) => client.run(arguments, bench::run),
        }
    }
}

pub fn examples(lines: &[&str]) -> String {
    format!("Examples:\n  ringlane {}", lines.join("\n  ringlane "))
}

#[derive(Args)]
pub struct DataDirOptions {
    /// The node's data directory
    #[arg(long, value_name = "DIR", env = "RINGLANE_DATA_DIR", default_value = ringlane_common::config::DEFAULT_DATA_DIR)]
    pub data_dir: PathBuf,
    /// Print JSON, for scripts
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Nested<C: Subcommand> {
    #[command(subcommand)]
    command: C,
    #[command(flatten)]
    client: ClientOptions,
}

#[derive(Args)]
pub struct Plain<A: Args> {
    #[command(flatten)]
    arguments: A,
    #[command(flatten)]
    client: ClientOptions,
}

#[derive(Args)]
#[command(next_help_heading = "Common options")]
struct ClientOptions {
    /// Brokers to start from, separated by commas [default: 127.0.0.1:9092]
    #[arg(
        long,
        global = true,
        value_name = "HOST:PORT",
        env = "RINGLANE_BOOTSTRAP"
    )]
    #[arg(value_delimiter = ',', value_parser = values::address)]
    bootstrap: Vec<String>,
    /// How long to wait for an answer, and to keep trying when a broker goes away [default: 30s]
    #[arg(long, global = true, value_name = "DURATION", value_parser = values::positive_duration)]
    timeout: Option<Duration>,
    /// Print JSON, for scripts
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    security: security::SecurityOptions,
}

/// Writes one line to standard error, where a failure could not be reported.
pub fn warn(message: impl ToString) {
    let _ = writeln!(
        std::io::stderr(),
        "ringlane: {}",
        output::printable(message.to_string().as_bytes())
    );
}

impl ClientOptions {
    fn run<A>(
        self,
        arguments: A,
        command: impl AsyncFnOnce(A, &Client, Output) -> Outcome,
    ) -> Outcome {
        self.run_unconnected(async |config, output| {
            let is_anonymous = config.is_anonymous();
            let client = Client::connect(config).await.map_err(|error| match error {
                ringlane_client::Error::Connect { .. }
                | ringlane_client::Error::TimedOut { .. } => {
                    format!("{error}; start a broker there, or name one with --bootstrap")
                }
                ringlane_client::Error::Disconnected { .. } if is_anonymous => {
                    format!("{error}; if its listener has SASL, log in with --user or a token. The broker's log says why it closed")
                }
                _ => error.to_string(),
            })?;
            command(arguments, &client, output).await
        })
    }

    fn run_unconnected(
        self,
        command: impl AsyncFnOnce(ClientConfig, Output) -> Outcome,
    ) -> Outcome {
        let timeout = self.timeout.unwrap_or(DEFAULT_TIMEOUT);
        let (security, in_file) = self.security.load()?;
        let bootstrap = [self.bootstrap, in_file]
            .into_iter()
            .find(|it| !it.is_empty());
        let config = ClientConfig::new(
            bootstrap.unwrap_or(vec![DEFAULT_BOOTSTRAP.into()]),
            timeout,
            security,
        );
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let output = Output { json: self.json };
        let outcome = tokio::task::LocalSet::new().block_on(&runtime, command(config, output));
        // A thread may be blocked on standard input or output.
        runtime.shutdown_background();
        outcome
    }
}

/// SIGINT and SIGTERM, for a command that has something to finish first.
struct Interrupts(Signal, Signal);

impl Interrupts {
    fn catch() -> Outcome<Self> {
        Ok(Self(
            signal(SignalKind::interrupt())?,
            signal(SignalKind::terminate())?,
        ))
    }

    async fn next(&mut self) {
        tokio::select! {
            _ = self.0.recv() => {}
            _ = self.1.recv() => {}
        }
    }
}
