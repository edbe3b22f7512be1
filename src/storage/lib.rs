//! Logs on disk. Each shard has one [`Store`], which holds the logs of its partitions.
//!
//! A change is applied in memory at once and becomes durable when the shard's one journal commits
//! it. Segment files are written behind, in whole blocks that are never changed afterwards. A
//! checkpoint describes every log, and lets the journal's older files be used again.

mod aborts;
mod append_times;
mod cache;
mod checkpoint;
mod committer;
mod compaction;
mod copy;
mod damage;
mod data_dir;
mod entry;
mod error;
mod examine;
mod files;
#[cfg(any(test, feature = "simulation"))]
#[path = "../../tests/fuzz/targets/recovery.rs"]
pub mod fuzz;
mod index;
mod intact;
mod journal;
mod log;
mod lookup;
mod mend;
mod new_segment;
mod orphans;
mod pace;
mod plausible;
mod producer_state;
mod read;
mod record_file;
mod recovery;
mod removal;
mod repair;
mod reset;
mod reshard;
mod resident;
mod retention;
mod salvage;
mod scanner;
mod scrub;
mod segment;
mod space;
mod store;
mod sweep;
#[cfg(test)]
mod tests;
mod truncation;
mod write_behind;

pub use aborts::{Aborted, Aborts};
pub use compaction::{CompactError, CompactionRule};
pub use data_dir::{DataDir, Manifest, ORIGIN_FILE, StorePlace, make_directory};
pub use error::{OpenError, ReadError, halt, is_passing, persist, survive};
pub use examine::{Finding, Hole};
pub use intact::Pinned;
pub use journal::{Commit, Geometry, Journal};
pub use log::{Derived, Log, SegmentSummary};
pub use lookup::TimedOffset;
pub use mend::Patch;
pub use new_segment::{RewriteError, filler};
pub use orphans::Orphan;
pub use producer_state::{Admission, ProducerState, ProducerSummary, Verification};
pub use read::{Plan, Slice, Want};
pub use record_file::{RecordWriter, read_records};
pub use repair::{OtherReplicas, RangeWanted, Repair, RepairError};
pub use retention::{Breach, RetentionRule};
use ringlane_protocol::TopicIdPartition;
pub use salvage::{Remains, Salvaged};
pub use scrub::Scrubber;
pub use space::SpaceClaims;
pub use store::{Limits, RollRule, Store, StoreStats};
