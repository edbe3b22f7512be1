//! Cluster ports beyond loopback, with client logins and no `--cluster-secret`.
//!
//! Each test runs in a network namespace of its own, which nothing else can reach.

use std::fs;
use std::io::{Read, Write};
use std::net::{IpAddr, Ipv4Addr, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use ringlane_schema::peer::{ConnectionKind, HeadT, Packet};
use ringlane_schema::verified;

use crate::harness::*;
use crate::load::Load;
use crate::namespace;
use crate::refusals::{assert_refused, greeting};
use crate::rotation::{assert_kept_out, exceptions, roll};
use crate::support::*;

const HOST: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));
/// ACLs are on, and the tests' anonymous clients still get through.
const ACLS: [&str; 2] = [
    "--set=authorizer.enable=true",
    "--set=super.users=User:ANONYMOUS",
];

fn in_namespace(test: impl FnOnce(Cluster)) {
    let setup = format!("ip address add {HOST}/32 dev lo");
    namespace::enter(&setup, || test(Cluster::with_peer_host(HOST, &[])));
}

/// Greets as a node that has no secret. Fails with the reason if it is refused.
pub fn call_without_secret(cluster: &Cluster, node: i32, id: &str) -> Result<TcpStream, String> {
    let mut stream = TcpStream::connect(cluster.peer_address(node)).unwrap();
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    stream
        .write_all(&greeting(node, id, 2, ConnectionKind::Calls))
        .unwrap();
    let mut length = [0; 4];
    // The node may close it at any moment, if it begins to require the secret.
    stream
        .read_exact(&mut length)
        .map_err(|error| error.to_string())?;
    let mut frame = vec![0; u32::from_le_bytes(length) as usize];
    stream.read_exact(&mut frame).unwrap();
    match verified::<Packet>(&frame[8..]).unwrap().unpack().head {
        HeadT::Welcome(_) => Ok(stream),
        HeadT::ErrorResponse(refusal) => Err(refusal.message),
        other => panic!("{other:?}"),
    }
}

pub fn cluster_id(cluster: &Cluster) -> String {
    let described = cluster.description();
    described["cluster_id"].as_str().unwrap().into()
}

fn is_secured(cluster: &Cluster, node: i32, id: &str) -> bool {
    call_without_secret(cluster, node, id).is_err_and(|it| it.contains("--cluster-secret"))
}

/// Copies the node's generated secret as an operator would.
fn copy_secret(from: &Broker) -> PathBuf {
    let (file, copy) = (
        from.data_dir.join("cluster.secret"),
        from.home.path().join("copy"),
    );
    let mode = |name| {
        fs::metadata(from.data_dir.join(name))
            .unwrap()
            .permissions()
            .mode()
            & 0o777
    };
    let holders = ["cluster.secret", "controller", "metadata-copy"];
    assert_eq!(holders.map(mode), [0o600, 0o700, 0o700]);
    fs::copy(file, &copy).unwrap();
    copy
}

/// Returns the cluster's id, and a load on it. Node 1 has ACLs at its next start.
fn start_and_stop_node_1_for_acls(cluster: &mut Cluster) -> (String, Load) {
    cluster.start(&ALL);
    cluster.wait_for_voters(&ALL);
    let (id, load) = (cluster_id(cluster), Load::start(cluster));
    cluster.stop(1);
    cluster.node(1).flags.extend(ACLS.map(String::from));
    (id, load)
}

#[track_caller]
fn assert_exits_for_the_secret(node: &mut Broker) {
    assert_eq!(node.wait_exit().code(), Some(1));
    let log = node.log();
    assert!(log.lines().last().unwrap().contains("--cluster-secret"));
}

#[test]
#[ignore = "needs user namespaces and `ip`"]
fn no_cluster_with_acls_is_founded_without_a_secret() {
    in_namespace(|mut cluster| {
        // One such node is enough, and it need not be the founder.
        cluster.node(2).flags.extend(ACLS.map(String::from));
        cluster.nodes.values_mut().for_each(Broker::spawn);
        let secret = cluster.node(1).home.path().join("secret");
        fs::write(&secret, "a secret of enough bytes").unwrap();
        for node in cluster.nodes.values_mut() {
            assert_exits_for_the_secret(node);
            node.set_flag("--cluster-secret", secret.display());
        }
        cluster.start(&ALL);
        cluster.wait_for_voters(&ALL);
        assert!(!cluster.node(1).data_dir.join("cluster.secret").exists());
    });
}

