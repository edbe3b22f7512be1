//! A bad request gets Kafka's error or a closed connection, stores nothing, and harms nobody else.

use std::io::Write;
use std::net::Shutdown;

use bytes::Bytes;
use ringlane_protocol::batch::{Batch, BatchHeader, Compression, Producer};
use ringlane_protocol::messages::*;
use ringlane_protocol::{ApiKey, ErrorCode, encode_request};

use crate::support::*;

const MEMORY_BYTES: u64 = 128 << 20;

fn broker_with_topic() -> Broker {
    let broker = Broker::started(&["--shards", "2", "--memory", &MEMORY_BYTES.to_string()]);
    broker.client().create_topic("t", 1, &[]);
    broker
}

#[track_caller]
fn assert_unharmed_and_empty(broker: &Broker) {
    assert_eq!(broker.client().produce("t", 0, batch(["good"])), Ok(0));
    let peak = broker.peak_rss_bytes();
    assert!(peak <= MEMORY_BYTES * 5 / 4, "{} MiB", peak >> 20);
}

#[track_caller]
fn assert_closes(broker: &Broker, bytes: &[u8]) {
    let mut client = broker.client();
    // The broker may close before all is sent.
    let _ = client.stream.write_all(bytes);
    client.assert_closed();
}

/// With a null client id. A flexible header's tagged fields are left to `body`.
fn frame(api: i16, version: i16, body: &[u8]) -> Vec<u8> {
    let size = (10 + body.len() as i32).to_be_bytes();
    let (api, version) = (api.to_be_bytes(), version.to_be_bytes());
    [&size[..], &api, &version, &[0, 0, 0, 1, 0xff, 0xff], body].concat()
}

fn dropped(broker: &Broker, reason: &str) -> Option<f64> {
    let metrics = broker.metrics();
    metrics.try_sum_with("ringlane_dropped_connections_total", reason)
}

#[test]
fn an_impossible_size_closes_the_connection_at_once() {
    let broker = broker_with_topic();
    for size in [i32::MIN, -1, 0, 7, (100 << 20) + 1, i32::MAX] {
        assert_closes(&broker, &size.to_be_bytes());
    }
    assert_closes(&broker, b"GET / HTTP/1.1\r\n\r\n");
    let tls_hello = [0x16, 3, 1, 2, 0, 1];
    assert_closes(&broker, &tls_hello);
    assert_unharmed_and_empty(&broker);
    wait_until("the metrics", || {
        (dropped(&broker, "malformed"), dropped(&broker, "too_large")) == (Some(4.0), Some(4.0))
    });
    assert!(broker.log().contains("socket.request.max.bytes"));
}

#[test]
fn a_huge_count_closes_the_connection_and_allocates_nothing_like_it() {
    let broker = broker_with_topic();
    let metadata = ApiKey::Metadata.code();
    assert_closes(&broker, &frame(metadata, 1, &i32::MAX.to_be_bytes()));
    let huge_varint = [0xff, 0xff, 0xff, 0xff, 0x07];
    assert_closes(&broker, &frame(metadata, 12, &huge_varint));
    assert_closes(
        &broker,
        &frame(metadata, 12, &[&[0], &huge_varint[..]].concat()),
    );
    // The count is true, but each two-byte name would take forty in memory.
    let count = 8_000_000_i32;
    let names = [&count.to_be_bytes(), &vec![0; 2 * count as usize][..]].concat();
    assert_closes(&broker, &frame(metadata, 1, &names));

    let mut client = broker.client();
    for partitions in [i32::MAX, 1_000_000, 0, -2] {
        let response = client.call(&create_topic_request("huge", partitions, 1, &[]));
        let topic = &response.topics[0];
        assert!(topic.error_code.is_error() && topic.error_message.is_some());
    }
    assert_unharmed_and_empty(&broker);
}

#[test]
fn an_unknown_api_or_version_closes_the_connection() {
    let broker = broker_with_topic();
    let served = broker
        .client()
        .call(&ApiVersionsRequest::default())
        .api_keys;
    for key in (-1..100).chain([i16::MIN, i16::MAX]) {
        let versions = match served.iter().find(|api| api.api_key == key) {
            Some(_) if key == ApiKey::ApiVersions.code() => continue,
            Some(api) => [api.min_version - 1, api.max_version + 1],
            None => [0, 1],
        };
        for version in versions {
            assert_closes(&broker, &frame(key, version, &[0; 64]));
        }
    }
    assert_unharmed_and_empty(&broker);
}

#[test]
fn a_newer_api_versions_is_told_which_version_to_use() {
    let broker = broker_with_topic();
    let mut client = broker.client();
    let request = frame(ApiKey::ApiVersions.code(), 999, b"from the future");
    client.stream.write_all(&request).unwrap();
    let refusal = client.receive_version::<ApiVersionsRequest>(0, 1).unwrap();
    assert_eq!(refusal.error_code, ErrorCode::UNSUPPORTED_VERSION);
    assert_eq!(refusal.api_keys[0].api_key, ApiKey::ApiVersions.code());
    assert!(
        client
            .call(&ApiVersionsRequest::default())
            .error_code
            .is_ok()
    );
}

