//! ElectLeaders (KIP-460): preferred and unclean elections. [`super::reconcile`] holds the elections after a
//! failure.

use ringlane_metadata::Partition;
use ringlane_protocol::messages::*;
use ringlane_protocol::{ErrorCode, TopicIdPartition};

use super::reconcile::edit_topics;
use super::{ApiError, Draft, Steps, malformed};

const PREFERRED: i8 = 0;
const UNCLEAN: i8 = 1;

impl Draft {
    pub fn restore_preferred_leaders(&mut self) -> Steps<()> {
        edit_topics(self.image.topics(), |draft, partition| {
            drop(draft.elect_preferred(partition))
        })
    }

    pub(super) fn elect_leaders(
        &mut self,
        request: ElectLeadersRequest,
    ) -> Steps<ElectLeadersResponse> {
        let is_for_all = request.topic_partitions.is_none();
        let all = || {
            self.image
                .topics()
                .map(|topic| ElectLeadersTopic {
                    topic: topic.name.to_string(),
                    partitions: (0..topic.partitions.len() as i32).collect(),
                })
                .collect()
        };
        let (mut results, mut wanted) = (Vec::new(), Vec::new());
        for ElectLeadersTopic { topic, partitions } in request.topic_partitions.unwrap_or_else(all)
        {
            wanted.extend(partitions.into_iter().map(|it| (results.len(), it)));
            results.push(ReplicaElectionResult {
                topic,
                partition_result: Vec::new(),
            });
        }
        let election_type = request.election_type;
        let elections = Steps::fold(
            wanted,
            results,
            move |draft, results, (place, partition_id)| {
                let result = &mut results[place];
                let outcome = draft.edit_named(&result.topic, partition_id, |draft, partition| {
                    match election_type {
                        PREFERRED => draft.elect_preferred(partition),
                        UNCLEAN => draft.elect_unclean(partition),
                        other => Err(malformed(format!("Election type {other} is unknown."))),
                    }
                });
                let (error_code, error_message) = ApiError::fields(outcome);
                if !is_for_all || error_code != ErrorCode::ELECTION_NOT_NEEDED {
                    result.partition_result.push(PartitionResult {
                        partition_id,
                        error_code,
                        error_message,
                    });
                }
            },
        );
        elections.map(|replica_election_results| ElectLeadersResponse {
            replica_election_results,
            ..Default::default()
        })
    }

    pub(super) fn edit_named(
        &mut self,
        topic: &str,
        partition: i32,
        edit: impl FnOnce(&Self, &mut Partition) -> Result<(), ApiError>,
    ) -> Result<(), ApiError> {
        let topic_id = self
            .image
            .topic(topic)
            .ok_or_else(ApiError::unknown_topic)?
            .id;
        let unknown = || {
            Err(ApiError::new(
                ErrorCode::UNKNOWN_TOPIC_OR_PARTITION,
                format!("The topic has no partition {partition}."),
            ))
        };
        self.edit(
            TopicIdPartition {
                topic_id,
                partition,
            },
            edit,
        )
        .unwrap_or_else(unknown)
    }

    pub(super) fn elect_preferred(&self, partition: &mut Partition) -> Result<(), ApiError> {
        match partition.replicas[0].node {
            preferred if partition.is_led_by(preferred) => Err(ApiError::new(
                ErrorCode::ELECTION_NOT_NEEDED,
                "The preferred replica leads already.",
            )),
            preferred
                if self.can_lead(partition, preferred) && !self.image.is_impaired(preferred) =>
            {
                partition.leader = Some(preferred);
                Ok(())
            }
            _ => Err(ApiError::new(
                ErrorCode::PREFERRED_LEADER_NOT_AVAILABLE,
                "The preferred replica is down or out of sync, or its node is impaired.",
            )),
        }
    }

    fn elect_unclean(&self, partition: &mut Partition) -> Result<(), ApiError> {
        if partition.leader.is_some() {
            return Err(ApiError::new(
                ErrorCode::ELECTION_NOT_NEEDED,
                "The partition has a leader.",
            ));
        }
        self.elect(partition, true);
        match partition.leader {
            None => Err(ApiError::new(
                ErrorCode::ELIGIBLE_LEADERS_NOT_AVAILABLE,
                "No replica of the partition is running.",
            )),
            _ => Ok(()),
        }
    }
}
