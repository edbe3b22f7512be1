//! Compaction of more keys, and of larger records, than memory holds.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use ringlane_protocol::batch::{Batch, BatchBuilder, Compression, Producer};
use ringlane_protocol::{Offset, Timestamp};
use ringlane_runtime::sim::{self, SimDisk};
use ringlane_runtime::{AlignedBuf, DirEntry, Disk, File, Flush, Io, Open, sleep, wall_ms};

use super::fixture::*;
use crate::store::files::FileName;
use crate::{CompactError, Limits, ScratchError};

const SMALL_MEMORY: usize = 24 << 10;

/// Each record's offset, by key.
type Table = BTreeMap<u32, Vec<i64>>;

async fn put(
    store: &TestStore,
    log: &TestLog,
    keys: &[u32],
    value_bytes: usize,
    latest: &mut Table,
) {
    let mut builder = BatchBuilder::default();
    for keys in keys.chunks(200) {
        store.until_room().await;
        for (offset, key) in (log.log_end_offset().0..).zip(keys) {
            builder.push(0, Some(&key.to_le_bytes()), Some(noise(value_bytes)), &[]);
            latest.insert(*key, vec![offset]);
        }
        append_built(store, log, &mut builder, Producer::NONE, roll_at(200_000));
    }
    store.roll(log);
    store.until_durable().await;
    sleep(Duration::from_secs(1)).await;
}

fn twice(keys: u32) -> Vec<u32> {
    (0..keys).chain(0..keys).collect()
}

async fn table_of(store: &TestStore, log: &TestLog) -> Table {
    let mut table = Table::new();
    for batch in read_all(store, log).await.unwrap() {
        let mut records = batch.records().unwrap();
        while let Some(record) = records.next_record().unwrap() {
            let key = u32::from_le_bytes(record.key.unwrap().try_into().unwrap());
            table.entry(key).or_default().push(record.offset);
        }
    }
    table
}

fn has_every_latest(table: &Table, latest: &Table) -> bool {
    (latest.iter()).all(|(key, at)| table.get(key).and_then(|it| it.last()) == at.last())
}

fn has_scratch(disk: &SimDisk) -> bool {
    (disk.files().iter()).any(|it| it.ends_with(FileName::SCRATCH.to_string()))
}

#[test]
fn reads_and_writes_for_each_key_at_most_double_at_a_hundred_times_the_keys() {
    let cost = |keys: u32| {
        let cost = Rc::new(Cell::new([0.0; 2]));
        let result = cost.clone();
        sim::run(0, async move {
            let disk = SimDisk::new(SimDisk::ENDLESS);
            let store = open_one(&disk, Limits::new(1 << 20, 64)).await.unwrap();
            let (log, mut latest) = (store.create(key(0), 0), Table::new());
            put(&store, &log, &twice(keys), 8, &mut latest).await;
            // The cache empties, so that the smallest log is read from disk too.
            sleep(Duration::from_secs(300)).await;
            let before = [disk.bytes_read(), disk.bytes_written()];
            assert_eq!(compact_fully(&store, &log, EAGER, SMALL_MEMORY).await, 1);
            let after = [disk.bytes_read(), disk.bytes_written()];
            result.set([0, 1].map(|it| (after[it] - before[it]) as f64 / f64::from(keys)));
            assert!(table_of(&store, &log).await == latest && !has_scratch(&disk));
        });
        cost.get()
    };
    let [small, medium, large] = [1_500, 15_000, 150_000].map(cost);
    println!("bytes read and written for each key: {small:.0?} {medium:.0?} {large:.0?}");
    for (more, fewer) in [(medium, small), (large, medium), (large, small)] {
        assert!(more[0] <= 2.0 * fewer[0] && more[1] <= 2.0 * fewer[1]);
    }
}

