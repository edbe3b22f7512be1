use super::*;

/// The leader epoch of each offset from 0 on, or `None` where the log does not know it. An epoch has one leader,
/// so an epoch and an offset identify a record.
#[derive(Clone, Debug, Default)]
struct ModelLog {
    epochs: Vec<Option<LeaderEpoch>>,
    start: Offset,
    markers_end: Offset,
}

impl ModelLog {
    fn of(epochs: &[i32]) -> Self {
        Self {
            epochs: epochs.iter().copied().map(LeaderEpoch).map(Some).collect(),
            ..Self::default()
        }
    }

    /// Like storage, it remembers the epoch of the last deleted record, and none before that.
    fn starting_at(mut self, start: Offset) -> Self {
        let kept = self.epoch_at(start - 1);
        self.epochs
            .iter_mut()
            .filter(|epoch| **epoch < kept)
            .for_each(|epoch| *epoch = None);
        self.start = start;
        self
    }

    fn end(&self) -> LogEnd {
        LogEnd {
            epoch: self.epoch_at(self.end_offset() - 1),
            offset: self.end_offset(),
        }
    }

    fn truncate(&mut self, truncation: Truncation) {
        match truncation {
            Truncation::To(offset) => {
                self.epochs.truncate(offset.0 as usize);
                self.start = self.start.min(offset);
            }
            Truncation::FullyAndStartAt(start) => {
                *self = Self {
                    epochs: vec![None; start.0 as usize],
                    start,
                    markers_end: Offset::ZERO,
                }
            }
        }
    }
}

impl EpochLog for ModelLog {
    fn start_offset(&self) -> Offset {
        self.start
    }

    fn end_offset(&self) -> Offset {
        Offset(self.epochs.len() as i64)
    }

    fn epoch_at(&self, offset: Offset) -> Option<LeaderEpoch> {
        *self.epochs.get(usize::try_from(offset.0).ok()?)?
    }

    fn end_offset_for_epoch(&self, epoch: LeaderEpoch) -> (LeaderEpoch, Offset) {
        let next = self.epochs.iter().position(|it| *it > Some(epoch));
        let largest = self
            .epochs
            .iter()
            .flatten()
            .filter(|it| **it <= epoch)
            .max();
        (
            *largest.unwrap_or(&epoch),
            next.map_or(self.end_offset(), |next| {
                self.start.max(Offset(next as i64))
            }),
        )
    }

    fn committed_markers_end(&self) -> Offset {
        self.markers_end
    }
}

fn fetching() -> FollowerState {
    let mut state = FollowerState::default();
    assert!(state.begin_request());
    state
}

fn records(base_offset: i64, high_watermark: i64) -> LeaderResponse {
    LeaderResponse::Records {
        base_offset: Offset(base_offset),
        high_watermark: Offset(high_watermark),
    }
}

/// Fetches and truncates until the leader accepts the follower's log end. Returns the truncations.
fn reconcile(leader: &ModelLog, follower: &mut ModelLog) -> Vec<Truncation> {
    let mut truncations = Vec::new();
    while let Some(divergence) = find_divergence(leader, follower.end()) {
        let action =
            fetching().on_response(follower, leader.start, LeaderResponse::Diverged(divergence));
        let FollowerAction::Truncate(truncation) = action else {
            panic!("{action:?} for {divergence:?}")
        };
        follower.truncate(truncation);
        truncations.push(truncation);
        assert!(truncations.len() < 50, "no end: {leader:?} {follower:?}");
    }
    truncations
}

#[test]
fn a_follower_with_a_prefix_of_the_leaders_log_truncates_nothing() {
    let epochs = [0, 0, 1, 3, 3];
    for length in 0..=epochs.len() {
        assert_eq!(
            reconcile(&ModelLog::of(&epochs), &mut ModelLog::of(&epochs[..length])),
            []
        );
    }
}

#[test]
fn a_former_leader_truncates_to_where_its_epoch_ends_on_the_new_leader() {
    let (leader, mut follower) = (ModelLog::of(&[0, 0, 1, 1, 1]), ModelLog::of(&[0, 0, 0, 0]));
    assert_eq!(
        reconcile(&leader, &mut follower),
        [Truncation::To(Offset(2))]
    );
}

#[test]
fn epochs_that_the_leader_never_saw_are_truncated_in_several_rounds() {
    let (leader, mut follower) = (
        ModelLog::of(&[0, 0, 2, 2, 4]),
        ModelLog::of(&[0, 1, 1, 3, 3]),
    );
    assert_eq!(
        reconcile(&leader, &mut follower),
        [Truncation::To(Offset(3)), Truncation::To(Offset(1))]
    );
}

#[test]
fn a_follower_behind_the_leaders_log_start_truncates_fully() {
    let leader = ModelLog::of(&[0; 5]).starting_at(Offset(3));
    assert_eq!(
        reconcile(&leader, &mut ModelLog::of(&[0; 2])),
        [Truncation::FullyAndStartAt(Offset(3))]
    );
}

