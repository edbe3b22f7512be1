//! DescribeQuorum (KIP-595): the voters and observers of the metadata log.

use ringlane_metadata::Image;
use ringlane_protocol::messages::*;
use ringlane_protocol::{ErrorCode, Timestamp};

use super::Draft;

#[derive(Default)]
pub struct Quorum {
    pub term: u64,
    pub members: Vec<Member>,
}

pub struct Member {
    pub id: u64,
    pub votes: bool,
    pub last_index: u64,
    pub heard_at: Option<Timestamp>,
}

impl Quorum {
    /// Whether every Raft member is a registered node. A retired or replaced node stays a member until it is
    /// removed, which may need its vote. Until then the controller records nothing that would lock it out.
    /// Test: `a_retired_old_node_holds_it_back_until_it_has_left_raft`.
    pub fn is_registered(&self, image: &Image) -> bool {
        let is_registered = |id| image.brokers.values().any(|broker| broker.member == id);
        self.members.iter().all(|member| is_registered(member.id))
    }
}

impl Draft {
    pub(super) fn describe_quorum(
        &mut self,
        request: DescribeQuorumRequest,
    ) -> DescribeQuorumResponse {
        let (image, quorum) = (&self.image, &self.context.quorum);
        let members = |votes| {
            let member_of = move |id| {
                quorum
                    .members
                    .iter()
                    .find(|member| member.id == id && member.votes == votes)
            };
            image
                .brokers
                .values()
                .filter_map(move |broker| Some((broker, member_of(broker.member)?)))
        };
        let states = |votes| {
            members(votes)
                .map(|(broker, member)| QuorumReplicaState {
                    replica_id: broker.id.0,
                    replica_directory_id: broker.directory,
                    log_end_offset: member.last_index as i64,
                    last_fetch_timestamp: Timestamp::to_raw(member.heard_at),
                    last_caught_up_timestamp: Timestamp::to_raw(
                        member.heard_at.filter(|_| member.last_index >= image.index),
                    ),
                })
                .collect()
        };
        let mut is_first = true;
        let mut describe = |topic: &str, partition_index| match (topic, partition_index) {
            (METADATA_TOPIC, 0) if std::mem::take(&mut is_first) => {
                DescribeQuorumResponsePartition {
                    error_message: None,
                    leader_id: image.node_id.0,
                    leader_epoch: quorum.term as i32,
                    high_watermark: image.index as i64,
                    current_voters: states(true),
                    observers: states(false),
                    ..Default::default()
                }
            }
            _ => DescribeQuorumResponsePartition {
                partition_index,
                error_code: ErrorCode::UNKNOWN_TOPIC_OR_PARTITION,
                ..Default::default()
            },
        };
        let topics = request
            .topics
            .into_iter()
            .map(|topic| DescribeQuorumResponseTopic {
                partitions: topic
                    .partitions
                    .iter()
                    .map(|asked| describe(&topic.topic_name, asked.partition_index))
                    .collect(),
                topic_name: topic.topic_name,
            });
        let listener = |address: &str| {
            let (host, port) = address.rsplit_once(':')?;
            Some(Listener {
                name: "CONTROLLER".into(),
                host: host.trim_matches(['[', ']']).into(),
                port: port.parse().ok()?,
            })
        };
        let nodes = members(true).map(|(broker, _)| Node {
            node_id: broker.id.0,
            listeners: listener(&broker.peer_address).into_iter().collect(),
        });
        DescribeQuorumResponse {
            error_message: None,
            topics: topics.collect(),
            nodes: nodes.collect(),
            ..Default::default()
        }
    }
}
