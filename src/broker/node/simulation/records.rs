//! The basic workload: producers, consumers, offset commits, and an operator who reassigns partitions and
//! deletes records.

use std::collections::BTreeMap;
use std::rc::Rc;

use ringlane_protocol::ErrorCode;
use ringlane_protocol::batch::Producer;
use ringlane_protocol::messages::*;

use super::client::{Client, batches, values};
use super::cluster::{Cluster, eventually};
use super::history::History;
use super::workload::{append_once, batch, create_topic, pause, spawn_workload};
use super::{compaction, retention, retries};

pub const TOPIC: &str = "records";
pub const PARTITIONS: i32 = 3;
const GROUP: &str = "group";

pub async fn start(cluster: &Rc<Cluster>) -> Rc<History> {
    let (client, history) = (&mut Client::new(cluster), Rc::<History>::default());
    create_topic(client, TOPIC, PARTITIONS, &[]).await;
    eventually("the groups' topic", async || {
        client.coordinator(GROUP, 0).await
    })
    .await;

    for partition in 0..PARTITIONS {
        spawn_workload(
            cluster,
            &history,
            None,
            async move |client, history, state| {
                produce_idempotently(client, history, partition, state).await
            },
        );
        spawn_workload(cluster, &history, (), async move |client, _, ()| {
            // Records written with `acks=1` may be lost in a failover, which makes logs diverge.
            pause(1000).await;
            client
                .produce(
                    TOPIC,
                    partition,
                    1,
                    batch(&[format!("loose {}", fastrand::u64(..))], Producer::NONE),
                )
                .await
                .ok()
                .map(drop)
        });
        spawn_workload(
            cluster,
            &history,
            (0, None),
            async move |client, history, state| consume(client, history, partition, state).await,
        );
    }
    spawn_workload(cluster, &history, (), async |client, history, ()| {
        commit(client, history).await
    });
    spawn_workload(cluster, &history, (), async |client, history, ()| {
        operate(client, history).await
    });
    history
}

async fn produce_idempotently(
    client: &mut Client,
    history: &History,
    partition: i32,
    state: &mut Option<Producer>,
) -> Option<()> {
    pause(400).await;
    let mut sent = Vec::new();
    let make = |producer: Producer| {
        sent.extend(
            (0..fastrand::i32(1..4))
                .map(|index| format!("once {} {}", producer.id, producer.base_sequence + index)),
        );
        batch(&sent, producer)
    };
    let base_offset = append_once(client, (TOPIC, partition), state, make).await?;
    (base_offset..)
        .zip(sent)
        .for_each(|(offset, value)| history.record_committed(partition, offset, value));
    Some(())
}

/// Keeps fetching from one replica until a fetch fails.
async fn consume(
    client: &mut Client,
    history: &History,
    partition: i32,
    (offset, source): &mut (i64, Option<i32>),
) -> Option<()> {
    let node = match source.take() {
        Some(node) => node,
        None => fastrand::choice(client.describe(TOPIC, partition).await?.replica_nodes)?,
    };
    let log_start_offset = history
        .log_start_offsets
        .borrow()
        .get(&partition)
        .map_or(0, |(asked, _)| *asked);
    *offset = if fastrand::u8(..50) == 0 {
        log_start_offset
    } else {
        log_start_offset.max(*offset)
    };
    let data = client
        .fetch(node, TOPIC, partition, *offset, 0)
        .await
        .filter(|data| data.error_code == ErrorCode::NONE)?;
    for (at, value) in batches(&data).flat_map(|batch| values(&batch)) {
        history.record_committed(partition, at, value);
        *offset = at + 1;
    }
    *source = Some(node);
    Some(())
}

async fn commit(client: &mut Client, history: &History) -> Option<()> {
    pause(600).await;
    // Each commit goes to a new group, since the network may repeat an earlier commit after a later one.
    let (group_id, committed_offset) =
        (format!("{GROUP} {}", fastrand::u64(..)), fastrand::i64(0..));
    let coordinator = client.coordinator(&group_id, 0).await?;
    let partitions = vec![OffsetCommitRequestPartition {
        committed_offset,
        ..Default::default()
    }];
    let topics = vec![OffsetCommitRequestTopic {
        name: TOPIC.into(),
        partitions,
        ..Default::default()
    }];
    let request = OffsetCommitRequest {
        group_id,
        generation_id_or_member_epoch: -1,
        topics,
        ..Default::default()
    };
    let response = client.call(coordinator, &request).await?;
    (response.topics[0].partitions[0].error_code == ErrorCode::NONE).then(|| {
        history
            .commits
            .borrow_mut()
            .push((request.group_id, committed_offset))
    })
}

