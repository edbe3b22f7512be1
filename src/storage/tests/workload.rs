//! Random changes and reads, each checked against the model while others are under way.

use std::cell::RefCell;
use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use ringlane_protocol::batch::{BatchBuilder, Compression, Producer};
use ringlane_protocol::{Offset, Timestamp};
use ringlane_runtime::{sleep, spawn, wall_ms};

use super::fixture::*;
use super::model::{Model, Written};
use crate::{CleanerConfig, ReadError, ReadPlan, ReadRequest, RetentionConfig};

/// How much a run writes.
#[derive(Clone, Copy)]
pub struct Shape {
    pub logs: usize,
    pub largest_value: usize,
    pub segment_bytes: u64,
    /// Whether logs are rolled and deleted, and their log start offsets advanced, too.
    pub removes: bool,
    pub compacts: bool,
    /// Whether logs are truncated, also fully.
    pub truncations: bool,
}

/// A log of the running process.
#[derive(Clone)]
pub struct Live {
    pub store: TestStore,
    pub log: TestLog,
    pub model: Rc<RefCell<Model>>,
}

/// Everything that outlasts a crash, and the logs that were open until it.
#[derive(Default)]
pub struct History {
    /// By partition.
    models: RefCell<Vec<Rc<RefCell<Model>>>>,
    live: RefCell<Vec<Live>>,
}

impl History {
    pub fn recovered(&self, stores: &[TestStore]) {
        let mut found = Vec::new();
        for (shard, store) in stores.iter().enumerate() {
            for log in sorted_logs(store) {
                assert_eq!(log.slot() as usize % stores.len(), shard);
                let model = self.models.borrow()[log.key().partition as usize].clone();
                let store = store.clone();
                found.push(Live { store, log, model });
            }
        }
        for (partition, model) in (0..).zip(self.models.borrow().iter()) {
            let mut logs = found.iter().filter(|live| live.log.key() == key(partition));
            let log = logs.next().map(|live| &live.log);
            model.borrow_mut().recovered(log);
            assert!(logs.next().is_none(), "a log was doubled");
        }
        self.live.replace(found);
    }

    /// Whatever counted as flushed at this moment may have been acknowledged and read.
    pub fn crashed(&self) {
        for Live { log, model, .. } in self.live.take() {
            model.borrow_mut().promised.end = log.flushed_offset().0;
        }
    }

    pub fn truncations(&self) -> usize {
        let models = self.models.borrow();
        models
            .iter()
            .map(|model| model.borrow().truncations.len())
            .sum()
    }

    pub async fn check_everything(&self) {
        let live = self.live.borrow().clone();
        for Live { store, log, model } in live {
            let batches = read_all(&store, &log).await.unwrap();
            model.borrow().check_whole(&log, &batches);
            let sizes = log.segments().into_iter().map(|it| it.bytes);
            assert_eq!(log.size_bytes(), sizes.sum::<u64>());
        }
    }

    /// Whatever passes were cut short, compaction must still arrive at exactly the latest values.
    pub async fn check_compaction_finishes(&self) {
        let live = self.live.borrow().clone();
        for Live { store, log, model } in live {
            compact_fully(&store, &log, EAGER, 1 << 20).await;
            let batches = read_all(&store, &log).await.unwrap();
            let (model, range) = (
                model.borrow(),
                log.log_start_offset().0..log.log_end_offset().0,
            );
            let mut read = model.check_read(&log, range.clone(), &batches);
            read.retain(|&at| range.contains(&at) && !model.records[at as usize].is_excused);
            assert_eq!(read, model.required(&log, range));
        }
    }

    pub async fn step(&self, stores: &[TestStore], shape: Shape) {
        let mut open = self.live.borrow().clone();
        open.retain(|live| !live.model.borrow().is_deleted);
        if open.is_empty() || (open.len() < shape.logs && fastrand::u8(..8) == 0) {
            return self.create(stores, shape);
        }
        let live = fastrand::choice(open).unwrap();
        match fastrand::u8(..100) {
            0..50 if live.model.borrow().is_truncating => sleep(Duration::from_micros(500)).await,
            0..50 => live.append(shape).await,
            50..62 => spawn(live.read()),
            62..68 => spawn(live.look_up()),
            68..71 if shape.removes => live.store.roll(&live.log),
            71..75 if shape.compacts && fastrand::u8(..4) > 0 => {}
            71..73 if shape.removes => live.advance_log_start_offset(),
            73..75 if shape.removes => live.apply_retention(),
            75 if shape.removes => live.delete(),
            76..80 => live.store.until_durable().await,
            // Long enough for the journal to be sealed.
            80 => sleep(Duration::from_millis(150)).await,
            81..85 if shape.compacts => spawn(live.compact()),
            85 if shape.compacts => live.compact().await,
            86..91 if shape.truncations && live.model.borrow().is_truncating => {}
            86..91 if shape.truncations && live.model.borrow().before_truncation.is_some() => {}
            86..90 if shape.truncations => {
                live.model.borrow_mut().is_truncating = true;
                spawn(live.truncate());
            }
            90 if shape.truncations => live.truncate_fully(),
            _ => sleep(Duration::from_micros(fastrand::u64(..1500))).await,
        }
    }

