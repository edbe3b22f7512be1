//! `ringlane serve`.

use std::io::{IsTerminal, stderr};
use std::sync::mpsc;

use ringlane_broker::node;
use ringlane_cli::{Outcome, output, warn};
use ringlane_common::config::ServeFlags;
use ringlane_runtime::{inbox, ring_features, start_thread_with};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use tracing::level_filters::LevelFilter;

pub fn run(flags: ServeFlags) -> Outcome {
    let mut signals = Signals::new([SIGTERM, SIGINT])?;
    let (is_check, (startup, problems)) = (flags.check, flags.resolve());
    let mut problems: Vec<String> = problems.iter().map(ToString::to_string).collect();
    if is_check {
        problems.extend(node::check(&startup));
        startup
            .warnings
            .iter()
            .for_each(|it| warn(format!("warning: {it}")));
    }
    if let Some(last) = problems.pop() {
        problems.iter().for_each(warn);
        return Err(last.into());
    } else if is_check {
        return output::write(b"No problem was found.\n");
    }
    start_logging()?;
    startup
        .warnings
        .iter()
        .for_each(|warning| tracing::warn!("{warning}"));

    let (stop, stops) = inbox();
    std::thread::spawn(move || signals.forever().for_each(|_| stop.send(())));
    let (finish, finished) = mpsc::channel();
    start_thread_with(
        startup.ring_features,
        "listener".into(),
        None,
        move || async move {
            tracing::info!(features = ?ring_features(), "using io_uring");
            let _ = finish.send(node::run(startup, stops).await);
            std::future::pending::<()>().await;
        },
    )?;
    finished.recv()?
}

fn start_logging() -> Outcome {
    use tracing_subscriber::prelude::*;

    let levels = match std::env::var("RUST_LOG") {
        Ok(levels) if !levels.is_empty() => levels
            .parse()
            .map_err(|error| format!("RUST_LOG: {error}"))?,
        _ => tracing_subscriber::filter::Targets::new()
            .with_default(LevelFilter::INFO)
            // It logs each retry. The broker logs when the store begins and ceases to fail.
            .with_target("object_store", LevelFilter::WARN),
    };
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(stderr)
        .with_ansi(stderr().is_terminal())
        .with_target(false)
        .log_internal_errors(false);
    tracing_subscriber::registry()
        .with(lines)
        .with(levels)
        .init();
    Ok(())
}
