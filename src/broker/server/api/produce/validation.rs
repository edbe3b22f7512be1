//! Routes and validates the batches of one produce request, within limits that they share.

use std::sync::Arc;

use bytes::Bytes;
use ringlane_common::config::TimestampType;
use ringlane_common::metrics::Flow;
use ringlane_metadata::{Topic, is_internal, is_reserved};
use ringlane_protocol::batch::{
    self, Batch, BatchError, BatchHeader, Compression, HEADER_BYTES, MAX_INFLATED_BYTES, Rules,
};
use ringlane_protocol::{ApiError, ErrorCode, Timestamp};
use uuid::Uuid;

use super::recompression::Recompression;
use super::record_errors::RequestRecordErrors;
use super::schemas::{self, Refusal};
use crate::replica::PartitionAppend;
use crate::server::request_context::RequestContext;

const FIRST_WITH_ZSTD: i16 = 7;
/// A request's batches may decompress to this many times its size, beyond what one batch may.
const INFLATION: usize = 64;
/// Reading the clock costs as much as validating a small batch, so it is read after this much work. A batch counts for
/// its size, and at least [`BATCH_WEIGHT`].
const CLOCK_CHECK_WEIGHT: usize = 64 << 10;
const BATCH_WEIGHT: usize = 1 << 10;

/// Reads only the codec of a batch that is not compressed.
fn inflation_bytes(records: &[u8]) -> usize {
    let codec = BatchHeader::peek_compression(records);
    codec.map_or(0, |codec| codec.inflation_bytes(&records[HEADER_BYTES..]))
}

/// A topic's name and id, and a partition's index, as a request gives them.
type PartitionNames = (String, Uuid, i32);

pub(super) struct Validator<'a> {
    context: &'a RequestContext,
    now_ms: Timestamp,
    inflate_budget: usize,
    /// Since the clock was last checked.
    weight: usize,
    record_errors: RequestRecordErrors,
    /// The batches whose schemas have yet to be checked, each with its position and its names as in `prepare_append`.
    unchecked: Vec<(usize, Arc<Topic>, PartitionNames)>,
    /// The batches that are not in their topics' codecs.
    pub recompressions: Vec<Recompression>,
}

impl<'a> Validator<'a> {
    pub fn new(context: &'a RequestContext, now_ms: Timestamp) -> Self {
        Self {
            context,
            now_ms,
            inflate_budget: MAX_INFLATED_BYTES + INFLATION * context.body_bytes,
            weight: 0,
            record_errors: RequestRecordErrors::default(),
            recompressions: Vec::new(),
            unchecked: Vec::new(),
        }
    }

    pub fn is_clock_check_due(&mut self) -> bool {
        self.weight >= CLOCK_CHECK_WEIGHT && std::mem::take(&mut self.weight) > 0
    }

    /// What to reserve for validating the batch. It is nothing for one that is refused as too large to inflate.
    pub fn inflation_bytes(&self, records: &[u8]) -> usize {
        let bytes = inflation_bytes(records);
        bytes * usize::from(bytes <= self.context.shard().node.memory.largest_inflation())
    }

    pub fn into_record_errors(self) -> RequestRecordErrors {
        self.record_errors
    }

