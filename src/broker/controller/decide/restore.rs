//! Restoring a backup into a cluster that has no topics. The controller records the topics and where their records
//! are, and each partition's leader then fetches those.
//!
//! Every step can be repeated, so a restore goes on after any crash.

use ringlane_common::config::Overrides;
use ringlane_common::security::acl::CLUSTER;
use ringlane_metadata::{RemoteLog, decode_records, remote_log_record, settings_record};
use ringlane_protocol::{ApiError, ErrorCode, LeaderEpoch, Offset, TopicIdPartition};
use ringlane_schema::cluster::{
    ConfigResource, MetadataRecordT, PointPartitionT, PointTopicT, ProducerIdsT, RestorationT,
    RestoreT,
};
use ringlane_schema::remote::PendingRestoreT;
use uuid::Uuid;

use super::{Begun, ControllerResponse, Draft, Steps, done, malformed};
use crate::audit::Change;

/// The old cluster may have gone on after the point, and clients ignore a leader epoch below one that they have
/// seen (KIP-320).
const LEADER_EPOCH_MARGIN: i32 = 100_000;

/// `None` if the partition never had a record.
fn pending_log(partition: &PointPartitionT, keeps_tier: bool) -> Option<RemoteLog> {
    let log = RemoteLog::from(&*partition.log);
    (Offset(partition.end_offset) > Offset::ZERO).then(|| RemoteLog {
        version: 1,
        is_tier: log.is_tier && keeps_tier,
        inherited: log
            .first
            .map_or(0..0, |it| it.object.number..log.next_number),
        restore: Some(PendingRestoreT {
            end_offset: partition.end_offset,
            tail: partition.tail.clone(),
            problem: None,
        }),
        ..log
    })
}

impl Draft {
    pub(super) fn restore(
        &mut self,
        RestoreT {
            restoration,
            records,
            topics,
        }: RestoreT,
    ) -> Begun {
        self.require_version_2("A restore")?;
        let is_last = restoration.is_complete;
        let restoration = RestorationT {
            is_complete: false,
            ..*restoration
        };
        match self.image.remote.restoration.as_deref() {
            None if self.image.topics().len() > 0 => {
                return Err(malformed(
                    "this cluster already has topics, and a restore needs a new one: start it on empty data directories",
                ));
            }
            None => {
                let end = self
                    .image
                    .producer_ids_end
                    .max(restoration.producer_ids_end);
                self.write(MetadataRecordT::ProducerIds(Box::new(ProducerIdsT { end })));
                self.write(MetadataRecordT::Restoration(Box::new(restoration.clone())));
            }
            // Another node's restore came first, or this one is complete. The image tells the sender which.
            Some(begun) if *begun != restoration => return Ok(Steps::done(done())),
            Some(_) => {}
        }
        for record in decode_records(&records).map_err(malformed)? {
            self.restore_record(record)?;
        }
        let steps = Steps::fold(
            topics,
            Ok(()),
            |draft, outcome: &mut Result<(), ApiError>, topic| {
                if outcome.is_ok() && draft.image.remote.is_restoring() {
                    *outcome = draft.restore_topic(topic);
                }
            },
        );
        Ok(steps.then(move |draft, outcome| -> ControllerResponse {
            if outcome.is_ok() && is_last && draft.image.remote.is_restoring() {
                let complete = RestorationT {
                    is_complete: true,
                    ..restoration
                };
                draft.write(MetadataRecordT::Restoration(Box::new(complete)));
                draft.audit_as_node([("Restore", Change::new("Cluster", CLUSTER))]);
            }
            outcome.map_or_else(Into::into, |()| done())
        }))
    }

    fn restore_record(&mut self, record: MetadataRecordT) -> Result<(), ApiError> {
        if !ringlane_metadata::is_backed_up(&record) {
            return Err(malformed(
                "the restore point holds a record of a kind that is never backed up",
            ));
        }
        (self.image.clone().apply(record.clone(), &mut Vec::new())).map_err(malformed)?;
        self.write(record);
        Ok(())
    }

    fn restore_topic(
        &mut self,
        PointTopicT {
            topic,
            settings,
            replication_factor,
            partitions,
        }: PointTopicT,
    ) -> Result<(), ApiError> {
        let (topic_id, name) = (Uuid::from(&topic.id), topic.name.clone());
        if self.image.topic_by_id(topic_id).is_some() {
            return Ok(());
        }
        self.check_name_is_free(&name)?;
        let latest_epoch = partitions.iter().map(|it| it.leader_epoch).max();
        let leader_epoch = latest_epoch.and_then(|it| it.checked_add(LEADER_EPOCH_MARGIN));
        let leader_epoch = leader_epoch.ok_or_else(|| {
            malformed(format!(
                "the restore point has no usable partitions for {name}"
            ))
        })?;
        let least = self
            .internal_shape(&name)
            .map_or(1, |it| it.replicas as usize);
        let replicas = (replication_factor as usize)
            .max(least)
            .min(self.image.brokers.len());
        let assignment = self.place(None, partitions.len(), replicas)?;
        self.check_capacity(&assignment)?;

        self.write(MetadataRecordT::Topic(topic));
        let overrides: Overrides = settings.into_iter().map(|it| (it.name, it.value)).collect();
        if !overrides.is_empty() {
            self.write(settings_record(ConfigResource::Topic, &name, &overrides));
        }
        self.add_partitions(topic_id, 0, assignment, LeaderEpoch(leader_epoch));
        // With no store of its own, the cluster could not keep a tier, so it downloads those records too.
        let keeps_tier = self.image.remote.store.is_some();
        for (partition, restored) in (0..).zip(&partitions) {
            if let Some(log) = pending_log(restored, keeps_tier) {
                let key = TopicIdPartition {
                    topic_id,
                    partition,
                };
                self.write(MetadataRecordT::PartitionRemoteLog(remote_log_record(
                    key, &log,
                )));
            }
        }
        Ok(())
    }

    /// A new topic could take the name of one that is yet to be restored.
    pub(super) fn check_not_restoring(&self) -> Result<(), ApiError> {
        match self.image.remote.is_restoring() {
            true => Err(ApiError::new(
                ErrorCode::LEADER_NOT_AVAILABLE,
                "The cluster is being restored.",
            )),
            false => Ok(()),
        }
    }
}
