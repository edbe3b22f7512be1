//! A disk on which recovery can run without changing anything: it reads, and drops every change.

use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use bytes::Bytes;

use super::device::resubmit;
use super::{AlignedBuf, BLOCK, DirEntry, Disk, File, Flush, Io, Open, direct_disk};

/// Its reads block, and need neither write access nor direct I/O. A bad sector reads as zeros.
pub struct ReadOnlyDisk;

/// `None` stands for a file that would have been made.
struct ReadOnlyFile(Option<(std::fs::File, PathBuf)>);

fn dropped<'a>() -> Io<'a, ()> {
    Box::pin(async { Ok(()) })
}

impl Disk for ReadOnlyDisk {
    fn open<'a>(&'a self, path: &'a Path, how: Open) -> Io<'a, Rc<dyn File>> {
        Box::pin(async move {
            let mut file = None;
            if how == Open::Existing {
                let opened = resubmit(path, async |_| std::fs::File::open(path)).await?;
                file = Some((opened, path.to_owned()));
            }
            Ok(Rc::new(ReadOnlyFile(file)) as Rc<dyn File>)
        })
    }

    fn create_dir<'a>(&'a self, _: &'a Path) -> Io<'a, ()> {
        dropped()
    }

    fn rename<'a>(&'a self, _: &'a Path, _: &'a Path) -> Io<'a, ()> {
        dropped()
    }

    fn remove_file<'a>(&'a self, _: &'a Path) -> Io<'a, ()> {
        dropped()
    }

    fn remove_dir<'a>(&'a self, _: &'a Path) -> Io<'a, ()> {
        dropped()
    }

    fn sync_dir<'a>(&'a self, _: &'a Path) -> Io<'a, ()> {
        dropped()
    }

    fn list(&self, path: &Path) -> io::Result<Vec<DirEntry>> {
        direct_disk::list(path)
    }

    fn total_bytes(&self) -> io::Result<u64> {
        Ok(0)
    }

    fn free_bytes(&self) -> io::Result<u64> {
        Ok(0)
    }
}

fn read_around_errors(file: &std::fs::File, position: u64, len: usize) -> io::Result<Vec<u8>> {
    let left = file.metadata()?.len().saturating_sub(position);
    let mut bytes = vec![0; len.min(left as usize)];
    if file.read_exact_at(&mut bytes, position).is_err() {
        for (start, block) in (position..).step_by(BLOCK).zip(bytes.chunks_mut(BLOCK)) {
            match file.read_exact_at(block, start) {
                Err(error) if error.raw_os_error() == Some(libc::EIO) => block.fill(0),
                read => read?,
            }
        }
    }
    Ok(bytes)
}

impl File for ReadOnlyFile {
    fn read(&self, position: u64, len: usize, mut buffer: AlignedBuf) -> Io<'_, AlignedBuf> {
        Box::pin(async move {
            if let Some((file, path)) = &self.0 {
                let bytes = resubmit(path, async |_| read_around_errors(file, position, len));
                buffer.extend_from_slice(&bytes.await?);
            }
            Ok(buffer)
        })
    }

    fn write(&self, _: u64, _: Vec<Bytes>, _: Flush) -> Io<'_, ()> {
        dropped()
    }

    fn sync(&self) -> Io<'_, ()> {
        dropped()
    }
}
