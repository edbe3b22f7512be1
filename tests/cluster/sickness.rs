//! Nodes that run but are out of reach. Sick disks and firewalls need root, and are in tests/faults.

use ringlane_protocol::ErrorCode;

use crate::harness::*;
use crate::support::*;

#[test]
fn a_node_that_others_cannot_dial_is_reported_and_follows_but_does_not_lead() {
    let mut cluster = Cluster::started(&[]);
    let nobody_listens = cluster.peer_address(5);
    cluster.add(4);
    cluster
        .node(4)
        .set_flag("--cluster-advertise", nobody_listens);
    cluster.start(&[4]);
    cluster.create_on("t", &[&[4, 1, 2]], &[]);
    cluster.produce("t", 0, ["first"]);
    assert_eq!(cluster.agreed_values("t", 0), ["first"]);
    assert_ne!(cluster.partitions("t")[0].leader_id, 4);
    assert!(cluster.text("cluster describe").contains("unreachable"));
    cluster.assert_fails("cluster elect --topic t", "impaired");
    let is_logged = |node: &Broker| node.log().contains("this node cannot dial");
    wait_until("the cause to be logged", || is_logged(cluster.node(1)));

    cluster.stop(4);
    let right = cluster.peer_address(4);
    cluster.node(4).set_flag("--cluster-advertise", right);
    cluster.start(&[4]);
    wait_until("node 4 to lead", || {
        cluster.command("cluster elect --topic t").output().unwrap();
        cluster.partitions("t")[0].leader_id == 4
    });
    assert_eq!(cluster.produce("t", 0, ["second"]), 1);
}

/// It cannot tell frozen voters from ones that have elected another leader.
#[test]
fn a_node_that_is_cut_off_takes_only_writes_that_it_cannot_lose_and_serves_reads() {
    let mut cluster = Cluster::started(&[]);
    cluster.create_on("t", &[&ALL], &[]);
    cluster.create_on("alone", &[&[1]], &[]);
    cluster.produce("t", 0, ["committed"]);
    let leader = cluster.settle("t")[0].leader_id;
    others(leader).into_iter().for_each(|it| cluster.freeze(it));
    wait_until("the node to notice", || {
        cluster.node(leader).log().contains("this node is cut off")
    });
    let write = |topic| {
        let request = produce_request(topic, 1, [(0, batch(["unreplicated"]))]);
        let response = cluster.client(leader).call(&request);
        response.responses[0].partition_responses[0].error_code
    };
    assert_eq!(write("t"), ErrorCode::NOT_LEADER_OR_FOLLOWER);
    assert_eq!(write("alone").is_error(), leader != 1);
    assert_eq!(cluster.replica(leader, "t", 0, 0, 1)[0].1, "committed");

    others(leader).into_iter().for_each(|it| cluster.thaw(it));
    assert_eq!(cluster.produce("t", 0, ["next"]), 1);
}
