//! Audit records of what the cluster changes by itself, written in the same entry of the metadata log as the change.

use ringlane_common::config::Scope;
use ringlane_common::security::acl::Acl;
use ringlane_metadata::ClusterVersion;
use ringlane_protocol::{ApiError, ErrorCode, Timestamp};
use ringlane_runtime::wall_ms;
use ringlane_schema::cluster::MetadataRecordT;
use serde_json::json;

use super::Draft;
use super::audit::MAX_OUTBOX_BYTES;
use crate::audit::{Actor, Change, Event, changes, entries_of};

impl Draft {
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

    pub(super) fn audit_as_node(
        &mut self,
        changes: impl IntoIterator<Item = (&'static str, Change)>,
    ) {
        self.audit(format!("Node:{}", self.image.node_id), changes);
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
