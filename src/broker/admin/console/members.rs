//! A consumer group's members, in either protocol.

use std::collections::BTreeSet;

use ringlane_protocol::decode_embedded;
use ringlane_protocol::messages::*;

use crate::internal_client::Lookups;

/// For what one member has embedded in its metadata.
const EMBEDDED_BYTES: usize = 16 << 20;

pub(super) struct Member {
    pub id: String,
    pub instance_id: Option<String>,
    pub client_id: String,
    pub host: String,
    pub topics: Vec<String>,
    pub partitions: BTreeSet<(String, i32)>,
}

impl Member {
    /// With repeats. A pattern's topics show only in the assignment.
    pub fn read_topics(&self) -> impl Iterator<Item = &str> {
        self.topics
            .iter()
            .chain(self.partitions.iter().map(|it| &it.0))
            .map(String::as_str)
    }
}

fn flattened(topics: impl Iterator<Item = (String, Vec<i32>)>) -> BTreeSet<(String, i32)> {
    topics
        .flat_map(|(topic, all)| all.into_iter().map(move |it| (topic.clone(), it)))
        .collect()
}

/// With the group's state. `None` if there is no such group, or its coordinator does not answer.
pub(super) async fn members_of(lookups: Lookups<'_>, group: &str) -> Option<(String, Vec<Member>)> {
    let node = lookups.coordinator_partition(group)?.leader?;
    let found = lookups
        .call(
            node,
            ConsumerGroupDescribeRequest {
                group_ids: vec![group.into()],
                ..Default::default()
            },
        )
        .await?
        .groups
        .pop()?;
    if found.error_code.is_ok() {
        let member = |it: ConsumerGroupMember| Member {
            id: it.member_id,
            instance_id: it.instance_id,
            client_id: it.client_id,
            host: it.client_host,
            topics: it.subscribed_topic_names,
            partitions: flattened(
                it.assignment
                    .topic_partitions
                    .into_iter()
                    .map(|it| (it.topic_name, it.partitions)),
            ),
        };
        return Some((
            found.group_state,
            found.members.into_iter().map(member).collect(),
        ));
    }
    let found = lookups
        .call(
            node,
            DescribeGroupsRequest {
                groups: vec![group.into()],
                ..Default::default()
            },
        )
        .await?
        .groups
        .pop()?;
    let is_consumers = found.protocol_type == "consumer";
    let member = |it: DescribedGroupMember| {
        let subscription =
            decode_embedded::<ConsumerProtocolSubscription>(&it.member_metadata, &mut {
                EMBEDDED_BYTES
            })
            .ok()
            .filter(|_| is_consumers);
        let assignment =
            decode_embedded::<ConsumerProtocolAssignment>(&it.member_assignment, &mut {
                EMBEDDED_BYTES
            })
            .ok()
            .filter(|_| is_consumers);
        Member {
            id: it.member_id,
            instance_id: it.group_instance_id,
            client_id: it.client_id,
            host: it.client_host,
            topics: subscription.map(|it| it.1.topics).unwrap_or_default(),
            partitions: flattened(
                assignment
                    .into_iter()
                    .flat_map(|it| it.1.assigned_partitions)
                    .map(|it| (it.topic, it.partitions)),
            ),
        }
    };
    (found.error_code.is_ok() && found.group_state != "Dead").then(|| {
        (
            found.group_state,
            found.members.into_iter().map(member).collect(),
        )
    })
}
