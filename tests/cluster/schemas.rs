//! The schema registry on three nodes.

use std::collections::BTreeSet;
use std::thread;

use serde_json::json;

use crate::harness::*;
use crate::support::*;

#[test]
fn racing_nodes_agree_on_every_id_and_keep_them_when_the_leader_dies() {
    let mut cluster = Cluster::new(&[]);
    let registries = ALL.map(|node| cluster.node(node).serve_registry());
    cluster.start(&ALL);
    let register = |registry: &Registry, subject: &str, field: &str| {
        let attempt = || {
            registry
                .call(
                    &format!("POST /subjects/{subject}/versions"),
                    &avro_with(&[field]),
                )
                .1["id"]
                .as_i64()
        };
        eventually("a registration", attempt)
    };
    let race = |place: usize| {
        Vec::from_iter((0..20).map(|n| {
            [format!("all{n}"), format!("own{n}_{place}")]
                .map(|it| register(&registries[place], &it, &it))
        }))
    };
    let ids = thread::scope(|scope| {
        [0, 1, 2]
            .map(|place| scope.spawn(move || race(place)))
            .map(|it| it.join().unwrap())
    });
    assert!((0..20).all(|n| ids.iter().all(|it| it[n][0] == ids[0][n][0])));
    let distinct = BTreeSet::from_iter(ids.iter().flatten().flatten());
    assert_eq!(distinct.len(), 80);

    let leader = cluster.settle("__ringlane_schemas")[0].leader_id;
    cluster.kill(&[leader]);
    let survivors = others(leader).map(|node| &registries[node as usize - 1]);
    let last = register(survivors[0], "last", "last");
    assert!(!distinct.contains(&last));
    // At once, and through another node.
    assert_eq!(
        survivors[1].ask("GET /subjects/last/versions/latest")["id"],
        last
    );
    for registry in survivors {
        assert_eq!(registry.ask("GET /subjects/all7/versions"), json!([1]));
        assert_eq!(
            registry.ask("GET /subjects/own7_1/versions/1")["id"],
            ids[1][7][1]
        );
    }
}

#[test]
fn without_a_leader_a_node_answers_what_it_knows_and_gives_no_verdict() {
    let mut cluster = Cluster::new(&[]);
    let registries = ALL.map(|node| cluster.node(node).serve_registry());
    cluster.start(&ALL);
    let schema = avro_with(&["a"]);
    eventually("a registration", || {
        registries[0].call("POST /subjects/s/versions", &schema).1["id"].as_i64()
    });
    let [survivor, other] = others(cluster.settle("__ringlane_schemas")[0].leader_id);
    let registry = &registries[survivor as usize - 1];
    assert_eq!(registry.ask("GET /subjects"), json!(["s"]));

    cluster.kill(&others(survivor));
    assert_eq!(registry.ask("GET /subjects"), json!(["s"]));
    assert_eq!(
        registry.call("POST /subjects/s/versions", &schema).1["id"],
        1
    );
    thread::scope(|scope| {
        for line in [
            "POST /compatibility/subjects/s/versions",
            "POST /subjects/new/versions",
            "GET /schemas/ids/2",
        ] {
            let schema = &schema;
            scope.spawn(move || assert_eq!(registry.call(line, schema).0, 503, "{line}"));
        }
    });
    cluster.start(&[other]);
    eventually("a registration", || {
        registry.call("POST /subjects/new/versions", &schema).1["id"].as_i64()
    });
}
