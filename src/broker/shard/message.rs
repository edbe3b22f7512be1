//! Everything that one thread can ask of a shard. A message's handler never waits.

use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;

use crate::controller::Update;
use crate::peer::Caller;
use ringlane_common::metrics::Metrics;
use ringlane_coordinator::{Call, Reply, transaction};
use ringlane_protocol::ApiError;
use ringlane_protocol::ErrorCode;
use ringlane_protocol::TopicIdPartition;
use ringlane_protocol::batch::{Batch, Marker};
use ringlane_runtime::{Charge, ReplyTo};
use ringlane_schema::peer::DiskUsageT;
use ringlane_storage::{Aborted, Slice, TimedOffset};
use ringlane_storage::{ProducerSummary, Verification};

pub enum Message {
    Image(Update),
    Append(Append),
    Poll(Poll),
    Unwatch(WatchId),
    Query(Vec<Query>, ReplyTo<Vec<Result<Answer, ErrorCode>>>),
    /// For the coordinator of this partition of the groups' topic.
    Group(i32, Box<Call>, ReplyTo<Reply>),
    /// For the coordinator of this partition of the transactions' topic.
    Transaction(i32, Box<transaction::Call>, ReplyTo<transaction::Reply>),
    Mark(Marks),
    Queue(super::queues::QueueMessage),
    Metrics(ReplyTo<Metrics>),
    /// Not answered by a shard without a store.
    DiskUsage(ReplyTo<DiskUsageT>),
    Traffic(ReplyTo<super::TrafficReport>),
    /// Asks for the replicas that are damaged.
    Damaged(ReplyTo<Vec<TopicIdPartition>>),
    /// A request in Kafka's format, without its size, for this node or another. No ACL applies.
    Call(i32, Bytes, ReplyTo<Vec<Bytes>>),
    /// Another node's connection.
    Caller(Caller),
    Ping(ReplyTo<super::ShardHealth>),
    Connectivity(super::Connectivity),
    /// Take no more records that another node can take. Answered once none waits to be committed.
    Drain(ReplyTo<()>),
    /// Answered once everything is flushed.
    Stop(ReplyTo<()>),
    /// The simulation's way to cause a fault inside a shard.
    #[cfg(test)]
    Run(Box<ShardTask>),
}

#[cfg(test)]
type ShardTask = dyn FnOnce(&std::rc::Rc<super::Shard>) + Send;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Acks {
    None,
    Leader,
    All,
}

/// Validated batches of one request. The reply has an outcome for each, in order.
pub struct Append {
    pub batches: Vec<Offer>,
    pub acks: Acks,
    /// For the followers to have them.
    pub deadline: Instant,
    pub reply: ReplyTo<Vec<Result<Appended, ApiError>>>,
}

pub struct Offer {
    pub key: TopicIdPartition,
    pub batch: Batch,
    /// What the coordinator said, if the batch would open a transaction in its partition.
    pub verification: Option<Result<Verification, ErrorCode>>,
    /// The answer to an earlier batch of its producer, if that is yet to be sent again.
    pub refused_ahead: Option<ErrorCode>,
}

/// The reply has an outcome for each marker, in order, once it is committed.
pub struct Marks {
    pub markers: Vec<(TopicIdPartition, Marker)>,
    /// An operator sent them, not a coordinator.
    pub is_by_hand: bool,
    pub reply: ReplyTo<Vec<Result<Appended, ApiError>>>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Appended {
    pub base_offset: i64,
    /// -1 unless the topic uses LogAppendTime.
    pub append_time_ms: i64,
    pub log_start_offset: i64,
}

/// Names the partitions of one fetch session on each shard that owns some of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WatchId {
    pub shard: usize,
    pub number: u64,
}

/// A session's own name for one of its partitions.
pub type Token = usize;

/// Changes a watch, and asks what it has to report.
pub struct Poll {
    pub watch: WatchId,
    /// The consumer's, if it may be served by a follower.
    pub rack: Option<Arc<str>>,
    pub isolation: Isolation,
    /// Forget all of its partitions first.
    pub reset: bool,
    pub forgotten: Vec<Token>,
    pub updated: Vec<(Token, Wanted)>,
    pub min_bytes: usize,
    pub max_bytes: usize,
    pub now: ReplyTo<Findings>,
    /// If `now` gets less than `min_bytes`, this is answered when there is more. Else it is dropped.
    pub later: ReplyTo<Findings>,
}

/// What a consumer wants of a partition, and what it has been told.
#[derive(Clone, Copy, Debug)]
pub struct Wanted {
    pub key: TopicIdPartition,
    /// Lower turns are served first.
    pub turn: u64,
    pub offset: i64,
    pub max_bytes: usize,
    pub leader_epoch: i32,
    pub last_fetched_epoch: i32,
    pub known: Bounds,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Isolation {
    #[default]
    ReadUncommitted,
    ReadCommitted,
}

impl Isolation {
    pub fn from_level(level: i8) -> Self {
        if level == 1 {
            Self::ReadCommitted
        } else {
            Self::ReadUncommitted
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bounds {
    pub log_start: i64,
    pub last_stable: i64,
    pub high_watermark: i64,
}

impl Bounds {
    pub const UNKNOWN: Self = Self {
        log_start: -1,
        last_stable: -1,
        high_watermark: -1,
    };

    /// Where a reader must stop.
    pub fn end(self, isolation: Isolation) -> i64 {
        match isolation {
            Isolation::ReadUncommitted => self.high_watermark,
            Isolation::ReadCommitted => self.last_stable,
        }
    }
}

/// It changes nothing on the shard, so findings may be dropped unread.
#[derive(Default)]
pub struct Findings {
    pub reports: Vec<Report>,
    /// Records were left out for lack of room, so waiting would bring no more.
    pub is_full: bool,
    /// For the records in `reports`.
    pub charge: Option<Charge>,
}

pub struct Report {
    pub token: Token,
    pub bounds: Bounds,
    pub news: News,
}

pub enum News {
    Bounds,
    /// With the aborted transactions among them, for a reader that asked.
    Records(Slice, Vec<Aborted>),
    /// The consumer has read records that the log does not hold. Its epoch ends at this offset.
    Diverged {
        epoch: i32,
        end_offset: i64,
    },
    /// This follower is in the consumer's rack.
    Nearer(i32),
    Failed(ErrorCode),
}

pub struct Query {
    pub key: TopicIdPartition,
    /// As the client knows it, or -1.
    pub leader_epoch: i32,
    pub question: Question,
}

#[derive(Clone, Copy, Debug)]
pub enum Question {
    Earliest,
    Latest(Isolation),
    FirstAtOrAfter(i64, Isolation),
    LargestTimestamp(Isolation),
    /// An offset in tiered storage, of which there is none.
    Tiered,
    EndOfEpoch(i32),
    /// Delete the records before this offset, or before the high watermark.
    Trim(Option<i64>),
    Size,
    ProducerState,
    /// Whether this producer id and epoch have a transaction open.
    InTransaction(i64, i16),
}

#[derive(Clone, Debug)]
pub enum Answer {
    Offset(Option<TimedOffset>),
    /// `lag` counts the committed records that a follower has heard of and lacks.
    Size {
        bytes: u64,
        lag: i64,
    },
    ProducerState(Arc<[ProducerSummary]>),
    InTransaction(bool),
}
