//! Checkpoints: one file that describes every log of a store, so that replay can start late.
//!
//! Logs are captured one after another while appends go on. Each record names the last change that
//! it includes, and replay starts from before the first capture. A checkpoint never waits for the
//! committer, which may itself be waiting for the journal files that the checkpoint frees.

use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use flatbuffers::FlatBufferBuilder;
use uuid::Uuid;

use super::append_times::{AppendTimes, times_of_format_1};
use super::compaction::Progress;
use super::error::persist;
use super::index::{self, PAGE_ENTRIES};
use super::log::{Contents, Derived, Log, LogName};
use super::plausible;
use super::record_file::RecordWriter;
use super::segment::{Segment, SharedSegment};
use super::store::Store;
use ringlane_protocol::TopicIdPartition;
use ringlane_runtime::{Disk, block_floor, yield_if_due};
use ringlane_schema::storage::{JournalPlaceT, LogCheckpoint, LogCheckpointT, ShardCheckpointT};
use ringlane_schema::{ClusterVersion, verified};

/// Captured before their segments are written. It bounds the memory that a checkpoint takes.
const LOGS_AT_ONCE: usize = 64;
pub(super) const NAME: &str = "checkpoint";

pub(super) fn path(directory: &Path) -> PathBuf {
    directory.join(NAME)
}

/// Starts a checkpoint file. The records of logs follow.
pub(super) async fn start<'a>(
    disk: &'a dyn Disk,
    path: &'a Path,
    replay_from: JournalPlaceT,
    next_change: u64,
) -> io::Result<RecordWriter<'a>> {
    let mut builder = FlatBufferBuilder::new();
    let root = ShardCheckpointT {
        replay_from,
        next_change,
    }
    .pack(&mut builder);
    builder.finish_minimal(root);
    let mut writer = RecordWriter::start(disk, path).await?;
    writer.push(builder.finished_data()).await?;
    Ok(writer)
}

impl<S: Derived> Store<S> {
    pub(super) async fn checkpoint_forever(self: Rc<Self>) {
        loop {
            self.journal.until_checkpoint_is_due().await;
            persist(async || self.checkpoint().await).await;
        }
    }

    pub(super) async fn checkpoint(&self) -> io::Result<()> {
        let _only_one = self.checkpointing.enter().await;
        let (replay_from, logs) = (self.journal.place(), self.logs());
        let path = path(&self.directory);
        let mut writer = start(
            &*self.files.disk,
            &path,
            replay_from.clone(),
            self.next_change.get(),
        )
        .await?;
        for logs in logs.chunks(LOGS_AT_ONCE) {
            let mut dirty = Vec::new();
            for log in logs.iter().filter(|log| self.holds(log)) {
                writer.push(&capture(log, &mut dirty)).await?;
                yield_if_due().await;
            }
            self.write_segments(&dirty).await;
        }
        self.checkpoint_bytes.set(writer.finish().await?);
        self.journal.release_before(&replay_from);
        self.stats.borrow_mut().checkpoints += 1;
        Ok(())
    }
}

/// The log's record, which holds true once the segments added to `dirty` have been written.
pub(super) fn capture<S: Derived>(
    log: &Rc<Log<S>>,
    dirty: &mut Vec<(Rc<Log<S>>, SharedSegment)>,
) -> Vec<u8> {
    let contents = &mut *log.contents.borrow_mut();
    // A journal entry must lie wholly before or wholly after this capture.
    contents.open_append = None;
    let unwritten = contents
        .segments
        .iter()
        .filter(|segment| segment.borrow().is_dirty());
    dirty.extend(unwritten.map(|segment| (log.clone(), segment.clone())));

    let active = contents.active().borrow();
    let whole_pages = active.index_tail.len() - active.index_tail.len() % PAGE_ENTRIES;
    // Logs get their first append time after the directory has moved to format 2.
    let format = match contents.append_times.has_known() {
        true => ClusterVersion::V2,
        false => ClusterVersion::V1,
    };
    let record = LogCheckpointT {
        topic_id: log.name.key.topic_id.as_bytes().to_vec(),
        partition: log.name.key.partition,
        slot: log.name.slot,
        incarnation: log.name.incarnation,
        change: contents.change,
        start_offset: contents.start_offset,
        epochs: contents.epochs.clone(),
        segments: contents
            .segments
            .iter()
            .map(|segment| segment.borrow().info.clone())
            .collect(),
        tail: active
            .resident
            .to_vec(block_floor(active.info.bytes)..active.info.bytes),
        index_tail: index::encode_entries(&active.index_tail[whole_pages..]),
        state: contents.state.encode(format),
        append_times: Some(contents.append_times.entries().to_vec()),
        clean_offset: contents.compaction.clean_offset,
        tombstones: contents.compaction.tombstones.clone(),
    };
    let mut builder = FlatBufferBuilder::new();
    let root = record.pack(&mut builder);
    builder.finish_minimal(root);
    builder.finished_data().to_vec()
}

pub(super) fn restore<S: Derived>(record: &[u8]) -> Result<Log<S>, String> {
    let mut record = verified::<LogCheckpoint>(record)?.unpack();
    if !plausible::checkpoint(&record) {
        return Err("a log's record holds impossible numbers".into());
    }
    let topic_id = Uuid::from_slice(&record.topic_id).map_err(|error| error.to_string())?;
    let key = TopicIdPartition {
        topic_id,
        partition: record.partition,
    };
    let last = record.segments.pop().expect("a plausible log has one");
    let active = Segment::active(
        last,
        &record.tail,
        index::decode_entries(&record.index_tail),
    );
    let segments = record
        .segments
        .into_iter()
        .map(Segment::stored)
        .chain([active])
        .map(Segment::shared)
        .collect();
    let state = S::decode(&record.state)?;
    let mut contents = Contents::restored(
        record.change,
        record.start_offset,
        segments,
        record.epochs,
        state,
    );
    if !plausible::layout(&contents) {
        return Err("a log's segments do not hold its offsets".into());
    }
    let times = (record.append_times).unwrap_or_else(|| times_of_format_1(&contents.segments));
    contents.append_times = AppendTimes::restore(times, contents.end_offset)
        .ok_or("a log's append times do not fit its offsets")?;
    contents.compaction = Progress {
        clean_offset: record.clean_offset,
        tombstones: record.tombstones,
    };
    Ok(Log::new(
        LogName {
            key,
            slot: record.slot,
            incarnation: record.incarnation,
        },
        contents,
    ))
}
