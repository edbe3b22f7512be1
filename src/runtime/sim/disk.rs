//! A disk in memory that keeps only what the worst supported kernel does. A power cut loses,
//! reorders and tears unflushed writes sector by sector, and undoes unsynced changes of names.
//!
//! Any operation may end in EAGAIN or EINTR, and any transfer may stop short. As on ext4 before
//! Linux 6.1.64, `O_DSYNC` does not flush the part of a write that makes its file longer.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::{Duration, Instant};

use bytes::Bytes;

use crate::device::{Attempt, Device, DeviceFile, PathOperation};
use crate::{AlignedBuf, BLOCK, DirEntry, Flush, Open, block_ceil, now, sleep, sleep_until};

const SECTOR: usize = 512;
/// The share of operations that are interrupted, and of transfers that stop short.
const USUAL_INTERRUPTIONS: f64 = 0.02;
pub const INJECTED: &str = "an injected I/O error";

#[derive(Default)]
struct Inode {
    /// What reads see.
    visible: Vec<u8>,
    durable: Vec<u8>,
    unflushed: Vec<Write>,
    /// Set by emptying the file, which is no more durable than a write.
    emptied: bool,
}

struct Write {
    id: u64,
    position: usize,
    bytes: Vec<u8>,
    completed: bool,
    /// The ranges that later, flushed writes have covered. This write can no longer land there.
    superseded: Vec<Range<usize>>,
}

#[derive(Clone)]
enum Node {
    Directory,
    File(Rc<RefCell<Inode>>),
}

/// Names that change together or not at all.
type NameChange = Vec<(PathBuf, Option<Node>)>;

#[derive(Default)]
struct State {
    names: BTreeMap<PathBuf, Node>,
    durable_names: BTreeMap<PathBuf, Node>,
    unsynced: Vec<NameChange>,
    capacity: u64,
    last_write_id: u64,
    bytes_written: u64,
    bytes_read: u64,
    write_delay: Duration,
    /// Bytes a second, and when all the queued writes will have ended.
    write_rate: Option<(u64, Instant)>,
    hang: Hang,
    ignores_flushes: bool,
    fails_next_write: bool,
    fails_next_read: bool,
    interruption_rate: f64,
    interruptions: u64,
    open_files: usize,
    most_open_files: usize,
}

/// Which operations hang.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Hang {
    #[default]
    Nothing,
    /// As on a frozen filesystem.
    Writes,
    Everything,
}

#[derive(Clone)]
pub struct SimDisk(Rc<RefCell<State>>);

fn put(target: &mut Vec<u8>, position: usize, bytes: &[u8]) {
    if target.len() < position + bytes.len() {
        target.extend_from_slice(&vec![0; position + bytes.len() - target.len()]);
    }
    target[position..position + bytes.len()].copy_from_slice(bytes);
}

/// Applies none, all or some sectors of a write. A power cut can also leave garbage in them.
fn tear(target: &mut Vec<u8>, write: &Write, garbage: bool) {
    let survival = [0.0, 0.5, 0.95, 1.0][fastrand::usize(..4)];
    for (index, sector) in write.bytes.chunks(SECTOR).enumerate() {
        let position = write.position + index * SECTOR;
        if write
            .superseded
            .iter()
            .any(|range| range.contains(&position))
        {
            continue;
        }
        if fastrand::f64() < survival {
            put(target, position, sector);
        } else if garbage && fastrand::u8(..16) == 0 {
            put(target, position, &[fastrand::u8(..); SECTOR]);
        }
    }
}

fn apply_name_change(names: &mut BTreeMap<PathBuf, Node>, change: &NameChange) {
    for (path, node) in change {
        match node {
            Some(node) => names.insert(path.clone(), node.clone()),
            None => names.remove(path),
        };
    }
}

async fn device_delay() {
    let slowest = if fastrand::u8(..20) == 0 { 20_000 } else { 400 };
    sleep(Duration::from_micros(fastrand::u64(10..slowest))).await;
}

impl Inode {
    fn sync(&mut self) {
        if std::mem::take(&mut self.emptied) {
            self.durable.clear();
        }
        self.durable.resize(self.visible.len(), 0);
        for write in self.unflushed.extract_if(.., |write| write.completed) {
            let end = self.visible.len().min(write.position + write.bytes.len());
            let written = write.position.min(end)..end;
            self.durable[written.clone()].copy_from_slice(&self.visible[written]);
        }
    }

