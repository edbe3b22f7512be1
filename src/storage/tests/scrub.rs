//! The scrubber: what it finds, its rate, and its progress across restarts.

use std::path::{Path, PathBuf};
use std::time::Duration;

use ringlane_runtime::sim::{self, SimDisk};
use ringlane_runtime::{sleep, spawn};

use super::fixture::*;
use crate::Scrubber;

const HOUR: Duration = Duration::from_secs(3600);

async fn disk_with(logs: i32, batches: usize, batch_bytes: usize) -> SimDisk {
    let disk = SimDisk::new(SimDisk::ENDLESS);
    one_life(&disk, TINY, async move |store| {
        for log in (0..logs).map(|partition| store.create(key(partition), 0)) {
            for _ in 0..batches {
                store.until_room().await;
                append_bytes(&store, &log, batch_bytes, roll_at(10 * batch_bytes as u64));
            }
        }
        store.checkpoint().await.unwrap();
    })
    .await;
    disk
}

fn files(disk: &SimDisk, extension: &str) -> Vec<PathBuf> {
    let is_wanted = |path: &PathBuf| path.extension().is_some_and(|it| it == extension);
    disk.files().into_iter().filter(is_wanted).collect()
}

#[test]
fn it_finds_any_flipped_bit_within_an_interval_and_takes_nothing_offline() {
    for seed in seeds(0..10) {
        sim::run(seed, async {
            let disk = disk_with(3, 25, 10_000).await;
            let store = open_one(&disk, TINY).await.unwrap();
            spawn(Scrubber::run_forever(store.clone(), HOUR));
            sleep(HOUR * 3 / 2).await;
            let damaged = || store.logs().into_iter().filter(|it| it.is_damaged());
            assert_eq!(damaged().count(), 0);
            let path = fastrand::choice(files(&disk, "log")).unwrap();
            disk.damage(&path, |bytes| {
                bytes[fastrand::usize(..40_000)] ^= 1 << fastrand::u8(..8)
            });
            sleep(HOUR).await;
            let [log] = &damaged().collect::<Vec<_>>()[..] else {
                panic!("not one log is damaged")
            };
            assert!(
                path.starts_with(store.files().directory(log.name())) && log.damage().is_none()
            );
        });
    }
}

#[test]
fn damage_that_it_has_found_is_known_again_after_each_restart() {
    sim::run(0, async {
        let disk = disk_with(1, 25, 10_000).await;
        disk.damage(&files(&disk, "log")[1], |bytes| bytes[55_000] ^= 1);
        for _ in 0..3 {
            one_life(&disk, TINY, async |store| {
                spawn(Scrubber::run_forever(store.clone(), HOUR));
                sleep(Duration::from_secs(60)).await;
                assert!(store.logs()[0].is_damaged());
            })
            .await;
        }
    });
}

#[test]
fn a_pass_repairs_indexes_and_the_checkpoint() {
    sim::run(0, async {
        let disk = disk_with(1, 25, 10_000).await;
        let (own, index) = (disk.clone(), files(&disk, "index").remove(0));
        let intact = disk.damage(&index, |bytes| bytes.clone());
        disk.damage(&index, |bytes| bytes[3] ^= 1);
        one_life(&disk, TINY, async move |store| {
            own.damage(Path::new("/shards-1/0/checkpoint"), |bytes| bytes[20] ^= 1);
            spawn(Scrubber::run_forever(store, HOUR));
            sleep(Duration::from_secs(60)).await;
        })
        .await;
        assert!(disk.damage(&index, |bytes| *bytes == intact));
        assert!(open_one(&disk, TINY).await.is_ok());
    });
}

#[test]
fn it_keeps_its_rate_and_resumes_after_a_crash() {
    sim::run(0, async {
        const MIB: u64 = 1 << 20;
        let disk = disk_with(4, 80, 250_000).await;
        let scrub_for = async |seconds| {
            let life = async move |store: TestStore| {
                spawn(Scrubber::run_forever(store.clone(), HOUR));
                sleep(Duration::from_secs(seconds)).await;
                store.stats().scrubbed_bytes / MIB
            };
            one_life(&disk, TINY, life).await
        };
        // Of 76 MiB, at 1 MiB a second. Progress is stored every 30 seconds.
        assert!((33..=36).contains(&scrub_for(35).await));
        assert!((45..=50).contains(&scrub_for(100).await));
        assert_eq!(scrub_for(3000).await, 0);
        assert!((76..=78).contains(&scrub_for(1000).await));
    });
}
