//! Kafka's `Authorizer`, for one client and the ACLs of one metadata image.
//!
//! The `require` methods count, log and audit a denial. The `allows` methods do not, and are for
//! filtering a listing or for a right that has an alternative.

use std::rc::Rc;

use ringlane_common::security::Principal;
use ringlane_common::security::acl::{CLUSTER, Operation, Resource};
use ringlane_metadata::Image;
use ringlane_protocol::ErrorCode;
use uuid::Uuid;

use super::connection_context::ConnectionContext;
use super::log_limit::shown;
use crate::audit::Event;

/// Every operation that applies to a topic, as the bit field of KIP-430.
pub(super) const TOPIC_OPERATIONS: i32 = 0b1101_1111_1000;
/// Every operation that applies to the cluster, as the bit field of KIP-430.
pub(super) const CLUSTER_OPERATIONS: i32 = 0b1_1111_1010_0000;
const OPERATIONS_OMITTED: i32 = i32::MIN;

/// A response's `authorized_operations` field, before [`Authorizer::filter_operations`].
pub(super) fn authorized_operations(is_requested: bool, all: i32) -> i32 {
    if is_requested {
        all
    } else {
        OPERATIONS_OMITTED
    }
}

fn authorization_error(resource: Resource) -> ErrorCode {
    match resource {
        Resource::Topic => ErrorCode::TOPIC_AUTHORIZATION_FAILED,
        Resource::Group => ErrorCode::GROUP_AUTHORIZATION_FAILED,
        Resource::TransactionalId => ErrorCode::TRANSACTIONAL_ID_AUTHORIZATION_FAILED,
        _ => ErrorCode::CLUSTER_AUTHORIZATION_FAILED,
    }
}

pub(super) struct Authorizer<'a> {
    pub connection: &'a ConnectionContext,
    pub image: &'a Image,
    pub principal: Rc<Principal>,
}

impl<'a> Authorizer<'a> {
    /// `None` if no ACL applies: authorization is off, the client is a super user, or the request
    /// comes from a node, which authorized the client request that caused it.
    pub fn for_connection(connection: &'a ConnectionContext, image: &'a Image) -> Option<Self> {
        if !image.settings.authorizer_enable || connection.is_node {
            return None;
        }
        let principal = connection.authenticator.principal();
        (!image.is_super(&principal)).then_some(Self {
            connection,
            image,
            principal,
        })
    }

    pub fn allows(&self, operation: Operation, resource: Resource, name: &str) -> bool {
        self.image
            .acls_allow(&self.principal, operation, resource, name)
    }

    pub fn require(
        &self,
        operation: Operation,
        resource: Resource,
        name: &str,
    ) -> Result<(), ErrorCode> {
        if self.allows(operation, resource, name) {
            return Ok(());
        }
        let server = &self.connection.server;
        *server
            .shard
            .metrics
            .borrow_mut()
            .denials
            .entry(resource.name())
            .or_default() += 1;
        let actor = || self.connection.actor_named(self.principal.user());
        (server.shard.node.audit).record(self.image, || {
            Event::denial(actor(), operation, resource, name)
        });
        if let Some(left_out) = server.denial_log.admit() {
            tracing::warn!(
                principal = ?shown(&self.principal.name),
                groups = self.principal.groups.len(),
                client = %self.connection.address,
                operation = %operation.name(),
                resource = %resource.name(),
                name = ?shown(name),
                left_out,
                "denied"
            );
        }
        Err(authorization_error(resource))
    }

    pub fn allows_on_cluster(&self, operation: Operation) -> bool {
        self.allows(operation, Resource::Cluster, CLUSTER)
    }

    pub fn require_on_cluster(&self, operation: Operation) -> Result<(), ErrorCode> {
        self.require(operation, Resource::Cluster, CLUSTER)
    }

    pub fn allows_on_topic_id(&self, operation: Operation, topic: Uuid) -> bool {
        (self.image.topic_by_id(topic))
            .is_some_and(|topic| self.allows(operation, Resource::Topic, &topic.name))
    }

    /// An unknown id fails here, because the handler might find the topic in a newer image and
    /// serve it unchecked.
    pub fn require_on_topic_id(&self, operation: Operation, topic: Uuid) -> Result<(), ErrorCode> {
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
            false => self.require_on_topic_id(operation, id),
        }
    }

    /// Clears the bits of a response's `authorized_operations` that the client lacks (KIP-430).
    pub fn filter_operations(&self, operations: &mut i32, resource: Resource, name: &str) {
        for operation in (0..16).filter_map(|code| Operation::from_code(code).ok()) {
            let bit = 1 << operation as i32;
            if *operations & bit != 0 && !self.allows(operation, resource, name) {
                *operations &= !bit;
            }
        }
    }

    pub fn filter_cluster_operations(&self, operations: &mut i32) {
        if *operations != OPERATIONS_OMITTED && !self.allows_on_cluster(Operation::Describe) {
            *operations = 0;
        }
        self.filter_operations(operations, Resource::Cluster, CLUSTER);
    }
}
