//! CreateTopics, CreatePartitions and DeleteTopics.

use std::collections::HashSet;

use ringlane_common::config::{Overrides, Scope};
use ringlane_metadata::{GROUPS_TOPIC, TRANSACTIONS_TOPIC, is_internal, settings_record};
use ringlane_protocol::messages::*;
use ringlane_protocol::{ErrorCode, LeaderEpoch, NodeId};
use ringlane_runtime::random_id;
use ringlane_schema::cluster::{ConfigResource, MetadataRecordT, TopicRemovalT, TopicT};
use uuid::Uuid;

use super::placement::Assignment;
use super::reserved_topics::refuse_reserved;
use super::{ApiError, Draft, Steps, into_distinct, malformed, refuse_repeated};

const MAX_NAME_BYTES: usize = 249;
/// Kafka's limit on the partitions that one request adds.
pub const PARTITIONS_PER_REQUEST: usize = 10_000;
/// Stands for the broker's default.
const UNSET: i32 = -1;

pub fn check_topic_name(name: &str) -> Result<(), ApiError> {
    let is_legal = |character: char| character.is_ascii_alphanumeric() || "._-".contains(character);
    let problem = match name {
        "" => "is empty".into(),
        "." | ".." => format!("cannot be {name:?}"),
        _ if name.len() > MAX_NAME_BYTES => format!("is longer than {MAX_NAME_BYTES} characters"),
        _ => match name.chars().find(|&character| !is_legal(character)) {
            Some(illegal) => format!(
                "{name:?} contains {illegal:?}; it may hold only ASCII letters, digits, '.', '_' and '-'"
            ),
            None => return Ok(()),
        },
    };
    Err(ApiError::new(
        ErrorCode::INVALID_TOPIC_EXCEPTION,
        format!("The topic's name {problem}."),
    ))
}

/// An id whose base64 form starts with a dash would read as a flag in Kafka's tools.
pub(super) fn new_topic_id() -> Uuid {
    const DASH: u8 = 62;
    std::iter::repeat_with(random_id)
        .find(|id| id.as_bytes()[0] >> 2 != DASH)
        .expect("the sequence is endless")
}

fn spend(allowance: &mut usize, partitions: usize) -> Result<(), ApiError> {
    let problem = || format!("One request may add at most {PARTITIONS_PER_REQUEST} partitions.");
    *allowance = allowance
        .checked_sub(partitions)
        .ok_or_else(|| ApiError::new(ErrorCode::POLICY_VIOLATION, problem()))?;
    Ok(())
}

/// What the settings say of an internal topic.
#[derive(Clone, Copy)]
pub(super) struct InternalShape {
    partitions: i32,
    pub replicas: i32,
    segment_bytes: i32,
}

impl Draft {
    pub(super) fn create_topics(
        &mut self,
        request: CreateTopicsRequest,
    ) -> Steps<CreateTopicsResponse> {
        let mut allowance = PARTITIONS_PER_REQUEST;
        let create = move |draft: &mut Self, (topic, is_repeated): (CreatableTopic, bool)| {
            let created = refuse_repeated(is_repeated, "topic")
                .and_then(|()| draft.create_topic(&topic, &mut allowance));
            created.unwrap_or_else(|ApiError { code, message }| CreatableTopicResult {
                name: topic.name,
                error_code: code,
                error_message: message,
                ..Default::default()
            })
        };
        let wanted = into_distinct(request.topics, |topic| topic.name.clone());
        (self.decide_each(wanted, request.validate_only, create)).map(|topics| {
            CreateTopicsResponse {
                topics,
                ..Default::default()
            }
        })
    }

