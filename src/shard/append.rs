//! Appending producers' batches, and acknowledging them once they are flushed or committed.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use super::replica::Replica;
use super::{Acks, Append, Appended, Shard, Store};
use crate::cluster::Fault;
use crate::partition::Admission;
use crate::protocol::ErrorCode;
use crate::protocol::batch::{Batch, BatchHeader};
use crate::runtime::{ReplyTo, breathe, sleep, spawn, wall_ms};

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
        ErrorCode::REQUEST_TIMED_OUT => {
            "Not every in-sync replica had the records in time. They may yet be committed."
        }
        ErrorCode::NOT_ENOUGH_REPLICAS_AFTER_APPEND => {
            "Too few replicas stayed in sync. The records may yet be committed."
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
            deadline,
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
                    let (receipt, log) = (receipt.clone(), &replica.log);
                    let waiter = move |reached: Result<(), ErrorCode>| {
                        if let Err(code) = reached {
                            receipt.outcomes.borrow_mut()[place] = Err(explained(code));
                        }
                    };
                    // A duplicate waits as its original does.
                    match acks {
                        Acks::All if appended.base_offset >= replica.high_watermark() => {
                            replica.when_committed(Some(deadline), waiter)
                        }
                        Acks::Leader if appended.base_offset >= log.flushed_offset() => {
                            replica.flush_waiters.add(log.end_offset(), None, waiter)
                        }
                        _ => {}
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

        replica.append(store, &mut batch, now_ms);
        if replica.log.state().count() != replica.producers_counted.get() {
            self.count_producers(replica);
        }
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
        if self.is_draining.get() && partition.in_sync.len() > 1 {
            Err(Fault::new(
                ErrorCode::NOT_LEADER_OR_FOLLOWER,
                "This broker is handing the partition over.",
            ))
        } else if acks == Acks::All && !partition.can_commit() {
            let problem = format!(
                "{} replica(s) are in sync, but min.insync.replicas asks for {}.",
                partition.in_sync.len(),
                partition.min_in_sync
            );
            Err(Fault::new(ErrorCode::NOT_ENOUGH_REPLICAS, problem))
        } else if !self.has_disk_space(store, header.size) {
            Err(Fault::new(
                ErrorCode::KAFKA_STORAGE_ERROR,
                "The broker's disk is full.",
            ))
        } else {
            Ok(())
        }
    }

    pub(super) fn has_disk_space(&self, store: &Store, bytes: usize) -> bool {
        let is_full = store.spare_bytes() < bytes as i64;
        match (self.is_disk_full.replace(is_full), is_full) {
            (false, true) => tracing::warn!(
                shard = self.index,
                "the disk is full: refusing produces until space is freed"
            ),
            (true, false) => tracing::info!(shard = self.index, "the disk has room again"),
            _ => {}
        }
        !is_full
    }

    /// A record that is still on its way when leadership moves would be sent again by its producer.
    pub(super) async fn drain(self: Rc<Self>, reply: ReplyTo<()>) {
        self.is_draining.set(true);
        for replica in self.all_replicas() {
            let end_offset = replica.log.end_offset();
            while replica.leads()
                && replica.partition.borrow().can_commit()
                && replica.high_watermark() < end_offset
            {
                sleep(Duration::from_millis(2)).await;
            }
        }
        reply.send(());
    }

    pub(super) async fn announce_flushes(self: Rc<Self>, store: Rc<Store>) {
        loop {
            let mut woken = Vec::new();
            for log in store.next_flushed().await {
                let replica = self.replicas.borrow().get(&log.key()).cloned();
                match replica {
                    Some(replica) if replica.leads() => replica.advance(&mut woken),
                    Some(replica) => self.note_flush(&store, &replica, &mut woken),
                    None => {}
                }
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
