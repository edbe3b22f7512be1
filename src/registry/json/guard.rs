//! Bounds the time and the stack of a validation. With references, a small schema can take exponential time, or recurse
//! far deeper than its record does. So each reference is put behind a keyword that fails once either is used up.

use std::cell::Cell;

use jsonschema::{Draft, Keyword, ValidationError};
use serde_json::{Value, json};

use super::draft_of;

pub(super) const KEYWORD: &str = "ringlaneGuard";
/// A quarter of a thread's stack.
const MAX_STACK_BYTES: usize = 512 << 10;
const REFERENCES: [&str; 3] = ["$ref", "$dynamicRef", "$recursiveRef"];

/// Their keys are names, which may be spelled like a keyword.
const NAMED: [&str; 6] = [
    "properties",
    "patternProperties",
    "definitions",
    "$defs",
    "dependencies",
    "dependentSchemas",
];

thread_local! {
    /// The references that may still be followed, and where the stack stood when the validation began.
    static BUDGET: Cell<(usize, usize)> = const { Cell::new((0, 0)) };
}

fn stack_position() -> usize {
    std::hint::black_box(&raw const *std::hint::black_box(&mut 0u8)).addr()
}

pub(super) struct Guard;

impl<'i> Keyword<'i> for Guard {
    fn validate(&self, instance: &'i Value) -> Result<(), ValidationError<'i>> {
        self.is_valid(instance)
            .then_some(())
            .ok_or_else(|| ValidationError::custom("it is too complex"))
    }

    fn is_valid(&self, _: &'i Value) -> bool {
        let (steps, base) = BUDGET.get();
        let steps = if base.abs_diff(stack_position()) > MAX_STACK_BYTES {
            0
        } else {
            steps.saturating_sub(1)
        };
        BUDGET.set((steps, base));
        steps > 0
    }
}

/// Runs a validation of a record with this many bytes.
pub(super) fn bounded(
    bytes: usize,
    validate: impl FnOnce() -> Result<(), String>,
) -> Result<(), String> {
    BUDGET.set((10_000 + 16 * bytes, stack_position()));
    let outcome = validate();
    // Under a `not`, the guard's failure would count as a success.
    match BUDGET.get().0 {
        0 => Err("checking it follows too many references".into()),
        _ => outcome,
    }
}

/// Whether it has a reference where [`guard`] takes it for data or for a name. Another reference could lead there.
pub(super) fn has_hidden_reference(schema: &Value, is_data: bool) -> bool {
    let is_reference = |it: &Value| REFERENCES.iter().any(|&key| it[key].is_string());
    match schema {
        _ if is_data && is_reference(schema) => true,
        Value::Array(all) => all.iter().any(|it| has_hidden_reference(it, is_data)),
        Value::Object(object) => object.iter().any(|(key, value)| match (&**key, value) {
            ("const" | "enum", _) => has_hidden_reference(value, true),
            (key, Value::Object(named)) if NAMED.contains(&key) => {
                is_reference(value) || named.values().any(|it| has_hidden_reference(it, is_data))
            }
            _ => has_hidden_reference(value, is_data),
        }),
        _ => false,
    }
}

pub(super) fn guarded(document: &Value) -> Value {
    let (mut guarded, draft) = (document.clone(), draft_of(document));
    if Draft::Draft7.detect(document) == Draft::Unknown
        && let Some(object) = guarded.as_object_mut()
    {
        object.remove("$schema");
    }
    guard(
        &mut guarded,
        matches!(draft, Draft::Draft4 | Draft::Draft6 | Draft::Draft7),
    );
    guarded
}

/// A reference can point anywhere, so this looks everywhere but in values that a record is compared with.
fn guard(schema: &mut Value, ignores_siblings: bool) {
    let object = match schema {
        Value::Array(all) => return all.iter_mut().for_each(|it| guard(it, ignores_siblings)),
        Value::Object(object) => object,
        _ => return,
    };
    for (key, value) in object.iter_mut() {
        match (&**key, value) {
            ("const" | "enum", _) => {}

            (key, Value::Object(named)) if NAMED.contains(&key) => named
                .values_mut()
                .for_each(|it| guard(it, ignores_siblings)),
            (_, value) => guard(value, ignores_siblings),
        }
    }
    for key in REFERENCES {
        if let Some(reference @ Value::String(_)) = object.get(key).cloned() {
            object.retain(|it, _| {
                it != key
                    && (!ignores_siblings || matches!(&**it, "definitions" | "$defs" | "$schema"))
            });
            if let Value::Array(all) = object.entry("allOf").or_insert(json!([])) {
                all.push(json!({"allOf": [{KEYWORD: true}, {key: reference}]}));
            }
        }
    }
}
