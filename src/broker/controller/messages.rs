//! What the controller thread does with each event, and where it sends pleas and heartbeats.

use std::collections::BTreeMap;
use std::rc::Rc;

use super::court::Origin;
use super::founding::spelled_list;
use super::mesh::ChannelId;
use super::{Controller, Ending, Event, NodeReport, way_to};
use crate::controller::Petition;
use crate::peer::DialError;
use ringlane_metadata::lost_directory;
use ringlane_protocol::ErrorCode;
use ringlane_protocol::Fault;
use ringlane_runtime::{now, wall_ms};
use ringlane_schema::cluster::VersionRangeT;
use ringlane_schema::peer::{
    DismissalT, HeadT, HeartbeatT, MajorityTimeT, PleaT, ReferralT, RulingT,
};

impl Controller {
    pub(super) fn handle(&mut self, event: Event) -> Result<(), Ending> {
        match event {
            Event::Plea(mut petition, deadline, reply) => {
                if let Petition::Registration(registration) = &mut petition {
                    (registration.broker.member, registration.broker.incarnation) =
                        (self.consensus.member(), self.incarnation);
                    self.exposure = registration.exposure.clone();
                }
                self.pleas.add(petition, deadline, reply);
            }
            Event::Await(condition, reply) => self.awaiting.push((condition, reply)),
            Event::Beat(report) => {
                self.send_beat(&report);
                self.last_beat = Some((report, now()));
            }
            Event::DiskUsage(usage, _reply) => match &mut self.court {
                Some(court) => court.balancer.take_report(&self.published, *usage, now()),
                None => self.send_to_leader(HeadT::DiskUsage(usage)),
            },
            Event::Resign(reply) => self.resignation = self.court.is_some().then_some(reply),
            Event::Caller(caller) => self.mesh.accept(caller),
            Event::Dialled(node, error) => self.note_dialled(node, error)?,
            Event::Heard(channel, head, _room) => self.hear(channel, head)?,
        }
        Ok(())
    }

    fn hear(&mut self, channel: ChannelId, head: HeadT) -> Result<(), Ending> {
        match head {
            HeadT::RaftMessage(message) if self.consensus.is_superseded(&message) => {
                // A new node has the refounded cluster's term before it has its image.
                let brokers = &self.published.brokers;
                if self.published.is_refounded()
                    && brokers.values().all(|it| it.member != message.from)
                {
                    let dismissal = DismissalT {
                        is_retired: false,
                        is_lost: true,
                    };
                    self.mesh
                        .send(channel, HeadT::Dismissal(Box::new(dismissal)));
                }
            }
            HeadT::RaftMessage(message) => {
                let (from, committed_index) = (message.from, message.commit);
                self.members_heard.insert(from, now());
                self.mesh.note_member(from, channel);
                self.consensus.step(*message).map_err(Ending::Refused)?;
                if self
                    .consensus
                    .reign()
                    .is_some_and(|reign| reign.member == from)
                {
                    self.last_leader = Some((from, now()));
                    self.status.note_controller(now(), committed_index);
                }
            }
            HeadT::Plea(plea) => self.take_plea(Some(channel), *plea),
            HeadT::Ruling(ruling) => self.pleas.answer(*ruling),
            HeadT::Referral(referral) => self.referral = Some((referral.node, referral.address)),
            HeadT::Heartbeat(beat) => {
                if let Some(dismissal) = self.take_beat(&beat) {
                    self.mesh
                        .send(channel, HeadT::Dismissal(Box::new(dismissal)));
                } else if let Some(time) = self.majority_time(&beat) {
                    self.mesh.send(channel, HeadT::MajorityTime(Box::new(time)));
                }
            }
            HeadT::DiskUsage(usage) => {
                if let Some(court) = &mut self.court {
                    court.balancer.take_report(&self.published, *usage, now());
                }
            }
            HeadT::MajorityTime(time) => self.clock.set(time.wall_ms, time.asked_ms),
            HeadT::Dismissal(dismissal) if dismissal.is_retired => return Err(Ending::Retired),
            HeadT::Dismissal(dismissal) if dismissal.is_lost => {
                return Err(Ending::Refused(lost_directory(self.published.node_id)));
            }
            HeadT::Dismissal(_) => {
                return Err(Ending::Refused(format!(
                    "another node has registered as node {} while this one was silent, or the cluster has been refounded",
                    self.published.node_id
                )));
            }
            _ => {}
        }
        Ok(())
    }

    /// A node that is starting gives up if most of the voters that it was told of refuse it.
    fn note_dialled(&mut self, node: i32, error: Option<DialError>) -> Result<(), Ending> {
        self.strangers.remove(&node);
        self.refusals.remove(&node);
        if let Some(
            error @ DialError::Refused {
                code:
                    ErrorCode::INCONSISTENT_CLUSTER_ID
                    | ErrorCode::UNSUPPORTED_VERSION
                    | ErrorCode::CLUSTER_AUTHORIZATION_FAILED,
                ..
            },
        ) = error
            && self.peers.listed.contains_key(&node)
        {
            self.refusals.insert(node, error.to_string());
            let others = self
                .peers
                .listed
                .keys()
                .filter(|&&listed| listed != self.published.node_id)
                .count();
            if self.last_beat.is_none() && 2 * self.refusals.len() > others {
                return Err(Ending::Refused(error.to_string()));
            }
        }
        Ok(())
    }

