//! Whole clusters of production nodes, on simulated disks, networks and clocks. One seed decides
//! everything. `tests/prove` runs many, and `RUST_LOG=info` shows what happens in them.

mod client;
mod cluster;
mod faults;
mod groups;
mod history;
mod network;
mod queues;
mod records;
mod table;
mod topics;
mod transactions;
mod workload;

use std::rc::Rc;
use std::time::{Duration, Instant};

use crate::protocol::batch::Producer;
use crate::protocol::messages::{CreatableTopic, CreateTopicsRequest, MetadataRequest};
use crate::runtime::{sim, sleep};
use cluster::Cluster;
use history::History;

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

async fn storm(faults: impl AsyncFnOnce(&Rc<Cluster>)) -> Rc<History> {
    let cluster = Cluster::found(fastrand::i32(3..=4)).await;
    let history = records::start(&cluster).await;
    transactions::start(&cluster, &history).await;
    table::start(&cluster, &history).await;
    queues::start(&cluster, &history).await;
    groups::start(&cluster, &history);
    topics::start(&cluster, &history);
    faults(&cluster).await;
    cluster.heal().await;
    records::finish(&cluster, &history).await;
    let client = &mut client::Client::new(&cluster);
    transactions::check(client, &history.ledger).await;
    table::check(client, &history.table).await;
    queues::check(client, &history.jobs).await;
    groups::check(&history.members).await;
    topics::check(client, &history.topics).await;
    history
}

async fn rage_for(seconds: u64) -> Rc<History> {
    storm(async |cluster| faults::rage(cluster, Duration::from_secs(seconds)).await).await
}

/// With one replica no other can take over, so `acks=1` must lose nothing.
async fn lone_acknowledgements() {
    let cluster = Cluster::found(3).await;
    let client = &mut client::Client::new(&cluster);
    let topics = vec![CreatableTopic {
        name: "lone".into(),
        num_partitions: 1,
        replication_factor: 1,
        ..Default::default()
    }];
    client
        .call_any(&CreateTopicsRequest {
            topics,
            ..Default::default()
        })
        .await;
    let mut last = -1;
    for _ in 0..6 {
        let record = workload::batch(&["lone".into()], Producer::NONE);
        let offset = cluster::eventually("a write", async || {
            client.produce("lone", 0, 1, record.clone()).await.ok()
        })
        .await;
        assert!(
            offset > last,
            "offset {last} was acknowledged, and then given again"
        );
        last = offset;
        faults::cut_all_power(&cluster).await;
    }
}

/// Two nodes crash, and one returns. The dead one may have lost its disk, so it must not outlast the other.
async fn one_of_two_returns() {
    let cluster = Cluster::found(3).await;
    let _history = records::start(&cluster).await;
    let [dead, survivor, returning] = [0, 1, 2].map(|it| cluster.nodes().nth(it).unwrap());
    sleep(Duration::from_millis(fastrand::u64(200..400))).await;
    cluster.kill(dead);
    cluster.cut_power(returning);
    sleep(Duration::from_secs(3)).await;
    cluster.start(returning);
    let (client, request) = (
        &mut client::Client::new(&cluster),
        MetadataRequest {
            topics: None,
            ..Default::default()
        },
    );
    cluster::eventually("the dead node to leave every in-sync set", async || {
        let metadata = client.call(survivor.id, &request).await?;
        let partitions = metadata.topics.iter().flat_map(|topic| &topic.partitions);
        let mut with_dead = partitions
            .filter(|it| it.isr_nodes.contains(&dead.id))
            .peekable();
        let has_left = with_dead.peek().is_none();
        with_dead.for_each(|it| assert!(it.isr_nodes.contains(&returning.id), "{it:?}"));
        has_left.then_some(())
    })
    .await;
}

/// Runs seeds from `SIM_SEED` on, until `SIM_SECONDS` have passed. Without those, it runs one.
#[test]
fn no_fault_breaks_a_promise() {
    let given = |name| std::env::var(name).map_or(0, |text| text.parse::<u64>().unwrap());
    let (mut seed, end) = (
        given("SIM_SEED"),
        Instant::now() + Duration::from_secs(given("SIM_SECONDS")),
    );
    loop {
        simulate(seed, async { drop(rage_for(40).await) });
        println!("seed {seed} passed");
        if Instant::now() >= end {
            return;
        }
        seed = seed.wrapping_add(1);
    }
}

#[test]
fn what_a_leader_acknowledged_alone_survives_its_power_cut() {
    for seed in 0..3 {
        simulate(seed, lone_acknowledgements());
    }
}

#[test]
fn no_replica_leaves_the_in_sync_set_in_favour_of_a_dead_one() {
    for seed in 0..8 {
        simulate(seed, one_of_two_returns());
    }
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
