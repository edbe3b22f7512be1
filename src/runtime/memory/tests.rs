//! The node's memory, on the simulated clock.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use super::*;
use crate::{now, sim, spawn, timeout};

const MIB: usize = 1 << 20;

fn node() -> NodeMemory {
    NodeMemory::new(MemoryLimits {
        total: 100 * MIB,
        transit: 60 * MIB,
        state: 45 * MIB,
        step: MIB / 2,
        resident: None,
    })
}

fn account(node: &NodeMemory, class: Class, limit_mib: usize) -> Account {
    node.account(Terms {
        name: "test",
        class,
        floor: 3 * MIB * usize::from(class == Class::State),
        limit: limit_mib * MIB,
    })
}

/// A cache that takes all that it may, and needs 10 ms to give anything back.
fn greedy_cache(account: &Account) -> Budget {
    let pool = account.pool(MIB);
    let (own, recalls, mut charge) = (pool.clone(), pool.recalls(), pool.overdraw(0));
    spawn(async move {
        loop {
            let allowed = own.cache_allowance(true);
            if allowed < charge.bytes() {
                sleep(Duration::from_millis(10)).await;
            }
            charge.resize(allowed);
            timeout(Duration::from_millis(100), recalls.next()).await;
        }
    });
    pool
}

#[test]
fn one_shard_can_use_what_the_others_leave() {
    sim::run(1, async {
        let groups = account(&node(), Class::State, 48);
        let pools: Vec<_> = (0..32).map(|_| groups.pool(0)).collect();
        pools.iter().for_each(|pool| drop(pool.try_reserve(1000)));
        let held = pools[7].try_reserve(48 * MIB).unwrap();
        assert!(pools[8].try_reserve(1).is_none());
        drop(held);
        assert!(pools[8].try_reserve(48 * MIB).is_some());
    });
}

#[test]
fn one_kind_of_state_cannot_take_anothers_floor() {
    sim::run(1, async {
        let node = node();
        let [flood, other] = [0; 2].map(|_| account(&node, Class::State, 100).pool(0));
        let _flood = flood.try_reserve(flood.available()).unwrap();
        assert_eq!((flood.used(), other.available()), (48 * MIB, 3 * MIB));
    });
}

#[test]
fn caches_share_what_is_free_and_give_it_back() {
    sim::run(1, async {
        let node = node();
        let caches = account(&node, Class::Cache, 80);
        let first = greedy_cache(&caches);
        sleep(Duration::from_secs(10)).await;
        assert_eq!(first.used(), 81 * MIB);
        let second = greedy_cache(&caches);
        sleep(Duration::from_secs(10)).await;
        assert_eq!((first.used(), second.used()), (41 * MIB, 41 * MIB));

        let (frames, began) = (account(&node, Class::Transit, 60).pool(0), now());
        let _frame = frames.reserve(55 * MIB).await;
        assert!(first.used() + second.used() <= 45 * MIB);
        assert!(now() - began < Duration::from_millis(100) && frames.shortages() == 0);
        let _state = account(&node, Class::State, 48)
            .pool(0)
            .try_reserve(30 * MIB)
            .unwrap();
        sleep(Duration::from_millis(100)).await;
        assert!(first.used() + second.used() <= 15 * MIB);
    });
}

#[test]
fn work_goes_on_when_state_has_taken_everything() {
    sim::run(1, async {
        let node = node();
        let _state = account(&node, Class::State, 48).pool(0).overdraw(100 * MIB);
        let [early, late] = [0; 2].map(|_| account(&node, Class::Transit, 25).pool(0));
        let work = async || {
            let _first = early.reserve(4 * MIB).await;
            let _second = late.reserve(20 * MIB).await;
            assert_eq!((early.used(), late.used()), (4 * MIB, 20 * MIB));
        };
        let all = futures::future::join_all((0..5).map(|_| work()));
        assert!(timeout(Duration::from_secs(100), all).await.is_some());
        // With no other work under way, there is nothing to wait for.
        assert!(timeout(Duration::from_millis(1), work()).await.is_some());
        let _several: Vec<_> = (0..12).map(|_| early.try_reserve(MIB).unwrap()).collect();
        assert!(early.try_reserve(MIB).is_none());
    });
}

