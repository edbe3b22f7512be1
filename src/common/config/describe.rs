//! Settings as DescribeConfigs reports them. None is sensitive.

use super::layers::{Layers, Source};
use super::overrides::Overrides;
use super::schema::{Scope, Setting};
use super::value::Kind;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Description {
    pub name: &'static str,
    pub value: Option<String>,
    pub source: Source,
    pub kind: Kind,
    pub read_only: bool,
    /// Every value given for the setting, in order of precedence (KIP-226).
    pub synonyms: Vec<Synonym>,
    pub documentation: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Synonym {
    pub name: &'static str,
    pub value: String,
    pub source: Source,
}

impl Layers {
    /// Every setting of `scope`, in order of name. `own` holds the topic's or group's overrides,
    /// and is empty for the broker. As in Kafka, only a broker's settings are listed without a value.
    pub fn describe(&self, scope: Scope, own: &Overrides) -> Vec<Description> {
        scope
            .rows()
            .values()
            .map(|setting| self.describe_one(scope, setting, own))
            .filter(|description| scope == Scope::Broker || description.value.is_some())
            .collect()
    }

    /// Only what is set for every broker: the answer for the broker resource with an empty name.
    pub fn describe_cluster(&self) -> Vec<Description> {
        let alone = Self {
            cluster: self.cluster.clone(),
            ..Self::default()
        };
        let mut descriptions = alone.describe(Scope::Broker, &Overrides::new());
        descriptions.retain(|description| description.source == Source::Cluster);
        descriptions
    }

    fn describe_one(
        &self,
        scope: Scope,
        setting: &'static Setting,
        own: &Overrides,
    ) -> Description {
        let synonyms: Vec<Synonym> = self
            .candidates(scope, setting, own)
            .map(|candidate| Synonym {
                name: candidate.name,
                value: candidate.text.into(),
                source: candidate.source,
            })
            .collect();
        Description {
            name: &setting.name,
            value: self
                .value(scope, setting, own)
                .map(|value| match setting.kind {
                    Kind::Boolean => value.to_ascii_lowercase(),
                    _ => value.into_owned(),
                }),
            source: synonyms
                .first()
                .map_or(Source::Default, |synonym| synonym.source),
            kind: setting.kind,
            read_only: scope == Scope::Broker && !setting.dynamic,
            synonyms,
            documentation: match setting.honoured {
                true => setting.meaning.clone(),
                false => format!("No effect in Ringlane. {}", setting.meaning),
            },
        }
    }
}
