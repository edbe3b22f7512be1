//! Whether one JSON Schema accepts all that another does. That cannot be decided in general, so each of the reader's
//! keywords must follow from the writer's, and a change that cannot be shown to be safe is refused.

use std::collections::HashMap;

use serde_json::Value;

use super::JsonSchema;
use super::documents::Documents;
use crate::incompatibility::{Verdict, broken, require, restated, take_step, within};
use crate::limits::{MAX_COMPARISON_STEPS, MAX_DEPTH, Steps};

static ANYTHING: Value = Value::Bool(true);
/// Each with its rule, the type that it limits, and whether it is an upper limit.
const LIMITS: [(&str, &str, &str, bool); 6] = [
    ("maxLength", "MAX_LENGTH_DECREASED", "string", true),
    ("minLength", "MIN_LENGTH_INCREASED", "string", false),
    ("maxItems", "MAX_ITEMS_DECREASED", "array", true),
    ("minItems", "MIN_ITEMS_INCREASED", "array", false),
    ("maxProperties", "MAX_PROPERTIES_DECREASED", "object", true),
    ("minProperties", "MIN_PROPERTIES_INCREASED", "object", false),
];
/// The reader may have these only as the writer has them.
const UNCHANGED: [(&str, &str); 14] = [
    ("pattern", "PATTERN_CHANGED"),
    ("uniqueItems", "UNIQUE_ITEMS_ADDED"),
    ("contains", "KEYWORD_CHANGED"),
    ("minContains", "KEYWORD_CHANGED"),
    ("maxContains", "KEYWORD_CHANGED"),
    ("dependencies", "DEPENDENCY_CHANGED"),
    ("dependentRequired", "DEPENDENCY_CHANGED"),
    ("dependentSchemas", "DEPENDENCY_CHANGED"),
    ("propertyNames", "KEYWORD_CHANGED"),
    ("if", "KEYWORD_CHANGED"),
    ("then", "KEYWORD_CHANGED"),
    ("else", "KEYWORD_CHANGED"),
    ("unevaluatedProperties", "KEYWORD_CHANGED"),
    ("unevaluatedItems", "KEYWORD_CHANGED"),
];

/// A schema, with what its references are resolved in.
#[derive(Clone, Copy)]
struct Node<'a> {
    documents: &'a Documents,
    document: &'a Value,
    schema: &'a Value,
}

impl<'a> Node<'a> {
    fn at(self, schema: &'a Value) -> Self {
        Self {
            schema: if schema.is_null() { &ANYTHING } else { schema },
            ..self
        }
    }

    /// A keyword that is absent allows anything.
    fn inner(self, keyword: &str) -> Self {
        self.at(&self.schema[keyword])
    }

