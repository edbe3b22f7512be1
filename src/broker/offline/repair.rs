//! Carries out a repair plan: drops what is damaged and keeps the rest. A repair can be interrupted at any
//! moment, and run again.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use indicatif::ProgressBar;
use ringlane_protocol::Offset;
use ringlane_protocol::batch::{Batch, BatchHeader};
use ringlane_runtime::Disk;
use ringlane_storage::{Patch, ProducerState, SalvageSources, SpaceClaims, filler};
use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::files::{STAGING, link_aside, sync_directory};
use super::markers::{MarkerSearch, TxnResolution};
use super::{Damage, Failure, RepairPlan, StoppedNode, store_limits};
use crate::shard::Store;

impl StoppedNode {
    /// Returns the directory that keeps what was replaced.
    pub async fn repair(
        &self,
        plan: &RepairPlan,
        progress: &ProgressBar,
    ) -> Result<PathBuf, Failure> {
        let (disk, aside) = self.start_writing()?;
        let markers = plan.resolutions.values().flatten().map(|it| it.marker);
        let aborted = markers.filter(|it| !it.commits).map(|it| it.producer_id());
        let aborted = self.store_producers_to_fence(aborted.collect())?;
        let mut by_shard = BTreeMap::<_, Vec<_>>::new();
        plan.to_repair
            .iter()
            .filter(|it| it.file != self.directory.unfenced())
            .for_each(|it| by_shard.entry(it.shard).or_default().push(it));
        for (shard, damage) in by_shard {
            match (shard, damage[0].key) {
                (None, _) => {
                    for damage in damage {
                        self.restore_metadata(&*disk, damage, &aside).await?;
                    }
                }
                (Some(shard), None) => {
                    self.rebuild_shard(&disk, shard, plan, &aside, progress)
                        .await?
                }
                (Some(shard), Some(_)) => {
                    let (location, claims) = (self.location(shard), SpaceClaims::default());
                    let store =
                        Store::open(disk.clone(), &location, store_limits(), claims).await?;
                    for of_log in damage.chunk_by(|a, b| a.key == b.key) {
                        repair_segments(&store, of_log, plan, &aside, progress).await?;
                    }
                    store.close_and_write_segments().await?;
                }
            }
        }
        if !aborted.is_empty() {
            self.fence_producers(&disk, &aborted).await?;
        }
        Ok(aside)
    }

