//! The uses of `--memory`, and the terms on which each borrows from it. docs/operations.md has the same table.

use ringlane_runtime::Budget;
use ringlane_runtime::memory::{Account, Class, MemoryLimits, NodeMemory, Terms};

/// A larger frame or packet is reserved twice: for itself, and for its copy in the cache.
pub const SMALL_FRAME_BYTES: usize = 2 << 20;
pub const MIN_SHARD_BYTES: usize = 8 << 20;
/// From this much `--memory` on, resident memory is held to it.
const LEAST_PROMISED_BYTES: usize = 64 << 20;
/// What no pool accounts for: the program, and each shard's ring, stack and buffers.
const PROGRAM_BYTES: usize = 28 << 20;
/// What the pools get even if the program leaves less, so that a node with very little memory still works.
const LEAST_LENDABLE_BYTES: usize = 30 << 20;
const THREAD_BYTES: usize = 1 << 20;
/// A replica that is written to takes about a sixth of this, and needs room in the cache besides.
pub const MEMORY_PER_REPLICA: usize = 48 << 10;
const MEMORY_PER_CONNECTION: usize = 32 << 10;
/// Every node has room for this many connections without TLS.
const LEAST_CONNECTIONS: usize = 2048;
/// A connection's task, and what it keeps of its login and its client.
pub const CONNECTION_BYTES: usize = 7 << 10;
/// More than zstd's largest window that is allowed, with the decoder's tables.
const LEAST_INFLATION_BYTES: usize = 10 << 20;

#[derive(Clone, Copy, Debug)]
pub struct MemoryPlan {
    pub total: usize,
    pub shards: usize,
}

impl MemoryPlan {
    fn of_node(self, percent: usize) -> usize {
        self.total / 100 * percent
    }

    fn of_shard(self, percent: usize) -> usize {
        self.of_node(percent) / self.shards
    }

    /// What is left for the pools.
    fn lendable(self) -> usize {
        let shard = THREAD_BYTES + 2 * self.kept_for_inflation();
        let fixed = PROGRAM_BYTES + self.stream_credit() + self.shards * shard;
        let least = LEAST_LENDABLE_BYTES.min(self.of_node(60));
        self.total.saturating_sub(fixed).max(least)
    }

    /// Sizes a shard's journal, which recovery replays into the cache.
    pub fn usual_cache(self) -> usize {
        self.of_shard(19)
    }

    pub fn largest_request(self) -> usize {
        self.of_node(20).max(SMALL_FRAME_BYTES)
    }

    /// The most that decompressing one batch may hold at once.
    pub fn largest_inflation(self) -> usize {
        self.of_node(20).max(LEAST_INFLATION_BYTES)
    }

    /// The largest decoder or buffer that a shard keeps from one compressed batch to the next.
    pub fn kept_for_inflation(self) -> usize {
        self.of_shard(2).min(LEAST_INFLATION_BYTES)
    }

    /// The most that one shard reads for one fetch, unless a single batch is larger.
    pub fn largest_read(self) -> usize {
        self.of_shard(10) / 4
    }

    /// For the packets of all of a shard's followers together.
    pub fn packets(self) -> usize {
        self.of_shard(4)
    }

    /// What other nodes may send ahead on shared connections. It fills only while shards stall.
    pub fn stream_credit(self) -> usize {
        self.total / 64
    }

    /// The blocks and indexes from the object store that one shard keeps.
    pub fn downloads(self) -> usize {
        self.of_shard(9)
    }

    /// The size of the objects that a shard uploads, so that several are under way at once.
    pub fn object(self) -> usize {
        (self.of_shard(10) / 4).clamp(256 << 10, 8 << 20)
    }

    pub fn cleaner(self) -> usize {
        self.of_shard(4)
    }

    /// For one partition's answer to DescribeProducers.
    pub fn described_producers(self) -> usize {
        self.of_shard(9)
    }

    /// For the committed offsets in one response about many groups.
    pub fn group_replies(self) -> usize {
        self.of_node(2)
    }

    /// Older aborted transactions are read from the disk.
    pub fn aborts(self) -> usize {
        self.of_shard(2)
    }

    /// For the schema registry's state.
    pub fn schemas(self) -> usize {
        self.of_node(20)
    }

    /// For the schemas that are kept parsed.
    pub fn parsed_schemas(self) -> usize {
        self.of_node(3)
    }

    /// What the values of one record may take while its schema checks or decodes it. Every shard may do that at once.
    pub fn parsed_record(self) -> usize {
        self.of_shard(20)
    }

    /// The most of a compressed record that is inflated to validate it.
    pub fn largest_validated(self) -> usize {
        (self.largest_inflation() / 8).max(2 << 20)
    }

    pub fn replicas(self) -> usize {
        self.total / MEMORY_PER_REPLICA
    }

    pub fn connections(self) -> usize {
        (self.total / MEMORY_PER_CONNECTION).max(LEAST_CONNECTIONS)
    }

    fn limits(self, is_watched: bool) -> MemoryLimits {
        let total = self.lendable();
        MemoryLimits {
            total,
            // The largest request must fit, with its copy.
            transit: (total / 100 * 60).max(self.of_node(45)),
            state: total / 100 * 45,
            step: (total / self.shards / 128).min(8 << 20),
            resident: (is_watched && self.total >= LEAST_PROMISED_BYTES).then_some(self.total),
        }
    }
}

impl Accounts {
    /// For a thread that is no shard.
    pub fn inflation_pool(&self) -> Budget {
        self.inflation.0.pool(0)
    }

