//! The metadata log: in memory for `raft` to read, and twice on disk.
//!
//! Each write goes to the primary and then to the copy, before anything acts on it. So the copy has all that
//! the node has relied on, and `ringlane repair` can restore a damaged primary from it. A copy that is ahead
//! shows that the primary has lost writes. Test:
//! `after_any_crash_the_log_opens_and_its_copy_has_every_write_that_returned`.

#[cfg(test)]
mod tests;

use std::cell::{OnceCell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use raft::prelude::{ConfState, Entry, EntryType, HardState, Snapshot};
use raft::{GetEntriesContext, RaftState, StorageError};
use ringlane_metadata::{ClusterVersion, Image, decode_records};
use ringlane_protocol::Timestamp;
use ringlane_runtime::{Disk, Gate, GateGuard, ReadOnlyDisk, sleep, spawn, wall_ms};
use ringlane_schema::cluster::{
    AcknowledgementT, RaftEntryT, RaftSnapshotT, RaftWrite, RaftWriteT,
};
use ringlane_schema::{to_bytes, verified};
use ringlane_storage::{DataDir, OpenError, halt, is_transient, wait_or_halt};

use super::encoding::{pack_entry, pack_snapshot, unpack_entry, unpack_snapshot};
use super::log_files::LogFiles;
use super::snapshots::{SnapshotCache, decode_image, encode_image};
use crate::controller::decide::refounded_term;

/// A copy that could not be made on a full disk is made once this much is free: half of what produces leave
/// free.
const ROOM_FOR_COPY: u64 = 4 << 20;
const ROOM_CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// About what an entry takes, in memory or in a message.
fn entry_bytes(entry: &Entry) -> usize {
    entry.data.len() + 64
}

struct Contents {
    member: u64,
    hard_state: HardState,
    /// The voters and learners, as of the image.
    roles: ConfState,
    /// The index and term of the entry before the first of `entries`.
    base: (u64, u64),
    entries: VecDeque<Entry>,
    /// The effect of every entry up to its index, which is at least `base`.
    image: Arc<Image>,
    /// By member: how many committed entries it is known to have stored.
    acknowledged: BTreeMap<u64, u64>,
}

#[derive(Clone)]
pub struct RaftLog {
    contents: Rc<RefCell<Contents>>,
    primary: Rc<LogFiles>,
    /// Empty while the disk has no room for it.
    copy: Rc<OnceCell<Rc<LogFiles>>>,
    /// Held while `contents` has a write that the primary lacks.
    saving: Rc<Gate>,
    snapshots: Rc<SnapshotCache>,
}

/// A stopped node's metadata log.
pub struct StoredLog {
    pub member: u64,
    /// The term and the index of its last entry.
    pub position: (u64, u64),
    /// The effect of every entry, committed or not.
    pub image: Image,
    /// What is wrong with the primary, if the copy was read in its place.
    pub damage: Option<OpenError>,
}

async fn recover(
    disk: Rc<dyn Disk>,
    directory: &Path,
    empty: Image,
) -> Result<(Contents, LogFiles), OpenError> {
    let mut contents = Contents {
        member: 0,
        hard_state: HardState::default(),
        roles: ConfState::default(),
        base: (0, 0),
        entries: VecDeque::new(),
        image: Arc::new(empty),
        acknowledged: BTreeMap::new(),
    };
    let files = LogFiles::recover(disk, directory, |write| contents.replay(write)).await?;
    Ok((contents, files))
}

impl Contents {
    /// Two logs that agree in this have the same entries.
    fn position(&self) -> [u64; 5] {
        let HardState { term, vote, .. } = self.hard_state;
        [self.member, term, vote, self.last_term(), self.last_index()]
    }

    fn last_term(&self) -> u64 {
        self.entries.back().map_or(self.base.1, |last| last.term)
    }

    /// Fails if this log, the primary, lacks writes that its copy has.
    fn check_against(&self, copy: &Self, path: &Path) -> Result<(), OpenError> {
        let (term, copied_term) = (self.hard_state.term, copy.hard_state.term);
        let is_behind = match self.member == copy.member {
            // Entries of the current term are never taken back within it.
            true => {
                term < copied_term
                    || (term == copy.last_term() && self.last_index() < copy.last_index())
            }
            false => copy.current_image().is_ok(),
        };
        match is_behind {
            true => Err(OpenError::damaged(
                path,
                "it lacks entries that its copy has",
            )),
            false => Ok(()),
        }
    }

    fn latest_image(&self) -> Result<Image, String> {
        let mut image = Image::clone(&self.image);
        let is_change =
            |it: &&Entry| it.index > self.image.index && it.entry_type == EntryType::EntryNormal;
        for entry in self.entries.iter().filter(is_change) {
            let mut changes = decode_records(&entry.data)?;
            changes.try_for_each(|change| image.apply(change, &mut Vec::new()))?;
        }
        Ok(image)
    }

    /// As [`Self::latest_image`], for a copy. It fails if the copy may be out of date.
    fn current_image(&self) -> Result<Image, String> {
        let image = self.latest_image()?;
        match image.version() > ClusterVersion::V1 {
            true => Ok(image),
            false => Err("a release that keeps no copy may have run since it was made".into()),
        }
    }

    /// The entries after `index`. `None` if some have been dropped.
    fn entries_after(&self, index: u64) -> Option<impl Iterator<Item = &Entry>> {
        Some(
            self.entries
                .range(index.checked_sub(self.base.0)? as usize..),
        )
    }

    /// Whether a checkpoint with this snapshot is about as small as one with a new snapshot.
    fn is_recent(&self, snapshot: &Snapshot) -> bool {
        self.entries_after(snapshot.get_metadata().index)
            .is_some_and(|later| {
                let applied = later.take_while(|entry| entry.index <= self.image.index);
                applied.map(entry_bytes).sum::<usize>() <= snapshot.data.len() / 4
            })
    }

    /// Whether the member would take this snapshot, and could go on from it. `raft` ignores a snapshot in which
    /// its receiver has no role.
    fn can_send(&self, snapshot: &Snapshot, member: u64) -> bool {
        let metadata = snapshot.get_metadata();
        let ConfState {
            voters, learners, ..
        } = metadata.get_conf_state();
        metadata.index >= self.base.0 && (voters.contains(&member) || learners.contains(&member))
    }

    /// The whole log, as one write. `None` if the log has left the snapshot behind.
    fn state(&self, snapshot: &Snapshot) -> Option<RaftWriteT> {
        let later = self.entries_after(snapshot.get_metadata().index)?;
        Some(self.write(
            Some(pack_snapshot(snapshot)),
            later.map(pack_entry).collect(),
        ))
    }

    /// Drops the entries that the snapshot includes, except for a tail that is cheaper to send than it is.
    fn compact(&mut self, snapshot: &Snapshot) {
        let included = |entry: &&Entry| entry.index <= snapshot.get_metadata().index;
        let mut tail_bytes: usize = self
            .entries
            .iter()
            .take_while(included)
            .map(entry_bytes)
            .sum();
        while let Some(entry) = self
            .entries
            .pop_front_if(|_| tail_bytes > snapshot.data.len())
        {
            tail_bytes -= entry_bytes(&entry);
            self.base = (entry.index, entry.term);
        }
    }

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
            acknowledgements: Some(self.acknowledgements()).filter(|it| !it.is_empty()),
        }
    }

    fn acknowledgements(&self) -> Vec<AcknowledgementT> {
        let pairs = self.acknowledged.iter();
        (pairs.map(|(&member, &index)| AcknowledgementT { member, index })).collect()
    }

    fn stored(&self, image: Image) -> StoredLog {
        StoredLog {
            member: self.member,
            position: (self.last_term(), self.last_index()),
            image,
            damage: None,
        }
    }

    /// The image, and its snapshot without the data.
    fn to_encode(&self) -> (Arc<Image>, Snapshot) {
        let index = self.image.index;
        let term = self.term(index).expect("the image is within the log");
        let snapshot = RaftSnapshotT {
            term,
            index,
            voters: self.roles.voters.clone(),
            learners: self.roles.learners.clone(),
            data: Vec::new(),
        };
        (self.image.clone(), unpack_snapshot(snapshot))
    }

    fn replay(&mut self, bytes: &[u8]) -> Result<(), String> {
        let RaftWriteT {
            member,
            term,
            vote,
            commit,
            snapshot,
            entries,
            acknowledgements,
        } = verified::<RaftWrite>(bytes)?.unpack();
        self.member = member;
        let acknowledgements = acknowledgements.into_iter().flatten();
        self.acknowledged = acknowledgements.map(|it| (it.member, it.index)).collect();
        if let Some(snapshot) = snapshot {
            let image = self.image.restored(&snapshot.data, snapshot.index)?;
            self.restore(&unpack_snapshot(*snapshot), image);
        }
        self.hard_state = HardState {
            term,
            vote,
            commit: commit.max(self.image.index),
            ..HardState::default()
        };
        entries
            .into_iter()
            .try_for_each(|entry| self.append(unpack_entry(entry)))
    }

    fn restore(&mut self, snapshot: &Snapshot, image: Image) {
        let metadata = snapshot.get_metadata();
        self.image = Arc::new(image);
        self.base = (metadata.index, metadata.term);
        self.roles = metadata.get_conf_state().clone();
        self.hard_state.term = self.hard_state.term.max(metadata.term);
        self.hard_state.commit = metadata.index;
        self.entries.clear();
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
    /// Makes a blank log, with a new Raft id. A node that had lost its log and voted under its old id could
    /// elect a leader that lacks committed entries. Test: `a_wiped_node_refills_and_votes_again`.
    pub async fn format(disk: Rc<dyn Disk>, directory: &DataDir) -> Result<(), OpenError> {
        let (high, low) = ringlane_runtime::random_id().as_u64_pair();
        let state = RaftWriteT {
            member: (high ^ low).max(1),
            ..RaftWriteT::default()
        };
        LogFiles::create(disk, &directory.controller(), state).await?;
        Ok(())
    }

    /// Renames the log and its copy, which makes way for a blank one.
    pub async fn set_aside(disk: &dyn Disk, directory: &DataDir) -> io::Result<()> {
        let extension = format!("damaged-{}", wall_ms());
        // The primary is renamed first. The copy may be the only evidence that the primary is damaged, so a
        // crash between the two must not leave the primary alone.
        for path in [directory.controller(), directory.metadata_copy()] {
            if disk.list(&path).is_ok() {
                disk.rename(&path, &path.with_extension(&extension)).await?;
                disk.sync_dir(&directory.0).await?;
            }
        }
        Ok(())
    }

    /// `empty` gives the node's id and start-up settings. A copy that is missing, damaged or behind
    /// is made anew.
    pub async fn open(
        disk: Rc<dyn Disk>,
        directory: &DataDir,
        empty: Image,
    ) -> Result<Self, OpenError> {
        let (path, copy_path) = (directory.controller(), directory.metadata_copy());
        let (contents, primary) = recover(disk.clone(), &path, empty.clone()).await?;
        let copy = match recover(disk.clone(), &copy_path, empty).await {
            Ok((copied, files)) => {
                contents.check_against(&copied, &path)?;
                (copied.position() == contents.position()).then_some(files)
            }
            Err(OpenError::Io(error)) if is_transient(&error) => return Err(error.into()),
            Err(problem) => {
                if disk.list(&copy_path).is_ok() {
                    tracing::warn!(%problem, "making the metadata log's copy anew");
                }
                None
            }
        };
        let log = Self {
            contents: Rc::new(RefCell::new(contents)),
            primary: Rc::new(primary),
            copy: Rc::default(),
            saving: Rc::default(),
            snapshots: Rc::default(),
        };
        let own = log.clone();
        log.primary
            .start(log.image().settings.scrub_interval(), async move || {
                own.compacted_state().await
            });
        log.primary.seal().await;
        match copy {
            Some(files) => log.adopt_copy(files),
            None => match log.make_copy(&disk, &copy_path).await {
                // A node must start on a full disk, so that topics can be deleted.
                Err(OpenError::Io(error)) if is_transient(&error) => {
                    tracing::warn!(%error, "the metadata log gets its copy once there is room");
                    let log = log.clone();
                    spawn(async move { log.make_copy_later(&disk, &copy_path).await });
                }
                made => made?,
            },
        }
        Ok(log)
    }

    /// Reads the copy if the primary is damaged, and fails as damaged if that is of no use either.
    pub async fn read_stored(directory: &DataDir, empty: Image) -> Result<StoredLog, OpenError> {
        let (path, copy_path) = (directory.controller(), directory.metadata_copy());
        let copy = recover(Rc::new(ReadOnlyDisk), &copy_path, empty.clone()).await;
        let primary = async {
            let (contents, _) = recover(Rc::new(ReadOnlyDisk), &path, empty).await?;
            if let Ok((copied, _)) = &copy {
                contents.check_against(copied, &path)?;
            }
            let image = contents.latest_image();
            Ok(contents.stored(image.map_err(|it| OpenError::damaged(&path, it))?))
        };
        match primary.await {
            Err(OpenError::Damaged { path, problem }) => {
                let copied = match copy {
                    Ok((it, _)) => it.current_image().map(|image| it.stored(image)),
                    Err(damage @ OpenError::Damaged { .. }) => Err(damage.to_string()),
                    Err(other) => return Err(other),
                };
                let useless = |why| format!("{problem}. Its copy is of no use: {why}");
                let copied = copied.map_err(|why| OpenError::damaged(&path, useless(why)))?;
                Ok(StoredLog {
                    damage: Some(OpenError::Damaged { path, problem }),
                    ..copied
                })
            }
            read => read,
        }
    }

    /// Replaces a stopped node's log with `image`, and makes the node the only voter. One rename, of the
    /// primary's checkpoint, takes it from the old log to the new.
    pub async fn refound(
        disk: Rc<dyn Disk>,
        directory: &DataDir,
        image: &Image,
    ) -> Result<(), OpenError> {
        let empty = Image::empty(image.node_id, Default::default());
        let log = Self::open(disk, directory, empty).await?;
        let data = encode_image(image).await.into();
        let snapshot = RaftSnapshotT {
            term: refounded_term(log.contents.borrow().hard_state.term, Timestamp(wall_ms())),
            index: image.index,
            voters: vec![log.member()],
            learners: Vec::new(),
            data,
        };
        let hard_state = HardState {
            term: snapshot.term,
            commit: snapshot.index,
            ..HardState::default()
        };
        let installed = log
            .install(unpack_snapshot(snapshot), Some(&hard_state), Vec::new())
            .await;
        installed.map_err(OpenError::Refused)
    }

    async fn make_copy(&self, disk: &Rc<dyn Disk>, path: &Path) -> Result<(), OpenError> {
        let (state, _no_writes) = self.saved_state().await;
        self.adopt_copy(LogFiles::create(disk.clone(), path, state).await?);
        Ok(())
    }

    async fn make_copy_later(&self, disk: &Rc<dyn Disk>, path: &Path) {
        while self.copy.get().is_none() {
            sleep(ROOM_CHECK_INTERVAL).await;
            if disk.free_bytes().is_ok_and(|free| free >= ROOM_FOR_COPY) {
                match self.make_copy(disk, path).await {
                    Ok(()) => tracing::info!("the metadata log has its copy"),
                    Err(OpenError::Io(error)) => wait_or_halt(error).await,
                    Err(damage) => halt(&damage),
                }
            }
        }
    }

    fn adopt_copy(&self, files: LogFiles) {
        let (files, log) = (Rc::new(files), self.clone());
        files.start(self.image().settings.scrub_interval(), async move || {
            log.saved_state().await.0
        });
        assert!(self.copy.set(files).is_ok(), "the log has one copy");
    }

    async fn recent_snapshot(&self) -> Snapshot {
        let is_recent = |snapshot: &Snapshot| self.contents.borrow().is_recent(snapshot);
        let current = || self.contents.borrow().to_encode();
        self.snapshots.get_or_encode(is_recent, current).await
    }

    /// The whole log, of which the oldest entries are then dropped.
    async fn compacted_state(&self) -> RaftWriteT {
        loop {
            let snapshot = self.recent_snapshot().await;
            let contents = &mut *self.contents.borrow_mut();
            if let Some(state) = contents.state(&snapshot) {
                contents.compact(&snapshot);
                return state;
            }
        }
    }

    /// The whole log, with nothing that the primary lacks. Writes wait for the guard, but not for the encoding.
    async fn saved_state(&self) -> (RaftWriteT, GateGuard<'_>) {
        loop {
            let snapshot = self.recent_snapshot().await;
            let no_writes = self.saving.enter().await;
            if let Some(state) = self.contents.borrow().state(&snapshot) {
                return (state, no_writes);
            }
        }
    }

    pub fn forget_unused_snapshot(&self) {
        self.snapshots.forget_unused();
    }

    /// As [`Self::save`], after replacing the whole log.
    pub async fn install(
        &self,
        snapshot: Snapshot,
        hard_state: Option<&HardState>,
        entries: Vec<Entry>,
    ) -> Result<(), String> {
        let image =
            decode_image(&self.image(), &snapshot.data, snapshot.get_metadata().index).await?;
        let saving = self.saving.enter().await;
        self.contents.borrow_mut().restore(&snapshot, image);
        self.snapshots.put(snapshot);
        self.contents.borrow_mut().take_on(hard_state, entries);
        let compact = async || self.compacted_state().await;
        self.primary.checkpoint(compact).await;
        drop(saving);
        if let Some(copy) = self.copy.get() {
            copy.checkpoint(async || self.saved_state().await.0).await;
        }
        Ok(())
    }

    /// Returns once the state and the entries are durable. Calls must not overlap.
    pub async fn save(&self, hard_state: Option<&HardState>, entries: Vec<Entry>) {
        let saving = self.saving.enter().await;
        let stored = entries.iter().map(pack_entry).collect();
        self.contents.borrow_mut().take_on(hard_state, entries);
        let write = self.contents.borrow().write(None, stored);
        let bytes = to_bytes(|builder| write.pack(builder));
        self.primary.commit(&bytes).await;
        drop(saving);
        // Shards delete logs on the strength of this write, so later damage to it must never pass for a torn
        // write.
        let copy = async {
            if let Some(copy) = self.copy.get() {
                copy.commit(&bytes).await;
                copy.seal().await;
            }
        };
        futures::join!(self.primary.seal(), copy);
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
        let contents = &mut *self.contents.borrow_mut();
        let is_member = |id: &u64| roles.voters.contains(id) || roles.learners.contains(id);
        contents.acknowledged.retain(|member, _| is_member(member));
        contents.roles = roles;
    }

    pub fn acknowledgements(&self) -> Vec<AcknowledgementT> {
        self.contents.borrow().acknowledgements()
    }

    pub fn acknowledgement_of(&self, member: u64) -> Option<AcknowledgementT> {
        let index = *self.contents.borrow().acknowledged.get(&member)?;
        Some(AcknowledgementT { member, index })
    }

    /// Returns true if the index is higher than the one known. It becomes durable with the next write.
    pub fn note_acknowledgement(
        &self,
        AcknowledgementT { member, index }: AcknowledgementT,
    ) -> bool {
        let acknowledged = &mut self.contents.borrow_mut().acknowledged;
        let is_new = index > acknowledged.get(&member).copied().unwrap_or(0);
        if is_new {
            acknowledged.insert(member, index);
        }
        is_new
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
        let (max_bytes, mut bytes) = (max_bytes.into().unwrap_or(u64::MAX), 0);
        // `raft` wants the first entry however large it is.
        let fits = |entry: &&Entry| {
            bytes += entry_bytes(entry) as u64;
            entry.index == low || bytes <= max_bytes
        };
        let wanted = contents.entries.range(start..start + (high - low) as usize);
        Ok(wanted.take_while(fits).cloned().collect())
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

    /// Never encodes on the spot. `raft` asks again when the member next answers a heartbeat.
    fn snapshot(&self, _request_index: u64, to: u64) -> raft::Result<Snapshot> {
        let contents = self.contents.clone();
        let can_send = move |snapshot: &Snapshot| contents.borrow().can_send(snapshot, to);
        if let Some(snapshot) = self.snapshots.get(&can_send) {
            return Ok(snapshot);
        }
        if !self.snapshots.is_requested.replace(true) {
            let log = self.clone();
            spawn(async move {
                let current = || log.contents.borrow().to_encode();
                log.snapshots.get_or_encode(can_send, current).await;
                log.snapshots.is_requested.set(false);
            });
        }
        Err(StorageError::SnapshotTemporarilyUnavailable.into())
    }
}