    fn create(&self, stores: &[TestStore], shape: Shape) {
        let slot = fastrand::u32(..12);
        let store = stores[slot as usize % stores.len()].clone();
        let log = store.create(key(self.models.borrow().len() as i32), slot);
        let model = Rc::new(RefCell::new(Model {
            is_compacted: shape.compacts,
            ..Model::default()
        }));
        self.models.borrow_mut().push(model.clone());
        let live = Live { store, log, model };
        live.when_settled(|model| model.promised.exists = true);
        self.live.borrow_mut().push(live);
    }
}

impl Live {
    fn when_settled(&self, promise: impl FnOnce(&mut Model) + 'static) {
        let Self { store, model, .. } = self.clone();
        spawn(async move {
            store.until_durable().await;
            promise(&mut model.borrow_mut());
        });
    }

    async fn append(&self, shape: Shape) {
        self.store.until_room().await;
        let model = &mut *self.model.borrow_mut();
        let largest = shape.largest_value >> [0, 2, 5, 8][fastrand::usize(..4)];
        let is_compressed = shape.compacts && fastrand::u8(..4) == 0;
        let codec = fastrand::choice(Compression::ALL).filter(|_| is_compressed);
        let mut builder = BatchBuilder::new(codec.unwrap_or_default());
        for _ in 0..fastrand::u8(1..4) {
            let written = Written {
                timestamp: wall_ms() + fastrand::i64(-200..200),
                key: fastrand::u8(..12),
                value: (fastrand::u8(..6) > 0).then(|| noise(fastrand::usize(..=largest))),
                is_excused: false,
            };
            builder.push(written.timestamp, Some(&[written.key]), written.value, &[]);
            model.records.push(written);
        }
        let rule = roll_at(shape.segment_bytes);
        let producer = [Producer::NONE, IDEMPOTENT][fastrand::usize(..2)];
        let batch = append_built(&self.store, &self.log, &mut builder, producer, rule);
        model.batches.push(batch);
    }

    fn advance_log_start_offset(&self) {
        let (start, end) = (self.log.log_start_offset().0, self.log.flushed_offset().0);
        self.store
            .advance_log_start_offset(&self.log, Offset(fastrand::i64(start..=end)));
        self.start_moved();
    }

    fn apply_retention(&self) {
        let rule = RetentionConfig {
            retention_ms: fastrand::bool().then(|| fastrand::i64(0..1_000)),
            retention_bytes: fastrand::bool().then(|| fastrand::u64(..100_000)),
            segment_ms: fastrand::i64(1..1_000),
        };
        let high_watermark = self.some_end();
        self.store.apply_retention(
            &self.log,
            rule,
            Offset(high_watermark),
            Some(Timestamp(wall_ms())),
        );
        assert!(self.log.log_start_offset().0 <= high_watermark);
        self.start_moved();
    }

    async fn compact(self) {
        let rule = CleanerConfig {
            segment_bytes: fastrand::u64(..100_000),
            delete_retention_ms: [0, 100][fastrand::usize(..2)],
            max_lag_ms: [10, i64::MAX][fastrand::usize(..2)],
            ..EAGER
        };
        // The smaller holds fewer keys than there are.
        let memory_bytes = [0, 1 << 20][fastrand::usize(..2)];
        let (end, stable) = (self.some_end(), self.model.borrow().stable);
        self.model.borrow_mut().stable = stable.max(end);
        let pass = self
            .store
            .compact(&self.log, rule, Offset(end), memory_bytes);
        pass.await.unwrap();
    }

    async fn truncate(self) {
        let Self { store, log, model } = &self;
        let reach = [3, 10, 40, i64::MAX][fastrand::usize(..4)];
        let lowest = (log.log_end_offset().0 - reach)
            .max(log.log_start_offset().0 - 3)
            .max(0);
        let asked = fastrand::i64(lowest..=log.log_end_offset().0 + 1);
        let mut end = log.log_end_offset().0;
        let mut truncation = pin!(store.truncate(log, Offset(asked)));
        // The model follows at the very moment of the truncation, as other tasks compare with it.
        let outcome = poll_fn(|context| {
            let (last_truncation, flushed) = (log.last_truncation(), log.flushed_offset().0);
            let outcome = truncation.as_mut().poll(context);
            if log.last_truncation() != last_truncation {
                end = log.log_end_offset().0;
                model.borrow_mut().truncate(asked, end, flushed);
            }
            outcome
        });
        let outcome = outcome.await;
        let model = &mut *model.borrow_mut();
        (model.is_truncating, model.before_truncation) = (false, None);
        if !model.is_deleted {
            outcome.unwrap();
            assert!(end <= asked);
            assert_eq!((log.log_end_offset().0, log.flushed_offset().0), (end, end));
            assert_eq!(log.log_start_offset().0, model.start);
        }
    }

