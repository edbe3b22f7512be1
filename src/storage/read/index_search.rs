//! Searching a segment's index. A damaged index is rebuilt from the segment, so it never loses records.

use bytes::{Buf, Bytes};
use ringlane_protocol::batch::HEADER_BYTES;
use ringlane_protocol::{Offset, Timestamp};
use ringlane_runtime::{AlignedBuf, BLOCK, Flush, Open};

use crate::error::ReadError;
use crate::log::index::{IndexEntry, PAGE_ENTRIES};
use crate::log::producer_tracker::ProducerTracker;
use crate::log::segment::{Segment, SharedSegment};
use crate::log::{Log, index};
use crate::position::FilePosition;
use crate::read::SCAN_BYTES;
use crate::read::segment_file::check_header;
use crate::store::Store;
use crate::store::files::{FileName, Part};
use crate::throttle::throttled;

fn start_of(segment: &Segment) -> IndexEntry {
    IndexEntry::new(segment.info.base_offset, FilePosition::ZERO, None)
}

/// The last entry for which `holds` is true, and its number if the first of `entries` is number `before + 1`.
fn last_where(
    entries: &[IndexEntry],
    before: usize,
    holds: &impl Fn(&IndexEntry) -> bool,
) -> Option<(usize, IndexEntry)> {
    let count = entries.partition_point(holds);
    Some((before + count, *entries[..count].last()?))
}

impl<S: ProducerTracker> Store<S> {
    /// The number of entries for which `holds` is true, which must be a prefix of the index, and the last of them.
    /// If there is none, the segment's start.
    pub(crate) async fn search_index(
        &self,
        log: &Log<S>,
        segment: &SharedSegment,
        holds: impl Fn(&IndexEntry) -> bool,
    ) -> Result<(usize, IndexEntry), ReadError> {
        let mut pages = 0..segment.borrow().index_pages_written;
        let before_tail = pages.end * PAGE_ENTRIES;
        if let Some(found) = last_where(&segment.borrow().index_tail, before_tail, &holds) {
            return Ok(found);
        }
        let mut found = (0, start_of(&segment.borrow()));
        while !pages.is_empty() {
            let page = pages.start.midpoint(pages.end);
            let entries = match self.read_page(log, segment, page).await {
                Some(entries) => entries,
                None => {
                    let entries = self.rebuild_index(log, segment).await?;
                    return Ok(last_where(&entries, 0, &holds).unwrap_or(found));
                }
            };
            match last_where(&entries, page * PAGE_ENTRIES, &holds) {
                Some(last) if entries.last() != Some(&last.1) => return Ok(last),
                Some(last) => (found, pages.start) = (last, page + 1),
                None => pages.end = page,
            }
        }
        Ok(found)
    }

    /// Extends `part`, which describes a prefix of `segment`, by the following batches that end by `end_offset`.
    pub(crate) async fn extend_prefix(
        &self,
        log: &Log<S>,
        segment: &SharedSegment,
        part: &mut Segment,
        end_offset: Offset,
    ) -> Result<(), ReadError> {
        let mut window = Bytes::new();
        while part.info.next_offset < end_offset {
            let at = IndexEntry::new(
                part.info.next_offset,
                part.info.end_position(),
                part.info.max_timestamp,
            );
            if window.len() < HEADER_BYTES {
                let range = at.position..at.position + SCAN_BYTES as u64;
                window = self.bytes_at(log, segment, range).await?;
                part.resident.batches.clear();
            }
            let header = check_header(log, segment, &window, &at)?;
            if header.end_offset() > end_offset {
                break;
            }
            part.note_batch(&header, Timestamp::ZERO);
            window.advance(header.size.min(window.len()));
        }
        Ok(())
    }

    /// Reads the whole index, and rebuilds it if it is damaged. Returns the bytes that it read.
    pub(crate) async fn check_index(&self, log: &Log<S>, segment: &SharedSegment) -> u64 {
        let pages = segment.borrow().index_pages_written;
        for page in 0..pages {
            let is_intact = throttled(self.read_page(log, segment, page))
                .await
                .is_some();
            if !is_intact && !segment.borrow().deleted {
                // This fails only if the segment has since been damaged or truncated, which a reader will find.
                let _ = self.rebuild_index(log, segment).await;
                return segment.borrow().info.bytes;
            }
        }
        (pages * BLOCK) as u64
    }

    async fn read_page(
        &self,
        log: &Log<S>,
        segment: &SharedSegment,
        page: usize,
    ) -> Option<Vec<IndexEntry>> {
        let info = segment.borrow().info.clone();
        let file = self
            .files()
            .open(log.name(), FileName::new(&info, Part::Index))
            .await
            .ok()?;
        let block = file
            .read(
                (page * BLOCK) as u64,
                BLOCK,
                AlignedBuf::with_capacity(BLOCK),
            )
            .await
            .ok()?;
        let count = (info.index_entries as usize - page * PAGE_ENTRIES).min(PAGE_ENTRIES);
        index::decode_page(info.id, page, &block, count)
    }

    /// Rebuilds the index from the segment's batches, writes it, and returns all its entries.
    async fn rebuild_index(
        &self,
        log: &Log<S>,
        segment: &SharedSegment,
    ) -> Result<Vec<IndexEntry>, ReadError> {
        let (info, pages) = (
            segment.borrow().info.clone(),
            segment.borrow().index_pages_written,
        );
        let mut rebuilt = Segment::empty(info.id, info.base_offset);
        self.extend_prefix(log, segment, &mut rebuilt, info.next_offset)
            .await?;

        let (entries, name) = (rebuilt.index_tail, FileName::new(&info, Part::Index));
        let _writing = log.file_lock().enter().await;
        if !segment.borrow().deleted {
            let blocks = index::encode_pages(
                info.id,
                0,
                &entries[..entries.len().min(pages * PAGE_ENTRIES)],
            );
            let write = async {
                self.files()
                    .create(log, name, Open::OrCreate)
                    .await?
                    .write(0, vec![blocks], Flush::Now)
                    .await
            };
            let outcome = write.await;
            tracing::warn!(path = ?self.files().path(log.name(), name), ?outcome, "rebuilt an unreadable index");
        }
        Ok(entries)
    }
}