    /// Rebuilds a shard whose journal or checkpoint is damaged. It copies the intact batches into a new store
    /// beside the old one, and then exchanges the two directories atomically.
    async fn rebuild_shard(
        &self,
        disk: &Rc<dyn Disk>,
        shard: u32,
        plan: &RepairPlan,
        aside: &Path,
        progress: &ProgressBar,
    ) -> Result<(), Failure> {
        let (location, staging) = (self.location(shard), self.directory.0.join(STAGING));
        let sources = SalvageSources::gather::<ProducerState>(&location).await?;
        progress.inc_length(sources.files().map(|(_, bytes)| bytes).sum());
        let copies = SalvageSources::copies(&location).await?;
        let left_over = copies
            .iter()
            .map(|name| location.logs.join(name))
            .chain([staging.clone()]);
        left_over
            .filter(|it| it.exists())
            .try_for_each(fs::remove_dir_all)?;
        let draft = location.within(&staging);
        fs::create_dir_all(&draft.logs)?;
        Store::reset(disk, &draft, store_limits()).await?;
        let store =
            Store::open(disk.clone(), &draft, store_limits(), SpaceClaims::default()).await?;
        // A replica that another node also holds is left out, and so is refilled from its leader.
        for (topic, partition, slot) in self
            .replicas_of(shard)
            .filter(|(_, it, _)| !self.has_copy_elsewhere(it))
        {
            let (log, roll_config) = (store.create(partition.key(), slot), self.roll_config(topic));
            let resolutions = plan.resolutions_of(partition.key());
            let mut markers = resolutions
                .iter()
                .filter_map(TxnResolution::to_batch)
                .peekable();
            let mut append_markers = |before: Offset| -> Result<(), String> {
                while let Some(mut marker) = markers.next_if(|it| it.header.base_offset() < before)
                {
                    marker.header.leader_epoch = log.latest_epoch().unwrap_or_default().0;
                    store.append_as_follower(&log, &marker, roll_config, None)?;
                }
                Ok(())
            };
            let mut search = MarkerSearch::default();
            let copy = async |batch: &Batch| {
                let header = &batch.header;
                if log.size_bytes() == 0 {
                    store.truncate_fully_and_start_at(&log, header.base_offset());
                }
                store.until_room().await;
                if store.spare_bytes() < header.size as i64 {
                    return Err(format!(
                        "the disk has no room for a second copy of shard {shard}; the first is unchanged"
                    ));
                }
                progress.inc(header.size as u64);
                search.add_batch(batch);
                append_markers(header.base_offset())?;
                if resolutions.iter().any(|it| it.removes(header)) {
                    let empty = filler(
                        header.base_offset(),
                        header.last_offset_delta,
                        header.leader_epoch(),
                    );
                    return store.append_as_follower(&log, &empty, roll_config, None);
                }
                store.append_as_follower(&log, batch, roll_config, None)
            };
            let offsets = sources.read(partition.key(), copy).await?.offsets;
            if search.finish_without_state() != resolutions {
                return Err(format!(
                    "shard {shard} has more damage than was announced, and is unchanged: run the repair again"
                )
                .into());
            }
            append_markers(Offset::MAX)?;
            store.until_durable().await;
            match offsets.is_empty() {
                true => store.truncate_fully_and_start_at(&log, offsets.start),
                false => store.advance_log_start_offset(&log, offsets.start),
            }
        }
        store.close_and_write_segments().await?;

        sources
            .files()
            .try_for_each(|(file, _)| link_aside(file, aside))?;
        fs::create_dir_all(&location.logs)?;
        fs::create_dir_all(&location.directory)?;
        sync_directory(&location.logs)?;
        let (copies, mut list) = (
            disk.list(&draft.logs)?,
            File::create(SalvageSources::list_of_copies(&location))?,
        );
        copies
            .iter()
            .try_for_each(|it| writeln!(list, "{}", it.name))?;
        list.sync_all()?;
        sync_directory(&location.directory)?;
        for entry in copies {
            fs::rename(
                draft.logs.join(&entry.name),
                location.logs.join(&entry.name),
            )?;
        }
        sync_directory(&location.logs)?;
        renameat_with(
            CWD,
            &draft.directory,
            CWD,
            &location.directory,
            RenameFlags::EXCHANGE,
        )?;
        location.directory.parent().map_or(Ok(()), sync_directory)?;
        fs::rename(&draft.directory, aside.join(format!("shard-{shard}")))?;
        fs::remove_dir_all(&staging)?;
        Ok(sync_directory(aside)?)
    }
}

/// Rewrites the damaged segments of one log, to which all of `damage` belongs.
async fn repair_segments(
    store: &Store,
    damage: &[&Damage],
    plan: &RepairPlan,
    aside: &Path,
    progress: &ProgressBar,
) -> Result<(), Failure> {
    let log = store
        .logs()
        .into_iter()
        .find(|log| Some(log.key()) == damage[0].key);
    let log = log.expect("it was found in this store");
    let resolutions = plan.resolutions_of(log.key());
    let holes: Vec<_> = damage
        .iter()
        .filter_map(|it| Some(it.offset?..it.next_offset?))
        .collect();
    let markers: Vec<_> = resolutions
        .iter()
        .filter_map(TxnResolution::to_batch)
        .collect();
    let patch = Patch {
        holes: &holes,
        markers: &markers,
        removes: &|header: &BatchHeader| resolutions.iter().any(|it| it.removes(header)),
    };
    // Segments go in offset order, so that a removed transaction's records are gone before its hole is
    // filled. After an interruption, only the hole tells the next run about that transaction.
    for segment in log.segments() {
        let offsets = segment.base_offset..segment.next_offset;
        let loses_records = |it: &TxnResolution| {
            it.marker_offset.is_none()
                && *it.offsets.start() < offsets.end
                && offsets.start <= *it.offsets.end()
        };
        if resolutions.iter().any(loses_records)
            || holes.iter().any(|it| offsets.contains(&it.start))
        {
            let file = store.segment_path(&log, &segment);
            let bytes = fs::metadata(&file).map_or(0, |it| it.len());
            progress.inc_length(bytes);
            if bytes > 0 {
                link_aside(&file, aside)?;
            }
            store.repair_segment(&log, offsets.start, &patch).await?;
            progress.inc(bytes);
        }
    }
    Ok(())
}
