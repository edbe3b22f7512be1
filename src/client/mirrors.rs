//! Ringlane's mirrors.

use ringlane_protocol::Request;
use ringlane_protocol::messages::*;

use super::error::check;
use super::{Client, Error, Result};

impl Client {
    /// A node may take long to answer, since it asks the mirror's source.
    async fn call_about_mirrors<R: Request>(&self, request: &R) -> Result<R::Response> {
        match self.has_own_apis().await? {
            true => self.call_any(request).await,
            false => Err(Error::MissingResult("mirrors: it is Kafka, or an older release of Ringlane. --bootstrap must name the cluster that holds the copies".into())),
        }
    }

    pub async fn mirrors(&self, name: Option<&str>) -> Result<Vec<DescribedMirror>> {
        let request = DescribeMirrorsRequest {
            name: name.map(Into::into),
        };
        self.retry(async || {
            let response = self.call_about_mirrors(&request).await?;
            check(
                response.error_code,
                response.error_message.as_deref(),
                || "the mirrors".into(),
            )
            .map(|()| response.mirrors)
        })
        .await
    }

    pub async fn alter_mirror(&self, request: &AlterMirrorRequest) -> Result<AlterMirrorResponse> {
        self.retry(async || {
            let response = self.call_about_mirrors(request).await?;
            check(
                response.error_code,
                response.error_message.as_deref(),
                || format!("mirror {:?}", request.name),
            )
            .map(|()| response)
        })
        .await
    }
}
