//! WriteTxnMarkers: from a coordinator, or from an operator who ends a transaction by hand.

use super::groups::call_for;
use super::routing::{Parcels, topic_named};
use crate::server::exchange::Exchange;
use crate::shard::{Marks, Message};
use ringlane_coordinator::CompleteTransaction;
use ringlane_metadata::{GROUPS_TOPIC, is_internal};
use ringlane_protocol::ApiError;
use ringlane_protocol::ErrorCode;
use ringlane_protocol::batch::{Marker, Serial};
use ringlane_protocol::messages::*;

pub(super) async fn write(
    exchange: &Exchange,
    request: WriteTxnMarkersRequest,
) -> WriteTxnMarkersResponse {
    let mut response = WriteTxnMarkersResponse::default();
    for marker in request.markers {
        response.markers.push(write_one(exchange, marker).await);
    }
    response
}

async fn write_one(exchange: &Exchange, wanted: WritableTxnMarker) -> WritableTxnMarkerResult {
    let (shard, is_by_hand) = (exchange.shard(), !exchange.peer.is_node);
    let marker = Marker {
        producer_id: wanted.producer_id,
        producer_epoch: wanted.producer_epoch,
        serial: Serial(wanted.coordinator_epoch),
        commits: wanted.transaction_result,
    };
    let end = CompleteTransaction {
        producer_id: marker.producer_id,
        serial: if is_by_hand {
            Serial::NONE
        } else {
            marker.serial
        },
        commits: marker.commits,
    };
    let (image, mut parcels, mut ends) = (shard.image(), Parcels::new(), Vec::new());
    for listed in &wanted.topics {
        for &index in &listed.partition_indexes {
            let route =
                topic_named(&image, &listed.name).and_then(|topic| shard.route(topic, index));
            let mut ending = None;
            let item = match route {
                _ if marker.producer_id < 0 || marker.producer_epoch < 0 => {
                    Err(ErrorCode::INVALID_REQUEST)
                }
                // Internal topics hold no transactional batches, so they take no markers.
                Ok(route) if is_internal(&listed.name) => {
                    ending = (listed.name == GROUPS_TOPIC).then(|| {
                        let call = Box::new(call_for(exchange, end));
                        shard.ask(route.shard, |reply| Message::Group(index, call, reply))
                    });
                    Err(ErrorCode::NONE)
                }
                route => route.map(|route| (route.shard, (route.key, marker))),
            };
            ends.push(ending);
            parcels.push(item.map_err(ApiError::from));
        }
    }
    let posted = parcels.post(shard, |markers, reply| {
        Message::Mark(Marks {
            markers,
            is_by_hand,
            reply,
        })
    });
    let mut codes = Vec::new();
    for (outcome, ending) in posted.outcomes().await.zip(ends) {
        codes.push(match ending {
            Some(reply) => reply
                .await
                .and_then(|it| it.try_into().ok())
                .expect("a coordinator answers every call"),
            None => outcome.map_or_else(|error| error.code, |_| ErrorCode::NONE),
        });
    }
    let mut codes = codes.into_iter();
    let topics = wanted
        .topics
        .into_iter()
        .map(|topic| WritableTxnMarkerTopicResult {
            name: topic.name,
            partitions: (topic.partition_indexes.into_iter().zip(&mut codes))
                .map(
                    |(partition_index, error_code)| WritableTxnMarkerPartitionResult {
                        partition_index,
                        error_code,
                    },
                )
                .collect(),
        });
    WritableTxnMarkerResult {
        producer_id: wanted.producer_id,
        topics: topics.collect(),
    }
}