    /// One step, so that no topic is left with only some of its partitions.
    fn create_topic(
        &mut self,
        wanted: &CreatableTopic,
        allowance: &mut usize,
    ) -> Result<CreatableTopicResult, ApiError> {
        let name = &wanted.name;
        refuse_reserved(&name.replace('.', "_"))?;
        self.check_name_is_free(name)?;
        self.check_not_restoring()?;
        let overrides = self.initial_settings(wanted)?;
        let assignment = if wanted.assignments.is_empty() {
            self.automatic_assignment(wanted, allowance)?
        } else {
            self.manual_assignment(wanted, allowance)?
        };
        // Internal topics are exempt from the limit on replicas, so that users' topics cannot crowd them out.
        if !(is_internal(name) && wanted.num_partitions == -1 && wanted.assignments.is_empty()) {
            self.check_capacity(&assignment)?;
        }

        if !overrides.is_empty() && !is_internal(name) {
            self.check_memory()?;
        }
        let (id, num_partitions, replication_factor) = (
            new_topic_id(),
            assignment.len() as i32,
            assignment[0].len() as i16,
        );
        self.write(MetadataRecordT::Topic(Box::new(TopicT {
            id: id.into(),
            name: name.clone(),
        })));
        if !overrides.is_empty() {
            self.write(settings_record(ConfigResource::Topic, name, &overrides));
        }
        self.add_partitions(id, 0, assignment, LeaderEpoch::ZERO);
        let configs = self
            .image
            .layers
            .fitted_to(replication_factor as usize)
            .describe(Scope::Topic, &overrides)
            .into_iter()
            .map(|setting| CreatableTopicConfigs {
                name: setting.name.into(),
                value: setting.value,
                config_source: setting.source as i8,
                ..Default::default()
            });
        Ok(CreatableTopicResult {
            name: name.clone(),
            topic_id: id,
            error_message: None,
            num_partitions,
            replication_factor,
            configs: Some(configs.collect()),
            ..Default::default()
        })
    }

    pub(super) fn check_name_is_free(&self, name: &str) -> Result<(), ApiError> {
        check_topic_name(name)?;
        match self.image.colliding_name(name) {
            Some(other) if **other == *name => Err(ApiError::new(
                ErrorCode::TOPIC_ALREADY_EXISTS,
                format!("Topic '{name}' already exists."),
            )),
            Some(other) => {
                let problem = format!(
                    "Topic '{name}' collides with existing topic '{other}': they differ only in '.' and '_'."
                );
                Err(ApiError::new(ErrorCode::INVALID_TOPIC_EXCEPTION, problem))
            }
            None if name == METADATA_TOPIC => {
                Err(malformed(format!("The name {name} is reserved.")))
            }
            None => Ok(()),
        }
    }

    pub(super) fn internal_shape(&self, name: &str) -> Option<InternalShape> {
        let settings = &self.image.settings;
        let (partitions, replicas, segment_bytes) = match name {
            GROUPS_TOPIC => (
                settings.offsets_topic_num_partitions,
                settings.offsets_topic_replication_factor,
                settings.offsets_topic_segment_bytes,
            ),
            TRANSACTIONS_TOPIC => (
                settings.transaction_state_log_num_partitions,
                settings.transaction_state_log_replication_factor,
                settings.transaction_state_log_segment_bytes,
            ),
            _ => return None,
        };
        Some(InternalShape {
            partitions,
            replicas: replicas.into(),
            segment_bytes,
        })
    }

    fn initial_settings(&self, wanted: &CreatableTopic) -> Result<Overrides, ApiError> {
        let mut overrides = Overrides::new();
        if let Some(internal) = self.internal_shape(&wanted.name) {
            overrides.insert("cleanup.policy", "compact");
            overrides.insert("compression.type", "producer");
            overrides.insert("segment.bytes", internal.segment_bytes.to_string());
        }
        for CreatableTopicConfig { name, value } in &wanted.configs {
            let no_value = || {
                ApiError::new(
                    ErrorCode::INVALID_CONFIG,
                    ringlane_common::config::ConfigError::NoValue { name: name.clone() },
                )
            };
            overrides.insert(name, value.as_ref().ok_or_else(no_value)?);
        }
        self.check_topic_settings(&wanted.name, &overrides)?;
        Ok(overrides)
    }

