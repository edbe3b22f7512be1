//! Acquiring a share partition's records, acknowledging them, and the expiry of acquisition locks (KIP-932).

use std::sync::Arc;

use ringlane_common::config::GroupSettings;
use ringlane_protocol::messages::{AcknowledgementBatch, AcquiredRecords};
use ringlane_protocol::{Offset, Timestamp};

use super::{ArchiveReason, RecordState, SharePartition, backoff_ms};

const GAP: i8 = 0;
const ACCEPT: i8 = 1;
// Type 2 is RELEASE.
const REJECT: i8 = 3;
const RENEW: i8 = 4;

/// With many keys, a fetch gets at least this much processing time's worth of records.
const MIN_WORK_PER_FETCH_US: i64 = 50_000;
/// However fast records are processed, that minimum leaves keys for this many members.
const MIN_CONCURRENT_MEMBERS: usize = 4;

/// Identifies an acquisition lock. Ids sort by expiry time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct LockId {
    pub expires_ms: Timestamp,
    number: u32,
}

/// An acquisition lock on the records that a member acquired, or renewed, together.
pub(super) struct Lock {
    member: Arc<str>,
    taken_ms: Timestamp,
    /// Includes records that have been acknowledged since.
    offsets: Vec<Offset>,
    remaining: usize,
}

/// Validates the form of acknowledgement batches. The error is the message for an INVALID_REQUEST.
pub fn check_acknowledgements(
    batches: &[AcknowledgementBatch],
    may_renew: bool,
) -> Result<(), &'static str> {
    let mut previous = -1;
    for batch in batches {
        let types = &batch.acknowledge_types;
        if batch.first_offset <= previous || batch.last_offset < batch.first_offset {
            return Err("Acknowledged offsets must ascend from 0, and none may be repeated.");
        }
        if types.len() != 1 && types.len() as i64 - 1 != batch.last_offset - batch.first_offset {
            return Err("A range needs one acknowledge type, or one for each of its offsets.");
        }
        if types.iter().any(|kind| !(GAP..=RENEW).contains(kind)) {
            return Err("An acknowledge type is unknown.");
        }
        if !may_renew && types.contains(&RENEW) {
            return Err("A request that renews must say so with is_renew_ack.");
        }
        previous = batch.last_offset;
    }
    Ok(())
}

impl SharePartition {
    pub fn free_locks(&self, settings: &GroupSettings) -> usize {
        (settings.share_partition_max_record_locks as usize).saturating_sub(self.locked)
    }

    /// How many available records to give the first of `members` waiting members, so that keys spread among
    /// them.
    pub fn fair_share(&self, members: usize) -> usize {
        let worthwhile = (MIN_WORK_PER_FETCH_US / self.us_per_record.max(1)) as usize;
        let least = worthwhile.min(self.last_of_key.len() / MIN_CONCURRENT_MEMBERS);
        self.available.len().div_ceil(members).max(least)
    }

    /// The available records that one fetch may acquire, in order. A record whose consumers keep timing out
    /// may be crashing them, so its last delivery is made alone. Otherwise its neighbours would reach the
    /// delivery limit with it (test: `records_whose_holders_keep_vanishing_have_their_last_delivery_alone`).
    pub fn acquirable(&self, settings: &GroupSettings) -> impl Iterator<Item = Offset> {
        let isolate_from_count = (settings.share_delivery_count_limit - 1).max(2);
        let is_suspect = move |offset: &Offset| {
            let record = &self.records[offset];
            record.was_abandoned && i32::from(record.delivery.delivery_count) >= isolate_from_count
        };
        let first = self.available.first().copied();
        let rest = self.available.iter().copied().skip(1);
        let goes_alone = first.as_ref().is_some_and(is_suspect);
        (first.into_iter()).chain(rest.take_while(move |it| !goes_alone && !is_suspect(it)))
    }

    /// `offsets` must come from [`Self::acquirable`].
    pub fn acquire(
        &mut self,
        member: &Arc<str>,
        offsets: Vec<Offset>,
        now_ms: Timestamp,
        settings: &GroupSettings,
    ) -> Vec<AcquiredRecords> {
        let mut ranges: Vec<AcquiredRecords> = Vec::new();
        for &offset in &offsets {
            assert!(self.available.remove(&offset), "{offset} was not offered");
            let delivery_count = self
                .record(offset)
                .delivery
                .delivery_count
                .saturating_add(1);
            match ranges.last_mut() {
                Some(last)
                    if last.last_offset + 1 == offset.0
                        && last.delivery_count == delivery_count =>
                {
                    last.last_offset = offset.0
                }
                _ => ranges.push(AcquiredRecords {
                    first_offset: offset.0,
                    last_offset: offset.0,
                    delivery_count,
                }),
            }
        }
        self.lock(member, offsets, now_ms, settings);
        ranges
    }

    fn lock(
        &mut self,
        member: &Arc<str>,
        offsets: Vec<Offset>,
        now_ms: Timestamp,
        settings: &GroupSettings,
    ) {
        if offsets.is_empty() {
            return;
        }
        self.locks_made = self.locks_made.wrapping_add(1);
        let id = LockId {
            expires_ms: now_ms + i64::from(settings.share_record_lock_duration_ms),
            number: self.locks_made,
        };
        for &offset in &offsets {
            self.record(offset).state = RecordState::Acquired(id);
        }
        self.locked += offsets.len();
        let lock = Lock {
            member: member.clone(),
            taken_ms: now_ms,
            remaining: offsets.len(),
            offsets,
        };
        self.locks.insert(id, lock);
    }

