//! Reads a node's manifest and metadata log, and restores them if they are damaged.
//!
//! The log is restored from its second copy. The manifest is rebuilt from the node's last registration in the
//! log, and from the shards' directories. Test:
//! `any_damage_to_the_manifest_or_the_metadata_log_is_repaired_with_nothing_lost_or_reused`.

use std::fs::{self, File};
use std::path::Path;

use ringlane_metadata::{Broker, Image};
use ringlane_protocol::NodeId;
use ringlane_runtime::{Disk, ReadOnlyDisk};
use ringlane_storage::{DataDir, Manifest, OpenError};

use super::files::{STAGING, link_aside, sync_directory};
use super::{Damage, Failure, StoppedNode, store_limits};
use crate::controller::{RaftLog, StoredLog};
use crate::shard::Store;

const NO_REMEDY: &str = "Restore a backup or, in a cluster, start the node empty";

/// What a stopped node's metadata is, or will be once `damage` is repaired.
pub(super) struct Metadata {
    pub manifest: Manifest,
    pub image: Image,
    pub position: (u64, u64),
    pub damage: Vec<Damage>,
}

impl Metadata {
    pub async fn read(directory: &DataDir) -> Result<Self, Failure> {
        let mut damage = Vec::new();
        let manifest = match directory.read_manifest(&ReadOnlyDisk).await {
            Err(OpenError::Damaged { path, problem }) => {
                damage.push(Damage::of_file(path, problem));
                rebuild_manifest(directory).await?
            }
            read => read?.ok_or_else(|| {
                let shown = directory.0.display();
                format!("{shown} has no manifest.json, so it is no data directory of Ringlane's")
            })?,
        };
        let log = read_metadata_log(directory, manifest.node_id).await?;
        if let Some(OpenError::Damaged { path, problem }) = log.damage {
            damage.push(Damage::of_file(path, problem));
        }
        Ok(Self {
            manifest,
            image: log.image,
            position: log.position,
            damage,
        })
    }
}

async fn read_metadata_log(directory: &DataDir, node_id: NodeId) -> Result<StoredLog, Failure> {
    let empty = Image::empty(node_id, Default::default());
    match RaftLog::read_stored(directory, empty).await {
        Err(damage @ OpenError::Damaged { .. }) => Err(format!("{damage}. {NO_REMEDY}").into()),
        read => Ok(read?),
    }
}

async fn rebuild_manifest(directory: &DataDir) -> Result<Manifest, Failure> {
    // The node's id is not known yet. It only decides which per-broker settings apply, and none is used here.
    let StoredLog { member, image, .. } = read_metadata_log(directory, NodeId(-1)).await?;
    let own = image.brokers.values().find(|it| it.member == member);
    let own: &Broker = own.ok_or_else(|| {
        format!(
            "manifest.json is damaged, and the metadata log does not name this node. {NO_REMEDY}"
        )
    })?;
    let mut registered = Manifest::new(image.cluster_id.to_string(), own.id);
    registered.raise_format(image.version());
    (registered.directory_id, registered.shards) = (own.directory, own.shards);

    // While `--shards` changes there are two generations of shard directories. The node has served only from
    // the one that it registered with, which is removed once the new one is complete. Test:
    // `a_manifest_is_rebuilt_beside_a_lost_shard_and_an_unfinished_change_of_shards`.
    let generations = directory.generations(&ReadOnlyDisk)?;
    let layout = |(generation, shards)| {
        let mut manifest = registered.clone();
        (manifest.generation, manifest.shards) = (generation, shards);
        manifest
    };
    let Some((&(newest, found), older)) = generations.split_last() else {
        return Ok(layout((1, own.shards)));
    };
    for &(generation, _) in older.iter().filter(|(_, shards)| *shards == own.shards) {
        let manifest = layout((generation, own.shards));
        if check_shards(directory, &manifest)
            .await?
            .iter()
            .all(|it| *it == Some(true))
        {
            return Ok(manifest);
        }
    }
    // If there are fewer shards than were registered, either the last ones are lost or `--shards` was
    // lowered. A log in the wrong shard shows that it was lowered.
    let complete = layout((newest, own.shards.max(found)));
    match check_shards(directory, &complete)
        .await?
        .contains(&Some(false))
    {
        true => Ok(layout((newest, found))),
        false => Ok(complete),
    }
}

/// For each shard, whether all its logs belong there under this manifest. `None` if it is damaged.
async fn check_shards(
    directory: &DataDir,
    manifest: &Manifest,
) -> Result<Vec<Option<bool>>, Failure> {
    let mut checks = Vec::new();
    for location in (0..manifest.shards).map(|shard| directory.store(manifest, shard)) {
        checks.push(match Store::open_to_read(&location, store_limits()).await {
            Err(OpenError::Damaged { .. }) => None,
            opened => Some(opened?.logs().iter().all(|log| location.holds(log.slot()))),
        });
    }
    Ok(checks)
}

/// Copies one of the metadata log's two directories, durably.
pub(super) async fn copy_metadata_log(
    disk: &dyn Disk,
    from: &Path,
    to: &Path,
) -> Result<(), Failure> {
    disk.create_dir(to).await?;
    // The log may hold the cluster's secret.
    fs::set_permissions(to, fs::metadata(from)?.permissions())?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let target = to.join(entry.file_name());
        fs::copy(entry.path(), &target)?;
        File::open(target)?.sync_all()?;
    }
    Ok(sync_directory(to)?)
}

impl StoppedNode {
    /// Whether a start would fetch the damaged file from other voters.
    pub(super) fn voters_can_replace(&self, damage: &Damage) -> bool {
        let mut brokers = self.image.brokers.values();
        self.has_peers
            && ![self.directory.manifest(), self.directory.unfenced()].contains(&damage.file)
            && brokers.any(|it| it.is_voter && it.id != self.manifest.node_id)
    }

    /// Restores the manifest or the metadata log, whichever `damage` names.
    pub(super) async fn restore_metadata(
        &self,
        disk: &dyn Disk,
        damage: &Damage,
        aside: &Path,
    ) -> Result<(), Failure> {
        if damage.file == self.directory.manifest() {
            if damage.file.exists() {
                link_aside(&damage.file, aside)?;
            }
            return Ok(self.directory.write_manifest(disk, &self.manifest).await?);
        }
        let (log, draft) = (self.directory.controller(), self.directory.0.join(STAGING));
        if draft.exists() {
            fs::remove_dir_all(&draft)?;
        }
        copy_metadata_log(disk, &self.directory.metadata_copy(), &draft).await?;
        if log.exists() {
            fs::rename(&log, aside.join("controller"))?;
            aside.ancestors().take(3).try_for_each(sync_directory)?;
        }
        fs::rename(&draft, &log)?;
        Ok(sync_directory(&self.directory.0)?)
    }
}
