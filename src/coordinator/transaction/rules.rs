//! How each call changes a transaction. A call that is refused changes nothing.

use super::call::{Answer, Partitions, ProducerIdAndEpoch, Reply};
use super::record::{Phase, Transaction};
use ringlane_protocol::ErrorCode;
use ringlane_protocol::batch::Serial;

impl Transaction {
    pub fn new(producer_id: i64, timeout_ms: i32) -> Self {
        Self {
            producer: ProducerIdAndEpoch {
                id: producer_id,
                epoch: 0,
            },
            previous: None,
            marked_as: None,
            phase: Phase::Empty,
            serial: Serial::NONE,
            timeout_ms,
            started_ms: -1,
            updated_ms: 0,
            partitions: Partitions::new(),
        }
    }

    fn check(&self, producer: ProducerIdAndEpoch) -> Result<(), ErrorCode> {
        if producer == self.producer && producer.epoch <= ProducerIdAndEpoch::LAST_EPOCH {
            Ok(())
        } else if producer.id == self.producer.id
            || self.previous.is_some_and(|it| it.id == producer.id)
        {
            Err(ErrorCode::PRODUCER_FENCED)
        } else {
            Err(ErrorCode::INVALID_PRODUCER_ID_MAPPING)
        }
    }

    fn raise_epoch(&mut self) {
        self.previous = Some(self.producer);
        self.producer.epoch = self.producer.epoch.saturating_add(1);
    }

    /// What the producer is to be from now on. Past the last epoch, that is a new id.
    fn hand_out(&mut self, spare_id: Option<i64>) -> Reply {
        if self.producer.epoch > ProducerIdAndEpoch::LAST_EPOCH {
            let id = spare_id.ok_or(ErrorCode::COORDINATOR_LOAD_IN_PROGRESS)?;
            self.producer = ProducerIdAndEpoch { id, epoch: 0 };
        }
        Ok(Answer::Producer(self.producer))
    }

    fn decide(&mut self, commits: bool) {
        self.marked_as = Some(self.producer);
        self.phase = if commits {
            Phase::PrepareCommit
        } else {
            Phase::PrepareAbort
        };
    }

    /// Ends an open transaction without its producer, whose later writes are fenced.
    pub fn abort_and_fence(&mut self) {
        self.raise_epoch();
        self.decide(false);
    }

    pub fn complete(&mut self) {
        self.phase = match self.phase {
            Phase::PrepareCommit => Phase::CompleteCommit,
            _ => Phase::CompleteAbort,
        };
        (self.marked_as, self.partitions) = (None, Partitions::new());
    }

    /// Unlike the other calls, it changes an open transaction although it answers with an error.
    pub fn init(
        &mut self,
        timeout_ms: i32,
        current: Option<ProducerIdAndEpoch>,
        spare_id: i64,
    ) -> Reply {
        let is_retry = current.is_some() && current == self.previous;
        match current {
            // Once the new epoch has been used, the old one cannot be its owner's.
            Some(_) if is_retry && self.phase != Phase::Ongoing => {}
            Some(current) => self
                .check(current)
                .map_err(|_| ErrorCode::PRODUCER_FENCED)?,
            None => {}
        }
        if self.phase == Phase::Ongoing {
            self.abort_and_fence();
            self.previous = current;
            return Err(ErrorCode::CONCURRENT_TRANSACTIONS);
        } else if !is_retry {
            self.raise_epoch();
            self.previous = current;
        }
        (self.phase, self.timeout_ms, self.started_ms) = (Phase::Empty, timeout_ms, -1);
        self.hand_out(Some(spare_id))
    }

    pub fn add_partitions(
        &mut self,
        producer: ProducerIdAndEpoch,
        mut partitions: Partitions,
        verify_only: bool,
        now_ms: i64,
    ) -> Reply {
        self.check(producer)?;
        partitions.retain(|name, indexes| {
            let added = self.partitions.get(name);
            indexes.retain(|index| added.is_none_or(|added| !added.contains(index)));
            !indexes.is_empty()
        });
        if !verify_only {
            if self.phase != Phase::Ongoing && !partitions.is_empty() {
                (self.phase, self.started_ms) = (Phase::Ongoing, now_ms);
                (self.serial, self.previous) = (self.serial.next(), None);
            }
            for (name, indexes) in std::mem::take(&mut partitions) {
                self.partitions.entry(name).or_default().extend(indexes);
            }
        }
        Ok(Answer::PartitionsAdded {
            serial: self.serial,
            missing: partitions,
        })
    }

    pub fn end(
        &mut self,
        producer: ProducerIdAndEpoch,
        commits: bool,
        raises_epoch: bool,
        spare_id: Option<i64>,
    ) -> Reply {
        let outcome = match self.phase {
            Phase::CompleteCommit => Some(true),
            Phase::CompleteAbort => Some(false),
            _ => None,
        };
        let is_retry = raises_epoch && outcome.is_some() && self.previous == Some(producer);
        if !is_retry {
            self.check(producer)?;
        }
        if is_retry || (!raises_epoch && self.phase != Phase::Ongoing) {
            return match outcome == Some(commits) {
                true => self.hand_out(spare_id),
                false => Err(ErrorCode::INVALID_TXN_STATE),
            };
        } else if commits && self.phase != Phase::Ongoing {
            return Err(ErrorCode::INVALID_TXN_STATE);
        } else if raises_epoch
            && producer.epoch == ProducerIdAndEpoch::LAST_EPOCH
            && spare_id.is_none()
        {
            return Err(ErrorCode::COORDINATOR_LOAD_IN_PROGRESS);
        } else if raises_epoch {
            self.raise_epoch();
        }
        match self.phase {
            Phase::Ongoing => self.decide(commits),
            // The producer cannot know whether any of its writes arrived. The new epoch fences them.
            _ => self.phase = Phase::CompleteAbort,
        }
        self.hand_out(spare_id)
    }
}
