//! DescribeTransactions and ListTransactions.

use std::collections::HashSet;

use ringlane_protocol::messages::{self, *};
use ringlane_protocol::{ErrorCode, Timestamp};

use super::call::{Answer, Reply};
use super::record::{TransactionMetadata, TransactionState};
use super::table::Table;
use crate::pattern::{check_regex, whole_name};

/// Whether a ListTransactions filter names a state. Dead and PrepareEpochFence are valid in Kafka, but never
/// occur here.
pub fn is_state_name(name: &str) -> bool {
    let mut states = TransactionState::ENUM_VALUES.iter();
    matches!(name, "Dead" | "PrepareEpochFence") || states.any(|it| it.variant_name() == Some(name))
}

pub fn describe(id: &str, transaction: &TransactionMetadata) -> Answer {
    let topics = transaction
        .partitions
        .iter()
        .map(|(name, indexes)| DescribeTransactionsTopic {
            topic: name.clone(),
            partitions: indexes.iter().copied().collect(),
        });
    Answer::Described(Box::new(messages::TransactionState {
        error_code: ErrorCode::NONE,
        transactional_id: id.into(),
        transaction_state: transaction.state_name().into(),
        transaction_timeout_ms: transaction.timeout_ms,
        transaction_start_time_ms: Timestamp::to_raw(transaction.started_ms),
        producer_id: transaction.producer.id.0,
        producer_epoch: transaction.producer.epoch.0,
        topics: topics.collect(),
    }))
}

pub fn list(table: &Table, filters: &ListTransactionsRequest, now_ms: Timestamp) -> Reply {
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
        (states.is_empty() || states.contains(it.state_name()))
            && (producers.is_empty() || producers.contains(&it.producer.id.0))
            && (filters.duration_filter < 0 || it.age_ms(now_ms) > filters.duration_filter)
            && pattern
                .as_ref()
                .is_none_or(|pattern| pattern.is_match(id.as_bytes()))
    });
    let row = |(id, it): (&std::rc::Rc<str>, &TransactionMetadata)| ListedTransaction {
        transactional_id: id.to_string(),
        producer_id: it.producer.id.0,
        transaction_state: it.state_name().into(),
    };
    Ok(Answer::Listed(listed.map(row).collect()))
}
