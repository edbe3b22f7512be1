//! Ringlane's schema registry.

use bytes::Bytes;
use ringlane_protocol::messages::*;

use super::{Client, Error, Result};

impl Client {
    /// False for Kafka, and for the first release of Ringlane.
    pub async fn has_own_apis(&self) -> Result<bool> {
        let features = self
            .call_any(&super::cluster::features_request())
            .await?
            .finalized_features;
        Ok(features.iter().any(|it| it.name == CLUSTER_VERSION_FEATURE))
    }

    /// One request of the REST API. Returns the HTTP status and the body.
    pub async fn call_registry(
        &self,
        method: &str,
        target: &str,
        body: Bytes,
    ) -> Result<(i16, Bytes)> {
        let request = CallRegistryRequest {
            method: method.into(),
            target: target.into(),
            body,
        };
        self.retry(async || match self.has_own_apis().await? {
            true => self.call_any(&request).await.map(|it| (it.status, it.body)),
            false => Err(Error::MissingResult(
                "schemas: it is Kafka, or an older release of Ringlane".into(),
            )),
        })
        .await
    }
}
