//! Requests that change the cluster's metadata, which only the controller can answer.

use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;

use crate::controller::ControllerRequest;
use crate::server::exchange::Exchange;
use crate::shard::Shard;
use ringlane_protocol::ApiError;
use ringlane_protocol::messages::*;
use ringlane_protocol::{ErrorCode, Request, decode_response, encode_request};
use ringlane_schema::cluster::KafkaFrameT;

/// Long enough for the voters to elect another controller, and within clients' own timeouts.
const TIMEOUT: Duration = Duration::from_secs(15);
/// A client that asks in passing has other requests waiting behind this one.
pub(super) const SHORT_TIMEOUT: Duration = Duration::from_secs(2);

async fn ask<R: Refusable>(
    shard: &Rc<Shard>,
    version: i16,
    request: R,
    patience: Duration,
) -> R::Response {
    let bytes = encode_request(0, "", version, &request)
        .to_vec()
        .split_off(size_of::<i32>());
    let response = shard
        .request(
            ControllerRequest::KafkaFrame(Box::new(KafkaFrameT { bytes })),
            patience,
        )
        .await;
    let response = response.and_then(|mut response| {
        let frame = Bytes::from(
            response
                .take_kafka_frame()
                .ok_or_else(ApiError::unanswered)?
                .bytes,
        );
        decode_response::<R>(&frame, version, &mut { usize::MAX })
            .map_err(|_| ApiError::unanswered())
    });
    response.map_or_else(|error| request.refuse(&error), |(_, response)| response)
}

pub(super) async fn forward<R: Refusable>(exchange: &Exchange, request: R) -> R::Response {
    ask(exchange.shard(), exchange.version(), request, TIMEOUT).await
}

/// Creates topics with the broker's defaults, and returns the results of those that still do not exist.
pub(super) async fn create_on_first_use(
    shard: &Rc<Shard>,
    names: Vec<String>,
) -> Vec<CreatableTopicResult> {
    // The last version whose response does not list every setting of every topic.
    const VERSION: i16 = 4;
    let topic = |name| CreatableTopic {
        name,
        num_partitions: -1,
        replication_factor: -1,
        ..Default::default()
    };
    let request = CreateTopicsRequest {
        topics: names.into_iter().map(topic).collect(),
        ..Default::default()
    };
    let mut failures = ask(shard, VERSION, request, SHORT_TIMEOUT).await.topics;
    failures.retain(|result| {
        !matches!(
            result.error_code,
            ErrorCode::NONE | ErrorCode::TOPIC_ALREADY_EXISTS
        )
    });
    // Which clients take as a reason to ask again.
    for failure in failures
        .iter_mut()
        .filter(|failure| failure.error_code == ErrorCode::REQUEST_TIMED_OUT)
    {
        failure.error_code = ErrorCode::LEADER_NOT_AVAILABLE;
    }
    failures
}

pub(super) trait Refusable: Request {
    /// The response that fails every part of the request.
    fn refuse(self, error: &ApiError) -> Self::Response;
}

impl Refusable for CreateTopicsRequest {
    fn refuse(self, error: &ApiError) -> CreateTopicsResponse {
        let refused = |topic: CreatableTopic| CreatableTopicResult {
            name: topic.name,
            error_code: error.code,
            error_message: error.message.clone(),
            ..Default::default()
        };
        CreateTopicsResponse {
            topics: self.topics.into_iter().map(refused).collect(),
            ..Default::default()
        }
    }
}

impl Refusable for CreatePartitionsRequest {
    fn refuse(self, error: &ApiError) -> CreatePartitionsResponse {
        let refused = |topic: CreatePartitionsTopic| CreatePartitionsTopicResult {
            name: topic.name,
            error_code: error.code,
            error_message: error.message.clone(),
        };
        CreatePartitionsResponse {
            results: self.topics.into_iter().map(refused).collect(),
            ..Default::default()
        }
    }
}

impl Refusable for DeleteTopicsRequest {
    fn refuse(self, error: &ApiError) -> DeleteTopicsResponse {
        let named = self.topic_names.into_iter().map(|name| DeleteTopicState {
            name: Some(name),
            ..Default::default()
        });
        let refused = |DeleteTopicState { name, topic_id }| DeletableTopicResult {
            name,
            topic_id,
            error_code: error.code,
            error_message: error.message.clone(),
        };
        DeleteTopicsResponse {
            responses: self.topics.into_iter().chain(named).map(refused).collect(),
            ..Default::default()
        }
    }
}

fn refused_resource(
    resource_type: i8,
    resource_name: String,
    error: &ApiError,
) -> AlterConfigsResourceResponse {
    AlterConfigsResourceResponse {
        error_code: error.code,
        error_message: error.message.clone(),
        resource_type,
        resource_name,
    }
}

impl Refusable for AlterConfigsRequest {
    fn refuse(self, error: &ApiError) -> AlterConfigsResponse {
        let responses = self.resources.into_iter().map(|resource| {
            refused_resource(resource.resource_type, resource.resource_name, error)
        });
        AlterConfigsResponse {
            responses: responses.collect(),
            ..Default::default()
        }
    }
}

impl Refusable for IncrementalAlterConfigsRequest {
    fn refuse(self, error: &ApiError) -> IncrementalAlterConfigsResponse {
        let responses = self.resources.into_iter().map(|resource| {
            refused_resource(resource.resource_type, resource.resource_name, error)
        });
        IncrementalAlterConfigsResponse {
            responses: responses.collect(),
            ..Default::default()
        }
    }
}

impl Refusable for ElectLeadersRequest {
    fn refuse(self, error: &ApiError) -> ElectLeadersResponse {
        let refused = |partition_id| PartitionResult {
            partition_id,
            error_code: error.code,
            error_message: error.message.clone(),
        };
        let topics =
            self.topic_partitions
                .into_iter()
                .flatten()
                .map(|topic| ReplicaElectionResult {
                    topic: topic.topic,
                    partition_result: topic.partitions.into_iter().map(refused).collect(),
                });
        ElectLeadersResponse {
            error_code: error.code,
            replica_election_results: topics.collect(),
            ..Default::default()
        }
    }
}

impl Refusable for AlterPartitionReassignmentsRequest {
    fn refuse(self, error: &ApiError) -> AlterPartitionReassignmentsResponse {
        AlterPartitionReassignmentsResponse {
            error_code: error.code,
            error_message: error.message.clone(),
            ..Default::default()
        }
    }
}

impl Refusable for UnregisterBrokerRequest {
    fn refuse(self, error: &ApiError) -> UnregisterBrokerResponse {
        UnregisterBrokerResponse {
            error_code: error.code,
            error_message: error.message.clone(),
            ..Default::default()
        }
    }
}

impl Refusable for DescribeQuorumRequest {
    fn refuse(self, error: &ApiError) -> DescribeQuorumResponse {
        DescribeQuorumResponse {
            error_code: error.code,
            error_message: error.message.clone(),
            ..Default::default()
        }
    }
}
