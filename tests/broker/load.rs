//! Idempotent producers and a consumer that outlive their broker, and remember what it told them.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use bytes::Bytes;
use ringlane_protocol::batch::Compression;
use ringlane_protocol::messages::*;

use crate::support::*;

const TOPIC: &str = "load";
const PARTITIONS: i32 = 6;
const WRITERS: u8 = 3;
/// As many as Kafka lets an idempotent producer have.
const IN_FLIGHT: usize = 5;
/// Writers pause this far past the last [`Load::advance`], so a slow test cannot fill the disk.
const LEAD_BATCHES: usize = 200;

/// By partition, offsets with their values.
type Seen = Vec<Vec<(i64, Bytes)>>;

struct Shared {
    address: SocketAddr,
    acknowledged: AtomicUsize,
    allowed: AtomicUsize,
    is_ending: AtomicBool,
}

pub struct Load {
    shared: Arc<Shared>,
    writers: Vec<JoinHandle<Seen>>,
    reader: Option<JoinHandle<Seen>>,
}

impl Load {
    pub fn start(broker: &Broker) -> Self {
        let mut client = broker.client();
        client.create_topic(TOPIC, PARTITIONS, &[("segment.bytes", "1000000")]);
        let shared = Arc::new(Shared {
            address: broker.address(),
            acknowledged: AtomicUsize::new(0),
            allowed: AtomicUsize::new(0),
            is_ending: AtomicBool::new(false),
        });
        let start_writer = |seed| {
            let (shared, writer) = (shared.clone(), Writer::new(client.producer_id(), seed));
            thread::spawn(move || writer.run(&shared))
        };
        let writers = (0..WRITERS).map(start_writer).collect();
        let readers_view = shared.clone();
        Self {
            shared,
            writers,
            reader: Some(thread::spawn(move || follow(&readers_view))),
        }
    }

    /// Returns once this many more batches are acknowledged, with others on their way.
    pub fn advance(&self, batches: usize) {
        let goal = self.shared.acknowledged.load(Relaxed) + batches;
        self.shared.allowed.store(goal + LEAD_BATCHES, Relaxed);
        let deadline = Instant::now() + TIMEOUT;
        while self.shared.acknowledged.load(Relaxed) < goal {
            assert!(!self.writers.iter().any(JoinHandle::is_finished));
            assert!(Instant::now() < deadline, "the writers are stuck");
            thread::sleep(Duration::from_millis(1));
        }
    }

    /// The log must be exactly what was acknowledged, and begin with what the consumer saw.
    pub fn finish_and_check(mut self, broker: &Broker) {
        self.shared.is_ending.store(true, Relaxed);
        let written: Vec<_> = self.writers.drain(..).map(|w| w.join().unwrap()).collect();
        let read = self.reader.take().unwrap().join().unwrap();
        assert!(read.iter().any(|records| !records.is_empty()));
        for (partition, read) in read.iter().enumerate() {
            let log = broker.client().read_from(TOPIC, partition as i32, 0);
            let mut acknowledged: Vec<_> = written.iter().flat_map(|by| &by[partition]).collect();
            acknowledged.sort();
            assert_eq!(log.len(), acknowledged.len(), "partition {partition}");
            assert!(log.iter().eq(acknowledged), "partition {partition} differs");
            assert!(log.starts_with(read), "what a consumer saw has changed");
        }
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.shared.is_ending.store(true, Relaxed);
    }
}

/// Repeats `work` on a new connection until it ends well.
fn reconnecting(shared: &Shared, mut work: impl FnMut(Client) -> io::Result<()>) {
    let mut attempt = || Client::connect(shared.address).and_then(&mut work).is_ok();
    while !shared.is_ending.load(Relaxed) {
        if attempt() {
            return;
        }
        thread::sleep(Duration::from_millis(5));
    }
    wait_until("the last responses", attempt);
}

struct Unacknowledged {
    partition: usize,
    values: Vec<Bytes>,
    request: ProduceRequest,
}

struct Writer {
    producer_id: i64,
    random: fastrand::Rng,
    sequences: [i32; PARTITIONS as usize],
    unacknowledged: VecDeque<Unacknowledged>,
    acknowledged: Seen,
}

impl Writer {
    fn new(producer_id: i64, seed: u8) -> Self {
        Self {
            producer_id,
            random: fastrand::Rng::with_seed(seed.into()),
            sequences: Default::default(),
            unacknowledged: VecDeque::new(),
            acknowledged: vec![Vec::new(); PARTITIONS as usize],
        }
    }

    fn run(mut self, shared: &Shared) -> Seen {
        reconnecting(shared, |client| self.write(client, shared));
        self.acknowledged
    }

    fn write(&mut self, mut client: Client, shared: &Shared) -> io::Result<()> {
        let mut ids = VecDeque::new();
        loop {
            let is_ending = shared.is_ending.load(Relaxed);
            let may_write = shared.acknowledged.load(Relaxed) < shared.allowed.load(Relaxed);
            while may_write && !is_ending && self.unacknowledged.len() < IN_FLIGHT {
                self.add_batch();
            }
            for unsent in self.unacknowledged.range(ids.len()..) {
                ids.push_back(client.send(&unsent.request)?);
            }
            let Some(id) = ids.pop_front() else {
                if is_ending {
                    return Ok(());
                }
                thread::sleep(Duration::from_millis(1));
                continue;
            };
            let offset = match appended(&client.receive::<ProduceRequest>(id)?)[0] {
                Err(code) if code.is_retriable() => return Err(io::Error::other(code.to_string())),
                outcome => outcome.unwrap(),
            };
            let done = self.unacknowledged.pop_front().unwrap();
            self.acknowledged[done.partition].extend((offset..).zip(done.values));
            shared.acknowledged.fetch_add(1, Relaxed);
        }
    }

    /// Mostly small, and now and then large enough to skip the journal.
    fn add_batch(&mut self) {
        let partition = self.random.usize(..self.sequences.len());
        let (id, first) = (self.producer_id, self.sequences[partition]);
        let (count, most_bytes) = match self.random.u8(..30) {
            0 => (2, 400_000),
            _ => (self.random.i32(1..5), 3000),
        };
        self.sequences[partition] += count;
        let value = |sequence| {
            let label = format!("{id}/{partition}/{sequence};");
            Bytes::from(label.repeat(1 + self.random.usize(..most_bytes) / label.len()))
        };
        let values: Vec<_> = (first..first + count).map(value).collect();
        let batch = batch_with(Compression::None, idempotent(id, first), &values);
        self.unacknowledged.push_back(Unacknowledged {
            partition,
            values,
            request: produce_request(TOPIC, -1, [(partition as i32, batch)]),
        });
    }
}

fn follow(shared: &Shared) -> Seen {
    let mut seen: Seen = vec![Vec::new(); PARTITIONS as usize];
    reconnecting(shared, |mut client| {
        while !shared.is_ending.load(Relaxed) {
            let ends = seen.iter().map(|records| records.len() as i64);
            let response = client.try_call(&FetchRequest {
                max_wait_ms: 100,
                min_bytes: 1,
                ..fetch_request(TOPIC, (0..).zip(ends))
            })?;
            for data in response.responses.iter().flat_map(|t| &t.partitions) {
                let code = data.error_code;
                assert!(code.is_ok() || code.is_retriable(), "{code}");
                seen[data.partition_index as usize].extend(records(data));
            }
        }
        Ok(())
    });
    seen
}
