//! The order of requests and responses, and what a fetch waits for and returns.

use std::thread;
use std::time::Duration;

use bytes::Bytes;
use ringlane_protocol::ErrorCode;
use ringlane_protocol::batch::{Compression, Producer};
use ringlane_protocol::messages::*;

use crate::support::*;

/// Longer than any test waits, so a fetch that returns was woken.
const FOREVER_MS: i32 = 600_000;

fn broker_with_topic(partitions: i32) -> (Broker, Client) {
    let broker = Broker::started(&["--shards", "2"]);
    let mut client = broker.client();
    client.create_topic("t", partitions, &[]);
    (broker, client)
}

fn long_poll(from: impl IntoIterator<Item = (i32, i64)>, min_bytes: i32) -> FetchRequest {
    FetchRequest {
        max_wait_ms: FOREVER_MS,
        min_bytes,
        ..fetch_request("t", from)
    }
}

/// Each partition that the response lists, with the offsets of its records.
fn listed(response: &FetchResponse) -> Vec<(i32, Vec<i64>)> {
    assert_eq!(response.error_code, ErrorCode::NONE);
    let offsets = |data: &PartitionData| {
        assert_eq!(data.error_code, ErrorCode::NONE);
        let offsets = records(data).into_iter().map(|(offset, _)| offset);
        (data.partition_index, offsets.collect())
    };
    let topics = response.responses.iter();
    let mut listed: Vec<_> = topics.flat_map(|t| &t.partitions).map(offsets).collect();
    listed.sort();
    listed
}

fn served(response: &FetchResponse) -> Vec<(i32, Vec<i64>)> {
    let mut served = listed(response);
    served.retain(|(_, offsets)| !offsets.is_empty());
    served
}

#[track_caller]
fn assert_silent(client: &Client) {
    client.set_patience(Duration::from_millis(200));
    let heard = client.stream.peek(&mut [0]);
    assert!(heard.is_err(), "the broker answered, or hung up: {heard:?}");
    client.set_patience(TIMEOUT);
}

#[test]
fn pipelined_requests_take_effect_and_are_answered_in_order() {
    const REQUESTS: i32 = 3000;
    let (broker, mut reader) = broker_with_topic(4);
    let mut writer = broker.client();
    reader.stream = writer.stream.try_clone().unwrap();
    // Large batches take another way to the disk than the small ones around them.
    let value = |n: i32| {
        let padding = if n % 101 == 0 { 300_000 } else { 0 };
        Bytes::from([&n.to_be_bytes(), &vec![0; padding][..]].concat())
    };
    let is_query = |n: i32| n % 1500 == 1499;
    let mut expected = vec![Vec::new(); 4];
    thread::scope(|scope| {
        scope.spawn(|| {
            for n in 1..=REQUESTS {
                let acks = [1, -1][n as usize / 4 % 2];
                let produce = produce_request("t", acks, [(n % 4, batch([value(n)]))]);
                match is_query(n) {
                    true => writer.send(&list_offsets_request("t", 2, LATEST)),
                    false => writer.send(&produce),
                }
                .unwrap();
            }
        });
        for n in 1..=REQUESTS {
            if is_query(n) {
                let response = reader.receive::<ListOffsetsRequest>(n).unwrap();
                let end = response.topics[0].partitions[0].offset;
                assert_eq!(end, expected[2].len() as i64);
            } else {
                let log = &mut expected[n as usize % 4];
                let response = reader.receive::<ProduceRequest>(n).unwrap();
                assert_eq!(appended(&response), [Ok(log.len() as i64)]);
                log.push(value(n));
            }
        }
    });
    for (partition, log) in (0..).zip(expected) {
        assert!(broker.client().values("t", partition) == log);
    }
}

#[test]
fn acks_0_gets_no_response_and_is_stored_even_if_the_producer_hangs_up() {
    let (broker, mut client) = broker_with_topic(1);
    let values: Vec<_> = (0..2000).map(|n| n.to_string()).collect();
    let send = |client: &mut Client, values: &[String]| {
        for value in values {
            let request = produce_request("t", 0, [(0, batch([value]))]);
            client.send(&request).unwrap();
        }
    };
    send(&mut client, &values[..100]);
    assert_eq!(client.produce("t", 0, batch([&values[100]])), Ok(100));
    send(&mut client, &values[101..]);
    drop(client);

    let mut client = broker.client();
    wait_until("all records", || client.offset("t", 0, LATEST) == Ok(2000));
    assert_eq!(client.values("t", 0), values);
}

