//! Compaction's rules, one at a time. Crashes and races are in `crashes`.

use std::time::Duration;

use ringlane_protocol::batch::{Batch, BatchBuilder, Compression, Header, Producer};
use ringlane_protocol::{Offset, Timestamp};
use ringlane_runtime::sim::{self, SimDisk};
use ringlane_runtime::{sleep, wall_ms};

use super::fixture::*;
use crate::{CleanerConfig, CompactError, ReadError, ReadPlan, ReadRequest, RewriteError};

const MEMORY: usize = 1 << 20;

const KEEP_TOMBSTONES: CleanerConfig = CleanerConfig {
    delete_retention_ms: i64::MAX,
    ..EAGER
};

struct Subject {
    disk: SimDisk,
    process: sim::Process,
    store: TestStore,
    log: TestLog,
}

impl Subject {
    async fn open(disk: SimDisk) -> Self {
        let (own, (opened, store)) = (disk.clone(), futures::channel::oneshot::channel());
        let open = async move { drop(opened.send(open_one(&own, TINY).await.unwrap())) };
        let (process, store) = (sim::start_process(open), store.await.unwrap());
        let log = store.logs().pop();
        let log = log.unwrap_or_else(|| store.create(key(0), 0));
        Self {
            disk,
            process,
            store,
            log,
        }
    }

    async fn restart(self) -> Self {
        self.store.until_durable().await;
        sim::kill(self.process);
        self.disk.power_cut();
        Self::open(self.disk).await
    }

    /// Appends a batch with a record for each letter. A capital is the tombstone of its letter.
    fn put_as(&self, producer: Producer, letters: &str) -> Batch {
        let mut builder = BatchBuilder::default();
        for letter in letters.bytes() {
            let value = letter.is_ascii_lowercase().then(|| noise(100));
            builder.push(wall_ms(), Some(&[letter.to_ascii_lowercase()]), value, &[]);
        }
        append_built(&self.store, &self.log, &mut builder, producer, NEVER_ROLL)
    }

    /// Appends a batch for each word, and seals the segment at each `|`.
    async fn put(&self, words: &str) {
        for word in words.split(' ') {
            match word {
                "|" => self.store.roll(&self.log),
                letters => drop(self.put_as(Producer::NONE, letters)),
            }
        }
        self.store.until_durable().await;
    }

    /// Appends `count` batches of one 10 kB record, with `keys` keys in turn, and seals them.
    async fn put_bulk(&self, count: u32, keys: u32) {
        let mut builder = BatchBuilder::default();
        for number in 0..count {
            self.store.until_room().await;
            builder.push(
                wall_ms(),
                Some(&(number % keys).to_le_bytes()),
                Some(noise(10_000)),
                &[],
            );
            append_built(
                &self.store,
                &self.log,
                &mut builder,
                Producer::NONE,
                NEVER_ROLL,
            );
        }
        self.put("|").await;
    }

    async fn batches(&self) -> Vec<Batch> {
        read_all(&self.store, &self.log).await.unwrap()
    }

    /// Each record's letter and offset.
    async fn records(&self) -> String {
        let mut words = Vec::new();
        for batch in self.batches().await {
            let mut records = batch.records().unwrap();
            while let Some(record) = records.next_record().unwrap() {
                let mut letter = char::from(record.key.unwrap()[0]);
                if record.value.is_none() {
                    letter.make_ascii_uppercase();
                }
                words.push(format!("{letter}{}", record.offset));
            }
        }
        words.join(" ")
    }

    fn need(&self, rule: CleanerConfig) -> Option<f64> {
        self.log
            .compaction_priority(rule, Offset::MAX, Timestamp(wall_ms()))
    }

    async fn try_pass(&self, rule: CleanerConfig) -> Result<(), CompactError> {
        self.store
            .compact(&self.log, rule, Offset::MAX, MEMORY)
            .await
            .map(drop)
    }

    async fn after_pass(&self, rule: CleanerConfig) -> String {
        self.store.until_durable().await;
        self.try_pass(rule).await.unwrap();
        self.records().await
    }
}

fn with_log(test: impl AsyncFnOnce(Subject) + 'static) {
    sim::run(0, async {
        test(Subject::open(SimDisk::new(SimDisk::ENDLESS)).await).await
    });
}

