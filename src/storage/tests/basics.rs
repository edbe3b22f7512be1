//! Appending and reading back, on the real disk and the simulated one, and the order of commits.

use std::rc::Rc;
use std::time::Duration;

use ringlane_protocol::batch::Batch;
use ringlane_runtime::sim::{self, SimDisk};
use ringlane_runtime::{DirectDisk, Disk, sleep, start_thread, timeout};

use super::fixture::*;
use crate::{DataDir, Limits};

async fn write(disk: Rc<dyn Disk>, directory: DataDir) -> Vec<Batch> {
    let store = &open_shards(disk, &directory, 1, TINY).await.unwrap()[0];
    let log = store.create(key(0), 1);
    let mut batches = Vec::new();
    for bytes in [10, 5_000, 70_000, 300].repeat(20) {
        store.until_room().await;
        batches.push(append_bytes(store, &log, bytes, roll_at(400_000)));
        store.until_durable().await;
        assert_eq!(log.flushed_offset().0, log.log_end_offset().0);
    }
    assert!(read_all(store, &log).await.unwrap() == batches);
    store.close().await;
    batches
}

async fn read_on_two_shards(disk: Rc<dyn Disk>, directory: DataDir) -> Vec<Batch> {
    let store = &open_shards(disk, &directory, 2, TINY).await.unwrap()[1];
    read_all(store, &store.logs()[0]).await.unwrap()
}

#[test]
fn appended_batches_are_read_back_after_reopening_the_simulated_disk() {
    sim::run(1, async {
        let (disk, directory) = (SimDisk::new(1 << 30), root());
        let written = sim::run_process(write(Rc::new(disk.clone()), directory.clone())).await;
        disk.power_cut();
        assert!(read_on_two_shards(Rc::new(disk), directory).await == written);
    });
}

/// Holds the directory's lock as the broker does, so that no write of an earlier thread lands late.
fn on_real_disk<F: Future<Output = Vec<Batch>> + 'static>(
    directory: &DataDir,
    main: fn(Rc<dyn Disk>, DataDir) -> F,
) -> Vec<Batch> {
    let (sender, result) = std::sync::mpsc::channel();
    let directory = directory.clone();
    let lock = std::fs::File::create(directory.lock()).unwrap();
    lock.lock().unwrap();
    let main = move || async move {
        let disk = Rc::new(DirectDisk::new(&directory.0, &lock).unwrap());
        sender.send(main(disk, directory).await).unwrap();
    };
    let thread = start_thread("store".into(), None, main).unwrap();
    thread.join().unwrap();
    result.recv().unwrap()
}

#[test]
fn appended_batches_are_read_back_after_reopening_the_real_disk() {
    let temporary = tempfile::tempdir().unwrap();
    let directory = DataDir(temporary.path().to_owned());
    let written = on_real_disk(&directory, write);
    assert!(on_real_disk(&directory, read_on_two_shards) == written);
}

#[test]
fn small_appends_are_committed_while_another_logs_segment_write_hangs() {
    for seed in seeds(0..50) {
        sim::run(seed, async {
            let disk = SimDisk::new(SimDisk::ENDLESS);
            let small = one_life(&disk, TINY, async |store| {
                let logs = [0, 1, 2].map(|partition| store.create(key(partition), 0));
                let [bulk, small, deleted] = &logs;
                store.until_durable().await;
                let hang = bulk.file_lock().enter().await;
                append_bytes(&store, bulk, 20_000, NEVER_ROLL);
                let mut batches = Vec::new();
                for _ in 0..3 {
                    batches.push(append_bytes(&store, small, 100, NEVER_ROLL));
                    sleep(Duration::from_secs(1)).await;
                    assert_eq!(small.flushed_offset(), small.log_end_offset());
                    append_bytes(&store, bulk, 100, NEVER_ROLL);
                }
                // Neither the deletion nor what follows it may pass.
                store.delete(deleted);
                append_bytes(&store, small, 100, NEVER_ROLL);
                let second = Duration::from_secs(1);
                assert!(timeout(second, store.until_durable()).await.is_none());
                assert_eq!((bulk.flushed_offset().0, small.flushed_offset().0), (0, 3));
                std::mem::forget(hang);
                batches
            })
            .await;
            one_life(&disk, TINY, async move |store| {
                let logs = sorted_logs(&store);
                assert_eq!(logs.len(), 3);
                assert_eq!(logs[0].log_end_offset().0, 0);
                assert!(read_all(&store, &logs[1]).await.unwrap() == small);
            })
            .await;
        });
    }
}

/// The bursts are large enough to lower the threshold for bulk appends, and to overlap rounds with commits.
#[test]
fn a_power_cut_among_overlapping_rounds_and_commits_loses_nothing_that_was_flushed() {
    for seed in seeds(0..12) {
        sim::run(seed, async {
            let (disk, limits) = (SimDisk::new(SimDisk::ENDLESS), Limits::new(64 << 20, 64));
            let flushed = one_life(&disk, limits, async move |store| {
                let logs = [0, 1, 2, 3, 4, 5].map(|partition| store.create(key(partition), 0));
                let mut batches = vec![Vec::new(); logs.len()];
                store.until_durable().await;
                for _ in 0..30 {
                    for _ in 0..[1, 3, 10, 40][fastrand::usize(..4)] {
                        let index = fastrand::usize(..logs.len());
                        let bytes = [100, 9_000, 70_000, 300_000][fastrand::usize(..4)];
                        let batch = append_bytes(&store, &logs[index], bytes, roll_at(3 << 20));
                        batches[index].push(batch);
                    }
                    match fastrand::u8(..8) {
                        0 => {
                            store.until_durable().await;
                            assert!(
                                logs.iter()
                                    .all(|it| it.flushed_offset() == it.log_end_offset())
                            );
                        }
                        _ => sleep(Duration::from_micros(fastrand::u64(..2000))).await,
                    }
                }
                let counts = logs.iter().map(|log| log.flushed_offset().0 as usize);
                counts.zip(batches).collect::<Vec<_>>()
            })
            .await;
            one_life(&disk, limits, async move |store| {
                for (log, (count, batches)) in sorted_logs(&store).iter().zip(flushed) {
                    let found = read_all(&store, log).await.unwrap();
                    assert!(found.len() >= count && batches.starts_with(&found));
                }
            })
            .await;
        });
    }
}
