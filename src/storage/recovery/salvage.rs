//! Salvages the batches of a shard whose journal or checkpoint is damaged, for `ringlane repair`.
//!
//! Only checksums are trusted. Segment files give most batches, and the intact parts of the journal and the
//! checkpoint give the latest. Batches that were written but never acknowledged may be among them.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use ringlane_protocol::batch::Batch;
use ringlane_protocol::{LeaderEpoch, Offset, TopicIdPartition};
use ringlane_runtime::{DirEntry, Disk, Open, ReadOnlyDisk};
use rustc_hash::FxHashMap;

use crate::data_dir::StoreLocation;
use crate::journal::FILE_PREFIX;
use crate::journal::entry::{Append, Change, Entry};
use crate::journal::replay::intact_payloads;
use crate::log::LogName;
use crate::log::producer_tracker::ProducerTracker;
use crate::position::FilePosition;
use crate::record_file::{intact_records, read_file};
use crate::store::files::{FileName, Part};
use crate::verify::scanner::Scanner;
use crate::write::checkpoint;

/// In a shard's directory: the logs that an unfinished rebuild has put among the damaged ones.
const COPIES: &str = "repair.copies";
/// More offsets than any segment spans. Few stray bytes pass for a header within them.
const MOST_OFFSETS: i64 = 1 << 40;

fn list(directory: &Path) -> io::Result<Vec<DirEntry>> {
    match ReadOnlyDisk.list(directory) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        listed => listed,
    }
}

#[derive(Default)]
struct LogSources {
    /// The segment files, with their sizes.
    files: Vec<(FileName, PathBuf, u64)>,
    start_offset: Offset,
    /// From the checkpoint: the active segment's id, where its file ends, and the bytes after that.
    tail: Option<(u64, FilePosition, Bytes)>,
    changes: Vec<(Change, Bytes)>,
    /// Each truncation's change number, and its log end offset.
    truncations: Vec<(u64, Offset)>,
}

/// The segment files, checkpoint records and journal entries that are left of a shard's logs.
pub struct SalvageSources(BTreeMap<TopicIdPartition, LogSources>);

/// The offsets that were salvaged of one log, and the gaps among them.
#[derive(Debug, Default)]
pub struct Salvaged {
    pub offsets: Range<Offset>,
    pub gaps: Vec<Range<Offset>>,
}

impl SalvageSources {
    /// The file that lists the copies' directories, one to a line.
    pub fn list_of_copies(location: &StoreLocation) -> PathBuf {
        location.directory.join(COPIES)
    }

    pub async fn copies(location: &StoreLocation) -> io::Result<Vec<String>> {
        let listed = read_file(&ReadOnlyDisk, &Self::list_of_copies(location)).await?;
        let text = String::from_utf8_lossy(listed.as_deref().unwrap_or_default());
        let names = text.lines().filter(|name| LogName::parse(name).is_some());
        Ok(names.map(Into::into).collect())
    }

