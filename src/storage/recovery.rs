//! Opening a store: its checkpoint, then its journal, then a comparison with the files on disk.
//!
//! Replay changes memory only and reads no segment. So it takes time in proportion to the journal,
//! works on a full disk, and can be interrupted at any moment.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::cache::Cache;
use super::committer::CommitQueue;
use super::data_dir::StorePlace;
use super::entry::{Append, Change, Entry, head_bytes};
use super::files::Files;
use super::journal::Journal;
use super::log::{Contents, Derived, Log, LogName};
use super::record_file::read_records;
use super::segment::Segment;
use super::space::{Space, SpaceClaims};
use super::store::{Limits, Store};
use super::{OpenError, checkpoint, plausible, reset};
use ringlane_protocol::batch::{BatchHeader, HEADER_BYTES};
use ringlane_runtime::{BLOCK, Disk, spawn, yield_if_due};
use ringlane_schema::storage::ShardCheckpoint;
use ringlane_schema::verified;

/// The journal grows by a file only while there is room for this many.
const GROWTH_HEADROOM: i64 = 16;

struct Replay<S> {
    logs: FxHashMap<u64, Rc<Log<S>>>,
    next_change: u64,
    /// A log created before this change is in the checkpoint, unless it had been deleted.
    checkpointed_before: u64,
}

impl<S: Derived> Replay<S> {
    fn apply_commit(&mut self, mut payload: &[u8]) -> Result<(), String> {
        while !payload.is_empty() {
            let (entry, trailer) = Entry::take(&mut payload)?;
            self.apply(entry, trailer)?;
        }
        Ok(())
    }

    fn apply(
        &mut self,
        Entry {
            incarnation,
            number,
            change,
        }: Entry,
        trailer: &[u8],
    ) -> Result<(), String> {
        self.next_change = self.next_change.max(number + 1);
        let Some(log) = self.logs.get(&incarnation).cloned() else {
            // Any other change is to a log that was deleted before the checkpoint.
            if let Change::Create { key, slot } = change
                && number >= self.checkpointed_before
            {
                let log = Log::new(
                    LogName {
                        key,
                        slot,
                        incarnation,
                    },
                    Contents::new(number),
                );
                self.logs.insert(incarnation, Rc::new(log));
            }
            return Ok(());
        };
        let contents = &mut *log.contents.borrow_mut();
        if number <= contents.change {
            return Ok(());
        }
        contents.change = number;
        match change {
            Change::Create { .. } => return Err("a log is created twice".into()),
            Change::Append(append) => {
                replay_append(contents, &append, trailer).ok_or("an append does not fit its log")?
            }
            Change::Roll => drop(contents.roll(number)),
            Change::Trim { start_offset } => {
                if !(contents.start_offset..=contents.end_offset).contains(&start_offset) {
                    return Err("a trim does not fit its log".into());
                }
                contents.trim(start_offset);
            }
            Change::Truncate { end_offset, kept } => {
                contents.truncate(number, end_offset, kept);
                if !plausible::layout(contents) {
                    return Err("a truncation does not fit its log".into());
                }
            }
            Change::Restart { start_offset } => drop(contents.restart(number, start_offset)),
            Change::Replace(info) => {
                contents
                    .replace(Segment::stored(info).shared())
                    .ok_or("a compacted segment does not fit its log")?;
            }
            Change::Compacted(pass) => contents.compaction.note(&pass),
            Change::Inherited(bytes) => drop(contents.state.inherit(&bytes)?),
            Change::Dated { time_ms } => contents.append_times.date_unknown(time_ms),
            Change::Recopied { end_offset } => contents.note_recopied(end_offset),
            Change::Delete => drop(self.logs.remove(&incarnation)),
        }
        Ok(())
    }
}

fn replay_append<S: Derived>(
    contents: &mut Contents<S>,
    append: &Append,
    trailer: &[u8],
) -> Option<()> {
    let (mut heads, carried) = trailer.split_at(append.heads_bytes as usize);
    let mut position = contents.active().borrow().info.bytes;
    (position == append.positions.start).then_some(())?;
    {
        let mut segment = contents.active().borrow_mut();
        if append.written > segment.written {
            segment.written = append.written;
            segment.resident.evict_before(append.written);
        }
        segment.resident.push(&[carried], |_, _| ());
        segment.committed = append.positions.end;
    }
    while position < append.positions.end {
        let is_written = position < append.written;
        let bytes = match is_written {
            true => heads,
            false => carried.get((position - append.carried().start) as usize..)?,
        };
        let header = BatchHeader::parse(bytes).ok().filter(|header| {
            contents.is_continued_by(header)
                && header.last_offset_delta >= 0
                && plausible::offset(header.base_offset)
                && plausible::offset(header.next_offset())
        })?;
        let (head, rest) = bytes.split_at_checked(head_bytes(&header))?;
        if is_written {
            heads = rest;
        }
        contents.note_batch(&header, &head[HEADER_BYTES..], append.time);
        position += header.size as u64;
    }
    contents.flushed_offset = contents.end_offset;
    (position == append.positions.end).then_some(())
}

