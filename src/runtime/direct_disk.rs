//! The real disk: `O_DIRECT` files, reached through this thread's ring.

use std::collections::VecDeque;
use std::ffi::CString;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use bytes::Bytes;
use io_uring::{opcode, squeue, types};
use rustix::io::retry_on_intr;

use super::device::{Attempt, Device, DeviceFile, PathOperation, with_path};
use super::{AlignedBuf, DirEntry, Flush, Open, ring};

const CWD: types::Fd = types::Fd(libc::AT_FDCWD);
/// The kernel's limit on the buffers of one write.
const MAX_BUFFERS: usize = 1024;

pub struct DirectDisk {
    root: PathBuf,
}

impl DirectDisk {
    /// The disk that holds `root`, for this thread. `lock` stays held until all its I/O has ended.
    pub fn new(root: &Path, lock: &std::fs::File) -> io::Result<Self> {
        ring::hold(lock.as_fd())?;
        Ok(Self {
            root: root.to_owned(),
        })
    }
}

/// A first attempt runs without blocking, which is what makes a filesystem answer EAGAIN. Later ones
/// go to a worker thread of the kernel's, which may wait for locks and for memory.
fn flags_of(attempt: Attempt) -> squeue::Flags {
    match attempt.is_first() {
        true => squeue::Flags::empty(),
        false => squeue::Flags::ASYNC,
    }
}

/// Runs an operation whose only pointers are the two that `entry` is given.
async fn on_paths(
    (first, second): (&Path, &Path),
    attempt: Attempt,
    entry: impl FnOnce(*const libc::c_char, *const libc::c_char) -> squeue::Entry,
) -> io::Result<usize> {
    let paths = (
        CString::new(first.as_os_str().as_bytes())?,
        CString::new(second.as_os_str().as_bytes())?,
    );
    // SAFETY: the entry points only at the two strings, which are its resources.
    let operation = unsafe {
        ring::submit(paths, |(first, second)| {
            entry(first.as_ptr(), second.as_ptr()).flags(flags_of(attempt))
        })
    };
    operation.await.0
}

pub(super) fn list(path: &Path) -> io::Result<Vec<DirEntry>> {
    let describe = |entry: io::Result<std::fs::DirEntry>| {
        let entry = entry?;
        Ok(DirEntry {
            name: entry.file_name().to_string_lossy().into_owned(),
            bytes: entry.metadata()?.len(),
        })
    };
    // Shards share a directory, so an entry can be removed between being listed and measured.
    let remains = |entry: &io::Result<DirEntry>| !matches!(entry, Err(error) if error.kind() == io::ErrorKind::NotFound);
    loop {
        match std::fs::read_dir(path).and_then(|all| all.map(describe).filter(remains).collect()) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            listed => return listed.map_err(|error| with_path(path, error)),
        }
    }
}

async fn open(path: &Path, flags: i32, attempt: Attempt) -> io::Result<DirectFile> {
    let entry = |path, _| {
        opcode::OpenAt::new(CWD, path)
            .flags(flags | libc::O_CLOEXEC)
            .mode(0o640)
            .build()
    };
    let descriptor = on_paths((path, path), attempt, entry).await?;
    // SAFETY: the kernel has just opened this descriptor for us.
    let descriptor = unsafe { OwnedFd::from_raw_fd(descriptor as i32) };
    Ok(DirectFile(Rc::new(descriptor)))
}

impl Device for DirectDisk {
    type File = DirectFile;

    async fn try_open(&self, path: &Path, how: Open, attempt: Attempt) -> io::Result<DirectFile> {
        let creation = match how {
            Open::Existing => 0,
            Open::OrCreate => libc::O_CREAT,
            Open::Empty => libc::O_CREAT | libc::O_TRUNC,
        };
        match open(path, libc::O_RDWR | libc::O_DIRECT | creation, attempt).await {
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => Err(io::Error::new(
                io::ErrorKind::Unsupported,
                format!(
                    "{error}: its filesystem does not support O_DIRECT; put --data-dir on XFS or ext4"
                ),
            )),
            opened => opened,
        }
    }

    async fn try_on_path(
        &self,
        path: &Path,
        operation: PathOperation<'_>,
        attempt: Attempt,
    ) -> io::Result<()> {
        let unlink = |flags| move |path, _| opcode::UnlinkAt::new(CWD, path).flags(flags).build();
        let outcome = match operation {
            PathOperation::CreateDir => {
                let entry = |path, _| opcode::MkDirAt::new(CWD, path).mode(0o750).build();
                on_paths((path, path), attempt, entry).await
            }
            PathOperation::RenameTo(to) => {
                let entry = |from, to| opcode::RenameAt::new(CWD, from, CWD, to).build();
                on_paths((path, to), attempt, entry).await
            }
            PathOperation::RemoveFile => on_paths((path, path), attempt, unlink(0)).await,
            PathOperation::RemoveDir => {
                on_paths((path, path), attempt, unlink(libc::AT_REMOVEDIR)).await
            }
            PathOperation::SyncDir => {
                let directory = open(path, libc::O_RDONLY | libc::O_DIRECTORY, attempt).await?;
                let entry = |descriptor| opcode::Fsync::new(descriptor).build();
                return directory.run(attempt, entry).await;
            }
        };
        outcome.map(drop)
    }

