//! The operator's contract: options, the data directory, signals and limits.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use ringlane_protocol::messages::*;
use rustix::process::Signal;

use crate::files::snapshot;
use crate::load::Load;
use crate::support::*;

/// The start must fail with status 1, and with a message that holds `cause`.
#[track_caller]
fn assert_refuses(broker: &mut Broker, cause: &str) {
    let logged = broker.log().len();
    broker.spawn();
    assert_eq!(broker.wait_exit().code(), Some(1));
    let said = &broker.log()[logged..];
    assert!(said.contains(cause), "{cause:?} is not in {said:?}");
}

fn variables(pairs: &[(&str, &str)]) -> Vec<(String, String)> {
    let own = |&(name, value): &(&str, &str)| (name.into(), value.into());
    pairs.iter().map(own).collect()
}

fn describe(broker: &Broker) -> MetadataResponse {
    broker.client().call(&MetadataRequest::default())
}

#[test]
fn flags_beat_variables_which_beat_the_file() {
    let mut broker = Broker::new(&[]);
    let file = format!(
        "data-dir = 'from-file'\nlisten = ['plaintext://{}']\nadmin-listen = '{}'\n\
         shards = 1\nnode-id = 7\nnum.partitions = 2\n",
        broker.port, broker.admin_port
    );
    fs::write(broker.home.path().join("ringlane.toml"), file).unwrap();
    let mut flags = vec!["--config=ringlane.toml".to_owned()];
    for partitions in [2, 3, 4] {
        match partitions {
            3 => broker.variables = variables(&[("RINGLANE_NUM_PARTITIONS", "3")]),
            4 => flags.push("--set=num.partitions=4".into()),
            _ => {}
        }
        broker.spawn_with_only(&flags);
        broker.wait_ready();
        let response = broker.client().call(&MetadataRequest {
            allow_auto_topic_creation: true,
            ..metadata_request(&format!("first-use-{partitions}"))
        });
        assert_eq!(response.topics[0].partitions.len(), partitions);
        assert_eq!(response.brokers[0].node_id, 7);
        broker.stop();
    }
    assert!(broker.home.path().join("from-file/manifest.json").exists());
}

#[test]
fn variables_alone_are_enough_and_an_unknown_one_only_warns() {
    let mut broker = Broker::new(&[]);
    broker.variables = variables(&[
        ("RINGLANE_LISTEN", &broker.port.to_string()),
        ("RINGLANE_ADMIN_LISTEN", &broker.admin_port.to_string()),
        ("RINGLANE_SERVICE_PORT", "9092"),
    ]);
    broker.spawn_with_only(&[]);
    broker.wait_ready();
    assert_eq!(describe(&broker).brokers[0].node_id, 1);
    assert!(broker.home.path().join("ringlane-data").is_dir());
    assert!(broker.log().contains("RINGLANE_SERVICE_PORT"));
}

#[test]
fn a_bad_option_is_named_and_nothing_is_created() {
    for (flag, cause) in [
        ("--set=log.retention.m=1", "log.retention.ms"),
        ("--set=num.partitions=many", "num.partitions"),
        ("--set=log.dirs=elsewhere", "data.dir"),
        ("--config=absent.toml", "absent.toml"),
        ("--shards=0", "--shards"),
        ("--cpus=1023", "--cpus"),
        ("--memory=1MiB", "--memory"),
        ("--memory=lots", "--memory"),
        ("--advertise=nowhere", "--advertise"),
    ] {
        let mut broker = Broker::new(&[flag]);
        assert_refuses(&mut broker, cause);
        assert!(!broker.data_dir.exists(), "{flag}");
    }
}

#[test]
fn each_listener_tells_its_clients_its_own_advertised_address() {
    let second = Port::reserve();
    let broker = Broker::started(&[
        &format!("--listen={second}"),
        "--advertise=outside.invalid:1",
        "--advertise=inside.invalid:2",
    ]);
    for (address, host, port) in [
        (broker.address(), "outside.invalid", 1),
        (second.address, "inside.invalid", 2),
    ] {
        let mut client = Client::connect(address).unwrap();
        let told = &client.call(&MetadataRequest::default()).brokers[0];
        assert_eq!((&*told.host, told.port), (host, port));
        let coordinator = client.find_coordinator("g");
        assert_eq!((&*coordinator.host, coordinator.port), (host, port));
    }
}

#[test]
fn a_port_in_use_is_reported_with_its_flag() {
    let mut broker = Broker::new(&[]);
    let _taken = TcpListener::bind(broker.admin_port.address).unwrap();
    assert_refuses(&mut broker, "--admin-listen");
}

