//! Gathering the batches of a shard whose journal or checkpoint is damaged.
//!
//! It trusts only checksums. Segment files give most batches, and whatever is intact of the journal
//! and the checkpoint gives the latest. Batches that were written but never acknowledged may be among them.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use rustc_hash::FxHashMap;

use super::checkpoint;
use super::data_dir::StorePlace;
use super::entry::{Append, Change, Entry};
use super::files::{FileName, Part};
use super::journal::{FILE_PREFIX, intact_payloads};
use super::log::{Derived, LogName};
use super::record_file::{intact_records, read_file};
use super::scanner::Scanner;
use ringlane_protocol::TopicIdPartition;
use ringlane_protocol::batch::{Batch, BatchHeader};
use ringlane_runtime::{DirEntry, Disk, Open, ReadOnlyDisk, block_floor};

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
struct Traces {
    /// With their sizes.
    files: Vec<(FileName, PathBuf, u64)>,
    start_offset: i64,
    /// By the checkpoint: the last segment's id, where its file ends, and the bytes after that.
    tail: Option<(u64, u64, Bytes)>,
    changes: Vec<(Change, Bytes)>,
    /// Each truncation's number, and the offset that it cut at.
    cuts: Vec<(u64, i64)>,
}

/// What is left of a shard's logs.
pub struct Remains(BTreeMap<TopicIdPartition, Traces>);

/// What a log comes to.
#[derive(Debug, Default)]
pub struct Salvaged {
    pub offsets: Range<i64>,
    pub gaps: Vec<Range<i64>>,
}

impl Remains {
    /// The file that lists the copies' directories, one to a line.
    pub fn list_of_copies(place: &StorePlace) -> PathBuf {
        place.directory.join(COPIES)
    }

    pub async fn copies(place: &StorePlace) -> io::Result<Vec<String>> {
        let listed = read_file(&ReadOnlyDisk, &Self::list_of_copies(place)).await?;
        let text = String::from_utf8_lossy(listed.as_deref().unwrap_or_default());
        let names = text.lines().filter(|name| LogName::parse(name).is_some());
        Ok(names.map(Into::into).collect())
    }

    pub async fn gather<S: Derived>(place: &StorePlace) -> io::Result<Self> {
        let (mut logs, mut keys) = (BTreeMap::<_, Traces>::new(), FxHashMap::default());
        let copies = Self::copies(place).await?;
        for entry in list(&place.logs)? {
            if let Some(name) = LogName::parse(&entry.name).filter(|name| place.holds(name.slot))
                && !copies.contains(&entry.name)
            {
                keys.insert(name.incarnation, name.key);
                let (directory, traces) = (
                    place.logs.join(&entry.name),
                    logs.entry(name.key).or_default(),
                );
                for file in list(&directory)? {
                    if let Some(name) =
                        FileName::parse(&file.name).filter(|it| it.part == Part::Records)
                    {
                        let path = directory.join(file.name);
                        // A file that this user may not read is not a lost one.
                        ReadOnlyDisk.open(&path, Open::Existing).await?;
                        traces.files.push((name, path, file.bytes));
                    }
                }
            }
        }

        let stored = read_file(&ReadOnlyDisk, &checkpoint::path(&place.directory)).await?;
        for record in intact_records(stored.unwrap_or_default()) {
            if let Ok(log) = checkpoint::restore::<S>(&record) {
                keys.insert(log.name.incarnation, log.key());
                let (traces, contents) =
                    (logs.entry(log.key()).or_default(), log.contents.borrow());
                let last = contents.active().borrow();
                let tail = last.resident.to_vec(last.written..last.info.bytes);
                traces.tail = Some((last.info.id, last.written, tail.into()));
                traces.start_offset = contents.start_offset;
                let name = FileName::new(&last.info, Part::Records);
                if traces.files.iter().all(|(other, ..)| *other != name) {
                    traces.files.push((name, PathBuf::new(), 0));
                }
            }
        }

        let mut journal = Vec::new();
        for entry in list(&place.directory)? {
            if entry.name.starts_with(FILE_PREFIX) {
                journal.extend(read_file(&ReadOnlyDisk, &place.directory.join(entry.name)).await?);
            }
        }
        for payload in intact_payloads(&journal) {
            let mut rest = &payload[..];
            while let Ok((entry, trailer)) = Entry::take(&mut rest) {
                if let Change::Create { key, .. } = entry.change {
                    keys.insert(entry.incarnation, key);
                }
                if let Some(key) = keys.get(&entry.incarnation) {
                    let traces = logs.entry(*key).or_default();
                    if let Change::Truncate { end_offset, .. } = entry.change {
                        traces.cuts.push((entry.number, end_offset));
                    }
                    traces
                        .changes
                        .push((entry.change, payload.slice_ref(trailer)));
                }
            }
        }
        for traces in logs.values_mut() {
            traces
                .files
                .sort_by_key(|(name, ..)| (name.base_offset, name.segment_id));
        }
        Ok(Self(logs))
    }

