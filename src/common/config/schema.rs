//! What a row of the table says, and the macro that turns rows into a struct and a list.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::LazyLock;

use super::error::{ConfigError, nearest};
use super::table::{BrokerSettings, GroupSettings, TopicSettings};
use super::value::{Kind, Value};

/// Kafka's limit on a setting's value.
const MAX_VALUE_BYTES: usize = i16::MAX as usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Broker,
    Topic,
    Group,
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Broker => "broker",
            Self::Topic => "topic",
            Self::Group => "group",
        })
    }
}

/// How a setting must compare with another.
#[derive(Clone, Copy, Debug)]
pub(super) enum Relation {
    AtLeast,
    AtMost,
    Below,
}

impl Relation {
    pub fn holds(self, value: i64, other: i64) -> bool {
        match self {
            Self::AtLeast => value >= other,
            Self::AtMost => value <= other,
            Self::Below => value < other,
        }
    }

    pub fn words(self) -> &'static str {
        match self {
            Self::AtLeast => "at least",
            Self::AtMost => "at most",
            Self::Below => "below",
        }
    }
}

#[derive(Clone, Debug)]
pub(super) struct Setting {
    pub name: String,
    pub kind: Kind,
    pub default: Option<String>,
    pub meaning: String,
    /// False for a setting that is accepted and has no effect.
    pub honoured: bool,
    /// Whether a broker setting can change at run time. Topic and group settings always can.
    pub dynamic: bool,
    /// The broker settings that this setting defaults from, in order of precedence, each with the size of its
    /// unit.
    pub inherits: Vec<(&'static str, i64)>,
    /// True for a broker setting that exists as the default of a topic or group setting.
    pub derived: bool,
    pub relations: Vec<(Relation, &'static str)>,
    min: Option<i64>,
    max: Option<i64>,
    parses: fn(&str) -> bool,
    pub expected: fn() -> String,
}

impl Setting {
    pub fn new<T: Value>(
        field: &str,
        default: Option<&str>,
        meaning: &str,
        honoured: bool,
    ) -> Self {
        Self {
            name: field.replace('_', "."),
            kind: T::KIND,
            default: default.map(Into::into),
            meaning: meaning.into(),
            honoured,
            dynamic: false,
            inherits: Vec::new(),
            derived: false,
            relations: Vec::new(),
            min: None,
            max: None,
            parses: |text| T::parse(text).is_some(),
            expected: T::expected,
        }
    }

    pub fn min(mut self, min: i64) -> Self {
        self.min = Some(min);
        self
    }

    pub fn range(mut self, min: i64, max: i64) -> Self {
        self.max = Some(max);
        self.min(min)
    }

    /// On a topic or group setting, this applies to the broker setting that it defaults from.
    pub fn dynamic(mut self) -> Self {
        self.dynamic = true;
        self
    }

    /// Declares the broker setting that this one defaults from, with the same type and bounds.
    pub fn broker(self, name: &'static str) -> Self {
        self.or_in_units(name, 1)
    }

    /// Declares a further broker setting, in a coarser unit, that counts when the earlier are unset.
    pub fn or_in_units(mut self, name: &'static str, unit: i64) -> Self {
        self.inherits.push((name, unit));
        self
    }

    /// `other` is a setting of the same scope, or of the broker.
    pub fn must_be(mut self, relation: Relation, other: &'static str) -> Self {
        self.relations.push((relation, other));
        self
    }

    pub fn bounds(&self) -> Option<String> {
        match (self.min?, self.max) {
            (min, Some(max)) => Some(format!("from {min} to {max}")),
            (min, None) => Some(format!("at least {min}")),
        }
    }

    pub fn check(&self, value: &str) -> Result<(), ConfigError> {
        let in_bounds = || {
            value.parse::<f64>().is_ok_and(|number| {
                self.min.is_none_or(|min| number >= min as f64)
                    && self.max.is_none_or(|max| number <= max as f64)
            })
        };
        let expected = if value.len() > MAX_VALUE_BYTES {
            Some(format!("at most {MAX_VALUE_BYTES} bytes long"))
        } else if !(self.parses)(value) {
            Some((self.expected)())
        } else if self.min.is_some() && !in_bounds() {
            self.bounds()
        } else {
            None
        };
        expected.map_or(Ok(()), |expected| Err(self.invalid(value, expected)))
    }

    pub fn invalid(&self, value: &str, expected: String) -> ConfigError {
        ConfigError::Invalid {
            name: self.name.clone(),
            value: value.into(),
            expected,
        }
    }

    /// The broker settings that this topic or group setting declares. As in Kafka, the one in the
    /// coarsest unit carries the default.
    fn broker_rows(&self, scope: Scope) -> impl Iterator<Item = Setting> {
        self.inherits
            .iter()
            .enumerate()
            .map(move |(position, &(name, unit))| {
                let mut row = self.clone();
                row.name = name.into();
                row.meaning = format!(
                    "Default for the {scope} setting `{}`. {}",
                    self.name, self.meaning
                );
                row.derived = true;
                row.inherits.clear();
                for (_, other) in &mut row.relations {
                    if let Some(sibling) = scope.rows().get(*other) {
                        *other = sibling.inherits[0].0;
                    }
                }
                if position + 1 < self.inherits.len() {
                    row.default = None;
                }
                if unit > 1 {
                    let in_unit =
                        |text: String| i64::parse(&text).map(|number| (number / unit).to_string());
                    row.default = row.default.and_then(in_unit);
                    (row.kind, row.dynamic) = (Kind::Int, false);
                    row.parses = |text| i32::parse(text).is_some();
                    row.expected = i32::expected;
                }
                row
            })
    }
}

type Rows = BTreeMap<String, Setting>;

fn by_name(rows: impl IntoIterator<Item = Setting>) -> Rows {
    let mut named = Rows::new();
    for row in rows {
        let earlier = named.insert(row.name.clone(), row);
        assert!(earlier.is_none(), "declared twice: {earlier:?}");
    }
    named
}

impl Scope {
    /// The name of every setting that is accepted in this scope.
    pub fn names(self) -> impl Iterator<Item = &'static str> {
        self.rows().keys().map(String::as_str)
    }

    pub(super) fn rows(self) -> &'static Rows {
        static TOPIC: LazyLock<Rows> = LazyLock::new(|| by_name(TopicSettings::rows()));
        static GROUP: LazyLock<Rows> = LazyLock::new(|| by_name(GroupSettings::rows()));
        static BROKER: LazyLock<Rows> = LazyLock::new(|| {
            let derived = [Scope::Topic, Scope::Group].into_iter().flat_map(|scope| {
                scope
                    .rows()
                    .values()
                    .flat_map(move |row| row.broker_rows(scope))
            });
            by_name(BrokerSettings::rows().into_iter().chain(derived))
        });
        match self {
            Self::Broker => &BROKER,
            Self::Topic => &TOPIC,
            Self::Group => &GROUP,
        }
    }