    /// For the schema registry, which admits no more than [`MemoryPlan::schemas`].
    pub fn metadata_pool(&self) -> Budget {
        self.metadata.0.pool(0)
    }
}

/// The terms of one account, and the reserve of each shard's pool.
type Share = (Terms, usize);

/// Derives the terms of the accounts from a plan.
struct Shares {
    plan: MemoryPlan,
    usual_cache: usize,
}

impl Shares {
    /// A twentieth of the memory is kept for the caches, and they may borrow nearly a half.
    fn cache(&self, name: &'static str) -> Share {
        let limit = self.usual_cache * self.plan.shards / 2 * 5;
        (terms(name, Class::Cache, 0, limit), self.usual_cache / 4)
    }

    /// The reserve is in thousandths of the shard's memory, and the limit in hundredths of the node's.
    fn transit(&self, name: &'static str, reserve: usize, limit: usize) -> Share {
        let terms = terms(name, Class::Transit, 0, self.plan.of_node(limit));
        (terms, self.plan.of_shard(reserve) / 10)
    }

    /// State has a floor for the node, and no reserve on each shard: most shards may never need one.
    fn state(&self, name: &'static str, limit: usize) -> Share {
        let part = |percent| self.plan.lendable() / 100 * percent;
        (terms(name, Class::State, part(3), part(limit)), 0)
    }

    fn connections(&self, name: &'static str) -> Share {
        let floor = LEAST_CONNECTIONS * CONNECTION_BYTES + (1 << 20);
        let limit = floor + self.state(name, 45).0.limit;
        (terms(name, Class::State, floor, limit), 0)
    }
}

fn terms(name: &'static str, class: Class, floor: usize, limit: usize) -> Terms {
    Terms {
        name,
        class,
        floor,
        limit,
    }
}

macro_rules! pools {
    ($($(#[$doc:meta])* $pool:ident = $share:ident($($argument:expr),*);)*) => {
        /// The node's memory, with an account for each use.
        pub struct Accounts {
            pub node: NodeMemory,
            $($pool: (Account, usize),)*
        }

        /// One shard's pools. Work that holds a charge waits only for pools that come later in this list.
        pub struct Pools {
            $($(#[$doc])* pub $pool: Budget,)*
        }

        impl Accounts {
            /// `is_watched`: this node is alone in its process, so resident memory is its own.
            pub fn new(plan: MemoryPlan, usual_cache: usize, is_watched: bool) -> Self {
                let node = NodeMemory::new(plan.limits(is_watched));
                let shares = Shares { plan, usual_cache };
                let open = |(terms, reserve): Share| (node.account(terms), reserve);
                Self {
                    $($pool: open(shares.$share($($argument),*)),)*
                    node,
                }
            }
        }

        impl Pools {
            pub fn new(accounts: &Accounts) -> Self {
                Self {
                    $($pool: accounts.$pool.0.pool(accounts.$pool.1),)*
                }
            }

            pub fn all(&self) -> impl Iterator<Item = &Budget> {
                [$(&self.$pool),*].into_iter()
            }
        }
    };
}

pools! {
    /// What is read from a socket before the size of its frame is reserved.
    heads = transit("frames", 5, 8);
    frames = transit("frames", 10, 25);
    large_frames = transit("large_frames", 0, 42);
    /// Frames that arrive slowly, which must not hold up those that do not.
    slow_frames = transit("slow_frames", 0, 25);
    /// Decoded requests, and responses without their records.
    requests = transit("requests", 10, 15);
    /// The same, for fetches, which may wait long.
    polls = transit("requests", 5, 25);
    /// The same, for requests whose response can be far larger than they are.
    inquiries = transit("requests", 5, 10);
    /// Responses that list much of the node's state, while they are gathered and sent.
    listings = transit("listings", 2, 40);
    /// Other nodes' requests, on which clients' requests may be waiting.
    relayed = transit("relayed", 5, 10);
    /// Records on their way to consumers.
    fetches = transit("fetches", 10, 25);
    /// Blocks from the object store, for consumers.
    downloads = transit("downloads", 0, 10);
    /// Objects that are being uploaded, copied or restored. A store that hangs can hold no more than this.
    uploads = transit("uploads", 0, 10);
    /// Responses from mirrors' sources.
    mirrors = transit("mirrors", 0, 15);
    to_followers = transit("replication", 5, 25);
    from_leaders = transit("replication", 5, 44);
    /// The log cleaner's map of keys, and its buffers.
    compaction = transit("compaction", 0, 10);
    cleaned_batches = transit("compaction", 0, 42);
    cleaner_inflation = transit("decompression", 0, 25);
    /// Large batches that the broker itself reads.
    scans = transit("scans", 0, 42);
    inflation = transit("decompression", 0, 25);
    /// TLS records that are partly received or sent. Nothing waits for it.
    tls = transit("tls", 2, 15);
    cache = cache("cache");
    connections = connections("connections");
    sessions = state("sessions", 25);
    groups = state("groups", 48);
    transactions = state("transactions", 48);
    /// Idempotent producers, and recent aborted transactions.
    producers = state("producers", 30);
    /// What a share partition takes whatever it tracks.
    share_partitions = state("queues", 30);
    /// The records that share partitions track, and those that they have read ahead.
    queues = state("queues", 10);
    /// The controller admits replicas, and users, ACLs and quotas, by each node's `--memory`.
    replicas = state("replicas", 48);
    metadata = state("metadata", 48);
}
