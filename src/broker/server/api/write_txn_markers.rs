//! WriteTxnMarkers: from a transaction coordinator, or from an operator who aborts a hanging
//! transaction (KIP-664). The request's `coordinator_epoch` carries the transaction's serial.

use ringlane_common::security::acl::Operation;
use ringlane_coordinator::CompleteTransaction;
use ringlane_metadata::{GROUPS_TOPIC, is_internal};
use ringlane_protocol::batch::{Marker, Serial};
use ringlane_protocol::messages::*;
use ringlane_protocol::{ApiError, ErrorCode};

use super::handler::{Admission, Handler, allow};
use super::routing::group_coordinator;
use super::routing::partitions::{PerShardRequests, topic_by_name};
use crate::replica::WriteMarkers;
use crate::server::authorizer::Authorizer;
use crate::server::request_context::RequestContext;
use crate::shard::Message;

impl Handler for WriteTxnMarkersRequest {
    fn authorize(&mut self, authorizer: &Authorizer, _: i16) -> Admission<Self::Response> {
        if !authorizer.allows_on_cluster(Operation::Alter) {
            authorizer.require_on_cluster(Operation::ClusterAction)?;
        }
        Ok(allow())
    }

    async fn handle(self, context: &RequestContext) -> Self::Response {
        let mut response = WriteTxnMarkersResponse::default();
        for marker in self.markers {
            response.markers.push(write_marker(context, marker).await);
        }
        response
    }

    fn error_response(self, _: i16, error: &ApiError) -> Self::Response {
        let failed = |marker| marker_result(marker, std::iter::repeat(error.code));
        WriteTxnMarkersResponse {
            markers: self.markers.into_iter().map(failed).collect(),
        }
    }
}

async fn write_marker(
    context: &RequestContext,
    requested: WritableTxnMarker,
) -> WritableTxnMarkerResult {
    let (shard, is_from_operator) = (context.shard(), !context.connection.is_node);
    let marker = Marker {
        producer_id: requested.producer_id,
        producer_epoch: requested.producer_epoch,
        serial: Serial(requested.coordinator_epoch),
        commits: requested.transaction_result,
    };
    let complete = CompleteTransaction {
        producer_id: marker.producer_id(),
        serial: if is_from_operator {
            Serial::NONE
        } else {
            marker.serial
        },
        commits: marker.commits,
    };
    let (image, mut requests, mut group_replies) =
        (shard.image(), PerShardRequests::new(), Vec::new());
    for listed in &requested.topics {
        for &index in &listed.partition_indexes {
            let route =
                topic_by_name(&image, &listed.name).and_then(|topic| shard.route(topic, index));
            let mut group_reply = None;
            let item = match route {
                _ if marker.producer_id < 0 || marker.producer_epoch < 0 => {
                    Err(ErrorCode::INVALID_REQUEST)
                }
                // Internal topics hold no transactional batches, so they take no markers. For
                // `__consumer_offsets`, the group coordinator completes the transaction's pending
                // offsets instead.
                Ok(route) if is_internal(&listed.name) => {
                    group_reply = (listed.name == GROUPS_TOPIC).then(|| {
                        let call = Box::new(group_coordinator::new_call(context, complete));
                        shard.ask(route.shard, |reply| Message::Group(index, call, reply))
                    });
                    Err(ErrorCode::NONE)
                }
                route => route.map(|route| (route.shard, (route.key, marker))),
            };
            group_replies.push(group_reply);
            requests.push(item.map_err(ApiError::from));
        }
    }
    let responses = requests.send(shard, |markers, reply| {
        Message::WriteMarkers(WriteMarkers {
            markers,
            is_from_operator,
            reply,
        })
    });
    let mut codes = Vec::new();
    for (outcome, group_reply) in responses.outcomes().await.zip(group_replies) {
        codes.push(match group_reply {
            Some(reply) => reply
                .await
                .and_then(|it| it.try_into().ok())
                .expect("a coordinator answers every call"),
            None => outcome.map_or_else(|error| error.code, |_| ErrorCode::NONE),
        });
    }
    marker_result(requested, codes.into_iter())
}

/// `codes` has one error code for each of the marker's partitions, in order.
fn marker_result(
    marker: WritableTxnMarker,
    mut codes: impl Iterator<Item = ErrorCode>,
) -> WritableTxnMarkerResult {
    let partition = |(partition_index, error_code)| WritableTxnMarkerPartitionResult {
        partition_index,
        error_code,
    };
    let topics = marker
        .topics
        .into_iter()
        .map(|topic| WritableTxnMarkerTopicResult {
            name: topic.name,
            partitions: (topic.partition_indexes.into_iter().zip(&mut codes))
                .map(partition)
                .collect(),
        });
    WritableTxnMarkerResult {
        producer_id: marker.producer_id,
        topics: topics.collect(),
    }
}