    /// Returns one partition's append, with the shard that owns the partition. `position` is its
    /// index in the request, and `name` its topic's name and id, and its index, as the client gave
    /// them.
    pub fn prepare_append(
        &mut self,
        position: usize,
        name @ (_, _, partition): (&str, Uuid, i32),
        topic: Result<&Arc<Topic>, ErrorCode>,
        records: &Bytes,
    ) -> Result<(usize, PartitionAppend), ApiError> {
        let shard = self.context.shard();
        self.weight += records.len().max(BATCH_WEIGHT);
        let routed = topic.and_then(|topic| Ok((topic, shard.route(topic, partition)?)));
        let owner = routed.ok().map(|(_, route)| route.shard);
        self.context.connection.affinity.note(owner, records.len());
        // If an idempotent batch finds no partition, the batches pipelined behind it must fail too,
        // or librdkafka takes it for stored. Test:
        // `a_batch_sent_behind_one_that_found_no_partition_waits_for_it`.
        let earlier_batch_error = BatchHeader::parse(records).ok().and_then(|header| {
            let rejected = &mut *shard.rejected_batches.borrow_mut();
            let earlier_batch_error = rejected.earlier_error(name, &header);
            if let Err(code) = routed {
                rejected.note(name, &header, code);
            }
            earlier_batch_error
        });
        let (topic, route) = routed?;
        if is_internal(&topic.name)
            && !(self.context.connection.is_node && is_reserved(&topic.name))
        {
            return Err(ApiError::new(
                ErrorCode::INVALID_TOPIC_EXCEPTION,
                "Only the broker writes to an internal topic.",
            ));
        }
        if topic
            .partition(partition)
            .is_some_and(|it| it.leader_epoch.is_mirrored())
            && let Some(error) = shard.image_ref().mirror_write_error(topic.id)
        {
            return Err(error);
        }
        if let Some(oversize) = self
            .context
            .oversize
            .filter(|_| records.len() <= HEADER_BYTES)
        {
            return Err(ApiError::new(ErrorCode::MESSAGE_TOO_LARGE, oversize));
        }
        let (bytes, limit) = (
            inflation_bytes(records),
            shard.node.memory.largest_inflation(),
        );
        if bytes > limit {
            let problem = format!(
                "a block of the batch inflates to {bytes} bytes, but the broker's --memory allows {limit}"
            );
            return Err(ApiError::new(ErrorCode::MESSAGE_TOO_LARGE, problem));
        }
        let budget = self.inflate_budget;
        let batch = self.validate(topic, records).map_err(|error| {
            if let BatchError::Records(errors) = &error {
                self.record_errors.add(position, errors);
            }
            ApiError::new(error.code(), error)
        })?;
        // A dead letter is a copy of whatever was refused.
        if schemas::validated_parts(topic).next().is_some()
            && !self.context.connection.is_node
            && !schemas::passes_at_once(self.context, topic, &batch)
        {
            self.unchecked
                .push((position, topic.clone(), (name.0.into(), name.1, name.2)));
        }
        if let Some(encoding) = topic.settings.encoding()
            && let codec = batch.header.compression()
            && codec != Ok(encoding.codec)
        {
            self.recompressions.push(Recompression {
                position,
                encoding,
                plain_bytes: if codec == Ok(Compression::None) {
                    batch.body.len()
                } else {
                    budget - self.inflate_budget
                },
                max_batch_bytes: self.max_batch_bytes(topic),
            });
        }
        self.context
            .count(Flow::produced(batch.header.size, batch.header.record_count));
        Ok((
            route.shard,
            PartitionAppend {
                key: route.key,
                batch,
                verification: None,
                earlier_batch_error,
            },
        ))
    }

    pub fn has_unchecked_schemas(&self) -> bool {
        !self.unchecked.is_empty()
    }

    pub async fn check_schemas(
        &mut self,
        appends: &mut [Result<(usize, PartitionAppend), ApiError>],
    ) {
        let mut outage = None;
        for (position, topic, (name, id, partition)) in std::mem::take(&mut self.unchecked) {
            let batch = &appends[position].as_ref().expect("it was valid").1.batch;
            // One wait for the registry is enough for a request.
            let outcome = match outage.clone() {
                Some(problem) => Err(Refusal::Unavailable(problem)),
                None => schemas::check(self.context, &topic, batch).await,
            };
            appends[position] = Err(match outcome {
                Ok(()) => continue,
                Err(Refusal::Batch(error)) => {
                    if let BatchError::Records(errors) = &error {
                        self.record_errors.add(position, errors);
                    }
                    ApiError::new(error.code(), error)
                }
                Err(Refusal::Unavailable(problem)) => {
                    let code = ErrorCode::NOT_ENOUGH_REPLICAS;
                    self.context.shard().rejected_batches.borrow_mut().note(
                        (&name, id, partition),
                        &batch.header,
                        code,
                    );
                    ApiError::new(
                        code,
                        format!(
                            "Schemas cannot be validated for now: {}.",
                            outage.insert(problem)
                        ),
                    )
                }
            });
        }
        self.recompressions
            .retain(|it| appends[it.position].is_ok());
    }

    /// A node produces only the records of reserved topics and dead letters, which must not be refused for their size.
    fn max_batch_bytes(&self, topic: &Topic) -> usize {
        match self.context.connection.is_node {
            true => usize::MAX,
            false => topic.settings.max_message_bytes as usize,
        }
    }

    fn validate(&mut self, topic: &Topic, records: &Bytes) -> Result<Batch, BatchError> {
        let settings = &topic.settings;
        let rules = Rules {
            max_batch_bytes: self.max_batch_bytes(topic),
            max_inflated_record_bytes: settings.max_decompressed_message_bytes as usize,
            now_ms: self.now_ms.0,
            log_append_time: settings.message_timestamp_type == TimestampType::LogAppendTime,
            timestamp_before_max_ms: settings.message_timestamp_before_max_ms,
            timestamp_after_max_ms: settings.message_timestamp_after_max_ms,
            require_keys: settings.cleanup_policy.compact,
            allow_zstd: self.context.version() >= FIRST_WITH_ZSTD,
        };
        let budget = self.inflate_budget;
        let batch = batch::validate(records, &rules, &mut self.inflate_budget);
        self.weight += budget - self.inflate_budget;
        batch
    }
}