    fn list(self, keyword: &str) -> impl Iterator<Item = Self> + use<'a> {
        self.schema[keyword]
            .as_array()
            .into_iter()
            .flatten()
            .map(move |it| self.at(it))
    }

    fn target(self) -> Option<Self> {
        let (document, schema) = self
            .documents
            .resolve(self.document, self.schema["$ref"].as_str()?)?;
        Some(Self {
            document,
            schema,
            ..self
        })
    }

    fn alternatives(self) -> Vec<Self> {
        self.list(if self.schema.get("oneOf").is_some() {
            "oneOf"
        } else {
            "anyOf"
        })
        .collect()
    }

    /// Whether the two are equal, and so is all that they refer to.
    fn is_same(self, other: Self, steps: &mut Steps) -> bool {
        let (mut left, mut seen) = (vec![(self, other)], std::collections::HashSet::new());
        while let Some((one, other)) = left.pop() {
            let pair = |(first, second)| {
                (
                    Self {
                        schema: first,
                        ..one
                    },
                    Self {
                        schema: second,
                        ..other
                    },
                )
            };
            match (one.schema, other.schema) {
                _ if !steps.take(1) => return false,
                (Value::Array(first), Value::Array(second)) if first.len() == second.len() => {
                    left.extend(first.iter().zip(second).map(pair))
                }
                (Value::Object(first), Value::Object(second)) if first.len() == second.len() => {
                    left.extend(first.iter().map(|(key, it)| pair((it, &other.schema[key]))));
                    left.extend(one.target().zip(other.target()).filter(|it| {
                        seen.insert([it.0.schema, it.1.schema].map(std::ptr::from_ref))
                    }));
                }
                (first, second) if first == second => {}
                _ => return false,
            }
        }
        true
    }

    /// Whether other schemas apply to the same value.
    fn is_composed(self) -> bool {
        ["$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas"]
            .iter()
            .any(|&it| !self.schema[it].is_null())
    }

    /// The schema of what `usual` is for, which `unevaluated` gives too in a schema that stands alone.
    fn rest(self, usual: &str, unevaluated: &str) -> Self {
        self.inner(if self.schema[usual].is_null() && !self.is_composed() {
            unevaluated
        } else {
            usual
        })
    }

    fn values(self) -> Option<&'a [Value]> {
        self.schema
            .get("const")
            .map(std::slice::from_ref)
            .or_else(|| Some(self.schema["enum"].as_array()?))
    }

    /// Whether it allows some value of the type.
    fn has_type(self, name: &str) -> bool {
        let is_of_type = |it: &Value| {
            name == match it {
                Value::Null => "null",
                Value::Bool(_) => "boolean",
                Value::Number(it) if it.is_f64() => "number",
                Value::Number(_) => "integer",
                Value::String(_) => "string",
                Value::Array(_) => "array",
                Value::Object(_) => "object",
            }
        };
        self.names_type(name) && self.values().is_none_or(|all| all.iter().any(is_of_type))
    }

    fn names_type(self, name: &str) -> bool {
        let fits = |it: &Value| it == name || (it == "number" && name == "integer");
        match &self.schema["type"] {
            Value::Null => true,
            Value::Array(all) => all.iter().any(fits),
            only => fits(only),
        }
    }

    /// Its upper limit, or with a `sign` of -1 its lower one negated, and whether the limit itself is allowed.
    fn bound(self, [inclusive, exclusive]: [&str; 2], sign: f64) -> Option<(f64, bool)> {
        // In draft 4, the exclusive keyword is a boolean.
        let bounds = [
            (inclusive, self.schema[exclusive] != true),
            (exclusive, false),
        ];
        let bounds = bounds
            .into_iter()
            .filter_map(|(key, is_allowed)| Some((sign * self.schema[key].as_f64()?, is_allowed)));
        bounds.reduce(|one, other| if other < one { other } else { one })
    }

    /// The schemas of an array's first items, and of the rest.
    fn items(self) -> (Vec<Self>, Self) {
        match self.schema["items"].is_array() {
            true => (self.list("items").collect(), self.inner("additionalItems")),
            false => (
                self.list("prefixItems").collect(),
                self.rest("items", "unevaluatedItems"),
            ),
        }
    }
}

struct Comparison {
    /// A pair that is still being compared counts as compatible, which ends a recursion.
    verdicts: HashMap<[*const Value; 2], Verdict>,
    steps: Steps,
}

impl JsonSchema {
    pub fn can_read(&self, writer: &Self) -> Verdict {
        let [reader, writer] = [self, writer].map(|it| Node {
            documents: &it.documents,
            document: &it.documents.own,
            schema: &it.documents.own,
        });
        Comparison {
            verdicts: HashMap::new(),
            steps: Steps::new(MAX_COMPARISON_STEPS / 10),
        }
        .compare(reader, writer, 0)
    }
}