    /// What `O_DSYNC` does for a completed write: nothing beyond the file's durable size.
    fn flush_write(&mut self, index: usize) {
        if std::mem::take(&mut self.emptied) {
            self.durable.clear();
        }
        let write = &self.unflushed[index];
        let (start, end) = (write.position, write.position + write.bytes.len());
        let flushed = start..end.min(self.durable.len());
        if flushed.is_empty() {
            return;
        }
        self.durable[flushed.clone()].copy_from_slice(&write.bytes[..flushed.len()]);
        if flushed.end == end {
            self.unflushed.remove(index);
        }
        for other in self.unflushed.iter_mut().filter(|it| it.overlaps(&flushed)) {
            other.superseded.push(flushed.clone());
        }
    }
}

impl Write {
    fn overlaps(&self, range: &Range<usize>) -> bool {
        self.position < range.end && range.start < self.position + self.bytes.len()
    }
}

impl State {
    fn maybe_interrupt(&mut self) -> io::Result<()> {
        if fastrand::f64() >= self.interruption_rate {
            return Ok(());
        }
        self.interruptions += 1;
        let code = [libc::EAGAIN, libc::EINTR][fastrand::usize(..2)];
        Err(io::Error::from_raw_os_error(code))
    }

    /// How much of a transfer is carried out. A short one usually ends with a block, else with a sector.
    fn maybe_shorten(&self, len: usize) -> usize {
        let unit = if fastrand::u8(..8) == 0 {
            SECTOR
        } else {
            BLOCK
        };
        if len <= unit || fastrand::f64() >= self.interruption_rate {
            return len;
        }
        unit * fastrand::usize(1..len.div_ceil(unit))
    }

    fn change_names(&mut self, change: NameChange) {
        apply_name_change(&mut self.names, &change);
        self.unsynced.push(change);
    }

    fn children<'a>(&'a self, path: &'a Path) -> impl Iterator<Item = (&'a PathBuf, &'a Node)> {
        let below = self
            .names
            .range(path.to_owned()..)
            .take_while(move |(name, _)| name.starts_with(path));
        below.filter(move |(name, _)| name.parent() == Some(path))
    }

    fn require_directory(&self, path: &Path) -> io::Result<()> {
        match self.names.get(path) {
            Some(Node::Directory) => Ok(()),
            _ => Err(io::Error::new(
                ErrorKind::NotFound,
                path.display().to_string(),
            )),
        }
    }

    fn inodes(&self) -> impl Iterator<Item = &Rc<RefCell<Inode>>> {
        self.names.values().filter_map(|node| match node {
            Node::File(inode) => Some(inode),
            Node::Directory => None,
        })
    }

    fn used(&self) -> u64 {
        self.inodes()
            .map(|inode| inode.borrow().visible.len() as u64)
            .sum()
    }

    fn free(&self) -> u64 {
        match self.capacity {
            SimDisk::ENDLESS => SimDisk::ENDLESS,
            capacity => capacity.saturating_sub(self.used()),
        }
    }

    fn require_space(&self) -> io::Result<()> {
        match self.free() {
            0 => Err(ErrorKind::StorageFull.into()),
            _ => Ok(()),
        }
    }
}

impl SimDisk {
    /// A capacity that is never used up, which saves adding up the files on every write.
    pub const ENDLESS: u64 = 1 << 50;

    /// A disk with one empty directory, `/`.
    pub fn new(capacity: u64) -> Self {
        let names = BTreeMap::from([(PathBuf::from("/"), Node::Directory)]);
        Self(Rc::new(RefCell::new(State {
            durable_names: names.clone(),
            names,
            capacity,
            interruption_rate: USUAL_INTERRUPTIONS,
            ..State::default()
        })))
    }

    pub fn set_capacity(&self, capacity: u64) {
        self.0.borrow_mut().capacity = capacity;
    }

    /// Every write takes this much longer.
    pub fn set_write_delay(&self, delay: Duration) {
        self.0.borrow_mut().write_delay = delay;
    }

