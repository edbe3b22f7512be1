//! Estimates of the memory that an image takes.

use ringlane_common::config::{Overrides, TopicSettings};

use crate::Image;

/// A replica's share of its partition's record.
const REPLICA_BYTES: usize = 200;
const TOPIC_BYTES: usize = 1200;

/// The settings as they were given, and as they are resolved.
pub(crate) fn settings_bytes(overrides: &Overrides) -> usize {
    let given = (overrides.iter()).map(|(name, value)| 128 + name.len() + 3 * value.len());
    given.sum::<usize>() + usize::from(!overrides.is_empty()) * (1024 + size_of::<TopicSettings>())
}

impl Image {
    /// Users, ACLs, quotas, and the settings of topics and groups.
    pub fn administered_bytes(&self) -> usize {
        self.users.held_bytes()
            + self.acls.held_bytes()
            + self.quotas.held_bytes()
            + self.settings_bytes
            + self.mirrors.held_bytes()
    }

    /// It is counted twice, since a snapshot encodes it.
    pub fn held_bytes(&self) -> usize {
        let replicas: usize = self.usage.values().map(|it| it.replicas as usize).sum();
        2 * (self.administered_bytes()
            + replicas * REPLICA_BYTES
            + self.remote.held_bytes()
            + self.audit.held_bytes()
            + self.topics().len() * TOPIC_BYTES)
    }
}
