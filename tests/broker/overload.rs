//! Crowds that stall, never read or never stop: others are served, within 1.25 times `--memory`.

use std::io::Write;
use std::net::TcpStream;
use std::thread;
use std::time::{Duration, Instant};

use ringlane_protocol::messages::*;
use ringlane_protocol::{Request, encode_request};

use crate::support::*;

const MEMORY_BYTES: u64 = 128 << 20;
const CROWD: usize = 300;

fn small_broker() -> Broker {
    // Several crowds at once are more than the usual soft limit of 1,024 descriptors.
    ringlane_runtime::host::raise_descriptor_limit();
    let broker = Broker::started(&["--shards", "2", "--memory", &MEMORY_BYTES.to_string()]);
    let large = [("max.message.bytes", "20000000")];
    broker.client().create_topic("t", 2, &large);
    broker.client().create_topic("honest", 2, &large);
    broker
}

#[track_caller]
fn assert_within_memory(broker: &Broker) {
    let peak = broker.peak_rss_bytes();
    assert!(peak <= MEMORY_BYTES * 5 / 4, "{} MiB", peak >> 20);
}

/// Through each shard and to each shard, with a record of each size.
#[track_caller]
fn assert_served(broker: &Broker, sizes: &[usize]) {
    for mut client in [broker.client(), broker.client()] {
        assert_eq!(client.topic("honest").partitions.len(), 2);
        for (partition, &size) in (0..2).flat_map(|p| sizes.iter().map(move |s| (p, s))) {
            let value = vec![size as u8; size];
            let offset = client
                .produce("honest", partition, batch([&value]))
                .unwrap();
            let read = eventually("the record", || {
                records(&client.fetch("honest", partition, offset)).pop()
            });
            assert!(read == (offset, value.into()));
        }
    }
}

/// Connections that each send as much of `bytes` as the broker takes, and read nothing.
struct Crowd {
    bytes: Vec<u8>,
    members: Vec<(TcpStream, usize)>,
}

impl Crowd {
    fn gather(broker: &Broker, bytes: Vec<u8>) -> Self {
        let connect = |_| {
            let stream = broker.client().stream;
            // So that the kernel holds little on the test's behalf.
            rustix::net::sockopt::set_socket_send_buffer_size(&stream, 64 << 10).unwrap();
            stream.set_nonblocking(true).unwrap();
            (stream, 0)
        };
        Self {
            bytes,
            members: (0..CROWD).map(connect).collect(),
        }
    }

    fn asking<R: Request>(broker: &Broker, request: &R, times: usize) -> Self {
        let frame = encode_request(1, "crowd", usual_version::<R>(), request);
        Self::gather(broker, frame.to_vec().repeat(times))
    }

    fn push(&mut self) {
        for (stream, sent) in &mut self.members {
            while let Ok(count @ 1..) = stream.write(&self.bytes[*sent..]) {
                *sent += count;
            }
        }
    }

    fn push_until(&mut self, broker: &Broker, metric: &str, label: &str, least: usize) {
        wait_until(metric, || {
            self.push();
            broker.metrics().try_sum_with(metric, label) >= Some(least as f64)
        });
    }

    /// Until it has used up a pool, and the broker has had to close a member.
    fn push_until_one_is_closed(&mut self, broker: &Broker) {
        self.push_until(broker, "ringlane_dropped_connections_total", "stalled", 1);
    }

    fn push_during(mut self, broker: &Broker, work: impl FnOnce() + Send) {
        thread::scope(|scope| {
            let working = scope.spawn(work);
            while !working.is_finished() {
                self.push();
                thread::sleep(Duration::from_millis(5));
            }
        });
        assert_within_memory(broker);
        drop(self);
        assert_all_given_back(broker);
    }
}

fn assert_all_given_back(broker: &Broker) {
    wait_until("connections and their memory to be let go", || {
        let metrics = broker.metrics();
        let pools = ["frames", "requests", "fetches", "sessions", "connections"];
        let held = pools.map(|pool| metrics.sum_with("ringlane_memory_bytes", pool));
        metrics.sum("ringlane_connections") == 0.0 && held == [0.0; 5]
    });
    assert_within_memory(broker);
}

fn stall_inside(announced: usize, sent: usize) {
    let broker = small_broker();
    let mut bytes = vec![0; sent];
    bytes[..4].copy_from_slice(&(announced as i32).to_be_bytes());
    let mut crowd = Crowd::gather(&broker, bytes);
    crowd.push_until_one_is_closed(&broker);
    crowd.push_during(&broker, || {
        assert_served(&broker, &[10, 100_000, 1_000_000, 3_000_000])
    });
}

#[test]
fn senders_stalled_early_in_huge_frames_hold_up_nobody() {
    stall_inside(20 << 20, 40_000);
}

#[test]
fn senders_stalled_at_the_end_of_huge_frames_hold_up_nobody() {
    stall_inside(20 << 20, 20 << 20);
}

#[test]
fn senders_stalled_in_frames_of_an_everyday_size_hold_up_nobody() {
    stall_inside(900_000, 40_000);
}

