//! How nodes find and dial each other: names, advertised addresses, backoff and descriptors.
//!
//! In the tests with names, node N is the host `node-N`, with its own hosts file, in the test's namespace.

use std::fs;
use std::net::{Ipv4Addr, TcpListener, TcpStream, UdpSocket};
use std::time::{Duration, Instant};

use crate::harness::*;
use crate::load::{Load, TOPIC};
use crate::namespace;
use crate::open_port::{call_without_secret, cluster_id};
use crate::support::*;

/// An address of the namespace that no name leads to.
const UNNAMED: &str = "192.0.2.9";

fn with_names(test: impl FnOnce(Cluster)) {
    let setup = "for n in 1 2 3 4 9; do ip address add 192.0.2.$n/32 dev lo; done";
    namespace::enter(setup, || {
        let mut cluster = Cluster::new(&[]);
        let entry = |node| format!("{node}@node-{node}:{}", cluster.peer_address(node).port());
        let voters = ALL.map(entry).join(",");
        for (id, node) in &mut cluster.nodes {
            let place = node.flags.iter().position(|it| it == "--cluster-listen");
            node.flags.drain(place.unwrap()..place.unwrap() + 2);
            node.set_flag("--voters", &voters);
            for (file, text) in [
                ("hosts", ""),
                ("resolv.conf", "nameserver 127.0.0.53\n"),
                ("nsswitch.conf", "hosts: files dns\n"),
                ("hostname", &format!("node-{id}")),
            ] {
                fs::write(node.home.path().join(file), text).unwrap();
            }
            let script = r#"for f in hosts resolv.conf nsswitch.conf; do mount --bind $f /etc/$f || exit; done
                hostname -F hostname && exec "$@""#;
            let wrapper = ["unshare", "--mount", "--uts", "sh", "-c", script, "sh"];
            node.wrapper = wrapper.map(String::from).into();
        }
        test(cluster)
    });
}

/// What one node resolves the names of nodes 1 to 3 to. An empty address leaves the name out.
fn set_hosts(cluster: &Cluster, node: i32, addresses: [&str; 3]) {
    let known = ALL.iter().zip(addresses).filter(|(_, ip)| !ip.is_empty());
    let lines: String = known.map(|(id, ip)| format!("{ip} node-{id}\n")).collect();
    fs::write(cluster.nodes[&node].home.path().join("hosts"), lines).unwrap();
}

const PUBLISHED: [&str; 3] = ["192.0.2.1", "192.0.2.2", "192.0.2.3"];

fn is_listening(cluster: &Cluster, node: i32, ip: &str) -> bool {
    TcpStream::connect((ip, cluster.peer_address(node).port())).is_ok()
}

fn start_on_every_interface(cluster: &mut Cluster) {
    for node in cluster.nodes.values_mut() {
        let own = [
            format!("--listen=0.0.0.0:{}", node.address().port()),
            format!("--admin-listen={}", node.admin_port),
        ];
        node.spawn_with_only(&[&own[..], &node.flags].concat());
    }
    cluster.nodes.values_mut().for_each(Broker::wait_ready);
    cluster.up.extend(ALL);
}

#[test]
#[ignore = "needs user namespaces and `ip`"]
fn the_documented_start_works_where_each_host_resolves_its_own_name_to_loopback() {
    with_names(|mut cluster| {
        for node in ALL {
            let mut addresses = PUBLISHED;
            addresses[node as usize - 1] = "127.0.1.1";
            set_hosts(&cluster, node, addresses);
        }
        fs::write(cluster.node(3).home.path().join("hostname"), "localhost").unwrap();
        start_on_every_interface(&mut cluster);
        let hosts = eventually("three live nodes", || {
            let brokers = cluster.client(1).call(&metadata_request("none")).brokers;
            (brokers.len() == 3).then(|| Vec::from_iter(brokers.into_iter().map(|it| it.host)))
        });
        assert_eq!(hosts, ["node-1", "node-2", "node-3"]);
        Load::start(&cluster).finish_and_check(&cluster);
    });
}

