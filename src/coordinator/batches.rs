//! Packs the records of one call or tick into batches of bounded size, so that they take effect atomically.
//!
//! Nearly every write fits one batch. A larger one is cut into pieces, and written in three parts:
//!
//! 1. Each piece as the value of a staging record, the first piece last.
//! 2. The pieces themselves.
//! 3. Tombstones for the staging records, in one batch.
//!
//! A crash or a failover can leave any prefix of that. If the first piece was staged, the next load
//! writes parts 2 and 3 again. If not, it only clears the staging records. These have keys of their
//! own, so an abandoned write never makes compaction drop an earlier value
//! (test: `a_large_step_cut_at_any_batch_takes_effect_wholly_or_not_at_all`).

use std::collections::BTreeMap;

use bytes::Bytes;
use ringlane_protocol::Timestamp;
use ringlane_protocol::batch::{Batch, BatchBuilder, BatchError, Compression, Producer};

use super::StoredRecord;

/// Under Kafka's default `max.message.bytes`, with room to wrap a piece. A larger record gets its own batch.
const BATCH_BYTES: usize = 1_000_000;
/// The first byte of a staging record's key. The piece's number follows.
const STAGING: u8 = 0;

fn staging_key(number: u32) -> [u8; 5] {
    let [a, b, c, d] = number.to_be_bytes();
    [STAGING, a, b, c, d]
}

fn batch_of<K: AsRef<[u8]>, V: AsRef<[u8]>>(
    records: impl IntoIterator<Item = (K, Option<V>)>,
    now_ms: Timestamp,
) -> Bytes {
    let mut builder = BatchBuilder::new(Compression::None);
    for (key, value) in records {
        builder.push(
            now_ms.0,
            Some(key.as_ref()),
            value.as_ref().map(V::as_ref),
            &[],
        );
    }
    builder.finish(Producer::NONE)
}

fn clearing(numbers: impl Iterator<Item = u32>, now_ms: Timestamp) -> Bytes {
    let tombstone = |number| (staging_key(number), None::<Bytes>);
    batch_of(numbers.map(tombstone), now_ms)
}

fn parsed(bytes: &Bytes) -> Batch {
    Batch::parse(bytes).expect("the builder makes whole batches")
}

/// The batches to append, in this order and with no other between them.
pub fn pack(records: Vec<StoredRecord>, now_ms: Timestamp) -> Vec<Batch> {
    /// More than a record's lengths and deltas take.
    const FRAMING_BYTES: usize = 20;
    let size = |record: &StoredRecord| {
        FRAMING_BYTES + record.key.len() + record.value.as_ref().map_or(0, Vec::len)
    };
    if records.is_empty() {
        return Vec::new();
    }
    if records.len() == 1 || records.iter().map(size).sum::<usize>() <= BATCH_BYTES {
        let records = records.iter().map(|it| (&it.key, it.value.as_ref()));
        return vec![parsed(&batch_of(records, now_ms))];
    }

    // Pieces are written twice, and their keys repeat the group's id, so compression pays.
    let (mut builder, mut pieces) = (BatchBuilder::new(Compression::Lz4), Vec::new());
    for record in records {
        if !builder.is_empty() && builder.size() + size(&record) > BATCH_BYTES {
            pieces.push(builder.finish(Producer::NONE));
        }
        builder.push(now_ms.0, Some(&record.key), record.value.as_deref(), &[]);
    }
    pieces.push(builder.finish(Producer::NONE));

    let numbers = 0..pieces.len() as u32;
    let stage = |(number, piece)| parsed(&batch_of([(staging_key(number), Some(piece))], now_ms));
    let mut batches: Vec<Batch> = numbers.clone().zip(&pieces).rev().map(stage).collect();
    batches.extend(pieces.iter().map(parsed));
    batches.push(parsed(&clearing(numbers, now_ms)));
    batches
}

/// Reads back what [`pack`] wrote.
#[derive(Default)]
pub struct Unpacker {
    staged: BTreeMap<u32, Bytes>,
}

impl Unpacker {
    /// Gives `apply` the key and value of each of the coordinator's own records.
    pub fn unpack<E: From<BatchError>>(
        &mut self,
        batch: &Batch,
        mut apply: impl FnMut(&[u8], Option<&[u8]>) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut records = batch.records()?;
        while let Some(record) = records.next_record()? {
            match record.key.unwrap_or_default() {
                &[STAGING, a, b, c, d] => {
                    let number = u32::from_be_bytes([a, b, c, d]);
                    match record.value {
                        Some(piece) => self.staged.insert(number, Bytes::copy_from_slice(piece)),
                        None => self.staged.remove(&number),
                    };
                }
                key => apply(key, record.value)?,
            }
        }
        Ok(())
    }

