//! Chooses ids. A mirror's source, or a backup's cluster, may have given out some that are not known here, and records
//! and clients' caches have those. So a range above the known ones is skipped.

use ring::digest::{SHA256, digest};

use super::Context;
use crate::log::Change;

const LEAST_SKIPPED: i32 = 1_000_000;
const MOST_SKIPPED: i32 = 10_000_000;

impl Context<'_> {
    /// It differs between clusters, since the other one may have skipped from the same id.
    fn skipped(&self) -> i32 {
        let hash = digest(&SHA256, self.cluster_id.as_bytes());
        let number = i32::from_be_bytes(*hash.as_ref().first_chunk().expect("it has 32 bytes"));
        LEAST_SKIPPED + number.rem_euclid(MOST_SKIPPED - LEAST_SKIPPED)
    }

    /// The id for a new schema. The first after a restore comes with a reservation.
    pub(super) fn next_id(&self) -> Option<(i32, Option<Change>)> {
        let taken = self.state().last_taken_id();
        if !self.is_restored || self.state().restored_as() == Some(self.cluster_id) {
            return Some((taken.checked_add(1)?, None));
        }
        let (highest_id, restored_as) = (
            taken.checked_add(self.skipped())?,
            Some(self.cluster_id.into()),
        );
        Some((
            highest_id.checked_add(1)?,
            Some(Change::Reservation {
                highest_id,
                restored_as,
            }),
        ))
    }

    /// For a mirror that has seen `id` at its source, unless that much is reserved.
    pub fn reservation_above(&self, id: i32) -> Option<Change> {
        let highest_id = id.saturating_add(self.skipped());
        (highest_id > self.state().reserved_id()).then_some(Change::Reservation {
            highest_id,
            restored_as: None,
        })
    }
}
