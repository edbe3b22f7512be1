//! The cluster version, which decides what nodes may store and say to each other.

use std::fmt;

use ringlane_protocol::NodeId;

use super::cluster::VersionRangeT;

/// It is also the number of the data directory's format, and of the protocol between nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ClusterVersion(u16);

impl ClusterVersion {
    /// The first release.
    pub const V1: Self = Self(1);
    pub const V2: Self = Self(2);
    pub const LATEST: Self = Self::V2;

    /// `None` for a version that this program does not know.
    pub fn known(number: u16) -> Option<Self> {
        (Self::V1.0..=Self::LATEST.0)
            .contains(&number)
            .then_some(Self(number))
    }

    pub const fn number(self) -> u16 {
        self.0
    }
}

impl fmt::Display for ClusterVersion {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

impl VersionRangeT {
    /// What this program knows.
    pub const OWN: Self = Self {
        oldest: ClusterVersion::V1.0,
        newest: ClusterVersion::LATEST.0,
    };

    /// The first release states no range, and drops it from the records that it rewrites.
    pub fn or_first_release(stated: &Option<Self>) -> Self {
        stated.clone().unwrap_or(Self {
            oldest: ClusterVersion::V1.0,
            newest: ClusterVersion::V1.0,
        })
    }

    pub fn contains(&self, version: ClusterVersion) -> bool {
        (self.oldest..=self.newest).contains(&version.0)
    }

    /// Fails with the reason to refuse a node that has this range.
    pub fn check(&self, node: NodeId, version: ClusterVersion) -> Result<(), String> {
        let Self { oldest, newest } = self;
        match self.contains(version) {
            true => Ok(()),
            false => Err(format!(
                "the cluster is at version {version}, but node {node} knows only versions {oldest} to {newest}: \
                run the same release of Ringlane on it as on the other nodes"
            )),
        }
    }
}
