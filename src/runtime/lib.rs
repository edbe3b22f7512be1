//! Threads, rings, buffers, deadlines and inboxes. All `unsafe` and all of glommio stay in here.
//!
//! Code above this module is ordinary single-threaded async code. In tests the same functions run
//! on [`sim`], a seeded executor with a fake clock and a disk that loses unflushed writes.
#![allow(unsafe_code)]

mod buffer;
mod device;
mod direct_disk;
mod disk;
mod disk_activity;
mod executor;
pub mod host;
mod inbox;
pub mod memory;
mod net;
mod race;
mod random;
mod read_only;
mod reply;
mod resolver;
mod ring;
mod scheduler;
mod service;
mod signal;
#[cfg(any(test, feature = "simulation"))]
pub mod sim;
#[cfg(test)]
mod tests;
mod timer;
mod turns;

pub use buffer::{AlignedBuf, BLOCK, advance_parts, block_ceil, block_floor};
pub use direct_disk::DirectDisk;
pub use disk::{DirEntry, Disk, File, Flush, Io, Open};
pub use disk_activity::{DiskActivity, DiskProgress, Progress};
pub use executor::{StartError, spawn, spawn_background, start_thread, start_thread_with};
pub use inbox::{Inbox, Sender, inbox};
pub use memory::{Budget, Charge};
pub use net::{Accepted, Listener, Stream, prepare_listener};
pub use race::race;
pub use random::random_id;
pub use read_only::ReadOnlyDisk;
pub use reply::{Awaited, ReplyTo, reply_channel};
pub use resolver::Resolver;
pub use ring::{RingFeatures, features as ring_features};
pub use scheduler::{Load, coarse_now, load, yield_if_due};
pub use service::start_service_thread;
pub use signal::{Gate, GateGuard, Signal};
pub use timer::{Sleep, now, sleep, sleep_until, timeout, timeout_at, wall_ms};
pub use turns::wait_for_turn;
