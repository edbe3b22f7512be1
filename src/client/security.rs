//! Managing users and ACLs.

use ringlane_common::security::acl::Acl;
use ringlane_common::security::random_text;
use ringlane_common::security::scram::Hash;
use ringlane_protocol::ErrorCode;
use ringlane_protocol::messages::*;

use super::error::{check, only};
use super::{Client, Error, Result};

fn acl(given: AclCreation) -> Result<Acl> {
    Acl::from_codes(given)
        .map_err(|problem| Error::MissingResult(format!("an ACL that can be read: {problem}")))
}

impl Client {
    /// The users, in order of name. Naming a user that does not exist is an error.
    pub async fn users(
        &self,
        name: Option<&str>,
    ) -> Result<Vec<DescribeUserScramCredentialsResult>> {
        let request = DescribeUserScramCredentialsRequest {
            users: name.map(|name| vec![UserName { name: name.into() }]),
        };
        self.retry(async || {
            let mut response = self.call_any(&request).await?;
            check(
                response.error_code,
                response.error_message.as_deref(),
                || "the users".into(),
            )?;
            for user in &response.results {
                check(user.error_code, user.error_message.as_deref(), || {
                    format!("user {:?}", user.user)
                })?;
            }
            response.results.sort_by(|a, b| a.user.cmp(&b.user));
            Ok(response.results)
        })
        .await
    }

    /// Sets the password of every mechanism. It sends the salted password (KIP-554), and never the password itself.
    pub async fn set_password(&self, name: &str, password: &str, iterations: u32) -> Result<()> {
        let upsertions = Hash::ALL.map(|hash| {
            let salt = random_text().into_bytes();
            ScramCredentialUpsertion {
                name: name.into(),
                mechanism: hash as i8,
                iterations: iterations as i32,
                salted_password: hash
                    .salt_password(password.as_bytes(), &salt, iterations)
                    .into(),
                salt: salt.into(),
            }
        });
        let set = |upsertions: &[ScramCredentialUpsertion]| {
            self.alter_user(
                name,
                AlterUserScramCredentialsRequest {
                    upsertions: upsertions.into(),
                    deletions: Vec::new(),
                },
            )
        };
        match set(&upsertions).await {
            // Kafka takes only one of a user's credentials in a request.
            Err(error) if error.code() == Some(ErrorCode::DUPLICATE_RESOURCE) => {
                set(&upsertions[..1]).await?;
                set(&upsertions[1..]).await
            }
            outcome => outcome,
        }
    }

    pub async fn delete_credentials(
        &self,
        name: &str,
        mechanisms: impl Iterator<Item = i8>,
    ) -> Result<()> {
        let deletions = mechanisms
            .map(|mechanism| ScramCredentialDeletion {
                name: name.into(),
                mechanism,
            })
            .collect();
        self.alter_user(
            name,
            AlterUserScramCredentialsRequest {
                deletions,
                upsertions: Vec::new(),
            },
        )
        .await
    }

    async fn alter_user(
        &self,
        name: &str,
        request: AlterUserScramCredentialsRequest,
    ) -> Result<()> {
        let subject = || format!("user {name:?}");
        self.retry(async || {
            let result = only(self.call_any(&request).await?.results, subject)?;
            check(result.error_code, result.error_message.as_deref(), subject)
        })
        .await
    }

    /// The ACLs that match the filter, sorted.
    pub async fn acls(&self, filter: DeleteAclsFilter) -> Result<Vec<Acl>> {
        let request = DescribeAclsRequest {
            resource_type_filter: filter.resource_type_filter,
            resource_name_filter: filter.resource_name_filter,
            pattern_type_filter: filter.pattern_type_filter,
            principal_filter: filter.principal_filter,
            host_filter: filter.host_filter,
            operation: filter.operation,
            permission_type: filter.permission_type,
        };
        let response = self.retry(async || self.call_any(&request).await).await?;
        check(
            response.error_code,
            response.error_message.as_deref(),
            || "the ACLs".into(),
        )?;
        let mut acls = Vec::new();
        for resource in response.resources {
            for entry in resource.acls {
                acls.push(acl(AclCreation {
                    resource_type: resource.resource_type,
                    resource_name: resource.resource_name.clone(),
                    resource_pattern_type: resource.pattern_type,
                    principal: entry.principal,
                    host: entry.host,
                    operation: entry.operation,
                    permission_type: entry.permission_type,
                })?);
            }
        }
        acls.sort();
        Ok(acls)
    }

    pub async fn create_acls(&self, acls: &[Acl]) -> Result<()> {
        // Each request must fit in the memory of a small broker.
        for acls in acls.chunks(1000) {
            let request = CreateAclsRequest {
                creations: acls.iter().map(Acl::codes).collect(),
            };
            self.retry(async || {
                let results = self.call_any(&request).await?.results;
                results.iter().try_for_each(|result| {
                    check(result.error_code, result.error_message.as_deref(), || {
                        "the ACL".into()
                    })
                })
            })
            .await?;
        }
        Ok(())
    }

    pub async fn delete_acls(&self, acls: &[Acl]) -> Result<()> {
        let filter = |given: AclCreation| DeleteAclsFilter {
            resource_type_filter: given.resource_type,
            resource_name_filter: Some(given.resource_name),
            pattern_type_filter: given.resource_pattern_type,
            principal_filter: Some(given.principal),
            host_filter: Some(given.host),
            operation: given.operation,
            permission_type: given.permission_type,
        };
        for acls in acls.chunks(100) {
            let request = DeleteAclsRequest {
                filters: acls.iter().map(Acl::codes).map(filter).collect(),
            };
            self.retry(async || {
                let results = self.call_any(&request).await?.filter_results;
                results.iter().try_for_each(|result| {
                    check(result.error_code, result.error_message.as_deref(), || {
                        "the ACL".into()
                    })
                })
            })
            .await?;
        }
        Ok(())
    }
}
