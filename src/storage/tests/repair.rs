//! Three copies of a log, in three stores, that repair each other.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use ringlane_protocol::batch::{Batch, BatchBuilder, Marker, Producer, Serial};
use ringlane_protocol::{Offset, Timestamp};
use ringlane_runtime::sim::{self, SimDisk};
use ringlane_runtime::{Disk, sleep, wall_ms};

use super::fixture::*;
use crate::{ProducerState, *};

const SEGMENT_BYTES: u64 = 30_000;
const COUNT: i64 = 60;

#[derive(Clone)]
struct Replica {
    store: Rc<Store<ProducerState>>,
    log: Rc<Log<ProducerState>>,
}

struct Others(Vec<Replica>);

impl OtherReplicas for Others {
    fn count(&self) -> usize {
        self.0.len()
    }

    async fn fetch(&mut self, replica: usize, wanted: RepairRequest) -> Option<Bytes> {
        let Replica { store, log } = &self.0[replica];
        let mut parts = store.read_intact(log, &wanted, 5_000).await;
        if parts.is_empty() {
            parts = store.read_orphaned(log.key(), &wanted, 5_000).await;
        }
        Some(parts.concat().into())
    }
}

fn value(offset: i64) -> Vec<u8> {
    format!("<{offset:06}>").repeat(150).into_bytes()
}

fn record(offset: i64, key: u8, is_live: bool, producer: Producer) -> Batch {
    let mut builder = BatchBuilder::default();
    builder.push(1, Some(&[key]), is_live.then_some(&value(offset)), &[]);
    let mut batch = Batch::parse(&builder.finish(producer)).unwrap();
    (batch.header.base_offset, batch.header.leader_epoch) = (offset, offset as i32 / 25);
    batch
}

fn plain_batches() -> Vec<Batch> {
    (0..COUNT)
        .map(|offset| record(offset, offset as u8, true, Producer::NONE))
        .collect()
}

async fn open(disk: &SimDisk) -> Vec<Replica> {
    let stores = open_shards_of(Rc::new(disk.clone()), &root(), 3, TINY).await;
    let replica = |(slot, store): (u32, Rc<Store<ProducerState>>)| {
        let log = (store.logs().pop()).unwrap_or_else(|| store.create(key(0), slot));
        log.set_replicated(true);
        Replica { store, log }
    };
    (0..).zip(stores.unwrap()).map(replica).collect()
}

/// Leaves the batches in segment files alone.
async fn write(disk: &SimDisk, batches: Vec<Batch>, then: impl AsyncFnOnce(&[Replica]) + 'static) {
    let disk = disk.clone();
    sim::run_process(async move {
        let replicas = open(&disk).await;
        for Replica { store, log } in &replicas {
            for batch in &batches {
                store.until_room().await;
                store.append(
                    log,
                    batch,
                    roll_at(SEGMENT_BYTES),
                    Some(Timestamp(wall_ms())),
                );
            }
            store.roll(log);
            store.until_durable().await;
        }
        then(&replicas).await;
        for Replica { store, .. } in &replicas {
            store.checkpoint().await.unwrap();
            store.close().await;
        }
        sleep(Duration::from_secs(1)).await;
    })
    .await;
}

fn files_of(disk: &SimDisk, slot: usize) -> Vec<PathBuf> {
    let is_own = |path: &PathBuf| path.to_string_lossy().contains(&format!("-0-{slot}-"));
    disk.files().into_iter().filter(is_own).collect()
}

/// The file and the position of the record's value.
fn find(disk: &SimDisk, slot: usize, offset: i64) -> Option<(PathBuf, usize)> {
    let value = value(offset);
    files_of(disk, slot).into_iter().find_map(|path| {
        let at = disk.damage(&path, |bytes| {
            bytes.windows(value.len()).position(|it| it == value)
        });
        at.map(|at| (path, at))
    })
}

/// In its value, or in the header before that.
fn flip(disk: &SimDisk, slot: usize, offset: i64) {
    let (path, at) = find(disk, slot, offset).unwrap();
    disk.damage(&path, |bytes| bytes[at + 70 - fastrand::usize(..140)] ^= 1);
}

