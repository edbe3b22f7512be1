//! Collects the invalid records of a produce request, to name them in its response (KIP-467).

use std::collections::VecDeque;

use ringlane_protocol::batch::RecordErrors;
use ringlane_protocol::messages::BatchIndexAndErrorMessage;

/// Later records are named without a message of their own. Clients then show the partition's.
const MAX_MESSAGES: usize = 1000;

/// The limits on listed records and messages hold for the whole request, however many batches it
/// has.
#[derive(Default)]
pub(super) struct RequestRecordErrors {
    /// Each list with its batch's position in the request, in order.
    by_batch: VecDeque<(usize, Vec<BatchIndexAndErrorMessage>)>,
    listed: usize,
    held_bytes: usize,
}

impl RequestRecordErrors {
    pub fn held_bytes(&self) -> usize {
        self.held_bytes
    }

    /// `position` is the index of the batch in the request.
    pub fn add(&mut self, position: usize, errors: &RecordErrors) {
        let room = RecordErrors::MAX_LISTED - self.listed;
        let mut entries = Vec::with_capacity(errors.listed.len().min(room));
        for (index, error) in errors.listed.iter().take(room) {
            let message = (self.listed < MAX_MESSAGES).then(|| error.message(*index));
            self.listed += 1;
            self.held_bytes +=
                size_of::<BatchIndexAndErrorMessage>() + message.as_ref().map_or(0, String::len);
            entries.push(BatchIndexAndErrorMessage {
                batch_index: *index,
                batch_index_error_message: message,
            });
        }
        // Schemas are checked after all else, so positions need not come in order.
        let place = self.by_batch.partition_point(|it| it.0 < position);
        self.by_batch.insert(place, (position, entries));
    }

    /// Must be called for each position in ascending order.
    pub fn take(&mut self, position: usize) -> Vec<BatchIndexAndErrorMessage> {
        let found = self.by_batch.pop_front_if(|(own, _)| *own == position);
        found.map(|(_, entries)| entries).unwrap_or_default()
    }
}