    fn automatic_assignment(
        &self,
        wanted: &CreatableTopic,
        allowance: &mut usize,
    ) -> Result<Assignment, ApiError> {
        let (settings, internal) = (&self.image.settings, self.internal_shape(&wanted.name));
        let replicas = match i32::from(wanted.replication_factor) {
            UNSET => internal.map_or(settings.default_replication_factor, |it| it.replicas),
            count @ 1.. => count,
            count => {
                let problem = format!(
                    "The replication factor is {count}; it must be at least 1, or -1 for the default."
                );
                return Err(ApiError::new(
                    ErrorCode::INVALID_REPLICATION_FACTOR,
                    problem,
                ));
            }
        };
        let partitions = match wanted.num_partitions {
            UNSET => internal.map_or(settings.num_partitions, |it| it.partitions),
            count @ 1.. => count,
            count => {
                let problem = format!(
                    "The number of partitions is {count}; it must be at least 1, or -1 for the default."
                );
                return Err(ApiError::new(ErrorCode::INVALID_PARTITIONS, problem));
            }
        };
        spend(allowance, partitions as usize)?;
        self.place(None, partitions as usize, replicas as usize)
    }

    fn manual_assignment(
        &self,
        wanted: &CreatableTopic,
        allowance: &mut usize,
    ) -> Result<Assignment, ApiError> {
        if wanted.num_partitions != UNSET || i32::from(wanted.replication_factor) != UNSET {
            return Err(malformed(
                "With an assignment, the number of partitions and the replication factor must both be -1.",
            ));
        }
        spend(allowance, wanted.assignments.len())?;
        let mut partitions: Vec<_> = wanted.assignments.iter().collect();
        partitions.sort_by_key(|partition| partition.partition_index);
        if !(0..)
            .zip(&partitions)
            .all(|(index, partition)| partition.partition_index == index)
        {
            let problem =
                "The assignment must number its partitions from 0, with no gaps or repeats.";
            return Err(ApiError::new(
                ErrorCode::INVALID_REPLICA_ASSIGNMENT,
                problem,
            ));
        }
        let assignment: Assignment = partitions
            .into_iter()
            .map(|partition| NodeId::from_raw_list(&partition.broker_ids))
            .collect();
        self.check_assignment(&assignment, assignment[0].len())?;
        Ok(assignment)
    }

    pub(super) fn create_partitions(
        &mut self,
        request: CreatePartitionsRequest,
    ) -> Steps<CreatePartitionsResponse> {
        let mut allowance = PARTITIONS_PER_REQUEST;
        let grow = move |draft: &mut Self, (topic, is_repeated): (CreatePartitionsTopic, bool)| {
            let (error_code, error_message) = ApiError::fields(
                refuse_repeated(is_repeated, "topic")
                    .and_then(|()| draft.grow(&topic, &mut allowance)),
            );
            CreatePartitionsTopicResult {
                name: topic.name,
                error_code,
                error_message,
            }
        };
        let wanted = into_distinct(request.topics, |topic| topic.name.clone());
        (self.decide_each(wanted, request.validate_only, grow)).map(|results| {
            CreatePartitionsResponse {
                results,
                ..Default::default()
            }
        })
    }

