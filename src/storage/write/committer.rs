//! The committer: the task that makes queued changes durable. Whatever arrived during one journal commit goes out as
//! the next, so the disk's own latency is the batching window.
//!
//! A log's flushed offset moves, and its files are removed, only after the commit is durable. Test:
//! `a_thousand_power_cuts_lose_and_double_nothing`.

use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use futures::StreamExt;
use ringlane_protocol::batch::{BatchHeader, HEADER_BYTES};
use ringlane_runtime::{now, spawn, timeout};

use crate::error::{halt, is_transient};
use crate::journal::commit::Commit;
use crate::journal::entry::{Append, Change, Entry, head_bytes};
use crate::log::Log;
use crate::log::producer_tracker::ProducerTracker;
use crate::log::segment::{Segment, SharedSegment};
use crate::position::FilePosition;
use crate::store::Store;
use crate::write::commit_plan::Stage;
use crate::write::commit_queue::{ENTRY_BYTES, MAX_COMMIT_BYTES, Queued, Work};
use crate::write::removal::Removal;
use crate::write::write_behind::WRITE_DEPTH;

/// After this long without a change, the last commit is sealed.
const SEAL_AFTER: Duration = Duration::from_millis(100);

impl<S: ProducerTracker> Store<S> {
    pub(crate) async fn commit_forever(self: Rc<Self>) {
        let queue = self.commit_queue();
        let most_journaled = MAX_COMMIT_BYTES.min(self.journal().file_bytes() / 2);
        loop {
            self.journal().seal().await;
            if queue.is_clearing() || (queue.is_empty() && !queue.is_in_doubt()) {
                self.journal().mark_end().await;
                queue.on_end_marked();
            }
            queue.idle_until_work().await;
            while !queue.is_empty() {
                let Work { round, changes } = queue.take(most_journaled, self.limits().bulk_bytes);
                if !round.is_empty() {
                    spawn(self.clone().write_round(round));
                }
                if changes.is_empty() {
                    queue.until_round_ends_or_change_arrives().await;
                    continue;
                }
                self.commit(changes).await;
                if queue.is_clearing() {
                    break;
                }
                timeout(SEAL_AFTER, queue.until_work_or_close()).await;
            }
        }
    }

    async fn write_round(self: Rc<Self>, round: Vec<(Rc<Log<S>>, SharedSegment)>) {
        let write = async |(log, segment): &(Rc<Log<S>>, SharedSegment)| {
            match self.write_segment(log, segment).await {
                Err(error) if !is_transient(&error) => halt(&error),
                // What did not reach the segment goes through the journal.
                _ => (),
            }
        };
        futures::stream::iter(&round)
            .for_each_concurrent(WRITE_DEPTH, write)
            .await;
        self.commit_queue().on_round_ended();
    }

    async fn commit(&self, mut changes: Vec<Queued<S>>) {
        let started = changes
            .iter()
            .fold(now(), |started, queued| match queued.stage {
                Stage::Written(round_started) => started.min(round_started),
                _ => started,
            });
        let commit = encode(&mut changes);
        if changes
            .iter()
            .any(|queued| queued.appended_bytes() + queued.snapshot_bytes() > 0)
        {
            self.journal().until_room_beyond(&commit).await;
        }
        let bytes = self.journal().commit(commit).await;
        self.counters().record_commit(now() - started, bytes);
        changes.into_iter().for_each(|queued| self.complete(queued));
        self.commit_queue().on_committed();
        self.evict_written();
    }

    fn complete(
        &self,
        Queued {
            log,
            number,
            change,
            end_offset,
            mut segments,
            ..
        }: Queued<S>,
    ) {
        let moves_end = matches!(change, Change::Append(_) | Change::Truncate { .. });
        // After a later truncation these offsets name other records, which are not flushed yet. Test:
        // `power_cuts_around_truncations_leave_each_done_or_undone`.
        if moves_end && number >= log.last_truncation() {
            log.contents_mut().set_flushed_offset(end_offset);
            self.commit_queue().note_flushed(log.clone());
        }
        if let Change::Truncate {
            kept: Some(kept), ..
        } = &change
            && kept.id == segments[0].borrow().info.id
        {
            // The truncated segment's files now belong to the part that stays, so only its memory is freed.
            self.release(&segments.remove(0));
        }
        match change {
            Change::Create { .. }
            | Change::Compacted(_)
            | Change::AppendTimesSet { .. }
            | Change::ProducerSnapshot(_)
            | Change::Recopied { .. } => {}
            Change::Append(append) => {
                segments[0].borrow_mut().committed = append.positions.end;
                self.write_behind().consider_writing(&log, &segments[0]);
            }
            Change::Roll => self.write_behind().consider_writing(&log, &segments[0]),
            Change::AdvanceLogStart { .. }
            | Change::Truncate { .. }
            | Change::TruncateFully { .. }
            | Change::Replace(_)
            | Change::Delete => {
                self.remove(Removal {
                    log,
                    segments,
                    deletes_log: change == Change::Delete,
                });
            }
        }
    }
}

fn encode<S: ProducerTracker>(changes: &mut [Queued<S>]) -> Commit {
    let mut bytes = changes.len() * ENTRY_BYTES as usize;
    for queued in changes.iter_mut() {
        if let Change::Append(append) = &mut queued.change {
            let segment = queued.segments[0].borrow();
            append.written = segment.written.min(append.positions.end.block_floor());
            let heads = written_heads(&segment, append);
            append.heads_bytes = heads.map(|head| (head.end - head.start) as u32).sum();
            bytes += append.trailer_bytes();
        }
        bytes += queued.snapshot_bytes() as usize;
    }
    let mut commit = Commit::with_capacity(bytes);
    let mut fields = Vec::with_capacity(ENTRY_BYTES as usize);
    for Queued {
        log,
        number,
        change,
        segments,
        ..
    } in changes.iter()
    {
        fields.clear();
        Entry {
            incarnation: log.name().incarnation,
            number: *number,
            change: change.clone(),
        }
        .encode(&mut fields);
        commit.push(&fields);
        if let Change::Append(append) = change {
            let segment = segments[0].borrow();
            for range in written_heads(&segment, append).chain([append.carried()]) {
                segment
                    .resident
                    .slices(range)
                    .for_each(|slice| commit.push(slice));
            }
        }
    }
    commit
}

/// The positions of the heads of those batches of the append that start in the segment's file.
fn written_heads<'a>(
    segment: &'a Segment,
    append: &Append,
) -> impl Iterator<Item = Range<FilePosition>> + use<'a> {
    let batches = &segment.resident.batches;
    let before = |position: FilePosition| {
        batches.partition_point(|batch| FilePosition::from(batch.position) < position)
    };
    let start = append.positions.start;
    let range = if append.written > start {
        before(start)..before(append.written)
    } else {
        0..0
    };
    batches.range(range).map(|batch| {
        let start = FilePosition::from(batch.position);
        let header = segment.resident.to_vec(start..start + HEADER_BYTES as u64);
        let header = BatchHeader::parse(&header).expect("a segment holds checked batches");
        start..start + head_bytes(&header) as u64
    })
}
