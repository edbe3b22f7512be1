//! AddPartitionsToTxn (KIP-98), answered by the transaction coordinator. A transaction's partitions
//! are added all together or not at all.
//!
//! Clients send versions up to 3. Brokers send the later ones, to verify or add a partition for a
//! write (KIP-890): see [`super::transaction_verification`].

use ringlane_common::security::acl::{Operation, Resource};
use ringlane_coordinator::transaction::{Action, Answer, Partitions, ProducerIdAndEpoch};
use ringlane_metadata::is_internal;
use ringlane_protocol::batch::Serial;
use ringlane_protocol::messages::*;
use ringlane_protocol::{ApiError, ErrorCode, ProducerEpoch, ProducerId};

use super::handler::{Admission, Handler, Rejection, allow};
use super::routing::transaction_coordinator::{self, downgrade_producer_fenced};
use crate::server::authorizer::Authorizer;
use crate::server::request_context::RequestContext;

const FIRST_WITH_PRODUCER_FENCED: i16 = 2;
const FIRST_FOR_BROKERS: i16 = 4;

impl Handler for AddPartitionsToTxnRequest {
    fn authorize(&mut self, authorizer: &Authorizer, version: i16) -> Admission<Self::Response> {
        if version >= FIRST_FOR_BROKERS {
            authorizer.require_on_cluster(Operation::ClusterAction)?;
            return Ok(allow());
        }
        authorizer.require(
            Operation::Write,
            Resource::TransactionalId,
            &self.v3_and_below_transactional_id,
        )?;
        let check = |topic: &AddPartitionsToTxnTopic| match is_internal(&topic.name) {
            true => Err(ErrorCode::TOPIC_AUTHORIZATION_FAILED),
            false => authorizer.require(Operation::Write, Resource::Topic, &topic.name),
        };
        let checks: Vec<_> = self.v3_and_below_topics.iter().map(check).collect();
        if checks.iter().all(Result::is_ok) {
            return Ok(allow());
        }
        let results = self
            .v3_and_below_topics
            .drain(..)
            .zip(checks)
            .map(|(topic, check)| {
                let code = check.err().unwrap_or(ErrorCode::OPERATION_NOT_ATTEMPTED);
                topic_result(topic, |_, _| code)
            });
        Err(Rejection::response(AddPartitionsToTxnResponse {
            results_by_topic_v3_and_below: results.collect(),
            ..Default::default()
        }))
    }

    async fn handle(self, context: &RequestContext) -> Self::Response {
        let mut response = AddPartitionsToTxnResponse::default();
        if context.version() < FIRST_FOR_BROKERS {
            let only = AddPartitionsToTxnTransaction {
                transactional_id: self.v3_and_below_transactional_id,
                producer_id: self.v3_and_below_producer_id,
                producer_epoch: self.v3_and_below_producer_epoch,
                verify_only: false,
                topics: self.v3_and_below_topics,
            };
            response.results_by_topic_v3_and_below =
                add_partitions(context, only).await.topic_results;
        }
        for transaction in self.transactions {
            response
                .results_by_transaction
                .push(add_partitions(context, transaction).await);
        }
        response
    }

    fn error_response(self, version: i16, error: &ApiError) -> Self::Response {
        let mut response = AddPartitionsToTxnResponse::default();
        if version >= FIRST_FOR_BROKERS {
            response.error_code = error.code;
        } else {
            let failed = |topic| topic_result(topic, |_, _| error.code);
            response.results_by_topic_v3_and_below =
                self.v3_and_below_topics.into_iter().map(failed).collect();
        }
        response
    }
}

async fn add_partitions(
    context: &RequestContext,
    transaction: AddPartitionsToTxnTransaction,
) -> AddPartitionsToTxnResult {
    let image = context.shard().image();
    let exists = |name: &str, index| {
        image
            .topic(name)
            .is_some_and(|it| it.partition(index).is_some())
    };
    let mut partitions = Partitions::new();
    for topic in &transaction.topics {
        partitions
            .entry(topic.name.clone())
            .or_default()
            .extend(&topic.partitions);
    }
    let all_exist =
        (partitions.iter()).all(|(name, indexes)| indexes.iter().all(|&index| exists(name, index)));
    let action = Action::AddPartitions {
        producer: ProducerIdAndEpoch {
            id: ProducerId(transaction.producer_id),
            epoch: ProducerEpoch(transaction.producer_epoch),
        },
        partitions,
        verify_only: transaction.verify_only,
    };
    let reply = match all_exist {
        true => {
            transaction_coordinator::ask(context.shard(), &transaction.transactional_id, action)
                .await
        }
        false => Err(ErrorCode::OPERATION_NOT_ATTEMPTED),
    };
    let code_for = |name: &str, index| match &reply {
        _ if !exists(name, index) => ErrorCode::UNKNOWN_TOPIC_OR_PARTITION,
        Ok(Answer::PartitionsAdded { missing, .. })
            if missing.get(name).is_some_and(|it| it.contains(&index)) =>
        {
            ErrorCode::TRANSACTION_ABORTABLE
        }
        Ok(_) => ErrorCode::NONE,
        Err(code) => {
            downgrade_producer_fenced(context.version() >= FIRST_WITH_PRODUCER_FENCED, *code)
        }
    };
    let results = transaction
        .topics
        .into_iter()
        .map(|topic| topic_result(topic, code_for));
    AddPartitionsToTxnResult {
        transactional_id: transaction.transactional_id,
        topic_results: results.collect(),
        serial: match reply {
            Ok(Answer::PartitionsAdded { serial, .. }) if context.connection.is_node => serial,
            _ => Serial::NONE,
        },
    }
}

/// `code_for` takes the topic's name and a partition's index.
fn topic_result(
    topic: AddPartitionsToTxnTopic,
    code_for: impl Fn(&str, i32) -> ErrorCode,
) -> AddPartitionsToTxnTopicResult {
    let result = |&partition_index: &i32| AddPartitionsToTxnPartitionResult {
        partition_index,
        partition_error_code: code_for(&topic.name, partition_index),
    };
    AddPartitionsToTxnTopicResult {
        results_by_partition: topic.partitions.iter().map(result).collect(),
        name: topic.name,
    }
}
