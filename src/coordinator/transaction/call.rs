//! What the transaction coordinator is asked, and what it answers.

use std::collections::{BTreeMap, BTreeSet};

use ringlane_protocol::ErrorCode;
use ringlane_protocol::batch::{Marker, Serial};
use ringlane_protocol::messages::{ListTransactionsRequest, ListedTransaction, TransactionState};

/// By topic name.
pub type Partitions = BTreeMap<String, BTreeSet<i32>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProducerIdAndEpoch {
    pub id: i64,
    pub epoch: i16,
}

impl ProducerIdAndEpoch {
    /// The highest epoch is kept for the marker that fences the one below it.
    pub const LAST_EPOCH: i16 = i16::MAX - 1;
}

#[derive(Clone, Debug)]
pub enum Call {
    /// About one transactional id.
    For(String, Action),
    List(ListTransactionsRequest),
}

#[derive(Clone, Debug)]
pub enum Action {
    Init {
        timeout_ms: i32,
        /// Given by a producer that wants a new epoch for itself.
        current: Option<ProducerIdAndEpoch>,
        /// A producer id that has never been used, in case one is needed.
        spare_id: i64,
    },
    AddPartitions {
        producer: ProducerIdAndEpoch,
        partitions: Partitions,
        verify_only: bool,
    },
    End {
        producer: ProducerIdAndEpoch,
        commits: bool,
        /// As KIP-890 has it, each transaction then has an epoch of its own.
        raises_epoch: bool,
        /// Needed when the last epoch is raised.
        spare_id: Option<i64>,
    },
    Describe,
    /// Every partition has committed this transaction's marker.
    MarkersWritten(Serial),
}

pub type Reply = Result<Answer, ErrorCode>;

#[derive(Clone, Debug, PartialEq)]
pub enum Answer {
    Producer(ProducerIdAndEpoch),
    /// `missing` is empty unless the call only verified.
    PartitionsAdded {
        serial: Serial,
        missing: Partitions,
    },
    Described(Box<TransactionState>),
    Listed(Vec<ListedTransaction>),
    /// An errand: write the markers, and then say so.
    Decided(Decision),
    Noted,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Decision {
    pub transactional_id: String,
    pub marker: Marker,
    pub partitions: Partitions,
}
