//! The audit outbox, and the audit topic that it is copied to.

use ringlane_common::config::Overrides;
use ringlane_metadata::{AUDIT_TOPIC, settings_record};
use ringlane_protocol::{ApiError, ErrorCode, LeaderEpoch};
use ringlane_schema::cluster::{
    AlterAuditOutboxT, AuditRemovalT, ConfigResource, MetadataRecordT, TopicT,
};
use serde_json::json;

use super::topics::new_topic_id;
use super::{ControllerResponse, Draft, done};
use crate::audit::changes;

/// About 10,000 changes. While the outbox holds this much, no further change may begin.
pub(super) const MAX_OUTBOX_BYTES: usize = 4 << 20;
/// Further room, for the outcomes of changes that have begun, and then for elections, reassignments and retirements.
const OUTCOME_BYTES: usize = 2 << 20;
const REPAIR_BYTES: usize = 2 << 20;
const RETENTION: &str = "audit.log.retention.ms";
/// Each of these would otherwise follow a default that clients can change, to lose or refuse records.
const FIXED_SETTINGS: [(&str, &str); 9] = [
    ("cleanup.policy", "delete"),
    ("compression.type", "producer"),
    ("message.timestamp.after.max.ms", "9223372036854775807"),
    ("message.timestamp.before.max.ms", "9223372036854775807"),
    ("min.insync.replicas", "2"),
    ("retention.bytes", "-1"),
    ("segment.bytes", "104857600"),
    ("segment.ms", "86400000"),
    ("unclean.leader.election.enable", "false"),
];

/// Clients may not create, change or delete the audit topic.
pub(super) fn refuse_audit_topic(name: &str) -> Result<(), ApiError> {
    match name == AUDIT_TOPIC {
        true => Err(ApiError::new(
            ErrorCode::POLICY_VIOLATION,
            format!(
                "{AUDIT_TOPIC} is the audit log, which only the nodes' audit.log settings change."
            ),
        )),
        false => Ok(()),
    }
}

impl Draft {
    pub(super) fn alter_audit_outbox(
        &mut self,
        AlterAuditOutboxT {
            added,
            mut removed,
            is_repair,
        }: AlterAuditOutboxT,
    ) -> Result<ControllerResponse, ApiError> {
        self.require_version_2("The audit log")?;
        self.ensure_audit_topic()?;
        if let Some(entry) = added {
            self.check_outbox(match (is_repair, &entry.under_way_on) {
                (false, Some(_)) => MAX_OUTBOX_BYTES,
                (false, None) => MAX_OUTBOX_BYTES + OUTCOME_BYTES,
                (true, _) => MAX_OUTBOX_BYTES + OUTCOME_BYTES + REPAIR_BYTES,
            })?;
            self.write(MetadataRecordT::AuditEntry(entry));
        }
        removed.retain(|id| {
            self.image
                .audit
                .entries()
                .contains_key(&uuid::Uuid::from(id))
        });
        if !removed.is_empty() {
            self.write(MetadataRecordT::AuditRemoval(Box::new(AuditRemovalT {
                ids: removed,
            })));
        }
        Ok(done())
    }

    pub(super) fn check_outbox(&self, max_bytes: usize) -> Result<(), ApiError> {
        match self.image.audit.held_bytes() < max_bytes {
            true => Ok(()),
            false => Err(ApiError::new(
                ErrorCode::NOT_ENOUGH_REPLICAS,
                format!(
                    "Changes wait until the audit log can be written: see the replicas of {AUDIT_TOPIC}."
                ),
            )),
        }
    }

    fn ensure_audit_topic(&mut self) -> Result<(), ApiError> {
        let topic = self.image.topic(AUDIT_TOPIC).cloned();
        let retention_ms = self.image.settings.audit_log_retention_ms.to_string();
        let overrides: Overrides = FIXED_SETTINGS
            .into_iter()
            .chain([("retention.ms", &*retention_ms)])
            .collect();
        let settings = settings_record(ConfigResource::Topic, AUDIT_TOPIC, &overrides);
        if let Some(topic) = topic {
            // A controller that was given no retention must not cut a longer one down to the default.
            if *topic.overrides != overrides && self.image.layers.startup.get(RETENTION).is_some() {
                self.write(settings);
                let change = changes::topic(AUDIT_TOPIC)
                    .with(json!({"settings": {"retention.ms": retention_ms}}));
                self.audit_as_node([("AlterConfigs", change)]);
            }
            return Ok(());
        }
        self.check_not_restoring()?;

        let (id, assignment) = (new_topic_id(), self.place(None, 1, self.audit_replicas())?);
        self.write(MetadataRecordT::Topic(Box::new(TopicT {
            id: id.into(),
            name: AUDIT_TOPIC.into(),
        })));
        self.write(settings);
        self.add_partitions(id, 0, assignment, LeaderEpoch::ZERO);
        Ok(())
    }

    pub(super) fn audit_replicas(&self) -> usize {
        self.image.brokers.len().min(3)
    }
}
