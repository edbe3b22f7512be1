//! The audit outbox, and the audit topic that it is copied to.

use ringlane_metadata::{AUDIT_TOPIC, settings_record};
use ringlane_protocol::{ApiError, ErrorCode};
use ringlane_schema::cluster::{AlterAuditOutboxT, AuditRemovalT, ConfigResource, MetadataRecordT};
use serde_json::json;

use super::reserved_topics::reserved_settings;
use super::{ControllerResponse, Draft, done};
use crate::audit::changes;

/// About 10,000 changes. While the outbox holds this much, no further change may begin.
pub(super) const MAX_OUTBOX_BYTES: usize = 4 << 20;
/// Further room, for the outcomes of changes that have begun, and then for elections, reassignments and retirements.
const OUTCOME_BYTES: usize = 2 << 20;
const REPAIR_BYTES: usize = 2 << 20;
const RETENTION: &str = "audit.log.retention.ms";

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
        let retention_ms = self.image.settings.audit_log_retention_ms.to_string();
        let overrides = reserved_settings(&retention_ms);
        match self.image.topic(AUDIT_TOPIC) {
            None => self.create_reserved_topic(AUDIT_TOPIC, &overrides)?,
            // A controller that was given no retention must not cut a longer one down to the default.
            Some(topic)
                if *topic.overrides != overrides
                    && self.image.layers.startup.get(RETENTION).is_some() =>
            {
                self.write(settings_record(
                    ConfigResource::Topic,
                    AUDIT_TOPIC,
                    &overrides,
                ));
                let change = changes::topic(AUDIT_TOPIC)
                    .with(json!({"settings": {"retention.ms": retention_ms}}));
                self.audit_as_node([("AlterConfigs", change)]);
            }
            Some(_) => {}
        }
        Ok(())
    }
}
