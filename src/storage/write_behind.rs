//! Writes segments' files, after the journal has made the changes durable.

use std::io;
use std::rc::Rc;
use std::time::Duration;

use futures::StreamExt;

use super::error::persist;
use super::files::{FileName, Part};
use super::index::PAGE_ENTRIES;
use super::log::{Derived, Log};
use super::segment::SharedSegment;
use super::store::Store;
use ringlane_runtime::{BLOCK, Flush, Open, now, timeout_at};

/// Segment writes in flight at once: enough for the filesystem to flush them together.
pub(super) const WRITE_DEPTH: usize = 16;
/// A segment is written when it has this much waiting, or sooner if memory or the journal runs short.
const WRITE_BYTES: u64 = 1 << 20;
/// One part in this many of what is unwritten may be at the disk at once.
const BEHIND_SHARE: u64 = 16;
const TIDY_INTERVAL: Duration = Duration::from_secs(10);

impl<S: Derived> Store<S> {
    /// Makes every whole block and page that the segment has now durable in its files.
    pub(super) async fn write_segment(
        &self,
        log: &Log<S>,
        segment: &SharedSegment,
    ) -> io::Result<()> {
        let _writing = log.gate.enter().await;
        if !segment.borrow().is_dirty() {
            return Ok(());
        }
        let (info, position, blocks, first_page, pages) = {
            let segment = segment.borrow();
            let (blocks, pages) = (segment.writable_blocks(), segment.writable_pages());
            (
                segment.info.clone(),
                segment.written,
                blocks,
                segment.index_pages_written,
                pages,
            )
        };
        if !blocks.is_empty() {
            let name = FileName::new(&info, Part::Records);
            let file = match position {
                0 => self.files.create(log, name, Open::Empty).await?,
                _ => match self.files.open(&log.name, name).await {
                    // What the journal holds is kept all the same, so that other logs can go on.
                    Err(error) if error.kind() == io::ErrorKind::NotFound => {
                        log.report_segment_damage(
                            info.id,
                            &format!("a segment is missing: {error}"),
                        );
                        self.files.create(log, name, Open::OrCreate).await?
                    }
                    file => file?,
                },
            };
            let bytes: u64 = blocks.iter().map(|block| block.len() as u64).sum();
            file.write(position, blocks, Flush::Now).await?;
            let (mut segment, stats) = (segment.borrow_mut(), &mut *self.stats.borrow_mut());
            stats.unwritten_bytes -= segment.unwritten_bytes();
            segment.written += bytes;
            stats.unwritten_bytes += segment.unwritten_bytes();
            stats.segment_bytes += bytes;
        }
        if let Some((pages, entries)) = pages {
            let name = FileName::new(&info, Part::Index);
            let file = match self.files.open(&log.name, name).await {
                Ok(file) if first_page > 0 => file,
                // Pages that went missing are rebuilt when they are next read.
                _ => self.files.create(log, name, Open::OrCreate).await?,
            };
            file.write((first_page * BLOCK) as u64, vec![pages], Flush::Now)
                .await?;
            let mut segment = segment.borrow_mut();
            segment.index_pages_written += entries.div_ceil(PAGE_ENTRIES);
            segment.index_tail = segment.index_tail.split_off(entries);
        }
        Ok(())
    }

    /// Writes the segments, and waits out a full disk if it must.
    pub(super) async fn write_segments(&self, segments: &[(Rc<Log<S>>, SharedSegment)]) {
        let write = async |(log, segment): &(Rc<Log<S>>, SharedSegment)| {
            let bytes = || segment.borrow().unwritten_bytes();
            self.behind_ended
                .until(|| self.may_write_behind(bytes()))
                .await;
            let bytes = bytes();
            self.behind_bytes.update(|total| total + bytes);
            persist(async || self.write_segment(log, segment).await).await;
            self.behind_bytes.update(|total| total - bytes);
            self.behind_ended.notify();
        };
        futures::stream::iter(segments)
            .for_each_concurrent(WRITE_DEPTH, write)
            .await;
    }

    /// A commit waits behind whatever the disk has been given, so it is given little unless much is overdue.
    fn may_write_behind(&self, bytes: u64) -> bool {
        let allowance = self.stats.borrow().unwritten_bytes / BEHIND_SHARE;
        self.behind_bytes.get() == 0 || self.behind_bytes.get() + bytes <= allowance
    }

    pub(super) fn consider_writing(&self, log: &Rc<Log<S>>, shared: &SharedSegment) {
        let mut segment = shared.borrow_mut();
        let is_due = segment.sealed || segment.unwritten_bytes() >= WRITE_BYTES;
        if is_due && !std::mem::replace(&mut segment.write_is_due, true) {
            self.due_writes
                .borrow_mut()
                .push((log.clone(), shared.clone()));
            self.writes_due.notify();
        }
    }

    pub(super) fn evict_written(&self) {
        let mut cache = self.cache.borrow_mut();
        cache.evict_written();
        self.room_freed.notify();
        if cache.wants_eviction() {
            self.writes_due.notify();
        }
    }

    pub(super) async fn write_behind_forever(self: Rc<Self>) {
        let mut tidy_at = now() + TIDY_INTERVAL;
        loop {
            let has_work =
                || !self.due_writes.borrow().is_empty() || self.cache.borrow().wants_eviction();
            timeout_at(tidy_at, self.writes_due.until(has_work)).await;
            if now() >= tidy_at {
                tidy_at = now() + TIDY_INTERVAL;
                self.files.close_idle();
                // Keeps this store's claim on the disk up to date for the others.
                self.spare_bytes();
            }
            let due = self.due_writes.take();
            due.iter()
                .for_each(|(_, segment)| segment.borrow_mut().write_is_due = false);
            self.write_segments(&due).await;

            self.evict_written();
            if self.cache.borrow().wants_eviction() {
                let oldest = self.cache.borrow_mut().take_oldest();
                let mut segments: Vec<_> = oldest
                    .iter()
                    .map(|held| (held.log.clone(), held.segment.clone()))
                    .collect();
                segments
                    .sort_by_key(|(log, segment)| (log.name.incarnation, segment.borrow().info.id));
                segments.dedup_by(|(_, one), (_, other)| Rc::ptr_eq(one, other));
                futures::join!(self.write_segments(&segments), self.settled());
                self.cache.borrow_mut().put_back(oldest);
                self.room_freed.notify();
            }
        }
    }
}
