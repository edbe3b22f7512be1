//! DescribeClientQuotas and AlterClientQuotas (KIP-546). The first is answered from the shard's
//! image, and the second is forwarded to the controller.

use ringlane_common::security::acl::Operation;
use ringlane_common::security::quotas::{CLIENT_ID, Entity, IP, Rates, USER};
use ringlane_protocol::messages::*;
use ringlane_protocol::{ApiError, ErrorCode};

use super::handler::{Admission, Handler, allow, with_message};
use super::routing::controller;
use crate::server::authorizer::Authorizer;
use crate::server::request_context::RequestContext;

const MATCH_EXACT: i8 = 0;
const MATCH_DEFAULT: i8 = 1;
const MATCH_ANY: i8 = 2;

impl Handler for DescribeClientQuotasRequest {
    fn authorize(&mut self, authorizer: &Authorizer, _: i16) -> Admission<Self::Response> {
        authorizer
            .require_on_cluster(Operation::DescribeConfigs)
            .map_err(with_message)?;
        Ok(allow())
    }

    async fn handle(self, context: &RequestContext) -> Self::Response {
        if let Err(error) = validate_filter(&self.components) {
            return self.error_response(context.version(), &error);
        }
        let describe = |(entity, rates): (&Entity, &Rates)| {
            let entity = entity.parts();
            let is_met = |component: &ComponentData| {
                entity.iter().any(|part| {
                    part.entity_type == component.entity_type
                        && (component.match_type == MATCH_ANY
                            || part.entity_name == component.r#match)
                })
            };
            let matches = self.components.iter().all(is_met)
                && (!self.strict || entity.len() == self.components.len());
            let value = |(key, &value): (&String, _)| ValueData {
                key: key.clone(),
                value,
            };
            matches.then(|| DescribedQuotaEntry {
                entity,
                values: rates.iter().map(value).collect(),
            })
        };
        let image = context.shard().image();
        DescribeClientQuotasResponse {
            error_message: None,
            entries: Some(image.quotas.by_entity.iter().filter_map(describe).collect()),
            ..Default::default()
        }
    }

    fn error_response(self, _: i16, error: &ApiError) -> Self::Response {
        DescribeClientQuotasResponse {
            error_code: error.code,
            error_message: error.message.clone(),
            entries: None,
            ..Default::default()
        }
    }
}

impl Handler for AlterClientQuotasRequest {
    fn authorize(&mut self, authorizer: &Authorizer, _: i16) -> Admission<Self::Response> {
        authorizer
            .require_on_cluster(Operation::AlterConfigs)
            .map_err(with_message)?;
        Ok(allow())
    }

    async fn handle(self, context: &RequestContext) -> Self::Response {
        controller::forward(context, self).await
    }

    fn error_response(self, _: i16, error: &ApiError) -> Self::Response {
        let failed = |entry: AlterQuotaEntry| AlterQuotaEntryResult {
            error_code: error.code,
            error_message: error.message.clone(),
            entity: entry.entity,
        };
        AlterClientQuotasResponse {
            entries: self.entries.into_iter().map(failed).collect(),
            ..Default::default()
        }
    }
}

fn validate_filter(components: &[ComponentData]) -> Result<(), ApiError> {
    let invalid = |problem| Err(ApiError::new(ErrorCode::INVALID_REQUEST, problem));
    for (index, component) in components.iter().enumerate() {
        let kind = component.entity_type.as_str();
        if ![USER, CLIENT_ID, IP].contains(&kind) {
            return Err(ApiError::new(
                ErrorCode::UNSUPPORTED_VERSION,
                "An entity type is user, client-id or ip.",
            ));
        } else if components[..index]
            .iter()
            .any(|earlier| earlier.entity_type == kind)
        {
            return invalid("The filter has an entity type more than once.");
        } else if kind == IP && components.len() > 1 {
            return invalid("The entity type ip goes with no other.");
        } else if !matches!(
            (component.match_type, &component.r#match),
            (MATCH_EXACT, Some(_)) | (MATCH_DEFAULT | MATCH_ANY, None)
        ) {
            return invalid("The match type is 0 with a name, or else 1 or 2 without one.");
        }
    }
    Ok(())
}