/// Each asks again and again for a batch of this size, from the disk or from the cache.
fn consumers_that_never_read(broker: &Broker, batch_bytes: usize) -> Crowd {
    let (mut client, batch) = (broker.client(), batch([vec![0; batch_bytes]]));
    for partition in (0..2).cycle().take(50_000_000 / batch_bytes) {
        client.produce("t", partition, batch.clone()).unwrap();
    }
    let last = client.offset("t", 1, LATEST).unwrap() - 1;
    Crowd::asking(broker, &fetch_request("t", [(0, 0), (1, last)]), 50)
}

#[test]
fn consumers_that_never_read_hold_up_nobody() {
    let broker = small_broker();
    let mut crowd = consumers_that_never_read(&broker, 500_000);
    crowd.push_until(&broker, "ringlane_fetched_bytes_total", "", 500_000 * CROWD);
    crowd.push_during(&broker, || {
        assert_served(&broker, &[10, 100_000, 1_000_000])
    });
}

#[test]
fn a_large_request_behind_an_unread_answer_holds_up_nobody() {
    let broker = small_broker();
    broker
        .client()
        .produce("t", 0, batch([vec![0; 500_000]]))
        .unwrap();
    let fetch = fetch_request("t", [(0, 0)]);
    let fetch = encode_request(1, "crowd", usual_version::<FetchRequest>(), &fetch).to_vec();
    let mut padded = fetch.clone();
    padded.resize(2 << 20, 0);
    padded[..4].copy_from_slice(&((2i32 << 20) - 4).to_be_bytes());
    let mut crowd = Crowd::gather(&broker, [fetch, padded].concat());
    crowd.members.truncate(20);
    crowd.push_until(&broker, "ringlane_fetched_bytes_total", "", 500_000 * 20);
    crowd.push_during(&broker, || assert_served(&broker, &[100_000, 1_000_000]));
}

#[test]
fn consumers_that_never_read_more_than_a_socket_holds_are_closed() {
    let broker = small_broker();
    let mut crowd = consumers_that_never_read(&broker, 7_000_000);
    // Each costs a read of its batch, even after it has hung up.
    crowd.members.truncate(40);
    crowd.push_until_one_is_closed(&broker);
    crowd.push_during(&broker, || assert_served(&broker, &[10, 1_000_000]));
}

#[test]
fn clients_that_never_read_large_answers_to_small_questions_hold_up_nobody() {
    let broker = small_broker();
    let describe = DescribeConfigsRequest {
        resources: vec![
            DescribeConfigsResource {
                resource_type: 4,
                resource_name: "1".into(),
                configuration_keys: None,
            };
            100
        ],
        include_synonyms: true,
        include_documentation: true,
    };
    let mut crowd = Crowd::asking(&broker, &describe, 5);
    crowd.push_until(&broker, "ringlane_requests_total", "DescribeConfigs", CROWD);
    crowd.push_during(&broker, || assert_served(&broker, &[10, 100_000]));
}

#[test]
fn producers_faster_than_the_disk_are_slowed_and_lose_nothing() {
    const EACH: usize = 2;
    let broker = small_broker();
    let batches = (0..2).map(|partition| (partition, batch([vec![0; 200_000]])));
    let request = produce_request("t", -1, batches);
    let mut crowd = Crowd::asking(&broker, &request, EACH);
    wait_until("the broker to take every request", || {
        crowd.push();
        crowd
            .members
            .iter()
            .all(|(_, sent)| *sent == crowd.bytes.len())
    });
    let mut client = broker.client();
    let all = Ok((CROWD * EACH) as i64);
    wait_until("every batch", || {
        (0..2).all(|p| client.offset("t", p, LATEST) == all)
    });
    drop((crowd, client));
    assert_all_given_back(&broker);
}

#[test]
fn a_slow_consumer_is_left_alone_while_nobody_needs_its_memory() {
    let broker = small_broker();
    let mut client = broker.client();
    let value = vec![1; 6 << 20];
    client.produce("t", 0, batch([&value])).unwrap();
    let id = client.send(&fetch_request("t", [(0, 0)])).unwrap();
    thread::sleep(Duration::from_secs(1));
    let response = client.receive::<FetchRequest>(id).unwrap();
    assert!(records(&response.responses[0].partitions[0]) == [(0, value.into())]);
}

#[test]
fn a_connection_past_the_limit_is_closed_until_another_leaves() {
    let broker = Broker::started(&["--set=max.connections=5"]);
    let is_served = |client: &mut Client| client.try_call(&ApiVersionsRequest::default()).is_ok();
    let mut seated: Vec<_> = (0..5).map(|_| broker.client()).collect();
    assert!(seated.iter_mut().all(is_served));
    broker.client().assert_closed();
    seated.pop();
    wait_until("a free place", || is_served(&mut broker.client()));
}

#[test]
fn an_idle_connection_is_closed() {
    let broker = Broker::started(&["--set=connections.max.idle.ms=300"]);
    let began = Instant::now();
    broker.client().assert_closed();
    assert!(began.elapsed() >= Duration::from_millis(300));
}
