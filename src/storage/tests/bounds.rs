//! What a store costs: memory, descriptors, and bytes written and read.

use std::time::Duration;

use ringlane_runtime::sim::{self, SimDisk};
use ringlane_runtime::{BLOCK, sleep};

use super::fixture::*;
use crate::write::write_behind::WRITE_DEPTH;
use crate::{Limits, RetentionConfig};

/// Counted from the segments themselves, not from the cache's books.
fn resident_bytes(logs: &[TestLog]) -> usize {
    let of_log = |log: &TestLog| -> usize {
        let contents = log.contents();
        let segments = contents.segments();
        let held = segments.iter().map(|one| one.borrow().resident.capacity());
        held.sum()
    };
    logs.iter().map(of_log).sum()
}

#[test]
fn five_thousand_active_logs_stay_within_the_cache_and_the_descriptor_cap() {
    const LOGS: usize = 5_000;
    sim::run(0, async {
        let (disk, limits) = (SimDisk::new(SimDisk::ENDLESS), Limits::new(8 << 20, 64));
        one_life(&disk, limits, async move |store| {
            let create = |partition| store.create(key(partition as i32), 0);
            let logs: Vec<_> = (0..LOGS).map(create).collect();
            for (count, log) in logs.iter().cycle().take(3 * LOGS).enumerate() {
                store.until_room().await;
                append_bytes(&store, log, 3_000, NEVER_ROLL);
                if count % 1_000 == 0 {
                    assert!(resident_bytes(&logs) <= limits.cache_bytes + (LOGS + 1) * BLOCK);
                }
            }
            store.until_durable().await;
            assert!(store.stats().checkpoints > 0);
            sleep(Duration::from_secs(300)).await;
            assert_eq!(resident_bytes(&logs), LOGS * BLOCK);
            assert_eq!(
                (store.stats().cache_bytes, store.stats().open_files),
                (0, 0)
            );
        })
        .await;
        assert!(disk.most_open_files() <= limits.open_files + 3 * WRITE_DEPTH);
        one_life(&disk, limits, async |store| {
            let logs = sorted_logs(&store);
            assert_eq!(
                logs.iter()
                    .filter(|log| log.log_end_offset().0 == 3)
                    .count(),
                LOGS
            );
            for log in logs.iter().step_by(50) {
                assert_eq!(read_all(&store, log).await.unwrap().len(), 3);
            }
        })
        .await;
    });
}

#[test]
fn bulk_data_is_written_once_and_a_restart_does_not_read_it() {
    sim::run(0, async {
        let (disk, limits) = (SimDisk::new(SimDisk::ENDLESS), Limits::new(4 << 20, 64));
        let own = disk.clone();
        one_life(&disk, limits, async move |store| {
            let (log, before) = (store.create(key(0), 0), own.bytes_written());
            // Small batches count as bulk when enough of them arrive during one commit.
            for (bytes, count) in [(1_000_000, 1), (16_000, 40)].repeat(25) {
                store.until_room().await;
                for _ in 0..count {
                    append_bytes(&store, &log, bytes, roll_at(8 << 20));
                }
                store.until_durable().await;
            }
            let ratio = (own.bytes_written() - before) as f64 / log.size_bytes() as f64;
            assert!((0.99..1.05).contains(&ratio), "{ratio}");
        })
        .await;
        let before = disk.bytes_read();
        one_life(&disk, limits, async |_| ()).await;
        assert!(disk.bytes_read() - before <= limits.cache_bytes as u64);
    });
}

#[test]
fn a_busy_store_closes_the_files_that_it_has_stopped_using() {
    sim::run(0, async {
        let disk = SimDisk::new(SimDisk::ENDLESS);
        let store = open_one(&disk, TINY).await.unwrap();
        let [quiet, busy] = [0, 1].map(|partition| store.create(key(partition), 0));
        append_bytes(&store, &quiet, 50_000, NEVER_ROLL);
        for _ in 0..50 {
            append_bytes(&store, &busy, 100_000, NEVER_ROLL);
            sleep(Duration::from_secs(2)).await;
        }
        assert_eq!(store.stats().open_files, 1);
    });
}

#[test]
fn ten_times_the_segments_cost_at_most_twice_as_much_each() {
    sim::run(0, async {
        let mut costs = Vec::new();
        for count in [100, 1_000] {
            let (disk, limits) = (SimDisk::new(SimDisk::ENDLESS), Limits::new(8 << 20, 64));
            one_life(&disk, limits, async move |store| {
                let log = store.create(key(0), 0);
                for _ in 0..count {
                    append_bytes(&store, &log, 100, roll_at(1));
                    store.until_durable().await;
                }
            })
            .await;
            let life = one_life(&disk, limits, async move |store| {
                let (log, mut allocated) = (&store.logs()[0], 0);
                let before = store.stats();
                compact_fully(&store, log, EAGER, 1 << 20).await;
                // Retention takes one segment at each check.
                while log.size_bytes() > 0 {
                    let config = RetentionConfig {
                        retention_ms: None,
                        retention_bytes: Some(0),
                        segment_ms: i64::MAX,
                    };
                    let limit = log.log_start_offset() + 1;
                    let check =
                        || assert_eq!(store.apply_retention(log, config, limit, None).len(), 1);
                    allocated += allocation_counter::measure(check).bytes_total;
                }
                let after = store.stats();
                [
                    allocated,
                    after.read_bytes - before.read_bytes,
                    after.journal_bytes - before.journal_bytes,
                ]
            });
            costs.push(life.await.map(|total| total / count));
        }
        assert!(
            (0..3).all(|it| costs[1][it] <= 2 * costs[0][it].max(4096)),
            "{costs:?}"
        );
    });
}
