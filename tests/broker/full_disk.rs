//! A full disk refuses produces and loses nothing. The disk is a tmpfs in a namespace of the test's own.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};

use bytes::Bytes;
use ringlane_protocol::ErrorCode;
use ringlane_protocol::batch::Compression;

use crate::support::*;

const DISK_BYTES: usize = 64 << 20;
/// Mounts, checks for direct I/O, which tmpfs has from Linux 6.6, and lives until its input closes.
const HOLD_MOUNT: &str = r#"exec 2>&1; mount -t tmpfs -o size=$2 tmpfs "$1" &&
    dd if=/dev/zero of="$1/probe" bs=4096 count=1 oflag=direct status=none && echo mounted && read _"#;

struct SmallDisk {
    holder: Child,
    /// The mount, as seen from outside its namespace.
    view: PathBuf,
}

impl SmallDisk {
    /// Puts the broker's data on it.
    fn mount_for(broker: &mut Broker) -> Self {
        let mount_point = broker.home.path().join("disk");
        fs::create_dir(&mount_point).unwrap();
        let mut holder = clean_command("unshare")
            .args(["--map-root-user", "--mount", "sh", "-c", HOLD_MOUNT, "sh"])
            .arg(&mount_point)
            .arg(DISK_BYTES.to_string())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .expect("cannot run unshare");
        let mut said = String::new();
        let mut output = BufReader::new(holder.stdout.take().unwrap());
        output.read_line(&mut said).unwrap();
        let pid = holder.id();
        let view = format!("/proc/{pid}/root{}", mount_point.display()).into();
        let disk = Self { holder, view };
        assert_eq!(
            said, "mounted\n",
            "no tmpfs with direct I/O in a user namespace"
        );
        let enter = format!("nsenter --target={pid} --user --mount --preserve-credentials");
        broker.wrapper = enter.split(' ').map(String::from).collect();
        broker.data_dir = mount_point.join("data");
        disk
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        // This closes its input first.
        let _ = self.holder.wait();
    }
}

fn broker_on_small_disk() -> (Broker, SmallDisk) {
    let mut broker = Broker::new(&["--shards", "2", "--memory", "64MiB"]);
    let disk = SmallDisk::mount_for(&mut broker);
    broker.start();
    (broker, disk)
}

/// An idempotent producer for the two partitions of a topic, one on each shard.
struct Filler {
    topic: &'static str,
    producer_id: i64,
    stored: [Vec<Bytes>; 2],
}

impl Filler {
    fn new(client: &mut Client, topic: &'static str) -> Self {
        client.create_topic(topic, 2, &[("segment.bytes", "2000000")]);
        Self {
            topic,
            producer_id: client.producer_id(),
            stored: Default::default(),
        }
    }

    /// Returns whether the record was taken.
    fn write(&mut self, client: &mut Client, partition: usize) -> bool {
        let sequence = self.stored[partition].len();
        let value = Bytes::from(vec![sequence as u8; [20_000, 300_000][partition]]);
        let producer = idempotent(self.producer_id, sequence as i32);
        let batch = batch_with(Compression::None, producer, [&value]);
        match client.produce(self.topic, partition as i32, batch) {
            Err(ErrorCode::KAFKA_STORAGE_ERROR) => return false,
            outcome => assert_eq!(outcome, Ok(sequence as i64)),
        }
        self.stored[partition].push(value);
        true
    }

    fn fill(&mut self, client: &mut Client) {
        let is_full = |_| ![0, 1].map(|p| self.write(client, p)).contains(&true);
        assert!((0..DISK_BYTES / 20_000).any(is_full));
    }

    fn check(&self, client: &mut Client) {
        for (partition, stored) in (0..).zip(&self.stored) {
            assert!(client.values(self.topic, partition) == *stored);
        }
    }

    fn resume(&mut self, client: &mut Client) {
        for partition in 0..2 {
            wait_until("room on the disk", || self.write(client, partition));
        }
        self.check(client);
    }
}

