//! Owns the queue of segments that are due to be written, and the task that writes them. The journal has already
//! made their changes durable, so no acknowledgement waits for this task.

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::Rc;
use std::time::Duration;

use futures::StreamExt;
use ringlane_runtime::{BLOCK, Flush, Open, Signal, now, timeout_at};

use crate::error::retry_transient;
use crate::log::Log;
use crate::log::index::PAGE_ENTRIES;
use crate::log::producer_tracker::ProducerTracker;
use crate::log::segment::SharedSegment;
use crate::position::FilePosition;
use crate::store::Store;
use crate::store::files::{FileName, Part};

/// Segment writes in flight at once: enough for the filesystem to flush them together.
pub(crate) const WRITE_DEPTH: usize = 16;
/// A segment is written when it has this much waiting, or sooner if memory or the journal runs short.
const WRITE_BYTES: u64 = 1 << 20;
/// At most the unwritten bytes divided by this may be in flight at once.
const BEHIND_SHARE: u64 = 16;
const TIDY_INTERVAL: Duration = Duration::from_secs(10);

pub(crate) struct WriteBehind<S> {
    due: RefCell<Vec<(Rc<Log<S>>, SharedSegment)>>,
    work_arrived: Signal,
    in_flight_bytes: Cell<u64>,
    write_ended: Signal,
}

impl<S> WriteBehind<S> {
    pub fn new() -> Self {
        Self {
            due: RefCell::default(),
            work_arrived: Signal::default(),
            in_flight_bytes: Cell::new(0),
            write_ended: Signal::default(),
        }
    }

    /// Makes the task look for segments to write and chunks to evict.
    pub fn wake(&self) {
        self.work_arrived.notify();
    }

    /// Queues the segment if it is sealed or has enough unwritten bytes.
    pub fn consider_writing(&self, log: &Rc<Log<S>>, shared: &SharedSegment) {
        let mut segment = shared.borrow_mut();
        let is_due = segment.sealed || segment.unwritten_bytes() >= WRITE_BYTES;
        if is_due && !std::mem::replace(&mut segment.write_is_due, true) {
            self.due.borrow_mut().push((log.clone(), shared.clone()));
            self.wake();
        }
    }

    /// A journal commit waits behind every write in flight, so few are allowed unless much is unwritten.
    fn may_write(&self, bytes: u64, unwritten_bytes: u64) -> bool {
        let allowance = unwritten_bytes / BEHIND_SHARE;
        self.in_flight_bytes.get() == 0 || self.in_flight_bytes.get() + bytes <= allowance
    }
}

impl<S: ProducerTracker> Store<S> {
    /// Makes every whole block and page that the segment has now durable in its files.
    pub(crate) async fn write_segment(
        &self,
        log: &Log<S>,
        segment: &SharedSegment,
    ) -> io::Result<()> {
        let _writing = log.file_lock().enter().await;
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
                FilePosition::ZERO => self.files().create(log, name, Open::Empty).await?,
                _ => match self.files().open(log.name(), name).await {
                    // The file was removed under the running store. The log is marked as damaged and the write goes
                    // on, so that checkpoints and other logs are not blocked. Test:
                    // `a_segment_removed_under_a_running_store_takes_only_its_log_offline`.
                    Err(error) if error.kind() == io::ErrorKind::NotFound => {
                        log.report_segment_damage(&info, &format!("a segment is missing: {error}"));
                        self.files().create(log, name, Open::OrCreate).await?
                    }
                    file => file?,
                },
            };
            let bytes: u64 = blocks.iter().map(|block| block.len() as u64).sum();
            file.write(position.0, blocks, Flush::Now).await?;
            let mut segment = segment.borrow_mut();
            self.space().remove_unwritten(segment.unwritten_bytes());
            segment.written += bytes;
            self.space().add_unwritten(segment.unwritten_bytes());
            self.counters().record_segment_write(bytes);
        }
        if let Some((pages, entries)) = pages {
            let name = FileName::new(&info, Part::Index);
            let file = match self.files().open(log.name(), name).await {
                Ok(file) if first_page > 0 => file,
                // Pages that went missing are rebuilt when they are next read.
                _ => self.files().create(log, name, Open::OrCreate).await?,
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
        let behind = self.write_behind();
        let write = async |(log, segment): &(Rc<Log<S>>, SharedSegment)| {
            let bytes = || segment.borrow().unwritten_bytes();
            behind
                .write_ended
                .until(|| behind.may_write(bytes(), self.space().unwritten_bytes()))
                .await;
            let bytes = bytes();
            behind.in_flight_bytes.update(|total| total + bytes);
            retry_transient(async || self.write_segment(log, segment).await).await;
            behind.in_flight_bytes.update(|total| total - bytes);
            behind.write_ended.notify();
        };
        futures::stream::iter(segments)
            .for_each_concurrent(WRITE_DEPTH, write)
            .await;
    }

    pub(crate) fn evict_written(&self) {
        self.cache().evict_written();
        if self.cache().wants_eviction() {
            self.write_behind().wake();
        }
    }

    pub(crate) async fn write_behind_forever(self: Rc<Self>) {
        let behind = self.write_behind();
        let mut tidy_at = now() + TIDY_INTERVAL;
        loop {
            let has_work = || !behind.due.borrow().is_empty() || self.cache().wants_eviction();
            timeout_at(tidy_at, behind.work_arrived.until(has_work)).await;
            if now() >= tidy_at {
                tidy_at = now() + TIDY_INTERVAL;
                self.files().close_idle();
                self.cache().shrink();
                // Keeps this store's claim on the disk up to date for the others.
                self.spare_bytes();
            }
            let due = behind.due.take();
            due.iter()
                .for_each(|(_, segment)| segment.borrow_mut().write_is_due = false);
            self.write_segments(&due).await;

            self.evict_written();
            if self.cache().wants_eviction() {
                let oldest = self.cache().take_oldest();
                let mut segments: Vec<_> = oldest
                    .iter()
                    .map(|held| (held.log.clone(), held.segment.clone()))
                    .collect();
                segments.sort_by_key(|(log, segment)| {
                    (log.name().incarnation, segment.borrow().info.id)
                });
                segments.dedup_by(|(_, one), (_, other)| Rc::ptr_eq(one, other));
                futures::join!(self.write_segments(&segments), self.until_durable());
                self.cache().put_back(oldest);
            }
        }
    }
}
