//! Resetting a store whose journal or checkpoint is damaged, so that it starts empty.
//!
//! The old checkpoint is moved away first and the new one is written last. After a crash in between, the store fails
//! to open as damaged, and another reset resumes the work. Test:
//! `a_reset_that_crashes_anywhere_ends_with_an_empty_store_one_copy_and_other_shards_whole`.

use std::io;
use std::path::Path;
use std::rc::Rc;

use ringlane_runtime::{Disk, Open};

use crate::data_dir::{StoreLocation, make_directory};
use crate::error::OpenError;
use crate::journal::{FILE_PREFIX, Journal};
use crate::log::LogName;
use crate::log::producer_tracker::ProducerTracker;
use crate::store::files::{FileName, Files, Part};
use crate::store::{Limits, Store};
use crate::verify::orphans::orphan_all;
use crate::write::checkpoint;

const ASIDE_PREFIX: &str = "damaged-";
/// Empty files that say how far a reset has come, so that the next one keeps what it has set aside.
const SETTING_ASIDE: &str = "reset-setting-aside";
const FORMATTING: &str = "reset-formatting";

impl<S: ProducerTracker> Store<S> {
    /// Turns the segments of a store that is not open into orphans, and sets its journal and checkpoint aside in
    /// place of any earlier ones. The store then opens empty and [in doubt](Self::is_in_doubt).
    pub async fn reset(
        disk: &Rc<dyn Disk>,
        location: &StoreLocation,
        limits: Limits,
    ) -> Result<(), OpenError> {
        let directory = &location.directory;
        make_directory(&**disk, directory).await?;
        disk.sync_dir(directory).await?;
        set_aside(&**disk, directory).await?;
        orphan_all(&**disk, location).await?;
        let files = Files::new(disk.clone(), location.logs.clone(), limits.open_files);
        files.reconcile::<S>(location, Vec::new()).await?;
        disk.sync_dir(&location.logs).await?;

        let replay_from = Journal::format(&**disk, directory, limits.journal).await?;
        let path = checkpoint::path(directory);
        let writer = checkpoint::start(&**disk, &path, replay_from, 1).await?;
        writer.finish().await?;
        tracing::warn!(
            ?directory,
            "a damaged shard starts empty; its journal and checkpoint are kept as {ASIDE_PREFIX}*"
        );
        Ok(())
    }
}

/// Returns once the directory holds no checkpoint and no journal file under its own name.
async fn set_aside(disk: &dyn Disk, directory: &Path) -> io::Result<()> {
    let listed = disk.list(directory)?;
    let names = || listed.iter().map(|entry| entry.name.as_str());
    let has = |wanted: &str| names().any(|name| name == wanted);
    let journal = names().filter(|name| name.starts_with(FILE_PREFIX));
    let old_files = names()
        .filter(|name| *name == checkpoint::NAME)
        .chain(journal);
    if has(FORMATTING) {
        // These files are from the unfinished reset, and hold nothing.
        return remove_all(disk, directory, old_files).await;
    }
    let marker = directory.join(SETTING_ASIDE);
    if !has(SETTING_ASIDE) {
        let earlier = names().filter(|name| name.starts_with(ASIDE_PREFIX));
        remove_all(disk, directory, earlier).await?;
        disk.open(&marker, Open::OrCreate).await?;
        disk.sync_dir(directory).await?;
    }
    for name in old_files {
        let aside = directory.join(format!("{ASIDE_PREFIX}{name}"));
        disk.rename(&directory.join(name), &aside).await?;
        disk.sync_dir(directory).await?;
    }
    disk.rename(&marker, &directory.join(FORMATTING)).await?;
    disk.sync_dir(directory).await
}

/// Whether any log of the shard has a segment file. Index files do not count, because a power cut can bring one back
/// after a reset.
pub(super) fn has_segments(disk: &dyn Disk, location: &StoreLocation) -> io::Result<bool> {
    for entry in disk.list(&location.logs)? {
        if LogName::parse(&entry.name).is_some_and(|log| location.holds(log.slot)) {
            let files = disk.list(&location.logs.join(&entry.name))?;
            if files
                .iter()
                .any(|it| FileName::parse(&it.name).is_some_and(|it| it.part == Part::Records))
            {
                return Ok(true);
            }
        }
    }
    Ok(false)
}

/// Removes the marker files of a finished reset. Call once the store has opened, before it takes any change.
pub(super) async fn remove_markers(disk: &dyn Disk, directory: &Path) -> io::Result<()> {
    let mut markers = disk.list(directory)?;
    markers.retain(|entry| [SETTING_ASIDE, FORMATTING].contains(&entry.name.as_str()));
    if markers.is_empty() {
        return Ok(());
    }
    remove_all(
        disk,
        directory,
        markers.iter().map(|entry| entry.name.as_str()),
    )
    .await
}

async fn remove_all(
    disk: &dyn Disk,
    directory: &Path,
    names: impl Iterator<Item = &str>,
) -> io::Result<()> {
    for name in names {
        disk.remove_file(&directory.join(name)).await?;
    }
    disk.sync_dir(directory).await
}
