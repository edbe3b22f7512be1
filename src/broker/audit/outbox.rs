//! Records a change in the audit outbox: first the intent, and then, before the change is acknowledged, the outcome in
//! its place. An intent that is never replaced reaches the audit topic with the outcome `unknown`.

use std::time::Duration;

use ringlane_metadata::{ClusterVersion, Image};
use ringlane_protocol::{ApiError, ApiKey, ErrorCode, Timestamp};
use ringlane_runtime::{now, random_id, sleep, timeout};
use ringlane_schema::cluster::{AlterAuditOutboxT, AuditEntryT};
use uuid::Uuid;

use super::{Actor, Change, Event, Kind, Outcome};
use crate::controller::ControllerRequest;
use crate::shard::NodeShared;

/// An entry ends with the record that brings it to this size.
pub(super) const ENTRY_BYTES: usize = 256 << 10;
/// Long enough for the voters to elect another controller.
const TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_AFTER: Duration = Duration::from_millis(50);
/// A new cluster's version rises just after its nodes are ready.
const VERSION_TIMEOUT: Duration = Duration::from_secs(3);
/// How long an acknowledgement waits for its record to be readable in the topic. The record is durable without that.
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(1);

/// They can bring the audit topic back.
const REPAIRS: [ApiKey; 3] = [
    ApiKey::ElectLeaders,
    ApiKey::AlterPartitionReassignments,
    ApiKey::UnregisterBroker,
];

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
    node: &'a NodeShared,
    actor: Actor,
    operation: &'static str,
    id: Uuid,
    /// The node's count of repeated controller requests before the change.
    repeats: u64,
}

impl<'a> Intent<'a> {
    /// If it fails, the change must not be made. There must be at least one change.
    pub async fn record(
        node: &'a NodeShared,
        actor: Actor,
        operation: &'static str,
        changes: &[Change],
    ) -> Result<Self, ApiError> {
        let has_version = |image: &Image| image.version() >= ClusterVersion::V2;
        if !has_version(&node.image())
            && timeout(VERSION_TIMEOUT, node.controller.until(has_version))
                .await
                .is_none()
        {
            let (version, nodes) = (ClusterVersion::V2, node.image().outdated_nodes());
            let problem = format!(
                "The audit log needs cluster version {version}: upgrade node(s) {nodes:?}, or turn it off until then."
            );
            return Err(ApiError::new(ErrorCode::POLICY_VIOLATION, problem));
        }
        let (node_id, time) = (node.session.node, node.time());
        let records = changes
            .iter()
            .map(|it| Event::change(actor.clone(), operation, it).to_json(node_id, time));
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
                .to_json(node_id, time),
            );
        }
        entry.under_way_on = Some(node.session.into());
        let id = Uuid::from(&entry.id);
        alter(node, operation, Some(entry), None).await?;
        Ok(Self {
            node,
            actor,
            operation,
            id,
            repeats: node.controller.status().repeats(),
        })
    }

    /// If it fails, the change must not be acknowledged.
    pub async fn complete(self, changes: &[Change]) -> Result<(), ApiError> {
        let Self {
            node,
            actor,
            operation,
            id,
            repeats,
        } = self;
        let (node_id, time) = (node.session.node, node.time());
        // A repeated request is refused if the first one has made the change.
        let is_doubtful = node.controller.status().repeats() != repeats;
        let events = changes
            .iter()
            .map(|it| Event::change(actor.clone(), operation, it))
            .map(|it| match it.outcome {
                Outcome::Failure if is_doubtful => Event {
                    outcome: Outcome::Unknown,
                    ..it
                },
                _ => it,
            });
        let listed = events.filter(|it| it.outcome != Outcome::Failure || node.audit.admit(it));
        let mut entries = entries_of(listed.map(|it| it.to_json(node_id, time)), time).peekable();
        let mut added = Vec::new();
        loop {
            let (entry, is_last) = (entries.next(), entries.peek().is_none());
            added.extend(entry.as_ref().map(|it| Uuid::from(&it.id)));
            let deadline = now() + TIMEOUT;
            // The outbox is full for a moment if a large change is recorded faster than it is copied.
            while let Err(error) =
                alter(node, operation, entry.clone(), is_last.then_some(id)).await
            {
                if now() >= deadline {
                    return Err(error);
                }
                sleep(RETRY_AFTER).await;
            }
            if is_last {
                break;
            }
        }
        let is_over = move |image: &Image| {
            image.audit_leader().is_none()
                || !added
                    .iter()
                    .any(|it| image.audit.entries().contains_key(it))
        };
        timeout(DELIVERY_TIMEOUT, node.controller.until(is_over)).await;
        Ok(())
    }
}

async fn alter(
    node: &NodeShared,
    operation: &'static str,
    added: Option<AuditEntryT>,
    removed: Option<Uuid>,
) -> Result<(), ApiError> {
    let request = AlterAuditOutboxT {
        added: added.map(Box::new),
        is_repair: REPAIRS.iter().any(|it| it.name() == operation),
        removed: removed.into_iter().map(Into::into).collect(),
    };
    (node
        .controller
        .request(
            ControllerRequest::AlterAuditOutbox(Box::new(request)),
            TIMEOUT,
        )
        .await)
        .map(drop)
}
