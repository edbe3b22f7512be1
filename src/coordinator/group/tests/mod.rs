//! The coordinator under a fake clock: scenarios of single requests, then seeded simulations.

mod admin;
mod classic;
mod client;
mod consumer;
mod cost;
mod host;
mod limits;
mod migration;
mod nonsense;
mod offsets;
mod requests;
mod share;
mod simulation;

use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;

/// Runs `test` with seeds from zero. `SEEDS=100000` runs more of them than `count`.
pub fn for_seeds(count: u64, test: impl Fn(Rng)) {
    let count = std::env::var("SEEDS").map_or(count, |text| text.parse().unwrap());
    for seed in 0..count {
        let outcome = catch_unwind(AssertUnwindSafe(|| test(Rng::with_seed(seed))));
        assert!(outcome.is_ok(), "failed with seed {seed}");
    }
}
