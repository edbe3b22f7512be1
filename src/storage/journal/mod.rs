//! A write-ahead journal: a chain of commits, each one flushed write, in numbered files that are recycled.
//!
//! One commit is in flight at a time. So a later commit on disk proves that all before it were complete, which is
//! how replay tells damage from the torn last write of a crash.
//!
//! Nothing proves that for the last commit, and damage can erase one without a trace. So an idle journal may get an
//! end mark, which the next commit overwrites. Finding the mark proves that no commit followed. Test:
//! `a_last_commit_that_is_wiped_without_a_trace_raises_doubt_even_after_a_seal`.

pub(crate) mod commit;
pub(crate) mod entry;
pub(crate) mod replay;

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use bytes::Bytes;
use ringlane_runtime::{AlignedBuf, BLOCK, Disk, File, Flush, Open, Signal};
use ringlane_schema::storage::JournalPositionT;

use crate::error::{OpenError, retry_transient, wait_or_halt};
use crate::journal::commit::Commit;
use crate::recovery::validation;

pub(crate) const FILE_PREFIX: &str = "journal-";
const DRAFT: &str = "journal.draft";
const ZEROS_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, Debug)]
pub struct JournalSize {
    /// A whole number of blocks. A commit that starts a file may make it longer. A journal keeps the file size that
    /// it was formatted with, and follows a later configuration by its number of files.
    pub file_bytes: u64,
    /// At least two.
    pub max_files: u64,
}

pub struct Journal {
    disk: Rc<dyn Disk>,
    directory: PathBuf,
    size: JournalSize,
    /// Where the next commit to complete is expected.
    position: RefCell<JournalPositionT>,
    current: RefCell<Rc<dyn File>>,
    /// The file after the current one, once it is ready.
    next: RefCell<Option<Rc<dyn File>>>,
    files: RefCell<BTreeSet<u64>>,
    /// The file in which the latest checkpoint starts replay.
    needed_from: Cell<u64>,
    /// No next file can be prepared until a checkpoint frees one.
    needs_free_file: Cell<bool>,
    /// Whether the end mark is at `position`.
    is_marked: Cell<bool>,
    changed: Signal,
}

fn file_path(directory: &Path, number: u64) -> PathBuf {
    directory.join(format!("{FILE_PREFIX}{number}"))
}

/// An empty commit under another journal id, so that replay does not take it for part of the chain.
fn end_mark(at: &JournalPositionT) -> Bytes {
    let foreign = JournalPositionT {
        journal_id: !at.journal_id,
        ..at.clone()
    };
    Commit::with_capacity(0).finish(&foreign).0
}

/// Creates a file full of zeros. Overwriting blocks is twice as fast as a first write, which must flush the
/// filesystem's own journal.
async fn make_file(disk: &dyn Disk, path: &Path, bytes: u64) -> io::Result<()> {
    let draft = path.with_file_name(DRAFT);
    let make = async {
        let file = disk.open(&draft, Open::Empty).await?;
        let mut zeros = AlignedBuf::with_capacity(ZEROS_BYTES);
        zeros.extend_zeros(ZEROS_BYTES);
        for position in (0..bytes).step_by(ZEROS_BYTES) {
            let blocks = zeros.view(0..ZEROS_BYTES.min((bytes - position) as usize));
            file.write(position, vec![blocks], Flush::Later).await?;
        }
        file.sync().await?;
        disk.rename(&draft, path).await
    };
    let outcome = make.await;
    if outcome.is_err() {
        disk.remove_file(&draft).await?;
    }
    outcome
}

impl Journal {
    /// Makes an empty journal, and returns the position to open it from.
    pub async fn format(
        disk: &dyn Disk,
        directory: &Path,
        size: JournalSize,
    ) -> io::Result<JournalPositionT> {
        for number in 0..2 {
            make_file(disk, &file_path(directory, number), size.file_bytes).await?;
        }
        disk.sync_dir(directory).await?;
        let (high, low) = ringlane_runtime::random_id().as_u64_pair();
        Ok(JournalPositionT {
            journal_id: high ^ low,
            file_bytes: size.file_bytes,
            ..JournalPositionT::default()
        })
    }

