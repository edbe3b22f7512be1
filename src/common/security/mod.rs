//! Who a client is, what it may do, and how much: TLS, SASL, ACLs and quotas.
//!
//! [`Acls`], [`Users`] and [`Quotas`] are part of the cluster's image. All cryptography is rustls's
//! and ring's.

pub mod acl;
mod acls;
mod channel;
pub mod endpoint;
mod hasher;
mod login;
mod meters;
pub mod oauth;
pub mod quotas;
pub mod scram;
mod secret;
pub mod tls;
mod users;
mod workers;

use std::net::IpAddr;
use std::sync::Arc;

pub use acls::Acls;
pub use channel::{Channel, DetachedChannel, TLS_SESSION_BYTES, TlsSession};
pub use hasher::Hasher;
pub use login::{Login, LoginError};
pub use meters::{Meter, Meters};
pub use quotas::Quotas;
pub use secret::{decode as read_text_from, read_text};
pub use secret::{random_text, read_secret, read_secret_from};
pub use users::{User, Users, check_user_name};
pub use workers::Workers;

const USER_PREFIX: &str = "User:";
const GROUP_PREFIX: &str = "Group:";
const ANONYMOUS: &str = "ANONYMOUS";

/// Whom ACLs and quotas apply to.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Principal {
    /// As ACLs spell it: `User:NAME`.
    pub name: String,
    pub address: IpAddr,
    /// Each as `Group:NAME`, sorted. Only a token gives any.
    pub groups: Arc<[String]>,
}

impl Principal {
    pub fn new(user: &str, address: IpAddr) -> Self {
        Self {
            name: format!("{USER_PREFIX}{user}"),
            address: address.to_canonical(),
            groups: Arc::default(),
        }
    }

    pub fn in_groups(self, names: impl IntoIterator<Item = String>) -> Self {
        let groups = std::collections::BTreeSet::from_iter(
            names.into_iter().map(|it| format!("{GROUP_PREFIX}{it}")),
        );
        Self {
            groups: groups.into_iter().collect(),
            ..self
        }
    }

    /// Whether it is this `User:` or in this `Group:`.
    pub fn is(&self, principal: &str) -> bool {
        self.name == principal
            || self
                .groups
                .binary_search_by(|it| it.as_str().cmp(principal))
                .is_ok()
    }

    /// The memory of its groups.
    pub fn held_bytes(&self) -> usize {
        self.groups.iter().map(|it| 40 + it.len()).sum()
    }

    pub fn anonymous(address: IpAddr) -> Self {
        Self::new(ANONYMOUS, address)
    }

    pub fn user(&self) -> &str {
        &self.name[USER_PREFIX.len()..]
    }
}
