//! Reading batches. Recent ones are slices of the tail cache. Older ones are read into a buffer of
//! their own, which leaves the cache alone, and are checked before anyone sees them.
//!
//! A consumer's read passes over the empty batches that compaction leaves. librdkafka takes an answer without
//! records to mean that its size limit is too small, and in the end reports an error.

use std::io;
use std::ops::Range;

use bytes::Bytes;

use super::ReadError;
use super::error::is_passing;
use super::files::{FileName, Part};
use super::index::{INTERVAL_BYTES, IndexEntry};
use super::log::{Derived, Log};
use super::segment::{Segment, SharedSegment};
use super::store::Store;
use ringlane_protocol::batch::{self, Batch, BatchHeader, HEADER_BYTES};
use ringlane_runtime::{AlignedBuf, BLOCK, block_ceil, block_floor};

/// As many readers as this can each go through a log in order without touching its index.
const CURSORS: usize = 8;

#[derive(Clone, Copy, Debug)]
pub struct Want {
    pub offset: i64,
    /// No batch from here on is returned. It is at most the log's end, and may be past the flushed offset.
    pub end_offset: i64,
    pub max_bytes: usize,
    /// The first batch is returned even if it is larger than `max_bytes`.
    pub at_least_one: bool,
    /// Empty batches at the start are returned too. Followers need their epochs and producers.
    pub every_batch: bool,
}

/// Whole batches of one segment. The first holds the wanted offset, or the next with a record.
/// If there is none before the wanted end, it is an empty batch that takes the reader there.
#[derive(Clone, Debug, Default)]
pub struct Slice {
    pub parts: Vec<Bytes>,
    pub bytes: usize,
    pub first_batch_bytes: usize,
    /// Where the next read starts.
    pub next_offset: i64,
    /// It stops only because its segment does.
    pub ends_segment: bool,
}

impl Slice {
    pub fn batches(&self) -> impl Iterator<Item = Batch> + use<> {
        let bytes = match &self.parts[..] {
            [only] => only.clone(),
            parts => parts.concat().into(),
        };
        batch::batches(&bytes).map(|batch| batch.expect("a slice holds checked batches"))
    }

    /// A reader that got nothing stays where it was.
    fn or_empty(self, want: Want) -> Self {
        if self.bytes > 0 {
            self
        } else {
            Self::empty(want)
        }
    }

    fn empty(want: Want) -> Self {
        Self {
            next_offset: want.offset,
            ..Self::default()
        }
    }
}

pub enum Plan {
    Resident(Slice),
    /// It needs [`Store::read`], which returns at most `bytes` and allocates at most `memory`.
    Stored {
        bytes: usize,
        memory: usize,
    },
}

impl<S: Derived> Log<S> {
    /// Moves on from the ends of segments that have no more records.
    fn past_empty_ends(&self, mut want: Want) -> Want {
        let contents = self.contents.borrow();
        while !want.every_batch
            && let Some(segment) = contents
                .segment_at(want.offset)
                .map(|segment| segment.borrow())
            && (segment.info.records_end..segment.info.next_offset).contains(&want.offset)
            && want.offset < want.end_offset - 1
        {
            want.offset = segment.info.next_offset.min(want.end_offset - 1);
        }
        want
    }

    /// Reads from memory if it can. `want.offset` is within the log.
    pub fn plan(&self, want: Want) -> Plan {
        if want.offset >= want.end_offset || (want.max_bytes < HEADER_BYTES && !want.at_least_one) {
            return Plan::Resident(Slice::empty(want));
        }
        let (contents, from) = (self.contents.borrow(), self.past_empty_ends(want));
        let segment = contents
            .segment_at(from.offset)
            .expect("the offset is within the log")
            .borrow();
        read_resident(&segment, from)
            .map(|slice| Plan::Resident(slice.or_empty(want)))
            .unwrap_or_else(|| {
                let first = if want.at_least_one {
                    segment.info.largest_batch as usize
                } else {
                    0
                };
                let bytes = want.max_bytes.max(first).min(segment.info.bytes as usize);
                let window = (bytes + INTERVAL_BYTES as usize).min(segment.info.bytes as usize);
                Plan::Stored {
                    bytes,
                    memory: window + 2 * BLOCK,
                }
            })
    }
}

