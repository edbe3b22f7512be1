//! Who may do what. Whoever may read a schema may also read all that it refers to, since it is of no use without that.

use std::collections::HashSet;

use super::{Context, Outcome, Refusal};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Right {
    Read,
    Register,
    Delete,
    Configure,
    /// To choose ids, which all subjects share.
    Import,
}

/// No subject stands for the whole registry.
pub trait Rights {
    fn may(&self, right: Right, subject: Option<&str>) -> bool;

    /// Records a denial, and returns what the caller is told.
    fn deny(&self, right: Right, subject: Option<&str>) -> String;
}

/// For the broker's own work.
pub struct Unrestricted;

impl Rights for Unrestricted {
    fn may(&self, _: Right, _: Option<&str>) -> bool {
        true
    }

    fn deny(&self, _: Right, _: Option<&str>) -> String {
        unreachable!("nothing is denied")
    }
}

impl Context<'_> {
    pub(super) fn require(&self, right: Right, subject: Option<&str>) -> Outcome<()> {
        match self.rights.may(right, subject) {
            true => Ok(()),
            false => Err(Refusal::new(40301, self.rights.deny(right, subject))),
        }
    }

    pub(super) fn may_read(&self, subject: &str) -> bool {
        self.rights.may(Right::Read, Some(subject))
    }

    /// Whether one of the schemas is in a subject that may be read, or one that refers to them is, however indirectly.
    pub fn may_read_any(&self, ids: impl Iterator<Item = i32>) -> bool {
        let (mut left, mut seen) = (Vec::from_iter(ids), HashSet::new());
        while let Some(id) = left.pop() {
            for (subject, version) in self.state().uses(id) {
                if self.may_read(subject) {
                    return true;
                }
                left.extend(
                    self.state()
                        .referrers(subject, version)
                        .filter(|&it| seen.insert(it)),
                );
            }
        }
        false
    }

    pub(super) fn require_version(&self, subject: &str, version: Option<i32>) -> Outcome<()> {
        match self.may_read(subject)
            || version.is_some_and(|it| self.may_read_any(self.state().referrers(subject, it)))
        {
            true => Ok(()),
            false => self.require(Right::Read, Some(subject)),
        }
    }
}
