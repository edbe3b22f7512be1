//! ShareFetch and ShareAcknowledge (KIP-932), which use the same share session.
//!
//! A share fetch first sends its acknowledgements to their share partitions. They are stored while
//! it acquires records as a [`delayed_share_fetch`], and its response waits for both.

mod acknowledge;
mod delayed_share_fetch;
mod session;

use std::collections::BTreeMap;
use std::time::Duration;

use acknowledge::PendingAcknowledgements;
use delayed_share_fetch::DelayedShareFetch;
use ringlane_common::security::acl::{Operation, Resource};
use ringlane_metadata::Image;
use ringlane_protocol::messages::*;
use ringlane_protocol::{ApiError, ErrorCode, NodeId, Records, TopicIdPartition};
use ringlane_runtime::now;
pub(in crate::server) use session::ConnectionShareSessions;
use session::{FINAL_EPOCH, INITIAL_EPOCH, validate_member};
use uuid::Uuid;

use super::handler::{Admission, Handler, allow, take_denied};
use crate::server::authorizer::Authorizer;
use crate::server::request_context::RequestContext;
use crate::server::throttle::{self, QuotaType};
use crate::share::{ShareFetchParams, ShareFetchResult, ShareMember};

impl Handler for ShareFetchRequest {
    /// A share session goes on acquiring records from topics that later requests do not name. So
    /// when the right to read one of them changes, the client is made to open a new session.
    fn authorize(&mut self, authorizer: &Authorizer, _: i16) -> Admission<Self::Response> {
        let group = self.group_id.as_deref().unwrap_or_default();
        authorizer.require(Operation::Read, Resource::Group, group)?;
        let epoch = self.share_session_epoch;
        let readable = &mut *authorizer.connection.share_sessions.readable.borrow_mut();
        readable
            .retain(|&id, _| epoch != INITIAL_EPOCH && authorizer.image.topic_by_id(id).is_some());
        let has_changed = |(&id, &was_readable): (&Uuid, &bool)| {
            authorizer.allows_on_topic_id(Operation::Read, id) != was_readable
        };
        if epoch > INITIAL_EPOCH && readable.iter().any(has_changed) {
            return Err(ErrorCode::SHARE_SESSION_NOT_FOUND.into());
        }
        let check = |topic: &ShareFetchTopic| {
            let result = authorizer.require_on_topic_id(Operation::Read, topic.topic_id);
            // An unknown topic stays in the session. If it yields records, the response is checked.
            if result == Err(ErrorCode::UNKNOWN_TOPIC_ID) {
                return Ok(());
            }
            readable.insert(topic.topic_id, result.is_ok());
            result
        };
        let denied = take_denied(&mut self.topics, check, denied_topic);
        if !denied.is_empty() {
            self.max_wait_ms = 0;
        }
        Ok(allow::<Self::Response>().filter(|response, authorizer| {
            for topic in &mut response.responses {
                remove_unreadable_records(authorizer, topic);
            }
            response.responses.extend(denied);
        }))
    }

    fn throttle(&mut self, context: &RequestContext, image: &Image) -> Admission<Self::Response> {
        self.max_wait_ms = context
            .connection
            .authenticator
            .limit_wait(self.max_wait_ms);
        let Some(meter) = throttle::meter(context, image, QuotaType::Fetch) else {
            return Ok(allow());
        };
        if throttle::throttle_first_fetch(&context.connection, &meter) > 0 {
            self.max_records = 0;
        }
        self.max_bytes = self.max_bytes.min(meter.burst_units());
        Ok(allow::<Self::Response>().edit(move |response, context| {
            let partitions = response
                .responses
                .iter()
                .flat_map(|topic| &topic.partitions);
            let bytes = partitions.map(|data| data.records.len()).sum();
            response.throttle_time_ms =
                throttle::record_bytes(&context.connection, &meter, QuotaType::Fetch, bytes);
        }))
    }

    async fn handle(self, context: &RequestContext) -> Self::Response {
        let result = fetch(context, self).await;
        result.unwrap_or_else(|error| Self::default().error_response(context.version(), &error))
    }

    fn error_response(self, _: i16, error: &ApiError) -> Self::Response {
        ShareFetchResponse {
            error_code: error.code,
            error_message: error.message.clone(),
            ..Default::default()
        }
    }
}

