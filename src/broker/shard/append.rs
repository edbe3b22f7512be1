//! Appending producers' batches, and acknowledging them once they are flushed or committed.

use std::rc::Rc;
use std::time::Duration;

use super::receipt::Receipt;
use super::replica::Replica;
use super::{Acks, Append, Appended, Offer, SMALL_FRAME_BYTES, Shard, Store};
use ringlane_common::metrics::Flow;
use ringlane_metadata::Time;
use ringlane_protocol::ApiError;
use ringlane_protocol::ErrorCode;
use ringlane_protocol::batch::BatchHeader;
use ringlane_runtime::{ReplyTo, sleep, spawn, yield_if_due};
use ringlane_storage::Admission;

pub(super) fn explained(code: ErrorCode) -> ApiError {
    let message = match code {
        ErrorCode::KAFKA_STORAGE_ERROR => {
            "The partition's storage is damaged; see the broker's log."
        }
        ErrorCode::UNKNOWN_TOPIC_OR_PARTITION => "The topic has been deleted.",
        ErrorCode::INVALID_PRODUCER_EPOCH => "The producer has written with a newer epoch.",
        ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER => {
            "The batch's sequence number does not follow the producer's last."
        }
        ErrorCode::INVALID_TXN_STATE | ErrorCode::TRANSACTION_ABORTABLE => {
            "The batch does not belong to the producer's open transaction."
        }
        ErrorCode::INVALID_PRODUCER_ID_MAPPING => {
            "The transactional id has expired, or is not this producer's."
        }
        ErrorCode::NOT_ENOUGH_REPLICAS | ErrorCode::CONCURRENT_TRANSACTIONS => {
            "The transaction's coordinator has not yet confirmed the partition."
        }
        ErrorCode::REQUEST_TIMED_OUT => {
            "Not every in-sync replica had the records in time. They may yet be committed."
        }
        ErrorCode::NOT_ENOUGH_REPLICAS_AFTER_APPEND => {
            "Too few replicas stayed in sync. The records may yet be committed."
        }
        _ => "This broker does not lead the partition.",
    };
    ApiError::new(code, message)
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
            yield_if_due().await;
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
        let receipt = Receipt::new(batches.len(), reply);
        let time = self.time();
        let bytes: usize = batches.iter().map(|offer| offer.batch.header.size).sum();
        if let Some(store) = self.store.clone().filter(|_| bytes > SMALL_FRAME_BYTES) {
            // It may overfill the cache. Keeping its frame charged until then holds the next one back.
            let frame = batches[0].batch.body.clone();
            spawn(async move {
                store.settled().await;
                store.until_room().await;
                drop(frame);
            });
        }
        for (place, mut offer) in batches.into_iter().enumerate() {
            let (key, header) = (offer.key, offer.batch.header);
            let refused_here = self.refusals.borrow_mut().ahead_of(key, &header);
            offer.refused_ahead = offer.refused_ahead.or(refused_here);
            let outcome =
                self.serving(offer.key)
                    .map_err(explained)
                    .and_then(|(replica, store)| {
                        let appended = self.append_one(store, &replica, offer, acks, time)?;
                        Ok((replica, appended))
                    });
            match outcome {
                Ok((replica, appended)) => {
                    let (waiter, log) = (receipt.waiter(place, appended), &replica.log);
                    // A duplicate waits as its original does.
                    match acks {
                        Acks::All if appended.base_offset >= replica.high_watermark() => {
                            replica.when_committed(Some(deadline), waiter)
                        }
                        Acks::Leader if appended.base_offset >= log.flushed_offset() => {
                            replica.flush_waiters.add(log.end_offset(), None, waiter)
                        }
                        _ => waiter(Ok(())),
                    }
                }
                Err(fault) => {
                    self.refusals.borrow_mut().note(key, &header, fault.code);
                    receipt.refuse(place, fault)
                }
            }
        }
    }

    fn append_one(
        &self,
        store: &Store,
        replica: &Replica,
        Offer {
            mut batch,
            verification,
            refused_ahead,
            ..
        }: Offer,
        acks: Acks,
        time: Time,
    ) -> Result<Appended, ApiError> {
        // The time that the connection's shard gave it may be before that of the batch ahead.
        if batch.header.has_log_append_time() && batch.header.max_timestamp < time.ms {
            batch.header.max_timestamp = time.ms;
            batch.seal();
        }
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
        let admission = verification
            .transpose()
            .map(|it| replica.log.state().admit(&header, it));
        let may_skip_ahead = || match admission {
            Ok(Admission::New) => !replica.log.state().knows_sequence(&header),
            _ => admission == Ok(Admission::Refused(ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER)),
        };
        if let Some(code) = refused_ahead.filter(|_| may_skip_ahead()) {
            let problem = "An earlier batch of this producer was refused, and must come first.";
            return Err(ApiError::new(code, problem));
        }
        match admission {
            Ok(Admission::New) => self.check_writable(store, replica, &header, acks)?,
            Ok(Admission::Duplicate {
                base_offset,
                max_timestamp,
            }) => return Ok(appended(base_offset, max_timestamp)),
            Ok(Admission::Unverified) => return Err(explained(ErrorCode::NOT_ENOUGH_REPLICAS)),
            Ok(Admission::Refused(code)) | Err(code) => return Err(explained(code)),
        }

        replica.append(store, &mut batch, self.append_ms(time));
        if header.producer_id >= 0 {
            self.count_producers(replica);
        }
        let flow = Flow::produced(header.size, header.record_count);
        (self.traffic.borrow_mut()).count_partition(replica.log.key(), flow);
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
    ) -> Result<(), ApiError> {
        let partition = replica.partition.borrow();
        if self.is_draining.get() && partition.isr.len() > 1 {
            Err(ApiError::new(
                ErrorCode::NOT_LEADER_OR_FOLLOWER,
                "This broker is handing the partition over.",
            ))
        } else if self.is_cut_off_from(&partition) {
            Err(ApiError::new(
                ErrorCode::NOT_LEADER_OR_FOLLOWER,
                "This broker is cut off from the others, which may have elected another leader.",
            ))
        } else if acks == Acks::All && !partition.has_min_isr() {
            let problem = format!(
                "{} replica(s) are in sync, but min.insync.replicas asks for {}.",
                partition.isr.len(),
                partition.min_isr
            );
            Err(ApiError::new(ErrorCode::NOT_ENOUGH_REPLICAS, problem))
        } else if !self.has_disk_space(store, header.size) {
            Err(ApiError::new(
                ErrorCode::KAFKA_STORAGE_ERROR,
                "The broker's disk is full.",
            ))
        } else if let Some(node) = self.full_follower(&partition).filter(|_| acks == Acks::All) {
            let problem =
                format!("The disk of broker {node}, which must have the records, is full.");
            Err(ApiError::new(ErrorCode::NOT_ENOUGH_REPLICAS, problem))
        } else if !self.has_room_for_producer() && replica.log.state().is_of_new_producer(header) {
            // Of the errors that say nothing was stored, this is one that every client retries.
            Err(ApiError::new(
                ErrorCode::NOT_ENOUGH_REPLICAS,
                "The broker has no memory for another idempotent producer until others expire.",
            ))
        } else {
            Ok(())
        }
    }

    /// A record that is still on its way when leadership moves would be sent again by its producer.
    pub(super) async fn drain(self: Rc<Self>, reply: ReplyTo<()>) {
        self.is_draining.set(true);
        for replica in self.all_replicas() {
            let end_offset = replica.log.end_offset();
            while replica.leads()
                && replica.partition.borrow().has_min_isr()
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
