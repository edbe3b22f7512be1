//! Broker sessions (KIP-631): which nodes the active controller has heard from, and which are to be fenced.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use ringlane_metadata::{Broker, Image};
use ringlane_protocol::{NodeId, Timestamp};
use ringlane_schema::cluster::{BrokerState, VersionRangeT};
use ringlane_schema::peer::HeartbeatT;

pub struct Sessions {
    /// Silence counts from here for a node that has not been heard.
    since: Instant,
    /// The previous controller's Raft id, and when it was last heard. Its silence began before the election,
    /// so it is fenced sooner than a full session from now.
    predecessor: Option<(u64, Instant)>,
    heartbeats: BTreeMap<NodeId, (HeartbeatT, Instant)>,
}

impl Sessions {
    pub fn new(now: Instant, predecessor: Option<(u64, Instant)>) -> Self {
        Self {
            since: now,
            predecessor,
            heartbeats: BTreeMap::new(),
        }
    }

    /// For when the controller itself was stalled: the other nodes' silence then says nothing about them.
    pub fn restart_timers(&mut self, now: Instant) {
        (self.since, self.predecessor) = (now, None);
    }

    pub fn heartbeat(&mut self, image: &Image, heartbeat: &HeartbeatT, now: Instant) {
        if image.broker_of((&heartbeat.session).into()).is_some() {
            self.heartbeats
                .insert(NodeId(heartbeat.session.node), (heartbeat.clone(), now));
        }
    }

    /// The last heartbeat under the broker's current epoch. An earlier process may have run another release.
    fn latest(&self, broker: &Broker) -> Option<&(HeartbeatT, Instant)> {
        self.heartbeats
            .get(&broker.id)
            .filter(|(heartbeat, _)| broker.session() == (&heartbeat.session).into())
    }

    pub fn heard(&self, broker: &Broker) -> Option<Instant> {
        self.latest(broker).map(|&(_, at)| at)
    }

    pub fn last_heartbeat(&self, broker: &Broker) -> Option<&HeartbeatT> {
        self.latest(broker).map(|(heartbeat, _)| heartbeat)
    }

    /// The time of day on which most of the voters and live nodes agree, by their recent heartbeats.
    pub fn majority_ms(&self, image: &Image, now: Instant) -> Option<Timestamp> {
        let counted =
            || (image.brokers.values()).filter(|it| it.is_voter || it.state == BrokerState::Live);
        let time_of = |broker: &Broker| {
            let (heartbeat, at) = self
                .latest(broker)
                .filter(|(_, at)| now - *at < image.session_timeout())?;
            Some(Timestamp(heartbeat.wall_ms?).saturating_add((now - *at).as_millis() as i64))
        };
        ringlane_metadata::majority_ms(
            counted().filter_map(|it| time_of(it)).collect(),
            counted().count(),
        )
    }

    /// The nodes whose heartbeats state other versions than their records do.
    pub fn unrecorded_versions(&self, image: &Image) -> Vec<(NodeId, Option<VersionRangeT>)> {
        let differing = |broker: &Broker| {
            let heartbeat = self.last_heartbeat(broker)?;
            (heartbeat.versions != broker.versions).then(|| (broker.id, heartbeat.versions.clone()))
        };
        image
            .brokers
            .values()
            .filter_map(|broker| differing(broker))
            .collect()
    }

    /// The nodes that were heard within half a session. So by the time that the first of several nodes that
    /// died together is fenced, none of the others passes for alive. The only node of a cluster is always
    /// present.
    pub fn present(&self, image: &Image, now: Instant) -> BTreeSet<NodeId> {
        let window = (image.session_timeout() / 2).max(image.heartbeat_interval() * 3 / 2);
        let is_recent = |at: Instant| image.brokers.len() == 1 || now - at < window;
        image
            .brokers
            .values()
            .filter(|broker| self.heard(broker).is_some_and(is_recent))
            .map(|broker| broker.id)
            .collect()
    }

    /// The nodes that are due to be fenced or unfenced.
    pub fn changes(
        &self,
        image: &Image,
        present: &BTreeSet<NodeId>,
        now: Instant,
    ) -> Vec<(NodeId, BrokerState)> {
        let timeout = image.session_timeout();
        let deadline = |broker: &Broker| match (self.heard(broker), self.predecessor) {
            (None, Some((member, heard))) if member == broker.member => {
                (heard + timeout).max(self.since + timeout / 6)
            }
            (heard, _) => heard.map_or(self.since, |heard| heard.max(self.since)) + timeout,
        };
        let change = |broker: &Broker| match (broker.state, present.contains(&broker.id)) {
            (BrokerState::Fenced, true) => Some((broker.id, BrokerState::Live)),
            (BrokerState::Live, false) if now >= deadline(broker) => {
                Some((broker.id, BrokerState::Fenced))
            }
            _ => None,
        };
        image
            .brokers
            .values()
            .filter_map(|broker| change(broker))
            .collect()
    }
}