    /// Call at the log's end. Returns the batches that finish or abandon an interrupted write. The caller
    /// must unpack them too, and append them before any other.
    pub fn remainder(&self, now_ms: Timestamp) -> Result<Vec<Batch>, BatchError> {
        let mut batches = Vec::new();
        if self.staged.contains_key(&0) {
            for piece in self.staged.values() {
                batches.push(Batch::parse(piece)?);
            }
        }
        if !self.staged.is_empty() {
            batches.push(parsed(&clearing(self.staged.keys().copied(), now_ms)));
        }
        Ok(batches)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type State = BTreeMap<Vec<u8>, Vec<u8>>;

    /// Random values, which do not compress. Every third record is a tombstone.
    fn step(seed: u64, count: u8, value_bytes: usize) -> Vec<StoredRecord> {
        let mut random = fastrand::Rng::with_seed(seed);
        let record = |number: u8| {
            let mut value = vec![0; value_bytes];
            random.fill(&mut value);
            StoredRecord {
                key: vec![1, number],
                value: (u64::from(number) % 3 != seed % 3).then_some(value),
            }
        };
        (0..count).map(record).collect()
    }

    fn set(state: &mut State, key: &[u8], value: Option<&[u8]>) {
        match value {
            Some(value) => state.insert(key.into(), value.into()),
            None => state.remove(key),
        };
    }

    fn after(steps: &[&[StoredRecord]]) -> State {
        let mut state = State::new();
        for record in steps.iter().copied().flatten() {
            set(&mut state, &record.key, record.value.as_deref());
        }
        state
    }

    fn load(log: &mut Vec<Batch>) -> State {
        let (mut unpacker, mut state) = (Unpacker::default(), State::new());
        let mut read = |unpacker: &mut Unpacker, batches: &[Batch]| {
            for batch in batches {
                let apply = |key: &[u8], value: Option<&[u8]>| {
                    set(&mut state, key, value);
                    Ok::<_, BatchError>(())
                };
                unpacker.unpack(batch, apply).unwrap();
            }
        };
        read(&mut unpacker, log);
        let remainder = unpacker.remainder(Timestamp::ZERO).unwrap();
        read(&mut unpacker, &remainder);
        assert!(unpacker.staged.is_empty());
        log.extend(remainder);
        state
    }

    fn compacted(log: &[Batch]) -> Vec<Batch> {
        let mut latest = State::new();
        for batch in log {
            let mut records = batch.records().unwrap();
            while let Some(record) = records.next_record().unwrap() {
                set(&mut latest, record.key.unwrap(), record.value);
            }
        }
        let records = latest.iter().map(|(key, value)| (key, Some(value)));
        vec![parsed(&batch_of(records, Timestamp::ZERO))]
    }

    #[test]
    fn a_small_step_or_a_lone_record_is_one_batch() {
        assert_eq!(pack(Vec::new(), Timestamp::ZERO).len(), 0);
        assert_eq!(pack(step(1, 200, 1000), Timestamp::ZERO).len(), 1);
        assert_eq!(pack(step(1, 1, 2 << 20), Timestamp::ZERO).len(), 1);
    }

    #[test]
    fn a_large_step_cut_at_any_batch_takes_effect_wholly_or_not_at_all() {
        let (earlier, large, later) = (step(0, 60, 10), step(1, 60, 80_000), step(2, 20, 80_000));
        let batches = pack(large.clone(), Timestamp::ZERO);
        assert!(batches.iter().all(|batch| batch.header.size < 1 << 20));
        let pieces = batches.len() / 2;
        assert!(pieces > 2);

        for kept in 0..=batches.len() {
            let survivor: &[_] = if kept >= pieces { &large } else { &[] };
            let cut = [&pack(earlier.clone(), Timestamp::ZERO), &batches[..kept]].concat();
            for mut log in [compacted(&cut), cut] {
                assert!(load(&mut log) == after(&[&earlier, survivor]), "{kept}");
                // Nothing of the cut step comes back with the next, which has fewer pieces.
                log.extend(pack(later.clone(), Timestamp::ZERO));
                log.pop();
                assert!(load(&mut log) == after(&[&earlier, survivor, &later]));
            }
        }
    }
}
