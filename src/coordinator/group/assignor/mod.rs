//! The server-side assignors of the consumer protocol (KIP-848). Each gives every partition of a subscribed
//! topic to exactly one of its subscribers, and is deterministic.

mod range;
#[cfg(test)]
mod tests;
mod uniform;

use std::collections::BTreeMap;
use std::rc::Rc;

use ringlane_common::config::AssignorKind;
use uuid::Uuid;

use super::members::Topics;
use super::record::Partitions;

pub struct MemberSpec<'a> {
    pub instance_id: Option<&'a str>,
    pub topics: Topics,
    /// The member's previous target assignment.
    pub current: &'a Partitions,
}

/// Takes members in order of id, and returns their targets in the same order.
pub fn assign(kind: AssignorKind, members: &[MemberSpec]) -> Vec<Partitions> {
    let pools = pools(members);
    match kind {
        AssignorKind::Uniform => uniform::assign(members, &pools),
        AssignorKind::Range => range::assign(members, &pools),
    }
}

/// Topics that have the same subscribers. Most groups have a single pool, so working by pool
/// costs members plus partitions, not members times topics.
struct Pool {
    topics: Vec<(Uuid, i32)>,
    /// Indexes into the members, ascending.
    subscribers: Vec<usize>,
}

fn pools(members: &[MemberSpec]) -> Vec<Pool> {
    let mut positions = BTreeMap::new();
    let mut subscriptions: Vec<(&Topics, Vec<usize>)> = Vec::new();
    for (member, spec) in members.iter().enumerate() {
        let position = *positions
            .entry(Rc::as_ptr(&spec.topics))
            .or_insert(subscriptions.len());
        if position == subscriptions.len() {
            subscriptions.push((&spec.topics, Vec::new()));
        }
        subscriptions[position].1.push(member);
    }
    let mut subscriptions_by_topic: BTreeMap<(Uuid, i32), Vec<usize>> = BTreeMap::new();
    for (position, (topics, _)) in subscriptions.iter().enumerate() {
        for topic in topics.iter() {
            subscriptions_by_topic
                .entry(*topic)
                .or_default()
                .push(position);
        }
    }
    let mut pooled: BTreeMap<Vec<usize>, Vec<(Uuid, i32)>> = BTreeMap::new();
    for (topic, subscription_positions) in subscriptions_by_topic {
        pooled
            .entry(subscription_positions)
            .or_default()
            .push(topic);
    }
    let pool = |(subscription_positions, topics): (Vec<usize>, _)| {
        let mut subscribers: Vec<usize> = subscription_positions
            .iter()
            .flat_map(|position| &subscriptions[*position].1)
            .copied()
            .collect();
        subscribers.sort_unstable();
        Pool {
            topics,
            subscribers,
        }
    };
    pooled.into_iter().map(pool).collect()
}
