//! Sizes packets so that replication stays within its share of memory. A connection holds one packet at a time.

use std::cell::Cell;

const MIN_PACKET_BYTES: usize = 32 << 10;
const MAX_PACKET_BYTES: usize = 1 << 20;

pub struct PacketBudget {
    total_bytes: usize,
    /// To leaders and from followers.
    connections: Cell<usize>,
}

impl PacketBudget {
    pub fn new(total_bytes: usize) -> Self {
        Self {
            total_bytes,
            connections: Cell::new(0),
        }
    }

    pub(super) fn add_connection(&self) {
        self.connections.update(|count| count + 1);
    }

    pub(super) fn remove_connection(&self) {
        self.connections.update(|count| count - 1);
    }

    pub(super) fn packet_bytes(&self) -> usize {
        (self.total_bytes / self.connections.get().max(1)).clamp(MIN_PACKET_BYTES, MAX_PACKET_BYTES)
    }
}
