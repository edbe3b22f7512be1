//! A [`Disk`] that records its unfinished operations and its last progress, for the node's health check on
//! another thread.

use std::io;
use std::ops::Range;
use std::path::Path;
use std::rc::Rc;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use bytes::Bytes;
use slab::Slab;

use super::{AlignedBuf, DirEntry, Disk, File, Flush, Io, Open, now};

/// A longer write goes in steps of this, so that a disk of a few MB/s is seen to move every second.
const STEP_BYTES: usize = 4 << 20;

/// A disk that moves this much is working through a queue. One that only finishes a small write now
/// and then, each after a long wait, is not.
const MIN_PROGRESS_BYTES: usize = 256 << 10;

/// The progress of a disk's reads, or of its writes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Progress {
    /// When the oldest unfinished operation began.
    pub waiting_since: Option<Instant>,
    pub last_success: Option<Instant>,
    /// When the disk last finished another [`MIN_PROGRESS_BYTES`].
    pub last_progress: Option<Instant>,
}

/// Reads and writes are tracked apart, because a frozen filesystem still reads.
#[derive(Clone, Copy, Debug, Default)]
pub struct DiskProgress {
    pub reads: Progress,
    pub writes: Progress,
}

#[derive(Default)]
struct Operations {
    started: Slab<Instant>,
    last_success: Option<Instant>,
    last_progress: Option<Instant>,
    bytes_since_progress: usize,
}

/// Only the disk's own thread and an occasional reader take the lock.
#[derive(Default)]
struct Tracker(Mutex<Operations>);

struct InFlightGuard<'a>(&'a Tracker, usize);

impl Drop for InFlightGuard<'_> {
    fn drop(&mut self) {
        self.0.operations().started.remove(self.1);
    }
}

impl Tracker {
    fn operations(&self) -> MutexGuard<'_, Operations> {
        self.0.lock().expect("no panic happens under this lock")
    }

    async fn track<T>(&self, bytes: usize, operation: Io<'_, T>) -> io::Result<T> {
        let _in_flight = InFlightGuard(self, self.operations().started.insert(now()));
        let output = operation.await?;
        let mut operations = self.operations();
        operations.last_success = Some(now());
        operations.bytes_since_progress += bytes;
        if operations.bytes_since_progress >= MIN_PROGRESS_BYTES {
            (operations.last_progress, operations.bytes_since_progress) = (Some(now()), 0);
        }
        drop(operations);
        Ok(output)
    }

    fn progress(&self) -> Progress {
        let operations = self.operations();
        Progress {
            waiting_since: operations.started.iter().map(|(_, &at)| at).min(),
            last_success: operations.last_success,
            last_progress: operations.last_progress,
        }
    }
}

/// One thread's use of the disk.
#[derive(Default)]
pub struct DiskActivity {
    reads: Tracker,
    writes: Tracker,
}

impl DiskActivity {
    pub fn watch(self: &Arc<Self>, disk: Rc<dyn Disk>) -> Rc<dyn Disk> {
        Rc::new(TrackedDisk {
            disk,
            activity: self.clone(),
        })
    }

    pub fn progress(&self) -> DiskProgress {
        DiskProgress {
            reads: self.reads.progress(),
            writes: self.writes.progress(),
        }
    }

    fn write<'a, T: 'a>(&'a self, operation: Io<'a, T>) -> Io<'a, T> {
        Box::pin(self.writes.track(0, operation))
    }
}

struct TrackedDisk {
    disk: Rc<dyn Disk>,
    activity: Arc<DiskActivity>,
}

impl Disk for TrackedDisk {
    fn open<'a>(&'a self, path: &'a Path, how: Open) -> Io<'a, Rc<dyn File>> {
        Box::pin(async move {
            let tracker = match how {
                Open::Existing => &self.activity.reads,
                Open::OrCreate | Open::Empty => &self.activity.writes,
            };
            Ok(Rc::new(TrackedFile {
                file: tracker.track(0, self.disk.open(path, how)).await?,
                activity: self.activity.clone(),
            }) as Rc<dyn File>)
        })
    }

    fn create_dir<'a>(&'a self, path: &'a Path) -> Io<'a, ()> {
        self.activity.write(self.disk.create_dir(path))
    }

