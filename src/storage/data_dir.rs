//! The data directory: its layout, and the manifest that names its format and its owner.
//!
//! ```text
//! manifest.json
//! lock
//! cluster.secret             only if the cluster has generated one
//! origin                     tells a cluster node's directory from a copy of it
//! controller/                the metadata log: a checkpoint and journal files
//! metadata-copy/             the same again, for `ringlane repair`
//! shards-GENERATION/N/       each shard's checkpoint and journal files
//! logs/TOPIC-PARTITION-…/    each log's segments and indexes
//! set-aside/                 what `ringlane repair` replaced
//! ```

use std::io;
use std::path::{Path, PathBuf};

use ringlane_protocol::NodeId;
use ringlane_runtime::{AlignedBuf, BLOCK, Disk, Flush, Open, random_id};
use ringlane_schema::ClusterVersion;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::error::OpenError;
use crate::record_file::read_file;

pub const ORIGIN_FILE: &str = "origin";
const MANIFEST: &str = "manifest.json";
const METADATA_COPY: &str = "metadata-copy";
const MANIFEST_DRAFT: &str = "manifest.draft";
pub(crate) const GENERATION_PREFIX: &str = "shards-";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    /// The newest cluster version that the node has seen. Nothing in the directory is newer.
    pub(crate) format: u16,
    /// Empty until the node has founded or joined a cluster.
    pub cluster_id: String,
    pub node_id: NodeId,
    /// Tells this directory from a later one of the same node.
    pub directory_id: Uuid,
    pub shards: u32,
    /// Changes whenever the number of shards does.
    pub generation: u64,
}

/// The manifest has a checksum, because with a wrong number of shards recovery would remove their logs as leftovers.
/// Test: `a_manifest_with_any_digit_changed_is_refused_and_nothing_is_removed`.
#[derive(Serialize, Deserialize)]
struct ManifestFile {
    #[serde(flatten)]
    manifest: Manifest,
    checksum: u32,
}

impl Manifest {
    fn checksum(&self) -> u32 {
        crc32fast::hash(&serde_json::to_vec(self).expect("its fields are plain"))
    }

    pub fn format(&self) -> ClusterVersion {
        ClusterVersion::known(self.format).expect("a manifest of an unknown format is not read")
    }

    /// Once this is written, releases that do not know the version refuse the directory.
    pub fn raise_format(&mut self, version: ClusterVersion) {
        self.format = self.format.max(version.number());
    }

    /// For a directory that has no shards yet. It may join a cluster of the oldest version.
    pub fn new(cluster_id: String, node_id: NodeId) -> Self {
        Self {
            format: ClusterVersion::V1.number(),
            cluster_id,
            node_id,
            directory_id: random_id(),
            shards: 0,
            generation: 0,
        }
    }
}

/// Whether the manifest would match its checksum if it named a format that is known.
fn has_damaged_format(text: &[u8]) -> bool {
    serde_json::from_slice(text).is_ok_and(|ManifestFile { manifest, checksum }| {
        let with_format = |format| Manifest {
            format,
            ..manifest.clone()
        };
        (1..=ClusterVersion::LATEST.number())
            .any(|format| with_format(format).checksum() == checksum)
    })
}

/// The directories of one shard's store, and which logs belong to it.
#[derive(Clone, Debug)]
pub struct StoreLocation {
    pub directory: PathBuf,
    pub logs: PathBuf,
    shard: u32,
    shards: u32,
}

impl StoreLocation {
    /// The same shard, under another directory.
    pub fn within(&self, root: &Path) -> Self {
        Self {
            directory: root.join("shard"),
            logs: root.join("logs"),
            ..*self
        }
    }

    pub fn holds(&self, slot: u32) -> bool {
        slot % self.shards == self.shard
    }
}

#[derive(Clone, Debug)]
pub struct DataDir(pub PathBuf);

impl DataDir {
    pub fn lock(&self) -> PathBuf {
        self.0.join("lock")
    }

    pub fn controller(&self) -> PathBuf {
        self.0.join("controller")
    }

    pub fn metadata_copy(&self) -> PathBuf {
        self.0.join(METADATA_COPY)
    }

