//! Truncation's rules, one at a time. Crashes and races are in `crashes`.

use std::time::Duration;

use ringlane_protocol::batch::{Batch, BatchBuilder, Producer};
use ringlane_protocol::{LeaderEpoch, Offset, Timestamp};
use ringlane_runtime::sim::{self, SimDisk};
use ringlane_runtime::sleep;

use super::fixture::*;
use crate::{ReadError, ReadRequest, SegmentInfo, filler};

fn one_batch_at(offset: i64, end_offset: i64) -> ReadRequest {
    ReadRequest {
        offset: Offset(offset),
        end_offset: Offset(end_offset),
        max_bytes: 0,
        min_one_batch: true,
        include_empty_batches: true,
    }
}

/// Pages of index entries, timestamps out of order, and long runs of empty batches.
fn long_segment() -> Vec<Batch> {
    let mut batches = Vec::new();
    let mut builder = BatchBuilder::default();
    for round in 0..400 {
        let offset = batches.len() as i64;
        builder.push(round + fastrand::i64(0..50), None, Some(noise(33_000)), &[]);
        let mut batch = Batch::parse(&builder.finish(Producer::NONE)).unwrap();
        (batch.header.base_offset, batch.header.leader_epoch) = (offset, 0);
        batches.push(batch);
        if round % 150 == 0 {
            batches.extend(
                (1..2_000).map(|later| filler(Offset(offset + later), 0, LeaderEpoch::ZERO)),
            );
        }
    }
    batches
}

#[test]
fn a_truncated_segment_is_described_as_if_it_had_never_been_longer_and_is_not_written_again() {
    sim::run(0, async {
        let disk = SimDisk::new(SimDisk::ENDLESS);
        let store = open_one(&disk, TINY).await.unwrap();
        let (log, batches) = (store.create(key(0), 0), long_segment());
        let mut stages = Vec::new();
        for batch in &batches {
            stages.push(log.segments().remove(0));
            store.until_room().await;
            store.append(&log, batch, NEVER_ROLL, Some(Timestamp(7)));
        }
        let (mut end, mut written) = (batches.len(), None);
        while end > 1 {
            let is_empty = batches[end - 1].body.is_empty();
            end -= fastrand::usize(1..if is_empty { 300 } else { 6 }).min(end - 1);
            store.truncate(&log, Offset(end as i64)).await.unwrap();
            let [kept, active] = &log.segments()[..] else {
                panic!("{:?}", log.segments())
            };
            let largest_batch = kept.largest_batch;
            assert_eq!(
                *kept,
                SegmentInfo {
                    largest_batch,
                    ..stages[end]
                }
            );
            assert!(active.id > kept.id && active.base_offset == Offset(end as i64));
            for offset in [end - 1, fastrand::usize(..end)] {
                let slice = store
                    .read(&log, one_batch_at(offset as i64, end as i64))
                    .await;
                assert!(slice.unwrap().batches().eq([batches[offset].clone()]));
            }
            let stats = store.stats();
            assert_eq!(
                *written.get_or_insert(stats.segment_bytes),
                stats.segment_bytes
            );
        }
    });
}

#[test]
fn a_read_that_a_truncation_overtakes_is_served_only_if_all_that_it_wanted_stays() {
    let refusals = std::rc::Rc::new(std::cell::Cell::new(0));
    for seed in 0..100 {
        let refusals = refusals.clone();
        sim::run(seed, async move {
            let store = open_one(&SimDisk::new(SimDisk::ENDLESS), TINY)
                .await
                .unwrap();
            let log = store.create(key(0), 0);
            let append = |_| append_bytes(&store, &log, 50_000, roll_at(0));
            let mut batches: Vec<_> = (0..8).map(append).collect();
            sleep(Duration::from_secs(300)).await;
            let (staying, truncated) = (batches[1].clone(), batches[2].clone());
            let replace = async {
                sleep(Duration::from_micros(1)).await;
                store.truncate(&log, Offset(2)).await.unwrap();
                for batch in &mut batches[2..] {
                    batch.header.leader_epoch = 100;
                    store.append(&log, batch, NEVER_ROLL, Some(Timestamp::ZERO));
                }
            };
            let read = |offset| store.read(&log, one_batch_at(offset, offset + 1));
            let (below, above, ()) = futures::join!(read(1), read(2), replace);
            assert!(below.unwrap().batches().eq([staying]));
            match above {
                Err(ReadError::Gone) => refusals.update(|count| count + 1),
                slice => assert!(slice.unwrap().batches().eq([truncated])),
            }
            assert_eq!(log.damage(), None);
        });
    }
    assert!(refusals.get() > 50);
}

#[test]
fn a_truncation_that_finds_the_disk_full_removes_nothing_and_can_be_repeated() {
    sim::run(0, async {
        let disk = SimDisk::new(SimDisk::ENDLESS);
        let store = open_one(&disk, TINY).await.unwrap();
        let log = store.create(key(0), 0);
        let batches = [0; 3].map(|_| append_bytes(&store, &log, 100, NEVER_ROLL));
        store.until_durable().await;
        disk.set_capacity(disk.used_bytes());
        let outcome = store.truncate(&log, Offset(2)).await;
        assert!(matches!(outcome, Err(ReadError::Unavailable(_))));
        assert_eq!(read_all(&store, &log).await.unwrap(), batches);
        disk.set_capacity(SimDisk::ENDLESS);
        store.truncate(&log, Offset(2)).await.unwrap();
        assert_eq!(read_all(&store, &log).await.unwrap(), batches[..2]);
    });
}
