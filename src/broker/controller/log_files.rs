//! One stored copy of the metadata log: a checkpoint, and a journal of the writes since.

use std::cell::Cell;
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use flatbuffers::FlatBufferBuilder;
use ringlane_runtime::{Disk, Gate, Signal, race, spawn, timeout};
use ringlane_schema::cluster::RaftWriteT;
use ringlane_schema::storage::{JournalPosition, JournalPositionT};
use ringlane_storage::{
    Commit, Journal, JournalSize, OpenError, RecordWriter, make_directory, read_records,
    retry_transient,
};

const CHECKPOINT: &str = "checkpoint";
/// [`LogFiles::files_per_checkpoint`] keeps the journal far below this many files.
const GEOMETRY: JournalSize = JournalSize {
    file_bytes: 1 << 20,
    max_files: 4096,
};

pub struct LogFiles {
    disk: Rc<dyn Disk>,
    directory: PathBuf,
    journal: Journal,
    last_checkpoint: Cell<Checkpoint>,
    checkpointing: Gate,
    committed: Signal,
}

#[derive(Clone, Copy)]
struct Checkpoint {
    /// The journal's file in which replay starts.
    first_file: u64,
    bytes: u64,
}

/// Sized at once and not copied again, since it holds a snapshot.
fn encode(state: RaftWriteT) -> FlatBufferBuilder<'static> {
    const TABLE_BYTES: usize = 64;
    let snapshot = state.snapshot.iter().map(|it| it.data.len());
    let entries = state.entries.iter().map(|it| it.data.len() + TABLE_BYTES);
    let mut builder =
        FlatBufferBuilder::with_capacity(snapshot.chain(entries).sum::<usize>() + (32 << 10));
    let root = state.pack(&mut builder);
    builder.finish_minimal(root);
    builder
}

async fn write_checkpoint(
    disk: &dyn Disk,
    directory: &Path,
    replay_from: &JournalPositionT,
    state: &[u8],
) -> io::Result<Checkpoint> {
    let path = directory.join(CHECKPOINT);
    let mut writer = RecordWriter::start(disk, &path).await?;
    writer.push(&replay_from.pack().0).await?;
    writer.push(state).await?;
    Ok(Checkpoint {
        first_file: replay_from.file,
        bytes: writer.finish().await?,
    })
}

impl LogFiles {
    /// Replaces whatever is in `directory` with a log that holds `state`. Until that is whole, the
    /// directory has no checkpoint, and so reads as damaged.
    pub async fn create(
        disk: Rc<dyn Disk>,
        directory: &Path,
        state: RaftWriteT,
    ) -> Result<Self, OpenError> {
        make_directory(&*disk, directory).await?;
        disk.remove_file(&directory.join(CHECKPOINT)).await?;
        disk.sync_dir(directory).await?;
        for file in disk.list(directory)? {
            disk.remove_file(&directory.join(file.name)).await?;
        }
        let start = Journal::format(&*disk, directory, GEOMETRY).await?;
        let journal = Journal::open(disk.clone(), directory, GEOMETRY, start, |_| Ok(())).await?;
        // Sealing writes a commit before the checkpoint's place, so that a wiped journal cannot pass for a
        // new one.
        journal.seal().await;
        let (replay_from, state) = (journal.position(), encode(state));
        let checkpoint =
            write_checkpoint(&*disk, directory, &replay_from, state.finished_data()).await?;
        Ok(Self::new(disk, directory, journal, checkpoint))
    }

    /// Gives `replay` each stored write, oldest first.
    pub async fn recover(
        disk: Rc<dyn Disk>,
        directory: &Path,
        mut replay: impl FnMut(&[u8]) -> Result<(), String>,
    ) -> Result<Self, OpenError> {
        let path = directory.join(CHECKPOINT);
        let records = read_records(&*disk, &path).await?;
        let malformed = || OpenError::damaged(&path, "it is not a controller's checkpoint");
        let [place, state] = &records[..] else {
            return Err(malformed());
        };
        let replay_from = JournalPosition(place[..].try_into().map_err(|_| malformed())?).unpack();
        replay(state).map_err(|problem| OpenError::damaged(&path, problem))?;
        let checkpoint = Checkpoint {
            first_file: replay_from.file,
            bytes: state.len() as u64,
        };
        let replay = |payload: &[u8]| match payload.is_empty() {
            true => Ok(()),
            false => replay(payload),
        };
        let journal = Journal::open(disk.clone(), directory, GEOMETRY, replay_from, replay).await?;
        Ok(Self::new(disk, directory, journal, checkpoint))
    }

    fn new(disk: Rc<dyn Disk>, directory: &Path, journal: Journal, checkpoint: Checkpoint) -> Self {
        Self {
            disk,
            directory: directory.to_owned(),
            journal,
            last_checkpoint: Cell::new(checkpoint),
            checkpointing: Gate::default(),
            committed: Signal::default(),
        }
    }

    /// The journal takes in as much as a checkpoint holds before the next is due, so that a record costs the
    /// same in any size of image. It has room for as much again while that one is written.
    fn files_per_checkpoint(&self) -> u64 {
        (self.last_checkpoint.get().bytes / GEOMETRY.file_bytes).max(2)
    }

    fn filled_files(&self) -> u64 {
        self.journal.position().file - self.last_checkpoint.get().first_file
    }

    /// Starts the tasks that checkpoint the journal before it fills. `state` is as for [`Self::checkpoint`].
    ///
    /// Only a start reads these files, so damage would go unseen. They are rewritten once in each
    /// `scrub_interval`.
    pub fn start(
        self: &Rc<Self>,
        scrub_interval: Option<Duration>,
        state: impl AsyncFn() -> RaftWriteT + 'static,
    ) {
        let (preparing, files) = (self.clone(), self.clone());
        spawn(async move {
            let may_grow = || preparing.filled_files() + 1 < 2 * preparing.files_per_checkpoint();
            preparing.journal.prepare_files(may_grow).await
        });
        spawn(async move {
            loop {
                let is_half_full = || files.filled_files() >= files.files_per_checkpoint();
                let due = race(
                    files.committed.until(is_half_full),
                    files.journal.until_checkpoint_is_due(),
                );
                match scrub_interval {
                    Some(interval) => drop(timeout(interval, due).await),
                    None => due.await,
                }
                files.checkpoint(&state).await;
            }
        });
    }

    /// `state` gives the effect of every write up to when it returns, and perhaps of the next one too.
    pub async fn checkpoint(&self, state: impl AsyncFnOnce() -> RaftWriteT) {
        let _alone = self.checkpointing.enter().await;
        let state = encode(state().await);
        let (replay_from, state) = (self.journal.position(), state.finished_data());
        let write =
            async || write_checkpoint(&*self.disk, &self.directory, &replay_from, state).await;
        self.last_checkpoint.set(retry_transient(write).await);
        self.journal.release_before(&replay_from);
    }

    /// Returns once the write is durable. Calls must not overlap.
    pub async fn commit(&self, write: &[u8]) {
        let mut commit = Commit::with_capacity(write.len());
        commit.push(write);
        self.journal.commit(commit).await;
        self.committed.notify();
    }

    /// Proves to any later replay that the last write was complete.
    pub async fn seal(&self) {
        self.journal.seal().await;
        self.committed.notify();
    }
}
