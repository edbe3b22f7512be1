//! Mirrors of another Ringlane broker: the commands, their rights, and sources that go wrong.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::{fs, thread};

use ringlane_common::security::acl::{Operation, Permission, Resource};
use ringlane_protocol::ErrorCode;
use ringlane_protocol::messages::*;
use serde_json::Value;

use crate::support::*;

const FLAGS: [&str; 3] = [
    "--shards=2",
    "--set=mirror.refresh.interval.ms=100",
    "--set=offsets.topic.num.partitions=2",
];

fn describe(session: &Session) -> Value {
    serde_json::from_str(&session.run("mirror describe m --json")).unwrap()
}

fn topic_of(session: &Session, name: &str) -> Value {
    describe(session)["topics"]
        .as_array()
        .unwrap()
        .iter()
        .find(|it| it["name"] == name)
        .cloned()
        .unwrap_or_default()
}

fn until_copied(session: &Session, topic: &str, end: i64) {
    wait_until("records to be copied", || {
        topic_of(session, topic)["partitions"][0]["end_offset"] == end
    });
}

fn why_stopped(session: &Session, topic: &str) -> String {
    let stopped = eventually("a stop", || {
        Some(topic_of(session, topic)["partitions"][0].clone()).filter(|it| it["stopped"] == true)
    });
    stopped["problem"].as_str().unwrap().into()
}