#[test]
fn a_refused_produce_with_acks_0_closes_the_connection() {
    let (_broker, mut client) = broker_with_topic(1);
    let request = produce_request("t", 0, [(7, batch(["lost"]))]);
    client.send(&request).unwrap();
    client.assert_closed();
}

#[test]
fn one_refused_partition_leaves_the_others_of_its_request_alone() {
    let (_broker, mut client) = broker_with_topic(2);
    let batches = [0, 9, 1].map(|partition| (partition, batch(["a"])));
    let unknown = Err(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION);
    let response = client.call(&produce_request("t", -1, batches));
    assert_eq!(appended(&response), [Ok(0), unknown, Ok(0)]);
}

#[test]
fn a_duplicate_gets_its_first_offset_and_a_gap_is_refused() {
    let (_broker, mut client) = broker_with_topic(1);
    let id = client.producer_id();
    let request = |sequence: i32| {
        let values = [sequence.to_string()];
        let batch = batch_with(Compression::None, idempotent(id, sequence), values);
        produce_request("t", -1, [(0, batch)])
    };
    let sent = [0, 1, 0, 3, 2].map(|sequence| client.send(&request(sequence)).unwrap());
    let outcomes = sent.map(|id| appended(&client.receive::<ProduceRequest>(id).unwrap())[0]);
    let gap = Err(ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER);
    assert_eq!(outcomes, [Ok(0), Ok(1), Ok(0), gap, Ok(2)]);
    assert_eq!(client.values("t", 0), ["0", "1", "2"]);
}

#[test]
fn a_batch_sent_behind_one_that_found_no_partition_waits_for_it() {
    let (_broker, mut client) = broker_with_topic(1);
    let id = client.producer_id();
    let send = |client: &mut Client, sequence: i32| {
        let values = [sequence.to_string()];
        let batch = batch_with(Compression::None, idempotent(id, sequence), values);
        client.produce("later", 0, batch)
    };
    let unknown = Err(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION);
    assert_eq!(send(&mut client, 0), unknown);
    client.create_topic("later", 1, &[]);
    let outcomes = [1, 2, 0, 1, 2].map(|sequence| send(&mut client, sequence));
    assert_eq!(outcomes, [unknown, unknown, Ok(0), Ok(1), Ok(2)]);
}

#[test]
fn a_long_poll_is_woken_by_an_append_on_any_shard() {
    let (broker, mut producer) = broker_with_topic(4);
    let mut consumers = [broker.client(), broker.client()];
    let mut ends = [0; 4];
    for partition in 0..4 {
        let request = long_poll((0..).zip(ends), 1);
        let ids = consumers.each_mut().map(|it| it.send(&request).unwrap());
        assert_silent(&consumers[0]);
        producer.produce("t", partition, batch(["a"])).unwrap();
        for (consumer, id) in consumers.iter_mut().zip(ids) {
            let response = consumer.receive::<FetchRequest>(id).unwrap();
            assert_eq!(served(&response), [(partition, vec![0])]);
        }
        ends[partition as usize] = 1;
    }
}

#[test]
fn a_long_poll_waits_for_min_bytes_over_all_shards() {
    let (broker, mut producer) = broker_with_topic(2);
    let mut consumer = broker.client();
    let id = consumer.send(&long_poll([(0, 0), (1, 0)], 2500)).unwrap();
    for partition in [0, 1, 0] {
        assert_silent(&consumer);
        producer
            .produce("t", partition, batch([[0; 1000]]))
            .unwrap();
    }
    let response = consumer.receive::<FetchRequest>(id).unwrap();
    assert_eq!(served(&response), [(0, vec![0, 1]), (1, vec![0])]);
}

