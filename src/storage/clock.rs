//! The wall clock, as a [`Timestamp`].

use ringlane_protocol::Timestamp;

/// This node's clock, which may be wrong or jump.
#[inline]
pub(crate) fn wall_time() -> Timestamp {
    Timestamp(ringlane_runtime::wall_ms())
}
