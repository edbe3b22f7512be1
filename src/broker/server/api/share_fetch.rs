//! ShareFetch and ShareAcknowledge.
//!
//! Acknowledgements are sent to their queues first, and flushed while records are being found.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use uuid::Uuid;

use super::metadata::endpoint;
use super::routing::{Parcels, Posted, topic_with_id};
use crate::server::access::Access;
use crate::server::exchange::Exchange;
use crate::shard::queues::{
    Acknowledging, Claim, Demand, Findings, QueueMessage, ShareConnection, ShareMember,
};
use crate::shard::{Message, Shard};
use ringlane_common::security::acl::Operation;
use ringlane_coordinator::{MAX_ID_BYTES, check_acknowledgements};
use ringlane_protocol::ApiError;
use ringlane_protocol::ErrorCode;
use ringlane_protocol::TopicIdPartition;
use ringlane_protocol::messages::*;
use ringlane_runtime::{now, reply_channel, timeout_at};

const OPENING: i32 = 0;
const CLOSING: i32 = -1;
/// How often a waiting fetch checks whether others need the memory that it holds.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// A fetch that will wait less than this might be over before its queue has read the disk.
const MIN_WAIT: Duration = Duration::from_millis(50);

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

fn member(group: Option<String>, id: Option<String>) -> Result<ShareMember, ApiError> {
    let checked = |id: Option<String>| id.filter(|id| (1..=MAX_ID_BYTES).contains(&id.len()));
    match (checked(group), checked(id)) {
        (Some(group), Some(id)) => Ok(ShareMember {
            group: group.into(),
            id: id.into(),
        }),
        _ => Err(invalid(&format!(
            "The group id and the member id must have 1 to {MAX_ID_BYTES} bytes."
        ))),
    }
}

fn connection(exchange: &Exchange) -> Rc<ShareConnection> {
    let sessions = &mut exchange.peer.sessions.borrow_mut().share;
    (sessions.get_or_insert_with(|| Rc::new(ShareConnection::new(exchange.shard())))).clone()
}

/// The shard that holds the partition.
pub(super) fn owner(shard: &Shard, key: TopicIdPartition) -> Result<usize, ApiError> {
    let image = shard.image();
    let route = topic_with_id(&image, key.topic_id).and_then(|it| shard.route(it, key.partition));
    route.map(|route| route.shard).map_err(ApiError::from)
}

/// Tells a client that asked the wrong broker which one to ask.
#[derive(Default)]
struct Redirections(BTreeMap<i32, NodeEndpoint>);

impl Redirections {
    fn leader(
        &mut self,
        exchange: &Exchange,
        key: TopicIdPartition,
        codes: &[ErrorCode],
    ) -> LeaderIdAndEpoch {
        let image = exchange.shard().image();
        let mut find = || {
            let partition = image.topic_by_id(key.topic_id)?.partition(key.partition)?;
            let broker = image.live_broker(partition.leader)?;
            let endpoint = endpoint(exchange, broker);
            let endpoint = NodeEndpoint {
                node_id: broker.id,
                host: endpoint.host.clone(),
                port: endpoint.port.into(),
                rack: broker.rack.clone(),
            };
            self.0.insert(broker.id, endpoint);
            Some(LeaderIdAndEpoch {
                leader_id: broker.id,
                leader_epoch: partition.leader_epoch,
            })
        };
        let is_misdirected = codes.contains(&ErrorCode::NOT_LEADER_OR_FOLLOWER);
        is_misdirected.then(&mut find).flatten().unwrap_or_default()
    }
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

/// Acknowledgements on their way to being stored.
struct Receipts(Vec<TopicIdPartition>, Posted<(), ApiError>);

impl Receipts {
    fn post(
        exchange: &Exchange,
        member: &ShareMember,
        all: Vec<Acknowledging>,
        may_renew: bool,
    ) -> Self {
        let (shard, mut parcels) = (exchange.shard(), Parcels::new());
        let keys = all.iter().map(|(key, _)| *key).collect();
        for (key, batches) in all {
            let checked = check_acknowledgements(&batches, may_renew).map_err(invalid);
            parcels.push(checked.and_then(|()| Ok((owner(shard, key)?, (key, batches)))));
        }
        let message =
            |all, reply| Message::Queue(QueueMessage::Acknowledge(member.clone(), all, reply));
        Self(keys, parcels.post(shard, message))
    }