    pub async fn gather<S: ProducerTracker>(location: &StoreLocation) -> io::Result<Self> {
        let (mut logs, mut keys) = (BTreeMap::<_, LogSources>::new(), FxHashMap::default());
        let copies = Self::copies(location).await?;
        for entry in list(&location.logs)? {
            if let Some(name) = LogName::parse(&entry.name).filter(|name| location.holds(name.slot))
                && !copies.contains(&entry.name)
            {
                keys.insert(name.incarnation, name.key);
                let (directory, sources) = (
                    location.logs.join(&entry.name),
                    logs.entry(name.key).or_default(),
                );
                for file in list(&directory)? {
                    if let Some(name) =
                        FileName::parse(&file.name).filter(|it| it.part == Part::Records)
                    {
                        let path = directory.join(file.name);
                        // A file that this user may not read is not a lost one.
                        ReadOnlyDisk.open(&path, Open::Existing).await?;
                        sources.files.push((name, path, file.bytes));
                    }
                }
            }
        }

        let stored = read_file(&ReadOnlyDisk, &checkpoint::path(&location.directory)).await?;
        for record in intact_records(stored.unwrap_or_default()) {
            if let Ok(log) = checkpoint::restore::<S>(&record) {
                keys.insert(log.name().incarnation, log.key());
                let (sources, contents) = (logs.entry(log.key()).or_default(), log.contents());
                let last = contents.active().borrow();
                let tail = last.resident.to_vec(last.written..last.info.end_position());
                sources.tail = Some((last.info.id, last.written, tail.into()));
                sources.start_offset = contents.log_start_offset();
                let name = FileName::new(&last.info, Part::Records);
                if sources.files.iter().all(|(other, ..)| *other != name) {
                    sources.files.push((name, PathBuf::new(), 0));
                }
            }
        }

        let mut journal = Vec::new();
        for entry in list(&location.directory)? {
            if entry.name.starts_with(FILE_PREFIX) {
                journal
                    .extend(read_file(&ReadOnlyDisk, &location.directory.join(entry.name)).await?);
            }
        }
        for payload in intact_payloads(&journal) {
            let mut rest = &payload[..];
            while let Ok((entry, trailer)) = Entry::take(&mut rest) {
                if let Change::Create { key, .. } = entry.change {
                    keys.insert(entry.incarnation, key);
                }
                if let Some(key) = keys.get(&entry.incarnation) {
                    let sources = logs.entry(*key).or_default();
                    if let Change::Truncate { end_offset, .. } = entry.change {
                        sources.truncations.push((entry.number, end_offset));
                    }
                    sources
                        .changes
                        .push((entry.change, payload.slice_ref(trailer)));
                }
            }
        }
        for sources in logs.values_mut() {
            sources
                .files
                .sort_by_key(|(name, ..)| (name.base_offset, name.segment_id));
        }
        Ok(Self(logs))
    }

    pub fn files(&self) -> impl Iterator<Item = (&PathBuf, u64)> {
        let all = self.0.values().flat_map(|sources| &sources.files);
        all.filter(|(.., bytes)| *bytes > 0)
            .map(|(_, path, bytes)| (path, *bytes))
    }

    /// Gives `take` the log's batches, in order and once each.
    pub async fn read<E>(
        &self,
        key: TopicIdPartition,
        mut take: impl AsyncFnMut(&Batch) -> Result<(), E>,
    ) -> Result<Salvaged, E> {
        let Some(sources) = self.0.get(&key) else {
            return Ok(Salvaged::default());
        };
        let (start, mut journaled) = sources.replay().await;
        let mut merged = Merged {
            log: Salvaged {
                offsets: start..start,
                gaps: Vec::new(),
            },
            epoch: None,
        };
        for (index, (name, ..)) in sources.files.iter().enumerate() {
            let offsets = sources.offsets_of(index);
            let mut scanner = sources.scanner(index, FilePosition::ZERO, None).await;
            let mut expected = (FilePosition::ZERO, name.base_offset);
            let mut held: Option<Batch> = None;
            loop {
                let found = scanner.next(|it| offsets.contains(&it.base_offset())).await;
                if let Some((position, Batch { header, .. })) = &found {
                    // A batch's checksum does not cover its base offset, so a batch right after another must
                    // continue its offsets.
                    if (*position == expected.0) != (header.base_offset() == expected.1) {
                        continue;
                    }
                    expected = (*position + header.size as u64, header.end_offset());
                    // Nor does the checksum cover the leader epoch. An epoch that is too high would exclude all
                    // later batches.
                    if let Some(Batch { header: before, .. }) = &mut held
                        && (merged.epoch..Some(before.leader_epoch()))
                            .contains(&Some(header.leader_epoch()))
                    {
                        before.leader_epoch = header.leader_epoch;
                    }
                }
                if let Some(batch) = std::mem::replace(&mut held, found.map(|(_, batch)| batch)) {
                    while let Some(earlier) = journaled
                        .first_entry()
                        .filter(|it| *it.key() < batch.header.base_offset())
                    {
                        merged.offer(&earlier.remove(), &mut take).await?;
                    }
                    merged.offer(&batch, &mut take).await?;
                }
                if held.is_none() {
                    break;
                }
            }
        }
        for batch in journaled.values() {
            merged.offer(batch, &mut take).await?;
        }
        Ok(merged.log)
    }
}

struct Merged {
    log: Salvaged,
    epoch: Option<LeaderEpoch>,
}

