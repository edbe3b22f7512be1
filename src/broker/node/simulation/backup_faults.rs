//! Scripted faults for the backup and for restores.

use std::rc::Rc;
use std::time::Duration;

use ringlane_protocol::ErrorCode;
use ringlane_protocol::batch::{BatchBuilder, Producer};
use ringlane_protocol::messages::*;
use ringlane_remote::{Operation, point};
use ringlane_runtime::{race, sleep, wall_ms};

use super::backup::{self, ChainModel, TABLE, random_change};
use super::client::{Client, batches};
use super::cluster::{Cluster, eventually};
use super::history::History;
use super::object_store::{check_deletion_leaves_nothing, copy_of, directory_of};
use super::tiering::{self, TieredModel};
use super::workload::{batch, create_topic, pause, set_settings};
use super::{faults, transactions, try_seeds};

async fn backed_up_cluster() -> (Rc<Cluster>, Client) {
    let cluster = Cluster::bootstrap(3).await;
    let mut client = Client::new(&cluster);
    backup::create_topics(&mut client).await;
    backup::enable(&mut client).await;
    (cluster, client)
}

/// Waits for a point that was begun after the call.
async fn until_next_point(cluster: &Cluster) {
    let status = async || {
        Some(
            cluster
                .image(cluster.random_node())
                .await?
                .remote
                .backup
                .clone(),
        )
    };
    sleep(Duration::from_millis(100)).await;
    let begun = eventually("an image", status).await.sequence;
    eventually("a restore point", async || {
        (status().await?.point > begun).then_some(())
    })
    .await;
}

fn kill_all(cluster: &Cluster) {
    cluster.nodes().for_each(|node| cluster.kill(node));
}

#[test]
fn every_point_of_a_busy_cluster_is_one_cut() {
    try_seeds(4, async || {
        let (cluster, mut client) = backed_up_cluster().await;
        let history = Rc::new(History::default());
        transactions::start(&cluster, &history).await;
        // Slow links make the nodes begin their holds far apart.
        cluster.net.state().fault_chance = 0.002;
        history.chain.step(&mut client, random_change()).await;
        let mut copies = Vec::new();
        let steps = async {
            loop {
                history.chain.step(&mut client, random_change()).await;
            }
        };
        let points = async {
            for _ in 0..2 {
                until_next_point(&cluster).await;
                copies.push(copy_of(&cluster.object_store));
            }
        };
        race(steps, points).await;
        history.is_ending.set(true);
        eventually("the clients to end", async || {
            (history.clients.get() == 0).then_some(())
        })
        .await;
        kill_all(&cluster);
        for copy in copies {
            let time = point::find(&directory_of(&copy).await, None)
                .await
                .unwrap()
                .time;
            let restored = Cluster::restore(3, &copy, None).await;
            let client = &mut Client::new(&restored);
            assert!(history.chain.check_restored(client, Some(time.0)).await > 0);
            transactions::check_restored(client, &history.txns).await;
            kill_all(&restored);
        }
    });
}

/// The backup has the keys' values, and then lags for longer than `delete.retention.ms`.
#[test]
fn a_deleted_key_stays_deleted_in_a_backup_that_lagged() {
    try_seeds(3, async || {
        let ((cluster, mut client), chain) = (backed_up_cluster().await, ChainModel::default());
        for key in 0..100 {
            chain.step(&mut client, (key, true)).await;
        }
        until_next_point(&cluster).await;
        cluster.object_store.state().failing = vec![Operation::Put];
        for key in (0..10).chain([200; 30]) {
            chain.step(&mut client, (key, key == 200)).await;
            sleep(Duration::from_millis(400)).await;
        }
        let leader = client.leader(TABLE, 0).await;
        cluster.kill(cluster.nodes().find(|it| it.id == leader).unwrap());
        sleep(Duration::from_secs(4)).await;
        cluster.heal().await;
        until_next_point(&cluster).await;
        let copy = copy_of(&cluster.object_store);

        // The tombstones expire once the backup has them.
        eventually("the tombstones to expire", async || {
            let leader = client.describe(TABLE, 0).await?.leader_id;
            let log = client.read_log(leader, TABLE, 140).await?;
            log.iter()
                .all(|it| {
                    it.header.record_count == 0 || !(100..110).contains(&it.header.base_offset)
                })
                .then_some(())
        })
        .await;
        kill_all(&cluster);
        let restored = Cluster::restore(3, &copy, None).await;
        assert_eq!(
            chain
                .check_restored(&mut Client::new(&restored), None)
                .await,
            140
        );
    });
}

