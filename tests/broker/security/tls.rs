//! TLS listeners, and the files that they are set up from.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::time::Duration;

use ringlane_common::security::tls::PROVIDER;
use ringlane_protocol::messages::*;
use ringlane_protocol::{decode_response, encode_request};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::version::{TLS12, TLS13};
use rustls::{
    ClientConfig, ClientConnection, RootCertStore, StreamOwned, SupportedProtocolVersion,
};

use super::wait_for_log;
use crate::support::*;

pub type TlsStream = StreamOwned<ClientConnection, TcpStream>;

pub fn connect(
    authority: &Authority,
    port: &Port,
    version: &'static SupportedProtocolVersion,
) -> TlsStream {
    let mut roots = RootCertStore::empty();
    roots
        .add(CertificateDer::from_pem_file(authority.path("ca.pem")).unwrap())
        .unwrap();
    let config = ClientConfig::builder_with_provider(PROVIDER.clone())
        .with_protocol_versions(&[version])
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    let socket = TcpStream::connect(port.address).unwrap();
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    StreamOwned::new(
        ClientConnection::new(Arc::new(config), port.address.ip().into()).unwrap(),
        socket,
    )
}

fn receive<R: ringlane_protocol::Request>(stream: &mut TlsStream) -> R::Response {
    let mut size = [0; 4];
    stream.read_exact(&mut size).unwrap();
    let mut frame = vec![0; u32::from_be_bytes(size) as usize];
    stream.read_exact(&mut frame).unwrap();
    decode_response::<R>(&frame.into(), 12, &mut { usize::MAX })
        .unwrap()
        .1
}

fn serving(authority: &Authority, flags: &[&str]) -> (Broker, Port) {
    let mut broker = Broker::new(&[&["--shards=2"], flags].concat());
    broker.flags.extend(authority.identity("broker"));
    let port = broker.listen("ssl");
    broker.start();
    (broker, port)
}

#[test]
fn both_versions_carry_pipelined_requests_of_any_size_to_a_slow_reader() {
    let authority = Authority::new("ca");
    let (broker, port) = serving(&authority, &[]);
    let mut random = fastrand::Rng::with_seed(1);
    for (version, topic) in [(&TLS12, "a"), (&TLS13, "b")] {
        broker.client().create_topic(topic, 1, &[]);
        let sizes = (0..60).map(|place| [place, 16_300 + place, 500_000][place % 3]);
        let values: Vec<Vec<u8>> = sizes
            .map(|size| (0..size).map(|_| random.u8(..)).collect())
            .collect();
        let frame = |value| {
            encode_request(
                1,
                "",
                12,
                &produce_request(topic, -1, [(0, batch([value]))]),
            )
            .to_vec()
        };
        let (bytes, stream) = (
            values.iter().map(frame).collect::<Vec<_>>().concat(),
            &mut connect(&authority, &port, version),
        );
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            let most = [10, 5000, 100_000][random.usize(..3)];
            stream
                .write_all(
                    rest.split_off(..random.usize(1..=most.min(rest.len())))
                        .unwrap(),
                )
                .unwrap();
        }
        (0..60).for_each(|offset| {
            assert_eq!(appended(&receive::<ProduceRequest>(stream)), [Ok(offset)])
        });
        assert_eq!(stream.conn.protocol_version(), Some(version.version));

        let mut found = Vec::new();
        while found.len() < values.len() {
            let mut request = fetch_request(topic, [(0, found.len() as i64)]);
            request.topics[0].partitions[0].partition_max_bytes = i32::MAX;
            stream
                .write_all(&encode_request(1, "", 12, &request).to_vec())
                .unwrap();
            // Long enough for the broker to give a write up, and take it up again.
            std::thread::sleep(Duration::from_millis(300));
            let response = receive::<FetchRequest>(stream);
            found.extend(
                records(&response.responses[0].partitions[0])
                    .into_iter()
                    .map(|(_, value)| value),
            );
        }
        assert!(found == values);
    }
}

