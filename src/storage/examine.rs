//! Checking every batch of a log, past any damage.

use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::rc::Rc;

use super::error::is_passing;
use super::files::{FileName, Part};
use super::log::{Derived, Log};
use super::scanner::Scanner;
use super::segment::SharedSegment;
use super::store::{Limits, Store};
use super::{OpenError, SpaceClaims, StorePlace};
use ringlane_protocol::batch::{Batch, BatchHeader};
use ringlane_runtime::{Open, ReadOnlyDisk};
use ringlane_schema::storage::SegmentInfoT;

/// One read of a running store keeps the disk from the journal for no longer than a bulk append does.
pub(super) const ONLINE_WINDOW_BYTES: usize = 256 << 10;

/// A stretch of a segment that holds no intact batch.
#[derive(Clone, Debug)]
pub struct Hole {
    pub file: PathBuf,
    pub positions: Range<u64>,
    pub offsets: Range<i64>,
}

pub enum Finding {
    Batch(Batch),
    Hole(Hole),
}

/// Goes through one segment, in order.
pub(super) struct Walk<'a, S> {
    log: &'a Log<S>,
    info: SegmentInfoT,
    file: PathBuf,
    scanner: Scanner,
    position: u64,
    offset: i64,
    /// The batch that ended a hole.
    held: Option<Batch>,
}

impl<S: Derived> Walk<'_, S> {
    pub async fn next(&mut self) -> Option<Finding> {
        if self.held.is_none() {
            let (log, info, offset) = (self.log, &self.info, &self.offset);
            let fits = |header: &BatchHeader| {
                header.next_offset() <= info.next_offset
                    && header.size <= info.largest_batch as usize
                    && log
                        .epoch_at(header.base_offset)
                        .is_none_or(|epoch| epoch == header.leader_epoch)
            };
            let found = self
                .scanner
                .next_in_order(*offset, Some(info.next_offset), fits);
            let (position, batch) = found.await.unzip();
            let hole = Hole {
                file: self.file.clone(),
                positions: self.position..position.unwrap_or(info.bytes),
                offsets: *offset
                    ..batch
                        .as_ref()
                        .map_or(info.next_offset, |it| it.header.base_offset),
            };
            (self.position, self.offset, self.held) = (hole.positions.end, hole.offsets.end, batch);
            if !hole.positions.is_empty() {
                return Some(Finding::Hole(hole));
            }
        }
        let batch = self.held.take()?;
        self.position += batch.header.size as u64;
        self.offset = batch.header.next_offset();
        Some(Finding::Batch(batch))
    }
}

impl<S: Derived> Store<S> {
    /// The store as a start would recover it. Nothing on disk changes.
    pub async fn open_to_read(place: &StorePlace, limits: Limits) -> Result<Self, OpenError> {
        Self::recover(Rc::new(ReadOnlyDisk), place, limits, SpaceClaims::default()).await
    }

    pub fn segment_path(&self, log: &Log<S>, segment: &SegmentInfoT) -> PathBuf {
        self.files
            .path(&log.name, FileName::new(segment, Part::Records))
    }

    pub async fn examine<E: From<io::Error>>(
        &self,
        log: &Log<S>,
        mut visit: impl FnMut(Finding) -> Result<(), E>,
    ) -> Result<(), E> {
        let segments = log.contents.borrow().segments.clone();
        for segment in &segments {
            let mut walk = self.walk(log, segment).await?;
            while let Some(finding) = walk.next().await {
                visit(finding)?;
            }
        }
        Ok(())
    }

    /// Walks a running store's segment, from its start or from a little before `offset`. All that has
    /// been written is read from the file, which is opened anew in case it has been removed.
    pub(super) async fn walk_file<'a>(
        &self,
        log: &'a Log<S>,
        segment: &SharedSegment,
        offset: Option<i64>,
    ) -> io::Result<Walk<'a, S>> {
        let mut start = (0, segment.borrow().info.base_offset);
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
                segment.info.bytes,
            );
            (
                segment.info.clone(),
                stored,
                segment.resident.to_vec(stored.min(end)..end),
            )
        };
        let path = self
            .files
            .path(&log.name, FileName::new(&info, Part::Records));
        let file = match self.files.disk.open(&path, Open::Existing).await {
            Err(error) if is_passing(&error) => return Err(error),
            opened => opened.ok(),
        };
        let mut scanner = Scanner::new(file, stored, tail.into(), start.0..info.bytes);
        scanner.window_bytes = ONLINE_WINDOW_BYTES;
        Ok(Walk {
            log,
            file: path,
            scanner,
            position: start.0,
            offset: start.1,
            held: None,
            info,
        })
    }

    pub(super) async fn walk<'a>(
        &self,
        log: &'a Log<S>,
        segment: &SharedSegment,
    ) -> io::Result<Walk<'a, S>> {
        let (info, stored, tail) = {
            let segment = segment.borrow();
            let (stored, end) = (segment.resident.start(), segment.info.bytes);
            (
                segment.info.clone(),
                stored,
                segment.resident.to_vec(stored.min(end)..end),
            )
        };
        let name = FileName::new(&info, Part::Records);
        let file = match self.files.open(&log.name, name).await {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            opened => Some(opened?),
        };
        Ok(Walk {
            log,
            file: self.files.path(&log.name, name),
            scanner: Scanner::new(file, stored, tail.into(), 0..info.bytes),
            position: 0,
            offset: info.base_offset,
            held: None,
            info,
        })
    }
}
