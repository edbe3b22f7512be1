//! The stored state of a share partition: its next offset, and the unsettled records before that.
//!
//! A snapshot is written whole with each round of acknowledgements, so it is packed as varints:
//!
//! ```text
//! format | dead | next offset | for each run: gap, length, delivery count and archive reason, change of due time
//! ```

use bytes::Bytes;
use ringlane_protocol::{Offset, Timestamp, varint};

const FORMAT: u64 = 0;

/// Why a record is archived without having been accepted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ArchiveReason {
    Rejected = 1,
    DeliveryLimit = 2,
}

/// An unsettled record's delivery history. The default is for a record that was never delivered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DeliveryState {
    /// Deliveries that have ended. One that a broker's crash interrupts is not counted.
    pub delivery_count: i16,
    /// When the record may be redelivered, or zero.
    pub due_ms: Timestamp,
    pub archive_reason: Option<ArchiveReason>,
}

/// Consecutive unsettled records with the same delivery state. `end` is exclusive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    pub start: Offset,
    pub end: Offset,
    pub delivery: DeliveryState,
}

/// A record before `next_offset` is settled unless it is in a run. Later records have no delivery history.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ShareSnapshot {
    pub(super) next_offset: Offset,
    /// In order, and none is empty.
    pub(super) runs: Vec<Run>,
    pub(super) dead: i64,
}

impl ShareSnapshot {
    pub fn starting_at(next_offset: Offset) -> Self {
        Self {
            next_offset,
            ..Self::default()
        }
    }

    pub fn start_offset(&self) -> Offset {
        self.runs.first().map_or(self.next_offset, |run| run.start)
    }

    /// Adds a run after the others.
    pub(super) fn push(&mut self, run: Run) {
        match self.runs.last_mut() {
            Some(last) if last.end == run.start && last.delivery == run.delivery => {
                last.end = run.end
            }
            _ => self.runs.push(run),
        }
    }

    /// Forgets the offsets from `end` on, because the log was truncated and new records will reuse them.
    pub fn truncate(&mut self, end: Offset) {
        self.next_offset = self.next_offset.min(end);
        self.runs.retain_mut(|run| {
            run.end = run.end.min(end);
            run.start < run.end
        });
    }

    pub fn encode(&self) -> Bytes {
        let mut out = Vec::with_capacity(16 + 4 * self.runs.len());
        let mut put = |number| varint::write(&mut out, number);
        put(FORMAT);
        put(self.dead as u64);
        put(self.next_offset.0 as u64);
        let (mut offset, mut due_ms) = (Offset::ZERO, 0);
        for Run {
            start,
            end,
            delivery,
        } in &self.runs
        {
            put((*start - offset) as u64);
            put((*end - *start) as u64);
            put((delivery.delivery_count as u64) << 2
                | delivery
                    .archive_reason
                    .map_or(0, |archive_reason| archive_reason as u64));
            // Only a record that has been delivered can be due.
            if delivery.delivery_count > 0 {
                put(varint::zigzag(delivery.due_ms.0.wrapping_sub(due_ms)));
                due_ms = delivery.due_ms.0;
            }
            offset = *end;
        }
        out.into()
    }

    /// `None` if the bytes are malformed, or of a newer format.
    pub fn decode(mut bytes: &[u8]) -> Option<Self> {
        let take = |bytes: &mut &[u8]| varint::read::<64>(|| bytes.split_off_first().copied());
        let count = |bytes: &mut &[u8]| i64::try_from(take(bytes)?).ok();
        let bytes = &mut bytes;
        take(bytes).filter(|format| *format == FORMAT)?;
        let (dead, next_offset) = (count(bytes)?, count(bytes)?);
        let (mut runs, mut end, mut due_ms) = (Vec::new(), 0i64, 0i64);
        while !bytes.is_empty() {
            let start = end.checked_add(count(bytes)?)?;
            end = start.checked_add(count(bytes).filter(|length| *length > 0)?)?;
            let packed = take(bytes)?;
            let mut delivery = DeliveryState {
                delivery_count: i16::try_from(packed >> 2).ok()?,
                due_ms: Timestamp::ZERO,
                archive_reason: *[
                    None,
                    Some(ArchiveReason::Rejected),
                    Some(ArchiveReason::DeliveryLimit),
                ]
                .get(packed as usize & 3)?,
            };
            if delivery.delivery_count > 0 {
                due_ms = due_ms.wrapping_add(varint::unzigzag(take(bytes)?));
                delivery.due_ms = Timestamp(due_ms);
            }
            runs.push(Run {
                start: Offset(start),
                end: Offset(end),
                delivery,
            });
        }
        (end <= next_offset).then_some(Self {
            next_offset: Offset(next_offset),
            runs,
            dead,
        })
    }
}