/// The point waits for a slow store, while newer values of the same keys arrive and compaction is due.
#[test]
fn compaction_does_not_make_a_point_incomplete() {
    try_seeds(4, async || {
        let ((cluster, mut client), chain) = (backed_up_cluster().await, ChainModel::default());
        cluster.object_store.state().longest_delay_ms = 2000;
        let steps = async {
            loop {
                chain.step(&mut client, (fastrand::u8(..4), true)).await;
                pause(200).await;
            }
        };
        race(steps, async {
            until_next_point(&cluster).await;
            until_next_point(&cluster).await
        })
        .await;
        kill_all(&cluster);
        let restored = Cluster::restore(3, &copy_of(&cluster.object_store), None).await;
        assert!(
            chain
                .check_restored(&mut Client::new(&restored), None)
                .await
                > 0
        );
    });
}

/// A compacted partition counts only once all of its objects are there.
#[test]
fn a_long_upload_ends_although_some_of_its_requests_fail() {
    try_seeds(2, async || {
        let cluster = Cluster::bootstrap(3).await;
        let mut client = Client::new(&cluster);
        create_topic(
            &mut client,
            "large",
            1,
            &[
                ("cleanup.policy", "compact"),
                ("min.compaction.lag.ms", "100000000"),
            ],
        )
        .await;
        for key in 0..600 {
            let mut builder = BatchBuilder::default();
            builder.push(
                wall_ms(),
                Some(key.to_string().as_bytes()),
                Some(&[0; 1000]),
                &[],
            );
            client
                .produce("large", 0, -1, builder.finish(Producer::NONE))
                .await
                .unwrap();
        }
        cluster.object_store.state().refused_put_chance = 0.05;
        backup::enable(&mut client).await;
        until_next_point(&cluster).await;
        let uploaded = cluster.object_store.paths(".segment").len() as u64;
        let puts = cluster.object_store.state().requests[Operation::Put as usize];
        assert!(
            uploaded >= 60 && puts < 3 * uploaded,
            "{puts} requests for {uploaded} objects"
        );
    });
}

/// The steps are those of docs/object-store.md.
#[test]
fn the_backup_is_made_again_after_the_store_has_lost_everything() {
    try_seeds(2, async || {
        let ((cluster, mut client), chain) = (backed_up_cluster().await, ChainModel::default());
        let local = [
            ("remote.storage.enable", "false"),
            ("remote.log.delete.on.disable", "true"),
        ];
        assert!(
            set_settings(&mut client, backup::TIERED, &local)
                .await
                .is_ok()
        );
        for _ in 0..80 {
            chain.step(&mut client, random_change()).await;
        }
        until_next_point(&cluster).await;
        let store = &cluster.object_store;
        let marker = store.paths("/store-").remove(0);
        store.state().objects.clear();
        assert!(
            set_settings(&mut client, "", &[("object.store.backup.enable", "false")])
                .await
                .is_ok()
        );
        sleep(Duration::from_secs(3)).await;
        store.state().objects.insert(marker, Default::default());
        assert!(
            set_settings(&mut client, "", &[("object.store.backup.enable", "true")])
                .await
                .is_ok()
        );
        until_next_point(&cluster).await;
        kill_all(&cluster);
        let restored = Cluster::restore(3, &copy_of(store), None).await;
        assert_eq!(
            chain
                .check_restored(&mut Client::new(&restored), None)
                .await,
            80
        );
    });
}