#[test]
fn logs_that_could_agree_only_in_deleted_records_are_out_of_range() {
    let leader = ModelLog::of(&[0, 2, 2, 2]).starting_at(Offset(2));
    assert_eq!(
        find_divergence(&leader, ModelLog::of(&[0, 1]).end()),
        Some(Divergence::OutOfRange)
    );
    assert_eq!(find_divergence(&leader, ModelLog::of(&[0, 2]).end()), None);
}

#[test]
fn a_follower_truncates_fully_rather_than_reopen_a_forgotten_transaction() {
    for (markers_end, expected) in [
        (2, Truncation::To(Offset(2))),
        (3, Truncation::FullyAndStartAt(Offset(0))),
    ] {
        let mut follower = ModelLog {
            markers_end: Offset(markers_end),
            ..ModelLog::of(&[0; 4])
        };
        assert_eq!(
            reconcile(&ModelLog::of(&[0, 0, 1]), &mut follower),
            [expected]
        );
    }
}

#[test]
fn a_follower_that_has_deleted_its_divergent_records_truncates_fully() {
    let (leader, mut follower) = (
        ModelLog::of(&[0, 0, 0, 2]),
        ModelLog::of(&[0, 1]).starting_at(Offset(2)),
    );
    assert_eq!(
        reconcile(&leader, &mut follower),
        [Truncation::FullyAndStartAt(Offset(0))]
    );
}

#[test]
fn a_follower_takes_the_leaders_offsets_only_as_far_as_it_has_flushed() {
    let mut state = fetching();
    assert_eq!(
        state.on_response(&ModelLog::of(&[0; 4]), Offset(3), records(4, 9)),
        FollowerAction::Append
    );
    assert_eq!(
        (
            state.log_start_offset(Offset(2)),
            state.high_watermark(Offset(2))
        ),
        (Offset(2), Offset(2))
    );
    assert_eq!(
        (
            state.log_start_offset(Offset(10)),
            state.high_watermark(Offset(10))
        ),
        (Offset(3), Offset(9))
    );
    assert_eq!((state.lag(Offset(4)), state.lag(Offset(10))), (5, 0));
}

#[test]
fn only_an_open_fetch_appends_and_only_at_the_log_end() {
    let log = ModelLog::of(&[0; 4]);
    assert_eq!(
        FollowerState::default().on_response(&log, Offset::ZERO, records(4, 4)),
        FollowerAction::Ignore
    );
    for response in [records(3, 4), records(5, 4), LeaderResponse::Unknown] {
        let mut state = fetching();
        assert_eq!(
            state.on_response(&log, Offset::ZERO, response),
            FollowerAction::FetchAgain
        );
        assert!(!state.begin_request());
        assert_eq!(
            state.on_response(&log, Offset::ZERO, records(4, 4)),
            FollowerAction::Ignore
        );
        assert_eq!(state.high_watermark(Offset(4)), Offset::ZERO);
    }
}

/// Two replicas take turns to lead at random, as after unclean elections. With odd seeds they also delete
/// records and forget transactions.
#[test]
fn after_any_history_a_follower_keeps_exactly_what_it_shares_with_the_leader() {
    for seed in 0..2000 {
        let (mut rng, deletes) = (fastrand::Rng::with_seed(seed), seed % 2 == 1);
        let (mut leader, mut follower) = (ModelLog::default(), ModelLog::default());
        for epoch in 0..30 {
            if rng.bool() {
                std::mem::swap(&mut leader, &mut follower);
            }
            leader
                .epochs
                .extend(vec![Some(LeaderEpoch(epoch)); rng.usize(0..4)]);
            if deletes && rng.u8(0..4) == 0 {
                let start = Offset(rng.i64(leader.start.0..=leader.end_offset().0));
                leader = leader.starting_at(start);
                leader.markers_end = leader
                    .markers_end
                    .max(Offset(rng.i64(0..=leader.end_offset().0)));
            }
            // The follower misses most epochs altogether.
            if rng.u8(0..3) > 0 {
                continue;
            }

            let pairs = leader.epochs.iter().zip(&follower.epochs);
            let shared = Offset(pairs.take_while(|(one, other)| one == other).count() as i64);
            reconcile(&leader, &mut follower);
            let end = follower.end_offset();
            assert!(
                deletes || end == shared,
                "seed {seed}: kept {end} of {shared} shared records"
            );
            assert!(
                (leader.start..=leader.end_offset()).contains(&end),
                "seed {seed}"
            );
            assert!(follower.markers_end <= end, "seed {seed}");
            for offset in (follower.start.max(leader.start).0..end.0).map(Offset) {
                assert_eq!(
                    follower.epoch_at(offset),
                    leader.epoch_at(offset),
                    "seed {seed}"
                );
            }

            assert_eq!(
                fetching().on_response(&follower, leader.start, records(end.0, 0)),
                FollowerAction::Append
            );
            let fetched = end.0 as usize..rng.usize(end.0 as usize..=leader.epochs.len());
            follower.epochs.extend(&leader.epochs[fetched]);
        }
    }
}
