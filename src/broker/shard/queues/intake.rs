//! Reading a partition's log for its queue: new records as they are wanted, and old ones again.

use bytes::{Buf, Bytes};
use twox_hash::XxHash32;

use super::host::{QueueHost, deposed};
use super::stock::Whole;
use ringlane_protocol::ApiError;
use ringlane_protocol::ErrorCode;
use ringlane_protocol::batch::{BatchError, BatchHeader, LooseRecord};
use ringlane_runtime::{now, yield_if_due};
use ringlane_storage::{Plan, ReadError, Want};

const LARGEST_READ_BYTES: usize = 1 << 20;
const SMALLEST_READ_BYTES: usize = 16 << 10;
/// A queue that holds this much in whole batches reads on only if it has nothing to deliver.
const BATCH_BYTES: usize = 2 * LARGEST_READ_BYTES;
/// A queue may track this many records even when the queues' memory is used up.
const ASSURED_RECORDS: usize = 100;

/// Keys that collide are ordered together, so the hash is wide.
fn hash(key: &[u8]) -> u64 {
    u64::from(XxHash32::oneshot(0, key)) << 32 | u64::from(XxHash32::oneshot(1, key))
}

impl QueueHost {
    /// Whether records may be kept that are not needed at once. Tracking them comes first.
    pub fn has_spare_memory(&self) -> bool {
        let pool = &self.shard.pools.queues;
        pool.available() > pool.capacity() / 3
    }

    /// How many more records the queue may be shown.
    fn look_ahead_left(&self) -> usize {
        let queue = self.queue.borrow();
        let limit = self.settings().share_partition_max_look_ahead as usize;
        match self.shard.pools.queues.available() {
            // Dead letters may be owed from anywhere in the stored window.
            _ if queue.is_restoring() => ASSURED_RECORDS.max(limit.saturating_sub(queue.tracked())),
            0 => ASSURED_RECORDS.saturating_sub(queue.tracked()),
            _ => limit.saturating_sub(queue.tracked()),
        }
    }

    pub fn can_take_in(&self) -> bool {
        self.queue.borrow().cursor() < self.end_offset() && self.look_ahead_left() > 0
    }

    /// Forgets the records that retention or DeleteRecords has taken.
    pub fn drop_deleted(&self) {
        let start = self.replica.log.start_offset();
        if self.queue.borrow().start_offset() < start {
            self.change(|queue, _, _| {
                queue.pass(start);
                queue.discard(0..start);
            });
        }
    }

    /// Reads until `wanted` records are ready, if it can, and the first of them is in stock.
    pub async fn replenish(&self, wanted: usize) -> Result<(), ApiError> {
        let _only_reader = self.reading.enter().await;
        self.last_wanted.set(now());
        while !self.is_over() {
            self.drop_deleted();
            let (first, cursor, is_short) = {
                let queue = self.queue.borrow();
                let is_short = queue.is_restoring() || queue.available().len() < wanted;
                (queue.available().first().copied(), queue.cursor(), is_short)
            };
            let is_read = cursor < self.stock.borrow().ahead_end;
            let may_read = first.is_none()
                || self.queue.borrow().is_restoring()
                || (self.has_spare_memory() && self.stock.borrow().batch_bytes() < BATCH_BYTES);
            match first {
                _ if is_short && is_read && self.can_take_in() => self.take_in_batch()?,
                _ if is_short && may_read && self.can_take_in() => {
                    self.make_room();
                    let (batches, end) = self.read(cursor).await?;
                    self.stock.borrow_mut().set_ahead(batches, end);
                }
                Some(first) if !self.stock.borrow().has(first) => self.read_again(first).await?,
                _ => break,
            }
            self.weigh();
            yield_if_due().await;
        }
        Ok(())
    }

    fn make_room(&self) {
        let stock = &mut *self.stock.borrow_mut();
        if stock.batch_bytes() > 2 * BATCH_BYTES || !self.has_spare_memory() {
            stock.forget_batches();
        }
    }

