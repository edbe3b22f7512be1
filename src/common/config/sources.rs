//! Gathers what is given at start-up, from the file, the variables and the flags, into one map.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use super::error::{ConfigError, nearest, quote};
use super::kafka_only;
use super::object_store::StoreUrl;
use super::properties::{self, Property};
use super::schema::Scope;
use super::units::in_plain_units;

pub(super) const VARIABLE_PREFIX: &str = "RINGLANE_";
const MAX_FILE_BYTES: u64 = 1 << 20;

/// Options of `serve` that the file and the variables can give too.
pub(super) const OPTIONS: [&str; 24] = [
    "data.dir",
    "listen",
    "advertise",
    "admin.listen",
    "registry.listen",
    "shards",
    "cpus",
    "memory",
    "io.uring",
    "node.id",
    "cluster.listen",
    "cluster.advertise",
    "voters",
    "object.store",
    "restore.from",
    "restore.point",
    "tls.cert",
    "tls.key",
    "tls.client.ca",
    "cluster.tls.ca",
    "cluster.secret",
    "cluster.previous.secret",
    "cluster.optional",
    "bootstrap.user",
];

/// Variables of the other commands, which a shell may have set for them.
const CLIENT_VARIABLES: [&str; 11] = [
    "bootstrap",
    "command_config",
    "oauth_ca",
    "oauth_client_id",
    "oauth_client_secret",
    "oauth_scope",
    "oauth_token_endpoint",
    "oauth_token_file",
    "password",
    "tls_ca",
    "user",
];

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{origin}: {cause}")]
pub struct StartupError {
    /// The flag, variable or file at fault.
    origin: String,
    cause: String,
}

impl StartupError {
    fn new(origin: impl Into<String>, cause: impl ToString) -> Self {
        Self {
            origin: origin.into(),
            cause: cause.to_string(),
        }
    }
}

pub(super) struct Given {
    pub text: String,
    pub origin: String,
}

/// Options and broker settings by name. A later source replaces an earlier one.
#[derive(Default)]
pub(super) struct Sources {
    pub given: BTreeMap<String, Given>,
    pub warnings: Vec<String>,
    pub problems: Vec<StartupError>,
    /// The names whose values were refused.
    refused: BTreeSet<String>,
}

impl Sources {
    pub fn refuse(&mut self, origin: impl Into<String>, cause: impl ToString) {
        self.problems.push(StartupError::new(origin, cause));
    }

    /// As [`Self::refuse`], for a problem that may only follow from a value of `names` that has been refused.
    pub fn refuse_unless(
        &mut self,
        names: &[&str],
        origin: impl Into<String>,
        cause: impl ToString,
    ) {
        if !names.iter().any(|it| self.refused.contains(*it)) {
            self.refuse(origin, cause);
        }
    }

    pub fn add(&mut self, name: &str, text: &str, origin: &str) {
        match known_name(name) {
            Ok(name) => {
                let (text, origin) = (in_plain_units(&name, text.trim()), origin.into());
                self.given.insert(name, Given { text, origin });
            }
            Err(problem) => self.refuse(origin, problem),
        }
    }

    pub fn add_file(&mut self, path: &Path) {
        let origin = format!("settings file {path:?}");
        let (mut pairs, mut problems) = (BTreeMap::new(), Vec::new());
        match read_toml(path) {
            Ok(table) => flatten("", &table, &mut pairs, &mut problems),
            Err(problem) => {
                problems.push(problem);
                // The file may have had any of them.
                self.refused.extend(OPTIONS.map(Into::into));
            }
        }
        problems.into_iter().for_each(|it| self.refuse(&origin, it));
        pairs
            .iter()
            .for_each(|(name, text)| self.add(name, text, &origin));
    }

    /// An unknown variable only warns, because Kubernetes sets some for every service.
    pub fn add_variables(&mut self, variables: &BTreeMap<String, OsString>) {
        for (variable, value) in variables {
            let name = variable[VARIABLE_PREFIX.len()..].to_ascii_lowercase();
            match (known_name(&name), value.to_str()) {
                // Templates leave a variable empty to mean that it is not set.
                (Ok(_), Some("")) => {}
                (Ok(name), Some(text)) => self.add(&name, text, variable),
                (Ok(_), None) => self.refuse(variable, "not valid UTF-8"),
                (Err(_), _) if CLIENT_VARIABLES.contains(&name.as_str()) => {}
                (Err(error), _) => self.warnings.push(format!(
                    "ignoring the variable {}: {error}",
                    quote(variable)
                )),
            }
        }
    }

    /// As [`Self::take`], but a problem does not repeat the value, which may hold a secret.
    pub fn take_secret<T>(
        &mut self,
        name: &str,
        parse: impl FnOnce(&str) -> Result<T, String>,
    ) -> Option<T> {
        let Given { text, origin } = self.given.remove(name)?;
        parse(&text)
            .map_err(|problem| {
                self.refused.insert(name.into());
                self.refuse(origin, problem);
            })
            .ok()
    }