#[test]
fn a_long_poll_ends_at_its_deadline_with_what_there_is() {
    let (_broker, mut client) = broker_with_topic(1);
    client.produce("t", 0, batch(["a"])).unwrap();
    let started = std::time::Instant::now();
    let response = client.call(&FetchRequest {
        max_wait_ms: 300,
        ..long_poll([(0, 0)], 1 << 20)
    });
    assert!(started.elapsed() >= Duration::from_millis(300));
    assert_eq!(served(&response), [(0, vec![0])]);
}

#[test]
fn a_long_poll_ends_when_its_topic_is_deleted_or_its_client_hangs_up() {
    let (broker, mut admin) = broker_with_topic(1);
    let (mut patient, mut leaving) = (broker.client(), broker.client());
    let id = patient.send(&long_poll([(0, 0)], 1)).unwrap();
    leaving.send(&long_poll([(0, 0)], 1)).unwrap();
    assert_silent(&leaving);
    drop(leaving);
    wait_until("the connection to be let go", || {
        broker.metrics().sum("ringlane_connections") == 2.0
    });

    admin.call(&delete_topic_request("t"));
    let response = patient.receive::<FetchRequest>(id).unwrap();
    let code = response.responses[0].partitions[0].error_code;
    assert!(code.is_retriable(), "{code}");
}

#[test]
fn an_offset_outside_the_log_is_refused_without_waiting() {
    let (_broker, mut client) = broker_with_topic(1);
    client.produce("t", 0, batch(["a", "b"])).unwrap();
    client.call(&trim_request("t", 0, 1));
    for offset in [i64::MIN, -1, 0, 3, i64::MAX] {
        let response = client.call(&long_poll([(0, offset)], 1));
        let code = response.responses[0].partitions[0].error_code;
        assert_eq!(code, ErrorCode::OFFSET_OUT_OF_RANGE, "{offset}");
    }
}

#[test]
fn a_session_lists_only_what_changed() {
    let (broker, mut producer) = broker_with_topic(4);
    let mut consumer = broker.client();
    let opened = consumer.call(&FetchRequest {
        session_epoch: 0,
        ..fetch_request("t", (0..3).map(|partition| (partition, 0)))
    });
    assert_eq!(listed(&opened), [(0, vec![]), (1, vec![]), (2, vec![])]);
    assert_ne!(opened.session_id, 0);
    let next = |session_epoch, changed: &[(i32, i64)]| FetchRequest {
        session_id: opened.session_id,
        session_epoch,
        ..fetch_request("t", changed.iter().copied())
    };
    assert_eq!(listed(&consumer.call(&next(1, &[]))), []);

    producer.produce("t", 1, batch(["a"])).unwrap();
    producer.produce("t", 3, batch(["b"])).unwrap();
    assert_eq!(listed(&consumer.call(&next(2, &[]))), [(1, vec![0])]);
    // Until the consumer moves on, it gets the same records.
    assert_eq!(listed(&consumer.call(&next(3, &[]))), [(1, vec![0])]);
    let moved_and_added = next(4, &[(1, 1), (3, 0)]);
    assert_eq!(listed(&consumer.call(&moved_and_added)), [(3, vec![0])]);

    let forgetting = FetchRequest {
        max_wait_ms: FOREVER_MS,
        min_bytes: 1,
        forgotten_topics_data: vec![ForgottenTopic {
            topic: "t".into(),
            partitions: vec![2, 3],
            ..Default::default()
        }],
        ..next(5, &[])
    };
    let id = consumer.send(&forgetting).unwrap();
    assert_silent(&consumer);
    producer.produce("t", 2, batch(["c"])).unwrap();
    assert_silent(&consumer);
    producer.produce("t", 0, batch(["d"])).unwrap();
    let woken = consumer.receive::<FetchRequest>(id).unwrap();
    assert_eq!(listed(&woken), [(0, vec![0])]);

    let stale = consumer.call(&next(5, &[])).error_code;
    assert_eq!(stale, ErrorCode::INVALID_FETCH_SESSION_EPOCH);
    assert_eq!(consumer.call(&next(-1, &[])).session_id, 0);
    let closed = consumer.call(&next(6, &[])).error_code;
    assert_eq!(closed, ErrorCode::FETCH_SESSION_ID_NOT_FOUND);
}

