//! One stored copy of the metadata log: a checkpoint, and a journal of the writes since.

use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use ringlane_runtime::{Disk, Gate, spawn, timeout};
use ringlane_schema::cluster::RaftWriteT;
use ringlane_schema::storage::{JournalPosition, JournalPositionT};
use ringlane_schema::to_bytes;
use ringlane_storage::{
    Commit, Journal, JournalSize, OpenError, RecordWriter, make_directory, read_records,
    retry_transient,
};

const CHECKPOINT: &str = "checkpoint";
const GEOMETRY: JournalSize = JournalSize {
    file_bytes: 1 << 20,
    max_files: 4,
};

pub struct LogFiles {
    disk: Rc<dyn Disk>,
    directory: PathBuf,
    pub journal: Journal,
    checkpointing: Gate,
}

async fn write_checkpoint(
    disk: &dyn Disk,
    directory: &Path,
    replay_from: &JournalPositionT,
    state: &RaftWriteT,
) -> io::Result<()> {
    let path = directory.join(CHECKPOINT);
    let mut writer = RecordWriter::start(disk, &path).await?;
    writer.push(&replay_from.pack().0).await?;
    writer
        .push(&to_bytes(|builder| state.pack(builder)))
        .await?;
    writer.finish().await.map(drop)
}

impl LogFiles {
    /// Replaces whatever is in `directory` with a log that holds `state`. Until that is whole, the
    /// directory has no checkpoint, and so reads as damaged.
    pub async fn create(
        disk: Rc<dyn Disk>,
        directory: &Path,
        state: &RaftWriteT,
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
        write_checkpoint(&*disk, directory, &journal.position(), state).await?;
        Ok(Self::new(disk, directory, journal))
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
        let replay = |payload: &[u8]| match payload.is_empty() {
            true => Ok(()),
            false => replay(payload),
        };
        let journal = Journal::open(disk.clone(), directory, GEOMETRY, replay_from, replay).await?;
        Ok(Self::new(disk, directory, journal))
    }

    fn new(disk: Rc<dyn Disk>, directory: &Path, journal: Journal) -> Self {
        Self {
            disk,
            directory: directory.to_owned(),
            journal,
            checkpointing: Gate::default(),
        }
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
        spawn(async move { preparing.journal.prepare_files(|| true).await });
        spawn(async move {
            loop {
                let due = files.journal.until_checkpoint_is_due();
                match scrub_interval {
                    Some(interval) => drop(timeout(interval, due).await),
                    None => due.await,
                }
                files.checkpoint(&state).await;
            }
        });
    }

    /// `state` gives the effect of every write so far, and perhaps of the next one too.
    pub async fn checkpoint(&self, state: impl AsyncFnOnce() -> RaftWriteT) {
        let _alone = self.checkpointing.enter().await;
        let (replay_from, state) = (self.journal.position(), state().await);
        retry_transient(async || {
            write_checkpoint(&*self.disk, &self.directory, &replay_from, &state).await
        })
        .await;
        self.journal.release_before(&replay_from);
    }

    /// Returns once the write is durable. Calls must not overlap.
    pub async fn commit(&self, write: &[u8]) {
        let mut commit = Commit::with_capacity(write.len());
        commit.push(write);
        self.journal.commit(commit).await;
    }
}
