//! The controller's Raft log: in memory for `raft` to read, and in a journal with a checkpoint.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use raft::prelude::{ConfState, Entry, EntryType, HardState, Snapshot};
use raft::{GetEntriesContext, RaftState, StorageError};

use super::encoding::{decode_changes, encode_changes};
use crate::cluster::Image;
use crate::runtime::{Disk, Gate, ReadOnlyDisk, spawn};
use crate::schema::cluster::{RaftEntryT, RaftSnapshotT, RaftWrite, RaftWriteT};
use crate::schema::storage::{JournalPlace, JournalPlaceT};
use crate::schema::{to_bytes, verified};
use crate::storage::{
    Commit, Geometry, Journal, OpenError, RecordWriter, make_directory, persist, read_records,
};

const GEOMETRY: Geometry = Geometry {
    file_bytes: 1 << 20,
    max_files: 4,
};

struct Contents {
    member: u64,
    hard_state: HardState,
    /// As of the image.
    roles: ConfState,
    /// The index and term of the entry before the first of `entries`.
    base: (u64, u64),
    entries: VecDeque<Entry>,
    /// The effect of every entry up to its index, which is at least `base`.
    image: Arc<Image>,
}

#[derive(Clone)]
pub struct RaftLog {
    contents: Rc<RefCell<Contents>>,
    journal: Rc<Journal>,
    disk: Rc<dyn Disk>,
    directory: Rc<Path>,
    checkpointing: Rc<Gate>,
}

fn checkpoint_path(directory: &Path) -> PathBuf {
    directory.join("checkpoint")
}

async fn write_checkpoint(
    disk: &dyn Disk,
    directory: &Path,
    replay_from: &JournalPlaceT,
    state: &RaftWriteT,
) -> io::Result<u64> {
    let path = checkpoint_path(directory);
    let mut writer = RecordWriter::start(disk, &path).await?;
    writer.push(&replay_from.pack().0).await?;
    writer
        .push(&to_bytes(|builder| state.pack(builder)))
        .await?;
    writer.finish().await
}

impl Contents {
    fn last_index(&self) -> u64 {
        self.base.0 + self.entries.len() as u64
    }

    fn term(&self, index: u64) -> Result<u64, StorageError> {
        match index
            .checked_sub(self.base.0)
            .ok_or(StorageError::Compacted)?
        {
            0 => Ok(self.base.1),
            after => Ok(self
                .entries
                .get(after as usize - 1)
                .ok_or(StorageError::Unavailable)?
                .term),
        }
    }

    fn write(&self, snapshot: Option<RaftSnapshotT>, entries: Vec<RaftEntryT>) -> RaftWriteT {
        let HardState {
            term, vote, commit, ..
        } = self.hard_state;
        RaftWriteT {
            member: self.member,
            term,
            vote,
            commit,
            snapshot: snapshot.map(Box::new),
            entries,
        }
    }

    fn snapshot(&self) -> RaftSnapshotT {
        let index = self.image.index;
        let term = self.term(index).expect("the image is within the log");
        RaftSnapshotT {
            term,
            index,
            voters: self.roles.voters.clone(),
            learners: self.roles.learners.clone(),
            data: encode_changes(self.image.changes()),
        }
    }

    fn replay(&mut self, bytes: &[u8]) -> Result<(), String> {
        let RaftWriteT {
            member,
            term,
            vote,
            commit,
            snapshot,
            entries,
        } = verified::<RaftWrite>(bytes)?.unpack();
        self.member = member;
        snapshot.map_or(Ok(()), |snapshot| self.restore(*snapshot))?;
        self.hard_state = HardState {
            term,
            vote,
            commit: commit.max(self.image.index),
            ..HardState::default()
        };
        entries
            .into_iter()
            .try_for_each(|entry| self.append(entry.into()))
    }

