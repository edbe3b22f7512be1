//! Owns orphan segments: those of a store that was reset. No log names them any more, but another replica may be
//! damaged where they are intact. So each is kept, and serves repairs, until its records have been replicated again.
//! Test: `the_segments_of_a_store_that_was_reset_serve_repairs_until_they_are_removed`.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::path::PathBuf;
use std::rc::Rc;

use bytes::Bytes;
use ringlane_protocol::{Offset, TopicIdPartition};
use ringlane_runtime::{Disk, Open, yield_if_due};

use crate::data_dir::StoreLocation;
use crate::log::LogName;
use crate::log::producer_tracker::ProducerTracker;
use crate::position::FilePosition;
use crate::store::Store;
use crate::store::files::{FileName, Part};
use crate::verify::repair::RepairRequest;
use crate::verify::repair_source::BatchRun;
use crate::verify::scanner::Scanner;

const SUFFIX: &str = ".orphan";

pub struct Orphan {
    path: PathBuf,
    bytes: u64,
    pub base_offset: Offset,
    /// The base offset of the next orphan, if there is one.
    pub next_offset: Option<Offset>,
    /// The position and offset at which the last read ended, so that the next need not start over.
    cursor: Cell<(FilePosition, Offset)>,
    /// The end offset of the last intact batch, once the file has been read through.
    end_offset: Cell<Option<Offset>>,
}

/// The orphans of each partition, sorted by offset.
#[derive(Default)]
pub(crate) struct OrphanTable(RefCell<BTreeMap<TopicIdPartition, VecDeque<Rc<Orphan>>>>);

impl OrphanTable {
    /// Adds the orphans of one log's directory.
    pub fn add(&self, key: TopicIdPartition, mut found: Vec<Orphan>) {
        found.sort_by(|one, other| one.path.cmp(&other.path));
        let mut found = found.into_iter().peekable();
        while let Some(mut orphan) = found.next() {
            orphan.next_offset = found
                .peek()
                .map(|it| it.base_offset)
                .filter(|&it| it > orphan.base_offset);
            self.0
                .borrow_mut()
                .entry(key)
                .or_default()
                .push_back(Rc::new(orphan));
        }
    }
}

impl Orphan {
    /// `None` unless `name` is that of an orphan in `directory`.
    pub(crate) fn parse(directory: &std::path::Path, name: &str, bytes: u64) -> Option<Self> {
        let base_offset = FileName::parse(name.strip_suffix(SUFFIX)?)?.base_offset;
        Some(Self {
            path: directory.join(name),
            bytes,
            base_offset,
            next_offset: None,
            cursor: Cell::new((FilePosition::ZERO, base_offset)),
            end_offset: Cell::new(None),
        })
    }

    async fn scan_from(&self, disk: &dyn Disk, position: FilePosition) -> io::Result<Scanner> {
        let (file, stored) = (
            disk.open(&self.path, Open::Existing).await?,
            FilePosition(self.bytes).block_floor(),
        );
        Ok(Scanner::new(
            Some(file),
            stored,
            Bytes::new(),
            position..FilePosition::MAX,
        ))
    }

    async fn read(
        &self,
        disk: &dyn Disk,
        repair_request: &RepairRequest,
        max_bytes: usize,
    ) -> Vec<Bytes> {
        let mut expected = match self.cursor.get() {
            cursor @ (_, offset) if offset <= repair_request.offsets.start => cursor,
            _ => (FilePosition::ZERO, self.base_offset),
        };
        let Ok(mut scanner) = self.scan_from(disk, expected.0).await else {
            return Vec::new();
        };
        let mut run = BatchRun::new(repair_request.offsets.start, max_bytes);
        while let Some((position, batch)) = scanner.next_in_order(expected.1, None, |_| true).await
        {
            let header = batch.header;
            expected = (position + header.size as u64, header.end_offset());
            // The leader epoch must match, because the file may still hold batches that were truncated.
            let is_first = run.parts.is_empty() && header.end_offset() > run.next_offset;
            if (is_first && Some(header.leader_epoch()) != repair_request.leader_epoch)
                || !run.offer(batch, repair_request.offsets.end)
            {
                break;
            }
        }
        self.cursor.set(expected);
        run.parts
    }
}

