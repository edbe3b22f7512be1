//! Turns a Kafka broker's `server.properties` into a settings file, with a verdict on each line.
//!
//! A line that cannot be carried over never leaves a port more open than it was: its listener is left out, or the
//! file is refused until someone has decided.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::Serialize;

use super::error::ConfigError;
use super::kafka_only::{self, Fate};
use super::properties::{self, Property};
use super::schema::Scope;
use super::serve::{HostPort, host_port, voter_list};
use super::value::{Mechanism, Scheme, TlsVersion, Value, items};
use crate::security::tls::CipherSuite;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Kept,
    Translated,
    NoMeaning,
    NotSupported,
}

impl Verdict {
    pub const ALL: [Self; 4] = [
        Self::Kept,
        Self::Translated,
        Self::NoMeaning,
        Self::NotSupported,
    ];

    pub fn words(self) -> &'static str {
        ["kept", "translated", "of no meaning here", "not supported"][self as usize]
    }
}

/// It repeats no value that it does not carry over, since that may be a secret.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Line {
    pub line: usize,
    pub name: String,
    pub verdict: Verdict,
    pub note: String,
    /// Ringlane's options and settings that stand for it.
    pub settings: BTreeMap<String, String>,
}

pub fn convert(path: &Path) -> Result<Vec<Line>, String> {
    let all = properties::read(path)?;
    let file = File(all.iter().map(|it| (it.name.as_str(), it)).collect());
    if !file.0.keys().any(|it| {
        Scope::Broker.find(it).is_ok() || *it == "node.id" || kafka_only::fate(it).is_some()
    }) {
        return Err(format!(
            "{path:?} has no setting of a Kafka broker: it must be a server.properties"
        ));
    }
    let line = |property: &Property| {
        let Outcome {
            verdict,
            note,
            settings,
        } = match file.0[&*property.name] {
            last if last.line != property.line => {
                no_meaning(format!("Line {} sets it again.", last.line))
            }
            _ => file.convert(&property.name, &property.value),
        };
        Line {
            line: property.line,
            name: property.name.clone(),
            verdict,
            note,
            settings,
        }
    };
    Ok(all.iter().map(line).collect())
}

/// The settings file, with each verdict as a comment.
pub fn to_toml(lines: &[Line]) -> String {
    let mut text = String::new();
    for Line {
        line,
        name,
        verdict,
        note,
        settings,
    } in lines
    {
        let comment = format!("# Line {line}, {name}: {}. {note}", verdict.words());
        text += &(comment.trim_end().replace(char::is_control, " ") + "\n");
        for (name, value) in settings {
            text += &format!("\"{name}\" = {}\n", toml::Value::from(value.as_str()));
        }
    }
    text
}

struct Outcome {
    verdict: Verdict,
    note: String,
    settings: BTreeMap<String, String>,
}

impl Outcome {
    fn new(verdict: Verdict, note: impl Into<String>) -> Self {
        Self {
            verdict,
            note: note.into(),
            settings: BTreeMap::new(),
        }
    }

    fn with(mut self, name: &str, value: impl ToString) -> Self {
        self.settings.insert(name.into(), value.to_string());
        self
    }
}

fn translated(note: impl Into<String>) -> Outcome {
    Outcome::new(Verdict::Translated, note)
}

fn no_meaning(note: impl Into<String>) -> Outcome {
    Outcome::new(Verdict::NoMeaning, note)
}

fn unsupported(note: impl Into<String>) -> Outcome {
    Outcome::new(Verdict::NotSupported, note)
}

struct Listener {
    /// In capitals.
    name: String,
    address: HostPort,
}

fn parse_listeners(list: &str) -> Result<Vec<Listener>, String> {
    let parse = |item: &str| {
        let (name, address) = item.split_once("://").ok_or("NAME://HOST:PORT")?;
        Ok(Listener {
            name: name.trim().to_uppercase(),
            address: host_port(address.trim())?,
        })
    };
    items(list)
        .map(parse)
        .collect::<Result<_, String>>()
        .map_err(|expected| format!("Each listener must be {expected}."))
}

/// The last line for each name.
struct File<'a>(BTreeMap<&'a str, &'a Property>);

