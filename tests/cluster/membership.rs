//! Nodes join and retire, and a single node grows into a cluster.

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
    cluster.text(&format!("cluster retire {controller}"));
    assert_eq!(cluster.node(controller).wait_exit().code(), Some(0));
    cluster.up.remove(&controller);
    cluster.wait_for_voters(&sorted(&others(controller)));
    assert_eq!(held(&cluster, TOPIC, 4), 3);
    load.finish_and_check(&cluster);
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
