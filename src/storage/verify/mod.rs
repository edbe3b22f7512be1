//! Finding damage ([`scanner`], [`segment_scan`], [`scrub`]) and repairing it, from other replicas ([`repair`],
//! [`repair_source`], [`orphans`]) or by giving records up ([`offline_repair`]).

pub(crate) mod offline_repair;
pub(crate) mod orphans;
pub(crate) mod repair;
mod repair_source;
pub(crate) mod scanner;
pub(crate) mod scrub;
mod scrub_state;
pub(crate) mod segment_scan;