fn denied_topic(topic: ShareFetchTopic, error_code: ErrorCode) -> ShareFetchableTopicResponse {
    let partitions = topic
        .partitions
        .iter()
        .map(|partition| ShareFetchPartitionData {
            partition_index: partition.partition_index,
            error_code,
            acknowledge_error_code: match partition.acknowledgement_batches.is_empty() {
                true => ErrorCode::NONE,
                false => error_code,
            },
            ..Default::default()
        });
    ShareFetchableTopicResponse {
        topic_id: topic.topic_id,
        partitions: partitions.collect(),
    }
}

/// For a right that was revoked while the fetch waited, or a topic that was unknown when it
/// started.
fn remove_unreadable_records(authorizer: &Authorizer, topic: &mut ShareFetchableTopicResponse) {
    if topic.partitions.iter().all(|data| data.records.is_empty()) {
        return;
    }
    let result = authorizer.require_on_topic_id(Operation::Read, topic.topic_id);
    // The topic is recorded as readable even if it is not, so that the next request sees a change.
    let readable = &authorizer.connection.share_sessions.readable;
    readable.borrow_mut().insert(topic.topic_id, true);
    if let Err(code) = result {
        for data in &mut topic.partitions {
            (data.error_code, data.records, data.acquired_records) =
                (code, Records::default(), Vec::new());
        }
    }
}

async fn fetch(
    context: &RequestContext,
    request: ShareFetchRequest,
) -> Result<ShareFetchResponse, ApiError> {
    let deadline = now() + Duration::from_millis(request.max_wait_ms.max(0) as u64);
    let (member, sessions) = (
        validate_member(request.group_id, request.member_id)?,
        session::sessions_of(context),
    );
    let limits = [
        request.max_wait_ms,
        request.min_bytes,
        request.max_bytes,
        request.max_records,
    ];
    if request.is_renew_ack && limits != [0; 4] {
        return Err(invalid(
            "A fetch that renews must ask for no bytes, no records and no wait.",
        ));
    }
    let (mut named, mut acknowledged) = (Vec::new(), Vec::new());
    for topic in request.topics {
        for partition in topic.partitions {
            let key = key(topic.topic_id, partition.partition_index);
            named.push(key);
            if !partition.acknowledgement_batches.is_empty() {
                acknowledged.push((key, partition.acknowledgement_batches));
            }
        }
    }
    let epoch = request.share_session_epoch;
    match epoch {
        INITIAL_EPOCH if !acknowledged.is_empty() => {
            return Err(invalid(
                "The fetch that opens a share session cannot acknowledge.",
            ));
        }
        INITIAL_EPOCH => sessions.open(&member).await?,
        _ => {
            sessions
                .resume(&member, Some(epoch).filter(|it| *it != FINAL_EPOCH))
                .await?
        }
    }
    let forgotten = (request.forgotten_topics_data.iter()).flat_map(|topic| {
        topic
            .partitions
            .iter()
            .map(|index| key(topic.topic_id, *index))
    });
    let mut partitions = sessions.change_partitions(&member, named.iter().copied(), forgotten)?;
    // A share session can outlive the connection that named its topics, so the rights to them are
    // checked again.
    if let Some(authorizer) = context.authorizer(&context.shard().image()) {
        partitions.retain(|(key, _)| {
            authorizer.require_on_topic_id(Operation::Read, key.topic_id)
                != Err(ErrorCode::TOPIC_AUTHORIZATION_FAILED)
        });
    }
    let acknowledgements =
        PendingAcknowledgements::send(context, &member, acknowledged, request.is_renew_ack);

    let mut results = ShareFetchResult::new();
    if epoch == FINAL_EPOCH {
        sessions.close(&member);
    } else if request.max_records > 0 && request.max_bytes > 0 {
        let max_bytes = context.shard().image().settings.fetch_max_bytes;
        let mut delayed = DelayedShareFetch {
            context,
            params: ShareFetchParams {
                member: member.clone(),
                max_records: request.max_records as usize,
                max_bytes: request.max_bytes.min(max_bytes) as usize,
                is_exact: request.share_acquire_mode == RECORD_LIMIT_MODE,
                holds_memory: false,
            },
            results,
        };
        let mut keys = delayed.confirm_partitions(&sessions, partitions).await;
        // Rotate the partitions by the epoch, so that none is starved.
        let first = epoch as usize % keys.len().max(1);
        keys.rotate_left(first);
        delayed.acquire_or_wait(keys, deadline).await;
        results = delayed.results;
    }

    // The response that opens a session lists every partition.
    let always_listed = if epoch == INITIAL_EPOCH {
        named
    } else {
        Vec::new()
    };
    Ok(build_response(context, &member, always_listed, results, acknowledgements).await)
}

