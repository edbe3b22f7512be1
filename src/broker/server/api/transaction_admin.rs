//! DescribeTransactions and ListTransactions (KIP-664), answered by the transaction coordinators on
//! this node. Both leave out what the client may not describe.

use std::collections::HashSet;

use ringlane_common::security::acl::{Operation, Resource};
use ringlane_coordinator::transaction::{Action, Answer, Call, is_state_name};
use ringlane_metadata::TRANSACTIONS_TOPIC;
use ringlane_protocol::messages::*;
use ringlane_protocol::{ApiError, ErrorCode};

use super::handler::{Admission, Handler, allow, authorize_each};
use super::routing::transaction_coordinator;
use crate::server::authorizer::Authorizer;
use crate::server::request_context::RequestContext;

impl Handler for DescribeTransactionsRequest {
    fn authorize(&mut self, authorizer: &Authorizer, version: i16) -> Admission<Self::Response> {
        let edits = authorize_each(
            self,
            version,
            |request| &mut request.transactional_ids,
            |response| &mut response.transaction_states,
            |id| authorizer.require(Operation::Describe, Resource::TransactionalId, id),
        )?;
        Ok(edits.filter(|response, authorizer| {
            for state in &mut response.transaction_states {
                state.topics.retain(|topic| {
                    authorizer.allows(Operation::Describe, Resource::Topic, &topic.topic)
                });
            }
        }))
    }

    async fn handle(self, context: &RequestContext) -> Self::Response {
        let (mut response, mut seen) = (DescribeTransactionsResponse::default(), HashSet::new());
        // A transaction may have many partitions, so it is described once however often it is
        // named.
        for id in self.transactional_ids.iter().filter(|id| seen.insert(*id)) {
            let reply = transaction_coordinator::ask(context.shard(), id, Action::Describe).await;
            response.transaction_states.push(match reply {
                Ok(Answer::Described(state)) => *state,
                other => failed_transaction(id.clone(), other.err().unwrap_or_default()),
            });
        }
        response
    }

    fn error_response(self, _: i16, error: &ApiError) -> Self::Response {
        let failed = |id| failed_transaction(id, error.code);
        DescribeTransactionsResponse {
            transaction_states: self.transactional_ids.into_iter().map(failed).collect(),
            ..Default::default()
        }
    }
}

fn failed_transaction(transactional_id: String, error_code: ErrorCode) -> TransactionState {
    TransactionState {
        transactional_id,
        error_code,
        ..Default::default()
    }
}

impl Handler for ListTransactionsRequest {
    fn authorize(&mut self, _: &Authorizer, _: i16) -> Admission<Self::Response> {
        Ok(allow::<Self::Response>().filter(|response, authorizer| {
            response.transaction_states.retain(|state| {
                authorizer.allows(
                    Operation::Describe,
                    Resource::TransactionalId,
                    &state.transactional_id,
                )
            })
        }))
    }

    async fn handle(self, context: &RequestContext) -> Self::Response {
        let shard = context.shard();
        // An id's entry, with its encoded copy, is smaller than its state.
        let state_bytes = shard.pools.transactions.borrowed_by_node();
        context.reserve_for_listing(state_bytes / 2).await;
        let unknown = self
            .state_filters
            .iter()
            .filter(|name| !is_state_name(name));
        let mut response = ListTransactionsResponse {
            unknown_state_filters: unknown.cloned().collect(),
            ..Default::default()
        };
        let count =
            (shard.image().topic(TRANSACTIONS_TOPIC)).map_or(0, |it| it.partitions.len() as i32);
        for partition in 0..count {
            let call = Call::List(self.clone());
            match transaction_coordinator::send_to_partition(shard, |_| partition, call).await {
                Ok(Answer::Listed(listed)) => response.transaction_states.extend(listed),
                // Clients ask every broker, and each lists only the partitions that it leads.
                Ok(_) | Err(ErrorCode::NOT_COORDINATOR) => {}
                Err(code) => return self.error_response(context.version(), &code.into()),
            }
        }
        response
    }

    fn error_response(self, _: i16, error: &ApiError) -> Self::Response {
        ListTransactionsResponse {
            error_code: error.code,
            ..Default::default()
        }
    }
}
