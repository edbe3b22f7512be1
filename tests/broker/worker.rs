//! A share consumer of one topic, over one connection, that retries nothing but its joining.

use std::io;

use bytes::Bytes;
use ringlane_protocol::ErrorCode;
use ringlane_protocol::batch::batches;
use ringlane_protocol::messages::*;
use uuid::Uuid;

use crate::support::{Client, eventually, unless_error};

pub const ACCEPT: i8 = 1;
pub const RELEASE: i8 = 2;
pub const REJECT: i8 = 3;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Job {
    pub partition: i32,
    pub offset: i64,
    pub delivery: i16,
    pub key: Option<Bytes>,
    pub value: Bytes,
}

pub struct Worker {
    pub client: Client,
    /// What its next fetch will be, but for the epoch.
    pub request: ShareFetchRequest,
    pub epoch: i32,
}

impl Client {
    pub fn set_group(&mut self, group: &str, settings: &[(&str, &str)]) -> Result<(), String> {
        let config = |&(name, value): &(&str, &str)| IncrementalAlterableConfig {
            name: name.into(),
            config_operation: 0,
            value: Some(value.into()),
        };
        let request = IncrementalAlterConfigsRequest {
            resources: vec![IncrementalAlterConfigsResource {
                resource_type: 32,
                resource_name: group.into(),
                configs: settings.iter().map(config).collect(),
            }],
            validate_only: false,
        };
        let result = self.call(&request).responses.remove(0);
        unless_error(result.error_code, ()).map_err(|_| result.error_message.unwrap_or_default())
    }

    /// Epoch 0 joins and -1 leaves. Retries while the broker says to.
    pub fn share_heartbeat(
        &mut self,
        group: &str,
        member: &str,
        epoch: i32,
        topic: &str,
    ) -> ShareGroupHeartbeatResponse {
        self.find_coordinator(group);
        let request = ShareGroupHeartbeatRequest {
            group_id: group.into(),
            member_id: member.into(),
            member_epoch: epoch,
            rack_id: None,
            subscribed_topic_names: Some(vec![topic.into()]),
        };
        eventually("a heartbeat", || {
            Some(self.call(&request)).filter(|it| !it.error_code.is_retriable())
        })
    }
}

impl Worker {
    /// The client's broker must be the group's coordinator.
    #[track_caller]
    pub fn join(mut client: Client, group: &str, topic: &str) -> Self {
        let member = Uuid::new_v4().to_string();
        let joined = client.share_heartbeat(group, &member, 0, topic);
        let assigned = joined
            .assignment
            .expect("it was let in")
            .topic_partitions
            .remove(0);
        let partition = |&partition_index: &i32| ShareFetchPartition {
            partition_index,
            ..Default::default()
        };
        let request = ShareFetchRequest {
            group_id: Some(group.into()),
            member_id: Some(member),
            max_records: 500,
            share_acquire_mode: 1,
            topics: vec![ShareFetchTopic {
                topic_id: assigned.topic_id,
                partitions: assigned.partitions.iter().map(partition).collect(),
            }],
            ..Default::default()
        };
        Self {
            client,
            request,
            epoch: 0,
        }
    }

    fn next_epoch(&mut self) -> i32 {
        self.epoch += 1;
        self.epoch - 1
    }

    pub fn try_fetch(&mut self) -> io::Result<Result<Vec<Job>, ErrorCode>> {
        self.request.share_session_epoch = self.next_epoch();
        let response = self.client.try_call(&self.request)?;
        let (mut jobs, mut code) = (Vec::new(), response.error_code);
        for data in response
            .responses
            .iter()
            .flat_map(|topic| &topic.partitions)
        {
            code = if code.is_ok() { data.error_code } else { code };
            for batch in batches(&data.records.0.concat().into()) {
                let batch = batch.unwrap();
                assert!(batch.checksum_matches(), "a damaged batch was served");
                let mut reader = batch.records().unwrap();
                while let Some(record) = reader.next_record().unwrap() {
                    let mut ranges = data.acquired_records.iter();
                    let range = ranges
                        .find(|it| (it.first_offset..=it.last_offset).contains(&record.offset));
                    jobs.extend(range.map(|range| Job {
                        partition: data.partition_index,
                        offset: record.offset,
                        delivery: range.delivery_count,
                        key: record.key.map(Bytes::copy_from_slice),
                        value: Bytes::copy_from_slice(record.value.unwrap_or_default()),
                    }));
                }
            }
        }
        Ok(if jobs.is_empty() {
            unless_error(code, jobs)
        } else {
            Ok(jobs)
        })
    }

    #[track_caller]
    pub fn fetch(&mut self) -> Vec<Job> {
        self.try_fetch().unwrap().unwrap()
    }

    /// Fetches until there is something, and returns each offset with its delivery count.
    #[track_caller]
    pub fn take(&mut self) -> Vec<(i64, i16)> {
        let jobs = eventually("records", || {
            Some(self.fetch()).filter(|jobs| !jobs.is_empty())
        });
        jobs.iter().map(|job| (job.offset, job.delivery)).collect()
    }

    pub fn try_acknowledge(
        &mut self,
        partition: i32,
        verdicts: &[(i64, i8)],
    ) -> io::Result<ErrorCode> {
        let batch = |&(offset, kind): &(i64, i8)| AcknowledgementBatch {
            first_offset: offset,
            last_offset: offset,
            acknowledge_types: vec![kind],
        };
        let request = ShareAcknowledgeRequest {
            group_id: self.request.group_id.clone(),
            member_id: self.request.member_id.clone(),
            share_session_epoch: self.next_epoch(),
            is_renew_ack: false,
            topics: vec![AcknowledgeTopic {
                topic_id: self.request.topics[0].topic_id,
                partitions: vec![AcknowledgePartition {
                    partition_index: partition,
                    acknowledgement_batches: verdicts.iter().map(batch).collect(),
                }],
            }],
        };
        let response = self.client.try_call(&request)?;
        Ok(response
            .responses
            .first()
            .map_or(response.error_code, |it| it.partitions[0].error_code))
    }

    /// In partition 0.
    #[track_caller]
    pub fn acknowledge(&mut self, verdicts: &[(i64, i8)]) {
        assert_eq!(self.try_acknowledge(0, verdicts).unwrap(), ErrorCode::NONE);
    }
}