    fn entries(&self, path: &Path) -> io::Result<Vec<DirEntry>> {
        list(path)
    }

    fn capacity_bytes(&self) -> io::Result<u64> {
        let filesystem = retry_on_intr(|| rustix::fs::statvfs(&self.root))?;
        Ok(filesystem.f_blocks * filesystem.f_frsize)
    }

    fn available_bytes(&self) -> io::Result<u64> {
        let filesystem = retry_on_intr(|| rustix::fs::statvfs(&self.root))?;
        Ok(filesystem.f_bavail * filesystem.f_frsize)
    }
}

pub struct DirectFile(Rc<OwnedFd>);

impl DirectFile {
    /// Runs an operation that has no pointers.
    async fn run(
        &self,
        attempt: Attempt,
        entry: impl FnOnce(types::Fd) -> squeue::Entry,
    ) -> io::Result<()> {
        let entry = |descriptor: &mut Rc<OwnedFd>| {
            entry(types::Fd(descriptor.as_raw_fd())).flags(flags_of(attempt))
        };
        // SAFETY: the entry has no pointers, and the resources keep the descriptor open.
        let (result, _) = unsafe { ring::submit(self.0.clone(), entry) }.await;
        result.map(drop)
    }
}

impl DeviceFile for DirectFile {
    async fn try_read(
        &self,
        position: u64,
        len: usize,
        buffer: AlignedBuf,
        attempt: Attempt,
    ) -> (io::Result<()>, AlignedBuf) {
        assert!(len <= buffer.room());
        let entry = |(descriptor, buffer): &mut (Rc<OwnedFd>, AlignedBuf)| {
            let wanted = len.min(1 << 30) as u32;
            opcode::Read::new(types::Fd(descriptor.as_raw_fd()), buffer.end(), wanted)
                .offset(position)
                .build()
                .flags(flags_of(attempt))
        };
        // SAFETY: the resources own the descriptor and the buffer, which has room for the read.
        let (result, (_, mut buffer)) =
            unsafe { ring::submit((self.0.clone(), buffer), entry) }.await;
        // SAFETY: the kernel wrote `count` bytes at the buffer's end, and no more than were asked for.
        let result = result.map(|count| unsafe { buffer.assume_filled(count) });
        (result, buffer)
    }

    async fn try_write(
        &self,
        position: u64,
        blocks: &VecDeque<Bytes>,
        flush: Flush,
        attempt: Attempt,
    ) -> io::Result<usize> {
        let blocks: Vec<Bytes> = blocks.iter().take(MAX_BUFFERS).cloned().collect();
        let vectors: Vec<libc::iovec> = blocks
            .iter()
            .map(|block| libc::iovec {
                iov_base: block.as_ptr().cast_mut().cast(),
                iov_len: block.len(),
            })
            .collect();
        let flags = if flush == Flush::Now {
            libc::RWF_DSYNC
        } else {
            0
        };
        let entry = |(descriptor, vectors, _): &mut (Rc<OwnedFd>, Vec<libc::iovec>, Vec<Bytes>)| {
            opcode::Writev::new(
                types::Fd(descriptor.as_raw_fd()),
                vectors.as_ptr(),
                vectors.len() as u32,
            )
            .offset(position)
            .rw_flags(flags)
            .build()
            .flags(flags_of(attempt))
        };
        // SAFETY: the resources own the descriptor, the vectors and the bytes that those point at.
        unsafe { ring::submit((self.0.clone(), vectors, blocks), entry) }
            .await
            .0
    }

    async fn try_sync(&self, attempt: Attempt) -> io::Result<()> {
        let entry = |descriptor| {
            opcode::Fsync::new(descriptor)
                .flags(types::FsyncFlags::DATASYNC)
                .build()
        };
        self.run(attempt, entry).await
    }

    async fn try_free(&self, positions: Range<u64>, attempt: Attempt) -> io::Result<()> {
        // A file that still has a name, such as a backup's hard link, must keep its contents.
        if rustix::fs::fstat(&*self.0)?.st_nlink > 0 {
            return Ok(());
        }
        let entry = |descriptor| {
            opcode::Fallocate::new(descriptor, positions.end - positions.start)
                .offset(positions.start)
                .mode(libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE)
                .build()
        };
        self.run(attempt, entry).await
    }

    fn size(&self) -> io::Result<u64> {
        Ok(rustix::fs::fstat(&*self.0)?.st_size as u64)
    }
}
