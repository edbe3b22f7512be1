//! The windows that a store's readers have used last, so that small fetches in a row share one lookup.

use std::cell::RefCell;
use std::collections::VecDeque;

use ringlane_protocol::Offset;

use crate::log::Log;
use crate::log::producer_tracker::ProducerTracker;
use crate::read::aborted_txns::{AbortedTxn, AbortedTxnIndex};
use crate::txn_index::Window;

/// A reader beyond these pays a few blocks for each fetch.
const MOST_WINDOWS: usize = 64;
const MOST_BYTES: usize = 3 << 19;

/// Each window with its log's incarnation, most recently used first.
#[derive(Default)]
pub(super) struct WindowCache(RefCell<VecDeque<(u64, Window)>>);

impl WindowCache {
    pub fn get<S: ProducerTracker>(&self, log: &Log<S>, offset: Offset) -> Option<AbortedTxnIndex> {
        let windows = &mut *self.0.borrow_mut();
        let name = (log.name().incarnation, log.generation());
        let index = windows.iter().position(|(incarnation, window)| {
            (*incarnation, window.generation) == name
                && (window.from..window.aborts.until).contains(&offset)
        })?;
        let used = windows.remove(index)?;
        windows.push_front(used);
        Some(windows[0].1.aborts.clone())
    }

    /// The latest window stays even if it takes more than `most_bytes`.
    pub fn put<S: ProducerTracker>(&self, log: &Log<S>, window: Window, most_bytes: usize) {
        let windows = &mut *self.0.borrow_mut();
        let mut count = window.aborts.txns().len();
        windows.truncate(MOST_WINDOWS - 1);
        windows.retain(|(_, older)| {
            count += older.aborts.txns().len();
            count * size_of::<AbortedTxn>() <= most_bytes.min(MOST_BYTES)
        });
        windows.push_front((log.name().incarnation, window));
    }

    pub fn clear(&self) {
        self.0.borrow_mut().clear();
    }
}