    /// Applies all the batches or none. They must have passed [`check_acknowledgements`]. The error is the
    /// message for an INVALID_RECORD_STATE.
    pub fn acknowledge(
        &mut self,
        member: &Arc<str>,
        batches: &[AcknowledgementBatch],
        now_ms: Timestamp,
        settings: &GroupSettings,
    ) -> Result<(), String> {
        self.expire_locks(now_ms, settings);
        let acknowledgements = self.validate_acknowledgements(member, batches, settings)?;
        if let Some((_, first, _)) = acknowledgements.first() {
            let held_us = 1000 * (now_ms - self.locks[first].taken_ms);
            self.us_per_record +=
                (held_us / acknowledgements.len() as i64 - self.us_per_record) / 4;
        }
        let mut renewed = Vec::new();
        for same_lock in acknowledgements.chunk_by(|one, other| one.1 == other.1) {
            self.unlock(same_lock[0].1, same_lock.len());
        }
        for (offset, _, kind) in acknowledgements {
            match kind {
                GAP | ACCEPT => self.settle(offset),
                RENEW => renewed.push(offset),
                _ => {
                    self.record(offset).was_abandoned = false;
                    self.fail(offset, kind == REJECT, now_ms, settings);
                }
            }
        }
        self.lock(member, renewed, now_ms, settings);
        Ok(())
    }

    /// Checks that the member has acquired each record. Returns each offset with its lock and its acknowledge
    /// type.
    fn validate_acknowledgements(
        &self,
        member: &str,
        batches: &[AcknowledgementBatch],
        settings: &GroupSettings,
    ) -> Result<Vec<(Offset, LockId, i8)>, String> {
        let not_held =
            |offset: Offset| format!("The member does not hold the record at offset {offset}.");
        let (start, mut acknowledgements, mut own_lock) = (self.start_offset(), Vec::new(), None);
        // As in Kafka, offsets before the start offset are ignored.
        for batch in batches.iter().filter(|batch| batch.last_offset >= start.0) {
            let (first, last, types) = (
                Offset(batch.first_offset),
                Offset(batch.last_offset),
                &batch.acknowledge_types,
            );
            let kind_at = |offset: Offset| types[((offset - first) as usize).min(types.len() - 1)];
            // A client may acknowledge offsets that were never delivered, but only as gaps.
            let check_holes = |from: Offset, end: Offset| match types[..] {
                [GAP] => Ok(()),
                _ => (from.0..end.0)
                    .map(Offset)
                    .find(|offset| kind_at(*offset) != GAP)
                    .map_or(Ok(()), |offset| Err(not_held(offset))),
            };
            if last >= self.cursor {
                return Err(not_held(last));
            }
            let mut next = first.max(start);
            for (offset, record) in self.records.range(next..=last) {
                check_holes(next, offset)?;
                next = offset + 1;
                match record.state {
                    RecordState::Acquired(id)
                        if own_lock == Some(id) || *self.locks[&id].member == *member =>
                    {
                        own_lock = Some(id);
                        acknowledgements.push((offset, id, kind_at(offset)));
                    }
                    _ => return Err(not_held(offset)),
                }
            }
            check_holes(next, last + 1)?;
            if !settings.share_renew_acknowledge_enable && types.contains(&RENEW) {
                return Err("The group's share.renew.acknowledge.enable is false.".into());
            }
        }
        Ok(acknowledgements)
    }

    fn unlock(&mut self, id: LockId, records: usize) {
        let lock = self.locks.get_mut(&id).expect("a record is out under it");
        lock.remaining -= records;
        self.locked -= records;
        if lock.remaining == 0 {
            self.locks.remove(&id);
        }
    }

    /// Ends a delivery that was released, rejected or timed out.
    fn fail(
        &mut self,
        offset: Offset,
        is_rejected: bool,
        now_ms: Timestamp,
        settings: &GroupSettings,
    ) {
        let record = self.record(offset);
        let delivery = &mut record.delivery;
        delivery.delivery_count = delivery.delivery_count.saturating_add(1);
        if is_rejected {
            delivery.archive_reason = Some(ArchiveReason::Rejected);
        } else if i32::from(delivery.delivery_count) >= settings.share_delivery_count_limit {
            delivery.archive_reason = Some(ArchiveReason::DeliveryLimit);
        } else if let wait_ms @ 1.. = backoff_ms(settings, delivery.delivery_count) {
            delivery.due_ms = now_ms + wait_ms;
        }
        if delivery.archive_reason.is_some()
            && settings.errors_deadletterqueue_topic_name.is_empty()
        {
            self.dead += 1;
            return self.settle(offset);
        }
        record.state = RecordState::Storing;
        self.unstored.push(offset);
    }

    /// Releases all that a member has acquired, because its share session has ended.
    pub fn release(&mut self, member: &str, now_ms: Timestamp, settings: &GroupSettings) {
        let own = self
            .locks
            .iter()
            .filter(|(_, lock)| *lock.member == *member);
        for id in own.map(|(id, _)| *id).collect::<Vec<_>>() {
            self.abandon(id, now_ms, settings);
        }
    }

    pub(super) fn expire_locks(&mut self, now_ms: Timestamp, settings: &GroupSettings) {
        while let Some(&id) = self.locks.keys().next()
            && id.expires_ms <= now_ms
        {
            self.abandon(id, now_ms, settings);
        }
    }

    fn abandon(&mut self, id: LockId, now_ms: Timestamp, settings: &GroupSettings) {
        let lock = self.locks.remove(&id).expect("the caller found it");
        self.locked -= lock.remaining;
        for offset in lock.offsets {
            if let Some(record) = self.records.get_mut(offset)
                && record.state == RecordState::Acquired(id)
            {
                record.was_abandoned = true;
                self.fail(offset, false, now_ms, settings);
            }
        }
    }
}
