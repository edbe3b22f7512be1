//! Share groups from outside: how their queues stand, and settings that would make one feed itself.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::future::join_all;

use super::controller::{Refusable, forward};
use super::groups::coordinate;
use super::routing::Parcels;
use super::share_fetch::owner;
use crate::controller::ResourceType;
use crate::server::exchange::Exchange;
use crate::shard::Message;
use crate::shard::queues::QueueMessage;
use ringlane_coordinator::MAX_ID_BYTES;
use ringlane_protocol::ApiError;
use ringlane_protocol::TopicIdPartition;
use ringlane_protocol::messages::*;
use ringlane_protocol::{ErrorCode, dead_letter};

const TIMEOUT: Duration = Duration::from_secs(8);

/// The coordinator knows which queues there are, and the leader of each how deep it is.
pub(super) async fn describe_offsets(
    exchange: &Exchange,
    request: DescribeShareGroupOffsetsRequest,
) -> DescribeShareGroupOffsetsResponse {
    let mut response = coordinate(exchange, request).await;
    join_all(
        response
            .groups
            .iter_mut()
            .map(|group| add_counts(exchange, group)),
    )
    .await;
    response
}

/// A queue whose leader does not answer keeps its stored start offset, and has no lag.
async fn add_counts(exchange: &Exchange, group: &mut DescribeShareGroupOffsetsResponseGroup) {
    let (shard, mut by_leader) = (exchange.shard(), BTreeMap::<i32, Vec<_>>::new());
    let image = shard.image();
    for topic in &mut group.topics {
        for described in topic
            .partitions
            .iter_mut()
            .filter(|it| it.start_offset >= 0)
        {
            let (topic_id, partition) = (topic.topic_id, described.partition_index);
            if let Some(placed) = image
                .topic_by_id(topic_id)
                .and_then(|it| it.partition(partition))
            {
                let name = InspectedPartition {
                    topic_id,
                    partition,
                };
                by_leader
                    .entry(placed.leader)
                    .or_default()
                    .push((name, described));
            }
        }
    }
    let group_id = &group.group_id;
    let inspections = by_leader
        .into_iter()
        .map(|(leader, partitions)| async move {
            let (names, described): (_, Vec<_>) = partitions.into_iter().unzip();
            let request = InspectQueuesRequest {
                group_id: group_id.clone(),
                partitions: names,
            };
            let response = match leader == shard.node.session.node {
                true => inspect(exchange, request).await,
                false => shard
                    .internal_client()
                    .call(leader, &request, TIMEOUT)
                    .await
                    .unwrap_or_default(),
            };
            for (described, queue) in described.into_iter().zip(response.queues) {
                if queue.error_code.is_ok() {
                    (described.start_offset, described.lag) =
                        (queue.start_offset, queue.counts.depth);
                    described.counts = queue.counts;
                }
            }
        });
    join_all(inspections).await;
}

pub(super) async fn inspect(
    exchange: &Exchange,
    request: InspectQueuesRequest,
) -> InspectQueuesResponse {
    let (shard, mut parcels) = (exchange.shard(), Parcels::new());
    for InspectedPartition {
        topic_id,
        partition,
    } in request.partitions
    {
        let key = TopicIdPartition {
            topic_id,
            partition,
        };
        parcels.push(owner(shard, key).map(|owner| (owner, key)));
    }
    let group = request.group_id.as_str();
    let message = |keys, reply| Message::Queue(QueueMessage::Inspect(group.into(), keys, reply));
    let failed = |error: ApiError| InspectedQueue {
        error_code: error.code,
        ..Default::default()
    };
    let outcomes = parcels.post(shard, message).outcomes().await;
    InspectQueuesResponse {
        queues: outcomes.map(|it| it.unwrap_or_else(failed)).collect(),
    }
}

/// A request that changes settings.
pub(super) trait Altering: Refusable {
    /// The dead-letter topic that each resource is given, if it is a group, with its name.
    fn dead_letter_topics(&self) -> Vec<Option<(String, String)>>;
    fn remove(&mut self, place: usize);
    fn results(response: &mut Self::Response) -> &mut Vec<AlterConfigsResourceResponse>;
}

macro_rules! altering {
    ($($request:ty),*) => {$(
        impl Altering for $request {
            fn dead_letter_topics(&self) -> Vec<Option<(String, String)>> {
                let resources = self.resources.iter().map(|resource| {
                    let is_group = resource.resource_type == ResourceType::Group as i8;
                    let setting = resource.configs.iter().find(|it| is_group && it.name == dead_letter::NAME)?;
                    Some((resource.resource_name.clone(), setting.value.clone()?))
                });
                resources.collect()
            }

            fn remove(&mut self, place: usize) {
                self.resources.remove(place);
            }

            fn results(response: &mut Self::Response) -> &mut Vec<AlterConfigsResourceResponse> {
                &mut response.responses
            }
        }
    )*};
}

altering!(AlterConfigsRequest, IncrementalAlterConfigsRequest);

/// Refuses a dead-letter topic that its group reads, which the controller cannot know.
pub(super) async fn alter_settings<R: Altering>(
    exchange: &Exchange,
    mut request: R,
) -> R::Response {
    let mut refused = Vec::new();
    for (place, named) in request.dead_letter_topics().into_iter().enumerate().rev() {
        if let Some((group, topic)) = named
            && reads(exchange, &group, topic.trim()).await
        {
            request.remove(place);
            refused.push(AlterConfigsResourceResponse {
                error_code: ErrorCode::INVALID_CONFIG,
                error_message: Some(format!("The group reads {topic}, so dead letters written there would come back to it for ever.")),
                resource_type: ResourceType::Group as i8,
                resource_name: group,
            });
        }
    }
    let mut response = forward(exchange, request).await;
    R::results(&mut response).extend(refused);
    response
}

/// False if the coordinator does not answer. A queue never writes letters to its own topic anyway.
async fn reads(exchange: &Exchange, group: &str, topic: &str) -> bool {
    if group.len() > MAX_ID_BYTES {
        return false;
    }
    let request = DescribeShareGroupOffsetsRequest {
        groups: vec![DescribeShareGroupOffsetsRequestGroup {
            group_id: group.into(),
            topics: None,
        }],
    };
    let response = exchange
        .shard()
        .ask_group(group, request)
        .await
        .unwrap_or_default();
    let mut topics = response.groups.iter().flat_map(|group| &group.topics);
    if topics.any(|read| read.topic_name == topic) {
        return true;
    }
    // A topic that does not exist yet has no queue.
    let request = ShareGroupDescribeRequest {
        group_ids: vec![group.into()],
        ..Default::default()
    };
    let response = exchange
        .shard()
        .ask_group(group, request)
        .await
        .unwrap_or_default();
    let mut members = response.groups.iter().flat_map(|group| &group.members);
    members.any(|member| {
        member
            .subscribed_topic_names
            .iter()
            .any(|name| name == topic)
    })
}
