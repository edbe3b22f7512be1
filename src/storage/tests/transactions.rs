//! What a reader of committed records gets, through crashes, truncation, deletion of old records, compaction and
//! a memory too small for the aborts.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use ringlane_protocol::batch::{Batch, BatchBuilder, Compression, Marker, Producer, Serial};
use ringlane_protocol::{Offset, Timestamp};
use ringlane_runtime::sim::{self, SimDisk};
use ringlane_runtime::{sleep, wall_ms};

use super::fixture::*;
use crate::{Log, ProducerState, ReadRequest, Store};

const PRODUCERS: i64 = 4;

/// The log as it was written, with none of the state that the broker derives.
#[derive(Default)]
struct Model {
    batches: Vec<Batch>,
    high_watermark: i64,
}

fn key_of(batch: &Batch) -> Vec<u8> {
    let mut records = batch.records().unwrap();
    records.next_record().unwrap().unwrap().key.unwrap().into()
}

impl Model {
    fn marker_after(&self, batch: &Batch) -> Option<(i64, Marker)> {
        let later = self.batches[batch.header.base_offset as usize..].iter();
        let mut own = later.filter(|it| it.header.producer_id == batch.header.producer_id);
        own.find_map(|it| Some((it.header.base_offset, Marker::read(&it.header, &it.body)?)))
    }

    fn stable_offset(&self) -> i64 {
        let is_unstable = |batch: &&Batch| {
            batch.header.is_transactional()
                && !batch.header.is_control()
                && (self.marker_after(batch))
                    .is_none_or(|(offset, _)| offset >= self.high_watermark)
        };
        let first = self.batches.iter().find(is_unstable);
        first
            .map_or(i64::MAX, |it| it.header.base_offset)
            .min(self.high_watermark)
    }

    fn visible(&self, from: i64, to: i64) -> Vec<(Vec<u8>, i64)> {
        let is_visible = |batch: &&Batch| {
            !batch.header.is_transactional()
                || (!batch.header.is_control() && self.marker_after(batch).unwrap().1.commits)
        };
        let visible = self.batches[from as usize..to as usize]
            .iter()
            .filter(is_visible);
        visible
            .map(|it| (key_of(it), it.header.base_offset))
            .collect()
    }
}

fn append(store: &Store<ProducerState>, log: &Rc<Log<ProducerState>>, model: &mut Model) {
    let (id, offset) = (fastrand::i64(-1..PRODUCERS), log.log_end_offset().0);
    let mut batch = if id >= 0 && fastrand::u8(..3) == 0 {
        let (serial, commits) = (Serial(offset as i32), fastrand::bool());
        Marker {
            producer_id: id,
            producer_epoch: 0,
            serial,
            commits,
        }
        .to_batch(wall_ms())
    } else {
        // Some are large enough to skip the journal, and to take a marker with them.
        let (mut builder, bytes) = (
            BatchBuilder::new(Compression::None),
            [10, 300, 20_000][fastrand::usize(..20) / 9],
        );
        builder.push(
            wall_ms(),
            Some(&[fastrand::u8(..8)]),
            Some(noise(bytes)),
            &[],
        );
        let producer = Producer {
            id,
            epoch: 0,
            base_sequence: offset as i32,
            transactional: id >= 0,
        };
        Batch::parse(&builder.finish(producer)).unwrap()
    };
    (batch.header.base_offset, batch.header.leader_epoch) = (offset, 0);
    store.append(log, &batch, roll_at(60_000), Some(Timestamp(wall_ms())));
    model.batches.push(batch);
}

/// Filters as Kafka's clients do.
async fn read_committed(
    store: &Store<ProducerState>,
    log: &Log<ProducerState>,
    mut offset: i64,
    end_offset: i64,
) -> Vec<(Vec<u8>, i64)> {
    let mut found = Vec::new();
    while offset < end_offset {
        let max_bytes = fastrand::usize(1..50_000);
        let request = ReadRequest {
            offset: Offset(offset),
            end_offset: Offset(end_offset),
            max_bytes,
            min_one_batch: true,
            include_empty_batches: false,
        };
        let (slice, mut ahead) = store.read_committed(log, request).await.unwrap();
        let mut aborting = BTreeSet::new();
        for batch in slice.batches().filter(|it| it.header.record_count > 0) {
            let header = batch.header;
            let begun = ahead.extract_if(.., |it| it.first_offset <= Offset(header.last_offset()));
            aborting.extend(begun.map(|it| it.producer_id.0));
            match Marker::read(&header, &batch.body) {
                Some(marker) if !marker.commits => drop(aborting.remove(&header.producer_id)),
                None if !aborting.contains(&header.producer_id) => {
                    found.push((key_of(&batch), header.base_offset))
                }
                _ => {}
            }
        }
        assert!(
            slice.next_offset > Offset(offset),
            "a reader is stuck at {offset}"
        );
        offset = slice.next_offset.0;
    }
    found
}

