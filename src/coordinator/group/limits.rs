//! Bounds on what clients may make the coordinator keep. docs/groups.md lists them.

use ringlane_protocol::{ApiError, ErrorCode};

/// A group id is repeated in the key of every offset, so Kafka's 32 KiB would let a small commit
/// write hundreds of megabytes. The same holds for member and instance ids.
pub const ID_BYTES: usize = 1024;
/// Kafka's clients offer one protocol for each assignor.
pub const PROTOCOLS: usize = 64;
/// One member's subscription, or its classic metadata, or its classic assignment. Kafka fits a
/// whole classic group in this much by default.
pub const MEMBER_BYTES: usize = 1 << 20;
/// The records of one commit or one DeleteGroups, or the assignments of one SyncGroup.
pub const WRITE_BYTES: usize = 16 << 20;
/// A new group is refused unless spare memory exceeds the memory in use divided by this, so that existing
/// groups can grow.
pub const RESERVE_DIVISOR: usize = 8;
/// Each regular expression is matched against every topic whenever topics change.
pub const REGEXES_PER_GROUP: usize = 256;

pub fn check_group_id(id: &str) -> Result<(), ApiError> {
    check_length("group id", id, ErrorCode::INVALID_GROUP_ID)
}

pub fn check_member_ids(member_id: &str, instance_id: Option<&str>) -> Result<(), ApiError> {
    check_length("member id", member_id, ErrorCode::INVALID_REQUEST)?;
    check_length(
        "instance id",
        instance_id.unwrap_or_default(),
        ErrorCode::INVALID_REQUEST,
    )
}

fn check_length(what: &str, id: &str, code: ErrorCode) -> Result<(), ApiError> {
    if id.len() > ID_BYTES {
        return Err(ApiError::new(
            code,
            format!("The {what} is longer than {ID_BYTES} bytes."),
        ));
    }
    Ok(())
}
