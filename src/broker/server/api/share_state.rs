//! ReadShareState, WriteShareState and InspectQueues: Ringlane's own APIs between the leader of a
//! share partition and its group's coordinator.
//!
//! Only nodes may send them: a client that does is disconnected before its request is authorized.

use ringlane_common::security::acl::Operation;
use ringlane_protocol::messages::*;
use ringlane_protocol::{ApiError, TopicIdPartition};

use super::handler::{Admission, Handler, allow};
use super::routing::group_coordinator;
use super::routing::partitions::{PerShardRequests, owning_shard};
use crate::server::authorizer::Authorizer;
use crate::server::request_context::RequestContext;
use crate::shard::Message;
use crate::share::ShareMessage;

impl Handler for ReadShareStateRequest {
    fn authorize(&mut self, authorizer: &Authorizer, _: i16) -> Admission<Self::Response> {
        authorizer.require_on_cluster(Operation::ClusterAction)?;
        Ok(allow())
    }

    async fn handle(self, context: &RequestContext) -> Self::Response {
        group_coordinator::handle(context, self).await
    }

    fn error_response(self, version: i16, error: &ApiError) -> Self::Response {
        group_coordinator::error_response(self, version, error)
    }
}

impl Handler for WriteShareStateRequest {
    fn authorize(&mut self, authorizer: &Authorizer, _: i16) -> Admission<Self::Response> {
        authorizer.require_on_cluster(Operation::ClusterAction)?;
        Ok(allow())
    }

    async fn handle(self, context: &RequestContext) -> Self::Response {
        group_coordinator::handle(context, self).await
    }

    fn error_response(self, version: i16, error: &ApiError) -> Self::Response {
        group_coordinator::error_response(self, version, error)
    }
}

impl Handler for InspectQueuesRequest {
    fn authorize(&mut self, authorizer: &Authorizer, _: i16) -> Admission<Self::Response> {
        authorizer.require_on_cluster(Operation::ClusterAction)?;
        Ok(allow())
    }

    /// Gives the start offset and the record counts of share partitions that this node leads.
    async fn handle(self, context: &RequestContext) -> Self::Response {
        let (shard, mut requests) = (context.shard(), PerShardRequests::new());
        for InspectedPartition {
            topic_id,
            partition,
        } in self.partitions
        {
            let key = TopicIdPartition {
                topic_id,
                partition,
            };
            requests.push(owning_shard(shard, key).map(|owner| (owner, key)));
        }
        let group = self.group_id.as_str();
        let message =
            |keys, reply| Message::Share(ShareMessage::Inspect(group.into(), keys, reply));
        let failed = |error: ApiError| InspectedSharePartition {
            error_code: error.code,
            ..Default::default()
        };
        let outcomes = requests.send(shard, message).outcomes().await;
        InspectQueuesResponse {
            queues: outcomes.map(|it| it.unwrap_or_else(failed)).collect(),
        }
    }

    /// The response has no top-level error code.
    fn error_response(self, _: i16, _: &ApiError) -> Self::Response {
        InspectQueuesResponse::default()
    }
}
