//! Serving another replica's repair: whatever is intact of a range, even in a damaged segment.

use bytes::Bytes;
use ringlane_protocol::Offset;
use ringlane_protocol::batch::Batch;

use crate::error::ReadError;
use crate::log::Log;
use crate::log::producer_tracker::ProducerTracker;
use crate::log::segment::SharedSegment;
use crate::read::{ReadRequest, Slice};
use crate::store::Store;
use crate::store::memory::read_reserved;
use crate::verify::repair::RepairRequest;
use crate::verify::segment_scan::ScanItem;

/// Collects consecutive batches, up to a size that the last may exceed.
pub(crate) struct BatchRun {
    pub parts: Vec<Bytes>,
    pub next_offset: Offset,
    room: usize,
}

impl BatchRun {
    pub fn new(offset: Offset, max_bytes: usize) -> Self {
        Self {
            parts: Vec::new(),
            next_offset: offset,
            room: max_bytes,
        }
    }

    /// Takes the batch if it holds the next offset. False once no later batch can be wanted.
    pub fn offer(&mut self, Batch { header, body }: Batch, end_offset: Offset) -> bool {
        if header.base_offset() > self.next_offset {
            return false;
        } else if header.end_offset() > self.next_offset {
            self.parts.extend([header.to_bytes().to_vec().into(), body]);
            (self.next_offset, self.room) =
                (header.end_offset(), self.room.saturating_sub(header.size));
        }
        self.room > 0 && self.next_offset < end_offset
    }
}

impl<S: ProducerTracker> Store<S> {
    /// Whole batches, from the one that holds the first requested offset. Empty if that batch is absent or damaged
    /// here.
    pub async fn read_intact(
        &self,
        log: &Log<S>,
        repair_request: &RepairRequest,
        max_bytes: usize,
    ) -> Vec<Bytes> {
        let request = ReadRequest {
            offset: repair_request.offsets.start,
            end_offset: repair_request.offsets.end.min(log.log_end_offset()),
            max_bytes,
            min_one_batch: true,
            include_empty_batches: true,
        };
        let is_held = (log.log_start_offset()..request.end_offset).contains(&request.offset)
            && (repair_request.leader_epoch)
                .is_none_or(|epoch| log.epoch_at(request.offset) == Some(epoch));
        if !is_held {
            return Vec::new();
        }
        loop {
            let read = async |request| self.read(log, request).await;
            let segment = match read_reserved(self.scan_pools(), log, request, 1, read).await {
                Ok((Slice { mut parts, .. }, memory)) => {
                    // The last part is the last to be sent.
                    if let Some((memory, last)) = memory.zip(parts.last_mut()) {
                        *last = memory.hold(last.clone());
                    }
                    return parts;
                }
                Err(ReadError::Damaged(_)) => log.contents().segment_at(request.offset).cloned(),
                Err(ReadError::Gone | ReadError::Unavailable(_)) => None,
            };
            let Some(segment) = segment else {
                return Vec::new();
            };
            let parts = self.read_around_damage(log, &segment, request).await;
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
        request: ReadRequest,
    ) -> Option<Vec<Bytes>> {
        let mut scan = self
            .scan_segment_file(log, segment, Some(request.offset))
            .await
            .ok()?;
        let mut run = BatchRun::new(request.offset, request.max_bytes);
        while let Some(item) = scan.next().await {
            if let ScanItem::Batch(batch) = item
                && !run.offer(batch, request.end_offset)
            {
                break;
            }
        }
        Some(run.parts)
    }
}
