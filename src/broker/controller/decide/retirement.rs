//! UnregisterBroker: when a node may be retired, and refusing its data directory afterwards.

use ringlane_metadata::{
    Broker, ClusterVersion, check_replicas_left, check_voters_left, lost_directory,
    retired_directory,
};
use ringlane_protocol::messages::{UnregisterBrokerRequest, UnregisterBrokerResponse};
use ringlane_protocol::{ErrorCode, NodeId};
use ringlane_schema::cluster::{BrokerRemovalT, BrokerState, ExclusionT, MetadataRecordT};

use super::reconcile::edit_topics;
use super::{ApiError, Draft, Steps, malformed};

impl Draft {
    /// Refuses the directory of a retired node. Cluster version 1 keeps no record of those, so a directory
    /// that has been in the cluster, under an id that is no longer registered, counts as retired too.
    pub(super) fn check_return(&self, broker: &Broker, has_joined: bool) -> Result<(), ApiError> {
        self.image.check_directory(broker)?;
        if !has_joined || self.image.brokers.contains_key(&broker.id) {
            return Ok(());
        }
        // The node that refounded the cluster may never have heard of this one.
        let problem = match self.image.is_refounded() {
            true => lost_directory(broker.id),
            false => retired_directory(broker.id),
        };
        Err(ApiError::new(ErrorCode::BROKER_ID_NOT_REGISTERED, problem))
    }

    pub(super) fn unregister(
        &mut self,
        request: UnregisterBrokerRequest,
    ) -> Steps<UnregisterBrokerResponse> {
        let steps = match self.retire(NodeId(request.broker_id), request.is_forced) {
            Ok(steps) => steps.map(Ok),
            Err(error) => Steps::done(Err(error)),
        };
        steps.map(|outcome| {
            let (error_code, error_message) = ApiError::fields(outcome);
            UnregisterBrokerResponse {
                error_code,
                error_message,
                ..Default::default()
            }
        })
    }

    fn retire(&mut self, id: NodeId, is_forced: bool) -> Result<Steps<()>, ApiError> {
        let broker = self.image.brokers.get(&id).cloned().ok_or_else(|| {
            ApiError::new(
                ErrorCode::BROKER_ID_NOT_REGISTERED,
                format!("Broker {id} is not in the cluster."),
            )
        })?;
        self.check_retirement(&broker)?;
        // At cluster version 1 the request may have been forwarded by a node that drops `is_forced`.
        let keeps_exclusions = self.image.version() >= ClusterVersion::V2;
        if keeps_exclusions && !is_forced {
            self.check_tolerance(&broker).map_err(|problem| {
                malformed(format!(
                    "Without broker {id}, {problem}. To accept that, use `ringlane cluster retire {id} --force`."
                ))
            })?;
        }
        let edits = match self.image.usage.get(&id).is_some_and(|it| it.replicas > 0) {
            true => self.disqualify_everywhere(&broker),
            false => Steps::done(()),
        };
        Ok(edits.then(move |draft, ()| {
            if keeps_exclusions {
                draft.write(MetadataRecordT::Exclusion(Box::new(ExclusionT {
                    directory: broker.directory.into(),
                    is_lost: false,
                })));
            }
            draft.write(MetadataRecordT::BrokerRemoval(Box::new(BrokerRemovalT {
                id: id.0,
            })));
        }))
    }

    /// The node stops being a candidate, or replicas in doubt would wait for ever to compare logs with it.
    fn disqualify_everywhere(&mut self, broker: &Broker) -> Steps<()> {
        // So that no heartbeat unfences it halfway.
        self.write_without_sweep(Broker {
            state: BrokerState::Left,
            ..broker.clone()
        });
        let id = broker.id;
        edit_topics(self.image.topics(), move |_, partition| {
            if partition.is_candidate(id) && partition.has_candidate_besides(id) {
                partition.disqualify(id);
            }
        })
    }

    fn voters_besides(&self, node: NodeId) -> impl Iterator<Item = &Broker> {
        let brokers = self.image.brokers.values().map(|it| &**it);
        brokers.filter(move |other| other.is_voter && other.id != node)
    }

    /// Refuses what not even `--force` allows.
    fn check_retirement(&self, broker: &Broker) -> Result<(), ApiError> {
        let node = broker.id;
        let held = self.image.usage.get(&node).map_or(0, |it| it.replicas);
        let left = self.voters_besides(node).count();
        let live = self.voters_besides(node);
        let live = live.filter(|it| self.is_present(it.id)).count();
        if held > 0 && self.image.is_live(node) {
            Err(malformed(format!(
                "Broker {node} is running and still holds {held} replica(s). Move them first."
            )))
        } else if broker.is_voter && 2 * live <= left {
            Err(malformed(format!(
                "Without broker {node}, {live} of {left} voter(s) would be running, which is no majority."
            )))
        } else {
            Ok(())
        }
    }

    /// Fails if the quorum, or a partition that still has a replica on the node, would not survive one
    /// more failure.
    fn check_tolerance(&self, broker: &Broker) -> Result<(), String> {
        let node = broker.id;
        if broker.is_voter {
            // A voter that is still catching up is only a learner in Raft.
            let members = &self.context.quorum.members;
            let votes = |it: &&Broker| {
                self.is_present(it.id) && members.iter().any(|m| m.id == it.member && m.votes)
            };
            let running = self.voters_besides(node).filter(votes).count();
            check_voters_left(self.voters_besides(node).count(), running)?;
        }
        for topic in self.image.topics() {
            for partition in topic
                .partitions
                .iter()
                .filter(|it| it.slot_on(node).is_some())
            {
                let others = partition.nodes().filter(|&other| other != node);
                check_replicas_left(
                    format_args!("{}-{}", topic.name, partition.index),
                    others.filter(|&other| self.is_present(other)).count(),
                    partition.min_isr.into(),
                )?;
            }
        }
        Ok(())
    }
}
