//! This node's copy of the registry: it reads the committed records of the registry's topic, and appends to it.

use std::cell::{Cell, Ref, RefCell};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use bytes::Bytes;
use ringlane_metadata::{Image, Partition, REGISTRY_TOPIC};
use ringlane_protocol::batch::{self, Batch, BatchBuilder, Compression, Producer};
use ringlane_protocol::messages::*;
use ringlane_protocol::{ErrorCode, LeaderEpoch};
use ringlane_registry::{Catalog, Change, Entry};
use ringlane_runtime::{Charge, Signal, now, random_id, sleep, timeout, timeout_at, yield_if_due};
use uuid::Uuid;

use super::end_lookup::EndLookup;
use crate::controller::ControllerRequest;
use crate::internal_client::{InternalClient, Lookups};
use crate::server::LogLimit;
use crate::shard::NodeShared;

const FETCH_WAIT: Duration = Duration::from_secs(5);
const FETCH_BYTES: i32 = 1 << 20;
const CALL_TIMEOUT: Duration = Duration::from_secs(3);
const RETRY_AFTER: Duration = Duration::from_millis(100);

/// The last batch that has been applied.
#[derive(Clone, Copy)]
struct Mark {
    base_offset: i64,
    next_offset: i64,
    checksum: u32,
    /// The leader's, when the batch was last seen in the log.
    seen_in: LeaderEpoch,
}

pub(super) struct Replica {
    pub node: Arc<NodeShared>,
    catalog: RefCell<Catalog>,
    mark: Cell<Option<Mark>>,
    /// The copy has reached the end of the log at some time.
    pub has_caught_up: Cell<bool>,
    /// The entry that this node is appending, and whether it has taken effect.
    own: Cell<(Uuid, bool)>,
    advanced: Signal,
    end: EndLookup,
    memory: RefCell<Charge>,
    failures: LogLimit,
}

fn partition_in(image: &Image) -> Option<&Arc<Partition>> {
    image.topic(REGISTRY_TOPIC)?.partition(0)
}

fn new_catalog(node: &NodeShared) -> Catalog {
    Catalog::new(node.memory.parsed_schemas(), node.memory.parsed_record())
}

impl Replica {
    pub fn new(node: Arc<NodeShared>) -> Self {
        let (mark, has_caught_up, own, advanced, end, failures) = Default::default();
        let (catalog, memory) = (
            new_catalog(&node).into(),
            node.accounts.metadata_pool().overdraw(0).into(),
        );
        Self {
            node,
            catalog,
            mark,
            has_caught_up,
            own,
            advanced,
            end,
            memory,
            failures,
        }
    }

