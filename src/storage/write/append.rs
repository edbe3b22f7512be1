//! A log's appends, and the rolling of its active segment.

use std::rc::Rc;

use ringlane_protocol::Timestamp;
use ringlane_protocol::batch::{Batch, Marker};
use ringlane_runtime::BLOCK;

use crate::clock::wall_time;
use crate::journal::entry::{Append, Change};
use crate::log::Log;
use crate::log::contents::BatchTime;
use crate::log::producer_tracker::ProducerTracker;
use crate::position::FilePosition;
use crate::store::Store;
use crate::write::retention::exceeds_time_span;

/// When a log rolls a new segment: Kafka's `segment.bytes` and `segment.ms`.
#[derive(Clone, Copy, Debug)]
pub struct RollConfig {
    pub segment_bytes: u64,
    pub segment_ms: i64,
}

impl<S: ProducerTracker> Store<S> {
    /// Appends a batch whose base offset is the log end offset. It is only buffered when this returns. Callers first
    /// check [`Self::has_room`] and [`Self::spare_bytes`].
    ///
    /// `append_time` is when the leader appended the batch, if that is known. Passing one requires format 2.
    pub fn append(
        &self,
        log: &Rc<Log<S>>,
        batch: &Batch,
        config: RollConfig,
        append_time: Option<Timestamp>,
    ) {
        let (header, now) = (&batch.header, append_time.unwrap_or_else(wall_time));
        let time = BatchTime {
            at: now,
            is_from_leader: append_time.is_some(),
        };
        assert!(log.contents().is_continued_by(header));
        let is_full = {
            let contents = log.contents();
            let active = contents.active().borrow();
            active.info.bytes + header.size as u64 > config.segment_bytes
                || now.saturating_since(active.info.first_append_time) > config.segment_ms
                || exceeds_time_span(&active.info, header, config.segment_ms)
                || !active.can_address(header)
        };
        if is_full {
            self.roll(log);
        }
        self.add_to_active(log, batch, time);
        if Marker::read(header, &batch.body).is_some_and(|marker| !marker.commits) {
            self.note_abort(log);
        }
    }

    fn add_to_active(&self, log: &Rc<Log<S>>, batch: &Batch, time: BatchTime) {
        let header = &batch.header;
        let contents = &mut *log.contents_mut();
        let segment = contents.active().clone();
        let start = segment.borrow().info.end_position();
        let allocated = |end, bytes| self.cache().add(log, &segment, end, bytes);
        segment
            .borrow_mut()
            .resident
            .push(&[&header.to_bytes(), &batch.body], allocated);
        contents.note_batch(header, &batch.body, time);
        contents.change = self.take_change_number();
        self.space().take_unwritten(header.size);

        let positions = start..start + header.size as u64;
        let append = Append {
            positions,
            written: FilePosition::ZERO,
            heads_bytes: 0,
            time,
        };
        let merged = contents
            .open_append
            .is_some_and(|index| self.commit_queue().merge(index, &append, contents));
        if !merged {
            let (queue, change) = (self.commit_queue(), Change::Append(append));
            contents.open_append = Some(queue.push(log, contents, change, vec![segment]));
        }
    }

    /// Sets `time` as the append time of the records that have none, and returns whether there were any. The leader
    /// must have appended them all by then. Requires format 2.
    pub fn set_unknown_append_times(&self, log: &Rc<Log<S>>, time: Timestamp) -> bool {
        let is_due = log.contents().append_times.has_unknown() && self.is_serving(log);
        if is_due {
            log.contents_mut()
                .append_times
                .set_unknown_append_times(time);
            self.enqueue(
                log,
                self.take_change_number(),
                Change::AppendTimesSet { time },
                Vec::new(),
            );
        }
        is_due
    }

    /// Rolls a new active segment, unless the current one is empty.
    pub(crate) fn roll(&self, log: &Rc<Log<S>>) {
        if log.contents().active().borrow().info.bytes > 0 {
            let number = self.take_change_number();
            let sealed = log.contents_mut().roll(number);
            self.cache().add(log, &sealed, FilePosition::MAX, BLOCK);
            self.space().take(BLOCK as u64);
            self.enqueue(log, number, Change::Roll, vec![sealed]);
            self.index_soon(log);
        }
    }
}
