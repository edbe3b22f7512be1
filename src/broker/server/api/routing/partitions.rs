//! Sends the partitions of a request to the shards that own them, in one message to each shard, and
//! returns the results in the request's order.

use std::rc::Rc;
use std::sync::Arc;

use ringlane_metadata::{Image, Topic};
use ringlane_protocol::{ApiError, ErrorCode, LeaderEpoch, TopicIdPartition};
use ringlane_runtime::{Awaited, ReplyTo};
use ringlane_storage::TimestampAndOffset;
use uuid::Uuid;

use crate::replica::{Query, QueryKind, QueryResult};
use crate::shard::{Message, Shard};

pub fn topic_by_name<'a>(image: &'a Image, name: &str) -> Result<&'a Arc<Topic>, ErrorCode> {
    image
        .topic(name)
        .ok_or(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION)
}

pub fn topic_by_id(image: &Image, id: Uuid) -> Result<&Arc<Topic>, ErrorCode> {
    image.topic_by_id(id).ok_or(ErrorCode::UNKNOWN_TOPIC_ID)
}

pub fn owning_shard(shard: &Shard, key: TopicIdPartition) -> Result<usize, ApiError> {
    let image = shard.image();
    let route = topic_by_id(&image, key.topic_id).and_then(|it| shard.route(it, key.partition));
    route.map(|route| route.shard).map_err(ApiError::from)
}

/// A request's items of type `I`, grouped by shard. An item that has already failed with an `E`
/// goes to no shard, and keeps its position.
pub struct PerShardRequests<I, E> {
    /// For each item in order, the index of its group in `by_shard`.
    order: Vec<Result<usize, E>>,
    by_shard: Vec<(usize, Vec<I>)>,
    items_per_shard: usize,
}

/// The replies that [`PerShardRequests`] waits for.
pub struct PerShardResponses<O, E> {
    order: Vec<Result<usize, E>>,
    replies: Vec<Awaited<Vec<Result<O, E>>>>,
}

impl<I, E: Send + 'static> PerShardRequests<I, E> {
    pub fn new() -> Self {
        Self::with_capacity(0, 1)
    }

    pub fn with_capacity(items: usize, shards: usize) -> Self {
        Self {
            order: Vec::with_capacity(items),
            by_shard: Vec::new(),
            items_per_shard: items.div_ceil(shards),
        }
    }

    /// Takes an item with the shard that owns it, or its error.
    pub fn push(&mut self, item: Result<(usize, I), E>) {
        let index = item.map(|(shard, item)| {
            let index = self
                .by_shard
                .iter()
                .position(|(owner, _)| *owner == shard)
                .unwrap_or_else(|| {
                    self.by_shard
                        .push((shard, Vec::with_capacity(self.items_per_shard)));
                    self.by_shard.len() - 1
                });
            self.by_shard[index].1.push(item);
            index
        });
        self.order.push(index);
    }

    pub fn send<O: Send + 'static>(
        self,
        from: &Rc<Shard>,
        message: impl Fn(Vec<I>, ReplyTo<Vec<Result<O, E>>>) -> Message,
    ) -> PerShardResponses<O, E> {
        let replies = self
            .by_shard
            .into_iter()
            .map(|(owner, items)| from.ask(owner, |reply| message(items, reply)))
            .collect();
        PerShardResponses {
            order: self.order,
            replies,
        }
    }
}

impl<O: 'static, E: 'static> PerShardResponses<O, E> {
    /// Waits for every shard, and gives one outcome for each item, in order.
    pub async fn outcomes(self) -> impl Iterator<Item = Result<O, E>> {
        let mut replies = Vec::with_capacity(self.replies.len());
        for reply in self.replies {
            replies.push(
                reply
                    .await
                    .expect("a shard answers for as long as the process runs")
                    .into_iter(),
            );
        }
        self.order.into_iter().map(move |index| {
            replies[index?]
                .next()
                .expect("a shard answers for every item")
        })
    }
}

/// Queries partitions, each given by its topic's name, its index and the leader epoch that the
/// client knows. The answers are in the same order.
pub async fn query<'a>(
    shard: &Rc<Shard>,
    query_kinds: impl Iterator<
        Item = (
            &'a str,
            i32,
            Option<LeaderEpoch>,
            Result<QueryKind, ErrorCode>,
        ),
    >,
) -> std::vec::IntoIter<Result<QueryResult, ErrorCode>> {
    let (image, mut requests) = (shard.image(), PerShardRequests::new());
    for (topic, partition, leader_epoch, query_kind) in query_kinds {
        let route = topic_by_name(&image, topic).and_then(|topic| shard.route(topic, partition));
        requests.push(query_kind.and_then(|query_kind| {
            route.map(|route| {
                (
                    route.shard,
                    Query {
                        key: route.key,
                        leader_epoch,
                        query_kind,
                    },
                )
            })
        }));
    }
    requests
        .send(shard, Message::Query)
        .outcomes()
        .await
        .collect::<Vec<_>>()
        .into_iter()
}

/// Takes the next answer to a query for an offset.
pub fn next_offset(
    answers: &mut impl Iterator<Item = Result<QueryResult, ErrorCode>>,
) -> (ErrorCode, Option<TimestampAndOffset>) {
    match answers.next() {
        Some(Ok(QueryResult::Offset(found))) => (ErrorCode::NONE, found),
        Some(Err(code)) => (code, None),
        _ => (ErrorCode::NONE, None),
    }
}

/// For clients that do not expect OFFSET_NOT_AVAILABLE (KIP-207).
pub fn downgrade_offset_not_available(code: ErrorCode) -> ErrorCode {
    match code {
        ErrorCode::OFFSET_NOT_AVAILABLE => ErrorCode::LEADER_NOT_AVAILABLE,
        other => other,
    }
}