#[test]
fn commands_check_the_broker_and_stalled_handshakes_hold_nobody_up() {
    let (authority, other) = (Authority::new("ca"), Authority::new("other"));
    let (broker, port) = serving(&authority, &[]);
    let stall = |start: &[u8]| {
        let mut socket = TcpStream::connect(port.address).unwrap();
        socket.write_all(start).map(|()| socket).unwrap()
    };
    let _stalled: Vec<_> = (0..100)
        .map(|place| stall(&[22, 3, 1, 2, 0, 1][..place % 7]))
        .collect();

    let session = Session::at(&port);
    session
        .with([authority.trust()])
        .run("bench --records 5000 --partitions 2");
    session
        .with([other.trust()])
        .assert_fails("topic list", "not from a trusted authority");
    session.assert_fails("topic list", "it speaks TLS");
    let by_name = Session::at(format!("localhost:{}", port.address.port()));
    by_name
        .with([authority.trust()])
        .assert_fails("topic list", "not valid for name");
    Session::at(&broker.port)
        .with([authority.trust()])
        .assert_fails("topic list", "a listener without TLS");
    wait_for_log(&broker, "it speaks TLS, which this listener does not");
    wait_for_log(&broker, "does not speak TLS");
}

#[test]
fn a_clients_certificate_gives_its_principal() {
    let (authority, other) = (Authority::new("ca"), Authority::new("other"));
    let mut expired = certificate_for("ann");
    expired.not_after = rcgen::date_time_ymd(2020, 1, 1);
    for (stem, params) in [
        ("ann", certificate_for("ann")),
        ("bob", certificate_for("bob")),
        ("expired", expired),
    ] {
        other.issue(stem, params.clone());
        authority.issue(stem, params);
    }
    let clients = format!("--tls-client-ca={}", authority.path("ca.pem"));
    let (mut broker, port) = serving(
        &authority,
        &[
            &clients,
            "--set=authorizer.enable=true",
            "--set=super.users=User:CN=ann,O=Tests",
        ],
    );
    let session = Session::at(&port).with([authority.trust()]);
    session
        .with(authority.identity("ann"))
        .run("topic create t");
    session
        .with(authority.identity("bob"))
        .assert_fails("topic delete t", "TOPIC_AUTHORIZATION_FAILED");
    wait_for_log(&broker, "User:CN=bob,O=Tests");
    session
        .with(authority.identity("expired"))
        .assert_fails("topic list", "expired.pem");
    assert!(
        session
            .with(other.identity("ann"))
            .pipe("topic list", "")
            .is_err()
    );
    assert!(session.pipe("topic list", "").is_err());
    wait_for_log(&broker, "not from a trusted authority");
    wait_for_log(&broker, "no certificates");

    broker.flags.push("--set=ssl.client.auth=requested".into());
    broker.kill_and_start();
    assert_eq!(session.run("topic list --json"), "[]\n");
    assert!(
        session
            .with(other.identity("ann"))
            .pipe("topic list", "")
            .is_err()
    );
    session
        .with(authority.identity("ann"))
        .run("topic delete t");
}

#[test]
fn a_new_certificate_is_taken_up_and_a_broken_one_is_not() {
    let (old, new) = (Authority::new("old"), Authority::new("new"));
    let (broker, port) = serving(&old, &[]);
    let mut open = connect(&old, &port, &TLS13);
    open.conn.complete_io(&mut open.sock).unwrap();

    old.write("broker.key", new.read("ca.key"));
    wait_for_log(&broker, "is not the key of");
    Session::at(&port).with([old.trust()]).run("topic list");

    // A self-signed one, saved on Windows.
    old.write(
        "broker.pem",
        format!("\u{feff}{}", new.read("ca.pem").replace('\n', "\r\n")),
    );
    wait_for_log(&broker, "reloaded");
    Session::at(&port).with([new.trust()]).run("topic create t");
    open.write_all(&encode_request(1, "", 12, &metadata_request("t")).to_vec())
        .unwrap();
    assert_eq!(
        receive::<MetadataRequest>(&mut open).brokers[0].port,
        i32::from(port.address.port())
    );
}

