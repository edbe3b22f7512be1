//! What the nodes say of the cluster and of themselves, for `describe` and `wait`.

use std::collections::BTreeMap;

use ringlane_client::{Client, NodeAnswer, Result};
use ringlane_protocol::messages::*;

pub struct Status {
    pub nodes: Vec<DescribeClusterBroker>,
    pub metadata: MetadataResponse,
    /// `None` if no controller answers, or if no ACL lets the client ask.
    pub quorum: Option<DescribeQuorumResponsePartition>,
    is_quorum_hidden: bool,
    health: BTreeMap<i32, NodeAnswer<DescribeHealthResponse>>,
}

impl Status {
    pub async fn ask(client: &Client) -> Result<Self> {
        let mut nodes = client.nodes().await?;
        let health = client.health(&nodes).await;
        // The node that was reached first may be cut off from the controller, and have stale metadata.
        let is_connected = |node: &&DescribeClusterBroker| matches!(&health[&node.broker_id], Ok(Some(it)) if it.has_controller);
        let mut client = client.clone();
        if nodes.iter().any(|node| !is_connected(&node))
            && let Some(connected) = nodes.iter().find(is_connected)
            && let Ok(better) = client.connect_through(connected).await
        {
            nodes = better.nodes().await?;
            client = better;
        }
        let quorum = client.quorum().await;
        Ok(Self {
            is_quorum_hidden: quorum.is_err(),
            quorum: quorum.unwrap_or_default(),
            metadata: client.metadata(None, false).await?,
            nodes,
            health,
        })
    }

    fn reports(&self) -> impl Iterator<Item = &DescribeHealthResponse> {
        self.health.values().flatten().flatten()
    }

    pub fn has_controller(&self) -> bool {
        // Kafka and the first release send no health reports. If the quorum is hidden too, a controller is
        // assumed.
        self.quorum.is_some()
            || self.reports().any(|report| report.has_controller)
            || self.is_quorum_hidden && self.reports().next().is_none()
    }

    pub fn voters(&self) -> Vec<i32> {
        let voters = self.quorum.iter().flat_map(|quorum| &quorum.current_voters);
        let mut voters: Vec<_> = voters.map(|voter| voter.replica_id).collect();
        voters.sort_unstable();
        voters
    }

    pub fn partitions(&self) -> impl Iterator<Item = &MetadataResponsePartition> {
        (self.metadata.topics.iter()).flat_map(|topic| &topic.partitions)
    }

    pub fn under_replicated_count(&self) -> usize {
        let lacking = |it: &&MetadataResponsePartition| it.isr_nodes.len() < it.replica_nodes.len();
        self.partitions().filter(lacking).count()
    }

    pub fn leaderless_count(&self) -> usize {
        self.partitions().filter(|it| it.leader_id < 0).count()
    }

    pub fn damaged_count(&self) -> usize {
        self.reports().map(|report| report.damaged.len()).sum()
    }

    /// The node's disk and network problems, as the controller has recorded them.
    pub fn impairment(&self, node: i32) -> ImpairedNode {
        let current = self.reports().max_by_key(|report| report.has_controller);
        let mut impaired = current.iter().flat_map(|report| &report.impaired);
        let found = impaired.find(|it| it.node_id == node);
        found.cloned().unwrap_or_default()
    }

    /// Empty if the node is healthy, or is live and cannot tell more.
    pub fn problems(&self, node: &DescribeClusterBroker) -> Vec<String> {
        let mut problems = match self.health.get(&node.broker_id) {
            Some(Ok(report)) => (report.iter().flat_map(|it| it.problems.clone())).collect(),
            Some(Err(error)) => vec![error.to_string()],
            None => vec!["it has only just joined".to_owned()],
        };
        if node.is_fenced && problems.is_empty() {
            problems.push("it is fenced".to_owned());
        }
        problems
    }
}
