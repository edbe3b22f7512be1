//! The coordinator of the transactional ids that belong to one partition of `__transaction_state`.
//!
//! A transaction is decided when the record of its outcome is committed. Only then are its markers
//! written, by this coordinator and again by any successor, until all are committed. The id's next
//! transaction waits for that.

mod call;
mod listing;
mod record;
mod rules;
mod table;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::error::Error;
use std::mem;
use std::time::{Duration, Instant};

pub use call::{Action, Answer, Call, Decision, Partitions, ProducerIdAndEpoch, Reply};
pub use listing::is_state_name;
pub use record::abort_if_open;

use super::timers::{Timers, millis};
use super::{CallId, Context, Coordinator, Effects, HOST_TASK};
use record::{Phase, Transaction};
use ringlane_protocol::ErrorCode;
use ringlane_protocol::batch::Marker;
use table::{Id, Table};

const LONGEST_ID_BYTES: usize = i16::MAX as usize;
/// A call waits this long for the last transaction's markers, before its client is told to retry.
const PARKING_TIME: Duration = Duration::from_secs(1);
/// One for each broker that a producer writes to at once.
const MOST_PARKED: usize = 64;
/// That the markers are written is stored late, since the next transaction's first record says so too.
const SAVING_DELAY: Duration = Duration::from_millis(200);
/// When memory is short, an id may be forgotten after it has been idle this long.
const BRIEF_GRACE_MS: i64 = 1000;
const ESTABLISHED_GRACE_MS: i64 = 600_000;
const TICK_RECORDS: usize = 1000;

#[derive(Default)]
pub struct TransactionCoordinator {
    table: Table,
    /// An open transaction's timeout, the end of parking, or the time to store a completion.
    timers: Timers<Id>,
    parked: BTreeMap<Id, Vec<(CallId, Action)>>,
    next_expiry: Option<Instant>,
    warned_of_memory: Option<Instant>,
    effects: Effects<Reply>,
}

impl TransactionCoordinator {
    pub fn id_count(&self) -> usize {
        self.table.len()
    }

    fn store(&mut self, id: &str, mut transaction: Option<Transaction>, context: &Context) {
        transaction
            .iter_mut()
            .for_each(|it| it.updated_ms = context.wall_ms);
        self.effects
            .records
            .push(record::encode(id, transaction.as_ref()));
        let id = self.table.set(id, transaction);
        self.follow_up(id, context);
    }

    /// Starts what a stored transaction's phase calls for.
    fn follow_up(&mut self, id: Id, context: &Context) {
        match self.table.get(&id) {
            Some(open) if open.phase == Phase::Ongoing => {
                let left_ms = open.started_ms + i64::from(open.timeout_ms) - context.wall_ms;
                return self.timers.set(
                    id,
                    context.now + millis(left_ms.min(open.timeout_ms.into())),
                );
            }
            Some(
                decided @ &Transaction {
                    marked_as: Some(producer),
                    ..
                },
            ) => {
                let decision = Decision {
                    transactional_id: id.to_string(),
                    marker: Marker {
                        producer_id: producer.id,
                        producer_epoch: producer.epoch,
                        serial: decided.serial,
                        commits: decided.phase == Phase::PrepareCommit,
                    },
                    partitions: decided.partitions.clone(),
                };
                self.effects
                    .replies
                    .push((HOST_TASK, Ok(Answer::Decided(decision))));
            }
            _ => {}
        }
        self.timers.cancel(id);
    }

    fn act(&mut self, call_id: CallId, id: &str, action: Action, context: &Context) {
        let reply = match (self.table.get(id), action) {
            _ if id.is_empty() || id.len() > LONGEST_ID_BYTES => Err(ErrorCode::INVALID_REQUEST),
            (_, Action::Init { timeout_ms, .. })
                if !(1..=context.settings.transaction_max_timeout_ms).contains(&timeout_ms) =>
            {
                Err(ErrorCode::INVALID_TRANSACTION_TIMEOUT)
            }
            (found, Action::Describe) => found
                .map(|it| listing::describe(id, it))
                .ok_or(ErrorCode::TRANSACTIONAL_ID_NOT_FOUND),
            (found, Action::MarkersWritten(serial)) => {
                if let Some(marked) = found.filter(|it| it.is_ending() && it.serial == serial) {
                    self.complete(id, marked.clone(), context);
                }
                Ok(Answer::Noted)
            }
            (Some(found), action) if found.is_ending() => {
                return self.park(call_id, id, action, context);
            }
            (found, action) => self.change(id, found.cloned(), action, context),
        };
        self.effects.replies.push((call_id, reply));
    }

