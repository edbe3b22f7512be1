//! Searching a segment's index, mending it, and finding records by time.

use bytes::{Buf, Bytes};

use super::ReadError;
use super::files::{FileName, Part};
use super::index::{self, IndexEntry, PAGE_ENTRIES};
use super::log::{Derived, Log};
use super::pace::paced;
use super::read::{Want, check_header};
use super::segment::{Segment, SharedSegment};
use super::store::Store;
use ringlane_protocol::batch::{Batch, HEADER_BYTES, NO_TIMESTAMP};
use ringlane_runtime::{AlignedBuf, BLOCK, Flush, Open, yield_if_due};

const SCAN_BYTES: usize = 128 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TimedOffset {
    pub offset: i64,
    pub timestamp: i64,
    pub leader_epoch: i32,
}

fn start_of(segment: &Segment) -> IndexEntry {
    IndexEntry {
        offset: segment.info.base_offset,
        position: 0,
        max_timestamp_before: NO_TIMESTAMP,
    }
}

/// The last entry that `holds`, and its number if the first of `entries` is number `before + 1`.
fn last_where(
    entries: &[IndexEntry],
    before: usize,
    holds: &impl Fn(&IndexEntry) -> bool,
) -> Option<(usize, IndexEntry)> {
    let count = entries.partition_point(holds);
    Some((before + count, *entries[..count].last()?))
}

