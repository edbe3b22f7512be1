//! The active controller. It decides the waiting requests in rounds, and each round becomes one entry of the
//! metadata log. A round's responses are held back until its entry is committed.
//!
//! Raft's heartbeats wait while a round is decided, so a round is small, and a large change takes many.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::{Duration, Instant};

use ringlane_metadata::{ClusterVersion, Image};
use ringlane_protocol::{NodeId, Timestamp};
use ringlane_runtime::wall_ms;
use ringlane_schema::cluster::{BrokerState, MetadataRecordT};
use ringlane_schema::peer::{RequestEnvelopeT, ResponseEnvelopeT};

use super::balancer::Balancer;
use super::consensus::Consensus;
use super::impairments::{Impairments, log_impairment};
use super::mesh::ChannelId;
use super::securing::{due_secret, nodes_without_secret};
use super::sessions::Sessions;
use crate::controller::decide::{Backlog, ControllerContext, Draft, ROUND_RECORDS, done};

/// Further requests are dropped, and their senders repeat them.
const MAX_WAITING: usize = 10_000;

/// Where a response goes: to a connection, or else to this node.
pub type Origin = Option<ChannelId>;

/// A request's origin, and its number there.
type RequestId = (Origin, u64);

fn round_records() -> usize {
    // A simulated cluster has few partitions, and should still meet changes that are half made.
    #[cfg(test)]
    if ringlane_runtime::sim::is_running() {
        return ROUND_RECORDS >> fastrand::u8(6..=12);
    }
    ROUND_RECORDS
}

#[derive(Default)]
struct Round {
    index: u64,
    responses: Vec<(Origin, ResponseEnvelopeT)>,
    warnings: Vec<String>,
}

pub struct ActiveController {
    pub sessions: Sessions,
    pub balancer: Balancer,
    impairments: Impairments,
    /// `None` tags the controller's own elections of preferred leaders.
    backlog: Backlog<Option<RequestId>>,
    unanswered: BTreeSet<RequestId>,
    /// The internal topics may be able to gain replicas.
    is_growth_due: bool,
    round: Round,
    /// The nodes that were heard from lately, as of the last round.
    present: BTreeSet<NodeId>,
    /// `None` while preferred leaders are being elected.
    balanced_at: Option<Instant>,
    /// The nodes that hold the cluster version back, as last logged.
    outdated: Vec<NodeId>,
    /// The nodes that keep the cluster ports open, as last logged.
    without_secret: Vec<NodeId>,
}

impl ActiveController {
    pub fn new(sessions: Sessions, now: Instant) -> Self {
        Self {
            sessions,
            balancer: Balancer::new(now),
            impairments: Impairments::default(),
            backlog: Backlog::new(),
            unanswered: BTreeSet::new(),
            is_growth_due: false,
            round: Round::default(),
            present: BTreeSet::new(),
            balanced_at: Some(now),
            outdated: Vec::new(),
            without_secret: Vec::new(),
        }
    }

    pub fn hear(&mut self, origin: Origin, envelope: RequestEnvelopeT) {
        let RequestEnvelopeT { number, request } = envelope;
        if self.unanswered.len() < MAX_WAITING && self.unanswered.insert((origin, number)) {
            (self.backlog).push(Some((origin, number)), |draft| draft.begin(request));
        }
    }

    /// The responses of the last round, once the image has reached it.
    pub fn take_responses(&mut self, applied: u64) -> Vec<(Origin, ResponseEnvelopeT)> {
        if applied < self.round.index {
            return Vec::new();
        }
        let Round {
            responses,
            warnings,
            ..
        } = std::mem::take(&mut self.round);
        warnings
            .iter()
            .for_each(|warning| tracing::error!("{warning}"));
        for (origin, response) in &responses {
            self.unanswered.remove(&(*origin, response.number));
        }
        responses
    }

