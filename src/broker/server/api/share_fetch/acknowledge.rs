//! ShareAcknowledge (KIP-932), and the acknowledgements that a ShareFetch carries.

use std::collections::BTreeMap;

use ringlane_common::security::acl::{Operation, Resource};
use ringlane_coordinator::check_acknowledgements;
use ringlane_protocol::messages::*;
use ringlane_protocol::{ApiError, ErrorCode, TopicIdPartition};

use super::session::{self, FINAL_EPOCH, INITIAL_EPOCH, validate_member};
use super::{LeaderEndpoints, by_topic_id, fields, invalid, key, lock_duration_ms};
use crate::server::api::handler::{Admission, Handler, allow, take_denied};
use crate::server::api::routing::partitions::{PerShardRequests, PerShardResponses, owning_shard};
use crate::server::authorizer::Authorizer;
use crate::server::request_context::RequestContext;
use crate::shard::Message;
use crate::share::{PartitionAcknowledgements, ShareMember, ShareMessage};

impl Handler for ShareAcknowledgeRequest {
    /// The handler runs even if every topic is denied, because the session's epoch must advance.
    fn authorize(&mut self, authorizer: &Authorizer, _: i16) -> Admission<Self::Response> {
        let group = self.group_id.as_deref().unwrap_or_default();
        authorizer.require(Operation::Read, Resource::Group, group)?;
        let denied = take_denied(
            &mut self.topics,
            |topic| authorizer.require_on_topic_id(Operation::Read, topic.topic_id),
            |topic, error_code| {
                let partitions =
                    topic
                        .partitions
                        .iter()
                        .map(|partition| ShareAcknowledgePartitionData {
                            partition_index: partition.partition_index,
                            error_code,
                            ..Default::default()
                        });
                ShareAcknowledgeTopicResponse {
                    topic_id: topic.topic_id,
                    partitions: partitions.collect(),
                }
            },
        );
        Ok(allow::<Self::Response>().append(denied, |response| &mut response.responses))
    }

    async fn handle(self, context: &RequestContext) -> Self::Response {
        let result = acknowledge(context, self).await;
        result.unwrap_or_else(|error| Self::default().error_response(context.version(), &error))
    }

    fn error_response(self, _: i16, error: &ApiError) -> Self::Response {
        ShareAcknowledgeResponse {
            error_code: error.code,
            error_message: error.message.clone(),
            ..Default::default()
        }
    }
}

async fn acknowledge(
    context: &RequestContext,
    request: ShareAcknowledgeRequest,
) -> Result<ShareAcknowledgeResponse, ApiError> {
    let (member, sessions) = (
        validate_member(request.group_id, request.member_id)?,
        session::sessions_of(context),
    );
    let epoch = request.share_session_epoch;
    if epoch == INITIAL_EPOCH {
        let message = "Only ShareFetch can open a share session.";
        return Err(ApiError::new(
            ErrorCode::INVALID_SHARE_SESSION_EPOCH,
            message,
        ));
    }
    sessions
        .resume(&member, Some(epoch).filter(|it| *it != FINAL_EPOCH))
        .await?;
    let all = request.topics.into_iter().flat_map(|topic| {
        (topic.partitions.into_iter()).map(move |it| {
            (
                key(topic.topic_id, it.partition_index),
                it.acknowledgement_batches,
            )
        })
    });
    let acknowledgements =
        PendingAcknowledgements::send(context, &member, all.collect(), request.is_renew_ack);
    if epoch == FINAL_EPOCH {
        sessions.close(&member);
    }
    let mut leaders = LeaderEndpoints::default();
    let partitions = acknowledgements
        .outcomes()
        .await
        .into_iter()
        .map(|(key, outcome)| {
            let (error_code, error_message) = outcome.err().map(fields).unwrap_or_default();
            let data = ShareAcknowledgePartitionData {
                partition_index: key.partition,
                error_code,
                error_message,
                current_leader: leaders.leader(context, key, &[error_code]),
            };
            (key, data)
        });
    let topic = |(topic_id, partitions)| ShareAcknowledgeTopicResponse {
        topic_id,
        partitions,
    };
    Ok(ShareAcknowledgeResponse {
        acquisition_lock_timeout_ms: lock_duration_ms(context, &member),
        responses: by_topic_id(partitions).map(topic).collect(),
        node_endpoints: leaders.0.into_values().collect(),
        ..Default::default()
    })
}

/// Acknowledgements that have been sent to their share partitions, which reply once they are
/// stored.
pub(super) struct PendingAcknowledgements {
    partitions: Vec<TopicIdPartition>,
    responses: PerShardResponses<(), ApiError>,
}

impl PendingAcknowledgements {
    pub fn send(
        context: &RequestContext,
        member: &ShareMember,
        all: Vec<PartitionAcknowledgements>,
        may_renew: bool,
    ) -> Self {
        let (shard, mut requests) = (context.shard(), PerShardRequests::new());
        let keys = all.iter().map(|(key, _)| *key).collect();
        for (key, batches) in all {
            let checked = check_acknowledgements(&batches, may_renew).map_err(invalid);
            requests.push(checked.and_then(|()| Ok((owning_shard(shard, key)?, (key, batches)))));
        }
        let message =
            |all, reply| Message::Share(ShareMessage::Acknowledge(member.clone(), all, reply));
        Self {
            partitions: keys,
            responses: requests.send(shard, message),
        }
    }

    /// A partition that was named twice gets its first failure.
    pub async fn outcomes(self) -> BTreeMap<TopicIdPartition, Result<(), ApiError>> {
        let mut outcomes = BTreeMap::new();
        for (key, outcome) in self
            .partitions
            .into_iter()
            .zip(self.responses.outcomes().await)
        {
            let known = outcomes.entry(key).or_insert(Ok(()));
            if known.is_ok() {
                *known = outcome;
            }
        }
        outcomes
    }
}
