//! What the controller thread does with each event, and where it sends requests and heartbeats.

use std::collections::BTreeMap;
use std::rc::Rc;

use ringlane_metadata::{BrokerSession, lost_directory};
use ringlane_protocol::{ApiError, ErrorCode, NodeId, Timestamp};
use ringlane_runtime::{now, wall_ms};
use ringlane_schema::cluster::VersionRangeT;
use ringlane_schema::peer::{
    ControllerRedirectT, HeadT, HeartbeatT, MajorityTimeT, RequestEnvelopeT, ResponseEnvelopeT,
    SessionEndedT,
};

use super::active::Origin;
use super::founding::voter_list;
use super::mesh::ChannelId;
use super::{Controller, Event, NodeReport, StopReason, channel_to};
use crate::controller::ControllerRequest;
use crate::peer::DialError;

impl Controller {
    pub(super) fn handle(&mut self, event: Event) -> Result<(), StopReason> {
        match event {
            Event::Request(mut request, deadline, reply) => {
                if let ControllerRequest::Registration(registration) = &mut request {
                    (registration.broker.member, registration.broker.incarnation) =
                        (self.consensus.member(), self.incarnation);
                    self.port_security = registration.port_security.clone();
                }
                self.requests.add(request, deadline, reply);
            }
            Event::Await(condition, reply) => self.awaiting.push((condition, reply)),
            Event::Heartbeat(report) => {
                self.send_heartbeat(&report);
                self.last_heartbeat = Some((report, now()));
            }
            Event::DiskUsage(usage, _reply) => match &mut self.active {
                Some(active) => active.balancer.take_report(&self.published, *usage, now()),
                None => self.send_to_leader(HeadT::DiskUsage(usage)),
            },
            Event::Resign(reply) => self.resignation = self.active.is_some().then_some(reply),
            Event::Caller(caller) => self.mesh.accept(caller),
            Event::Dialled(node, error) => self.note_dialled(node, error)?,
            Event::Heard(channel, head, _room) => self.hear(channel, head)?,
        }
        Ok(())
    }

    fn hear(&mut self, channel: ChannelId, head: HeadT) -> Result<(), StopReason> {
        match head {
            HeadT::RaftMessage(message) if self.consensus.is_superseded(&message) => {
                // A new node has the refounded cluster's term before it has its image.
                let brokers = &self.published.brokers;
                if self.published.is_refounded()
                    && brokers.values().all(|it| it.member != message.from)
                {
                    let ended = SessionEndedT {
                        is_retired: false,
                        is_lost: true,
                    };
                    self.mesh
                        .send(channel, HeadT::SessionEnded(Box::new(ended)));
                }
            }
            HeadT::RaftMessage(message) => {
                let (from, committed_index) = (message.from, message.commit);
                self.members_heard.insert(from, now());
                self.mesh.note_member(from, channel);
                self.consensus.step(*message).map_err(StopReason::Refused)?;
                if self
                    .consensus
                    .leader_and_term()
                    .is_some_and(|leader_and_term| leader_and_term.member == from)
                {
                    self.last_leader = Some((from, now()));
                    self.status.note_controller(now(), committed_index);
                }
            }
            HeadT::RequestEnvelope(envelope) => self.accept_request(Some(channel), *envelope),
            HeadT::ResponseEnvelope(answer) => self.requests.answer(*answer),
            HeadT::ControllerRedirect(redirect) => {
                self.redirect = Some((NodeId(redirect.node), redirect.address))
            }
            HeadT::Heartbeat(heartbeat) => {
                if let Some(ended) = self.accept_heartbeat(&heartbeat) {
                    self.mesh
                        .send(channel, HeadT::SessionEnded(Box::new(ended)));
                } else if let Some(time) = self.majority_time(&heartbeat) {
                    self.mesh.send(channel, HeadT::MajorityTime(Box::new(time)));
                }
            }
            HeadT::DiskUsage(usage) => {
                if let Some(active) = &mut self.active {
                    active.balancer.take_report(&self.published, *usage, now());
                }
            }
            HeadT::MajorityTime(time) => self.set_majority_clock(&time),
            HeadT::SessionEnded(ended) if ended.is_retired => {
                return Err(StopReason::Retired);
            }
            HeadT::SessionEnded(ended) if ended.is_lost => {
                return Err(StopReason::Refused(lost_directory(self.published.node_id)));
            }
            HeadT::SessionEnded(_) => {
                return Err(StopReason::Refused(format!(
                    "another node has registered as node {} while this one was silent, or the cluster has been refounded",
                    self.published.node_id
                )));
            }
            _ => {}
        }
        Ok(())
    }

