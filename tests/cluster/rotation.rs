//! The secret and TLS between nodes are turned on and changed one node at a time, under load.

use crate::harness::*;
use crate::load::{Load, TOPIC};
use crate::support::*;

/// Restarts each node with these flags in place of its earlier ones for the cluster port.
#[track_caller]
pub fn roll(cluster: &mut Cluster, load: &Load, flags: &[String]) {
    for node in ALL {
        cluster.stop(node);
        protect(cluster.node(node), flags);
        cluster.start(&[node]);
        // It is in sync only if it can call the others, and the next stop needs them to call it.
        cluster.settle(TOPIC);
        load.advance();
    }
}

fn protect(node: &mut Broker, flags: &[String]) {
    let is_for_port = |flag: &str| {
        flag.contains('=') && (flag.starts_with("--cluster-") || flag.starts_with("--tls-"))
    };
    node.flags.retain(|flag| !is_for_port(flag));
    node.flags.extend_from_slice(flags);
}

/// A new node with these flags is refused, and some node logs this.
#[track_caller]
pub fn assert_kept_out(cluster: &Cluster, flags: &[String], logged: &str) {
    let mut stranger = cluster.configured(4);
    let count = |stranger: &Broker| -> usize {
        let all = cluster.nodes.values().chain([stranger]);
        all.map(|node| node.log().matches(logged).count()).sum()
    };
    let before = count(&stranger);
    protect(&mut stranger, flags);
    stranger.spawn();
    wait_until(logged, || count(&stranger) > before);
    assert!(!stranger.is_ready());
}

/// How many nodes make each exception: no secret, the previous secret, and no TLS.
pub fn exceptions(cluster: &Cluster) -> [f64; 3] {
    let all = Vec::from_iter(cluster.nodes.values().map(Broker::metrics));
    ["no_secret", "previous_secret", "no_tls"].map(|kind| {
        let label = format!("admits=\"{kind}\"");
        (all.iter()
            .map(|it| it.sum_with("ringlane_cluster_port_exception", &label)))
        .sum()
    })
}

#[test]
fn the_secret_is_turned_on_and_then_changed() {
    let files = Authority::new("unused");
    let [old, new] =
        ["old", "new"].map(|it| files.write(it, format!("the {it} secret, long enough")));
    let secret = |file| format!("--cluster-secret={file}");
    let mut cluster = Cluster::started(&[]);
    let load = Load::start(&cluster);

    roll(
        &mut cluster,
        &load,
        &[secret(&old), "--cluster-optional=secret".into()],
    );
    assert_eq!(exceptions(&cluster), [3.0, 0.0, 0.0]);
    assert!(cluster.node(1).log().contains(r#"admits=["no_secret"]"#));
    roll(&mut cluster, &load, &[secret(&old)]);
    assert_kept_out(&cluster, &[], "it offers no secret");

    let previous = format!("--cluster-previous-secret={old}");
    roll(&mut cluster, &load, &[secret(&new), previous]);
    assert_eq!(exceptions(&cluster), [0.0, 3.0, 0.0]);
    assert_kept_out(&cluster, &[], "it offers no secret");
    roll(&mut cluster, &load, &[secret(&new)]);
    assert_eq!(exceptions(&cluster), [0.0; 3]);
    assert_kept_out(&cluster, &[secret(&old)], "it has another secret");
    load.finish_and_check(&cluster);
}

#[test]
fn tls_is_turned_on_with_a_secret_and_then_gets_another_authority() {
    let (old, new) = (Authority::new("old"), Authority::new("new"));
    let secret = format!(
        "--cluster-secret={}",
        old.write("secret", "a secret of enough bytes")
    );
    let both = old.write("both.pem", old.read("ca.pem") + &new.read("ca.pem"));
    let flags = |issuer: &Authority, trusted: &str| {
        let own = [secret.clone(), format!("--cluster-tls-ca={trusted}")];
        [issuer.identity("broker"), own].concat()
    };
    let mut cluster = Cluster::started(&[]);
    let load = Load::start(&cluster);

    let strict = flags(&old, &old.path("ca.pem"));
    let optional = [strict.clone(), vec!["--cluster-optional=secret,tls".into()]].concat();
    roll(&mut cluster, &load, &optional);
    assert_eq!(exceptions(&cluster), [3.0, 0.0, 3.0]);
    // The second round is also the first for the authority.
    roll(&mut cluster, &load, &flags(&old, &both));
    assert_eq!(exceptions(&cluster), [0.0; 3]);
    assert_kept_out(
        &cluster,
        std::slice::from_ref(&secret),
        "does not speak TLS",
    );

    roll(&mut cluster, &load, &flags(&new, &both));
    roll(&mut cluster, &load, &flags(&new, &new.path("ca.pem")));
    assert_kept_out(&cluster, &strict, "not from a trusted authority");
    load.finish_and_check(&cluster);
}

#[test]
fn an_exception_with_nothing_to_apply_to_stops_the_start() {
    for (flag, cause) in [
        ("--cluster-optional=secret", "it needs --cluster-secret"),
        ("--cluster-optional=tls", "it needs --cluster-tls-ca"),
        ("--cluster-optional=all", "secret, tls, or secret,tls"),
        ("--cluster-previous-secret=old", "it needs --cluster-secret"),
    ] {
        let mut broker = Broker::new(&[flag]);
        broker.spawn();
        assert!(!broker.wait_exit().success());
        assert!(broker.log().contains(cause), "{flag}");
    }
}
