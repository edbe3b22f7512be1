//! The subscriptions and assignments that consumers embed in the classic protocol, and conversions
//! between the forms that a set of partitions takes.

use bytes::Bytes;
use ringlane_protocol::messages::{
    ConsumerProtocolAssignment, ConsumerProtocolSubscription, ConsumerProtocolTopic,
};
use ringlane_protocol::{Wire, decode_embedded, encode_embedded};
use uuid::Uuid;

use super::record::{MemberMetadata, Partition, Partitions};
use crate::MetadataView;

/// The protocol type of groups whose members are consumers, as opposed to Connect workers, say.
pub const CONSUMER: &str = "consumer";
const NEWEST_VERSION: i16 = 3;
/// Room for the strings and lists of the largest metadata allowed.
const DECODED_BYTES: usize = 8 << 20;

pub fn decode<M: Wire>(bytes: &Bytes) -> Option<(i16, M)> {
    let mut budget = DECODED_BYTES;
    decode_embedded(bytes, &mut budget)
        .ok()
        .filter(|(version, _)| *version >= 0)
}

/// Consumers send the same topics under each protocol that they offer, so the first will do.
pub fn subscription(
    member_metadata: &MemberMetadata,
) -> Option<(i16, ConsumerProtocolSubscription)> {
    let bytes = &member_metadata.protocols().first()?.1;
    // kafka-go declares version 1, and writes the fields of version 0.
    decode(bytes).or_else(|| decode(&[&[0, 0], bytes.get(2..)?].concat().into()))
}

/// What a classic member said that it owned when it last joined.
pub fn claimed_partitions(
    member_metadata: &MemberMetadata,
    metadata: &dyn MetadataView,
) -> Partitions {
    subscription(member_metadata).map_or_else(Partitions::new, |(_, subscription)| {
        by_id(&subscription.owned_partitions, metadata)
    })
}

/// An assignment in a version that the member can read.
pub fn encode_assignment<'a>(
    member_metadata: &MemberMetadata,
    partitions: impl IntoIterator<Item = &'a Partition>,
    metadata: &dyn MetadataView,
) -> Bytes {
    let named = |(id, partitions)| {
        Some(ConsumerProtocolTopic {
            topic: metadata.topic_by_id(id)?.name.into(),
            partitions,
        })
    };
    let assignment = ConsumerProtocolAssignment {
        assigned_partitions: by_topic(partitions).into_iter().filter_map(named).collect(),
        user_data: None,
    };
    let version =
        subscription(member_metadata).map_or(0, |(version, _)| version.min(NEWEST_VERSION));
    encode_embedded(version, &assignment)
}

/// Leaves out partitions that do not exist.
pub fn by_id(topics: &[ConsumerProtocolTopic], metadata: &dyn MetadataView) -> Partitions {
    let mut partitions = Partitions::new();
    for listed in topics {
        if let Some(topic) = metadata.topic_by_name(&listed.topic) {
            let existing = listed
                .partitions
                .iter()
                .filter(|index| topic.has_partition(**index));
            partitions.extend(existing.map(|index| (topic.id, *index)));
        }
    }
    partitions
}

/// Takes partitions in order.
pub fn by_topic<'a>(partitions: impl IntoIterator<Item = &'a Partition>) -> Vec<(Uuid, Vec<i32>)> {
    ringlane_protocol::messages::by_topic(partitions.into_iter().copied()).collect()
}
