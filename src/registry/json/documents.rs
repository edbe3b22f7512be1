//! A schema and those that it refers to. They are all that a `$ref` can name: no file or address is ever read.

use std::sync::Arc;

use jsonschema::{Retrieve, Uri};
use percent_encoding::percent_decode_str;
use serde_json::Value;

use super::guard::guarded;

pub(super) struct Documents {
    pub own: Value,
    /// By the names of the references. Of several with one name, the last counts.
    pub others: Vec<(String, Value)>,
}

pub(super) struct Retriever(pub Arc<Documents>);

impl Documents {
    pub fn all(&self) -> impl DoubleEndedIterator<Item = &Value> {
        self.others.iter().map(|it| &it.1).chain([&self.own])
    }

    /// `address` may have been resolved against a base, so a name need only be its end. The longest such name wins.
    fn find(&self, address: &str) -> Option<&Value> {
        let address = percent_decode_str(address).decode_utf8_lossy();
        let by_id = self.all().rfind(|it| {
            it["$id"]
                .as_str()
                .is_some_and(|id| id.trim_end_matches('#') == address)
        });
        let is_named = |name: &str| {
            address
                .strip_suffix(name.trim_start_matches(['.', '/']))
                .is_some_and(|it| it.is_empty() || it.ends_with('/'))
        };
        let by_name = self
            .others
            .iter()
            .filter(|it| is_named(&it.0))
            .max_by_key(|it| it.0.len());
        by_name.map(|it| &it.1).or(by_id)
    }

    /// The document and the schema that a `$ref` in `document` names. `None` for an anchor.
    pub fn resolve<'a>(
        &'a self,
        document: &'a Value,
        reference: &str,
    ) -> Option<(&'a Value, &'a Value)> {
        let (address, pointer) = reference.split_once('#').unwrap_or((reference, ""));
        let document = if address.is_empty() {
            document
        } else {
            self.find(address)?
        };
        Some((
            document,
            document.pointer(&percent_decode_str(pointer).decode_utf8_lossy())?,
        ))
    }
}

impl Retrieve for Retriever {
    fn retrieve(
        &self,
        uri: &Uri<String>,
    ) -> Result<Value, Box<dyn std::error::Error + Send + Sync>> {
        Ok(guarded(
            self.0
                .find(uri.as_str())
                .ok_or("it is not among the schema's references")?,
        ))
    }
}