#[test]
fn an_early_stage_of_work_leaves_room_for_the_next() {
    sim::run(1, async {
        let node = node();
        let _state = account(&node, Class::State, 48).pool(0).overdraw(60 * MIB);
        let [early, late] = [0; 2].map(|_| account(&node, Class::Transit, 50).pool(0));
        let held: Vec<_> = std::iter::from_fn(|| early.try_reserve(MIB)).collect();
        assert!(held.len() > 20 && late.try_reserve(4 * MIB).is_some());
    });
}

#[test]
fn a_large_request_does_not_wait_for_slow_work_of_another_kind() {
    sim::run(1, async {
        let node = node();
        let [slow, large] = [25, 42].map(|it| account(&node, Class::Transit, it).pool(0));
        let _slow = slow.reserve(25 * MIB).await;
        assert!(large.try_reserve(40 * MIB).is_some());
    });
}

#[test]
fn under_any_load_everyone_is_served_within_the_total_and_all_is_returned() {
    for seed in 0..40 {
        sim::run(seed, async {
            let node = node();
            let caches = account(&node, Class::Cache, 50);
            let mut pools = vec![greedy_cache(&caches), greedy_cache(&caches)];
            // Three accounts of two shards each, which every task takes in order.
            for limit in [25, 42, 15] {
                let stage = account(&node, Class::Transit, limit);
                pools.extend([stage.pool(MIB), stage.pool(MIB)]);
            }
            let (pools, left, peak) = (
                Rc::new(pools),
                Rc::new(Cell::new(200)),
                Rc::new(RefCell::new(0)),
            );
            spawn(node.clone().supervise_forever());
            for _ in 0..left.get() {
                let (pools, left, peak) = (pools.clone(), left.clone(), peak.clone());
                spawn(async move {
                    sleep(Duration::from_millis(fastrand::u64(..5000))).await;
                    let mut held = Vec::new();
                    for stage in 1..4 {
                        let bytes = fastrand::usize(..15 * MIB) >> fastrand::u8(..8);
                        let wanted = pools[2 * stage + fastrand::usize(..2)].reserve(bytes);
                        let patience = [1, 10_000_000][usize::from(fastrand::u8(..10) > 0)];
                        held.extend(timeout(Duration::from_millis(patience), wanted).await);
                        let used: usize = pools.iter().map(Budget::used).sum();
                        peak.replace_with(|peak| used.max(*peak));
                        sleep(Duration::from_millis(fastrand::u64(..100))).await;
                    }
                    left.update(|left| left - 1);
                });
            }
            sleep(Duration::from_secs(300)).await;
            assert_eq!(left.get(), 0);
            assert!(
                (90 * MIB / 2..=100 * MIB).contains(&peak.borrow()),
                "{peak:?}"
            );
            assert!(
                pools[2..]
                    .iter()
                    .all(|it| it.used() + it.borrowed_by_node() == 0)
            );
        });
    }
}

#[test]
fn a_small_request_passes_a_huge_one_and_a_waiter_that_gives_up_blocks_nobody() {
    sim::run(1, async {
        let budget = Budget::new(1 << 20);
        let held = budget.reserve(900 << 10).await;
        let mut huge = Box::pin(budget.reserve(1 << 20));
        assert!(futures::poll!(&mut huge).is_pending());
        assert!(held.has_waiters());
        drop(budget.reserve(1024).await);
        drop(huge);
        assert!(!held.has_waiters());
        drop(held);
        assert_eq!(budget.reserve(5 << 20).await.bytes(), 5 << 20);
        assert_eq!(budget.used(), 0);
    });
}
