//! Which names are allowed. Registries hold schemas with any names, such as Debezium's namespaces with hyphens, and
//! those must be copied and read. So the parser takes all, and only a new schema's are checked.

use std::sync::Once;

use apache_avro::AvroResult;
use apache_avro::validator::*;

use super::normalize::PRIMITIVES;
use super::{Avro, Type};

struct Lenient;

impl SchemaNameValidator for Lenient {
    /// Returns where the name starts, after its namespace.
    fn validate(&self, full_name: &str) -> AvroResult<usize> {
        Ok(full_name.rfind('.').map_or(0, |it| it + 1))
    }
}

impl SchemaNamespaceValidator for Lenient {
    fn validate(&self, _: &str) -> AvroResult<()> {
        Ok(())
    }
}

impl EnumSymbolNameValidator for Lenient {
    fn validate(&self, _: &str) -> AvroResult<()> {
        Ok(())
    }
}

impl RecordFieldNameValidator for Lenient {
    fn validate(&self, _: &str) -> AvroResult<()> {
        Ok(())
    }
}

/// The parser's rules are global, and can be set only before its first use.
pub(super) fn let_the_parser_take_any() {
    static SET: Once = Once::new();
    SET.call_once(|| {
        let are_set = set_schema_name_validator(Box::new(Lenient)).is_ok()
            && set_schema_namespace_validator(Box::new(Lenient)).is_ok()
            && set_enum_symbol_name_validator(Box::new(Lenient)).is_ok()
            && set_record_field_name_validator(Box::new(Lenient)).is_ok();
        assert!(are_set, "nothing else uses the Avro parser");
    });
}

/// As in Avro's Java library, a letter may be of any script.
fn is_valid(name: &str) -> bool {
    name.starts_with(|it: char| !it.is_numeric())
        && name.chars().all(|it| it.is_alphanumeric() || it == '_')
}

impl Avro {
    /// Of its own types, and not of those that it refers to.
    pub fn check_names(&self) -> Result<(), String> {
        for of in &self.types[self.first_own..] {
            let (named, members): (_, Vec<&str>) = match of {
                Type::Record(named, fields) => (named, fields.iter().map(|it| &*it.name).collect()),
                Type::Enum { named, symbols, .. } => {
                    (named, symbols.iter().map(|it| &**it).collect())
                }
                Type::Fixed { named, .. } => (named, Vec::new()),
                _ => continue,
            };
            if PRIMITIVES.contains(&&*named.full_name) {
                return Err(format!(
                    "{} is the name of a primitive type",
                    named.full_name
                ));
            }
            if let Some(name) = [named.short_name()]
                .into_iter()
                .chain(members)
                .find(|it| !is_valid(it))
            {
                return Err(format!(
                    "{:?} in {} is no valid name: a name has letters, digits and _, and starts with no digit",
                    format!("{name:.100}"),
                    named.full_name
                ));
            }
        }
        Ok(())
    }
}
