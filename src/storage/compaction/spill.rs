//! Finds the superseded records of a log that has more keys than the offset map holds.
//!
//! Every record's digest and offset are sorted on disk, which brings each key's records together. The offsets of all
//! but a key's last record are then sorted again, into the order in which the pass meets them. The result lists what
//! to remove, not what to keep, so a record that is missing from it stays.

use std::ops::Range;

use bytes::{Buf, BufMut};
use ringlane_protocol::{Offset, varint};

use crate::compaction::keys::{Digest, KeyedRecords};
use crate::compaction::scratch::{Item, RunReader, RunWriter, ScratchError, ScratchFile};
use crate::compaction::sort::{Runs, buffer_len, sort};
use crate::compaction::superseded::Tombstones;
use crate::compaction::{CleanerPass, CompactError};
use crate::log::producer_tracker::ProducerTracker;

const MOST_VARINT_BYTES: usize = 10;

impl Item for Offset {
    const MOST_BYTES: usize = MOST_VARINT_BYTES;

    fn encode(self, previous: Self, out: &mut Vec<u8>) {
        varint::write(out, (self - previous) as u64);
    }

    fn decode(previous: Self, bytes: &mut &[u8]) -> Option<Self> {
        let delta = varint::read::<63>(|| bytes.try_get_u8().ok())?;
        Some(previous + delta as i64)
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct KeyAt {
    /// Two words compare faster than the four of a [`Digest`].
    key: (u64, u64),
    offset: Offset,
}

impl Item for KeyAt {
    const MOST_BYTES: usize = size_of::<Digest>() + MOST_VARINT_BYTES;

    fn encode(self, previous: Self, out: &mut Vec<u8>) {
        out.put_u64_le(self.key.0);
        out.put_u64_le(self.key.1);
        varint::write(out, varint::zigzag(self.offset - previous.offset));
    }

    fn decode(previous: Self, bytes: &mut &[u8]) -> Option<Self> {
        let key = (bytes.try_get_u64_le().ok()?, bytes.try_get_u64_le().ok()?);
        let delta = varint::read::<64>(|| bytes.try_get_u8().ok())?;
        let offset = previous.offset + varint::unzigzag(delta);
        Some(Self { key, offset })
    }
}

impl KeyAt {
    fn new(digest: Digest, offset: Offset) -> Self {
        let [a, b, c, d] = digest.map(u64::from);
        let key = (a << 32 | b, c << 32 | d);
        Self { key, offset }
    }
}

/// The offsets of the superseded records, read in ascending order.
pub(super) struct SupersededOffsets<'a, S> {
    reader: RunReader<'a, S, Offset>,
    next: Option<Offset>,
}

impl<S> Clone for SupersededOffsets<'_, S> {
    fn clone(&self) -> Self {
        Self {
            reader: self.reader.clone(),
            next: self.next,
        }
    }
}

impl<'a, S: ProducerTracker> SupersededOffsets<'a, S> {
    /// Covers the log from its start up to the end of `dirty`. Returns also where the tombstones in `dirty` are.
    pub async fn find(
        pass: &'a CleanerPass<'a, S>,
        dirty: Range<Offset>,
    ) -> Result<(Self, Tombstones), CompactError> {
        let mut keys = Runs::new(ScratchFile::create(pass).await?, pass.io_bytes);
        let mut superseded = Runs::new(ScratchFile::create(pass).await?, pass.io_bytes);
        let tombstones = spill_keys(pass, dirty, &mut keys, &mut superseded).await?;

        // An offset takes a third of the memory of a key, and far less of the disk.
        let buffer_bytes = pass.table_bytes / 4;
        let mut keys = keys.merge::<KeyAt>(pass.table_bytes - buffer_bytes).await?;
        let mut buffer = Vec::with_capacity(buffer_len::<Offset>(buffer_bytes));
        let mut previous: Option<KeyAt> = None;
        while let Some(record) = keys.next().await? {
            if let Some(older) = previous.replace(record).filter(|it| it.key == record.key) {
                assert!(
                    older.offset < record.offset,
                    "only a later record supersedes"
                );
                buffer.push(older.offset);
            }
            if buffer.len() == buffer.capacity() {
                pass.check_log()?;
                superseded.add(&mut buffer).await?;
            }
        }
        superseded.add(&mut buffer).await?;
        drop((keys, buffer));

        let mut reader = superseded.merge_into_one(pass.table_bytes).await?;
        let next = reader.next().await?;
        Ok((Self { reader, next }, tombstones))
    }

    /// No earlier offset can be asked for afterwards.
    pub async fn contains(&mut self, offset: Offset) -> Result<bool, ScratchError> {
        while self.next.is_some_and(|next| next < offset) {
            self.next = self.reader.next().await?;
        }
        Ok(self.next == Some(offset))
    }
}

/// Writes each record with a key either to `keys`, or to `superseded` if its key recurs while it is in memory.
async fn spill_keys<'a, S: ProducerTracker>(
    pass: &'a CleanerPass<'a, S>,
    dirty: Range<Offset>,
    keys: &mut Runs<'a, S>,
    superseded: &mut Runs<'a, S>,
) -> Result<Tombstones, CompactError> {
    let mut records = KeyedRecords::new(pass, pass.log.log_start_offset()..dirty.end);
    let mut buffer = Vec::with_capacity(buffer_len::<KeyAt>(pass.table_bytes));
    let (mut tombstones, mut repeated) = (Tombstones::default(), superseded.start_run());
    while let Some((record, digest)) = records.next().await? {
        if record.offset >= dirty.start {
            tombstones.note(&record);
        }
        buffer.push(KeyAt::new(digest, record.offset));
        if buffer.len() == buffer.capacity() {
            spill_buffer(&mut buffer, keys, &mut repeated).await?;
        }
    }
    spill_buffer(&mut buffer, keys, &mut repeated).await?;
    superseded.finish_run(repeated).await?;
    Ok(tombstones)
}

async fn spill_buffer<'a, S: ProducerTracker>(
    buffer: &mut Vec<KeyAt>,
    keys: &mut Runs<'a, S>,
    repeated: &mut RunWriter<'a, S, Offset>,
) -> Result<(), ScratchError> {
    sort(buffer).await;
    let (mut latest, mut older_count) = (keys.start_run(), 0);
    for index in 0..buffer.len() {
        let record = buffer[index];
        if buffer.get(index + 1).is_some_and(|it| it.key == record.key) {
            // The part of the buffer that has been passed is reused. Without their keys, these sort by offset.
            buffer[older_count] = KeyAt::new(Digest::default(), record.offset);
            older_count += 1;
        } else {
            latest.push(record).await?;
        }
    }
    keys.finish_run(latest).await?;
    buffer.truncate(older_count);
    sort(buffer).await;
    for older in buffer.drain(..) {
        repeated.push(older.offset).await?;
    }
    Ok(())
}
