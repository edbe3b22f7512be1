//! The command line: its commands, the options that the client commands share, and exit codes.

mod acl;
mod bench;
mod cluster;
mod consume;
mod group;
mod input;
mod output;
mod printer;
mod produce;
mod queue;
mod record_format;
mod redrive;
mod security;
mod serve;
mod share_consume;
mod topic;
mod transaction;
mod user;
mod values;

use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::client::Client;
use output::Output;

/// A command's result. An error's text is the one line that the user sees.
type Outcome<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

#[derive(Parser)]
#[command(version, about)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a broker
    Serve(crate::config::ServeFlags),
    /// Create, inspect, change and delete topics
    Topic(Nested<topic::Command>),
    /// Inspect, configure, reset and delete consumer groups and queues
    Group(Nested<group::Command>),
    /// List transactions, and find and abort those that hold readers back
    Transaction(Nested<transaction::Command>),
    /// Inspect the cluster, elect leaders, move replicas and retire nodes
    Cluster(Nested<cluster::Command>),
    /// Create, change and delete the users that log in with SASL
    User(Nested<user::Command>),
    /// Say who may do what
    Acl(Nested<acl::Command>),
    /// Write each line of standard input to a topic as one record
    Produce(Plain<produce::Arguments>),
    /// Print the records of topics, one to a line
    Consume(Plain<consume::Arguments>),
    /// Measure a broker's throughput and latency, and check every record
    Bench(Plain<bench::Arguments>),
}

#[derive(Args)]
struct Nested<C: Subcommand> {
    #[command(subcommand)]
    command: C,
    #[command(flatten)]
    client: ClientOptions,
}

#[derive(Args)]
struct Plain<A: Args> {
    #[command(flatten)]
    arguments: A,
    #[command(flatten)]
    client: ClientOptions,
}

#[derive(Args)]
#[command(next_help_heading = "Common options")]
struct ClientOptions {
    /// Brokers to start from, separated by commas
    #[arg(
        long,
        global = true,
        value_name = "HOST:PORT",
        default_value = "127.0.0.1:9092"
    )]
    #[arg(value_delimiter = ',', value_parser = values::address)]
    bootstrap: Vec<String>,
    /// How long to wait for an answer, and to keep trying when a broker goes away
    #[arg(long, global = true, value_name = "DURATION", default_value = "30s", value_parser = values::positive_duration)]
    timeout: Duration,
    /// Print JSON, for scripts
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    security: security::SecurityOptions,
}

pub fn run() -> ExitCode {
    let outcome = match Arguments::parse().command {
        Command::Serve(flags) => serve::run(flags),
        Command::Topic(Nested { command, client }) => client.run(command, topic::run),
        Command::Group(Nested { command, client }) => client.run(command, group::run),
        Command::Transaction(Nested { command, client }) => client.run(command, transaction::run),
        Command::Cluster(Nested { command, client }) => client.run(command, cluster::run),
        Command::User(Nested { command, client }) => client.run(command, user::run),
        Command::Acl(Nested { command, client }) => client.run(command, acl::run),
        Command::Produce(Plain { arguments, client }) => client.run(arguments, produce::run),
        Command::Consume(Plain { arguments, client }) => client.run(arguments, consume::run),
        Command::Bench(Plain { arguments, client }) => client.run(arguments, bench::run),
    };
    match outcome {
        Err(error) if !output::is_closed_pipe(&*error) => {
            warn(error);
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

/// Writes one line to standard error, where a failure could not be reported.
fn warn(message: impl ToString) {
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
        let security = self.security.load()?;
        let is_anonymous = security.login.is_none();
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let outcome = tokio::task::LocalSet::new().block_on(&runtime, async {
            let client = Client::connect(self.bootstrap, self.timeout, security)
                .await
                .map_err(|error| match error {
                    crate::client::Error::Connect { .. } => {
                        format!("{error}; start a broker there, or name one with --bootstrap")
                    }
                    crate::client::Error::Disconnected { .. } if is_anonymous => {
                        format!("{error}; if its listener has SASL, log in with --user")
                    }
                    _ => error.to_string(),
                })?;
            command(arguments, &client, Output { json: self.json }).await
        });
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
