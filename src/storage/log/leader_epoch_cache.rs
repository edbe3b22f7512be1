//! The leader epoch cache (KIP-101): the offset at which each leader epoch of a log starts. It is stored in
//! checkpoints and rebuilt by replay, so it always matches the log's batches.

use std::ops::Range;

use ringlane_protocol::{LeaderEpoch, Offset};
use ringlane_schema::storage as stored;

#[derive(Clone, Copy)]
struct EpochEntry {
    epoch: LeaderEpoch,
    start_offset: Offset,
}

#[derive(Default)]
pub(crate) struct LeaderEpochCache {
    /// Oldest first.
    entries: Vec<EpochEntry>,
}

impl LeaderEpochCache {
    pub fn from_stored(stored: Vec<stored::EpochStartT>) -> Self {
        let entry = |it: stored::EpochStartT| EpochEntry {
            epoch: LeaderEpoch(it.epoch),
            start_offset: Offset(it.offset),
        };
        Self {
            entries: stored.into_iter().map(entry).collect(),
        }
    }

    pub fn to_stored(&self) -> Vec<stored::EpochStartT> {
        let entry = |it: &EpochEntry| stored::EpochStartT {
            epoch: it.epoch.0,
            offset: it.start_offset.0,
        };
        self.entries.iter().map(entry).collect()
    }

    /// Accounts for a batch of `epoch` that is appended at `start_offset`.
    #[inline]
    pub fn assign(&mut self, epoch: LeaderEpoch, start_offset: Offset) {
        if self.latest_epoch() != Some(epoch) {
            self.entries.push(EpochEntry {
                epoch,
                start_offset,
            });
        }
    }

    pub fn clear(&mut self) {
        self.entries.clear();
    }

    /// Removes the epochs before the one that holds `offset`.
    pub fn truncate_from_start(&mut self, offset: Offset) {
        let started = self.count_started_by(offset);
        self.entries.drain(..started.saturating_sub(1));
    }

    /// Removes the epochs that start at or after `end_offset`.
    pub fn truncate_from_end(&mut self, end_offset: Offset) {
        self.entries.retain(|entry| entry.start_offset < end_offset);
    }

    #[inline]
    pub fn latest_epoch(&self) -> Option<LeaderEpoch> {
        Some(self.entries.last()?.epoch)
    }

    pub fn epoch_at(&self, offset: Offset) -> Option<LeaderEpoch> {
        Some(self.entries[self.count_started_by(offset).checked_sub(1)?].epoch)
    }

    /// The start of the first epoch that begins after `offset`.
    pub fn next_start_after(&self, offset: Offset) -> Option<Offset> {
        Some(
            self.entries
                .get(self.count_started_by(offset))?
                .start_offset,
        )
    }

    /// See [`Log::end_offset_for_epoch`](crate::Log::end_offset_for_epoch). `log_offsets` runs from the log start offset to
    /// the log end offset.
    pub fn end_offset_for(
        &self,
        epoch: LeaderEpoch,
        log_offsets: Range<Offset>,
    ) -> (LeaderEpoch, Offset) {
        let after = self.entries.partition_point(|entry| entry.epoch <= epoch);
        let next = self.entries.get(after);
        let end_offset = next.map_or(log_offsets.end, |next| {
            next.start_offset.max(log_offsets.start)
        });
        let found = after.checked_sub(1).map(|index| self.entries[index].epoch);
        (found.unwrap_or(epoch), end_offset)
    }

    fn count_started_by(&self, offset: Offset) -> usize {
        self.entries
            .partition_point(|entry| entry.start_offset <= offset)
    }
}
