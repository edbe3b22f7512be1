//! The keys of a log's records as the log cleaner sees them: 128 bits of SipHash under a random secret, so nobody
//! can make two collide. By chance, a billion keys hold a collision less than once in 10²⁰ passes.

use std::hash::Hasher;
use std::ops::Range;

use ringlane_protocol::Offset;
use ringlane_protocol::batch::{BatchError, RecordOutline, RecordStream};
use ringlane_runtime::{random_id, yield_if_due};
use siphasher::sip128::{Hasher128, SipHasher13};

use crate::compaction::reader::Batches;
use crate::compaction::transactions::{BatchRetention, CleanedTransactions};
use crate::compaction::{CleanerPass, CompactError};
use crate::log::producer_tracker::ProducerTracker;

/// Four 32-bit words, because wider words would pad each entry of the offset map from 20 bytes to 24.
pub(super) type Digest = [u32; 4];

#[derive(Clone, Copy)]
pub(super) struct KeyHasher(SipHasher13);

impl KeyHasher {
    pub fn random() -> Self {
        Self(SipHasher13::new_with_key(random_id().as_bytes()))
    }

    /// Passes over the next record, and returns it with the digest of its key.
    pub async fn read(
        &self,
        records: &mut RecordStream,
    ) -> Result<(RecordOutline, Digest), BatchError> {
        let mut hasher = self.0;
        loop {
            let record = records.read_piece(|key| hasher.write(key))?;
            yield_if_due().await;
            if let Some(record) = record {
                let bits = hasher.finish128().as_u128();
                return Ok((record, [0, 32, 64, 96].map(|it| (bits >> it) as u32)));
            }
        }
    }
}

/// The records in a range that have a key, and are neither aborted nor markers.
pub(super) struct KeyedRecords<'a, S> {
    pass: &'a CleanerPass<'a, S>,
    /// Either end may lie within a batch.
    offsets: Range<Offset>,
    batches: Batches<'a, S>,
    transactions: CleanedTransactions,
    records: Option<RecordStream>,
    /// Something has been passed over that a pass may remove for another reason than its key.
    pub has_others: bool,
}

impl<'a, S: ProducerTracker> KeyedRecords<'a, S> {
    pub fn new(pass: &'a CleanerPass<'a, S>, offsets: Range<Offset>) -> Self {
        Self {
            pass,
            offsets: offsets.clone(),
            batches: Batches::new(pass, offsets),
            transactions: CleanedTransactions::default(),
            records: None,
            has_others: false,
        }
    }

    pub async fn next(&mut self) -> Result<Option<(RecordOutline, Digest)>, CompactError> {
        loop {
            while let Some(records) = self.records.as_mut().filter(|it| !it.is_finished()) {
                let (record, digest) = self.pass.hasher.read(records).await?;
                if record.has_key && self.offsets.contains(&record.offset) {
                    return Ok(Some((record, digest)));
                }
                self.has_others |= !record.has_key;
            }
            self.records = None;
            let Some(batch) = self.batches.next().await? else {
                return Ok(None);
            };
            let header = &batch.header;
            self.has_others |= header.is_transactional()
                || header.is_control()
                || (header.has_producer_id() && header.record_count == 0);
            let retention = self.transactions.retention(self.pass, header);
            if retention.await? == BatchRetention::ByKey {
                self.records = Some(batch.record_stream()?);
            }
        }
    }
}