    /// Starts a round if there is anything to decide. Call only if `consensus` may decide.
    pub fn start_round(
        &mut self,
        consensus: &mut Consensus,
        incarnation: u64,
        now: Instant,
    ) -> bool {
        let image = consensus.image();
        let present = self.sessions.present(&image, now);
        let states = self.sessions.changes(&image, &present, now);
        let impairments = (self.impairments).changes(&image, &self.sessions, &present, now);
        let has_new_present_node = !present.is_subset(&self.present);
        self.present = present.clone();
        let interval =
            Duration::from_secs(image.settings.leader_imbalance_check_interval_seconds as u64);
        let is_due =
            |at: &mut Instant| image.settings.auto_leader_rebalance_enable && now - *at >= interval;
        if self.balanced_at.take_if(is_due).is_some() {
            self.backlog.push(None, |draft| {
                draft.restore_preferred_leaders().map(|()| done())
            });
            self.is_growth_due = true;
        }
        let is_rebalancing = self.balancer.is_due(&image, now);
        let versions = self.sessions.unrecorded_versions(&image);
        let quorum = || consensus.quorum(|_| None);
        let is_upgrading = !versions.is_empty()
            || (image.version() < ClusterVersion::LATEST && quorum().due_version(&image).is_some())
            || due_secret(&image, &self.sessions, quorum).is_some();
        if self.backlog.is_empty()
            && states.is_empty()
            && impairments.is_empty()
            && !has_new_present_node
            && !is_rebalancing
            && !is_upgrading
        {
            return false;
        }

        let heard_at = |member| {
            let heard = image
                .brokers
                .values()
                .find(|broker| broker.member == member)
                .and_then(|broker| self.sessions.heard(broker));
            heard.map(|at| Timestamp(wall_ms()) - (now - at).as_millis() as i64)
        };
        let mut draft = Draft::new(
            &image,
            Rc::new(ControllerContext {
                present,
                incarnation,
                quorum: consensus.quorum(heard_at),
            }),
        );
        draft.capacity = round_records();
        for &(node, state) in &states {
            if state == BrokerState::Fenced {
                tracing::warn!(%node, "fencing a node that has fallen silent");
            }
            draft.set_broker_state(node, state);
        }
        for (node, impairment) in impairments {
            log_impairment(node, impairment);
            draft.set_impairment(node, impairment);
        }
        for (node, versions) in versions {
            draft.set_versions(node, versions);
        }
        if has_new_present_node {
            draft.note_present_node();
            self.is_growth_due = true;
        }
        let mut decided = Vec::new();
        for (request, response) in self.backlog.advance(&mut draft) {
            match request {
                Some((origin, number)) => decided.push((origin, number, response)),
                None => self.balanced_at = Some(now),
            }
        }
        // These rules must not meet a change that is half made. A registration, for one, is checked against
        // the cluster version in its first round.
        if self.backlog.is_settled() {
            if std::mem::take(&mut self.is_growth_due) {
                draft.grow_internal_topics();
            }
            if is_rebalancing {
                self.balancer.run(&mut draft, now);
            }
            draft.raise_version();
            if let Some(secret) = due_secret(&draft.image, &self.sessions, quorum) {
                draft.write(MetadataRecordT::ClusterSecret(Box::new(secret)));
            }
        }
        self.log_blocking_nodes(&draft.image);

        let index = if draft.records.is_empty() {
            image.index
        } else {
            consensus.propose(draft.records)
        };
        let responses = decided.into_iter().map(|(origin, number, response)| {
            (
                origin,
                ResponseEnvelopeT {
                    number,
                    response,
                    index,
                },
            )
        });
        self.round = Round {
            index,
            responses: responses.collect(),
            warnings: draft.warnings,
        };
        true
    }

    fn log_blocking_nodes(&mut self, image: &Image) {
        let nodes = image.outdated_nodes();
        if nodes != self.outdated && !nodes.is_empty() {
            tracing::info!(
                ?nodes,
                "the cluster stays at version {} until these nodes are seen to run a newer release, or are retired",
                image.version()
            );
        }
        self.outdated = nodes;
        // A live node is about to store the secret, so only the others are worth a warning.
        let mut nodes = nodes_without_secret(image, &self.sessions);
        nodes.retain(|&node| !image.is_live(node));
        if nodes != self.without_secret && !nodes.is_empty() {
            tracing::warn!(
                ?nodes,
                "the cluster ports stay open until these nodes have started and stored the generated secret, or are retired"
            );
        }
        self.without_secret = nodes;
    }
}
