//! Storage on the simulated disk, and once on the real one.

mod basics;
mod bounds;
mod crashes;
mod damage;
mod fixture;
mod full_disk;
mod model;
mod workload;
