//! What reading old aborted transactions costs, and that their index is never believed when it is wrong. Random
//! histories are in `transactions`.

use std::collections::{BTreeMap, BTreeSet};
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use ringlane_protocol::batch::{Batch, BatchBuilder, Marker, Producer, Serial};
use ringlane_protocol::{Offset, Timestamp};
use ringlane_runtime::sim::{self, SimDisk};
use ringlane_runtime::{Disk, sleep, timeout, wall_ms};

use super::fixture::*;
use crate::*;

const FETCH_BYTES: usize = 1 << 20;

struct Subject {
    disk: SimDisk,
    process: sim::Process,
    store: Rc<Store<ProducerState>>,
    log: Rc<Log<ProducerState>>,
    segment_bytes: u64,
    epoch: i32,
    is_format_1: bool,
    /// The offsets of each producer's open transaction.
    open: BTreeMap<i64, Vec<i64>>,
    committed: BTreeSet<i64>,
}

impl Subject {
    async fn open(disk: SimDisk, segment_bytes: u64) -> Self {
        let (own, (opened, store)) = (disk.clone(), futures::channel::oneshot::channel());
        let process = sim::start_process(async move {
            let stores = open_shards_of(Rc::new(own), &root(), 1, Limits::new(256 << 10, 64)).await;
            drop(opened.send(stores.unwrap().remove(0)));
        });
        let store: Rc<Store<_>> = store.await.unwrap();
        let log = (store.logs().pop()).unwrap_or_else(|| store.create(key(0), 0));
        Self {
            disk,
            process,
            store,
            log,
            segment_bytes,
            epoch: 0,
            is_format_1: false,
            open: BTreeMap::new(),
            committed: BTreeSet::new(),
        }
    }

    /// Loses all that is in memory, aborted transactions included.
    async fn restart(self) -> Self {
        self.stabilize().await;
        sleep(Duration::from_secs(10)).await;
        self.store.checkpoint().await.unwrap();
        let restarted = self.crash().await;
        restarted.stabilize().await;
        restarted.keep_aborts(0);
        restarted
    }

    async fn crash(self) -> Self {
        sim::kill(self.process);
        self.disk.power_cut();
        Self {
            epoch: self.epoch,
            open: self.open,
            committed: self.committed,
            ..Self::open(self.disk, self.segment_bytes).await
        }
    }

    async fn stabilize(&self) {
        self.store.until_durable().await;
        let end_offset = self.log.log_end_offset();
        (self.log.producer_state_mut()).on_high_watermark_updated(end_offset);
    }

    fn keep_aborts(&self, most: usize) {
        while self.log.producer_state().abort_bytes() > 64 * most {
            self.log.producer_state_mut().forget_older_aborts();
        }
    }

    fn append(&self, mut batch: Batch) {
        (batch.header.base_offset, batch.header.leader_epoch) =
            (self.log.log_end_offset().0, self.epoch);
        let time = (!self.is_format_1).then(|| Timestamp(wall_ms()));
        (self.store).append(&self.log, &batch, roll_at(self.segment_bytes), time);
    }

    fn write(&mut self, id: i64) {
        let (offset, mut builder) = (self.log.log_end_offset().0, BatchBuilder::default());
        builder.push(0, Some(&offset.to_le_bytes()), Some(noise(20)), &[]);
        let producer = Producer {
            id,
            epoch: 0,
            base_sequence: offset as i32,
            transactional: true,
        };
        self.append(Batch::parse(&builder.finish(producer)).unwrap());
        self.open.entry(id).or_default().push(offset);
    }

    fn end(&mut self, id: i64, commits: bool) {
        self.append(marker(id, commits, self.log.log_end_offset()));
        let offsets = self.open.remove(&id).unwrap_or_default();
        self.committed
            .extend(offsets.into_iter().filter(|_| commits));
    }

    /// Writes short transactions, most of them aborted, within `long` producers' transactions of `span` short ones
    /// each. Memory holds 2,000 aborts.
    async fn fill(&mut self, count: i64, long: i64, span: i64) {
        for number in 0..count {
            self.write(number % 3);
            self.end(number % 3, number % 10 == 0);
            for id in (0..long).filter(|id| (number + id * span / long) % span == 0) {
                self.end(10 + id, fastrand::bool());
                self.write(10 + id);
            }
            if number % 100 == 0 {
                (10..10 + long.min(3)).for_each(|id| self.write(id));
                self.store.until_room().await;
                self.stabilize().await;
                sleep(Duration::from_millis(20)).await;
                self.keep_aborts(2_000);
            }
        }
        (10..10 + long).for_each(|id| self.end(id, id % 2 == 1));
    }