    pub(super) fn find(self, name: &str) -> Result<&'static Setting, ConfigError> {
        let rows = self.rows();
        rows.get(name).ok_or_else(|| {
            // A name from the wrong scope is a more common mistake than a typo, so that is suggested first.
            let counterpart = match self {
                Self::Broker => [Self::Topic, Self::Group]
                    .into_iter()
                    .find_map(|scope| Some(scope.rows().get(name)?.inherits.first()?.0)),
                _ => rows
                    .values()
                    .find(|row| {
                        row.inherits
                            .first()
                            .is_some_and(|(broker, _)| *broker == name)
                    })
                    .map(|row| row.name.as_str()),
            };
            ConfigError::Unknown {
                scope: self,
                name: name.into(),
                nearest: counterpart
                    .or_else(|| nearest(name, rows.keys().map(String::as_str)))
                    .map(Into::into),
            }
        })
    }
}

/// Declares the settings of one scope. A row reads `name: Type = "default", "meaning", modifiers;`,
/// where the modifiers are methods of [`Setting`]. Only honoured rows become fields.
macro_rules! settings {
    (
        $(#[$doc:meta])*
        $struct:ident in $scope:expr;
        honoured { $($field:ident: $type:ty $(= $default:literal)?, $meaning:literal $(, $with:ident $args:tt)*;)* }
        no effect { $($reason:literal {
            $($name:ident: $inert_type:ty $(= $inert_default:literal)? $(, $inert_with:ident $inert_args:tt)*;)*
        })* }
    ) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq)]
        pub struct $struct {
            $(#[doc = $meaning] pub $field: $type,)*
        }

        impl $struct {
            pub(super) fn rows() -> Vec<Setting> {
                vec![
                    $(Setting::new::<$type>(stringify!($field), None$(.or(Some($default)))?, $meaning, true)
                        $(.$with $args)*,)*
                    $($(Setting::new::<$inert_type>(stringify!($name), None$(.or(Some($inert_default)))?, $reason, false)
                        $(.$inert_with $inert_args)*,)*)*
                ]
            }

            pub(super) fn resolve(layers: &Layers, own: &Overrides) -> Self {
                Self { $($field: layers.typed($scope, stringify!($field), own),)* }
            }
        }

        impl Default for $struct {
            fn default() -> Self {
                Self::resolve(&Layers::default(), &Overrides::new())
            }
        }
    };
}

pub(super) use settings;
