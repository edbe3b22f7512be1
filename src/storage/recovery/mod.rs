//! Opening a store: its checkpoint is read, its journal is replayed, and its logs are compared with the files on
//! disk.
//!
//! Replay changes only memory and reads no segment. So it takes time in proportion to the journal, works on a full
//! disk, and can be interrupted at any moment.

mod reconcile;
mod replay;
mod reset;
mod reshard;
pub(crate) mod salvage;
pub(crate) mod validation;

use std::rc::Rc;

use ringlane_runtime::{BLOCK, Disk, spawn, yield_if_due};
use ringlane_schema::storage::ShardCheckpoint;
use ringlane_schema::verified;

use crate::data_dir::StoreLocation;
use crate::error::OpenError;
use crate::journal::Journal;
use crate::log::Log;
use crate::log::producer_tracker::ProducerTracker;
use crate::record_file::read_records;
use crate::recovery::replay::Replay;
use crate::store::files::Files;
use crate::store::space::SpaceClaims;
use crate::store::{Limits, Recovered, Store};
use crate::write::checkpoint;

/// The journal grows by a file only while there is room for this many.
const GROWTH_HEADROOM: i64 = 16;

impl<S: ProducerTracker> Store<S> {
    /// Recovers a store and starts its tasks, which run for as long as the thread does.
    pub async fn open(
        disk: Rc<dyn Disk>,
        location: &StoreLocation,
        limits: Limits,
        claims: SpaceClaims,
    ) -> Result<Rc<Self>, OpenError> {
        let store = Rc::new(Self::recover(disk, location, limits, claims).await?);
        let journal_owner = store.clone();
        spawn(async move {
            let may_grow =
                || journal_owner.spare_bytes() > GROWTH_HEADROOM * limits.journal.file_bytes as i64;
            journal_owner.journal().prepare_files(may_grow).await;
        });
        spawn(store.clone().commit_forever());
        spawn(store.clone().write_behind_forever());
        spawn(store.clone().remove_forever());
        spawn(store.clone().checkpoint_forever());
        spawn(store.clone().index_txns_forever());
        // Readers will see what was replayed, so a later recovery must not take the last commit for a torn write.
        store.commit_queue().until_sealed().await;
        Ok(store)
    }

    /// Recovers a store without starting its tasks, so it takes no changes.
    pub(crate) async fn recover(
        disk: Rc<dyn Disk>,
        location: &StoreLocation,
        limits: Limits,
        claims: SpaceClaims,
    ) -> Result<Self, OpenError> {
        let path = checkpoint::path(&location.directory);
        let records = read_records(&*disk, &path).await?;
        let damaged = |problem: String| OpenError::damaged(&path, problem);
        let head = verified::<ShardCheckpoint>(&records[0])
            .map_err(damaged)?
            .unpack();
        if !validation::is_valid_count(head.next_change) {
            return Err(damaged("it counts impossibly many changes".into()));
        }
        let mut replay = Replay::<S>::new(head.next_change);
        let mut checkpoint_bytes = 0;
        for record in records.into_iter().skip(1) {
            replay.add_checkpointed(checkpoint::restore::<S>(&record).map_err(damaged)?);
            checkpoint_bytes += record.len() as u64;
            yield_if_due().await;
        }
        let apply = |payload: &[u8]| replay.apply_commit(payload);
        let journal = Journal::open(
            disk.clone(),
            &location.directory,
            limits.journal,
            head.replay_from,
            apply,
        )
        .await?;
        let is_unused = head.next_change == 1 && journal.position().sequence == 0;
        if is_unused && !journal.is_marked() && reset::has_segments(&*disk, location)? {
            let problem = "its journal is empty, yet it has segments";
            return Err(OpenError::damaged(&location.directory, problem));
        }
        reset::remove_markers(&*disk, &location.directory).await?;

        let files = Files::new(disk, location.logs.clone(), limits.open_files);
        let log_table = replay.finish();
        let orphan_table = files.reconcile(location, log_table.all()).await?;
        let recovered = Recovered {
            journal,
            log_table,
            files,
            orphan_table,
            checkpoint_bytes,
        };
        let store = Self::new(location.directory.clone(), limits, claims, recovered);
        store
            .logs()
            .iter()
            .for_each(|log| store.account_for_replayed(log));
        Ok(store)
    }

    /// Adds what replay left in memory to the cache, the unwritten bytes and the write-behind queue.
    fn account_for_replayed(&self, log: &Rc<Log<S>>) {
        for segment in log.contents().segments() {
            self.space()
                .add_unwritten(segment.borrow().unwritten_bytes());
            let (held, is_dirty) = (
                segment.borrow().resident.capacity(),
                segment.borrow().is_dirty(),
            );
            if held > BLOCK || is_dirty {
                let end = segment.borrow().resident.start() + held as u64;
                self.cache().add(log, segment, end, held);
                self.write_behind().consider_writing(log, segment);
            }
        }
    }
}