    fn change(
        &mut self,
        id: &str,
        found: Option<Transaction>,
        action: Action,
        context: &Context,
    ) -> Reply {
        let (reply, changed) = match (found, action) {
            (
                None,
                Action::Init {
                    timeout_ms,
                    spare_id,
                    ..
                },
            ) => {
                let new = Transaction::new(spare_id, timeout_ms);
                (Ok(Answer::Producer(new.producer)), new)
            }
            (
                Some(mut it),
                Action::Init {
                    timeout_ms,
                    current,
                    spare_id,
                },
            ) => (it.init(timeout_ms, current, spare_id), it),
            (
                Some(mut it),
                Action::AddPartitions {
                    producer,
                    partitions,
                    verify_only,
                },
            ) => {
                // A partition that the catalog lacks would get no marker.
                let exists = |(name, indexes): (&String, &std::collections::BTreeSet<i32>)| {
                    let topic = context.metadata.topic_by_name(name);
                    topic.is_some_and(|topic| {
                        indexes.iter().all(|index| topic.has_partition(*index))
                    })
                };
                if !partitions.iter().all(exists) {
                    return Err(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION);
                }
                (
                    it.add_partitions(producer, partitions, verify_only, context.wall_ms),
                    it,
                )
            }
            (
                Some(mut it),
                Action::End {
                    producer,
                    commits,
                    raises_epoch,
                    spare_id,
                },
            ) => (it.end(producer, commits, raises_epoch, spare_id), it),
            _ => return Err(ErrorCode::INVALID_PRODUCER_ID_MAPPING),
        };
        let before = self.table.get(id);
        if before != Some(&changed) {
            let growth = changed
                .weight(id)
                .saturating_sub(before.map_or(0, |it| it.weight(id)));
            if growth > 0 && !self.make_room(id, growth, before.is_none(), context) {
                return Err(ErrorCode::COORDINATOR_LOAD_IN_PROGRESS);
            }
            self.store(id, Some(changed), context);
        }
        reply
    }

    /// A coordinator that holds more than is left forgets idle ids of its own as it gains others.
    /// So room stays for the other coordinators of its shard, and for transactions under way.
    fn make_room(&mut self, for_id: &str, bytes: usize, is_new: bool, context: &Context) -> bool {
        let (held, now_ms) = (self.table.held_bytes(), context.wall_ms);
        let is_short = context.spare_bytes < held + bytes;
        while is_short
            && held - self.table.held_bytes() <= bytes
            && let Some(idle) = self
                .table
                .idle_since_before(now_ms - BRIEF_GRACE_MS, now_ms - ESTABLISHED_GRACE_MS)
            && *idle != *for_id
        {
            self.store(&idle, None, context);
        }
        if is_short
            && self
                .warned_of_memory
                .is_none_or(|at| context.now >= at + millis(600_000))
        {
            self.warned_of_memory = Some(context.now);
            tracing::warn!(
                "transactional ids have used their share of --memory: forgetting idle ones early"
            );
        }
        let (freed, reserve) = (
            held - self.table.held_bytes(),
            if is_new { held / 2 } else { 0 },
        );
        freed >= bytes || bytes + reserve <= context.spare_bytes + freed
    }

    fn park(&mut self, call_id: CallId, id: &str, action: Action, context: &Context) {
        let id = Id::from(id);
        let parked = self.parked.entry(id.clone()).or_default();
        if parked.len() >= MOST_PARKED {
            return self
                .effects
                .replies
                .push((call_id, Err(ErrorCode::CONCURRENT_TRANSACTIONS)));
        }
        parked.push((call_id, action));
        if !self.timers.is_set(&id) {
            self.timers.set(id, context.now + PARKING_TIME);
        }
    }

