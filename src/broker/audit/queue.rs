//! A node's logins and denials, on their way to the audit topic. Any thread adds to it, and never waits.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard};

use ringlane_metadata::Image;
use ringlane_protocol::NodeId;
use ringlane_runtime::{Inbox, Sender, inbox};

use super::Event;
use super::tally::Tally;
use crate::controller::ControllerLink;

/// While it holds this much, events are only counted.
const MAX_BYTES: usize = 2 << 20;

#[derive(Default)]
struct State {
    records: VecDeque<String>,
    bytes: usize,
    tally: Tally,
}

pub struct AuditQueue {
    state: Mutex<State>,
    /// For its clock.
    controller: ControllerLink,
    /// A message for each time that it ceases to be empty.
    arrivals: (Sender<()>, Inbox<()>),
}

impl AuditQueue {
    pub fn new(controller: ControllerLink) -> Self {
        Self {
            state: Mutex::default(),
            controller,
            arrivals: inbox(),
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no panic happens under this lock")
    }

    /// Does nothing unless the audit log is on.
    pub fn record(&self, image: &Image, event: impl FnOnce() -> Event) {
        if image.settings.audit_log_enable
            && let event = event()
            && self.admit(&event)
        {
            self.push(&event, image.node_id, image.brokers.len());
        }
    }

    /// Whether the event is to be listed. If not, it has been counted.
    pub(super) fn admit(&self, event: &Event) -> bool {
        let state = &mut *self.lock();
        state.tally.admit(event, state.bytes < MAX_BYTES)
    }

    fn push(&self, event: &Event, node: NodeId, node_count: usize) {
        let record = event.to_json(node, self.controller.clock().time(node_count).ms);
        let state = &mut *self.lock();
        if state.records.is_empty() {
            self.arrivals.0.send(());
        }
        state.bytes += record.len();
        state.records.push_back(record);
    }

    /// Queues the window's counts, and begins another. A full queue makes the window last longer.
    pub(super) fn end_window(&self, image: &Image) {
        if self.held_bytes() < MAX_BYTES {
            let tally = std::mem::take(&mut self.lock().tally);
            (tally.into_counts()).for_each(|it| self.push(&it, image.node_id, image.brokers.len()));
        }
    }

    pub fn held_bytes(&self) -> usize {
        self.lock().bytes
    }

    pub(super) async fn until_not_empty(&self) {
        while self.held_bytes() == 0 {
            self.arrivals.1.next().await;
        }
        while self.arrivals.1.try_next().is_some() {}
    }

    /// The oldest records, up to about `max_bytes`. They stay until they are [removed](Self::remove).
    pub(super) fn oldest(&self, max_bytes: usize) -> Vec<String> {
        let mut bytes = 0;
        let fits = |record: &&String| {
            bytes += record.len();
            bytes - record.len() < max_bytes
        };
        self.lock()
            .records
            .iter()
            .take_while(fits)
            .cloned()
            .collect()
    }

    pub(super) fn remove(&self, count: usize) {
        let state = &mut *self.lock();
        state.bytes -= state
            .records
            .drain(..count)
            .map(|it| it.len())
            .sum::<usize>();
    }
}
