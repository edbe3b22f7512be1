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
