//! Sends the partitions of a request to their owners, one message to each, and restores their order.

use std::rc::Rc;
use std::sync::Arc;

use uuid::Uuid;

use crate::shard::{Answer, Message, Query, Question, Shard};
use ringlane_metadata::{Image, Topic};
use ringlane_protocol::ErrorCode;
use ringlane_runtime::{Awaited, ReplyTo};

pub(super) fn topic_named<'a>(image: &'a Image, name: &str) -> Result<&'a Arc<Topic>, ErrorCode> {
    image
        .topic(name)
        .ok_or(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION)
}

pub(super) fn topic_with_id(image: &Image, id: Uuid) -> Result<&Arc<Topic>, ErrorCode> {
    image.topic_by_id(id).ok_or(ErrorCode::UNKNOWN_TOPIC_ID)
}

/// Items of type `I` for shards, and failures of type `E` that need none.
pub(super) struct Parcels<I, E> {
    /// For each item in order, its parcel's place.
    places: Vec<Result<usize, E>>,
    parcels: Vec<(usize, Vec<I>)>,
}

pub(super) struct Posted<O, E> {
    places: Vec<Result<usize, E>>,
    replies: Vec<Awaited<Vec<Result<O, E>>>>,
}

impl<I, E: Send + 'static> Parcels<I, E> {
    pub fn new() -> Self {
        Self {
            places: Vec::new(),
            parcels: Vec::new(),
        }
    }

    pub fn push(&mut self, item: Result<(usize, I), E>) {
        let place = item.map(|(shard, item)| {
            let place = self
                .parcels
                .iter()
                .position(|(owner, _)| *owner == shard)
                .unwrap_or_else(|| {
                    self.parcels.push((shard, Vec::new()));
                    self.parcels.len() - 1
                });
            self.parcels[place].1.push(item);
            place
        });
        self.places.push(place);
    }

    pub fn post<O: Send + 'static>(
        self,
        from: &Rc<Shard>,
        message: impl Fn(Vec<I>, ReplyTo<Vec<Result<O, E>>>) -> Message,
    ) -> Posted<O, E> {
        let replies = self
            .parcels
            .into_iter()
            .map(|(owner, items)| from.ask(owner, |reply| message(items, reply)))
            .collect();
        Posted {
            places: self.places,
            replies,
        }
    }
}

impl<O: 'static, E: 'static> Posted<O, E> {
    /// One for each item, in order.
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
        self.places.into_iter().map(move |place| {
            replies[place?]
                .next()
                .expect("a shard answers for every item")
        })
    }
}

/// Asks about partitions given by topic name, index and the leader epoch that the client knows.
pub(super) async fn query<'a>(
    shard: &Rc<Shard>,
    questions: impl Iterator<Item = (&'a str, i32, i32, Result<Question, ErrorCode>)>,
) -> std::vec::IntoIter<Result<Answer, ErrorCode>> {
    let (image, mut parcels) = (shard.image(), Parcels::new());
    for (topic, partition, leader_epoch, question) in questions {
        let route = topic_named(&image, topic).and_then(|topic| shard.route(topic, partition));
        parcels.push(question.and_then(|question| {
            route.map(|route| {
                (
                    route.shard,
                    Query {
                        key: route.key,
                        leader_epoch,
                        question,
                    },
                )
            })
        }));
    }
    parcels
        .post(shard, Message::Query)
        .outcomes()
        .await
        .collect::<Vec<_>>()
        .into_iter()
}
