//! Avro. `apache-avro` parses a schema, which is then kept as a graph, since its types may be recursive.
//!
//! That crate's own comparison does not follow a type's name to its definition, and knows no aliases of types. Its
//! decoder has no bound on its work. So those two parts are here.

mod compatibility;
mod decode;
mod encode;
mod names;
mod normalize;
mod numbers;

use std::collections::{HashMap, HashSet};

use apache_avro::schema::{DecimalSchema, InnerDecimalSchema, Name, Schema};
use normalize::{ALIASES, DEFAULT, normalized, outline};
use serde_json::{Value, json};

use crate::format::{Source, Texts, compact, parse_json};

/// The parser keeps a copy of each record for each record around it. This bounds the sum of all fields' depths.
const MAX_NESTED_FIELDS: usize = 100_000;

/// An index into [`Avro::types`].
type TypeId = usize;

struct Named {
    full_name: String,
    /// Each with its namespace.
    aliases: Vec<String>,
}

struct Field {
    name: String,
    aliases: Vec<String>,
    default: Option<Value>,
    of: TypeId,
}

#[derive(Clone, Copy)]
struct Decimal {
    precision: usize,
    scale: usize,
}

enum Type {
    Null,
    Boolean,
    Int,
    Long,
    Float,
    Double,
    Bytes(Option<Decimal>),
    String,
    Array(TypeId),
    Map(TypeId),
    Union(Vec<TypeId>),
    Record(Named, Vec<Field>),
    Enum {
        named: Named,
        symbols: Vec<String>,
        has_default: bool,
    },
    Fixed {
        named: Named,
        size: usize,
        decimal: Option<Decimal>,
    },
}

pub struct Avro {
    types: Vec<Type>,
    root: TypeId,
    /// The types before it come from references.
    first_own: TypeId,
    pub branch_names: HashSet<String>,
}

impl Named {
    fn short_name(&self) -> &str {
        self.full_name.rsplit('.').next().unwrap_or_default()
    }
}

impl Type {
    fn json_kind(&self) -> &'static str {
        match self {
            Self::Null => "null",
            Self::Boolean => "boolean",
            Self::Int
            | Self::Long
            | Self::Float
            | Self::Double
            | Self::Bytes(Some(_))
            | Self::Fixed {
                decimal: Some(_), ..
            } => "number",
            Self::Bytes(None) | Self::Fixed { .. } | Self::String | Self::Enum { .. } => "string",
            Self::Array(_) | Self::Union(_) => "array",
            Self::Map(_) | Self::Record(..) => "object",
        }
    }

    /// As a union's branch is called in Avro's JSON encoding.
    fn name(&self) -> &str {
        match self {
            Self::Null => "null",
            Self::Boolean => "boolean",
            Self::Int => "int",
            Self::Long => "long",
            Self::Float => "float",
            Self::Double => "double",
            Self::Bytes(_) => "bytes",
            Self::String => "string",
            Self::Array(_) => "array",
            Self::Map(_) => "map",
            Self::Union(_) => "union",
            Self::Record(named, _) | Self::Enum { named, .. } | Self::Fixed { named, .. } => {
                &named.full_name
            }
        }
    }
}

/// The parser's words for the usual mistake say little.
fn describe(error: apache_avro::Error) -> String {
    let text = error.to_string();
    match text.strip_prefix("Unknown primitive type: ") {
        Some(name) => format!(
            "the type {name} is defined neither earlier in the schema nor in its references"
        ),
        None => text,
    }
}

/// Avro's Java library allows comments, and many files start with a licence. Lines keep their numbers, for errors.
fn without_comments(text: &str) -> Result<String, String> {
    let mut stripped = text.as_bytes().to_vec();
    json_strip_comments::strip_slice(&mut stripped)
        .map_err(|_| "it is not JSON: a / starts no comment")?;
    let kept = text
        .bytes()
        .zip(stripped)
        .map(|(old, new)| if old == b'\n' { old } else { new });
    String::from_utf8(kept.collect()).map_err(|it| it.to_string())
}

fn texts_in(list: Option<&Value>) -> Vec<String> {
    let items = list.and_then(Value::as_array).into_iter().flatten();
    items.filter_map(Value::as_str).map(Into::into).collect()
}

#[derive(Default)]
struct Graph {
    types: Vec<Type>,
    by_name: HashMap<String, TypeId>,
}

