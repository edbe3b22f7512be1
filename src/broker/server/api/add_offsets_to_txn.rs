//! AddOffsetsToTxn (KIP-98): adds a group's partition of `__consumer_offsets` to a transaction.

use std::rc::Rc;

use ringlane_common::security::acl::{Operation, Resource};
use ringlane_coordinator::transaction::{Action, ProducerIdAndEpoch};
use ringlane_metadata::GROUPS_TOPIC;
use ringlane_protocol::messages::*;
use ringlane_protocol::{ApiError, ErrorCode, ProducerEpoch, ProducerId};

use super::handler::{Admission, Handler, allow};
use super::routing::controller::ensure_internal_topic;
use super::routing::transaction_coordinator::downgrade_producer_fenced;
use super::routing::{group_coordinator, transaction_coordinator};
use crate::server::authorizer::Authorizer;
use crate::server::request_context::RequestContext;
use crate::shard::Shard;

const FIRST_WITH_PRODUCER_FENCED: i16 = 2;

impl Handler for AddOffsetsToTxnRequest {
    fn authorize(&mut self, authorizer: &Authorizer, _: i16) -> Admission<Self::Response> {
        authorizer.require(
            Operation::Write,
            Resource::TransactionalId,
            &self.transactional_id,
        )?;
        authorizer.require(Operation::Read, Resource::Group, &self.group_id)?;
        Ok(allow())
    }

    async fn handle(self, context: &RequestContext) -> Self::Response {
        match add_offsets_partition(context.shard(), &self).await {
            Ok(()) => AddOffsetsToTxnResponse::default(),
            Err(error) => self.error_response(context.version(), &error),
        }
    }

    fn error_response(self, version: i16, error: &ApiError) -> Self::Response {
        AddOffsetsToTxnResponse {
            error_code: downgrade_producer_fenced(
                version >= FIRST_WITH_PRODUCER_FENCED,
                error.code,
            ),
            ..Default::default()
        }
    }
}

async fn add_offsets_partition(
    shard: &Rc<Shard>,
    request: &AddOffsetsToTxnRequest,
) -> Result<(), ApiError> {
    ensure_internal_topic(shard, GROUPS_TOPIC).await?;
    let partition = group_coordinator::offsets_partition(&shard.image(), &request.group_id)
        .ok_or(ErrorCode::COORDINATOR_NOT_AVAILABLE)?;
    let action = Action::AddPartitions {
        producer: ProducerIdAndEpoch {
            id: ProducerId(request.producer_id),
            epoch: ProducerEpoch(request.producer_epoch),
        },
        partitions: [(GROUPS_TOPIC.into(), [partition].into())].into(),
        verify_only: false,
    };
    transaction_coordinator::ask(shard, &request.transactional_id, action).await?;
    Ok(())
}
