//! Small stores, and batches to put in them.

use std::rc::Rc;

use uuid::Uuid;

use crate::protocol::batch::{Batch, BatchBuilder, BatchHeader, Compression, Producer};
use crate::runtime::{BLOCK, Disk, wall_ms};
use crate::storage::*;

/// Small enough that a few hundred kilobytes reach every limit.
pub const TINY: Limits = Limits {
    cache_bytes: 128 << 10,
    journal: Geometry {
        file_bytes: 8 * BLOCK as u64,
        max_files: 4,
    },
    open_files: 4,
    bulk_bytes: 16 << 10,
};

pub const NEVER_ROLL: RollRule = RollRule {
    segment_bytes: 1 << 30,
    segment_ms: i64::MAX,
};

/// Depends on every batch that was ever appended, and on their order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Digest(u64);

impl Derived for Digest {
    fn apply(&mut self, header: &BatchHeader, _: i64) {
        self.0 = self.0.wrapping_mul(31).wrapping_add(header.crc.into());
    }

    fn encode(&self) -> Vec<u8> {
        self.0.to_le_bytes().to_vec()
    }

    fn decode(bytes: &[u8]) -> Result<Self, String> {
        Ok(Self(u64::from_le_bytes(bytes.try_into().unwrap())))
    }
}

pub type TestStore = Rc<Store<Digest>>;
pub type TestLog = Rc<Log<Digest>>;

/// Starts as the broker does, with every shard on this thread.
pub async fn open_shards(
    disk: Rc<dyn Disk>,
    directory: &DataDir,
    shards: u32,
    limits: Limits,
) -> Result<Vec<TestStore>, OpenError> {
    let manifest = match directory.read_manifest(&*disk).await? {
        Some(manifest) => manifest,
        None => {
            let manifest = Manifest::new("cluster".into(), 1);
            directory.write_manifest(&*disk, &manifest).await?;
            manifest
        }
    };
    let manifest = directory
        .arrange_shards::<Digest>(&disk, manifest, shards, limits)
        .await?;
    let claims = SpaceClaims::default();
    let open = async |shard| {
        let place = directory.store(&manifest, shard);
        Store::open(disk.clone(), &place, limits, claims.clone()).await
    };
    futures::future::try_join_all((0..shards).map(open)).await
}

pub fn key(partition: i32) -> LogKey {
    LogKey {
        topic_id: Uuid::from_u128(7),
        partition,
    }
}

/// Appends one record with a random value of `bytes`.
pub fn append_bytes(store: &TestStore, log: &TestLog, bytes: usize, rule: RollRule) -> Batch {
    let mut value = vec![0; bytes];
    fastrand::fill(&mut value);
    let mut builder = BatchBuilder::new(Compression::None);
    builder.push(wall_ms(), None, Some(&value), &[]);
    let mut batch = Batch::parse(&builder.finish(Producer::NONE)).unwrap();
    batch.header.base_offset = log.end_offset();
    store.append(log, &batch, rule, wall_ms());
    batch
}

pub async fn read_all(store: &TestStore, log: &TestLog) -> Result<Vec<Batch>, ReadError> {
    let mut batches = Vec::new();
    let keep = |batch: &Batch, _| {
        batches.push(batch.clone());
        None::<()>
    };
    store.scan(log, 0, log.flushed_offset(), keep).await?;
    Ok(batches)
}