    /// Shows the queue the next batch, or as much of it as the queue may track.
    fn take_in_batch(&self) -> Result<(), ApiError> {
        let (mut left, keeps_records) = (self.look_ahead_left(), self.has_spare_memory());
        let outcome = self.change(|queue, now_ms, settings| {
            let stock = &mut *self.stock.borrow_mut();
            let Some(whole) = stock.next_ahead(queue.cursor()) else {
                queue.pass(stock.ahead_end);
                return Ok(());
            };
            let (offsets, header) = (whole.offsets(), whole.header);
            if !self.is_ordered && header.record_count - 1 == header.last_offset_delta {
                for offset in (queue.cursor().max(offsets.start)..offsets.end).take(left) {
                    queue.admit(offset, None, now_ms, settings);
                }
            } else {
                let batch = whole.batch();
                let (mut records, mut spare) =
                    (batch.records()?, self.shard.pools.queues.available() / 2);
                while left > 0 {
                    let Some(record) = records.next_record()? else {
                        queue.pass(offsets.end);
                        break;
                    };
                    let key = record.key.filter(|_| self.is_ordered).map(hash);
                    if record.offset >= queue.cursor()
                        && queue.admit(record.offset, key, now_ms, settings)
                    {
                        left -= 1;
                        // A small batch can inflate to any size.
                        spare = spare.saturating_sub(record.raw.len());
                        if self.is_ordered && keeps_records && spare > 0 {
                            stock.keep_record(record.offset, LooseRecord::new(&record, &header));
                        }
                    }
                }
            }
            if queue.available().range(offsets).any(|it| !stock.has(*it)) {
                stock.keep_batch(whole);
            }
            Ok(())
        });
        outcome.map_err(unreadable)
    }

    async fn read_again(&self, offset: i64) -> Result<(), ApiError> {
        self.make_room();
        let (batches, end) = self.read(offset).await?;
        self.change(|queue, _, _| {
            // What lies between the batches has been compacted away.
            let mut next = offset;
            for whole in batches {
                let offsets = whole.offsets();
                queue.discard(next..offsets.start.max(next));
                next = offsets.end;
                if queue.available().range(offsets).next().is_some() {
                    self.stock.borrow_mut().keep_batch(whole);
                }
            }
            queue.discard(next..end.max(next));
        });
        Ok(())
    }

    /// The batches that the group may be given from `offset` on, and the offset that they reach.
    pub async fn read(&self, offset: i64) -> Result<(Vec<Whole>, i64), ApiError> {
        let (log, pools) = (&self.replica.log, &self.shard.pools);
        let read = async {
            // A record that was delivered under the other isolation level may lie past the end.
            let is_committed = self.reads_committed() && offset < self.end_offset();
            let generation = log.generation();
            let aborts = match is_committed {
                true => Some(self.store.aborts_from(log, offset).await?),
                false => None,
            };
            let want = Want {
                offset,
                end_offset: (aborts.as_ref()).map_or(self.replica.high_watermark(), |it| {
                    it.until.min(self.end_offset())
                }),
                max_bytes: (pools.queues.available() / 8)
                    .clamp(SMALLEST_READ_BYTES, LARGEST_READ_BYTES),
                at_least_one: true,
                every_batch: false,
            };
            if offset < log.start_offset() || !self.is_current() {
                return Err(ReadError::Gone);
            }
            let slice = match log.plan(want) {
                Plan::Resident(slice) => slice,
                Plan::Stored { memory, .. } => {
                    let _memory = pools.fetches.reserve(memory).await;
                    self.store.read(log, want).await?
                }
            };
            match log.generation() == generation {
                true => Ok((slice, aborts)),
                false => Err(ReadError::recopied()),
            }
        };
        let (slice, aborts) = match read.await {
            Ok((slice, _)) if slice.next_offset <= offset => {
                let message = format!("The log has nothing to read at offset {offset}.");
                return Err(ApiError::new(ErrorCode::OFFSET_NOT_AVAILABLE, message));
            }
            Ok(read) => read,
            Err(ReadError::Gone) if self.is_current() && offset < log.start_offset() => {
                return Ok((Vec::new(), log.start_offset()));
            }
            Err(ReadError::Gone) => return Err(deposed()),
            Err(error) => return Err(ApiError::new(ErrorCode::KAFKA_STORAGE_ERROR, error)),
        };
        let mut bytes = Bytes::from(slice.parts.concat());
        let mut batches = Vec::new();
        while let Ok(header) = BatchHeader::parse(&bytes) {
            let is_aborted = aborts.as_ref().is_some_and(|it| it.of(&header).is_some());
            if header.record_count > 0 && !header.is_control() && !is_aborted {
                batches.push(Whole {
                    header,
                    // A slice would keep its neighbours alive, uncharged.
                    bytes: Bytes::copy_from_slice(&bytes[..header.size]),
                });
            }
            bytes.advance(header.size);
        }
        Ok((batches, slice.next_offset))
    }
}

pub(super) fn unreadable(error: BatchError) -> ApiError {
    ApiError::new(ErrorCode::CORRUPT_MESSAGE, error)
}
