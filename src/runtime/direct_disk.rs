//! The real disk: `O_DIRECT` files, reached through this thread's ring.

use std::collections::VecDeque;
use std::ffi::CString;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use bytes::{Buf, Bytes};
use io_uring::{opcode, squeue, types};

use super::{AlignedBuf, BLOCK, DirEntry, Disk, File, Flush, Io, Open, ring};

const HERE: types::Fd = types::Fd(libc::AT_FDCWD);
/// The kernel's limit on the buffers of one write.
const MAX_BUFFERS: usize = 1024;

pub struct DirectDisk {
    root: PathBuf,
}

impl DirectDisk {
    /// The disk that holds `root`, for this thread. `lock` stays held until all its I/O has ended.
    pub fn new(root: &Path, lock: &std::fs::File) -> io::Result<Self> {
        ring::start(lock.as_fd())?;
        Ok(Self {
            root: root.to_owned(),
        })
    }
}

/// Runs an operation whose only pointers are the two that `entry` is given.
async fn on_paths(
    first: &Path,
    second: &Path,
    entry: impl FnOnce(*const libc::c_char, *const libc::c_char) -> squeue::Entry,
) -> io::Result<usize> {
    let paths = (
        CString::new(first.as_os_str().as_bytes())?,
        CString::new(second.as_os_str().as_bytes())?,
    );
    // SAFETY: the entry points only at the two strings, which are its resources.
    let operation = unsafe {
        ring::submit(paths, |(first, second)| {
            entry(first.as_ptr(), second.as_ptr())
        })
    };
    operation.await.0.map_err(|error| naming(first, error))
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
    std::fs::read_dir(path)
        .and_then(|entries| entries.map(describe).filter(remains).collect())
        .map_err(|error| naming(path, error))
}

pub(super) fn naming(path: &Path, error: io::Error) -> io::Error {
    // Running out of descriptors has no kind of its own, and callers need to know that it passes.
    let kind = match error.raw_os_error() {
        Some(libc::EMFILE | libc::ENFILE) => io::ErrorKind::ResourceBusy,
        _ => error.kind(),
    };
    io::Error::new(kind, format!("{}: {error}", path.display()))
}

fn accepting(kind: io::ErrorKind, result: io::Result<usize>) -> io::Result<()> {
    match result {
        Err(error) if error.kind() != kind => Err(error),
        _ => Ok(()),
    }
}

async fn open(path: &Path, flags: i32) -> io::Result<DirectFile> {
    let entry = |path, _| {
        opcode::OpenAt::new(HERE, path)
            .flags(flags | libc::O_CLOEXEC)
            .mode(0o640)
            .build()
    };
    let descriptor = on_paths(path, path, entry).await?;
    // SAFETY: the kernel has just opened this descriptor for us.
    let descriptor = unsafe { OwnedFd::from_raw_fd(descriptor as i32) };
    Ok(DirectFile {
        descriptor: Rc::new(descriptor),
        path: path.to_owned(),
    })
}

impl Disk for DirectDisk {
    fn open<'a>(&'a self, path: &'a Path, how: Open) -> Io<'a, Rc<dyn File>> {
        let creation = match how {
            Open::Existing => 0,
            Open::OrCreate => libc::O_CREAT,
            Open::Empty => libc::O_CREAT | libc::O_TRUNC,
        };
        Box::pin(async move {
            match open(path, libc::O_RDWR | libc::O_DIRECT | creation).await {
                Ok(file) => Ok(Rc::new(file) as Rc<dyn File>),
                Err(error) if error.kind() == io::ErrorKind::InvalidInput => Err(io::Error::new(
                    io::ErrorKind::Unsupported,
                    format!(
                        "{error}: its filesystem does not support O_DIRECT; put --data-dir on XFS or ext4"
                    ),
                )),
                Err(error) => Err(error),
            }
        })
    }

    fn create_dir<'a>(&'a self, path: &'a Path) -> Io<'a, ()> {
        let entry = |path, _| opcode::MkDirAt::new(HERE, path).mode(0o750).build();
        Box::pin(async move {
            accepting(
                io::ErrorKind::AlreadyExists,
                on_paths(path, path, entry).await,
            )
        })
    }

