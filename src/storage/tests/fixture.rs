//! Small stores, and batches to put in them.

use std::ops::Range;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::LazyLock;
use std::time::Duration;

use bytes::Buf;
use ringlane_protocol::batch::{Batch, BatchBuilder, BatchHeader, Compression, Producer};
use ringlane_protocol::{NodeId, Offset, Timestamp, TopicIdPartition};
use ringlane_runtime::sim::{self, SimDisk};
use ringlane_runtime::{BLOCK, Disk, sleep, wall_ms};
use uuid::Uuid;

use crate::*;

/// Small enough that a few hundred kilobytes reach every limit.
pub const TINY: Limits = Limits {
    cache_bytes: 128 << 10,
    journal: JournalSize {
        file_bytes: 8 * BLOCK as u64,
        max_files: 4,
    },
    open_files: 4,
    bulk_bytes: 16 << 10,
};

pub const NEVER_ROLL: RollConfig = RollConfig {
    segment_bytes: 1 << 30,
    segment_ms: i64::MAX,
};

/// Everything is due at once, and nothing is merged.
pub const EAGER: CleanerConfig = CleanerConfig {
    segment_bytes: 0,
    merge_within_ms: i64::MAX,
    delete_retention_ms: 0,
    tombstones_below: Offset::MAX,
    min_lag_ms: 0,
    max_lag_ms: i64::MAX,
    min_dirty_ratio: 0.0,
    trusts_clock: true,
    clock_error_ms: 0,
};

pub const IDEMPOTENT: Producer = Producer {
    id: 1,
    epoch: 0,
    base_sequence: 0,
    transactional: false,
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Digest {
    /// Depends on every batch that was ever appended and every truncation, and on their order.
    hash: u64,
    /// Where the last batch of [`IDEMPOTENT`] ends.
    producer_end: i64,
}

impl ProducerTracker for Digest {
    fn apply(&mut self, header: &BatchHeader, _: Timestamp) {
        self.hash = self.hash.wrapping_mul(31).wrapping_add(header.crc.into());
        if header.producer_id == IDEMPOTENT.id {
            self.producer_end = header.next_offset();
        }
    }

    fn truncate(&mut self, end_offset: Offset) {
        self.hash = self.hash.wrapping_mul(37).wrapping_add(end_offset.0 as u64);
    }

    fn encode(&self, _: ringlane_schema::ClusterVersion) -> Vec<u8> {
        [self.hash.to_be_bytes(), self.producer_end.to_be_bytes()].concat()
    }

    fn decode(mut bytes: &[u8]) -> Result<Self, String> {
        Ok(Self {
            hash: bytes.get_u64(),
            producer_end: bytes.get_i64(),
        })
    }

    fn needs_batch(&self, header: &BatchHeader) -> bool {
        header.producer_id == IDEMPOTENT.id && header.next_offset() == self.producer_end
    }
}

pub type TestStore = Rc<Store<Digest>>;
pub type TestLog = Rc<Log<Digest>>;

pub async fn open_shards(
    disk: Rc<dyn Disk>,
    directory: &DataDir,
    shards: u32,
    limits: Limits,
) -> Result<Vec<TestStore>, OpenError> {
    open_shards_of(disk, directory, shards, limits).await
}

/// Starts as the broker does, with every shard on this thread.
pub async fn open_shards_of<S: ProducerTracker>(
    disk: Rc<dyn Disk>,
    directory: &DataDir,
    shards: u32,
    limits: Limits,
) -> Result<Vec<Rc<Store<S>>>, OpenError> {
    let manifest = match directory.read_manifest(&*disk).await? {
        Some(manifest) => manifest,
        None => {
            let manifest = Manifest::new("cluster".into(), NodeId(1));
            directory.write_manifest(&*disk, &manifest).await?;
            manifest
        }
    };
    let manifest = directory
        .arrange_shards::<S>(&disk, manifest, shards, limits)
        .await?;
    let claims = SpaceClaims::default();
    let open = async |shard| {
        let location = directory.store(&manifest, shard);
        Store::open(disk.clone(), &location, limits, claims.clone()).await
    };
    futures::future::try_join_all((0..shards).map(open)).await
}

pub fn root() -> DataDir {
    DataDir("/".into())
}

pub async fn open_one(disk: &SimDisk, limits: Limits) -> Result<TestStore, OpenError> {
    let mut stores = open_shards(Rc::new(disk.clone()), &root(), 1, limits).await?;
    Ok(stores.remove(0))
}

/// Runs `main` on a store of one shard, in a process that ends in a power cut.
pub async fn one_life<T: 'static>(
    disk: &SimDisk,
    limits: Limits,
    main: impl AsyncFnOnce(TestStore) -> T + 'static,
) -> T {
    let own = disk.clone();
    let life = async move { main(open_one(&own, limits).await.unwrap()).await };
    let output = sim::run_process(life).await;
    disk.power_cut();
    output
}

/// Ends a process by a power cut or by kill -9, at a moment within `latest_us`.
pub async fn crash_within(latest_us: u64, process: sim::Process, disk: &SimDisk) {
    sleep(Duration::from_micros(fastrand::u64(..latest_us))).await;
    sim::kill(process);
    match fastrand::u8(..3) {
        0 => disk.process_killed(),
        _ => disk.power_cut(),
    }
}

