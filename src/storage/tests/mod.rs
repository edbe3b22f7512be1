//! Storage on the simulated disk, and once on the real one.

mod basics;
mod bounds;
mod compaction;
mod compaction_cost;
mod copies;
mod crashes;
mod damage;
mod doubt;
mod fixture;
mod full_disk;
mod model;
mod repair;
mod retention;
mod scrub;
mod transactions;
mod truncation;
mod txn_index;
mod workload;
