//! The owner's side of fetching. A watch holds a session's partitions on this shard, and knows which
//! of them may have news. So a fetch costs in proportion to its active partitions, not all of them.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use rustc_hash::FxHashMap;

use super::replica::Replica;
use super::{Bounds, Findings, Isolation, News, Poll, Report, Shard, Token, Wanted, WatchId};
use ringlane_protocol::ErrorCode;
use ringlane_protocol::batch::HEADER_BYTES;
use ringlane_runtime::{Budget, Charge, ReplyTo, spawn, timeout};
use ringlane_storage::{Derived, Plan, ReadError, Slice, Want};

/// What one report may hold while memory is short. It fits a socket's buffer, so even a consumer
/// that does not read gives the memory back.
const RATION_BYTES: usize = 256 << 10;
/// After this, a consumer that still has no memory is answered without records.
const MEMORY_TIMEOUT: Duration = Duration::from_secs(1);
const READS_AT_ONCE: usize = 8;

#[derive(Default)]
pub(super) struct Watch {
    partitions: RefCell<FxHashMap<Token, Wanted>>,
    /// By turn. It holds every partition with news, and may hold others.
    alerted: RefCell<BTreeSet<(u64, Token)>>,
    max_bytes: Cell<usize>,
    isolation: Cell<Isolation>,
    rack: RefCell<Option<Arc<str>>>,
    parked: RefCell<Option<ReplyTo<Findings>>>,
    /// Count polls and alerts, so that a report that had to wait can tell what happened meanwhile.
    polls: Cell<u64>,
    alerts: Cell<u64>,
}

impl Watch {
    /// Returns whether a poll is waiting for this.
    pub fn alert(&self, token: Token) -> bool {
        self.alerted
            .borrow_mut()
            .insert((self.partitions.borrow()[&token].turn, token));
        self.alerts.update(|alerts| alerts + 1);
        self.parked.borrow().is_some()
    }
}

#[derive(Default)]
struct Survey {
    reports: Vec<Report>,
    /// Records that are on disk, with the place of their report.
    stored: Vec<(usize, Rc<Replica>, Want)>,
    bytes: usize,
    memory: usize,
    is_full: bool,
    cache_hits: u64,
}

/// The first reply of a poll leaves the second to be parked, unless it had enough.
struct Replies {
    first: ReplyTo<Findings>,
    second: Option<(ReplyTo<Findings>, usize)>,
}

impl Shard {
    pub(super) fn poll(self: &Rc<Self>, poll: Poll) {
        let watch = self
            .watches
            .borrow_mut()
            .entry(poll.watch)
            .or_default()
            .clone();
        watch.parked.take();
        watch.rack.replace(poll.rack);
        watch.isolation.set(poll.isolation);
        watch.polls.update(|polls| polls + 1);
        watch
            .max_bytes
            .set(poll.max_bytes.min(self.pools.fetches.capacity() / 4));
        if poll.reset {
            self.forget_all(poll.watch, &watch);
        }
        for token in poll.forgotten {
            let forgotten = watch.partitions.borrow_mut().remove(&token);
            if let Some(wanted) = forgotten {
                watch.alerted.borrow_mut().remove(&(wanted.turn, token));
                self.leave(poll.watch, &wanted);
            }
        }
        for (token, wanted) in poll.updated {
            if let Some(before) = watch.partitions.borrow_mut().insert(token, wanted) {
                watch.alerted.borrow_mut().remove(&(before.turn, token));
                if before.key != wanted.key {
                    self.leave(poll.watch, &before);
                }
            }
            if let Some(replica) = self.replicas.borrow().get(&wanted.key) {
                replica
                    .watchers
                    .borrow_mut()
                    .entry(poll.watch)
                    .or_insert_with(|| (watch.clone(), token));
            }
            watch.alert(token);
        }
        self.report(
            &watch,
            Replies {
                first: poll.now,
                second: Some((poll.later, poll.min_bytes)),
            },
        );
    }

