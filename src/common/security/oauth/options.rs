//! The broker's settings for OAUTHBEARER, once they have been checked.

use std::path::PathBuf;
use std::time::Duration;

use super::claims::Expectations;
use crate::config::BrokerSettings;
use crate::security::endpoint::Location;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OAuthOptions {
    /// As it was given.
    pub(super) url: String,
    pub(super) location: Location,
    pub(super) authorities: Option<PathBuf>,
    pub(super) refresh_interval: Duration,
    pub(super) first_backoff: Duration,
    pub(super) max_backoff: Duration,
    pub(super) expectations: Expectations,
}

impl OAuthOptions {
    pub fn from_settings(settings: &BrokerSettings) -> Result<Self, Vec<String>> {
        const URL: &str = "sasl.oauthbearer.jwks.endpoint.url";
        let given = |text: &Option<String>| text.clone().filter(|it| !it.is_empty());
        let url = given(&settings.sasl_oauthbearer_jwks_endpoint_url);
        let location = match &url {
            None => Err(format!(
                "it needs {URL}: the provider's JWKS, or its /.well-known/openid-configuration"
            )),
            Some(url) => Location::parse(url).map_err(|it| format!("{URL} {it}")),
        };
        let expectations = Expectations {
            issuer: given(&settings.sasl_oauthbearer_expected_issuer).unwrap_or_default(),
            audiences: settings.sasl_oauthbearer_expected_audience.clone(),
            subject_claim: settings.sasl_oauthbearer_sub_claim_name.clone(),
            groups_claim: given(&settings.sasl_oauthbearer_groups_claim_name),
            skew_ms: i64::from(settings.sasl_oauthbearer_clock_skew_seconds) * 1000,
        };
        let required = [
            (expectations.issuer.is_empty(), "expected.issuer"),
            (expectations.audiences.is_empty(), "expected.audience"),
            (expectations.subject_claim.is_empty(), "sub.claim.name"),
        ];
        let missing = required
            .iter()
            .filter(|it| it.0)
            .map(|it| format!("it needs sasl.oauthbearer.{}", it.1));
        let problems = Vec::from_iter(location.clone().err().into_iter().chain(missing));
        let millis = |ms: i64| Duration::from_millis(ms as u64);
        match (url, location) {
            (Some(url), Ok(location)) if problems.is_empty() => Ok(Self {
                url,
                location,
                authorities: given(&settings.sasl_oauthbearer_jwks_endpoint_ca_location)
                    .map(PathBuf::from),
                refresh_interval: millis(settings.sasl_oauthbearer_jwks_endpoint_refresh_ms),
                first_backoff: millis(settings.sasl_oauthbearer_jwks_endpoint_retry_backoff_ms),
                max_backoff: millis(settings.sasl_oauthbearer_jwks_endpoint_retry_backoff_max_ms),
                expectations,
            }),
            _ => Err(problems),
        }
    }
}
