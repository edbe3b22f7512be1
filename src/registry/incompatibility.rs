//! Why one schema cannot read what another has written.

use std::fmt;

use crate::limits::{MAX_DEPTH, Steps};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Incompatibility {
    /// The name that Avro's or Confluent's own checker gives it, where they have one.
    pub rule: &'static str,
    /// Innermost first.
    path: Vec<String>,
    description: String,
}

pub(crate) type Verdict = Result<(), Incompatibility>;

pub(crate) fn broken(rule: &'static str, description: impl Into<String>) -> Verdict {
    Err(Incompatibility {
        rule,
        path: Vec::new(),
        description: description.into(),
    })
}

pub(crate) fn require(
    holds: bool,
    rule: &'static str,
    description: impl FnOnce() -> String,
) -> Verdict {
    if holds {
        Ok(())
    } else {
        broken(rule, description())
    }
}

/// Gives a refusal a rule that says more, unless the comparison was given up.
pub(crate) fn restated(verdict: Verdict, rule: &'static str, description: &str) -> Verdict {
    verdict.or_else(|it| {
        if it.rule == "TOO_COMPLEX" {
            Err(it)
        } else {
            broken(rule, description)
        }
    })
}

/// Says in which field a verdict was reached.
pub(crate) fn within(field: &str, verdict: Verdict) -> Verdict {
    verdict.map_err(|mut it| {
        it.path.push(format!("{field:.200}"));
        it
    })
}

pub(crate) fn take_step(steps: &mut Steps, depth: usize) -> Verdict {
    require(
        steps.take(1) && depth < 2 * MAX_DEPTH,
        "TOO_COMPLEX",
        || "the schemas are too deep or too large to compare".into(),
    )
}

impl fmt::Display for Incompatibility {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let path = Vec::from_iter(self.path.iter().rev().map(String::as_str)).join(".");
        let place = if path.is_empty() {
            "at the top".into()
        } else {
            format!("at '{path}'")
        };
        write!(
            formatter,
            "{} {place}: {:.500}",
            self.rule, self.description
        )
    }
}
