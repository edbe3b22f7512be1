//! The scrubber's progress, and its stored form.

use ringlane_protocol::{Offset, Timestamp};
use ringlane_schema::{storage as stored, to_bytes, verified};

/// An offset of a log at which the scrubber has found damage.
pub(super) struct ScrubFinding {
    pub incarnation: u64,
    pub offset: Offset,
}

pub(super) struct ScrubState {
    pub started: Timestamp,
    /// When a pass last finished.
    pub finished: Timestamp,
    pub is_under_way: bool,
    /// The log that is being scrubbed. Logs are taken in the order of their incarnations.
    pub incarnation: u64,
    pub offset: Offset,
    /// Damage that may still await repair.
    pub findings: Vec<ScrubFinding>,
}

impl ScrubState {
    pub fn new_pass(started: Timestamp, finished: Timestamp, findings: Vec<ScrubFinding>) -> Self {
        Self {
            started,
            finished,
            is_under_way: true,
            incarnation: 0,
            offset: Offset::ZERO,
            findings,
        }
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let stored = verified::<stored::ScrubProgress>(bytes).ok()?.unpack();
        let finding = |it: stored::ScrubFindingT| ScrubFinding {
            incarnation: it.incarnation,
            offset: Offset(it.offset),
        };
        Some(Self {
            started: Timestamp(stored.started_ms),
            finished: Timestamp(stored.finished_ms),
            is_under_way: stored.is_under_way,
            incarnation: stored.incarnation,
            offset: Offset(stored.offset),
            findings: stored.findings.into_iter().flatten().map(finding).collect(),
        })
    }

    pub fn encode(&self) -> Vec<u8> {
        let finding = |it: &ScrubFinding| stored::ScrubFindingT {
            incarnation: it.incarnation,
            offset: it.offset.0,
        };
        let stored = stored::ScrubProgressT {
            started_ms: self.started.0,
            finished_ms: self.finished.0,
            is_under_way: self.is_under_way,
            incarnation: self.incarnation,
            offset: self.offset.0,
            findings: Some(self.findings.iter().map(finding).collect()),
        };
        to_bytes(|builder| stored.pack(builder))
    }
}