#[test]
fn without_a_free_session_slot_a_consumer_is_served_in_full() {
    let broker = Broker::started(&["--set", "max.incremental.fetch.session.cache.slots=1"]);
    let (mut first, mut second) = (broker.client(), broker.client());
    first.create_topic("t", 1, &[]);
    first.produce("t", 0, batch(["a"])).unwrap();
    let opening = FetchRequest {
        session_epoch: 0,
        ..fetch_request("t", [(0, 0)])
    };
    let session_id = first.call(&opening).session_id;
    assert_ne!(session_id, 0);
    let response = second.call(&opening);
    assert_eq!(response.session_id, 0);
    assert_eq!(served(&response), [(0, vec![0])]);
    first.call(&FetchRequest {
        session_id,
        ..fetch_request("t", [])
    });
    wait_until("the slot", || second.call(&opening).session_id != 0);
}

#[test]
fn a_fetch_keeps_to_its_byte_limits_but_always_gets_one_batch() {
    let (mut broker, mut client) = broker_with_topic(4);
    let one = batch([[0; 1000]]);
    let size = one.len();
    for partition in (0..4).cycle().take(40) {
        client.produce("t", partition, one.clone()).unwrap();
    }
    let check = |client: &mut Client, total: usize, each: usize, batches: usize| {
        let mut request = fetch_request("t", (0..4).map(|partition| (partition, 2)));
        request.max_bytes = total as i32;
        for partition in &mut request.topics[0].partitions {
            partition.partition_max_bytes = each as i32;
        }
        let response = client.call(&request);
        let partitions = response.responses[0].partitions.iter();
        let sizes: Vec<_> = partitions.map(|data| data.records.len()).collect();
        assert!(sizes.iter().sum::<usize>() <= total.max(size), "{sizes:?}");
        assert!(sizes.iter().all(|&got| got <= each.max(size)), "{sizes:?}");
        let served = served(&response);
        assert_eq!((served[0].0, served[0].1[0]), (0, 2));
        let whole: usize = served.iter().map(|(_, offsets)| offsets.len()).sum();
        assert_eq!(whole, batches, "{total} in all, {each} each");
    };
    // From the cache, then from the disk.
    for _ in 0..2 {
        let mut client = broker.client();
        check(&mut client, 1 << 20, 1 << 20, 32);
        check(&mut client, 1 << 20, 3 * size + 10, 12);
        check(&mut client, 5 * size + 10, 2 * size, 5);
        check(&mut client, 1, 1 << 20, 1);
        check(&mut client, 1 << 20, 1, 1);
        check(&mut client, 0, 0, 1);
        broker.stop();
        broker.start();
    }
}

#[test]
fn a_session_with_a_small_limit_starves_no_partition() {
    let (_broker, mut client) = broker_with_topic(4);
    for partition in (0..4).cycle().take(12) {
        client.produce("t", partition, batch(["a"])).unwrap();
    }
    let mut request = FetchRequest {
        session_epoch: 0,
        max_bytes: 1,
        ..fetch_request("t", (0..4).map(|partition| (partition, 0)))
    };
    for turn in 0..12 {
        let response = client.call(&request);
        let (partition, offset) = (turn % 4, i64::from(turn / 4));
        assert_eq!(served(&response), [(partition, vec![offset])]);
        request.topics = fetch_request("t", [(partition, offset + 1)]).topics;
        (request.session_id, request.session_epoch) = (response.session_id, turn + 1);
    }
}

#[test]
fn max_message_bytes_is_exact_and_may_be_raised_past_a_small_frame() {
    let (_broker, mut client) = broker_with_topic(1);
    let value = vec![7; 5 << 20];
    let fits = batch([&value]);
    let limit = fits.len().to_string();
    client.create_topic("large", 1, &[("max.message.bytes", &limit)]);
    let too_large = Err(ErrorCode::MESSAGE_TOO_LARGE);
    assert_eq!(client.produce("t", 0, fits.clone()), too_large);
    let one_more = batch([vec![7; value.len() + 1]]);
    assert_eq!(client.produce("large", 0, one_more), too_large);
    assert_eq!(client.produce("large", 0, fits), Ok(0));
    assert!(client.values("large", 0) == [value]);
}

