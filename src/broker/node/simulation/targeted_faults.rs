//! Scripted faults, at moments that random ones seldom hit.

use std::rc::Rc;
use std::time::Duration;

use ringlane_protocol::batch::Producer;
use ringlane_protocol::messages::{CreatableTopic, CreateTopicsRequest, MetadataRequest};
use ringlane_runtime::{inbox, sim, sleep, wall_ms};

use super::client::{Client, values};
use super::clocks::DAY_MS;
use super::cluster::{Cluster, Node, eventually};
use super::history::History;
use super::retries::RetryModel;
use super::workload::{append_once, batch, create_topic, pause, timestamped_batch};
use super::{corruption, faults, records, retries, try_seeds};
use crate::shard::MIN_SHARD_BYTES;

const TOPIC: &str = "ambushed";

/// With one replica no other can take over, so `acks=1` must lose nothing.
async fn single_replica_loses_power() {
    let cluster = Cluster::bootstrap(3).await;
    let client = &mut Client::new(&cluster);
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
        let record = batch(&["lone".into()], Producer::NONE);
        let offset = eventually("a write", async || {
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

/// Two nodes crash, and one returns. The dead one may have lost its disk, so it must not stay in an ISR that
/// the returning one leaves.
async fn one_of_two_returns() {
    let cluster = Cluster::bootstrap(3).await;
    let _history = records::start(&cluster).await;
    let [dead, survivor, returning] = [0, 1, 2].map(|it| cluster.nodes().nth(it).unwrap());
    sleep(Duration::from_millis(fastrand::u64(200..400))).await;
    cluster.kill(dead);
    cluster.cut_power(returning);
    sleep(Duration::from_secs(3)).await;
    cluster.start(returning);
    let (client, request) = (
        &mut Client::new(&cluster),
        MetadataRequest {
            topics: None,
            ..Default::default()
        },
    );
    eventually("the dead node to leave every ISR", async || {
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

/// Three nodes with one partition, and its replicas in the order in which they would be elected.
async fn bootstrap_with_partition() -> (Rc<Cluster>, [Rc<Node>; 3]) {
    let cluster = Cluster::bootstrap(3).await;
    let replicas = add_partition(&cluster, TOPIC, &[]).await;
    (cluster, replicas)
}

async fn add_partition(
    cluster: &Rc<Cluster>,
    topic: &str,
    settings: &[(&str, &str)],
) -> [Rc<Node>; 3] {
    let client = &mut Client::new(cluster);
    create_topic(client, topic, 1, settings).await;
    let partition = eventually("the topic", async || client.describe(topic, 0).await).await;
    assert_eq!(partition.leader_id, partition.replica_nodes[0]);
    let node = |id| cluster.nodes().find(|it| it.id == id).unwrap().clone();
    [0, 1, 2].map(|index| node(partition.replica_nodes[index]))
}

async fn write_committed(client: &mut Client, history: &History) {
    let end = history.end(0);
    let value = format!("record {}", fastrand::u64(..));
    let record = batch(std::slice::from_ref(&value), Producer::NONE);
    let offset = eventually("a write", async || {
        let outcome = client.produce(TOPIC, 0, -1, record.clone()).await;
        if outcome.is_err() {
            client.back_off().await;
        }
        outcome.ok()
    })
    .await;
    assert!(
        offset >= end,
        "offsets {offset}..{end} were acknowledged, and are gone"
    );
    history.record_committed(0, offset, value);
}

async fn successor_of(client: &mut Client, dead: &Node) -> i32 {
    eventually("another leader", async || {
        let leader = client.describe(TOPIC, 0).await?.leader_id;
        (leader > 0 && leader != dead.id).then_some(leader)
    })
    .await
}

async fn check_successor_of(client: &mut Client, history: &History, dead: &Node) {
    let leader = successor_of(client, dead).await;
    write_committed(client, history).await;
    let read = async || client.read_log(leader, TOPIC, history.end(0)).await;
    let log = eventually("the log to be read", read).await;
    history.check_replica(leader, 0, 0, &log.iter().flat_map(values).collect());
}

/// All power fails as an acknowledgement arrives. Only the followers, whose disks are slow, return.
async fn power_fails_at_an_acknowledgement() {
    let (cluster, [leader, followers @ ..]) = bootstrap_with_partition().await;
    let (history, (acknowledge, acknowledgements)) = (Rc::<History>::default(), inbox());
    for follower in &followers {
        let delay = Duration::from_millis(fastrand::u64(10..40));
        follower.disk.borrow().set_write_delay(delay);
    }
    let writers = [(); 6].map(|()| {
        let (mut client, history) = (Client::new(&cluster), history.clone());
        let acknowledge = acknowledge.clone();
        sim::start_process(async move {
            loop {
                pause(20).await;
                write_committed(&mut client, &history).await;
                acknowledge.send(());
            }
        })
    });
    for _ in 0..fastrand::u8(1..40) {
        acknowledgements.next().await;
    }
    cluster.nodes().for_each(|node| cluster.cut_power(node));
    writers.into_iter().for_each(sim::kill);
    followers.iter().for_each(|node| cluster.start(node));
    check_successor_of(&mut Client::new(&cluster), &history, &leader).await;
}

/// A follower truncates its log for a leader that dies before sending it any records. The follower then
/// leads.
async fn follower_truncates_and_leads() {
    let (cluster, [first, second, third]) = bootstrap_with_partition().await;
    let (client, history) = (&mut Client::new(&cluster), History::default());
    for _ in 0..fastrand::u8(1..20) {
        write_committed(client, &history).await;
    }
    cluster.net.state().cuts.insert((first.id, second.id));
    let unreplicated = batch(&["loose".into()], Producer::NONE);
    client.produce(TOPIC, 0, 1, unreplicated).await.unwrap();
    // The journals need this long to seal. A replica in doubt would leave the ISR, and never lead.
    sleep(Duration::from_millis(400)).await;
    // The power cut also makes the replicas forget their high watermarks.
    cluster.nodes().for_each(|node| cluster.cut_power(node));
    cluster.net.state().cuts.clear();
    cluster.net.state().stops_records = true;
    cluster.start(&second);
    cluster.start(&third);
    assert_eq!(successor_of(client, &first).await, second.id);
    // Too short for the follower to leave the ISR.
    sleep(Duration::from_millis(500)).await;
    let partition = eventually("the topic", async || client.describe(TOPIC, 0).await).await;
    assert_eq!(partition.isr_nodes, [second.id, third.id]);
    cluster.cut_power(&second);
    cluster.net.state().stops_records = false;
    cluster.start(&first);
    check_successor_of(client, &history, &second).await;
}

/// A follower catches up on new records, and then leads. Either its clock is slow, or the last record has an
/// old timestamp. Retention must not take the records for old.
async fn follower_catches_up_and_leads() {
    let (cluster, has_slow_clock) = (Cluster::bootstrap(3).await, fastrand::bool());
    let timestamps = ["CreateTime", "LogAppendTime"][usize::from(has_slow_clock)];
    let [first, second, _] =
        add_partition(&cluster, TOPIC, &[("message.timestamp.type", timestamps)]).await;
    let (client, history) = (&mut Client::new(&cluster), History::default());
    cluster.stop(&second).await;
    for _ in 0..fastrand::u8(1..10) {
        write_committed(client, &history).await;
    }
    if has_slow_clock {
        cluster.set_clock_skew(&second, -8 * DAY_MS);
    }
    let timestamp = wall_ms() - 8 * DAY_MS;
    let make = |producer| timestamped_batch("last", timestamp, producer);
    eventually("a write", async || {
        append_once(client, (TOPIC, 0), &mut None, make).await
    })
    .await;
    cluster.start(&second);
    sleep(Duration::from_secs(3)).await;
    cluster.heal().await;
    cluster.stop(&first).await;
    sleep(Duration::from_secs(3)).await;
    check_successor_of(client, &history, &first).await;
}

/// A follower with a slow clock catches up on records without timestamps, and then leads. Only the first
/// leader's append times show that they are new.
async fn follower_copies_records_without_timestamps_and_leads() {
    let cluster = Cluster::bootstrap(3).await;
    let [first, second, _] = add_partition(&cluster, TOPIC, &[]).await;
    let (client, history) = (&mut Client::new(&cluster), History::default());
    // A leader records no append times until it has checked its clock against the majority's.
    sleep(Duration::from_secs(2)).await;
    cluster.stop(&second).await;
    let make = |producer| timestamped_batch("undated", -1, producer);
    let write = async || append_once(client, (TOPIC, 0), &mut None, make).await;
    history.record_committed(0, eventually("a write", write).await, "undated".into());
    cluster.set_clock_skew(&second, -8 * DAY_MS);
    cluster.start(&second);
    sleep(Duration::from_secs(3)).await;
    cluster.heal().await;
    cluster.stop(&first).await;
    sleep(Duration::from_secs(3)).await;
    check_successor_of(client, &history, &first).await;
}

/// The leader's clock is days ahead or behind while it appends. Neither it nor the next leader may delete
/// those records.
async fn a_leader_has_the_wrong_time() {
    let cluster = Cluster::bootstrap(3).await;
    let timestamps = ["CreateTime", "LogAppendTime"][fastrand::usize(..2)];
    let [first, ..] =
        add_partition(&cluster, TOPIC, &[("message.timestamp.type", timestamps)]).await;
    let (client, history) = (&mut Client::new(&cluster), History::default());
    sleep(Duration::from_secs(1)).await;
    cluster.set_clock_skew(&first, [-8 * DAY_MS, 8 * DAY_MS][fastrand::usize(..2)]);
    write_committed(client, &history).await;
    sleep(Duration::from_secs(3)).await;
    cluster.stop(&first).await;
    sleep(Duration::from_secs(3)).await;
    check_successor_of(client, &history, &first).await;
}

/// Every replica has a flipped bit, each in another batch.
async fn all_replicas_are_corrupted() {
    let cluster = Cluster::bootstrap(3).await;
    let replicas = add_partition(&cluster, TOPIC, &[("segment.bytes", "3000")]).await;
    let (client, history) = (&mut Client::new(&cluster), History::default());
    for _ in 0..30 {
        write_committed(client, &history).await;
    }
    // Writes to another topic push the records out of the journals, from which a restart would restore them.
    create_topic(client, "filler", 1, &[]).await;
    let producer = &mut None;
    for _ in 0..40 {
        let make = |producer| timestamped_batch(&"f".repeat(40_000), wall_ms(), producer);
        append_once(client, ("filler", 0), producer, make)
            .await
            .unwrap();
    }
    let log = client
        .read_log(replicas[0].id, TOPIC, history.end(0))
        .await
        .unwrap();
    let victims = fastrand::choose_multiple(log[..20].iter().flat_map(values), 3);
    for (node, (_, value)) in replicas.iter().zip(victims) {
        cluster.cut_power(node);
        corruption::flip_bit_in(node, &value);
    }
    cluster.heal().await;
    for node in replicas {
        let read = async || client.read_log(node.id, TOPIC, history.end(0)).await;
        let log = eventually("the log to be read", read).await;
        history.check_replica(node.id, 0, 0, &log.iter().flat_map(values).collect());
    }
}

/// Producers retry after many others have filled the memory for producer state, or to a new leader that has
/// caught up on their records with old timestamps.
async fn producers_retry_late() {
    let cluster = Cluster::bootstrap_with_memory(3, MIN_SHARD_BYTES).await;
    let [first, second, _] =
        add_partition(&cluster, retries::TOPIC, &[("retention.ms", "-1")]).await;
    let (client, retries) = (&mut Client::new(&cluster), RetryModel::default());
    cluster.stop(&second).await;
    for timestamp in [wall_ms() - 2 * DAY_MS, wall_ms()] {
        eventually("a write", async || retries.write(client, timestamp).await).await;
    }
    cluster.heal().await;
    if fastrand::bool() {
        for id in (1 << 40..).take(200) {
            let producer = Producer {
                id,
                epoch: 0,
                base_sequence: 0,
                transactional: false,
            };
            let batch = timestamped_batch("crowd", wall_ms(), producer);
            client.produce(retries::TOPIC, 0, 1, batch).await.unwrap();
        }
        cluster.on_shards(&first, |shard| {
            let pool = &shard.pools.producers;
            std::mem::forget(pool.overdraw(pool.capacity()));
        });
        let producer = Producer {
            id: 1 << 50,
            epoch: 0,
            base_sequence: 0,
            transactional: false,
        };
        let outcome = client
            .produce(
                retries::TOPIC,
                0,
                1,
                timestamped_batch("one more", wall_ms(), producer),
            )
            .await;
        retries::check(client, &retries).await;
        assert!(outcome.is_err_and(|code| code.is_retriable()));
    } else {
        cluster.stop(&first).await;
    }
    sleep(Duration::from_secs(2)).await;
    retries::check(client, &retries).await;
}

/// A follower in the ISR truncates fully, since all that it shares with its leader is deleted. It then leads
/// before it has been sent the leader's producer state.
async fn follower_truncates_fully_and_leads() {
    let cluster = Cluster::bootstrap(3).await;
    let [first, second, third] = add_partition(&cluster, TOPIC, &[]).await;
    let client = &mut Client::new(&cluster);
    let mut sent = None;
    let make = |producer| {
        sent.insert(timestamped_batch("payment", wall_ms(), producer))
            .clone()
    };
    append_once(client, (TOPIC, 0), &mut None, make)
        .await
        .unwrap();
    client.delete_records(TOPIC, 0, -1).await.unwrap();
    cluster.stop(&first).await;
    cluster.heal().await;
    assert_eq!(successor_of(client, &first).await, second.id);
    cluster.net.state().cuts.insert((second.id, first.id));
    client.back_off().await;
    let unreplicated = batch(&["loose".into()], Producer::NONE);
    client.produce(TOPIC, 0, 1, unreplicated).await.unwrap();
    sleep(Duration::from_millis(400)).await;
    cluster.nodes().for_each(|node| cluster.cut_power(node));
    cluster.net.state().cuts.clear();
    cluster.net.state().stops_records = true;
    cluster.start(&first);
    cluster.start(&third);
    assert_eq!(successor_of(client, &second).await, first.id);
    sleep(Duration::from_millis(500)).await;
    cluster.cut_power(&first);
    cluster.net.state().stops_records = false;
    cluster.start(&second);
    assert_eq!(successor_of(client, &first).await, third.id);
    let retry = async || {
        client.back_off().await;
        client.produce(TOPIC, 0, -1, sent.clone()?).await.ok()
    };
    assert_eq!(eventually("a retry to be answered", retry).await, 0);
}

#[test]
fn acks_1_on_a_single_replica_survives_a_power_cut() {
    try_seeds(3, single_replica_loses_power);
}

#[test]
fn what_all_acknowledged_survives_on_the_followers_alone() {
    try_seeds(8, power_fails_at_an_acknowledgement);
}

#[test]
fn a_follower_that_truncates_keeps_what_was_committed() {
    try_seeds(4, follower_truncates_and_leads);
}

#[test]
fn no_replica_leaves_the_in_sync_set_in_favour_of_a_dead_one() {
    try_seeds(8, one_of_two_returns);
}

#[test]
fn retention_keeps_fresh_records_however_the_leader_copied_them() {
    try_seeds(4, follower_catches_up_and_leads);
    try_seeds(2, follower_copies_records_without_timestamps_and_leads);
}

#[test]
fn retention_keeps_fresh_records_whatever_the_leaders_clock_says() {
    try_seeds(6, a_leader_has_the_wrong_time);
}

#[test]
fn replicas_that_are_all_damaged_repair_each_other() {
    try_seeds(3, all_replicas_are_corrupted);
}

#[test]
fn a_late_retry_is_stored_once() {
    try_seeds(4, producers_retry_late);
    try_seeds(2, follower_truncates_fully_and_leads);
}