#[test]
fn a_pass_over_a_large_clean_part_reads_it_once_and_sorts_little_of_it() {
    sim::run(0, async {
        let disk = SimDisk::new(SimDisk::ENDLESS);
        let store = open_one(&disk, TINY).await.unwrap();
        let (log, mut latest) = (store.create(key(0), 0), Table::new());
        // Batches of 40 kB, and reads of 32 KiB.
        put(&store, &log, &Vec::from_iter(0..30_000), 190, &mut latest).await;
        compact_fully(&store, &log, EAGER, 512 << 10).await;
        put(
            &store,
            &log,
            &Vec::from_iter(29_000..45_000),
            1,
            &mut latest,
        )
        .await;
        sleep(Duration::from_secs(300)).await;
        let before = (log.size_bytes(), disk.bytes_read(), disk.bytes_written());
        assert_eq!(compact_fully(&store, &log, EAGER, 512 << 10).await, 1);
        let (read, written) = (
            disk.bytes_read() - before.1,
            disk.bytes_written() - before.2,
        );
        assert!(
            read < before.0 * 7 / 4 && written < 700_000,
            "{read} {written} {before:?}"
        );
        assert!(table_of(&store, &log).await == latest);
    });
}

#[test]
fn sorting_on_disk_also_removes_what_goes_for_other_reasons_than_its_key() {
    for has_key in [false, true] {
        sim::run(0, async move {
            let store = open_one(&SimDisk::new(SimDisk::ENDLESS), TINY)
                .await
                .unwrap();
            let (log, mut latest) = (store.create(key(0), 0), Table::new());
            // A record without a key, or a tombstone that expires in the pass that sorts.
            let mut builder = BatchBuilder::default();
            builder.push(0, has_key.then_some(b"gone"), None, &[]);
            append_built(&store, &log, &mut builder, Producer::NONE, NEVER_ROLL);
            put(&store, &log, &[], 0, &mut latest).await;
            if has_key {
                store.compact(&log, EAGER, Offset::MAX, 0).await.unwrap();
            }
            put(&store, &log, &Vec::from_iter(0..100), 1, &mut latest).await;
            assert_eq!(compact_fully(&store, &log, EAGER, 0).await, 1);
            assert!(table_of(&store, &log).await == latest);
        });
    }
}

#[test]
fn power_cuts_while_keys_are_sorted_on_disk_lose_nothing_and_leave_no_file() {
    let leftovers = Rc::new(Cell::new(0));
    for seed in seeds_until(0..10, || leftovers.get() > 0) {
        let leftovers = leftovers.clone();
        sim::run(seed, async move {
            let (disk, mut latest) = (SimDisk::new(SimDisk::ENDLESS), Table::new());
            for _ in 0..3 {
                latest = one_life(&disk, TINY, async move |store| {
                    let log = (store.logs().pop()).unwrap_or_else(|| store.create(key(0), 0));
                    // Some keys recur at once, and others only in a later pass.
                    let some_key = |_| fastrand::u32(..[5, 2_000][fastrand::usize(..4).min(1)]);
                    let keys: Vec<_> = (0..1_000).map(some_key).collect();
                    put(&store, &log, &keys, 100, &mut latest).await;
                    latest
                })
                .await;
                for latest_us in [20_000, 100_000, 1_000_000] {
                    let (own, (opened, is_open)) =
                        (disk.clone(), futures::channel::oneshot::channel());
                    let process = sim::start_process(async move {
                        let store = open_one(&own, TINY).await.unwrap();
                        assert!(!has_scratch(&own));
                        opened.send(()).unwrap();
                        compact_fully(&store, &store.logs()[0], EAGER, fastrand::usize(..20_000))
                            .await;
                    });
                    is_open.await.unwrap();
                    crash_within(latest_us, process, &disk).await;
                    leftovers.update(|it| it + u32::from(has_scratch(&disk)));
                }
            }
            let store = open_one(&disk, TINY).await.unwrap();
            let log = &store.logs()[0];
            compact_fully(&store, log, EAGER, 0).await;
            assert!(table_of(&store, log).await == latest);
        });
    }
    assert!(leftovers.get() > 0);
}

/// Spoils one read of a temporary file, after as many as the cell says. Those files have no name to damage them by.
#[derive(Clone)]
struct Spoiling<T>(T, Rc<Cell<i64>>);

impl Disk for Spoiling<SimDisk> {
    fn open<'a>(&'a self, path: &'a Path, how: Open) -> Io<'a, Rc<dyn File>> {
        Box::pin(async move {
            let file = self.0.open(path, how).await?;
            Ok(match path.ends_with(FileName::SCRATCH.to_string()) {
                true => Rc::new(Spoiling(file, self.1.clone())) as Rc<dyn File>,
                false => file,
            })
        })
    }

    fn create_dir<'a>(&'a self, path: &'a Path) -> Io<'a, ()> {
        self.0.create_dir(path)
    }

