//! Reads from a segment's file. Every batch is verified, so a damaged one is reported and never returned.

use std::io;
use std::ops::Range;

use bytes::Bytes;
use ringlane_protocol::batch::{BatchHeader, HEADER_BYTES};
use ringlane_protocol::{Offset, batch};
use ringlane_runtime::AlignedBuf;

use crate::error::{ReadError, is_transient};
use crate::log::Log;
use crate::log::index::{INTERVAL_BYTES, IndexEntry};
use crate::log::producer_tracker::ProducerTracker;
use crate::log::segment::SharedSegment;
use crate::position::FilePosition;
use crate::read::{ReadRequest, Slice};
use crate::store::Store;
use crate::store::files::{FileName, Part};

impl<S: ProducerTracker> Store<S> {
    /// Reads and verifies batches from the segment's file. The slice has one part.
    pub(crate) async fn read_stored(
        &self,
        log: &Log<S>,
        segment: &SharedSegment,
        request: ReadRequest,
    ) -> Result<Slice, ReadError> {
        let id = segment.borrow().info.id;
        let cursor = log.contents_mut().cursors.take(id, request.offset);
        let (mut at, lead) = match cursor {
            Some(at) => (at, 0),
            None => (
                self.search_index(log, segment, |entry| entry.offset <= request.offset)
                    .await?
                    .1,
                INTERVAL_BYTES,
            ),
        };
        let span = lead.saturating_add(request.max_bytes.max(HEADER_BYTES) as u64);
        let span = self
            .narrow_span(log, segment, &at, span, request.end_offset)
            .await?;
        let mut window = self
            .bytes_at(log, segment, at.position..at.position.saturating_add(span))
            .await?;
        let mut window_bytes = window.len();
        let last_end = request.end_offset.min(segment.borrow().info.next_offset);
        let first = loop {
            if window.len() < HEADER_BYTES {
                drop(window);
                let end = at.position.saturating_add(span.max(INTERVAL_BYTES));
                window = self.bytes_at(log, segment, at.position..end).await?;
                window_bytes = window.len();
            }
            let header = check_header(log, segment, &window, &at)?;
            let is_skipped = !request.include_empty_batches
                && header.size == HEADER_BYTES
                && header.end_offset() < last_end
                && batch::checksum_matches(&window[..HEADER_BYTES]);
            if header.end_offset() > request.offset && !is_skipped {
                break header;
            }
            window = window.slice(header.size.min(window.len())..);
            at.advance(&header);
        };
        if first.size > request.max_bytes && !request.min_one_batch {
            return Ok(Slice::empty(request));
        }
        if first.size > window.len() {
            drop(window);
            window = self
                .bytes_at(log, segment, at.position..at.position + first.size as u64)
                .await?;
            window_bytes = window.len();
        }

        let limit = window.len().min(request.max_bytes.max(first.size));
        let mut bytes = 0;
        while at.offset < request.end_offset && bytes + HEADER_BYTES <= limit {
            let header = check_header(log, segment, &window[bytes..], &at)?;
            let Some(batch) = window[..limit].get(bytes..bytes + header.size) else {
                break;
            };
            if !batch::checksum_matches(batch) {
                return Err(ReadError::Damaged(format!(
                    "the batch at byte {} fails its checksum",
                    at.position
                )));
            }
            bytes += header.size;
            at.advance(&header);
        }
        log.contents_mut().cursors.put(id, at);
        // A small result must not keep a large buffer alive.
        let part = if bytes < window_bytes / 2 {
            Bytes::copy_from_slice(&window[..bytes])
        } else {
            window.slice(..bytes)
        };
        Ok(Slice {
            parts: vec![part],
            bytes,
            first_batch_bytes: first.size,
            next_offset: at.offset,
        })
    }

    /// Shortens a read of `span` bytes from `at` that seems to reach far past `end_offset`.
    async fn narrow_span(
        &self,
        log: &Log<S>,
        segment: &SharedSegment,
        at: &IndexEntry,
        span: u64,
        end_offset: Offset,
    ) -> Result<u64, ReadError> {
        let info = segment.borrow().info.clone();
        let share = (end_offset - at.offset) as f64 / (info.next_offset - at.offset).max(1) as f64;
        let rest = info.end_position().saturating_since(at.position);
        // A batch that starts further than the interval after an index entry has an entry of its own.
        let slack = INTERVAL_BYTES + u64::from(info.largest_batch);
        if share * rest as f64 + slack as f64 >= span.min(rest) as f64 / 2.0 {
            return Ok(span);
        }
        let (_, last) = (self.search_index(log, segment, |it| it.offset < end_offset)).await?;
        Ok(span.min(last.position.saturating_since(at.position) + slack))
    }

    /// Unverified bytes of a segment, from its file and from memory. The range is clamped to the segment's end.
    pub(super) async fn bytes_at(
        &self,
        log: &Log<S>,
        segment: &SharedSegment,
        range: Range<FilePosition>,
    ) -> Result<Bytes, ReadError> {
        let (name, start, end, stored_end, resident) = {
            let segment = segment.borrow();
            let end = range.end.min(segment.info.end_position());
            let start = range.start.min(end).block_floor();
            let stored_end = end.block_ceil().min(segment.resident.start()).max(start);
            let resident = segment.resident.views(stored_end.min(end)..end);
            (
                FileName::new(&segment.info, Part::Records),
                start,
                end,
                stored_end,
                resident,
            )
        };
        let mut buffer = AlignedBuf::with_capacity((end - start) as usize);
        let stored = (stored_end - start) as usize;
        if stored > 0 {
            let file = self
                .files()
                .open(log.name(), name)
                .await
                .map_err(unreadable)?;
            buffer = file
                .read(start.0, stored, buffer)
                .await
                .map_err(unreadable)?;
            self.counters().record_read(stored as u64);
            if buffer.len() < stored {
                return Err(ReadError::Damaged(format!(
                    "the file ends early, at byte {}",
                    start + buffer.len() as u64
                )));
            }
        }
        resident
            .iter()
            .for_each(|part| buffer.extend_from_slice(part));
        Ok(buffer.view((range.start.min(end) - start) as usize..(end - start) as usize))
    }
}

fn unreadable(error: io::Error) -> ReadError {
    if is_transient(&error) {
        ReadError::Unavailable(error)
    } else {
        ReadError::Damaged(error.to_string())
    }
}

/// Parses a header, and checks the fields that the batch's checksum does not cover against what the log knows of
/// that position. Test: `damage_to_any_file_is_reported_or_harmless`.
pub(super) fn check_header<S: ProducerTracker>(
    log: &Log<S>,
    segment: &SharedSegment,
    bytes: &[u8],
    at: &IndexEntry,
) -> Result<BatchHeader, ReadError> {
    let info = &segment.borrow().info;
    let fits = |header: &BatchHeader| {
        header.base_offset() == at.offset
            && header.last_offset_delta >= 0
            && header.size <= info.largest_batch as usize
            && at.position + header.size as u64 <= info.end_position()
            && log
                .epoch_at(at.offset)
                .is_none_or(|epoch| epoch == header.leader_epoch())
    };
    let header = BatchHeader::parse(bytes).ok().filter(fits);
    header.ok_or_else(|| {
        ReadError::Damaged(format!(
            "no batch for offset {} starts at byte {}",
            at.offset, at.position
        ))
    })
}