    pub(super) fn unwatch(&self, id: WatchId) {
        if let Some(watch) = self.watches.borrow_mut().remove(&id) {
            self.forget_all(id, &watch);
        }
    }

    fn forget_all(&self, id: WatchId, watch: &Watch) {
        watch.alerted.borrow_mut().clear();
        watch
            .partitions
            .borrow_mut()
            .drain()
            .for_each(|(_, wanted)| self.leave(id, &wanted));
    }

    fn leave(&self, id: WatchId, wanted: &Wanted) {
        if let Some(replica) = self.replicas.borrow().get(&wanted.key) {
            replica.watchers.borrow_mut().remove(&id);
        }
    }

    /// Answers the polls that these watches have parked.
    pub(super) fn report_to(self: &Rc<Self>, woken: Vec<Rc<Watch>>) {
        for watch in woken {
            if let Some(first) = watch.parked.take() {
                self.report(
                    &watch,
                    Replies {
                        first,
                        second: None,
                    },
                );
            }
        }
    }

    fn report(self: &Rc<Self>, watch: &Rc<Watch>, replies: Replies) {
        let survey = self.survey(watch, watch.max_bytes.get());
        let pool = &self.pools.fetches;
        // A quarter of the pool is kept for rations, so that a few slow consumers cannot hold it all.
        let is_affordable = survey.memory <= RATION_BYTES
            || survey.memory + pool.capacity() / 4 <= pool.available();
        let charge = (survey.memory > 0).then(|| {
            is_affordable
                .then(|| pool.try_reserve(survey.memory))
                .flatten()
        });
        let seen = (watch.polls.get(), watch.alerts.get());
        match charge {
            None => self.deliver(watch, seen, survey, None, replies),
            Some(charge @ Some(_)) if survey.stored.is_empty() => {
                self.deliver(watch, seen, survey, charge, replies)
            }
            Some(charge) => spawn(self.clone().report_slowly(
                watch.clone(),
                seen,
                charge.map(|charge| (survey, charge)),
                replies,
            )),
        }
    }

    async fn report_slowly(
        self: Rc<Self>,
        watch: Rc<Watch>,
        seen: (u64, u64),
        afforded: Option<(Survey, Charge)>,
        replies: Replies,
    ) {
        let (mut survey, mut charge) = match afforded {
            Some(afforded) => afforded,
            None => self.survey_on_ration(&watch).await,
        };
        let Some(store) = &self.store else { return };
        self.metrics.borrow_mut().cache_misses += survey.stored.len() as u64;
        let read = async |(place, replica, want): (usize, Rc<Replica>, Want)| {
            let read = match watch.isolation.get() {
                Isolation::ReadCommitted => store.read_stable(&replica.log, want).await,
                _ => store
                    .read(&replica.log, want)
                    .await
                    .map(|slice| (slice, Vec::new())),
            };
            (place, read)
        };
        let mut reads = futures::stream::iter(std::mem::take(&mut survey.stored))
            .map(read)
            .buffer_unordered(READS_AT_ONCE);
        while let Some((place, slice)) = reads.next().await {
            survey.reports[place].news = match slice {
                Ok((slice, _)) if slice.bytes == 0 => News::Bounds,
                Ok((slice, aborted)) => News::Records(slice, aborted),
                Err(ReadError::Gone) => {
                    News::Failed(self.why_gone(&watch, survey.reports[place].token))
                }
                Err(ReadError::Damaged(_) | ReadError::Unavailable(_)) => {
                    News::Failed(ErrorCode::KAFKA_STORAGE_ERROR)
                }
            };
        }
        drop(reads);
        survey.bytes = survey
            .reports
            .iter()
            .map(|report| {
                if let News::Records(slice, _) = &report.news {
                    slice.bytes
                } else {
                    0
                }
            })
            .sum();
        // A slice keeps a buffer of at most twice its size.
        charge.resize(charge.bytes().min(2 * survey.bytes));
        self.deliver(&watch, seen, survey, Some(charge), replies);
    }

