//! Whether a store knows that its journal's end is whole.

use std::cell::Cell;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use ringlane_runtime::sim::{self, SimDisk};
use ringlane_runtime::{BLOCK, sleep};

use super::fixture::*;
use crate::OpenError;

async fn has_no_doubt(disk: &SimDisk) -> bool {
    one_life(disk, TINY, async |store| !store.is_in_doubt()).await
}

/// Ends with an append that has just been acknowledged. Returns the journal file that holds it, and where.
async fn work(store: &TestStore) -> (PathBuf, std::ops::Range<usize>) {
    let log = store.create(key(store.logs().len() as i32), 0);
    let mut before = store.journal().position();
    for _ in 0..fastrand::u8(1..8) {
        sleep(Duration::from_millis([0, 100, 500][fastrand::usize(..3)])).await;
        before = store.journal().position();
        append_bytes(store, &log, fastrand::usize(..12_000), NEVER_ROLL);
        store.until_durable().await;
    }
    let after = store.journal().position();
    let start = if after.file == before.file {
        before.position
    } else {
        0
    };
    let path = store.directory().join(format!("journal-{}", after.file));
    (path, start as usize..after.position as usize)
}

#[test]
fn a_store_that_was_new_idle_or_stopped_has_no_doubt() {
    for seed in 0..50 {
        sim::run(seed, async {
            let disk = SimDisk::new(SimDisk::ENDLESS);
            for _ in 0..5 {
                one_life(&disk, TINY, async |store| {
                    assert!(!store.is_in_doubt());
                    work(&store).await;
                    match fastrand::bool() {
                        true => store.close().await,
                        false => sleep(Duration::from_secs(1)).await,
                    }
                })
                .await;
            }
            let stores = open_shards(Rc::new(disk), &root(), 2, TINY).await.unwrap();
            assert!(stores.iter().all(|store| !store.is_in_doubt()));
        });
    }
}

#[test]
fn a_last_commit_that_is_wiped_without_a_trace_raises_doubt_even_after_a_seal() {
    let doubts = Rc::new(Cell::new(0));
    for seed in seeds(0..300) {
        let doubts = doubts.clone();
        sim::run(seed, async move {
            let disk = SimDisk::new(SimDisk::ENDLESS);
            let (path, last) = one_life(&disk, TINY, async |store| work(&store).await).await;
            disk.damage(&path, |bytes| bytes[last.start..][..BLOCK].fill(0));
            match open_one(&disk, TINY).await {
                Err(OpenError::Damaged { .. }) => {}
                store => {
                    assert!(store.unwrap().is_in_doubt());
                    doubts.update(|count| count + 1);
                }
            }
        });
    }
    assert!(doubts.get() > 200);
}

#[test]
fn doubt_outlasts_crashes_stops_and_changes_of_shards_until_it_is_cleared() {
    for seed in seeds(0..40) {
        sim::run(seed, async {
            let disk = SimDisk::new(SimDisk::ENDLESS);
            one_life(&disk, TINY, async |store| work(&store).await).await;
            for _ in 0..12 {
                let own = Rc::new(disk.clone());
                let process = sim::start_process(async move {
                    let shards = fastrand::u32(1..3);
                    for store in open_shards(own, &root(), shards, TINY).await.unwrap() {
                        assert!(store.is_in_doubt());
                        if shards == 1 && fastrand::bool() {
                            work(&store).await;
                        }
                        store.close().await;
                    }
                });
                let latest_us = [10_000, 100_000, 5_000_000][fastrand::usize(..3)];
                crash_within(latest_us, process, &disk).await;
            }
            one_life(&disk, TINY, async |store| {
                assert!(store.is_in_doubt());
                if fastrand::bool() {
                    store.create(key(-1), 0);
                }
                store.clear_doubt();
                store.until_durable().await;
            })
            .await;
            assert!(has_no_doubt(&disk).await);
        });
    }
}
