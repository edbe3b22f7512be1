//! Reading for another replica's repair: whatever is intact of a range, even in a damaged segment.

use std::rc::Rc;

use bytes::Bytes;

use super::ReadError;
use super::examine::Finding;
use super::log::{Derived, Log};
use super::read::Want;
use super::repair::RangeWanted;
use super::segment::SharedSegment;
use super::store::Store;
use ringlane_protocol::batch::Batch;

/// Keeps compaction away from a log while another replica copies all of it.
pub struct Pinned<S: Derived> {
    log: Rc<Log<S>>,
    generation: (u64, u64),
}

impl<S: Derived> Pinned<S> {
    pub fn new(log: &Rc<Log<S>>) -> Self {
        log.pins.update(|pins| pins + 1);
        Self {
            log: log.clone(),
            generation: log.generation(),
        }
    }

    /// Whether what is read from `log` now fits what was read from it when it was pinned.
    pub fn holds(&self, log: &Rc<Log<S>>) -> bool {
        Rc::ptr_eq(&self.log, log) && log.generation() == self.generation
    }
}

impl<S: Derived> Drop for Pinned<S> {
    fn drop(&mut self) {
        self.log.pins.update(|pins| pins - 1);
    }
}

/// Batches in a row, up to a size that the last may pass.
pub(super) struct Run {
    pub parts: Vec<Bytes>,
    pub next_offset: i64,
    room: usize,
}

impl Run {
    pub fn new(offset: i64, max_bytes: usize) -> Self {
        Self {
            parts: Vec::new(),
            next_offset: offset,
            room: max_bytes,
        }
    }

    /// Takes the batch if it holds the next offset. False once no later batch can be wanted.
    pub fn offer(&mut self, Batch { header, body }: Batch, end_offset: i64) -> bool {
        if header.base_offset > self.next_offset {
            return false;
        } else if header.next_offset() > self.next_offset {
            self.parts.extend([header.to_bytes().to_vec().into(), body]);
            (self.next_offset, self.room) =
                (header.next_offset(), self.room.saturating_sub(header.size));
        }
        self.room > 0 && self.next_offset < end_offset
    }
}

impl<S: Derived> Store<S> {
    /// Whole batches from the one that holds the first wanted offset. None if that is absent or damaged here.
    pub async fn read_intact(
        &self,
        log: &Log<S>,
        wanted: &RangeWanted,
        max_bytes: usize,
    ) -> Vec<Bytes> {
        let want = Want {
            offset: wanted.offsets.start,
            end_offset: wanted.offsets.end.min(log.end_offset()),
            max_bytes,
            at_least_one: true,
            every_batch: true,
        };
        let is_held = (log.start_offset()..want.end_offset).contains(&want.offset)
            && (wanted.leader_epoch).is_none_or(|epoch| log.epoch_at(want.offset) == Some(epoch));
        if !is_held {
            return Vec::new();
        }
        loop {
            let segment = match self.read(log, want).await {
                Ok(slice) => return slice.parts,
                Err(ReadError::Damaged(_)) => {
                    log.contents.borrow().segment_at(want.offset).cloned()
                }
                Err(ReadError::Gone | ReadError::Unavailable(_)) => None,
            };
            let Some(segment) = segment else {
                return Vec::new();
            };
            let parts = self.read_around_damage(log, &segment, want).await;
            // This replica's own repair may have removed the file meanwhile.
            if !segment.borrow().deleted {
                return parts.unwrap_or_default();
            }
        }
    }

    async fn read_around_damage(
        &self,
        log: &Log<S>,
        segment: &SharedSegment,
        want: Want,
    ) -> Option<Vec<Bytes>> {
        let mut walk = self.walk_file(log, segment, Some(want.offset)).await.ok()?;
        let mut run = Run::new(want.offset, want.max_bytes);
        while let Some(finding) = walk.next().await {
            if let Finding::Batch(batch) = finding
                && !run.offer(batch, want.end_offset)
            {
                break;
            }
        }
        Some(run.parts)
    }
}
