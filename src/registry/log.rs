//! The records of the registry's topic, each one [`Entry`] as JSON. This is stored data: later releases must read it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use uuid::Uuid;

use crate::format::Format;

/// Changes that take effect together. Any node may append one, and of those that were decided on the same state only the
/// first in the log counts. So all nodes agree with no leader of their own, and an append can be repeated.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// One more than that of the state on which it was decided.
    pub sequence: u64,
    /// By this its writer knows it again.
    pub id: Uuid,
    pub changes: Vec<Change>,
}

/// For `Config` and `Mode`, no subject stands for the whole registry, and no value for its removal.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    Schema(Arc<Schema>),
    Version {
        subject: String,
        version: i32,
        id: i32,
        /// The URL of the registry that a mirror has copied it from, whose deletions it follows.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        source: Option<String>,
    },
    Deletion {
        subject: String,
        versions: Vec<i32>,
        is_permanent: bool,
    },
    Config {
        subject: Option<String>,
        config: Option<Config>,
    },
    Mode {
        subject: Option<String>,
        mode: Option<Mode>,
    },
    /// No id up to this one is given out, since another cluster may have done so.
    Reservation {
        highest_id: i32,
        /// This cluster's id, if the other is the one whose backup it was restored from.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        restored_as: Option<String>,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Schema {
    pub id: i32,
    pub guid: Uuid,
    /// A hash of the normalized text, the format, the references, the metadata and the rules.
    pub fingerprint: Uuid,
    pub format: Format,
    pub text: Box<str>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub references: Vec<Reference>,
    /// These two mean something only to clients. They are JSON.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub metadata: Option<Box<str>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rule_set: Option<Box<str>>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Reference {
    pub name: String,
    pub subject: String,
    pub version: i32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Config {
    pub level: Option<Level>,
    pub normalize: Option<bool>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Level {
    None,
    #[default]
    Backward,
    BackwardTransitive,
    Forward,
    ForwardTransitive,
    Full,
    FullTransitive,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mode {
    #[default]
    #[serde(rename = "READWRITE")]
    ReadWrite,
    #[serde(rename = "READONLY")]
    ReadOnly,
    /// For the whole registry, it overrides every subject's mode.
    #[serde(rename = "READONLY_OVERRIDE")]
    ReadOnlyOverride,
    #[serde(rename = "IMPORT")]
    Import,
}

impl Level {
    /// The new schema must read what older ones wrote.
    pub fn is_backward(self) -> bool {
        matches!(
            self,
            Self::Backward | Self::BackwardTransitive | Self::Full | Self::FullTransitive
        )
    }

    pub fn is_forward(self) -> bool {
        matches!(
            self,
            Self::Forward | Self::ForwardTransitive | Self::Full | Self::FullTransitive
        )
    }

    pub fn is_transitive(self) -> bool {
        matches!(
            self,
            Self::BackwardTransitive | Self::ForwardTransitive | Self::FullTransitive
        )
    }
}

impl Schema {
    pub(crate) fn held_bytes(&self) -> usize {
        /// The struct, and its entries in the indexes.
        const OVERHEAD: usize = 450;
        let references = self
            .references
            .iter()
            .map(|it| 200 + it.name.len() + 2 * it.subject.len());
        let attachments = self
            .metadata
            .iter()
            .chain(&self.rule_set)
            .map(|it| it.len());
        OVERHEAD + self.text.len() * 9 / 8 + references.chain(attachments).sum::<usize>()
    }

    pub(crate) fn attachments(&self) -> [Option<Value>; 2] {
        [&self.metadata, &self.rule_set].map(|it| serde_json::from_str(it.as_ref()?).ok())
    }
}
