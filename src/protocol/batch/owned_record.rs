//! Records taken out of their batches, and put together again in new ones.

use bytes::Bytes;

use super::header::write_checksum;
use super::{BatchHeader, HEADER_BYTES, Producer, Record};
use crate::varint;

/// A record copied out of its batch, with everything that a consumer can observe of it.
pub struct OwnedRecord {
    offset: i64,
    timestamp: i64,
    leader_epoch: i32,
    has_log_append_time: bool,
    /// The key, the value and the headers, as they are encoded.
    content: Box<[u8]>,
}

impl OwnedRecord {
    pub fn new(record: &Record, batch: &BatchHeader) -> Self {
        // Skips the length, the attributes, and the timestamp and offset deltas.
        let mut content = record.raw;
        for is_varint in [true, false, true, true] {
            while content
                .split_off_first()
                .is_some_and(|byte| is_varint && *byte >= 0x80)
            {}
        }
        Self {
            offset: record.offset,
            timestamp: record.timestamp,
            leader_epoch: batch.leader_epoch,
            has_log_append_time: batch.has_log_append_time(),
            content: content.into(),
        }
    }

    /// The most bytes that this record adds to what [`build_batches`] returns.
    pub fn max_encoded_bytes(&self) -> usize {
        const FRAMING_BYTES: usize = 5 + 1 + 10 + 5;
        HEADER_BYTES + FRAMING_BYTES + self.content.len()
    }

    fn can_share_batch_with(&self, other: &Self) -> bool {
        (self.leader_epoch, self.has_log_append_time)
            == (other.leader_epoch, other.has_log_append_time)
            && (!self.has_log_append_time || self.timestamp == other.timestamp)
            && other.offset - self.offset <= i32::MAX.into()
    }
}

/// Builds uncompressed batches from records in offset order, with gaps as if compaction had made them.
pub fn build_batches(mut records: &[&OwnedRecord]) -> Bytes {
    let mut out = Vec::with_capacity(records.iter().map(|it| it.max_encoded_bytes()).sum());
    while let Some(first) = records.first() {
        let batch;
        (batch, records) = records.split_at(
            records
                .iter()
                .take_while(|it| first.can_share_batch_with(it))
                .count(),
        );
        let start = out.len();
        out.resize(start + HEADER_BYTES, 0);
        for record in batch {
            let deltas = [
                record.timestamp.wrapping_sub(first.timestamp),
                record.offset - first.offset,
            ]
            .map(varint::zigzag);
            let length =
                1 + deltas.map(varint::encoded_len).iter().sum::<usize>() + record.content.len();
            varint::write(&mut out, varint::zigzag(length as i64));
            out.push(0);
            deltas
                .into_iter()
                .for_each(|delta| varint::write(&mut out, delta));
            out.extend_from_slice(&record.content);
        }
        let header = BatchHeader {
            base_offset: first.offset,
            size: out.len() - start,
            leader_epoch: first.leader_epoch,
            crc: 0,
            attributes: BatchHeader::LOG_APPEND_TIME * i16::from(first.has_log_append_time),
            last_offset_delta: (batch[batch.len() - 1].offset - first.offset) as i32,
            base_timestamp: first.timestamp,
            max_timestamp: batch.iter().map(|it| it.timestamp).fold(i64::MIN, i64::max),
            producer_id: Producer::NONE.id,
            producer_epoch: Producer::NONE.epoch,
            base_sequence: Producer::NONE.base_sequence,
            record_count: batch.len() as i32,
        };
        out[start..start + HEADER_BYTES].copy_from_slice(&header.to_bytes());
        write_checksum(&mut out[start..]);
    }
    // A response is charged for its length, and holds the whole buffer.
    out.shrink_to_fit();
    out.into()
}

#[cfg(test)]
mod tests {
    use super::super::{Batch, BatchBuilder, Compression, Header, batches};
    use super::*;

    /// What a consumer sees of each record, and the record itself.
    fn open(batch: &Batch) -> Vec<(String, OwnedRecord)> {
        let (mut reader, mut all) = (batch.records().unwrap(), Vec::new());
        while let Some(record) = reader.next_record().unwrap() {
            let of_batch = (
                batch.header.leader_epoch,
                batch.header.has_log_append_time(),
            );
            let seen = format!("{:?}", (Record { raw: &[], ..record }, of_batch));
            all.push((seen, OwnedRecord::new(&record, &batch.header)));
        }
        all
    }

    #[test]
    fn gathered_records_read_as_they_did_in_their_own_batches() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut chosen, mut base_offset) = (Vec::new(), 0);
        for number in 0..200 {
            let mut builder = BatchBuilder::new(Compression::Lz4);
            for _ in 0..random.usize(1..100) {
                let value = vec![0x80; random.usize(..200)];
                let (key, headers) = (
                    random.bool().then_some(&value[..]),
                    [Header {
                        key: b"h",
                        value: None,
                    }],
                );
                builder.push(
                    random.i64(..) >> random.u32(..64),
                    key,
                    Some(&value),
                    &headers[..random.usize(..2)],
                );
            }
            let mut batch = Batch::parse(&builder.finish(Producer::NONE)).unwrap();
            (batch.header.base_offset, batch.header.leader_epoch) = (base_offset, number / 50);
            batch.header.attributes |= BatchHeader::LOG_APPEND_TIME * i16::from(number % 10 < 2);
            base_offset += 100 + random.i64(0..1 << 30);
            chosen.extend(open(&batch).into_iter().filter(|_| random.u8(..8) == 0));
        }
        let (expected, records): (Vec<_>, Vec<_>) =
            chosen.iter().map(|(seen, it)| (seen.clone(), it)).unzip();
        let gathered: Vec<_> = batches(&build_batches(&records))
            .map(Result::unwrap)
            .collect();
        assert!(gathered.iter().all(Batch::checksum_matches));
        assert!(
            gathered
                .iter()
                .flat_map(open)
                .map(|(seen, _)| seen)
                .eq(expected)
        );
    }
}
