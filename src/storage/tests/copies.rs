//! Two replicas that take turns to lead, compact and delete old records, each in its own time, and crash.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use futures::channel::oneshot;
use ringlane_protocol::batch::{Batch, BatchBuilder, BatchHeader, Producer};
use ringlane_protocol::{LeaderEpoch, Offset, Timestamp};
use ringlane_runtime::sim::{self, SimDisk};
use ringlane_runtime::{sleep, spawn, wall_ms};

use super::fixture::*;
use crate::{AppendCheck, CleanerConfig, Log, ProducerState, ReadRequest, Store, filler};

const PRODUCERS: i64 = 3;
const SEGMENT_BYTES: u64 = 6_000;

#[derive(Clone)]
struct Replica {
    store: Rc<Store<ProducerState>>,
    log: Rc<Log<ProducerState>>,
}

/// What outlasts a crash.
#[derive(Default)]
struct Partition {
    /// The leader's batches, as they were produced.
    batches: RefCell<Vec<Batch>>,
    leader: Cell<usize>,
    epoch: Cell<i32>,
    high_watermark: Cell<i64>,
    /// Whether the follower is known to hold nothing that the leader does not.
    is_agreed: Cell<bool>,
    /// A replica that was fully truncated to this offset knows no producer of earlier batches.
    fully_truncated_at: Cell<i64>,
    /// Follows with a consumer's reads, which leave gaps.
    skips_empties: bool,
    met: Rc<RefCell<BTreeMap<&'static str, u32>>>,
}

/// The latest value of each key from `start` on, with its offset.
fn latest_values(batches: &[Batch], start: i64) -> BTreeMap<Vec<u8>, (i64, Vec<u8>)> {
    let mut values = BTreeMap::new();
    for batch in batches {
        let mut records = batch.records().unwrap();
        while let Some(record) = records.next_record().unwrap() {
            let key = record.key.unwrap().to_vec();
            match record.value.filter(|_| record.offset >= start) {
                Some(value) => values.insert(key, (record.offset, value.to_vec())),
                None => values.remove(&key),
            };
        }
    }
    values
}

impl Partition {
    fn meet(&self, case: &'static str) {
        *self.met.borrow_mut().entry(case).or_default() += 1;
    }

    fn start_epoch(&self, leader: &Replica) {
        self.epoch.update(|epoch| epoch + 1);
        self.is_agreed.set(false);
        let end = leader.log.log_end_offset().0;
        assert!(end >= self.high_watermark.get());
        (self.batches.borrow_mut()).retain(|batch| batch.header.base_offset < end);
    }

    fn headers_of(&self, producer: i64) -> Vec<BatchHeader> {
        let batches = self.batches.borrow();
        let headers = batches.iter().map(|batch| batch.header);
        headers
            .filter(|header| header.producer_id == producer)
            .collect()
    }

    async fn produce(&self, Replica { store, log }: &Replica) {
        store.until_room().await;
        let id = fastrand::i64(0..PRODUCERS);
        let sent = self.headers_of(id);
        let in_flight = sent
            .iter()
            .filter(|sent| sent.base_offset >= self.high_watermark.get());
        let producer = match in_flight.count() < 4 && fastrand::u8(..4) == 0 {
            true => Producer {
                id,
                base_sequence: sent.last().map_or(0, |last| last.last_sequence() + 1),
                ..IDEMPOTENT
            },
            false => Producer::NONE,
        };
        let mut builder = BatchBuilder::default();
        for _ in 0..fastrand::u8(1..4) {
            let value = (fastrand::u8(..5) > 0).then(|| noise(fastrand::usize(..1_000)));
            builder.push(wall_ms(), Some(&[fastrand::u8(..8)]), value, &[]);
        }
        let mut batch = Batch::parse(&builder.finish(producer)).unwrap();
        (batch.header.base_offset, batch.header.leader_epoch) =
            (log.log_end_offset().0, self.epoch.get());
        assert!(
            self.skips_empties
                || log.producer_state().check_append(&batch.header, None) == AppendCheck::New
        );
        store.append(
            log,
            &batch,
            roll_at(SEGMENT_BYTES),
            Some(Timestamp(wall_ms())),
        );
        self.batches.borrow_mut().push(batch);
    }

    fn truncate_fully(&self, Replica { store, log }: &Replica, start: i64) {
        self.meet("a full truncation");
        store.truncate_fully_and_start_at(log, Offset(start));
        self.fully_truncated_at.update(|offset| offset.max(start));
    }

    async fn agree(&self, leader: &Replica, follower: &Replica) {
        let Replica { store, log } = follower;
        while let Some(latest_epoch) = log.latest_epoch().map(|epoch| epoch.0) {
            let (epoch, end) = leader.log.end_offset_for_epoch(LeaderEpoch(latest_epoch));
            let start = leader.log.log_start_offset().0;
            if end <= Offset(start)
                && leader.log.epoch_at(Offset(start - 1)).map(|epoch| epoch.0) != Some(latest_epoch)
            {
                // The logs may have parted among records that the leader no longer has.
                self.truncate_fully(follower, start);
                break;
            }
            let end = end.min(log.end_offset_for_epoch(epoch).1);
            if end >= log.log_end_offset() {
                break;
            }
            self.meet("a truncation");
            store.truncate(log, end).await.unwrap();
        }
        self.is_agreed.set(true);
    }

