//! The types of `schema/`, and how they turn into bytes and back.

mod generated;
mod version;

use cluster::{IdT, PartitionIdT};
use flatbuffers::{FlatBufferBuilder, Follow, Verifiable, VerifierOptions, WIPOffset};
pub use generated::*;
use ringlane_protocol::{ApiError, TopicIdPartition};
use uuid::Uuid;
pub use version::ClusterVersion;

impl From<Uuid> for IdT {
    fn from(id: Uuid) -> Self {
        let (high, low) = id.as_u64_pair();
        Self { high, low }
    }
}

impl From<&IdT> for Uuid {
    fn from(id: &IdT) -> Self {
        Self::from_u64_pair(id.high, id.low)
    }
}

pub fn to_bytes<T>(pack: impl FnOnce(&mut FlatBufferBuilder<'static>) -> WIPOffset<T>) -> Vec<u8> {
    let mut builder = FlatBufferBuilder::with_capacity(512);
    let root = pack(&mut builder);
    builder.finish_minimal(root);
    builder.finished_data().to_vec()
}

/// Tables may share their bytes, so both limits follow the input's size, not a constant.
pub fn verified<'a, T: Follow<'a> + Verifiable + 'a>(bytes: &'a [u8]) -> Result<T::Inner, String> {
    let options = VerifierOptions {
        max_tables: bytes.len() / 4,
        max_apparent_size: 8 * bytes.len(),
        ..VerifierOptions::default()
    };
    flatbuffers::root_with_opts::<T>(&options, bytes).map_err(|error| error.to_string())
}

impl From<ApiError> for cluster::ControllerResponseT {
    fn from(error: ApiError) -> Self {
        Self::ErrorResponse(Box::new(cluster::ErrorResponseT {
            code: error.code.0,
            message: error.to_string(),
        }))
    }
}

impl From<TopicIdPartition> for PartitionIdT {
    fn from(key: TopicIdPartition) -> Self {
        Self {
            topic: key.topic_id.into(),
            index: key.partition,
        }
    }
}

impl From<&PartitionIdT> for TopicIdPartition {
    fn from(id: &PartitionIdT) -> Self {
        Self {
            topic_id: Uuid::from(&id.topic),
            partition: id.index,
        }
    }
}
