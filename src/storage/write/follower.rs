//! A follower's appends. They take batches as the leader stores them, and the leader may have compacted its log, or
//! advanced its log start offset, differently from the follower.

use std::rc::Rc;

use ringlane_protocol::batch::{Batch, HEADER_BYTES};
use ringlane_protocol::{LeaderEpoch, Offset, Timestamp};

use crate::journal::entry::Change;
use crate::log::Log;
use crate::log::filler::{filler, is_filler};
use crate::log::producer_tracker::ProducerTracker;
use crate::store::Store;
use crate::write::append::RollConfig;

impl<S: ProducerTracker> Store<S> {
    /// Gives an empty log the leader's producer snapshot for the batches before the log start offset. Requires
    /// format 2.
    pub fn load_producer_snapshot(&self, log: &Rc<Log<S>>, state: &[u8]) -> Result<(), String> {
        if self.is_serving(log)
            && log.latest_epoch().is_none()
            && log.producer_state_mut().load_producer_snapshot(state)?
        {
            self.enqueue(
                log,
                self.take_change_number(),
                Change::ProducerSnapshot(state.to_vec()),
                Vec::new(),
            );
        }
        Ok(())
    }

    /// Appends the next batch that was fetched from the leader at this log's end offset. An error says why the batch
    /// does not fit, and nothing is changed. Callers check for room, as for [`Self::append`].
    ///
    /// The leader epoch cache and the producer state match the leader's only if the fetch included empty batches.
    pub fn append_as_follower(
        &self,
        log: &Rc<Log<S>>,
        batch: &Batch,
        config: RollConfig,
        append_time: Option<Timestamp>,
    ) -> Result<(), String> {
        let (header, end_offset) = (&batch.header, log.log_end_offset());
        let (base_offset, epoch) = (header.base_offset(), header.leader_epoch());
        let refuse = |problem: &str| {
            let latest_epoch = LeaderEpoch::to_raw(log.latest_epoch());
            Err(format!(
                "the batch at offset {base_offset} of epoch {epoch} cannot follow offset {end_offset} of epoch {latest_epoch}: {problem}"
            ))
        };
        if !self.is_serving(log) {
            return refuse("the log is deleted or damaged");
        } else if header.size != HEADER_BYTES + batch.body.len() || !batch.checksum_matches() {
            return refuse("it fails its checksum");
        } else if base_offset < Offset::ZERO
            || header.last_offset_delta < 0
            || header.end_offset() < Offset::ZERO
        {
            return refuse("its offsets are out of range");
        } else if header.end_offset() <= end_offset {
            return refuse("it has no later offset");
        } else if Some(epoch) < log.latest_epoch() {
            return refuse("its epoch is older");
        }

        if log.contents().is_continued_by(header) {
            self.append(log, batch, config, append_time);
        } else if base_offset > end_offset {
            let Ok(delta) = i32::try_from(base_offset - end_offset - 1) else {
                return refuse("the gap is too wide");
            };
            // The leader epochs within the gap are unknown, so the gap gets the later epoch. Ending the older epoch
            // early can only make a replica truncate too much, and fetch it again.
            self.append(log, &filler(end_offset, delta, epoch), config, append_time);
            self.append(log, batch, config, append_time);
        } else if is_filler(header) && log.latest_epoch() == Some(epoch) {
            let delta = (header.last_record_offset() - end_offset) as i32;
            self.append(log, &filler(end_offset, delta, epoch), config, append_time);
        } else {
            return refuse("it overlaps other batches");
        }
        Ok(())
    }
}