    /// Checks one fetch as a consumer would filter it. Returns its bytes.
    async fn fetch(&self, offset: &mut Offset, max_bytes: usize) -> Result<u64, ReadError> {
        let request = ReadRequest {
            offset: *offset,
            end_offset: self.log.log_end_offset(),
            max_bytes,
            min_one_batch: true,
            include_empty_batches: false,
        };
        let (slice, aborted) = self.store.read_committed(&self.log, request).await?;
        let (mut ahead, mut aborting) = (aborted.iter().peekable(), BTreeSet::new());
        for Batch { header, body } in slice.batches().filter(|it| it.header.record_count > 0) {
            while let Some(begun) = ahead.next_if(|it| it.first_offset <= header.base_offset()) {
                aborting.insert(begun.producer_id.0);
            }
            match Marker::read(&header, &body) {
                Some(marker) if !marker.commits => drop(aborting.remove(&header.producer_id)),
                Some(_) => {}
                None => assert_eq!(
                    !aborting.contains(&header.producer_id),
                    self.committed.contains(&header.base_offset),
                    "whether offset {} is committed",
                    header.base_offset
                ),
            }
        }
        assert!(slice.next_offset > *offset);
        *offset = slice.next_offset;
        Ok(slice.bytes as u64)
    }

    /// Reads the whole log, and returns the bytes read from disk for each byte returned.
    async fn read_cost(&self) -> f64 {
        let (before, mut offset, mut bytes) =
            (self.disk.bytes_read(), self.log.log_start_offset(), 0);
        while offset < self.log.log_end_offset() {
            bytes += self.fetch(&mut offset, FETCH_BYTES).await.unwrap();
        }
        let cost = (self.disk.bytes_read() - before) as f64 / bytes as f64;
        println!("{cost:.2} bytes read for each returned");
        cost
    }

    fn indexes(&self) -> Vec<std::path::PathBuf> {
        files_of(&self.disk, "txnindex")
    }

    async fn remove_indexes(&self) {
        for path in self.indexes() {
            self.disk.remove_file(&path).await.unwrap();
            self.disk.sync_dir(path.parent().unwrap()).await.unwrap();
        }
    }
}

fn marker(producer_id: i64, commits: bool, offset: Offset) -> Batch {
    let marker = Marker {
        producer_id,
        producer_epoch: 0,
        serial: Serial(offset.0 as i32),
        commits,
    };
    let mut batch = marker.to_batch(0);
    (batch.header.base_offset, batch.header.leader_epoch) = (offset.0, 0);
    batch
}

fn with_log(seed: u64, segment_bytes: u64, test: impl AsyncFnOnce(Subject) + 'static) {
    sim::run(seed, async move {
        test(Subject::open(SimDisk::new(SimDisk::ENDLESS), segment_bytes).await).await
    });
}

#[test]
fn many_readers_of_48_000_old_aborts_in_an_active_segment_read_about_what_they_get() {
    with_log(0, 1 << 30, async |mut subject| {
        subject.fill(53_400, 0, 1).await;
        assert_eq!(
            subject.store.stats().read_bytes,
            0,
            "the index is made from memory"
        );
        let subject = subject.restart().await;
        assert!(subject.read_cost().await < 1.15);

        let (subject, mut bytes) = (subject.restart().await, 0);
        let before = subject.disk.bytes_read();
        for mut offset in (0..100).map(|_| Offset(fastrand::i64(0..100_000))) {
            bytes += subject.fetch(&mut offset, 200_000).await.unwrap();
        }
        // A read from a new place starts up to 32 KiB early.
        assert!((subject.disk.bytes_read() - before) as f64 <= 1.35 * bytes as f64);
    });
}

