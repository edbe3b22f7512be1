//! Whole clusters of production nodes, on simulated disks, networks and clocks. One seed decides
//! everything. `SIM_SEEDS=100..200 cargo test --lib simulation` runs other seeds, and `RUST_LOG=info`
//! shows what happens in them.

mod client;
mod cluster;
mod faults;
mod history;
mod network;
mod transactions;
mod workload;

use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use crate::runtime::{sim, sleep};
use cluster::Cluster;
use history::History;

fn seeds(usual: Range<u64>) -> Range<u64> {
    let Ok(given) = std::env::var("SIM_SEEDS") else {
        return usual;
    };
    let (from, to) = given.split_once("..").expect("SIM_SEEDS is FROM..TO");
    from.parse().unwrap()..to.parse().unwrap()
}

fn simulate(seed: u64, scenario: impl Future<Output = ()> + 'static) {
    let level = std::env::var("RUST_LOG")
        .map_or(tracing::level_filters::LevelFilter::OFF, |level| {
            level.parse().unwrap()
        });
    let clock: fn(&mut tracing_subscriber::fmt::format::Writer) -> std::fmt::Result =
        |line| write!(line, "{:>7}", crate::runtime::wall_ms() % 10_000_000);
    let log = tracing_subscriber::fmt()
        .with_max_level(level)
        .with_timer(clock)
        .with_target(false)
        .with_ansi(false)
        .with_test_writer();
    tracing::subscriber::with_default(log.finish(), || sim::run(seed, scenario));
}

async fn storm(lying_disks: bool) -> Rc<History> {
    let cluster = Cluster::found(fastrand::i32(3..=4)).await;
    let history = workload::start(&cluster).await;
    transactions::start(&cluster, &history).await;
    if lying_disks {
        cluster
            .nodes()
            .for_each(|node| node.disk.borrow().ignore_flushes());
        sleep(Duration::from_secs(1)).await;
        faults::cut_all_power(&cluster).await;
    } else {
        faults::rage(&cluster, Duration::from_secs(40)).await;
    }
    cluster.heal().await;
    workload::finish(&cluster, &history).await;
    transactions::check(&mut client::Client::new(&cluster), &history.ledger).await;
    history
}

#[test]
fn no_fault_loses_doubles_or_takes_back_a_record() {
    for seed in seeds(0..8) {
        simulate(seed, async { drop(storm(false).await) });
    }
}

#[test]
fn a_seed_replays_exactly() {
    let run = || {
        let (sender, digest) = std::sync::mpsc::channel();
        simulate(100, async move {
            sender.send(storm(false).await.digest()).unwrap()
        });
        digest.recv().unwrap()
    };
    assert_eq!(run(), run());
}

#[test]
#[should_panic]
fn disks_that_ignore_flushes_are_caught() {
    simulate(0, async { drop(storm(true).await) });
}
