//! What consumers are sent of the empty batches that compaction and repair leave in a log.
//!
//! An empty batch is of use to a consumer only at the end of a response, where it moves the
//! consumer past offsets that have no records. segmentio/kafka-go panics on two in a row, so all
//! others are left out. Followers do not read through here, and get every batch.

use bytes::Bytes;
use ringlane_protocol::Offset;
use ringlane_protocol::batch::{BatchBuilder, HEADER_BYTES, Producer};
use ringlane_protocol::messages::FetchRequest;
use ringlane_storage::Slice;

/// The newest version of Fetch that kafka-go's reader sends.
const KAFKA_GO_VERSION: i16 = 10;

/// kafka-go's reader asks for one partition, and gives the request and the partition the same
/// limit.
pub(super) fn may_be_from_kafka_go(request: &FetchRequest, version: i16) -> bool {
    let mut partitions = request.topics.iter().flat_map(|it| &it.partitions);
    version <= KAFKA_GO_VERSION
        && partitions
            .next()
            .is_some_and(|it| it.partition_max_bytes == request.max_bytes)
        && partitions.next().is_none()
}

/// Leaves out every empty batch but the slice's last. Copies only if there is one to leave out.
pub(super) fn remove_inner(slice: Slice) -> Slice {
    let is_kept = |next_offset, record_count| record_count > 0 || next_offset == slice.next_offset;
    if (slice.headers()).all(|header| is_kept(header.end_offset(), header.record_count)) {
        return slice;
    }
    let (mut kept, mut first_batch_bytes) = (Vec::with_capacity(slice.bytes), None);
    for batch in slice.batches() {
        if is_kept(batch.header.end_offset(), batch.header.record_count) {
            first_batch_bytes.get_or_insert(batch.header.size);
            kept.extend_from_slice(&batch.header.to_bytes());
            kept.extend_from_slice(&batch.body);
        }
    }
    Slice {
        bytes: kept.len(),
        first_batch_bytes: first_batch_bytes.expect("the last batch is kept"),
        parts: vec![kept.into()],
        ..slice
    }
}

/// The header of a batch without its records, to follow an empty batch that is alone in a response.
///
/// kafka-go goes back to offset 1 after a complete response without a record, and delivers the
/// partition again. After a response that is cut off, it stays where it is. No other client is
/// sent this: sarama would take it for a batch that is too large, and not move past the empty one.
pub(super) fn truncated_batch(base_offset: Offset) -> Bytes {
    let mut builder = BatchBuilder::default();
    builder.push(0, None, None, &[]);
    let mut header = builder.finish(Producer::NONE)[..HEADER_BYTES].to_vec();
    header[..size_of::<i64>()].copy_from_slice(&base_offset.0.to_be_bytes());
    header.into()
}