#[test]
#[ignore = "needs user namespaces and Linux 6.6"]
fn a_full_disk_refuses_produces_restarts_and_is_freed_by_deleting() {
    let (mut broker, _disk) = broker_on_small_disk();
    let mut client = broker.client();
    let (mut kept, mut bulk) = (
        Filler::new(&mut client, "kept"),
        Filler::new(&mut client, "bulk"),
    );
    kept.resume(&mut client);
    client.commit("g", "kept", 0, 0);
    bulk.fill(&mut client);
    assert!(bulk.stored[1].len() * 300_000 > DISK_BYTES / 4);
    assert!(broker.log().contains("the disk is full"));
    wait_until("the probe", || {
        broker
            .get("/healthy")
            .unwrap()
            .body
            .contains("disk is full")
    });
    assert!(broker.is_ready());
    assert_eq!(broker.metrics().sum("ringlane_disk_full"), 1.0);
    bulk.check(&mut client);
    // Consumers must be able to go on, and to note how far they are.
    client.commit("g", "kept", 0, 1);

    for end in [Broker::kill, Broker::stop] {
        end(&mut broker);
        broker.start();
        client = broker.client();
        bulk.check(&mut client);
        assert_eq!(client.committed("g", "kept", 0), 1);
        bulk.fill(&mut client);
    }

    client.call(&trim_request("bulk", 1, 30));
    kept.resume(&mut client);
    kept.fill(&mut client);
    client.call(&delete_topic_request("bulk"));
    kept.resume(&mut client);
    broker.kill_and_start();
    kept.check(&mut broker.client());
}

fn take_all_space(path: &Path) {
    let outcome = fs::write(path, vec![1; DISK_BYTES]);
    assert_eq!(outcome.unwrap_err().kind(), std::io::ErrorKind::StorageFull);
}

#[test]
#[ignore = "needs user namespaces and Linux 6.6"]
fn a_disk_that_another_program_fills_to_the_last_byte_loses_nothing() {
    let (mut broker, disk) = broker_on_small_disk();
    let mut client = broker.client();
    let mut filler = Filler::new(&mut client, "t");
    (0..20).for_each(|n| assert!(filler.write(&mut client, n % 2)));
    let ballast = disk.view.join("ballast");
    take_all_space(&ballast);
    wait_until("the broker to notice", || {
        broker.metrics().sum("ringlane_disk_spare_bytes") == 0.0
    });
    assert!(!filler.write(&mut client, 0) && !filler.write(&mut client, 1));
    filler.check(&mut client);

    broker.kill_and_start();
    let mut client = broker.client();
    filler.check(&mut client);
    fs::remove_file(ballast).unwrap();
    filler.resume(&mut client);
    broker.kill_and_start();
    filler.check(&mut broker.client());
}

#[test]
#[ignore = "needs user namespaces and Linux 6.6"]
fn a_batch_sent_behind_one_that_found_the_disk_full_gets_the_same_answer() {
    let (broker, disk) = broker_on_small_disk();
    let mut client = broker.client();
    client.create_topic("t", 1, &[]);
    let send = |client: &mut Client, producer_id, sequence| {
        let batch = batch_with(Compression::None, idempotent(producer_id, sequence), ["a"]);
        client.produce("t", 0, batch).map(drop)
    };
    let (known, unknown) = (client.producer_id(), client.producer_id());
    send(&mut client, known, 0).unwrap();
    let (ballast, full) = (
        disk.view.join("ballast"),
        Err(ErrorCode::KAFKA_STORAGE_ERROR),
    );
    take_all_space(&ballast);
    wait_until("the broker to notice", || {
        client.produce("t", 0, batch(["b"])).is_err()
    });
    for producer_id in [known, unknown] {
        assert_eq!(send(&mut client, producer_id, 1), full);
    }
    fs::remove_file(ballast).unwrap();
    wait_until("room on the disk", || {
        client.produce("t", 0, batch(["b"])).is_ok()
    });
    for producer_id in [known, unknown] {
        let outcomes = [2, 1, 2].map(|sequence| send(&mut client, producer_id, sequence));
        assert_eq!(outcomes, [full, Ok(()), Ok(())]);
    }
}

#[test]
#[ignore = "needs user namespaces and Linux 6.6"]
fn a_node_without_a_copy_of_its_metadata_starts_on_a_full_disk_and_makes_it_once_there_is_room() {
    let (mut broker, disk) = broker_on_small_disk();
    broker.client().create_topic("t", 1, &[]);
    broker.stop();
    let (copy, ballast) = (
        disk.view.join("data/metadata-copy"),
        disk.view.join("ballast"),
    );
    fs::remove_dir_all(&copy).unwrap();
    take_all_space(&ballast);
    broker.start();
    assert!(!copy.join("checkpoint").exists());
    fs::remove_file(ballast).unwrap();
    wait_until("the copy", || copy.join("checkpoint").exists());
}