    /// A node that is starting gives up if most of the voters that it was told of refuse it.
    fn note_dialled(&mut self, node: NodeId, error: Option<DialError>) -> Result<(), StopReason> {
        self.untried_voters.remove(&node);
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
            if self.last_heartbeat.is_none() && 2 * self.refusals.len() > others {
                return Err(StopReason::Refused(error.to_string()));
            }
        }
        Ok(())
    }

    pub(super) fn send_requests(&mut self) {
        for mut envelope in self.requests.take_due(self.leader_and_term, now()) {
            if let ControllerRequest::Registration(registration) = &mut envelope.request {
                registration.founders = self
                    .peers
                    .own
                    .cluster_id
                    .get()
                    .is_none()
                    .then(|| voter_list(&self.peers));
                for (node, address) in self.contacts() {
                    self.mesh.send(
                        self.mesh.to_node(node, &address),
                        HeadT::RequestEnvelope(Box::new(envelope.clone())),
                    );
                }
                if self.untried_voters.is_empty() {
                    self.accept_request(None, envelope);
                }
            } else if self.active.is_some() {
                self.accept_request(None, envelope);
            } else {
                self.send_to_leader(HeadT::RequestEnvelope(Box::new(envelope)));
            }
        }
    }

    /// The other nodes that may be the controller, or know of it.
    fn contacts(&self) -> BTreeMap<NodeId, String> {
        let voters = self
            .published
            .brokers
            .values()
            .filter(|broker| broker.is_voter);
        let listed = self.peers.listed.keys().map(|&node| (node, String::new()));
        let all = listed
            .chain(voters.map(|broker| (broker.id, broker.peer_address.clone())))
            .chain(self.redirect.clone());
        // This node's own id is left out, unless a redirect names it: a second node with the controller's id
        // must reach the controller to be told that the id is taken.
        let is_own_place = |node| {
            node == self.published.node_id
                && self
                    .redirect
                    .as_ref()
                    .is_none_or(|(referred, _)| *referred != node)
        };
        all.filter(|&(node, _)| !is_own_place(node)).collect()
    }

    fn send_to_leader(&self, head: HeadT) {
        // A retired voter loses its leader, and must still learn that it is retired.
        let leader = self
            .leader_and_term
            .map(|leader_and_term| leader_and_term.member)
            .or(self.last_leader.map(|(member, _)| member));
        if let Some(channel) =
            leader.and_then(|member| channel_to(&self.mesh, &self.published, member))
        {
            self.mesh.send(channel, head);
        }
    }

    fn accept_request(&mut self, origin: Origin, envelope: RequestEnvelopeT) {
        if let (Some(channel), ControllerRequest::Registration(registration)) =
            (origin, &envelope.request)
        {
            self.mesh.note_member(registration.broker.member, channel);
        }
        if let Some(active) = &mut self.active {
            return active.hear(origin, envelope);
        }
        let ControllerRequest::Registration(registration) = envelope.request else {
            return;
        };
        let refusal = |error: ApiError| ResponseEnvelopeT {
            number: envelope.number,
            response: error.into(),
            index: 0,
        };
        // An excluded directory is refused only once it has left Raft, since removing it may need its vote.
        if let Err(error) = self
            .published
            .check_directory(&(*registration.broker).clone().into())
            && !self.consensus.includes(registration.broker.member)
        {
            return self.deliver_response(origin, refusal(error));
        }
        let leader = self.leader_and_term.and_then(|leader_and_term| {
            self.published
                .brokers
                .values()
                .find(|broker| broker.member == leader_and_term.member)
        });
        if let Some((leader, channel)) = leader.zip(origin) {
            let redirect = ControllerRedirectT {
                node: leader.id.0,
                address: leader.peer_address.clone(),
            };
            self.mesh
                .send(channel, HeadT::ControllerRedirect(Box::new(redirect)));
        } else if self.peers.own.cluster_id.get().is_none()
            && let Err(error) = self.founding.hear(*registration, now())
        {
            self.deliver_response(origin, refusal(error));
        }
    }

    pub(super) fn deliver_response(&mut self, origin: Origin, answer: ResponseEnvelopeT) {
        match origin {
            Some(channel) => self
                .mesh
                .send(channel, HeadT::ResponseEnvelope(Box::new(answer))),
            None => self.requests.answer(answer),
        }
    }

    pub(super) fn send_heartbeat(&mut self, report: &NodeReport) {
        let heartbeat = report.fill(HeartbeatT {
            member: self.consensus.member(),
            versions: Some(VersionRangeT::OWN),
            port_security: self.port_security.clone(),
            holds_secret: self.published.secret.is_some(),
            wall_ms: Some(wall_ms()),
            ..HeartbeatT::default()
        });
        self.sent_heartbeat = Some(Rc::new(heartbeat.clone()));
        match self.active {
            Some(_) => {
                self.accept_heartbeat(&heartbeat);
                (self.majority_time(&heartbeat)).inspect(|time| self.set_majority_clock(time));
            }
            None => self.send_to_leader(HeadT::Heartbeat(Box::new(heartbeat))),
        }
    }

    fn set_majority_clock(&self, time: &MajorityTimeT) {
        self.clock
            .set(Timestamp(time.wall_ms), Timestamp(time.asked_ms));
    }

    /// `None` for a heartbeat without a time, as the first release sends.
    fn majority_time(&self, heartbeat: &HeartbeatT) -> Option<MajorityTimeT> {
        Some(MajorityTimeT {
            asked_ms: heartbeat.wall_ms?,
            wall_ms: self
                .active
                .as_ref()?
                .sessions
                .majority_ms(&self.published, now())?
                .0,
        })
    }

    fn accept_heartbeat(&mut self, heartbeat: &HeartbeatT) -> Option<SessionEndedT> {
        let HeartbeatT {
            session, member, ..
        } = heartbeat;
        let (session, image) = (BrokerSession::from(session), &self.published);
        // A node that was retired while it was frozen still sends to the controller that it knew.
        if let Some(active) = &mut self.active {
            active.sessions.heartbeat(image, heartbeat, now());
        }
        match image.brokers.get(&session.node) {
            Some(broker) => (broker.epoch > session.epoch).then_some(SessionEndedT::default()),
            // A retired node is told to stop only once it has left Raft, since removing it may need its vote.
            None => (image.index as i64 > session.epoch.0 && !self.consensus.includes(*member))
                .then_some(SessionEndedT {
                    is_retired: true,
                    is_lost: false,
                }),
        }
    }
}
