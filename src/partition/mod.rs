//! One replica's rules, as state machines that do no I/O and read no clock.

mod producers;

pub use producers::{Admission, PRODUCER_BYTES, ProducerSummary, Producers};
