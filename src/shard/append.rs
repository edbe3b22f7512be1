//! Appending producers' batches, and acknowledging them once they are flushed.

use std::cell::RefCell;
use std::rc::Rc;

use super::replica::Replica;
use super::{Acks, Append, Appended, Shard, Store};
use crate::cluster::Fault;
use crate::partition::Admission;
use crate::protocol::ErrorCode;
use crate::protocol::batch::{Batch, BatchHeader};
use crate::runtime::{ReplyTo, breathe, spawn, wall_ms};

/// For each partition. Past it, a producer's batches may change order when a full disk frees up.
const MAX_TURNED_AWAY: usize = 1000;

/// The outcomes of an [`Append`]. They are sent when the last batch's waiter lets go of them.
struct Receipt {
    outcomes: RefCell<Vec<Result<Appended, Fault>>>,
    reply: Option<ReplyTo<Vec<Result<Appended, Fault>>>>,
}

impl Drop for Receipt {
    fn drop(&mut self) {
        if let Some(reply) = self.reply.take() {
            reply.send(self.outcomes.take());
        }
    }
}

fn explained(code: ErrorCode) -> Fault {
    let message = match code {
        ErrorCode::KAFKA_STORAGE_ERROR => {
            "The partition's storage is damaged; see the broker's log."
        }
        ErrorCode::UNKNOWN_TOPIC_OR_PARTITION => "The topic has been deleted.",
        ErrorCode::INVALID_PRODUCER_EPOCH => "The producer has written with a newer epoch.",
        ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER => {
            "The batch's sequence number does not follow the producer's last."
        }
        _ => "This broker does not lead the partition.",
    };
    Fault::new(code, message)
}

impl Shard {
    pub(super) fn accept(self: &Rc<Self>, append: Append) {
        let is_first = self.backlog.borrow().is_empty();
        match &self.store {
            Some(store) if !is_first || !store.has_room() => {
                self.backlog.borrow_mut().push_back(append);
                if is_first {
                    spawn(self.clone().work_off_backlog(store.clone()));
                }
            }
            _ => self.append_all(append),
        }
    }

    async fn work_off_backlog(self: Rc<Self>, store: Rc<Store>) {
        loop {
            breathe().await;
            store.until_room().await;
            let append = self
                .backlog
                .borrow_mut()
                .pop_front()
                .expect("this task ends with the backlog");
            self.append_all(append);
            if self.backlog.borrow().is_empty() {
                return;
            }
        }
    }

    fn append_all(
        &self,
        Append {
            batches,
            acks,
            reply,
        }: Append,
    ) {
        let receipt = Rc::new(Receipt {
            outcomes: RefCell::new(Vec::with_capacity(batches.len())),
            reply: Some(reply),
        });
        let now_ms = wall_ms();
        for (place, (key, batch)) in batches.into_iter().enumerate() {
            let outcome = self
                .serving(key)
                .map_err(explained)
                .and_then(|(replica, store)| {
                    let appended = self.append_one(store, &replica, batch, acks, now_ms)?;
                    Ok((replica, appended))
                });
            match outcome {
                Ok((replica, appended)) => {
                    receipt.outcomes.borrow_mut().push(Ok(appended));
                    // A duplicate waits as its original does.
                    if acks != Acks::None && appended.base_offset >= replica.high_watermark() {
                        let receipt = receipt.clone();
                        replica.when_committed(move |committed| {
                            if let Err(code) = committed {
                                receipt.outcomes.borrow_mut()[place] = Err(explained(code));
                            }
                        });
                    }
                }
                Err(fault) => receipt.outcomes.borrow_mut().push(Err(fault)),
            }
        }
    }

    fn append_one(
        &self,
        store: &Store,
        replica: &Replica,
        mut batch: Batch,
        acks: Acks,
        now_ms: i64,
    ) -> Result<Appended, Fault> {
        let header = batch.header;
        let appended = |base_offset, max_timestamp| Appended {
            base_offset,
            append_time_ms: if header.has_log_append_time() {
                max_timestamp
            } else {
                -1
            },
            log_start_offset: replica.log.start_offset(),
        };
        match replica.log.state().admit(&header) {
            Admission::New => {}
            Admission::Duplicate {
                base_offset,
                max_timestamp,
            } => return Ok(appended(base_offset, max_timestamp)),
            Admission::Refused(code) => return Err(explained(code)),
        }
        keep_order(
            replica,
            &header,
            self.check_writable(store, replica, &header, acks),
        )?;

        let producers = replica.log.state().count();
        replica.append(store, &mut batch, now_ms);
        let added = replica.log.state().count() - producers;
        self.count_producers(added);
        let metrics = &mut *self.metrics.borrow_mut();
        metrics.produced_bytes += header.size as u64;
        metrics.produced_records += header.record_count as u64;
        Ok(appended(batch.header.base_offset, header.max_timestamp))
    }

    fn check_writable(
        &self,
        store: &Store,
        replica: &Replica,
        header: &BatchHeader,
        acks: Acks,
    ) -> Result<(), Fault> {
        let partition = replica.partition.borrow();
        // As in Kafka, a minimum above the number of replicas means all of them.
        let needed =
            (replica.settings.borrow().min_insync_replicas as usize).min(partition.replicas.len());
        if acks == Acks::All && partition.in_sync.len() < needed {
            let problem = format!(
                "{} replica(s) are in sync, but min.insync.replicas asks for {needed}.",
                partition.in_sync.len()
            );
            return Err(Fault::new(ErrorCode::NOT_ENOUGH_REPLICAS, problem));
        }
        let is_full = store.spare_bytes() < header.size as i64;
        match (self.is_disk_full.replace(is_full), is_full) {
            (false, true) => tracing::warn!(
                shard = self.index,
                "the disk is full: refusing produces until space is freed"
            ),
            (true, false) => tracing::info!(shard = self.index, "the disk has room again"),
            _ => {}
        }
        if is_full {
            Err(Fault::new(
                ErrorCode::KAFKA_STORAGE_ERROR,
                "The broker's disk is full.",
            ))
        } else {
            Ok(())
        }
    }

    pub(super) async fn announce_flushes(self: Rc<Self>, store: Rc<Store>) {
        loop {
            let mut woken = Vec::new();
            for log in store.next_flushed().await {
                let replica = self.replicas.borrow().get(&log.key()).cloned();
                replica.inspect(|replica| replica.advance(&mut woken));
            }
            self.report_to(woken);
        }
    }
}

/// An unknown producer may start at any sequence. So once one of its batches is refused, those
/// sent behind it must be refused too, until that one is retried.
fn keep_order(
    replica: &Replica,
    header: &BatchHeader,
    writable: Result<(), Fault>,
) -> Result<(), Fault> {
    let turned_away = &mut *replica.turned_away.borrow_mut();
    if header.producer_id < 0 || (turned_away.is_empty() && writable.is_ok()) {
        return writable;
    }
    let is_behind = |&(epoch, sequence): &(i16, i32)| {
        epoch == header.producer_epoch && sequence != header.base_sequence
    };
    if turned_away.get(&header.producer_id).is_some_and(is_behind) {
        return writable.and(Err(explained(ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER)));
    }
    turned_away.remove(&header.producer_id);
    if writable.is_err() && turned_away.len() < MAX_TURNED_AWAY {
        turned_away.insert(
            header.producer_id,
            (header.producer_epoch, header.base_sequence),
        );
    }
    writable
}
