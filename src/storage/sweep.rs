//! Comparing a store's logs with the files on disk, at start-up.

use std::io;
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::data_dir::StorePlace;
use super::files::{FileName, Files, Part};
use super::log::{Derived, Log, LogName};
use super::orphans::{Orphan, Orphans};
use ringlane_runtime::yield_if_due;

impl Files {
    /// Removes the files of this place that `logs` do not name, reports those that are missing, and
    /// returns the segments that a reset has kept.
    pub async fn sweep<S: Derived>(
        &self,
        place: &StorePlace,
        logs: Vec<Rc<Log<S>>>,
    ) -> io::Result<Orphans> {
        let (disk, mut orphans) = (&*self.disk, Orphans::new());
        let mut logs: FxHashMap<String, Rc<Log<S>>> = logs
            .into_iter()
            .map(|log| (log.name.directory_name(), log))
            .collect();
        let mut directories = disk.list(&self.root)?;
        directories
            .retain(|entry| LogName::parse(&entry.name).is_some_and(|name| place.holds(name.slot)));
        if !directories.is_empty() {
            disk.sync_dir(&self.root).await?;
        }
        for entry in directories {
            let directory = self.root.join(&entry.name);
            let mut sizes: FxHashMap<_, _> = disk
                .list(&directory)?
                .into_iter()
                .map(|file| (file.name, file.bytes))
                .collect();
            let log = logs.remove(&entry.name);
            if let Some(log) = &log {
                log.has_directory.set(true);
                self.check_files(log, &mut sizes);
            }
            let kept =
                (sizes.iter()).filter_map(|(name, &bytes)| Orphan::parse(&directory, name, bytes));
            if let Some(name) = LogName::parse(&entry.name) {
                Orphan::collect(&mut orphans, name.key, kept.collect());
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

    /// Takes the log's own files out of `sizes`.
    fn check_files<S: Derived>(&self, log: &Log<S>, sizes: &mut FxHashMap<String, u64>) {
        let segments = log.contents.borrow().segments.clone();
        for segment in segments.iter().map(|segment| segment.borrow()) {
            sizes.remove(&FileName::new(&segment.info, Part::Index).to_string());
            let name = FileName::new(&segment.info, Part::Records);
            let bytes = sizes.remove(&name.to_string()).unwrap_or(0);
            if bytes < segment.written {
                let path = self.path(&log.name, name);
                log.report_segment_damage(
                    segment.info.id,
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
