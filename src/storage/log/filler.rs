//! Filler batches. A segment's offsets have no gap, so an empty batch covers each run of offsets whose records
//! compaction or a repair has removed.

use std::ops::Range;

use bytes::Bytes;
use ringlane_protocol::batch::{Batch, BatchHeader, NO_TIMESTAMP, Producer};
use ringlane_protocol::{LeaderEpoch, Offset};

use crate::log::Log;
use crate::log::producer_tracker::ProducerTracker;

/// An empty batch of no producer, which only takes up offsets.
pub fn filler(base_offset: Offset, last_offset_delta: i32, leader_epoch: LeaderEpoch) -> Batch {
    let header = BatchHeader {
        base_offset: base_offset.0,
        size: 0,
        leader_epoch: leader_epoch.0,
        crc: 0,
        attributes: 0,
        last_offset_delta,
        base_timestamp: NO_TIMESTAMP,
        max_timestamp: NO_TIMESTAMP,
        producer_id: Producer::NONE.id,
        producer_epoch: Producer::NONE.epoch,
        base_sequence: Producer::NONE.base_sequence,
        record_count: 0,
    };
    let body = Bytes::new();
    let mut filler = Batch { header, body };
    filler.seal();
    filler
}

pub(crate) fn is_filler(header: &BatchHeader) -> bool {
    header.record_count == 0 && !header.has_producer_id()
}

/// Fillers for a range of offsets: one for each leader epoch, because reads check a batch's epoch against the leader
/// epoch cache.
pub(crate) fn fillers<S: ProducerTracker>(
    log: &Log<S>,
    Range { mut start, end }: Range<Offset>,
) -> Vec<Batch> {
    let (epochs, mut batches) = (&log.contents().epochs, Vec::new());
    while start < end {
        let next_epoch = epochs.next_start_after(start);
        let until = next_epoch
            .unwrap_or(end)
            .min(end)
            .min(start + i64::from(i32::MAX));
        batches.push(filler(
            start,
            (until - start - 1) as i32,
            log.epoch_at(start).unwrap_or(LeaderEpoch::ZERO),
        ));
        start = until;
    }
    batches
}
