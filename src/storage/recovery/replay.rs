//! Applies journal entries to the logs of a checkpoint. An entry that the checkpoint already includes is skipped,
//! and one that does not fit its log is reported as damage.

use std::rc::Rc;

use ringlane_protocol::batch::{BatchHeader, HEADER_BYTES};
use rustc_hash::FxHashMap;

use crate::journal::entry::{Append, Change, Entry, head_bytes};
use crate::log::contents::Contents;
use crate::log::producer_tracker::ProducerTracker;
use crate::log::segment::Segment;
use crate::log::{Log, LogName};
use crate::recovery::validation;
use crate::store::log_table::LogTable;

pub(super) struct Replay<S> {
    logs: FxHashMap<u64, Rc<Log<S>>>,
    next_change: u64,
    /// A log created before this change is in the checkpoint, unless it had been deleted.
    checkpointed_before: u64,
}

impl<S: ProducerTracker> Replay<S> {
    /// `next_change` is the checkpoint's.
    pub fn new(next_change: u64) -> Self {
        Self {
            logs: FxHashMap::default(),
            next_change,
            checkpointed_before: next_change,
        }
    }

    pub fn add_checkpointed(&mut self, log: Log<S>) {
        self.next_change = self.next_change.max(log.contents().change + 1);
        self.logs.insert(log.name().incarnation, Rc::new(log));
    }

    pub fn finish(self) -> LogTable<S> {
        LogTable::new(self.logs, self.next_change)
    }

    pub fn apply_commit(&mut self, mut payload: &[u8]) -> Result<(), String> {
        while !payload.is_empty() {
            let (entry, trailer) = Entry::take(&mut payload)?;
            self.apply(entry, trailer)?;
        }
        Ok(())
    }

    fn apply(
        &mut self,
        Entry {
            incarnation,
            number,
            change,
        }: Entry,
        trailer: &[u8],
    ) -> Result<(), String> {
        self.next_change = self.next_change.max(number + 1);
        let Some(log) = self.logs.get(&incarnation).cloned() else {
            // Any other change is to a log that was deleted before the checkpoint.
            if let Change::Create { key, slot } = change
                && number >= self.checkpointed_before
            {
                let log = Log::new(
                    LogName {
                        key,
                        slot,
                        incarnation,
                    },
                    Contents::new(number),
                );
                self.logs.insert(incarnation, Rc::new(log));
            }
            return Ok(());
        };
        let contents = &mut *log.contents_mut();
        if number <= contents.change {
            return Ok(());
        }
        contents.change = number;
        match change {
            Change::Create { .. } => return Err("a log is created twice".into()),
            Change::Append(append) => {
                replay_append(contents, &append, trailer).ok_or("an append does not fit its log")?
            }
            Change::Roll => drop(contents.roll(number)),
            Change::AdvanceLogStart { start_offset } => {
                if !(contents.log_start_offset()..=contents.log_end_offset())
                    .contains(&start_offset)
                {
                    return Err("a log start offset does not fit its log".into());
                }
                contents.advance_log_start_offset(start_offset);
            }
            Change::Truncate { end_offset, kept } => {
                contents.truncate(number, end_offset, kept);
                if !validation::is_valid_layout(contents) {
                    return Err("a truncation does not fit its log".into());
                }
            }
            Change::TruncateFully { start_offset } => {
                drop(contents.truncate_fully(number, start_offset))
            }
            Change::Replace(info) => {
                contents
                    .replace(Segment::stored(info).shared())
                    .ok_or("a compacted segment does not fit its log")?;
            }
            Change::Compacted(pass) => contents.compaction.note(&pass),
            Change::ProducerSnapshot(bytes) => {
                contents.producer_state.load_producer_snapshot(&bytes)?;
            }
            Change::AppendTimesSet { time } => contents.append_times.set_unknown_append_times(time),
            Change::Recopied { end_offset } => contents.note_recopied(end_offset),
            Change::Delete => drop(self.logs.remove(&incarnation)),
        }
        Ok(())
    }
}

fn replay_append<S: ProducerTracker>(
    contents: &mut Contents<S>,
    append: &Append,
    trailer: &[u8],
) -> Option<()> {
    let (mut heads, carried) = trailer.split_at(append.heads_bytes as usize);
    let mut position = contents.active().borrow().info.end_position();
    (position == append.positions.start).then_some(())?;
    {
        let mut segment = contents.active().borrow_mut();
        if append.written > segment.written {
            segment.written = append.written;
            segment.resident.evict_before(append.written);
        }
        segment.resident.push(&[carried], |_, _| ());
        segment.committed = append.positions.end;
    }
    while position < append.positions.end {
        let is_written = position < append.written;
        let bytes = match is_written {
            true => heads,
            false => carried.get((position - append.carried().start) as usize..)?,
        };
        let header = BatchHeader::parse(bytes).ok().filter(|header| {
            contents.is_continued_by(header)
                && header.last_offset_delta >= 0
                && validation::is_valid_offset(header.base_offset())
                && validation::is_valid_offset(header.end_offset())
        })?;
        let (head, rest) = bytes.split_at_checked(head_bytes(&header))?;
        if is_written {
            heads = rest;
        }
        contents.note_batch(&header, &head[HEADER_BYTES..], append.time);
        position += header.size as u64;
    }
    contents.set_flushed_offset(contents.log_end_offset());
    (position == append.positions.end).then_some(())
}