/// Waits for the acknowledgements, and merges their outcomes with the acquired records.
async fn build_response(
    context: &RequestContext,
    member: &ShareMember,
    always_listed: Vec<TopicIdPartition>,
    results: ShareFetchResult,
    acknowledgements: PendingAcknowledgements,
) -> ShareFetchResponse {
    let mut partitions = BTreeMap::<_, ShareFetchPartitionData>::new();
    partitions.extend(
        always_listed
            .into_iter()
            .map(|key| (key, Default::default())),
    );
    for (key, found) in results {
        let data = partitions.entry(key).or_default();
        match found {
            Ok(acquisition) => {
                context.shard().metrics.borrow_mut().fetched_bytes +=
                    acquisition.records.len() as u64;
                if !acquisition.records.is_empty() {
                    context.connection.activity.record_useful_response();
                }
                context.count_fetched(key, acquisition.records.len());
                context.hold(acquisition.charge);
                (data.records, data.acquired_records) = (acquisition.records, acquisition.acquired);
            }
            Err(error) => (data.error_code, data.error_message) = fields(error),
        }
    }
    for (key, outcome) in acknowledgements.outcomes().await {
        let data = partitions.entry(key).or_default();
        (data.acknowledge_error_code, data.acknowledge_error_message) =
            outcome.err().map(fields).unwrap_or_default();
    }
    let mut leaders = LeaderEndpoints::default();
    for (key, data) in &mut partitions {
        data.partition_index = key.partition;
        data.current_leader = leaders.leader(
            context,
            *key,
            &[data.error_code, data.acknowledge_error_code],
        );
    }
    let topic = |(topic_id, partitions)| ShareFetchableTopicResponse {
        topic_id,
        partitions,
    };
    ShareFetchResponse {
        acquisition_lock_timeout_ms: lock_duration_ms(context, member),
        responses: by_topic_id(partitions).map(topic).collect(),
        node_endpoints: leaders.0.into_values().collect(),
        ..Default::default()
    }
}

fn key(topic_id: Uuid, partition: i32) -> TopicIdPartition {
    TopicIdPartition {
        topic_id,
        partition,
    }
}

fn invalid(message: &str) -> ApiError {
    ApiError::new(ErrorCode::INVALID_REQUEST, message)
}

fn fields(error: ApiError) -> (ErrorCode, Option<String>) {
    (error.code, error.message)
}

fn by_topic_id<P>(
    partitions: impl IntoIterator<Item = (TopicIdPartition, P)>,
) -> impl Iterator<Item = (Uuid, Vec<P>)> {
    by_topic(
        partitions
            .into_iter()
            .map(|(key, partition)| (key.topic_id, partition)),
    )
}

fn lock_duration_ms(context: &RequestContext, member: &ShareMember) -> i32 {
    let image = context.shard().image();
    image
        .group_settings(&member.group)
        .share_record_lock_duration_ms
}

/// The endpoints of the leaders that a response redirects its client to (KIP-951).
#[derive(Default)]
struct LeaderEndpoints(BTreeMap<NodeId, NodeEndpoint>);

impl LeaderEndpoints {
    /// The partition's leader, if one of `codes` says that this node is not.
    fn leader(
        &mut self,
        context: &RequestContext,
        key: TopicIdPartition,
        codes: &[ErrorCode],
    ) -> LeaderIdAndEpoch {
        let image = context.shard().image();
        let mut find = || {
            let partition = image.topic_by_id(key.topic_id)?.partition(key.partition)?;
            let broker = image.live_broker(partition.leader?)?;
            let endpoint = context.endpoint_of(broker);
            let endpoint = NodeEndpoint {
                node_id: broker.id.0,
                host: endpoint.host.clone(),
                port: endpoint.port.into(),
                rack: broker.rack.clone(),
            };
            self.0.insert(broker.id, endpoint);
            Some(LeaderIdAndEpoch {
                leader_id: broker.id.0,
                leader_epoch: partition.leader_epoch.0,
            })
        };
        let is_misdirected = codes.contains(&ErrorCode::NOT_LEADER_OR_FOLLOWER);
        is_misdirected.then(&mut find).flatten().unwrap_or_default()
    }
}
