//! The segments of a store that was reset. No log names them any more, but another replica may be
//! damaged where they are intact. So each is kept, and serves repairs, until it has been replaced.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::rc::Rc;

use bytes::Bytes;

use super::data_dir::StorePlace;
use super::files::{FileName, Part};
use super::intact::Run;
use super::log::{Derived, LogName};
use super::repair::RangeWanted;
use super::scanner::Scanner;
use super::store::Store;
use ringlane_protocol::TopicIdPartition;
use ringlane_runtime::{Disk, Open, block_floor, yield_if_due};

const SUFFIX: &str = ".orphan";

pub struct Orphan {
    path: PathBuf,
    bytes: u64,
    pub base_offset: i64,
    /// Where the next one begins, if there is one.
    pub next_offset: Option<i64>,
    /// The position and offset at which the last read ended, so that the next need not start over.
    cursor: Cell<(u64, i64)>,
    /// Of its last intact batch, once it has been read through.
    end_offset: Cell<Option<i64>>,
}

/// For each partition, by offset.
pub(super) type Orphans = BTreeMap<TopicIdPartition, Vec<Rc<Orphan>>>;

impl Orphan {
    /// `None` unless `name` is that of an orphan in `directory`.
    pub(super) fn parse(directory: &std::path::Path, name: &str, bytes: u64) -> Option<Self> {
        let base_offset = FileName::parse(name.strip_suffix(SUFFIX)?)?.base_offset;
        Some(Self {
            path: directory.join(name),
            bytes,
            base_offset,
            next_offset: None,
            cursor: Cell::new((0, base_offset)),
            end_offset: Cell::new(None),
        })
    }

    /// Adds those of one log's directory.
    pub(super) fn collect(orphans: &mut Orphans, key: TopicIdPartition, mut found: Vec<Self>) {
        found.sort_by(|one, other| one.path.cmp(&other.path));
        let mut found = found.into_iter().peekable();
        while let Some(mut orphan) = found.next() {
            orphan.next_offset = found
                .peek()
                .map(|it| it.base_offset)
                .filter(|&it| it > orphan.base_offset);
            orphans.entry(key).or_default().push(Rc::new(orphan));
        }
    }

    async fn scan_from(&self, disk: &dyn Disk, position: u64) -> io::Result<Scanner> {
        let (file, stored) = (
            disk.open(&self.path, Open::Existing).await?,
            block_floor(self.bytes),
        );
        Ok(Scanner::new(
            Some(file),
            stored,
            Bytes::new(),
            position..u64::MAX,
        ))
    }

    async fn read(&self, disk: &dyn Disk, wanted: &RangeWanted, max_bytes: usize) -> Vec<Bytes> {
        let mut expected = match self.cursor.get() {
            cursor @ (_, offset) if offset <= wanted.offsets.start => cursor,
            _ => (0, self.base_offset),
        };
        let Ok(mut scanner) = self.scan_from(disk, expected.0).await else {
            return Vec::new();
        };
        let mut run = Run::new(wanted.offsets.start, max_bytes);
        while let Some((position, batch)) = scanner.next_in_order(expected.1, None, |_| true).await
        {
            let header = batch.header;
            expected = (position + header.size as u64, header.next_offset());
            // It may be a batch that a truncation had cut off.
            let is_first = run.parts.is_empty() && header.next_offset() > run.next_offset;
            if (is_first && Some(header.leader_epoch) != wanted.leader_epoch)
                || !run.offer(batch, wanted.offsets.end)
            {
                break;
            }
        }
        self.cursor.set(expected);
        run.parts
    }
}

/// Renames the segments of the place's logs, so that the sweep leaves them.
pub(super) async fn orphan_all(disk: &dyn Disk, place: &StorePlace) -> io::Result<()> {
    for entry in disk.list(&place.logs)? {
        if LogName::parse(&entry.name).is_some_and(|name| place.holds(name.slot)) {
            let directory = place.logs.join(entry.name);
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

impl<S: Derived> Store<S> {
    pub fn orphans(&self) -> Vec<(TopicIdPartition, Rc<Orphan>)> {
        let orphans = self.orphans.borrow();
        let all = orphans
            .iter()
            .flat_map(|(key, all)| all.iter().map(|it| (*key, it.clone())));
        all.collect()
    }

    /// As [`Self::read_intact`], from the partition's orphans.
    pub async fn read_orphaned(
        &self,
        key: TopicIdPartition,
        wanted: &RangeWanted,
        max_bytes: usize,
    ) -> Vec<Bytes> {
        let orphans = self.orphans.borrow().get(&key).cloned().unwrap_or_default();
        for orphan in orphans.iter().rev() {
            if (orphan.base_offset..orphan.next_offset.unwrap_or(i64::MAX))
                .contains(&wanted.offsets.start)
            {
                let parts = orphan.read(&*self.files.disk, wanted, max_bytes).await;
                if !parts.is_empty() {
                    return parts;
                }
            }
        }
        Vec::new()
    }

    /// The offset after the orphan's last record.
    pub async fn orphan_end(&self, orphan: &Orphan) -> io::Result<i64> {
        if let Some(known) = orphan.next_offset.or(orphan.end_offset.get()) {
            return Ok(known);
        }
        let mut scanner = orphan.scan_from(&*self.files.disk, 0).await?;
        let mut end_offset = orphan.base_offset;
        while let Some((_, batch)) = scanner.next_in_order(end_offset, None, |_| true).await {
            end_offset = batch.header.next_offset();
            yield_if_due().await;
        }
        orphan.end_offset.set(Some(end_offset));
        Ok(end_offset)
    }

    /// For when its records are known to be durable elsewhere, or deleted.
    pub async fn remove_orphan(
        &self,
        key: TopicIdPartition,
        orphan: &Rc<Orphan>,
    ) -> io::Result<()> {
        let (disk, directory) = (&self.files.disk, orphan.path.parent());
        disk.remove_file(&orphan.path).await?;
        let is_last = {
            let mut orphans = self.orphans.borrow_mut();
            let others = orphans.entry(key).or_default();
            others.retain(|other| !Rc::ptr_eq(other, orphan));
            let is_last = others.iter().all(|other| other.path.parent() != directory);
            if others.is_empty() {
                orphans.remove(&key);
            }
            is_last
        };
        if let Some(directory) = directory.filter(|_| is_last) {
            // It stays if someone has put other files in it.
            let _ = disk.remove_dir(directory).await;
        }
        Ok(())
    }
}
