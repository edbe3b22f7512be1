//! Retention by age and by size.

use ringlane_protocol::batch::{Batch, BatchBuilder, Producer};
use ringlane_protocol::{Offset, Timestamp};
use ringlane_runtime::sim::{self, SimDisk};

use super::fixture::*;
use crate::{DeletionReason, RetentionConfig};

const KEEP_ALL: RetentionConfig = RetentionConfig {
    retention_ms: None,
    retention_bytes: None,
    segment_ms: i64::MAX,
};

const BY_AGE: RetentionConfig = RetentionConfig {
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
                batch.header.base_offset = log.log_end_offset().0;
                store.append(&log, &batch, roll_at(1), Some(Timestamp(1_000)));
            }
            store.until_durable().await;
            assert_eq!(log.size_bytes(), 1_000 * timestamps.len() as u64);
            test(&store, &log);
            store.until_durable().await;
            (log.log_start_offset().0, log.log_end_offset().0)
        });
        let ends = ends.await;
        let store = open_one(&disk, TINY).await.unwrap();
        for log in store.logs() {
            assert_eq!((log.log_start_offset().0, log.log_end_offset().0), ends);
        }
    });
}

#[test]
fn segments_expire_in_order_and_offsets_go_on_when_all_have() {
    with_segments(&[500, 700, 600, 800], |store, log| {
        for (now_ms, start_offset) in [(600, 0), (601, 1), (800, 1), (801, 3), (901, 4), (9_000, 4)]
        {
            store.apply_retention(log, BY_AGE, Offset(4), Some(Timestamp(now_ms)));
            assert_eq!(log.log_start_offset().0, start_offset, "at {now_ms}");
        }
        assert_eq!((log.size_bytes(), log.log_end_offset().0), (0, 4));
    });
}

#[test]
fn a_future_or_missing_timestamp_counts_from_the_append() {
    with_segments(&[i64::MAX, -1], |store, log| {
        store.apply_retention(log, BY_AGE, Offset(2), Some(Timestamp(1_100)));
        assert_eq!(log.log_start_offset().0, 0);
        store.apply_retention(log, BY_AGE, Offset(2), Some(Timestamp(1_101)));
        assert_eq!(log.log_start_offset().0, 2);
    });
}

#[test]
fn at_least_the_retained_size_stays_and_everything_from_the_high_watermark() {
    with_segments(&[0; 5], |store, log| {
        for (bytes, high_watermark, start_offset) in
            [(4_001, 5, 0), (3_000, 5, 2), (0, 3, 3), (0, 5, 5)]
        {
            let rule = RetentionConfig {
                retention_bytes: Some(bytes),
                ..KEEP_ALL
            };
            store.apply_retention(log, rule, Offset(high_watermark), Some(Timestamp(1_000)));
            assert_eq!(log.log_start_offset().0, start_offset);
        }
    });
}

#[test]
fn an_idle_segment_is_sealed_at_its_age_but_an_empty_one_never() {
    with_segments(&[0], |store, log| {
        let rule = RetentionConfig {
            segment_ms: 50,
            ..KEEP_ALL
        };
        for (now_ms, segments) in [(1_050, 1), (1_051, 2), (9_000, 2)] {
            store.apply_retention(log, rule, Offset(1), Some(Timestamp(now_ms)));
            assert_eq!(log.segments().len(), segments);
        }
    });
}

#[test]
fn a_damaged_log_is_left_as_it_is() {
    with_segments(&[0, 0], |store, log| {
        log.report_damage("a test says so");
        store.apply_retention(log, BY_AGE, Offset(2), Some(Timestamp(9_000)));
        assert_eq!(log.log_start_offset().0, 0);
    });
}

#[test]
fn without_a_checked_clock_only_size_deletes() {
    with_segments(&[0; 3], |store, log| {
        let rule = RetentionConfig {
            retention_bytes: Some(2_000),
            ..BY_AGE
        };
        let deleted = store.apply_retention(log, rule, Offset(3), None);
        assert!(matches!(deleted[..], [(_, DeletionReason::Size { .. })]));
    });
}

fn append_dated(store: &TestStore, log: &TestLog, timestamp: i64, append_ms: Option<i64>) {
    let mut builder = BatchBuilder::default();
    builder.push(timestamp, None, Some(b"value"), &[]);
    let mut batch = Batch::parse(&builder.finish(Producer::NONE)).unwrap();
    batch.header.base_offset = log.log_end_offset().0;
    store.append(log, &batch, NEVER_ROLL, append_ms.map(Timestamp));
}

#[test]
fn a_segment_lasts_as_long_as_its_newest_record_also_after_a_restart() {
    /// Each record's timestamp and append time, and the time from which the segment's age counts.
    type Appended = (i64, Option<i64>);
    const CASES: [(&[Appended], i64); 5] = [
        (&[(5_000, Some(5_000)), (10, Some(5_001))], 5_000),
        // The leader's clock was slow.
        (&[(5_000, Some(10))], 5_000),
        (
            &[(10, Some(4_000)), (-1, Some(5_000)), (20, Some(6_000))],
            5_000,
        ),
        (&[(5_000, None)], 5_000),
        // It gets its append time later, as the records of format 1 are.
        (&[(-1, Some(10)), (i64::MAX, None)], 7_000),
    ];
    for (is_checkpointed, (records, newest_ms)) in [false, true]
        .into_iter()
        .flat_map(|it| CASES.map(|case| (it, case)))
    {
        sim::run(0, async move {
            let disk = SimDisk::new(SimDisk::ENDLESS);
            one_life(&disk, TINY, async move |store| {
                let log = store.create(key(0), 0);
                records
                    .iter()
                    .for_each(|&(timestamp, ms)| append_dated(&store, &log, timestamp, ms));
                store.set_unknown_append_times(&log, Timestamp(7_000));
                store.until_durable().await;
                if is_checkpointed {
                    store.checkpoint().await.unwrap();
                }
            })
            .await;
            let store = open_one(&disk, TINY).await.unwrap();
            let deleted_at = |now_ms| {
                store
                    .apply_retention(&store.logs()[0], BY_AGE, Offset(9), Some(now_ms))
                    .len()
            };
            assert_eq!(
                [newest_ms + 100, newest_ms + 101]
                    .map(Timestamp)
                    .map(deleted_at),
                [0, 1],
                "{records:?}"
            );
        });
    }
}