fn check_values(reader: Node, writer: Node, steps: &mut Steps) -> Verdict {
    for name in [
        "null", "boolean", "integer", "number", "string", "array", "object",
    ] {
        require(
            reader.names_type(name) || !writer.has_type(name),
            "TYPE_NARROWED",
            || format!("the writer allows the type {name}, and the reader does not"),
        )?;
    }
    if let Some(known) = reader.values() {
        steps.take(known.len() / 16);
        let known = std::collections::HashSet::<_>::from_iter(known);
        let lacked = writer.values().map_or(Some("any value".into()), |all| {
            all.iter()
                .find(|it| !known.contains(it))
                .map(Value::to_string)
        });
        lacked.map_or(Ok(()), |it| {
            broken(
                "ENUM_ARRAY_NARROWED",
                format!("the writer allows {it}, and the reader does not"),
            )
        })?;
    }
    let (own, other) = (reader.schema, writer.schema);
    for (key, rule, of, is_upper) in LIMITS {
        let (limit, written) = (
            own[key].as_f64(),
            other[key]
                .as_f64()
                .unwrap_or(if is_upper { f64::INFINITY } else { 0.0 }),
        );
        let holds = limit.is_none_or(|it| {
            if is_upper {
                written <= it
            } else {
                written >= it
            }
        });
        require(holds || !writer.has_type(of), rule, || {
            format!(
                "the reader's {key} is {}, which is stricter than the writer's",
                own[key]
            )
        })?;
    }
    if writer.has_type("integer") || writer.has_type("number") {
        for (keys, sign, rule) in [
            (["maximum", "exclusiveMaximum"], 1.0, "MAXIMUM_DECREASED"),
            (["minimum", "exclusiveMinimum"], -1.0, "MINIMUM_INCREASED"),
        ] {
            let holds = reader
                .bound(keys, sign)
                .is_none_or(|own| writer.bound(keys, sign).is_some_and(|it| it <= own));
            require(holds, rule, || {
                format!("the reader's {} is stricter than the writer's", keys[0])
            })?;
        }
        let divides = |own: f64| {
            other["multipleOf"]
                .as_f64()
                .is_some_and(|it| (it / own - (it / own).round()).abs() < 1e-9)
        };
        require(
            own["multipleOf"].as_f64().is_none_or(divides),
            "MULTIPLE_OF_CHANGED",
            || "the reader's multipleOf does not divide the writer's".into(),
        )?;
    }
    let closes_others = reader.is_composed()
        && ["unevaluatedProperties", "unevaluatedItems"]
            .iter()
            .any(|&it| !own[it].is_null() && own[it] != true);
    require(
        !closes_others || reader.is_same(writer, steps),
        "KEYWORD_CHANGED",
        || {
            "a schema that combines others, and limits what they leave unevaluated, has changed"
                .into()
        },
    )?;
    UNCHANGED.iter().try_for_each(|&(key, rule)| {
        let is_idle = own[key].is_null()
            || (key == "uniqueItems" && own[key] == false)
            || (key == "pattern" && !writer.has_type("string"));
        require(
            is_idle
                || (!other[key].is_null() && reader.inner(key).is_same(writer.inner(key), steps)),
            rule,
            || format!("the reader's {key} is new, or differs from the writer's"),
        )
    })
}

impl Comparison {
    fn compare(&mut self, reader: Node, writer: Node, depth: usize) -> Verdict {
        take_step(&mut self.steps, depth + MAX_DEPTH / 2)?;
        let pair = [reader.schema, writer.schema].map(std::ptr::from_ref);
        if let Some(known) = self.verdicts.get(&pair) {
            return known.clone();
        }
        self.verdicts.insert(pair, Ok(()));
        let verdict = self.compare_anew(reader, writer, depth + 1);
        self.verdicts.insert(pair, verdict.clone());
        verdict
    }

    fn compare_anew(&mut self, reader: Node, writer: Node, depth: usize) -> Verdict {
        if *reader.schema == true || *writer.schema == false {
            return Ok(());
        }
        match (reader.target(), writer.target()) {
            (None, None) => {}
            (read, written) => {
                // From draft 2019-09 on, the keywords beside a reference count too.
                if read.is_some() {
                    let beside = self.compare_keywords(reader, writer, depth);
                    beside
                        .or_else(|it| self.compare_keywords(reader, written.ok_or(it)?, depth))?;
                }
                return self.compare(read.unwrap_or(reader), written.unwrap_or(writer), depth);
            }
        }
        require(*reader.schema != false, "SCHEMA_NARROWED", || {
            "the reader allows nothing here".into()
        })?;
        let is_resolved = ["$ref", "$dynamicRef", "$recursiveRef"]
            .iter()
            .all(|&it| reader.schema[it].is_null() || reader.schema[it] == writer.schema[it]);
        require(is_resolved, "REFERENCE_CHANGED", || {
            "a reference to an anchor has changed".into()
        })?;
        // The writer is within each of its `allOf`, and within the union of its alternatives.
        let own = self.compare_keywords(reader, writer, depth);
        if own.is_ok()
            || writer
                .list("allOf")
                .any(|it| self.compare(reader, it, depth).is_ok())
        {
            return Ok(());
        }
        let (alternatives, by_own_keywords) =
            (writer.alternatives(), reader.alternatives().is_empty());
        match alternatives
            .iter()
            .try_for_each(|&it| self.compare(reader, it, depth))
        {
            Ok(()) if !alternatives.is_empty() => Ok(()),
            Err(refusal) if by_own_keywords && writer.schema["type"].is_null() => Err(refusal),
            _ => own,
        }
    }

