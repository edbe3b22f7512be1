//! A segment that is written to take the place of others, by compaction or by a repair. Until it
//! does, the old ones are untouched, and recovery sees its files as leftovers.

use std::io;
use std::ops::Range;
use std::rc::Rc;

use bytes::Bytes;

use super::entry::Change;
use super::error::{halt, is_passing};
use super::log::{Derived, Log, SegmentSummary};
use super::pace::paced;
use super::removal::Removal;
use super::segment::{Segment, SharedSegment};
use super::store::Store;
use ringlane_protocol::batch::{Batch, BatchHeader, NO_TIMESTAMP, Producer};

#[derive(Debug, thiserror::Error)]
pub enum RewriteError {
    #[error("the disk has no room for the new segment")]
    Full,
    #[error("the new segment would be over 4 GiB")]
    TooLarge,
    #[error("the log has changed meanwhile")]
    Overtaken,
    #[error(transparent)]
    Write(io::Error),
}

/// An empty batch of no producer, which only takes up offsets.
pub fn filler(base_offset: i64, last_offset_delta: i32, leader_epoch: i32) -> Batch {
    let header = BatchHeader {
        base_offset,
        size: 0,
        leader_epoch,
        crc: 0,
        attributes: 0,
        last_offset_delta,
        base_timestamp: NO_TIMESTAMP,
        max_timestamp: NO_TIMESTAMP,
        producer_id: Producer::NONE.id,
        producer_epoch: Producer::NONE.epoch,
        base_sequence: Producer::NONE.base_sequence,
        record_count: 0,
    };
    let body = Bytes::new();
    let mut filler = Batch { header, body };
    filler.seal();
    filler
}

pub(super) fn is_filler(header: &BatchHeader) -> bool {
    header.record_count == 0 && header.producer_id < 0
}

/// Dropping it before [`Self::commit`] removes its files.
pub(super) struct NewSegment<'a, S: Derived> {
    store: &'a Store<S>,
    log: &'a Rc<Log<S>>,
    segment: SharedSegment,
    write_bytes: u64,
}

impl<'a, S: Derived> NewSegment<'a, S> {
    /// It writes, and then pauses, each time that it holds `write_bytes`.
    pub fn start(
        store: &'a Store<S>,
        log: &'a Rc<Log<S>>,
        base_offset: i64,
        write_bytes: usize,
    ) -> Self {
        let segment = Segment::empty(store.take_number(), base_offset).shared();
        log.contents.borrow_mut().drafts.push(segment.clone());
        Self {
            store,
            log,
            segment,
            write_bytes: write_bytes as u64,
        }
    }

    pub fn offsets(&self) -> Range<i64> {
        let info = &self.segment.borrow().info;
        info.base_offset..info.next_offset
    }

    pub fn bytes(&self) -> u64 {
        self.segment.borrow().info.bytes
    }

    pub async fn push(&self, Batch { header, body }: &Batch) -> Result<(), RewriteError> {
        assert_eq!(
            header.base_offset,
            self.offsets().end,
            "a segment has no gap"
        );
        if !self.store.holds(self.log) {
            return Err(RewriteError::Overtaken);
        }
        let unwritten = {
            let segment = &mut *self.segment.borrow_mut();
            if segment.info.bytes + header.size as u64 > u32::MAX.into() {
                return Err(RewriteError::TooLarge);
            }
            segment
                .resident
                .push(&[&header.to_bytes(), body], |_, _| ());
            segment.note_batch(header, 0);
            segment.unwritten_bytes()
        };
        self.store.note_unwritten(header.size);
        if unwritten >= self.write_bytes {
            self.write().await?;
        }
        Ok(())
    }

    /// Makes it whole and durable in its files. `first` and `last` are the ends of what it stands for.
    pub async fn seal(
        &self,
        first: &SegmentSummary,
        last: &SegmentSummary,
    ) -> Result<(), RewriteError> {
        {
            let segment = &mut *self.segment.borrow_mut();
            segment.sealed = true;
            segment.info.first_append_ms = first.first_append_ms;
            segment.info.last_append_ms = last.last_append_ms;
        }
        self.write().await
    }

    /// Puts it in the place of the segments that span its offsets. That is durable once the store has settled.
    pub fn commit(self) -> Result<(), RewriteError> {
        let (store, log, info) = (self.store, self.log, self.segment.borrow().info.clone());
        let stored = Segment::stored(info.clone()).shared();
        let replaced = log.contents.borrow_mut().replace(stored);
        let replaced = replaced.ok_or(RewriteError::Overtaken)?;
        self.keep();
        store.enqueue(log, store.take_number(), Change::Replace(info), replaced);
        Ok(())
    }

    /// Gives up its files to the caller, who is about to name them in the journal.
    pub fn keep(self) -> SegmentSummary {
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
        let drafts = &mut self.log.contents.borrow_mut().drafts;
        let place = drafts.iter().position(|it| Rc::ptr_eq(it, &self.segment))?;
        Some(drafts.swap_remove(place))
    }

    async fn write(&self) -> Result<(), RewriteError> {
        if self.store.spare_bytes_with_reserve() < 0 {
            return Err(RewriteError::Full);
        }
        match paced(self.store.write_and_free(self.log, &self.segment)).await {
            Ok(()) => Ok(()),
            Err(error) if is_passing(&error) => Err(RewriteError::Write(error)),
            Err(error) => halt(&error),
        }
    }
}

impl<S: Derived> Drop for NewSegment<'_, S> {
    fn drop(&mut self) {
        if let Some(abandoned) = self.take() {
            self.store.remove(Removal {
                log: self.log.clone(),
                segments: vec![abandoned],
                ends_log: false,
            });
        }
    }
}
