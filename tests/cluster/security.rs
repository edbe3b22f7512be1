//! A cluster with everything on, and nodes that lack its secret or its certificates.

use serde_json::Value;

use crate::harness::{ALL, Cluster, others};
use crate::support::*;

const SECRET: &str = "a secret of enough bytes\n";

fn protect(node: &mut Broker, authority: &Authority, secret: &str) {
    let file = node.home.path().join("secret");
    std::fs::write(&file, secret).unwrap();
    node.flags.extend(authority.identity("broker"));
    node.set_flag("--cluster-tls-ca", authority.path("ca.pem"));
    node.set_flag("--cluster-secret", file.display());
}

#[test]
fn users_acls_and_records_outlive_the_controller_and_reach_a_new_disk() {
    let (authority, mut cluster) = (
        Authority::new("ca"),
        Cluster::new(&["authorizer.enable=true"]),
    );
    let ports = ALL.map(|node| {
        protect(cluster.node(node), &authority, SECRET);
        cluster.node(node).bootstrap_admin();
        cluster.node(node).listen("sasl_ssl")
    });
    cluster.start(&ALL);
    let at = |node: i32, user| {
        Session::at(&ports[node as usize - 1])
            .with([authority.trust()])
            .as_user(user)
    };
    let admin = at(1, "admin");
    wait_until("three live nodes", || {
        admin
            .pipe(
                "topic create orders --partitions 3 -r 3 --if-not-exists",
                "",
            )
            .is_ok()
    });
    admin.pipe("user create ann", &password_of("ann")).unwrap();
    admin.run("acl allow --principal ann --operation read,write --topic orders");
    let lines: String = (0..3000).map(|line| format!("{line:01000}\n")).collect();
    at(1, "ann").pipe("produce orders", &lines).unwrap();

    let described: Value = eventually("a controller", || {
        let described: Value =
            serde_json::from_str(&admin.pipe("cluster describe --json", "").ok()?).unwrap();
        described["controller_id"].is_i64().then_some(described)
    });
    let controller = described["controller_id"].as_i64().unwrap() as i32;
    cluster.kill(&[controller]);
    let ann = at(others(controller)[0], "ann");
    ann.pipe("produce orders", "after\n").unwrap();
    ann.assert_fails("topic delete orders", "TOPIC_AUTHORIZATION_FAILED");

    cluster.wipe(controller);
    cluster.start(&[controller]);
    assert_eq!(
        at(controller, "ann")
            .run("consume orders --until-end")
            .lines()
            .count(),
        3001
    );
    wait_until("the new disk to be filled", || {
        cluster.nodes[&controller]
            .metrics()
            .sum("ringlane_stored_bytes")
            > 3e6
    });
}

#[test]
fn a_node_without_the_secret_or_the_authority_is_kept_out_and_told_why() {
    let (authority, other) = (Authority::new("ca"), Authority::new("other"));
    let mut cluster = Cluster::new(&[]);
    ALL.into_iter()
        .for_each(|node| protect(cluster.node(node), &authority, SECRET));
    cluster.start(&ALL);

    let refused = |cluster: &Cluster, mut stranger: Broker, told: &str, logged: &str| {
        stranger.spawn();
        wait_until(told, || stranger.log().contains(told));
        wait_until(logged, || {
            cluster
                .nodes
                .values()
                .any(|node| node.log().contains(logged))
        });
        assert!(!stranger.is_ready());
    };
    let stranger = |cluster: &Cluster, authority, secret| {
        let mut node = cluster.configured(4);
        protect(&mut node, authority, secret);
        node
    };
    refused(
        &cluster,
        stranger(&cluster, &authority, "another secret, as long"),
        "--cluster-secret",
        "it has another secret",
    );
    refused(
        &cluster,
        stranger(&cluster, &other, SECRET),
        "not from a trusted authority",
        "UnknownCA",
    );
    refused(
        &cluster,
        cluster.configured(4),
        "cannot reach",
        "does not speak TLS",
    );
    let mut without_secret = cluster.configured(4);
    without_secret.flags.extend(authority.identity("broker"));
    without_secret.set_flag("--cluster-tls-ca", authority.path("ca.pem"));
    refused(
        &cluster,
        without_secret,
        "Start this node with --cluster-secret",
        "it offers no secret",
    );

    // Saved on another system, it is the same secret.
    stranger(&cluster, &authority, &SECRET.replace('\n', "\r\n")).start();
}