    /// Writes then queue up, and take their turns at this many bytes a second.
    pub fn set_write_rate(&self, rate: Option<u64>) {
        self.0.borrow_mut().write_rate = rate.map(|rate| (rate, now()));
    }

    pub fn set_hang(&self, hang: Hang) {
        self.0.borrow_mut().hang = hang;
    }

    /// Makes the disk lie, to show that tests notice a missing flush.
    pub fn ignore_flushes(&self) {
        self.0.borrow_mut().ignores_flushes = true;
    }

    /// Makes the next write fail as with EIO. Any part of that write may land.
    pub fn set_next_write_fails(&self, fails: bool) {
        self.0.borrow_mut().fails_next_write = fails;
    }

    pub fn set_next_read_fails(&self, fails: bool) {
        self.0.borrow_mut().fails_next_read = fails;
    }

    /// The share of operations that end in EAGAIN or EINTR, and of transfers that stop short.
    pub fn set_interruption_rate(&self, rate: f64) {
        self.0.borrow_mut().interruption_rate = rate;
    }

    pub fn interruptions(&self) -> u64 {
        self.0.borrow().interruptions
    }

    pub fn bytes_written(&self) -> u64 {
        self.0.borrow().bytes_written
    }

    pub fn bytes_read(&self) -> u64 {
        self.0.borrow().bytes_read
    }

    pub fn most_open_files(&self) -> usize {
        self.0.borrow().most_open_files
    }

    pub fn used_bytes(&self) -> u64 {
        self.0.borrow().used()
    }

    pub fn files(&self) -> Vec<PathBuf> {
        let state = self.0.borrow();
        state
            .names
            .iter()
            .filter(|(_, node)| matches!(node, Node::File(_)))
            .map(|(path, _)| path.clone())
            .collect()
    }

    /// Changes a file's contents directly, as corruption would.
    pub fn damage<T>(&self, path: &Path, change: impl FnOnce(&mut Vec<u8>) -> T) -> T {
        let Some(Node::File(inode)) = self.0.borrow().names.get(path).cloned() else {
            panic!("no file {path:?}")
        };
        let mut inode = inode.borrow_mut();
        let result = change(&mut inode.visible);
        inode.durable = inode.visible.clone();
        result
    }

    /// After kill -9: writes under way land in part, and nothing becomes durable.
    pub fn process_killed(&self) {
        for inode in self.0.borrow().inodes() {
            let Inode {
                visible, unflushed, ..
            } = &mut *inode.borrow_mut();
            for write in unflushed.iter_mut().filter(|write| !write.completed) {
                tear(visible, write, false);
                let end = visible.len().min(write.position + write.bytes.len());
                write.bytes = visible
                    .get(write.position..end)
                    .unwrap_or_default()
                    .to_vec();
                write.completed = true;
            }
        }
    }

    pub fn power_cut(&self) {
        let state = &mut *self.0.borrow_mut();
        for change in std::mem::take(&mut state.unsynced) {
            if fastrand::bool() {
                apply_name_change(&mut state.durable_names, &change);
            }
        }
        state.names.clear();
        for (path, node) in &state.durable_names {
            if path
                .parent()
                .is_none_or(|parent| state.names.contains_key(parent))
            {
                state.names.insert(path.clone(), node.clone());
            }
        }
        state.durable_names = state.names.clone();
        for inode in state.inodes() {
            let inode = &mut *inode.borrow_mut();
            if !inode.emptied && inode.unflushed.is_empty() {
                continue;
            }
            if std::mem::take(&mut inode.emptied) && fastrand::bool() {
                inode.durable.clear();
            }
            fastrand::shuffle(&mut inode.unflushed);
            for write in inode.unflushed.drain(..) {
                tear(&mut inode.durable, &write, true);
            }
            inode.visible = inode.durable.clone();
        }
    }

    async fn wait_while_hung(&self, hang: Hang) {
        while self.0.borrow().hang == hang {
            sleep(Duration::from_millis(20)).await;
        }
    }

    async fn queue_write(&self, bytes: usize) {
        let turn_ends = self
            .0
            .borrow_mut()
            .write_rate
            .as_mut()
            .map(|(rate, free_at)| {
                *free_at =
                    now().max(*free_at) + Duration::from_secs_f64(bytes as f64 / *rate as f64);
                *free_at
            });
        if let Some(at) = turn_ends {
            sleep_until(at).await;
        }
        self.wait_while_hung(Hang::Writes).await;
    }