#[test]
fn a_frame_cut_at_any_byte_stores_nothing() {
    let broker = broker_with_topic();
    for (value_bytes, step) in [(10, 1), (500_000, 49_999)] {
        let request = produce_request("t", -1, [(0, batch([vec![0; value_bytes]]))]);
        let whole = encode_request(1, "test", 12, &request).to_vec();
        for length in (1..whole.len()).rev().step_by(step) {
            let mut client = broker.client();
            client.stream.write_all(&whole[..length]).unwrap();
            client.stream.shutdown(Shutdown::Write).unwrap();
            client.assert_closed();
            // The same, with a size that agrees with the cut.
            if let Some(body) = whole.get(4..length) {
                assert_closes(
                    &broker,
                    &[&(body.len() as i32).to_be_bytes(), body].concat(),
                );
            }
        }
    }
    assert_unharmed_and_empty(&broker);
}

#[test]
fn a_request_may_arrive_a_byte_at_a_time() {
    let broker = broker_with_topic();
    let mut client = broker.client();
    let request = produce_request("t", -1, [(0, batch(["slow"]))]);
    for byte in encode_request(1, "test", 12, &request).to_vec() {
        client.stream.write_all(&[byte]).unwrap();
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    assert_eq!(
        appended(&client.receive::<ProduceRequest>(1).unwrap()),
        [Ok(0)]
    );
}

/// Three records, changed, under a true checksum.
fn forged(codec: Compression, change: impl FnOnce(&mut Batch)) -> Bytes {
    let mut batch = Batch::parse(&batch_with(codec, Producer::NONE, ["a", "b", "c"])).unwrap();
    change(&mut batch);
    batch.seal();
    batch.to_bytes()
}

#[track_caller]
fn assert_refused(client: &mut Client, batch: Bytes, code: ErrorCode) {
    let response = client.call(&produce_request("t", -1, [(0, batch)]));
    let partition = &response.responses[0].partition_responses[0];
    assert_eq!(partition.error_code, code, "{partition:?}");
    assert!(partition.error_message.is_some());
}

#[test]
fn a_flipped_bit_under_the_checksum_is_refused() {
    const CHECKSUM_AT: usize = 17;
    let broker = broker_with_topic();
    let mut client = broker.client();
    for codec in Compression::ALL {
        let good = forged(codec, |_| {});
        for place in CHECKSUM_AT..good.len() {
            let mut bad = good.to_vec();
            bad[place] ^= 1 << (place % 8);
            assert_refused(&mut client, bad.into(), ErrorCode::CORRUPT_MESSAGE);
        }
    }
    assert_unharmed_and_empty(&broker);
}

#[test]
fn a_batch_that_lies_under_a_true_checksum_is_refused() {
    let broker = broker_with_topic();
    let mut client = broker.client();
    let mut refuse = |batch| assert_refused(&mut client, batch, ErrorCode::INVALID_RECORD);
    for codec in Compression::ALL {
        for count in [-1, 0, 2, 4, i32::MAX] {
            refuse(forged(codec, |batch| batch.header.record_count = count));
            refuse(forged(codec, |batch| {
                (batch.header.record_count, batch.header.last_offset_delta) = (count, count - 1)
            }));
        }
        refuse(forged(codec, |b| b.header.last_offset_delta = i32::MAX));
        refuse(forged(codec, |b| b.header.base_offset = 5));
        refuse(forged(codec, |b| {
            b.header.attributes |= BatchHeader::CONTROL
        }));
        refuse(forged(codec, |b| b.body.truncate(b.body.len() / 2)));
        refuse(forged(codec, |b| b.body = vec![0xff; 100].into()));
    }
    let good = batch(["a"]);
    refuse(good.slice(..good.len() - 1));
    refuse([&good[..], &good].concat().into());
    refuse(Bytes::new());

    let unknown_codec = forged(Compression::None, |batch| batch.header.attributes |= 7);
    assert_refused(
        &mut client,
        unknown_codec,
        ErrorCode::UNSUPPORTED_COMPRESSION_TYPE,
    );
    let response = client.call(&produce_request("t", 2, [(0, good)]));
    assert_eq!(appended(&response), [Err(ErrorCode::INVALID_REQUIRED_ACKS)]);
    assert_unharmed_and_empty(&broker);
}

#[test]
fn compression_bombs_are_refused_within_memory() {
    let broker = broker_with_topic();
    let mut client = broker.client();
    client.create_topic("roomy", 1, &[("max.message.bytes", "20000000")]);
    let zeros = vec![0; 200 << 20];
    let too_large = Err(ErrorCode::MESSAGE_TOO_LARGE);
    for codec in &Compression::ALL[1..] {
        let bomb = batch_with(*codec, Producer::NONE, [&zeros]);
        assert_eq!(client.produce("roomy", 0, bomb), too_large, "{codec}");
    }

    // Each of these may pass alone, but a request has one allowance for all its batches.
    let bomblet = batch_with(Compression::Zstd, Producer::NONE, [&zeros[..60 << 20]]);
    let request = produce_request("roomy", -1, vec![(0, bomblet); 500]);
    let outcomes = appended(&client.call(&request));
    assert!(outcomes[0] == Ok(0) && outcomes[2..].iter().all(|o| *o == too_large));
    // Looking for a time must not inflate a whole record.
    let peak = broker.peak_rss_bytes();
    for _ in 0..2 {
        assert_eq!(broker.client().offset("roomy", 0, 1), Ok(0));
    }
    assert!(broker.peak_rss_bytes() < peak + (16 << 20));
    assert_unharmed_and_empty(&broker);
}
