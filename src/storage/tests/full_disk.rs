//! A disk that the store fills, and one that something else fills under it.

use std::rc::Rc;
use std::time::Duration;

use ringlane_protocol::batch::Batch;
use ringlane_runtime::sim::{self, SimDisk};
use ringlane_runtime::sleep;

use super::fixture::*;
use crate::{JournalSize, Limits, OpenError};

/// The journal's files are as small as a broker's can be.
const LIMITS: Limits = Limits {
    journal: JournalSize {
        file_bytes: 256 << 10,
        max_files: 2,
    },
    ..TINY
};

/// Appends as the broker does, while there is space, and returns each log's batches.
async fn fill(store: &TestStore, most_batches: usize) -> Vec<Vec<Batch>> {
    let logs = sorted_logs(store);
    let mut written = vec![Vec::new(); logs.len()];
    for _ in 0..most_batches {
        store.until_room().await;
        let bytes = [100, 3_000, 12_000, 90_000][fastrand::usize(..4)];
        if store.spare_bytes() < bytes as i64 {
            break;
        }
        let index = fastrand::usize(..logs.len());
        written[index].push(append_bytes(store, &logs[index], bytes, roll_at(200_000)));
    }
    store.until_durable().await;
    written
}

async fn create_and_fill(store: &TestStore, most_batches: usize) -> Vec<Vec<Batch>> {
    (0..4).for_each(|partition| drop(store.create(key(partition), 0)));
    fill(store, most_batches).await
}

/// Starts on the full disk, finds everything, makes room by deleting, and writes again.
async fn restart_and_make_room(
    disk: &SimDisk,
    written: Vec<Vec<Batch>>,
    then: impl FnOnce() + 'static,
) {
    let own = disk.clone();
    one_life(disk, LIMITS, async move |store| {
        let logs = sorted_logs(&store);
        for (log, written) in logs.iter().zip(written) {
            assert!(read_all(&store, log).await.unwrap() == written);
        }
        assert!(store.spare_bytes() < 1 << 20);
        let used = own.used_bytes();
        logs[..2].iter().for_each(|log| store.delete(log));
        for log in &logs[2..] {
            store.advance_log_start_offset(log, log.log_end_offset());
        }
        store.until_durable().await;
        sleep(Duration::from_secs(1)).await;
        assert!(own.used_bytes() < used / 2);
        then();
        sleep(Duration::from_secs(1)).await;
        assert_eq!(fill(&store, 20).await.concat().len(), 20);
    })
    .await;
}

#[test]
fn appends_stop_before_the_disk_is_full_and_go_on_after_a_deletion() {
    for seed in 0..10 {
        sim::run(seed, async {
            let disk = SimDisk::new(14 << 20);
            let fill = async |store| create_and_fill(&store, usize::MAX).await;
            let written = one_life(&disk, LIMITS, fill).await;
            assert!((4 << 20..6 << 20).contains(&disk.used_bytes()));
            restart_and_make_room(&disk, written, || ()).await;
        });
    }
}

#[test]
fn a_disk_filled_to_the_last_byte_by_others_loses_nothing_and_allows_deletion() {
    for seed in 0..30 {
        sim::run(seed, async {
            let disk = SimDisk::new(SimDisk::ENDLESS);
            let own = disk.clone();
            let written = one_life(&disk, LIMITS, async move |store| {
                let written = create_and_fill(&store, 100).await;
                own.set_capacity(own.used_bytes());
                sleep(Duration::from_secs(1)).await;
                assert!(store.spare_bytes() < 0);
                written
            });
            let written = written.await;
            disk.set_capacity(disk.used_bytes());
            let own = disk.clone();
            restart_and_make_room(&disk, written, move || own.set_capacity(1 << 30)).await;
        });
    }
}

#[test]
fn changing_the_number_of_shards_on_a_full_disk_fails_and_harms_nothing() {
    for seed in 0..10 {
        sim::run(seed, async {
            let disk = SimDisk::new(SimDisk::ENDLESS);
            let fill = async |store| create_and_fill(&store, 100).await;
            let written = one_life(&disk, LIMITS, fill).await;
            disk.set_capacity(disk.used_bytes() + fastrand::u64(..20_000));
            let outcome = open_shards(Rc::new(disk.clone()), &root(), 3, LIMITS).await;
            assert!(matches!(outcome, Err(OpenError::Io(_))));
            let own = disk.clone();
            restart_and_make_room(&disk, written, move || own.set_capacity(1 << 30)).await;
        });
    }
}
