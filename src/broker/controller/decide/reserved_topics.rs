//! The topics of the audit log and of the schema registry, which no client creates, changes or deletes.

use ringlane_common::config::Overrides;
use ringlane_metadata::{REGISTRY_TOPIC, is_reserved, settings_record};
use ringlane_protocol::{ApiError, ErrorCode, LeaderEpoch};
use ringlane_schema::cluster::{ConfigResource, MetadataRecordT, TopicT};

use super::topics::new_topic_id;
use super::{ControllerResponse, Draft, done};

/// Each of these would otherwise follow a default that clients can change, to lose or refuse records.
const FIXED_SETTINGS: [(&str, &str); 8] = [
    ("cleanup.policy", "delete"),
    ("compression.type", "producer"),
    ("message.timestamp.after.max.ms", "9223372036854775807"),
    ("message.timestamp.before.max.ms", "9223372036854775807"),
    ("min.insync.replicas", "2"),
    ("retention.bytes", "-1"),
    ("segment.bytes", "104857600"),
    ("unclean.leader.election.enable", "false"),
];

pub(super) fn reserved_settings(retention_ms: &str) -> Overrides {
    // Only a segment that has been closed can expire.
    let segment_ms = if retention_ms == "-1" {
        "9223372036854775807"
    } else {
        "86400000"
    };
    FIXED_SETTINGS
        .into_iter()
        .chain([("retention.ms", retention_ms), ("segment.ms", segment_ms)])
        .collect()
}

pub(super) fn refuse_reserved(name: &str) -> Result<(), ApiError> {
    match is_reserved(name) {
        true => Err(ApiError::new(
            ErrorCode::POLICY_VIOLATION,
            format!("{name} is the broker's own, and no client may change it."),
        )),
        false => Ok(()),
    }
}

impl Draft {
    pub(super) fn create_registry_topic(&mut self) -> Result<ControllerResponse, ApiError> {
        self.require_version_2("The schema registry")?;
        if self.image.topic(REGISTRY_TOPIC).is_none() {
            self.create_reserved_topic(REGISTRY_TOPIC, &reserved_settings("-1"))?;
        }
        Ok(done())
    }

    pub(super) fn create_reserved_topic(
        &mut self,
        name: &str,
        overrides: &Overrides,
    ) -> Result<(), ApiError> {
        self.check_not_restoring()?;
        let (id, assignment) = (
            new_topic_id(),
            self.place(None, 1, self.reserved_replicas())?,
        );
        self.write(MetadataRecordT::Topic(Box::new(TopicT {
            id: id.into(),
            name: name.into(),
        })));
        self.write(settings_record(ConfigResource::Topic, name, overrides));
        self.add_partitions(id, 0, assignment, LeaderEpoch::ZERO);
        Ok(())
    }

    /// While a node is down there are fewer, and the topic gains the rest once it is back.
    pub(super) fn reserved_replicas(&self) -> usize {
        self.image.live_brokers().count().clamp(1, 3)
    }
}
