//! Whole clusters of production nodes, on simulated disks, networks and clocks. One seed decides
//! everything. `tests/prove` runs many, and `RUST_LOG=info` shows what happens in them.

mod ambushes;
mod client;
mod clocks;
mod cluster;
mod faults;
mod groups;
mod history;
mod network;
mod queues;
mod rebalancing;
mod records;
mod retention;
mod retries;
mod rot;
mod sickness;
mod table;
mod topics;
mod transactions;
mod workload;

use std::rc::Rc;
use std::time::Duration;

use cluster::Cluster;
use history::History;
use ringlane_runtime::sim;

fn simulate(seed: u64, scenario: impl Future<Output = ()> + 'static) {
    let level = std::env::var("RUST_LOG")
        .map_or(tracing::level_filters::LevelFilter::OFF, |level| {
            level.parse().unwrap()
        });
    let clock: fn(&mut tracing_subscriber::fmt::format::Writer) -> std::fmt::Result =
        |line| write!(line, "{:>7}", ringlane_runtime::wall_ms() % 10_000_000);
    let log = tracing_subscriber::fmt()
        .with_max_level(level)
        .with_timer(clock)
        .with_target(false)
        .with_ansi(false)
        .with_test_writer();
    tracing::subscriber::with_default(log.finish(), || sim::run(seed, scenario));
}

/// `SEED_OFFSET` chooses the first seed.
fn try_seeds<F: Future<Output = ()> + 'static>(count: u64, scenario: fn() -> F) {
    let first = std::env::var("SEED_OFFSET").map_or(0u64, |text| text.parse().unwrap());
    (0..count).for_each(|it| simulate(first.wrapping_add(it), scenario()));
}

async fn storm(faults: impl AsyncFnOnce(&Rc<Cluster>)) -> Rc<History> {
    let cluster = Cluster::found(fastrand::i32(3..=4)).await;
    let history = records::start(&cluster).await;
    transactions::start(&cluster, &history).await;
    table::start(&cluster, &history).await;
    queues::start(&cluster, &history).await;
    retention::start(&cluster, &history).await;
    retries::start(&cluster, &history).await;
    groups::start(&cluster, &history);
    topics::start(&cluster, &history);
    // With three nodes, it only changes leaders.
    if fastrand::u8(..4) > 0 {
        rebalancing::turn_on(&cluster).await;
    }
    faults(&cluster).await;
    cluster.heal().await;
    records::finish(&cluster, &history).await;
    let client = &mut client::Client::new(&cluster);
    transactions::check(client, &history.ledger).await;
    table::check(client, &history.table).await;
    queues::check(client, &history.jobs).await;
    groups::check(&history.members).await;
    retries::check(client, &history.retries).await;
    retention::check(client, &history.retained).await;
    topics::check(client, &history.topics).await;
    history
}

async fn rage_for(seconds: u64) -> Rc<History> {
    storm(async |cluster| faults::rage(cluster, Duration::from_secs(seconds)).await).await
}

/// `SIM_SEED` chooses the seed.
#[test]
fn no_fault_breaks_a_promise() {
    let seed = std::env::var("SIM_SEED").map_or(0, |text| text.parse().unwrap());
    simulate(seed, async { drop(rage_for(40).await) });
}

#[test]
fn a_seed_replays_exactly() {
    let run = || {
        let (sender, digest) = std::sync::mpsc::channel();
        simulate(100, async move {
            sender.send(rage_for(8).await.digest()).unwrap()
        });
        digest.recv().unwrap()
    };
    assert_eq!(run(), run());
}
