//! What a producer is told of the records that the broker refuses.

use bytes::Bytes;
use ringlane_client::timestamp_now;
use ringlane_protocol::ErrorCode;
use ringlane_protocol::batch::{Batch, BatchBuilder, BatchHeader, Compression, Producer};
use ringlane_protocol::messages::*;

use crate::support::*;

/// A record for each letter: `k` lacks a key, `t` is dated tomorrow, `b` is both, and `l` is large.
fn records_like(codec: Compression, letters: &str) -> Bytes {
    let mut builder = BatchBuilder::new(codec);
    for letter in letters.chars() {
        let ahead_ms = if "tb".contains(letter) { 86_400_000 } else { 0 };
        let key = (!"kb".contains(letter)).then_some(&b"key"[..]);
        let value = vec![0; if letter == 'l' { 500 } else { 1 }];
        builder.push(timestamp_now() + ahead_ms, key, Some(&value), &[]);
    }
    builder.finish(Producer::NONE)
}

fn answers(client: &mut Client, topic: &str, batches: Vec<Bytes>) -> Vec<(ErrorCode, Vec<i32>)> {
    let mut response = client.call(&produce_request(topic, -1, (0..).zip(batches)));
    let summary = |answer: PartitionProduceResponse| {
        assert_eq!(answer.error_message.is_some(), answer.error_code.is_error());
        let indexes = answer.record_errors.iter().map(|it| it.batch_index);
        (answer.error_code, indexes.collect())
    };
    let answers = response.responses.remove(0).partition_responses;
    answers.into_iter().map(summary).collect()
}

#[test]
fn each_refused_record_is_named() {
    let broker = Broker::started(&["--shards=2"]);
    let mut client = broker.client();
    let strict = [
        ("cleanup.policy", "compact"),
        ("max.decompressed.message.bytes", "100"),
    ];
    client.create_topic("t", 4, &strict);
    client.create_topic("stamped", 1, &[("message.timestamp.type", "LogAppendTime")]);
    let (invalid, mistimed) = (ErrorCode::INVALID_RECORD, ErrorCode::INVALID_TIMESTAMP);
    for codec in [Compression::None, Compression::Zstd] {
        let batches = [".k.k", "..", "k.t", ".b"].map(|letters| records_like(codec, letters));
        assert_eq!(
            answers(&mut client, "t", batches.into()),
            [
                (invalid, vec![1, 3]),
                (ErrorCode::NONE, vec![]),
                (mistimed, vec![0, 2]),
                (invalid, vec![1])
            ]
        );
        let mut stamped = Batch::parse(&records_like(codec, "..")).unwrap();
        stamped.header.attributes |= BatchHeader::LOG_APPEND_TIME;
        stamped.seal();
        let answer = answers(&mut client, "stamped", vec![stamped.to_bytes()]);
        assert_eq!(answer, [(mistimed, vec![0, 1])]);
    }
    let large = vec![records_like(Compression::Lz4, ".l.")];
    assert_eq!(answers(&mut client, "t", large), [(invalid, vec![1])]);

    // The list has one limit for a whole request.
    let many = records_like(Compression::Zstd, &"k".repeat(40_000));
    let answers = answers(&mut client, "t", vec![many; 3]);
    let counts = answers.iter().map(|(code, listed)| (*code, listed.len()));
    assert_eq!(
        Vec::from_iter(counts),
        [40_000, 25_536, 0].map(|count| (invalid, count))
    );
}

#[test]
fn a_batch_too_large_for_memory_is_refused_and_its_neighbours_are_stored() {
    let broker = Broker::started(&["--shards=1", "--memory=64MiB"]);
    let mut client = broker.client();
    client.create_topic("t", 3, &[("max.message.bytes", "100000000")]);
    let batches = [1, 30 << 20, 100_000].map(|bytes| batch([vec![7; bytes]]));
    let mut request = produce_request("t", -1, (0..).zip(batches));
    request.topic_data[0].topic_id = client.topic("t").topic_id;
    for (offset, version) in (0..).zip([3, 8, 9, 13]) {
        let response = client.call_version(version, &request);
        let too_large = Err(ErrorCode::MESSAGE_TOO_LARGE);
        assert_eq!(appended(&response), [Ok(offset), too_large, Ok(offset)]);
        let message = &response.responses[0].partition_responses[1].error_message;
        assert!(version < 8 || message.as_ref().unwrap().contains("--memory"));
    }
    assert!(client.values("t", 2) == vec![vec![7; 100_000]; 4]);

    // The request ends within the batch that it announces.
    let mut frame = ringlane_protocol::encode_request(1, "", 8, &request).to_vec();
    frame.truncate(20 << 20);
    frame[..4].copy_from_slice(&((20 << 20) - 4_i32).to_be_bytes());
    // The broker may close before all is sent.
    let _ = std::io::Write::write_all(&mut client.stream, &frame);
    client.assert_closed();
    assert_eq!(broker.client().offset("t", 0, LATEST), Ok(4));
}