#[test]
fn a_second_cluster_follows_and_takes_over_from_one_that_was_killed() {
    let (mut source, mut copy) = (Broker::started(&FLAGS), Broker::started(&FLAGS));
    let (mut old, session) = (source.client(), Session::at(&copy.port));
    for name in ["orders", "taken", "unused", "other"] {
        old.create_topic(name, 1, &[("retention.ms", "123456789")]);
        old.produce(name, 0, batch(["a", "b", "c"])).unwrap();
    }
    old.call(&trim_request("orders", 0, 1));
    old.commit("billing", "orders", 0, 2);
    for name in ["taken", "unused"] {
        copy.client().create_topic(name, 1, &[]);
    }
    copy.client().produce("taken", 0, batch(["own"])).unwrap();

    session.run(&format!(
        "mirror create m --source {} --topics orders|taken|unused|later",
        source.port
    ));
    until_copied(&session, "unused", 3);
    assert!(
        topic_of(&session, "taken")["problem"]
            .as_str()
            .unwrap()
            .contains("holds other records")
    );
    assert_eq!(copy.client().values("taken", 0), ["own"]);
    assert_eq!(topic_of(&session, "other"), Value::Null);
    session.assert_fails("produce orders", "mirror m");
    session.assert_fails("topic alter orders --partitions 5", "mirror m");
    session.assert_fails("mirror delete m", "Promote it first");
    session.assert_fails("mirror promote m", "Topic taken has not been copied");

    copy.kill_and_start();
    old.create_topic("later", 1, &[]);
    Session::at(&source.port).run("topic alter orders --partitions 2 --set retention.ms=987654321");
    for (topic, partition) in [("orders", 0), ("orders", 1), ("later", 0)] {
        old.produce(topic, partition, batch(["d"])).unwrap();
    }
    old.commit("billing", "orders", 0, 4);
    until_copied(&session, "later", 1);
    let mut new = copy.client();
    wait_until("all to follow", || {
        topic_of(&session, "orders")["partitions"][1]["end_offset"] == 1
            && new.committed("billing", "orders", 0) == 4
            && new.fetch("orders", 0, 4).log_start_offset == 1
    });
    assert!(
        session
            .run("topic describe orders --json")
            .contains("987654321")
    );
    assert_eq!(
        copy.metrics()
            .sum_with("ringlane_mirror_lag_records", r#"mirror="m""#),
        0.0
    );
    let page: Value = serde_json::from_str(&copy.get("/console/mirrors").unwrap().body).unwrap();
    assert_eq!(
        (&page["mirrors"][0]["lag"], &page["rows"][0]["name"]),
        (&0.into(), &"later".into())
    );

    let theirs = old.read_from("orders", 0, 1);
    source.kill();
    session.assert_fails("mirror promote m", "--force");
    let promoted: Value =
        serde_json::from_str(&session.run("mirror promote m --force --json")).unwrap();
    assert_eq!(
        promoted["promoted"],
        serde_json::json!(["later", "orders", "unused"])
    );
    assert!(
        promoted["warnings"]
            .to_string()
            .contains("orders-0 ends at offset 4"),
        "{promoted}"
    );
    assert_eq!(new.read_from("orders", 0, 1), theirs);
    session.pipe("produce orders --partition 0", "e\n").unwrap();
    session.run("mirror delete m");
    copy.kill_and_start();
    assert_eq!(copy.client().produce("orders", 0, batch(["f"])), Ok(5));
    assert_eq!(session.run("mirror list --json").trim(), "[]");
}

#[test]
fn a_source_that_cannot_be_used_fails_the_creation_and_its_secret_never_shows() {
    let secured = || {
        let mut broker = Broker::new(&[&FLAGS[..], &["--set=authorizer.enable=true"]].concat());
        let sasl = broker.listen("sasl_plaintext");
        broker.bootstrap_admin();
        broker.variables.push(("RUST_LOG".into(), "debug".into()));
        broker.start();
        let admin = Client::connect(sasl.address).unwrap().logged_in("admin");
        (broker, sasl, admin)
    };
    let ((_source, their_port, mut old), (copy, port, mut new)) = (secured(), secured());
    old.create_topic("orders", 1, &[]);
    old.produce("orders", 0, batch(["a"])).unwrap();
    old.create_user("ann");
    old.create_acls([acl(
        Permission::Allow,
        "ann",
        Operation::Read,
        Resource::Topic,
        "orders",
    )]);
    new.create_user("nobody");
    let (session, files) = (Session::at(&port).as_user("admin"), Authority::new("files"));
    let create = |source: &Port, password: &str| {
        let file = format!(
            "security.protocol=SASL_PLAINTEXT\nsasl.mechanism=SCRAM-SHA-256\nsasl.username=admin\nsasl.password={password}\n"
        );
        format!(
            "mirror create m --source {source} --source-config {}",
            files.write("source.properties", file)
        )
    };
    let password = password_of("admin");
    session.assert_fails(&create(&Port::reserve(), &password), "cannot connect to");
    session.assert_fails(
        &create(&their_port, "wrong"),
        "refused the login as \"admin\"",
    );
    session.assert_fails(&format!("mirror create m --source {their_port}"), "SASL");
    session.assert_fails(&create(&port, &password), "this cluster");
    session.assert_fails(
        &(create(&their_port, &password) + " --topics *"),
        "not a regular expression",
    );
    let nobody = Session::at(&port).as_user("nobody");
    nobody.assert_fails(
        &create(&their_port, &password),
        "CLUSTER_AUTHORIZATION_FAILED",
    );
    nobody.assert_fails("mirror list", "CLUSTER_AUTHORIZATION_FAILED");

    session.run(&create(&their_port, &password));
    until_copied(&session, "orders", 1);
    assert_eq!(
        describe(&session)["missing_users"],
        serde_json::json!(["ann"])
    );
    new.create_user("ann");
    assert_eq!(
        Client::connect(port.address)
            .unwrap()
            .logged_in("ann")
            .values("orders", 0),
        ["a"]
    );
    session.assert_fails(
        &format!("mirror alter m --source {}", Port::reserve()),
        "--source-config again",
    );
    session.run("mirror alter m --topics others");
    old.create_acls([acl(
        Permission::Deny,
        "nobody",
        Operation::Read,
        Resource::Topic,
        "orders",
    )]);
    wait_until("a copied topic's ACLs to follow", || {
        session.run("acl list").contains("nobody")
    });
    Session::at(&their_port)
        .as_user("admin")
        .run("acl delete --principal ann --topic orders");
    wait_until("the ACL to go", || !session.run("acl list").contains("ann"));
    assert!(
        !(describe(&session).to_string() + &session.run("mirror describe m") + &copy.log())
            .contains("pass:word")
    );
}

#[test]
fn a_truncated_source_stops_its_partition_and_nothing_here_changes() {
    let (mut source, copy) = (Broker::started(&FLAGS), Broker::started(&FLAGS));
    let (session, topics) = (Session::at(&copy.port), ["shorter", "rewritten", "intact"]);
    for name in topics {
        source.client().create_topic(name, 1, &[]);
        source.client().produce(name, 0, batch(["a"])).unwrap();
    }
    source.stop();
    let earlier = crate::files::snapshot(&source.data_dir);
    source.start();
    for name in &topics[..2] {
        for value in ["b", "c"] {
            source.client().produce(name, 0, batch([value])).unwrap();
        }
    }
    session.run(&format!("mirror create m --source {}", source.port));
    topics[..2]
        .iter()
        .for_each(|it| until_copied(&session, it, 3));
    until_copied(&session, "intact", 1);

    copy.freeze();
    source.stop();
    for path in crate::files::snapshot(&source.data_dir)
        .keys()
        .filter(|it| !earlier.contains_key(*it))
    {
        fs::remove_file(path).unwrap();
    }
    earlier
        .iter()
        .for_each(|(path, bytes)| fs::write(path, bytes).unwrap());
    source.start();
    for (name, value) in [
        ("rewritten", "x"),
        ("rewritten", "y"),
        ("rewritten", "z"),
        ("intact", "b"),
    ] {
        source.client().produce(name, 0, batch([value])).unwrap();
    }
    source.client().commit("billing", "rewritten", 0, 4);
    source.client().commit("billing", "intact", 0, 2);
    copy.thaw();
    for name in &topics[..2] {
        assert!(why_stopped(&session, name).contains("truncated"));
        assert_eq!(copy.client().values(name, 0), ["a", "b", "c"]);
    }
    until_copied(&session, "intact", 2);
    assert_eq!(
        copy.metrics().sum("ringlane_mirror_stopped_partitions"),
        2.0
    );
    session.assert_fails("mirror promote m", "has stopped");
    assert_eq!(
        ["rewritten", "intact"].map(|it| copy.client().committed("billing", it, 0)),
        [-1, 2]
    );
    session.run("mirror promote m --topic intact");
    assert_eq!(copy.client().produce("intact", 0, batch(["c"])), Ok(2));
    assert_eq!(
        copy.client().produce("shorter", 0, batch(["d"])),
        Err(ErrorCode::POLICY_VIOLATION)
    );

    // Deleting the copy has it copied anew.
    session.run("topic delete rewritten");
    until_copied(&session, "rewritten", 4);
    assert_eq!(copy.client().values("rewritten", 0), ["a", "x", "y", "z"]);
}

const FAR: i64 = 5 << 31;

/// Changes the batch whose one record has one of three values.
fn spoil(response: &mut [u8]) {
    for value in ["corrupt!", "ancient!", "distant!"] {
        if let Some(place) = response
            .windows(value.len())
            .position(|it| it == value.as_bytes())
        {
            let batch = &mut response[place + value.len() + 1 - batch([value]).len()..];
            match value {
                "corrupt!" => batch[30] ^= 1,
                "ancient!" => batch[16] = 1,
                _ => batch[..8].copy_from_slice(&FAR.to_be_bytes()),
            }
        }
    }
}

fn relay(mut client: TcpStream, to: SocketAddr) -> io::Result<()> {
    let read = |from: &mut TcpStream| -> io::Result<Vec<u8>> {
        let mut frame = vec![0; 4];
        from.read_exact(&mut frame)?;
        frame.resize(
            4 + u32::from_be_bytes(*frame.first_chunk().unwrap()) as usize,
            0,
        );
        from.read_exact(&mut frame[4..]).map(|()| frame)
    };
    let mut broker = TcpStream::connect(to)?;
    loop {
        broker.write_all(&read(&mut client)?)?;
        let mut response = read(&mut broker)?;
        spoil(&mut response);
        client.write_all(&response)?;
    }
}

#[test]
fn corrupt_batches_and_old_formats_are_named_and_a_gap_may_be_huge() {
    let proxy = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = proxy.local_addr().unwrap();
    let (source, mut copy) = (
        Broker::started(&["--shards=1", &format!("--advertise={address}")]),
        Broker::started(&FLAGS),
    );
    let (to, session) = (source.address(), Session::at(&copy.port));
    thread::spawn(move || {
        proxy
            .incoming()
            .flatten()
            .for_each(|it| drop(thread::spawn(move || relay(it, to))))
    });
    for name in ["corrupt", "ancient", "distant"] {
        source.client().create_topic(name, 1, &[]);
        for value in ["first".into(), format!("{name}!")] {
            source.client().produce(name, 0, batch([value])).unwrap();
        }
    }
    session.run(&format!("mirror create m --source {address}"));
    for (name, cause) in [
        ("corrupt", "batch at offset 1 is corrupt"),
        ("ancient", "offset 1 are in message format v1"),
    ] {
        let problem = why_stopped(&session, name);
        assert!(problem.contains(cause), "{problem}");
        until_copied(&session, name, 1);
        assert_eq!(copy.client().values(name, 0), ["first"]);
    }
    until_copied(&session, "distant", FAR + 1);
    copy.kill_and_start();
    assert_eq!(
        copy.client().read_from("distant", 0, 0),
        [(0, "first".into()), (FAR, "distant!".into())]
    );
    assert_eq!(copy.client().offset("distant", 0, LATEST), Ok(FAR + 1));
}
