//! `/config` and `/mode`, of one subject or of the whole registry.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::{Answer, Context, Outcome, Query, Refusal, Request, Right, body_of};
use crate::log::{Change, Config, Level, Mode};

const LEVELS: &str =
    "NONE, BACKWARD, BACKWARD_TRANSITIVE, FORWARD, FORWARD_TRANSITIVE, FULL or FULL_TRANSITIVE";

fn choice<T: DeserializeOwned>(given: &Value) -> Option<T> {
    serde_json::from_value(given.as_str()?.to_uppercase().into()).ok()
}

impl Context<'_> {
    /// The whole registry's settings are open to every user, whose serializers ask for them.
    fn shown(
        &self,
        subject: Option<&str>,
        is_set: bool,
        query: &Query,
        (code, setting): (u16, &str),
        described: Value,
    ) -> Outcome {
        if let Some(name) = subject {
            self.require(Right::Read, subject)?;
            if !is_set && !query.has("defaultToGlobal") {
                return Err(Refusal::new(
                    code,
                    format!("Subject '{name}' does not have subject-level {setting} configured"),
                ));
            }
        }
        Ok(described.into())
    }

    fn removed(&self, subject: Option<&str>, is_set: bool, answer: Answer) -> Outcome {
        self.require(Right::Configure, subject)?;
        match subject.filter(|_| !is_set) {
            Some(name) => Err(Refusal::new(40401, format!("Subject '{name}' not found."))),
            None => Ok(answer),
        }
    }

    pub(super) fn config(
        &self,
        request: &Request,
        subject: Option<&str>,
        query: &Query,
    ) -> Outcome {
        let (state, own) = (self.state(), self.state().own_config(subject));
        let mut described = json!({"compatibilityLevel": state.level(subject)});
        if state.normalizes(subject) {
            described["normalize"] = true.into();
        }
        let change = |config| {
            vec![Change::Config {
                subject: subject.map(Into::into),
                config,
            }]
        };
        match &*request.method {
            "GET" => self.shown(
                subject,
                own.is_some(),
                query,
                (40408, "compatibility"),
                described,
            ),
            "DELETE" => self.removed(
                subject,
                own.is_some(),
                Answer::after(change(None), described),
            ),
            "PUT" => {
                self.require(Right::Configure, subject)?;
                let (mut given, mut config): (Map<String, Value>, Config) =
                    (body_of(request)?, own.unwrap_or_default());
                given.retain(|_, it| !it.is_null() && *it != "");
                for (name, value) in &given {
                    match (&**name, value) {
                        ("compatibility" | "compatibilityLevel", _) => {
                            config.level = Some(choice::<Level>(value).ok_or_else(|| {
                                Refusal::new(
                                    42203,
                                    format!("The compatibility level must be {LEVELS}."),
                                )
                            })?)
                        }
                        ("normalize", &Value::Bool(it)) => config.normalize = Some(it),
                        _ => {
                            return Err(Refusal::new(
                                42203,
                                format!(
                                    "{name:.60} is not supported: there are only compatibility, and the boolean normalize."
                                ),
                            ));
                        }
                    }
                }
                if given.is_empty() {
                    return Err(Refusal::new(
                        42203,
                        format!("Give compatibility: {LEVELS}."),
                    ));
                }
                given
                    .get_mut("compatibility")
                    .into_iter()
                    .for_each(|it| *it = json!(config.level));
                Ok(Answer::after(change(Some(config)), given.into()))
            }
            _ => Err(Refusal::no_route()),
        }
    }

    pub(super) fn mode(&self, request: &Request, subject: Option<&str>, query: &Query) -> Outcome {
        let (state, own) = (self.state(), self.state().own_mode(subject));
        let described = json!({"mode": state.mode(subject)});
        let change = |mode| {
            vec![Change::Mode {
                subject: subject.map(Into::into),
                mode,
            }]
        };
        match &*request.method {
            "GET" => self.shown(subject, own.is_some(), query, (40409, "mode"), described),
            "DELETE" => self.removed(
                subject,
                own.is_some(),
                Answer::after(change(None), described),
            ),
            "PUT" => {
                self.require(Right::Configure, subject)?;
                let mode = choice(&body_of::<Value>(request)?["mode"]).ok_or_else(|| {
                    Refusal::new(
                        42204,
                        "The mode must be READWRITE, READONLY, READONLY_OVERRIDE or IMPORT.",
                    )
                })?;
                let has_schemas = |it: &str| state.versions(it, false).next().is_some();
                let is_used =
                    subject.map_or_else(|| state.subjects_from("").any(has_schemas), has_schemas);
                if mode == Mode::Import && own != Some(mode) && is_used && !query.has("force") {
                    return Err(Refusal::new(
                        42205,
                        "Cannot import since found existing subjects. To import beside them, set force=true.",
                    ));
                }
                Ok(Answer::after(change(Some(mode)), json!({"mode": mode})))
            }
            _ => Err(Refusal::no_route()),
        }
    }
}
