//! The write path. A change is applied in memory ([`append`], [`truncation`], [`retention`]) and waits in the
//! [`commit_queue`] until the [`committer`] has journaled it. Segment files follow through [`write_behind`] and
//! [`removal`], and a [`checkpoint`] lets the journal recycle its files.

pub(crate) mod append;
pub(crate) mod checkpoint;
pub(crate) mod commit_plan;
pub(crate) mod commit_queue;
mod committer;
mod follower;
pub(crate) mod new_segment;
pub(crate) mod removal;
pub(crate) mod retention;
mod truncation;
pub(crate) mod write_behind;
