//! The types of the numbers that must never be mixed up.

use uuid::Uuid;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LogKey {
    pub topic_id: Uuid,
    pub partition: i32,
}
