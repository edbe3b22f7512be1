//! Starting a store afresh when its journal or checkpoint is damaged.
//!
//! The old checkpoint goes first and the new one comes last. In between, the store fails to open as
//! damaged, and another reset takes up the work.

use std::rc::Rc;

use super::data_dir::{StorePlace, make_directory};
use super::files::Files;
use super::journal::{FILE_PREFIX, Journal};
use super::log::Derived;
use super::store::{Limits, Store};
use super::{OpenError, checkpoint};
use crate::runtime::{Disk, Open};

const ASIDE_PREFIX: &str = "damaged-";
/// Tells the files that an unfinished reset has set aside from those of an earlier one.
const UNDER_WAY: &str = "resetting";

impl<S: Derived> Store<S> {
    /// Deletes every log of a store that is not open, and sets its journal and checkpoint aside in
    /// place of any earlier ones. The store then opens empty, and [`Self::was_sealed`] is false.
    pub async fn reset(
        disk: &Rc<dyn Disk>,
        place: &StorePlace,
        limits: Limits,
    ) -> Result<(), OpenError> {
        let directory = &place.directory;
        make_directory(&**disk, directory).await?;
        disk.sync_dir(directory).await?;
        set_aside(&**disk, place).await?;
        // On a full disk, this makes room for the new journal.
        let files = Files::new(disk.clone(), place.logs.clone(), limits.open_files);
        files.sweep::<S>(place, Vec::new()).await?;

        let replay_from = Journal::format(&**disk, directory, limits.journal).await?;
        let path = checkpoint::path(directory);
        let writer = checkpoint::start(&**disk, &path, replay_from, 1).await?;
        writer.finish().await?;
        disk.remove_file(&directory.join(UNDER_WAY)).await?;
        disk.sync_dir(directory).await?;
        tracing::warn!(
            ?directory,
            "a damaged shard starts empty; its journal and checkpoint are kept as {ASIDE_PREFIX}*"
        );
        Ok(())
    }
}

async fn set_aside(disk: &dyn Disk, place: &StorePlace) -> std::io::Result<()> {
    let directory = &place.directory;
    let listed = disk.list(directory)?;
    let names = || listed.iter().map(|entry| entry.name.as_str());
    let has = |wanted: &str| names().any(|name| name == wanted);
    let is_resumed = has(UNDER_WAY) && !has(checkpoint::NAME);
    if !is_resumed {
        for name in names().filter(|name| name.starts_with(ASIDE_PREFIX)) {
            disk.remove_file(&directory.join(name)).await?;
        }
        disk.sync_dir(directory).await?;
        disk.open(&directory.join(UNDER_WAY), Open::OrCreate)
            .await?;
        disk.sync_dir(directory).await?;
    }
    let checkpoint = names().filter(|name| *name == checkpoint::NAME);
    for name in checkpoint.chain(names().filter(|name| name.starts_with(FILE_PREFIX))) {
        let (path, aside) = (directory.join(name), format!("{ASIDE_PREFIX}{name}"));
        if is_resumed && has(&aside) {
            // The unfinished reset made it, and it is empty.
            disk.remove_file(&path).await?;
        } else {
            disk.rename(&path, &directory.join(aside)).await?;
        }
        disk.sync_dir(directory).await?;
    }
    Ok(())
}
