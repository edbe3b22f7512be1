//! One ACL, and the filters that select ACLs. The codes are those of Kafka's messages.

use std::net::IpAddr;

use ringlane_protocol::messages::{AclCreation, DeleteAclsFilter};
use ringlane_schema::cluster::AclT;

use super::{GROUP_PREFIX, USER_PREFIX};

/// The name of the one cluster resource.
pub const CLUSTER: &str = "kafka-cluster";
/// As a literal resource name, a user or a host, it matches all.
pub const WILDCARD: &str = "*";
/// In a filter, this code matches every other.
pub const ANY: i8 = 1;
/// Kafka's pattern type MATCH: in a filter, it selects every ACL that applies to the named
/// resource.
pub const APPLYING: i8 = 2;
const MAX_TEXT_BYTES: usize = 1024;

macro_rules! coded {
    ($name:ident, $field:literal { $($variant:ident = $code:literal),* }) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, clap::ValueEnum, serde::Serialize)]
        #[serde(rename_all = "kebab-case")]
        pub enum $name { $($variant = $code),* }

        impl $name {
            pub fn from_code(code: i8) -> Result<Self, String> {
                match code {
                    $($code => Ok(Self::$variant),)*
                    _ => Err(format!("The {} {code} is not one that an ACL can have.", $field)),
                }
            }

            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => stringify!($variant)),* }
            }

            fn check_filter(code: i8) -> Result<(), String> {
                if code == ANY { Ok(()) } else { Self::from_code(code).map(drop) }
            }
        }
    };
}

coded!(Resource, "resource type" { Topic = 2, Group = 3, Cluster = 4, TransactionalId = 5, DelegationToken = 6, User = 7 });
coded!(Pattern, "pattern type" { Literal = 3, Prefixed = 4 });
coded!(Permission, "permission type" { Deny = 2, Allow = 3 });
coded!(Operation, "operation" {
    All = 2, Read = 3, Write = 4, Create = 5, Delete = 6, Alter = 7, Describe = 8, ClusterAction = 9,
    DescribeConfigs = 10, AlterConfigs = 11, IdempotentWrite = 12, CreateTokens = 13, DescribeTokens = 14,
    TwoPhaseCommit = 15
});

impl Operation {
    /// Whether allowing this allows `other` too. Denying implies nothing.
    fn implies(self, other: Self) -> bool {
        use Operation::*;
        matches!(
            (self, other),
            (Read | Write | Delete | Alter, Describe) | (AlterConfigs, DescribeConfigs)
        )
    }
}

/// The addresses that share their first `bits` with `address`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Network {
    address: u128,
    bits: u32,
}

fn as_number(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().into(),
        IpAddr::V6(address) => address.into(),
    }
}

impl Network {
    fn parse(host: &str) -> Option<Self> {
        let (address, bits) = match host.split_once('/') {
            _ if host == WILDCARD => ("::", Some("0")),
            Some((address, bits)) => (address, Some(bits)),
            None => (host, None),
        };
        let address: IpAddr = address.parse().ok()?;
        let width: u32 = if address.is_ipv4() { 32 } else { 128 };
        let free = width.checked_sub(bits.map_or(Some(width), |bits| bits.parse().ok())?)?;
        Some(Self {
            address: as_number(address),
            bits: u128::BITS - free,
        })
    }

    fn has(self, address: IpAddr) -> bool {
        (self.address ^ as_number(address)).leading_zeros() >= self.bits
    }
}

/// Ordered by resource, and then by principal.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
pub struct Acl {
    pub resource: Resource,
    pub name: String,
    pub pattern: Pattern,
    pub principal: String,
    pub host: String,
    pub operation: Operation,
    pub permission: Permission,
    #[serde(skip)]
    network: Option<Network>,
}

impl Acl {
    /// Accepts any ACL that Kafka can store. [`Self::check`] validates a new one.
    pub fn from_codes(given: AclCreation) -> Result<Self, String> {
        Ok(Self {
            resource: Resource::from_code(given.resource_type)?,
            name: given.resource_name,
            pattern: Pattern::from_code(given.resource_pattern_type)?,
            principal: given.principal,
            network: Network::parse(&given.host),
            host: given.host,
            operation: Operation::from_code(given.operation)?,
            permission: Permission::from_code(given.permission_type)?,
        })
    }

