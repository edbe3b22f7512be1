//! One replica's rules, as state machines that do no I/O and read no clock.

mod leadership;
mod producer_table;
mod producers;
mod refusals;
mod transactions;

pub use leadership::{Extent, Holding, Leadership};
pub use producers::{Admission, Enrolment, ProducerSummary, Producers};
pub use refusals::Refusals;
