//! DescribeUserScramCredentials and AlterUserScramCredentials (KIP-554). The first is answered from
//! the shard's image, and the second is forwarded to the controller.

use std::collections::{BTreeMap, BTreeSet};

use ringlane_common::security::acl::Operation;
use ringlane_protocol::messages::*;
use ringlane_protocol::{ApiError, ErrorCode};

use super::handler::{Admission, Handler, allow, with_message};
use super::routing::controller;
use crate::server::authorizer::Authorizer;
use crate::server::request_context::RequestContext;

impl Handler for DescribeUserScramCredentialsRequest {
    fn authorize(&mut self, authorizer: &Authorizer, _: i16) -> Admission<Self::Response> {
        authorizer
            .require_on_cluster(Operation::Describe)
            .map_err(with_message)?;
        Ok(allow())
    }

    async fn handle(self, context: &RequestContext) -> Self::Response {
        let image = context.shard().image();
        let mut mentions = BTreeMap::<&str, usize>::new();
        for user in self.users.iter().flatten() {
            *mentions.entry(&user.name).or_default() += 1;
        }
        if mentions.is_empty() {
            mentions.extend(image.users.iter().map(|user| (user.name.as_str(), 1)));
        }
        let describe = |(name, count): (&str, usize)| {
            let found = match image.users.get(name) {
                _ if count > 1 => Err(ApiError::new(
                    ErrorCode::DUPLICATE_RESOURCE,
                    "The request names this user more than once.",
                )),
                Some(user) => Ok(user),
                None => Err(ApiError::new(
                    ErrorCode::RESOURCE_NOT_FOUND,
                    "The user does not exist.",
                )),
            };
            let credentials = found.iter().flat_map(|user| &user.credentials);
            let mut credential_infos: Vec<_> = credentials
                .map(|credential| CredentialInfo {
                    mechanism: credential.mechanism,
                    iterations: credential.iterations as i32,
                })
                .collect();
            credential_infos.sort_by_key(|info| info.mechanism);
            let (error_code, error_message) = ApiError::fields(found);
            DescribeUserScramCredentialsResult {
                user: name.into(),
                error_code,
                error_message,
                credential_infos,
            }
        };
        DescribeUserScramCredentialsResponse {
            error_message: None,
            results: mentions.into_iter().map(describe).collect(),
            ..Default::default()
        }
    }

    fn error_response(self, _: i16, error: &ApiError) -> Self::Response {
        let failed = |user: UserName| DescribeUserScramCredentialsResult {
            user: user.name,
            error_code: error.code,
            ..Default::default()
        };
        DescribeUserScramCredentialsResponse {
            error_code: error.code,
            error_message: error.message.clone(),
            results: self.users.into_iter().flatten().map(failed).collect(),
            ..Default::default()
        }
    }
}

impl Handler for AlterUserScramCredentialsRequest {
    fn authorize(&mut self, authorizer: &Authorizer, _: i16) -> Admission<Self::Response> {
        authorizer
            .require_on_cluster(Operation::Alter)
            .map_err(with_message)?;
        Ok(allow())
    }

    async fn handle(self, context: &RequestContext) -> Self::Response {
        controller::forward(context, self).await
    }

    fn error_response(self, _: i16, error: &ApiError) -> Self::Response {
        let deleted = self.deletions.into_iter().map(|deletion| deletion.name);
        let users: BTreeSet<_> = deleted
            .chain(self.upsertions.into_iter().map(|upsertion| upsertion.name))
            .collect();
        let failed = |user| AlterUserScramCredentialsResult {
            user,
            error_code: error.code,
            error_message: error.message.clone(),
        };
        AlterUserScramCredentialsResponse {
            results: users.into_iter().map(failed).collect(),
            ..Default::default()
        }
    }
}