    fn rename<'a>(&'a self, from: &'a Path, to: &'a Path) -> Io<'a, ()> {
        let entry = |from, to| opcode::RenameAt::new(HERE, from, HERE, to).build();
        Box::pin(async move { on_paths(from, to, entry).await.map(drop) })
    }

    fn remove_file<'a>(&'a self, path: &'a Path) -> Io<'a, ()> {
        let entry = |path, _| opcode::UnlinkAt::new(HERE, path).build();
        Box::pin(
            async move { accepting(io::ErrorKind::NotFound, on_paths(path, path, entry).await) },
        )
    }

    fn remove_dir<'a>(&'a self, path: &'a Path) -> Io<'a, ()> {
        let entry = |path, _| {
            opcode::UnlinkAt::new(HERE, path)
                .flags(libc::AT_REMOVEDIR)
                .build()
        };
        Box::pin(
            async move { accepting(io::ErrorKind::NotFound, on_paths(path, path, entry).await) },
        )
    }

    fn sync_dir<'a>(&'a self, path: &'a Path) -> Io<'a, ()> {
        Box::pin(async move {
            open(path, libc::O_RDONLY | libc::O_DIRECTORY)
                .await?
                .sync()
                .await
        })
    }

    fn list(&self, path: &Path) -> io::Result<Vec<DirEntry>> {
        list(path)
    }

    fn free_bytes(&self) -> io::Result<u64> {
        let filesystem = rustix::fs::statvfs(&self.root)?;
        Ok(filesystem.f_bavail * filesystem.f_frsize)
    }
}

struct DirectFile {
    descriptor: Rc<OwnedFd>,
    path: PathBuf,
}

impl DirectFile {
    async fn write_some(
        &self,
        position: u64,
        blocks: &VecDeque<Bytes>,
        flush: Flush,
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
        };
        // SAFETY: the resources own the descriptor, the vectors and the bytes that those point at.
        unsafe { ring::submit((self.descriptor.clone(), vectors, blocks), entry) }
            .await
            .0
    }
}

impl File for DirectFile {
    fn read(&self, position: u64, len: usize, mut buffer: AlignedBuf) -> Io<'_, AlignedBuf> {
        assert!(len <= buffer.room());
        Box::pin(async move {
            let mut done = 0;
            // A count that is not whole blocks means that the file ended.
            while done < len && done.is_multiple_of(BLOCK) {
                let entry = |(descriptor, buffer): &mut (Rc<OwnedFd>, AlignedBuf)| {
                    let wanted = (len - done).min(1 << 30) as u32;
                    opcode::Read::new(types::Fd(descriptor.as_raw_fd()), buffer.end(), wanted)
                        .offset(position + done as u64)
                        .build()
                };
                // SAFETY: the resources own the descriptor and the buffer, which has room for the read.
                let (result, resources) =
                    unsafe { ring::submit((self.descriptor.clone(), buffer), entry) }.await;
                buffer = resources.1;
                let count = result.map_err(|error| naming(&self.path, error))?;
                if count == 0 {
                    break;
                }
                // SAFETY: the kernel wrote `count` bytes at the buffer's end, and no more than were asked for.
                unsafe { buffer.assume_filled(count) };
                done += count;
            }
            Ok(buffer)
        })
    }

    fn write(&self, mut position: u64, blocks: Vec<Bytes>, flush: Flush) -> Io<'_, ()> {
        Box::pin(async move {
            let mut blocks: VecDeque<Bytes> = blocks
                .into_iter()
                .filter(|block| !block.is_empty())
                .collect();
            while !blocks.is_empty() {
                let mut written = self
                    .write_some(position, &blocks, flush)
                    .await
                    .map_err(|error| naming(&self.path, error))?;
                if written == 0 || !written.is_multiple_of(BLOCK) {
                    // Only running out of space stops a direct write inside a block.
                    return Err(naming(&self.path, io::ErrorKind::StorageFull.into()));
                }
                position += written as u64;
                while let Some(first) = blocks.front_mut() {
                    if first.len() > written {
                        first.advance(written);
                        break;
                    }
                    written -= first.len();
                    blocks.pop_front();
                }
            }
            Ok(())
        })
    }

    fn free(&self, positions: Range<u64>) -> Io<'_, ()> {
        let entry = move |descriptor: &mut Rc<OwnedFd>| {
            opcode::Fallocate::new(
                types::Fd(descriptor.as_raw_fd()),
                positions.end - positions.start,
            )
            .offset(positions.start)
            .mode(libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE)
            .build()
        };
        Box::pin(async move {
            // Someone may keep the file under another name, as a backup.
            if rustix::fs::fstat(&*self.descriptor)?.st_nlink > 0 {
                return Ok(());
            }
            // SAFETY: the entry has no pointers, and the resources keep the descriptor open.
            let (result, _) = unsafe { ring::submit(self.descriptor.clone(), entry) }.await;
            result.map(drop)
        })
    }

    fn sync(&self) -> Io<'_, ()> {
        let entry = |descriptor: &mut Rc<OwnedFd>| {
            opcode::Fsync::new(types::Fd(descriptor.as_raw_fd())).build()
        };
        Box::pin(async move {
            // SAFETY: the entry has no pointers, and the resources keep the descriptor open.
            let (result, _) = unsafe { ring::submit(self.descriptor.clone(), entry) }.await;
            result.map(drop).map_err(|error| naming(&self.path, error))
        })
    }
}