    pub fn files(&self) -> impl Iterator<Item = (&PathBuf, u64)> {
        let all = self.0.values().flat_map(|traces| &traces.files);
        all.filter(|(.., bytes)| *bytes > 0)
            .map(|(_, path, bytes)| (path, *bytes))
    }

    /// Gives `take` the log's batches, in order and once each.
    pub async fn read<E>(
        &self,
        key: TopicIdPartition,
        mut take: impl AsyncFnMut(&Batch) -> Result<(), E>,
    ) -> Result<Salvaged, E> {
        let Some(traces) = self.0.get(&key) else {
            return Ok(Salvaged::default());
        };
        let (start, mut journaled) = traces.replay().await;
        let mut merged = Merged {
            log: Salvaged {
                offsets: start..start,
                gaps: Vec::new(),
            },
            epoch: i32::MIN,
        };
        for (place, (name, ..)) in traces.files.iter().enumerate() {
            let offsets = traces.offsets_of(place);
            let mut scanner = traces.scanner(place, 0, None).await;
            let mut expected = (0, name.base_offset);
            let mut held: Option<Batch> = None;
            loop {
                let found = scanner.next(|it| offsets.contains(&it.base_offset)).await;
                if let Some((position, Batch { header, .. })) = &found {
                    // The checksum leaves the offset out, so one right behind another must follow it.
                    if (*position == expected.0) != (header.base_offset == expected.1) {
                        continue;
                    }
                    expected = (position + header.size as u64, header.next_offset());
                    // It leaves the epoch out too. One that is too high would shut out all that follow.
                    if let Some(Batch { header: before, .. }) = &mut held
                        && (merged.epoch..before.leader_epoch).contains(&header.leader_epoch)
                    {
                        before.leader_epoch = header.leader_epoch;
                    }
                }
                if let Some(batch) = std::mem::replace(&mut held, found.map(|(_, batch)| batch)) {
                    while let Some(earlier) = journaled
                        .first_entry()
                        .filter(|it| *it.key() < batch.header.base_offset)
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
    epoch: i32,
}

impl Merged {
    async fn offer<E>(
        &mut self,
        batch: &Batch,
        take: &mut impl AsyncFnMut(&Batch) -> Result<(), E>,
    ) -> Result<(), E> {
        let (
            BatchHeader {
                base_offset,
                leader_epoch,
                ..
            },
            offsets,
        ) = (batch.header, &mut self.log.offsets);
        let is_next = base_offset >= offsets.end
            || (offsets.is_empty() && batch.header.next_offset() > offsets.end);
        if is_next && leader_epoch >= self.epoch {
            self.log
                .gaps
                .extend(Some(offsets.end..base_offset).filter(|gap| !gap.is_empty()));
            (offsets.end, self.epoch) = (batch.header.next_offset(), leader_epoch);
            take(batch).await?;
        }
        Ok(())
    }
}

impl Traces {
    /// The offsets that count in one file. What a truncation cut off stays in it.
    fn offsets_of(&self, place: usize) -> Range<i64> {
        let name = self.files[place].0;
        let later_files = self.files[place..].iter().filter(|(other, _, bytes)| {
            // The checkpoint's last segment may since have been compacted into this one.
            other.base_offset > name.base_offset
                && (*bytes > 0 || other.segment_id > name.segment_id)
        });
        let cuts = self
            .cuts
            .iter()
            .filter(|(number, _)| *number > name.segment_id);
        let ends = later_files
            .map(|(it, ..)| it.base_offset)
            .chain(cuts.map(|(_, end)| *end));
        name.base_offset..ends.fold(name.base_offset.saturating_add(MOST_OFFSETS), i64::min)
    }

    /// One file from `position`, and then the checkpoint's tail, or `rest` from where that starts.
    async fn scanner(&self, place: usize, position: u64, rest: Option<(u64, Bytes)>) -> Scanner {
        let (name, path, bytes) = &self.files[place];
        let bytes = block_floor(*bytes);
        let tail = self
            .tail
            .clone()
            .filter(|(id, from, _)| *id == name.segment_id && *from >= bytes);
        let (stored, tail) = rest
            .or(tail.map(|(_, from, tail)| (from, tail)))
            .unwrap_or((bytes, Bytes::new()));
        let file = ReadOnlyDisk.open(path, Open::Existing).await.ok();
        Scanner::new(file, stored, tail, position..u64::MAX)
    }

    /// The log's start, and the batches that the journal holds or completes, by offset.
    async fn replay(&self) -> (i64, BTreeMap<i64, Batch>) {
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
                            .map(|batch| (batch.header.base_offset, batch)),
                    );
                }
                Change::Trim { start_offset } | Change::Restart { start_offset } => {
                    start = start.max(start_offset)
                }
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
            scanners.push(Scanner::new(None, 0, carried, 0..u64::MAX));
        } else {
            // Its last batch starts in a file. Unless that file ends here, it holds the whole batch.
            for place in (0..self.files.len()).filter(|&place| self.files[place].2 == from) {
                scanners.push(
                    self.scanner(place, append.positions.start, Some((from, carried.clone())))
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
