//! Files are changed behind a store's back. It must then serve what was written, or say why not.

use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use ringlane_protocol::Offset;
use ringlane_protocol::batch::Batch;
use ringlane_runtime::sim::{self, SimDisk};
use ringlane_runtime::{BLOCK, Disk, sleep};

use super::fixture::*;
use crate::{Limits, OpenError, ReadError, ReadRequest, Store};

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
        store(slot).until_durable().await;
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
            assert_eq!(log.log_end_offset().0, written.len() as i64, "silently cut");
            for (offset, batch) in written.iter().enumerate().rev() {
                let request = ReadRequest {
                    offset: Offset(offset as i64),
                    end_offset: Offset(offset as i64 + 1),
                    max_bytes: 10_000,
                    min_one_batch: true,
                    include_empty_batches: false,
                };
                match store.read(&log, request).await {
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
            store.until_durable().await;
            append_bytes(&store, &log, 100, NEVER_ROLL);
            store.until_durable().await;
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
                store.until_durable().await;
            }
            if round == 0 {
                disk.remove_file(&disk.files()[0]).await.unwrap();
            }
        }
        assert!(logs[0].damage().is_some());
        assert_eq!(read_all(&store, &logs[1]).await.unwrap().len(), 2);
    });
}

#[test]
fn a_damaged_log_can_be_deleted_and_made_again() {
    for seed in 0..40 {
        sim::run(seed, async {
            let disk = SimDisk::new(SimDisk::ENDLESS);
            let (own, is_running) = (disk.clone(), fastrand::bool());
            let spoil = async move || {
                let path = own.files().into_iter().next().unwrap();
                match fastrand::u8(..3) {
                    0 => own.damage(&path, |bytes| bytes[100] ^= 1),
                    1 => own.damage(&path, |bytes| bytes.clear()),
                    _ => {
                        for path in files_in(&own, "/logs") {
                            own.remove_file(&path).await.unwrap();
                        }
                        own.remove_dir(path.parent().unwrap()).await.unwrap();
                    }
                }
            };
            one_life(&disk, TINY, async |store| {
                let log = store.create(key(0), 0);
                append_bytes(&store, &log, 50_000, NEVER_ROLL);
                store.until_durable().await;
            })
            .await;
            if !is_running {
                spoil().await;
            }
            let written = one_life(&disk, TINY, async move |store| {
                let log = store.logs().remove(0);
                if is_running {
                    spoil().await;
                    append_bytes(&store, &log, 50_000, roll_at(0));
                    store.until_durable().await;
                }
                assert!(read_all(&store, &log).await.is_err() && log.damage().is_some());
                store.delete(&log);
                let log = store.create(key(0), 0);
                let batch = append_bytes(&store, &log, 50_000, NEVER_ROLL);
                sleep(Duration::from_secs(1)).await;
                batch
            });
            let written = written.await;
            let store = open_one(&disk, TINY).await.unwrap();
            let [log] = &store.logs()[..] else {
                panic!("not one log")
            };
            assert_eq!(read_all(&store, log).await.unwrap(), [written]);
            assert_eq!(files_in(&disk, "/logs").len(), 1);
        });
    }
}

fn files_in(disk: &SimDisk, directory: &str) -> Vec<PathBuf> {
    let mut files = disk.files();
    files.retain(|path| path.starts_with(directory));
    files
}

/// The checkpoint and the journal files of shard 0 whose names have `prefix`.
fn store_files(disk: &SimDisk, prefix: &str) -> Vec<(String, Vec<u8>)> {
    let read = |path: PathBuf| {
        let name = path.file_name()?.to_str()?.strip_prefix(prefix)?;
        let is_wanted = name == "checkpoint" || name.starts_with("journal-");
        is_wanted.then(|| (name.to_owned(), disk.damage(&path, |bytes| bytes.clone())))
    };
    files_in(disk, "/shards-1/0")
        .into_iter()
        .filter_map(read)
        .collect()
}

/// Opens shard 0, which is damaged or has been reset.
async fn open_or_reset(disk: SimDisk) -> TestStore {
    let manifest = root().read_manifest(&disk).await.unwrap().unwrap();
    let (disk, location): (Rc<dyn Disk>, _) = (Rc::new(disk), root().store(&manifest, 0));
    let open = async || Store::open(disk.clone(), &location, TINY, Default::default()).await;
    let store: TestStore = match open().await {
        Err(OpenError::Damaged { .. }) => {
            Store::<Digest>::reset(&disk, &location, TINY)
                .await
                .unwrap();
            open().await.unwrap()
        }
        store => store.unwrap(),
    };
    assert!(store.logs().is_empty() && store.is_in_doubt());
    store
}

#[test]
fn a_reset_that_crashes_anywhere_ends_with_an_empty_store_one_copy_and_other_shards_whole() {
    for seed in seeds(0..60) {
        sim::run(seed, async {
            let disk = SimDisk::new(SimDisk::ENDLESS);
            let written = sim::run_process(fill(disk.clone())).await;
            for _ in 0..2 {
                let checkpoint = Path::new("/shards-1/0/checkpoint");
                match fastrand::u8(..3) {
                    0 => disk.remove_file(checkpoint).await.unwrap(),
                    1 => disk.damage(checkpoint, |bytes| bytes[10] ^= 1),
                    _ => {
                        for (name, _) in &store_files(&disk, "")[1..] {
                            disk.damage(&checkpoint.with_file_name(name), Vec::clear);
                        }
                    }
                }
                disk.sync_dir(checkpoint.parent().unwrap()).await.unwrap();
                let damaged = store_files(&disk, "");
                for _ in 0..8 {
                    let own = disk.clone();
                    let process = sim::start_process(async { drop(open_or_reset(own).await) });
                    crash_within(30_000, process, &disk).await;
                }
                let own = disk.clone();
                sim::run_process(async move {
                    let store = open_or_reset(own.clone()).await;
                    let is_of_slot_1 = |path: &PathBuf| path.to_string_lossy().contains("-1-1-");
                    assert!(!store.orphans().is_empty());
                    for (key, orphan) in store.orphans() {
                        store.remove_orphan(key, &orphan).await.unwrap();
                    }
                    assert!(files_in(&own, "/logs").iter().all(is_of_slot_1));
                    append_bytes(&store, &store.create(key(0), 0), 50_000, NEVER_ROLL);
                    store.close().await;
                })
                .await;
                disk.power_cut();
                let aside = store_files(&disk, "damaged-");
                let names = |files: &[(String, Vec<u8>)]| -> Vec<String> {
                    files.iter().map(|(name, _)| name.clone()).collect()
                };
                assert!(
                    aside == damaged,
                    "{:?} {:?}",
                    names(&aside),
                    names(&damaged)
                );
            }
            let stores = open_shards(Rc::new(disk), &root(), SHARDS, TINY)
                .await
                .unwrap();
            assert_eq!(stores[0].logs()[0].log_end_offset().0, 1);
            assert!(read_all(&stores[1], &stores[1].logs()[0]).await.unwrap() == written[1]);
            assert!(!stores[1].is_in_doubt());
        });
    }
}
