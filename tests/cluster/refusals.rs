//! Nodes that do not belong, and bytes that are no node's.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};

use ringlane_schema::cluster::VersionRangeT;
use ringlane_schema::peer::{ConnectionKind, HeadT, HelloT, Packet, PacketT};
use ringlane_schema::{to_bytes, verified};

use crate::harness::*;
use crate::load::Load;
use crate::support::*;

#[track_caller]
pub fn assert_refused(mut broker: Broker, cause: &str) {
    broker.spawn();
    assert_eq!(broker.wait_exit().code(), Some(1));
    assert!(broker.log().lines().last().unwrap().contains(cause));
}

fn frame(head: &[u8]) -> Vec<u8> {
    let lead = [
        head.len() as u32 + 8,
        head.len() as u32,
        crc32fast::hash(head),
    ];
    [&lead.map(u32::to_le_bytes).concat(), head].concat()
}

pub fn greeting(
    to: i32,
    cluster_id: &str,
    version: u16,
    connection_kind: ConnectionKind,
) -> Vec<u8> {
    let (mut hello, mut packet) = (HelloT::default(), PacketT::default());
    (hello.version, hello.cluster_id) = (version, cluster_id.into());
    (hello.from.node, hello.to, hello.connection_kind) = (9, to, connection_kind);
    hello.versions = (version > 1).then_some(VersionRangeT::OWN);
    packet.head = HeadT::Hello(Box::new(hello));
    frame(&to_bytes(|builder| packet.pack(builder)))
}

fn connect(cluster: &Cluster) -> TcpStream {
    let stream = TcpStream::connect(cluster.peer_address(1)).unwrap();
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    stream
}

/// Sends the bytes, and returns what the node says before it closes the connection.
#[track_caller]
fn until_closed(mut stream: TcpStream, bytes: &[u8], half_closes: bool) -> Vec<u8> {
    // It may close before it has read everything.
    let _ = stream.write_all(bytes);
    if half_closes {
        let _ = stream.shutdown(Shutdown::Write);
    }
    let mut answer = Vec::new();
    if let Err(error) = stream.read_to_end(&mut answer) {
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
    }
    answer
}

#[test]
fn a_node_of_another_cluster_is_refused() {
    let cluster = Cluster::started(&[]);
    let mut stranger = cluster.configured(4);
    let flags = std::mem::replace(
        &mut stranger.flags,
        ["--node-id=4", "--shards=1"].map(String::from).into(),
    );
    stranger.start();
    stranger.stop();
    stranger.flags = flags;
    assert_refused(stranger, "belongs to another cluster");
    cluster.wait_for_voters(&ALL);
}

#[test]
fn a_second_node_with_a_live_ones_id_is_refused() {
    let cluster = Cluster::started(&[]);
    let load = Load::start(&cluster);
    let mut twin = cluster.configured(2);
    twin.set_flag("--cluster-listen", cluster.peer_address(4));
    assert_refused(twin, "node id 2 is already in use");
    load.finish_and_check(&cluster);
}

#[test]
fn no_cluster_is_founded_until_the_voter_lists_agree() {
    let mut cluster = Cluster::new(&[]);
    let (agreed, other) = (cluster.voter_list(&ALL), cluster.voter_list(&[1, 2, 3, 4]));
    cluster.node(3).set_flag("--voters", other);
    cluster.nodes.values_mut().for_each(Broker::spawn);
    for node in [1, 3] {
        wait_until("the complaint", || {
            cluster
                .node(node)
                .log()
                .contains("the voter lists disagree")
        });
    }
    assert!(!cluster.nodes.values().any(Broker::is_ready));

    cluster.stop(3);
    cluster.node(3).set_flag("--voters", agreed);
    cluster.start(&[3]);
    cluster.nodes.values_mut().for_each(Broker::wait_ready);
    cluster.up.extend(ALL);
    cluster.wait_for_voters(&ALL);
}

#[test]
fn an_unknown_version_is_told_so_and_garbage_closes_only_its_connection() {
    let cluster = Cluster::started(&[]);
    let load = Load::start(&cluster);
    let id = cluster.description()["cluster_id"]
        .as_str()
        .unwrap()
        .to_owned();

    for (version, reason) in [
        (99, "peer protocol version 99"),
        (1, "the cluster is at version 2, but node 9"),
    ] {
        let hello = greeting(1, &id, version, ConnectionKind::Controller);
        let answer = until_closed(connect(&cluster), &hello, false);
        let HeadT::ErrorResponse(refusal) =
            verified::<Packet>(&answer[12..]).unwrap().unpack().head
        else {
            panic!("it was not refused");
        };
        assert!(refusal.message.contains(reason), "{refusal:?}");
    }

    let mut random = fastrand::Rng::with_seed(1);
    let mut noise = |length: usize| -> Vec<u8> { (0..length).map(|_| random.u8(..)).collect() };
    let garbage = [
        b"GET / HTTP/1.1\r\n\r\n".to_vec(),
        vec![0; 4],
        vec![0xff; 64],
        frame(&noise(200)),
        frame(&[]),
    ];
    for bytes in &garbage {
        assert_eq!(until_closed(connect(&cluster), bytes, false), [0; 0]);
    }
    for connection_kind in [ConnectionKind::Controller, ConnectionKind::Live] {
        for bytes in &garbage[1..] {
            let mut stream = connect(&cluster);
            stream
                .write_all(&greeting(1, &id, 2, connection_kind))
                .unwrap();
            assert_eq!(stream.peek(&mut [0]).unwrap(), 1, "no welcome came");
            until_closed(stream, bytes, false);
        }
    }
    for length in [1, 3, 100, 100_000] {
        until_closed(connect(&cluster), &noise(length), true);
    }
    let _silent: Vec<_> = (0..100).map(|_| connect(&cluster)).collect();
    load.finish_and_check(&cluster);
}