    fn restore(&mut self, snapshot: RaftSnapshotT) -> Result<(), String> {
        let mut image = Image::empty(self.image.node_id, self.image.layers.startup.clone());
        decode_changes(&snapshot.data)?
            .into_iter()
            .try_for_each(|change| image.apply(change, &mut Vec::new()))?;
        image.index = snapshot.index;
        self.image = Arc::new(image);
        self.base = (snapshot.index, snapshot.term);
        self.roles = ConfState::from((snapshot.voters, snapshot.learners));
        self.hard_state.term = self.hard_state.term.max(snapshot.term);
        self.hard_state.commit = snapshot.index;
        self.entries.clear();
        Ok(())
    }

    fn take_on(&mut self, hard_state: Option<&HardState>, entries: Vec<Entry>) {
        if let Some(hard_state) = hard_state {
            self.hard_state = hard_state.clone();
        }
        entries
            .into_iter()
            .try_for_each(|entry| self.append(entry))
            .expect("raft leaves no gaps");
    }

    fn append(&mut self, entry: Entry) -> Result<(), String> {
        if entry.index > self.last_index() + 1 {
            return Err(format!(
                "entry {} follows entry {}",
                entry.index,
                self.last_index()
            ));
        }
        if entry.index > self.base.0 {
            self.entries
                .truncate((entry.index - self.base.0 - 1) as usize);
            self.entries.push_back(entry);
        }
        Ok(())
    }
}

impl RaftLog {
    /// Makes a blank log. It has a Raft id of its own: a node that has lost its log and voted as its
    /// old self could elect a leader that lacks committed entries.
    pub async fn format(disk: &dyn Disk, directory: &Path) -> io::Result<()> {
        make_directory(disk, directory).await?;
        let replay_from = Journal::format(disk, directory, GEOMETRY).await?;
        let (high, low) = crate::runtime::random_id().as_u64_pair();
        let state = RaftWriteT {
            member: (high ^ low).max(1),
            ..RaftWriteT::default()
        };
        write_checkpoint(disk, directory, &replay_from, &state)
            .await
            .map(drop)
    }

    /// `empty` gives the node's id and start-up settings.
    pub async fn open(
        disk: Rc<dyn Disk>,
        directory: &Path,
        empty: Image,
    ) -> Result<Self, OpenError> {
        let log = Self::recover(disk, directory, empty).await?;
        let journal = log.journal.clone();
        spawn(async move { journal.prepare_files(|| true).await });
        spawn(log.clone().checkpoint_forever());
        log.journal.seal().await;
        Ok(log)
    }

    /// The effect of every entry that a stopped node holds, committed or not.
    pub async fn stored_image(directory: &Path, empty: Image) -> Result<Image, OpenError> {
        let log = Self::recover(Rc::new(ReadOnlyDisk), directory, empty).await?;
        let contents = log.contents.borrow();
        let mut image = Image::clone(&contents.image);
        let is_change = |it: &&Entry| {
            it.index > contents.image.index && it.entry_type == EntryType::EntryNormal
        };
        let mut apply = |entry: &Entry| {
            let mut changes = decode_changes(&entry.data)?.into_iter();
            changes.try_for_each(|change| image.apply(change, &mut Vec::new()))
        };
        let applied = contents
            .entries
            .iter()
            .filter(is_change)
            .try_for_each(&mut apply);
        applied.map_err(|problem| OpenError::damaged(directory, problem))?;
        Ok(image)
    }

    async fn recover(
        disk: Rc<dyn Disk>,
        directory: &Path,
        empty: Image,
    ) -> Result<Self, OpenError> {
        let path = checkpoint_path(directory);
        let records = read_records(&*disk, &path).await?;
        let malformed = || OpenError::damaged(&path, "it is not a controller's checkpoint");
        let [place, state] = &records[..] else {
            return Err(malformed());
        };
        let replay_from = JournalPlace(place[..].try_into().map_err(|_| malformed())?).unpack();
        let mut contents = Contents {
            member: 0,
            hard_state: HardState::default(),
            roles: ConfState::default(),
            base: (0, 0),
            entries: VecDeque::new(),
            image: Arc::new(empty),
        };
        contents
            .replay(state)
            .map_err(|problem| OpenError::damaged(&path, problem))?;
        let replay = |payload: &[u8]| {
            if payload.is_empty() {
                Ok(())
            } else {
                contents.replay(payload)
            }
        };
        let journal =
            Rc::new(Journal::open(disk.clone(), directory, GEOMETRY, replay_from, replay).await?);

        Ok(Self {
            contents: Rc::new(RefCell::new(contents)),
            journal,
            disk,
            directory: directory.into(),
            checkpointing: Rc::default(),
        })
    }

