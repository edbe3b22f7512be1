//! Records a change in the audit outbox: first the intent, and then, before the change is acknowledged, the outcome in
//! its place. An intent that is never replaced reaches the audit topic with the outcome `unknown`.

use std::time::Duration;

use ringlane_metadata::ClusterVersion;
use ringlane_protocol::{ApiError, ApiKey, ErrorCode, Timestamp};
use ringlane_runtime::{now, random_id, sleep, timeout};
use ringlane_schema::cluster::{AlterAuditOutboxT, AuditEntryT};
use uuid::Uuid;

use super::{Actor, Change, Event, Kind, Outcome};
use crate::controller::ControllerRequest;
use crate::shard::ShardContext;

/// An entry ends with the record that brings it to this size.
pub(super) const ENTRY_BYTES: usize = 256 << 10;
/// Long enough for the voters to elect another controller.
const TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_AFTER: Duration = Duration::from_millis(50);
/// A new cluster's version rises just after its nodes are ready.
const VERSION_TIMEOUT: Duration = Duration::from_secs(3);
/// How long an acknowledgement waits for its record to be readable in the topic. The record is durable without that.
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(1);

/// Gathers records into entries.
pub fn entries_of(
    records: impl Iterator<Item = String>,
    time: Timestamp,
) -> impl Iterator<Item = AuditEntryT> {
    let mut records = records.peekable();
    std::iter::from_fn(move || {
        records.peek()?;
        let id = Uuid::from_u64_pair(time.0 as u64, random_id().as_u64_pair().1).into();
        let (mut entry, mut bytes) = (
            AuditEntryT {
                id,
                ..Default::default()
            },
            0,
        );
        while let Some(record) = records.next_if(|_| bytes < ENTRY_BYTES) {
            bytes += record.len();
            entry.records.push(record);
        }
        Some(entry)
    })
}

/// A change that is about to be made.
#[must_use]
pub struct Intent<'a> {
    shard: &'a ShardContext,
    actor: Actor,
    api: ApiKey,
    id: Uuid,
}

impl<'a> Intent<'a> {
    /// If it fails, the change must not be made. There must be at least one change.
    pub async fn record(
        shard: &'a ShardContext,
        actor: Actor,
        api: ApiKey,
        changes: &[Change],
    ) -> Result<Self, ApiError> {
        let operation = api.name();
        if timeout(
            VERSION_TIMEOUT,
            shard
                .image_changed()
                .until(|| shard.has_cluster_version_2()),
        )
        .await
        .is_none()
        {
            let (version, nodes) = (ClusterVersion::V2, shard.image().outdated_nodes());
            let problem = format!(
                "The audit log needs cluster version {version}: upgrade node(s) {nodes:?}, or turn it off until then."
            );
            return Err(ApiError::new(ErrorCode::POLICY_VIOLATION, problem));
        }
        let (node, time) = (shard.node.session.node, shard.time().ms);
        let records = changes
            .iter()
            .map(|it| Event::change(actor.clone(), operation, it).to_json(node, time));
        let mut entry = entries_of(records, time).next().expect("there is a change");
        // An intent stays in the outbox until the change is made, so a very large one is cut short.
        if let omitted @ 1.. = (changes.len() - entry.records.len()) as u64 {
            let rest = Event::new(Kind::Change, Outcome::Unknown, actor.clone());
            entry.records.push(
                Event {
                    operation: Some(operation),
                    count: Some(omitted),
                    ..rest
                }
                .to_json(node, time),
            );
        }
        entry.under_way_on = Some(shard.node.session.into());
        let id = Uuid::from(&entry.id);
        alter(shard, api, Some(entry), None).await?;
        Ok(Self {
            shard,
            actor,
            api,
            id,
        })
    }

    /// If it fails, the change must not be acknowledged.
    pub async fn complete(self, changes: &[Change]) -> Result<(), ApiError> {
        let Self {
            shard,
            actor,
            api,
            id,
        } = self;
        let (node, time) = (shard.node.session.node, shard.time().ms);
        let events = changes
            .iter()
            .map(|it| Event::change(actor.clone(), api.name(), it));
        let listed =
            events.filter(|it| it.outcome != Outcome::Failure || shard.node.audit.admit(it));
        let mut entries = entries_of(listed.map(|it| it.to_json(node, time)), time).peekable();
        let mut added = Vec::new();
        loop {
            let (entry, is_last) = (entries.next(), entries.peek().is_none());
            added.extend(entry.as_ref().map(|it| Uuid::from(&it.id)));
            let deadline = now() + TIMEOUT;
            // The outbox is full for a moment if a large change is recorded faster than it is copied.
            while let Err(error) = alter(shard, api, entry.clone(), is_last.then_some(id)).await {
                if now() >= deadline {
                    return Err(error);
                }
                sleep(RETRY_AFTER).await;
            }
            if is_last {
                break;
            }
        }
        let is_over = || {
            let image = shard.image_ref();
            image.audit_leader().is_none()
                || !added
                    .iter()
                    .any(|it| image.audit.entries().contains_key(it))
        };
        timeout(DELIVERY_TIMEOUT, shard.image_changed().until(is_over)).await;
        Ok(())
    }
}

async fn alter(
    shard: &ShardContext,
    api: ApiKey,
    added: Option<AuditEntryT>,
    removed: Option<Uuid>,
) -> Result<(), ApiError> {
    let request = AlterAuditOutboxT {
        added: added.map(Box::new),
        is_repair: matches!(
            api,
            ApiKey::ElectLeaders | ApiKey::AlterPartitionReassignments | ApiKey::UnregisterBroker
        ),
        removed: removed.into_iter().map(Into::into).collect(),
    };
    (shard
        .request(
            ControllerRequest::AlterAuditOutbox(Box::new(request)),
            TIMEOUT,
        )
        .await)
        .map(drop)
}
