//! The audit outbox and the audit topic, and the records of what the cluster changes by itself.

use ringlane_common::config::{Overrides, Scope};
use ringlane_common::security::acl::Acl;
use ringlane_metadata::{AUDIT_TOPIC, ClusterVersion, settings_record};
use ringlane_protocol::{ApiError, ErrorCode, LeaderEpoch, Timestamp};
use ringlane_runtime::wall_ms;
use ringlane_schema::cluster::{
    AlterAuditOutboxT, AuditRemovalT, ConfigResource, MetadataRecordT, TopicT,
};
use serde_json::json;

use super::topics::new_topic_id;
use super::{ControllerResponse, Draft, done};
use crate::audit::{Actor, Change, Event, changes, entries_of};

/// About 10,000 changes. While the outbox holds this much, no further change may begin. Outcomes may fill twice as much.
const MAX_OUTBOX_BYTES: usize = 4 << 20;
const RETENTION: &str = "audit.log.retention.ms";
/// Each of these would otherwise follow a default that clients can change, to lose or refuse records.
const FIXED_SETTINGS: [(&str, &str); 8] = [
    ("cleanup.policy", "delete"),
    ("compression.type", "producer"),
    ("message.timestamp.after.max.ms", "9223372036854775807"),
    ("message.timestamp.before.max.ms", "9223372036854775807"),
    ("retention.bytes", "-1"),
    ("segment.bytes", "104857600"),
    ("segment.ms", "86400000"),
    ("unclean.leader.election.enable", "false"),
];

/// Clients may not create, change or delete the audit topic, nor take a name that collides with its name.
pub(super) fn refuse_audit_topic(name: &str) -> Result<(), ApiError> {
    match name.replace('.', "_") == AUDIT_TOPIC {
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
        AlterAuditOutboxT { added, mut removed }: AlterAuditOutboxT,
    ) -> Result<ControllerResponse, ApiError> {
        self.require_version_2("The audit log")?;
        self.ensure_audit_topic()?;
        if let Some(entry) = added {
            self.check_outbox(if entry.under_way_on.is_some() {
                MAX_OUTBOX_BYTES
            } else {
                2 * MAX_OUTBOX_BYTES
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

    fn check_outbox(&self, max_bytes: usize) -> Result<(), ApiError> {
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
            }
            return Ok(());
        }
        self.check_not_restoring()?;
        self.check_name_is_free(AUDIT_TOPIC)?;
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

    fn is_auditing(&self) -> bool {
        self.image.settings.audit_log_enable && self.image.version() >= ClusterVersion::V2
    }

    /// Records changes that this round makes, in the same entry of the metadata log.
    pub(super) fn audit(
        &mut self,
        principal: String,
        changes: impl IntoIterator<Item = (&'static str, Change)>,
    ) {
        if self.is_auditing() {
            let (actor, node, time) = (
                Actor::internal(principal),
                self.image.node_id,
                Timestamp(wall_ms()),
            );
            let record = |(operation, change): (_, Change)| {
                Event::change(actor.clone(), operation, &change.ended(ErrorCode::NONE))
                    .to_json(node, time)
            };
            for entry in entries_of(changes.into_iter().map(record), time) {
                self.write(MetadataRecordT::AuditEntry(Box::new(entry)));
            }
        }
    }

    /// Runs `decide`, and records the topics, settings, users and ACLs that it writes.
    pub(super) fn audited<T>(
        &mut self,
        principal: String,
        decide: impl FnOnce(&mut Self) -> Result<T, ApiError>,
    ) -> Result<T, ApiError> {
        if !self.is_auditing() {
            return decide(self);
        }
        self.check_outbox(MAX_OUTBOX_BYTES)?;
        let (before, first) = (self.image.clone(), self.records.len());
        let outcome = decide(self);
        let describe = |record: &MetadataRecordT| match record {
            MetadataRecordT::Partition(partition) => {
                let topic = self.image.topic_by_id((&partition.topic).into())?;
                let (had, has) = (
                    before
                        .topic_by_id(topic.id)
                        .map_or(0, |it| it.partitions.len()),
                    topic.partitions.len(),
                );
                let operation = if had == 0 {
                    "CreateTopics"
                } else {
                    "CreatePartitions"
                };
                (partition.index as usize == had).then(|| {
                    (
                        operation,
                        changes::topic(&topic.name).with(json!({"partitions": has})),
                    )
                })
            }
            MetadataRecordT::Settings(it) => {
                let given = it.settings.iter().map(|it| (&*it.name, Some(&*it.value)));
                Some((
                    "AlterConfigs",
                    changes::topic(&it.name)
                        .with(json!({"settings": changes::settings(Some(Scope::Topic), given)})),
                ))
            }
            MetadataRecordT::Acl(it) => {
                let acl = Acl::from_record((**it).clone()).ok()?.codes();
                Some((
                    if it.is_removal {
                        "DeleteAcls"
                    } else {
                        "CreateAcls"
                    },
                    changes::acl(&acl),
                ))
            }
            MetadataRecordT::User(it) => Some((
                "AlterUserScramCredentials",
                Change::new("User", &it.name).with(json!({"action": "set", "super": it.is_super})),
            )),
            _ => None,
        };
        let changes = Vec::from_iter(self.records[first..].iter().filter_map(describe));
        self.audit(principal, changes);
        outcome
    }
}
