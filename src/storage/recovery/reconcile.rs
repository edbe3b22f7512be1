//! Reconciles a store's logs with the files on disk, at start-up.

use std::io;
use std::rc::Rc;

use ringlane_runtime::yield_if_due;
use rustc_hash::FxHashMap;

use crate::data_dir::StoreLocation;
use crate::log::producer_tracker::ProducerTracker;
use crate::log::{Log, LogName};
use crate::store::files::{FileName, Files, Part};
use crate::txn_index::file::TxnIndexExtent;
use crate::verify::orphans::{Orphan, OrphanTable};

impl Files {
    /// Removes the shard's segment files that `logs` do not name, marks segments whose files are missing or short as
    /// damaged, and returns the orphan segments that a reset has kept.
    pub async fn reconcile<S: ProducerTracker>(
        &self,
        location: &StoreLocation,
        logs: Vec<Rc<Log<S>>>,
    ) -> io::Result<OrphanTable> {
        let (disk, orphans) = (self.disk(), OrphanTable::default());
        let mut logs: FxHashMap<String, Rc<Log<S>>> = logs
            .into_iter()
            .map(|log| (log.name().directory_name(), log))
            .collect();
        let mut directories = disk.list(self.root())?;
        directories.retain(|entry| {
            LogName::parse(&entry.name).is_some_and(|name| location.holds(name.slot))
        });
        if !directories.is_empty() {
            disk.sync_dir(self.root()).await?;
        }
        for entry in directories {
            let directory = self.root().join(&entry.name);
            let mut sizes: FxHashMap<_, _> = disk
                .list(&directory)?
                .into_iter()
                .map(|file| (file.name, file.bytes))
                .collect();
            let log = logs.remove(&entry.name);
            if let Some(log) = &log {
                log.set_has_directory(true);
                self.check_files(log, &mut sizes);
            }
            let kept =
                (sizes.iter()).filter_map(|(name, &bytes)| Orphan::parse(&directory, name, bytes));
            if let Some(name) = LogName::parse(&entry.name) {
                orphans.add(name.key, kept.collect());
            }
            let (unnamed, foreign): (Vec<_>, Vec<_>) = sizes
                .into_keys()
                .partition(|name| FileName::parse(name).is_some());
            for name in unnamed {
                disk.remove_file(&directory.join(name)).await?;
            }
            if log.is_none() && foreign.is_empty() {
                disk.remove_dir(&directory).await?;
            }
            yield_if_due().await;
        }
        logs.values()
            .for_each(|log| self.check_files(log, &mut FxHashMap::default()));
        Ok(orphans)
    }

    /// Checks the sizes of the log's segment files, and removes all its files from `sizes`.
    fn check_files<S: ProducerTracker>(&self, log: &Log<S>, sizes: &mut FxHashMap<String, u64>) {
        let segments = log.contents().segments().clone();
        for segment in &segments {
            let name = FileName::new(&segment.borrow().info, Part::TxnIndex);
            let bytes = sizes.remove(&name.to_string()).unwrap_or(0);
            segment.borrow_mut().txn_index = TxnIndexExtent::of_file(bytes);
            let segment = segment.borrow();
            sizes.remove(&FileName::new(&segment.info, Part::Index).to_string());
            let name = FileName::new(&segment.info, Part::Records);
            let bytes = sizes.remove(&name.to_string()).unwrap_or(0);
            if bytes < segment.written.0 {
                let path = self.path(log.name(), name);
                log.report_segment_damage(
                    &segment.info,
                    &format!(
                        "{} has {bytes} of its {} bytes",
                        path.display(),
                        segment.written
                    ),
                );
            }
        }
    }
}
