//! The controller's rules, with no I/O: the metadata records that each request leads to, and its response.

mod acls;
mod audit;
mod backlog;
mod balance;
mod brokers;
mod elections;
mod isr;
mod memory;
mod mirrors;
mod object_store;
mod own_changes;
mod placement;
mod quorum;
mod quotas;
mod reassignments;
mod reconcile;
mod refounding;
mod reserved_topics;
mod restore;
mod retirement;
mod settings;
mod steps;
#[cfg(test)]
mod tests;
mod tiering;
mod topics;
mod users;
mod version;

use std::collections::BTreeSet;
use std::rc::Rc;

pub(super) use backlog::Backlog;
pub(super) use balance::Observations;
use bytes::Bytes;
pub(super) use quorum::{Member, Quorum};
use reconcile::Unreconciled;
pub use refounding::{HeldLog, Refounding, founding_of, refounded_term};
use ringlane_metadata::{Image, Partition};
use ringlane_protocol::{
    ApiError, ApiKey, ErrorCode, NodeId, Request, RequestHeader, decode_request, encode_response,
};
use ringlane_schema::cluster::{KafkaFrameT, MetadataRecordT, ProducerIdBlockT, ProducerIdsT};
pub use settings::{ResourceType, names_this_node};
pub(super) use steps::Steps;
pub use topics::{PARTITIONS_PER_REQUEST, check_topic_name};

use super::{ControllerRequest, ControllerResponse};

/// A round takes no further step once it has this many records. Partitions' records then fill one file of the
/// log's journal, and take a twentieth of an election timeout to decide. The largest step makes a topic, which
/// has at most 10,000 partitions at first.
pub const ROUND_RECORDS: usize = 8_000;
/// Looking at this many partitions takes as long as writing one record.
const VISITS_PER_RECORD: usize = 4;
const PRODUCER_ID_BLOCK: i64 = 1000;
/// The memory that one forwarded admin request may decode to. The shard that forwarded it has a limit of its
/// own.
const DECODED_BYTES: usize = 64 << 20;

/// What the controller knows that is not in the image.
#[derive(Default)]
pub(super) struct ControllerContext {
    /// The nodes whose heartbeats it has heard lately.
    pub present: BTreeSet<NodeId>,
    /// The incarnation id of the controller's own process.
    pub incarnation: u64,
    pub quorum: Quorum,
}

/// The image as it will be once `records` commit. Each request of a round sees the effects of the earlier
/// ones.
#[derive(Clone)]
pub(super) struct Draft {
    pub image: Image,
    pub records: Vec<MetadataRecordT>,
    /// To be logged once the records have committed.
    pub warnings: Vec<String>,
    context: Rc<ControllerContext>,
    /// How many records fill it.
    pub capacity: usize,
    /// The work done besides writing records, in partitions looked at.
    visits: usize,
    unreconciled: Unreconciled,
}

impl Draft {
    pub fn new(image: &Image, context: Rc<ControllerContext>) -> Self {
        Self {
            image: image.clone(),
            records: Vec::new(),
            warnings: Vec::new(),
            context,
            capacity: ROUND_RECORDS,
            visits: 0,
            unreconciled: Unreconciled::default(),
        }
    }

    fn is_full(&self) -> bool {
        self.records.len() + self.visits / VISITS_PER_RECORD >= self.capacity
    }

    pub fn write(&mut self, change: MetadataRecordT) {
        if let MetadataRecordT::Partition(record) = &change {
            let partition = Partition::from(&**record);
            let topic = self.image.topic_by_id(partition.topic_id);
            let before = topic.and_then(|topic| topic.partition(partition.index));
            partition.assert_may_follow(before.map(|before| &**before));
        }
        self.unreconciled.note(&change, &self.image);
        self.image
            .apply(change.clone(), &mut Vec::new())
            .expect("the controller writes only changes that apply");
        self.records.push(change);
    }

    /// Runs `decide`, and discards its records if the client set `validate_only`.
    fn unless_only_validating<T>(
        &mut self,
        validate_only: bool,
        decide: impl FnOnce(&mut Self) -> T,
    ) -> T {
        if validate_only {
            decide(&mut Self::new(&self.image, self.context.clone()))
        } else {
            decide(self)
        }
    }

    pub fn begin(&mut self, request: ControllerRequest) -> Steps<ControllerResponse> {
        let steps = match request {
            ControllerRequest::KafkaFrame(frame) => self.handle_kafka_request(frame.bytes.into()),
            ControllerRequest::Registration(registration) => self.register(*registration),
            ControllerRequest::ControlledShutdown(departure) => self
                .controlled_shutdown((&departure.session).into())
                .map(Steps::done),
            ControllerRequest::AlterPartition(proposals) => self.alter_partition(*proposals),
            ControllerRequest::LostReplicas(losses) => self.record_lost_replicas(*losses),
            ControllerRequest::User(user) => self
                .audited("Node:bootstrap".into(), |draft| draft.add_first_user(*user))
                .map(Steps::done),
            ControllerRequest::AttachObjectStore(it) => {
                self.attach_object_store(*it).map(Steps::done)
            }
            ControllerRequest::AlterRemoteLog(it) => self.alter_remote_log(*it).map(Steps::done),
            ControllerRequest::AlterBackupStatus(it) => {
                self.alter_backup_status(*it).map(Steps::done)
            }
            ControllerRequest::Restore(it) => self.restore(*it),
            ControllerRequest::PutMirror(it) => self.put_mirror(*it).map(Steps::done),
            ControllerRequest::MirrorRemoval(it) => self.remove_mirror(it).map(Steps::done),
            ControllerRequest::MirrorAcls(it) => self
                .audited(format!("Mirror:{}", it.mirror), |draft| {
                    draft.follow_acls(*it)
                })
                .map(Steps::done),
            ControllerRequest::FollowTopic(it) => self
                .audited(format!("Mirror:{}", it.mirror), |draft| {
                    draft.follow_topic(*it)
                })
                .map(Steps::done),
            ControllerRequest::AdvanceMirror(it) => self.advance_mirror(*it),
            ControllerRequest::CreateRegistryTopic(_) => {
                self.create_registry_topic().map(Steps::done)
            }
            ControllerRequest::AlterAuditOutbox(it) => {
                self.alter_audit_outbox(*it).map(Steps::done)
            }
            ControllerRequest::AllocateProducerIds(_) => {
                Ok(Steps::done(self.allocate_producer_ids()))
            }
            ControllerRequest::NONE => Err(malformed("the controller does not know this request")),
        };
        steps.unwrap_or_else(|error| Steps::done(error.into()))
    }

