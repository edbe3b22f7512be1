//! Giving up the damaged batches of a segment, so that the rest can be served.
//!
//! As in compaction, a new segment takes the old one's place in one journal entry, and empty
//! batches stand for the offsets that are gone.

use std::io;
use std::ops::Range;
use std::rc::Rc;

use super::entry::Change;
use super::examine::Finding;
use super::log::{Derived, Log};
use super::new_segment::filler;
use super::segment::{Segment, SharedSegment};
use super::store::Store;
use ringlane_protocol::batch::{Batch, BatchHeader};

const WRITE_BYTES: u64 = 4 << 20;

/// One for each epoch, since reads check a batch's epoch against the log's.
pub(super) fn fillers<S: Derived>(
    log: &Log<S>,
    Range { mut start, end }: Range<i64>,
) -> Vec<Batch> {
    let (epochs, mut batches) = (&log.contents.borrow().epochs, Vec::new());
    while start < end {
        let next_epoch = epochs
            .iter()
            .map(|it| it.offset)
            .find(|&offset| offset > start);
        let until = next_epoch
            .unwrap_or(end)
            .min(end)
            .min(start + i64::from(i32::MAX));
        batches.push(filler(
            start,
            (until - start - 1) as i32,
            log.epoch_at(start).unwrap_or(0),
        ));
        start = until;
    }
    batches
}

/// As [`fillers`], around those of `markers` that have one of the offsets.
fn fill<S: Derived>(log: &Log<S>, offsets: Range<i64>, markers: &[Batch]) -> Vec<Batch> {
    let (mut batches, mut start) = (Vec::new(), offsets.start);
    for marker in markers
        .iter()
        .filter(|it| offsets.contains(&it.header.base_offset))
    {
        let (mut marker, offset) = (marker.clone(), marker.header.base_offset);
        marker.header.leader_epoch = log.epoch_at(offset).unwrap_or(0);
        batches.extend(fillers(log, start..offset));
        batches.push(marker);
        start = offset + 1;
    }
    batches.extend(fillers(log, start..offsets.end));
    batches
}

/// What a repair changes in one log.
pub struct Patch<'a> {
    /// The holes that were announced.
    pub holes: &'a [Range<i64>],
    /// Markers to put at offsets within holes, in order.
    pub markers: &'a [Batch],
    /// Whether an intact batch is given up too.
    pub removes: &'a dyn Fn(&BatchHeader) -> bool,
}

impl<S: Derived> Store<S> {
    /// Rewrites the segment that holds `offset`. Nothing else may use the log meanwhile.
    pub async fn mend(&self, log: &Rc<Log<S>>, offset: i64, patch: &Patch<'_>) -> io::Result<()> {
        let old = log.contents.borrow().segment_at(offset).cloned();
        let old = old.expect("the offset is within the log");
        if !old.borrow().sealed {
            self.roll(log);
        }
        let was = old.borrow().info.clone();
        let new = Segment::empty(self.take_number(), was.base_offset).shared();
        let mut walk = self.walk(log, &old).await?;
        while let Some(finding) = walk.next().await {
            let batches = match finding {
                Finding::Batch(Batch { header, .. }) if (patch.removes)(&header) => {
                    fillers(log, header.base_offset..header.next_offset())
                }
                Finding::Batch(batch) => vec![batch],
                Finding::Hole(hole) if patch.holes.contains(&hole.offsets) => {
                    fill(log, hole.offsets, patch.markers)
                }
                Finding::Hole(hole) => {
                    return Err(io::Error::other(format!(
                        "{} has more damage than was announced, and is unchanged: run the repair again",
                        hole.file.display()
                    )));
                }
            };
            for Batch { header, body } in batches {
                let segment = &mut *new.borrow_mut();
                segment
                    .resident
                    .push(&[&header.to_bytes(), &body], |_, _| ());
                segment.note_batch(&header, was.first_append_ms);
                self.note_unwritten(header.size);
            }
            if new.borrow().unwritten_bytes() >= WRITE_BYTES {
                self.write_and_free(log, &new).await?;
            }
        }
        new.borrow_mut().sealed = true;
        self.write_and_free(log, &new).await?;

        let mut info = new.borrow().info.clone();
        info.last_append_ms = was.last_append_ms;
        let replaced = log
            .contents
            .borrow_mut()
            .replace(Segment::stored(info.clone()).shared());
        let replaced = replaced.expect("it spans the offsets of a sealed segment");
        self.enqueue(log, self.take_number(), Change::Replace(info), replaced);
        self.settled().await;
        Ok(())
    }

    /// Closes the store, and waits until its tasks have nothing left to do to its files.
    pub async fn rest(&self) -> io::Result<()> {
        self.close().await;
        for log in self.logs() {
            let segments = log.contents.borrow().segments.clone();
            for segment in &segments {
                self.write_segment(&log, segment).await?;
            }
        }
        self.journal.until_at_rest().await;
        Ok(())
    }

    /// For a segment that is not yet part of its log.
    pub(super) async fn write_and_free(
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