    pub fn catalog(&self) -> Ref<'_, Catalog> {
        self.catalog.borrow()
    }

    fn client(&self) -> InternalClient<'_> {
        InternalClient::Through(&self.node.shards[0])
    }

    fn next_offset(&self) -> i64 {
        self.mark.get().map_or(0, |it| it.next_offset)
    }

    pub async fn follow_forever(&self) {
        self.node
            .controller
            .until(|image| partition_in(image).is_some())
            .await;
        loop {
            if let Err(problem) = self.fetch().await {
                if self.failures.admit_first() {
                    tracing::info!(
                        topic = REGISTRY_TOPIC,
                        problem,
                        "the schema registry cannot read its topic for now"
                    );
                }
                sleep(RETRY_AFTER).await;
            }
        }
    }

    async fn fetch(&self) -> Result<(), String> {
        let partition = partition_in(&self.node.image())
            .ok_or("it does not exist")?
            .clone();
        // After an unclean election the log may have other records than those that were applied.
        let doubted = self
            .mark
            .get()
            .filter(|it| it.seen_in != partition.leader_epoch);
        let wanted = FetchPartition {
            fetch_offset: doubted.map_or(self.next_offset(), |it| it.base_offset),
            current_leader_epoch: partition.leader_epoch.0,
            partition_max_bytes: FETCH_BYTES,
            ..Default::default()
        };
        let topics = vec![FetchTopic {
            topic_id: partition.key().topic_id,
            partitions: vec![wanted],
            ..Default::default()
        }];
        let max_wait_ms = doubted.map_or(FETCH_WAIT, |_| RETRY_AFTER).as_millis() as i32;
        let request = FetchRequest {
            topics,
            max_bytes: FETCH_BYTES,
            min_bytes: 1,
            max_wait_ms,
            ..Default::default()
        };
        let response = self
            .client()
            .call(
                partition.leader.ok_or("it has no leader")?,
                &request,
                FETCH_WAIT + CALL_TIMEOUT,
            )
            .await;
        let data = response
            .and_then(|mut it| it.responses.pop()?.partitions.pop())
            .ok_or("its leader does not answer")?;
        let batches: Vec<Batch> = data
            .records
            .0
            .iter()
            .flat_map(batch::batches)
            .collect::<Result<_, _>>()
            .map_err(|it| it.to_string())?;
        let is_lost = match (data.error_code, doubted, batches.first()) {
            (ErrorCode::OFFSET_OUT_OF_RANGE, ..) => true,
            (ErrorCode::NONE, Some(mark), Some(first)) => {
                first.header.checksum(&first.body) != mark.checksum
            }
            // A new leader may only be waiting for its followers, and then gives no end offset.
            (ErrorCode::NONE, Some(mark), None) => self
                .end_offset()
                .await
                .is_ok_and(|end| end <= mark.base_offset),
            (ErrorCode::NONE, None, _) => false,
            (code, ..) => return Err(code.to_string()),
        };
        if is_lost && self.mark.take().is_some() {
            tracing::warn!(
                topic = REGISTRY_TOPIC,
                "the schema registry's topic has lost records, so it is read anew"
            );
            self.catalog.replace(new_catalog(&self.node));
            self.node.registry.0.generation.fetch_add(1, Relaxed);
        } else if is_lost {
            return Err("it does not start at offset 0".into());
        }
        for batch in batches.iter().filter(|_| !is_lost) {
            self.apply(batch, partition.leader_epoch)?;
            yield_if_due().await;
        }
        self.has_caught_up
            .update(|it| !is_lost && (it || self.next_offset() >= data.high_watermark));
        self.account();
        self.advanced.notify();
        Ok(())
    }

    /// Applying a batch again does nothing.
    fn apply(&self, batch: &Batch, seen_in: LeaderEpoch) -> Result<(), String> {
        let mut records = batch.records().map_err(|it| it.to_string())?;
        while let Some(record) = records.next_record().map_err(|it| it.to_string())? {
            let entry: Entry = serde_json::from_slice(record.value.unwrap_or_default())
                .map_err(|it| format!("offset {} cannot be read: {it}", record.offset))?;
            let (id, catalog) = (entry.id, &mut *self.catalog.borrow_mut());
            let withdraws = entry
                .changes
                .iter()
                .any(|it| matches!(it, Change::Deletion { .. }));
            if catalog.apply(entry) {
                self.node
                    .registry
                    .0
                    .generation
                    .fetch_add(withdraws.into(), Relaxed);
                self.own
                    .update(|(own, has_effect)| (own, has_effect || own == id));
            }
        }
        let header = &batch.header;
        self.mark.set(Some(Mark {
            base_offset: header.base_offset,
            next_offset: header.next_offset(),
            checksum: header.checksum(&batch.body),
            seen_in,
        }));
        Ok(())
    }

    pub fn account(&self) {
        let (catalog, shared) = (self.catalog(), &self.node.registry.0);
        self.memory.borrow_mut().resize(catalog.held_bytes());
        shared
            .schemas
            .store(catalog.state().schema_count(), Relaxed);
        shared.bytes.store(catalog.held_bytes(), Relaxed);
    }

    async fn end_offset(&self) -> Result<i64, String> {
        let image = self.node.image();
        if partition_in(&image).is_none() {
            // A node that hears no controller would not know of a new topic.
            return self
                .node
                .controller
                .health()
                .has_controller
                .then_some(0)
                .ok_or("this node hears no controller".into());
        }
        let mut ends = Lookups {
            client: self.client(),
            image: &image,
        }
        .offsets([(REGISTRY_TOPIC, 0)].into(), LATEST)
        .await;
        ends.pop_first()
            .map(|it| it.1.0)
            .ok_or(format!("{REGISTRY_TOPIC} has no working leader"))
    }

    /// Waits until the copy has every change that had been acknowledged when this was called.
    pub async fn catch_up(&self, deadline: Instant) -> Result<(), String> {
        let end = loop {
            match self.end.get(self.end_offset()).await {
                Err(_) if now() + RETRY_AFTER < deadline => sleep(RETRY_AFTER).await,
                outcome => break outcome?,
            }
        };
        timeout_at(deadline, self.advanced.until(|| self.next_offset() >= end))
            .await
            .ok_or(format!("this node is still reading {REGISTRY_TOPIC}"))
    }

    /// For changes that were decided on the present state. False if another node's came first. After an error they may
    /// or may not take effect. Only one call may be under way.
    pub async fn append(&self, changes: Vec<Change>, deadline: Instant) -> Result<bool, String> {
        let entry = Entry {
            sequence: self.catalog().state().sequence() + 1,
            id: random_id(),
            changes,
        };
        self.own.set((entry.id, false));
        let mut batch = BatchBuilder::new(Compression::None);
        batch.push(
            self.node.time().0,
            None,
            Some(&serde_json::to_vec(&entry).expect("an entry is JSON")),
            &[],
        );
        let batch = batch.finish(Producer::NONE);
        let is_decided = || self.catalog().state().sequence() >= entry.sequence;
        loop {
            let outcome = self.produce(batch.clone()).await;
            if timeout(
                if outcome.is_ok() {
                    CALL_TIMEOUT
                } else {
                    RETRY_AFTER
                },
                self.advanced.until(is_decided),
            )
            .await
            .is_some()
            {
                return Ok(self.own.get().1);
            } else if now() >= deadline {
                return Err(outcome
                    .err()
                    .unwrap_or(format!("this node cannot read {REGISTRY_TOPIC}")));
            }
        }
    }

    async fn produce(&self, batch: Bytes) -> Result<(), String> {
        let mut image = self.node.image();
        if partition_in(&image).is_none() {
            let creation = ControllerRequest::CreateRegistryTopic(Box::default());
            image = self
                .node
                .controller
                .request(creation, CALL_TIMEOUT)
                .await
                .map_err(|it| it.to_string())?;
        }
        // A client of the first release could create a topic of this name.
        if image
            .topic(REGISTRY_TOPIC)
            .is_some_and(|it| it.settings.retention_ms != -1 || it.settings.retention_bytes != -1)
        {
            return Err(format!(
                "a client has created {REGISTRY_TOPIC}, and its retention would delete schemas"
            ));
        }
        let leader = partition_in(&image)
            .and_then(|it| it.leader)
            .ok_or(format!("{REGISTRY_TOPIC} has no leader"))?;
        match self
            .client()
            .produce(leader, (REGISTRY_TOPIC, 0), batch, CALL_TIMEOUT / 2)
            .await
        {
            Some(it) if it.error_code.is_ok() => Ok(()),
            Some(it) => Err(format!("{REGISTRY_TOPIC} answers {}", it.error_code)),
            None => Err(format!("the leader of {REGISTRY_TOPIC} does not answer")),
        }
    }
}
