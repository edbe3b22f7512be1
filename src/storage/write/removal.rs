//! Owns the queue of deleted segments, and the task that removes their files. A segment is queued only after the
//! journal has made its deletion durable.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::rc::Rc;

use ringlane_runtime::{File, Signal};

use crate::log::Log;
use crate::log::producer_tracker::ProducerTracker;
use crate::log::resident::Resident;
use crate::log::segment::SharedSegment;
use crate::log::segment_info::SegmentInfo;
use crate::store::Store;
use crate::store::files::{FileName, Part};
use crate::throttle::throttled;

/// Large files are freed in steps of this size. On a filesystem that discards freed blocks, freeing gigabytes at
/// once blocks every write for most of a second.
const FREE_BYTES: u64 = 4 << 20;
/// With less spare space than this, files are freed at once.
const HURRY_BELOW_BYTES: i64 = 2 << 30;

pub(crate) struct Removal<S> {
    pub log: Rc<Log<S>>,
    pub segments: Vec<SharedSegment>,
    /// Whether the log's directory is removed too.
    pub deletes_log: bool,
}

pub(crate) struct RemovalQueue<S> {
    waiting: RefCell<VecDeque<Removal<S>>>,
    arrived: Signal,
}

impl<S> RemovalQueue<S> {
    pub fn new() -> Self {
        Self {
            waiting: RefCell::default(),
            arrived: Signal::default(),
        }
    }

    fn push(&self, removal: Removal<S>) {
        self.waiting.borrow_mut().push_back(removal);
        self.arrived.notify();
    }

    async fn next(&self) -> Removal<S> {
        self.arrived
            .until_some(|| self.waiting.borrow_mut().pop_front())
            .await
    }
}

impl<S: ProducerTracker> Store<S> {
    /// Frees the segment's memory, and ends its use of its files.
    pub(super) fn release(&self, segment: &SharedSegment) {
        let mut segment = segment.borrow_mut();
        self.space().remove_unwritten(segment.unwritten_bytes());
        segment.deleted = true;
        segment.resident = Resident::starting_at(segment.info.end_position().block_ceil());
    }

    /// Frees the segments' memory, and their files soon after.
    pub(crate) fn remove(&self, removal: Removal<S>) {
        for segment in &removal.segments {
            self.release(segment);
        }
        self.removals().push(removal);
    }

    /// Frees part of a file that has no name any more, for as long as `goes_on`.
    pub(crate) async fn free_gradually(
        &self,
        file: &dyn File,
        positions: Range<u64>,
        goes_on: impl Fn() -> bool,
    ) {
        for position in positions.clone().step_by(FREE_BYTES as usize) {
            let step = position..positions.end.min(position + FREE_BYTES);
            if !goes_on() || throttled(file.free(step)).await.is_err() {
                break;
            }
        }
    }

    async fn remove_records(&self, log: &Log<S>, info: &SegmentInfo) -> io::Result<()> {
        let name = FileName::new(info, Part::Records);
        let file = match info.bytes > FREE_BYTES {
            true => self.files().open(log.name(), name).await.ok(),
            false => None,
        };
        self.files().remove(log.name(), name).await?;
        // Whatever is left goes when the file is closed.
        if let Some(file) = file {
            (self.free_gradually(&*file, 0..info.bytes, || {
                self.spare_bytes() >= HURRY_BELOW_BYTES
            }))
            .await;
        }
        Ok(())
    }

    /// Removals are not synced, because recovery removes any file that a crash brings back.
    pub(crate) async fn remove_forever(self: Rc<Self>) {
        loop {
            let Removal {
                log,
                segments,
                deletes_log,
            } = self.removals().next().await;
            // Waits for a write that began before the removal and may still create a file. No later write does.
            drop(log.file_lock().enter().await);
            if !log.has_directory() {
                continue;
            }
            let remove = async {
                for segment in segments {
                    let info = segment.borrow().info.clone();
                    self.remove_records(&log, &info).await?;
                    for part in [Part::Index, Part::TxnIndex] {
                        let name = FileName::new(&info, part);
                        self.files().remove(log.name(), name).await?;
                    }
                }
                if deletes_log {
                    self.disk()
                        .remove_dir(&self.files().directory(log.name()))
                        .await
                } else {
                    Ok(())
                }
            };
            if let Err(error) = remove.await {
                tracing::warn!(%error, "deleted records stay on disk until the next start");
            }
        }
    }
}