    fn rename<'a>(&'a self, from: &'a Path, to: &'a Path) -> Io<'a, ()> {
        self.0.rename(from, to)
    }

    fn remove_file<'a>(&'a self, path: &'a Path) -> Io<'a, ()> {
        self.0.remove_file(path)
    }

    fn remove_dir<'a>(&'a self, path: &'a Path) -> Io<'a, ()> {
        self.0.remove_dir(path)
    }

    fn sync_dir<'a>(&'a self, path: &'a Path) -> Io<'a, ()> {
        self.0.sync_dir(path)
    }

    fn list(&self, path: &Path) -> io::Result<Vec<DirEntry>> {
        self.0.list(path)
    }

    fn free_bytes(&self) -> io::Result<u64> {
        self.0.free_bytes()
    }

    fn total_bytes(&self) -> io::Result<u64> {
        self.0.total_bytes()
    }
}

impl File for Spoiling<Rc<dyn File>> {
    fn read(&self, position: u64, len: usize, buffer: AlignedBuf) -> Io<'_, AlignedBuf> {
        Box::pin(async move {
            let mut buffer = self.0.read(position, len, buffer).await?;
            if self.1.replace(self.1.get() - 1) == 0 {
                let at = fastrand::usize(2..40);
                buffer.overwrite(at, &[buffer[at] ^ 2]);
            }
            Ok(buffer)
        })
    }

    fn write(&self, position: u64, blocks: Vec<Bytes>, flush: Flush) -> Io<'_, ()> {
        self.0.write(position, blocks, flush)
    }

    fn sync(&self) -> Io<'_, ()> {
        self.0.sync()
    }
}

#[test]
fn a_damaged_temporary_file_costs_no_record() {
    let (failures, has_missed) = (Rc::new(Cell::new(0)), Rc::new(Cell::new(false)));
    // The last reads come while segments are rewritten, and the first round finds out how many there are.
    let reads = Rc::new(Cell::new(i64::MAX));
    for from_end in [0, 1, 2, 3, 5, 8, 20, 40] {
        let (failures, reads, has_missed) = (failures.clone(), reads.clone(), has_missed.clone());
        sim::run(0, async move {
            let disk = Spoiling(
                SimDisk::new(SimDisk::ENDLESS),
                Rc::new(Cell::new(reads.get() - from_end)),
            );
            let stores = open_shards(Rc::new(disk.clone()), &root(), 1, TINY).await;
            let (store, mut latest) = (stores.unwrap().remove(0), Table::new());
            let log = store.create(key(0), 0);
            let keys: Vec<_> = (0..9_000).map(|_| fastrand::u32(..3_000)).collect();
            put(&store, &log, &keys, 8, &mut latest).await;
            match store.compact(&log, EAGER, Offset::MAX, SMALL_MEMORY).await {
                Err(CompactError::Scratch(ScratchError::Damaged)) => failures.update(|it| it + 1),
                outcome => drop(outcome.unwrap()),
            }
            match from_end {
                0 => reads.set(i64::MAX - disk.1.get()),
                _ => has_missed.update(|it| it || disk.1.get() >= 0),
            }
            assert!(has_every_latest(&table_of(&store, &log).await, &latest));
            compact_fully(&store, &log, EAGER, SMALL_MEMORY).await;
            assert!(table_of(&store, &log).await == latest && !has_scratch(&disk.0));
        });
    }
    assert!((1..7).contains(&failures.get()) && !has_missed.get());
}

#[test]
fn without_room_for_temporary_files_more_passes_free_the_space() {
    // With a little room, sorting starts and runs out.
    for spare_bytes in [-1_000_000, 30_000] {
        sim::run(0, async move {
            let disk = SimDisk::new(SimDisk::ENDLESS);
            let store = open_one(&disk, TINY).await.unwrap();
            let (log, mut latest) = (store.create(key(0), 0), Table::new());
            put(&store, &log, &twice(3_000), 8, &mut latest).await;
            disk.set_capacity((SimDisk::ENDLESS as i64 - store.spare_bytes() + spare_bytes) as u64);
            sleep(Duration::from_secs(1)).await;
            let used = disk.used_bytes();
            assert!(compact_fully(&store, &log, EAGER, SMALL_MEMORY).await > 1);
            assert!(table_of(&store, &log).await == latest);
            sleep(Duration::from_secs(1)).await;
            assert!(disk.used_bytes() < used - 40_000 && !has_scratch(&disk));
        });
    }
}