    /// Rejects an ACL that could never match: a deny of that kind would seem to protect a resource,
    /// and not do so.
    pub fn check(&self) -> Result<(), String> {
        let group = self
            .principal
            .strip_prefix(GROUP_PREFIX)
            .filter(|it| *it != WILDCARD);
        let holder = self.principal.strip_prefix(USER_PREFIX).or(group);
        let problem = if self
            .name
            .len()
            .max(self.principal.len())
            .max(self.host.len())
            > MAX_TEXT_BYTES
        {
            format!(
                "The resource name, the principal and the host have at most {MAX_TEXT_BYTES} bytes each."
            )
        } else if self.name.is_empty() {
            "The resource name is empty.".into()
        } else if self.resource == Resource::Cluster && self.name != CLUSTER {
            format!("The resource name of the cluster is {CLUSTER}.")
        } else if holder.is_none_or(str::is_empty) {
            format!(
                "The principal {:?} is not User:NAME, User:* or Group:NAME.",
                self.principal
            )
        } else if self.network.is_none() {
            format!(
                "The host {:?} is not an IP address, a range such as 10.0.0.0/8, or *.",
                self.host
            )
        } else {
            return Ok(());
        };
        Err(problem)
    }

    /// Whether the ACL matches the operation and the address. The caller has matched its resource
    /// and principal.
    pub(super) fn covers(&self, operation: Operation, address: IpAddr) -> bool {
        let is_implied = self.permission == Permission::Allow && self.operation.implies(operation);
        (self.operation == operation || self.operation == Operation::All || is_implied)
            && self.network.is_some_and(|network| network.has(address))
    }

    pub(super) fn applies_to(&self, name: &str) -> bool {
        match self.pattern {
            Pattern::Literal => self.name == name || self.name == WILDCARD,
            Pattern::Prefixed => name.starts_with(&self.name),
        }
    }

    pub fn from_record(record: AclT) -> Result<Self, String> {
        Self::from_codes(AclCreation {
            resource_type: record.resource,
            resource_name: record.name,
            resource_pattern_type: record.pattern,
            principal: record.principal,
            host: record.host,
            operation: record.operation,
            permission_type: record.permission,
        })
    }

    pub fn codes(&self) -> AclCreation {
        creation_of(self.record(false))
    }

    pub fn record(&self, is_removal: bool) -> AclT {
        AclT {
            resource: self.resource as i8,
            name: self.name.clone(),
            pattern: self.pattern as i8,
            principal: self.principal.clone(),
            host: self.host.clone(),
            operation: self.operation as i8,
            permission: self.permission as i8,
            is_removal,
        }
    }
}

pub(super) fn creation_of(record: AclT) -> AclCreation {
    AclCreation {
        resource_type: record.resource,
        resource_name: record.name,
        resource_pattern_type: record.pattern,
        principal: record.principal,
        host: record.host,
        operation: record.operation,
        permission_type: record.permission,
    }
}

pub struct Filter(pub(super) DeleteAclsFilter);

impl Filter {
    pub fn new(given: DeleteAclsFilter) -> Result<Self, String> {
        Resource::check_filter(given.resource_type_filter)?;
        Operation::check_filter(given.operation)?;
        Permission::check_filter(given.permission_type)?;
        if given.pattern_type_filter != APPLYING {
            Pattern::check_filter(given.pattern_type_filter)?;
        }
        Ok(Self(given))
    }

    pub fn matches(&self, acl: &Acl) -> bool {
        let filter = &self.0;
        let code = |wanted: i8, code: i8| wanted == ANY || wanted == code;
        let text = |wanted: &Option<String>, text: &str| {
            wanted.as_ref().is_none_or(|wanted| wanted == text)
        };
        let name = &filter.resource_name_filter;
        let is_named = match filter.pattern_type_filter {
            APPLYING => name.as_ref().is_none_or(|name| acl.applies_to(name)),
            pattern => code(pattern, acl.pattern as i8) && text(name, &acl.name),
        };
        is_named
            && code(filter.resource_type_filter, acl.resource as i8)
            && code(filter.operation, acl.operation as i8)
            && code(filter.permission_type, acl.permission as i8)
            && text(&filter.principal_filter, &acl.principal)
            && text(&filter.host_filter, &acl.host)
    }
}