    /// As [`Self::mark_end`], for a journal that has just been formatted.
    pub(crate) async fn mark_new(
        disk: &dyn Disk,
        directory: &Path,
        at: &JournalPositionT,
    ) -> io::Result<()> {
        let path = file_path(directory, at.file);
        let file = disk.open(&path, Open::Existing).await?;
        file.write(at.position, vec![end_mark(at)], Flush::Now)
            .await
    }

    /// Hands the payload of every commit since `from` to `apply`. Damage leaves the files untouched.
    ///
    /// The caller must then run [`Self::prepare_files`], and should commit before it acts on what was
    /// replayed: until then the last commit cannot be told from a torn one.
    pub async fn open(
        disk: Rc<dyn Disk>,
        directory: &Path,
        size: JournalSize,
        from: JournalPositionT,
        apply: impl FnMut(&[u8]) -> Result<(), String>,
    ) -> Result<Self, OpenError> {
        if !validation::is_valid_journal_position(&from) {
            let problem = "its journal is to be replayed from an impossible place";
            return Err(OpenError::damaged(directory, problem));
        }
        // A rename that kill -9 left unsynced must not be undone after we have relied on it.
        disk.sync_dir(directory).await?;
        let entries = disk.list(directory)?;
        let files: BTreeSet<u64> = entries
            .iter()
            .filter_map(|entry| entry.name.strip_prefix(FILE_PREFIX)?.parse().ok())
            .collect();
        let needed_from = from.file;
        let size = JournalSize {
            file_bytes: from.file_bytes,
            max_files: (size.max_files * size.file_bytes / from.file_bytes).max(2),
        };
        let (at, is_marked) = replay::replay(&*disk, directory, &files, from, apply).await?;
        disk.remove_file(&directory.join(DRAFT)).await?;
        let current = disk
            .open(&file_path(directory, at.file), Open::Existing)
            .await?;
        Ok(Self {
            disk,
            directory: directory.to_owned(),
            size,
            position: RefCell::new(at),
            current: RefCell::new(current),
            next: RefCell::default(),
            files: RefCell::new(files),
            needed_from: Cell::new(needed_from),
            needs_free_file: Cell::new(false),
            is_marked: Cell::new(is_marked),
            changed: Signal::default(),
        })
    }

    /// Returns once the commit is durable, with its size on disk. Calls must not overlap.
    pub async fn commit(&self, commit: Commit) -> u64 {
        // A commit that starts the next file would not overwrite the end mark, so an empty commit does that first.
        if self.is_marked.take() && !self.fits(commit.bytes()) {
            self.write(Commit::with_capacity(0)).await;
        }
        self.write(commit).await
    }

    fn fits(&self, bytes: u64) -> bool {
        let position = self.position.borrow().position;
        position == 0 || position + bytes <= self.size.file_bytes
    }

    async fn write(&self, commit: Commit) -> u64 {
        let mut at = self.position();
        let (blocks, checksum) = commit.finish(&at);
        let bytes = blocks.len() as u64;
        let starts_file = !self.fits(bytes);
        let file = if starts_file {
            (at.file, at.position) = (at.file + 1, 0);
            self.changed.until_some(|| self.next.borrow().clone()).await
        } else {
            self.current.borrow().clone()
        };
        retry_transient(async || {
            file.write(at.position, vec![blocks.clone()], Flush::Now)
                .await
        })
        .await;
        self.position.replace(JournalPositionT {
            position: at.position + bytes,
            sequence: at.sequence + 1,
            previous_checksum: checksum,
            ..at
        });
        if starts_file {
            self.current.replace(file);
            self.next.take();
            self.changed.notify();
        }
        bytes
    }

