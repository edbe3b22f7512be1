//! What transactions mean for compaction. Aborted records go, and replace no others. A marker
//! goes once nothing is left of its transaction.

use rustc_hash::FxHashSet;

use super::{CompactError, Pass};
use crate::Aborts;
use crate::log::Derived;
use ringlane_protocol::batch::BatchHeader;

/// Past this many transactions under way at one place in a log, the pass leaves all later markers.
const MOST_TRACKED: usize = 10_000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fate {
    Stays,
    Goes,
    ByKey,
}

/// Follows the batches of a log in order.
#[derive(Clone, Default)]
pub(super) struct Outcomes {
    aborts: Option<Aborts>,
    /// The producers with a batch that stays since their last marker. `None` if that is not known.
    kept_by: Option<FxHashSet<i64>>,
}

impl Outcomes {
    /// For a walk from the log's start. No other can tell that a marker is of no more use.
    pub fn dropping_markers() -> Self {
        Self {
            aborts: None,
            kept_by: Some(FxHashSet::default()),
        }
    }

    pub async fn fate<S: Derived>(
        &mut self,
        pass: &Pass<'_, S>,
        header: &BatchHeader,
    ) -> Result<Fate, CompactError> {
        if header.is_control() {
            let ends_nothing =
                (self.kept_by.as_mut()).is_some_and(|kept| !kept.remove(&header.producer_id));
            // A replica that has the records and misses the marker would hold them open for ever.
            let is_spent = ends_nothing
                && header.base_offset < pass.expires_below
                && !pass.log.state().needs_batch(header);
            return Ok(if is_spent { Fate::Goes } else { Fate::Stays });
        } else if !header.is_transactional() || header.record_count == 0 {
            return Ok(Fate::ByKey);
        }
        let offset = header.base_offset.max(pass.log.start_offset());
        let aborts = match self.aborts.take() {
            Some(aborts) if offset < aborts.until => aborts,
            _ => pass.store.aborts_from(pass.log, offset).await?,
        };
        let fate = match aborts.of(header) {
            _ if header.next_offset() <= pass.log.start_offset() => Fate::Goes,
            _ if offset >= aborts.until => return Err(CompactError::Undecided(offset)),
            Some(_) => Fate::Goes,
            None => Fate::ByKey,
        };
        self.aborts = Some(aborts);
        Ok(fate)
    }

    /// Call for each batch of which at least the header stays.
    pub fn note_kept(&mut self, header: &BatchHeader) {
        if header.is_transactional()
            && !header.is_control()
            && let Some(kept_by) = &mut self.kept_by
        {
            kept_by.insert(header.producer_id);
            if kept_by.len() > MOST_TRACKED {
                self.kept_by = None;
            }
        }
    }
}
