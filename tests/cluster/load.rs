//! For each partition, an idempotent producer and a consumer that outlive any node, and remember
//! what they were told.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use bytes::Bytes;
use ringlane_protocol::ErrorCode;
use ringlane_protocol::batch::Compression;
use ringlane_protocol::messages::*;

use crate::harness::*;
use crate::support::*;

pub const TOPIC: &str = "load";
const PARTITIONS: i32 = 3;
const IN_FLIGHT: usize = 4;
const STEP_BATCHES: usize = 20;
/// Writers pause this far past the last [`Load::advance`], so a slow test cannot fill the disk.
const LEAD_BATCHES: usize = 300;
/// Short, so that clients leave a frozen node.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_millis(10);

struct Lane {
    partition: i32,
    nodes: Vec<(i32, SocketAddr)>,
    acknowledged: AtomicUsize,
    allowed: AtomicUsize,
    seen: AtomicUsize,
    is_ending: AtomicBool,
    is_abandoned: AtomicBool,
}

pub struct Load {
    lanes: Vec<Arc<Lane>>,
    threads: Vec<[JoinHandle<Log>; 2]>,
}

impl Load {
    pub fn start(cluster: &Cluster) -> Self {
        cluster.create(TOPIC, PARTITIONS, cluster.up.len().min(3) as i16);
        let nodes = cluster.nodes.iter().map(|(&id, node)| (id, node.address()));
        let lane = |partition| Lane {
            partition,
            nodes: nodes.clone().collect(),
            acknowledged: 0.into(),
            allowed: 0.into(),
            seen: 0.into(),
            is_ending: false.into(),
            is_abandoned: false.into(),
        };
        let lanes: Vec<_> = (0..PARTITIONS).map(lane).map(Arc::new).collect();
        let start = |lane: &Arc<Lane>| {
            let (writing, reading) = (lane.clone(), lane.clone());
            let producer_id = cluster.any_client().producer_id();
            [
                thread::spawn(move || writing.write(producer_id)),
                thread::spawn(move || reading.read()),
            ]
        };
        let load = Self {
            threads: lanes.iter().map(start).collect(),
            lanes,
        };
        load.advance();
        load
    }

    /// Returns once more has been acknowledged and consumed in every partition, with more on its way.
    #[track_caller]
    pub fn advance(&self) {
        let set_goal = |lane: &Arc<Lane>| {
            let seen = lane.seen.load(Relaxed);
            let goal = lane.acknowledged.load(Relaxed) + STEP_BATCHES;
            lane.allowed.store(goal + LEAD_BATCHES, Relaxed);
            (goal, seen)
        };
        let goals: Vec<_> = self.lanes.iter().map(set_goal).collect();
        for (lane, (goal, seen)) in self.lanes.iter().zip(goals) {
            wait_until(&format!("partition {} to move on", lane.partition), || {
                let has_failed = self.threads.iter().flatten().any(JoinHandle::is_finished);
                assert!(!has_failed, "a client has failed");
                lane.acknowledged.load(Relaxed) >= goal && lane.seen.load(Relaxed) > seen
            });
        }
    }

    /// Every replica must hold exactly what was acknowledged, and begin with what the consumer saw.
    #[track_caller]
    pub fn finish_and_check(mut self, cluster: &Cluster) {
        self.advance();
        self.lanes
            .iter()
            .for_each(|lane| lane.is_ending.store(true, Relaxed));
        for (partition, threads) in (0..).zip(self.threads.drain(..)) {
            wait_until("the last responses", || {
                threads.iter().all(JoinHandle::is_finished)
            });
            let [acknowledged, seen] = threads.map(|thread| thread.join().unwrap());
            let log = cluster.agreed_log(TOPIC, partition);
            assert_eq!(log.len(), acknowledged.len(), "partition {partition}");
            assert!(
                log == acknowledged,
                "partition {partition} is not as acknowledged"
            );
            assert!(log.starts_with(&seen), "what a consumer saw has changed");
        }
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        for lane in &self.lanes {
            lane.is_ending.store(true, Relaxed);
            lane.is_abandoned.store(true, Relaxed);
        }
    }
}

