//! Share partitions on a fake clock, with members that accept, release, reject, vanish and fall silent, and a
//! leader that crashes at any moment.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::Bytes;
use fastrand::Rng;
use ringlane_protocol::messages::AcknowledgementBatch;

use super::*;

const ACCEPT: i8 = 1;
const RELEASE: i8 = 2;
const REJECT: i8 = 3;
const RENEW: i8 = 4;

fn range(first_offset: i64, last_offset: i64, types: &[i8]) -> AcknowledgementBatch {
    AcknowledgementBatch {
        first_offset,
        last_offset,
        acknowledge_types: types.into(),
    }
}

/// A share partition whose every change is stored at once.
struct Fixture {
    partition: SharePartition,
    settings: GroupSettings,
    now_ms: i64,
}

impl Fixture {
    fn with(
        keys: impl IntoIterator<Item = Option<u64>>,
        edit: impl FnOnce(&mut GroupSettings),
    ) -> Self {
        let (mut partition, mut settings) = (SharePartition::default(), GroupSettings::default());
        edit(&mut settings);
        for (offset, key) in (0..).zip(keys) {
            partition.add_record(Offset(offset), key, Timestamp(1), &settings);
        }
        Self {
            partition,
            settings,
            now_ms: 1,
        }
    }

    fn take(&mut self, member: &str) -> Vec<i64> {
        let offsets: Vec<_> = self.partition.acquirable(&self.settings).collect();
        (self.partition).acquire(
            &member.into(),
            offsets.clone(),
            Timestamp(self.now_ms),
            &self.settings,
        );
        offsets.iter().map(|offset| offset.0).collect()
    }

    fn acknowledge(
        &mut self,
        member: &str,
        batches: &[AcknowledgementBatch],
    ) -> Result<(), String> {
        let outcome = (self.partition).acknowledge(
            &member.into(),
            batches,
            Timestamp(self.now_ms),
            &self.settings,
        );
        self.wait(0);
        outcome
    }

    fn wait(&mut self, ms: i64) {
        self.now_ms += ms;
        self.partition.tick(Timestamp(self.now_ms), &self.settings);
        self.partition.take_snapshot();
        self.partition
            .stored(Timestamp(self.now_ms), &self.settings);
    }
}

#[test]
fn each_retry_waits_twice_as_long_up_to_the_limit() {
    let mut fixture = Fixture::with([None], |settings| {
        settings.share_release_backoff_mode = BackoffMode::Exponential;
        (
            settings.share_release_backoff_ms,
            settings.share_release_backoff_max_ms,
        ) = (100, 350);
    });
    assert_eq!(fixture.take("a"), [0]);
    for wait_ms in [100, 200, 350, 350] {
        fixture
            .acknowledge("a", &[range(0, 0, &[RELEASE])])
            .unwrap();
        fixture.wait(wait_ms - 1);
        assert_eq!(fixture.take("a"), [0; 0]);
        fixture.wait(1);
        assert_eq!(fixture.take("a"), [0]);
    }
}

#[test]
fn a_key_that_waits_blocks_only_itself_and_no_key_blocks_nothing() {
    let mut fixture = Fixture::with(
        [Some(1), Some(1), Some(2), Some(2), None, None],
        |settings| {
            settings.share_release_backoff_mode = BackoffMode::Fixed;
        },
    );
    assert_eq!(fixture.take("a"), [0, 2, 4, 5]);
    fixture
        .acknowledge("a", &[range(0, 0, &[RELEASE]), range(2, 2, &[ACCEPT])])
        .unwrap();
    assert_eq!(fixture.take("b"), [3]);
    fixture.wait(1000);
    assert_eq!(fixture.take("b"), [0]);
    fixture.acknowledge("b", &[range(0, 0, &[REJECT])]).unwrap();
    assert_eq!(fixture.take("a"), [1]);
}