    fn rename<'a>(&'a self, from: &'a Path, to: &'a Path) -> Io<'a, ()> {
        self.activity.write(self.disk.rename(from, to))
    }

    fn remove_file<'a>(&'a self, path: &'a Path) -> Io<'a, ()> {
        self.activity.write(self.disk.remove_file(path))
    }

    fn remove_dir<'a>(&'a self, path: &'a Path) -> Io<'a, ()> {
        self.activity.write(self.disk.remove_dir(path))
    }

    fn sync_dir<'a>(&'a self, path: &'a Path) -> Io<'a, ()> {
        self.activity.write(self.disk.sync_dir(path))
    }

    fn list(&self, path: &Path) -> io::Result<Vec<DirEntry>> {
        self.disk.list(path)
    }

    fn total_bytes(&self) -> io::Result<u64> {
        self.disk.total_bytes()
    }

    fn free_bytes(&self) -> io::Result<u64> {
        self.disk.free_bytes()
    }
}

struct TrackedFile {
    file: Rc<dyn File>,
    activity: Arc<DiskActivity>,
}

impl TrackedFile {
    async fn write_in_steps(
        &self,
        mut position: u64,
        blocks: Vec<Bytes>,
        flush: Flush,
    ) -> io::Result<()> {
        let mut blocks = blocks.into_iter().peekable();
        while blocks.peek().is_some() {
            let (mut step, mut room) = (Vec::new(), STEP_BYTES);
            while let Some(block) = blocks.next_if(|block| block.len() <= room) {
                room -= block.len();
                step.push(block);
            }
            step.extend(blocks.peek_mut().map(|block| block.split_to(room)));
            let bytes = step.iter().map(Bytes::len).sum();
            let write = self.file.write(position, step, Flush::Later);
            self.activity.writes.track(bytes, write).await?;
            position += bytes as u64;
        }
        match flush {
            Flush::Now => self.sync().await,
            Flush::Later => Ok(()),
        }
    }
}

impl File for TrackedFile {
    fn read(&self, position: u64, len: usize, buffer: AlignedBuf) -> Io<'_, AlignedBuf> {
        let read = self.file.read(position, len, buffer);
        Box::pin(self.activity.reads.track(len, read))
    }

    fn write(&self, position: u64, blocks: Vec<Bytes>, flush: Flush) -> Io<'_, ()> {
        match blocks.iter().map(Bytes::len).sum() {
            bytes @ ..=STEP_BYTES => {
                let write = self.file.write(position, blocks, flush);
                Box::pin(self.activity.writes.track(bytes, write))
            }
            _ => Box::pin(self.write_in_steps(position, blocks, flush)),
        }
    }

    fn sync(&self) -> Io<'_, ()> {
        self.activity.write(self.file.sync())
    }

    fn free(&self, positions: Range<u64>) -> Io<'_, ()> {
        self.activity.write(self.file.free(positions))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::sim::{self, SimDisk};
    use crate::{BLOCK, race, sleep};

    #[test]
    fn a_long_write_to_a_slow_disk_shows_progress_and_is_durable() {
        sim::run(0, async {
            let (device, activity) = (
                SimDisk::new(SimDisk::ENDLESS),
                Arc::<DiskActivity>::default(),
            );
            let (disk, path) = (activity.watch(Rc::new(device.clone())), Path::new("/file"));
            let file = disk.open(path, Open::Empty).await.unwrap();
            disk.sync_dir(Path::new("/")).await.unwrap();
            let block = |(fill, bytes): (u8, usize)| {
                let mut block = AlignedBuf::with_capacity(bytes);
                block.extend_from_slice(&vec![fill; bytes]);
                block.freeze()
            };
            let sizes = [BLOCK, STEP_BYTES - BLOCK, 2 * STEP_BYTES + BLOCK, BLOCK];
            let blocks: Vec<Bytes> = (1..).zip(sizes).map(block).collect();
            device.set_write_rate(Some(5 << 20));
            let watch = async {
                loop {
                    sleep(Duration::from_millis(100)).await;
                    let writes = activity.progress().writes;
                    assert!(writes.waiting_since.is_some());
                    assert!(now() - writes.last_success.unwrap() < Duration::from_secs(1));
                }
            };
            let write = file.write(0, blocks.clone(), Flush::Now);
            race(write, watch).await.unwrap();
            assert_eq!(activity.progress().writes.waiting_since, None);
            device.power_cut();
            assert!(device.damage(path, |stored| *stored == blocks.concat()));
        });
    }
}
