//! A message's values by field name, so that messages of different libraries can be compared.

use std::collections::BTreeMap;
use std::fmt::Debug;

/// Each path, such as `topics.partitions.errorcode`, with its values in order.
pub type Leaves = BTreeMap<String, Vec<String>>;

/// A field's name, whichever convention spelled it.
pub fn plain_name(name: &str) -> String {
    name.replace('_', "").to_lowercase()
}

pub fn leaves(message: &impl Debug) -> Leaves {
    let text = format!("{message:?}")
        .replace("unknown_tagged_fields: {}", "")
        .replace("unknown_tagged_fields: {", "tag")
        .replace("error code ", "")
        .replace("NONE", "0")
        .replace("Records([])", "b\"\"");
    let mut leaves = Leaves::new();
    let mut path = Vec::new();
    for token in text
        .split([' ', ',', '(', ')', '[', ']'])
        .filter(|token| !token.is_empty())
    {
        let is_type_name = token.starts_with(char::is_uppercase) && token != "None";
        if token == "{" {
            path.push(String::new());
        } else if token == "}" {
            path.pop();
        } else if let Some(name) = token.strip_suffix(':') {
            *path.last_mut().unwrap() = plain_name(name);
        } else if !is_type_name {
            leaves.entry(path.join(".")).or_default().push(token.into());
        }
    }
    leaves
}