#[test]
fn every_codec_keeps_its_latest_records_whole_in_batches_of_the_same_span() {
    for codec in Compression::ALL {
        with_log(async move |subject| {
            let headers = [Header {
                key: b"h",
                value: None,
            }];
            let values = [10, 100_000, 20, 300, 40].map(noise);
            let mut builder = BatchBuilder::new(codec);
            for (index, key) in [b"a", b"b", b"a", b"c", b"d"].into_iter().enumerate() {
                builder.push(index as i64, Some(key), Some(values[index]), &headers);
            }
            let old = append_built(
                &subject.store,
                &subject.log,
                &mut builder,
                IDEMPOTENT,
                NEVER_ROLL,
            );
            subject.put("d |").await;
            assert_eq!(subject.after_pass(EAGER).await, "b1 a2 c3 d5");

            let new = &subject.batches().await[0];
            let mut expected = old.header;
            (expected.record_count, expected.max_timestamp) = (3, 3);
            (expected.size, expected.crc) = (new.header.size, new.header.crc);
            assert_eq!(new.header, expected);
            let (mut old, mut new) = (old.records().unwrap(), new.records().unwrap());
            old.next_record().unwrap();
            for _ in 0..3 {
                assert!(old.next_record() == new.next_record());
            }
        });
    }
}

#[test]
fn neither_the_last_segment_nor_unstable_records_take_part() {
    with_log(async |subject| {
        subject.put("a a | a | a").await;
        subject
            .store
            .compact(&subject.log, EAGER, Offset(2), MEMORY)
            .await
            .unwrap();
        assert_eq!(subject.records().await, "a1 a2 a3");
        assert_eq!(subject.after_pass(EAGER).await, "a2 a3");
    });
}

#[test]
fn a_tombstone_stays_for_its_retention_after_the_pass_that_met_it_even_over_restarts() {
    with_log(async |mut subject| {
        let rule = CleanerConfig {
            delete_retention_ms: 60_000,
            ..EAGER
        };
        subject.put("a b A |").await;
        sleep(Duration::from_secs(600)).await;
        assert_eq!(subject.after_pass(KEEP_TOMBSTONES).await, "b1 A2");
        sleep(Duration::from_secs(30)).await;
        subject.put("B c |").await;
        assert_eq!(subject.after_pass(rule).await, "A2 B3 c4");
        for (seconds, expected) in [(28, "A2 B3 c4"), (2, "B3 c4"), (26, "B3 c4"), (4, "c4")] {
            subject = subject.restart().await;
            sleep(Duration::from_secs(seconds)).await;
            assert_eq!(subject.after_pass(rule).await, expected);
            assert_eq!(subject.need(rule), None);
        }
    });
}

#[test]
fn a_tombstone_outlives_its_retention_until_every_replica_has_it() {
    with_log(async |subject| {
        let below = |tombstones_below| CleanerConfig {
            tombstones_below,
            ..EAGER
        };
        subject.put("a b A |").await;
        for bound in [0, 1, 2] {
            assert_eq!(subject.after_pass(below(Offset(bound))).await, "b1 A2");
            assert_eq!(subject.need(below(Offset(bound))), None);
        }
        assert_eq!(subject.after_pass(below(Offset(3))).await, "b1");
    });
}

#[test]
fn a_pass_under_way_drops_no_tombstone_once_a_replica_starts_to_refill() {
    with_log(async |subject| {
        subject.put("a b A |").await;
        assert_eq!(subject.after_pass(KEEP_TOMBSTONES).await, "b1 A2");
        let (outcome, _) = futures::join!(subject.try_pass(EAGER), async {
            subject.log.set_fully_replicated_offset(Offset::ZERO)
        });
        outcome.unwrap();
        assert_eq!(subject.records().await, "b1 A2");
    });
}

#[test]
fn the_dirty_ratio_counts_from_a_clean_point_that_survives_restarts_and_checkpoints() {
    with_log(async |mut subject| {
        let rule = CleanerConfig {
            min_dirty_ratio: 0.5,
            ..EAGER
        };
        subject.put("a b c d |").await;
        assert_eq!(subject.need(rule), Some(1.0));
        subject.after_pass(rule).await;
        subject.put("a |").await;
        for _ in 0..40 {
            subject = subject.restart().await;
            assert_eq!((subject.need(rule), subject.need(EAGER)), (None, Some(0.2)));
        }
        assert!(
            !subject
                .disk
                .files()
                .iter()
                .any(|path| path.ends_with("journal-0"))
        );
        assert_eq!(subject.after_pass(rule).await, "a0 b1 c2 d3 a4");
        subject.put("b b b |").await;
        assert_eq!(subject.after_pass(rule).await, "c2 d3 a4 b7");
    });
}

