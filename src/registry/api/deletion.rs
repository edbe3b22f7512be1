//! A soft deletion hides a version and keeps its id. Only then can a permanent one free its memory.

use serde_json::json;

use super::reads::version_number;
use super::{Answer, Context, Outcome, Refusal, Right};
use crate::log::Change;

impl Context<'_> {
    pub(super) fn delete_subject(&self, subject: &str, is_permanent: bool) -> Outcome {
        self.require(Right::Delete, Some(subject))?;
        self.require_subject(subject, true)?;
        match (is_permanent, self.require_subject(subject, false).is_ok()) {
            (true, true) => {
                return Err(Refusal::new(
                    40405,
                    format!(
                        "Subject '{subject}' was not deleted first before being permanently deleted"
                    ),
                ));
            }
            (false, false) => {
                return Err(Refusal::new(
                    40404,
                    format!(
                        "Subject '{subject}' was soft deleted. Set permanent=true to delete permanently"
                    ),
                ));
            }
            _ => {}
        }
        let versions = Vec::from_iter(self.state().versions(subject, is_permanent).map(|it| it.0));
        let (answer, scope) = (json!(versions), || Some(subject.into()));
        let settings = [
            Change::Config {
                subject: scope(),
                config: None,
            },
            Change::Mode {
                subject: scope(),
                mode: None,
            },
        ];
        Ok(Answer::after(
            [self.deletion(subject, versions, is_permanent)?]
                .into_iter()
                .chain(settings)
                .collect(),
            answer,
        ))
    }

    pub(super) fn delete_version(
        &self,
        subject: &str,
        version: &str,
        is_permanent: bool,
    ) -> Outcome {
        self.require(Right::Delete, Some(subject))?;
        let number = version_number(version)?;
        let (number, found) =
            self.find_version(subject, number, is_permanent || number.is_some())?;
        match (is_permanent, found.is_deleted) {
            (true, false) => Err(Refusal::new(
                40407,
                format!(
                    "Subject '{subject}' Version {number} was not deleted first before being permanently deleted"
                ),
            )),
            (false, true) => Err(Refusal::new(
                40406,
                format!(
                    "Subject '{subject}' Version {number} was soft deleted. Set permanent=true to delete permanently"
                ),
            )),
            _ => Ok(Answer::after(
                vec![self.deletion(subject, vec![number], is_permanent)?],
                json!(number),
            )),
        }
    }

    /// A softly deleted schema must still be readable, so what it refers to cannot go for good.
    fn deletion(&self, subject: &str, versions: Vec<i32>, is_permanent: bool) -> Outcome<Change> {
        self.require_writable(subject)?;
        let (state, is_going) = (self.state(), |it: (&str, i32)| {
            it.0 == subject && versions.binary_search(&it.1).is_ok()
        });
        let stays = |&id: &i32| {
            if is_permanent {
                state.uses(id).next().is_none() || !state.uses(id).all(is_going)
            } else {
                !state.live_uses(id).all(is_going)
            }
        };
        match versions
            .iter()
            .find_map(|&number| Some((number, state.referrers(subject, number).find(stays)?)))
        {
            Some((number, id)) => Err(Refusal::new(
                42206,
                format!("Schema {id} refers to version {number} of {subject}: delete that first."),
            )),
            None => Ok(Change::Deletion {
                subject: subject.into(),
                versions,
                is_permanent,
            }),
        }
    }
}
