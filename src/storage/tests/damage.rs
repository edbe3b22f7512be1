//! Files are changed behind a store's back. It must then serve what was written, or say why not.

use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use super::fixture::*;
use crate::protocol::batch::Batch;
use crate::runtime::sim::{self, SimDisk};
use crate::runtime::{BLOCK, Disk, sleep};
use crate::storage::{Limits, OpenError, ReadError, Want};

const SHARDS: u32 = 2;

/// Returns each partition's batches, which end up in segments, checkpoints and journals.
async fn fill(disk: SimDisk) -> Vec<Vec<Batch>> {
    let stores = open_shards(Rc::new(disk), &root(), SHARDS, TINY).await;
    let stores = stores.unwrap();
    let store = |slot: usize| &stores[slot % stores.len()];
    let create = |slot| store(slot).create(key(slot as i32), slot as u32);
    let logs: Vec<_> = (0..3).map(create).collect();
    let mut written = vec![Vec::new(); logs.len()];
    for _ in 0..fastrand::u8(20..60) {
        let slot = fastrand::usize(..logs.len());
        let bytes = [10, 100, 3_000, 30_000][fastrand::usize(..4)];
        let batch = append_bytes(store(slot), &logs[slot], bytes, roll_at(80_000));
        written[slot].push(batch);
        store(slot).settled().await;
    }
    for store in &stores {
        store.close().await;
    }
    sleep(Duration::from_secs(1)).await;
    written
}

async fn harm(disk: &SimDisk, path: &Path) {
    let length = disk.damage(path, |bytes| bytes.len());
    let block = fastrand::usize(..length / BLOCK) * BLOCK;
    // Headers are at the front of blocks.
    let at = block + fastrand::usize(..[32, 200, BLOCK][fastrand::usize(..3)]);
    match fastrand::u8(..8) {
        0 => disk.remove_file(path).await.unwrap(),
        1 => disk.damage(path, |bytes| bytes.truncate(block)),
        2 => disk.damage(path, |bytes| bytes[block..][..BLOCK].fill(0)),
        3 => disk.damage(path, |bytes| {
            bytes[block..][..512].copy_from_slice(noise(512))
        }),
        _ => disk.damage(path, |bytes| bytes[at] ^= 1 << fastrand::u8(..8)),
    }
}

/// Whether damage was reported. Anything that is served must be right, and whole.
async fn is_reported(disk: SimDisk, shards: u32, written: Vec<Vec<Batch>>) -> bool {
    let stores = match open_shards(Rc::new(disk), &root(), shards, TINY).await {
        Ok(stores) => stores,
        Err(OpenError::Damaged { .. } | OpenError::Refused(_)) => return true,
        Err(error) => panic!("{error}"),
    };
    let (mut logs, mut is_reported) = (0, false);
    for store in &stores {
        for log in sorted_logs(store) {
            logs += 1;
            let written = &written[log.key().partition as usize];
            assert_eq!(log.end_offset(), written.len() as i64, "silently cut");
            for (offset, batch) in written.iter().enumerate().rev() {
                let want = Want {
                    offset: offset as i64,
                    end_offset: offset as i64 + 1,
                    max_bytes: 10_000,
                    at_least_one: true,
                    every_batch: false,
                };
                match store.read(&log, want).await {
                    Ok(slice) => assert!(slice.batches().eq([batch.clone()])),
                    Err(ReadError::Damaged(_)) if log.damage().is_some() => is_reported = true,
                    Err(error) => panic!("{error}"),
                }
            }
        }
    }
    assert_eq!(logs, written.len(), "a log was silently dropped");
    is_reported
}

#[test]
fn damage_to_any_file_is_reported_or_harmless() {
    for kind in ["manifest", "checkpoint", "journal-", ".log", ".index"] {
        let reports = Rc::new(std::cell::Cell::new(0));
        for seed in 0..80 {
            let reports = reports.clone();
            sim::run(seed, async move {
                let disk = SimDisk::new(SimDisk::ENDLESS);
                let written = sim::run_process(fill(disk.clone())).await;
                let mut files = disk.files();
                files.retain(|path| path.to_string_lossy().contains(kind));
                let Some(path) = fastrand::choice(files) else {
                    return;
                };
                harm(&disk, &path).await;
                let check = is_reported(disk, fastrand::u32(1..4), written);
                let is_reported = sim::run_process(check).await;
                reports.update(|count| count + u32::from(is_reported));
            });
        }
        // An index is rebuilt, so its damage costs nothing.
        let expected = if kind == ".index" { 0..1 } else { 15..81 };
        assert!(expected.contains(&reports.get()), "{kind}: {reports:?}");
    }
}

#[test]
fn a_manifest_with_any_digit_changed_is_refused_and_nothing_is_removed() {
    sim::run(0, async {
        let (disk, path) = (SimDisk::new(SimDisk::ENDLESS), Path::new("/manifest.json"));
        let written = sim::run_process(fill(disk.clone())).await;
        let (text, files) = (disk.damage(path, |text| text.clone()), disk.files());
        for at in (0..text.len()).filter(|&at| text[at].is_ascii_digit()) {
            let other = if text[at] == b'1' { b'0' } else { b'1' };
            disk.damage(path, |text| text[at] = other);
            assert!(sim::run_process(is_reported(disk.clone(), SHARDS, written.clone())).await);
            assert_eq!(disk.files(), files);
            disk.damage(path, |changed| changed[at] = text[at]);
        }
    });
}

#[test]
fn a_torn_last_commit_is_set_aside_and_the_rest_is_served() {
    sim::run(0, async {
        let disk = SimDisk::new(SimDisk::ENDLESS);
        let written = one_life(&disk, TINY, async |store| {
            let log = store.create(key(0), 0);
            let first = append_bytes(&store, &log, 100, NEVER_ROLL);
            store.settled().await;
            append_bytes(&store, &log, 100, NEVER_ROLL);
            store.settled().await;
            first
        });
        let written = written.await;
        let journal = Path::new("/shards-1/0/journal-0");
        disk.damage(journal, |bytes| bytes[2 * BLOCK + 150] ^= 1);
        let read = async |store: TestStore| read_all(&store, &store.logs()[0]).await.unwrap();
        assert_eq!(one_life(&disk, TINY, read).await, [written]);
        assert!(
            disk.files()
                .iter()
                .any(|path| path.ends_with("set-aside-2"))
        );
    });
}

#[test]
fn a_segment_removed_under_a_running_store_takes_only_its_log_offline() {
    sim::run(0, async {
        let disk = SimDisk::new(SimDisk::ENDLESS);
        let limits = Limits {
            open_files: 1,
            ..TINY
        };
        let store = open_one(&disk, limits).await.unwrap();
        let logs = [0, 1].map(|partition| store.create(key(partition), 0));
        for round in 0..2 {
            for log in &logs {
                append_bytes(&store, log, 50_000, NEVER_ROLL);
                store.settled().await;
            }
            if round == 0 {
                disk.remove_file(&disk.files()[0]).await.unwrap();
            }
        }
        assert!(logs[0].damage().is_some());
        assert_eq!(read_all(&store, &logs[1]).await.unwrap().len(), 2);
    });
}
