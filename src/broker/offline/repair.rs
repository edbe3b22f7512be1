//! Gives up what is damaged and keeps the rest. It can be cut short at any moment, and run again.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use indicatif::ProgressBar;
use rustix::fs::{CWD, RenameFlags, renameat_with};
use serde::Serialize;

use super::markers::{Ending, MarkerSearch};
use super::{Damage, Failure, Report, Stopped, limits};
use crate::shard::Store;
use ringlane_metadata::Partition;
use ringlane_protocol::TopicIdPartition;
use ringlane_protocol::batch::{Batch, BatchHeader};
use ringlane_runtime::{DirectDisk, Disk, wall_ms};
use ringlane_storage::ProducerState;
use ringlane_storage::{Patch, Remains, RollRule, SpaceClaims, filler};

const SET_ASIDE: &str = "set-aside";
pub(super) const STAGING: &str = "repair.draft";

#[derive(Debug, Serialize)]
pub struct Loss {
    pub topic: String,
    pub partition: i32,
    pub offset: i64,
    /// Absent if nothing tells whether, or how far, the partition went on.
    pub next_offset: Option<i64>,
}

/// A transaction whose marker is lost, or may be, in one partition.
#[derive(Debug, Serialize)]
pub struct Transaction {
    pub topic: String,
    pub partition: i32,
    pub producer_id: i64,
    pub first_offset: i64,
    pub last_offset: i64,
    /// `committed`, `aborted`, or `removed`: aborted by taking its records out.
    pub outcome: &'static str,
}

#[derive(Debug, Default, Serialize)]
pub struct Plan {
    pub losses: Vec<Loss>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub transactions: Vec<Transaction>,
    #[serde(skip)]
    endings: BTreeMap<TopicIdPartition, Vec<Ending>>,
    /// Damage that the node mends by itself when it starts, from another that has a copy.
    pub left_to_peers: Vec<Damage>,
    pub to_repair: Vec<Damage>,
}

impl Plan {
    fn end_transactions(&mut self, topic: &str, key: TopicIdPartition, endings: Vec<Ending>) {
        self.transactions
            .extend(endings.iter().map(|it| Transaction {
                topic: topic.into(),
                partition: key.partition,
                producer_id: it.marker.producer_id,
                first_offset: *it.offsets.start(),
                last_offset: *it.offsets.end(),
                outcome: match (it.marker_offset, it.marker.commits) {
                    (None, _) => "removed",
                    (_, true) => "committed",
                    (_, false) => "aborted",
                },
            }));
        self.endings.insert(key, endings);
    }

    fn endings_of(&self, key: TopicIdPartition) -> &[Ending] {
        self.endings.get(&key).map_or(&[], Vec::as_slice)
    }
}

pub(super) fn sync(directory: &Path) -> io::Result<()> {
    File::open(directory)?.sync_all()
}

/// Links the file under `aside`, in a directory named as its own.
pub(super) fn keep(file: &Path, aside: &Path) -> io::Result<()> {
    let mut names = file.iter().rev();
    let (name, parent) = (
        names.next().unwrap_or_default(),
        names.next().unwrap_or_default(),
    );
    let directory = aside.join(parent);
    fs::create_dir_all(&directory)?;
    fs::hard_link(file, directory.join(name))?;
    directory.ancestors().take(4).try_for_each(sync)
}

impl Stopped {
    pub(super) fn roll_rule(&self, topic: &str) -> RollRule {
        let settings = &self.image.topic(topic).expect("it is listed").settings;
        RollRule {
            segment_bytes: settings.segment_bytes as u64,
            segment_ms: settings.segment_ms,
        }
    }

    pub(super) fn has_copy_elsewhere(&self, partition: &Partition) -> bool {
        self.has_peers && partition.has_candidate_besides(self.manifest.node_id)
    }

    pub async fn plan(&self, mut report: Report, progress: &ProgressBar) -> Result<Plan, Failure> {
        let mut plan = Plan::default();
        for damage in report.damage {
            let Some(shard) = damage.shard else {
                match self.voters_can_replace(&damage) {
                    true => plan.left_to_peers.push(damage),
                    false => plan.to_repair.push(damage),
                }
                continue;
            };
            let mut replicas = self.replicas_of(shard);
            let is_left = match damage.key.and_then(|key| self.placed(key)) {
                Some((_, partition)) => self.has_copy_elsewhere(partition),
                None => {
                    self.has_peers
                        && self.image.brokers.len() > 1
                        && replicas.all(|(_, it, _)| self.has_copy_elsewhere(it))
                }
            };
            if is_left {
                plan.left_to_peers.push(damage);
                continue;
            }
            match (&damage.topic, damage.key, damage.offset) {
                (Some(topic), Some(key), Some(offset)) => {
                    plan.losses.push(Loss {
                        topic: topic.clone(),
                        partition: key.partition,
                        offset,
                        next_offset: damage.next_offset,
                    });
                    if let Some(endings) = report.endings.remove(&key) {
                        plan.end_transactions(topic, key, endings);
                    }
                }
                _ => {
                    self.plan_rebuild(shard, &mut plan, progress).await?;
                    let copied = self
                        .replicas_of(shard)
                        .filter(|(_, it, _)| self.has_copy_elsewhere(it));
                    plan.left_to_peers
                        .extend(copied.map(|(topic, placed, _)| Damage {
                            topic: Some(topic.into()),
                            partition: Some(placed.index),
                            problem: format!("the rebuild leaves {topic}-{} empty", placed.index),
                            ..damage.clone()
                        }));
                }
            }
            plan.to_repair.push(damage);
        }
        Ok(plan)
    }