    async fn survey_on_ration(&self, watch: &Watch) -> (Survey, Charge) {
        let pool = &self.pools.fetches;
        let ration = watch.max_bytes.get().min(RATION_BYTES);
        let needed = self.survey(watch, ration).memory;
        let patience = MEMORY_TIMEOUT + Budget::yields_for(needed).min(10 * MEMORY_TIMEOUT);
        let granted = timeout(patience, pool.reserve(needed)).await;
        let mut survey = self.survey(watch, ration);
        let Some(mut charge) = granted else {
            survey.stored.clear();
            survey
                .reports
                .iter_mut()
                .filter(|report| matches!(report.news, News::Records(..)))
                .for_each(|report| report.news = News::Bounds);
            return (survey, pool.overdraw(0));
        };
        charge.resize(survey.memory);
        (survey, charge)
    }

    fn why_gone(&self, watch: &Watch, token: Token) -> ErrorCode {
        let key = watch
            .partitions
            .borrow()
            .get(&token)
            .map(|wanted| wanted.key);
        key.and_then(|key| self.serving(key).err())
            .unwrap_or(ErrorCode::OFFSET_OUT_OF_RANGE)
    }

    fn deliver(
        self: &Rc<Self>,
        watch: &Rc<Watch>,
        (polls, alerts): (u64, u64),
        survey: Survey,
        charge: Option<Charge>,
        replies: Replies,
    ) {
        self.metrics.borrow_mut().cache_hits += survey.cache_hits;
        replies.first.send(Findings {
            reports: survey.reports,
            is_full: survey.is_full,
            charge,
        });
        let Some((second, min_bytes)) = replies.second else {
            return;
        };
        let was_denied = survey.bytes == 0 && survey.memory > 0;
        if survey.bytes < min_bytes && !was_denied && !survey.is_full && watch.polls.get() == polls
        {
            watch.parked.replace(Some(second));
            if watch.alerts.get() != alerts {
                self.report_to(vec![watch.clone()]);
            }
        }
    }

    fn survey(&self, watch: &Watch, max_bytes: usize) -> Survey {
        let mut survey = Survey::default();
        let partitions = watch.partitions.borrow();
        watch.alerted.borrow_mut().retain(|&(_, token)| {
            let wanted = &partitions[&token];
            let (bounds, news) = match self.holding(wanted.key) {
                Err(code) => (Bounds::UNKNOWN, News::Failed(code)),
                Ok((replica, _)) => {
                    match self.redirection(&replica, wanted, watch.rack.borrow().as_deref()) {
                        Some(news) => (replica.bounds(), news),
                        None => (
                            replica.bounds(),
                            survey.take_records(replica, wanted, watch.isolation.get(), max_bytes),
                        ),
                    }
                }
            };
            let has_news = !matches!(news, News::Bounds)
                || bounds != wanted.known
                || wanted.offset < bounds.high_watermark;
            if has_news {
                survey.reports.push(Report {
                    token,
                    bounds,
                    news,
                });
            }
            has_news
        });
        survey
    }