#[test]
fn an_acknowledgement_that_is_wrong_in_part_changes_nothing() {
    let mut fixture = Fixture::with([None; 3], |_| {});
    fixture.take("a");
    fixture.acknowledge("a", &[range(1, 1, &[ACCEPT])]).unwrap();
    for (member, batch) in [
        ("a", range(0, 2, &[ACCEPT])),
        ("a", range(2, i64::MAX, &[0])),
        ("b", range(0, 0, &[ACCEPT])),
    ] {
        assert!(fixture.acknowledge(member, &[batch]).is_err());
        assert_eq!(fixture.partition.counts(Offset(0)..Offset(3)).in_flight, 2);
    }
    fixture
        .acknowledge("a", &[range(0, 2, &[ACCEPT, 0, ACCEPT])])
        .unwrap();
    assert_eq!(
        (
            fixture.partition.start_offset().0,
            fixture.partition.held_bytes()
        ),
        (3, 0)
    );
}

#[test]
fn malformed_acknowledgements_are_told_from_good_ones() {
    let good = [range(0, 1, &[1, 2]), range(2, i64::MAX, &[RENEW])];
    assert_eq!(check_acknowledgements(&good, true), Ok(()));
    for bad in [
        &good[..],
        &[range(1, 0, &[1])],
        &[range(i64::MIN, i64::MAX, &[1, 1])],
        &[range(0, 1, &[1]), range(1, 2, &[1])],
        &[range(0, 2, &[1, 1])],
        &[range(0, 0, &[])],
        &[range(0, 0, &[5])],
    ] {
        assert!(check_acknowledgements(bad, false).is_err(), "{bad:?}");
    }
}

#[test]
fn records_whose_holders_keep_vanishing_have_their_last_delivery_alone() {
    let mut fixture = Fixture::with([None; 2], |settings| {
        settings.share_delivery_count_limit = 3
    });
    for _ in 0..2 {
        assert_eq!(fixture.take("a"), [0, 1]);
        fixture.wait(30_000);
    }
    assert_eq!((fixture.take("a"), fixture.take("b")), (vec![0], vec![1]));
}

#[test]
fn memory_and_the_snapshot_follow_the_unsettled_records_however_far_apart() {
    let mut fixture = Fixture::with([None], |_| {});
    fixture.take("slow");
    for first in (1..50_000).step_by(1000) {
        for offset in first..first + 1000 {
            fixture.partition.add_record(
                Offset(offset),
                Some(offset as u64),
                Timestamp(1),
                &fixture.settings,
            );
        }
        fixture.take("quick");
        fixture
            .acknowledge("quick", &[range(first, first + 999, &[ACCEPT])])
            .unwrap();
    }
    assert_eq!(
        (
            fixture.partition.tracked(),
            fixture.partition.last_of_key.len()
        ),
        (1, 0)
    );
    assert!(fixture.partition.take_snapshot().encode().len() < 16);
}

#[test]
fn no_bytes_make_decoding_panic() {
    let mut random = Rng::with_seed(1);
    for _ in 0..20_000 {
        let mut bytes = vec![0; random.usize(..40)];
        random.fill(bytes.get_mut(1..).unwrap_or_default());
        if let Some(snapshot) = ShareSnapshot::decode(&bytes) {
            assert_eq!(ShareSnapshot::decode(&snapshot.encode()), Some(snapshot));
        }
    }
}

/// Each is an offset, an acknowledgement type and its time.
type Acknowledgements = Vec<(i64, i8, i64)>;

/// A share partition's surroundings, and all that its members have been told.
struct World {
    random: Rng,
    settings: GroupSettings,
    now_ms: i64,
    /// The key at each offset. The offsets between hold nothing to deliver.
    log: BTreeMap<i64, Option<u64>>,
    partition: SharePartition,
    stored: Bytes,
    /// The store under way, and the acknowledgements that it will confirm.
    storing: Option<(Bytes, Acknowledgements)>,
    unconfirmed: Acknowledgements,
    /// By offset: the member, and when the lock ends.
    held: BTreeMap<i64, (Arc<str>, i64)>,
    /// Whether or not it was stored, and once it was confirmed.
    accepted: BTreeSet<i64>,
    never_again: BTreeSet<i64>,
    not_before: BTreeMap<i64, i64>,
    dead_letters: BTreeSet<i64>,
    latest_of_key: BTreeMap<u64, i64>,
}

