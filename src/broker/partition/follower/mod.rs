//! Finds where a follower's log diverges from its leader's, and decides what the follower truncates.
//!
//! Logs are compared by leader epoch, never by high watermark (KIP-101): two logs that have a record of the same
//! epoch at the same offset agree up to there. The follower sends its last epoch and its end offset. If those are
//! not in the leader's log, the leader answers with a diverging epoch (KIP-595). The follower truncates and asks
//! again, which may take several rounds (KIP-279), and appends nothing until the logs agree.

#[cfg(test)]
mod tests;

use ringlane_metadata::LogEnd;
use ringlane_protocol::{LeaderEpoch, Offset};

/// What the rules need to know of a log.
pub trait EpochLog {
    fn start_offset(&self) -> Offset;
    fn end_offset(&self) -> Offset;
    /// Known from the record before the start offset on, if the log ever held that.
    fn epoch_at(&self, offset: Offset) -> Option<LeaderEpoch>;
    /// The log's largest epoch that is not above `epoch`, and its end offset. Without one, `epoch` itself and
    /// the offset where the log's epochs begin.
    fn end_offset_for_epoch(&self, epoch: LeaderEpoch) -> (LeaderEpoch, Offset);
    /// The log has forgotten the transactions that ended before this offset.
    fn committed_markers_end(&self) -> Offset;
}

/// Why a leader cannot continue a follower's log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Divergence {
    /// The leader's largest epoch that is not above the follower's last, and its end offset.
    Epoch {
        epoch: LeaderEpoch,
        end_offset: Offset,
    },
    /// The logs cannot be compared.
    OutOfRange,
}

/// The leader's check of a follower's log end.
pub fn find_divergence(leader: &impl EpochLog, follower: LogEnd) -> Option<Divergence> {
    let start = leader.start_offset();
    if follower.offset < start {
        return Some(Divergence::OutOfRange);
    }
    let Some(last_epoch) = follower.epoch else {
        return (follower.offset > leader.end_offset()).then_some(Divergence::OutOfRange);
    };
    let (epoch, end_offset) = leader.end_offset_for_epoch(last_epoch);
    // The logs could agree only in records that the leader has deleted. Unless its last deleted record has the
    // follower's epoch, the follower's producer state may come from batches that the leader never had.
    // Test: `logs_that_could_agree_only_in_deleted_records_are_out_of_range`.
    if end_offset.min(follower.offset) <= start && leader.epoch_at(start - 1) != Some(last_epoch) {
        return Some(Divergence::OutOfRange);
    }
    (epoch < last_epoch || end_offset < follower.offset)
        .then_some(Divergence::Epoch { epoch, end_offset })
}

#[derive(Clone, Copy, Debug)]
pub enum LeaderResponse {
    /// Batches, perhaps none, that continue from `base_offset`.
    Records {
        base_offset: Offset,
        high_watermark: Offset,
    },
    Diverged(Divergence),
    /// Of a kind that this release does not know.
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FollowerAction {
    Append,
    /// End this fetch, truncate, and start another.
    Truncate(Truncation),
    /// End this fetch, and start another from the log end offset.
    FetchAgain,
    Ignore,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Truncation {
    /// Delete the records from this offset on.
    To(Offset),
    /// Delete all records, and continue at this offset.
    FullyAndStartAt(Offset),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Phase {
    #[default]
    NotRequested,
    Fetching,
    Ended,
}

/// One fetch of one partition, from its request until the follower has to truncate or ask again.
#[derive(Clone, Copy, Debug, Default)]
pub struct FollowerState {
    phase: Phase,
    /// These two come only with records that continue the log, so they never apply to a divergent one.
    leader_start_offset: Offset,
    leader_high_watermark: Offset,
}

impl FollowerState {
    /// Whether the leader has been sent the request.
    pub fn is_requested(&self) -> bool {
        self.phase != Phase::NotRequested
    }

    /// True the first time, when the caller must send the request. After that it only reports progress.
    pub fn begin_request(&mut self) -> bool {
        let is_first = !self.is_requested();
        if is_first {
            self.phase = Phase::Fetching;
        }
        is_first
    }

    pub fn on_response(
        &mut self,
        log: &impl EpochLog,
        leader_start_offset: Offset,
        response: LeaderResponse,
    ) -> FollowerAction {
        if self.phase != Phase::Fetching {
            return FollowerAction::Ignore;
        }
        let action = match response {
            LeaderResponse::Records {
                base_offset,
                high_watermark,
            } if base_offset == log.end_offset() => {
                (self.leader_start_offset, self.leader_high_watermark) =
                    (leader_start_offset, high_watermark);
                return FollowerAction::Append;
            }
            LeaderResponse::Records { .. } | LeaderResponse::Unknown => FollowerAction::FetchAgain,
            LeaderResponse::Diverged(divergence) => {
                FollowerAction::Truncate(truncation(log, divergence, leader_start_offset))
            }
        };
        self.phase = Phase::Ended;
        action
    }

    /// The leader's high watermark, as far as the follower has flushed.
    pub fn high_watermark(&self, flushed_offset: Offset) -> Offset {
        self.leader_high_watermark.min(flushed_offset)
    }

    /// The leader's log start offset, as far as the follower has flushed.
    pub fn log_start_offset(&self, flushed_offset: Offset) -> Offset {
        self.leader_start_offset.min(flushed_offset)
    }

    /// How many committed records the follower has heard of and lacks.
    pub fn lag(&self, end_offset: Offset) -> i64 {
        (self.leader_high_watermark - end_offset).max(0)
    }
}

fn truncation(
    log: &impl EpochLog,
    divergence: Divergence,
    leader_start_offset: Offset,
) -> Truncation {
    let fully = Truncation::FullyAndStartAt(leader_start_offset);
    let Divergence::Epoch { epoch, end_offset } = divergence else {
        return fully;
    };
    let (_, own_end_offset) = log.end_offset_for_epoch(epoch);
    match own_end_offset.min(end_offset) {
        // After an unclean election the logs can diverge before a committed marker. Truncating there would reopen
        // a transaction that the follower has forgotten.
        // Test: `a_follower_truncates_fully_rather_than_reopen_a_forgotten_transaction`.
        offset if offset < log.committed_markers_end() => fully,
        offset if offset < log.end_offset() => Truncation::To(offset),
        // After an unclean election the logs can diverge in records that the follower has already deleted. There
        // is then nothing to truncate, and asking again would bring the same answer for ever.
        // Test: `a_follower_that_has_deleted_its_divergent_records_truncates_fully`.
        _ => fully,
    }
}
