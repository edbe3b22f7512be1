//! Logging in with SASL, and the requests that manage users, ACLs and quotas.

use ringlane_common::config::Mechanism;
use ringlane_common::security::acl::{Operation, Pattern, Permission, Resource};
use ringlane_common::security::scram::{Hash, ScramClient};
use ringlane_protocol::ErrorCode;
use ringlane_protocol::messages::*;

use super::{Client, unless_error};

pub const AUDIT_TOPIC: &str = "__ringlane_audit";

/// Every user's password is this.
pub fn password_of(user: &str) -> String {
    format!("{user}'s pass:word")
}

/// A name that ends in `-` is a prefix.
pub fn acl(
    permission: Permission,
    user: &str,
    operation: Operation,
    resource: Resource,
    name: &str,
) -> AclCreation {
    let pattern = if name.ends_with('-') {
        Pattern::Prefixed
    } else {
        Pattern::Literal
    };
    AclCreation {
        resource_type: resource as i8,
        resource_name: name.into(),
        resource_pattern_type: pattern as i8,
        principal: format!("User:{user}"),
        host: "*".into(),
        operation: operation as i8,
        permission_type: permission as i8,
    }
}

impl Client {
    pub fn send_token(&mut self, token: impl Into<bytes::Bytes>) -> SaslAuthenticateResponse {
        self.call(&SaslAuthenticateRequest {
            auth_bytes: token.into(),
        })
    }

    /// Returns the broker's last response.
    #[track_caller]
    pub fn try_log_in(
        &mut self,
        mechanism: Mechanism,
        user: &str,
        password: &str,
    ) -> SaslAuthenticateResponse {
        let offer = self.call(&SaslHandshakeRequest {
            mechanism: mechanism.name().into(),
        });
        assert_eq!(offer.error_code, ErrorCode::NONE);
        let Some(hash) = Hash::of(mechanism) else {
            return self.send_token(format!("\0{user}\0{password}"));
        };
        let (claim, first) = ScramClient::new(hash, user, "nonce".into());
        let challenge = self.send_token(first).auth_bytes;
        let (proof, expected) = claim
            .prove(str::from_utf8(&challenge).unwrap(), password)
            .unwrap();
        let last = self.send_token(proof);
        assert!(last.error_code.is_error() || last.auth_bytes == expected);
        last
    }

    #[track_caller]
    pub fn logged_in(mut self, user: &str) -> Self {
        let response = self.try_log_in(Mechanism::ScramSha256, user, &password_of(user));
        assert_eq!(response.error_code, ErrorCode::NONE, "{user} cannot log in");
        self
    }

    #[track_caller]
    pub fn create_user(&mut self, name: &str) {
        self.set_password(name, &password_of(name), &Hash::ALL);
    }

    pub fn set_password(&mut self, name: &str, password: &str, hashes: &[Hash]) {
        let upsertion = |hash: Hash| ScramCredentialUpsertion {
            name: name.into(),
            mechanism: hash as i8,
            iterations: 4096,
            salt: "0123456789abcdefghijklmnop".into(),
            salted_password: hash
                .salt_password(password.as_bytes(), b"0123456789abcdefghijklmnop", 4096)
                .into(),
        };
        let request = AlterUserScramCredentialsRequest {
            upsertions: hashes.iter().copied().map(upsertion).collect(),
            deletions: Vec::new(),
        };
        assert_eq!(self.call(&request).results[0].error_code, ErrorCode::NONE);
    }

    #[track_caller]
    pub fn create_acls(&mut self, acls: impl IntoIterator<Item = AclCreation>) {
        for result in self
            .call(&CreateAclsRequest {
                creations: acls.into_iter().collect(),
            })
            .results
        {
            assert_eq!(result.error_code, ErrorCode::NONE, "{result:?}");
        }
    }

    /// The audit log's records so far.
    #[track_caller]
    pub fn audit_log(&mut self) -> Vec<serde_json::Value> {
        super::wait_until("the audit topic", || {
            self.fetch(AUDIT_TOPIC, 0, 0).error_code.is_ok()
        });
        let records = self.values(AUDIT_TOPIC, 0);
        records
            .iter()
            .map(|it| serde_json::from_slice(it).unwrap())
            .collect()
    }

    /// For a user, or with `None` for each user. Without a rate, it is removed.
    pub fn set_quota(
        &mut self,
        user: Option<&str>,
        key: &str,
        rate: Option<f64>,
    ) -> Result<(), ErrorCode> {
        let entry = AlterQuotaEntry {
            entity: vec![EntityData {
                entity_type: "user".into(),
                entity_name: user.map(Into::into),
            }],
            ops: vec![OpData {
                key: key.into(),
                value: rate.unwrap_or_default(),
                remove: rate.is_none(),
            }],
        };
        let response = self.call(&AlterClientQuotasRequest {
            entries: vec![entry],
            validate_only: false,
        });
        unless_error(response.entries[0].error_code, ())
    }
}
