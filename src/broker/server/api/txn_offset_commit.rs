//! TxnOffsetCommit (KIP-98): verifies the transaction, and passes the offsets to the group
//! coordinator, which keeps them pending until the transaction's marker arrives.

use ringlane_common::security::acl::{Operation, Resource};
use ringlane_coordinator::TxnOffsetCommit;
use ringlane_protocol::ApiError;
use ringlane_protocol::batch::Serial;
use ringlane_protocol::messages::*;
use ringlane_runtime::now;

use super::handler::{Admission, Handler, authorize_each};
use super::routing::group_coordinator;
use super::transaction_verification::verify_offset_commit;
use crate::server::authorizer::Authorizer;
use crate::server::request_context::RequestContext;

impl Handler for TxnOffsetCommitRequest {
    fn authorize(&mut self, authorizer: &Authorizer, version: i16) -> Admission<Self::Response> {
        authorizer.require(
            Operation::Write,
            Resource::TransactionalId,
            &self.transactional_id,
        )?;
        authorizer.require(Operation::Read, Resource::Group, &self.group_id)?;
        authorize_each(
            self,
            version,
            |request| &mut request.topics,
            |response| &mut response.topics,
            |topic| authorizer.require_on_topic(Operation::Read, &topic.name, topic.topic_id),
        )
    }

    async fn handle(self, context: &RequestContext) -> Self::Response {
        let asked_at = now();
        let serial = match verify_offset_commit(context, &self).await {
            Ok(serial) => serial,
            Err(code) => return self.error_response(context.version(), &code.into()),
        };
        let call = group_coordinator::new_call(
            context,
            TxnOffsetCommit {
                request: self,
                serial,
                asked_at,
            },
        );
        group_coordinator::into_response(group_coordinator::send(context, call).await)
    }

    fn error_response(self, version: i16, error: &ApiError) -> Self::Response {
        let unverified = TxnOffsetCommit {
            request: self,
            serial: Serial::NONE,
            asked_at: now(),
        };
        group_coordinator::error_response(unverified, version, error)
    }
}
