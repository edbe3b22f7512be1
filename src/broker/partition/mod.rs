//! One replica's rules, as state machines that do no I/O and read no clock.

mod leadership;
mod refusals;

pub use leadership::{Extent, Holding, Leadership};
pub use refusals::Refusals;
