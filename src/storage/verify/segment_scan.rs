//! Verifying every batch of a segment or a log, and going on past any damage.

use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::rc::Rc;

use ringlane_protocol::Offset;
use ringlane_protocol::batch::{Batch, BatchHeader};
use ringlane_runtime::{Open, ReadOnlyDisk};

use crate::data_dir::StoreLocation;
use crate::error::{OpenError, is_transient};
use crate::log::Log;
use crate::log::producer_tracker::ProducerTracker;
use crate::log::segment::SharedSegment;
use crate::log::segment_info::SegmentInfo;
use crate::position::FilePosition;
use crate::store::files::{FileName, Part};
use crate::store::space::SpaceClaims;
use crate::store::{Limits, Store};
use crate::verify::scanner::Scanner;

/// The size of one read in a running store. It delays a journal commit by no more than a bulk append does.
pub(super) const ONLINE_WINDOW_BYTES: usize = 256 << 10;

/// A range of a segment that holds no intact batch.
#[derive(Clone, Debug)]
pub struct Hole {
    pub file: PathBuf,
    pub positions: Range<FilePosition>,
    pub offsets: Range<Offset>,
}

pub enum ScanItem {
    Batch(Batch),
    Hole(Hole),
}

/// Yields the intact batches and the holes of one segment, in order.
pub(crate) struct SegmentScan<'a, S> {
    log: &'a Log<S>,
    info: SegmentInfo,
    file: PathBuf,
    scanner: Scanner,
    position: FilePosition,
    offset: Offset,
    /// The batch that ended a hole.
    held: Option<Batch>,
}

impl<S: ProducerTracker> SegmentScan<'_, S> {
    pub async fn next(&mut self) -> Option<ScanItem> {
        if self.held.is_none() {
            let (log, info, offset) = (self.log, &self.info, &self.offset);
            let fits = |header: &BatchHeader| {
                header.end_offset() <= info.next_offset
                    && header.size <= info.largest_batch as usize
                    && log
                        .epoch_at(header.base_offset())
                        .is_none_or(|epoch| epoch == header.leader_epoch())
            };
            let found = self
                .scanner
                .next_in_order(*offset, Some(info.next_offset), fits);
            let (position, batch) = found.await.unzip();
            let hole = Hole {
                file: self.file.clone(),
                positions: self.position..position.unwrap_or(info.end_position()),
                offsets: *offset
                    ..batch
                        .as_ref()
                        .map_or(info.next_offset, |it| it.header.base_offset()),
            };
            (self.position, self.offset, self.held) = (hole.positions.end, hole.offsets.end, batch);
            if !hole.positions.is_empty() {
                return Some(ScanItem::Hole(hole));
            }
        }
        let batch = self.held.take()?;
        self.position += batch.header.size as u64;
        self.offset = batch.header.end_offset();
        Some(ScanItem::Batch(batch))
    }
}

impl<S: ProducerTracker> Store<S> {
    /// The store as a start would recover it. Nothing on disk changes.
    pub async fn open_to_read(location: &StoreLocation, limits: Limits) -> Result<Self, OpenError> {
        Self::recover(
            Rc::new(ReadOnlyDisk),
            location,
            limits,
            SpaceClaims::default(),
        )
        .await
    }

    pub fn segment_path(&self, log: &Log<S>, segment: &SegmentInfo) -> PathBuf {
        self.files()
            .path(log.name(), FileName::new(segment, Part::Records))
    }

    pub async fn verify_log<E: From<io::Error>>(
        &self,
        log: &Log<S>,
        mut visit: impl FnMut(ScanItem) -> Result<(), E>,
    ) -> Result<(), E> {
        let segments = log.contents().segments().clone();
        for segment in &segments {
            let mut scan = self.scan_segment(log, segment).await?;
            while let Some(item) = scan.next().await {
                visit(item)?;
            }
        }
        Ok(())
    }

    /// Scans a running store's segment, from its start or from a little before `offset`. Everything that has been
    /// written is read from the file, which is opened anew in case it has been removed.
    pub(super) async fn scan_segment_file<'a>(
        &self,
        log: &'a Log<S>,
        segment: &SharedSegment,
        offset: Option<Offset>,
    ) -> io::Result<SegmentScan<'a, S>> {
        let mut start = (FilePosition::ZERO, segment.borrow().info.base_offset);
        if let Some(offset) = offset.filter(|&offset| offset > start.1)
            && let Ok((_, entry)) = self
                .search_index(log, segment, |it| it.offset <= offset)
                .await
        {
            start = (entry.position, entry.offset);
        }
        let (info, stored, tail) = {
            let segment = segment.borrow();
            let (stored, end) = (
                segment.written.max(segment.resident.start()),
                segment.info.end_position(),
            );
            (
                segment.info.clone(),
                stored,
                segment.resident.to_vec(stored.min(end)..end),
            )
        };
        let path = self
            .files()
            .path(log.name(), FileName::new(&info, Part::Records));
        let file = match self.disk().open(&path, Open::Existing).await {
            Err(error) if is_transient(&error) => return Err(error),
            opened => opened.ok(),
        };
        let mut scanner = Scanner::new(file, stored, tail.into(), start.0..info.end_position());
        scanner.window_bytes = ONLINE_WINDOW_BYTES;
        Ok(SegmentScan {
            log,
            file: path,
            scanner,
            position: start.0,
            offset: start.1,
            held: None,
            info,
        })
    }

    pub(super) async fn scan_segment<'a>(
        &self,
        log: &'a Log<S>,
        segment: &SharedSegment,
    ) -> io::Result<SegmentScan<'a, S>> {
        let (info, stored, tail) = {
            let segment = segment.borrow();
            let (stored, end) = (segment.resident.start(), segment.info.end_position());
            (
                segment.info.clone(),
                stored,
                segment.resident.to_vec(stored.min(end)..end),
            )
        };
        let name = FileName::new(&info, Part::Records);
        let file = match self.files().open(log.name(), name).await {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            opened => Some(opened?),
        };
        Ok(SegmentScan {
            log,
            file: self.files().path(log.name(), name),
            scanner: Scanner::new(
                file,
                stored,
                tail.into(),
                FilePosition::ZERO..info.end_position(),
            ),
            position: FilePosition::ZERO,
            offset: info.base_offset,
            held: None,
            info,
        })
    }
}
