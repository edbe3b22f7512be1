//! ApiVersions.

use super::SERVED;
use crate::server::exchange::Exchange;
use crate::server::outgoing::Outgoing;
use ringlane_metadata::ClusterVersion;
use ringlane_protocol::messages::*;
use ringlane_protocol::{ApiKey, ErrorCode, encode_response};

/// Kafka's features, and the level at which each is served.
const FEATURES: [(&str, i16); 3] = [
    ("group.version", 1),
    ("share.version", 2),
    ("transaction.version", 2),
];

fn advertised(api: ApiKey) -> ApiVersion {
    let (oldest, newest) = api.versions().into_inner();
    // Old versions of librdkafka turn compression off unless Produce v0 is listed. Kafka lists it too.
    ApiVersion {
        api_key: api.code(),
        min_version: if api == ApiKey::Produce { 0 } else { oldest },
        max_version: newest,
    }
}

fn is_software_name(text: &str) -> bool {
    let is_plain = |character: char| character.is_ascii_alphanumeric();
    text.starts_with(is_plain)
        && text.ends_with(is_plain)
        && text
            .chars()
            .all(|character| is_plain(character) || ".-".contains(character))
}

pub(super) async fn list(exchange: &Exchange, request: ApiVersionsRequest) -> ApiVersionsResponse {
    let (shard, refuse) = (exchange.shard(), |error_code| ApiVersionsResponse {
        error_code,
        ..Default::default()
    });
    let image = shard.image();
    let is_named = exchange.version() < 3
        || (is_software_name(&request.client_software_name)
            && is_software_name(&request.client_software_version));
    if !is_named || request.cluster_id.is_some() != (request.node_id != -1) {
        return refuse(ErrorCode::INVALID_REQUEST);
    }
    if request
        .cluster_id
        .is_some_and(|expected| expected != *image.cluster_id || request.node_id != image.node_id)
    {
        return refuse(ErrorCode::REBOOTSTRAP_REQUIRED);
    }
    let known = (
        CLUSTER_VERSION_FEATURE,
        ClusterVersion::V1.number() as i16,
        ClusterVersion::LATEST.number() as i16,
    );
    let in_force = (CLUSTER_VERSION_FEATURE, image.version().number() as i16);
    ApiVersionsResponse {
        api_keys: SERVED
            .iter()
            .copied()
            .filter(|api| api.is_kafkas())
            .map(advertised)
            .collect(),
        supported_features: FEATURES
            .into_iter()
            .map(|(name, level)| (name, level, level))
            .chain([known])
            .map(|(name, min_version, max_version)| SupportedFeatureKey {
                name: name.into(),
                min_version,
                max_version,
            })
            .collect(),
        finalized_features_epoch: image.index as i64,
        finalized_features: FEATURES
            .into_iter()
            .chain([in_force])
            .map(|(name, level)| FinalizedFeatureKey {
                name: name.into(),
                min_version_level: level,
                max_version_level: level,
            })
            .collect(),
        ..Default::default()
    }
}

/// In version 0, which every client can read.
pub(super) fn refuse_version(correlation_id: i32) -> Outgoing {
    let response = ApiVersionsResponse {
        error_code: ErrorCode::UNSUPPORTED_VERSION,
        api_keys: vec![advertised(ApiKey::ApiVersions)],
        ..Default::default()
    };
    Outgoing {
        parts: encode_response::<ApiVersionsRequest>(correlation_id, 0, &response)
            .into_parts()
            .into(),
        charges: Vec::new(),
    }
}