#[test]
fn young_records_wait_for_the_least_lag_and_old_ones_do_not_wait_past_the_most() {
    with_log(async |subject| {
        let rule = CleanerConfig {
            min_lag_ms: 10_000,
            max_lag_ms: 60_000,
            min_dirty_ratio: 0.9,
            ..EAGER
        };
        subject.put("a b c a |").await;
        assert_eq!(subject.need(rule), None);
        sleep(Duration::from_secs(10)).await;
        subject.put("b |").await;
        assert_eq!(subject.after_pass(rule).await, "b1 c2 a3 b4");
        subject.put("c").await;
        sleep(Duration::from_secs(59)).await;
        assert_eq!(subject.need(rule), None);
        sleep(Duration::from_secs(2)).await;
        assert!(subject.need(rule) > Some(1.0));
        assert_eq!(subject.after_pass(rule).await, "a3 b4 c5");
    });
}

#[test]
fn small_segments_merge_within_the_size_and_the_time_allowed() {
    with_log(async |subject| {
        subject.put("a | b | c | d |").await;
        sleep(Duration::from_secs(100)).await;
        subject.put("e | f |").await;
        let segment_bytes = 3 * subject.log.segments()[0].bytes;
        let rule = CleanerConfig {
            segment_bytes,
            merge_within_ms: 50_000,
            ..EAGER
        };
        assert_eq!(subject.after_pass(rule).await, "a0 b1 c2 d3 e4 f5");
        let segments = subject.restart().await.log.segments();
        let starts: Vec<_> = segments
            .iter()
            .map(|segment| segment.base_offset.0)
            .collect();
        assert_eq!(starts, [0, 3, 4, 6]);
    });
}

#[test]
fn a_segment_with_nothing_to_drop_is_not_written_again() {
    with_log(async |subject| {
        subject.put("a a b | c | d |").await;
        subject.after_pass(EAGER).await;
        let before = subject.log.segments();
        subject.put("c |").await;
        assert_eq!(subject.after_pass(EAGER).await, "a1 b2 d4 c5");
        let kept = |index: usize| subject.log.segments()[index].id == before[index].id;
        assert_eq!([0, 1, 2].map(kept), [true, false, true]);
    });
}

#[test]
fn a_producers_last_batch_stays_empty_until_it_has_another() {
    with_log(async |subject| {
        let producers = async || -> Vec<_> {
            let mut batches = subject.batches().await;
            batches.retain(|batch| batch.header.producer_id >= 0);
            let outline = |batch: &Batch| {
                (
                    batch.header.base_offset..batch.header.next_offset(),
                    batch.header.record_count,
                )
            };
            batches.iter().map(outline).collect()
        };
        subject.put("z").await;
        subject.put_as(IDEMPOTENT, "a");
        subject.put_as(IDEMPOTENT, "aa");
        subject.put("a |").await;
        assert_eq!(subject.after_pass(EAGER).await, "z0 a4");
        assert_eq!(producers().await, [(2..4, 0)]);
        subject.put_as(IDEMPOTENT, "b");
        subject.put("|").await;
        subject.after_pass(EAGER).await;
        assert_eq!(producers().await, [(5..6, 1)]);
    });
}

#[test]
fn a_record_of_an_open_transaction_replaces_nothing() {
    with_log(async |subject| {
        subject.put("a").await;
        subject.put_as(
            Producer {
                transactional: true,
                ..IDEMPOTENT
            },
            "A",
        );
        let Subject { store, log, .. } = &subject;
        store.roll(log);
        store.until_durable().await;
        // Even if the caller's stable offset is wrong.
        let pass = store.compact(log, EAGER, Offset::MAX, MEMORY).await;
        assert!(matches!(pass, Err(CompactError::Undecided(Offset(1)))));
        assert_eq!(subject.records().await, "a0 A1");
    });
}

#[test]
fn a_read_from_any_offset_starts_at_a_record_or_goes_to_the_end() {
    with_log(async |subject| {
        // Enough leader epochs that a run of fillers is longer than a small read.
        subject
            .put(&format!(
                "{}b | a a | a | c a | A A | A |",
                "a ".repeat(300)
            ))
            .await;
        compact_fully(&subject.store, &subject.log, EAGER, MEMORY).await;
        assert_eq!(subject.records().await, "b300 c304");
        let Subject { store, log, .. } = &subject;
        let end_offset = log.log_end_offset().0;
        for offset in 0..end_offset {
            let request = ReadRequest {
                offset: Offset(offset),
                end_offset: Offset(end_offset),
                max_bytes: 1,
                min_one_batch: true,
                include_empty_batches: false,
            };
            let slice = store.read(log, request).await.unwrap();
            let first = slice.batches().next().unwrap().header;
            let expected = match offset {
                ..=300 => (301, 1),
                301..=304 => (305, 1),
                _ => (end_offset, 0),
            };
            assert_eq!((slice.next_offset.0, first.record_count), expected);
            assert_eq!(
                log.epoch_at(Offset(first.last_offset()))
                    .map(|epoch| epoch.0),
                Some(first.leader_epoch)
            );
            assert!(
                matches!(log.plan_read(request), ReadPlan::OnDisk { bytes, .. } if bytes >= slice.bytes)
            );
        }
    });
}

