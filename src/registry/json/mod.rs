//! JSON Schema, compiled by `jsonschema`. Without `$schema` it is draft 7, as in Confluent's registry.

mod compatibility;
mod documents;
mod guard;

use std::sync::Arc;

use documents::Documents;
use jsonschema::{Draft, PatternOptions, Validator};
use serde_json::Value;

use crate::format::{Source, Texts, compact, parse_json};

const MAX_PATTERNS: usize = 1000;
const MAX_PATTERN_BYTES: usize = 1 << 20;
const MAX_BACKTRACKS: usize = 100_000;

pub struct JsonSchema {
    documents: Arc<Documents>,
    validator: Validator,
    patterns: usize,
}

fn count_patterns(schema: &Value) -> usize {
    match schema {
        Value::Array(all) => all.iter().map(count_patterns).sum(),
        Value::Object(object) => {
            let own = usize::from(schema["pattern"].is_string())
                + schema["patternProperties"]
                    .as_object()
                    .map_or(0, |it| it.len());
            own + object.values().map(count_patterns).sum::<usize>()
        }
        _ => 0,
    }
}

fn draft_of(schema: &Value) -> Draft {
    Some(Draft::Draft7.detect(schema))
        .filter(|it| *it != Draft::Unknown)
        .unwrap_or(Draft::Draft7)
}

fn describe(error: &jsonschema::ValidationError) -> String {
    match error.instance_path().as_str() {
        "" => format!("{:.300}", error.masked().to_string()),
        path => format!("{path:.200}: {:.300}", error.masked().to_string()),
    }
}

impl JsonSchema {
    pub fn parse(text: &str, sources: &[Source]) -> Result<(Self, Texts), String> {
        let others = sources
            .iter()
            .map(|it| Ok((it.name.to_owned(), parse_json(it.text)?)));
        let documents = Arc::new(Documents {
            own: parse_json(text)?,
            others: others.collect::<Result<_, String>>()?,
        });
        let patterns = documents.all().map(count_patterns).sum();
        if patterns > MAX_PATTERNS {
            return Err(format!(
                "it has {patterns} patterns, and the limit is {MAX_PATTERNS}"
            ));
        }
        if documents
            .all()
            .any(|it| guard::has_hidden_reference(it, false))
        {
            return Err(
                "it has a $ref where no schema stands: in an enum, a const, or a list of names"
                    .into(),
            );
        }
        let validator = jsonschema::options()
            .with_draft(draft_of(&documents.own))
            .with_retriever(documents::Retriever(documents.clone()))
            .with_pattern_options(
                PatternOptions::fancy_regex()
                    .size_limit(MAX_PATTERN_BYTES)
                    .backtrack_limit(MAX_BACKTRACKS),
            )
            .with_keyword(guard::KEYWORD, |_, _, _| Ok(Box::new(guard::Guard)))
            .build(&guard::guarded(&documents.own))
            .map_err(|it| describe(&it))?;
        let texts = Texts {
            given: compact(text),
            normalized: documents.own.to_string(),
            was_serialized: false,
        };
        Ok((
            Self {
                documents,
                validator,
                patterns,
            },
            texts,
        ))
    }

    pub fn pattern_bytes(&self) -> usize {
        self.patterns * (32 << 10)
    }

    pub fn title(&self) -> Option<String> {
        self.documents.own["title"].as_str().map(Into::into)
    }

    pub fn check(&self, payload: &[u8]) -> Result<(), String> {
        let value =
            serde_json::from_slice(payload).map_err(|it| format!("it is not JSON: {it}"))?;
        guard::bounded(payload.len(), || {
            self.validator.validate(&value).map_err(|it| describe(&it))
        })
    }
}
