//! Settings as they are stored: names and text.

use std::collections::BTreeMap;

use super::error::ConfigError;

/// The settings that someone gave for one topic, group or layer of the broker, in order of name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Overrides(BTreeMap<String, String>);

impl Overrides {
    pub const fn new() -> Self {
        Self(BTreeMap::new())
    }

    /// Collects a request's pairs, refusing a repeated name and a missing value.
    pub fn from_request<'a>(
        pairs: impl IntoIterator<Item = (&'a str, Option<&'a str>)>,
    ) -> Result<Self, ConfigError> {
        let mut overrides = Self::new();
        for (name, value) in pairs {
            let value = value.ok_or_else(|| ConfigError::NoValue { name: name.into() })?;
            if overrides.insert(name, value).is_some() {
                return Err(ConfigError::Repeated { name: name.into() });
            }
        }
        Ok(overrides)
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    /// Stores the value without surrounding white space, and returns the one that it replaces.
    pub fn insert(&mut self, name: impl Into<String>, value: impl AsRef<str>) -> Option<String> {
        self.0.insert(name.into(), value.as_ref().trim().into())
    }

    pub fn remove(&mut self, name: &str) -> Option<String> {
        self.0.remove(name)
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &str)> {
        self.0
            .iter()
            .map(|(name, value)| (name.as_str(), value.as_str()))
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl<N: Into<String>, V: AsRef<str>> FromIterator<(N, V)> for Overrides {
    fn from_iter<I: IntoIterator<Item = (N, V)>>(pairs: I) -> Self {
        let mut overrides = Self::new();
        for (name, value) in pairs {
            overrides.insert(name, value);
        }
        overrides
    }
}

/// One step of IncrementalAlterConfigs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Set,
    Delete,
    Append,
    Subtract,
}

impl Operation {
    pub fn from_code(code: i8) -> Option<Self> {
        [Self::Set, Self::Delete, Self::Append, Self::Subtract]
            .get(usize::try_from(code).ok()?)
            .copied()
    }
}