impl Replica {
    fn repair<'a>(
        &'a self,
        all: &[Replica],
        is_compacted: bool,
    ) -> Repair<'a, ProducerState, Others> {
        let others = all.iter().filter(|it| !Rc::ptr_eq(&it.log, &self.log));
        Repair::new(
            &self.store,
            &self.log,
            Others(others.cloned().collect()),
            is_compacted,
        )
    }

    /// Repairs whatever reading meets. Returns the batches, and the bytes fetched.
    async fn read_and_repair(&self, all: &[Replica], is_compacted: bool) -> (Vec<Batch>, u64) {
        let mut repair = self.repair(all, is_compacted);
        for _ in 0..5 {
            match read_all(&self.store, &self.log).await {
                Ok(batches) => return (batches, repair.fetched_bytes),
                Err(_) => repair.run().await.unwrap(),
            }
        }
        panic!("the log stays damaged");
    }
}

#[test]
fn replicas_damaged_in_neighbouring_batches_repair_each_other_through_crashes() {
    for seed in seeds(0..40) {
        sim::run(seed, async {
            let disk = SimDisk::new(SimDisk::ENDLESS);
            write(&disk, plain_batches(), async |_| ()).await;
            let first = fastrand::i64(0..COUNT - 2);
            // Each batch is intact on one replica only.
            for (slot, step) in [(0, 0), (0, 1), (1, 1), (1, 2), (2, 2), (2, 0)] {
                flip(&disk, slot, first + step);
            }
            for _ in 0..4 {
                let own = disk.clone();
                let process = sim::start_process(async move {
                    let all = open(&own).await;
                    futures::future::join_all(all.iter().map(|it| it.read_and_repair(&all, false)))
                        .await;
                });
                crash_within(150_000, process, &disk).await;
            }
            let all = open(&disk).await;
            for replica in &all {
                let (batches, fetched_bytes) = replica.read_and_repair(&all, false).await;
                assert!(batches == plain_batches() && !replica.log.is_damaged());
                assert!(fetched_bytes <= 2 * batches[0].header.size as u64);
            }
        });
    }
}

#[test]
fn a_batch_that_no_replica_has_leaves_every_file_as_it_is_and_the_rest_readable() {
    sim::run(0, async {
        let disk = SimDisk::new(SimDisk::ENDLESS);
        write(&disk, plain_batches(), async |_| ()).await;
        (0..3).for_each(|slot| flip(&disk, slot, 10));
        let (all, files) = (open(&disk).await, files_of(&disk, 0));
        let Replica { store, log } = &all[0];
        let mut request = ReadRequest {
            offset: Offset::ZERO,
            end_offset: Offset(COUNT),
            max_bytes: 1 << 20,
            min_one_batch: true,
            include_empty_batches: false,
        };
        while let Ok(slice) = store.read(log, request).await {
            assert!(slice.next_offset > request.offset);
            request.offset = slice.next_offset;
        }
        assert_eq!(request.offset, Offset(10));
        for most_written in [SEGMENT_BYTES, 0] {
            let mut repair = all[0].repair(&all, false);
            assert!(
                matches!(repair.run().await, Err(RepairError::Missing(offsets)) if offsets == (Offset(10)..Offset(11)))
            );
            assert!(repair.written_bytes <= most_written);
        }
        sleep(Duration::from_secs(1)).await;
        assert!(files_of(&disk, 0) == files && find(&disk, 0, 11).is_some());
        assert!(
            store
                .scan(log, Offset(30), Offset(COUNT), |_, _| None::<()>)
                .await
                .is_ok()
        );
    });
}

