//! Keeps users, ACLs, quotas and settings within the memory of the smallest node, since every node holds them all.

use bytesize::ByteSize;
use ringlane_protocol::{ApiError, ErrorCode};

use super::Draft;
use crate::shard::MEMORY_PER_REPLICA;

/// They may take one part in this many of a node's `--memory`.
const DIVISOR: usize = 10;
const LEAST_BYTES: usize = 4 << 20;

impl Draft {
    /// Call before adding any of them.
    pub(super) fn check_memory(&self) -> Result<(), ApiError> {
        let Some(smallest) = self.image.brokers.values().min_by_key(|it| it.max_replicas) else {
            return Ok(());
        };
        let limit =
            (smallest.max_replicas as usize * MEMORY_PER_REPLICA / DIVISOR).max(LEAST_BYTES);
        if self.image.administered_bytes() < limit {
            return Ok(());
        }
        let problem = format!(
            "Users, ACLs, quotas and settings take {}, which is all that the --memory of broker {} allows.",
            ByteSize(limit as u64),
            smallest.id
        );
        Err(ApiError::new(ErrorCode::POLICY_VIOLATION, problem))
    }
}