impl World {
    fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let modes = [
            BackoffMode::Off,
            BackoffMode::Fixed,
            BackoffMode::Exponential,
        ];
        let settings = GroupSettings {
            share_delivery_count_limit: random.i32(2..5),
            share_record_lock_duration_ms: 300,
            share_release_backoff_mode: modes[random.usize(..3)],
            share_release_backoff_ms: 40,
            errors_deadletterqueue_topic_name: "dlq.jobs".into(),
            ..GroupSettings::default()
        };
        let (keys, mut log) = (random.u64(..12), BTreeMap::new());
        for offset in 0..120 {
            if random.u8(..8) > 0 {
                log.insert(offset, Some(random.u64(..=keys)).filter(|key| *key > 0));
            }
        }
        Self {
            random,
            settings,
            now_ms: 1,
            log,
            partition: SharePartition::default(),
            stored: ShareSnapshot::default().encode(),
            storing: None,
            unconfirmed: Vec::new(),
            held: BTreeMap::new(),
            accepted: BTreeSet::new(),
            never_again: BTreeSet::new(),
            not_before: BTreeMap::new(),
            dead_letters: BTreeSet::new(),
            latest_of_key: BTreeMap::new(),
        }
    }

    fn step(&mut self, may_crash: bool) {
        let member: Arc<str> = ["a", "b", "c"][self.random.usize(..3)].into();
        match self.random.u8(..100) {
            0..15 => self.add_records(),
            15..35 => self.deliver(&member),
            35..60 => self.acknowledge(&member),
            60..80 => self.store(),
            80..88 => self.write_dead_letter(),
            88..95 => {
                self.now_ms += self.random.i64(0..100);
                self.partition.tick(Timestamp(self.now_ms), &self.settings);
                self.held.retain(|_, (_, until)| *until > self.now_ms);
            }
            95..97 => {
                self.partition
                    .release(&member, Timestamp(self.now_ms), &self.settings);
                self.held.retain(|_, (holder, _)| *holder != member);
            }
            _ if may_crash => self.crash(),
            _ => {}
        }
        assert_eq!(
            self.partition.counts(Offset(0)..Offset(0)).in_flight,
            self.held.len() as i64
        );
    }

    fn add_records(&mut self) {
        for _ in 0..self.random.usize(..12) {
            match self.log.range(self.partition.cursor().0..).next() {
                Some((&offset, &key)) => {
                    self.partition.add_record(
                        Offset(offset),
                        key,
                        Timestamp(self.now_ms),
                        &self.settings,
                    );
                }
                None => self.partition.skip_to(Offset(120)),
            }
        }
    }

    fn deliver(&mut self, member: &Arc<str>) {
        let offsets: Vec<_> = self
            .partition
            .acquirable(&self.settings)
            .take(self.random.usize(1..8))
            .collect();
        for &Offset(offset) in &offsets {
            assert!(!self.never_again.contains(&offset), "{offset} was settled");
            assert!(
                self.not_before
                    .get(&offset)
                    .is_none_or(|due| *due <= self.now_ms)
            );
            assert!(
                self.held
                    .insert(offset, (member.clone(), self.now_ms + 300))
                    .is_none()
            );
            let Some(key) = self.log[&offset] else {
                continue;
            };
            for (earlier, _) in self.log.range(..offset).filter(|it| *it.1 == Some(key)) {
                assert!(
                    self.is_done(*earlier) && !self.held.contains_key(earlier),
                    "{offset} overtook {earlier}"
                );
            }
            let latest = self.latest_of_key.insert(key, offset);
            assert!(latest <= Some(offset), "{offset} came after {latest:?}");
        }
        for acquired in
            self.partition
                .acquire(member, offsets, Timestamp(self.now_ms), &self.settings)
        {
            assert!(
                (1..=self.settings.share_delivery_count_limit)
                    .contains(&acquired.delivery_count.into())
            );
        }
    }

    fn acknowledge(&mut self, member: &Arc<str>) {
        let own = self.held.iter().filter(|(_, (holder, _))| holder == member);
        let own: Vec<_> = own
            .map(|(offset, _)| *offset)
            .filter(|_| self.random.bool())
            .collect();
        let kinds = [ACCEPT, ACCEPT, ACCEPT, RELEASE, RELEASE, REJECT, RENEW];
        let batches: Vec<_> = (own.iter())
            .map(|&offset| range(offset, offset, &[kinds[self.random.usize(..kinds.len())]]))
            .collect();
        self.partition
            .acknowledge(member, &batches, Timestamp(self.now_ms), &self.settings)
            .unwrap();
        for batch in batches {
            let (offset, kind) = (batch.first_offset, batch.acknowledge_types[0]);
            self.held.remove(&offset);
            self.unconfirmed.push((offset, kind, self.now_ms));
            match kind {
                ACCEPT => drop(self.accepted.insert(offset)),
                RENEW => drop(
                    self.held
                        .insert(offset, (member.clone(), self.now_ms + 300)),
                ),
                _ => {}
            }
        }
    }

    /// Begins one, ends one, or gives one up to try again.
    fn store(&mut self) {
        match self.storing.take() {
            None => {
                let snapshot = self.partition.take_snapshot();
                assert_eq!(
                    ShareSnapshot::decode(&snapshot.encode()).as_ref(),
                    Some(&snapshot)
                );
                self.storing = Some((snapshot.encode(), mem::take(&mut self.unconfirmed)));
            }
            Some((_, acknowledgements)) if self.random.u8(..10) == 0 => {
                self.unconfirmed.extend(acknowledgements)
            }
            Some((snapshot, acknowledgements)) => {
                self.stored = snapshot;
                self.partition
                    .stored(Timestamp(self.now_ms), &self.settings);
                for (offset, kind, at_ms) in acknowledgements {
                    match kind {
                        ACCEPT | REJECT => drop(self.never_again.insert(offset)),
                        RELEASE => drop(
                            self.not_before
                                .insert(offset, at_ms + backoff_ms(&self.settings, 1)),
                        ),
                        _ => {}
                    }
                }
            }
        }
    }

    fn write_dead_letter(&mut self) {
        let first = self.partition.archiving().next();
        if let Some((Offset(offset), delivery_count, archive_reason)) = first {
            assert!(
                archive_reason == ArchiveReason::Rejected
                    || i32::from(delivery_count) == self.settings.share_delivery_count_limit
            );
            self.dead_letters.insert(offset);
            self.never_again.insert(offset);
            self.partition.archive(Offset(offset));
        }
    }

    fn crash(&mut self) {
        if let Some((snapshot, _)) = self.storing.take().filter(|_| self.random.bool()) {
            self.stored = snapshot;
        }
        self.partition = SharePartition::new(ShareSnapshot::decode(&self.stored).unwrap());
        (self.held, self.unconfirmed) = Default::default();
    }

    fn is_done(&self, offset: i64) -> bool {
        self.accepted.contains(&offset) || self.dead_letters.contains(&offset)
    }
}

#[test]
fn through_crashes_every_record_ends_accepted_or_dead_lettered_and_keys_keep_their_order() {
    for seed in 0..200 {
        println!("seed {seed}");
        let mut world = World::new(seed);
        let is_over = |world: &World| {
            ShareSnapshot::decode(&world.stored).unwrap().start_offset() == Offset(120)
        };
        let mut steps = 0..200_000;
        while !is_over(&world) {
            world.step(steps.next().expect("the share partition is stuck") < 3000);
        }
        assert!(world.log.keys().all(|offset| world.is_done(*offset)));
        let counts = world.partition.counts(Offset(0)..Offset(120));
        assert_eq!(
            (counts.depth, counts.dead),
            (0, world.dead_letters.len() as i64)
        );
    }
}