#[test]
fn a_follower_truncates_a_segment_whose_file_is_gone_though_no_other_has_its_end() {
    sim::run(0, async {
        let disk = SimDisk::new(SimDisk::ENDLESS);
        write(&disk, plain_batches(), async |all| {
            for Replica { store, log } in &all[1..] {
                store.truncate(log, Offset(30)).await.unwrap();
            }
        })
        .await;
        disk.remove_file(&find(&disk, 0, 30).unwrap().0)
            .await
            .unwrap();
        let own = disk.clone();
        sim::run_process(async move {
            let all = open(&own).await;
            assert!(
                all[0]
                    .store
                    .truncate(&all[0].log, Offset(30))
                    .await
                    .is_err()
            );
            all[0]
                .repair(&all, false)
                .truncate(Offset(30))
                .await
                .unwrap();
            sleep(Duration::from_secs(1)).await;
        })
        .await;
        disk.power_cut();
        let Replica { store, log } = &open(&disk).await[0];
        assert!(read_all(store, log).await.unwrap() == plain_batches()[..30]);
    });
}

/// Key 200 is written early and deleted later. Key 201 is only ever written by an aborted transaction.
fn batches_to_compact() -> Vec<Batch> {
    let mut batches = plain_batches();
    let in_transaction = Producer {
        transactional: true,
        ..IDEMPOTENT
    };
    batches[5] = record(5, 200, true, Producer::NONE);
    batches[7] = record(7, 201, true, in_transaction);
    batches[40] = record(40, 200, false, Producer::NONE);
    let abort = Marker {
        producer_id: IDEMPOTENT.id,
        producer_epoch: 0,
        serial: Serial(1),
        commits: false,
    };
    batches[41] = abort.to_batch(1);
    (
        batches[41].header.base_offset,
        batches[41].header.leader_epoch,
    ) = (41, 1);
    batches
}

/// Each key's offset, as a `read_committed` consumer ends up with.
async fn table_of(Replica { store, log }: &Replica) -> BTreeMap<u8, i64> {
    let mut table = BTreeMap::new();
    for batch in read_all(store, log).await.unwrap() {
        let offset = batch.header.base_offset();
        let aborts = store.aborted_txns_from(log, offset).await.unwrap();
        assert!(offset < aborts.until);
        let mut records = batch.records().unwrap();
        while let Some(record) = records.next_record().unwrap()
            && !batch.header.is_control()
            && aborts.of(&batch.header).is_none()
        {
            table.remove(&record.key.unwrap()[0]);
            table.extend(
                record
                    .value
                    .map(|_| (record.key.unwrap()[0], record.offset)),
            );
        }
    }
    table
}

#[test]
fn a_repair_from_replicas_that_are_compacted_differently_brings_no_deleted_key_back() {
    for seed in seeds(0..40) {
        sim::run(seed, async {
            let (disk, is_ahead) = (SimDisk::new(SimDisk::ENDLESS), fastrand::bool());
            write(&disk, batches_to_compact(), async move |all| {
                for Replica { store, log } in if is_ahead { &all[..1] } else { &all[1..] } {
                    compact_fully(store, log, EAGER, 1 << 20).await;
                }
            })
            .await;
            // It takes where the deleted value was, or else where its tombstone is.
            let (path, _) = find(&disk, 0, if is_ahead { 6 } else { 39 }).unwrap();
            disk.damage(&path, Vec::clear);
            let mut expected: BTreeMap<u8, i64> = (0..COUNT).map(|it| (it as u8, it)).collect();
            expected.retain(|_, offset| ![5, 7, 40, 41].contains(offset));
            for _ in 0..3 {
                let (own, expected) = (disk.clone(), expected.clone());
                let process = sim::start_process(async move {
                    let all = open(&own).await;
                    all[0].read_and_repair(&all, true).await;
                    assert_eq!(table_of(&all[0]).await, expected);
                });
                crash_within(200_000, process, &disk).await;
            }
            let all = open(&disk).await;
            all[0].read_and_repair(&all, true).await;
            assert_eq!(table_of(&all[0]).await, expected);
            compact_fully(&all[0].store, &all[0].log, EAGER, 1 << 20).await;
            assert_eq!(table_of(&all[0]).await, expected);
            assert!(
                read_all(&all[0].store, &all[0].log)
                    .await
                    .unwrap()
                    .iter()
                    .all(|it| it.header.base_offset != 5 || it.body.is_empty())
            );
        });
    }
}

