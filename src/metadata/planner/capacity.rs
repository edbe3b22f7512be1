//! How much a node can still take, and when it is to give replicas away.

/// Balancing fills a disk up to this share.
const RECEIVING: f64 = 0.80;
/// Where even the emptiest disk is past [`RECEIVING`], as when nodes share one, the limit follows that disk.
const ABOVE_EMPTIEST: f64 = 0.02;
const MAX_RECEIVING: f64 = 0.93;
/// Between the limit for receiving and that for giving away, so that a node never does both in turn.
const HYSTERESIS: f64 = 0.05;
/// No move leaves a disk with less free than this, or than a twentieth if that is smaller.
const RESERVE_BYTES: u64 = 1 << 30;
const TINY_BYTES: u64 = 4 << 20;

#[derive(Clone, Copy, Debug)]
pub struct DiskSpace {
    pub total_bytes: u64,
    pub free_bytes: u64,
}

impl DiskSpace {
    fn used_bytes(self) -> u64 {
        self.total_bytes.saturating_sub(self.free_bytes)
    }

    fn share(self, fill: f64) -> u64 {
        (self.total_bytes as f64 * fill) as u64
    }

    /// Whether the disk is full enough to count as filling. Whether it does also depends on the other nodes'
    /// disks.
    pub fn may_be_filling(self) -> bool {
        self.used_bytes() > self.share(RECEIVING + HYSTERESIS)
    }

    pub fn is_nearly_full(self) -> bool {
        self.used_bytes() > self.max_used_bytes()
    }

    fn max_used_bytes(self) -> u64 {
        self.total_bytes - RESERVE_BYTES.min(self.total_bytes / 20)
    }
}

/// Limits on how full a disk may be, as fractions of its size.
#[derive(Clone, Copy)]
pub(super) struct Limits {
    pub receiving: f64,
    /// Past this, a node gives replicas away.
    pub filling: f64,
}

impl Limits {
    /// Leaves only the reserve.
    pub const MAX_FILL: f64 = 1.0;

    /// The limit for replacing a lost replica of this size. Such copies fill the emptiest disk too, so a
    /// limit that followed that disk would let every disk fill. Tiny replicas, as of the offsets topic, cost
    /// next to nothing.
    pub fn replacing(self, bytes: u64) -> f64 {
        match bytes < TINY_BYTES {
            true => self.filling,
            false => RECEIVING + HYSTERESIS,
        }
    }

    pub fn new(disks: impl Iterator<Item = DiskSpace>) -> Self {
        let fills = disks.map(|it| it.used_bytes() as f64 / it.total_bytes.max(1) as f64);
        let emptiest = fills.reduce(f64::min).unwrap_or(0.0);
        let receiving = (emptiest + ABOVE_EMPTIEST).clamp(RECEIVING, MAX_RECEIVING);
        Self {
            receiving,
            filling: receiving + HYSTERESIS,
        }
    }
}

#[derive(Default)]
pub(super) struct Capacity {
    disk: Option<DiskSpace>,
    spare_replicas: Option<u32>,
    pub new_replicas: u64,
    /// The bytes that are yet to be copied to the node.
    pub incoming_bytes: u64,
    /// The bytes of all the replicas that the node stores. The plan moves all but `kept_bytes` of them away.
    pub stored_bytes: u64,
    pub kept_bytes: u64,
}

impl Capacity {
    pub fn new(disk: Option<DiskSpace>, spare_replicas: Option<u32>) -> Self {
        Self {
            disk,
            spare_replicas,
            ..Self::default()
        }
    }

    /// What the node gives up makes no room, since a plan's moves run at the same time.
    pub fn can_take(&self, bytes: u64, is_new: bool, max_fill: f64) -> bool {
        let has_memory = |spare| !is_new || self.new_replicas < u64::from(spare);
        let has_space = |disk: DiskSpace| {
            disk.used_bytes() + self.incoming_bytes + bytes
                <= disk.share(max_fill).min(disk.max_used_bytes())
        };
        self.spare_replicas.is_none_or(has_memory) && self.disk.is_none_or(has_space)
    }

    /// By how much the disk is past this share once the moves have ended.
    pub fn excess_bytes(&self, fill: f64) -> u64 {
        self.disk.map_or(0, |disk| {
            (disk.used_bytes() + self.incoming_bytes + self.kept_bytes)
                .saturating_sub(self.stored_bytes + disk.share(fill))
        })
    }
}
