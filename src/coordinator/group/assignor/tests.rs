use std::collections::BTreeMap;

use fastrand::Rng;
use ringlane_common::config::AssignorKind::{self, Range, Uniform};
use uuid::Uuid;

use super::{MemberSpec, assign};
use crate::group::members::Topics;
use crate::group::record::{Partition, Partitions};
use crate::group::tests::for_seeds;

fn topics(counts: impl IntoIterator<Item = i32>) -> Topics {
    (1..).map(Uuid::from_u128).zip(counts).collect()
}

fn partitions(topics: &Topics) -> impl Iterator<Item = Partition> {
    topics
        .iter()
        .flat_map(|&(topic, count)| (0..count).map(move |index| (topic, index)))
}

/// Checks that every subscribed partition goes to exactly one subscriber.
fn run(kind: AssignorKind, subscriptions: &[Topics], current: &[Partitions]) -> Vec<Partitions> {
    let members: Vec<_> = (subscriptions.iter().zip(current))
        .map(|(topics, current)| MemberSpec {
            instance_id: None,
            topics: topics.clone(),
            current,
        })
        .collect();
    let targets = assign(kind, &members);
    let mut given: Vec<Partition> = targets.iter().flatten().copied().collect();
    given.sort();
    let subscribed: Partitions = subscriptions.iter().flat_map(partitions).collect();
    assert_eq!(given, Vec::from_iter(subscribed));
    for (target, topics) in targets.iter().zip(subscriptions) {
        assert!(target.iter().all(|partition| covers(topics, partition)));
    }
    targets
}

fn covers(topics: &Topics, (topic, _): &Partition) -> bool {
    topics.iter().any(|(id, _)| id == topic)
}

/// Subscriptions, and lopsided earlier targets that include partitions which are gone.
fn random_group(random: &mut Rng, subscribe_alike: bool) -> (Vec<Topics>, Vec<Partitions>) {
    let all = topics(
        (0..random.usize(1..8))
            .map(|_| random.i32(1..30))
            .collect::<Vec<_>>(),
    );
    let members = random.usize(1..20);
    let subscriptions = (0..members)
        .map(|_| match subscribe_alike {
            true => all.clone(),
            false => all.iter().copied().filter(|_| random.bool()).collect(),
        })
        .collect();
    let mut current = vec![Partitions::new(); members];
    let holders = random.usize(1..members + 3);
    for partition in partitions(&topics([25; 8])) {
        if let Some(target) = current.get_mut(random.usize(..holders)) {
            target.insert(partition);
        }
    }
    (subscriptions, current)
}

#[test]
fn uniform_is_even_and_moves_the_fewest_partitions_when_subscriptions_are_equal() {
    for_seeds(500, |mut random| {
        let (subscriptions, current) = random_group(&mut random, true);
        let targets = run(Uniform, &subscriptions, &current);
        let existing: Partitions = partitions(&subscriptions[0]).collect();
        let (share, extra) = (
            existing.len() / targets.len(),
            existing.len() % targets.len(),
        );
        assert!(
            targets
                .iter()
                .all(|target| (share..=share + 1).contains(&target.len()))
        );

        let had: Vec<usize> = current.iter().map(|it| (it & &existing).len()).collect();
        let most_keepable = had.iter().map(|count| share.min(*count)).sum::<usize>()
            + extra.min(had.iter().filter(|count| **count > share).count());
        let kept: usize = targets
            .iter()
            .zip(&current)
            .map(|(now, before)| (now & before).len())
            .sum();
        assert_eq!(kept, most_keepable);
    });
}

#[test]
fn uniform_leaves_no_move_that_would_narrow_a_gap_and_then_stays_put() {
    for_seeds(500, |mut random| {
        let (subscriptions, current) = random_group(&mut random, false);
        let targets = run(Uniform, &subscriptions, &current);
        for giver in &targets {
            for (taker, topics) in targets.iter().zip(&subscriptions) {
                let could_take = giver.iter().any(|partition| covers(topics, partition));
                assert!(!could_take || giver.len() < taker.len() + 2);
            }
        }
        assert_eq!(run(Uniform, &subscriptions, &targets), targets);
    });
}

#[test]
fn range_gives_even_runs_of_each_topic() {
    for_seeds(200, |mut random| {
        let (subscriptions, current) = random_group(&mut random, false);
        let targets = run(Range, &subscriptions, &current);
        let mut runs: BTreeMap<Uuid, Vec<Vec<i32>>> = BTreeMap::new();
        for (target, topics) in targets.iter().zip(&subscriptions) {
            for &(topic, _) in topics.iter() {
                let run = target
                    .iter()
                    .filter(|(id, _)| *id == topic)
                    .map(|(_, index)| *index);
                runs.entry(topic).or_default().push(run.collect());
            }
        }
        for runs in runs.values() {
            assert!(runs.concat().is_sorted());
            assert!(
                runs.iter()
                    .all(|run| run.len().abs_diff(runs[0].len()) <= 1)
            );
        }
    });
}

#[test]
fn range_lines_topics_up_and_keeps_a_static_members_place_whatever_its_id() {
    let (both, none) = (topics([3, 3]), Partitions::new());
    let member = |instance_id| MemberSpec {
        instance_id,
        topics: both.clone(),
        current: &none,
    };
    let before = assign(Range, &[member(Some("a")), member(Some("b")), member(None)]);
    let after = assign(Range, &[member(None), member(Some("b")), member(Some("a"))]);
    assert!(before.iter().eq(after.iter().rev()));
    assert_eq!(
        before[1],
        both.iter().map(|(topic, _)| (*topic, 1)).collect()
    );
}
