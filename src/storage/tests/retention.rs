//! Retention by age and by size.

use super::fixture::*;
use crate::protocol::batch::{Batch, BatchBuilder, Producer};
use crate::runtime::sim::{self, SimDisk};
use crate::storage::RetentionRule;

const KEEP_ALL: RetentionRule = RetentionRule {
    retention_ms: None,
    retention_bytes: None,
    segment_ms: i64::MAX,
};

const BY_AGE: RetentionRule = RetentionRule {
    retention_ms: Some(100),
    ..KEEP_ALL
};

/// Runs `test` on a log with a segment of one record for each timestamp, all appended at time 1000.
fn with_segments(timestamps: &'static [i64], test: impl FnOnce(&TestStore, &TestLog) + 'static) {
    sim::run(0, async move {
        let disk = SimDisk::new(SimDisk::ENDLESS);
        let ends = one_life(&disk, TINY, async move |store| {
            let log = store.create(key(0), 0);
            for &timestamp in timestamps {
                let mut builder = BatchBuilder::default();
                builder.push(timestamp, None, Some(noise(930)), &[]);
                let mut batch = Batch::parse(&builder.finish(Producer::NONE)).unwrap();
                batch.header.base_offset = log.end_offset();
                store.append(&log, &batch, roll_at(1), 1_000);
            }
            store.settled().await;
            assert_eq!(log.size_bytes(), 1_000 * timestamps.len() as u64);
            test(&store, &log);
            store.settled().await;
            (log.start_offset(), log.end_offset())
        });
        let ends = ends.await;
        let store = open_one(&disk, TINY).await.unwrap();
        for log in store.logs() {
            assert_eq!((log.start_offset(), log.end_offset()), ends);
        }
    });
}

#[test]
fn segments_expire_in_order_and_offsets_go_on_when_all_have() {
    with_segments(&[500, 700, 600, 800], |store, log| {
        for (now_ms, start_offset) in [(600, 0), (601, 1), (800, 1), (801, 3), (901, 4), (9_000, 4)]
        {
            store.apply_retention(log, BY_AGE, 4, now_ms);
            assert_eq!(log.start_offset(), start_offset, "at {now_ms}");
        }
        assert_eq!((log.size_bytes(), log.end_offset()), (0, 4));
    });
}

#[test]
fn a_future_or_missing_timestamp_counts_from_the_append() {
    with_segments(&[i64::MAX, -1], |store, log| {
        store.apply_retention(log, BY_AGE, 2, 1_100);
        assert_eq!(log.start_offset(), 0);
        store.apply_retention(log, BY_AGE, 2, 1_101);
        assert_eq!(log.start_offset(), 2);
    });
}

#[test]
fn at_least_the_retained_size_stays_and_everything_from_the_high_watermark() {
    with_segments(&[0; 5], |store, log| {
        for (bytes, high_watermark, start_offset) in
            [(4_001, 5, 0), (3_000, 5, 2), (0, 3, 3), (0, 5, 5)]
        {
            let rule = RetentionRule {
                retention_bytes: Some(bytes),
                ..KEEP_ALL
            };
            store.apply_retention(log, rule, high_watermark, 1_000);
            assert_eq!(log.start_offset(), start_offset);
        }
    });
}

#[test]
fn an_idle_segment_is_sealed_at_its_age_but_an_empty_one_never() {
    with_segments(&[0], |store, log| {
        let rule = RetentionRule {
            segment_ms: 50,
            ..KEEP_ALL
        };
        for (now_ms, segments) in [(1_050, 1), (1_051, 2), (9_000, 2)] {
            store.apply_retention(log, rule, 1, now_ms);
            assert_eq!(log.segments().len(), segments);
        }
    });
}

#[test]
fn a_damaged_log_is_left_as_it_is() {
    with_segments(&[0, 0], |store, log| {
        log.report_damage("a test says so");
        store.apply_retention(log, BY_AGE, 2, 9_000);
        assert_eq!(log.start_offset(), 0);
    });
}
