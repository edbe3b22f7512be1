//! What one client may do under the ACLs of one image. Denials are counted and logged.

use std::rc::Rc;

use uuid::Uuid;

use super::connection::Peer;
use super::shown;
use ringlane_common::security::Principal;
use ringlane_common::security::acl::{CLUSTER, Operation, Resource};
use ringlane_metadata::Image;
use ringlane_protocol::ErrorCode;

/// The error for a denial on this type of resource.
fn denial(resource: Resource) -> ErrorCode {
    match resource {
        Resource::Topic => ErrorCode::TOPIC_AUTHORIZATION_FAILED,
        Resource::Group => ErrorCode::GROUP_AUTHORIZATION_FAILED,
        Resource::TransactionalId => ErrorCode::TRANSACTIONAL_ID_AUTHORIZATION_FAILED,
        _ => ErrorCode::CLUSTER_AUTHORIZATION_FAILED,
    }
}

pub(super) struct Access<'a> {
    pub peer: &'a Peer,
    pub image: &'a Image,
    pub principal: Rc<Principal>,
}

impl<'a> Access<'a> {
    /// `None` if the client may do everything. What a node asks was authorized where it entered.
    pub fn limited(peer: &'a Peer, image: &'a Image) -> Option<Self> {
        if !image.settings.authorizer_enable || peer.is_node {
            return None;
        }
        let principal = peer.login.principal();
        (!image.is_super(&principal)).then_some(Self {
            peer,
            image,
            principal,
        })
    }

    /// For what is left out of a list, or has an alternative: a "no" is not logged.
    pub fn may(&self, operation: Operation, resource: Resource, name: &str) -> bool {
        self.image
            .acls_allow(&self.principal, operation, resource, name)
    }

    pub fn require(
        &self,
        operation: Operation,
        resource: Resource,
        name: &str,
    ) -> Result<(), ErrorCode> {
        if self.may(operation, resource, name) {
            return Ok(());
        }
        let server = &self.peer.server;
        *server
            .shard
            .metrics
            .borrow_mut()
            .denials
            .entry(resource.name())
            .or_default() += 1;
        if let Some(left_out) = server.denials.admit() {
            tracing::warn!(
                principal = ?shown(&self.principal.name),
                client = %self.peer.address,
                operation = %operation.name(),
                resource = %resource.name(),
                name = ?shown(name),
                left_out,
                "denied"
            );
        }
        Err(denial(resource))
    }

    pub fn may_on_cluster(&self, operation: Operation) -> bool {
        self.may(operation, Resource::Cluster, CLUSTER)
    }

    pub fn require_on_cluster(&self, operation: Operation) -> Result<(), ErrorCode> {
        self.require(operation, Resource::Cluster, CLUSTER)
    }

    pub fn may_on_id(&self, operation: Operation, topic: Uuid) -> bool {
        (self.image.topic_by_id(topic))
            .is_some_and(|topic| self.may(operation, Resource::Topic, &topic.name))
    }

    /// An unknown id is refused here, since a handler with a newer image might know it.
    pub fn require_on_id(&self, operation: Operation, topic: Uuid) -> Result<(), ErrorCode> {
        let topic = self
            .image
            .topic_by_id(topic)
            .ok_or(ErrorCode::UNKNOWN_TOPIC_ID)?;
        self.require(operation, Resource::Topic, &topic.name)
    }

    /// For messages whose versions give either a topic's name or its id.
    pub fn require_on_topic(
        &self,
        operation: Operation,
        name: &str,
        id: Uuid,
    ) -> Result<(), ErrorCode> {
        match id.is_nil() {
            true => self.require(operation, Resource::Topic, name),
            false => self.require_on_id(operation, id),
        }
    }

    /// Clears those of a response's `authorized_operations` that the client lacks.
    pub fn narrow(&self, operations: &mut i32, resource: Resource, name: &str) {
        for operation in (0..16).filter_map(|code| Operation::from_code(code).ok()) {
            let bit = 1 << operation as i32;
            if *operations & bit != 0 && !self.may(operation, resource, name) {
                *operations &= !bit;
            }
        }
    }

    pub fn narrow_on_cluster(&self, operations: &mut i32) {
        if *operations != i32::MIN && !self.may_on_cluster(Operation::Describe) {
            *operations = 0;
        }
        self.narrow(operations, Resource::Cluster, CLUSTER);
    }
}