#[test]
fn a_file_that_cannot_be_used_stops_the_start_and_is_named() {
    let authority = Authority::new("ca");
    let (mut expired, mut early) = (certificate_for("broker"), certificate_for("broker"));
    (expired.not_after, early.not_before) = (
        rcgen::date_time_ymd(2020, 1, 2),
        rcgen::date_time_ymd(4000, 1, 1),
    );
    authority.issue("expired", expired);
    authority.issue("early", early);
    authority.write(
        "locked.key",
        authority
            .read("broker.key")
            .replace("PRIVATE", "ENCRYPTED PRIVATE"),
    );
    authority.write("cut.pem", &authority.read("broker.pem")[..200]);
    authority.write("short", "secret\n");
    for (flag, file, cause) in [
        ("--tls-cert", "missing.pem", "No such file"),
        ("--tls-cert", "broker.key", "no certificate"),
        ("--tls-cert", "cut.pem", "damaged"),
        ("--tls-cert", "expired.pem", "expired at 2020-01-02"),
        ("--tls-cert", "early.pem", "not valid before 4000"),
        ("--tls-key", "broker.pem", "no private key"),
        ("--tls-key", "ca.key", "not the key of"),
        ("--tls-key", "locked.key", "encrypted"),
        ("--tls-client-ca", "ca.key", "no certificate"),
        ("--cluster-secret", "short", "at least 16 bytes"),
    ] {
        let mut broker = Broker::new(&[
            "--tls-cert",
            &authority.path("broker.pem"),
            "--tls-key",
            &authority.path("broker.key"),
        ]);
        broker.set_flag(flag, authority.path(file));
        broker.spawn();
        assert_eq!(broker.wait_exit().code(), Some(1));
        assert!(
            broker.log().contains(file) && broker.log().contains(cause),
            "{file}: {}",
            broker.log()
        );
        assert!(!broker.data_dir.exists());
    }
}

#[test]
fn idle_tls_connections_stay_within_memory() {
    ringlane_runtime::host::raise_descriptor_limit();
    let authority = Authority::new("ca");
    let (broker, port) = serving(&authority, &["--memory=128MiB"]);
    // The request fills a TLS record.
    let request = produce_request("absent", -1, [(0, batch([vec![0; 17_000]]))]);
    let request = encode_request(1, "", 12, &request).to_vec();
    let open = |_| {
        let mut stream = connect(&authority, &port, &TLS13);
        stream.sock.set_nodelay(true).unwrap();
        stream.write_all(&request).unwrap();
        receive::<ProduceRequest>(&mut stream);
        stream
    };
    let mut idle: Vec<_> = (0..4000).map(open).collect();

    // There is room for few more connections, but those that exist can hold part of a record.
    let mut last_bytes = Vec::new();
    for stream in &mut idle[..600] {
        let mut sent = Vec::new();
        stream.conn.writer().write_all(&request).unwrap();
        while stream.conn.write_tls(&mut sent).unwrap() > 0 {}
        last_bytes.push(sent.split_off(16_000));
        stream.sock.write_all(&sent).unwrap();
    }
    wait_until("the records to be held", || {
        broker.metrics().sum_with("ringlane_memory_bytes", "tls") > 600.0 * 11_000.0
    });
    for (stream, last) in idle.iter_mut().zip(last_bytes) {
        stream.sock.write_all(&last).unwrap();
        receive::<ProduceRequest>(stream);
    }
    crate::memory::assert_within(&broker, 128);
}

#[test]
fn only_the_listed_versions_and_suites_are_offered() {
    let authority = Authority::new("ca");
    let agreed = |port: &Port, version| {
        let mut stream = connect(&authority, port, version);
        stream.conn.complete_io(&mut stream.sock).ok()?;
        Some(format!(
            "{:?}",
            stream.conn.negotiated_cipher_suite()?.suite()
        ))
    };
    let (_broker, port) = serving(&authority, &["--set=ssl.enabled.protocols=TLSv1.3"]);
    assert!(agreed(&port, &TLS12).is_none() && agreed(&port, &TLS13).is_some());

    let suite = "TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256";
    let (_broker, port) = serving(&authority, &[&format!("--set=ssl.cipher.suites={suite}")]);
    assert_eq!(
        [&TLS12, &TLS13].map(|it| agreed(&port, it)),
        [Some(suite.into()), None]
    );
}

#[test]
fn rules_turn_a_certificates_subject_into_a_user_name() {
    let authority = Authority::new("ca");
    ["Shop", "other"]
        .into_iter()
        .for_each(|it| authority.issue(it, certificate_for(it)));
    let flags = [
        &format!("--tls-client-ca={}", authority.path("ca.pem")),
        "--set=authorizer.enable=true",
        "--set=super.users=User:shop",
        "--set=ssl.principal.mapping.rules=RULE:^CN=(S.*),O=Tests$/$1/L",
    ];
    let (broker, port) = serving(&authority, &flags);
    let holder = |stem| {
        Session::at(&port)
            .with([authority.trust()])
            .with(authority.identity(stem))
    };
    holder("Shop").run("topic create t");
    assert!(holder("other").pipe("topic list --timeout 1s", "").is_err());
    wait_for_log(&broker, "ssl.principal.mapping.rules");
}
