//! Forwards requests that change the cluster's metadata to the active controller, like KIP-590.
//! They are authorized here first: the controller checks no ACL.

use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use ringlane_protocol::messages::*;
use ringlane_protocol::{ApiError, ErrorCode, decode_response, encode_request};
use ringlane_schema::cluster::KafkaFrameT;

use crate::controller::ControllerRequest;
use crate::server::api::handler::Handler;
use crate::server::request_context::RequestContext;
use crate::shard::Shard;

/// Long enough for the voters to elect another controller, and within clients' own timeouts.
const TIMEOUT: Duration = Duration::from_secs(15);
/// For a call that the client did not ask for, such as creating a topic automatically. The client
/// has other requests waiting behind it.
pub const SHORT_TIMEOUT: Duration = Duration::from_secs(2);

pub async fn forward<R: Handler>(context: &RequestContext, request: R) -> R::Response {
    send(context.shard(), context.version(), request, TIMEOUT).await
}

async fn send<R: Handler>(
    shard: &Rc<Shard>,
    version: i16,
    request: R,
    timeout: Duration,
) -> R::Response {
    let bytes = encode_request(0, "", version, &request)
        .to_vec()
        .split_off(size_of::<i32>());
    let response = shard
        .request(
            ControllerRequest::KafkaFrame(Box::new(KafkaFrameT { bytes })),
            timeout,
        )
        .await;
    let response = response.and_then(|mut response| {
        let frame = Bytes::from(
            response
                .take_kafka_frame()
                .ok_or_else(ApiError::controller_timed_out)?
                .bytes,
        );
        decode_response::<R>(&frame, version, &mut { usize::MAX })
            .map_err(|_| ApiError::controller_timed_out())
    });
    response.map_or_else(
        |error| request.error_response(version, &error),
        |(_, response)| response,
    )
}

/// Creates topics with the broker's defaults, and returns the errors.
pub async fn auto_create_topics(
    shard: &Rc<Shard>,
    names: Vec<String>,
) -> HashMap<String, ErrorCode> {
    let results = create_with_defaults(shard, names).await.into_iter();
    results
        .filter(|it| it.error_code.is_error())
        .map(|it| (it.name, it.error_code))
        .collect()
}

async fn create_with_defaults(shard: &Rc<Shard>, names: Vec<String>) -> Vec<CreatableTopicResult> {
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
    send(shard, VERSION, request, SHORT_TIMEOUT).await.topics
}

/// Creates an internal topic, unless it exists.
pub async fn ensure_internal_topic(shard: &Rc<Shard>, topic: &str) -> Result<(), ApiError> {
    if shard.image().topic(topic).is_some() {
        return Ok(());
    }
    let result = create_with_defaults(shard, vec![topic.into()]).await.pop();
    let Some(failure) = result.filter(|it| {
        !matches!(
            it.error_code,
            ErrorCode::NONE | ErrorCode::TOPIC_ALREADY_EXISTS
        )
    }) else {
        return Ok(());
    };
    let problem = format!(
        "Cannot create {topic}. {}",
        failure.error_message.unwrap_or_default()
    );
    Err(ApiError::new(ErrorCode::COORDINATOR_NOT_AVAILABLE, problem))
}
