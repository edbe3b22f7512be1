//! The one interface through which stored data is reached, so that tests can put a simulated disk
//! behind it. Positions, lengths and buffers are whole, aligned blocks.

use std::io;
use std::ops::Range;
use std::path::Path;
use std::rc::Rc;

use bytes::Bytes;
use futures::future::LocalBoxFuture;

use super::AlignedBuf;

pub type Io<'a, T> = LocalBoxFuture<'a, io::Result<T>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Open {
    Existing,
    /// Makes the file if it is missing, and otherwise keeps its contents.
    OrCreate,
    /// Makes the file, or empties it.
    Empty,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flush {
    /// The write survives a power cut once it completes.
    Now,
    /// The write may be lost or torn until [`File::sync`] completes.
    Later,
}

#[derive(Clone, Debug)]
pub struct DirEntry {
    pub name: String,
    pub bytes: u64,
}

/// A name that was made, changed or removed survives a power cut only after [`Disk::sync_dir`].
pub trait Disk {
    /// The caller must await the result: a dropped call leaks the descriptor.
    fn open<'a>(&'a self, path: &'a Path, how: Open) -> Io<'a, Rc<dyn File>>;
    /// Succeeds if the directory exists already.
    fn create_dir<'a>(&'a self, path: &'a Path) -> Io<'a, ()>;
    fn rename<'a>(&'a self, from: &'a Path, to: &'a Path) -> Io<'a, ()>;
    /// Succeeds if the file is gone already.
    fn remove_file<'a>(&'a self, path: &'a Path) -> Io<'a, ()>;
    /// Removes an empty directory. Succeeds if it is gone already.
    fn remove_dir<'a>(&'a self, path: &'a Path) -> Io<'a, ()>;
    fn sync_dir<'a>(&'a self, path: &'a Path) -> Io<'a, ()>;
    /// Blocks the thread, as io_uring cannot list a directory: for start-up only.
    fn list(&self, path: &Path) -> io::Result<Vec<DirEntry>>;
    fn free_bytes(&self) -> io::Result<u64>;
    fn total_bytes(&self) -> io::Result<u64>;
}

/// Writes to one file may finish in any order, so callers never overlap them.
pub trait File {
    /// Appends `len` bytes from `position` to `buffer`, or fewer where the file ends.
    fn read(&self, position: u64, len: usize, buffer: AlignedBuf) -> Io<'_, AlignedBuf>;
    /// Writes all of `blocks`, back to back.
    fn write(&self, position: u64, blocks: Vec<Bytes>, flush: Flush) -> Io<'_, ()>;
    fn sync(&self) -> Io<'_, ()>;
    /// Gives back part of the space of a file that has no name any more. Closing it gives back the rest.
    fn free(&self, _positions: Range<u64>) -> Io<'_, ()> {
        Box::pin(async { Ok(()) })
    }
}
