//! What a member reads: topics by name, and perhaps by a regular expression.

use std::collections::BTreeSet;

use uuid::Uuid;

use crate::MetadataView;
use crate::pattern::whole_name;

/// Every member keeps one, and may name thousands of topics, so the names share an allocation.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Subscription {
    /// In order, without repeats or separators.
    names: Box<str>,
    name_ends: Box<[u32]>,
    regex: Option<Box<str>>,
}

impl Subscription {
    /// An empty regular expression is none.
    pub fn new<'a>(names: impl IntoIterator<Item = &'a str>, regex: Option<&str>) -> Self {
        let mut text = String::new();
        let name_ends = BTreeSet::from_iter(names)
            .into_iter()
            .map(|name| {
                text.push_str(name);
                text.len() as u32
            })
            .collect();
        Self {
            names: text.into(),
            name_ends,
            regex: regex.filter(|regex| !regex.is_empty()).map(Box::from),
        }
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        let starts = [0].iter().chain(&self.name_ends);
        (starts.zip(&self.name_ends))
            .map(|(start, end)| &self.names[*start as usize..*end as usize])
    }

    pub fn regex(&self) -> Option<&str> {
        self.regex.as_deref()
    }

    pub fn heap_bytes(&self) -> usize {
        self.names.len() + size_of_val(&*self.name_ends) + self.regex().map_or(0, str::len)
    }

    /// The ids and partition counts of the subscribed topics, in order of id.
    pub fn resolve(&self, metadata: &dyn MetadataView) -> BTreeSet<(Uuid, i32)> {
        let named = self.names().filter_map(|name| metadata.topic_by_name(name));
        let regex = self.regex().and_then(|pattern| whole_name(pattern).ok());
        let matched = regex.iter().flat_map(|regex| {
            metadata
                .topics()
                .filter(|topic| regex.is_match(topic.name.as_bytes()))
        });
        named
            .chain(matched)
            .map(|topic| (topic.id, topic.partitions))
            .collect()
    }
}
