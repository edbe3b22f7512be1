//! Distributes a data directory's logs over a new number of shards, or creates its first shards.
//!
//! Segments stay where they are. A new generation of checkpoints and empty journals is written beside the old one,
//! and the manifest then switches between them in one step.

use std::io;
use std::path::Path;
use std::rc::Rc;

use futures::StreamExt;
use ringlane_runtime::{Disk, yield_if_due};

use crate::data_dir::{DataDir, GENERATION_PREFIX, Manifest, make_directory};
use crate::error::OpenError;
use crate::journal::Journal;
use crate::log::producer_tracker::ProducerTracker;
use crate::store::space::SpaceClaims;
use crate::store::{Limits, Store};
use crate::write::checkpoint;
use crate::write::write_behind::WRITE_DEPTH;

impl DataDir {
    /// Returns the manifest that the stores of `shards` shards can be opened with.
    pub async fn arrange_shards<S: ProducerTracker>(
        &self,
        disk: &Rc<dyn Disk>,
        mut manifest: Manifest,
        shards: u32,
        limits: Limits,
    ) -> Result<Manifest, OpenError> {
        self.remove_other_generations(&**disk, &manifest).await?;
        if manifest.shards != shards {
            let next = Manifest {
                shards,
                generation: manifest.generation + 1,
                ..manifest.clone()
            };
            self.write_generation::<S>(disk, &manifest, &next, limits)
                .await?;
            self.write_manifest(&**disk, &next).await?;
            manifest = next;
            self.remove_other_generations(&**disk, &manifest).await?;
        }
        Ok(manifest)
    }

    async fn write_generation<S: ProducerTracker>(
        &self,
        disk: &Rc<dyn Disk>,
        old: &Manifest,
        new: &Manifest,
        limits: Limits,
    ) -> Result<(), OpenError> {
        let mut records = vec![Vec::new(); new.shards as usize];
        let (mut next_change, mut is_in_doubt) = (1, false);
        for shard in 0..old.shards {
            let store = Store::<S>::recover(
                disk.clone(),
                &self.store(old, shard),
                limits,
                SpaceClaims::default(),
            )
            .await?;
            next_change = next_change.max(store.log_table().next_change());
            is_in_doubt |= store.is_in_doubt();
            let mut dirty = Vec::new();
            for log in store.logs() {
                records[(log.slot() % new.shards) as usize]
                    .push(checkpoint::capture(&log, &mut dirty));
                yield_if_due().await;
            }
            // On a full disk this fails instead of waiting, so that the operator can start with the old number of
            // shards and delete topics. Test:
            // `changing_the_number_of_shards_on_a_full_disk_fails_and_harms_nothing`.
            let writes = futures::stream::iter(&dirty)
                .map(|(log, segment)| store.write_segment(log, segment));
            let outcomes: Vec<_> = writes.buffer_unordered(WRITE_DEPTH).collect().await;
            outcomes.into_iter().collect::<io::Result<()>>()?;
        }

        make_directory(&**disk, &self.logs()).await?;
        make_directory(&**disk, &self.generation(new.generation)).await?;
        for (shard, records) in (0..).zip(records) {
            let directory = self.store(new, shard).directory;
            make_directory(&**disk, &directory).await?;
            let replay_from = Journal::format(&**disk, &directory, limits.journal).await?;
            if !is_in_doubt {
                Journal::mark_new(&**disk, &directory, &replay_from).await?;
            }
            let path = checkpoint::path(&directory);
            let mut writer = checkpoint::start(&**disk, &path, replay_from, next_change).await?;
            for record in records {
                writer.push(&record).await?;
            }
            writer.finish().await?;
        }
        Ok(())
    }

    async fn remove_other_generations(
        &self,
        disk: &dyn Disk,
        manifest: &Manifest,
    ) -> Result<(), OpenError> {
        let current = self.generation(manifest.generation);
        let entries = disk.list(&self.0)?;
        let is_generation = |name: &str| {
            name.strip_prefix(GENERATION_PREFIX)
                .is_some_and(|rest| rest.parse::<u64>().is_ok())
        };
        let (kept, others): (Vec<_>, Vec<_>) = entries
            .iter()
            .filter(|entry| is_generation(&entry.name))
            .map(|entry| self.0.join(&entry.name))
            .partition(|path| *path == current);
        if manifest.shards > 0 && kept.is_empty() {
            return Err(OpenError::damaged(&current, "the directory is missing"));
        }
        for generation in others {
            for shard in disk.list(&generation)? {
                remove_with_files(disk, &generation.join(shard.name)).await?;
            }
            disk.remove_dir(&generation).await?;
        }
        Ok(())
    }
}

async fn remove_with_files(disk: &dyn Disk, directory: &Path) -> io::Result<()> {
    for file in disk.list(directory)? {
        disk.remove_file(&directory.join(file.name)).await?;
    }
    disk.remove_dir(directory).await
}