#[test]
fn records_dated_far_apart_get_segments_of_their_own() {
    let broker = Broker::started(&["--shards=1", "--set=log.retention.check.interval.ms=50"]);
    let mut client = broker.client();
    client.create_topic(
        "t",
        1,
        &[
            ("segment.ms", "600000"),
            ("retention.ms", "3600000"),
            ("internal.segment.bytes", "9999"),
        ],
    );
    for age_ms in [7_200_000, 0] {
        let mut builder = ringlane_protocol::batch::BatchBuilder::default();
        builder.push(
            ringlane_client::timestamp_now() - age_ms,
            None,
            Some(b"v"),
            &[],
        );
        client
            .produce("t", 0, builder.finish(Producer::NONE))
            .unwrap();
    }
    wait_until("the old record to expire", || {
        client.offset("t", 0, EARLIEST) == Ok(1)
    });
}

#[test]
fn a_deleted_segment_stays_whole_under_a_name_that_a_backup_gave_it() {
    let (broker, mut client) = broker_with_topic(1);
    for _ in 0..12 {
        client.produce("t", 0, batch([vec![7; 900_000]])).unwrap();
    }
    let (path, bytes) = crate::files::snapshot(&broker.data_dir.join("logs"))
        .pop_last()
        .unwrap();
    let backup = broker.home.path().join("backup");
    std::fs::hard_link(&path, &backup).unwrap();
    client.call(&delete_topic_request("t"));
    wait_until("the topic's files to go", || {
        !path.parent().unwrap().exists()
    });
    assert!(bytes.len() > 10_000_000 && std::fs::read(backup).unwrap().starts_with(&bytes));
}

#[test]
fn when_producers_fill_their_memory_new_ones_are_refused_and_no_retry_is_stored_twice() {
    let mut broker = Broker::started(&["--shards=1", "--memory=16MiB"]);
    let mut client = broker.client();
    client.create_topic("t", 200, &[]);
    let mut stored = Vec::new();
    let refusal = (0..1000).find_map(|offset| {
        let batch = batch_with(
            Compression::None,
            idempotent(client.producer_id(), 0),
            ["v"],
        );
        let request = produce_request("t", -1, (0..200).map(|it| (it, batch.clone())));
        let refusal = appended(&client.call(&request))
            .into_iter()
            .find(|it| *it != Ok(offset));
        stored.extend(refusal.is_none().then_some(request));
        refusal
    });
    assert!(refusal.unwrap().unwrap_err().is_retriable() && stored.len() > 500);
    assert!(broker.log().contains("pool=\"producers\""));
    broker.kill_and_start();
    let mut client = broker.client();
    for (offset, request) in (0..).zip(&stored).step_by(7) {
        assert_eq!(appended(&client.call(request)), [Ok(offset); 200]);
    }
}

#[test]
fn a_consumer_that_waits_for_bytes_does_not_wait_while_more_are_on_disk() {
    let mut broker = Broker::started(&["--shards=1", "--memory=16MiB"]);
    let mut client = broker.client();
    client.create_topic("t", 8, &[]);
    for value in [vec![0; 900_000], vec![0; 900_000], vec![1; 5000]] {
        (0..8).for_each(|partition| _ = client.produce("t", partition, batch([&value])));
    }
    // Another number of shards leaves nothing in memory.
    broker.stop();
    broker.flags[0] = "--shards=2".into();
    broker.start();
    let response = broker
        .client()
        .call(&long_poll((0..8).map(|partition| (partition, 2)), 39_000));
    assert!(!served(&response).is_empty());
}

#[test]
fn find_coordinator_words_its_success_as_kafka_does() {
    let (_broker, mut client) = broker_with_topic(1);
    assert_eq!(
        client.find_coordinator("g").error_message.as_deref(),
        Some("")
    );
    let request = FindCoordinatorRequest {
        key: "g".into(),
        ..Default::default()
    };
    let message = client.call_version(3, &request).error_message;
    assert_eq!(message.as_deref(), Some("NONE"));
}