    pub fn take_url(&mut self, name: &str) -> Option<StoreUrl> {
        self.take_secret(name, |text| {
            text.parse()
                .map_err(|expected| format!("{name} must be {expected}"))
        })
    }

    /// Removes an option and reads it. `parse` fails with what the option must be.
    pub fn take<T>(
        &mut self,
        name: &str,
        parse: impl FnOnce(&str) -> Result<T, String>,
    ) -> Option<T> {
        self.take_secret(name, |text| {
            parse(text).map_err(|expected| {
                ConfigError::Invalid {
                    name: name.into(),
                    value: text.into(),
                    expected,
                }
                .to_string()
            })
        })
    }

    pub fn take_path(&mut self, name: &str) -> Option<PathBuf> {
        self.take(name, |text| match text {
            "" => Err("a path".into()),
            _ => Ok(text.into()),
        })
    }
}

/// `data-dir`, `data_dir` and `data.dir` are one name, as the flag, the variable and Kafka spell it.
fn dotted(name: &str) -> String {
    name.trim().replace(['-', '_'], ".")
}

fn known_name(spelled: &str) -> Result<String, String> {
    let name = dotted(spelled);
    if OPTIONS.contains(&name.as_str()) {
        return Ok(name);
    }
    let mut error = match Scope::Broker.find(&name) {
        Ok(_) => return Ok(name),
        Err(error) => error,
    };
    if let Some(advice) = kafka_only::advice(&name) {
        return Err(format!("{} is a setting of Kafka's{advice}", quote(&name)));
    } else if let ConfigError::Unknown {
        nearest: suggestion,
        ..
    } = &mut error
        && let Some(option) = nearest(&name, OPTIONS.into_iter().chain(suggestion.as_deref()))
    {
        *suggestion = Some(option.into());
    }
    Err(error.to_string())
}

/// Whether a file that is not TOML is meant for Kafka.
fn is_kafkas(path: &Path, text: &str) -> bool {
    let is_kafka_only =
        |it: &Property| known_name(&it.name).is_err() && kafka_only::advice(&it.name).is_some();
    path.extension().is_some_and(|it| it == "properties")
        || properties::parse(text).is_ok_and(|all| all.iter().any(is_kafka_only))
}

fn read_toml(path: &Path) -> Result<toml::Table, String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| error.to_string())?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(format!("larger than {MAX_FILE_BYTES} bytes"));
    }
    let (text, encoding, malformed) = encoding_rs::UTF_8.decode(&bytes);
    if malformed {
        return Err(format!("not valid {}; save it as UTF-8", encoding.name()));
    }
    text.parse().map_err(|error: toml::de::Error| {
        if is_kafkas(path, &text) {
            return format!("it is in Kafka's format, and not TOML: `ringlane config convert {}` prints the file to use", path.display());
        }
        let start = error.span().map_or(0, |span| span.start);
        let line = text
            .bytes()
            .take(start)
            .filter(|byte| *byte == b'\n')
            .count();
        let shown = text.lines().nth(line).unwrap_or_default();
        // The line is cut after "user", because `bootstrap.user` holds a password.
        let shown = quote(shown.split_inclusive("user").next().unwrap_or_default());
        format!(
            "not valid TOML at line {}, {shown}: {}",
            line + 1,
            error.message()
        )
    })
}

fn flatten(
    prefix: &str,
    table: &toml::Table,
    pairs: &mut BTreeMap<String, String>,
    problems: &mut Vec<String>,
) {
    for (key, value) in table {
        let name = format!("{prefix}{}", dotted(key));
        let text = match value {
            toml::Value::Table(inner) => {
                flatten(&format!("{name}."), inner, pairs, problems);
                continue;
            }
            toml::Value::Array(items) => items
                .iter()
                .map(scalar)
                .collect::<Option<Vec<_>>>()
                .map(|items| items.join(",")),
            _ => scalar(value),
        };
        match text.map(|text| pairs.insert(name.clone(), text)) {
            None => problems.push(format!(
                "{} must be text, a number, a boolean or a list of those",
                quote(&name)
            )),
            Some(Some(_)) => problems.push(ConfigError::Repeated { name }.to_string()),
            Some(None) => {}
        }
    }
}

fn scalar(value: &toml::Value) -> Option<String> {
    match value {
        toml::Value::String(text) => Some(text.clone()),
        toml::Value::Integer(number) => Some(number.to_string()),
        toml::Value::Float(number) => Some(number.to_string()),
        toml::Value::Boolean(flag) => Some(flag.to_string()),
        _ => None,
    }
}
