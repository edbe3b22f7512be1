//! Founding a cluster. The voter with the lowest id in `--voters` does it, once every other listed voter has
//! told it that it is new too and has the same list. So a node that has lost its disk never founds a second
//! cluster. Test: `no_cluster_is_founded_until_the_voter_lists_agree`.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use ringlane_metadata::Broker;
use ringlane_protocol::{ApiError, BrokerEpoch, ErrorCode, NodeId};
use ringlane_runtime::random_id;
use ringlane_schema::cluster::{
    BrokerState, ClusterT, MetadataRecordT, PortSecurityT, RegistrationT,
};

use super::securing::bypasses_logins;
use crate::peer::Peers;

/// A founder that refuses to found keeps running this long, so that the other voters, which ask ten times a
/// second, learn the reason.
const LINGER: Duration = Duration::from_secs(1);

pub struct Founding {
    /// `--voters`, in one spelling.
    list: String,
    founders: BTreeSet<NodeId>,
    is_founder: bool,
    heard: BTreeMap<NodeId, (Broker, PortSecurityT)>,
    refusing_since: Option<Instant>,
    disputed: BTreeMap<NodeId, String>,
}

pub fn voter_list(peers: &Peers) -> String {
    let entries: Vec<_> = peers
        .listed
        .iter()
        .map(|(node, address)| format!("{node}@{}", address.to_lowercase()))
        .collect();
    entries.join(",")
}

impl Founding {
    pub fn new(peers: &Peers) -> Self {
        let mut founders: BTreeSet<NodeId> = peers.listed.keys().copied().collect();
        if founders.is_empty() {
            founders.insert(peers.own.node_id);
        }
        Self {
            list: voter_list(peers),
            is_founder: founders.first() == Some(&peers.own.node_id),
            founders,
            heard: BTreeMap::new(),
            refusing_since: None,
            disputed: BTreeMap::new(),
        }
    }

    pub fn hear(
        &mut self,
        RegistrationT {
            broker,
            founders,
            port_security,
            ..
        }: RegistrationT,
        now: Instant,
    ) -> Result<(), ApiError> {
        let broker = Broker::from(*broker);
        let node = broker.id;
        self.heard.remove(&node);
        match founders {
            Some(list)
                if list != self.list && (broker.is_voter || self.founders.contains(&node)) =>
            {
                let problem = format!(
                    "the voter lists disagree, so no cluster can be founded with node {node}: its --voters is {list:?}, and another node's is {:?}",
                    self.list
                );
                if self.founders.contains(&node)
                    && self.disputed.insert(node, list.clone()) != Some(list)
                {
                    tracing::error!("{problem}");
                }
                return Err(ApiError::new(ErrorCode::INCONSISTENT_VOTER_SET, problem));
            }
            Some(_) if self.founders.contains(&node) && broker.member != 0 => drop(
                self.heard
                    .insert(node, (broker, port_security.unwrap_or_default())),
            ),
            _ => {}
        }
        self.check_port_security(node, now)
    }

    /// Refuses to found a cluster whose open cluster ports would bypass its logins. That is checked only once
    /// all founders are heard, because until then a node may be joining an existing cluster that has no
    /// secret yet.
    fn check_port_security(&mut self, asking: NodeId, now: Instant) -> Result<(), ApiError> {
        if self.members().is_none() || !self.is_exposed() {
            self.refusing_since = None;
            return Ok(());
        }
        let since = *self.refusing_since.get_or_insert(now);
        if self.founders.len() > 1 && self.founders.first() == Some(&asking) && now - since < LINGER
        {
            return Ok(());
        }
        Err(ApiError::new(
            ErrorCode::CLUSTER_AUTHORIZATION_FAILED,
            "no cluster is founded whose clients must log in, or are bound by ACLs, while its cluster port lets \
            anyone beyond loopback act as a node: give every node the same --cluster-secret FILE, which \
            `openssl rand -hex 32` can make",
        ))
    }

    fn is_exposed(&self) -> bool {
        bypasses_logins(self.heard.values().map(|(_, port_security)| port_security))
    }

    /// The first voters, if this node is the founder and has heard from them all.
    fn members(&self) -> Option<BTreeSet<u64>> {
        let members: BTreeSet<u64> = self
            .heard
            .values()
            .map(|(broker, _)| broker.member)
            .collect();
        (self.is_founder && members.len() == self.founders.len()).then_some(members)
    }

    /// The first voters and the first changes, if it is for this node to found the cluster now.
    pub fn founding_records(&self) -> Option<(Vec<u64>, Vec<MetadataRecordT>)> {
        self.members()
            .filter(|_| !self.is_exposed())
            .map(|members| {
                let cluster = MetadataRecordT::Cluster(Box::new(ClusterT {
                    id: URL_SAFE_NO_PAD.encode(random_id()),
                }));
                let founder = |(broker, _): &(Broker, _)| {
                    MetadataRecordT::from(Broker {
                        epoch: BrokerEpoch::ZERO,
                        is_voter: true,
                        state: BrokerState::Fenced,
                        ..broker.clone()
                    })
                };
                (
                    members.into_iter().collect(),
                    self.heard.values().map(founder).chain([cluster]).collect(),
                )
            })
    }
}