#[test]
#[ignore = "needs user namespaces and `ip`"]
fn a_loopback_name_opens_no_more_than_the_other_voters_need() {
    with_names(|mut cluster| {
        (ALL.into_iter()).for_each(|node| set_hosts(&cluster, node, ["127.0.1.1"; 3]));
        start_on_every_interface(&mut cluster);
        for node in ALL {
            assert!(!is_listening(&cluster, node, UNNAMED));
            assert!(!is_listening(&cluster, node, PUBLISHED[node as usize - 1]));
        }
        cluster.kill(&ALL);

        // Here the route to an address of the namespace starts at that address.
        set_hosts(&cluster, 1, ["127.0.1.1", "192.0.2.4", ""]);
        cluster.node(1).spawn();
        wait_until("the port", || is_listening(&cluster, 1, "192.0.2.4"));
        assert!(!is_listening(&cluster, 1, UNNAMED));
    });
}

#[test]
#[ignore = "needs user namespaces and `ip`"]
fn names_that_resolve_late_are_waited_for_and_a_changed_address_is_followed() {
    with_names(|mut cluster| {
        set_hosts(&cluster, 2, ["", "127.0.1.1", ""]);
        set_hosts(&cluster, 3, ["", "", "198.51.100.3"]);
        for node in cluster.nodes.values_mut() {
            node.spawn();
            wait_until("the reason", || node.log().contains("waiting for names"));
        }
        cluster.node(1).stop();
        cluster.node(1).spawn();
        (ALL.into_iter()).for_each(|node| set_hosts(&cluster, node, PUBLISHED));
        cluster.nodes.values_mut().for_each(Broker::wait_ready);
        cluster.up.extend(ALL);
        cluster.wait_for_voters(&ALL);

        let load = Load::start(&cluster);
        cluster.kill(&[3]);
        let moved = ["192.0.2.1", "192.0.2.2", "192.0.2.4"];
        (ALL.into_iter()).for_each(|node| set_hosts(&cluster, node, moved));
        cluster.start(&[3]);
        // Its followers must dial it at the new address.
        cluster.create_on("led-by-3", &[&[3, 1, 2]], &[]);
        cluster.produce("led-by-3", 0, ["a"]);
        assert_eq!(cluster.agreed_values("led-by-3", 0), ["a"]);
        load.finish_and_check(&cluster);
    });
}

#[test]
#[ignore = "needs user namespaces and `ip`"]
fn a_silent_name_server_costs_a_thread_for_each_name_and_stops_no_replication() {
    with_names(|mut cluster| {
        let _silent = UdpSocket::bind("127.0.0.53:53").unwrap();
        (ALL.into_iter()).for_each(|node| set_hosts(&cluster, node, PUBLISHED));
        cluster.start(&ALL);
        cluster.wait_for_voters(&ALL);
        cluster.create(TOPIC, 3, 3);
        let tasks = format!("/proc/{}/task", cluster.nodes[&1].pid());
        set_hosts(&cluster, 1, [""; 3]);
        cluster.kill(&[2]);
        cluster.start(&[2]);

        // Node 1 must dial node 2 anew, from each of its shards, to stay in sync.
        let began = Instant::now();
        cluster.create_on("t", &[&[2, 1][..]; 6], &[("min.insync.replicas", "2")]);
        for partition in 0..6 {
            cluster.produce("t", partition, ["a"]);
        }
        assert!(began.elapsed() < Duration::from_secs(9), "a dial waited");
        let names = fs::read_dir(tasks).unwrap().flatten();
        let names = names.filter_map(|task| fs::read_to_string(task.path().join("comm")).ok());
        assert!(names.filter(|name| name.trim() == "look-up").count() <= 2);
    });
}

