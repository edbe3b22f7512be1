//! Removes segments' files, after the journal has made their removal durable.

use std::io;
use std::rc::Rc;

use super::files::{FileName, Part};
use super::log::{Derived, Log};
use super::pace::paced;
use super::resident::Resident;
use super::segment::SharedSegment;
use super::store::Store;
use ringlane_runtime::block_ceil;
use ringlane_schema::storage::SegmentInfoT;

/// Freeing gigabytes at once holds every write up for most of a second, where the filesystem discards them.
const FREE_BYTES: u64 = 4 << 20;
/// With less room than this, it matters more to get some back.
const HURRY_BELOW_BYTES: i64 = 2 << 30;

pub(super) struct Removal<S> {
    pub log: Rc<Log<S>>,
    pub segments: Vec<SharedSegment>,
    pub ends_log: bool,
}

impl<S: Derived> Store<S> {
    /// Frees the segment's memory, and ends its use of its files.
    pub(super) fn release(&self, segment: &SharedSegment) {
        let mut segment = segment.borrow_mut();
        self.stats.borrow_mut().unwritten_bytes -= segment.unwritten_bytes();
        segment.deleted = true;
        segment.resident = Resident::starting_at(block_ceil(segment.info.bytes));
    }

    /// Frees the segments' memory, and their files soon after.
    pub(super) fn remove(&self, removal: Removal<S>) {
        for segment in &removal.segments {
            self.release(segment);
        }
        self.removals.borrow_mut().push_back(removal);
        self.removals_due.notify();
    }

    async fn remove_records(&self, log: &Log<S>, info: &SegmentInfoT) -> io::Result<()> {
        let name = FileName::new(info, Part::Records);
        let file = match info.bytes > FREE_BYTES {
            true => self.files.open(&log.name, name).await.ok(),
            false => None,
        };
        self.files.remove(&log.name, name).await?;
        let Some(file) = file else { return Ok(()) };
        for position in (0..info.bytes).step_by(FREE_BYTES as usize) {
            // Whatever is left goes when the file is closed.
            if self.spare_bytes() < HURRY_BELOW_BYTES
                || paced(file.free(position..position + FREE_BYTES))
                    .await
                    .is_err()
            {
                break;
            }
        }
        Ok(())
    }

    /// Removals are not synced: start-up sweeps away whatever a crash brings back.
    pub(super) async fn remove_forever(self: Rc<Self>) {
        loop {
            let Removal {
                log,
                segments,
                ends_log,
            } = self
                .removals_due
                .until_some(|| self.removals.borrow_mut().pop_front())
                .await;
            // A write that began before the removal may still be making a file. No later one will.
            drop(log.gate.enter().await);
            if !log.has_directory.get() {
                continue;
            }
            let remove = async {
                for segment in segments {
                    let info = segment.borrow().info.clone();
                    self.remove_records(&log, &info).await?;
                    self.files
                        .remove(&log.name, FileName::new(&info, Part::Index))
                        .await?;
                }
                if ends_log {
                    self.files
                        .disk
                        .remove_dir(&self.files.directory(&log.name))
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
