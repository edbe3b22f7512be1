//! Offline repair of a segment, for `ringlane repair`: its damaged batches are given up, so that the rest can be
//! served.
//!
//! As in compaction, a new segment replaces the old one in one journal entry, and filler batches cover the lost
//! offsets.

use std::io;
use std::ops::Range;
use std::rc::Rc;

use ringlane_protocol::batch::{Batch, BatchHeader};
use ringlane_protocol::{LeaderEpoch, Offset};

use crate::journal::entry::Change;
use crate::log::Log;
use crate::log::filler::fillers;
use crate::log::producer_tracker::ProducerTracker;
use crate::log::segment::Segment;
use crate::store::Store;
use crate::verify::segment_scan::ScanItem;

const WRITE_BYTES: u64 = 4 << 20;

/// As [`fillers`], around those of `markers` that have one of the offsets.
fn fill<S: ProducerTracker>(log: &Log<S>, offsets: Range<Offset>, markers: &[Batch]) -> Vec<Batch> {
    let (mut batches, mut start) = (Vec::new(), offsets.start);
    for marker in markers
        .iter()
        .filter(|it| offsets.contains(&it.header.base_offset()))
    {
        let (mut marker, offset) = (marker.clone(), marker.header.base_offset());
        marker.header.leader_epoch = log.epoch_at(offset).unwrap_or(LeaderEpoch::ZERO).0;
        batches.extend(fillers(log, start..offset));
        batches.push(marker);
        start = offset + 1;
    }
    batches.extend(fillers(log, start..offsets.end));
    batches
}

/// What a repair changes in one log.
pub struct Patch<'a> {
    /// The holes that the operator was told about. Any other damage fails the repair.
    pub holes: &'a [Range<Offset>],
    /// Markers to put at offsets within holes, in order.
    pub markers: &'a [Batch],
    /// Whether an intact batch is given up too.
    pub removes: &'a dyn Fn(&BatchHeader) -> bool,
}

impl<S: ProducerTracker> Store<S> {
    /// Rewrites the segment that holds `offset`. Nothing else may use the log meanwhile.
    pub async fn repair_segment(
        &self,
        log: &Rc<Log<S>>,
        offset: Offset,
        patch: &Patch<'_>,
    ) -> io::Result<()> {
        let old = log.contents().segment_at(offset).cloned();
        let old = old.expect("the offset is within the log");
        if !old.borrow().sealed {
            self.roll(log);
        }
        let was = old.borrow().info.clone();
        let new = Segment::empty(self.take_change_number(), was.base_offset).shared();
        let mut scan = self.scan_segment(log, &old).await?;
        while let Some(item) = scan.next().await {
            let batches = match item {
                ScanItem::Batch(Batch { header, .. }) if (patch.removes)(&header) => {
                    fillers(log, header.base_offset()..header.end_offset())
                }
                ScanItem::Batch(batch) => vec![batch],
                ScanItem::Hole(hole) if patch.holes.contains(&hole.offsets) => {
                    fill(log, hole.offsets, patch.markers)
                }
                ScanItem::Hole(hole) => {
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
                segment.note_batch(&header, was.first_append_time);
                self.space().take_unwritten(header.size);
            }
            if new.borrow().unwritten_bytes() >= WRITE_BYTES {
                self.write_and_free(log, &new).await?;
            }
        }
        new.borrow_mut().sealed = true;
        self.write_and_free(log, &new).await?;

        let offsets = was.base_offset..was.next_offset;
        if (patch.markers.iter()).any(|it| offsets.contains(&it.header.base_offset())) {
            self.remove_txn_indexes_before(log, offsets.start).await?;
        }
        let mut info = new.borrow().info.clone();
        info.last_append_time = was.last_append_time;
        let replaced = log
            .contents_mut()
            .replace(Segment::stored(info.clone()).shared());
        let replaced = replaced.expect("it spans the offsets of a sealed segment");
        self.enqueue(
            log,
            self.take_change_number(),
            Change::Replace(info),
            replaced,
        );
        self.until_durable().await;
        Ok(())
    }

    /// Closes the store, and waits until its tasks have nothing left to do to its files.
    pub async fn close_and_write_segments(&self) -> io::Result<()> {
        self.close().await;
        for log in self.logs() {
            let segments = log.contents().segments().clone();
            for segment in &segments {
                self.write_segment(&log, segment).await?;
            }
        }
        self.journal().until_idle().await;
        Ok(())
    }
}