    fn truncate_fully(&self) {
        let start = fastrand::i64(0..self.log.log_end_offset().0 + 20);
        let flushed = self.log.flushed_offset().0;
        self.store
            .truncate_fully_and_start_at(&self.log, Offset(start));
        self.model.borrow_mut().truncate_fully(start, flushed);
        self.when_settled(|model| model.before_truncation = None);
    }

    fn start_moved(&self) {
        let start = self.log.log_start_offset().0;
        self.model.borrow_mut().start = start;
        let truncations = self.model.borrow().truncations.len();
        self.when_settled(move |model| {
            if model.truncations.len() == truncations {
                model.promised.start = model.promised.start.max(start);
            }
        });
    }

    fn delete(&self) {
        self.store.delete(&self.log);
        self.model.borrow_mut().is_deleted = true;
        self.when_settled(|model| model.promised.is_deleted = true);
    }

    /// The end of a flushed batch, or the log's start.
    fn some_end(&self) -> i64 {
        let model = self.model.borrow();
        let ends = model.batches.iter().map(|batch| batch.header.next_offset());
        let end = fastrand::choice(ends).filter(|_| fastrand::bool());
        end.unwrap_or(i64::MAX)
            .clamp(self.log.log_start_offset().0, self.log.flushed_offset().0)
    }

    async fn read(self) {
        // Followers read what is not yet flushed.
        let end_offset = [self.some_end(), self.log.log_end_offset().0][fastrand::usize(..2)];
        let truncations = self.model.borrow().truncations.len();
        let is_truncated = || {
            self.model
                .borrow()
                .is_truncated_below(end_offset, truncations)
        };
        let mut request = ReadRequest {
            offset: Offset(fastrand::i64(self.log.log_start_offset().0..=end_offset)),
            end_offset: Offset(end_offset),
            max_bytes: [0, 100, 5_000, 70_000, usize::MAX][fastrand::usize(..5)],
            min_one_batch: fastrand::u8(..4) > 0,
            include_empty_batches: fastrand::u8(..4) == 0,
        };
        for _ in 0..3 {
            if request.offset < self.log.log_start_offset()
                || request.offset >= Offset(end_offset)
                || is_truncated()
            {
                return;
            }
            let slice = match self.log.plan_read(request) {
                ReadPlan::Cached(slice) => slice,
                ReadPlan::OnDisk { .. } => match self.store.read(&self.log, request).await {
                    Err(ReadError::Gone) => {
                        let is_before_start = request.offset < self.log.log_start_offset();
                        return assert!(
                            is_before_start || is_truncated() || self.model.borrow().is_deleted
                        );
                    }
                    slice => slice.unwrap(),
                },
            };
            let batches: Vec<_> = slice.batches().collect();
            let sizes: Vec<_> = batches.iter().map(|batch| batch.header.size).collect();
            assert_eq!(slice.bytes, sizes.iter().sum::<usize>());
            assert_eq!(slice.first_batch_bytes, *sizes.first().unwrap_or(&0));
            assert!(
                slice.bytes <= request.max_bytes || (request.min_one_batch && sizes.len() == 1)
            );
            let Some(last) = batches.last() else {
                return assert!(!request.min_one_batch && slice.next_offset == request.offset);
            };
            assert_eq!(slice.next_offset, Offset(last.header.next_offset()));
            assert!(batches[0].header.next_offset() > request.offset.0);
            assert!(
                !request.include_empty_batches || batches[0].header.base_offset <= request.offset.0
            );
            assert!(last.header.base_offset < end_offset);
            let range = request.offset.0..slice.next_offset.0.min(end_offset);
            self.model.borrow().check_read(&self.log, range, &batches);
            request.offset = slice.next_offset;
        }
    }

    async fn look_up(self) {
        let Self { store, log, model } = &self;
        let range = log.log_start_offset().0..self.some_end();
        if range.is_empty() {
            return;
        }
        let near = model.borrow().records[fastrand::i64(range.clone()) as usize].timestamp;
        let (timestamp, wants_latest) = (near + fastrand::i64(-1..=1), fastrand::u8(..3) == 0);
        let truncations = model.borrow().truncations.len();
        let found = match wants_latest {
            true => store.offset_of_max_timestamp(log, Offset(range.end)).await,
            false => {
                store
                    .offset_for_timestamp(log, Timestamp(timestamp), Offset(range.end))
                    .await
            }
        };
        let model = model.borrow();
        if model.is_deleted || model.is_truncated_below(range.end, truncations) {
            return;
        }
        let found = found.unwrap();
        if wants_latest {
            let latest = found.map_or(0, |found| found.timestamp.0);
            model.check_lookup(log, range.clone(), latest, found);
            model.check_lookup(log, range, latest + 1, None);
        } else {
            model.check_lookup(log, range, timestamp, found);
        }
    }
}