/// Renames the segments of the shard's logs, so that recovery does not remove them as leftovers.
pub(crate) async fn orphan_all(disk: &dyn Disk, location: &StoreLocation) -> io::Result<()> {
    for entry in disk.list(&location.logs)? {
        if LogName::parse(&entry.name).is_some_and(|name| location.holds(name.slot)) {
            let directory = location.logs.join(entry.name);
            for file in disk.list(&directory)? {
                if FileName::parse(&file.name).is_some_and(|name| name.part == Part::Records) {
                    let orphan = directory.join(format!("{}{SUFFIX}", file.name));
                    disk.rename(&directory.join(file.name), &orphan).await?;
                }
            }
            disk.sync_dir(&directory).await?;
        }
    }
    Ok(())
}

impl<S: ProducerTracker> Store<S> {
    pub fn orphans(&self) -> Vec<(TopicIdPartition, Rc<Orphan>)> {
        let orphans = self.orphan_table().0.borrow();
        let all = orphans
            .iter()
            .flat_map(|(key, all)| all.iter().map(|it| (*key, it.clone())));
        all.collect()
    }

    /// As [`Self::read_intact`], from the partition's orphans.
    pub async fn read_orphaned(
        &self,
        key: TopicIdPartition,
        repair_request: &RepairRequest,
        max_bytes: usize,
    ) -> Vec<Bytes> {
        let holds_start = |it: &&Rc<Orphan>| {
            (it.base_offset..it.next_offset.unwrap_or(Offset::MAX))
                .contains(&repair_request.offsets.start)
        };
        let candidates: Vec<_> = {
            let orphans = self.orphan_table().0.borrow();
            let of_partition = orphans.get(&key).into_iter().flatten();
            of_partition.filter(holds_start).cloned().collect()
        };
        for orphan in candidates.iter().rev() {
            let parts = orphan.read(self.disk(), repair_request, max_bytes).await;
            if !parts.is_empty() {
                return parts;
            }
        }
        Vec::new()
    }

    /// The offset after the orphan's last record.
    pub async fn orphan_end(&self, orphan: &Orphan) -> io::Result<Offset> {
        if let Some(known) = orphan.next_offset.or(orphan.end_offset.get()) {
            return Ok(known);
        }
        let mut scanner = orphan.scan_from(self.disk(), FilePosition::ZERO).await?;
        let mut end_offset = orphan.base_offset;
        while let Some((_, batch)) = scanner.next_in_order(end_offset, None, |_| true).await {
            end_offset = batch.header.end_offset();
            yield_if_due().await;
        }
        orphan.end_offset.set(Some(end_offset));
        Ok(end_offset)
    }

    /// Call once the orphan's records are known to be durable elsewhere, or deleted.
    pub async fn remove_orphan(
        &self,
        key: TopicIdPartition,
        orphan: &Rc<Orphan>,
    ) -> io::Result<()> {
        let (disk, directory) = (self.disk(), orphan.path.parent());
        disk.remove_file(&orphan.path).await?;
        let is_last = {
            let mut orphans = self.orphan_table().0.borrow_mut();
            let others = orphans.entry(key).or_default();
            // Orphans go oldest first, so this finds and moves few.
            if let Some(index) = others.iter().position(|it| Rc::ptr_eq(it, orphan)) {
                others.remove(index);
            }
            let is_last = others.iter().all(|other| other.path.parent() != directory);
            if others.is_empty() {
                orphans.remove(&key);
            }
            is_last
        };
        if let Some(directory) = directory.filter(|_| is_last) {
            // The directory stays if someone has put other files in it.
            let _ = disk.remove_dir(directory).await;
        }
        Ok(())
    }
}
