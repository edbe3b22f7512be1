//! Giving a queue's ready records to the fetches that ask or wait for them.

use std::rc::Rc;

use super::host::QueueHost;
use super::{Claim, Demand, Findings, Grant};
use crate::shard::Shard;
use ringlane_protocol::ApiError;
use ringlane_protocol::TopicIdPartition;
use ringlane_runtime::{Charge, yield_if_due};

/// What one grant may hold while memory is short.
const RATION_BYTES: usize = 128 << 10;

impl Shard {
    pub(super) async fn take_records(
        self: &Rc<Self>,
        mut demand: Demand,
        keys: Vec<TopicIdPartition>,
    ) -> Findings {
        let mut findings = Findings::new();
        for key in keys {
            let found = match self.queue_host(&demand.member.group, key) {
                Ok(host) if host.has_prospects() => host.take(&demand, findings.is_empty()).await,
                Ok(_) => continue,
                Err(fault) => Err(fault),
            };
            if let Some(found) = found.transpose() {
                let has_room = demand.deduct(&found);
                findings.push((key, found));
                if !has_room {
                    break;
                }
            }
        }
        findings
    }

    pub(super) fn await_records(
        self: &Rc<Self>,
        demand: Demand,
        keys: Vec<TopicIdPartition>,
        claim: Claim,
    ) {
        for key in keys {
            let host = match self.queue_host(&demand.member.group, key) {
                Ok(host) => host,
                Err(fault) => {
                    return (claim.take().into_iter())
                        .for_each(|it| it.send(vec![(key, Err(fault.clone()))]));
                }
            };
            let waiting = &mut *host.waiting.borrow_mut();
            if waiting.len() == waiting.capacity() {
                waiting.retain(|(_, claim)| claim.is_open());
            }
            waiting.push_back((demand.clone(), claim.clone()));
            if host.has_prospects() {
                host.stirred.notify();
            }
        }
    }
}

impl QueueHost {
    /// Whether there may be something to deliver.
    fn has_prospects(&self) -> bool {
        let queue = self.queue.borrow();
        self.is_loaded()
            && queue.free_locks(&self.settings()) > 0
            && (!queue.available().is_empty() || self.can_take_in())
    }

    fn first_waiting(&self) -> Option<(Demand, Claim)> {
        let waiting = &mut *self.waiting.borrow_mut();
        while waiting
            .pop_front_if(|(_, claim)| !claim.is_open())
            .is_some()
        {}
        waiting.front().cloned()
    }

    pub async fn serve(&self) {
        let is_restoring =
            || self.is_loaded() && self.queue.borrow().is_restoring() && self.can_take_in();
        let has_work =
            || is_restoring() || (self.has_prospects() && self.first_waiting().is_some());
        while self.until(has_work).await {
            if let Err(fault) = self.serve_first().await {
                self.end(fault);
            }
            yield_if_due().await;
        }
    }

    async fn serve_first(&self) -> Result<(), ApiError> {
        let Some((demand, claim)) = self.first_waiting() else {
            return self.replenish(0).await;
        };
        let members = self.waiting.borrow().len();
        let charge = self.prepare(&demand, members).await?;
        if self.can_grant()
            && let Some(reply) = claim.take()
        {
            let grant = self.grant(&demand, members, charge);
            reply.send(vec![(self.replica.log.key(), Ok(grant))]);
            // Reading ahead, while the member works.
            if self.has_spare_memory() {
                self.replenish(demand.max_records).await?;
            }
        }
        Ok(())
    }

    /// Only the first grant of a response waits for memory, since the others hold some.
    async fn take(&self, demand: &Demand, is_first: bool) -> Result<Option<Grant>, ApiError> {
        if !is_first && !self.has_memory_to_send() {
            return Ok(None);
        }
        let members = self
            .waiting
            .borrow()
            .iter()
            .filter(|it| it.1.is_open())
            .count()
            + 1;
        let charge = self.prepare(demand, members).await;
        let charge = charge.inspect_err(|fault| self.end(fault.clone()))?;
        Ok(self
            .can_grant()
            .then(|| self.grant(demand, members, charge)))
    }

    fn has_memory_to_send(&self) -> bool {
        let pool = &self.shard.pools.fetches;
        pool.available() > pool.capacity() / 2
    }

    async fn prepare(&self, demand: &Demand, members: usize) -> Result<Charge, ApiError> {
        let sharers = if self.is_ordered { members } else { 1 };
        let free = self.queue.borrow().free_locks(&self.settings());
        self.replenish(free.min(demand.max_records.saturating_mul(sharers)))
            .await?;
        Ok(self.shard.pools.fetches.reserve(RATION_BYTES).await)
    }

    fn can_grant(&self) -> bool {
        let queue = self.queue.borrow();
        !self.is_over()
            && self.is_current()
            && queue.free_locks(&self.settings()) > 0
            && (queue.available().first()).is_some_and(|first| self.stock.borrow().has(*first))
    }

    fn grant(&self, demand: &Demand, members: usize, mut charge: Charge) -> Grant {
        let mut demand = demand.clone();
        demand.max_bytes = demand.max_bytes.min(match self.has_memory_to_send() {
            true => self.shard.pools.fetches.capacity() / 8,
            false => RATION_BYTES,
        });
        self.change(|queue, now_ms, settings| {
            demand.max_records = demand.max_records.min(queue.free_locks(settings));
            if self.is_ordered {
                demand.max_records = demand.max_records.min(queue.fair_share(members));
                demand.is_exact = true;
            }
            let stock = &mut *self.stock.borrow_mut();
            let picked = stock.pick(queue.offer(settings), &demand);
            let count = picked.offsets.len();
            let acquired = queue.acquire(&demand.member.id, picked.offsets, now_ms, settings);
            for offsets in picked.batches {
                if queue.available().range(offsets.clone()).next().is_none() {
                    stock.forget_batch(offsets.start);
                }
            }
            if self.shard.pools.queues.available() == 0 {
                stock.forget_batches();
            }
            charge.resize(picked.records.len());
            Grant {
                records: picked.records,
                acquired,
                count,
                charge,
            }
        })
    }
}
