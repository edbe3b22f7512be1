//! ListOffsets, OffsetForLeaderEpoch and DeleteRecords.

use std::collections::HashMap;

use super::routing::query;
use crate::server::exchange::Exchange;
use crate::shard::{Answer, Isolation, Question};
use ringlane_protocol::ErrorCode;
use ringlane_protocol::messages::*;
use ringlane_storage::TimedOffset;

const NOT_FOUND: TimedOffset = TimedOffset {
    offset: -1,
    timestamp: -1,
    leader_epoch: -1,
};

fn next_offset(
    answers: &mut impl Iterator<Item = Result<Answer, ErrorCode>>,
) -> (ErrorCode, TimedOffset) {
    match answers.next() {
        Some(Ok(Answer::Offset(Some(found)))) => (ErrorCode::NONE, found),
        Some(Err(code)) => (code, NOT_FOUND),
        _ => (ErrorCode::NONE, NOT_FOUND),
    }
}

/// For requests whose senders do not know OFFSET_NOT_AVAILABLE.
fn in_older_words(code: ErrorCode) -> ErrorCode {
    match code {
        ErrorCode::OFFSET_NOT_AVAILABLE => ErrorCode::LEADER_NOT_AVAILABLE,
        other => other,
    }
}

/// A negative timestamp is a code, and each came with a version.
fn question_for(timestamp: i64, version: i16, isolation: Isolation) -> Result<Question, ErrorCode> {
    match (timestamp, version) {
        (0.., _) => Ok(Question::FirstAtOrAfter(timestamp, isolation)),
        (-1, _) => Ok(Question::Latest(isolation)),
        (-2, _) | (-4, 8..) => Ok(Question::Earliest),
        (-3, 7..) => Ok(Question::LargestTimestamp(isolation)),
        (-5, 9..) | (-6, 11..) => Ok(Question::Tiered),
        _ => Err(ErrorCode::UNSUPPORTED_VERSION),
    }
}

pub(super) async fn list(exchange: &Exchange, request: ListOffsetsRequest) -> ListOffsetsResponse {
    let wanted = || {
        request.topics.iter().flat_map(|topic| {
            topic
                .partitions
                .iter()
                .map(|partition| (topic.name.as_str(), partition))
        })
    };
    let mut mentions = HashMap::<_, usize>::new();
    wanted().for_each(|(topic, partition)| {
        *mentions
            .entry((topic, partition.partition_index))
            .or_default() += 1
    });
    let questions = wanted().map(|(topic, partition)| {
        let is_repeated = mentions[&(topic, partition.partition_index)] > 1;
        let question = if is_repeated {
            Err(ErrorCode::INVALID_REQUEST)
        } else {
            question_for(
                partition.timestamp,
                exchange.version(),
                Isolation::from_level(request.isolation_level),
            )
        };
        (
            topic,
            partition.partition_index,
            partition.current_leader_epoch,
            question,
        )
    });
    let answers = &mut query(exchange.shard(), questions).await;
    let mut respond = |partition: &ListOffsetsPartition| {
        let (
            error_code,
            TimedOffset {
                offset,
                timestamp,
                leader_epoch,
            },
        ) = next_offset(answers);
        ListOffsetsPartitionResponse {
            partition_index: partition.partition_index,
            error_code: if exchange.version() < 5 {
                in_older_words(error_code)
            } else {
                error_code
            },
            timestamp,
            offset,
            leader_epoch,
        }
    };
    let topics = request
        .topics
        .into_iter()
        .map(|topic| ListOffsetsTopicResponse {
            name: topic.name,
            partitions: topic.partitions.iter().map(&mut respond).collect(),
        });
    ListOffsetsResponse {
        topics: topics.collect(),
        ..Default::default()
    }
}

pub(super) async fn for_leader_epoch(
    exchange: &Exchange,
    request: OffsetForLeaderEpochRequest,
) -> OffsetForLeaderEpochResponse {
    let questions = request.topics.iter().flat_map(|topic| {
        let ask = |asked: &OffsetForLeaderPartition| {
            (
                topic.topic.as_str(),
                asked.partition,
                asked.current_leader_epoch,
                Ok(Question::EndOfEpoch(asked.leader_epoch)),
            )
        };
        topic.partitions.iter().map(ask)
    });
    let answers = &mut query(exchange.shard(), questions).await;
    let mut respond = |asked: &OffsetForLeaderPartition| {
        let (error_code, found) = next_offset(answers);
        EpochEndOffset {
            error_code,
            partition: asked.partition,
            leader_epoch: found.leader_epoch,
            end_offset: found.offset,
        }
    };
    let topics = request
        .topics
        .into_iter()
        .map(|topic| OffsetForLeaderTopicResult {
            topic: topic.topic,
            partitions: topic.partitions.iter().map(&mut respond).collect(),
        });
    OffsetForLeaderEpochResponse {
        topics: topics.collect(),
        ..Default::default()
    }
}

pub(super) async fn delete_records(
    exchange: &Exchange,
    request: DeleteRecordsRequest,
) -> DeleteRecordsResponse {
    const HIGH_WATERMARK: i64 = -1;
    let questions = request.topics.iter().flat_map(|topic| {
        topic.partitions.iter().map(|asked| {
            let trim =
                Question::Trim(Some(asked.offset).filter(|&offset| offset != HIGH_WATERMARK));
            let question = if ringlane_metadata::is_internal(&topic.name) {
                Err(ErrorCode::INVALID_TOPIC_EXCEPTION)
            } else {
                Ok(trim)
            };
            (topic.name.as_str(), asked.partition_index, -1, question)
        })
    });
    let answers = &mut query(exchange.shard(), questions).await;
    let mut respond = |asked: &DeleteRecordsPartition| {
        let (error_code, found) = next_offset(answers);
        DeleteRecordsPartitionResult {
            partition_index: asked.partition_index,
            low_watermark: found.offset,
            error_code: in_older_words(error_code),
        }
    };
    let topics = request
        .topics
        .into_iter()
        .map(|topic| DeleteRecordsTopicResult {
            name: topic.name,
            partitions: topic.partitions.iter().map(&mut respond).collect(),
        });
    DeleteRecordsResponse {
        topics: topics.collect(),
        ..Default::default()
    }
}