#[test]
fn a_restore_goes_on_through_faults() {
    try_seeds(4, async || {
        let ((cluster, mut client), chain) = (backed_up_cluster().await, ChainModel::default());
        for _ in 0..150 {
            chain.step(&mut client, random_change()).await;
        }
        until_next_point(&cluster).await;
        kill_all(&cluster);
        let source = copy_of(&cluster.object_store);
        source.state().longest_delay_ms = 1500;
        let restored = Cluster::restore(4, &source, None).await;
        source.state().fault_chance = 0.1;
        faults::inject_random_faults(&restored, Duration::from_secs(15)).await;
        source.heal();
        restored.heal().await;
        assert_eq!(
            chain
                .check_restored(&mut Client::new(&restored), None)
                .await,
            150
        );

        // The restored cluster's own backup needs nothing of the first.
        until_next_point(&restored).await;
        kill_all(&restored);
        let again = Cluster::restore(3, &copy_of(&restored.object_store), None).await;
        assert_eq!(
            chain.check_restored(&mut Client::new(&again), None).await,
            150
        );
    });
}

/// The live cluster deletes its topics while the drill runs, and its objects go after the grace period.
#[test]
fn a_drill_serves_tiered_topics_at_once_and_outlives_the_live_clusters_objects() {
    try_seeds(2, async || {
        let ((live, mut client), model) = (backed_up_cluster().await, TieredModel::default());
        assert!(
            set_settings(
                &mut client,
                "",
                &[("object.store.backup.grace.ms", "30000")]
            )
            .await
            .is_ok()
        );
        tiering::create(&mut client, &[]).await;
        model.write(&mut client, 200).await;
        model.until_tiered(&mut client).await;
        until_next_point(&live).await;
        // Copying all of the tier would take 100 s at this rate.
        assert!(
            set_settings(
                &mut client,
                "",
                &[("remote.log.manager.copy.max.bytes.per.second", "2000")]
            )
            .await
            .is_ok()
        );
        until_next_point(&live).await;

        let drill = Cluster::restore(3, &live.object_store, None).await;
        let own = &mut Client::new(&drill);
        model.read_all(own, 0).await;
        assert!(
            own.list_offset(tiering::TOPIC, 0, EARLIEST_LOCAL)
                .await
                .unwrap()
                .0
                >= 192
        );
        assert!(drill.object_store.paths(".segment").len() < 30);

        let unlimited = [("remote.log.manager.copy.max.bytes.per.second", "1000000000")];
        assert!(set_settings(own, "", &unlimited).await.is_ok());
        check_deletion_leaves_nothing(&mut client).await;
        kill_all(&drill);
        drill.heal().await;
        model.forget_from(200);
        model.write(own, 30).await;
        tiering::check(own, &model).await;
        check_deletion_leaves_nothing(own).await;
    });
}

