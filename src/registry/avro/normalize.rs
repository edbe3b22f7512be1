//! Rewrites of a schema's JSON. Avro's own canonical form will not do as an identity, since it drops defaults.

use std::collections::HashSet;

use serde_json::{Map, Value};

use crate::limits::MAX_SCHEMA_BYTES;

/// Where an [`outline`] keeps these, as attributes that the parser passes over.
pub(super) const DEFAULT: &str = "ringlane.default";
pub(super) const ALIASES: &str = "ringlane.aliases";
pub(super) const PRIMITIVES: [&str; 8] = [
    "null", "boolean", "int", "long", "float", "double", "bytes", "string",
];

#[derive(Default)]
struct Names {
    defined: HashSet<String>,
    /// Of all that have been written in full, each of which repeats its namespace.
    bytes: usize,
}

impl Names {
    fn qualified(&mut self, name: &str, namespace: &str) -> Result<String, String> {
        let full = if name.contains('.') || namespace.is_empty() {
            name.into()
        } else {
            format!("{namespace}.{name}")
        };
        self.bytes += full.len();
        match self.bytes > MAX_SCHEMA_BYTES {
            true => Err(format!(
                "written in full, its names have over {MAX_SCHEMA_BYTES} bytes"
            )),
            false => Ok(full),
        }
    }
}

/// With every name in full, and `{"type": "int"}` as `"int"`. What is malformed is left for the parser to refuse.
pub(super) fn normalized(mut schema: Value) -> Result<Value, String> {
    normalize(&mut schema, "", &mut Names::default()).map(|()| schema)
}

fn normalize(schema: &mut Value, namespace: &str, names: &mut Names) -> Result<(), String> {
    let object = match schema {
        Value::String(name) if !PRIMITIVES.contains(&&**name) => {
            *name = names.qualified(name, namespace)?;
            return Ok(());
        }
        Value::Array(branches) => {
            return branches
                .iter_mut()
                .try_for_each(|it| normalize(it, namespace, names));
        }
        Value::Object(object) => object,
        _ => return Ok(()),
    };
    let inner = match object.get("type").and_then(Value::as_str) {
        Some("record" | "error" | "enum" | "fixed") => {
            return normalize_definition(object, namespace, names);
        }
        Some("array") => "items",
        Some("map") => "values",
        _ => "type",
    };
    object
        .get_mut(inner)
        .map(|it| normalize(it, namespace, names))
        .transpose()?;
    if inner == "type"
        && object.len() == 1
        && let Some(only) = object.remove("type")
    {
        *schema = only;
    }
    Ok(())
}

fn normalize_definition(
    object: &mut Map<String, Value>,
    outer: &str,
    names: &mut Names,
) -> Result<(), String> {
    let given = object.remove("namespace");
    let name = object
        .get("name")
        .and_then(Value::as_str)
        .ok_or("a record, enum or fixed type has no name")?;
    let name = names.qualified(
        name,
        given.as_ref().and_then(Value::as_str).unwrap_or(outer),
    )?;
    let namespace = name.rsplit_once('.').map_or("", |it| it.0);
    if name.len() > 1024 {
        // A namespace is repeated in every name within it.
        return Err("a type's full name has more than 1024 bytes".into());
    } else if !names.defined.insert(name.clone()) {
        return Err(format!("the type {name} is defined twice"));
    } else if namespace.is_empty() && !outer.is_empty() {
        object.insert("namespace".into(), "".into());
    }
    for alias in object
        .get_mut("aliases")
        .and_then(Value::as_array_mut)
        .into_iter()
        .flatten()
    {
        *alias = names
            .qualified(alias.as_str().ok_or("an alias is not a string")?, namespace)?
            .into();
    }
    for field in object
        .get_mut("fields")
        .and_then(Value::as_array_mut)
        .into_iter()
        .flatten()
    {
        field
            .get_mut("type")
            .map(|it| normalize(it, namespace, names))
            .transpose()?;
    }
    object.insert("name".into(), name.into());
    Ok(())
}

/// What the parser is given of a normalized schema. It would copy a type for each of its aliases, and refuse the invalid
/// defaults that old schemas have. Of the logical types only a decimal matters here.
pub(super) fn outline(schema: &Value, depth: usize, nested_fields: &mut usize) -> Value {
    let object = match schema {
        Value::Array(all) => {
            return all
                .iter()
                .map(|it| outline(it, depth, nested_fields))
                .collect();
        }
        Value::Object(object) => object,
        other => return other.clone(),
    };
    let kind = object.get("type").and_then(Value::as_str);
    let mut outlined = Map::new();
    for (key, value) in object {
        let (key, value) = match &**key {
            "type" if kind == Some("error") => ("type", "record".into()),
            "type" | "items" | "values" => (&**key, outline(value, depth, nested_fields)),
            "fields" => {
                *nested_fields += (depth + 1) * value.as_array().map_or(0, Vec::len);
                ("fields", outline(value, depth + 1, nested_fields))
            }
            "default" if kind != Some("enum") => (DEFAULT, value.clone()),
            "aliases" => (ALIASES, value.clone()),
            "logicalType" if value == "decimal" && matches!(kind, Some("bytes" | "fixed")) => {
                (&**key, value.clone())
            }
            "name" | "namespace" | "symbols" | "default" | "size" | "precision" | "scale" => {
                (&**key, value.clone())
            }
            _ => continue,
        };
        outlined.insert(key.into(), value);
    }
    outlined.into()
}
