//! Which nodes the controller has heard from, and which have been silent too long.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use ringlane_metadata::{Broker, Image};
use ringlane_schema::cluster::{BrokerState, VersionRangeT};
use ringlane_schema::peer::HeartbeatT;

pub struct Sessions {
    /// Silence counts from here for a node that has not been heard.
    since: Instant,
    /// The controller before this one, and when it was last heard. Its silence began the election.
    predecessor: Option<(u64, Instant)>,
    beats: BTreeMap<i32, (HeartbeatT, Instant)>,
}

impl Sessions {
    pub fn new(now: Instant, predecessor: Option<(u64, Instant)>) -> Self {
        Self {
            since: now,
            predecessor,
            beats: BTreeMap::new(),
        }
    }

    /// The controller itself was stalled, so others' silence says nothing of them.
    pub fn restart_timers(&mut self, now: Instant) {
        (self.since, self.predecessor) = (now, None);
    }

    pub fn heartbeat(&mut self, image: &Image, heartbeat: &HeartbeatT, now: Instant) {
        if image.broker_of(&heartbeat.session).is_some() {
            self.beats
                .insert(heartbeat.session.node, (heartbeat.clone(), now));
        }
    }

    /// Of the start that the record names. An earlier one may have run another release.
    fn latest(&self, broker: &Broker) -> Option<&(HeartbeatT, Instant)> {
        self.beats
            .get(&broker.id)
            .filter(|(heartbeat, _)| heartbeat.session.epoch == broker.epoch)
    }

    pub fn heard(&self, broker: &Broker) -> Option<Instant> {
        self.latest(broker).map(|&(_, at)| at)
    }

    pub fn last_heartbeat(&self, broker: &Broker) -> Option<&HeartbeatT> {
        self.latest(broker).map(|(heartbeat, _)| heartbeat)
    }

    /// The time of day on which most of the voters and live nodes agree, by their recent heartbeats.
    pub fn majority_ms(&self, image: &Image, now: Instant) -> Option<i64> {
        let counted =
            || (image.brokers.values()).filter(|it| it.is_voter || it.state == BrokerState::Live);
        let time_of = |broker: &Broker| {
            let (heartbeat, at) = self
                .latest(broker)
                .filter(|(_, at)| now - *at < image.session_timeout())?;
            Some(
                heartbeat
                    .wall_ms?
                    .saturating_add((now - *at).as_millis() as i64),
            )
        };
        ringlane_metadata::majority_ms(
            counted().filter_map(|it| time_of(it)).collect(),
            counted().count(),
        )
    }

    /// The nodes whose heartbeats state other versions than their records do.
    pub fn unrecorded_versions(&self, image: &Image) -> Vec<(i32, Option<VersionRangeT>)> {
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

    /// Heard within half a session. So when the first of several nodes that died together is fenced,
    /// none of the others passes for alive. A node on its own has nobody to give way to.
    pub fn present(&self, image: &Image, now: Instant) -> BTreeSet<i32> {
        let window = (image.session_timeout() / 2).max(image.heartbeat_interval() * 3 / 2);
        let is_recent = |at: Instant| image.brokers.len() == 1 || now - at < window;
        image
            .brokers
            .values()
            .filter(|broker| self.heard(broker).is_some_and(is_recent))
            .map(|broker| broker.id)
            .collect()
    }

    /// The nodes whose standing is due to change.
    pub fn changes(
        &self,
        image: &Image,
        present: &BTreeSet<i32>,
        now: Instant,
    ) -> Vec<(i32, BrokerState)> {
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