impl<S: Derived> Store<S> {
    /// Recovers a store and starts its tasks, which run for as long as the thread does.
    pub async fn open(
        disk: Rc<dyn Disk>,
        place: &StorePlace,
        limits: Limits,
        claims: SpaceClaims,
    ) -> Result<Rc<Self>, OpenError> {
        let store = Rc::new(Self::recover(disk, place, limits, claims).await?);
        let journal_owner = store.clone();
        spawn(async move {
            let may_grow =
                || journal_owner.spare_bytes() > GROWTH_HEADROOM * limits.journal.file_bytes as i64;
            journal_owner.journal.prepare_files(may_grow).await;
        });
        spawn(store.clone().commit_forever());
        spawn(store.clone().write_behind_forever());
        spawn(store.clone().remove_forever());
        spawn(store.clone().checkpoint_forever());
        // Readers will see what was replayed, so it must not be mistaken for a torn write later.
        store.until_sealed().await;
        Ok(store)
    }

    /// Recovers a store that takes no changes, as it has no tasks.
    pub(super) async fn recover(
        disk: Rc<dyn Disk>,
        place: &StorePlace,
        limits: Limits,
        claims: SpaceClaims,
    ) -> Result<Self, OpenError> {
        let path = checkpoint::path(&place.directory);
        let records = read_records(&*disk, &path).await?;
        let damaged = |problem: String| OpenError::damaged(&path, problem);
        let head = verified::<ShardCheckpoint>(&records[0])
            .map_err(damaged)?
            .unpack();
        if !plausible::count(head.next_change) {
            return Err(damaged("it counts impossibly many changes".into()));
        }
        let mut replay = Replay::<S> {
            logs: FxHashMap::default(),
            next_change: head.next_change,
            checkpointed_before: head.next_change,
        };
        let mut checkpoint_bytes = 0;
        for record in records.into_iter().skip(1) {
            let log = checkpoint::restore::<S>(&record).map_err(damaged)?;
            replay.next_change = replay.next_change.max(log.contents.borrow().change + 1);
            replay.logs.insert(log.name.incarnation, Rc::new(log));
            checkpoint_bytes += record.len() as u64;
            yield_if_due().await;
        }
        let apply = |payload: &[u8]| replay.apply_commit(payload);
        let journal = Journal::open(
            disk.clone(),
            &place.directory,
            limits.journal,
            head.replay_from,
            apply,
        )
        .await?;
        let is_unused = head.next_change == 1 && journal.place().sequence == 0;
        if is_unused && !journal.is_marked() && reset::has_segments(&*disk, place)? {
            let problem = "its journal is empty, yet it has segments";
            return Err(OpenError::damaged(&place.directory, problem));
        }
        reset::remove_markers(&*disk, &place.directory).await?;

        let store = Self {
            directory: place.directory.clone(),
            limits,
            files: Files::new(disk, place.logs.clone(), limits.open_files),
            queue: CommitQueue::new(journal.is_marked()),
            journal,
            logs: RefCell::new(replay.logs),
            next_change: Cell::new(replay.next_change),
            flushed: RefCell::default(),
            flushed_changed: Default::default(),
            cache: RefCell::new(Cache::new(limits.cache_bytes)),
            room_freed: Default::default(),
            due_writes: RefCell::default(),
            writes_due: Default::default(),
            behind_bytes: Cell::new(0),
            behind_ended: Default::default(),
            removals: RefCell::default(),
            removals_due: Default::default(),
            compacting: Default::default(),
            checkpointing: Default::default(),
            orphans: RefCell::default(),
            recalled: Default::default(),
            space: Space::new(claims),
            checkpoint_bytes: Cell::new(checkpoint_bytes),
            stats: RefCell::default(),
        };
        let orphans = store.files.sweep(place, store.logs()).await?;
        store.orphans.replace(orphans);
        store.logs().iter().for_each(|log| store.adopt(log));
        Ok(store)
    }

    /// Accounts for what replay left in memory.
    fn adopt(&self, log: &Rc<Log<S>>) {
        for segment in &log.contents.borrow().segments {
            self.stats.borrow_mut().unwritten_bytes += segment.borrow().unwritten_bytes();
            let (held, is_dirty) = (
                segment.borrow().resident.capacity(),
                segment.borrow().is_dirty(),
            );
            if held > BLOCK || is_dirty {
                let end = segment.borrow().resident.start() + held as u64;
                self.cache.borrow_mut().add(log, segment, end, held);
                self.consider_writing(log, segment);
            }
        }
    }
}