    async fn fetch(&self, leader: &Replica, follower: &Replica) {
        let Replica { store, log } = follower;
        if !self.is_agreed.get() {
            self.agree(leader, follower).await;
        }
        let start = leader.log.log_start_offset().0;
        if log.log_end_offset().0 < start
            || (log.latest_epoch().map(|epoch| epoch.0).is_none()
                && log.log_end_offset().0 != start)
        {
            self.truncate_fully(follower, start);
        }
        let request = ReadRequest {
            offset: log.log_end_offset(),
            end_offset: leader.log.log_end_offset(),
            max_bytes: [0, 3_000, 100_000][fastrand::usize(..3)],
            min_one_batch: true,
            include_empty_batches: !self.skips_empties,
        };
        for batch in leader
            .store
            .read(&leader.log, request)
            .await
            .unwrap()
            .batches()
        {
            store.until_room().await;
            let (header, end) = (&batch.header, log.log_end_offset().0);
            self.meet(match (header.base_offset - end, header.record_count) {
                (1.., _) => "a gap",
                (..0, 0) if log.log_start_offset().0 < end => "a filler that begins earlier",
                (..0, _) => "a start within a batch",
                (0, 0) if header.producer_id >= 0 => "a producer's empty batch",
                _ => "a plain batch",
            });
            let rule = roll_at(2 * SEGMENT_BYTES);
            store
                .append_as_follower(log, &batch, rule, Some(Timestamp(wall_ms())))
                .unwrap();
            assert_eq!(log.log_end_offset().0, header.next_offset());
        }
    }

    async fn catch_up_and_compare(&self, leader: &Replica, follower: &Replica) {
        self.fetch(leader, follower).await;
        while follower.log.log_end_offset().0 < leader.log.log_end_offset().0 {
            self.fetch(leader, follower).await;
        }
        let batches = self.batches.borrow().clone();
        for Replica { store, log } in [leader, follower] {
            store.until_durable().await;
            let (read, start) = (
                read_all(store, log).await.unwrap(),
                log.log_start_offset().0,
            );
            let (found, expected) = (latest_values(&read, start), latest_values(&batches, start));
            let offsets = |values: &BTreeMap<_, (i64, _)>| -> Vec<i64> {
                values.values().map(|(offset, _)| *offset).collect()
            };
            assert_eq!(offsets(&found), offsets(&expected), "slot {}", log.slot());
            assert!(found == expected);
            if !self.skips_empties {
                self.check_epochs_and_producers(log, &batches);
            }
        }
    }

    fn check_epochs_and_producers(&self, log: &Log<ProducerState>, batches: &[Batch]) {
        let headers = || batches.iter().map(|batch| batch.header);
        for asked in 0..=self.epoch.get() {
            let last = headers().rfind(|header| header.leader_epoch <= asked);
            match last.filter(|last| last.next_offset() > log.log_start_offset().0) {
                Some(last) => assert_eq!(
                    log.end_offset_for_epoch(LeaderEpoch(asked)),
                    (last.leader_epoch(), last.end_offset())
                ),
                None => assert_eq!(
                    log.end_offset_for_epoch(LeaderEpoch(asked)).1,
                    log.log_start_offset()
                ),
            }
        }
        for last in (0..PRODUCERS).filter_map(|id| self.headers_of(id).pop()) {
            let admission = log.producer_state().check_append(&last, None);
            assert!(
                matches!(admission, AppendCheck::Duplicate { base_offset, .. } if base_offset == Offset(last.base_offset))
                    || last.next_offset() <= self.fully_truncated_at.get(),
                "{admission:?} for {last:?}"
            );
        }
    }

    async fn step(&self, replicas: &[Replica]) {
        let (leader, follower) = (
            &replicas[self.leader.get()],
            &replicas[1 - self.leader.get()],
        );
        let shared = if self.is_agreed.get() {
            follower.log.flushed_offset().0
        } else {
            0
        };
        let (Replica { store, log }, committed) = match fastrand::bool() {
            true => (leader.clone(), self.high_watermark.get()),
            false => (follower.clone(), self.high_watermark.get().min(shared)),
        };
        match fastrand::u8(..100) {
            0..45 => self.produce(leader).await,
            45..52 => self.fetch(leader, follower).await,
            52 => self.catch_up_and_compare(leader, follower).await,
            // The leader may go on alone, as when the follower is out of sync.
            53..62 => self.high_watermark.set(leader.log.flushed_offset().0),
            62..72 if self.is_agreed.get() && shared >= self.high_watermark.get() => {
                self.meet("a new leader");
                self.leader.update(|leader| 1 - leader);
                self.start_epoch(follower);
            }
            72 => self.start_epoch(leader),
            73 if committed > log.log_start_offset().0 => {
                store.advance_log_start_offset(
                    &log,
                    Offset(fastrand::i64(log.log_start_offset().0..committed)),
                );
            }
            74..86 => {
                let rule = CleanerConfig {
                    segment_bytes: fastrand::u64(..20_000),
                    tombstones_below: Offset(shared),
                    ..EAGER
                };
                spawn(async move {
                    store
                        .compact(&log, rule, Offset(committed), 1 << 20)
                        .await
                        .unwrap();
                });
            }
            _ => sleep(Duration::from_micros(fastrand::u64(..20_000))).await,
        }
    }