    fn complete(&mut self, id: &str, mut transaction: Transaction, context: &Context) {
        transaction.complete();
        transaction.updated_ms = context.wall_ms;
        let id = self.table.set(id, Some(transaction));
        self.timers.set(id.clone(), context.now + SAVING_DELAY);
        for (call_id, action) in self.parked.remove(&id).unwrap_or_default() {
            self.act(call_id, &id, action, context);
        }
    }

    fn fire(&mut self, id: &str, context: &Context) {
        let Some(mut transaction) = self.table.get(id).cloned() else {
            return;
        };
        if transaction.is_ending() {
            let parked = self.parked.remove(id).into_iter().flatten();
            let error = |(call_id, _)| (call_id, Err(ErrorCode::CONCURRENT_TRANSACTIONS));
            return self.effects.replies.extend(parked.map(error));
        } else if transaction.phase == Phase::Ongoing {
            tracing::info!(transactional_id = ?id, "aborting a transaction that timed out");
            transaction.abort_and_fence();
        }
        self.store(id, Some(transaction), context);
    }

    fn plan_expiry(&mut self, context: &Context) {
        let interval_ms = context
            .settings
            .transaction_remove_expired_transaction_cleanup_interval_ms;
        self.next_expiry = Some(context.now + millis(interval_ms));
    }

    fn expire(&mut self, context: &Context) {
        let cutoff_ms =
            context.wall_ms - i64::from(context.settings.transactional_id_expiration_ms);
        while self.effects.records.len() < TICK_RECORDS {
            match self
                .table
                .idle_since_before(cutoff_ms, cutoff_ms)
                .filter(|_| context.may_expire())
            {
                Some(id) => {
                    tracing::info!(transactional_id = ?id, "forgetting an id that is past transactional.id.expiration.ms");
                    self.store(&id, None, context);
                }
                None => return self.plan_expiry(context),
            }
        }
    }
}

impl Coordinator for TransactionCoordinator {
    type Call = Call;
    type Reply = Reply;

    fn new(_: u64) -> Self {
        Self::default()
    }

    fn replay(&mut self, key: &[u8], value: Option<&[u8]>) -> Result<(), Box<dyn Error>> {
        let (id, transaction) = record::decode(key, value)?;
        self.table.set(id, transaction);
        Ok(())
    }

    fn loaded(&mut self, context: &Context) {
        let busy = self.table.iter().filter(|(_, it)| !it.is_idle());
        for id in busy.map(|(id, _)| id.clone()).collect::<Vec<_>>() {
            self.follow_up(id, context);
        }
        self.plan_expiry(context);
    }

    fn handle(&mut self, call_id: CallId, call: Call, context: &Context) -> Effects<Reply> {
        match call {
            Call::For(id, action) => self.act(call_id, &id, action, context),
            Call::List(filters) => {
                let listed = listing::list(&self.table, &filters, context.wall_ms);
                self.effects.replies.push((call_id, listed));
            }
        }
        mem::take(&mut self.effects)
    }

    fn next_deadline(&self) -> Option<Instant> {
        self.timers.next().into_iter().chain(self.next_expiry).min()
    }

    fn tick(&mut self, context: &Context) -> Effects<Reply> {
        while self.effects.records.len() < TICK_RECORDS
            && let Some(id) = self.timers.pop_due(context.now)
        {
            self.fire(&id, context);
        }
        if self.next_expiry.is_some_and(|due| due <= context.now) {
            self.expire(context);
        }
        mem::take(&mut self.effects)
    }

    fn unload(self, error: ErrorCode, _: &Context) -> Vec<(CallId, Reply)> {
        let parked = self.parked.into_values().flatten();
        parked.map(|(call_id, _)| (call_id, Err(error))).collect()
    }

    fn held_bytes(&self) -> usize {
        self.table.held_bytes()
    }

    fn refuse(_: &Call, error: ErrorCode) -> Reply {
        Err(error)
    }

    fn fail(reply: &mut Reply, error: ErrorCode) {
        *reply = Err(error);
    }

    fn needs_disk_space(call: &Call) -> bool {
        use Action::{AddPartitions, End, Init};
        matches!(
            call,
            Call::For(
                _,
                Init { .. }
                    | AddPartitions {
                        verify_only: false,
                        ..
                    }
                    | End { .. }
            )
        )
    }
}