#[test]
fn a_killed_broker_refuses_connections_at_once() {
    let mut broker = Broker::new(&["--shards", "1"]);
    for _ in 0..5 {
        broker.start();
        broker.signal(Signal::KILL);
        // `wait_exit` pauses for longer than the kernel takes to tear down the broker's rings.
        let deadline = Instant::now() + TIMEOUT;
        while broker.exit_status().is_none() && Instant::now() < deadline {
            std::thread::yield_now();
        }
        let refusal = TcpStream::connect(broker.port.address).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::ConnectionRefused);
        broker.wait_exit();
    }
}

#[test]
fn a_second_broker_cannot_use_the_directory() {
    let first = Broker::started(&[]);
    let mut second = Broker::new(&[]);
    second.data_dir = first.data_dir.clone();
    assert_refuses(&mut second, "locked");
    first.client().create_topic("t", 1, &[]);
    assert_eq!(first.client().produce("t", 0, batch(["a"])), Ok(0));
}

#[test]
fn a_directory_of_a_newer_format_or_another_node_is_refused_untouched() {
    let mut broker = Broker::started(&["--shards", "1"]);
    let cluster_id = describe(&broker).cluster_id;
    broker.stop();
    let path = broker.data_dir.join("manifest.json");
    let manifest = fs::read_to_string(&path).unwrap();
    let refuse_untouched = |broker: &mut Broker, cause| {
        let before = snapshot(&broker.data_dir);
        assert_refuses(broker, cause);
        assert!(snapshot(&broker.data_dir) == before);
    };

    broker.set_flag("--shards", 2);
    fs::write(&path, r#"{"format": 1000, "novelty": true}"#).unwrap();
    refuse_untouched(&mut broker, "format 1000");
    fs::remove_file(&path).unwrap();
    refuse_untouched(&mut broker, "manifest.json is damaged");
    fs::write(&path, manifest).unwrap();
    broker.set_flag("--node-id", 2);
    refuse_untouched(&mut broker, "belongs to node 1");

    broker.set_flag("--node-id", 1);
    broker.start();
    assert_eq!(describe(&broker).cluster_id, cluster_id);
}

#[test]
fn a_directory_of_kafkas_and_a_plain_file_are_refused() {
    let mut broker = Broker::new(&[]);
    fs::write(&broker.data_dir, "a file").unwrap();
    assert_refuses(&mut broker, "as the data directory");
    fs::remove_file(&broker.data_dir).unwrap();
    fs::create_dir(&broker.data_dir).unwrap();
    fs::write(broker.data_dir.join("meta.properties"), "version=1").unwrap();
    assert_refuses(&mut broker, "not Ringlane's");
}

#[test]
fn sigterm_and_sigint_exit_0_whatever_clients_are_doing() {
    let mut broker = Broker::started(&["--shards", "2"]);
    let load = Load::start(&broker);
    for signal in [Signal::TERM, Signal::INT] {
        let _silent = broker.client();
        load.advance(100);
        broker.signal(signal);
        assert_eq!(broker.wait_exit().code(), Some(0));
        broker.start();
    }
    load.advance(100);
    load.finish_and_check(&broker);
}

#[test]
fn a_frozen_broker_goes_on_when_thawed() {
    let broker = Broker::started(&["--shards", "2"]);
    let load = Load::start(&broker);
    for pause_ms in [1, 1, 1, 10, 10, 100, 1500] {
        load.advance(50);
        broker.freeze();
        std::thread::sleep(Duration::from_millis(pause_ms));
        broker.thaw();
    }
    load.advance(50);
    load.finish_and_check(&broker);

    // An idle one is asleep in the kernel, which the signal interrupts.
    broker.freeze();
    let mut client = broker.client();
    let id = client.send(&create_topic_request("t", 1, 1, &[])).unwrap();
    broker.thaw();
    let response = client.receive::<CreateTopicsRequest>(id).unwrap();
    assert!(response.topics[0].error_code.is_ok());
}

/// The CPUs that each shard's thread may run on.
fn shard_cpus(broker: &Broker) -> Vec<String> {
    let threads = fs::read_dir(format!("/proc/{}/task", broker.pid())).unwrap();
    let cpus = |thread: std::io::Result<fs::DirEntry>| {
        let status = fs::read_to_string(thread.ok()?.path().join("status")).ok()?;
        let field = |name| status.lines().find_map(|line| line.strip_prefix(name));
        let name = field("Name:\tshard-")?;
        Some((name.to_owned(), field("Cpus_allowed_list:\t")?.to_owned()))
    };
    let by_name: BTreeMap<_, _> = threads.filter_map(cpus).collect();
    by_name.into_values().collect()
}

#[test]
fn shards_are_pinned_to_the_given_cpus() {
    let allowed = ringlane_runtime::host::allowed_cpus();
    let cpus: Vec<_> = allowed.iter().take(2).map(usize::to_string).collect();
    let broker = Broker::started(&["--cpus", &cpus.join(",")]);
    assert_eq!(shard_cpus(&broker), cpus);
}

#[test]
fn more_shards_than_cpus_work_with_a_warning() {
    let cpu = ringlane_runtime::host::allowed_cpus()[0];
    let mut broker = Broker::new(&["--shards", "6"]);
    broker.wrapper = vec!["taskset".into(), "--cpu-list".into(), cpu.to_string()];
    broker.start();
    assert!(broker.log().contains("more shards than CPUs"));
    let load = Load::start(&broker);
    load.advance(200);
    load.finish_and_check(&broker);
    let metrics = broker.metrics();
    for shard in 0..6 {
        let label = format!("shard=\"{shard}\"");
        assert!(metrics.sum_with("ringlane_produced_records_total", &label) > 0.0);
    }
}

fn with_descriptors(limit: usize, flags: &[&str]) -> Broker {
    let mut broker = Broker::new(flags);
    broker.wrapper = vec!["prlimit".into(), format!("--nofile={limit}")];
    broker
}

#[test]
fn five_thousand_written_partitions_fit_in_1024_descriptors() {
    const PARTITIONS: i32 = 5000;
    /// Barely enough to admit them.
    const MEMORY_BYTES: u64 = 240 << 20;
    let memory = MEMORY_BYTES.to_string();
    let mut broker = with_descriptors(1024, &["--shards", "2", "--memory", &memory]);
    broker.start();
    let mut client = broker.client();
    client.create_topic("t", PARTITIONS, &[]);
    let value = |partition: i32, round: i64| format!("{partition:04}/{round};").repeat(900);
    let hundreds = || (0..PARTITIONS).step_by(100).map(|first| first..first + 100);
    for round in 0..3 {
        for partitions in hundreds() {
            let batches = partitions.map(|p| (p, batch([value(p, round)])));
            let response = client.call(&produce_request("t", -1, batches));
            assert_eq!(appended(&response), [Ok(round); 100]);
        }
    }
    let with_files = fs::read_dir(broker.data_dir.join("logs")).unwrap().count();
    assert!(with_files > 1024, "{with_files}");

    for end in [Broker::kill, Broker::stop] {
        let peak = broker.peak_rss_bytes();
        assert!(peak <= MEMORY_BYTES * 5 / 4, "{} MiB", peak >> 20);
        end(&mut broker);
        broker.start();
        let mut client = broker.client();
        for partitions in hundreds() {
            let mut unread: BTreeMap<_, _> = partitions.map(|partition| (partition, 0)).collect();
            while !unread.is_empty() {
                let before = unread.clone();
                let response = client.call(&fetch_request("t", before.clone()));
                for data in &response.responses[0].partitions {
                    let next = unread.get_mut(&data.partition_index).unwrap();
                    for (offset, found) in records(data) {
                        assert!(offset == *next && found == value(data.partition_index, offset));
                        *next += 1;
                    }
                }
                unread.retain(|_, next| *next < 3);
                assert_ne!(unread, before);
            }
        }
    }
}

#[test]
fn connections_cannot_take_the_descriptors_that_storage_needs() {
    assert_refuses(&mut with_descriptors(64, &["--shards", "2"]), "open files");

    let mut broker = with_descriptors(256, &["--shards", "1", "--memory", "16MiB"]);
    broker.start();
    let mut client = broker.client();
    let mut crowd: Vec<_> = (0..300).map(|_| broker.client()).collect();
    crowd[299].assert_closed();
    assert!(broker.log().contains("cannot take another connection"));
    client.create_topic("t", 100, &[]);
    let value = vec![1; 100_000];
    for partition in 0..100 {
        assert_eq!(client.produce("t", partition, batch([&value])), Ok(0));
    }
    assert!((0..100).all(|partition| client.values("t", partition) == [&value[..]]));
    assert!(broker.is_ready());
}

#[test]
fn a_low_limit_on_locked_memory_is_raised_or_named() {
    let mut broker = Broker::new(&["--shards=1"]);
    broker.wrapper = vec!["prlimit".into(), "--memlock=65536:65536".into()];
    broker.spawn();
    assert!(!broker.wait_exit().success());
    assert!(broker.log().contains("LimitMEMLOCK"), "{}", broker.log());
    broker.wrapper[1] = "--memlock=65536:".into();
    broker.start();
    broker.client().create_topic("t", 1, &[]);
}
