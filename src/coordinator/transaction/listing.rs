//! DescribeTransactions and ListTransactions.

use std::collections::HashSet;

use super::call::{Answer, Reply};
use super::record::{Phase, Transaction};
use super::table::Table;
use crate::pattern::{check_regex, whole_name};
use ringlane_protocol::ErrorCode;
use ringlane_protocol::messages::*;

/// Kafka has two more, in which no transaction is ever seen.
pub fn is_state_name(name: &str) -> bool {
    let mut phases = Phase::ENUM_VALUES.iter();
    matches!(name, "Dead" | "PrepareEpochFence") || phases.any(|it| it.variant_name() == Some(name))
}

pub fn describe(id: &str, transaction: &Transaction) -> Answer {
    let topics = transaction
        .partitions
        .iter()
        .map(|(name, indexes)| DescribeTransactionsTopic {
            topic: name.clone(),
            partitions: indexes.iter().copied().collect(),
        });
    Answer::Described(Box::new(TransactionState {
        error_code: ErrorCode::NONE,
        transactional_id: id.into(),
        transaction_state: transaction.phase_name().into(),
        transaction_timeout_ms: transaction.timeout_ms,
        transaction_start_time_ms: transaction.started_ms,
        producer_id: transaction.producer.id,
        producer_epoch: transaction.producer.epoch,
        topics: topics.collect(),
    }))
}

pub fn list(table: &Table, filters: &ListTransactionsRequest, now_ms: i64) -> Reply {
    let pattern = filters
        .transactional_id_pattern
        .as_deref()
        .filter(|it| !it.is_empty());
    let compile = |pattern| check_regex(pattern).ok().and(whole_name(pattern).ok());
    let pattern =
        (pattern.map(|it| compile(it).ok_or(ErrorCode::INVALID_REGULAR_EXPRESSION))).transpose()?;
    let states: HashSet<_> = filters.state_filters.iter().map(String::as_str).collect();
    let producers: HashSet<_> = filters.producer_id_filters.iter().collect();
    let listed = table.iter().filter(|(id, it)| {
        (states.is_empty() || states.contains(it.phase_name()))
            && (producers.is_empty() || producers.contains(&it.producer.id))
            && (filters.duration_filter < 0 || now_ms - it.started_ms > filters.duration_filter)
            && pattern
                .as_ref()
                .is_none_or(|pattern| pattern.is_match(id.as_bytes()))
    });
    let row = |(id, it): (&std::rc::Rc<str>, &Transaction)| ListedTransaction {
        transactional_id: id.to_string(),
        producer_id: it.producer.id,
        transaction_state: it.phase_name().into(),
    };
    Ok(Answer::Listed(listed.map(row).collect()))
}
