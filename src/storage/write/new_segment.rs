//! A segment that compaction or a repair writes to replace others. Until the replacement is committed the old
//! segments are untouched, and recovery removes the new files as leftovers.

use std::io;
use std::ops::Range;
use std::rc::Rc;

use ringlane_protocol::batch::Batch;
use ringlane_protocol::{Offset, Timestamp};

use crate::error::{halt, is_transient};
use crate::journal::entry::Change;
use crate::log::Log;
use crate::log::producer_tracker::ProducerTracker;
use crate::log::segment::{Segment, SharedSegment};
use crate::log::segment_info::SegmentInfo;
use crate::store::Store;
use crate::throttle::throttled;
use crate::write::removal::Removal;

#[derive(Debug, thiserror::Error)]
pub enum RewriteError {
    #[error("the disk has no room for the new segment")]
    Full,
    #[error("the new segment would be over 4 GiB")]
    TooLarge,
    #[error("the log has changed meanwhile")]
    LogChanged,
    #[error(transparent)]
    Write(io::Error),
}

/// Dropping it before [`Self::commit`] removes its files.
pub(crate) struct NewSegment<'a, S: ProducerTracker> {
    store: &'a Store<S>,
    log: &'a Rc<Log<S>>,
    segment: SharedSegment,
    write_bytes: u64,
}

impl<'a, S: ProducerTracker> NewSegment<'a, S> {
    /// The segment is written, with a pause afterwards, each time that it buffers `write_bytes`.
    pub fn start(
        store: &'a Store<S>,
        log: &'a Rc<Log<S>>,
        base_offset: Offset,
        write_bytes: usize,
    ) -> Self {
        let id = store.take_change_number();
        let segment = Segment::empty(id, base_offset).shared();
        log.contents_mut().drafts.insert(id, segment.clone());
        Self {
            store,
            log,
            segment,
            write_bytes: write_bytes as u64,
        }
    }

    pub fn offsets(&self) -> Range<Offset> {
        let info = &self.segment.borrow().info;
        info.base_offset..info.next_offset
    }

    pub fn bytes(&self) -> u64 {
        self.segment.borrow().info.bytes
    }

    pub async fn push(&self, Batch { header, body }: &Batch) -> Result<(), RewriteError> {
        assert_eq!(
            header.base_offset(),
            self.offsets().end,
            "a segment has no gap"
        );
        if !self.store.holds(self.log) {
            return Err(RewriteError::LogChanged);
        }
        let unwritten = {
            let segment = &mut *self.segment.borrow_mut();
            if segment.info.bytes + header.size as u64 > u32::MAX.into() {
                return Err(RewriteError::TooLarge);
            }
            segment
                .resident
                .push(&[&header.to_bytes(), body], |_, _| ());
            segment.note_batch(header, Timestamp::ZERO);
            segment.unwritten_bytes()
        };
        self.store.space().take_unwritten(header.size);
        if unwritten >= self.write_bytes {
            self.write().await?;
        }
        Ok(())
    }

    /// Makes the segment complete and durable in its files. `first` and `last` are the first and last segment that
    /// it replaces.
    pub async fn seal(&self, first: &SegmentInfo, last: &SegmentInfo) -> Result<(), RewriteError> {
        {
            let segment = &mut *self.segment.borrow_mut();
            segment.sealed = true;
            segment.info.first_append_time = first.first_append_time;
            segment.info.last_append_time = last.last_append_time;
        }
        self.write().await
    }

    /// Replaces the segments that span the same offsets. That is durable once [`Store::until_durable`] returns.
    pub fn commit(self) -> Result<(), RewriteError> {
        let (store, log, info) = (self.store, self.log, self.segment.borrow().info.clone());
        let stored = Segment::stored(info.clone()).shared();
        let replaced = log.contents_mut().replace(stored);
        let replaced = replaced.ok_or(RewriteError::LogChanged)?;
        self.keep();
        store.enqueue(
            log,
            store.take_change_number(),
            Change::Replace(info),
            replaced,
        );
        Ok(())
    }

    /// Hands the segment's files to the caller, who must name them in a journal entry.
    pub fn keep(self) -> SegmentInfo {
        let segment = self
            .take()
            .expect("only the log's deletion takes it, and that was checked");
        let segment = segment.borrow();
        assert!(
            segment.sealed && !segment.is_dirty(),
            "it replaces nothing before it is durable"
        );
        segment.info.clone()
    }

    fn take(&self) -> Option<SharedSegment> {
        let id = self.segment.borrow().info.id;
        self.log.contents_mut().drafts.remove(&id)
    }

    async fn write(&self) -> Result<(), RewriteError> {
        if self.store.spare_bytes_with_reserve() < 0 {
            return Err(RewriteError::Full);
        }
        match throttled(self.store.write_and_free(self.log, &self.segment)).await {
            Ok(()) => Ok(()),
            Err(error) if is_transient(&error) => Err(RewriteError::Write(error)),
            Err(error) => halt(&error),
        }
    }
}

impl<S: ProducerTracker> Drop for NewSegment<'_, S> {
    fn drop(&mut self) {
        if let Some(abandoned) = self.take() {
            self.store.remove(Removal {
                log: self.log.clone(),
                segments: vec![abandoned],
                deletes_log: false,
            });
        }
    }
}

impl<S: ProducerTracker> Store<S> {
    /// Writes a segment that is not yet part of its log, and frees the memory of what was written.
    pub(crate) async fn write_and_free(
        &self,
        log: &Log<S>,
        segment: &SharedSegment,
    ) -> io::Result<()> {
        self.write_segment(log, segment).await?;
        let segment = &mut *segment.borrow_mut();
        segment.resident.evict_before(segment.written);
        Ok(())
    }
}
