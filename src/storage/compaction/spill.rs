//! Finds the superseded records of a log that has more keys than the offset map holds.
//!
//! The records' digests and offsets are sorted on disk, which brings each key's records together. The offsets of all
//! but a key's last record are then sorted again, into the order in which the pass meets them. The result lists what
//! to remove, not what to keep, so a record that is missing from it stays.

use std::ops::Range;

use bytes::{Buf, BufMut};
use ringlane_protocol::batch::RecordOutline;
use ringlane_protocol::{Offset, varint};

use crate::compaction::key_filter::KeyFilter;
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
    /// As [`KeyedRecords::has_others`], of the whole log.
    has_others: bool,
}

impl<S> Clone for SupersededOffsets<'_, S> {
    fn clone(&self) -> Self {
        Self {
            reader: self.reader.clone(),
            ..*self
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
        let clean = pass.log.log_start_offset()..dirty.start;
        // Only a dirty key can supersede a clean record, so most clean records need not be sorted.
        let filter_bytes = if clean.is_empty() {
            0
        } else {
            pass.table_bytes / 4
        };
        let (mut dirty_keys, mut tombstones) =
            (KeyFilter::new(filter_bytes), Tombstones::default());
        let mut spill = Spill {
            pass,
            buffer: Vec::with_capacity(buffer_len::<KeyAt>(pass.table_bytes - filter_bytes)),
            keys: &mut keys,
            superseded: &mut superseded,
        };
        let note_dirty = |record: &RecordOutline, key| {
            tombstones.note(record);
            dirty_keys.insert(key);
            true
        };
        let mut has_others = spill.add(dirty, note_dirty).await?;
        has_others |= (spill.add(clean, |_, key| dirty_keys.may_contain(key))).await?;
        drop((spill, dirty_keys));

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
        Ok((
            Self {
                reader,
                next,
                has_others,
            },
            tombstones,
        ))
    }

    /// Whether there is nothing to remove by key, by transaction or for being empty, from the last offset that was
    /// asked for up to `end_offset`.
    pub fn changes_nothing_before(&self, end_offset: Offset) -> bool {
        !self.has_others && self.next.is_none_or(|next| next >= end_offset)
    }

    /// No earlier offset can be asked for afterwards.
    pub async fn contains(&mut self, offset: Offset) -> Result<bool, ScratchError> {
        while self.next.is_some_and(|next| next < offset) {
            self.next = self.reader.next().await?;
        }
        Ok(self.next == Some(offset))
    }
}

/// Writes records either to `keys`, or to `superseded` if their key recurs while they are in the buffer.
struct Spill<'a, 'b, S> {
    pass: &'a CleanerPass<'a, S>,
    buffer: Vec<KeyAt>,
    keys: &'b mut Runs<'a, S>,
    superseded: &'b mut Runs<'a, S>,
}

impl<S: ProducerTracker> Spill<'_, '_, S> {
    /// Returns [`KeyedRecords::has_others`].
    async fn add(
        &mut self,
        offsets: Range<Offset>,
        mut is_wanted: impl FnMut(&RecordOutline, Digest) -> bool,
    ) -> Result<bool, CompactError> {
        let mut records = KeyedRecords::new(
            self.pass,
            offsets.start.max(self.pass.log.log_start_offset())..offsets.end,
        );
        let mut repeated = self.superseded.start_run();
        while let Some((record, digest)) = records.next().await? {
            if is_wanted(&record, digest) {
                self.buffer.push(KeyAt::new(digest, record.offset));
            }
            if self.buffer.len() == self.buffer.capacity() {
                spill_buffer(&mut self.buffer, self.keys, &mut repeated).await?;
            }
        }
        spill_buffer(&mut self.buffer, self.keys, &mut repeated).await?;
        self.superseded.finish_run(repeated).await?;
        Ok(records.has_others)
    }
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
