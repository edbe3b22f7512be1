//! A consumer's fetches, which stay subscribed at the shards that have nothing new for it.

use std::collections::BTreeMap;

use ringlane_protocol::ErrorCode;
use ringlane_protocol::messages::*;

use crate::support::*;

const PARTITIONS: i32 = 16;

/// Reads every partition of a topic, with a fetch session or without.
struct Consumer {
    client: Client,
    offsets: Vec<i64>,
    /// The partitions that an incremental fetch must list.
    moved: Vec<i32>,
    session: Option<(i32, i32)>,
}

impl Consumer {
    fn new(broker: &Broker, has_session: bool) -> Self {
        let mut consumer = Self {
            client: broker.client(),
            offsets: vec![0; PARTITIONS as usize],
            moved: (0..PARTITIONS).collect(),
            session: has_session.then_some((0, 0)),
        };
        consumer.fetch(1);
        consumer
    }

    fn send(&mut self, max_wait_ms: i32) -> i32 {
        let mut listed = std::mem::take(&mut self.moved);
        if self.session.is_none() {
            listed = (0..PARTITIONS).collect();
            fastrand::shuffle(&mut listed);
        }
        let (session_id, session_epoch) = self.session.unwrap_or((0, -1));
        let from = listed.iter().map(|&it| (it, self.offsets[it as usize]));
        let request = FetchRequest {
            max_wait_ms,
            min_bytes: 1,
            session_id,
            session_epoch,
            ..fetch_request("t", from)
        };
        self.client.send(&request).unwrap()
    }

    /// The number of records from each partition that had any.
    fn receive(&mut self, id: i32) -> BTreeMap<i32, usize> {
        let response = self.client.receive::<FetchRequest>(id).unwrap();
        assert_eq!(response.error_code, ErrorCode::NONE);
        let listed: Vec<_> = (response.responses.iter().flat_map(|it| &it.partitions)).collect();
        match &mut self.session {
            Some(session) => *session = (response.session_id, session.1 + 1),
            None => assert_eq!(listed.len(), PARTITIONS as usize),
        }
        let mut counts = BTreeMap::new();
        for data in listed {
            assert_eq!(data.error_code, ErrorCode::NONE);
            let next = &mut self.offsets[data.partition_index as usize];
            for (offset, _) in records(data) {
                assert_eq!(offset, *next);
                *next += 1;
                *counts.entry(data.partition_index).or_default() += 1;
            }
            assert_eq!(data.high_watermark, *next);
        }
        self.moved.extend(counts.keys());
        counts
    }

    fn fetch(&mut self, max_wait_ms: i32) -> BTreeMap<i32, usize> {
        let id = self.send(max_wait_ms);
        self.receive(id)
    }
}

fn broker_with_topic() -> (Broker, Client) {
    let broker = Broker::started(&["--shards", "8"]);
    let mut producer = broker.client();
    producer.create_topic("t", PARTITIONS, &[]);
    (broker, producer)
}

#[test]
fn a_fetch_after_an_acknowledgement_finds_the_record_on_every_shard() {
    let (broker, mut producer) = broker_with_topic();
    let mut consumers = [true, false].map(|has_session| Consumer::new(&broker, has_session));
    for round in 0..150 {
        // In every other round the first record finds the consumers waiting.
        if round % 2 == 0 {
            let ids = consumers.each_mut().map(|it| it.send(600_000));
            let partition = fastrand::i32(0..PARTITIONS);
            producer.produce("t", partition, batch(["a"])).unwrap();
            for (consumer, id) in consumers.iter_mut().zip(ids) {
                assert_eq!(consumer.receive(id), [(partition, 1)].into());
            }
        }
        let mut written = BTreeMap::new();
        for _ in 0..fastrand::u32(..4) {
            let partition = fastrand::i32(0..PARTITIONS);
            producer.produce("t", partition, batch(["b"])).unwrap();
            *written.entry(partition).or_default() += 1;
        }
        for consumer in &mut consumers {
            assert_eq!(consumer.fetch(1), written);
        }
    }
}

#[test]
fn fetches_of_idle_partitions_send_the_shards_no_messages() {
    const FETCHES: u32 = 400;
    let (broker, _) = broker_with_topic();
    let sent = || broker.metrics().sum("ringlane_thread_messages_total");
    for has_session in [true, false] {
        let (mut consumer, before) = (Consumer::new(&broker, has_session), sent());
        (0..FETCHES).for_each(|_| assert!(consumer.fetch(1).is_empty()));
        // Polling seven other shards takes fourteen for each fetch. Health checks and the scrape send some too.
        let messages = sent() - before;
        assert!(messages < f64::from(2 * FETCHES), "{messages}");
    }
}

#[test]
fn a_sessionless_fetch_reads_only_what_it_lists_and_follows_a_topic_that_is_made_again() {
    let (broker, mut producer) = broker_with_topic();
    let mut consumer = broker.client();
    let mut fetch = |partitions: &[i32]| {
        let response = consumer.call(&FetchRequest {
            max_wait_ms: 1,
            min_bytes: 1,
            ..fetch_request("t", partitions.iter().map(|&it| (it, 0)))
        });
        let listed = response.responses.iter().flat_map(|it| &it.partitions);
        let summary = |it: &PartitionData| (it.partition_index, it.error_code, records(it).len());
        listed.map(summary).collect::<Vec<_>>()
    };
    let ok = ErrorCode::NONE;
    (0..3).for_each(|_| assert_eq!(fetch(&[1, 2, 3]), [(1, ok, 0), (2, ok, 0), (3, ok, 0)]));
    producer.produce("t", 2, batch(["a"])).unwrap();
    (0..3).for_each(|_| assert_eq!(fetch(&[3, 1]), [(3, ok, 0), (1, ok, 0)]));
    (0..3).for_each(|_| assert_eq!(fetch(&[2, 3]), [(2, ok, 1), (3, ok, 0)]));
    producer.call(&delete_topic_request("t"));
    producer.create_topic("t", PARTITIONS, &[]);
    producer.produce("t", 3, batch(["b"])).unwrap();
    assert_eq!(fetch(&[2, 3]), [(2, ok, 0), (3, ok, 1)]);
}