impl Graph {
    fn add(&mut self, schema: &Schema) -> Result<TypeId, String> {
        if let Schema::Ref { name } = schema {
            let name = name.fullname(None);
            return self
                .by_name
                .get(&name)
                .copied()
                .ok_or_else(|| format!("the type {name} is not defined"));
        }
        let id = self.types.len();
        self.types.push(Type::Null);
        self.by_name
            .extend(schema.name().map(|it| (it.fullname(None), id)));
        let named = |name: &Name| Named {
            full_name: name.fullname(None),
            aliases: texts_in(schema.custom_attributes().and_then(|it| it.get(ALIASES))),
        };
        self.types[id] = match schema {
            Schema::Null => Type::Null,
            Schema::Boolean => Type::Boolean,
            Schema::Int => Type::Int,
            Schema::Long => Type::Long,
            Schema::Float => Type::Float,
            Schema::Double => Type::Double,
            Schema::Bytes => Type::Bytes(None),
            Schema::String => Type::String,
            Schema::Array(it) => Type::Array(self.add(&it.items)?),
            Schema::Map(it) => Type::Map(self.add(&it.types)?),
            Schema::Union(it) => Type::Union(
                it.variants()
                    .iter()
                    .map(|it| self.add(it))
                    .collect::<Result<_, _>>()?,
            ),
            Schema::Record(record) => {
                let mut fields = Vec::new();
                for it in &record.fields {
                    let (default, aliases) = (
                        it.custom_attributes.get(DEFAULT).cloned(),
                        texts_in(it.custom_attributes.get(ALIASES)),
                    );
                    fields.push(Field {
                        name: it.name.clone(),
                        aliases,
                        default,
                        of: self.add(&it.schema)?,
                    });
                }
                Type::Record(named(&record.name), fields)
            }
            Schema::Enum(it) => Type::Enum {
                named: named(&it.name),
                symbols: it.symbols.clone(),
                has_default: it.default.is_some(),
            },
            Schema::Fixed(it) => Type::Fixed {
                named: named(&it.name),
                size: it.size,
                decimal: None,
            },
            Schema::Decimal(DecimalSchema {
                precision,
                scale,
                inner,
            }) => match inner {
                InnerDecimalSchema::Bytes => Type::Bytes(Some(Decimal {
                    precision: precision.get(),
                    scale: *scale,
                })),
                InnerDecimalSchema::Fixed(it) => Type::Fixed {
                    named: named(&it.name),
                    size: it.size,
                    decimal: Some(Decimal {
                        precision: precision.get(),
                        scale: *scale,
                    }),
                },
            },
            other => return Err(format!("the type {other} is not known")),
        };
        Ok(id)
    }

    /// References may bring several versions of a type. As in serializers, a name then means one of them everywhere.
    fn bind_to_last_definitions(&mut self) {
        let last_of = |(id, it): (TypeId, &Type)| match it {
            Type::Record(..) | Type::Enum { .. } | Type::Fixed { .. } => self.by_name[it.name()],
            _ => id,
        };
        let last = Vec::from_iter(self.types.iter().enumerate().map(last_of));
        for of in &mut self.types {
            match of {
                Type::Array(it) | Type::Map(it) => *it = last[*it],
                Type::Union(branches) => branches.iter_mut().for_each(|it| *it = last[*it]),
                Type::Record(_, fields) => fields.iter_mut().for_each(|it| it.of = last[it.of]),
                _ => {}
            }
        }
    }

    fn branch_names(&self) -> HashSet<String> {
        let branches = self.types.iter().flat_map(|it| match it {
            Type::Union(branches) => &branches[..],
            _ => &[],
        });
        HashSet::<_>::from_iter(branches.map(|&it| self.types[it].name()))
            .into_iter()
            .map(Into::into)
            .collect()
    }
}

impl Avro {
    pub fn parse(text: &str, sources: &[Source]) -> Result<(Self, Texts), String> {
        names::let_the_parser_take_any();
        let text = &*without_comments(text)?;
        let (mut fields, mut nested_fields, mut own) = (Vec::new(), 0, Value::Null);
        for (place, text) in sources.iter().map(|it| it.text).chain([text]).enumerate() {
            own = normalized(parse_json(text)?)?;
            fields.push(
                json!({"name": format!("f{place}"), "type": outline(&own, 0, &mut nested_fields)}),
            );
        }
        if nested_fields > MAX_NESTED_FIELDS {
            return Err(format!(
                "its fields, each counted once for each record around it, are {nested_fields}; the limit is {MAX_NESTED_FIELDS}"
            ));
        }
        // As the fields of one record, each schema can name the types of those before it.
        let all =
            Schema::parse(json!({"type": "record", "name": "RinglaneSchemas__", "fields": fields}));
        let (Schema::Record(all), mut graph, mut root) =
            (all.map_err(describe)?, Graph::default(), 0)
        else {
            unreachable!("a record is parsed as a record");
        };
        let mut first_own = 0;
        for field in &all.fields {
            first_own = graph.types.len();
            root = graph.add(&field.schema)?;
        }
        graph.bind_to_last_definitions();
        Ok((
            Self {
                branch_names: graph.branch_names(),
                types: graph.types,
                root,
                first_own,
            },
            Texts {
                given: compact(text),
                normalized: own.to_string(),
                was_serialized: false,
            },
        ))
    }

    /// Confluent's serializers write a value of the schema `bytes` with no length before it.
    fn is_raw(&self) -> bool {
        matches!(self.types[self.root], Type::Bytes(_))
    }

    pub fn name(&self) -> Option<String> {
        Some(self.types[self.root].name().into())
    }
}