impl Merged {
    async fn offer<E>(
        &mut self,
        batch: &Batch,
        take: &mut impl AsyncFnMut(&Batch) -> Result<(), E>,
    ) -> Result<(), E> {
        let (base_offset, leader_epoch) = (
            batch.header.base_offset(),
            Some(batch.header.leader_epoch()),
        );
        let offsets = &mut self.log.offsets;
        let is_next = base_offset >= offsets.end
            || (offsets.is_empty() && batch.header.end_offset() > offsets.end);
        if is_next && leader_epoch >= self.epoch {
            self.log
                .gaps
                .extend(Some(offsets.end..base_offset).filter(|gap| !gap.is_empty()));
            (offsets.end, self.epoch) = (batch.header.end_offset(), leader_epoch);
            take(batch).await?;
        }
        Ok(())
    }
}

impl LogSources {
    /// The offsets that are valid in one file. Truncated batches stay in the file, and are excluded here.
    fn offsets_of(&self, index: usize) -> Range<Offset> {
        let name = self.files[index].0;
        let next_file = self.files[index..].iter().find(|(other, _, bytes)| {
            // The checkpoint's last segment may since have been compacted into this one.
            other.base_offset > name.base_offset
                && (*bytes > 0 || other.segment_id > name.segment_id)
        });
        let truncations = self
            .truncations
            .iter()
            .filter(|(number, _)| *number > name.segment_id);
        let ends = next_file
            .into_iter()
            .map(|(it, ..)| it.base_offset)
            .chain(truncations.map(|(_, end)| *end));
        name.base_offset..ends.fold(name.base_offset.saturating_add(MOST_OFFSETS), Offset::min)
    }

    /// Scans one file from `position`, followed by `rest` if given, or else by the checkpoint's tail.
    async fn scanner(
        &self,
        index: usize,
        position: FilePosition,
        rest: Option<(FilePosition, Bytes)>,
    ) -> Scanner {
        let (name, path, bytes) = &self.files[index];
        let file_end = FilePosition(*bytes).block_floor();
        let tail = self
            .tail
            .clone()
            .filter(|(id, from, _)| *id == name.segment_id && *from >= file_end);
        let (stored, tail) = rest
            .or(tail.map(|(_, from, tail)| (from, tail)))
            .unwrap_or((file_end, Bytes::new()));
        let file = ReadOnlyDisk.open(path, Open::Existing).await.ok();
        Scanner::new(file, stored, tail, position..FilePosition::MAX)
    }

    /// The log start offset, and the batches that the journal holds or completes, by offset.
    async fn replay(&self) -> (Offset, BTreeMap<Offset, Batch>) {
        let (mut start, mut batches) = (self.start_offset, BTreeMap::new());
        for (change, trailer) in &self.changes {
            match *change {
                Change::Append(ref append) => {
                    let found = self
                        .appended(append, trailer.slice(append.heads_bytes as usize..))
                        .await;
                    batches.extend(
                        found
                            .into_iter()
                            .map(|batch| (batch.header.base_offset(), batch)),
                    );
                }
                Change::AdvanceLogStart { start_offset }
                | Change::TruncateFully { start_offset } => start = start.max(start_offset),
                Change::Truncate { end_offset, .. } => drop(batches.split_off(&end_offset)),
                Change::Delete => batches.clear(),
                _ => {}
            }
        }
        (start, batches)
    }

    async fn appended(&self, append: &Append, carried: Bytes) -> Vec<Batch> {
        let (from, mut scanners) = (append.carried().start, Vec::new());
        if from == append.positions.start {
            scanners.push(Scanner::new(
                None,
                FilePosition::ZERO,
                carried,
                FilePosition::ZERO..FilePosition::MAX,
            ));
        } else {
            // The append's last batch starts in a file. Unless that file ends here, the file holds the whole batch.
            for index in (0..self.files.len()).filter(|&index| self.files[index].2 == from.0) {
                scanners.push(
                    self.scanner(index, append.positions.start, Some((from, carried.clone())))
                        .await,
                );
            }
        }
        let mut batches = Vec::new();
        for mut scanner in scanners {
            while let Some((_, batch)) = scanner.next(|_| true).await {
                batches.push(batch);
            }
        }
        batches
    }
}
