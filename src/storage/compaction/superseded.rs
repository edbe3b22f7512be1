//! Finds the records that a later record of the same key has superseded: with an offset map if the dirty keys fit in
//! memory, and otherwise by sorting on disk.

use std::ops::Range;
use std::rc::Rc;

use ringlane_protocol::Offset;
use ringlane_protocol::batch::RecordOutline;

use crate::compaction::keys::{Digest, KeyedRecords};
use crate::compaction::offset_map::OffsetMap;
use crate::compaction::scratch::ScratchError;
use crate::compaction::spill::SupersededOffsets;
use crate::compaction::{CleanerPass, CompactError};
use crate::log::producer_tracker::ProducerTracker;

/// A range that holds the tombstones that have been met.
#[derive(Default)]
pub(super) struct Tombstones(pub Range<Offset>);

impl Tombstones {
    pub fn note(&mut self, record: &RecordOutline) {
        if !record.has_value {
            if self.0.is_empty() {
                self.0.start = record.offset;
            }
            self.0.end = record.offset + 1;
        }
    }
}

/// Is asked about records in ascending order. A clone goes on from the same place by itself.
pub(super) enum Superseded<'a, S> {
    InMemory(Rc<OffsetMap>),
    OnDisk(SupersededOffsets<'a, S>),
}

impl<S> Clone for Superseded<'_, S> {
    fn clone(&self) -> Self {
        match self {
            Self::InMemory(map) => Self::InMemory(map.clone()),
            Self::OnDisk(offsets) => Self::OnDisk(offsets.clone()),
        }
    }
}

impl<S: ProducerTracker> Superseded<'_, S> {
    pub async fn contains(&mut self, key: Digest, offset: Offset) -> Result<bool, ScratchError> {
        match self {
            Self::InMemory(map) => Ok(map.has_later(key, offset)),
            Self::OnDisk(offsets) => offsets.contains(offset).await,
        }
    }

    pub async fn skip_to(&mut self, offset: Offset) -> Result<(), ScratchError> {
        self.contains(Digest::default(), offset).await.map(drop)
    }
}

pub(super) struct MappedKeys<'a, S> {
    /// The records that those at `offsets` supersede.
    pub superseded: Superseded<'a, S>,
    pub offsets: Range<Offset>,
    pub tombstones: Tombstones,
}

impl<'a, S: ProducerTracker> CleanerPass<'a, S> {
    /// Maps the keys of `dirty`, and of the clean records from `from` on. If temporary files cannot be used, it maps
    /// only as much of `dirty` as memory holds, so that a full disk is still compacted. Test:
    /// `without_room_for_temporary_files_more_passes_free_the_space`.
    pub(super) async fn map_keys(
        &'a self,
        from: Offset,
        dirty: Range<Offset>,
    ) -> Result<MappedKeys<'a, S>, CompactError> {
        let offsets = from..dirty.end;
        let in_memory = self.build_offset_map(offsets.clone()).await?;
        if in_memory.offsets == offsets {
            return Ok(in_memory);
        }
        drop(in_memory);
        match SupersededOffsets::find(self, offsets.clone()).await {
            Ok((superseded, tombstones)) => Ok(MappedKeys {
                superseded: Superseded::OnDisk(superseded),
                offsets,
                tombstones,
            }),
            Err(CompactError::Scratch(error)) => {
                self.check_log()?;
                let (topic_id, partition) = (self.log.key().topic_id, self.log.key().partition);
                tracing::warn!(%topic_id, partition, %error, "compaction takes only the keys that fit in memory, and so needs more passes");
                self.build_offset_map(dirty).await
            }
            Err(error) => Err(error),
        }
    }

    async fn build_offset_map(
        &'a self,
        mut offsets: Range<Offset>,
    ) -> Result<MappedKeys<'a, S>, CompactError> {
        let mut map = OffsetMap::new(offsets.start, self.table_bytes);
        let mut records = KeyedRecords::new(self, offsets.clone());
        let mut tombstones = Tombstones::default();
        while let Some((record, digest)) = records.next().await? {
            if !map.try_insert(digest, record.offset) {
                offsets.end = record.offset;
                break;
            }
            tombstones.note(&record);
        }
        Ok(MappedKeys {
            superseded: Superseded::InMemory(Rc::new(map)),
            offsets,
            tombstones,
        })
    }
}