#[test]
fn more_keys_than_memory_holds_take_one_pass_even_within_one_batch() {
    with_log(async |subject| {
        let Subject { store, log, .. } = &subject;
        let mut builder = BatchBuilder::new(Compression::Lz4);
        for number in 0..6_000u32 {
            builder.push(0, Some(&(number % 3_000).to_le_bytes()), Some(b""), &[]);
        }
        append_built(store, log, &mut builder, Producer::NONE, NEVER_ROLL);
        assert_eq!(compact_fully(store, log, EAGER, 40 << 10).await, 1);
        let batch = &subject.batches().await[0];
        let first = batch
            .records()
            .unwrap()
            .next_record()
            .unwrap()
            .unwrap()
            .offset;
        assert_eq!((first, batch.header.record_count), (3_000, 3_000));
    });
}

#[test]
fn on_a_full_disk_what_fits_is_compacted_and_that_makes_room_for_the_rest() {
    with_log(async |subject| {
        subject.put_bulk(200, 199).await;
        subject.put_bulk(300, 1).await;
        sleep(Duration::from_secs(1)).await;
        let spare = subject.store.spare_bytes_with_reserve() as u64;
        subject
            .disk
            .set_capacity(SimDisk::ENDLESS - spare + subject.disk.used_bytes() + (1 << 20));
        sleep(Duration::from_secs(1)).await;
        let written = subject.disk.bytes_written();
        assert!(matches!(
            subject.try_pass(EAGER).await,
            Err(CompactError::Rewrite(RewriteError::Full))
        ));
        assert!(subject.disk.bytes_written() - written < 100_000);
        sleep(Duration::from_secs(1)).await;
        subject.try_pass(EAGER).await.unwrap();
        let batches = subject.restart().await.batches().await;
        assert_eq!(
            batches
                .iter()
                .map(|batch| batch.header.record_count)
                .sum::<i32>(),
            199
        );
    });
}

#[test]
fn a_pass_that_runs_out_of_space_or_is_overtaken_by_deletion_leaves_nothing_behind() {
    for step in 0..24 {
        with_log(async move |subject| {
            let Subject {
                disk, store, log, ..
            } = &subject;
            subject.put_bulk(100, 90).await;
            sleep(Duration::from_secs(1)).await;
            let (files, batches) = (disk.files(), subject.batches().await);
            let interfere = async {
                while disk.files() == files {
                    sleep(Duration::from_micros(100)).await;
                }
                sleep(Duration::from_millis(step)).await;
                match step % 3 {
                    0 => disk.set_capacity(disk.used_bytes()),
                    1 => store.advance_log_start_offset(log, Offset(100)),
                    _ => store.delete(log),
                }
            };
            let (outcome, ()) = futures::join!(subject.try_pass(EAGER), interfere);
            sleep(Duration::from_secs(1)).await;
            assert_eq!(store.stats().unwritten_bytes, 0);
            if step % 3 == 0 {
                assert!(outcome.is_err() && disk.files() == files);
                assert!(subject.batches().await == batches);
            } else {
                assert!(outcome.is_ok());
                assert!(!disk.files().iter().any(|path| path.starts_with("/logs")));
            }
        });
    }
}

#[test]
fn damage_is_reported_and_not_compacted_away() {
    with_log(async |subject| {
        subject.put_bulk(50, 1).await;
        let subject = subject.restart().await;
        let files = subject.disk.files();
        let segment = files
            .iter()
            .find(|path| path.extension() == Some("log".as_ref()));
        subject
            .disk
            .damage(segment.unwrap(), |bytes| bytes[5_000] ^= 1);
        let outcome = subject.try_pass(EAGER).await;
        assert!(matches!(
            outcome,
            Err(CompactError::Read(ReadError::Damaged(_)))
        ));
        assert!(subject.log.damage().is_some() && subject.need(EAGER).is_none());
    });
}