    /// For a partition that was named twice, the first failure.
    async fn outcomes(self) -> BTreeMap<TopicIdPartition, Result<(), ApiError>> {
        let mut outcomes = BTreeMap::new();
        for (key, outcome) in self.0.into_iter().zip(self.1.outcomes().await) {
            let known = outcomes.entry(key).or_insert(Ok(()));
            if known.is_ok() {
                *known = outcome;
            }
        }
        outcomes
    }
}

fn lock_ms(exchange: &Exchange, member: &ShareMember) -> i32 {
    let image = exchange.shard().image();
    image
        .group_settings(&member.group)
        .share_record_lock_duration_ms
}

pub(super) async fn acknowledge(
    exchange: &Exchange,
    request: ShareAcknowledgeRequest,
) -> ShareAcknowledgeResponse {
    try_acknowledge(exchange, request)
        .await
        .unwrap_or_else(|error| {
            let (error_code, error_message) = fields(error);
            ShareAcknowledgeResponse {
                error_code,
                error_message,
                ..Default::default()
            }
        })
}

async fn try_acknowledge(
    exchange: &Exchange,
    request: ShareAcknowledgeRequest,
) -> Result<ShareAcknowledgeResponse, ApiError> {
    let (member, sessions) = (
        member(request.group_id, request.member_id)?,
        connection(exchange),
    );
    let epoch = request.share_session_epoch;
    if epoch == OPENING {
        let message = "Only ShareFetch can open a share session.";
        return Err(ApiError::new(
            ErrorCode::INVALID_SHARE_SESSION_EPOCH,
            message,
        ));
    }
    sessions
        .resume(&member, Some(epoch).filter(|it| *it != CLOSING))
        .await?;
    let all = request.topics.into_iter().flat_map(|topic| {
        (topic.partitions.into_iter()).map(move |it| {
            (
                key(topic.topic_id, it.partition_index),
                it.acknowledgement_batches,
            )
        })
    });
    let receipts = Receipts::post(exchange, &member, all.collect(), request.is_renew_ack);
    if epoch == CLOSING {
        sessions.close(&member);
    }
    let mut redirections = Redirections::default();
    let partitions = receipts.outcomes().await.into_iter().map(|(key, outcome)| {
        let (error_code, error_message) = outcome.err().map(fields).unwrap_or_default();
        let data = ShareAcknowledgePartitionData {
            partition_index: key.partition,
            error_code,
            error_message,
            current_leader: redirections.leader(exchange, key, &[error_code]),
        };
        (key, data)
    });
    let topic = |(topic_id, partitions)| ShareAcknowledgeTopicResponse {
        topic_id,
        partitions,
    };
    Ok(ShareAcknowledgeResponse {
        acquisition_lock_timeout_ms: lock_ms(exchange, &member),
        responses: by_topic_id(partitions).map(topic).collect(),
        node_endpoints: redirections.0.into_values().collect(),
        ..Default::default()
    })
}

pub(super) async fn fetch(exchange: &Exchange, request: ShareFetchRequest) -> ShareFetchResponse {
    try_fetch(exchange, request).await.unwrap_or_else(|error| {
        let (error_code, error_message) = fields(error);
        ShareFetchResponse {
            error_code,
            error_message,
            ..Default::default()
        }
    })
}

async fn try_fetch(
    exchange: &Exchange,
    request: ShareFetchRequest,
) -> Result<ShareFetchResponse, ApiError> {
    let deadline = now() + Duration::from_millis(request.max_wait_ms.max(0) as u64);
    let (member, sessions) = (
        member(request.group_id, request.member_id)?,
        connection(exchange),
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
        OPENING if !acknowledged.is_empty() => {
            return Err(invalid(
                "The fetch that opens a share session cannot acknowledge.",
            ));
        }
        OPENING => sessions.open(&member).await?,
        _ => {
            sessions
                .resume(&member, Some(epoch).filter(|it| *it != CLOSING))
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
    // A session outlives the connection, and the rights, with which its topics were named.
    if let Some(access) = Access::limited(&exchange.peer, &exchange.shard().image()) {
        partitions.retain(|(key, _)| {
            access.require_on_id(Operation::Read, key.topic_id)
                != Err(ErrorCode::TOPIC_AUTHORIZATION_FAILED)
        });
    }
    let receipts = Receipts::post(exchange, &member, acknowledged, request.is_renew_ack);

    let mut findings = Findings::new();
    if epoch == CLOSING {
        sessions.close(&member);
    } else if request.max_records > 0 && request.max_bytes > 0 {
        let max_bytes = exchange.shard().image().settings.fetch_max_bytes;
        let mut search = Search {
            exchange,
            demand: Demand {
                member: member.clone(),
                max_records: request.max_records as usize,
                max_bytes: request.max_bytes.min(max_bytes) as usize,
                is_exact: request.share_acquire_mode == RECORD_LIMIT_MODE,
            },
            findings,
        };
        let mut keys = search.confirm(&sessions, partitions).await;
        // Each partition has its turn at being first.
        let turn = epoch as usize % keys.len().max(1);
        keys.rotate_left(turn);
        search.find(keys, deadline).await;
        findings = search.findings;
    }

    let mut partitions = BTreeMap::<_, ShareFetchPartitionData>::new();
    if epoch == OPENING {
        partitions.extend(named.into_iter().map(|key| (key, Default::default())));
    }
    for (key, found) in findings {
        let data = partitions.entry(key).or_default();
        match found {
            Ok(grant) => {
                exchange.shard().metrics.borrow_mut().fetched_bytes += grant.records.len() as u64;
                if !grant.records.is_empty() {
                    exchange.peer.activity.note_useful();
                }
                exchange.count_fetched(key, grant.records.len());
                exchange.hold(grant.charge);
                (data.records, data.acquired_records) = (grant.records, grant.acquired);
            }
            Err(error) => (data.error_code, data.error_message) = fields(error),
        }
    }
    for (key, outcome) in receipts.outcomes().await {
        let data = partitions.entry(key).or_default();
        (data.acknowledge_error_code, data.acknowledge_error_message) =
            outcome.err().map(fields).unwrap_or_default();
    }
    let mut redirections = Redirections::default();
    for (key, data) in &mut partitions {
        data.partition_index = key.partition;
        data.current_leader = redirections.leader(
            exchange,
            *key,
            &[data.error_code, data.acknowledge_error_code],
        );
    }
    let topic = |(topic_id, partitions)| ShareFetchableTopicResponse {
        topic_id,
        partitions,
    };
    Ok(ShareFetchResponse {
        acquisition_lock_timeout_ms: lock_ms(exchange, &member),
        responses: by_topic_id(partitions).map(topic).collect(),
        node_endpoints: redirections.0.into_values().collect(),
        ..Default::default()
    })
}

struct Search<'a> {
    exchange: &'a Exchange,
    demand: Demand,
    findings: Findings,
}

/// Withdraws a waiting fetch however it ends, so that nothing is acquired for nobody.
struct Waiting(Claim);

impl Drop for Waiting {
    fn drop(&mut self) {
        self.0.take();
    }
}

impl Search<'_> {
    /// Returns the partitions that may be read. The group's offsets may have been altered before
    /// this member joined, so a queue is first confirmed with the coordinator.
    async fn confirm(
        &mut self,
        sessions: &ShareConnection,
        partitions: Vec<(TopicIdPartition, bool)>,
    ) -> Vec<TopicIdPartition> {
        let (shard, member) = (self.exchange.shard(), &self.demand.member);
        let (mut usable, mut new, mut parcels) = (Vec::new(), Vec::new(), Parcels::new());
        for (key, is_confirmed) in partitions {
            if is_confirmed {
                usable.push(key);
            } else {
                new.push(key);
                parcels.push(owner(shard, key).map(|owner| (owner, key)));
            }
        }
        let message =
            |keys, reply| Message::Queue(QueueMessage::Inspect(member.group.clone(), keys, reply));
        for (key, outcome) in new
            .into_iter()
            .zip(parcels.post(shard, message).outcomes().await)
        {
            match outcome {
                Ok(_) => {
                    sessions.edit(member, |it| {
                        it.partitions.get_mut(&key).map(|it| *it = true)
                    });
                    usable.push(key);
                }
                // Java's client would throw. With no records it simply asks again.
                Err(error) if error.code == ErrorCode::REQUEST_TIMED_OUT => {}
                Err(error) => self.findings.push((key, Err(error))),
            }
        }
        usable
    }

    async fn find(&mut self, keys: Vec<TopicIdPartition>, deadline: Instant) {
        let shard = self.exchange.shard();
        let (is_single, mut owners) = (
            keys.len() == 1,
            Vec::<(usize, Vec<TopicIdPartition>)>::new(),
        );
        for key in keys {
            match owner(shard, key) {
                Ok(owner) => match owners.iter_mut().find(|it| it.0 == owner) {
                    Some((_, keys)) => keys.push(key),
                    None => owners.push((owner, vec![key])),
                },
                Err(error) => self.findings.push((key, Err(error))),
            }
        }
        // With one partition there is nothing to gather, and its queue answers at once if it can.
        let is_patient = self.findings.is_empty() && deadline > now() + MIN_WAIT;
        if !(is_single && is_patient) {
            for (owner, keys) in &owners {
                let message = |reply| {
                    Message::Queue(QueueMessage::Take(self.demand.clone(), keys.clone(), reply))
                };
                let found = shard.ask(*owner, message).await.unwrap_or_default();
                let has_room = found.iter().all(|(_, found)| self.demand.deduct(found));
                self.findings.extend(found);
                if !has_room {
                    break;
                }
            }
        }
        if !self.findings.is_empty() || deadline <= now() {
            return;
        }
        let (reply, mut awaited) = reply_channel();
        let waiting = Waiting(Claim::new(reply));
        for (owner, keys) in owners {
            let message = QueueMessage::Await(self.demand.clone(), keys, waiting.0.clone());
            shard.send(owner, Message::Queue(message));
        }
        while now() < deadline && !self.exchange.is_in_the_way() {
            if let Some(found) =
                timeout_at(deadline.min(now() + CHECK_INTERVAL), &mut awaited).await
            {
                self.findings = found.unwrap_or_default();
                return;
            }
        }
        // A queue may have taken the claim already.
        drop(waiting);
        self.findings = awaited.await.unwrap_or_default();
    }
}