    async fn after_latency<T>(
        &self,
        act: impl FnOnce(&mut State) -> io::Result<T>,
    ) -> io::Result<T> {
        self.wait_while_hung(Hang::Everything).await;
        device_delay().await;
        let result = act(&mut self.0.borrow_mut());
        // A crash can fall between an operation's effect and its completion.
        sleep(Duration::from_micros(20)).await;
        result
    }
}

impl Device for SimDisk {
    type File = SimFile;

    async fn try_open(&self, path: &Path, how: Open, _: Attempt) -> io::Result<SimFile> {
        self.after_latency(move |state| {
            state.maybe_interrupt()?;
            state.require_directory(path.parent().unwrap())?;
            let inode = match state.names.get(path) {
                Some(Node::File(inode)) => inode.clone(),
                None if how != Open::Existing => {
                    state.require_space()?;
                    let inode = Rc::<RefCell<Inode>>::default();
                    state.change_names(vec![(path.to_owned(), Some(Node::File(inode.clone())))]);
                    inode
                }
                _ => return Err(ErrorKind::NotFound.into()),
            };
            if how == Open::Empty {
                let mut inode = inode.borrow_mut();
                inode.visible.clear();
                inode.unflushed.clear();
                inode.emptied = !inode.durable.is_empty();
            }
            state.open_files += 1;
            state.most_open_files = state.most_open_files.max(state.open_files);
            Ok(SimFile {
                disk: self.clone(),
                inode,
            })
        })
        .await
    }

    async fn try_on_path(
        &self,
        path: &Path,
        operation: PathOperation<'_>,
        _: Attempt,
    ) -> io::Result<()> {
        self.wait_while_hung(Hang::Writes).await;
        self.after_latency(|state| {
            state.maybe_interrupt()?;
            let node = state.names.get(path).cloned();
            match operation {
                PathOperation::CreateDir if node.is_some() => {
                    return Err(ErrorKind::AlreadyExists.into());
                }
                PathOperation::CreateDir => {
                    state.require_directory(path.parent().unwrap())?;
                    state.require_space()?;
                    state.change_names(vec![(path.to_owned(), Some(Node::Directory))]);
                }
                _ if node.is_none() => return Err(ErrorKind::NotFound.into()),
                PathOperation::RenameTo(to) => {
                    assert_eq!(path.parent(), to.parent());
                    state.change_names(vec![(path.to_owned(), None), (to.to_owned(), node)]);
                }
                PathOperation::RemoveDir if state.children(path).next().is_some() => {
                    return Err(ErrorKind::DirectoryNotEmpty.into());
                }
                PathOperation::RemoveFile | PathOperation::RemoveDir => {
                    state.change_names(vec![(path.to_owned(), None)]);
                }
                PathOperation::SyncDir => {
                    for change in state
                        .unsynced
                        .extract_if(.., |change| change[0].0.parent() == Some(path))
                    {
                        apply_name_change(&mut state.durable_names, &change);
                    }
                }
            }
            Ok(())
        })
        .await
    }

    fn entries(&self, path: &Path) -> io::Result<Vec<DirEntry>> {
        let state = self.0.borrow();
        state.require_directory(path)?;
        let describe = |(path, node): (&PathBuf, &Node)| DirEntry {
            name: path.file_name().unwrap().to_string_lossy().into_owned(),
            bytes: match node {
                Node::File(inode) => inode.borrow().visible.len() as u64,
                Node::Directory => 0,
            },
        };
        Ok(state.children(path).map(describe).collect())
    }

    fn capacity_bytes(&self) -> io::Result<u64> {
        Ok(self.0.borrow().capacity)
    }

    fn available_bytes(&self) -> io::Result<u64> {
        Ok(self.0.borrow().free())
    }
}

pub struct SimFile {
    disk: SimDisk,
    inode: Rc<RefCell<Inode>>,
}

impl Drop for SimFile {
    fn drop(&mut self) {
        self.disk.0.borrow_mut().open_files -= 1;
    }
}

