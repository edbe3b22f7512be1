//! Both ends of a repair's connection, on which a damaged replica asks another for a range of offsets.

use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use ringlane_metadata::{ClusterVersion, Partition};
use ringlane_protocol::{LeaderEpoch, NodeId, Offset, TopicIdPartition};
use ringlane_runtime::{Budget, timeout};
use ringlane_schema::peer::{CallT, ConnectionKind, HeadT, HelloT, RangeRequestT};
use ringlane_storage::{CleanerPause, OtherReplicas, RepairRequest};

use super::RepairManager;
use crate::peer::{Caller, Link, protocol_error};
use crate::shard::ShardContext;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
/// An idle connection is closed, so that a repair whose node has vanished stops blocking compaction.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);

enum Connection {
    NotDialled,
    Open(Link),
    /// It is copying the whole log. The other replica does not compact while the connection stays open, so it
    /// cannot be redialled.
    FullCopy(Link),
    Failed,
}

/// The other replicas of a partition, for one attempt at a repair. Those in sync come first.
pub(super) struct RangeClient<'a> {
    context: &'a ShardContext,
    partition: Arc<Partition>,
    replicas: Vec<(NodeId, Connection)>,
    requests: u64,
}

impl<'a> RangeClient<'a> {
    pub fn new(context: &'a ShardContext, partition: Arc<Partition>) -> Self {
        let mut nodes: Vec<NodeId> = partition.nodes().collect();
        nodes.retain(|&node| node != context.node.session.node);
        nodes.sort_by_key(|node| !partition.isr.contains(node));
        Self {
            context,
            partition,
            replicas: nodes
                .into_iter()
                .map(|node| (node, Connection::NotDialled))
                .collect(),
            requests: 0,
        }
    }

    /// Every fetch fails if the partition has no leader.
    pub(super) fn of_leader(context: &'a ShardContext, partition: Arc<Partition>) -> Self {
        Self {
            context,
            replicas: Vec::from_iter(partition.leader.map(|node| (node, Connection::NotDialled))),
            partition,
            requests: 0,
        }
    }

    async fn dial(&self, node: NodeId) -> Option<Link> {
        let (image, peers) = (self.context.image(), &self.context.node.peers);
        let broker = (image.live_broker(node)).filter(|_| image.version() >= ClusterVersion::V2)?;
        let hello = HelloT {
            connection_kind: ConnectionKind::Repair,
            shard: self.partition.slot_on(broker.id)? % broker.shards,
            ..peers.hello(broker.id)
        };
        peers.dial(hello, &broker.peer_address).await.ok()
    }
}

async fn exchange(link: &Link, request: RangeRequestT, pool: &Budget) -> io::Result<Bytes> {
    let number = request.number;
    link.send(HeadT::RangeRequest(Box::new(request)), Vec::new())
        .await?;
    loop {
        let memory = pool.reserve(link.next_length().await?).await;
        match link.receive().await? {
            (HeadT::Call(answer), batches) if answer.number == number => {
                return Ok(memory.hold(batches));
            }
            (HeadT::Call(_), _) => {}
            _ => {
                return Err(protocol_error(
                    "a replica sent something other than batches",
                ));
            }
        }
    }
}

impl OtherReplicas for RangeClient<'_> {
    fn count(&self) -> usize {
        self.replicas.len()
    }

    async fn fetch(&mut self, replica: usize, wanted: RepairRequest) -> Option<Bytes> {
        self.requests += 1;
        let request = RangeRequestT {
            number: self.requests,
            partition: self.partition.key().into(),
            offset: wanted.offsets.start.0,
            end_offset: wanted.offsets.end.0,
            leader_epoch: wanted.leader_epoch.map(|epoch| epoch.0),
            is_part_of_full_copy: wanted.is_part_of_full_copy,
        };
        let (node, connection) = self.replicas.get_mut(replica)?;
        let (node, connection) = (*node, std::mem::replace(connection, Connection::Failed));
        let ask = async |link: Link| {
            let pool = &self.context.pools.from_leaders;
            let answer = timeout(ANSWER_TIMEOUT, exchange(&link, request.clone(), pool)).await;
            Some((link, answer?.ok()?))
        };
        let dial_and_ask = async || ask(self.dial(node).await?).await;
        let (link, batches) = match connection {
            Connection::NotDialled => dial_and_ask().await?,
            // The replica may have closed it as idle, while the intact part of a large segment was written.
            Connection::Open(link) => match ask(link).await {
                None => dial_and_ask().await?,
                Some(answered) => answered,
            },
            Connection::FullCopy(link) => ask(link).await?,
            Connection::Failed => return None,
        };
        self.replicas[replica].1 = match wanted.is_part_of_full_copy {
            true => Connection::FullCopy(link),
            false => Connection::Open(link),
        };
        Some(batches)
    }
}

impl RepairManager {
    pub async fn serve_ranges(self: Rc<Self>, caller: Caller) {
        let link = Link::open(&*caller.socket);
        drop(caller);
        let ended = async { self.answer_range_requests(&link?).await }.await;
        tracing::debug!(?ended, "a connection for a repair ended");
    }

    async fn answer_range_requests(&self, link: &Link) -> io::Result<()> {
        let mut cleaner_pause = None;
        loop {
            let received = timeout(IDLE_TIMEOUT, link.receive()).await;
            let (HeadT::RangeRequest(request), _) = received.ok_or(io::ErrorKind::TimedOut)??
            else {
                return Err(protocol_error(
                    "a replica sent something other than a request for a range",
                ));
            };
            let key = TopicIdPartition::from(&request.partition);
            let wanted = RepairRequest {
                offsets: Offset(request.offset)..Offset(request.end_offset),
                leader_epoch: request.leader_epoch.map(LeaderEpoch),
                is_part_of_full_copy: request.is_part_of_full_copy,
            };
            let (replica, store) = self
                .replicas
                .online_replica(key)
                .map_err(|code| io::Error::other(code.to_string()))?;
            if wanted.is_part_of_full_copy {
                cleaner_pause.get_or_insert_with(|| CleanerPause::new(&replica.log));
            }
            let mut batches = store
                .read_intact(&replica.log, &wanted, self.budget.packet_bytes())
                .await;
            if cleaner_pause
                .as_ref()
                .is_some_and(|it| !it.holds(&replica.log))
            {
                return Err(io::Error::other(
                    "the log changed while it was being copied",
                ));
            } else if batches.is_empty() && !wanted.is_part_of_full_copy {
                batches = store
                    .read_orphaned(key, &wanted, self.budget.packet_bytes())
                    .await;
            }
            let answer = link.send(
                HeadT::Call(Box::new(CallT {
                    number: request.number,
                })),
                batches,
            );
            timeout(IDLE_TIMEOUT, answer)
                .await
                .ok_or(io::ErrorKind::TimedOut)??;
        }
    }
}