fn read_resident(segment: &Segment, want: Want) -> Option<Slice> {
    let (info, batches) = (&segment.info, &segment.resident.batches);
    let relative = |offset: i64| offset.min(info.next_offset) - info.base_offset;
    let mut first = batches
        .partition_point(|batch| i64::from(batch.offset) <= relative(want.offset))
        .checked_sub(1)?;
    let visible =
        batches.partition_point(|batch| i64::from(batch.offset) < relative(want.end_offset));
    let position = |index: usize| {
        batches
            .get(index)
            .map_or(info.bytes, |batch| batch.position.into())
    };
    let is_empty = |index| position(index + 1) - position(index) == HEADER_BYTES as u64;
    while !want.every_batch && first + 1 < visible && is_empty(first) {
        first += 1;
    }
    let limit = position(first).saturating_add(want.max_bytes as u64);
    let fitting = match info.bytes <= limit {
        true => batches.len(),
        false => batches.partition_point(|batch| u64::from(batch.position) <= limit) - 1,
    };
    let end = fitting
        .min(visible)
        .max(first + usize::from(want.at_least_one));
    if end == first {
        return Some(Slice::empty(want));
    }
    let next_offset = batches.get(end).map_or(info.next_offset, |batch| {
        info.base_offset + i64::from(batch.offset)
    });
    Some(Slice {
        parts: segment.resident.views(position(first)..position(end)),
        bytes: (position(end) - position(first)) as usize,
        first_batch_bytes: (position(first + 1) - position(first)) as usize,
        next_offset,
        ends_segment: segment.sealed && end == batches.len(),
    })
}

impl<S: Derived> Store<S> {
    /// Damage is noted for repair, or takes the log offline. If truncation takes any of the wanted offsets, all are gone.
    pub async fn read(&self, log: &Log<S>, mut want: Want) -> Result<Slice, ReadError> {
        let problem = match self.read_once(log, want).await {
            Err(ReadError::Damaged(problem)) => problem,
            outcome => return outcome,
        };
        // A repair may have to wait, and must not keep readers from the batches before the damage.
        while want.max_bytes > 0 {
            want.max_bytes /= 8;
            match self.read_once(log, want).await {
                Err(ReadError::Damaged(_)) => {}
                Ok(slice) if slice.bytes == 0 => break,
                outcome => return outcome,
            }
        }
        Err(ReadError::Damaged(problem))
    }

    async fn read_once(&self, log: &Log<S>, want: Want) -> Result<Slice, ReadError> {
        let from = log.past_empty_ends(want);
        // Records that take the place of truncated ones have another epoch.
        let last_epoch = || log.epoch_at(want.end_offset - 1);
        let (last_cut, wanted_epoch) = (log.last_cut(), last_epoch());
        let read = self.with_segment_at(log, from.offset, async |segment| {
            let is_replaced = log.last_cut() != last_cut && last_epoch() != wanted_epoch;
            if is_replaced || want.end_offset > log.end_offset() {
                return Err(ReadError::Gone);
            }
            match log.plan(from) {
                Plan::Resident(slice) => Ok(slice),
                Plan::Stored { .. } => self.read_stored(log, segment, from).await,
            }
        });
        Ok(read.await?.or_empty(want))
    }

    /// Runs `read` on the segment that holds `offset`, and again if that was replaced or the log was
    /// cut meanwhile.
    pub(super) async fn with_segment_at<T>(
        &self,
        log: &Log<S>,
        offset: i64,
        read: impl AsyncFn(&SharedSegment) -> Result<T, ReadError>,
    ) -> Result<T, ReadError> {
        loop {
            if let Some(problem) = log.damage() {
                return Err(ReadError::Damaged(problem));
            }
            let segment = log.contents.borrow().segment_at(offset).cloned();
            let segment = segment
                .filter(|segment| !segment.borrow().deleted)
                .ok_or(ReadError::Gone)?;
            let last_cut = log.last_cut();
            match read(&segment).await {
                // Its batches were checked against epochs that are no longer theirs.
                _ if log.last_cut() != last_cut => {}
                // Its unwritten end was dropped, and the file may hold a lost write's bytes there.
                _ if segment.borrow().deleted => {}
                Err(ReadError::Damaged(problem)) => {
                    let path = self.files.path(
                        &log.name,
                        FileName::new(&segment.borrow().info, Part::Records),
                    );
                    let (id, problem) = (
                        segment.borrow().info.id,
                        format!("{}: {problem}", path.display()),
                    );
                    log.report_segment_damage(id, &problem);
                    // A segment that has just been replaced is not yet marked as deleted.
                    if log.contents.borrow().damage.segments.contains_key(&id) {
                        return Err(ReadError::Damaged(problem));
                    }
                }
                result => return result,
            }
        }
    }