impl SimFile {
    /// How much of a write of `len` bytes the disk takes. What fits is written, as by the kernel.
    fn accept(&self, position: usize, len: usize) -> io::Result<usize> {
        let state = &mut *self.disk.0.borrow_mut();
        state.maybe_interrupt()?;
        let growth = (position + len).saturating_sub(self.inode.borrow().visible.len()) as u64;
        let missing = match growth {
            0 => 0,
            _ => block_ceil(growth.saturating_sub(state.free())) as usize,
        };
        match len.saturating_sub(missing) {
            0 => Err(ErrorKind::StorageFull.into()),
            fits => Ok(state.maybe_shorten(fits)),
        }
    }

    /// Returns the write's id.
    fn begin_write(&self, position: usize, bytes: Vec<u8>) -> u64 {
        let state = &mut *self.disk.0.borrow_mut();
        state.last_write_id += 1;
        state.bytes_written += bytes.len() as u64;
        let (unflushed, range) = (
            &mut self.inode.borrow_mut().unflushed,
            position..position + bytes.len(),
        );
        assert!(
            !unflushed
                .iter()
                .any(|other| !other.completed && other.overlaps(&range)),
            "overlapping writes"
        );
        unflushed.push(Write {
            id: state.last_write_id,
            position,
            bytes,
            completed: false,
            superseded: Vec::new(),
        });
        state.last_write_id
    }
}

impl DeviceFile for SimFile {
    async fn try_read(
        &self,
        position: u64,
        len: usize,
        mut buffer: AlignedBuf,
        _: Attempt,
    ) -> (io::Result<()>, AlignedBuf) {
        assert!(
            [position as usize, len, buffer.len()]
                .iter()
                .all(|count| count.is_multiple_of(BLOCK))
        );
        let read = |state: &mut State| {
            state.maybe_interrupt()?;
            if std::mem::take(&mut state.fails_next_read) {
                return Err(io::Error::other(INJECTED));
            }
            let inode = self.inode.borrow();
            let rest = inode.visible.get(position as usize..).unwrap_or_default();
            let count = state.maybe_shorten(len.min(rest.len()));
            buffer.extend_from_slice(&rest[..count]);
            state.bytes_read += count as u64;
            Ok(())
        };
        (self.disk.after_latency(read).await, buffer)
    }

    async fn try_write(
        &self,
        position: u64,
        blocks: &VecDeque<Bytes>,
        flush: Flush,
        _: Attempt,
    ) -> io::Result<usize> {
        let position = position as usize;
        assert!(position.is_multiple_of(BLOCK));
        let mut bytes = Vec::new();
        for block in blocks {
            assert!(
                block.len().is_multiple_of(BLOCK) && block.as_ptr().addr().is_multiple_of(BLOCK)
            );
            bytes.extend_from_slice(block);
        }
        let count = match self.accept(position, bytes.len()) {
            Ok(count) => count,
            Err(error) => return self.disk.after_latency(|_| Err(error)).await,
        };
        bytes.truncate(count);
        let id = self.begin_write(position, bytes);
        let complete = move |state: &mut State| {
            let inode = &mut *self.inode.borrow_mut();
            let Some(index) = inode.unflushed.iter().position(|write| write.id == id) else {
                return Ok(count);
            };
            if std::mem::take(&mut state.fails_next_write) {
                // The write stays incomplete, so it is torn when its process ends.
                return Err(io::Error::other(INJECTED));
            }
            inode.unflushed[index].completed = true;
            put(&mut inode.visible, position, &inode.unflushed[index].bytes);
            if flush == Flush::Now && !state.ignores_flushes {
                inode.flush_write(index);
            }
            Ok(count)
        };
        let delay = self.disk.0.borrow().write_delay;
        sleep(delay).await;
        self.disk.queue_write(count).await;
        self.disk.after_latency(complete).await
    }

    async fn try_sync(&self, _: Attempt) -> io::Result<()> {
        let sync = |state: &mut State| {
            state.maybe_interrupt()?;
            if !state.ignores_flushes {
                self.inode.borrow_mut().sync();
            }
            Ok(())
        };
        self.disk.after_latency(sync).await
    }

    async fn try_free(&self, _: Range<u64>, _: Attempt) -> io::Result<()> {
        self.disk.after_latency(State::maybe_interrupt).await
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.inode.borrow().visible.len() as u64)
    }
}