    fn allocate_producer_ids(&mut self) -> ControllerResponse {
        let start = self.image.producer_ids_end;
        let end = start + PRODUCER_ID_BLOCK;
        self.write(MetadataRecordT::ProducerIds(Box::new(ProducerIdsT { end })));
        ControllerResponse::ProducerIdBlock(Box::new(ProducerIdBlockT { start, end }))
    }

    fn handle_kafka_request(&mut self, frame: Bytes) -> Begun {
        let (header, body) = RequestHeader::decode(&frame).map_err(malformed)?;
        match header.api_key {
            ApiKey::CreateTopics => self.answer_in_steps(&header, &body, Self::create_topics),
            ApiKey::CreatePartitions => {
                self.answer_in_steps(&header, &body, Self::create_partitions)
            }
            ApiKey::DeleteTopics => self.answer_in_steps(&header, &body, |draft, request| {
                draft.delete_topics(request, header.api_version)
            }),
            ApiKey::AlterConfigs => self.answer_in_steps(&header, &body, Self::replace_settings),
            ApiKey::IncrementalAlterConfigs => {
                self.answer_in_steps(&header, &body, Self::alter_settings)
            }
            ApiKey::ElectLeaders => self.answer_in_steps(&header, &body, Self::elect_leaders),
            ApiKey::AlterPartitionReassignments => {
                self.answer_in_steps(&header, &body, Self::reassign)
            }
            ApiKey::UnregisterBroker => self.answer_in_steps(&header, &body, Self::unregister),
            ApiKey::DescribeQuorum => self.answer(&header, &body, Self::describe_quorum),
            ApiKey::CreateAcls => self.answer(&header, &body, Self::create_acls),
            ApiKey::DeleteAcls => self.answer(&header, &body, Self::delete_acls),
            ApiKey::AlterUserScramCredentials => self.answer(&header, &body, Self::alter_users),
            ApiKey::AlterClientQuotas => self.answer(&header, &body, Self::alter_quotas),
            other => Err(malformed(format!("the controller does not answer {other}"))),
        }
    }

    fn answer<R: Request<Response: 'static> + 'static>(
        &mut self,
        header: &RequestHeader,
        body: &Bytes,
        decide: impl FnOnce(&mut Self, R) -> R::Response,
    ) -> Begun {
        self.answer_in_steps(header, body, |draft, request| {
            Steps::done(decide(draft, request))
        })
    }

    fn answer_in_steps<R: Request<Response: 'static> + 'static>(
        &mut self,
        header: &RequestHeader,
        body: &Bytes,
        begin: impl FnOnce(&mut Self, R) -> Steps<R::Response>,
    ) -> Begun {
        let (correlation_id, version) = (header.correlation_id, header.api_version);
        let request = decode_request(body, version, &mut { DECODED_BYTES }).map_err(malformed)?;
        Ok(begin(self, request).map(move |response| {
            let frame = encode_response::<R>(correlation_id, version, &response);
            ControllerResponse::KafkaFrame(Box::new(KafkaFrameT {
                bytes: frame.to_vec().split_off(size_of::<i32>()),
            }))
        }))
    }
}

/// The steps of a request, unless it is refused outright.
type Begun = Result<Steps<ControllerResponse>, ApiError>;

pub(super) fn done() -> ControllerResponse {
    ControllerResponse::Done(Box::default())
}

fn malformed(problem: impl ToString) -> ApiError {
    ApiError::new(ErrorCode::INVALID_REQUEST, problem)
}

/// Each item with a distinct key, in order, and whether another item has that key too.
fn distinct<T, K: Eq + std::hash::Hash>(items: &[T], key: impl Fn(&T) -> K) -> Vec<(&T, bool)> {
    let mut places = std::collections::HashMap::new();
    let mut found: Vec<(&T, bool)> = Vec::new();
    for item in items {
        match *places.entry(key(item)).or_insert(found.len()) {
            place if place < found.len() => found[place].1 = true,
            _ => found.push((item, false)),
        }
    }
    found
}

/// As [`distinct`], for steps, which own their items.
fn into_distinct<T: Clone, K: Eq + std::hash::Hash>(
    items: Vec<T>,
    key: impl Fn(&T) -> K,
) -> Vec<(T, bool)> {
    let found = distinct(&items, key).into_iter();
    found
        .map(|(item, is_repeated)| (item.clone(), is_repeated))
        .collect()
}

fn refuse_repeated(is_repeated: bool, what: &str) -> Result<(), ApiError> {
    if is_repeated {
        Err(malformed(format!(
            "The request names this {what} more than once."
        )))
    } else {
        Ok(())
    }
}
