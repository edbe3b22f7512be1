//! Broker registration, fencing and controlled shutdown (KIP-631).

use ringlane_metadata::{Broker, BrokerSession, Doubt, LogEnd};
use ringlane_protocol::{BrokerEpoch, ErrorCode, NodeId, TopicIdPartition};
use ringlane_schema::cluster::{
    BrokerState, MetadataRecordT, RecoveredLogT, RegisteredT, RegistrationT, StaleBrokerEpochT,
    VersionRangeT,
};
use rustc_hash::FxHashMap;
use serde_json::json;

use super::reconcile::edit_topics;
use super::refounding::lacks_log_ends_of;
use super::{ApiError, Begun, Draft, Steps, done, malformed};
use crate::audit::Change;
use crate::controller::ControllerResponse;

const MAX_BROKERS: usize = 1000;

fn registered(epoch: BrokerEpoch) -> ControllerResponse {
    ControllerResponse::Registered(Box::new(RegisteredT { epoch: epoch.0 }))
}

impl Draft {
    /// A node starts out fenced, which ends its leaderships. It has lost the records that it had not flushed,
    /// so if it led again in the same leader epoch, it would write others at offsets that followers already
    /// hold. Test: `a_leader_that_restarts_before_it_is_missed_loses_nothing`.
    ///
    /// So the old session ends first, then every partition is edited, and the new session's record comes last.
    /// If the controller changes halfway, the node has no session, and asks again. The model in
    /// `tests/elections.rs` covers this.
    pub(super) fn register(&mut self, registration: RegistrationT) -> Begun {
        let mut broker = Broker::from(*registration.broker);
        let (node, previous) = (broker.id, self.image.brokers.get(&broker.id).cloned());
        self.check_return(&broker, registration.founders.is_none())?;
        self.check_new_broker(&broker)?;
        let has_its_logs = previous
            .as_ref()
            .is_some_and(|previous| previous.directory == broker.directory);
        if let Some(previous) = previous {
            let epoch = previous.epoch;
            if previous.incarnation == broker.incarnation && epoch > BrokerEpoch::ZERO {
                return Ok(Steps::done(registered(epoch)));
            }
            // Two processes cannot listen on one address, so a registration from the same directory and
            // address means that the earlier process has ended.
            let is_restart = has_its_logs
                && (previous.peer_address == broker.peer_address
                    || broker.incarnation == self.context.incarnation);
            if previous.state == BrokerState::Live && !is_restart {
                let problem = format!(
                    "node id {node} is already in use by a live node at {}",
                    previous.peer_address
                );
                return Err(ApiError::new(
                    ErrorCode::DUPLICATE_BROKER_REGISTRATION,
                    problem,
                ));
            }
            let wants_logs = has_its_logs
                && registration.doubted_logs.is_none()
                && lacks_log_ends_of(&self.image, node);
            if BrokerEpoch(registration.previous_epoch) != epoch || wants_logs {
                return Ok(Steps::done(ControllerResponse::StaleBrokerEpoch(Box::new(
                    StaleBrokerEpochT {
                        epoch: epoch.0,
                        wants_logs,
                    },
                ))));
            }
            broker.is_voter |= previous.is_voter;
            broker.has_share = previous.has_share;
            // No process has this epoch or incarnation, so no heartbeat unfences the node halfway. The directory
            // stays the old one, so that a second attempt still sees a wipe.
            self.write_without_sweep(Broker {
                epoch: self.next_broker_epoch(),
                incarnation: 0,
                state: BrokerState::Fenced,
                ..Broker::clone(&previous)
            });
        }

        let ends = |logs: Vec<RecoveredLogT>| {
            logs.into_iter()
                .map(|log| {
                    (
                        TopicIdPartition::from(&log.partition),
                        LogEnd::from(&log.end),
                    )
                })
                .collect()
        };
        let ends: Option<FxHashMap<TopicIdPartition, LogEnd>> = registration.doubted_logs.map(ends);
        let edits = edit_topics(self.image.topics(), move |_, partition| match &ends {
            _ if !partition.is_candidate(node) => {}
            _ if !has_its_logs => partition.disqualify(node),
            Some(ends) if partition.has_candidate_besides(node) => {
                let end = ends.get(&partition.key()).copied().unwrap_or_default();
                partition.doubts.retain(|doubt| doubt.node != node);
                partition.doubts.push(Doubt {
                    node,
                    end: Some(end),
                });
            }
            _ => {}
        });
        Ok(edits.then(move |draft, ()| {
            let epoch = draft.next_broker_epoch();
            (broker.epoch, broker.state) = (epoch, BrokerState::Fenced);
            if !has_its_logs {
                let joined = Change::new("Node", &node.to_string())
                    .with(json!({"address": broker.peer_address, "voter": broker.is_voter}));
                draft.audit(format!("Node:{node}"), [("RegisterBroker", joined)]);
            }
            draft.write_without_sweep(broker);
            registered(epoch)
        }))
    }

    /// The index of this round's entry.
    fn next_broker_epoch(&self) -> BrokerEpoch {
        BrokerEpoch(self.image.index as i64 + 1)
    }

    fn check_new_broker(&self, broker: &Broker) -> Result<(), ApiError> {
        let others = || {
            self.image
                .brokers
                .values()
                .filter(|other| other.id != broker.id)
        };
        if broker.id < NodeId::ZERO
            || broker.member == 0
            || broker.shards == 0
            || broker.endpoints.is_empty()
            || others().any(|other| other.member == broker.member)
        {
            Err(malformed("the registration is malformed"))
        } else if others().count() >= MAX_BROKERS {
            Err(ApiError::new(
                ErrorCode::POLICY_VIOLATION,
                format!("a cluster has at most {MAX_BROKERS} nodes"),
            ))
        } else {
            VersionRangeT::or_first_release(&broker.versions)
                .check(broker.id, self.image.version())
                .map_err(|problem| ApiError::new(ErrorCode::UNSUPPORTED_VERSION, problem))
        }
    }

    pub fn set_broker_state(&mut self, node: NodeId, state: BrokerState) {
        if let Some(broker) = self
            .image
            .brokers
            .get(&node)
            .filter(|broker| broker.state != state)
        {
            self.write(MetadataRecordT::from(Broker {
                state,
                ..(**broker).clone()
            }));
        }
    }

    pub(super) fn check_session(&self, session: BrokerSession) -> Result<(), ApiError> {
        match self.image.broker_of(session) {
            Some(_) => Ok(()),
            None => Err(ApiError::new(
                ErrorCode::STALE_BROKER_EPOCH,
                "the node's session is over",
            )),
        }
    }

    pub(super) fn controlled_shutdown(
        &mut self,
        session: BrokerSession,
    ) -> Result<ControllerResponse, ApiError> {
        self.check_session(session)?;
        self.set_broker_state(session.node, BrokerState::Left);
        Ok(done())
    }
}