/// Starts or cancels a reassignment, or deletes the first half of a partition.
async fn operate(client: &mut Client, history: &History) -> Option<()> {
    pause(5000).await;
    let partition_index = fastrand::i32(0..PARTITIONS);
    if history.is_ending.get() {
        return Some(());
    } else if fastrand::u8(..4) > 0 {
        let mut nodes: Vec<i32> = client.cluster.nodes().map(|node| node.id).collect();
        fastrand::shuffle(&mut nodes);
        let replicas = (fastrand::u8(..5) > 0).then(|| nodes[..3].to_vec());
        let others = [
            retention::BY_TIME,
            retention::BY_SIZE,
            retries::TOPIC,
            compaction::TOPIC,
        ];
        let (name, partition_index) = match fastrand::bool() {
            true => (TOPIC, partition_index),
            false => (others[fastrand::usize(..others.len())], 0),
        };
        let topics = vec![ReassignableTopic {
            name: name.into(),
            partitions: vec![ReassignablePartition {
                partition_index,
                replicas,
            }],
        }];
        return client
            .call_any(&AlterPartitionReassignmentsRequest {
                topics,
                ..Default::default()
            })
            .await
            .map(drop);
    }
    let offset = history.end(partition_index) / 2;
    let note = |edit: &dyn Fn(&mut (i64, i64))| {
        edit(
            history
                .log_start_offsets
                .borrow_mut()
                .entry(partition_index)
                .or_default(),
        )
    };
    note(&|(asked, _)| *asked = offset.max(*asked));
    client
        .delete_records(TOPIC, partition_index, offset)
        .await?;
    note(&|(_, acknowledged)| *acknowledged = offset.max(*acknowledged));
    Some(())
}

/// Stops all workloads, and checks every replica and every offset commit against the history.
pub async fn finish(cluster: &Rc<Cluster>, history: &History) {
    history.is_ending.set(true);
    eventually("every client to get through", async || {
        (history.clients.get() == 0).then_some(())
    })
    .await;
    let client = &mut Client::new(cluster);
    for partition in 0..PARTITIONS {
        assert!(history.end(partition) > 0);
        // Reading a replica may be what uncovers its damage, and then it must be refilled first.
        let read_all = async || {
            let mut logs = Vec::new();
            for node in client.describe(TOPIC, partition).await?.replica_nodes {
                logs.push((node, read_replica(client, history, node, partition).await?));
            }
            Some(logs)
        };
        for (node, (start, log)) in eventually("every replica to be read", read_all).await {
            history.check_replica(node, partition, start, &log);
        }
    }
    for (group_id, offset) in history.commits.take() {
        let request = OffsetFetchRequest {
            group_id,
            topics: None,
            ..Default::default()
        };
        let fetch = async || {
            let coordinator = client.coordinator(&request.group_id, 0).await?;
            client
                .call(coordinator, &request)
                .await
                .filter(|response| response.error_code == ErrorCode::NONE)
        };
        let topics = eventually("a group's offsets", fetch).await.topics;
        assert_eq!(
            topics
                .first()
                .map(|topic| topic.partitions[0].committed_offset),
            Some(offset),
            "{}",
            request.group_id
        );
    }
}

/// The replica's log start offset and records. `None` until it serves every record that clients were told of.
async fn read_replica(
    client: &mut Client,
    history: &History,
    node: i32,
    partition: i32,
) -> Option<(i64, BTreeMap<i64, String>)> {
    let (end, mut log) = (history.end(partition), BTreeMap::new());
    let is_served = |data: &PartitionData| data.error_code == ErrorCode::NONE;
    let start = client
        .fetch(node, TOPIC, partition, end, 0)
        .await
        .filter(is_served)?
        .log_start_offset;
    let mut offset = start;
    while offset < end {
        let data = client
            .fetch(node, TOPIC, partition, offset, 0)
            .await
            .filter(is_served)?;
        log.extend(batches(&data).flat_map(|batch| values(&batch)));
        offset = batches(&data).last()?.header.next_offset();
    }
    Some((start, log))
}
