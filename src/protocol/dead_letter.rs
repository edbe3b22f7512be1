//! The settings and record headers of dead-letter topics (KIP-1191).

use super::batch::Header;

/// The group setting that names the dead-letter topic.
pub const NAME: &str = "errors.deadletterqueue.topic.name";
/// The topic setting that lets a topic take dead letters.
pub const ENABLE: &str = "errors.deadletterqueue.group.enable";

pub const TOPIC: &str = "__dlq.errors.topic";
pub const PARTITION: &str = "__dlq.errors.partition";
pub const OFFSET: &str = "__dlq.errors.offset";
pub const GROUP: &str = "__dlq.errors.group";
pub const DELIVERY_COUNT: &str = "__dlq.errors.delivery.count";
pub const MESSAGE: &str = "__dlq.errors.message";

/// Whether the broker added the header, to say where a dead letter comes from.
pub fn is_context(header: &Header) -> bool {
    header.key.starts_with(b"__dlq.errors.")
}

/// Added to a share group's name, this names the consumer group whose offsets record the progress of
/// `ringlane group redrive`.
pub const REDRIVE_SUFFIX: &str = ".redrive";
