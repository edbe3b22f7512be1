//! Reading given partitions: one fetch session (KIP-227) and one long poll for each leader.
//!
//! Each partition's batches arrive in order, once, and with their checksums verified.

use std::collections::{HashMap, HashSet};
use std::future::poll_fn;
use std::task::{Context, Poll};
use std::time::Duration;

use ringlane_protocol::ErrorCode;
use ringlane_protocol::batch::{Batch, BatchError, Marker, batches};
use ringlane_protocol::messages::*;
use tokio::time::Instant;
use uuid::Uuid;

use super::error::check;
use super::{Backoff, Client, Connection, Error, Offsets, Position, Result, TopicPartition};

// The defaults of Kafka's Java consumer.
const MAX_WAIT: Duration = Duration::from_millis(500);
const PARTITION_BYTES: i32 = 1 << 20;
const RESPONSE_BYTES: i32 = 50 << 20;

/// What one response held for one partition.
pub struct Fetched {
    /// The partition's index among the offsets that the fetcher was given.
    pub slot: usize,
    /// The first batch may hold records before this offset, which the reader must pass over.
    pub from_offset: i64,
    pub next_offset: i64,
    /// Control batches are left out, and with `read_committed` so are the batches of aborted transactions.
    pub batches: Vec<Batch>,
}

pub struct Fetcher {
    client: Client,
    isolation_level: i8,
    /// Sorted by partition.
    slots: Vec<Slot>,
    /// One session for each leader, or none after a failure.
    sessions: Vec<Session>,
    /// The slots whose offsets a leader no longer has.
    out_of_range: Vec<usize>,
    backoff: Backoff,
    reconnect_at: Instant,
}

struct Slot {
    partition: TopicPartition,
    topic_id: Option<Uuid>,
    offset: i64,
}

struct Session {
    connection: Connection,
    isolation_level: i8,
    id: i32,
    epoch: i32,
    slots: Vec<usize>,
    /// Each topic's name by its id, for the versions that answer with ids.
    names: HashMap<Uuid, String>,
}

impl Fetcher {
    pub async fn open(client: &Client, offsets: &Offsets) -> Result<Self> {
        Self::open_isolated(client, offsets, false).await
    }

    pub async fn open_isolated(
        client: &Client,
        offsets: &Offsets,
        read_committed: bool,
    ) -> Result<Self> {
        let slot = |(partition, &offset): (&TopicPartition, _)| Slot {
            partition: partition.clone(),
            topic_id: None,
            offset,
        };
        let mut fetcher = Self {
            client: client.clone(),
            isolation_level: read_committed.into(),
            slots: offsets.iter().map(slot).collect(),
            sessions: Vec::new(),
            out_of_range: Vec::new(),
            backoff: Backoff::new(client.timeout()),
            reconnect_at: Instant::now(),
        };
        client.retry(async || fetcher.connect().await).await?;
        Ok(fetcher)
    }

    pub fn partition(&self, slot: usize) -> &TopicPartition {
        &self.slots[slot].partition
    }

    /// Waits until some partition moves on, with the next fetch already sent. Can be cancelled.
    ///
    /// Records that retention removed before they were read are passed over.
    pub async fn next(&mut self) -> Result<Vec<Fetched>> {
        let mut fetched = Vec::new();
        while fetched.is_empty() {
            let outcome = if !self.out_of_range.is_empty() {
                self.skip_removed(&mut fetched).await
            } else if self.sessions.is_empty() && !self.slots.is_empty() {
                tokio::time::sleep_until(self.reconnect_at).await;
                self.connect().await
            } else {
                poll_fn(|context| self.poll_sessions(context, &mut fetched)).await
            };
            if let Err(error) = outcome {
                self.sessions.clear();
                self.reconnect_at = Instant::now() + self.backoff.after(error)?;
            }
        }
        Ok(fetched)
    }

    async fn skip_removed(&mut self, fetched: &mut Vec<Fetched>) -> Result<()> {
        self.sessions.clear();
        let lost: Vec<_> = self
            .out_of_range
            .iter()
            .map(|&slot| self.partition(slot).clone())
            .collect();
        let starts = self.client.offsets(&lost, Position::Start).await?;
        for index in self.out_of_range.drain(..) {
            let slot = &mut self.slots[index];
            let start = starts[&slot.partition];
            if slot.offset >= start {
                let message = format!("offset {} is past the end", slot.offset);
                check(ErrorCode::OFFSET_OUT_OF_RANGE, Some(&message), || {
                    slot.partition.to_string()
                })?;
            }
            fetched.push(Fetched {
                slot: index,
                from_offset: start,
                next_offset: start,
                batches: Vec::new(),
            });
            slot.offset = start;
        }
        Ok(())
    }

    async fn connect(&mut self) -> Result<()> {
        let partitions: Vec<_> = self
            .slots
            .iter()
            .map(|slot| slot.partition.clone())
            .collect();
        let (leaders, topics) = self.client.by_leader(&partitions).await?;
        for slot in &mut self.slots {
            let id = topics[slot.partition.topic.as_str()].id;
            if *slot.topic_id.get_or_insert(id) != id {
                return Err(Error::TopicReplaced(slot.partition.topic.clone()));
            }
        }
        let mut sessions = Vec::new();
        for (leader, led) in leaders {
            let slots: Vec<_> = led
                .iter()
                .filter_map(|led| partitions.binary_search(led).ok())
                .collect();
            let mut session = Session {
                connection: self.client.open(leader).await?,
                isolation_level: self.isolation_level,
                id: 0,
                epoch: 0,
                slots,
                names: topics
                    .values()
                    .map(|topic| (topic.id, topic.name.clone()))
                    .collect(),
            };
            session.request(&self.slots, &[])?;
            sessions.push(session);
        }
        self.sessions = sessions;
        Ok(())
    }

