//! Finds the value in force for a setting, and checks changes against the other layers.

use std::borrow::Cow;
use std::collections::BTreeSet;

use super::error::ConfigError;
use super::overrides::{Operation, Overrides};
use super::schema::{Scope, Setting};
use super::table::{BrokerSettings, GroupSettings, TopicSettings};
use super::value::{Kind, Value, items};

static NO_OVERRIDES: Overrides = Overrides::new();

/// Where a value comes from. `as i8` gives its code in DescribeConfigs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i8)]
pub enum Source {
    Topic = 1,
    Node = 2,
    Cluster = 3,
    Startup = 4,
    Default = 5,
    Group = 8,
}

/// The broker's settings as given, weakest first. A topic's or group's own beat them all.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Layers {
    /// How many copies the defaults are to count on: see [`Layers::fitted_to`].
    pub copies: usize,
    /// From flags, variables and the file.
    pub startup: Overrides,
    /// Set at run time for every broker.
    pub cluster: Overrides,
    /// Set at run time for this broker.
    pub node: Overrides,
}

/// One value given for a setting, under its own name or that of a broker setting it inherits.
pub(super) struct Candidate<'a> {
    pub name: &'static str,
    pub text: &'a str,
    pub source: Source,
    unit: i64,
}

impl<'a> Candidate<'a> {
    /// The text in the unit of the setting that was asked for.
    pub fn value(&self) -> Cow<'a, str> {
        match i64::parse(self.text) {
            // -1 means "no limit" in every unit.
            Some(count) if self.unit > 1 && count >= 0 => {
                count.saturating_mul(self.unit).to_string().into()
            }
            _ => self.text.into(),
        }
    }
}

impl Layers {
    /// With the defaults of replication that suit this many voters, or a topic of this many replicas.
    pub fn fitted_to(&self, copies: usize) -> Self {
        Self {
            copies,
            ..self.clone()
        }
    }

    /// `min.insync.replicas` of a topic, unless it is left to the default.
    pub fn given_min_isr(&self, own: &Overrides) -> Option<usize> {
        let setting = &Scope::Topic.rows()["min.insync.replicas"];
        let given = self
            .candidates(Scope::Topic, setting, own)
            .find(|candidate| candidate.source != Source::Default)?;
        i32::parse(given.text).map(|count| count as usize)
    }

    pub(super) fn default_of(&self, setting: &'static Setting) -> Option<&'static str> {
        match (setting.name.as_str(), self.copies) {
            ("min.insync.replicas", 3..) => Some("2"),
            (name, 2) if name.ends_with(".replication.factor") => Some("2"),
            (name, 3..) if name.ends_with(".replication.factor") => Some("3"),
            _ => setting.default.as_deref(),
        }
    }

    pub fn broker(&self) -> BrokerSettings {
        BrokerSettings::resolve(self, &NO_OVERRIDES)
    }

    pub fn topic(&self, own: &Overrides) -> TopicSettings {
        TopicSettings::resolve(self, own)
    }

    pub fn group(&self, own: &Overrides) -> GroupSettings {
        GroupSettings::resolve(self, own)
    }

    /// Checks a complete set of run-time overrides: a topic's, a group's, or for `Scope::Broker` a
    /// new `cluster` or `node` layer, whose values are compared as if they beat all others.
    pub fn validate(&self, scope: Scope, overrides: &Overrides) -> Result<(), ConfigError> {
        for (name, value) in overrides.iter() {
            changeable(scope, name)?.check(value)?;
        }
        self.check_relations(scope, overrides)
    }

    /// Applies IncrementalAlterConfigs' steps to `current`, and returns the validated result.
    pub fn alter<'a>(
        &self,
        scope: Scope,
        current: &Overrides,
        steps: impl IntoIterator<Item = (&'a str, Operation, Option<&'a str>)>,
    ) -> Result<Overrides, ConfigError> {
        let mut altered = current.clone();
        let mut seen = BTreeSet::new();
        for (name, operation, value) in steps {
            if !seen.insert(name) {
                return Err(ConfigError::Repeated { name: name.into() });
            }
            // Any stored name can be deleted, even one that this version does not know.
            if operation == Operation::Delete && altered.remove(name).is_some() {
                continue;
            }
            let setting = changeable(scope, name)?;
            match (operation, value) {
                (Operation::Delete, _) => {}
                (_, None) => return Err(ConfigError::NoValue { name: name.into() }),
                (Operation::Set, Some(value)) => drop(altered.insert(name, value)),
                _ if setting.kind != Kind::List => {
                    return Err(ConfigError::NotAList { name: name.into() });
                }
                (_, Some(value)) => {
                    setting.check(value)?;
                    let before = self.value(scope, setting, current).unwrap_or_default();
                    altered.insert(name, edit_list(&before, operation, value));
                }
            }
        }
        self.validate(scope, &altered)?;
        Ok(altered)
    }

