//! Writes the audit topic. Each node writes its own queue, and the topic's leader also copies the outbox.
//!
//! Records leave the queue or the outbox only once the topic has committed them, so a failover can repeat some.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringlane_metadata::{AUDIT_TOPIC, ClusterVersion, Image};
use ringlane_protocol::batch::{BatchBuilder, Compression, Producer};

use ringlane_runtime::{now, sleep, spawn, timeout};
use ringlane_schema::cluster::{AlterAuditOutboxT, AuditEntryT};
use uuid::Uuid;

use super::outbox::ENTRY_BYTES;
use super::tally::WINDOW;
use crate::controller::ControllerRequest;
use crate::internal_client::InternalClient;
use crate::server::LogLimit;
use crate::shard::NodeShared;

const TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_AFTER: Duration = Duration::from_millis(500);
/// Logins that come this close together share a write.
const LINGER: Duration = Duration::from_millis(50);
/// Above what any change takes. A node that is live and has not reported an outcome by then never will.
const INTENT_TIMEOUT: Duration = Duration::from_secs(120);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Writer {
    node: Arc<NodeShared>,
    failures: LogLimit,
}

impl Writer {
    /// It may create the audit topic, so a restore must have ended.
    pub fn start(node: &Arc<NodeShared>, image: &Image) {
        let writer = Rc::new(Self {
            node: node.clone(),
            failures: LogLimit::default(),
        });
        // Other nodes may have the audit log on.
        spawn(writer.clone().copy_outbox_forever());
        if image.settings.audit_log_enable {
            spawn(writer.clone().write_queue_forever());
            spawn(async move {
                loop {
                    sleep(WINDOW).await;
                    writer.node.audit.end_window(&*writer.image().await);
                }
            });
        }
    }

    /// For a node that is about to stop.
    pub async fn flush(node: &NodeShared) {
        node.controller
            .image()
            .inspect(|image| node.audit.end_window(image));
        let emptied = async {
            while node.audit.held_bytes() > 0 {
                sleep(LINGER).await;
            }
        };
        timeout(FLUSH_TIMEOUT, emptied).await;
    }

    async fn image(&self) -> Arc<Image> {
        self.node
            .controller
            .until(|image| image.version() >= ClusterVersion::V2)
            .await
    }

    async fn write_queue_forever(self: Rc<Self>) {
        // This creates the topic, or brings its retention up to date.
        self.image().await;
        while let Err(problem) = self.remove(Vec::new()).await {
            self.pause_after(problem).await;
        }
        loop {
            self.node.audit.until_not_empty().await;
            if self.node.audit.held_bytes() < ENTRY_BYTES {
                sleep(LINGER).await;
            }
            let records = self.node.audit.oldest(ENTRY_BYTES);
            match self.append(records.iter()).await {
                Ok(()) => self.node.audit.remove(records.len()),
                Err(problem) => self.pause_after(problem).await,
            }
        }
    }

    async fn copy_outbox_forever(self: Rc<Self>) {
        let controller = &self.node.controller;
        let mut first_seen = BTreeMap::<Uuid, Instant>::new();
        loop {
            let has_work = |image: &Image| {
                !image.audit.entries().is_empty() && image.audit_leader() == Some(image.node_id)
            };
            let image = controller.until(has_work).await;
            first_seen.retain(|id, _| image.audit.entries().contains_key(id));
            let mut is_due = |id: Uuid, entry: &AuditEntryT| {
                entry.under_way_on.as_ref().is_none_or(|session| {
                    image.broker_of(session.into()).is_none()
                        || now() - *first_seen.entry(id).or_insert_with(now) >= INTENT_TIMEOUT
                })
            };
            let (mut due, mut bytes) = (Vec::new(), 0);
            for (&id, entry) in image.audit.entries() {
                if bytes < ENTRY_BYTES && is_due(id, entry) {
                    bytes += entry.records.iter().map(String::len).sum::<usize>();
                    due.push(entry);
                }
            }
            let index = image.index;
            let copied = async {
                self.append(due.iter().flat_map(|it| &it.records)).await?;
                self.remove(due.iter().map(|it| Uuid::from(&it.id)).collect())
                    .await
            };
            if due.is_empty() {
                timeout(
                    INTENT_TIMEOUT / 10,
                    controller.until(move |it| it.index > index),
                )
                .await;
            } else if let Err(problem) = copied.await {
                self.pause_after(problem).await;
            }
        }
    }

    async fn remove(&self, ids: Vec<Uuid>) -> Result<(), String> {
        let request = AlterAuditOutboxT {
            added: None,
            is_repair: false,
            removed: ids.into_iter().map(Into::into).collect(),
        };
        let request = ControllerRequest::AlterAuditOutbox(Box::new(request));
        (self.node.controller.request(request, TIMEOUT).await)
            .map(drop)
            .map_err(|it| it.to_string())
    }

    async fn append(&self, records: impl Iterator<Item = &String>) -> Result<(), String> {
        let image = self.image().await;
        let leader = image.audit_leader().ok_or("it has no leader")?;
        let time = self.node.time();
        let mut batch = BatchBuilder::new(Compression::None);
        records.for_each(|record| batch.push(time.0, None, Some(record.as_bytes()), &[]));
        let outcome = InternalClient::Through(&self.node.shards[0])
            .produce(
                leader,
                (AUDIT_TOPIC, 0),
                batch.finish(Producer::NONE),
                TIMEOUT,
            )
            .await;
        match outcome.ok_or("its leader does not answer")?.error_code {
            code if code.is_ok() => Ok(()),
            code => Err(code.to_string()),
        }
    }

    async fn pause_after(&self, problem: String) {
        if self.failures.admit_first() {
            tracing::warn!(
                topic = AUDIT_TOPIC,
                problem,
                "audit records are waiting for their topic"
            );
        }
        sleep(RETRY_AFTER).await;
    }
}
