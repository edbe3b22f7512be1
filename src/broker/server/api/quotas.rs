//! DescribeClientQuotas. The controller answers AlterClientQuotas.

use super::controller::Refusable;
use crate::server::exchange::Exchange;
use ringlane_common::security::quotas::{CLIENT_ID, Entity, Rates, USER};
use ringlane_protocol::ApiError;
use ringlane_protocol::ErrorCode;
use ringlane_protocol::messages::*;

const EXACT: i8 = 0;
const DEFAULT: i8 = 1;
const ANY: i8 = 2;
/// Kafka's tools ask about these, of which there are none here.
const IP: &str = "ip";

fn check(components: &[ComponentData]) -> Result<(), ApiError> {
    let invalid = |problem| Err(ApiError::new(ErrorCode::INVALID_REQUEST, problem));
    for (place, component) in components.iter().enumerate() {
        let kind = component.entity_type.as_str();
        if ![USER, CLIENT_ID, IP].contains(&kind) {
            return Err(ApiError::new(
                ErrorCode::UNSUPPORTED_VERSION,
                "An entity type is user, client-id or ip.",
            ));
        } else if components[..place]
            .iter()
            .any(|earlier| earlier.entity_type == kind)
        {
            return invalid("The filter has an entity type more than once.");
        } else if kind == IP && components.len() > 1 {
            return invalid("The entity type ip goes with no other.");
        } else if !matches!(
            (component.match_type, &component.r#match),
            (EXACT, Some(_)) | (DEFAULT | ANY, None)
        ) {
            return invalid("The match type is 0 with a name, or else 1 or 2 without one.");
        }
    }
    Ok(())
}

pub(super) async fn describe(
    exchange: &Exchange,
    request: DescribeClientQuotasRequest,
) -> DescribeClientQuotasResponse {
    if let Err(error) = check(&request.components) {
        return request.refuse(&error);
    }
    let describe = |(entity, rates): (&Entity, &Rates)| {
        let entity = entity.parts();
        let is_met = |wanted: &ComponentData| {
            entity.iter().any(|part| {
                part.entity_type == wanted.entity_type
                    && (wanted.match_type == ANY || part.entity_name == wanted.r#match)
            })
        };
        let matches = request.components.iter().all(is_met)
            && (!request.strict || entity.len() == request.components.len());
        let value = |(key, &value): (&String, _)| ValueData {
            key: key.clone(),
            value,
        };
        matches.then(|| DescribedQuotaEntry {
            entity,
            values: rates.iter().map(value).collect(),
        })
    };
    let image = exchange.shard().image();
    DescribeClientQuotasResponse {
        error_message: None,
        entries: Some(image.quotas.by_entity.iter().filter_map(describe).collect()),
        ..Default::default()
    }
}

impl Refusable for DescribeClientQuotasRequest {
    fn refuse(self, error: &ApiError) -> DescribeClientQuotasResponse {
        DescribeClientQuotasResponse {
            error_code: error.code,
            error_message: error.message.clone(),
            entries: None,
            ..Default::default()
        }
    }
}

impl Refusable for AlterClientQuotasRequest {
    fn refuse(self, error: &ApiError) -> AlterClientQuotasResponse {
        let refused = |entry: AlterQuotaEntry| AlterQuotaEntryResult {
            error_code: error.code,
            error_message: error.message.clone(),
            entity: entry.entity,
        };
        AlterClientQuotasResponse {
            entries: self.entries.into_iter().map(refused).collect(),
            ..Default::default()
        }
    }
}
