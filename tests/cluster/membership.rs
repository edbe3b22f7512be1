//! Nodes join and retire, and a single node grows into a cluster.

use ringlane_protocol::messages::UnregisterBrokerRequest;

use crate::harness::*;
use crate::load::{Load, TOPIC};
use crate::support::*;

fn held(cluster: &Cluster, topic: &str, node: i32) -> usize {
    let partitions = cluster.settle(topic).into_iter();
    partitions
        .filter(|partition| partition.replica_nodes.contains(&node))
        .count()
}

#[test]
fn a_plain_broker_joins_takes_its_share_and_a_running_voter_retires() {
    let mut cluster = Cluster::started(&[]);
    cluster.add(4);
    let load = Load::start(&cluster);
    cluster.start(&[4]);
    cluster.wait_for_voters(&ALL);

    let plan = cluster.json("cluster rebalance --dry-run");
    assert_eq!(plan["state"], "planned");
    assert_eq!(held(&cluster, TOPIC, 4), 0);
    load.advance();
    assert_eq!(cluster.json("cluster rebalance")["moves"], plan["moves"]);
    assert_eq!(held(&cluster, TOPIC, 4), 2);
    assert_eq!(
        cluster.text("cluster rebalance"),
        "Nothing needs to move.\n"
    );

    let controller = cluster.controller();
    load.advance();
    let words = format!("cluster retire {controller}");
    cluster.assert_fails(&words, "2 of 2 voter(s) would be running");
    assert!(held(&cluster, TOPIC, controller) > 0);
    cluster.text(&format!("{words} --force"));
    assert_eq!(cluster.node(controller).wait_exit().code(), Some(0));
    cluster.up.remove(&controller);
    cluster.wait_for_voters(&sorted(&others(controller)));
    assert_eq!(held(&cluster, TOPIC, 4), 3);
    cluster.assert_refuses(controller, "has been retired");
    load.finish_and_check(&cluster);
}

#[test]
fn a_voter_that_was_retired_while_down_comes_back_only_with_an_empty_directory() {
    let mut cluster = Cluster::started(&[]);
    cluster.add(4);
    let voters = cluster.voter_list(&[1, 2, 3, 4]);
    cluster.node(4).set_flag("--voters", &voters);
    cluster.start(&[4]);
    cluster.wait_for_voters(&[1, 2, 3, 4]);
    cluster.kill(&[1]);
    cluster.wait_for_voters(&[1, 2, 3, 4]);
    cluster.assert_fails("cluster retire 2", "2 of 3 voter(s) would be running");
    cluster.text("cluster retire 1");
    cluster.wait_for_voters(&[2, 3, 4]);
    cluster.assert_refuses(1, "start it with an empty --data-dir");
    cluster.wait_for_voters(&[2, 3, 4]);

    // Kafka's own tools have no way to insist.
    let request = UnregisterBrokerRequest {
        broker_id: 2,
        is_forced: false,
    };
    let response = cluster.any_client().call(&request);
    assert!(response.error_message.unwrap().contains("retire 2 --force"));

    let retired = cluster.take_disk(1);
    cluster.start(&[1]);
    cluster.wait_for_voters(&[1, 2, 3, 4]);
    cluster.stop(1);
    cluster.put_disk(1, retired);
    cluster.assert_refuses(1, "has been retired");
}

#[test]
fn a_node_that_was_retired_while_frozen_stops_though_the_controller_has_changed() {
    let mut cluster = Cluster::started_with_a_plain_broker();
    let controller = cluster.controller();
    cluster.freeze(4);
    cluster.text("cluster retire 4");
    cluster.stop(controller);
    cluster.controller();
    cluster.start(&[controller]);
    cluster.thaw(4);
    assert_eq!(cluster.node(4).wait_exit().code(), Some(0));
}

