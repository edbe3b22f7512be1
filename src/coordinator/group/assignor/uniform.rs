//! The uniform assignor. It evens out the members' partition counts, moving as few partitions as it can.
//!
//! Members keep what they own, and unowned partitions go to the least loaded subscriber. Then partitions move
//! while two loads differ by two or more. With equal subscriptions, loads end within one of each other, and
//! no equally even assignment moves fewer partitions.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};

use uuid::Uuid;

use super::{MemberSpec, Pool};
use crate::group::record::{Partition, Partitions};

/// Balancing one pool can unbalance another that shares members with it. Long chains of overlapping
/// subscriptions converge slowly, and the next rebalance continues from where this one stops.
const MAX_ROUNDS: usize = 32;

/// Each member's partitions of one pool. Those that it owned before come first, so they move last.
type Owned = BTreeMap<usize, Vec<Partition>>;

pub(super) fn assign(members: &[MemberSpec], pools: &[Pool]) -> Vec<Partitions> {
    let mut loads = vec![0; members.len()];
    let (mut owned, kept) = keep_current(members, pools, &mut loads);

    // Pools with few subscribers go first, before other pools have loaded those subscribers.
    let mut order: Vec<usize> = (0..pools.len()).collect();
    order.sort_by_key(|pool| pools[*pool].subscribers.len());
    for &pool in &order {
        assign_unowned(&pools[pool], &kept, &mut owned[pool], &mut loads);
    }
    for _ in 0..MAX_ROUNDS {
        let moves: usize = order
            .iter()
            .map(|&pool| balance(&pools[pool], &mut owned[pool], &mut loads))
            .sum();
        if moves == 0 {
            break;
        }
    }

    let mut targets = vec![Partitions::new(); members.len()];
    for (member, partitions) in owned.into_iter().flatten() {
        targets[member].extend(partitions);
    }
    targets
}

fn keep_current(
    members: &[MemberSpec],
    pools: &[Pool],
    loads: &mut [usize],
) -> (Vec<Owned>, Partitions) {
    let topics: BTreeMap<Uuid, (usize, i32)> = (pools.iter().enumerate())
        .flat_map(|(position, pool)| {
            pool.topics
                .iter()
                .map(move |&(topic, count)| (topic, (position, count)))
        })
        .collect();
    let mut owned = vec![Owned::new(); pools.len()];
    let mut kept = Partitions::new();
    for (member, spec) in members.iter().enumerate() {
        for &(topic, index) in spec.current {
            if let Some(&(pool, count)) = topics.get(&topic)
                && index < count
                && pools[pool].subscribers.binary_search(&member).is_ok()
                && kept.insert((topic, index))
            {
                owned[pool].entry(member).or_default().push((topic, index));
                loads[member] += 1;
            }
        }
    }
    (owned, kept)
}

fn assign_unowned(pool: &Pool, kept: &Partitions, owned: &mut Owned, loads: &mut [usize]) {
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
            owned.entry(*member).or_default().push(partition);
        }
    }
}

/// Returns how many partitions moved. A member that receives one never has to give one up in the same call,
/// since it ends at most one above the least loaded.
fn balance(pool: &Pool, owned: &mut Owned, loads: &mut [usize]) -> usize {
    let load = |member: &usize| loads[*member];
    let lightest = pool.subscribers.iter().map(load).min().unwrap_or(0);
    if owned.keys().all(|member| load(member) < lightest + 2) {
        return 0;
    }
    let mut takers: BTreeSet<_> = pool
        .subscribers
        .iter()
        .map(|&member| (loads[member], member))
        .collect();
    let mut givers: BinaryHeap<_> = owned
        .keys()
        .map(|&member| (loads[member], member))
        .collect();
    let mut moves = 0;
    while let (Some((heavy, giver)), Some(&(light, taker))) = (givers.pop(), takers.first())
        && heavy >= light + 2
    {
        let Some(partition) = owned.get_mut(&giver).and_then(Vec::pop) else {
            continue;
        };
        owned.entry(taker).or_default().push(partition);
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