    async fn open(&self, disk: SimDisk) -> Vec<Replica> {
        let mut replicas = Vec::new();
        let stores = open_shards_of(Rc::new(disk), &root(), 2, TINY).await;
        for (slot, store) in (0..).zip(stores.unwrap()) {
            let log = store
                .logs()
                .pop()
                .unwrap_or_else(|| store.create(key(0), slot));
            replicas.push(Replica { store, log });
        }
        self.start_epoch(&replicas[self.leader.get()]);
        replicas
    }

    async fn live_through_crashes(self: Rc<Self>) {
        let disk = SimDisk::new(SimDisk::ENDLESS);
        for _ in 0..6 {
            let (partition, own, (nearly_done, told)) =
                (self.clone(), disk.clone(), oneshot::channel());
            let process = sim::start_process(async move {
                let replicas = partition.open(own).await;
                for _ in 0..fastrand::u8(..200) {
                    partition.step(&replicas).await;
                }
                nearly_done.send(()).unwrap();
                loop {
                    partition.step(&replicas).await;
                }
            });
            told.await.unwrap();
            crash_within(50_000, process, &disk).await;
        }
        let (replicas, leader) = (self.open(disk).await, self.leader.get());
        self.catch_up_and_compare(&replicas[leader], &replicas[1 - leader])
            .await;
        for Replica { store, log } in &replicas {
            compact_fully(store, log, EAGER, 1 << 20).await;
        }
        self.catch_up_and_compare(&replicas[leader], &replicas[1 - leader])
            .await;
    }
}

#[test]
fn power_cuts_and_new_leaders_leave_copies_with_the_same_records_epochs_and_producers() {
    let met = Rc::<RefCell<BTreeMap<_, _>>>::default();
    let is_enough = || met.borrow().len() == 8 && met.borrow().values().all(|&count| count >= 10);
    for seed in seeds_until(0..60, is_enough) {
        let partition = Rc::new(Partition {
            skips_empties: seed % 4 == 0,
            met: met.clone(),
            ..Partition::default()
        });
        sim::run(seed, partition.live_through_crashes());
    }
    assert!(is_enough(), "{met:?}");
}

#[test]
fn a_batch_that_does_not_fit_is_refused_with_the_reason_and_changes_nothing() {
    sim::run(0, async {
        let store = open_one(&SimDisk::new(SimDisk::ENDLESS), TINY)
            .await
            .unwrap();
        let log = store.create(key(0), 0);
        let copy = |batch: &Batch| {
            store.append_as_follower(&log, batch, NEVER_ROLL, Some(Timestamp::ZERO))
        };
        let mut builder = BatchBuilder::default();
        (0..3).for_each(|_| builder.push(0, None, Some(b"value"), &[]));
        let records = Batch::parse(&builder.finish(Producer::NONE)).unwrap();
        let at = |base_offset, leader_epoch| Batch {
            header: BatchHeader {
                base_offset,
                leader_epoch,
                ..records.header
            },
            body: records.body.clone(),
        };
        copy(&at(0, 5)).unwrap();
        let (mut corrupt, mut resized) = (at(3, 5), at(3, 5));
        corrupt.header.max_timestamp += 1;
        resized.header.size += 1;
        for (batch, reason) in [
            (corrupt, "checksum"),
            (resized, "checksum"),
            (at(-1, 5), "out of range"),
            (at(i64::MAX - 1, 5), "out of range"),
            (filler(Offset(3), -1, LeaderEpoch(5)), "out of range"),
            (at(0, 5), "no later offset"),
            (at(3, 4), "older"),
            (at(1 << 40, 5), "gap"),
            (at(2, 5), "overlaps"),
            (filler(Offset(2), 9, LeaderEpoch(6)), "overlaps"),
        ] {
            let problem = copy(&batch).unwrap_err();
            assert!(problem.contains(reason), "{problem}");
            assert_eq!(
                (
                    log.log_end_offset().0,
                    log.latest_epoch().map(|epoch| epoch.0)
                ),
                (3, Some(5))
            );
        }
        store.delete(&log);
        assert!(copy(&at(3, 5)).unwrap_err().contains("deleted"));
    });
}