#[test]
fn huge_keys_and_values_are_compacted_in_little_memory() {
    const HUGE: usize = 6 << 20;
    for codec in [Compression::Gzip, Compression::Lz4, Compression::Zstd] {
        let (huge, mut builder) = (vec![7; HUGE], BatchBuilder::new(codec));
        let other = [&huge[1..], &[8]].concat();
        // The same key twice, at different places within the pieces.
        for (key, value) in [
            (&huge[..], &b"old"[..]),
            (&other, b""),
            (b"k", &huge),
            (&huge, b"new"),
        ] {
            builder.push(0, Some(key), Some(value), &[]);
        }
        let mut batch = Batch::parse(&builder.finish(Producer::NONE)).unwrap();
        batch.header.leader_epoch = 0;
        let left = Rc::new(Cell::new(Vec::new()));
        let result = left.clone();
        let allocated = allocation_counter::measure(|| {
            sim::run(0, async move {
                let store = open_one(&SimDisk::new(SimDisk::ENDLESS), TINY)
                    .await
                    .unwrap();
                let log = store.create(key(0), 0);
                store.append(&log, &batch, NEVER_ROLL, Some(Timestamp(wall_ms())));
                compact_fully(&store, &log, EAGER, 1 << 20).await;
                result.set(read_all(&store, &log).await.unwrap());
            })
        });
        assert!(allocated.bytes_max < HUGE as u64 / 2, "{allocated:?}");
        let batch = &left.take()[0];
        let mut records = batch.records().unwrap();
        for (key, value) in [(&other[..], &b""[..]), (b"k", &huge), (&huge, b"new")] {
            let record = records.next_record().unwrap().unwrap();
            assert!((record.key, record.value) == (Some(key), Some(value)));
        }
        assert_eq!(batch.header.record_count, 3);
    }
}

/// A batch of keys 0 and 1, in one LZ4 block of 4 MiB. Its repeats lie too far apart for blocks of 64 KiB.
fn tightly_compressed() -> Batch {
    use lz4_flex::frame::{BlockSize, FrameEncoder, FrameInfo};
    let mut builder = BatchBuilder::default();
    builder.push(0, Some(&0u32.to_le_bytes()), Some(b"deleted"), &[]);
    builder.push(
        0,
        Some(&1u32.to_le_bytes()),
        Some(&noise(40_000).repeat(100)),
        &[],
    );
    let mut batch = Batch::parse(&builder.finish(Producer::NONE)).unwrap();
    let info = FrameInfo::new().block_size(BlockSize::Max4MB);
    let mut encoder = FrameEncoder::with_frame_info(info, Vec::new());
    io::Write::write_all(&mut encoder, &batch.body).unwrap();
    batch.body = encoder.finish().unwrap().into();
    batch.header.attributes |= Compression::Lz4 as i16;
    batch.header.leader_epoch = 0;
    batch.seal();
    batch
}

#[test]
fn a_batch_that_would_grow_stays_whole_and_keeps_its_tombstones_from_expiring() {
    sim::run(0, async {
        let disk = SimDisk::new(SimDisk::ENDLESS);
        one_life(&disk, TINY, async |store| {
            let (log, batch) = (store.create(key(0), 0), tightly_compressed());
            store.append(&log, &batch, NEVER_ROLL, Some(Timestamp(wall_ms())));
            let mut builder = BatchBuilder::default();
            builder.push(0, Some(&0u32.to_le_bytes()), None, &[]);
            append_built(&store, &log, &mut builder, Producer::NONE, NEVER_ROLL);
            compact_fully(&store, &log, EAGER, 1 << 20).await;
            assert!(read_all(&store, &log).await.unwrap()[0] == batch);
        })
        .await;
        // The tombstone expires only once the rest of the batch has been superseded too.
        for (keys, expected) in [([2], vec![0, 2]), ([1], vec![])] {
            one_life(&disk, TINY, async move |store| {
                let log = &store.logs()[0];
                put(&store, log, &keys, 8, &mut Table::new()).await;
                compact_fully(&store, log, EAGER, 1 << 20).await;
                assert_eq!(
                    table_of(&store, log).await.remove(&0).unwrap_or_default(),
                    expected
                );
            })
            .await;
        }
    });
}
