//! HTTP Basic logins, against the same users as SASL.

use base64::prelude::*;

use super::Admin;
use crate::security::Principal;
use crate::security::acl::{CLUSTER, Operation, Resource};

pub(super) const CHALLENGE: &str =
    "WWW-Authenticate: Basic realm=\"Ringlane\", charset=\"UTF-8\"\r\n";
pub(super) const UNKNOWN: &str = "401 Unauthorized";

pub(super) fn user_and_password(headers: &[httparse::Header]) -> Option<(String, String)> {
    let header = headers
        .iter()
        .find(|header| header.name.eq_ignore_ascii_case("authorization"))?;
    let (scheme, encoded) = str::from_utf8(header.value).ok()?.split_once(' ')?;
    let pair = String::from_utf8(BASE64_STANDARD.decode(encoded.trim()).ok()?).ok()?;
    let (user, password) = pair
        .split_once(':')
        .filter(|_| scheme.eq_ignore_ascii_case("basic"))?;
    Some((user.into(), password.into()))
}

impl Admin {
    /// Fails with the status and the text to answer with.
    pub(super) async fn admit(
        &self,
        path: &str,
        login: Option<(String, String)>,
        client: std::net::SocketAddr,
    ) -> Result<(), (&'static str, &'static str)> {
        let Some(hasher) = self.entrance.hasher.as_ref().filter(|_| path != "/ready") else {
            return Ok(());
        };
        if !self.is_ready.get() {
            return Err((super::UNAVAILABLE, "not serving\n"));
        }
        let image = self.controller.until(|_| true).await;
        if path == "/metrics" && !image.settings.admin_metrics_login_enable {
            return Ok(());
        }
        let unknown = (UNKNOWN, "this needs a user's name and password\n");
        let (user, password) = login.ok_or(unknown)?;
        let principal = Principal::new(&user, client.ip());
        let refusal = if !hasher
            .is_password(&image.users, &user, password.as_bytes())
            .await
        {
            unknown
        } else if !image.allows(&principal, Operation::Describe, Resource::Cluster, CLUSTER) {
            (
                "403 Forbidden",
                "this needs the right to describe the cluster\n",
            )
        } else {
            return Ok(());
        };
        if let Some(left_out) = self.refusals.admit() {
            tracing::warn!(%client, user = ?crate::server::shown(&user), status = refusal.0, left_out, "the admin port refused a login");
        }
        Err(refusal)
    }
}