impl File<'_> {
    fn get(&self, name: &str) -> Option<&str> {
        self.0
            .get(name)
            .map(|it| it.value.as_str())
            .filter(|it| !it.is_empty())
    }

    fn convert(&self, name: &str, value: &str) -> Outcome {
        let has_placeholder = value.contains("${");
        let outcome = match name {
            _ if has_placeholder && !matches!(kafka_only::fate(name), Some(Fate::NoMeaning(_) | Fate::Unsupported(_))) && name != "authorizer.class.name" => {
                Err("A placeholder such as ${...} is not filled in: write the value, or give it as a RINGLANE_ variable.".into())
            }
            "broker.id" if self.get("node.id").is_some() => Ok(no_meaning("node.id says the same.")),
            "node.id" | "broker.id" => value.parse::<u32>().map_err(|_| "Each node needs a number of its own, from 0 up.".into()).map(|id| {
                Outcome::new(if name == "node.id" { Verdict::Kept } else { Verdict::Translated }, "").with("node.id", id)
            }),
            "log.dir" if self.get("log.dirs").is_some() => Ok(no_meaning("log.dirs takes its place.")),
            "log.dir" | "log.dirs" => data_dir(value),
            "listeners" => self.listen(),
            "advertised.listeners" => self.advertise(value),
            "controller.quorum.voters" => self.voters(value),
            "controller.quorum.bootstrap.servers" if self.get("controller.quorum.voters").is_some() => Ok(no_meaning("controller.quorum.voters takes its place.")),
            "controller.quorum.bootstrap.servers" => Err("List the nodes that vote in `voters`, each with its id, as ID@HOST:PORT.".into()),
            "zookeeper.connect" => Err("There is no ZooKeeper: for a cluster, list three of its nodes in `voters`, as ID@HOST:PORT.".into()),
            "process.roles" if !items(value).any(|it| it == "broker") => Err("Every node stores records: convert a broker's file, and list three brokers in `voters`.".into()),
            "listener.security.protocol.map" | "controller.listener.names" => Ok(translated("It is part of `listen`.")),
            "authorizer.class.name" => Ok(authorizer(value)),
            _ if let Some(outcome) = self.login_setting(name) => outcome,
            "ssl.enabled.protocols" => Ok(supported_items::<TlsVersion>(name, value, "Clients cannot use")),
            "ssl.cipher.suites" => Ok(supported_items::<CipherSuite>(name, value, "Clients cannot use")),
            "ssl.keystore.location" if self.is_pem("ssl.keystore.type") => Ok(translated("The key must not be encrypted.").with("tls.cert", value).with("tls.key", value)),
            "ssl.keystore.location" => Err("The broker reads PEM. Export the store with `keytool -importkeystore -deststoretype PKCS12` and `openssl pkcs12 -nodes`, and give the file as tls.cert and tls.key.".into()),
            "ssl.truststore.location" | "ssl.truststore.certificates" if self.client_auth().is_none() => Ok(no_meaning("No client is asked for a certificate. For TLS between nodes, give cluster.tls.ca.")),
            "ssl.truststore.location" if self.is_pem("ssl.truststore.type") => Ok(translated("").with("tls.client.ca", value)),
            "ssl.truststore.location" => Err("The broker reads PEM. Export the store with `keytool -list -rfc`, and give the file as tls.client.ca.".into()),
            "ssl.client.auth" if let Some(strictest) = self.client_auth().filter(|it| it.name != name) => Ok(no_meaning(format!("Line {} takes its place.", strictest.line))),
            _ if self.client_auth().is_some_and(|it| it.name == name) && name != "ssl.client.auth" => {
                Ok(translated("It applies to every `ssl` listener.").with("ssl.client.auth", value))
            }
            "remote.log.storage.system.enable" if value.eq_ignore_ascii_case("true") => Ok(no_meaning("Tiered storage is built in: give `object.store` to use it.")),
            _ => plain(name, value),
        };
        outcome.unwrap_or_else(unsupported)
    }

    /// The setting about logins that a line gives, for all listeners or for one that clients use.
    fn login_setting_of<'a>(&self, name: &'a str) -> Option<&'a str> {
        let name = match name
            .strip_prefix("listener.name.")
            .and_then(|it| it.split_once('.'))
        {
            Some((listener, _)) if self.is_controllers(listener) => return None,
            Some((_, rest)) => rest.strip_prefix("oauthbearer.").unwrap_or(rest),
            None => name,
        };
        let is_general = matches!(
            name,
            "sasl.enabled.mechanisms" | "connections.max.reauth.ms" | "ssl.principal.mapping.rules"
        );
        (is_general || name.starts_with("sasl.oauthbearer.")).then_some(name)
    }

    /// Here such a setting is for all listeners, so its first line speaks for the others.
    fn login_setting(&self, name: &str) -> Option<Result<Outcome, String>> {
        let setting = self.login_setting_of(name)?;
        let mut lines = Vec::from_iter(
            self.0
                .values()
                .filter(|it| self.login_setting_of(&it.name) == Some(setting)),
        );
        lines.sort_by_key(|it| it.line);
        let (first, value) = (lines[0], &*self.0[name].value);
        let is_list = setting == "sasl.enabled.mechanisms";
        let outcome = if first.name != name {
            match is_list || first.value == value {
                true => Ok(translated(format!("It is part of line {}.", first.line))),
                false => Err(format!(
                    "All listeners have the same settings, and line {} gives another value.",
                    first.line
                )),
            }
        } else if is_list {
            let mut all = Vec::from_iter(lines.iter().flat_map(|it| items(&it.value)));
            let mut seen = BTreeSet::new();
            all.retain(|it| seen.insert(*it));
            Ok(supported_items::<Mechanism>(
                setting,
                &all.join(","),
                "Clients cannot log in with",
            ))
        } else {
            plain(setting, value)
        };
        let is_widened = name != setting || (is_list && lines.len() > 1);
        Some(outcome.map(|it| match it.verdict {
            Verdict::Kept if is_widened => Outcome {
                settings: it.settings,
                ..translated("It applies to every listener.")
            },
            _ => it,
        }))
    }

    fn is_pem(&self, name: &str) -> bool {
        self.get(name)
            .is_some_and(|it| it.eq_ignore_ascii_case("PEM"))
    }

    /// The line that asks most strictly for clients' certificates, on any of their listeners.
    fn client_auth(&self) -> Option<&Property> {
        let listener_of = |name: &str| {
            Some(
                name.strip_prefix("listener.name.")?
                    .strip_suffix(".ssl.client.auth")?
                    .to_uppercase(),
            )
        };
        let applies = |it: &&&Property| {
            it.name == "ssl.client.auth"
                || listener_of(&it.name).is_some_and(|it| !self.is_controllers(&it))
        };
        let asking = |level: &str| {
            self.0
                .values()
                .rev()
                .filter(applies)
                .find(|it| it.value.eq_ignore_ascii_case(level))
                .copied()
        };
        asking("required").or_else(|| asking("requested"))
    }

    fn is_controllers(&self, listener: &str) -> bool {
        items(self.get("controller.listener.names").unwrap_or_default())
            .any(|it| it.eq_ignore_ascii_case(listener))
    }

    fn scheme(&self, listener: &str) -> Result<Scheme, String> {
        let pairs = items(
            self.get("listener.security.protocol.map")
                .unwrap_or_default(),
        );
        let mapped = pairs
            .filter_map(|it| it.split_once(':'))
            .find(|(name, _)| name.trim().eq_ignore_ascii_case(listener));
        Scheme::from_name(mapped.map_or(listener, |(_, protocol)| protocol.trim()))
            .ok_or_else(|| format!("listener.security.protocol.map gives {listener} no protocol."))
    }

    /// Those of clients, and the first of controllers.
    fn listeners(&self) -> Result<(Vec<Listener>, Option<Listener>), String> {
        let all = parse_listeners(self.get("listeners").unwrap_or("PLAINTEXT://:9092"))?;
        let (controllers, clients): (Vec<_>, _) = all
            .into_iter()
            .partition(|it| self.is_controllers(&it.name));
        Ok((clients, controllers.into_iter().next()))
    }

    fn listen_value(&self, clients: &[Listener]) -> Result<String, String> {
        let each = |it: &Listener| {
            Ok(format!(
                "{}://{}",
                self.scheme(&it.name)?.name(),
                it.address
            ))
        };
        match clients
            .iter()
            .map(each)
            .collect::<Result<Vec<_>, String>>()?
        {
            none if none.is_empty() => Err("It has no listener for clients.".into()),
            all => Ok(all.join(",")),
        }
    }

    fn listen(&self) -> Result<Outcome, String> {
        let (clients, controller) = self.listeners()?;
        let outcome = translated("").with("listen", self.listen_value(&clients)?);
        let has_voters = self
            .get("controller.quorum.voters")
            .is_some_and(|it| self.voters(it).is_ok());
        Ok(match controller.filter(|_| has_voters) {
            Some(Listener { name, address })
                if self.scheme(&name).unwrap_or(Scheme::Plaintext) != Scheme::Plaintext =>
            {
                Outcome {
                    verdict: Verdict::NotSupported,
                    note: format!(
                        "The protection of {name} is not carried over. Protect the cluster port with cluster.secret and cluster.tls.ca."
                    ),
                    ..outcome.with("cluster.listen", address)
                }
            }
            Some(Listener { address, .. }) => outcome.with("cluster.listen", address),
            None => outcome,
        })
    }

    fn advertise(&self, list: &str) -> Result<Outcome, String> {
        let (advertised, (clients, _)) = (parse_listeners(list)?, self.listeners()?);
        let addresses = Vec::from_iter(clients.iter().map(|own| {
            &advertised
                .iter()
                .find(|it| it.name == own.name)
                .unwrap_or(own)
                .address
        }));
        let listen = self.listen_value(&clients)?;
        if addresses.iter().all(|it| it.is_wildcard()) {
            return Ok(no_meaning(
                "A listener on all interfaces advertises the host's name.",
            ));
        } else if addresses.iter().any(|it| it.is_wildcard()) {
            return Err("`advertise` needs a host for each listener.".into());
        }
        let outcome = translated("").with(
            "advertise",
            Vec::from_iter(addresses.iter().map(ToString::to_string)).join(","),
        );
        // Kafka listens on all interfaces by default, and Ringlane on loopback.
        Ok(match self.get("listeners") {
            Some(_) => outcome,
            None => outcome.with("listen", listen),
        })
    }

    fn voters(&self, list: &str) -> Result<Outcome, String> {
        let voters = voter_list(list).map_err(|expected| format!("It must be {expected}."))?;
        let own = self
            .get("node.id")
            .or(self.get("broker.id"))
            .and_then(|it| it.parse().ok());
        match own.is_some_and(|it| voters.contains_key(&it)) {
            true => Ok(translated("").with("voters", list)),
            false => Err("There are no separate controllers: list three of the brokers in `voters`, as ID@HOST:PORT. Until then this node is a cluster of its own.".into()),
        }
    }
}