#[test]
fn a_node_is_dialled_at_the_address_that_it_advertises() {
    let mut cluster = Cluster::started(&[]);
    let (listening, forwarded) = (
        cluster.peer_address(4),
        TcpListener::bind("127.0.0.1:0").unwrap(),
    );
    cluster.add(4);
    (cluster.node(4)).set_flag("--cluster-advertise", forwarded.local_addr().unwrap());
    let (passed, connections) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        for outer in forwarded.incoming().flatten() {
            let Ok(inner) = TcpStream::connect(listening) else {
                continue;
            };
            let _ = passed.send(());
            for (from, to) in [(&outer, &inner), (&inner, &outer)] {
                let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                std::thread::spawn(move || std::io::copy(&mut from, &mut to));
            }
        }
    });
    cluster.start(&[4]);
    cluster.create_on("t", &[&[4, 1, 2]], &[]);
    cluster.produce("t", 0, ["a"]);
    assert_eq!(cluster.agreed_values("t", 0), ["a"]);
    assert!(connections.try_iter().count() >= 2);
}

#[test]
fn a_dead_leader_is_dialled_as_seldom_by_many_shards_as_by_one() {
    // It stays the leader throughout, so its followers keep dialling it.
    let mut cluster = Cluster::started(&["broker.session.timeout.ms=60000"]);
    cluster.add(4);
    cluster.start(&[4]);
    cluster.create_on("t", &[&[4, 1, 2, 3][..]; 12], &[]);
    cluster.kill(&[4]);
    let address = (Ipv4Addr::LOCALHOST, cluster.peer_address(4).port());
    let listener = eventually("its port", || TcpListener::bind(address).ok());
    let count_for = |seconds| {
        let began = Instant::now();
        let is_in_time = |_: &_| began.elapsed() < Duration::from_secs(seconds);
        listener.incoming().take_while(is_in_time).count()
    };
    count_for(1);
    // Three nodes, each twice a second, and the controllers' own lane. Their six shards would make it 180.
    let dials = count_for(3);
    assert!((3..=50).contains(&dials), "{dials} dials");
}

#[test]
fn clients_at_the_connection_limit_leave_descriptors_for_replication() {
    const LIMIT: usize = 512;
    const ADMIN_CONNECTIONS: usize = 64;
    const LATER_PEER_CONNECTIONS: usize = 56;
    let mut cluster = Cluster::new(&[]);
    cluster
        .nodes
        .values_mut()
        .for_each(|node| node.set_flag("--shards", 2));
    cluster.node(1).wrapper = vec!["prlimit".into(), format!("--nofile={LIMIT}")];
    cluster.start(&ALL);
    cluster.wait_for_voters(&ALL);
    let (mut admin, id) = (cluster.client(1), cluster_id(&cluster));
    cluster.up.remove(&1);
    let connect = |_| TcpStream::connect(cluster.nodes[&1].address()).unwrap();
    let _idle: Vec<_> = (0..LIMIT).map(connect).collect();
    wait_until("the limit", || {
        (cluster.nodes[&1].log()).contains("cannot take another connection")
    });

    // Each partition has files open on every node, and each pair of shards its connections.
    let all = [("min.insync.replicas", "3"), ("segment.bytes", "1048576")];
    admin.call(&create_topic_request("t", 96, 3, &all));
    let value = vec![7; 300 << 10];
    for partition in 0..96 {
        let batch = batch_with(
            ringlane_protocol::batch::Compression::None,
            idempotent(admin.producer_id(), 0),
            [&value],
        );
        wait_until("a write to all three replicas", || {
            let outcome = match admin.topic("t").partitions.get(partition as usize) {
                Some(it) if it.leader_id == 1 => admin.produce("t", partition, batch.clone()),
                Some(it) if it.leader_id > 1 => {
                    (cluster.client(it.leader_id)).produce("t", partition, batch.clone())
                }
                _ => return false,
            };
            outcome.is_ok()
        });
    }

    let open = fs::read_dir(format!("/proc/{}/fd", cluster.nodes[&1].pid()));
    let free = LIMIT - open.unwrap().count();
    assert!(
        free >= ADMIN_CONNECTIONS + 2 * LATER_PEER_CONNECTIONS,
        "{free}"
    );
    // These stand for the connections of refills and moves, which only open when they are needed.
    let greet = |_| call_without_secret(&cluster, 1, &id).unwrap();
    let _peers: Vec<_> = (0..LATER_PEER_CONNECTIONS).map(greet).collect();

    let log = cluster.nodes[&1].log();
    assert!(!log.contains("Too many open files"), "{log}");
}