fn retriable(code: ErrorCode) -> io::Error {
    assert!(code.is_retriable(), "a client got {code}");
    io::Error::other(code.to_string())
}

fn connect(address: SocketAddr) -> io::Result<Client> {
    Client::connect(address).inspect(|client| client.set_patience(CLIENT_TIMEOUT))
}

impl Lane {
    /// Tries each node in turn, so one that wrongly takes itself for the leader is written to as well.
    fn on_each_node(&self, mut work: impl FnMut(i32, Client) -> io::Result<()>) {
        for &(node, address) in self.nodes.iter().cycle() {
            if self.is_abandoned.load(Relaxed)
                || connect(address)
                    .and_then(|client| work(node, client))
                    .is_ok()
            {
                return;
            }
            thread::sleep(PAUSE);
        }
    }

    fn write(&self, producer_id: i64) -> Log {
        let mut random = fastrand::Rng::with_seed(self.partition as u64);
        let (mut acknowledged, mut sequence) = (Log::new(), 0);
        let mut unacknowledged = VecDeque::new();
        self.on_each_node(|_, mut client| {
            let mut ids = VecDeque::new();
            loop {
                let is_ending = self.is_ending.load(Relaxed);
                // A partition takes any sequence from a new producer, so the first goes alone.
                let window = if acknowledged.is_empty() {
                    1
                } else {
                    IN_FLIGHT
                };
                let may_write = self.acknowledged.load(Relaxed) < self.allowed.load(Relaxed);
                while may_write && !is_ending && unacknowledged.len() < window {
                    let values = self.values(&mut random, sequence);
                    let batch = batch_with(
                        Compression::None,
                        idempotent(producer_id, sequence),
                        &values,
                    );
                    sequence += values.len() as i32;
                    unacknowledged.push_back((
                        produce_request(TOPIC, -1, [(self.partition, batch)]),
                        values,
                    ));
                }
                for (request, _) in unacknowledged.range(ids.len()..) {
                    ids.push_back(client.send(request)?);
                }
                match ids.pop_front() {
                    None if is_ending => return Ok(()),
                    None => thread::sleep(PAUSE),
                    Some(id) => {
                        let offset = appended(&client.receive::<ProduceRequest>(id)?)[0]
                            .map_err(retriable)?;
                        acknowledged.extend((offset..).zip(unacknowledged.pop_front().unwrap().1));
                        self.acknowledged.fetch_add(1, Relaxed);
                    }
                }
            }
        });
        acknowledged
    }

    /// Mostly small, and now and then large enough to skip the journal.
    fn values(&self, random: &mut fastrand::Rng, first: i32) -> Vec<Bytes> {
        let (count, most_bytes) = match random.u8(..100) {
            0 => (2, 400_000),
            _ => (random.i32(1..5), 1000),
        };
        let value = |sequence| {
            let label = format!("{}/{sequence};", self.partition);
            Bytes::from(label.repeat(1 + random.usize(..most_bytes) / label.len()))
        };
        (first..first + count).map(value).collect()
    }

    /// Reads from leaders and followers alike, and moves on from one that has nothing new.
    fn read(&self) -> Log {
        let mut seen = Log::new();
        self.on_each_node(|node, mut client| {
            while !self.is_ending.load(Relaxed) {
                let offset = seen.len() as i64;
                let response = client.try_call(&FetchRequest {
                    max_wait_ms: 200,
                    min_bytes: 1,
                    ..replica_fetch(node, TOPIC, self.partition, offset)
                })?;
                let data = &response.responses[0].partitions[0];
                unless_error(data.error_code, ()).map_err(retriable)?;
                seen.extend(records(data));
                if self.seen.swap(seen.len(), Relaxed) == seen.len() {
                    return Err(io::ErrorKind::WouldBlock.into());
                }
            }
            Ok(())
        });
        seen
    }
}
