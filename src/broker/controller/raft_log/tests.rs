//! The log under crashes, and what its snapshots cost.

use std::cell::Cell;

use raft::Storage;
use ringlane_metadata::{Partition, encode_records};
use ringlane_runtime::sim::{self, SimDisk};
use ringlane_schema::cluster::{MetadataRecordT, ProducerIdsT};

use super::*;
use crate::controller::decide::founding_of;

fn directory() -> DataDir {
    DataDir("/".into())
}

fn empty() -> Image {
    Image::empty(ringlane_protocol::NodeId(1), Default::default())
}

/// Writes for ever, and sets `saved` to each index that a write has returned for.
async fn write(disk: Rc<dyn Disk>, saved: Rc<Cell<Option<u64>>>, least: u64) {
    let log = RaftLog::open(disk, &directory(), empty()).await.unwrap();
    let [_, term, _, _, last_index] = log.contents.borrow().position();
    assert!(last_index >= least);
    saved.set(Some(last_index));
    let hard_state = HardState {
        term: term + 1,
        ..HardState::default()
    };
    for index in last_index + 1.. {
        let (term, end) = (hard_state.term, index as i64);
        let data = encode_records(vec![MetadataRecordT::ProducerIds(Box::new(ProducerIdsT {
            end,
        }))]);
        if fastrand::u16(..400) == 0 {
            let snapshot = RaftSnapshotT {
                term,
                index,
                data,
                ..RaftSnapshotT::default()
            };
            log.install(unpack_snapshot(snapshot), None, Vec::new())
                .await
                .unwrap();
        } else {
            let entry = RaftEntryT {
                term,
                index,
                data,
                changes_role: false,
            };
            log.save(Some(&hard_state), vec![unpack_entry(entry)]).await;
            let mut image = log.contents.borrow().latest_image().unwrap();
            image.index = index;
            log.set_image(Arc::new(image));
        }
        saved.set(Some(index));
    }
}

#[test]
fn after_any_crash_the_log_opens_and_its_copy_has_every_write_that_returned() {
    for seed in 0..4 {
        sim::run(seed, async {
            let (disk, mut least) = (SimDisk::new(SimDisk::ENDLESS), 0);
            let shared: Rc<dyn Disk> = Rc::new(disk.clone());
            RaftLog::format(shared.clone(), &directory()).await.unwrap();
            for _ in 0..60 {
                let saved = Rc::new(Cell::new(None));
                let process = sim::start_process(write(shared.clone(), saved.clone(), least));
                sleep(Duration::from_micros(fastrand::u64(..300_000))).await;
                sim::kill(process);
                disk.process_killed();
                if fastrand::bool() {
                    disk.power_cut();
                }
                // A start that is cut short may have been making the copy anew.
                let Some(saved) = saved.get() else { continue };
                let path = directory().metadata_copy();
                let (copy, _) = recover(shared.clone(), &path, empty()).await.unwrap();
                assert!(copy.latest_image().unwrap().producer_ids_end >= saved as i64);
                least = saved;
            }
            assert!(least > 1000, "the journals have not been used again");
        });
    }
}

#[test]
fn a_refounding_that_is_cut_short_leaves_the_old_log_or_the_new() {
    const INDEX: u64 = 1 << 40;
    let outcomes = Rc::new(RefCell::new([0; 2]));
    for seed in 0..200 {
        let outcomes = outcomes.clone();
        sim::run(seed, async move {
            let disk = SimDisk::new(SimDisk::ENDLESS);
            let shared: Rc<dyn Disk> = Rc::new(disk.clone());
            RaftLog::format(shared.clone(), &directory()).await.unwrap();
            let cut_short = async |process, micros| {
                sleep(Duration::from_micros(micros)).await;
                sim::kill(process);
                disk.process_killed();
                disk.power_cut();
            };
            let saved = Rc::new(Cell::new(None));
            let writing = write(shared.clone(), saved.clone(), 0);
            cut_short(sim::start_process(writing), 300_000).await;

            let (own, mut image) = (shared.clone(), empty());
            image.index = INDEX;
            let refounding = async move {
                RaftLog::refound(own, &directory(), &image).await.unwrap();
            };
            let micros = fastrand::u64(..300_000) >> fastrand::u8(..6);
            cut_short(sim::start_process(refounding), micros).await;

            let log = RaftLog::open(shared, &directory(), empty()).await.unwrap();
            let [member, term, _, last_term, last_index] = log.contents.borrow().position();
            let is_new = last_index == INDEX;
            assert!(last_index >= saved.get().unwrap_or(0));
            assert_eq!(log.roles().voters == [member], is_new);
            assert_eq!([term, last_term].map(|it| founding_of(it) > 0), [is_new; 2]);
            outcomes.borrow_mut()[usize::from(is_new)] += 1;
        });
    }
    assert!(
        outcomes.borrow().iter().all(|&count| count > 10),
        "{outcomes:?}"
    );
}

