//! One replica's rules, as state machines that do no I/O and read no clock.

mod leadership;
mod producers;
mod refusals;
mod transactions;

pub use leadership::{Extent, Holding, Leadership};
pub use producers::{Admission, Enrolment, PRODUCER_BYTES, ProducerSummary, Producers};
pub use refusals::Refusals;
