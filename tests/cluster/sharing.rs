//! Nodes with many shards share their connections to each other.

use crate::harness::*;
use crate::load::Load;
use crate::rotation::roll;
use crate::support::*;

const WIDE: &str = "wide";
/// Enough for nearly every pair of shards to have a replica in common.
const PARTITIONS: i32 = 600;
/// Direct and shared ones for live replication and for calls, the controller's, and two for probes.
const MOST_FROM_ONE_NODE: usize = (16 + 4) + (4 + 1) + 1 + 2;

/// The established connections that the node has accepted on its cluster port.
fn accepted(cluster: &Cluster, node: i32) -> usize {
    let port = format!(":{:04X}", cluster.peer_address(node).port());
    let is_accepted = |line: &&str| {
        let fields = Vec::from_iter(line.split_whitespace());
        fields[1].ends_with(&port) && fields[3] == "01"
    };
    let table = std::fs::read_to_string("/proc/net/tcp").unwrap();
    table.lines().filter(is_accepted).count()
}

/// Small and large records reach every replica, in partitions of many shards.
fn check_replication(cluster: &Cluster) {
    cluster.settle(WIDE);
    for partition in (0..PARTITIONS).step_by(41) {
        cluster.produce(WIDE, partition, ["small"]);
        cluster.produce(WIDE, partition, &[vec![partition as u8; 300_000]]);
        cluster.agreed_log(WIDE, partition);
    }
}

#[test]
fn many_shards_replicate_over_few_connections_with_tls_and_while_the_secret_changes() {
    let files = Authority::new("cluster");
    let [old, new] =
        ["old", "new"].map(|it| files.write(it, format!("the {it} secret, long enough")));
    let flags = |secrets: &[String]| {
        let trust = format!("--cluster-tls-ca={}", files.path("ca.pem"));
        [&files.identity("broker")[..], &[trust], secrets].concat()
    };
    let mut cluster = Cluster::new(&[]);
    for (node, shards) in ALL.into_iter().zip([7, 9, 11]) {
        let broker = cluster.node(node);
        broker.set_flag("--shards", shards);
        broker.set_flag("--memory", "256MiB");
        broker
            .flags
            .extend(flags(&[format!("--cluster-secret={old}")]));
    }
    cluster.start(&ALL);
    cluster.wait_for_voters(&ALL);
    cluster.create(WIDE, PARTITIONS, 3);
    check_replication(&cluster);
    for node in ALL {
        let count = accepted(&cluster, node);
        assert!(count <= 2 * MOST_FROM_ONE_NODE, "node {node} has {count}");
    }

    let load = Load::start(&cluster);
    let secrets = [
        format!("--cluster-secret={new}"),
        format!("--cluster-previous-secret={old}"),
    ];
    roll(&mut cluster, &load, &flags(&secrets));
    check_replication(&cluster);
    load.finish_and_check(&cluster);
}
