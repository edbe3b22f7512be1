//! Fetch, from consumers. Followers replicate over the nodes' own protocol.
//!
//! A fetch resumes its [`session`] (KIP-227), waits as a [`delayed_fetch`] until it has `min_bytes`
//! or `max_wait_ms` has passed, and then builds its [`response`]. The partition's owner may answer
//! with a preferred read replica in the consumer's rack (KIP-392) in place of records.

mod delayed_fetch;
mod empty_batches;
mod response;
mod session;
mod session_cache;

use std::time::Duration;

use delayed_fetch::DelayedFetch;
use response::ResponseBuilder;
use ringlane_common::security::acl::Operation;
use ringlane_metadata::Image;
use ringlane_protocol::batch::HEADER_BYTES;
use ringlane_protocol::messages::*;
use ringlane_protocol::{ApiError, ErrorCode};
use ringlane_runtime::now;
use session::INITIAL_EPOCH;
pub(in crate::server) use session_cache::{
    ConnectionFetchSessions, FetchSessionCache, FetchSessionInboxes,
};

use super::handler::{Admission, Handler, Rejection, allow};
use crate::replica::{PartitionReadResult, ReadOutcome};
use crate::server::authorizer::Authorizer;
use crate::server::request_context::RequestContext;
use crate::server::throttle::{self, QuotaType};

impl Handler for FetchRequest {
    /// An incremental fetch need not name the topics that it reads, so `FetchSession::authorize`
    /// checks Read on them. The response is checked again, for a right revoked during the wait.
    /// Test: `a_revocation_reaches_an_open_session_and_a_waiting_fetch`.
    fn authorize(&mut self, authorizer: &Authorizer, _: i16) -> Admission<Self::Response> {
        let claims_to_be_follower = self.replica_id.max(self.replica_state.replica_id) >= 0;
        if claims_to_be_follower
            && authorizer
                .require_on_cluster(Operation::ClusterAction)
                .is_err()
        {
            let responses = self.topics.drain(..).map(denied_topic).collect();
            return Err(Rejection::response(FetchResponse {
                responses,
                ..Default::default()
            }));
        }
        Ok(allow::<Self::Response>().filter(|response, authorizer| {
            for topic in &mut response.responses {
                if topic.partitions.iter().any(|data| data.error_code.is_ok())
                    && let Err(code) =
                        authorizer.require_on_topic(Operation::Read, &topic.topic, topic.topic_id)
                {
                    for data in &mut topic.partitions {
                        *data = denied_partition(data.partition_index, code);
                    }
                }
            }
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
        if let throttle_time_ms @ 1.. = throttle::throttle_first_fetch(&context.connection, &meter)
        {
            // The session's epoch does not advance, so an incremental fetch must open a new
            // session.
            let error_code = match self.session_epoch > INITIAL_EPOCH {
                true => ErrorCode::FETCH_SESSION_ID_NOT_FOUND,
                false => ErrorCode::NONE,
            };
            return Err(Rejection::response(FetchResponse {
                throttle_time_ms,
                error_code,
                ..Default::default()
            }));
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
        let deadline = now() + Duration::from_millis(self.max_wait_ms.max(0) as u64);
        let (connection, version) = (&context.connection, context.version());
        let (mut session, is_full_fetch) =
            match session_cache::resume(connection, &self, version).await {
                Ok(resumed) => resumed,
                Err(code) => return self.error_response(version, &code.into()),
            };
        // A session that cannot be kept still takes its memory until this fetch ends.
        let _unkept = (session.memory.is_none())
            .then(|| (context.shard().pools.polls).overdraw(session_cache::held_bytes(&session)));
        let max_bytes =
            self.max_bytes
                .clamp(0, context.shard().image().settings.fetch_max_bytes) as usize;
        let (changes, failures) = session.take_changes();
        let must_not_wait =
            !failures.is_empty() || self.max_wait_ms <= 0 || session.partitions.is_empty();
        let may_be_kafka_go = empty_batches::may_be_from_kafka_go(&self, version);
        let min_bytes = match self.min_bytes.max(0) as usize {
            _ if must_not_wait => 0,
            // kafka-go cannot get past an empty batch at the log end, and would fetch it in a busy
            // loop.
            1..=HEADER_BYTES if may_be_kafka_go => HEADER_BYTES + 1,
            requested => requested,
        }
        .min(max_bytes.max(1));

        let mut delayed =
            DelayedFetch::new(context, &self, &mut session, changes, min_bytes, max_bytes);
        delayed.wait_until_complete(deadline).await;

        let failed = |(token, code)| PartitionReadResult {
            token,
            bounds: None,
            read_outcome: ReadOutcome::Failed(code),
        };
        let mut results: Vec<PartitionReadResult> = failures.into_iter().map(failed).collect();
        session.subscriptions = delayed.finish(&mut results);
        let mut builder = ResponseBuilder::new(&self, max_bytes, is_full_fetch, may_be_kafka_go);
        builder.add_all(context, &mut session, results);
        let response = builder.finish(context, session.id);
        session_cache::store(connection, session);
        response
    }

    /// Only a fetch session's errors fail a whole fetch, and they go in the top-level field.
    fn error_response(self, _: i16, error: &ApiError) -> Self::Response {
        FetchResponse {
            error_code: error.code,
            ..Default::default()
        }
    }
}

fn denied_topic(topic: FetchTopic) -> FetchableTopicResponse {
    let denied = |requested: &FetchPartition| {
        denied_partition(requested.partition, ErrorCode::TOPIC_AUTHORIZATION_FAILED)
    };
    FetchableTopicResponse {
        partitions: topic.partitions.iter().map(denied).collect(),
        topic: topic.topic,
        topic_id: topic.topic_id,
    }
}

fn denied_partition(partition_index: i32, error_code: ErrorCode) -> PartitionData {
    PartitionData {
        partition_index,
        error_code,
        high_watermark: -1,
        ..Default::default()
    }
}