#[test]
fn a_producer_of_the_old_cluster_cannot_commit_after_a_restore() {
    try_seeds(1, async || {
        let (cluster, mut client) = backed_up_cluster().await;
        create_topic(&mut client, "ledger", 1, &[]).await;
        let init = InitProducerIdRequest {
            transactional_id: Some("old".into()),
            transaction_timeout_ms: 600_000,
            ..Default::default()
        };
        let initialize = async |client: &mut Client| {
            let attempt = async || {
                let coordinator = client.coordinator("old", 1).await?;
                client
                    .call(coordinator, &init)
                    .await
                    .filter(|it| it.error_code.is_ok())
            };
            eventually("a producer id", attempt).await
        };
        let old = initialize(&mut client).await;
        let producer = Producer {
            id: old.producer_id,
            epoch: old.producer_epoch,
            base_sequence: 0,
            transactional: true,
        };
        let half = batch(&["half".into()], producer);
        client
            .produce_as(Some("old"), 12, ("ledger", 0), -1, half)
            .await
            .unwrap();
        until_next_point(&cluster).await;
        kill_all(&cluster);

        let restored = Cluster::restore(3, &cluster.object_store, None).await;
        let client = &mut Client::new(&restored);
        let commit = EndTxnRequest {
            transactional_id: "old".into(),
            producer_id: producer.id,
            producer_epoch: producer.epoch,
            committed: true,
        };
        let end = async || {
            let coordinator = client.coordinator("old", 1).await?;
            Some(client.call(coordinator, &commit).await?.error_code)
                .filter(|it| !it.is_retriable())
        };
        assert_eq!(
            eventually("an answer", end).await,
            ErrorCode::PRODUCER_FENCED
        );
        assert!(initialize(client).await.producer_id > producer.id + 1_000_000);
        let leader = client.leader("ledger", 0).await;
        let data = client.fetch(leader, "ledger", 0, 0, 1).await.unwrap();
        assert_eq!(
            (
                batches(&data).count(),
                data.aborted_transactions.unwrap().len()
            ),
            (2, 1)
        );
        assert!(client.describe("ledger", 0).await.unwrap().leader_epoch >= 100_000);
    });
}

#[test]
fn a_points_requests_do_not_grow_with_its_partitions() {
    try_seeds(1, async || {
        let (cluster, mut client) = backed_up_cluster().await;
        create_topic(&mut client, "wide", 90, &[]).await;
        assert!(
            set_settings(&mut client, "", &[("object.store.backup.enable", "false")])
                .await
                .is_ok()
        );
        // A point that is under way would take the records before the count begins.
        sleep(Duration::from_secs(30)).await;
        for partition in 0..90 {
            let record = super::workload::timestamped_batch("x", 0, Producer::NONE);
            client.produce("wide", partition, -1, record).await.unwrap();
        }
        let puts = || cluster.object_store.state().requests[Operation::Put as usize];
        let (before, shards) = (
            puts(),
            cluster
                .nodes()
                .map(|it| it.shards.get() as u64)
                .sum::<u64>(),
        );
        backup::enable(&mut client).await;
        until_next_point(&cluster).await;
        assert!(
            (2..=shards + 2).contains(&(puts() - before)),
            "{} requests",
            puts() - before
        );
    });
}

#[test]
fn the_last_point_stays_when_the_backup_is_turned_off() {
    try_seeds(1, async || {
        let ((cluster, mut client), chain) = (backed_up_cluster().await, ChainModel::default());
        for _ in 0..80 {
            chain.step(&mut client, random_change()).await;
        }
        until_next_point(&cluster).await;
        assert!(
            set_settings(&mut client, "", &[("object.store.backup.enable", "false")])
                .await
                .is_ok()
        );
        sleep(Duration::from_secs(1)).await;
        let topics = [backup::PLAIN, backup::TIERED, TABLE].map(|it| DeleteTopicState {
            name: Some(it.into()),
            ..Default::default()
        });
        client
            .call_any(&DeleteTopicsRequest {
                topics: topics.into(),
                ..Default::default()
            })
            .await
            .unwrap();
        sleep(Duration::from_secs(30)).await;
        let store = &cluster.object_store;
        let (points, copy) = (store.paths("/points/"), copy_of(store));
        assert_eq!(points.len(), 1);

        // Deleting it is how an operator ends the backup.
        store.state().objects.remove(&points[0]);
        eventually("all else to go", async || {
            (store.state().objects.len() == 2).then_some(())
        })
        .await;
        kill_all(&cluster);
        let restored = Cluster::restore(3, &copy, None).await;
        assert_eq!(
            chain
                .check_restored(&mut Client::new(&restored), None)
                .await,
            80
        );
    });
}
