//! Deterministic simulation of whole clusters: production nodes on simulated disks, networks and clocks.
//!
//! One seed decides everything, so a failure replays. Adding, removing or reordering a random choice changes
//! what every seed does. `tests/prove` runs many seeds, and `RUST_LOG=info` shows what happens in one.
//!
//! The clients and their models use Kafka's messages, and so keep offsets and ids as plain integers.

mod audit_faults;
mod backup;
mod backup_faults;
mod client;
mod clocks;
mod cluster;
mod compaction;
mod consumer_groups;
mod corruption;
mod degradation;
mod faults;
mod history;
mod mirror_faults;
mod network;
mod object_store;
mod rebalancing;
mod records;
mod registry_faults;
mod retention;
mod retries;
mod share_groups;
mod source_wire;
mod targeted_faults;
mod tiering;
mod tiering_faults;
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
fn try_seeds<F: Future<Output = ()> + 'static>(count: u64, scenario: impl Fn() -> F) {
    let first = std::env::var("SEED_OFFSET").map_or(0u64, |text| text.parse().unwrap());
    (0..count).for_each(|it| simulate(first.wrapping_add(it), scenario()));
}

/// Runs every workload while `faults` runs, then heals the cluster and checks every model.
async fn run_workloads(faults: impl AsyncFnOnce(&Rc<Cluster>)) -> Rc<History> {
    let cluster = Cluster::bootstrap(fastrand::i32(3..=4)).await;
    cluster.tiers_at_random.set(true);
    let history = records::start(&cluster).await;
    transactions::start(&cluster, &history).await;
    compaction::start(&cluster, &history).await;
    share_groups::start(&cluster, &history).await;
    retention::start(&cluster, &history).await;
    retries::start(&cluster, &history).await;
    tiering::start(&cluster, &history).await;
    backup::start(&cluster, &history).await;
    consumer_groups::start(&cluster, &history);
    topics::start(&cluster, &history);
    // With three nodes every replica is placed already, so rebalancing only moves leadership.
    if fastrand::u8(..4) > 0 {
        rebalancing::turn_on(&cluster).await;
    }
    let is_backed_up = fastrand::u8(..4) > 0;
    let copies = match is_backed_up {
        true => Some(backup::turn_on(&cluster, &history).await),
        false => None,
    };
    faults(&cluster).await;
    cluster.heal().await;
    records::finish(&cluster, &history).await;
    let client = &mut client::Client::new(&cluster);
    transactions::check(client, &history.txns).await;
    compaction::check(client, &history.compaction).await;
    share_groups::check(client, &history.jobs).await;
    consumer_groups::check(&history.members).await;
    retries::check(client, &history.retries).await;
    retention::check(client, &history.retention).await;
    topics::check(client, &history.topics).await;
    tiering::check(client, &history.tiered).await;
    object_store::check_deletion_leaves_nothing(client).await;
    cluster.nodes().for_each(|node| cluster.kill(node));
    if let Some(copy) = copies.and_then(|it| it.take()) {
        backup::check_copy(copy, &history).await;
    }
    history
}

async fn run_random_faults(seconds: u64) -> Rc<History> {
    run_workloads(async |cluster| {
        faults::inject_random_faults(cluster, Duration::from_secs(seconds)).await
    })
    .await
}

/// `SIM_SEED` chooses the seed.
#[test]
fn no_fault_breaks_a_guarantee() {
    let seed = std::env::var("SIM_SEED").map_or(0, |text| text.parse().unwrap());
    simulate(seed, async { drop(run_random_faults(40).await) });
}

#[test]
fn a_seed_replays_exactly() {
    let run = || {
        let (sender, digest) = std::sync::mpsc::channel();
        simulate(100, async move {
            sender.send(run_random_faults(8).await.digest()).unwrap()
        });
        digest.recv().unwrap()
    };
    assert_eq!(run(), run());
}
