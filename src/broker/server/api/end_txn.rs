//! EndTxn (KIP-98): asks the transaction coordinator to commit or abort.

use ringlane_common::security::acl::{Operation, Resource};
use ringlane_coordinator::transaction::{Action, Answer, ProducerIdAndEpoch};
use ringlane_protocol::messages::*;
use ringlane_protocol::{ApiError, ProducerEpoch, ProducerId};

use super::handler::{Admission, Handler, allow};
use super::routing::transaction_coordinator::{self, downgrade_producer_fenced};
use crate::server::authorizer::Authorizer;
use crate::server::request_context::RequestContext;

const FIRST_WITH_PRODUCER_FENCED: i16 = 2;
/// From this version on, ending a transaction bumps the producer's epoch (KIP-890).
const FIRST_WITH_EPOCH_BUMP: i16 = 5;

impl Handler for EndTxnRequest {
    fn authorize(&mut self, authorizer: &Authorizer, _: i16) -> Admission<Self::Response> {
        authorizer.require(
            Operation::Write,
            Resource::TransactionalId,
            &self.transactional_id,
        )?;
        Ok(allow())
    }

    async fn handle(self, context: &RequestContext) -> Self::Response {
        let (shard, version) = (context.shard(), context.version());
        let bumps_epoch = version >= FIRST_WITH_EPOCH_BUMP;
        let producer = ProducerIdAndEpoch {
            id: ProducerId(self.producer_id),
            epoch: ProducerEpoch(self.producer_epoch),
        };
        let action = Action::EndTxn {
            producer,
            commits: self.committed,
            bumps_epoch,
            // A producer whose epochs are used up continues under a new id.
            spare_id: match bumps_epoch && producer.epoch == ProducerIdAndEpoch::LAST_EPOCH {
                true => context.connection.server.producer_ids.next_id(shard).await,
                false => None,
            },
        };
        match transaction_coordinator::ask(shard, &self.transactional_id, action).await {
            Ok(Answer::Producer(producer)) => EndTxnResponse {
                producer_id: producer.id.0,
                producer_epoch: producer.epoch.0,
                ..Default::default()
            },
            other => self.error_response(version, &other.err().unwrap_or_default().into()),
        }
    }

    fn error_response(self, version: i16, error: &ApiError) -> Self::Response {
        EndTxnResponse {
            error_code: downgrade_producer_fenced(
                version >= FIRST_WITH_PRODUCER_FENCED,
                error.code,
            ),
            ..Default::default()
        }
    }
}
