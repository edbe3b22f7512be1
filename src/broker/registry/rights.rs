//! The ACLs that decide about a subject: those of the topic that it is named after.

use ringlane_common::security::Principal;
use ringlane_common::security::acl::{CLUSTER, Operation, Resource};
use ringlane_metadata::Image;
use ringlane_registry::api::{Right, Rights};

use crate::audit::{Actor, AuditQueue, Event};

pub(super) struct AclRights<'a> {
    pub image: &'a Image,
    pub principal: &'a Principal,
    /// Without it, a denial is not audited.
    pub audit: Option<(&'a AuditQueue, &'a Actor)>,
}

fn needed(right: Right, subject: Option<&str>) -> (Operation, Resource, &str) {
    let operation = match right {
        Right::Read => Operation::Describe,
        Right::Register => Operation::Write,
        Right::Delete => Operation::Delete,
        Right::Configure => Operation::AlterConfigs,
        Right::Import => Operation::Alter,
    };
    match subject {
        Some(name) => (
            operation,
            Resource::Topic,
            ["-value", "-key"]
                .iter()
                .find_map(|it| name.strip_suffix(it))
                .unwrap_or(name),
        ),
        // Describe on the cluster shows no topic, so it shows no schema either.
        None if right == Right::Read => (Operation::Alter, Resource::Cluster, CLUSTER),
        None => (operation, Resource::Cluster, CLUSTER),
    }
}

impl Rights for AclRights<'_> {
    fn may(&self, right: Right, subject: Option<&str>) -> bool {
        let (operation, resource, name) = needed(right, subject);
        self.image.allows(self.principal, operation, resource, name)
    }

    fn deny(&self, right: Right, subject: Option<&str>) -> String {
        let (operation, resource, name) = needed(right, subject);
        self.audit.inspect(|(audit, actor)| {
            audit.record(self.image, || {
                Event::denial((*actor).clone(), operation, resource, name)
            })
        });
        format!(
            "{} lacks the right to {} the {} {name}.",
            self.principal.name,
            operation.name(),
            resource.name()
        )
    }
}