    pub(super) fn check_relations(&self, scope: Scope, own: &Overrides) -> Result<(), ConfigError> {
        self.broken_relations(scope, own)
            .into_iter()
            .next()
            .map_or(Ok(()), Err)
    }

    pub(super) fn broken_relations(&self, scope: Scope, own: &Overrides) -> Vec<ConfigError> {
        let number = |name: &str| {
            let (scope, own) = match scope.rows().contains_key(name) {
                true => (scope, own),
                false => (Scope::Broker, &NO_OVERRIDES),
            };
            self.typed::<i64>(scope, name, own)
        };
        let mut broken = Vec::new();
        for setting in scope.rows().values() {
            for &(relation, other) in &setting.relations {
                let (value, bound) = (number(&setting.name), number(other));
                if !relation.holds(value, bound) {
                    let expected = format!("{} {other}, which is {bound}", relation.words());
                    broken.push(setting.invalid(&value.to_string(), expected));
                }
            }
        }
        broken
    }

    /// Every value given for `setting`, strongest first. As in Kafka, the name decides before the
    /// layer: `log.retention.ms` from the file beats `log.retention.hours` from anywhere.
    ///
    /// A stored value that this version would refuse is passed over, so reading never fails.
    pub(super) fn candidates<'a>(
        &'a self,
        scope: Scope,
        setting: &'static Setting,
        own: &'a Overrides,
    ) -> impl Iterator<Item = Candidate<'a>> {
        let candidate = |row: &'static Setting, text: Option<&'a str>, source, unit| {
            let text = text.filter(|text| row.check(text).is_ok())?;
            Some(Candidate {
                name: &row.name,
                text,
                source,
                unit,
            })
        };
        let (own_source, itself) = match scope {
            Scope::Broker => (Source::Node, Some((setting, 1))),
            Scope::Topic => (Source::Topic, None),
            Scope::Group => (Source::Group, None),
        };
        let inherited = setting
            .inherits
            .iter()
            .map(|&(name, unit)| (&Scope::Broker.rows()[name], unit));
        let from_broker = itself
            .into_iter()
            .chain(inherited)
            .flat_map(move |(row, unit)| {
                [
                    (self.node.get(&row.name), Source::Node),
                    (self.cluster.get(&row.name), Source::Cluster),
                    (self.startup.get(&row.name), Source::Startup),
                    (self.default_of(row), Source::Default),
                ]
                .into_iter()
                .filter_map(move |(text, source)| candidate(row, text, source, unit))
            });
        candidate(setting, own.get(&setting.name), own_source, 1)
            .into_iter()
            .chain(from_broker)
    }

    pub(super) fn value<'a>(
        &'a self,
        scope: Scope,
        setting: &'static Setting,
        own: &'a Overrides,
    ) -> Option<Cow<'a, str>> {
        let strongest = self.candidates(scope, setting, own).next();
        strongest
            .map(|candidate| candidate.value())
            .or(setting.default.as_deref().map(Cow::from))
    }

    pub(super) fn typed<T: Value>(&self, scope: Scope, field: &str, own: &Overrides) -> T {
        let setting = &scope.rows()[&field.replace('_', ".")];
        self.value(scope, setting, own)
            .map_or_else(T::unset, |text| T::parse(&text))
            .expect("the table gives every setting a valid default, or an optional type")
    }
}

impl Scope {
    /// Whether a client may change the setting. No such setting is a secret.
    pub fn is_changeable(self, name: &str) -> bool {
        self.rows()
            .get(name)
            .is_some_and(|it| self != Self::Broker || it.dynamic)
    }
}

fn changeable(scope: Scope, name: &str) -> Result<&'static Setting, ConfigError> {
    let setting = scope.find(name)?;
    if scope == Scope::Broker && !setting.dynamic {
        return Err(ConfigError::StartupOnly { name: name.into() });
    }
    Ok(setting)
}

fn edit_list(list: &str, operation: Operation, given: &str) -> String {
    let mut skipped = BTreeSet::new();
    if operation == Operation::Subtract {
        skipped.extend(items(given));
    }
    let kept: Vec<&str> = items(list)
        .chain(items(given))
        .filter(|item| skipped.insert(item))
        .collect();
    kept.join(",")
}
