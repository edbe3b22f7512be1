//! Founding a cluster. The listed voter with the lowest id does it, once it has heard from every other
//! that it is new and has the same list. A node that has lost its disk thus never founds a second one.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;

use super::securing::bypasses_logins;
use crate::peer::Peers;
use ringlane_metadata::Broker;
use ringlane_protocol::ApiError;
use ringlane_protocol::ErrorCode;
use ringlane_runtime::random_id;
use ringlane_schema::cluster::{
    BrokerState, ClusterT, MetadataRecordT, PortSecurityT, RegistrationT,
};

/// A founder that refuses to found stays this long, to tell the other voters. They ask ten times a second.
const LINGER: Duration = Duration::from_secs(1);

pub struct Founding {
    /// `--voters`, in one spelling.
    list: String,
    founders: BTreeSet<i32>,
    is_founder: bool,
    heard: BTreeMap<i32, (Broker, PortSecurityT)>,
    refusing_since: Option<Instant>,
    disputed: BTreeMap<i32, String>,
}

pub fn spelled_list(peers: &Peers) -> String {
    let entries: Vec<_> = peers
        .listed
        .iter()
        .map(|(node, address)| format!("{node}@{}", address.to_lowercase()))
        .collect();
    entries.join(",")
}

impl Founding {
    pub fn new(peers: &Peers) -> Self {
        let mut founders: BTreeSet<i32> = peers.listed.keys().copied().collect();
        if founders.is_empty() {
            founders.insert(peers.own.node_id);
        }
        Self {
            list: spelled_list(peers),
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
                    .insert(node, (*broker, port_security.unwrap_or_default())),
            ),
            _ => {}
        }
        self.check_exposure(node, now)
    }

    /// Only now is it certain that the nodes are not joining a cluster, which may have no secret yet.
    fn check_exposure(&mut self, asking: i32, now: Instant) -> Result<(), ApiError> {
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
                    MetadataRecordT::Broker(Box::new(Broker {
                        epoch: 0,
                        is_voter: true,
                        state: BrokerState::Fenced,
                        ..broker.clone()
                    }))
                };
                (
                    members.into_iter().collect(),
                    self.heard.values().map(founder).chain([cluster]).collect(),
                )
            })
    }
}
