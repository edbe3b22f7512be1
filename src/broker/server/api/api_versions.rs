//! ApiVersions (KIP-35): the APIs that are served, and the cluster's features (KIP-584).

use ringlane_metadata::ClusterVersion;
use ringlane_protocol::messages::*;
use ringlane_protocol::{ApiError, ApiKey, ErrorCode, NodeId, encode_response};

use super::SERVED;
use super::handler::{Admission, Handler, allow};
use crate::server::authorizer::Authorizer;
use crate::server::outgoing::Outgoing;
use crate::server::request_context::RequestContext;

/// Kafka's features, and the level at which each is served.
const FEATURES: [(&str, i16); 3] = [
    ("group.version", 1),
    ("share.version", 2),
    ("transaction.version", 2),
];

impl Handler for ApiVersionsRequest {
    /// Open to every client.
    fn authorize(&mut self, _: &Authorizer, _: i16) -> Admission<Self::Response> {
        Ok(allow())
    }

    async fn handle(self, context: &RequestContext) -> Self::Response {
        let (image, version) = (context.shard().image(), context.version());
        let is_named = version < 3
            || (is_software_name(&self.client_software_name)
                && is_software_name(&self.client_software_version));
        if !is_named || self.cluster_id.is_some() != (self.node_id != -1) {
            return self.error_response(version, &ErrorCode::INVALID_REQUEST.into());
        }
        if self.cluster_id.as_deref().is_some_and(|expected| {
            *expected != *image.cluster_id || NodeId(self.node_id) != image.node_id
        }) {
            return self.error_response(version, &ErrorCode::REBOOTSTRAP_REQUIRED.into());
        }
        let supported = (
            CLUSTER_VERSION_FEATURE,
            ClusterVersion::V1.number() as i16,
            ClusterVersion::LATEST.number() as i16,
        );
        let finalized = (CLUSTER_VERSION_FEATURE, image.version().number() as i16);
        ApiVersionsResponse {
            api_keys: SERVED
                .iter()
                .copied()
                .filter(|api| api.is_kafka_api())
                .map(advertised)
                .collect(),
            supported_features: FEATURES
                .into_iter()
                .map(|(name, level)| (name, level, level))
                .chain([supported])
                .map(|(name, min_version, max_version)| SupportedFeatureKey {
                    name: name.into(),
                    min_version,
                    max_version,
                })
                .collect(),
            finalized_features_epoch: image.index as i64,
            finalized_features: FEATURES
                .into_iter()
                .chain([finalized])
                .map(|(name, level)| FinalizedFeatureKey {
                    name: name.into(),
                    min_version_level: level,
                    max_version_level: level,
                })
                .collect(),
            ..Default::default()
        }
    }

    fn error_response(self, _: i16, error: &ApiError) -> Self::Response {
        // A client whose version is too new is told which versions to retry with (KIP-511).
        let is_too_new = error.code == ErrorCode::UNSUPPORTED_VERSION;
        ApiVersionsResponse {
            error_code: error.code,
            api_keys: Vec::from_iter(is_too_new.then(|| advertised(ApiKey::ApiVersions))),
            ..Default::default()
        }
    }
}

/// For a request that is too new to decode. It is encoded in version 0, which every client can
/// read.
pub(super) fn unsupported_version_response(correlation_id: i32) -> Outgoing {
    let response =
        ApiVersionsRequest::default().error_response(0, &ErrorCode::UNSUPPORTED_VERSION.into());
    let frame = encode_response::<ApiVersionsRequest>(correlation_id, 0, &response);
    Outgoing {
        parts: frame.into_parts().into(),
        charges: Vec::new(),
    }
}

fn advertised(api: ApiKey) -> ApiVersion {
    let (oldest, newest) = api.versions().into_inner();
    // Old versions of librdkafka turn compression off unless Produce v0 is listed. Kafka lists it
    // too.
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
