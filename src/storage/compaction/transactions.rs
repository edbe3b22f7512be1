//! What transactions mean for the log cleaner: Kafka's `CleanedTransactionMetadata`. Aborted records are removed,
//! and replace no others. A marker is removed once nothing is left of its transaction.

use ringlane_protocol::ProducerId;
use ringlane_protocol::batch::BatchHeader;
use rustc_hash::FxHashSet;

use crate::compaction::{CleanerPass, CompactError};
use crate::log::producer_tracker::ProducerTracker;
use crate::read::aborted_txns::AbortedTxnIndex;

/// With more transactions than this open at one offset, the pass keeps all later markers.
const MOST_TRACKED: usize = 10_000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum BatchRetention {
    Keep,
    Discard,
    ByKey,
}

/// Follows the batches of a log in order.
#[derive(Clone, Default)]
pub(super) struct CleanedTransactions {
    aborts: Option<AbortedTxnIndex>,
    /// The producers with a batch that stays since their last marker. `None` if that is not known.
    kept_by: Option<FxHashSet<ProducerId>>,
}

impl CleanedTransactions {
    /// For a pass from the log start offset. No other pass can tell that nothing is left of a marker's transaction.
    pub fn dropping_markers() -> Self {
        Self {
            aborts: None,
            kept_by: Some(FxHashSet::default()),
        }
    }

    pub async fn retention<S: ProducerTracker>(
        &mut self,
        pass: &CleanerPass<'_, S>,
        header: &BatchHeader,
    ) -> Result<BatchRetention, CompactError> {
        if header.is_control() {
            let ends_nothing =
                (self.kept_by.as_mut()).is_some_and(|kept| !kept.remove(&header.producer_id()));
            // A marker stays until every replica has it: one that has the records and misses the marker would keep
            // the transaction open for ever.
            let is_spent = ends_nothing
                && header.base_offset() < pass.expires_below
                && !pass.log.producer_state().needs_batch(header);
            return Ok(if is_spent {
                BatchRetention::Discard
            } else {
                BatchRetention::Keep
            });
        } else if !header.is_transactional() || header.record_count == 0 {
            return Ok(BatchRetention::ByKey);
        }
        let offset = header.base_offset().max(pass.log.log_start_offset());
        let aborts = match self.aborts.take() {
            Some(aborts) if offset < aborts.until => aborts,
            _ => pass.store.aborted_txns_from(pass.log, offset).await?,
        };
        let retention = match aborts.of(header) {
            _ if header.end_offset() <= pass.log.log_start_offset() => BatchRetention::Discard,
            _ if offset >= aborts.until => return Err(CompactError::Undecided(offset)),
            Some(_) => BatchRetention::Discard,
            None => BatchRetention::ByKey,
        };
        self.aborts = Some(aborts);
        Ok(retention)
    }

    /// Call for each batch of which at least the header stays.
    pub fn note_kept(&mut self, header: &BatchHeader) {
        if header.is_transactional()
            && !header.is_control()
            && let Some(kept_by) = &mut self.kept_by
        {
            kept_by.insert(header.producer_id());
            if kept_by.len() > MOST_TRACKED {
                self.kept_by = None;
            }
        }
    }
}