    /// Ready once a response has been taken in, even an empty one.
    fn poll_sessions(
        &mut self,
        context: &mut Context,
        fetched: &mut Vec<Fetched>,
    ) -> Poll<Result<()>> {
        let mut outcome = Poll::Pending;
        for session in &mut self.sessions {
            let Poll::Ready(response) =
                session.connection.poll_response::<FetchRequest>(context)?
            else {
                continue;
            };
            let first = fetched.len();
            session.accept(response, &mut self.slots, fetched, &mut self.out_of_range)?;
            let moved: Vec<_> = fetched[first..]
                .iter()
                .map(|fetched| fetched.slot)
                .collect();
            session.request(&self.slots, &moved)?;
            if let Poll::Ready(flushed) = session.connection.poll_flush(context) {
                flushed?;
            }
            self.backoff.succeeded();
            outcome = Poll::Ready(Ok(()));
        }
        outcome
    }
}

impl Session {
    /// Queues the next fetch. Within a session it names only the partitions that `moved`.
    fn request(&mut self, slots: &[Slot], moved: &[usize]) -> Result<()> {
        if self.id == 0 {
            // Without a session the broker fills the response in the order asked, so the order rotates to
            // starve no partition.
            let last_served = moved
                .last()
                .and_then(|last| self.slots.iter().position(|slot| slot == last));
            self.slots
                .rotate_left(last_served.map_or(0, |position| position + 1));
        }
        let named = if self.id == 0 { &self.slots } else { moved };
        let entries = named.iter().map(|&slot| &slots[slot]).map(|slot| {
            let entry = FetchPartition {
                partition: slot.partition.partition,
                fetch_offset: slot.offset,
                partition_max_bytes: PARTITION_BYTES,
                ..Default::default()
            };
            (
                (&slot.partition.topic, slot.topic_id.unwrap_or_default()),
                entry,
            )
        });
        let request = FetchRequest {
            max_wait_ms: MAX_WAIT.as_millis() as i32,
            min_bytes: 1,
            max_bytes: RESPONSE_BYTES,
            isolation_level: self.isolation_level,
            session_id: self.id,
            session_epoch: self.epoch,
            topics: by_topic(entries)
                .map(|((name, topic_id), partitions)| FetchTopic {
                    topic: name.clone(),
                    topic_id,
                    partitions,
                })
                .collect(),
            ..Default::default()
        };
        self.connection.enqueue(&request, MAX_WAIT)
    }

    fn accept(
        &mut self,
        response: FetchResponse,
        slots: &mut [Slot],
        fetched: &mut Vec<Fetched>,
        out_of_range: &mut Vec<usize>,
    ) -> Result<()> {
        check(response.error_code, None, || "a fetch".to_owned())?;
        self.id = response.session_id;
        self.epoch = if self.id == 0 {
            0
        } else {
            self.epoch.checked_add(1).unwrap_or(1)
        };
        for topic in response.responses {
            let name = match self.names.get(&topic.topic_id) {
                Some(name) if topic.topic.is_empty() => name,
                _ => &topic.topic,
            };
            for data in topic.partitions {
                let position = slots.binary_search_by_key(&(name, data.partition_index), |slot| {
                    (&slot.partition.topic, slot.partition.partition)
                });
                match position {
                    Ok(index) if data.error_code == ErrorCode::OFFSET_OUT_OF_RANGE => {
                        out_of_range.push(index)
                    }
                    Ok(index) => fetched.extend(slots[index].accept(index, &data)?),
                    Err(_) => {}
                }
            }
        }
        Ok(())
    }
}

impl Slot {
    fn accept(&mut self, slot: usize, data: &PartitionData) -> Result<Option<Fetched>> {
        check(data.error_code, None, || self.partition.to_string())?;
        let mut fetched = Fetched {
            slot,
            from_offset: self.offset,
            next_offset: self.offset,
            batches: Vec::new(),
        };
        let mut ahead: Vec<_> = data.aborted_transactions.iter().flatten().collect();
        ahead.sort_unstable_by_key(|aborted| -aborted.first_offset);
        let mut aborting = HashSet::new();
        for batch in data.records.0.iter().flat_map(batches) {
            let batch = batch
                .and_then(|batch| {
                    batch
                        .checksum_matches()
                        .then_some(batch)
                        .ok_or(BatchError::BadChecksum)
                })
                .map_err(|cause| Error::BadRecords {
                    subject: format!("offset {} in {}", fetched.next_offset, self.partition),
                    cause,
                })?;
            fetched.next_offset = fetched.next_offset.max(batch.header.next_offset());
            let header = batch.header;
            while let Some(begun) = ahead.pop_if(|it| it.first_offset <= header.last_offset()) {
                aborting.insert(begun.producer_id);
            }
            if Marker::read(&header, &batch.body).is_some_and(|marker| !marker.commits) {
                aborting.remove(&header.producer_id);
            }
            let is_aborted = header.is_transactional() && aborting.contains(&header.producer_id);
            if !header.is_control() && !is_aborted {
                fetched.batches.push(batch);
            }
        }
        self.offset = fetched.next_offset;
        Ok((fetched.next_offset > fetched.from_offset).then_some(fetched))
    }
}