    fn grow(
        &mut self,
        wanted: &CreatePartitionsTopic,
        allowance: &mut usize,
    ) -> Result<(), ApiError> {
        let topic = self
            .image
            .topic(&wanted.name)
            .ok_or_else(ApiError::unknown_topic)?;
        let (id, present, replicas) = (
            topic.id,
            topic.partitions.len() as i32,
            topic.partitions[0].replication_factor(),
        );
        if is_internal(&wanted.name) {
            return Err(malformed(
                "An internal topic cannot grow: its number of partitions decides where its state is kept.",
            ));
        }
        if let Some(refusal) = self.image.mirror_refusal(id) {
            return Err(ApiError::new(ErrorCode::POLICY_VIOLATION, refusal));
        }
        if wanted.count <= present {
            let problem = format!(
                "The topic already has {present} partition(s), so {} would not be an increase.",
                wanted.count
            );
            return Err(ApiError::new(ErrorCode::INVALID_PARTITIONS, problem));
        }
        let added = (wanted.count - present) as usize;
        spend(allowance, added)?;
        let assignment = match &wanted.assignments {
            None => self.place(self.image.topic_by_id(id).map(|it| &**it), added, replicas)?,
            Some(chosen) if chosen.len() == added => chosen
                .iter()
                .map(|partition| NodeId::from_raw_list(&partition.broker_ids))
                .collect(),
            Some(chosen) => {
                let problem = format!(
                    "The request adds {added} partition(s), but assigns {}.",
                    chosen.len()
                );
                return Err(ApiError::new(
                    ErrorCode::INVALID_REPLICA_ASSIGNMENT,
                    problem,
                ));
            }
        };
        self.check_assignment(&assignment, replicas)?;
        self.check_capacity(&assignment)?;
        self.add_partitions(id, present, assignment, LeaderEpoch::ZERO);
        Ok(())
    }

    pub(super) fn delete_topics(
        &mut self,
        request: DeleteTopicsRequest,
        version: i16,
    ) -> Steps<DeleteTopicsResponse> {
        let named = request
            .topic_names
            .into_iter()
            .map(|name| DeleteTopicState {
                name: Some(name),
                topic_id: Uuid::nil(),
            });
        let wanted: Vec<_> = request.topics.into_iter().chain(named).collect();
        let ids: HashSet<Uuid> = wanted.iter().map(|topic| topic.topic_id).collect();
        let before = self.image.clone();
        let delete = move |draft: &mut Self, (wanted, is_repeated): (DeleteTopicState, bool)| {
            let found = match (&wanted.name, wanted.topic_id.is_nil()) {
                _ if !before.settings.delete_topic_enable => {
                    let code = if version < 3 {
                        ErrorCode::INVALID_REQUEST
                    } else {
                        ErrorCode::TOPIC_DELETION_DISABLED
                    };
                    Err(ApiError::new(code, "delete.topic.enable is false."))
                }
                (Some(name), true) => before.topic(name).ok_or_else(ApiError::unknown_topic),
                (None, false) => before.topic_by_id(wanted.topic_id).ok_or_else(|| {
                    ApiError::new(ErrorCode::UNKNOWN_TOPIC_ID, "No topic has this id.")
                }),
                _ => Err(malformed("Give either a topic's name or its id.")),
            };
            let (name, topic_id) = found
                .as_ref()
                .map_or((wanted.name.clone(), wanted.topic_id), |topic| {
                    (Some(topic.name.to_string()), topic.id)
                });
            let deleted = refuse_repeated(is_repeated, "topic")
                .and(found)
                .and_then(|topic| {
                    refuse_repeated(wanted.name.is_some() && ids.contains(&topic.id), "topic")?;
                    refuse_reserved(&topic.name)?;
                    draft.visits += topic.partitions.len();
                    draft.write(MetadataRecordT::TopicRemoval(Box::new(TopicRemovalT {
                        id: topic.id.into(),
                    })));
                    Ok(())
                });
            let (error_code, error_message) = ApiError::fields(deleted);
            DeletableTopicResult {
                name,
                topic_id,
                error_code,
                error_message,
            }
        };
        let wanted = into_distinct(wanted, |topic| (topic.name.clone(), topic.topic_id));
        (self.decide_each(wanted, false, delete)).map(|responses| DeleteTopicsResponse {
            responses,
            ..Default::default()
        })
    }
}
