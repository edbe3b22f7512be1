//! Which live nodes are sick, going by the heartbeats of all of them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use super::sessions::Sessions;
use ringlane_metadata::{Broker, ClusterVersion, Image, Impairment};

/// The nodes to blame for failed dials, each with whether it is unreachable and whether it cannot dial.
type Blame = BTreeMap<i32, (bool, bool)>;

/// Blames few nodes: each time the one with a part in most of the `(caller, callee)` pairs that are left.
/// Between equals it is one that `is_blamed` already, or else a callee, which can stay in sync.
fn blame(mut failures: Vec<(i32, i32)>, is_blamed: impl Fn(i32) -> bool) -> Blame {
    let mut blamed = Blame::new();
    loop {
        let mut parts = BTreeMap::<i32, (usize, usize)>::new();
        for &(caller, callee) in &failures {
            parts.entry(callee).or_default().0 += 1;
            parts.entry(caller).or_default().1 += 1;
        }
        let rank = |&(node, (inward, outward)): &_| (inward + outward, is_blamed(node), inward);
        let Some((node, (inward, outward))) = parts.into_iter().max_by_key(rank) else {
            return blamed;
        };
        blamed.insert(node, (inward > 0, outward > 0));
        failures.retain(|&(caller, callee)| node != caller && node != callee);
    }
}

#[derive(Default)]
pub struct Impairments {
    /// The latest finding, and since when it has stood.
    finding: Option<(Blame, Instant)>,
}

impl Impairments {
    /// The nodes whose records are due to change.
    pub fn changes(
        &mut self,
        image: &Image,
        sessions: &Sessions,
        present: &BTreeSet<i32>,
        now: Instant,
    ) -> Vec<(i32, Impairment)> {
        if image.version() < ClusterVersion::V2 {
            return Vec::new();
        }
        let blamed = self.settled_blame(image, sessions, present, now);
        let change = |broker: &Broker| {
            let mut due = broker.impairment();
            due.is_disk_full = sessions.last_heartbeat(broker)?.is_disk_full;
            if let Some(blamed) = blamed {
                (due.is_unreachable, due.cannot_dial) =
                    blamed.get(&broker.id).copied().unwrap_or_default();
            }
            (due != broker.impairment()).then_some((broker.id, due))
        };
        (present.iter())
            .filter_map(|node| change(&image.brokers[node]))
            .collect()
    }

    /// `None` until it has stood for half a session, with every live node heard. Dials also fail to a
    /// node that has died or paused, and reports of that last a little longer than the cause.
    fn settled_blame(
        &mut self,
        image: &Image,
        sessions: &Sessions,
        present: &BTreeSet<i32>,
        now: Instant,
    ) -> Option<&Blame> {
        if image.live_brokers().any(|it| !present.contains(&it.id)) {
            self.finding = None;
            return None;
        }
        let beats =
            (present.iter()).filter_map(|node| sessions.last_heartbeat(&image.brokers[node]));
        let failures = beats.flat_map(|heartbeat| {
            let callees = heartbeat.failed_dials.iter().flatten().filter(|callee| {
                present.contains(&callee.node) && image.brokers[&callee.node].epoch == callee.epoch
            });
            callees.map(|callee| (heartbeat.session.node, callee.node))
        });
        let is_blamed =
            |node| image.brokers[&node].is_unreachable || image.brokers[&node].cannot_dial;
        let blamed = blame(failures.collect(), is_blamed);
        self.finding.take_if(|(before, _)| *before != blamed);
        let (blamed, since) = self.finding.get_or_insert((blamed, now));
        (now - *since >= image.session_timeout() / 2).then_some(blamed)
    }
}

pub fn log_impairment(node: i32, impairment: Impairment) {
    let causes = [
        (impairment.is_disk_full, "its disk is full"),
        (
            impairment.is_unreachable,
            "other nodes cannot dial it; check its --cluster-advertise and the firewall",
        ),
        (impairment.cannot_dial, "it cannot dial other nodes"),
    ];
    let causes: Vec<_> = causes.iter().filter(|it| it.0).map(|it| it.1).collect();
    match causes.is_empty() {
        true => tracing::info!(node, "a node is fit to lead again"),
        false => tracing::warn!(
            node,
            "a node is impaired, and hands its partitions over wherever a healthy replica can take them: {}",
            causes.join(", and ")
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_node_that_the_failures_have_in_common_is_blamed() {
        let blamed = |failures: &[(i32, i32)]| Vec::from_iter(blame(failures.to_vec(), |_| false));
        assert_eq!(blamed(&[]), []);
        assert_eq!(blamed(&[(1, 2), (3, 2)]), [(2, (true, false))]);
        assert_eq!(blamed(&[(2, 1), (2, 3)]), [(2, (false, true))]);
        assert_eq!(blamed(&[(3, 1)]), [(1, (true, false))]);
        assert_eq!(blamed(&[(1, 2), (2, 1)]), [(2, (true, true))]);
        assert_eq!(
            blamed(&[(1, 2), (3, 2), (4, 5)]),
            [(2, (true, false)), (5, (true, false))]
        );
        let kept = blame(vec![(1, 2), (2, 1)], |node| node == 1);
        assert_eq!(Vec::from_iter(kept), [(1, (true, true))]);
    }
}
