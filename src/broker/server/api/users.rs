//! DescribeUserScramCredentials. The controller answers AlterUserScramCredentials.

use std::collections::{BTreeMap, BTreeSet};

use super::controller::Refusable;
use crate::server::exchange::Exchange;
use ringlane_protocol::ApiError;
use ringlane_protocol::ErrorCode;
use ringlane_protocol::messages::*;

pub(super) async fn describe(
    exchange: &Exchange,
    request: DescribeUserScramCredentialsRequest,
) -> DescribeUserScramCredentialsResponse {
    let image = exchange.shard().image();
    let mut mentions = BTreeMap::<&str, usize>::new();
    for user in request.users.iter().flatten() {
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

impl Refusable for AlterUserScramCredentialsRequest {
    fn refuse(self, error: &ApiError) -> AlterUserScramCredentialsResponse {
        let deleted = self.deletions.into_iter().map(|deletion| deletion.name);
        let users: BTreeSet<_> = deleted
            .chain(self.upsertions.into_iter().map(|upsertion| upsertion.name))
            .collect();
        let refused = |user| AlterUserScramCredentialsResult {
            user,
            error_code: error.code,
            error_message: error.message.clone(),
        };
        AlterUserScramCredentialsResponse {
            results: users.into_iter().map(refused).collect(),
            ..Default::default()
        }
    }
}
