//! The audit log under faults: it has every change that was made, and claims none that was not.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use ringlane_metadata::AUDIT_TOPIC;
use ringlane_protocol::ErrorCode;
use ringlane_protocol::messages::*;
use serde_json::Value;

use super::client::{Client, values};
use super::cluster::{Cluster, eventually};
use super::history::History;
use super::workload::{create_topic, pause, spawn_workload};
use super::{backup, faults, try_seeds};

const SETTINGS: &[(&str, &str)] = &[("audit.log.enable", "true")];

/// Waits until the outbox is empty. Gives the outcome of each topic's creation.
async fn audited_creations(client: &mut Client) -> BTreeMap<String, BTreeSet<String>> {
    let cluster = client.cluster.clone();
    let read = async || {
        let leader = client.describe(AUDIT_TOPIC, 0).await?.leader_id;
        let image = cluster
            .image(cluster.nodes().find(|it| it.id == leader)?)
            .await?;
        image.audit.entries().is_empty().then_some(())?;
        client.read_log(leader, AUDIT_TOPIC, 0).await
    };
    let mut outcomes = BTreeMap::<_, BTreeSet<_>>::new();
    for (_, record) in eventually("the audit log", read)
        .await
        .iter()
        .flat_map(values)
    {
        let record: Value = serde_json::from_str(&record).unwrap();
        let text = |field: &str| record[field].as_str().unwrap().to_owned();
        if record["operation"] == "CreateTopics" {
            outcomes
                .entry(text("resource_name"))
                .or_default()
                .insert(text("outcome"));
        }
    }
    outcomes
}

#[test]
fn no_fault_hides_a_change_or_invents_one() {
    try_seeds(3, async || {
        let (cluster, history) = (
            Cluster::bootstrap_with(fastrand::i32(3..=4), SETTINGS).await,
            Rc::<History>::default(),
        );
        let acknowledged = Rc::new(RefCell::new(BTreeSet::new()));
        for _ in 0..3 {
            spawn_workload(
                &cluster,
                &history,
                acknowledged.clone(),
                async |client, _, acknowledged| {
                    pause(4000).await;
                    let name = format!("t-{}", fastrand::u64(..));
                    let wanted = CreatableTopic {
                        name: name.clone(),
                        num_partitions: 1,
                        replication_factor: 3,
                        ..Default::default()
                    };
                    let created = client
                        .call_any(&CreateTopicsRequest {
                            topics: vec![wanted],
                            ..Default::default()
                        })
                        .await?;
                    (created.topics[0].error_code == ErrorCode::NONE)
                        .then(|| _ = acknowledged.borrow_mut().insert(name))
                },
            );
        }
        faults::inject_random_faults(&cluster, Duration::from_secs(60)).await;
        cluster.heal().await;
        history.is_ending.set(true);
        eventually("every client to get through", async || {
            (history.clients.get() == 0).then_some(())
        })
        .await;
        // Long enough for an intent whose node is live to be given up.
        ringlane_runtime::sleep(Duration::from_secs(140)).await;

        let audited = audited_creations(&mut Client::new(&cluster)).await;
        let has =
            |name: &str, outcome: &str| audited.get(name).is_some_and(|it| it.contains(outcome));
        let image = cluster.image(cluster.random_node()).await.unwrap();
        for name in acknowledged.take() {
            assert!(has(&name, "success"), "{name} was acknowledged");
        }
        for topic in image.topics().filter(|it| it.name.starts_with("t-")) {
            assert!(
                has(&topic.name, "success") || has(&topic.name, "unknown"),
                "{} was made: {:?}",
                topic.name,
                audited.get(&*topic.name)
            );
        }
        for name in audited.keys().filter(|it| has(it, "success")) {
            assert!(image.topic(name).is_some(), "{name} was never made");
        }
        cluster.nodes().for_each(|node| cluster.kill(node));
    });
}

#[test]
fn a_restored_cluster_goes_on_with_the_audit_log_of_its_backup() {
    try_seeds(1, async || {
        let cluster = Cluster::bootstrap_with(3, SETTINGS).await;
        let client = &mut Client::new(&cluster);
        create_topic(client, "before", 1, &[]).await;
        backup::enable(client).await;
        let has_point = async || {
            cluster
                .image(cluster.random_node())
                .await
                .filter(|it| it.remote.backup.point > 0)
        };
        eventually("a restore point", has_point).await;
        cluster.nodes().for_each(|node| cluster.kill(node));

        let restored = Cluster::bootstrap_as(
            3,
            64 << 20,
            SETTINGS,
            Some((cluster.object_store.clone(), None)),
        )
        .await;
        let client = &mut Client::new(&restored);
        create_topic(client, "after", 1, &[]).await;
        assert_eq!(
            Vec::from_iter(audited_creations(client).await.into_keys()),
            ["after", "before"]
        );
    });
}