fn data_dir(list: &str) -> Result<Outcome, String> {
    const OWN: &str = "Ringlane refuses a directory that holds Kafka's files, so change this if Kafka has used it.";
    let first = items(list).next().ok_or("It names no directory.")?;
    let outcome = match items(list).count() {
        1 => translated(OWN),
        _ => unsupported(format!(
            "A node has one data directory, so only the first is used: join the disks with LVM or RAID. {OWN}"
        )),
    };
    Ok(outcome.with("data.dir", first))
}

fn authorizer(class: &str) -> Outcome {
    let outcome = match class.rsplit('.').next() {
        Some("") => return no_meaning("There is no authorizer by default."),
        Some("StandardAuthorizer" | "AclAuthorizer" | "SimpleAclAuthorizer") => translated(""),
        _ => unsupported(
            "Ringlane runs no Java plug-ins. Its own authorizer takes that place, and refuses whatever no ACL allows.",
        ),
    };
    outcome.with("authorizer.enable", true)
}

/// Keeps the items of a list that are supported.
fn supported_items<T: Value>(name: &str, list: &str, refusal: &str) -> Outcome {
    let (known, others): (Vec<_>, Vec<_>) = items(list).partition(|it| T::parse(it).is_some());
    let outcome = match others.is_empty() {
        true => Outcome::new(Verdict::Kept, ""),
        false => unsupported(format!("{refusal} {}.", others.join(" or "))),
    };
    match known.is_empty() {
        true => outcome,
        false => outcome.with(name, known.join(",")),
    }
}

/// A line that depends on no other.
fn plain(name: &str, value: &str) -> Result<Outcome, String> {
    match (Scope::Broker.find(name), kafka_only::fate(name)) {
        (Ok(setting), _) if !setting.honoured => Ok(no_meaning(&setting.meaning)),
        (Ok(setting), _) => match setting.check(value) {
            Ok(()) => Ok(Outcome::new(Verdict::Kept, "").with(name, value)),
            Err(ConfigError::Invalid { expected, .. }) if value.contains('#') => Err(format!(
                "It must be {expected}. A comment needs a line of its own."
            )),
            Err(error) => Err(format!("It has an {error}.")),
        },
        (_, Some(Fate::NoMeaning(reason))) => Ok(no_meaning(reason)),
        (_, Some(Fate::Unsupported(reason))) => Err(reason.into()),
        (_, Some(Fate::Replaced(option))) => {
            Err(format!("Save it in a PEM file, and give that as {option}."))
        }
        (
            Err(ConfigError::Unknown {
                nearest: Some(nearest),
                ..
            }),
            None,
        ) => Err(format!(
            "Kafka does not know it either. Did you mean {nearest}?"
        )),
        (Err(_), None) => Err("Kafka does not know it either.".into()),
    }
}