    async fn plan_rebuild(
        &self,
        shard: u32,
        plan: &mut Plan,
        progress: &ProgressBar,
    ) -> Result<(), Failure> {
        let remains = Remains::gather::<ProducerState>(&self.place(shard)).await?;
        progress.inc_length(remains.files().map(|(_, bytes)| bytes).sum());
        for (topic, placed, _) in self
            .replicas_of(shard)
            .filter(|(_, it, _)| !self.has_copy_elsewhere(it))
        {
            let mut search = MarkerSearch::default();
            let count = async |batch: &Batch| {
                search.note(batch);
                progress.inc(batch.header.size as u64);
                Ok::<_, Failure>(())
            };
            let log = remains.read(placed.key(), count).await?;
            let gaps = log
                .gaps
                .iter()
                .map(|gap| (gap.start, Some(gap.end)))
                .chain([(log.offsets.end, None)]);
            plan.losses.extend(gaps.map(|(offset, next_offset)| Loss {
                topic: topic.into(),
                partition: placed.index,
                offset,
                next_offset,
            }));
            plan.end_transactions(topic, placed.key(), search.finish_without_state());
        }
        Ok(())
    }

    /// The disk to write to, and a new directory for what will be replaced.
    pub(super) fn start_writing(&self) -> Result<(Rc<dyn Disk>, PathBuf), Failure> {
        let root = std::path::absolute(&self.directory.0)?;
        let owner = self.lock.metadata()?.uid();
        if owner != rustix::process::geteuid().as_raw() {
            return Err(format!("the broker could not open what this user writes: repair as the directory's owner, with sudo -u '#{owner}'").into());
        }
        let disk: Rc<dyn Disk> = Rc::new(DirectDisk::new(&root, &self.lock)?);
        let aside = root.join(SET_ASIDE).join(wall_ms().to_string());
        fs::create_dir_all(&aside)?;
        Ok((disk, aside))
    }