    /// Exists while `ringlane repair` has aborted transactions that their coordinators may think open.
    pub fn unfenced(&self) -> PathBuf {
        self.0.join("repair.unfenced")
    }

    pub fn manifest(&self) -> PathBuf {
        self.0.join(MANIFEST)
    }

    /// Oldest first, each with its number of shards as far as their directories show.
    pub fn generations(&self, disk: &dyn Disk) -> io::Result<Vec<(u64, u32)>> {
        let mut generations = Vec::new();
        for entry in disk.list(&self.0)? {
            if let Some(Ok(number)) = entry.name.strip_prefix(GENERATION_PREFIX).map(str::parse) {
                let shards = disk.list(&self.generation(number))?.into_iter();
                let last = shards.filter_map(|it| it.name.parse::<u16>().ok()).max();
                generations.push((number, last.map_or(0, |last| u32::from(last) + 1)));
            }
        }
        generations.sort_unstable();
        Ok(generations)
    }

    pub(crate) fn logs(&self) -> PathBuf {
        self.0.join("logs")
    }

    pub(crate) fn generation(&self, generation: u64) -> PathBuf {
        self.0.join(format!("{GENERATION_PREFIX}{generation}"))
    }

    pub fn store(&self, manifest: &Manifest, shard: u32) -> StoreLocation {
        let directory = self.generation(manifest.generation).join(shard.to_string());
        StoreLocation {
            directory,
            logs: self.logs(),
            shard,
            shards: manifest.shards,
        }
    }

    /// `None` if the directory has never been served from.
    pub async fn read_manifest(&self, disk: &dyn Disk) -> Result<Option<Manifest>, OpenError> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u32,
        }
        let path = self.manifest();
        let Some(text) = read_file(disk, &path).await? else {
            // The manifest is written before these directories, so they mean that it was lost.
            let is_used = disk.list(&self.0)?.iter().any(|entry| {
                entry.name.starts_with(GENERATION_PREFIX) || entry.name == METADATA_COPY
            });
            return if is_used {
                Err(OpenError::damaged(&path, "the file is missing"))
            } else {
                Ok(None)
            };
        };
        let damaged = |error| OpenError::damaged(&path, error);
        let Versioned { format } = serde_json::from_slice(&text).map_err(damaged)?;
        if u16::try_from(format)
            .ok()
            .and_then(ClusterVersion::known)
            .is_none()
        {
            let (directory, latest) = (self.0.display(), ClusterVersion::LATEST);
            let problem = format!(
                "{directory} is in format {format}, but this version of Ringlane reads formats up to {latest}"
            );
            return match has_damaged_format(&text) {
                true => Err(OpenError::damaged(
                    &path,
                    format!("it fails its checksum, and says that {problem}"),
                )),
                false => Err(OpenError::Refused(problem)),
            };
        }
        let ManifestFile { manifest, checksum } = serde_json::from_slice(&text).map_err(damaged)?;
        if checksum != manifest.checksum() {
            return Err(OpenError::damaged(&path, "it fails its checksum"));
        }
        // The manifest may come from a rename that kill -9 left unsynced, so it is made durable before it is relied
        // on.
        disk.sync_dir(&self.0).await?;
        Ok(Some(manifest))
    }

    pub async fn write_manifest(&self, disk: &dyn Disk, manifest: &Manifest) -> io::Result<()> {
        let mut text = serde_json::to_vec_pretty(&ManifestFile {
            manifest: manifest.clone(),
            checksum: manifest.checksum(),
        })?;
        // Direct I/O writes whole blocks, and JSON allows trailing spaces.
        text.resize(BLOCK - 1, b' ');
        text.push(b'\n');
        let draft = self.0.join(MANIFEST_DRAFT);
        let file = disk.open(&draft, Open::Empty).await?;
        file.write(0, vec![AlignedBuf::padded(&text).freeze()], Flush::Later)
            .await?;
        file.sync().await?;
        disk.rename(&draft, &self.manifest()).await?;
        disk.sync_dir(&self.0).await
    }
}

/// Makes a directory, durably.
pub async fn make_directory(disk: &dyn Disk, path: &Path) -> io::Result<()> {
    disk.create_dir(path).await?;
    disk.sync_dir(path.parent().expect("it is inside the data directory"))
        .await
}
