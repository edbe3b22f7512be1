//! The record that says what type a group is, and holds what only that type has.
//!
//! Code that depends on the type matches on [`GroupType`] or [`TypeMetadata`] with no wildcard, so a new
//! type fails to compile wherever it must be handled.

use ringlane_protocol::Timestamp;

/// An enum whose variants have names in Kafka's protocol. `NAMES` cannot miss one.
macro_rules! named {
    ($(#[$doc:meta])* $kind:ident { $($(#[$variant_doc:meta])* $variant:ident = $name:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $kind { $($(#[$variant_doc])* $variant,)* }

        impl $kind {
            pub const NAMES: &[&str] = &[$($name,)*];

            pub fn name(self) -> &'static str {
                Self::NAMES[self as usize]
            }
        }
    };
}

named! {
    GroupType {
        Classic = "classic",
        /// KIP-848.
        Consumer = "consumer",
        /// KIP-932.
        Share = "share",
    }
}

named! {
    /// The state that ListGroups and the describe APIs report, for a group of any type.
    GroupState {
        PreparingRebalance = "PreparingRebalance",
        CompletingRebalance = "CompletingRebalance",
        Stable = "Stable",
        Empty = "Empty",
        Assigning = "Assigning",
        Reconciling = "Reconciling",
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct GroupMetadata {
    /// A classic group's generation, or the group epoch of the other types.
    pub epoch: i32,
    /// When the last member left. Zero if that never happened.
    pub empty_since_ms: Timestamp,
    pub protocol_type: String,
    pub of_type: TypeMetadata,
}

#[derive(Clone, Debug, PartialEq)]
pub enum TypeMetadata {
    Classic(ClassicMetadata),
    Consumer(ConsumerMetadata),
    Share(ShareMetadata),
}

#[derive(Clone, Debug, PartialEq)]
pub struct ClassicMetadata {
    pub state: ClassicState,
    pub protocol_name: String,
    /// The id of the member that computes the assignment.
    pub leader: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClassicState {
    Empty,
    /// Waiting for every member's JoinGroup.
    PreparingRebalance,
    /// Waiting for the leader's SyncGroup.
    CompletingRebalance,
    Stable,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ConsumerMetadata {
    /// The group epoch for which the target assignment was computed.
    pub assignment_epoch: i32,
    /// A hash of the subscribed topics at that epoch.
    pub topics_hash: u64,
}

/// Every member is assigned all partitions of its topics, so the assignment epoch is the group epoch.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ShareMetadata {
    /// A hash of the subscribed topics at the last epoch bump.
    pub topics_hash: u64,
}

impl ClassicMetadata {
    pub const EMPTY: Self = Self {
        state: ClassicState::Empty,
        protocol_name: String::new(),
        leader: String::new(),
    };
}

/// The accessors of one type's metadata. A handler matches on the type before it calls them.
macro_rules! accessors {
    ($($variant:ident($metadata:ty): $get:ident, $get_mut:ident;)*) => {$(
        pub fn $get(&self) -> &$metadata {
            match &self.of_type {
                TypeMetadata::$variant(metadata) => metadata,
                other => panic!("expected a {} group: {other:?}", stringify!($get)),
            }
        }

        pub fn $get_mut(&mut self) -> &mut $metadata {
            match &mut self.of_type {
                TypeMetadata::$variant(metadata) => metadata,
                other => panic!("expected a {} group: {other:?}", stringify!($get)),
            }
        }
    )*};
}

impl GroupMetadata {
    /// Kafka's "simple" group: a classic one that has only ever had offsets committed to it.
    pub const SIMPLE: Self = Self {
        epoch: 0,
        empty_since_ms: Timestamp::ZERO,
        protocol_type: String::new(),
        of_type: TypeMetadata::Classic(ClassicMetadata::EMPTY),
    };

    accessors! {
        Classic(ClassicMetadata): classic, classic_mut;
        Consumer(ConsumerMetadata): consumer, consumer_mut;
        Share(ShareMetadata): share, share_mut;
    }

    pub fn group_type(&self) -> GroupType {
        match self.of_type {
            TypeMetadata::Classic(_) => GroupType::Classic,
            TypeMetadata::Consumer(_) => GroupType::Consumer,
            TypeMetadata::Share(_) => GroupType::Share,
        }
    }

    /// `None` for the other types, which have no group-wide rebalance.
    pub fn classic_state(&self) -> Option<ClassicState> {
        match &self.of_type {
            TypeMetadata::Classic(classic) => Some(classic.state),
            TypeMetadata::Consumer(_) | TypeMetadata::Share(_) => None,
        }
    }

    /// Epochs of zero and below mean joining and leaving, so the epoch wraps to one.
    pub fn bump_epoch(&mut self) {
        self.epoch = self.epoch.checked_add(1).unwrap_or(1);
    }
}

/// Why a handler of the classic or the consumer protocol never meets a share group.
pub const WRONG_TYPE: &str = "`check_group_type` refuses this request for a group of this type";