    pub(super) fn send_pleas(&mut self) {
        for mut plea in self.pleas.take_due(self.reign, now()) {
            if let Petition::Registration(registration) = &mut plea.petition {
                registration.founders = self
                    .peers
                    .own
                    .cluster_id
                    .get()
                    .is_none()
                    .then(|| spelled_list(&self.peers));
                for (node, address) in self.contacts() {
                    self.mesh.send(
                        self.mesh.to_node(node, &address),
                        HeadT::Plea(Box::new(plea.clone())),
                    );
                }
                if self.strangers.is_empty() {
                    self.take_plea(None, plea);
                }
            } else if self.court.is_some() {
                self.take_plea(None, plea);
            } else {
                self.send_to_leader(HeadT::Plea(Box::new(plea)));
            }
        }
    }

    /// The other nodes that may be the controller, or know of it.
    fn contacts(&self) -> BTreeMap<i32, String> {
        let voters = self
            .published
            .brokers
            .values()
            .filter(|broker| broker.is_voter);
        let listed = self.peers.listed.keys().map(|&node| (node, String::new()));
        let all = listed
            .chain(voters.map(|broker| (broker.id, broker.peer_address.clone())))
            .chain(self.referral.clone());
        // A second node under the controller's id must still reach it, to be told so.
        let is_own_place = |node| {
            node == self.published.node_id
                && self
                    .referral
                    .as_ref()
                    .is_none_or(|(referred, _)| *referred != node)
        };
        all.filter(|&(node, _)| !is_own_place(node)).collect()
    }

    fn send_to_leader(&self, head: HeadT) {
        // A retired voter loses its leader, and must still learn that it is retired.
        let leader = self
            .reign
            .map(|reign| reign.member)
            .or(self.last_leader.map(|(member, _)| member));
        if let Some(channel) = leader.and_then(|member| way_to(&self.mesh, &self.published, member))
        {
            self.mesh.send(channel, head);
        }
    }

    fn take_plea(&mut self, origin: Origin, plea: PleaT) {
        if let (Some(channel), Petition::Registration(registration)) = (origin, &plea.petition) {
            self.mesh.note_member(registration.broker.member, channel);
        }
        if let Some(court) = &mut self.court {
            return court.hear(origin, plea);
        }
        let Petition::Registration(registration) = plea.petition else {
            return;
        };
        let refusal = |fault: Fault| RulingT {
            number: plea.number,
            verdict: fault.into(),
            index: 0,
        };
        // While it is still a member, its vote may be needed to remove it.
        if let Err(fault) = self.published.check_directory(&registration.broker)
            && !self.consensus.includes(registration.broker.member)
        {
            return self.pass_ruling(origin, refusal(fault));
        }
        let leader = self.reign.and_then(|reign| {
            self.published
                .brokers
                .values()
                .find(|broker| broker.member == reign.member)
        });
        if let Some((leader, channel)) = leader.zip(origin) {
            let referral = ReferralT {
                node: leader.id,
                address: leader.peer_address.clone(),
            };
            self.mesh.send(channel, HeadT::Referral(Box::new(referral)));
        } else if self.peers.own.cluster_id.get().is_none()
            && let Err(fault) = self.founding.hear(*registration, now())
        {
            self.pass_ruling(origin, refusal(fault));
        }
    }

    pub(super) fn pass_ruling(&mut self, origin: Origin, ruling: RulingT) {
        match origin {
            Some(channel) => self.mesh.send(channel, HeadT::Ruling(Box::new(ruling))),
            None => self.pleas.answer(ruling),
        }
    }

    pub(super) fn send_beat(&mut self, report: &NodeReport) {
        let beat = report.fill(HeartbeatT {
            member: self.consensus.member(),
            versions: Some(VersionRangeT::OWN),
            exposure: self.exposure.clone(),
            holds_secret: self.published.secret.is_some(),
            wall_ms: Some(wall_ms()),
            ..HeartbeatT::default()
        });
        self.sent_beat = Some(Rc::new(beat.clone()));
        match self.court {
            Some(_) => {
                self.take_beat(&beat);
                (self.majority_time(&beat))
                    .inspect(|time| self.clock.set(time.wall_ms, time.asked_ms));
            }
            None => self.send_to_leader(HeadT::Heartbeat(Box::new(beat))),
        }
    }

    /// `None` for the heartbeat of a release that has no use for it.
    fn majority_time(&self, beat: &HeartbeatT) -> Option<MajorityTimeT> {
        Some(MajorityTimeT {
            asked_ms: beat.wall_ms?,
            wall_ms: self
                .court
                .as_ref()?
                .sessions
                .majority_ms(&self.published, now())?,
        })
    }

    fn take_beat(&mut self, beat: &HeartbeatT) -> Option<DismissalT> {
        let HeartbeatT {
            session, member, ..
        } = beat;
        let image = &self.published;
        // A node that was retired while it was frozen still sends to the controller that it knew.
        if let Some(court) = &mut self.court {
            court.sessions.beat(image, beat, now());
        }
        match image.brokers.get(&session.node) {
            Some(broker) => (broker.epoch > session.epoch).then_some(DismissalT::default()),
            // Its vote may be needed to remove it.
            None => (image.index as i64 > session.epoch && !self.consensus.includes(*member))
                .then_some(DismissalT {
                    is_retired: true,
                    is_lost: false,
                }),
        }
    }
}
