//! Handing a share partition's records to members, and the ways in which a delivery ends.

use std::sync::Arc;

use super::{ArchiveReason, RecordState, SharePartition, backoff_ms};
use ringlane_common::config::GroupSettings;
use ringlane_protocol::messages::{AcknowledgementBatch, AcquiredRecords};

const GAP: i8 = 0;
const ACCEPT: i8 = 1;
// Type 2 releases.
const REJECT: i8 = 3;
const RENEW: i8 = 4;

/// Less work than this is not worth a request of its own, while there are many keys.
const SMALLEST_SHARE_US: i64 = 50_000;
/// However quick the work, this many members can have a part of the keys at once.
const FEWEST_SHARES: usize = 4;

/// They sort by when they expire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct LockId {
    pub expires_ms: i64,
    number: u32,
}

/// The records that a member was given, or renewed, at one time.
pub(super) struct Lock {
    member: Arc<str>,
    taken_ms: i64,
    /// Some may have left it since.
    offsets: Vec<i64>,
    remaining: usize,
}

/// Checks what needs no share partition. The error is the reason for an INVALID_REQUEST.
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

    /// How many of the ready records the first of these members should get, so that keys spread.
    pub fn fair_share(&self, members: usize) -> usize {
        let worthwhile = (SMALLEST_SHARE_US / self.pace_us.max(1)) as usize;
        let least = worthwhile.min(self.last_of_key.len() / FEWEST_SHARES);
        self.available.len().div_ceil(members).max(least)
    }

    /// The ready records that may go out together, in order. One that may have killed its holders
    /// has its last delivery alone, so that it takes no others with it.
    pub fn offer(&self, settings: &GroupSettings) -> impl Iterator<Item = i64> {
        let last_chance = (settings.share_delivery_count_limit - 1).max(2);
        let is_suspect = move |offset: &i64| {
            let entry = &self.entries[offset];
            entry.was_abandoned && i32::from(entry.delivery.delivery_count) >= last_chance
        };
        let first = self.available.first().copied();
        let company = self.available.iter().copied().skip(1);
        let goes_alone = first.as_ref().is_some_and(is_suspect);
        (first.into_iter()).chain(company.take_while(move |it| !goes_alone && !is_suspect(it)))
    }

    /// Takes offsets that were offered.
    pub fn acquire(
        &mut self,
        member: &Arc<str>,
        offsets: Vec<i64>,
        now_ms: i64,
        settings: &GroupSettings,
    ) -> Vec<AcquiredRecords> {
        let mut ranges: Vec<AcquiredRecords> = Vec::new();
        for &offset in &offsets {
            assert!(self.available.remove(&offset), "{offset} was not offered");
            let delivery_count = self.entry(offset).delivery.delivery_count.saturating_add(1);
            match ranges.last_mut() {
                Some(last)
                    if last.last_offset + 1 == offset && last.delivery_count == delivery_count =>
                {
                    last.last_offset = offset
                }
                _ => ranges.push(AcquiredRecords {
                    first_offset: offset,
                    last_offset: offset,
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
        offsets: Vec<i64>,
        now_ms: i64,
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
            self.entry(offset).phase = RecordState::Acquired(id);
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

    /// Applies all of the checked batches or none. The error is the reason for an INVALID_RECORD_STATE.
    pub fn acknowledge(
        &mut self,
        member: &Arc<str>,
        batches: &[AcknowledgementBatch],
        now_ms: i64,
        settings: &GroupSettings,
    ) -> Result<(), String> {
        self.expire_locks(now_ms, settings);
        let verdicts = self.verdicts(member, batches, settings)?;
        if let Some((_, first, _)) = verdicts.first() {
            let held_us = 1000 * (now_ms - self.locks[first].taken_ms);
            self.pace_us += (held_us / verdicts.len() as i64 - self.pace_us) / 4;
        }
        let mut renewed = Vec::new();
        for same_lock in verdicts.chunk_by(|one, other| one.1 == other.1) {
            self.unlock(same_lock[0].1, same_lock.len());
        }
        for (offset, _, kind) in verdicts {
            match kind {
                GAP | ACCEPT => self.settle(offset),
                RENEW => renewed.push(offset),
                _ => {
                    self.entry(offset).was_abandoned = false;
                    self.fail(offset, kind == REJECT, now_ms, settings);
                }
            }
        }
        self.lock(member, renewed, now_ms, settings);
        Ok(())
    }

    /// Each acknowledged offset, with its lock and its acknowledge type.
    fn verdicts(
        &self,
        member: &str,
        batches: &[AcknowledgementBatch],
        settings: &GroupSettings,
    ) -> Result<Vec<(i64, LockId, i8)>, String> {
        let not_held = |offset| format!("The member does not hold the record at offset {offset}.");
        let (start, mut verdicts, mut own_lock) = (self.start_offset(), Vec::new(), None);
        // As in Kafka, what lies before the start is no error.
        for batch in batches.iter().filter(|batch| batch.last_offset >= start) {
            let (first, last, types) = (
                batch.first_offset,
                batch.last_offset,
                &batch.acknowledge_types,
            );
            let kind_at = |offset: i64| types[((offset - first) as usize).min(types.len() - 1)];
            // A client may report as gaps the offsets that were never handed out.
            let check_holes = |from: i64, end: i64| match types[..] {
                [GAP] => Ok(()),
                _ => (from..end)
                    .find(|offset| kind_at(*offset) != GAP)
                    .map_or(Ok(()), |offset| Err(not_held(offset))),
            };
            if last >= self.cursor {
                return Err(not_held(last));
            }
            let mut next = first.max(start);
            for (&offset, entry) in self.entries.range(next..=last) {
                check_holes(next, offset)?;
                next = offset + 1;
                match entry.phase {
                    RecordState::Acquired(id)
                        if own_lock == Some(id) || *self.locks[&id].member == *member =>
                    {
                        own_lock = Some(id);
                        verdicts.push((offset, id, kind_at(offset)));
                    }
                    _ => return Err(not_held(offset)),
                }
            }
            check_holes(next, last + 1)?;
            if !settings.share_renew_acknowledge_enable && types.contains(&RENEW) {
                return Err("The group's share.renew.acknowledge.enable is false.".into());
            }
        }
        Ok(verdicts)
    }

    fn unlock(&mut self, id: LockId, records: usize) {
        let lock = self.locks.get_mut(&id).expect("a record is out under it");
        lock.remaining -= records;
        self.locked -= records;
        if lock.remaining == 0 {
            self.locks.remove(&id);
        }
    }

    /// Ends a delivery that did not succeed.
    fn fail(&mut self, offset: i64, is_rejected: bool, now_ms: i64, settings: &GroupSettings) {
        let entry = self.entry(offset);
        let delivery = &mut entry.delivery;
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
        entry.phase = RecordState::Storing;
        self.unstored.push(offset);
    }

    /// Takes back all that a member holds, because its session has ended.
    pub fn release(&mut self, member: &str, now_ms: i64, settings: &GroupSettings) {
        let own = self
            .locks
            .iter()
            .filter(|(_, lock)| *lock.member == *member);
        for id in own.map(|(id, _)| *id).collect::<Vec<_>>() {
            self.abandon(id, now_ms, settings);
        }
    }

    pub(super) fn expire_locks(&mut self, now_ms: i64, settings: &GroupSettings) {
        while let Some(&id) = self.locks.keys().next()
            && id.expires_ms <= now_ms
        {
            self.abandon(id, now_ms, settings);
        }
    }

    fn abandon(&mut self, id: LockId, now_ms: i64, settings: &GroupSettings) {
        let lock = self.locks.remove(&id).expect("the caller found it");
        self.locked -= lock.remaining;
        for offset in lock.offsets {
            if let Some(entry) = self.entries.get_mut(&offset)
                && entry.phase == RecordState::Acquired(id)
            {
                entry.was_abandoned = true;
                self.fail(offset, false, now_ms, settings);
            }
        }
    }
}