    /// The slice has one part.
    pub(super) async fn read_stored(
        &self,
        log: &Log<S>,
        segment: &SharedSegment,
        want: Want,
    ) -> Result<Slice, ReadError> {
        let id = segment.borrow().info.id;
        let cursor = {
            let cursors = &mut log.contents.borrow_mut().cursors;
            let found = cursors
                .iter()
                .position(|(segment, at)| (*segment, at.offset) == (id, want.offset));
            found.and_then(|index| cursors.remove(index))
        };
        let (mut at, lead) = match cursor {
            Some((_, at)) => (at, 0),
            None => (
                self.search_index(log, segment, |entry| entry.offset <= want.offset)
                    .await?
                    .1,
                INTERVAL_BYTES,
            ),
        };
        let span = lead.saturating_add(want.max_bytes.max(HEADER_BYTES) as u64);
        let mut window = self
            .bytes_at(log, segment, at.position..at.position.saturating_add(span))
            .await?;
        let mut window_bytes = window.len();
        let last_end = want.end_offset.min(segment.borrow().info.next_offset);
        let first = loop {
            if window.len() < HEADER_BYTES {
                drop(window);
                let end = at.position.saturating_add(span.max(INTERVAL_BYTES));
                window = self.bytes_at(log, segment, at.position..end).await?;
                window_bytes = window.len();
            }
            let header = check_header(log, segment, &window, &at)?;
            let is_skipped = !want.every_batch
                && header.size == HEADER_BYTES
                && header.next_offset() < last_end
                && batch::checksum_matches(&window[..HEADER_BYTES]);
            if header.next_offset() > want.offset && !is_skipped {
                break header;
            }
            window = window.slice(header.size.min(window.len())..);
            at.pass(&header);
        };
        if first.size > want.max_bytes && !want.at_least_one {
            return Ok(Slice::empty(want));
        }
        if first.size > window.len() {
            drop(window);
            window = self
                .bytes_at(log, segment, at.position..at.position + first.size as u64)
                .await?;
            window_bytes = window.len();
        }

        let limit = window.len().min(want.max_bytes.max(first.size));
        let mut bytes = 0;
        while at.offset < want.end_offset && bytes + HEADER_BYTES <= limit {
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
            at.pass(&header);
        }
        let cursors = &mut log.contents.borrow_mut().cursors;
        cursors.truncate(CURSORS - 1);
        cursors.push_front((id, at));
        // A small result must not keep a large buffer alive.
        let part = if bytes < window_bytes / 2 {
            Bytes::copy_from_slice(&window[..bytes])
        } else {
            window.slice(..bytes)
        };
        let segment = segment.borrow();
        Ok(Slice {
            parts: vec![part],
            bytes,
            first_batch_bytes: first.size,
            next_offset: at.offset,
            ends_segment: segment.sealed && at.position == segment.info.bytes,
        })
    }

    /// Part of a segment, unchecked, from its file and from memory. It stops at the segment's end.
    pub(super) async fn bytes_at(
        &self,
        log: &Log<S>,
        segment: &SharedSegment,
        range: Range<u64>,
    ) -> Result<Bytes, ReadError> {
        let (name, start, end, stored_end, resident) = {
            let segment = segment.borrow();
            let end = range.end.min(segment.info.bytes);
            let start = block_floor(range.start.min(end));
            let stored_end = block_ceil(end).min(segment.resident.start()).max(start);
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
            let file = self.files.open(&log.name, name).await.map_err(unreadable)?;
            buffer = file.read(start, stored, buffer).await.map_err(unreadable)?;
            self.stats.borrow_mut().read_bytes += stored as u64;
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

pub(super) fn unreadable(error: io::Error) -> ReadError {
    if is_passing(&error) {
        ReadError::Unavailable(error)
    } else {
        ReadError::Damaged(error.to_string())
    }
}

impl IndexEntry {
    /// Moves from the start of a batch to the start of the next.
    pub(super) fn pass(&mut self, header: &BatchHeader) {
        self.offset = header.next_offset();
        self.position += header.size as u64;
        self.max_timestamp_before = self.max_timestamp_before.max(header.max_timestamp);
    }
}

/// Checks the fields that a batch's checksum leaves out against what the log knows of that place.
pub(super) fn check_header<S: Derived>(
    log: &Log<S>,
    segment: &SharedSegment,
    bytes: &[u8],
    at: &IndexEntry,
) -> Result<BatchHeader, ReadError> {
    let info = &segment.borrow().info;
    let fits = |header: &BatchHeader| {
        header.base_offset == at.offset
            && header.last_offset_delta >= 0
            && header.size <= info.largest_batch as usize
            && at.position + header.size as u64 <= info.bytes
            && log
                .epoch_at(at.offset)
                .is_none_or(|epoch| epoch == header.leader_epoch)
    };
    let header = BatchHeader::parse(bytes).ok().filter(fits);
    header.ok_or_else(|| {
        ReadError::Damaged(format!(
            "no batch for offset {} starts at byte {}",
            at.offset, at.position
        ))
    })
}
