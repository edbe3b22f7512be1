//! Gives each subscriber a run of each topic's partitions, so that topics with the same partition
//! count and subscribers line up for joins.

use super::{Candidate, Pool};
use crate::group::record::Partitions;

pub(super) fn assign(members: &[Candidate], pools: &[Pool]) -> Vec<Partitions> {
    let mut targets = vec![Partitions::new(); members.len()];
    for pool in pools {
        // A static member gets a new id with each restart, so its instance id fixes its place.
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
