//! Turns single system calls into the promises of [`Disk`]. The real disk and the simulated one are
//! both a [`Device`], so tests run this code.
//!
//! An operation that is interrupted is submitted again, a short transfer is continued, and a flushed
//! write that makes its file longer is followed by `fdatasync`.

use std::cell::Cell;
use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;

use super::{
    AlignedBuf, BLOCK, DirEntry, Disk, File, Flush, Io, Open, advance_parts, block_floor, sleep,
};

/// Most interruptions pass at once, so the first pause is short beside a flush.
const SHORTEST_PAUSE: Duration = Duration::from_micros(50);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// An operation is logged once it has failed this often, which is after about a second of pauses.
const WARN_AT_ATTEMPT: u32 = 20;
/// This many writes in a row that complete no whole block mean that the disk is full. A filesystem with small
/// blocks writes part of a block, again and again, when that is all the space it has left.
const MAX_PARTIAL_BLOCKS: u32 = 8;

/// How often an operation has been tried in vain.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Attempt(u32);

impl Attempt {
    pub fn is_first(self) -> bool {
        self.0 == 0
    }

    /// Waits before the next attempt, twice as long each time.
    pub async fn pause(&mut self, cause: &io::Error) {
        let pause = SHORTEST_PAUSE.saturating_mul(2u32.saturating_pow(self.0));
        self.0 = self.0.saturating_add(1);
        if self.0 == WARN_AT_ATTEMPT {
            tracing::warn!(%cause, "the kernel keeps refusing a disk operation, which waits and is tried again");
        }
        sleep(pause.min(LONGEST_PAUSE)).await;
    }
}

/// Whether the operation was not carried out, through no fault of the disk's. Nothing here cancels
/// disk operations, but io_uring does when it cannot start a worker thread.
fn is_transient(error: &io::Error) -> bool {
    matches!(
        error.raw_os_error(),
        Some(libc::EAGAIN | libc::EINTR | libc::ECANCELED)
    )
}

/// Repeats an operation on `path` until it is carried out, or fails for good.
pub(super) async fn resubmit<T>(
    path: &Path,
    mut operation: impl AsyncFnMut(Attempt) -> io::Result<T>,
) -> io::Result<T> {
    let mut attempt = Attempt::default();
    loop {
        match operation(attempt).await {
            Err(error) if is_transient(&error) => attempt.pause(&with_path(path, error)).await,
            outcome => return outcome.map_err(|error| with_path(path, error)),
        }
    }
}

pub(super) fn with_path(path: &Path, error: io::Error) -> io::Error {
    // Running out of descriptors has no error kind of its own, and callers need to know that it is temporary.
    let kind = match error.raw_os_error() {
        Some(libc::EMFILE | libc::ENFILE) => io::ErrorKind::ResourceBusy,
        _ => error.kind(),
    };
    io::Error::new(kind, format!("{}: {error}", path.display()))
}

#[derive(Clone, Copy, Debug)]
pub(super) enum PathOperation<'a> {
    CreateDir,
    RenameTo(&'a Path),
    RemoveFile,
    RemoveDir,
    SyncDir,
}

/// A filesystem as the kernel offers it. Each method makes one attempt, and gives the kernel's own error.
pub(super) trait Device {
    type File: DeviceFile + 'static;

    async fn try_open(&self, path: &Path, how: Open, attempt: Attempt) -> io::Result<Self::File>;
    async fn try_on_path(
        &self,
        path: &Path,
        operation: PathOperation<'_>,
        attempt: Attempt,
    ) -> io::Result<()>;
    fn entries(&self, path: &Path) -> io::Result<Vec<DirEntry>>;
    fn available_bytes(&self) -> io::Result<u64>;
    fn capacity_bytes(&self) -> io::Result<u64>;
}

/// A transfer may stop short, even inside a block.
pub(super) trait DeviceFile {
    /// Appends at most `len` bytes to `buffer`, and none where the file ends.
    async fn try_read(
        &self,
        position: u64,
        len: usize,
        buffer: AlignedBuf,
        attempt: Attempt,
    ) -> (io::Result<()>, AlignedBuf);
    /// Returns how much was written. [`Flush::Now`] stands for `O_DSYNC`.
    async fn try_write(
        &self,
        position: u64,
        blocks: &VecDeque<Bytes>,
        flush: Flush,
        attempt: Attempt,
    ) -> io::Result<usize>;
    /// `fdatasync`, which covers the file's size too.
    async fn try_sync(&self, attempt: Attempt) -> io::Result<()>;
    async fn try_free(&self, positions: Range<u64>, attempt: Attempt) -> io::Result<()>;
    fn size(&self) -> io::Result<u64>;
}

/// An error of the kind `harmless` means that there was nothing to do.
fn on_path<'a>(
    device: &'a impl Device,
    path: &'a Path,
    operation: PathOperation<'a>,
    harmless: Option<io::ErrorKind>,
) -> Io<'a, ()> {
    Box::pin(async move {
        let once = async |attempt| device.try_on_path(path, operation, attempt).await;
        match resubmit(path, once).await {
            Err(error) if Some(error.kind()) == harmless => Ok(()),
            outcome => outcome,
        }
    })
}

impl<D: Device> Disk for D {
    fn open<'a>(&'a self, path: &'a Path, how: Open) -> Io<'a, Rc<dyn File>> {
        Box::pin(async move {
            let once = async |attempt| self.try_open(path, how, attempt).await;
            Ok(Rc::new(OpenFile {
                file: resubmit(path, once).await?,
                path: path.to_owned(),
                durable_size: Cell::new(0),
            }) as Rc<dyn File>)
        })
    }

