//! The `ringlane` binary: its commands, and its exit codes.

mod offline;
mod serve;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use ringlane_cli::{examples, output, warn};
use ringlane_runtime::host;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Parser)]
#[command(version, about, after_help = examples(&["serve", "topic create greetings", "consume greetings", "doctor"]))]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a broker
    #[command(after_help = examples(&["serve", "serve --data-dir /var/lib/ringlane --listen 0.0.0.0:9092 --cpus 2-5 --memory 4GiB", "serve --node-id 1 --voters 1@a:9192,2@b:9192,3@c:9192 --listen 0.0.0.0:9092"]))]
    Serve(ringlane_common::config::ServeFlags),
    #[command(flatten)]
    Client(ringlane_cli::Command),
    /// Verify a stopped node's data, without changing it
    #[command(after_help = examples(&["inspect --data-dir /var/lib/ringlane", "inspect --topic orders --partition 0 --batches"]))]
    Inspect(offline::Inspect),
    /// Give up a stopped node's damaged records, when no other node has a copy
    #[command(after_help = examples(&["repair --data-dir /var/lib/ringlane --dry-run"]))]
    Repair(offline::Repair),
    /// Print a shell's completions
    #[command(after_help = examples(&["completions bash > ~/.local/share/bash-completion/completions/ringlane"]))]
    Completions { shell: clap_complete::Shell },
}

fn main() -> ExitCode {
    // Before the first allocation: a broker's `--memory` is not known yet, and a small one has no room for huge pages.
    host::set_huge_pages(false);
    // A panic is a broken invariant. A broker with a dead shard must not look alive, and recovery starts from the disk.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if !ringlane_registry::is_panic_contained() {
            report(panic);
            std::process::abort();
        }
    }));
    let command = Arguments::parse().command;
    host::set_huge_pages(!matches!(command, Command::Serve(_)));
    let outcome = match command {
        Command::Serve(flags) => serve::run(flags),
        Command::Inspect(inspect) => inspect.run(),
        Command::Repair(repair) => repair.run(),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "ringlane", &mut script);
            output::write(&script)
        }
        Command::Client(command) => command.run(),
    };
    match outcome {
        Err(error) if !output::is_closed_pipe(&*error) => {
            warn(error);
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_has_examples_that_parse() {
        let root = Arguments::command();
        for command in root.get_subcommands().chain([&root]) {
            for line in command
                .get_after_help()
                .unwrap()
                .to_string()
                .lines()
                .skip(1)
            {
                let words = line
                    .split_whitespace()
                    .take_while(|word| !["<", ">"].contains(word));
                Arguments::try_parse_from(words)
                    .map(drop)
                    .unwrap_or_else(|error| panic!("{line}: {error}"));
            }
        }
    }
}
