//! Where the latest reads of a log from disk ended, so that a sequential reader needs no index lookup.

use std::collections::VecDeque;

use ringlane_protocol::Offset;

use crate::log::index::IndexEntry;

/// This many readers can each go through a log in order without using its index.
const MAX_CURSORS: usize = 8;

/// Each cursor with the id of its segment, latest first.
#[derive(Default)]
pub(crate) struct ReadCursors(VecDeque<(u64, IndexEntry)>);

impl ReadCursors {
    pub fn take(&mut self, segment_id: u64, offset: Offset) -> Option<IndexEntry> {
        let index = self
            .0
            .iter()
            .position(|(id, at)| (*id, at.offset) == (segment_id, offset))?;
        self.0.remove(index).map(|(_, at)| at)
    }

    pub fn put(&mut self, segment_id: u64, at: IndexEntry) {
        self.0.truncate(MAX_CURSORS - 1);
        self.0.push_front((segment_id, at));
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }
}
