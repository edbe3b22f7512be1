//! How `--memory` is shared out. Every user of memory has a pool, so that none can starve another.

use ringlane_runtime::Budget;

/// Larger frames come out of a pool that all shards share.
pub const SMALL_FRAME_BYTES: usize = 2 << 20;
pub const MIN_SHARD_BYTES: usize = 8 << 20;
/// A replica that is written to keeps about a third of this resident, outside any pool: its
/// bookkeeping, its last partial block, and the allocator's gaps around them.
const BYTES_PER_REPLICA: usize = 48 << 10;
/// A connection's task and buffers take a tenth of this while it is idle.
const BYTES_PER_CONNECTION: usize = 32 << 10;

/// Replicas and connections have no share. They live in the margin above `--memory`, and in what
/// the pools leave unused.
#[derive(Clone, Copy, Debug)]
pub struct MemoryPlan {
    pub total: usize,
    pub shards: usize,
}

impl MemoryPlan {
    fn of_shard(self, percent: usize) -> usize {
        self.total / self.shards / 100 * percent
    }

    pub fn cache(self) -> usize {
        self.of_shard(19)
    }

    pub fn large_frames(self) -> usize {
        (self.of_shard(20) * self.shards).max(SMALL_FRAME_BYTES)
    }

    pub fn groups(self) -> usize {
        self.of_shard(8)
    }

    pub fn transactions(self) -> usize {
        self.of_shard(2)
    }

    pub fn replication(self) -> usize {
        self.of_shard(4)
    }

    pub fn cleaner(self) -> usize {
        self.of_shard(4)
    }

    /// All but 1% of this comes out of the margin above `--memory`.
    pub fn producers(self) -> usize {
        self.of_shard(9)
    }

    pub fn aborts(self) -> usize {
        self.of_shard(2)
    }

    pub fn replicas(self) -> usize {
        self.total / BYTES_PER_REPLICA
    }

    pub fn connections(self) -> usize {
        (self.total / BYTES_PER_CONNECTION).max(2048)
    }
}

/// One shard's pools for requests and responses.
pub struct Pools {
    /// What is read from a socket before the size of its frame is reserved.
    pub heads: Budget,
    pub frames: Budget,
    /// Decoded requests, and responses without their records.
    pub requests: Budget,
    /// The same, for requests whose response can be far larger than they are.
    pub inquiries: Budget,
    /// Counts calls, not bytes: those whose reply is built before its size is known.
    pub large_replies: Budget,
    /// Other nodes' requests, on which clients' requests may be waiting.
    pub relayed: Budget,
    /// Records on their way to consumers.
    pub fetches: Budget,
    pub sessions: Budget,
    /// The records that share partitions track, and those that they have read ahead.
    pub queues: Budget,
}

impl Pools {
    pub fn new(plan: MemoryPlan) -> Self {
        let pool = |percent| Budget::new(plan.of_shard(percent));
        Self {
            heads: pool(4),
            frames: pool(10),
            requests: pool(4),
            inquiries: pool(3),
            large_replies: Budget::new(4),
            relayed: pool(2),
            fetches: pool(10),
            sessions: pool(2),
            queues: pool(5),
        }
    }
}
