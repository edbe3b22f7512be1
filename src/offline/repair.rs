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

use super::{Damage, Failure, Stopped, limits};
use crate::cluster::Partition;
use crate::partition::Producers;
use crate::protocol::batch::Batch;
use crate::runtime::{DirectDisk, Disk, wall_ms};
use crate::shard::Store;
use crate::storage::{Remains, RollRule, SpaceClaims};

const SET_ASIDE: &str = "set-aside";
const STAGING: &str = "repair.draft";

#[derive(Debug, Serialize)]
pub struct Loss {
    pub topic: String,
    pub partition: i32,
    pub offset: i64,
    /// Absent if nothing tells whether, or how far, the partition went on.
    pub next_offset: Option<i64>,
}

#[derive(Debug, Default, Serialize)]
pub struct Plan {
    pub losses: Vec<Loss>,
    /// Damage that the node mends by itself when it starts, from another that has a copy.
    pub left_to_peers: Vec<Damage>,
    pub to_repair: Vec<Damage>,
}

fn sync(directory: &Path) -> io::Result<()> {
    File::open(directory)?.sync_all()
}

/// Links the file under `aside`, in a directory named as its own.
fn keep(file: &Path, aside: &Path) -> io::Result<()> {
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
    fn has_copy_elsewhere(&self, partition: &Partition) -> bool {
        self.has_peers && partition.has_candidate_besides(self.manifest.node_id)
    }

    pub async fn plan(&self, found: Vec<Damage>, progress: &ProgressBar) -> Result<Plan, Failure> {
        let mut plan = Plan::default();
        for damage in found {
            let mut replicas = self.replicas_of(damage.shard);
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
            match (&damage.topic, damage.partition, damage.offset) {
                (Some(topic), Some(partition), Some(offset)) => plan.losses.push(Loss {
                    topic: topic.clone(),
                    partition,
                    offset,
                    next_offset: damage.next_offset,
                }),
                _ => {
                    plan.losses
                        .extend(self.losses_of(damage.shard, progress).await?);
                    let copied = self
                        .replicas_of(damage.shard)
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

    async fn losses_of(&self, shard: u32, progress: &ProgressBar) -> Result<Vec<Loss>, Failure> {
        let (remains, mut losses) = (
            Remains::gather::<Producers>(&self.place(shard)).await?,
            Vec::new(),
        );
        progress.inc_length(remains.files().map(|(_, bytes)| bytes).sum());
        for (topic, placed, _) in self
            .replicas_of(shard)
            .filter(|(_, it, _)| !self.has_copy_elsewhere(it))
        {
            let count = async |batch: &Batch| {
                progress.inc(batch.header.size as u64);
                Ok::<_, Failure>(())
            };
            let log = remains.read(placed.key(), count).await?;
            let gaps = log
                .gaps
                .iter()
                .map(|gap| (gap.start, Some(gap.end)))
                .chain([(log.offsets.end, None)]);
            losses.extend(gaps.map(|(offset, next_offset)| Loss {
                topic: topic.into(),
                partition: placed.index,
                offset,
                next_offset,
            }));
        }
        Ok(losses)
    }

    /// Returns the directory that keeps what was replaced.
    pub async fn repair(&self, plan: &Plan, progress: &ProgressBar) -> Result<PathBuf, Failure> {
        let root = std::path::absolute(&self.directory.0)?;
        let owner = self.lock.metadata()?.uid();
        if owner != rustix::process::geteuid().as_raw() {
            return Err(format!("the broker could not open what this user writes: repair as the directory's owner, with sudo -u '#{owner}'").into());
        }
        let disk: Rc<dyn Disk> = Rc::new(DirectDisk::new(&root, &self.lock)?);
        let aside = root.join(SET_ASIDE).join(wall_ms().to_string());
        fs::create_dir_all(&aside)?;
        let mut by_shard = BTreeMap::<_, Vec<_>>::new();
        plan.to_repair
            .iter()
            .for_each(|it| by_shard.entry(it.shard).or_default().push(it));
        for (shard, damage) in by_shard {
            match damage[0].key {
                Some(_) => self.mend_segments(&disk, &damage, &aside, progress).await?,
                None => self.rebuild(&disk, shard, &aside, progress).await?,
            }
        }
        Ok(aside)
    }

    /// All the damage is of one shard.
    async fn mend_segments(
        &self,
        disk: &Rc<dyn Disk>,
        damage: &[&Damage],
        aside: &Path,
        progress: &ProgressBar,
    ) -> Result<(), Failure> {
        let store = Store::open(
            disk.clone(),
            &self.place(damage[0].shard),
            limits(),
            SpaceClaims::default(),
        )
        .await?;
        let logs = store.logs();
        for of_file in damage.chunk_by(|a, b| a.file == b.file) {
            let damage = of_file[0];
            let bytes = fs::metadata(&damage.file).map_or(0, |it| it.len());
            progress.inc_length(bytes);
            if bytes > 0 {
                keep(&damage.file, aside)?;
            }
            let log = logs.iter().find(|log| Some(log.key()) == damage.key);
            let holes: Vec<_> = of_file
                .iter()
                .filter_map(|it| Some(it.offset?..it.next_offset?))
                .collect();
            store
                .mend(log.expect("it was found in this store"), &holes)
                .await?;
            progress.inc(bytes);
        }
        store.close().await;
        Ok(())
    }

    /// Copies what is intact into a new store beside the old, and then exchanges the two.
    async fn rebuild(
        &self,
        disk: &Rc<dyn Disk>,
        shard: u32,
        aside: &Path,
        progress: &ProgressBar,
    ) -> Result<(), Failure> {
        let (place, staging) = (self.place(shard), self.directory.0.join(STAGING));
        let remains = Remains::gather::<Producers>(&place).await?;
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
            let (log, settings) = (
                store.create(placed.key(), slot),
                &self.image.topic(topic).expect("it is listed").settings,
            );
            let rule = RollRule {
                segment_bytes: settings.segment_bytes as u64,
                segment_ms: settings.segment_ms,
            };
            let copy = async |batch: &Batch| {
                if log.size_bytes() == 0 {
                    store.restart_at(&log, batch.header.base_offset);
                }
                store.until_room().await;
                if store.spare_bytes() < batch.header.size as i64 {
                    return Err(format!(
                        "the disk has no room for a second copy of shard {shard}; the first is unchanged"
                    ));
                }
                progress.inc(batch.header.size as u64);
                store.append_copy(&log, batch, rule, wall_ms())
            };
            let offsets = remains.read(placed.key(), copy).await?.offsets;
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