async fn live(store: Rc<Store<ProducerState>>, model: &mut Model, compacts: bool) {
    let log = store
        .logs()
        .pop()
        .unwrap_or_else(|| store.create(key(0), 0));
    model.batches.truncate(log.log_end_offset().0 as usize);
    for _ in 0..fastrand::usize(..12) {
        for _ in 0..fastrand::usize(..20) {
            store.until_room().await;
            append(&store, &log, model);
        }
        store.until_durable().await;
        model.high_watermark = fastrand::i64(model.high_watermark..=log.log_end_offset().0);
        log.producer_state_mut()
            .on_high_watermark_updated(Offset(model.high_watermark));
        let stable = model.stable_offset();
        match fastrand::u8(..8) {
            0 => {
                let end = fastrand::i64(model.high_watermark..=log.log_end_offset().0);
                store.truncate(&log, Offset(end)).await.unwrap();
                model.batches.truncate(end as usize);
            }
            1 => store.advance_log_start_offset(&log, Offset(fastrand::i64(0..=stable / 2))),
            2 | 3 => log.producer_state_mut().forget_older_aborts(),
            6 => sleep(Duration::from_millis(fastrand::u64(..300))).await,
            4 | 5 if compacts => {
                store.roll(&log);
                store
                    .compact(
                        &log,
                        EAGER,
                        Offset(stable),
                        [0, 1 << 20][fastrand::usize(..2)],
                    )
                    .await
                    .unwrap();
            }
            _ => {}
        }
        let unstable = log.producer_state().transactions().first_unstable_offset();
        assert_eq!(
            unstable
                .unwrap_or(Offset::MAX)
                .min(Offset(model.high_watermark)),
            Offset(stable)
        );

        let from = fastrand::i64(log.log_start_offset().0..=stable);
        let (found, expected) = (
            read_committed(&store, &log, from, stable).await,
            model.visible(from, stable),
        );
        if compacts {
            assert!(
                found.iter().all(|record| expected.contains(record)),
                "an aborted record was read"
            );
            assert_eq!(BTreeMap::from_iter(found), BTreeMap::from_iter(expected));
        } else {
            assert_eq!(found, expected);
        }
    }
    (0..fastrand::usize(..4)).for_each(|_| append(&store, &log, model));
}

async fn open(disk: SimDisk) -> Rc<Store<ProducerState>> {
    open_shards_of(Rc::new(disk), &root(), 1, TINY)
        .await
        .unwrap()
        .remove(0)
}

#[test]
fn a_reader_gets_every_committed_record_and_no_other() {
    for seed in seeds(0..60) {
        sim::run(seed, async move {
            let (disk, kept) = (
                SimDisk::new(SimDisk::ENDLESS),
                Rc::<RefCell<Model>>::default(),
            );
            for _ in 0..5 {
                let (own, kept) = (disk.clone(), kept.clone());
                sim::run_process(async move {
                    let mut model = kept.take();
                    live(open(own).await, &mut model, seed % 2 == 0).await;
                    kept.replace(model);
                })
                .await;
                disk.power_cut();
                for path in files_of(&disk, "txnindex") {
                    if fastrand::u8(..4) == 0 {
                        disk.damage(&path, spoil);
                    }
                }
            }
        });
    }
}

#[test]
fn compaction_leaves_nothing_of_old_transactions_but_the_latest_values() {
    sim::run(0, async {
        let (store, mut model) = (open(SimDisk::new(SimDisk::ENDLESS)).await, Model::default());
        let log = store.create(key(0), 0);
        for _ in 0..600 {
            store.until_room().await;
            append(&store, &log, &mut model);
        }
        store.roll(&log);
        store.until_durable().await;
        model.high_watermark = log.log_end_offset().0;
        log.producer_state_mut()
            .on_high_watermark_updated(Offset(model.high_watermark));
        let stable = model.stable_offset();
        store
            .compact(&log, EAGER, Offset(stable), 1 << 20)
            .await
            .unwrap();
        let sealed = log.segments().into_iter().map(|it| it.next_offset);
        let clean = sealed.filter(|end| *end <= Offset(stable)).max().unwrap();
        let left = read_all(&store, &log).await.unwrap();
        let left = left
            .iter()
            .filter(|it| it.header.base_offset < clean.0 && it.header.record_count > 0);
        // Eight keys with a marker each, and a marker for each batch that a producer may still retry.
        assert!(clean > Offset(400) && left.count() <= 16 + 6 * PRODUCERS as usize);
    });
}