#[test]
fn a_running_node_that_is_retired_while_another_is_down_stops_in_good_order() {
    let mut cluster = Cluster::started_with_a_plain_broker();
    cluster.kill(&[3]);
    cluster.wait_for_voters(&ALL);
    cluster.text("cluster retire 4");
    assert_eq!(cluster.node(4).wait_exit().code(), Some(0));
}

#[test]
fn a_shrink_that_leaves_a_partition_no_replica_to_spare_needs_force() {
    let mut cluster = Cluster::started_with_a_plain_broker();
    cluster.create_on("roomy", &[&[1, 2, 3, 4]], &[]);
    cluster.text("cluster retire 4 --shrink --dry-run");
    cluster.create_on("strict", &[&[1, 2, 3, 4]], &[("min.insync.replicas", "3")]);
    cluster.assert_fails("cluster retire 4 --shrink", "needs 3 in sync");
    assert_eq!(held(&cluster, "roomy", 4), 1);
    cluster.text("cluster retire 4 --shrink --force");
    assert_eq!(cluster.node(4).wait_exit().code(), Some(0));
}

#[test]
fn a_partition_that_waits_for_a_dead_node_goes_on_once_that_is_retired() {
    let mut cluster = Cluster::started(&[]);
    cluster.add(4);
    cluster.add(5);
    cluster.start(&[4, 5]);
    cluster.wait_for_voters(&ALL);
    cluster.create_on("t", &[&[4, 5]], &[]);
    cluster.produce("t", 0, ["kept"]);
    cluster.kill(&[4, 5]);
    cluster.wait_for_voters(&ALL);
    // A copy leads only after its log has been compared with another's.
    let copy = cluster.back_up(4);
    cluster.put_disk(4, copy);
    cluster.start(&[4]);
    cluster.wait_for_voters(&ALL);
    assert_eq!(cluster.partitions("t")[0].leader_id, -1);
    cluster.text("cluster retire 5 --force");
    assert_eq!(cluster.agreed_values("t", 0), ["kept"]);
}

#[test]
fn a_dead_voter_is_replaced_by_one_with_another_id() {
    let mut cluster = Cluster::started(&[]);
    cluster.add(4);
    let load = Load::start(&cluster);
    cluster.kill(&[3]);
    let voters = cluster.voter_list(&[1, 2, 4]);
    cluster.node(4).set_flag("--voters", &voters);
    cluster.start(&[4]);
    cluster.wait_for_voters(&[1, 2, 3, 4]);
    cluster.text("cluster retire 3");
    cluster.wait_for_voters(&[1, 2, 4]);
    assert_eq!(held(&cluster, TOPIC, 4), 3);

    // Nodes 2 and 4 are a majority only if 4 votes and 3 does not.
    load.advance();
    cluster.kill(&[1]);
    load.advance();
    cluster.start(&[1]);
    load.finish_and_check(&cluster);
}

#[test]
fn a_single_node_grows_into_three_and_can_then_be_lost() {
    let mut cluster = Cluster::new(&[]);
    let flags = std::mem::replace(
        &mut cluster.node(1).flags,
        ["--shards=1", "--memory=64MiB", "--set=broker.rack=rack-1"]
            .map(String::from)
            .into(),
    );
    cluster.start(&[1]);
    let load = Load::start(&cluster);
    cluster.commit("g", TOPIC, 5);

    cluster.stop(1);
    cluster.node(1).flags = flags;
    cluster.start(&ALL);
    cluster.wait_for_voters(&ALL);
    load.advance();
    cluster.text("cluster rebalance --replication-factor 3");
    for topic in [TOPIC, "__consumer_offsets"] {
        wait_until("three replicas", || {
            cluster
                .settle(topic)
                .iter()
                .all(|partition| partition.isr_nodes.len() == 3)
        });
    }

    cluster.kill(&[1]);
    assert_eq!(cluster.committed("g", TOPIC), 5);
    load.finish_and_check(&cluster);
}