impl<S: Derived> Store<S> {
    /// How many entries `holds` is true of, which must be a prefix, and the last of them. Without
    /// one, the segment's start.
    pub(super) async fn search_index(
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

    /// Accounts in `part` for the batches of `segment` that follow its own and end by `end_offset`.
    pub(super) async fn retrace(
        &self,
        log: &Log<S>,
        segment: &SharedSegment,
        part: &mut Segment,
        end_offset: i64,
    ) -> Result<(), ReadError> {
        let mut window = Bytes::new();
        while part.info.next_offset < end_offset {
            let at = IndexEntry {
                offset: part.info.next_offset,
                position: part.info.bytes,
                max_timestamp_before: part.info.max_timestamp,
            };
            if window.len() < HEADER_BYTES {
                let range = at.position..at.position + SCAN_BYTES as u64;
                window = self.bytes_at(log, segment, range).await?;
                part.resident.batches.clear();
            }
            let header = check_header(log, segment, &window, &at)?;
            if header.next_offset() > end_offset {
                break;
            }
            part.note_batch(&header, 0);
            window.advance(header.size.min(window.len()));
        }
        Ok(())
    }

    /// Reads the whole index, and rebuilds it if it is damaged. Returns the bytes that it read.
    pub(super) async fn check_index(&self, log: &Log<S>, segment: &SharedSegment) -> u64 {
        let pages = segment.borrow().index_pages_written;
        for page in 0..pages {
            let is_intact = paced(self.read_page(log, segment, page)).await.is_some();
            if !is_intact && !segment.borrow().deleted {
                // It fails only if the segment has since been damaged or cut, which a reader then meets.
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
            .files
            .open(&log.name, FileName::new(&info, Part::Index))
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

    /// Works the index out from the segment's batches, writes it again, and returns all of it.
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
        self.retrace(log, segment, &mut rebuilt, info.next_offset)
            .await?;

        let (entries, name) = (rebuilt.index_tail, FileName::new(&info, Part::Index));
        let _writing = log.gate.enter().await;
        if !segment.borrow().deleted {
            let blocks = index::encode_pages(
                info.id,
                0,
                &entries[..entries.len().min(pages * PAGE_ENTRIES)],
            );
            let write = async {
                self.files
                    .create(log, name, Open::OrCreate)
                    .await?
                    .write(0, vec![blocks], Flush::Now)
                    .await
            };
            let outcome = write.await;
            tracing::warn!(path = ?self.files.path(&log.name, name), ?outcome, "rebuilt an unreadable index");
        }
        Ok(entries)
    }

    /// The first record before `end_offset` whose timestamp is at least `timestamp`.
    pub async fn find_by_time(
        &self,
        log: &Log<S>,
        timestamp: i64,
        end_offset: i64,
    ) -> Result<Option<TimedOffset>, ReadError> {
        for segment in log
            .segments()
            .into_iter()
            .filter(|segment| segment.max_timestamp >= timestamp)
        {
            let from = self
                .floor_at(log, segment.base_offset, |entry| {
                    entry.max_timestamp_before < timestamp
                })
                .await?;
            let find = |batch: &Batch, start_offset: i64| {
                (batch.header.max_timestamp >= timestamp)
                    .then(|| first_record(batch, timestamp, start_offset))?
            };
            if let Some(found) = self
                .scan(log, from.offset, segment.next_offset.min(end_offset), find)
                .await?
            {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    /// The first record with the largest timestamp, of those before `end_offset`.
    pub async fn find_latest_time(
        &self,
        log: &Log<S>,
        end_offset: i64,
    ) -> Result<Option<TimedOffset>, ReadError> {
        let layout = || {
            let ids: Vec<u64> = log.segments().iter().map(|segment| segment.id).collect();
            (log.start_offset(), ids)
        };
        loop {
            let before = layout();
            let largest = self.largest_timestamp(log, end_offset).await?;
            if largest < 0 {
                return Ok(None);
            }
            // That record may be deleted before it is found.
            let found = self.find_by_time(log, largest, end_offset).await?;
            if found.is_some() || layout() == before {
                return Ok(found);
            }
        }
    }

    async fn largest_timestamp(&self, log: &Log<S>, end_offset: i64) -> Result<i64, ReadError> {
        let mut largest = NO_TIMESTAMP;
        for segment in log.segments().into_iter().rev() {
            if segment.base_offset >= end_offset || segment.max_timestamp <= largest {
                continue;
            }
            let mut from = segment.base_offset;
            if from >= log.start_offset() {
                if segment.next_offset <= end_offset {
                    largest = segment.max_timestamp;
                    continue;
                }
                let floor = self
                    .floor_at(log, from, |entry| entry.offset <= end_offset)
                    .await?;
                (from, largest) = (floor.offset, largest.max(floor.max_timestamp_before));
            }
            let note = |batch: &Batch, start_offset: i64| {
                let has_deleted_records = batch.header.base_offset < start_offset;
                let visible = if has_deleted_records {
                    largest_from(batch, start_offset)
                } else {
                    batch.header.max_timestamp
                };
                largest = largest.max(visible);
                None::<()>
            };
            self.scan(log, from, segment.next_offset.min(end_offset), note)
                .await?;
        }
        Ok(largest)
    }

    async fn floor_at(
        &self,
        log: &Log<S>,
        offset: i64,
        holds: impl Fn(&IndexEntry) -> bool,
    ) -> Result<IndexEntry, ReadError> {
        match self
            .with_segment_at(log, offset, async |segment| {
                Ok(self.search_index(log, segment, &holds).await?.1)
            })
            .await
        {
            Err(ReadError::Gone) => Ok(IndexEntry {
                offset,
                position: 0,
                max_timestamp_before: NO_TIMESTAMP,
            }),
            floor => floor,
        }
    }

    /// Shows `visit` each batch and the log's start, until it gives a value. Deleted records are passed over.
    pub async fn scan<T>(
        &self,
        log: &Log<S>,
        mut offset: i64,
        end_offset: i64,
        mut visit: impl FnMut(&Batch, i64) -> Option<T>,
    ) -> Result<Option<T>, ReadError> {
        loop {
            offset = offset.max(log.start_offset());
            if offset >= end_offset {
                return Ok(None);
            }
            let slice = match self
                .read(
                    log,
                    Want {
                        offset,
                        end_offset,
                        max_bytes: SCAN_BYTES,
                        at_least_one: true,
                        every_batch: false,
                    },
                )
                .await
            {
                Err(ReadError::Gone) if offset < log.start_offset() => continue,
                slice => slice?,
            };
            for batch in slice.batches() {
                if let Some(found) = visit(&batch, log.start_offset()) {
                    return Ok(Some(found));
                }
                yield_if_due().await;
            }
            offset = slice.next_offset;
        }
    }
}

fn first_record(batch: &Batch, timestamp: i64, start_offset: i64) -> Option<TimedOffset> {
    let mut records = batch.records().ok()?;
    let (offset, timestamp) = std::iter::from_fn(|| records.next_place())
        .find(|&(offset, time)| time >= timestamp && offset >= start_offset)?;
    Some(TimedOffset {
        offset,
        timestamp,
        leader_epoch: batch.header.leader_epoch,
    })
}

fn largest_from(batch: &Batch, start_offset: i64) -> i64 {
    let Ok(mut records) = batch.records() else {
        return NO_TIMESTAMP;
    };
    std::iter::from_fn(|| records.next_place())
        .filter(|&(offset, _)| offset >= start_offset)
        .fold(NO_TIMESTAMP, |largest, (_, timestamp)| {
            largest.max(timestamp)
        })
}
