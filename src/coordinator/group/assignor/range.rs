//! The range assignor. It gives each subscriber a range of each topic's partitions, so that topics with the
//! same partition count and subscribers are co-partitioned.

use super::{MemberSpec, Pool};
use crate::group::record::Partitions;

pub(super) fn assign(members: &[MemberSpec], pools: &[Pool]) -> Vec<Partitions> {
    let mut targets = vec![Partitions::new(); members.len()];
    for pool in pools {
        // A static member gets a new member id at each restart, so sort by instance id to keep its range.
        let mut subscribers = pool.subscribers.clone();
        subscribers.sort_by_key(|member| {
            (
                members[*member].instance_id.is_none(),
                members[*member].instance_id,
            )
        });
        for &(topic, count) in &pool.topics {
            let (share, extra) = (
                count as usize / subscribers.len(),
                count as usize % subscribers.len(),
            );
            let mut partitions = (0..count).map(|index| (topic, index));
            for (place, member) in subscribers.iter().take(count as usize).enumerate() {
                targets[*member]
                    .extend(partitions.by_ref().take(share + usize::from(place < extra)));
            }
        }
    }
    targets
}