    fn create_dir<'a>(&'a self, path: &'a Path) -> Io<'a, ()> {
        let harmless = Some(io::ErrorKind::AlreadyExists);
        on_path(self, path, PathOperation::CreateDir, harmless)
    }

    fn rename<'a>(&'a self, from: &'a Path, to: &'a Path) -> Io<'a, ()> {
        on_path(self, from, PathOperation::RenameTo(to), None)
    }

    fn remove_file<'a>(&'a self, path: &'a Path) -> Io<'a, ()> {
        let harmless = Some(io::ErrorKind::NotFound);
        on_path(self, path, PathOperation::RemoveFile, harmless)
    }

    fn remove_dir<'a>(&'a self, path: &'a Path) -> Io<'a, ()> {
        let harmless = Some(io::ErrorKind::NotFound);
        on_path(self, path, PathOperation::RemoveDir, harmless)
    }

    fn sync_dir<'a>(&'a self, path: &'a Path) -> Io<'a, ()> {
        on_path(self, path, PathOperation::SyncDir, None)
    }

    fn list(&self, path: &Path) -> io::Result<Vec<DirEntry>> {
        self.entries(path)
    }

    fn total_bytes(&self) -> io::Result<u64> {
        self.capacity_bytes()
    }

    fn free_bytes(&self) -> io::Result<u64> {
        self.available_bytes()
    }
}

struct OpenFile<F> {
    file: F,
    path: PathBuf,
    /// The size at this handle's last `fdatasync`. The size at opening proves nothing: a process may
    /// have been killed between a write and its flush.
    durable_size: Cell<u64>,
}

impl<F: DeviceFile> OpenFile<F> {
    async fn size(&self) -> io::Result<u64> {
        resubmit(&self.path, async |_| self.file.size()).await
    }

    async fn write_all(
        &self,
        mut position: u64,
        mut blocks: VecDeque<Bytes>,
        flush: Flush,
    ) -> io::Result<()> {
        let mut partial_blocks = 0;
        while !blocks.is_empty() {
            let once = async |attempt| self.file.try_write(position, &blocks, flush, attempt).await;
            // Direct I/O can only go on from the start of a block.
            let written = block_floor(resubmit(&self.path, once).await? as u64) as usize;
            partial_blocks = if written == 0 { partial_blocks + 1 } else { 0 };
            if partial_blocks == MAX_PARTIAL_BLOCKS {
                return Err(with_path(&self.path, io::ErrorKind::StorageFull.into()));
            }
            position += written as u64;
            advance_parts(&mut blocks, written);
        }
        Ok(())
    }
}

impl<F: DeviceFile> File for OpenFile<F> {
    fn read(&self, position: u64, len: usize, mut buffer: AlignedBuf) -> Io<'_, AlignedBuf> {
        assert!(len <= buffer.room());
        Box::pin(async move {
            let (start, mut done, mut attempt) = (buffer.len(), 0, Attempt::default());
            while done < len {
                let (result, returned) = (self.file)
                    .try_read(position + done as u64, len - done, buffer, attempt)
                    .await;
                buffer = returned;
                let filled = buffer.len() - start;
                let cause = match result {
                    Err(error) if is_transient(&error) => error,
                    Err(error) => return Err(with_path(&self.path, error)),
                    Ok(()) if filled == done => break,
                    Ok(()) if filled.is_multiple_of(BLOCK) => {
                        (done, attempt) = (filled, Attempt::default());
                        continue;
                    }
                    Ok(()) if position + filled as u64 >= self.size().await? => break,
                    Ok(()) => io::Error::other("a read stopped inside a block"),
                };
                done = block_floor(filled as u64) as usize;
                // SAFETY: this function has owned the buffer since it was `start` long, and made no view.
                unsafe { buffer.truncate(start + done) };
                attempt.pause(&with_path(&self.path, cause)).await;
            }
            Ok(buffer)
        })
    }

    fn write(&self, position: u64, mut blocks: Vec<Bytes>, flush: Flush) -> Io<'_, ()> {
        blocks.retain(|block| !block.is_empty());
        let end = position + blocks.iter().map(|block| block.len() as u64).sum::<u64>();
        Box::pin(async move {
            // With O_DSYNC, ext4 flushes a direct write before it records the file's new size, and a power
            // cut then loses the write. Linux commit 91562895f803, in 6.1.64, fixes that. See the test
            // `a_flushed_write_that_makes_its_file_longer_survives_a_power_cut`.
            if flush == Flush::Now && end > self.durable_size.get() {
                self.write_all(position, blocks.into(), Flush::Later)
                    .await?;
                return self.sync().await;
            }
            self.write_all(position, blocks.into(), flush).await
        })
    }

    fn sync(&self) -> Io<'_, ()> {
        Box::pin(async move {
            let size = self.size().await?;
            resubmit(&self.path, async |attempt| {
                self.file.try_sync(attempt).await
            })
            .await?;
            self.durable_size.set(size);
            Ok(())
        })
    }

    fn free(&self, positions: Range<u64>) -> Io<'_, ()> {
        let once = async move |attempt| self.file.try_free(positions.clone(), attempt).await;
        Box::pin(resubmit(&self.path, once))
    }
}
