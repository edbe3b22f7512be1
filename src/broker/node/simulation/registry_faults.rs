//! The schema registry under faults: an acknowledged schema keeps its id and its version, on every node.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use ringlane_protocol::messages::CallRegistryRequest;
use serde_json::{Value, json};

use super::client::Client;
use super::cluster::{Cluster, eventually};
use super::history::History;
use super::workload::{pause, spawn_workload};
use super::{backup, faults, try_seeds};

/// The id and the version that each schema was given, by its number.
type Acknowledged = BTreeMap<u32, (u64, u64)>;

fn request(target: String, number: u32) -> CallRegistryRequest {
    let schema = json!({"type": "record", "name": "R", "fields": [{"name": format!("f{number}"), "type": "int", "default": 0}]});
    CallRegistryRequest {
        method: "POST".into(),
        target,
        body: json!({"schema": schema.to_string()}).to_string().into(),
    }
}

fn place_in(body: &[u8]) -> Option<(u64, u64)> {
    let answer: Value = serde_json::from_slice(body).unwrap();
    answer["id"].as_u64().zip(answer["version"].as_u64())
}

async fn register(client: &mut Client, number: u32) -> Option<(u64, u64)> {
    place_in(
        &client
            .call_any(&request(
                format!("/subjects/s{}/versions", number % 3),
                number,
            ))
            .await?
            .body,
    )
}

async fn assert_every_node_has(cluster: &Rc<Cluster>, acknowledged: &Acknowledged) {
    let client = &mut Client::new(cluster);
    for node in cluster.nodes() {
        for (&number, &place) in acknowledged {
            let look_up = request(format!("/subjects/s{}", number % 3), number);
            let answer = eventually("the registry", async || {
                client
                    .call(node.id, &look_up)
                    .await
                    .filter(|it| it.status < 500)
            })
            .await;
            assert_eq!(
                place_in(&answer.body),
                Some(place),
                "schema {number} on node {}",
                node.id
            );
        }
    }
    assert_eq!(
        BTreeSet::from_iter(acknowledged.values().map(|it| it.0)).len(),
        acknowledged.len()
    );
}

#[test]
fn no_fault_loses_a_schema_or_gives_it_two_ids() {
    try_seeds(3, async || {
        let (cluster, history) = (
            Cluster::bootstrap(fastrand::i32(3..=4)).await,
            Rc::<History>::default(),
        );
        let acknowledged = Rc::new(RefCell::new(Acknowledged::new()));
        for _ in 0..4 {
            spawn_workload(
                &cluster,
                &history,
                acknowledged.clone(),
                async |client, _, acknowledged| {
                    pause(1000).await;
                    // Clients often race for the same schema, and at times repeat an old one.
                    let number = (acknowledged.borrow().keys().last().unwrap_or(&0) + 3)
                        .saturating_sub(fastrand::u32(..5));
                    let place = register(client, number).await?;
                    assert_eq!(
                        *acknowledged.borrow_mut().entry(number).or_insert(place),
                        place
                    );
                    Some(())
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
        assert!(!acknowledged.borrow().is_empty());
        assert_every_node_has(&cluster, &acknowledged.take()).await;
        cluster.nodes().for_each(|node| cluster.kill(node));
    });
}

#[test]
fn a_restored_cluster_has_the_schemas_of_its_backup() {
    try_seeds(1, async || {
        let (cluster, mut acknowledged) = (Cluster::bootstrap(3).await, Acknowledged::new());
        let client = &mut Client::new(&cluster);
        for number in 0..5 {
            acknowledged.insert(
                number,
                eventually("a registration", async || register(client, number).await).await,
            );
        }
        backup::enable(client).await;
        eventually("a restore point", async || {
            cluster
                .image(cluster.random_node())
                .await
                .filter(|it| it.remote.backup.point > 0)
        })
        .await;
        cluster.nodes().for_each(|node| cluster.kill(node));

        let restored = Cluster::restore(3, &cluster.object_store, None).await;
        let client = &mut Client::new(&restored);
        acknowledged.insert(
            5,
            eventually("a registration", async || register(client, 5).await).await,
        );
        assert_every_node_has(&restored, &acknowledged).await;
    });
}
