//! InitProducerId (KIP-98, KIP-360). The transaction coordinator answers a transactional producer.
//! An idempotent one gets a new id from this shard each time, even if it asks for a new epoch, as
//! in Kafka.

use ringlane_common::security::acl::{Operation, Resource};
use ringlane_coordinator::transaction::{Action, Answer, ProducerIdAndEpoch};
use ringlane_protocol::messages::*;
use ringlane_protocol::{ApiError, ErrorCode, ProducerEpoch, ProducerId};

use super::handler::{Admission, Handler, allow};
use super::routing::transaction_coordinator::{self, downgrade_producer_fenced};
use crate::server::authorizer::Authorizer;
use crate::server::request_context::RequestContext;

const FIRST_WITH_PRODUCER_FENCED: i16 = 4;

impl Handler for InitProducerIdRequest {
    /// An idempotent producer needs Write on any topic (KIP-679), or IdempotentWrite on the
    /// cluster.
    fn authorize(&mut self, authorizer: &Authorizer, _: i16) -> Admission<Self::Response> {
        let may_write_any_topic = || {
            let (image, principal) = (authorizer.image, &authorizer.principal);
            let default = image.settings.allow_everyone_if_no_acl_found;
            image.acls.authorize_by_resource_type(
                principal,
                Operation::Write,
                Resource::Topic,
                default,
            )
        };
        match &self.transactional_id {
            Some(id) => authorizer.require(Operation::Write, Resource::TransactionalId, id)?,
            None if may_write_any_topic() => {}
            None => authorizer.require_on_cluster(Operation::IdempotentWrite)?,
        }
        Ok(allow())
    }

    async fn handle(self, context: &RequestContext) -> Self::Response {
        match init_producer(context, &self).await {
            Ok(Answer::Producer(producer)) => InitProducerIdResponse {
                producer_id: producer.id.0,
                producer_epoch: producer.epoch.0,
                ..Default::default()
            },
            other => {
                self.error_response(context.version(), &other.err().unwrap_or_default().into())
            }
        }
    }

    fn error_response(self, version: i16, error: &ApiError) -> Self::Response {
        InitProducerIdResponse {
            error_code: downgrade_producer_fenced(
                version >= FIRST_WITH_PRODUCER_FENCED,
                error.code,
            ),
            producer_epoch: -1,
            ..Default::default()
        }
    }
}

async fn init_producer(
    context: &RequestContext,
    request: &InitProducerIdRequest,
) -> Result<Answer, ErrorCode> {
    if (request.producer_id == -1) != (request.producer_epoch == -1) {
        return Err(ErrorCode::INVALID_REQUEST);
    }
    let (shard, producer_ids) = (context.shard(), &context.connection.server.producer_ids);
    // The coordinator cannot wait for the controller, so it is given an id in case it needs a new
    // one.
    let spare_id = producer_ids
        .next_id(shard)
        .await
        .ok_or(ErrorCode::COORDINATOR_LOAD_IN_PROGRESS)?;
    let action = Action::InitProducerId {
        timeout_ms: request.transaction_timeout_ms,
        current: (request.producer_id != -1).then_some(ProducerIdAndEpoch {
            id: ProducerId(request.producer_id),
            epoch: ProducerEpoch(request.producer_epoch),
        }),
        spare_id,
    };
    match request.transactional_id.as_deref() {
        None => Ok(Answer::Producer(ProducerIdAndEpoch {
            id: spare_id,
            epoch: ProducerEpoch::ZERO,
        })),
        Some("") => Err(ErrorCode::INVALID_REQUEST),
        Some(id) => transaction_coordinator::ask(shard, id, action).await,
    }
}