    pub(crate) fn file_bytes(&self) -> u64 {
        self.size.file_bytes
    }

    /// Waits until `commit` would leave a quarter of a file free. Freeing a file takes a checkpoint,
    /// which takes space, so on a full disk that quarter is all there is for deletions and restarts.
    pub(crate) async fn until_room_beyond(&self, commit: &Commit) {
        let end = self.position.borrow().position + commit.bytes();
        if end > self.size.file_bytes / 4 * 3 {
            self.changed.until(|| self.next.borrow().is_some()).await;
        }
    }

    /// Writes an empty commit, which proves to any later replay that the commit before it was complete.
    pub async fn seal(&self) {
        self.commit(Commit::with_capacity(0)).await;
    }

    /// Writes the end mark, which proves to any later replay that nothing more was committed. It must not overlap a
    /// commit.
    pub(crate) async fn mark_end(&self) {
        if !self.fits(BLOCK as u64) {
            self.seal().await;
        }
        let (at, file) = (self.position(), self.current.borrow().clone());
        let write = async || {
            file.write(at.position, vec![end_mark(&at)], Flush::Now)
                .await
        };
        retry_transient(write).await;
        self.is_marked.set(true);
    }

    pub(crate) fn is_marked(&self) -> bool {
        self.is_marked.get()
    }

    /// Where replay must start to see every commit that has not yet completed.
    pub fn position(&self) -> JournalPositionT {
        self.position.borrow().clone()
    }

    /// Frees the files before `at`, which a durable checkpoint now replays from.
    pub fn release_before(&self, at: &JournalPositionT) {
        self.needed_from.set(at.file);
        self.needs_free_file.set(false);
        self.changed.notify();
    }

    /// Whether half of the journal is in use, or it needs a file to recycle.
    fn is_checkpoint_due(&self) -> bool {
        let filled = self.position.borrow().file - self.needed_from.get();
        filled >= self.size.max_files / 2 || (filled > 0 && self.needs_free_file.get())
    }

    pub async fn until_checkpoint_is_due(&self) {
        self.changed.until(|| self.is_checkpoint_due()).await;
    }

    /// Waits until neither a checkpoint nor the next file is being made.
    pub(crate) async fn until_idle(&self) {
        let has_next = || self.next.borrow().is_some() || self.needs_free_file.get();
        self.changed
            .until(|| has_next() && !self.is_checkpoint_due())
            .await;
    }

    /// Keeps the next file ready, for ever. A new one is made only while `may_grow` says so.
    pub async fn prepare_files(&self, may_grow: impl Fn() -> bool) {
        loop {
            self.changed
                .until(|| self.next.borrow().is_none() && !self.needs_free_file.get())
                .await;
            match self.prepare_next(may_grow()).await {
                Ok(file) => drop(self.next.replace(file)),
                Err(error) => wait_or_halt(error).await,
            }
            self.changed.notify();
        }
    }

    async fn prepare_next(&self, may_grow: bool) -> io::Result<Option<Rc<dyn File>>> {
        let number = self.position.borrow().file + 1;
        let path = file_path(&self.directory, number);
        let (exists, oldest, count) = {
            let files = self.files.borrow();
            (
                files.contains(&number),
                files.first().copied().unwrap_or(number),
                files.len() as u64,
            )
        };
        if !exists {
            if oldest < self.needed_from.get() {
                self.disk
                    .rename(&file_path(&self.directory, oldest), &path)
                    .await?;
                self.files.borrow_mut().remove(&oldest);
            } else if count < 2 || (may_grow && count < self.size.max_files) {
                make_file(&*self.disk, &path, self.size.file_bytes).await?;
            } else {
                self.needs_free_file.set(true);
                return Ok(None);
            }
            self.files.borrow_mut().insert(number);
        }
        self.disk.sync_dir(&self.directory).await?;
        self.disk.open(&path, Open::Existing).await.map(Some)
    }
}