/// A log of members 1 to 3, with one topic.
async fn founded() -> RaftLog {
    let disk: Rc<dyn Disk> = Rc::new(SimDisk::new(SimDisk::ENDLESS));
    RaftLog::format(disk.clone(), &directory()).await.unwrap();
    let log = RaftLog::open(disk, &directory(), empty()).await.unwrap();
    let snapshot = RaftSnapshotT {
        term: 1,
        index: 1,
        voters: vec![1, 2, 3],
        learners: Vec::new(),
        data: encode_records([MetadataRecordT::Topic(Box::default())]),
    };
    (log.install(unpack_snapshot(snapshot), None, Vec::new())
        .await)
        .unwrap();
    log
}

/// Commits one entry with a record for each of these partitions, and returns its size.
async fn commit_partitions(log: &RaftLog, indexes: std::ops::Range<i32>) -> usize {
    let record = |index| {
        MetadataRecordT::from(&Partition {
            index,
            isr: vec![ringlane_protocol::NodeId(1); 200],
            ..Partition::default()
        })
    };
    let (index, data) = (log.image().index + 1, encode_records(indexes.map(record)));
    let bytes = data.len();
    let entry = RaftEntryT {
        term: 1,
        index,
        data,
        changes_role: false,
    };
    log.save(None, vec![unpack_entry(entry)]).await;
    let mut image = log.contents.borrow().latest_image().unwrap();
    image.index = index;
    log.set_image(Arc::new(image));
    bytes
}

async fn snapshot_for(log: &RaftLog, member: u64) -> Snapshot {
    loop {
        match log.snapshot(0, member) {
            Ok(snapshot) => return snapshot,
            Err(_) => sleep(Duration::from_millis(100)).await,
        }
    }
}

#[test]
fn a_checkpoint_leaves_a_bounded_tail_for_members_that_lag_a_little() {
    sim::run(0, async {
        let log = founded().await;
        commit_partitions(&log, 0..100).await;
        for _ in 0..50 {
            commit_partitions(&log, 0..10).await;
        }
        let compact = async || log.compacted_state().await;
        log.primary.checkpoint(compact).await;
        let kept = log.last_index().unwrap() + 1 - log.first_index().unwrap();
        assert!((8..=10).contains(&kept), "{kept}");
    });
}

#[test]
fn one_encoding_serves_every_member_that_it_names() {
    sim::run(0, async {
        let log = founded().await;
        commit_partitions(&log, 0..1000).await;
        sleep(Duration::from_secs(60)).await;
        log.forget_unused_snapshot();
        let before = log.snapshots.encodings.get();
        assert!(log.snapshot(0, 2).is_err(), "raft's heartbeats would wait");
        let first = snapshot_for(&log, 2).await;
        commit_partitions(&log, 0..1).await;
        assert_eq!(
            snapshot_for(&log, 3).await.data.as_ptr(),
            first.data.as_ptr()
        );
        assert_eq!(log.snapshots.encodings.get(), before + 1);

        log.set_roles(ConfState::from(([1, 2, 3], [4])));
        let for_newcomer = snapshot_for(&log, 4).await;
        assert_eq!(for_newcomer.get_metadata().get_conf_state().learners, [4]);
    });
}

#[test]
fn a_large_image_is_encoded_about_once_for_each_time_that_it_is_rewritten() {
    const ENTRIES: i32 = 24;
    sim::run(0, async {
        let log = founded().await;
        let rewrite = async || {
            let (before, mut bytes) = (log.snapshots.encodings.get(), 0);
            for start in (0..ENTRIES).map(|it| it * 500) {
                bytes += commit_partitions(&log, start..start + 500).await;
            }
            assert!(bytes > 10_000_000);
            log.snapshots.encodings.get() - before
        };
        rewrite().await;
        let encodings = rewrite().await;
        assert!((1..=2).contains(&encodings), "{encodings}");
    });
}