#[test]
fn long_transactions_add_little_to_the_cost_and_a_lost_index_is_built_once() {
    for (long, span) in [(2, 100_000), (8, 1_500), (1_500, 1_500)] {
        with_log(0, 300_000, async move |mut subject| {
            subject.fill(12_000, long, span).await;
            let mut subject = subject.restart().await;
            assert!(subject.read_cost().await < 1.2);

            subject.remove_indexes().await;
            subject = subject.restart().await;
            assert!(subject.read_cost().await < 3.5);
            assert!(subject.restart().await.read_cost().await < 1.2);
        });
    }
}

#[test]
fn a_read_that_ends_at_a_known_offset_reads_little_beyond_it() {
    with_log(0, 1 << 30, async |mut subject| {
        subject.fill(8_000, 0, 1).await;
        let Subject {
            store, log, disk, ..
        } = &subject.restart().await;
        let before = disk.bytes_read();
        let request = ReadRequest {
            offset: Offset::ZERO,
            end_offset: store
                .aborted_txns_from(log, Offset::ZERO)
                .await
                .unwrap()
                .until,
            max_bytes: FETCH_BYTES,
            min_one_batch: true,
            include_empty_batches: false,
        };
        let slice = store.read(log, request).await.unwrap();
        assert_eq!(slice.next_offset, request.end_offset);
        assert!(disk.bytes_read() - before < slice.bytes as u64 * 3 / 2);
    });
}

#[test]
fn a_sealed_segments_index_needs_no_other_file() {
    with_log(0, 50_000, async |mut subject| {
        subject.fill(1_500, 2, 100_000).await;
        let subject = subject.restart().await;
        let segment = &subject.log.segments()[2];
        for path in subject.disk.files() {
            if path.starts_with("/logs")
                && !path
                    .to_string_lossy()
                    .contains(&format!("-{}.", segment.id))
            {
                subject.disk.damage(&path, Vec::clear);
            }
        }
        let mut offset = segment.base_offset;
        subject.fetch(&mut offset, FETCH_BYTES).await.unwrap();
        assert!(offset == segment.next_offset && !subject.log.is_damaged());
    });
}

#[test]
fn a_damaged_or_torn_index_gives_no_wrong_answer_and_is_built_again() {
    for seed in seeds(0..6) {
        with_log(seed, 400_000, async |mut subject| {
            subject.fill(4_000, 4, 500).await;
            for _ in 0..3 {
                subject = subject.restart().await;
                for path in subject.indexes() {
                    subject.disk.damage(&path, spoil);
                }
                // The read is abandoned only together with its process.
                let mut read = Box::pin(subject.read_cost());
                timeout(Duration::from_micros(fastrand::u64(..30_000)), &mut read).await;
                std::mem::forget(read);
                subject = subject.crash().await.restart().await;
                subject.read_cost().await;
            }
            // A scan answers for the start of the next segment too, so damage there is met only by a later reader.
            subject = subject.restart().await;
            subject.read_cost().await;
            assert!(subject.restart().await.read_cost().await < 1.2);
        });
    }
}

#[test]
fn no_index_is_written_in_format_1_on_a_full_disk_or_without_aborts() {
    with_log(0, 50_000, async |mut subject| {
        subject.is_format_1 = true;
        subject.fill(1_000, 1, 300).await;
        subject = subject.restart().await;
        subject.read_cost().await;
        assert!(subject.indexes().is_empty());

        (subject.store).set_unknown_append_times(&subject.log, Timestamp(wall_ms()));
        subject = subject.restart().await;
        subject.disk.set_capacity(subject.disk.used_bytes());
        sleep(Duration::from_secs(1)).await;
        subject.read_cost().await;
        assert!(subject.indexes().is_empty());

        subject.disk.set_capacity(SimDisk::ENDLESS);
        subject = subject.restart().await;
        subject.read_cost().await;
        assert!(subject.indexes().len() >= subject.log.segments().len() - 1);
        subject.store.delete(&subject.log);
        sleep(Duration::from_secs(1)).await;
        assert!(subject.indexes().is_empty());
    });
    with_log(0, 1_000, async |mut subject| {
        for _ in 0..50 {
            subject.write(1);
            subject.end(1, true);
        }
        assert!(subject.restart().await.indexes().is_empty());
    });
}

#[test]
fn compaction_gives_its_segments_an_index() {
    with_log(0, 100_000, async |mut subject| {
        subject.fill(3_000, 2, 700).await;
        subject = subject.restart().await;
        compact_fully(&subject.store, &subject.log, EAGER, 0).await;
        assert_eq!(
            subject.log.first_dirty_offset(),
            subject.log.log_end_offset()
        );
        let subject = subject.restart().await;
        assert_eq!(subject.indexes().len(), subject.log.segments().len() - 1);
        assert!(subject.read_cost().await < 1.6);
    });
}

