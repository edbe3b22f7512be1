//! Requests that change the cluster's metadata, which only the controller can answer.

use std::rc::Rc;

use bytes::Bytes;

use crate::cluster::{Fault, Petition, Verdict};
use crate::protocol::messages::*;
use crate::protocol::{ErrorCode, Request, decode_response, encode_request};
use crate::schema::cluster::KafkaFrameT;
use crate::server::exchange::Exchange;
use crate::shard::Shard;

/// Returns once this shard's image shows the petition's effect.
pub(super) async fn petition(shard: &Rc<Shard>, petition: Petition) -> Result<Verdict, Fault> {
    let ruling = shard
        .node
        .controller
        .ask(petition)
        .await
        .ok_or_else(unanswered)?;
    shard.until_image(ruling.index).await;
    match ruling.verdict {
        Verdict::Refusal(refusal) => Err(Fault::new(ErrorCode(refusal.code), refusal.message)),
        verdict => Ok(verdict),
    }
}

fn unanswered() -> Fault {
    Fault::new(
        ErrorCode::REQUEST_TIMED_OUT,
        "The controller did not answer.",
    )
}

async fn ask<R: Refusable>(shard: &Rc<Shard>, version: i16, request: R) -> R::Response {
    let bytes = encode_request(0, "", version, &request)
        .to_vec()
        .split_off(size_of::<i32>());
    let verdict = petition(shard, Petition::KafkaFrame(Box::new(KafkaFrameT { bytes }))).await;
    let response = verdict.and_then(|mut verdict| {
        let frame = Bytes::from(verdict.take_kafka_frame().ok_or_else(unanswered)?.bytes);
        decode_response::<R>(&frame, version, &mut { usize::MAX }).map_err(|_| unanswered())
    });
    response.map_or_else(|fault| request.refuse(&fault), |(_, response)| response)
}

pub(super) async fn forward<R: Refusable>(exchange: &Exchange, request: R) -> R::Response {
    ask(exchange.shard(), exchange.version(), request).await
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
    let mut failures = ask(shard, VERSION, request).await.topics;
    failures.retain(|result| {
        !matches!(
            result.error_code,
            ErrorCode::NONE | ErrorCode::TOPIC_ALREADY_EXISTS
        )
    });
    failures
}

pub(super) trait Refusable: Request {
    /// The response that fails every part of the request.
    fn refuse(self, fault: &Fault) -> Self::Response;
}

impl Refusable for CreateTopicsRequest {
    fn refuse(self, fault: &Fault) -> CreateTopicsResponse {
        let refused = |topic: CreatableTopic| CreatableTopicResult {
            name: topic.name,
            error_code: fault.code,
            error_message: Some(fault.message.clone()),
            ..Default::default()
        };
        CreateTopicsResponse {
            topics: self.topics.into_iter().map(refused).collect(),
            ..Default::default()
        }
    }
}

impl Refusable for CreatePartitionsRequest {
    fn refuse(self, fault: &Fault) -> CreatePartitionsResponse {
        let refused = |topic: CreatePartitionsTopic| CreatePartitionsTopicResult {
            name: topic.name,
            error_code: fault.code,
            error_message: Some(fault.message.clone()),
        };
        CreatePartitionsResponse {
            results: self.topics.into_iter().map(refused).collect(),
            ..Default::default()
        }
    }
}

impl Refusable for DeleteTopicsRequest {
    fn refuse(self, fault: &Fault) -> DeleteTopicsResponse {
        let named = self.topic_names.into_iter().map(|name| DeleteTopicState {
            name: Some(name),
            ..Default::default()
        });
        let refused = |DeleteTopicState { name, topic_id }| DeletableTopicResult {
            name,
            topic_id,
            error_code: fault.code,
            error_message: Some(fault.message.clone()),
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
    fault: &Fault,
) -> AlterConfigsResourceResponse {
    AlterConfigsResourceResponse {
        error_code: fault.code,
        error_message: Some(fault.message.clone()),
        resource_type,
        resource_name,
    }
}

impl Refusable for AlterConfigsRequest {
    fn refuse(self, fault: &Fault) -> AlterConfigsResponse {
        let responses = self.resources.into_iter().map(|resource| {
            refused_resource(resource.resource_type, resource.resource_name, fault)
        });
        AlterConfigsResponse {
            responses: responses.collect(),
            ..Default::default()
        }
    }
}

impl Refusable for IncrementalAlterConfigsRequest {
    fn refuse(self, fault: &Fault) -> IncrementalAlterConfigsResponse {
        let responses = self.resources.into_iter().map(|resource| {
            refused_resource(resource.resource_type, resource.resource_name, fault)
        });
        IncrementalAlterConfigsResponse {
            responses: responses.collect(),
            ..Default::default()
        }
    }
}
