//! The quotas that are set, and which of them applies to a client.

use std::collections::BTreeMap;
use std::net::IpAddr;

use imbl::OrdMap;
use ringlane_protocol::messages::EntityData;
use ringlane_schema::cluster::{QuotaT, RateT};

pub const USER: &str = "user";
pub const CLIENT_ID: &str = "client-id";
pub const IP: &str = "ip";
pub const PRODUCED: &str = "producer_byte_rate";
pub const FETCHED: &str = "consumer_byte_rate";
/// Hundredths of one thread's time (KIP-124).
pub const REQUEST_TIME: &str = "request_percentage";
/// Partitions created or deleted a second (KIP-599).
pub const MUTATIONS: &str = "controller_mutation_rate";
/// New connections a second (KIP-612). It is the only quota of an address, and nothing else has it.
pub const CONNECTIONS: &str = "connection_creation_rate";
/// As a name, it stands for each user, client id or address that has no quota of its own.
const DEFAULT: &str = "";
const MAX_NAME_BYTES: usize = 1024;

/// The user, client id, pair of them or address that a quota is set for.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Entity {
    pub user: Option<String>,
    pub client_id: Option<String>,
    pub ip: Option<String>,
}

impl Entity {
    pub fn from_parts(parts: &[EntityData]) -> Result<Self, String> {
        let mut entity = Self::default();
        for EntityData {
            entity_type,
            entity_name,
        } in parts
        {
            let field = match entity_type.as_str() {
                USER => &mut entity.user,
                CLIENT_ID => &mut entity.client_id,
                IP => &mut entity.ip,
                other => {
                    return Err(format!(
                        "Quotas are for a {USER}, a {CLIENT_ID} or an {IP}, not for the entity type {:?}.",
                        &other[..other.floor_char_boundary(100)]
                    ));
                }
            };
            if entity_name
                .as_ref()
                .is_some_and(|name| !(1..=MAX_NAME_BYTES).contains(&name.len()))
            {
                return Err(format!(
                    "The name of a {entity_type} has 1 to {MAX_NAME_BYTES} bytes."
                ));
            }
            if field
                .replace(entity_name.clone().unwrap_or(DEFAULT.into()))
                .is_some()
            {
                return Err(format!("The entity names a {entity_type} twice."));
            }
        }
        if let Some(name) = entity.ip.as_mut().filter(|it| *it != DEFAULT) {
            let address = name.trim_matches(['[', ']']).parse::<IpAddr>();
            *name = address
                .map_err(|_| format!("{name:?} is not an IP address."))?
                .to_canonical()
                .to_string();
        }
        match parts.len() {
            0 => Err("The entity is empty.".into()),
            2.. if entity.ip.is_some() => Err(format!("The entity type {IP} goes with no other.")),
            _ => Ok(entity),
        }
    }

    pub fn parts(&self) -> Vec<EntityData> {
        let part = |(kind, name): (&str, &Option<String>)| {
            Some(EntityData {
                entity_type: kind.into(),
                entity_name: Some(name.clone()?).filter(|name| name != DEFAULT),
            })
        };
        [
            (USER, &self.user),
            (CLIENT_ID, &self.client_id),
            (IP, &self.ip),
        ]
        .into_iter()
        .filter_map(part)
        .collect()
    }

    pub fn record(&self, rates: &Rates) -> QuotaT {
        let rate = |(key, &value): (&String, _)| RateT {
            key: key.clone(),
            value,
        };
        QuotaT {
            user: self.user.clone(),
            client_id: self.client_id.clone(),
            ip: self.ip.clone(),
            rates: rates.iter().map(rate).collect(),
        }
    }
}

pub type Rates = BTreeMap<String, f64>;

/// An entity and its rates, without its names.
const ENTITY_BYTES: usize = 640;

#[derive(Clone, Debug, Default)]
pub struct Quotas {
    pub by_entity: OrdMap<Entity, Rates>,
    held_bytes: usize,
}

impl Quotas {
    pub fn apply(
        &mut self,
        QuotaT {
            user,
            client_id,
            ip,
            rates,
        }: QuotaT,
    ) {
        let entity = Entity {
            user,
            client_id,
            ip,
        };
        let rates: Rates = rates
            .into_iter()
            .map(|rate| (rate.key, rate.value))
            .collect();
        let names = entity.user.iter().chain(&entity.client_id);
        let bytes = ENTITY_BYTES + names.map(String::len).sum::<usize>();
        self.held_bytes += bytes * usize::from(!rates.is_empty());
        let before = match rates.is_empty() {
            true => self.by_entity.remove(&entity),
            false => self.by_entity.insert(entity, rates),
        };
        self.held_bytes -= before.map_or(0, |_| bytes);
    }

    pub fn held_bytes(&self) -> usize {
        self.held_bytes
    }

    /// Whether it is a copy of `other` that has not changed since.
    pub fn is_copy_of(&self, other: &Self) -> bool {
        self.by_entity.ptr_eq(&other.by_entity)
    }

    /// The address's own `connection_creation_rate`, or else the default.
    pub fn connection_rate(&self, address: IpAddr) -> Option<f64> {
        [address.to_canonical().to_string(), DEFAULT.into()]
            .into_iter()
            .find_map(|name| {
                let entity = Entity {
                    ip: Some(name),
                    ..Entity::default()
                };
                self.by_entity.get(&entity)?.get(CONNECTIONS).copied()
            })
    }

    /// The most specific quota for the client, in Kafka's order of precedence, and the entity whose
    /// clients share it.
    pub fn rate(&self, key: &str, user: &str, client_id: &str) -> Option<(f64, Entity)> {
        let choices = |name| [Some(name), Some(DEFAULT), None];
        let pairs = choices(user).map(|user| choices(client_id).map(|client_id| (user, client_id)));
        pairs
            .as_flattened()
            .iter()
            .find_map(|&(set_user, set_client)| {
                let entity = |user: &str, client_id: &str| Entity {
                    user: set_user.map(|_| user.into()),
                    client_id: set_client.map(|_| client_id.into()),
                    ip: None,
                };
                let set_for = entity(set_user.unwrap_or_default(), set_client.unwrap_or_default());
                Some((
                    *self.by_entity.get(&set_for)?.get(key)?,
                    entity(user, client_id),
                ))
            })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_most_specific_quota_applies_in_kafkas_order() {
        let (ann, app, default) = (Some("ann"), Some("app"), Some(DEFAULT));
        let weakest_first = [
            (None, default),
            (None, app),
            (default, None),
            (default, default),
            (default, app),
            (ann, None),
            (ann, default),
            (ann, app),
        ];
        let entity = |user: Option<&str>, client_id: Option<&str>| Entity {
            user: user.map(Into::into),
            client_id: client_id.map(Into::into),
            ip: None,
        };
        let mut quotas = Quotas::default();
        for (rate, (user, client_id)) in (1..).map(f64::from).zip(weakest_first) {
            quotas.apply(entity(user, client_id).record(&[(PRODUCED.into(), rate)].into()));
            let metered = entity(user.and(ann), client_id.and(app));
            assert_eq!(quotas.rate(PRODUCED, "ann", "app"), Some((rate, metered)));
        }
        assert_eq!(quotas.rate(FETCHED, "ann", "app"), None);
    }
}
