//! Owns the names of logs' directories and files, and a bounded cache of open files.

use std::cell::RefCell;
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::{Duration, Instant};

use ringlane_protocol::{Offset, TopicIdPartition};
use ringlane_runtime::{Disk, File, Open, now};
use rustc_hash::FxHashMap;

use crate::log::producer_tracker::ProducerTracker;
use crate::log::segment_info::SegmentInfo;
use crate::log::{Log, LogName};

const CLOSE_AFTER: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Part {
    Records,
    Index,
    TxnIndex,
}

/// One of a segment's files, within its log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct FileName {
    pub base_offset: Offset,
    pub segment_id: u64,
    pub part: Part,
}

impl FileName {
    /// The name that a temporary file has for a moment. It is that of an index of no segment, so if a crash leaves
    /// it, any release removes it at start-up.
    pub const SCRATCH: Self = Self {
        base_offset: Offset::ZERO,
        segment_id: u64::MAX,
        part: Part::Index,
    };

    pub fn new(segment: &SegmentInfo, part: Part) -> Self {
        Self {
            base_offset: segment.base_offset,
            segment_id: segment.id,
            part,
        }
    }

    /// `None` unless `name` has the form of a segment's file.
    pub fn parse(name: &str) -> Option<Self> {
        let (stem, part) = match name.rsplit_once('.')? {
            (stem, "log") => (stem, Part::Records),
            (stem, "index") => (stem, Part::Index),
            (stem, "txnindex") => (stem, Part::TxnIndex),
            _ => return None,
        };
        let (base_offset, id) = stem.split_once('-')?;
        Some(Self {
            base_offset: Offset(base_offset.parse().ok()?),
            segment_id: id.parse().ok()?,
            part,
        })
    }
}

impl std::fmt::Display for FileName {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        let extension = match self.part {
            Part::Records => "log",
            Part::Index => "index",
            Part::TxnIndex => "txnindex",
        };
        write!(
            formatter,
            "{:020}-{}.{extension}",
            self.base_offset, self.segment_id
        )
    }
}

impl LogName {
    pub fn directory_name(&self) -> String {
        format!(
            "{}-{}-{}-{:016x}",
            self.key.topic_id.simple(),
            self.key.partition,
            self.slot,
            self.incarnation
        )
    }

    /// `None` unless it is the name of a log's directory.
    pub fn parse(directory_name: &str) -> Option<Self> {
        let [topic_id, partition, slot, incarnation] =
            directory_name.split('-').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let (topic_id, partition) = (
            uuid::Uuid::try_parse(topic_id).ok()?,
            partition.parse().ok()?,
        );
        Some(Self {
            key: TopicIdPartition {
                topic_id,
                partition,
            },
            slot: slot.parse().ok()?,
            incarnation: u64::from_str_radix(incarnation, 16).ok()?,
        })
    }
}

struct OpenFile {
    file: Rc<dyn File>,
    used: Instant,
}

pub(crate) struct Files {
    disk: Rc<dyn Disk>,
    /// The directory of all logs, which the shards share.
    root: PathBuf,
    open: RefCell<FxHashMap<(u64, FileName), OpenFile>>,
    limit: usize,
}

impl Files {
    pub fn new(disk: Rc<dyn Disk>, root: PathBuf, limit: usize) -> Self {
        Self {
            disk,
            root,
            open: RefCell::default(),
            limit,
        }
    }

    pub fn disk(&self) -> &dyn Disk {
        &*self.disk
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn directory(&self, log: &LogName) -> PathBuf {
        self.root.join(log.directory_name())
    }

    pub fn path(&self, log: &LogName, name: FileName) -> PathBuf {
        self.directory(log).join(name.to_string())
    }

    pub async fn open(&self, log: &LogName, name: FileName) -> io::Result<Rc<dyn File>> {
        if let Some(open) = self.open.borrow_mut().get_mut(&(log.incarnation, name)) {
            open.used = now();
            return Ok(open.file.clone());
        }
        let file = self
            .disk
            .open(&self.path(log, name), Open::Existing)
            .await?;
        self.keep(log, name, file.clone());
        Ok(file)
    }

    /// Opens a file that may not exist yet, and makes its name durable.
    pub async fn create<S: ProducerTracker>(
        &self,
        log: &Log<S>,
        name: FileName,
        how: Open,
    ) -> io::Result<Rc<dyn File>> {
        let directory = self.directory(log.name());
        if !log.has_directory() {
            self.disk.create_dir(&directory).await?;
        }
        let path = self.path(log.name(), name);
        let file = match self.disk.open(&path, how).await {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                log.report_damage(&format!("{} is missing", directory.display()));
                log.set_has_directory(false);
                self.disk.create_dir(&directory).await?;
                self.disk.open(&path, how).await?
            }
            file => file?,
        };
        self.disk.sync_dir(&directory).await?;
        if !log.has_directory() {
            self.disk.sync_dir(&self.root).await?;
            log.set_has_directory(true);
        }
        self.keep(log.name(), name, file.clone());
        Ok(file)
    }

    pub async fn remove(&self, log: &LogName, name: FileName) -> io::Result<()> {
        let removal = self.disk.remove_file(&self.path(log, name)).await;
        self.open.borrow_mut().remove(&(log.incarnation, name));
        removal
    }

    pub fn close_idle(&self) {
        let now = now();
        self.open
            .borrow_mut()
            .retain(|_, open| now - open.used < CLOSE_AFTER);
    }

    pub fn open_count(&self) -> usize {
        self.open.borrow().len()
    }

    fn keep(&self, log: &LogName, name: FileName, file: Rc<dyn File>) {
        let mut open = self.open.borrow_mut();
        if open.len() >= self.limit {
            // Closing a quarter of the files at a time amortises the search for the least recently used.
            let mut uses: Vec<Instant> = open.values().map(|open| open.used).collect();
            let cutoff = *uses.select_nth_unstable(self.limit / 4).1;
            open.retain(|_, open| open.used > cutoff);
        }
        open.insert((log.incarnation, name), OpenFile { file, used: now() });
    }
}
