//! The leader's side of replication: serves each connection that a follower's shard opens.

mod connection;
mod requests;

use std::cell::RefCell;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use connection::FollowerConnection;
pub use connection::LeaderFetch;
use ringlane_runtime::{spawn, yield_if_due};
use ringlane_schema::peer::{ConnectionKind, HeadT};
use slab::Slab;

use super::{AlterPartitionManager, PacketBudget};
use crate::peer::{Caller, Link, protocol_error};
use crate::replica::{FetchManager, ReplicaManager};
use crate::shard::ShardContext;

/// A new high watermark waits this long for records that it can be sent with.
const WATERMARK_DELAY: Duration = Duration::from_millis(50);
/// The same, for a follower that has a rack, and so may have consumers.
const RACK_WATERMARK_DELAY: Duration = Duration::from_millis(1);
/// A throttled packet holds at most the rate divided by this.
const THROTTLED_PACKETS_PER_SECOND: i64 = 8;

pub struct ReplicaFetchServer {
    context: Rc<ShardContext>,
    replicas: Rc<ReplicaManager>,
    fetches: Rc<FetchManager>,
    alter_partition: Rc<AlterPartitionManager>,
    budget: Rc<PacketBudget>,
    connections: RefCell<Slab<Rc<FollowerConnection>>>,
}

impl ReplicaFetchServer {
    pub fn new(
        context: Rc<ShardContext>,
        replicas: Rc<ReplicaManager>,
        fetches: Rc<FetchManager>,
        alter_partition: Rc<AlterPartitionManager>,
        budget: Rc<PacketBudget>,
    ) -> Rc<Self> {
        Rc::new(Self {
            context,
            replicas,
            fetches,
            alter_partition,
            budget,
            connections: RefCell::default(),
        })
    }

    pub async fn serve(self: Rc<Self>, Caller { hello, socket }: Caller) {
        let Ok(link) = Link::open(&*socket).map(Rc::new) else {
            return;
        };
        drop(socket);
        let connection = Rc::new(FollowerConnection::new(
            (&hello.from).into(),
            hello.connection_kind,
        ));
        let key = self.connections.borrow_mut().insert(connection.clone());
        self.budget.add_connection();
        let (server, shared, incoming) = (self.clone(), connection.clone(), link.clone());
        spawn(async move {
            let ended = shared
                .unless_closed(server.receive_requests(&shared, &incoming))
                .await;
            tracing::debug!(
                follower = %shared.follower.node,
                ?ended,
                "a follower's connection ended"
            );
            shared.close();
        });
        // Sending ends only when the connection does, which the receiving task logs.
        let _ = self.send_responses(&connection, &link).await;
        connection.close();
        self.connections.borrow_mut().remove(key);
        self.budget.remove_connection();
        connection.end_all();
    }

    async fn receive_requests(
        &self,
        connection: &Rc<FollowerConnection>,
        link: &Link,
    ) -> io::Result<()> {
        loop {
            let (HeadT::ReplicaFetchRequest(request), _) = link.receive().await? else {
                return Err(protocol_error(
                    "a follower sent something other than a fetch request",
                ));
            };
            self.handle_request(connection, *request);
            if connection.parked.borrow().len() > self.context.node.memory.replicas() {
                return Err(protocol_error(
                    "a follower asks for more partitions than this node can hold",
                ));
            }
            yield_if_due().await;
        }
    }

    async fn send_responses(&self, connection: &FollowerConnection, link: &Link) -> io::Result<()> {
        let rate = || match connection.connection_kind {
            ConnectionKind::Throttled => {
                self.context
                    .image_ref()
                    .settings
                    .leader_replication_throttled_rate
            }
            _ => i64::MAX,
        };
        loop {
            let has_rack = self
                .context
                .image_ref()
                .brokers
                .get(&connection.follower.node)
                .is_some_and(|broker| broker.rack.is_some());
            connection
                .unless_closed(connection.until_due(if has_rack {
                    RACK_WATERMARK_DELAY
                } else {
                    WATERMARK_DELAY
                }))
                .await?;
            let store = self.replicas.store().expect("an open fetch has a log");
            let max_bytes = self
                .budget
                .packet_bytes()
                .min((rate() / THROTTLED_PACKETS_PER_SECOND) as usize);
            let mut memory = self.context.pools.to_followers.overdraw(0);
            let (packet, payload) =
                (connection.build_response(store, max_bytes, &mut memory)).await?;
            let bytes: usize = payload.iter().map(Bytes::len).sum();
            if !packet.partitions.is_empty() {
                connection
                    .unless_closed(
                        link.send(HeadT::ReplicaFetchResponse(Box::new(packet)), payload),
                    )
                    .await?;
                self.context.metrics.borrow_mut().replication_sent_bytes += bytes as u64;
                self.context.metrics.borrow_mut().replication_packets += 1;
            }
            drop(memory);
            if connection.connection_kind == ConnectionKind::Throttled {
                let throttled = async {
                    self.context
                        .node
                        .leader_throttle
                        .record_and_wait(bytes, rate)
                        .await;
                    Ok(())
                };
                connection.unless_closed(throttled).await?;
            }
            yield_if_due().await;
        }
    }
}