/// `SEEDS=100..9000` runs others than the usual ones, and `SEED_OFFSET` as many from there on.
pub fn seeds(usual: Range<u64>) -> impl Iterator<Item = u64> {
    let offset = std::env::var("SEED_OFFSET").map_or(0, |text| text.parse().unwrap());
    let range = std::env::var("SEEDS").map_or(usual, |range| {
        let (from, to) = range.split_once("..").expect("SEEDS is FROM..TO");
        from.parse().unwrap()..to.parse().unwrap()
    });
    range.map(move |seed| seed.wrapping_add(offset))
}

/// The same seeds, and then more until they have met enough of what the test is about. Any fixed number of them
/// falls short now and then. Three times as many do so only if the test has lost its aim.
pub fn seeds_until(usual: Range<u64>, is_enough: impl Fn() -> bool) -> impl Iterator<Item = u64> {
    let chosen: Vec<u64> = seeds(usual).collect();
    let (first, count) = (chosen[0], chosen.len() as u64);
    let more = (count..3 * count).map(move |step| first.wrapping_add(step));
    chosen
        .into_iter()
        .chain(more.take_while(move |_| !is_enough()))
}

pub fn files_of(disk: &SimDisk, extension: &str) -> Vec<PathBuf> {
    let mut files = disk.files();
    files.retain(|path| path.extension() == Some(extension.as_ref()));
    files
}

/// Flips a bit, cuts the file short, or puts one of its blocks in the place of another.
pub fn spoil(bytes: &mut Vec<u8>) {
    let some_block = |bytes: &[u8]| fastrand::usize(..bytes.len() / BLOCK) * BLOCK;
    match fastrand::u8(..4) {
        _ if bytes.len() < BLOCK => {}
        0 => bytes.truncate(fastrand::usize(..bytes.len())),
        1 => {
            let (from, to) = (some_block(bytes), some_block(bytes));
            bytes.copy_within(from..from + BLOCK, to);
        }
        // The start of a block is never padding.
        _ => {
            let at = some_block(bytes) + fastrand::usize(..60);
            bytes[at] ^= 1 << fastrand::u8(..8);
        }
    }
}

pub fn sorted_logs(store: &TestStore) -> Vec<TestLog> {
    let mut logs = store.logs();
    logs.sort_by_key(|log| log.key());
    logs
}

pub fn roll_at(segment_bytes: u64) -> RollConfig {
    RollConfig {
        segment_bytes,
        ..NEVER_ROLL
    }
}

/// Bytes that do not compress, up to a megabyte. They are cut from a pool, which is quick.
pub fn noise(bytes: usize) -> &'static [u8] {
    static POOL: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut pool = vec![0; 2 << 20];
        fastrand::Rng::with_seed(0).fill(&mut pool);
        pool
    });
    &POOL[fastrand::usize(..1 << 20)..][..bytes]
}

/// Appends what `builder` holds.
pub fn append_built(
    store: &TestStore,
    log: &TestLog,
    builder: &mut BatchBuilder,
    producer: Producer,
    rule: RollConfig,
) -> Batch {
    let mut batch = Batch::parse(&builder.finish(producer)).unwrap();
    batch.header.base_offset = log.log_end_offset().0;
    let epoch = log
        .epoch_at(log.log_end_offset())
        .map(|epoch| epoch.0)
        .unwrap_or(0);
    batch.header.leader_epoch = epoch + i32::from(fastrand::u8(..32) == 0);
    store.append(log, &batch, rule, Some(Timestamp(wall_ms())));
    batch
}

pub fn key(partition: i32) -> TopicIdPartition {
    TopicIdPartition {
        topic_id: Uuid::from_u128(7),
        partition,
    }
}

/// Appends one record with a random value of `bytes`.
pub fn append_bytes(store: &TestStore, log: &TestLog, bytes: usize, rule: RollConfig) -> Batch {
    let mut builder = BatchBuilder::new(Compression::None);
    builder.push(wall_ms(), None, Some(noise(bytes)), &[]);
    append_built(store, log, &mut builder, Producer::NONE, rule)
}

pub async fn read_all<S: ProducerTracker>(
    store: &Store<S>,
    log: &Log<S>,
) -> Result<Vec<Batch>, ReadError> {
    let mut batches = Vec::new();
    let keep = |batch: &Batch, _| {
        batches.push(batch.clone());
        None::<()>
    };
    store
        .scan(log, Offset::ZERO, log.flushed_offset(), keep)
        .await?;
    Ok(batches)
}

/// Seals the log and compacts it until nothing more is due. Returns the number of passes.
pub async fn compact_fully<S: ProducerTracker>(
    store: &Store<S>,
    log: &Rc<Log<S>>,
    rule: CleanerConfig,
    memory_bytes: usize,
) -> u32 {
    store.roll(log);
    store.until_durable().await;
    let mut passes = 0;
    while log
        .compaction_priority(rule, Offset::MAX, Timestamp(wall_ms()))
        .is_some()
    {
        store
            .compact(log, rule, Offset::MAX, memory_bytes)
            .await
            .unwrap();
        passes += 1;
        assert!(passes < 1_000, "compaction makes no progress");
    }
    store.until_durable().await;
    passes
}