#[test]
#[ignore = "needs user namespaces and `ip`"]
fn a_lone_node_needs_a_secret_if_callers_from_other_hosts_must_log_in() {
    in_namespace(|_| {
        let authority = Authority::new("ca");
        let cases = [
            ("sasl_plaintext://0.0.0.0:0", "0.0.0.0:0", true),
            ("ssl://0.0.0.0:0", "192.0.2.1:0", true),
            ("sasl_plaintext://0.0.0.0:0", "127.0.0.1:0", false),
            ("plaintext://0.0.0.0:0", "0.0.0.0:0", false),
        ];
        // Each has an anonymous listener on loopback too.
        for (listener, cluster_port, is_refused) in cases {
            let mut broker = Broker::new(&["--shards=1", "--cluster-listen", cluster_port]);
            broker.flags.push(format!("--listen={listener}"));
            broker.flags.extend(authority.identity("broker"));
            broker.set_flag("--tls-client-ca", authority.path("ca.pem"));
            match is_refused {
                true => assert_refused(broker, "--cluster-secret"),
                false => broker.start(),
            }
        }
    });
}

#[test]
#[ignore = "needs user namespaces and `ip`"]
fn a_cluster_that_gets_acls_secures_its_ports_and_locks_no_node_out() {
    in_namespace(|mut cluster| {
        let (id, load) = start_and_stop_node_1_for_acls(&mut cluster);
        // Node 3 is down while the secret is handed out.
        cluster.kill(&[3]);
        cluster.start(&[1]);
        wait_until("the controller to say whom it waits for", || {
            let says_so = |node: &Broker| node.log().contains("or are retired nodes=[3]");
            cluster.nodes.values().any(says_so)
        });
        load.advance();
        let strangers = [1, 2].map(|node| call_without_secret(&cluster, node, &id).unwrap());

        cluster.start(&[3]);
        for mut stranger in strangers {
            assert_eq!(stranger.read(&mut [0]).unwrap(), 0, "it is still open");
        }
        wait_until("every port to be secured", || {
            ALL.iter().all(|&node| is_secured(&cluster, node, &id))
        });
        load.advance();

        // A node that starts alone cannot learn from the others that the secret is required.
        cluster.kill(&ALL);
        cluster.node(2).spawn();
        wait_until("its port", || {
            TcpStream::connect(cluster.peer_address(2)).is_ok()
        });
        assert!(is_secured(&cluster, 2, &id));
        // The metadata log restores a file that is lost.
        fs::remove_file(cluster.node(3).data_dir.join("cluster.secret")).unwrap();
        cluster.start(&[1, 3]);
        cluster.node(2).wait_ready();
        cluster.up.insert(2);
        cluster.settle(crate::load::TOPIC);

        cluster.kill(&[2]);
        cluster.wipe(2);
        cluster.node(2).spawn();
        assert_exits_for_the_secret(cluster.node(2));
        let copy = copy_secret(cluster.node(3));
        cluster.node(2).set_flag("--cluster-secret", copy.display());
        cluster.start(&[2]);
        load.finish_and_check(&cluster);
    });
}

#[test]
#[ignore = "needs user namespaces and `ip`"]
fn a_lone_node_with_acls_secures_the_port_that_it_opens_to_grow() {
    in_namespace(|mut cluster| {
        let first = cluster.node(1);
        let flags = std::mem::replace(&mut first.flags, ACLS.map(String::from).into());
        first.start();
        first.stop();
        first.flags.extend(flags);
        cluster.start(&[1]);
        let id = cluster_id(&cluster);
        wait_until("the port to be secured", || is_secured(&cluster, 1, &id));

        let copy = copy_secret(cluster.node(1));
        for node in [2, 3] {
            cluster
                .node(node)
                .set_flag("--cluster-secret", copy.display());
        }
        cluster.start(&[2, 3]);
        cluster.wait_for_voters(&ALL);
    });
}

#[test]
#[ignore = "needs user namespaces and `ip`"]
fn a_generated_secret_gives_way_to_the_operators_one_node_at_a_time() {
    in_namespace(|mut cluster| {
        let (id, load) = start_and_stop_node_1_for_acls(&mut cluster);
        cluster.start(&[1]);
        wait_until("every port to be secured", || {
            ALL.iter().all(|&node| is_secured(&cluster, node, &id))
        });
        cluster.settle(crate::load::TOPIC);

        let generated = copy_secret(cluster.node(1));
        let own = generated.with_file_name("own");
        fs::write(&own, "a secret of enough bytes").unwrap();
        let flag = |name, file: &PathBuf| format!("--cluster-{name}={}", file.display());
        let both = [flag("secret", &own), flag("previous-secret", &generated)];
        roll(&mut cluster, &load, &both);
        assert_eq!(exceptions(&cluster), [0.0, 3.0, 0.0]);
        roll(&mut cluster, &load, &both[..1]);
        assert_eq!(exceptions(&cluster), [0.0; 3]);
        assert_kept_out(
            &cluster,
            &[flag("secret", &generated)],
            "it has another secret",
        );
        load.finish_and_check(&cluster);
    });
}
