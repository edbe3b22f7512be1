//! Owns checkpoints: one file that describes every log of a store, so that replay can start late in the journal.
//!
//! Logs are captured one after another while appends go on. Each record names the last change that it includes, and
//! replay starts from before the first capture. A checkpoint never waits for the committer, which may itself be
//! waiting for the journal files that the checkpoint frees.

use std::cell::Cell;
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use flatbuffers::FlatBufferBuilder;
use ringlane_protocol::{Offset, TopicIdPartition};
use ringlane_runtime::{Disk, Gate, yield_if_due};
use ringlane_schema::storage::{JournalPositionT, LogCheckpoint, LogCheckpointT, ShardCheckpointT};
use ringlane_schema::{ClusterVersion, verified};
use uuid::Uuid;

use crate::compaction::checkpoint::{CleanerCheckpoint, TombstoneRange};
use crate::error::retry_transient;
use crate::log::append_times::{AppendTime, AppendTimes, times_of_format_1};
use crate::log::contents::Contents;
use crate::log::index::PAGE_ENTRIES;
use crate::log::leader_epoch_cache::LeaderEpochCache;
use crate::log::producer_tracker::ProducerTracker;
use crate::log::segment::{Segment, SharedSegment};
use crate::log::segment_info::SegmentInfo;
use crate::log::{Log, LogName, index};
use crate::record_file::RecordWriter;
use crate::recovery::validation;
use crate::store::Store;

/// This many logs are captured before their segments are written, which bounds the memory that a checkpoint takes.
const LOGS_AT_ONCE: usize = 64;
pub(crate) const NAME: &str = "checkpoint";

pub(crate) fn path(directory: &Path) -> PathBuf {
    directory.join(NAME)
}

/// Starts a checkpoint file. The records of logs follow.
pub(crate) async fn start<'a>(
    disk: &'a dyn Disk,
    path: &'a Path,
    replay_from: JournalPositionT,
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

pub(crate) struct Checkpointer {
    /// Held while a checkpoint is written.
    lock: Gate,
    latest_bytes: Cell<u64>,
}

impl Checkpointer {
    pub fn new(latest_bytes: u64) -> Self {
        Self {
            lock: Gate::default(),
            latest_bytes: Cell::new(latest_bytes),
        }
    }

    /// The size of the latest checkpoint, from which the space for the next is estimated.
    pub fn latest_bytes(&self) -> u64 {
        self.latest_bytes.get()
    }
}

impl<S: ProducerTracker> Store<S> {
    pub(crate) async fn checkpoint_forever(self: Rc<Self>) {
        loop {
            self.journal().until_checkpoint_is_due().await;
            retry_transient(async || self.checkpoint().await).await;
        }
    }

    pub(crate) async fn checkpoint(&self) -> io::Result<()> {
        let _only_one = self.checkpointer().lock.enter().await;
        let (replay_from, logs) = (self.journal().position(), self.logs());
        let path = path(self.directory());
        let mut writer = start(
            self.disk(),
            &path,
            replay_from.clone(),
            self.log_table().next_change(),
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
        self.checkpointer().latest_bytes.set(writer.finish().await?);
        self.journal().release_before(&replay_from);
        self.counters().record_checkpoint();
        Ok(())
    }
}

/// The log's checkpoint record, which is valid once the segments added to `dirty` have been written.
pub(crate) fn capture<S: ProducerTracker>(
    log: &Rc<Log<S>>,
    dirty: &mut Vec<(Rc<Log<S>>, SharedSegment)>,
) -> Vec<u8> {
    let contents = &mut *log.contents_mut();
    // No later append may merge into a queued one: a journal entry must lie wholly before or wholly after this
    // capture.
    contents.open_append = None;
    let unwritten = contents
        .segments()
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
        topic_id: log.name().key.topic_id.as_bytes().to_vec(),
        partition: log.name().key.partition,
        slot: log.name().slot,
        incarnation: log.name().incarnation,
        change: contents.change,
        start_offset: contents.log_start_offset().0,
        epochs: contents.epochs.to_stored(),
        segments: contents
            .segments()
            .iter()
            .map(|segment| segment.borrow().info.to_stored())
            .collect(),
        tail: active
            .resident
            .to_vec(active.info.end_position().block_floor()..active.info.end_position()),
        index_tail: index::encode_entries(&active.index_tail[whole_pages..]),
        producer_state: contents.producer_state.encode(format),
        append_times: Some(
            contents
                .append_times
                .entries()
                .iter()
                .map(AppendTime::to_stored)
                .collect(),
        ),
        first_dirty_offset: contents.compaction.first_dirty_offset().0,
        tombstones: contents
            .compaction
            .tombstones()
            .iter()
            .map(TombstoneRange::to_stored)
            .collect(),
    };
    let mut builder = FlatBufferBuilder::new();
    let root = record.pack(&mut builder);
    builder.finish_minimal(root);
    builder.finished_data().to_vec()
}

pub(crate) fn restore<S: ProducerTracker>(record: &[u8]) -> Result<Log<S>, String> {
    let mut record = verified::<LogCheckpoint>(record)?.unpack();
    if !validation::is_valid_checkpoint(&record) {
        return Err("a log's record holds impossible numbers".into());
    }
    let topic_id = Uuid::from_slice(&record.topic_id).map_err(|error| error.to_string())?;
    let key = TopicIdPartition {
        topic_id,
        partition: record.partition,
    };
    let last = record.segments.pop().expect("a valid log has one");
    let active = Segment::active(
        SegmentInfo::from_stored(&last),
        &record.tail,
        index::decode_entries(&record.index_tail),
    );
    let segments = record
        .segments
        .iter()
        .map(SegmentInfo::from_stored)
        .map(Segment::stored)
        .chain([active])
        .map(Segment::shared)
        .collect();
    let state = S::decode(&record.producer_state)?;
    let mut contents = Contents::restored(
        record.change,
        Offset(record.start_offset),
        segments,
        LeaderEpochCache::from_stored(record.epochs),
        state,
    );
    if !validation::is_valid_layout(&contents) {
        return Err("a log's segments do not hold its offsets".into());
    }
    let times = match record.append_times {
        Some(stored) => stored.iter().map(AppendTime::from_stored).collect(),
        None => times_of_format_1(contents.segments()),
    };
    contents.append_times = AppendTimes::restore(times, contents.log_end_offset())
        .ok_or("a log's append times do not fit its offsets")?;
    contents.compaction = CleanerCheckpoint::new(
        Offset(record.first_dirty_offset),
        record
            .tombstones
            .iter()
            .map(TombstoneRange::from_stored)
            .collect(),
    );
    Ok(Log::new(
        LogName {
            key,
            slot: record.slot,
            incarnation: record.incarnation,
        },
        contents,
    ))
}
