//! A follower's appends: batches as its leader stores them, which may have been compacted or trimmed
//! at other offsets than its own.

use std::rc::Rc;

use super::entry::Change;
use super::log::{Derived, Log};
use super::new_segment::{filler, is_filler};
use super::store::{RollRule, Store};
use ringlane_protocol::batch::{Batch, HEADER_BYTES};

impl<S: Derived> Store<S> {
    /// Gives an empty log what its leader derived from the batches before its start. It takes format 2.
    pub fn inherit(&self, log: &Rc<Log<S>>, state: &[u8]) -> Result<(), String> {
        if self.is_serving(log) && log.last_epoch().is_none() && log.state_mut().inherit(state)? {
            self.enqueue(
                log,
                self.take_number(),
                Change::Inherited(state.to_vec()),
                Vec::new(),
            );
        }
        Ok(())
    }

    /// Appends the next batch of a read of the leader's log, from this log's end. An error says why
    /// the batch does not fit, and nothing is changed. Callers check for room, as for [`Self::append`].
    ///
    /// Epochs and producers come out as the leader's only if the read asked for every batch.
    pub fn append_copy(
        &self,
        log: &Rc<Log<S>>,
        batch: &Batch,
        rule: RollRule,
        append_ms: Option<i64>,
    ) -> Result<(), String> {
        let (header, end_offset) = (&batch.header, log.end_offset());
        let (base_offset, epoch) = (header.base_offset, header.leader_epoch);
        let refuse = |problem: &str| {
            let last_epoch = log.last_epoch().unwrap_or(-1);
            Err(format!(
                "the batch at offset {base_offset} of epoch {epoch} cannot follow offset {end_offset} of epoch {last_epoch}: {problem}"
            ))
        };
        if !self.is_serving(log) {
            return refuse("the log is deleted or damaged");
        } else if header.size != HEADER_BYTES + batch.body.len() || !batch.checksum_matches() {
            return refuse("it fails its checksum");
        } else if base_offset < 0 || header.last_offset_delta < 0 || header.next_offset() < 0 {
            return refuse("its offsets are out of range");
        } else if header.next_offset() <= end_offset {
            return refuse("it has no later offset");
        } else if epoch < log.last_epoch().unwrap_or(i32::MIN) {
            return refuse("its epoch is older");
        }

        if log.contents.borrow().is_continued_by(header) {
            self.append(log, batch, rule, append_ms);
        } else if base_offset > end_offset {
            let Ok(delta) = i32::try_from(base_offset - end_offset - 1) else {
                return refuse("the gap is too wide");
            };
            // The gap's epochs are unknown. Ending the older one early can only make a replica
            // truncate too much, and fetch it again.
            self.append(log, &filler(end_offset, delta, epoch), rule, append_ms);
            self.append(log, batch, rule, append_ms);
        } else if is_filler(header) && log.last_epoch() == Some(epoch) {
            let delta = (header.last_offset() - end_offset) as i32;
            self.append(log, &filler(end_offset, delta, epoch), rule, append_ms);
        } else {
            return refuse("it overlaps other batches");
        }
        Ok(())
    }
}