    /// Why the consumer is not to be served by this replica. A follower leaves every doubt to the leader.
    fn redirection(&self, replica: &Replica, wanted: &Wanted, rack: Option<&str>) -> Option<News> {
        let (image, partition, own) = (
            self.image.borrow(),
            replica.partition.borrow(),
            self.node.session.node,
        );
        let Some(leadership) = &*replica.leadership.borrow() else {
            let may_serve = rack.is_some()
                && partition.isr.contains(&own)
                && !replica.is_cutting.get()
                && objection(replica, wanted).is_none();
            return (!may_serve).then(|| {
                News::Failed(
                    replica
                        .check_epoch(wanted.leader_epoch)
                        .err()
                        .unwrap_or(ErrorCode::NOT_LEADER_OR_FOLLOWER),
                )
            });
        };
        let is_in_rack = |node| {
            image
                .live_broker(node)
                .is_some_and(|broker| broker.rack.as_deref() == rack)
        };
        let has_offset = |node| {
            leadership
                .holding(node)
                .is_some_and(|holding| (holding.start..=holding.flushed).contains(&wanted.offset))
        };
        objection(replica, wanted).or_else(|| {
            rack.filter(|_| !is_in_rack(own))?;
            partition
                .isr
                .iter()
                .copied()
                .find(|&node| is_in_rack(node) && has_offset(node))
                .map(News::Nearer)
        })
    }
}

/// Why the consumer cannot read from where it stands.
fn objection(replica: &Replica, wanted: &Wanted) -> Option<News> {
    if let Err(code) = replica.check_epoch(wanted.leader_epoch) {
        return Some(News::Failed(code));
    }
    let out_of_range = Some(News::Failed(ErrorCode::OFFSET_OUT_OF_RANGE));
    if wanted.offset < replica.log.start_offset() {
        return out_of_range;
    }
    if wanted.last_fetched_epoch >= 0 {
        match replica.end_of_epoch(wanted.last_fetched_epoch) {
            None => return out_of_range,
            Some((epoch, end_offset))
                if epoch < wanted.last_fetched_epoch || end_offset < wanted.offset =>
            {
                return Some(News::Diverged { epoch, end_offset });
            }
            Some(_) => {}
        }
    }
    out_of_range.filter(|_| wanted.offset > replica.log.end_offset())
}

impl Survey {
    /// Takes what fits. The partition's report must be pushed next.
    fn take_records(
        &mut self,
        replica: Rc<Replica>,
        wanted: &Wanted,
        isolation: Isolation,
        max_bytes: usize,
    ) -> News {
        let mut want = Want {
            offset: wanted.offset,
            end_offset: replica.bounds().end(isolation),
            max_bytes: wanted.max_bytes.min(max_bytes.saturating_sub(self.bytes)),
            at_least_one: self.bytes == 0,
            every_batch: false,
        };
        // The inner `None` means that they have to be found in the log.
        let mut aborts = (isolation == Isolation::ReadCommitted && want.offset < want.end_offset)
            .then(|| replica.log.state().aborts_from(want.offset));
        if let Some(Some(known)) = &aborts
            && known.until < want.end_offset
        {
            let narrowed = Want {
                end_offset: known.until,
                ..want
            };
            match replica.log.plan(narrowed) {
                Plan::Resident(slice) if slice.bytes != HEADER_BYTES => want = narrowed,
                // The stretch may have no record, and `read_stable` then goes on to the next.
                _ => aborts = Some(None),
            }
        }
        self.is_full |=
            self.bytes > 0 && want.max_bytes < HEADER_BYTES && want.offset < want.end_offset;
        let plan = match replica.log.plan(want) {
            Plan::Resident(Slice {
                bytes: bytes @ 1.., ..
            }) if matches!(aborts, Some(None)) => {
                want.max_bytes = bytes;
                Plan::Stored {
                    bytes,
                    memory: 2 * bytes,
                }
            }
            plan => plan,
        };
        match plan {
            Plan::Resident(slice) if slice.bytes == 0 => News::Bounds,
            Plan::Resident(slice) => {
                self.bytes += slice.bytes;
                self.memory += slice.bytes;
                self.cache_hits += 1;
                let aborted = aborts.flatten().map(|aborts| aborts.among(&slice));
                News::Records(slice, aborted.unwrap_or_default())
            }
            Plan::Stored { bytes, memory } => {
                self.bytes += bytes;
                self.memory += memory;
                self.stored.push((self.reports.len(), replica, want));
                News::Bounds
            }
        }
    }
}
