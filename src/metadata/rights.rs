//! Who may do what, by an image's ACLs, users and settings together.

use ringlane_common::security::Principal;
use ringlane_common::security::acl::{Operation, Resource};

use super::Image;

impl Image {
    /// Whether no ACL binds the principal.
    pub fn is_super(&self, who: &Principal) -> bool {
        self.settings.super_users.0.iter().any(|it| who.is(it))
            || self.users.get(who.user()).is_some_and(|user| user.is_super)
    }

    pub fn acls_allow(
        &self,
        who: &Principal,
        operation: Operation,
        resource: Resource,
        name: &str,
    ) -> bool {
        let response = self.acls.allow(who, operation, resource, name);
        response.unwrap_or(self.settings.allow_everyone_if_no_acl_found)
    }

    pub fn allows(
        &self,
        who: &Principal,
        operation: Operation,
        resource: Resource,
        name: &str,
    ) -> bool {
        !self.settings.authorizer_enable
            || self.is_super(who)
            || self.acls_allow(who, operation, resource, name)
    }
}

#[cfg(test)]
mod tests {
    use ringlane_common::security::User;
    use ringlane_common::security::scram::Hash;
    use ringlane_protocol::NodeId;
    use ringlane_schema::cluster::{AclT, DecoyKeyT, MetadataRecordT, QuotaT, RateT};

    use super::*;

    #[test]
    fn a_snapshot_keeps_users_acls_and_quotas() {
        let changes = [
            MetadataRecordT::DecoyKey(Box::new(DecoyKeyT {
                key: uuid::Uuid::max().into(),
            })),
            MetadataRecordT::User(Box::new(User {
                name: "ann".into(),
                is_super: true,
                credentials: vec![Hash::Sha256.credential_for("secret")],
            })),
            MetadataRecordT::Acl(Box::new(AclT {
                resource: 2,
                name: "t".into(),
                pattern: 4,
                principal: "User:bob".into(),
                host: "*".into(),
                operation: 3,
                permission: 2,
                is_removal: false,
            })),
            MetadataRecordT::Quota(Box::new(QuotaT {
                user: Some(String::new()),
                client_id: None,
                ip: None,
                rates: vec![RateT {
                    key: "producer_byte_rate".into(),
                    value: 1.0,
                }],
            })),
        ];
        let mut image = Image::empty(NodeId(1), Default::default());
        for change in changes.clone() {
            image.apply(change, &mut Vec::new()).unwrap();
        }
        let snapshot = Vec::from_iter(image.records());
        assert!(changes.iter().all(|change| snapshot.contains(change)));
    }
}
