//! Which live nodes are sick, going by the heartbeats of all of them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use ringlane_metadata::{Broker, BrokerSession, ClusterVersion, Image, Impairment};
use ringlane_protocol::NodeId;

use super::sessions::Sessions;

/// The nodes to blame for failed dials, each with whether it is unreachable and whether it cannot dial.
type Blame = BTreeMap<NodeId, (bool, bool)>;

/// Explains failed `(caller, callee)` dials by as few nodes as it can: it repeatedly blames the node that is
/// part of most of the remaining pairs. A tie goes to a node that `is_blamed` already, and then to a callee,
/// which can at least stay in the ISR.
fn blame(mut failures: Vec<(NodeId, NodeId)>, is_blamed: impl Fn(NodeId) -> bool) -> Blame {
    let mut blamed = Blame::new();
    loop {
        let mut parts = BTreeMap::<NodeId, (usize, usize)>::new();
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
    /// The latest result of [`blame`], and since when it has been the same.
    finding: Option<(Blame, Instant)>,
}

impl Impairments {
    /// The nodes whose records are due to change.
    pub fn changes(
        &mut self,
        image: &Image,
        sessions: &Sessions,
        present: &BTreeSet<NodeId>,
        now: Instant,
    ) -> Vec<(NodeId, Impairment)> {
        if image.version() < ClusterVersion::V2 {
            return Vec::new();
        }
        let blamed = self.settled_blame(image, sessions, present, now);
        let change = |broker: &Broker| {
            let mut due = broker.impairment;
            due.is_disk_full = sessions.last_heartbeat(broker)?.is_disk_full;
            if let Some(blamed) = blamed {
                (due.is_unreachable, due.cannot_dial) =
                    blamed.get(&broker.id).copied().unwrap_or_default();
            }
            (due != broker.impairment).then_some((broker.id, due))
        };
        (present.iter())
            .filter_map(|node| change(&image.brokers[node]))
            .collect()
    }

    /// The blame, once it has been the same for half a session with every live node heard. Dials also fail to
    /// a node that has just died or paused, and that must not count as an impairment.
    fn settled_blame(
        &mut self,
        image: &Image,
        sessions: &Sessions,
        present: &BTreeSet<NodeId>,
        now: Instant,
    ) -> Option<&Blame> {
        if image.live_brokers().any(|it| !present.contains(&it.id)) {
            self.finding = None;
            return None;
        }
        let heartbeats =
            (present.iter()).filter_map(|node| sessions.last_heartbeat(&image.brokers[node]));
        let failures = heartbeats.flat_map(|heartbeat| {
            let callees = heartbeat
                .failed_dials
                .iter()
                .flatten()
                .map(BrokerSession::from)
                .filter(|callee| {
                    present.contains(&callee.node)
                        && image.brokers[&callee.node].epoch == callee.epoch
                });
            callees.map(|callee| (NodeId(heartbeat.session.node), callee.node))
        });
        let is_blamed = |node| {
            image.brokers[&node].impairment.is_unreachable
                || image.brokers[&node].impairment.cannot_dial
        };
        let blamed = blame(failures.collect(), is_blamed);
        self.finding.take_if(|(before, _)| *before != blamed);
        let (blamed, since) = self.finding.get_or_insert((blamed, now));
        (now - *since >= image.session_timeout() / 2).then_some(blamed)
    }
}

pub fn log_impairment(node: NodeId, impairment: Impairment) {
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
        true => tracing::info!(%node, "a node is fit to lead again"),
        false => tracing::warn!(
            %node,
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
        let run = |failures: &[(i32, i32)], already: i32| {
            let failures = failures
                .iter()
                .map(|&(from, to)| (NodeId(from), NodeId(to)));
            let blamed = blame(failures.collect(), |node| node.0 == already);
            Vec::from_iter(blamed.into_iter().map(|(node, why)| (node.0, why)))
        };
        let blamed = |failures: &[(i32, i32)]| run(failures, 0);
        assert_eq!(blamed(&[]), []);
        assert_eq!(blamed(&[(1, 2), (3, 2)]), [(2, (true, false))]);
        assert_eq!(blamed(&[(2, 1), (2, 3)]), [(2, (false, true))]);
        assert_eq!(blamed(&[(3, 1)]), [(1, (true, false))]);
        assert_eq!(blamed(&[(1, 2), (2, 1)]), [(2, (true, true))]);
        assert_eq!(
            blamed(&[(1, 2), (3, 2), (4, 5)]),
            [(2, (true, false)), (5, (true, false))]
        );
        assert_eq!(run(&[(1, 2), (2, 1)], 1), [(1, (true, true))]);
    }
}