    fn compare_keywords(&mut self, reader: Node, writer: Node, depth: usize) -> Verdict {
        check_values(reader, writer, &mut self.steps)?;
        if writer.has_type("object") {
            self.compare_objects(reader, writer, depth)?;
        }
        if writer.has_type("array") {
            let ((read, read_rest), (written, written_rest)) = (reader.items(), writer.items());
            for place in 0..=read.len().max(written.len()) {
                within(
                    "[]",
                    self.compare(
                        *read.get(place).unwrap_or(&read_rest),
                        *written.get(place).unwrap_or(&written_rest),
                        depth,
                    ),
                )?;
            }
        }
        if !reader.schema["not"].is_null() {
            let excludes_less = !writer.schema["not"].is_null()
                && self
                    .compare(writer.inner("not"), reader.inner("not"), depth)
                    .is_ok();
            require(excludes_less, "NOT_TYPE_EXTENDED", || {
                "the reader's `not` excludes more than the writer's".into()
            })?;
        }
        reader
            .list("allOf")
            .try_for_each(|it| self.compare(it, writer, depth))?;
        ["oneOf", "anyOf"]
            .into_iter()
            .try_for_each(|it| self.compare_alternatives(it, reader, writer, depth))
    }

    fn compare_alternatives(
        &mut self,
        keyword: &str,
        reader: Node,
        writer: Node,
        depth: usize,
    ) -> Verdict {
        let read = Vec::from_iter(reader.list(keyword));
        let written = if writer.schema[keyword].is_null() {
            writer.alternatives()
        } else {
            writer.list(keyword).collect()
        };
        if read.is_empty()
            || read
                .iter()
                .any(|&it| self.compare(it, writer, depth).is_ok())
        {
            return Ok(());
        }
        for (place, &case) in if written.is_empty() {
            vec![writer]
        } else {
            written
        }
        .iter()
        .enumerate()
        {
            if !read.iter().any(|&it| self.compare(it, case, depth).is_ok()) {
                // The alternative in the same place is most likely the one that has changed.
                read.get(place)
                    .filter(|it| it.schema["type"] == case.schema["type"])
                    .map(|&it| self.compare(it, case, depth))
                    .transpose()?;
                return broken(
                    "SUM_TYPE_NARROWED",
                    format!(
                        "none of the reader's alternatives accepts the writer's alternative {}",
                        place + 1
                    ),
                );
            }
        }
        Ok(())
    }

    fn compare_objects(&mut self, reader: Node, writer: Node, depth: usize) -> Verdict {
        let (own, other) = (reader.schema, writer.schema);
        let (read_rest, written_rest) = (
            reader.rest("additionalProperties", "unevaluatedProperties"),
            writer.rest("additionalProperties", "unevaluatedProperties"),
        );
        let required =
            std::collections::HashSet::<_>::from_iter(writer.list("required").map(|it| it.schema));
        self.steps.take(required.len() / 16);
        for name in reader
            .list("required")
            .filter(|it| !required.contains(it.schema))
            .filter_map(|it| it.schema.as_str())
        {
            let has_default = own["properties"][name].get("default").is_some();
            within(
                name,
                require(has_default, "REQUIRED_ATTRIBUTE_ADDED", || {
                    "the reader requires this property, and has no default for it".into()
                }),
            )?;
        }
        for keyword in ["properties", "patternProperties"] {
            let entries = |schema| Value::as_object(schema).into_iter().flatten();
            for (name, written) in entries(&other[keyword]) {
                let verdict = match own[keyword].get(name) {
                    Some(read) => self.compare(reader.at(read), writer.at(written), depth),
                    None => {
                        let why = "the reader lacks this property, and its additionalProperties does not allow it";
                        restated(
                            self.compare(read_rest, writer.at(written), depth),
                            "PROPERTY_REMOVED_FROM_CLOSED_CONTENT_MODEL",
                            why,
                        )
                    }
                };
                within(name, verdict)?;
            }
            for (name, read) in
                entries(&own[keyword]).filter(|(name, _)| other[keyword].get(name).is_none())
            {
                let verdict = self.compare(reader.at(read), written_rest, depth);
                let why = "the writer allows any value for this property, since its additionalProperties is not false";
                within(
                    name,
                    restated(verdict, "PROPERTY_ADDED_TO_OPEN_CONTENT_MODEL", why),
                )?;
            }
        }
        restated(
            self.compare(read_rest, written_rest, depth),
            "ADDITIONAL_PROPERTIES_NARROWED",
            "the reader's additionalProperties allows less than the writer's",
        )
    }
}
