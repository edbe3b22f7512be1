//! No change, however many partitions it concerns, makes a large round.

use ringlane_common::config::Overrides;
use ringlane_metadata::settings_record;
use ringlane_protocol::messages::*;
use ringlane_schema::cluster::{AlterPartitionT, BrokerState, ConfigResource, IsrChangeT};

use super::*;
use crate::controller::decide::VISITS_PER_RECORD;

const CAPACITY: usize = 20;
const TOPICS: usize = 100;
const PARTITIONS: usize = 3 * TOPICS;
/// A round ends after the step that fills it, and the largest step here makes a topic.
const LARGEST_STEP: usize = 16;

struct Cluster {
    image: Image,
    backlog: Backlog<()>,
}

/// What one change took, over all its rounds.
#[derive(Default)]
struct Work {
    records: usize,
    visits: usize,
}

impl Cluster {
    fn new() -> Self {
        let mut cluster = Self {
            image: Image::empty(NodeId(1), Overrides::new()),
            backlog: Backlog::new(),
        };
        for node in (1..=3).map(NodeId) {
            cluster.register(node, None);
            cluster.change(|draft| draft.set_broker_state(node, BrokerState::Live));
        }
        cluster.create(0..TOPICS);
        cluster
    }

    fn change(&mut self, decide: impl FnOnce(&mut Draft)) -> Work {
        let (mut decide, mut work) = (Some(decide), Work::default());
        while decide.is_some() || !self.backlog.is_empty() {
            let mut draft = draft(&self.image, (1..=3).map(NodeId).collect());
            draft.capacity = CAPACITY;
            decide.take().into_iter().for_each(|it| it(&mut draft));
            let is_answered = !self.backlog.advance(&mut draft).is_empty();
            assert!(
                !is_answered || self.backlog.is_empty(),
                "it is answered halfway"
            );
            let size = draft.records.len() + draft.visits / VISITS_PER_RECORD;
            assert!(size <= CAPACITY + LARGEST_STEP, "a round of {size}");
            work.records += draft.records.len();
            work.visits += draft.visits;
            self.image = draft.image;
            self.image.index += 1;
        }
        work
    }

    fn request<T: 'static>(
        &mut self,
        begin: impl FnOnce(&mut Draft) -> Steps<T> + 'static,
    ) -> Work {
        self.backlog.push((), |draft| begin(draft).map(|_| done()));
        self.change(|_| ())
    }

    fn register(&mut self, node: NodeId, logs: Option<Vec<RecoveredLogT>>) -> Work {
        let broker = Broker {
            max_replicas: u32::MAX,
            ..broker(node, 0)
        };
        self.request(|draft| draft.begin(registration(draft, broker, logs)))
    }

    fn create(&mut self, numbers: std::ops::Range<usize>) -> Work {
        let topic = |number: usize| CreatableTopic {
            name: number.to_string(),
            num_partitions: 3,
            replication_factor: 3,
            configs: vec![CreatableTopicConfig {
                name: "retention.ms".into(),
                value: Some("1".into()),
            }],
            ..Default::default()
        };
        let request = CreateTopicsRequest {
            topics: numbers.map(topic).collect(),
            ..Default::default()
        };
        self.request(|draft| draft.create_topics(request))
    }

    /// Each leader asks to add the node to all its ISRs at once.
    fn rejoin(&mut self, node: NodeId) {
        self.change(|draft| draft.set_broker_state(node, BrokerState::Live));
        for leader in self.image.brokers.clone().values() {
            let led = self.image.partitions().filter(|it| it.is_led_by(leader.id));
            let proposals = led.map(|partition| IsrChangeT {
                partition: partition.key().into(),
                epoch: partition.partition_epoch.0,
                leaving: Vec::new(),
                joining: vec![self.image.brokers[&node].session().into()],
            });
            let request = AlterPartitionT {
                leader: leader.session().into(),
                proposals: proposals.collect(),
            };
            self.request(|draft| draft.alter_partition(request).unwrap());
        }
        assert!(self.image.partitions().all(|it| it.isr.len() == 3));
    }

    fn led_by(&self, node: NodeId) -> usize {
        (self.image.partitions().filter(|it| it.is_led_by(node))).count()
    }
}

#[test]
fn a_change_to_every_partition_takes_small_rounds_and_one_record_for_each() {
    let (mut cluster, node) = (Cluster::new(), NodeId(2));
    let share = cluster.led_by(node);

    let fencing = cluster.change(|draft| draft.set_broker_state(node, BrokerState::Fenced));
    assert_eq!((fencing.records, cluster.led_by(node)), (1 + PARTITIONS, 0));
    cluster.rejoin(node);
    assert_eq!(
        cluster.request(Draft::restore_preferred_leaders).records,
        share
    );

    let restart = cluster.register(node, Some(Vec::new()));
    assert_eq!((restart.records, cluster.led_by(node)), (2 + PARTITIONS, 0));
    cluster.rejoin(node);
    let all = ElectLeadersRequest {
        topic_partitions: None,
        ..Default::default()
    };
    assert_eq!(
        cluster.request(|draft| draft.elect_leaders(all)).records,
        share
    );

    let settings = [("min.insync.replicas", "3")].into_iter().collect();
    cluster.change(|draft| draft.write(settings_record(ConfigResource::Cluster, "", &settings)));
    assert!(cluster.image.partitions().all(|it| it.min_isr == 3));

    let session = cluster.image.brokers[&node].session();
    cluster.request(move |draft| Steps::done(draft.controlled_shutdown(session)));
    assert_eq!(cluster.led_by(node), 0);
    let retirement = UnregisterBrokerRequest {
        broker_id: node.0,
        is_forced: true,
    };
    cluster.request(|draft| draft.unregister(retirement));
    assert!(!cluster.image.partitions().any(|it| it.is_candidate(node)));

    let deletion = DeleteTopicsRequest {
        topic_names: (0..TOPICS).map(|it| it.to_string()).collect(),
        ..Default::default()
    };
    assert_eq!(
        cluster
            .request(|draft| draft.delete_topics(deletion, 5))
            .records,
        TOPICS
    );
}

#[test]
fn a_new_topic_with_settings_costs_no_more_among_more_topics() {
    let mut cluster = Cluster::new();
    let among_few = cluster.create(TOPICS..TOPICS + 1);
    cluster.create(TOPICS + 1..3 * TOPICS);
    assert_eq!(
        cluster.create(3 * TOPICS..3 * TOPICS + 1).visits,
        among_few.visits
    );
}