#[test]
fn replicas_that_are_all_damaged_and_compacted_apart_repair_each_other_if_nothing_has_expired() {
    sim::run(0, async {
        let disk = SimDisk::new(SimDisk::ENDLESS);
        write(&disk, batches_to_compact(), async |all| {
            let rule = CleanerConfig {
                delete_retention_ms: i64::MAX,
                ..EAGER
            };
            compact_fully(&all[0].store, &all[0].log, rule, 1 << 20).await;
        })
        .await;
        disk.damage(&find(&disk, 0, 6).unwrap().0, Vec::clear);
        (1..3).for_each(|slot| flip(&disk, slot, 50));
        let all = open(&disk).await;
        assert!(read_all(&all[0].store, &all[0].log).await.is_err());
        let mut repair = all[0].repair(&all, true);
        repair.unexpired_from = Offset(1);
        assert!(matches!(
            repair.run().await,
            Err(RepairError::CompactedDifferently)
        ));
        repair.unexpired_from = Offset::ZERO;
        repair.run().await.unwrap();
        let mut expected: BTreeMap<u8, i64> = (0..COUNT).map(|it| (it as u8, it)).collect();
        expected.retain(|_, offset| ![5, 7, 40, 41].contains(offset));
        for replica in &all {
            replica.read_and_repair(&all, true).await;
            assert_eq!(table_of(replica).await, expected);
        }
    });
}

#[test]
fn the_segments_of_a_store_that_was_reset_serve_repairs_until_they_are_removed() {
    sim::run(0, async {
        let disk = SimDisk::new(SimDisk::ENDLESS);
        write(&disk, plain_batches(), async |_| ()).await;
        (0..2).for_each(|slot| flip(&disk, slot, 30));
        flip(&disk, 2, 29);
        let manifest = root().read_manifest(&disk).await.unwrap().unwrap();
        let shared: Rc<dyn Disk> = Rc::new(disk.clone());
        Store::<ProducerState>::reset(&shared, &root().store(&manifest, 2), TINY)
            .await
            .unwrap();
        let all = open(&disk).await;
        assert_eq!(all[2].log.log_end_offset().0, 0);
        assert!(all[0].read_and_repair(&all, false).await.0 == plain_batches());
        let (_, last) = all[2].store.orphans().pop().unwrap();
        assert_eq!(all[2].store.orphan_end(&last).await.unwrap(), Offset(COUNT));
        for (key, orphan) in all[2].store.orphans() {
            all[2].store.remove_orphan(key, &orphan).await.unwrap();
        }
        assert!(files_of(&disk, 2).is_empty() && all[2].store.orphans().is_empty());
    });
}

#[test]
fn a_batch_between_two_damaged_headers_still_serves_a_repair() {
    // The last byte of the base offset, the first of the length, and the magic byte.
    for field in [7, 8, 16] {
        sim::run(0, async move {
            let disk = SimDisk::new(SimDisk::ENDLESS);
            write(&disk, plain_batches(), async |_| ()).await;
            for (offset, field) in [(9, 16), (11, field)] {
                let (path, at) = find(&disk, 1, offset).unwrap();
                let start = at + value(offset).len() + 1 - plain_batches()[9].header.size;
                disk.damage(&path, |bytes| bytes[start + field] ^= 0x80);
            }
            [0, 2].into_iter().for_each(|slot| flip(&disk, slot, 10));
            let all = open(&disk).await;
            assert!(all[0].read_and_repair(&all, false).await.0 == plain_batches());
        });
    }
}

#[test]
fn a_batch_whose_offset_is_damaged_right_after_a_hole_is_not_taken_for_another() {
    sim::run(0, async {
        let disk = SimDisk::new(SimDisk::ENDLESS);
        write(&disk, plain_batches(), async |_| ()).await;
        let (path, at) = find(&disk, 1, 10).unwrap();
        let batch = &plain_batches()[10];
        // The last byte of its base offset, which makes it 11.
        let position = at + value(10).len() + 1 - batch.header.size + 7;
        disk.damage(&path, |bytes| {
            assert_eq!(bytes[position], 10);
            bytes[position] = 11
        });
        flip(&disk, 1, 9);
        flip(&disk, 0, 11);
        let all = open(&disk).await;
        assert!(all[0].read_and_repair(&all, false).await.0 == plain_batches());
    });
}
