//! The transaction coordinator's requests and replies.

use std::collections::{BTreeMap, BTreeSet};

use ringlane_protocol::batch::{Marker, Serial};
use ringlane_protocol::messages::{ListTransactionsRequest, ListedTransaction, TransactionState};
use ringlane_protocol::{ErrorCode, ProducerEpoch, ProducerId};

/// By topic name.
pub type Partitions = BTreeMap<String, BTreeSet<i32>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProducerIdAndEpoch {
    pub id: ProducerId,
    pub epoch: ProducerEpoch,
}

impl ProducerIdAndEpoch {
    /// The last epoch that a producer is given. `i16::MAX` is reserved for the marker that fences it.
    pub const LAST_EPOCH: ProducerEpoch = ProducerEpoch(i16::MAX - 1);
}

#[derive(Clone, Debug)]
pub enum Call {
    /// An action on one transactional id.
    For(String, Action),
    List(ListTransactionsRequest),
}

#[derive(Clone, Debug)]
pub enum Action {
    InitProducerId {
        timeout_ms: i32,
        /// Sent by a producer that wants its own epoch bumped (KIP-360).
        current: Option<ProducerIdAndEpoch>,
        /// An unused producer id, for a new transactional id or exhausted epochs.
        spare_id: ProducerId,
    },
    AddPartitions {
        producer: ProducerIdAndEpoch,
        partitions: Partitions,
        /// Transaction verification (KIP-890): only report which partitions are not in the transaction.
        verify_only: bool,
    },
    EndTxn {
        producer: ProducerIdAndEpoch,
        commits: bool,
        /// Transaction version 2 (KIP-890): bump the epoch, so that each transaction has its own.
        bumps_epoch: bool,
        /// An unused producer id, needed when the bump exhausts the epochs.
        spare_id: Option<ProducerId>,
    },
    Describe,
    /// Every partition has committed this transaction's marker.
    MarkersWritten(Serial),
}

pub type Reply = Result<Answer, ErrorCode>;

#[derive(Clone, Debug, PartialEq)]
pub enum Answer {
    Producer(ProducerIdAndEpoch),
    /// `serial` identifies the transaction. With `verify_only`, `missing` holds the partitions that are not
    /// in it, and so fail verification. Otherwise it is empty.
    PartitionsAdded {
        serial: Serial,
        missing: Partitions,
    },
    Described(Box<TransactionState>),
    Listed(Vec<ListedTransaction>),
    /// A task for the host: write the markers, and then send [`Action::MarkersWritten`].
    Decided(Decision),
    Noted,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Decision {
    pub transactional_id: String,
    pub marker: Marker,
    pub partitions: Partitions,
}