    async fn checkpoint_forever(self) {
        loop {
            self.journal.until_checkpoint_is_due().await;
            self.checkpoint().await;
        }
    }

    /// Also drops the entries that the image includes.
    async fn checkpoint(&self) {
        let _alone = self.checkpointing.enter().await;
        let replay_from = self.journal.place();
        let state = {
            let contents = &mut *self.contents.borrow_mut();
            let snapshot = contents.snapshot();
            contents
                .entries
                .retain(|entry| entry.index > snapshot.index);
            contents.base = (snapshot.index, snapshot.term);
            contents.write(
                Some(snapshot),
                contents.entries.iter().map(RaftEntryT::from).collect(),
            )
        };
        persist(async || {
            write_checkpoint(&*self.disk, &self.directory, &replay_from, &state).await
        })
        .await;
        self.journal.release_before(&replay_from);
    }

    /// As [`Self::save`], after replacing the whole log.
    pub async fn install(
        &self,
        snapshot: RaftSnapshotT,
        hard_state: Option<&HardState>,
        entries: Vec<Entry>,
    ) -> Result<(), String> {
        self.contents.borrow_mut().restore(snapshot)?;
        self.contents.borrow_mut().take_on(hard_state, entries);
        self.checkpoint().await;
        Ok(())
    }

    /// Returns once they are durable. Calls must not overlap.
    pub async fn save(&self, hard_state: Option<&HardState>, entries: Vec<Entry>) {
        let stored = entries.iter().map(RaftEntryT::from).collect();
        self.contents.borrow_mut().take_on(hard_state, entries);
        let write = self.contents.borrow().write(None, stored);
        let bytes = to_bytes(|builder| write.pack(builder));
        let mut commit = Commit::with_capacity(bytes.len());
        commit.push(&bytes);
        self.journal.commit(commit).await;
        // Logs are deleted on the strength of this one, so damage to it must never pass for a torn write.
        self.journal.seal().await;
    }

    pub fn image(&self) -> Arc<Image> {
        self.contents.borrow().image.clone()
    }

    pub fn set_image(&self, image: Arc<Image>) {
        let contents = &mut *self.contents.borrow_mut();
        contents.hard_state.commit = contents.hard_state.commit.max(image.index);
        contents.image = image;
    }

    pub fn member(&self) -> u64 {
        self.contents.borrow().member
    }

    pub fn roles(&self) -> ConfState {
        self.contents.borrow().roles.clone()
    }

    pub fn set_roles(&self, roles: ConfState) {
        self.contents.borrow_mut().roles = roles;
    }
}

impl raft::Storage for RaftLog {
    fn initial_state(&self) -> raft::Result<RaftState> {
        Ok(RaftState::new(
            self.contents.borrow().hard_state.clone(),
            self.roles(),
        ))
    }

    fn entries(
        &self,
        low: u64,
        high: u64,
        max_bytes: impl Into<Option<u64>>,
        _: GetEntriesContext,
    ) -> raft::Result<Vec<Entry>> {
        let contents = self.contents.borrow();
        let start = low
            .checked_sub(contents.base.0 + 1)
            .ok_or(StorageError::Compacted)? as usize;
        let mut entries = contents
            .entries
            .range(start..start + (high - low) as usize)
            .cloned()
            .collect();
        raft::util::limit_size(&mut entries, max_bytes.into());
        Ok(entries)
    }

    fn term(&self, index: u64) -> raft::Result<u64> {
        Ok(self.contents.borrow().term(index)?)
    }

    fn first_index(&self) -> raft::Result<u64> {
        Ok(self.contents.borrow().base.0 + 1)
    }

    fn last_index(&self) -> raft::Result<u64> {
        Ok(self.contents.borrow().last_index())
    }

    fn snapshot(&self, _request_index: u64, _to: u64) -> raft::Result<Snapshot> {
        Ok(self.contents.borrow().snapshot().into())
    }
}
