//! One record of the audit log. docs/security.md describes its fields.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use ringlane_common::security::Principal;
use ringlane_common::security::acl::{Operation, Resource};
use ringlane_protocol::{ErrorCode, NodeId, Timestamp};
use ringlane_runtime::random_id;
use serde::Serialize;
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};
use uuid::Uuid;

/// The longest name that an ACL can have. Clients choose names of up to 32 KiB.
const MAX_TEXT_BYTES: usize = 1024;
/// Twice the settings of one topic.
const MAX_DETAILS_BYTES: usize = 128 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Login,
    Denial,
    Change,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Success,
    Failure,
    /// The change may or may not have been made.
    Unknown,
}

/// Who, and from where.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Actor {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub principal: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address: Option<IpAddr>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub listener: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub client_id: Option<String>,
}

/// What a request does to one resource.
#[derive(Clone, Debug)]
pub struct Change {
    pub resource_type: &'static str,
    pub resource_name: Arc<str>,
    pub partition: Option<i32>,
    pub details: Option<Box<RawValue>>,
    /// `None` until it is known.
    pub result: Option<ErrorCode>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Event {
    #[serde(rename = "type")]
    pub kind: Kind,
    pub outcome: Outcome,
    #[serde(flatten)]
    pub actor: Actor,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mechanism: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub operation: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resource_type: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resource_name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub partition: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub details: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// It stands for this many events that are not listed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub count: Option<u64>,
}

fn bounded(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_TEXT_BYTES)]
}

fn raw(details: &Value) -> Box<RawValue> {
    let raw = to_raw_value(details).expect("a value is JSON");
    match raw.get().len() {
        ..=MAX_DETAILS_BYTES => raw,
        bytes => self::raw(&serde_json::json!({"omitted_bytes": bytes})),
    }
}

impl Actor {
    /// `user` is empty if a login has named none.
    pub fn client(user: &str, address: SocketAddr, listener: &'static str) -> Self {
        Self {
            principal: (!user.is_empty()).then(|| Principal::new(bounded(user), address.ip()).name),
            address: Some(address.ip().to_canonical()),
            port: Some(address.port()),
            listener: Some(listener),
            client_id: None,
        }
    }

    pub fn with_client_id(self, client_id: &str) -> Self {
        Self {
            client_id: Some(bounded(client_id).into()),
            ..self
        }
    }

    /// For what the cluster does by itself, as `Node:ID` or `Mirror:NAME`.
    pub fn internal(principal: String) -> Self {
        Self {
            principal: Some(principal),
            ..Self::default()
        }
    }
}

impl Change {
    pub fn new(resource_type: &'static str, name: &str) -> Self {
        Self {
            resource_type,
            resource_name: bounded(name).into(),
            partition: None,
            details: None,
            result: None,
        }
    }

    pub fn with(self, details: Value) -> Self {
        Self {
            details: Some(raw(&details)),
            ..self
        }
    }

    pub fn in_partition(&self, partition: i32) -> Self {
        Self {
            partition: Some(partition),
            ..self.clone()
        }
    }

    pub fn ended(self, result: ErrorCode) -> Self {
        Self {
            result: Some(result),
            ..self
        }
    }

    pub fn held_bytes(&self) -> usize {
        size_of::<Self>() + self.details.as_ref().map_or(0, |it| it.get().len())
    }

    pub fn outcome(&self) -> Outcome {
        match self.result {
            Some(ErrorCode::NONE) => Outcome::Success,
            // These can follow a write that is committed later.
            None
            | Some(
                ErrorCode::REQUEST_TIMED_OUT
                | ErrorCode::NOT_COORDINATOR
                | ErrorCode::COORDINATOR_NOT_AVAILABLE
                | ErrorCode::NOT_LEADER_OR_FOLLOWER
                | ErrorCode::NOT_ENOUGH_REPLICAS_AFTER_APPEND
                | ErrorCode::UNKNOWN_SERVER_ERROR,
            ) => Outcome::Unknown,
            Some(_) => Outcome::Failure,
        }
    }
}

impl Event {
    pub fn new(kind: Kind, outcome: Outcome, actor: Actor) -> Self {
        Self {
            kind,
            outcome,
            actor,
            mechanism: None,
            operation: None,
            resource_type: None,
            resource_name: None,
            partition: None,
            details: None,
            reason: None,
            count: None,
        }
    }

    /// `outcome` is the principal that has logged in, or why none has.
    pub fn login(actor: Actor, mechanism: &str, outcome: Result<&Principal, String>) -> Self {
        let groups = outcome
            .as_ref()
            .ok()
            .map(|it| &*it.groups)
            .filter(|it| !it.is_empty());
        let event = Self::new(
            Kind::Login,
            outcome
                .as_ref()
                .map_or(Outcome::Failure, |_| Outcome::Success),
            actor,
        );
        Self {
            mechanism: Some(bounded(mechanism).into()),
            details: groups.map(|it| raw(&serde_json::json!({"groups": it}))),
            reason: outcome.err(),
            ..event
        }
    }

    pub fn denial(actor: Actor, operation: Operation, resource: Resource, name: &str) -> Self {
        Self {
            operation: Some(operation.name()),
            resource_type: Some(resource.name()),
            resource_name: Some(bounded(name).into()),
            ..Self::new(Kind::Denial, Outcome::Failure, actor)
        }
    }

    /// It gives an error's code and never its message, which could repeat a secret.
    pub fn change(actor: Actor, operation: &'static str, change: &Change) -> Self {
        Self {
            operation: Some(operation),
            resource_type: Some(change.resource_type),
            resource_name: Some(change.resource_name.to_string()),
            partition: change.partition,
            details: change.details.clone(),
            reason: change
                .result
                .filter(|it| it.is_error())
                .map(|it| it.to_string()),
            ..Self::new(Kind::Change, change.outcome(), actor)
        }
    }

    pub fn to_json(&self, node: NodeId, time: Timestamp) -> String {
        #[derive(Serialize)]
        struct Record<'a> {
            time: String,
            #[serde(flatten)]
            event: &'a Event,
            node: NodeId,
            id: Uuid,
        }
        /// The last moment that RFC 3339 can write.
        const LATEST_MS: i64 = 253_402_300_799_999;
        let time = UNIX_EPOCH + Duration::from_millis(time.0.clamp(0, LATEST_MS) as u64);
        let time = humantime::format_rfc3339_millis(time).to_string();
        serde_json::to_string(&Record {
            time,
            event: self,
            node,
            id: random_id(),
        })
        .expect("an event is JSON")
    }
}
