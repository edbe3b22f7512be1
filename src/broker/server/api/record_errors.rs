//! Names the refused records of a produce request's batches in its response (KIP-467).

use std::collections::VecDeque;

use ringlane_protocol::batch::RecordErrors;
use ringlane_protocol::messages::BatchIndexAndErrorMessage;

/// Later records are named without a message of their own. Clients then show the partition's.
const MAX_MESSAGES: usize = 1000;

/// Its limits hold for a whole request, however many batches that has.
#[derive(Default)]
pub(super) struct RefusedRecords {
    /// With the place of their batch in the request, in order.
    by_batch: VecDeque<(usize, Vec<BatchIndexAndErrorMessage>)>,
    listed: usize,
    pub held_bytes: usize,
}

impl RefusedRecords {
    pub fn note(&mut self, place: usize, errors: &RecordErrors) {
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
        self.by_batch.push_back((place, entries));
    }

    /// Call for each place in turn.
    pub fn take(&mut self, place: usize) -> Vec<BatchIndexAndErrorMessage> {
        let found = self.by_batch.pop_front_if(|(own, _)| *own == place);
        found.map(|(_, entries)| entries).unwrap_or_default()
    }
}
