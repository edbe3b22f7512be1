//! What consumers get of the batches that compaction has emptied.

use ringlane_client::timestamp_now;
use ringlane_protocol::batch::{BatchBuilder, batches};
use ringlane_protocol::messages::*;

use crate::support::*;

/// The number of records in each whole batch of a response, and the offset after the last.
fn fetch(client: &mut Client, version: i16, offset: i64, isolation_level: i8) -> (Vec<i32>, i64) {
    let request = FetchRequest {
        isolation_level,
        ..fetch_request("t", [(0, offset)])
    };
    let response = client.call_version(version, &request);
    let bytes = response.responses[0].partitions[0].records.0.concat();
    let headers: Vec<_> = batches(&bytes.into())
        .map(|it| it.unwrap().header)
        .collect();
    let next = headers.last().map_or(offset, |it| it.next_offset());
    (headers.iter().map(|it| it.record_count).collect(), next)
}

#[test]
fn only_the_last_batch_of_a_response_is_ever_empty_and_every_consumer_reaches_the_end() {
    let mut broker = Broker::started(&[
        "--shards=1",
        "--set=log.cleaner.backoff.ms=50",
        "--set=log.retention.check.interval.ms=50",
    ]);
    let mut client = broker.client();
    let eagerly = [
        ("cleanup.policy", "compact"),
        ("segment.ms", "200"),
        ("segment.bytes", "1024"),
        ("min.cleanable.dirty.ratio", "0"),
        ("delete.retention.ms", "0"),
    ];
    client.create_topic("t", 1, &eagerly);
    // A producer's last batch stays when it is emptied. All but `a`, `b` and `c` end as tombstones.
    let keys = format!("xxaxxxb{}cxxx", "x".repeat(30));
    for key in keys.bytes() {
        let mut builder = BatchBuilder::default();
        let value = (key != b'x').then_some(&b"value"[..]);
        builder.push(timestamp_now(), Some(&[key]), value, &[]);
        let producer = idempotent(client.producer_id(), 0);
        client.produce("t", 0, builder.finish(producer)).unwrap();
    }
    let end = keys.len() as i64;
    wait_until("compaction", || {
        let (mut offset, mut records) = (0, 0);
        while offset < end {
            let (counts, next) = fetch(&mut client, 12, offset, 0);
            assert!(next > offset, "no progress from {offset}");
            (offset, records) = (next, records + counts.iter().sum::<i32>());
        }
        records == 3
    });

    for _ in 0..2 {
        for (version, isolation) in [(10, 0), (12, 0), (12, 1)] {
            for start in 0..end {
                let (mut offset, mut records) = (start, 0);
                while offset < end {
                    let (counts, next) = fetch(&mut client, version, offset, isolation);
                    assert!(next > offset, "no progress from {offset}");
                    assert!(
                        !counts[..counts.len() - 1].contains(&0),
                        "{counts:?} from {offset}"
                    );
                    assert!(counts != [0] || next == end, "no record from {offset}");
                    (offset, records) = (next, records + counts.iter().sum::<i32>());
                }
                assert_eq!(
                    records as usize,
                    keys[start as usize..].replace('x', "").len()
                );
            }
        }
        broker.kill_and_start();
        client = broker.client();
    }
}