    /// Returns the directory that keeps what was replaced.
    pub async fn repair(&self, plan: &Plan, progress: &ProgressBar) -> Result<PathBuf, Failure> {
        let (disk, aside) = self.start_writing()?;
        let markers = plan.endings.values().flatten().map(|it| it.marker);
        let aborted = markers.filter(|it| !it.commits).map(|it| it.producer_id);
        let aborted = self.note_unfenced(aborted.collect())?;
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
                (Some(shard), None) => self.rebuild(&disk, shard, plan, &aside, progress).await?,
                (Some(shard), Some(_)) => {
                    let (place, claims) = (self.place(shard), SpaceClaims::default());
                    let store = Store::open(disk.clone(), &place, limits(), claims).await?;
                    for of_log in damage.chunk_by(|a, b| a.key == b.key) {
                        mend_segments(&store, of_log, plan, &aside, progress).await?;
                    }
                    store.rest().await?;
                }
            }
        }
        if !aborted.is_empty() {
            self.fence_producers(&disk, &aborted).await?;
        }
        Ok(aside)
    }

    /// Copies what is intact into a new store beside the old, and then exchanges the two.
    async fn rebuild(
        &self,
        disk: &Rc<dyn Disk>,
        shard: u32,
        plan: &Plan,
        aside: &Path,
        progress: &ProgressBar,
    ) -> Result<(), Failure> {
        let (place, staging) = (self.place(shard), self.directory.0.join(STAGING));
        let remains = Remains::gather::<ProducerState>(&place).await?;
        progress.inc_length(remains.files().map(|(_, bytes)| bytes).sum());
        let copies = Remains::copies(&place).await?;
        let left_over = copies
            .iter()
            .map(|name| place.logs.join(name))
            .chain([staging.clone()]);
        left_over
            .filter(|it| it.exists())
            .try_for_each(fs::remove_dir_all)?;
        let draft = place.within(&staging);
        fs::create_dir_all(&draft.logs)?;
        Store::reset(disk, &draft, limits()).await?;
        let store = Store::open(disk.clone(), &draft, limits(), SpaceClaims::default()).await?;
        // A replica with a copy elsewhere starts empty, and so is refilled.
        for (topic, placed, slot) in self
            .replicas_of(shard)
            .filter(|(_, it, _)| !self.has_copy_elsewhere(it))
        {
            let (log, rule) = (store.create(placed.key(), slot), self.roll_rule(topic));
            let endings = plan.endings_of(placed.key());
            let mut markers = endings.iter().filter_map(Ending::to_batch).peekable();
            let mut append_markers = |before: i64| -> Result<(), String> {
                while let Some(mut marker) = markers.next_if(|it| it.header.base_offset < before) {
                    marker.header.leader_epoch = log.last_epoch().unwrap_or(0);
                    store.append_copy(&log, &marker, rule, None)?;
                }
                Ok(())
            };
            let mut search = MarkerSearch::default();
            let copy = async |batch: &Batch| {
                let header = &batch.header;
                if log.size_bytes() == 0 {
                    store.restart_at(&log, header.base_offset);
                }
                store.until_room().await;
                if store.spare_bytes() < header.size as i64 {
                    return Err(format!(
                        "the disk has no room for a second copy of shard {shard}; the first is unchanged"
                    ));
                }
                progress.inc(header.size as u64);
                search.note(batch);
                append_markers(header.base_offset)?;
                if endings.iter().any(|it| it.removes(header)) {
                    let empty = filler(
                        header.base_offset,
                        header.last_offset_delta,
                        header.leader_epoch,
                    );
                    return store.append_copy(&log, &empty, rule, None);
                }
                store.append_copy(&log, batch, rule, None)
            };
            let offsets = remains.read(placed.key(), copy).await?.offsets;
            if search.finish_without_state() != endings {
                return Err(format!(
                    "shard {shard} has more damage than was announced, and is unchanged: run the repair again"
                )
                .into());
            }
            append_markers(i64::MAX)?;
            store.settled().await;
            match offsets.is_empty() {
                true => store.restart_at(&log, offsets.start),
                false => store.trim(&log, offsets.start),
            }
        }
        store.rest().await?;

        remains
            .files()
            .try_for_each(|(file, _)| keep(file, aside))?;
        fs::create_dir_all(&place.logs)?;
        fs::create_dir_all(&place.directory)?;
        sync(&place.logs)?;
        let (copies, mut list) = (
            disk.list(&draft.logs)?,
            File::create(Remains::list_of_copies(&place))?,
        );
        copies
            .iter()
            .try_for_each(|it| writeln!(list, "{}", it.name))?;
        list.sync_all()?;
        sync(&place.directory)?;
        for entry in copies {
            fs::rename(draft.logs.join(&entry.name), place.logs.join(&entry.name))?;
        }
        sync(&place.logs)?;
        renameat_with(
            CWD,
            &draft.directory,
            CWD,
            &place.directory,
            RenameFlags::EXCHANGE,
        )?;
        place.directory.parent().map_or(Ok(()), sync)?;
        fs::rename(&draft.directory, aside.join(format!("shard-{shard}")))?;
        fs::remove_dir_all(&staging)?;
        Ok(sync(aside)?)
    }
}

/// All the damage is of one log.
async fn mend_segments(
    store: &Store,
    damage: &[&Damage],
    plan: &Plan,
    aside: &Path,
    progress: &ProgressBar,
) -> Result<(), Failure> {
    let log = store
        .logs()
        .into_iter()
        .find(|log| Some(log.key()) == damage[0].key);
    let log = log.expect("it was found in this store");
    let endings = plan.endings_of(log.key());
    let holes: Vec<_> = damage
        .iter()
        .filter_map(|it| Some(it.offset?..it.next_offset?))
        .collect();
    let markers: Vec<_> = endings.iter().filter_map(Ending::to_batch).collect();
    let patch = Patch {
        holes: &holes,
        markers: &markers,
        removes: &|header: &BatchHeader| endings.iter().any(|it| it.removes(header)),
    };
    // In order of offset: a transaction's records are gone before its hole is, which is all that
    // tells a second run of it.
    for segment in log.segments() {
        let offsets = segment.base_offset..segment.next_offset;
        let loses_records = |it: &Ending| {
            it.marker_offset.is_none()
                && *it.offsets.start() < offsets.end
                && offsets.start <= *it.offsets.end()
        };
        if endings.iter().any(loses_records) || holes.iter().any(|it| offsets.contains(&it.start)) {
            let file = store.segment_path(&log, &segment);
            let bytes = fs::metadata(&file).map_or(0, |it| it.len());
            progress.inc_length(bytes);
            if bytes > 0 {
                keep(&file, aside)?;
            }
            store.mend(&log, offsets.start, &patch).await?;
            progress.inc(bytes);
        }
    }
    Ok(())
}
