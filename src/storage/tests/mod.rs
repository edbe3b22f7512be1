//! Storage on the simulated disk, and once on the real one.

mod basics;
mod fixture;
