//! A cleaned segment while it is written.
//!
//! As in any segment, offsets have no gap: a filler batch covers each run of removed batches. So a read can still
//! check every batch's base offset.

use ringlane_protocol::batch::{Batch, BatchHeader};

use crate::compaction::{CleanerPass, CompactError, SegmentGroup};
use crate::log::filler::filler;
use crate::log::producer_tracker::ProducerTracker;
use crate::write::new_segment::NewSegment;

pub(super) struct CleanedSegment<'a, S: ProducerTracker> {
    pass: &'a CleanerPass<'a, S>,
    group: &'a SegmentGroup,
    segment: NewSegment<'a, S>,
    /// The offsets and epoch of the batches that were dropped since the last that was kept.
    filler: Option<BatchHeader>,
}

impl<'a, S: ProducerTracker> CleanedSegment<'a, S> {
    pub fn start(
        pass: &'a CleanerPass<'a, S>,
        group: &'a SegmentGroup,
    ) -> Result<Self, CompactError> {
        pass.check_log()?;
        Ok(Self {
            pass,
            group,
            segment: NewSegment::start(pass.store, pass.log, group.offsets().start, pass.io_bytes),
            filler: None,
        })
    }

    pub async fn skip(&mut self, dropped: &BatchHeader) -> Result<(), CompactError> {
        // A filler never spans two leader epochs, because a consumer validates its position against the end of its
        // last batch's epoch (KIP-320).
        if let Some(filler) = &mut self.filler
            && filler.leader_epoch == dropped.leader_epoch
            && let Ok(delta) = i32::try_from(dropped.last_record_offset() - filler.base_offset())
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
        assert_eq!(self.segment.offsets(), self.group.offsets());
        self.segment
            .seal(&self.group.first, &self.group.last)
            .await?;
        self.pass.check_log()?;
        let (offsets, generation) = (self.segment.offsets(), self.pass.generation);
        self.segment.commit()?;
        let CleanerPass { store, log, .. } = self.pass;
        store.until_durable().await;
        store.index_cleaned(log, generation, offsets).await;
        Ok(())
    }

    async fn end_filler(&mut self) -> Result<(), CompactError> {
        let Some(header) = self.filler.take() else {
            return Ok(());
        };
        self.add(&filler(
            header.base_offset(),
            header.last_offset_delta,
            header.leader_epoch(),
        ))
        .await
    }

    async fn add(&self, batch: &Batch) -> Result<(), CompactError> {
        self.pass.check_log()?;
        Ok(self.segment.push(batch).await?)
    }
}