#[test]
fn a_read_that_compaction_or_retention_overtakes_shows_no_aborted_record() {
    for (compacts, seed) in [false, true]
        .into_iter()
        .flat_map(|it| seeds(0..30).map(move |seed| (it, seed)))
    {
        with_log(seed, 1 << 30, async move |mut subject| {
            subject.fill(20, 0, 1).await;
            subject.store.roll(&subject.log);
            subject = subject.restart().await;
            if !compacts {
                // An index would still list the deleted transactions.
                subject.remove_indexes().await;
                subject = subject.restart().await;
            }
            let (Subject { store, log, .. }, mut offset) = (&subject, Offset::ZERO);
            // The read stands still at some step while the log changes.
            let mut read = pin!(subject.fetch(&mut offset, FETCH_BYTES));
            let head_start = Duration::from_micros(fastrand::u64(..3_000));
            if timeout(head_start, &mut read).await.is_none() {
                match compacts {
                    true => {
                        compact_fully(store, log, EAGER, 1 << 20).await;
                        // This only empties the cache of lookups, as other readers would.
                        (store.remove_txn_indexes_before(log, Offset::ZERO).await).unwrap();
                    }
                    false => store.advance_log_start_offset(log, Offset(30)),
                }
                sleep(Duration::from_secs(1)).await;
                assert!(matches!(read.await, Ok(_) | Err(ReadError::Gone)));
            }
        });
    }
}

/// Producer 1's transaction has offset 2 in the first segment, which is indexed, and commits at 3 in the second.
async fn commit_in_the_next_segment(subject: &mut Subject) {
    subject.write(0);
    subject.end(0, false);
    subject.write(1);
    subject.store.roll(&subject.log);
    subject.store.checkpoint().await.unwrap();
    subject.end(1, true);
    subject.write(0);
    subject.end(0, false);
    subject.stabilize().await;
    sleep(Duration::from_secs(1)).await;
    assert!(!subject.indexes().is_empty());
}

#[test]
fn an_index_is_not_believed_once_a_marker_that_it_relies_on_is_replaced() {
    with_log(0, 1 << 30, async |mut subject| {
        commit_in_the_next_segment(&mut subject).await;
        // The crash loses the high watermark, and an unclean election then takes the commit back.
        subject = subject.crash().await;
        subject
            .store
            .truncate(&subject.log, Offset(3))
            .await
            .unwrap();
        (subject.epoch, subject.committed) = (1, BTreeSet::new());
        subject.end(1, false);
        subject.write(0);
        subject.end(0, false);
        subject.restart().await.read_cost().await;
    });
}

/// A replica on which `ringlane repair` has put an abort in the place of the commit.
struct Repaired(Bytes);

impl OtherReplicas for Repaired {
    fn count(&self) -> usize {
        1
    }

    async fn fetch(&mut self, _: usize, _: RepairRequest) -> Option<Bytes> {
        Some(self.0.clone())
    }
}

#[test]
fn a_repair_that_changes_an_outcome_leaves_no_index_with_the_old_one() {
    for is_online in [false, true] {
        with_log(0, 1 << 30, async move |mut subject| {
            commit_in_the_next_segment(&mut subject).await;
            subject.store.roll(&subject.log);
            subject = subject.restart().await;
            let Subject {
                store, log, disk, ..
            } = &subject;
            let second = &log.segments()[1];
            disk.damage(&store.segment_path(log, second), |bytes| bytes[65] ^= 1);
            let abort = marker(1, false, Offset(3));
            if is_online {
                log.set_replicated(true);
                log.report_segment_damage(second, "a marker is damaged");
                let mut repair = Repair::new(store, log, Repaired(abort.to_bytes()), false);
                repair.run().await.unwrap();
            } else {
                let patch = Patch {
                    holes: &[Offset(3)..Offset(4)],
                    markers: &[abort],
                    removes: &|_| false,
                };
                store.repair_segment(log, Offset(3), &patch).await.unwrap();
            }
            subject.committed.clear();
            subject.restart().await.read_cost().await;
        });
    }
}
