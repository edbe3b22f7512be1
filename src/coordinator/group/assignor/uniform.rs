//! Evens out the number of partitions that members have, moving as few as it can.
//!
//! Members keep what they have, free partitions go to the least loaded subscriber, and then
//! partitions move while that narrows a gap of two or more. With equal subscriptions, loads end
//! within one of each other, and no assignment that even moves fewer.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};

use uuid::Uuid;

use super::{Candidate, Pool};
use crate::group::record::{Partition, Partitions};

/// Levelling one pool can unlevel another that shares members with it. Long chains of overlapping
/// subscriptions settle slowly, and the next rebalance carries on from where this one stops.
const MAX_ROUNDS: usize = 32;

/// The partitions of one pool that each member has, those that it had before at the bottom.
type Holdings = BTreeMap<usize, Vec<Partition>>;

pub(super) fn assign(members: &[Candidate], pools: &[Pool]) -> Vec<Partitions> {
    let mut loads = vec![0; members.len()];
    let (mut holdings, kept) = keep_current(members, pools, &mut loads);

    // Members with little choice are served first, before others fill them up.
    let mut order: Vec<usize> = (0..pools.len()).collect();
    order.sort_by_key(|pool| pools[*pool].subscribers.len());
    for &pool in &order {
        hand_out_free(&pools[pool], &kept, &mut holdings[pool], &mut loads);
    }
    for _ in 0..MAX_ROUNDS {
        let moves: usize = order
            .iter()
            .map(|&pool| level(&pools[pool], &mut holdings[pool], &mut loads))
            .sum();
        if moves == 0 {
            break;
        }
    }

    let mut targets = vec![Partitions::new(); members.len()];
    for (member, partitions) in holdings.into_iter().flatten() {
        targets[member].extend(partitions);
    }
    targets
}

fn keep_current(
    members: &[Candidate],
    pools: &[Pool],
    loads: &mut [usize],
) -> (Vec<Holdings>, Partitions) {
    let topics: BTreeMap<Uuid, (usize, i32)> = (pools.iter().enumerate())
        .flat_map(|(position, pool)| {
            pool.topics
                .iter()
                .map(move |&(topic, count)| (topic, (position, count)))
        })
        .collect();
    let mut holdings = vec![Holdings::new(); pools.len()];
    let mut kept = Partitions::new();
    for (member, candidate) in members.iter().enumerate() {
        for &(topic, index) in candidate.current {
            if let Some(&(pool, count)) = topics.get(&topic)
                && index < count
                && pools[pool].subscribers.binary_search(&member).is_ok()
                && kept.insert((topic, index))
            {
                holdings[pool]
                    .entry(member)
                    .or_default()
                    .push((topic, index));
                loads[member] += 1;
            }
        }
    }
    (holdings, kept)
}

fn hand_out_free(pool: &Pool, kept: &Partitions, holdings: &mut Holdings, loads: &mut [usize]) {
    let mut lightest: BinaryHeap<_> = pool
        .subscribers
        .iter()
        .map(|&member| Reverse((loads[member], member)))
        .collect();
    let partitions = pool
        .topics
        .iter()
        .flat_map(|&(topic, count)| (0..count).map(move |index| (topic, index)));
    for partition in partitions.filter(|partition| !kept.contains(partition)) {
        if let Some(mut top) = lightest.peek_mut() {
            let Reverse((load, member)) = &mut *top;
            *load += 1;
            loads[*member] += 1;
            holdings.entry(*member).or_default().push(partition);
        }
    }
}

/// Returns how many partitions it moved. A member that receives never has to give within one call,
/// since it ends at most one above the lightest.
fn level(pool: &Pool, holdings: &mut Holdings, loads: &mut [usize]) -> usize {
    let load = |member: &usize| loads[*member];
    let lightest = pool.subscribers.iter().map(load).min().unwrap_or(0);
    if holdings.keys().all(|member| load(member) < lightest + 2) {
        return 0;
    }
    let mut takers: BTreeSet<_> = pool
        .subscribers
        .iter()
        .map(|&member| (loads[member], member))
        .collect();
    let mut givers: BinaryHeap<_> = holdings
        .keys()
        .map(|&member| (loads[member], member))
        .collect();
    let mut moves = 0;
    while let (Some((heavy, giver)), Some(&(light, taker))) = (givers.pop(), takers.first())
        && heavy >= light + 2
    {
        let Some(partition) = holdings.get_mut(&giver).and_then(Vec::pop) else {
            continue;
        };
        holdings.entry(taker).or_default().push(partition);
        for (member, load) in [(giver, heavy - 1), (taker, light + 1)] {
            takers.remove(&(loads[member], member));
            takers.insert((load, member));
            loads[member] = load;
        }
        givers.push((heavy - 1, giver));
        moves += 1;
    }
    moves
}
