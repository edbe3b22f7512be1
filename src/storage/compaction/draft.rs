//! A compacted segment while it is written. Until it replaces others, recovery sees its files as
//! leftovers.
//!
//! Offsets run on without a gap, as in any segment: an empty filler batch stands for each run of
//! dropped ones. So a read can still check every batch's place.

use bytes::Bytes;

use super::{CompactError, Group, Pass};
use crate::protocol::batch::{Batch, BatchHeader, NO_TIMESTAMP, Producer};
use crate::storage::ReadError;
use crate::storage::entry::Change;
use crate::storage::error::{halt, is_passing};
use crate::storage::log::Derived;
use crate::storage::pace::paced;
use crate::storage::removal::Removal;
use crate::storage::segment::{Segment, SharedSegment};

pub(super) struct Draft<'a, S: Derived> {
    pass: &'a Pass<'a, S>,
    group: &'a Group,
    segment: SharedSegment,
    /// The offsets and epoch of the batches that were dropped since the last that was kept.
    filler: Option<BatchHeader>,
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

impl<'a, S: Derived> Draft<'a, S> {
    pub fn start(pass: &'a Pass<'a, S>, group: &'a Group) -> Result<Self, CompactError> {
        pass.check_log()?;
        let segment = Segment::empty(pass.store.take_number(), group.offsets.start).shared();
        pass.log.contents.borrow_mut().draft = Some(segment.clone());
        Ok(Self {
            pass,
            group,
            segment,
            filler: None,
        })
    }

    pub async fn skip(&mut self, dropped: &BatchHeader) -> Result<(), CompactError> {
        // A consumer checks its position against the end of its last batch's epoch.
        if let Some(filler) = &mut self.filler
            && filler.leader_epoch == dropped.leader_epoch
            && let Ok(delta) = i32::try_from(dropped.last_offset() - filler.base_offset)
        {
            filler.last_offset_delta = delta;
        } else {
            self.end_filler().await?;
            self.filler = Some(*dropped);
        }
        Ok(())
    }

    pub async fn push(&mut self, batch: &Batch) -> Result<(), CompactError> {
        self.end_filler().await?;
        self.add(batch).await
    }

    /// Returns once the replacement is durable.
    pub async fn finish(mut self) -> Result<(), CompactError> {
        self.end_filler().await?;
        self.segment.borrow_mut().sealed = true;
        self.write().await?;
        let Pass { store, log, .. } = self.pass;
        let mut info = self.segment.borrow().info.clone();
        assert_eq!(info.base_offset..info.next_offset, self.group.offsets);
        info.first_append_ms = self.group.first_append_ms;
        info.last_append_ms = self.group.last_append_ms;

        self.pass.check_log()?;
        let stored = Segment::stored(info.clone()).shared();
        let replaced = log.contents.borrow_mut().replace(stored);
        let replaced = replaced.ok_or(ReadError::Gone)?;
        log.contents.borrow_mut().draft = None;
        store.enqueue(log, store.take_number(), Change::Replace(info), replaced);
        store.settled().await;
        Ok(())
    }

    async fn end_filler(&mut self) -> Result<(), CompactError> {
        let Some(header) = self.filler.take() else {
            return Ok(());
        };
        self.add(&filler(
            header.base_offset,
            header.last_offset_delta,
            header.leader_epoch,
        ))
        .await
    }

    async fn add(&self, Batch { header, body }: &Batch) -> Result<(), CompactError> {
        self.pass.check_log()?;
        let unwritten = {
            let segment = &mut *self.segment.borrow_mut();
            if segment.info.bytes + header.size as u64 > u32::MAX.into() {
                return Err(CompactError::TooLarge);
            }
            segment
                .resident
                .push(&[&header.to_bytes(), body], |_, _| ());
            segment.note_batch(header, 0);
            segment.unwritten_bytes()
        };
        self.pass.store.note_unwritten(header.size);
        if unwritten >= self.pass.io_bytes as u64 {
            self.write().await?;
        }
        Ok(())
    }

    async fn write(&self) -> Result<(), CompactError> {
        let Pass { store, log, .. } = self.pass;
        if store.spare_bytes_with_reserve() < 0 {
            return Err(CompactError::Full);
        }
        match paced(store.write_and_free(log, &self.segment)).await {
            Ok(()) => Ok(()),
            Err(error) if is_passing(&error) => Err(CompactError::Write(error)),
            Err(error) => halt(&error),
        }
    }
}

impl<S: Derived> Drop for Draft<'_, S> {
    fn drop(&mut self) {
        let Pass { store, log, .. } = self.pass;
        if let Some(abandoned) = log.contents.borrow_mut().draft.take() {
            store.remove(Removal {
                log: (*log).clone(),
                segments: vec![abandoned],
                ends_log: false,
            });
        }
    }
}
