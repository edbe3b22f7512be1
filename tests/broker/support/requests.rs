//! Everyday requests and batches, and what their responses say.

use std::time::{SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use ringlane_protocol::ErrorCode;
use ringlane_protocol::batch::{BatchBuilder, Compression, Producer, batches};
use ringlane_protocol::messages::*;

const TIMEOUT_MS: i32 = 30_000;

pub fn batch<V: AsRef<[u8]>>(values: impl IntoIterator<Item = V>) -> Bytes {
    batch_with(Compression::None, Producer::NONE, values)
}

pub fn batch_with<V: AsRef<[u8]>>(
    compression: Compression,
    producer: Producer,
    values: impl IntoIterator<Item = V>,
) -> Bytes {
    let now_ms = SystemTime::now().duration_since(UNIX_EPOCH).unwrap();
    let mut builder = BatchBuilder::new(compression);
    for value in values {
        builder.push(now_ms.as_millis() as i64, None, Some(value.as_ref()), &[]);
    }
    builder.finish(producer)
}

pub fn idempotent(id: i64, base_sequence: i32) -> Producer {
    Producer {
        id,
        epoch: 0,
        base_sequence,
        transactional: false,
    }
}

pub fn unless_error<T>(code: ErrorCode, value: T) -> Result<T, ErrorCode> {
    if code.is_ok() { Ok(value) } else { Err(code) }
}

pub fn produce_request(
    topic: &str,
    acks: i16,
    batches: impl IntoIterator<Item = (i32, Bytes)>,
) -> ProduceRequest {
    let data = |(index, batch)| PartitionProduceData {
        index,
        records: Some(batch),
    };
    ProduceRequest {
        transactional_id: None,
        acks,
        timeout_ms: TIMEOUT_MS,
        topic_data: vec![TopicProduceData {
            name: topic.into(),
            partition_data: batches.into_iter().map(data).collect(),
            ..Default::default()
        }],
    }
}

/// Each batch's offset, in the order of the request.
pub fn appended(response: &ProduceResponse) -> Vec<Result<i64, ErrorCode>> {
    let topics = response.responses.iter();
    topics
        .flat_map(|topic| &topic.partition_responses)
        .map(|partition| unless_error(partition.error_code, partition.base_offset))
        .collect()
}

/// For 1 MiB from each partition and offset, with no session and no wait.
pub fn fetch_request(topic: &str, from: impl IntoIterator<Item = (i32, i64)>) -> FetchRequest {
    let wanted = |(partition, fetch_offset)| FetchPartition {
        partition,
        fetch_offset,
        partition_max_bytes: 1 << 20,
        ..Default::default()
    };
    FetchRequest {
        topics: vec![FetchTopic {
            topic: topic.into(),
            partitions: from.into_iter().map(wanted).collect(),
            ..Default::default()
        }],
        ..Default::default()
    }
}

/// The offsets and values in the whole batches, whose checksums must match.
#[track_caller]
pub fn records(data: &PartitionData) -> Vec<(i64, Bytes)> {
    let mut found = Vec::new();
    for batch in batches(&data.records.0.concat().into()) {
        let batch = batch.unwrap();
        assert!(batch.checksum_matches(), "a damaged batch was served");
        let mut reader = batch.records().unwrap();
        while let Some(record) = reader.next_record().unwrap() {
            let value = Bytes::copy_from_slice(record.value.unwrap_or_default());
            found.push((record.offset, value));
        }
    }
    found
}

pub fn create_topic_request(
    name: &str,
    num_partitions: i32,
    replication_factor: i16,
    settings: &[(&str, &str)],
) -> CreateTopicsRequest {
    let config = |&(name, value): &(&str, &str)| CreatableTopicConfig {
        name: name.into(),
        value: Some(value.into()),
    };
    CreateTopicsRequest {
        topics: vec![CreatableTopic {
            name: name.into(),
            num_partitions,
            replication_factor,
            assignments: Vec::new(),
            configs: settings.iter().map(config).collect(),
        }],
        ..Default::default()
    }
}

pub fn delete_topic_request(name: &str) -> DeleteTopicsRequest {
    DeleteTopicsRequest {
        topics: vec![DeleteTopicState {
            name: Some(name.into()),
            ..Default::default()
        }],
        topic_names: vec![name.into()],
        timeout_ms: TIMEOUT_MS,
    }
}

pub fn trim_request(topic: &str, partition_index: i32, offset: i64) -> DeleteRecordsRequest {
    DeleteRecordsRequest {
        topics: vec![DeleteRecordsTopic {
            name: topic.into(),
            partitions: vec![DeleteRecordsPartition {
                partition_index,
                offset,
            }],
        }],
        timeout_ms: TIMEOUT_MS,
    }
}

pub fn metadata_request(topic: &str) -> MetadataRequest {
    MetadataRequest {
        topics: Some(vec![MetadataRequestTopic {
            name: Some(topic.into()),
            ..Default::default()
        }]),
        allow_auto_topic_creation: false,
        ..Default::default()
    }
}

pub fn list_offsets_request(topic: &str, partition: i32, timestamp: i64) -> ListOffsetsRequest {
    ListOffsetsRequest {
        replica_id: -1,
        timeout_ms: TIMEOUT_MS,
        topics: vec![ListOffsetsTopic {
            name: topic.into(),
            partitions: vec![ListOffsetsPartition {
                partition_index: partition,
                timestamp,
                ..Default::default()
            }],
        }],
        ..Default::default()
    }
}

pub fn commit_request(group: &str, topic: &str, partition: i32, at: i64) -> OffsetCommitRequest {
    OffsetCommitRequest {
        group_id: group.into(),
        topics: vec![OffsetCommitRequestTopic {
            name: topic.into(),
            partitions: vec![OffsetCommitRequestPartition {
                partition_index: partition,
                committed_offset: at,
                ..Default::default()
            }],
            ..Default::default()
        }],
        ..Default::default()
    }
}

pub fn committed_request(group: &str, topic: &str, partition: i32) -> OffsetFetchRequest {
    OffsetFetchRequest {
        groups: vec![OffsetFetchRequestGroup {
            group_id: group.into(),
            topics: Some(vec![OffsetFetchRequestTopics {
                name: topic.into(),
                partition_indexes: vec![partition],
                ..Default::default()
            }]),
            ..Default::default()
        }],
        ..Default::default()
    }
}
