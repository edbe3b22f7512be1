//! Elections and ISRs under random faults, against a model of one partition's logs.
//!
//! No fault takes the last candidate that has every committed record. The controller must then never drop
//! that candidate, nor let a replica lead that lacks one, unless it reports an unclean election.
//!
//! With tiny rounds, the partition lies between others. So a change reaches it some rounds after it begins and
//! before it ends, and faults and new controllers come in between.

use std::collections::BTreeMap;
use std::time::Instant;

use fastrand::Rng;
use ringlane_common::config::Overrides;
use ringlane_metadata::{Impairment, Partition, settings_record};
use ringlane_protocol::messages::*;
use ringlane_protocol::{LeaderEpoch, Offset};
use ringlane_schema::cluster::{
    AlterPartitionT, BrokerState, ConfigResource, IsrChangeT, LogEndT, LostReplicasT,
};

use super::*;
use crate::controller::decide::ROUND_RECORDS;
use crate::partition::{LeaderState, ReplicaOffsets};

const SEEDS: u64 = 300;
const STEPS: usize = 400;
const NODES: i32 = 4;
const TOPIC: &str = "t";

/// Each record's leader epoch, and a number that no other record has.
type Log = Vec<(LeaderEpoch, usize)>;

#[derive(Default)]
struct Node {
    directory: u64,
    log: Log,
    /// While it runs.
    session: Option<BrokerSession>,
    /// While it waits to be registered.
    start: Option<Start>,
    /// The last leader epoch in which an earlier process of this node led.
    old_epoch: Option<LeaderEpoch>,
    /// The controller gets its heartbeats.
    is_heard: bool,
    /// Its log's length before its last write, until its journal is sealed.
    unsealed_from: Option<usize>,
}

/// One start of a node.
#[derive(Clone, Copy, PartialEq)]
struct Start(NodeId, u64);

enum Caller {
    Starting(Start),
    /// [`Model::request`].
    Waiting,
    Nobody,
}

struct Model {
    round_records: usize,
    backlog: Backlog<Caller>,
    is_answered: bool,
    random: Rng,
    image: Image,
    nodes: BTreeMap<NodeId, Node>,
    committed: Log,
    written: usize,
    /// Any may arrive late, or twice.
    proposals: Vec<AlterPartitionT>,
    is_unclean_allowed: bool,
    /// How often each situation came up.
    met: BTreeMap<&'static str, usize>,
    trace: Vec<String>,
}

impl Drop for Model {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.trace.join("\n"));
        }
    }
}

impl Model {
    fn new(seed: u64, round_records: usize) -> Self {
        let mut model = Self {
            round_records,
            backlog: Backlog::new(),
            is_answered: false,
            random: Rng::with_seed(seed),
            image: Image::empty(NodeId(1), Overrides::new()),
            nodes: (1..=NODES)
                .map(|id| (NodeId(id), Node::default()))
                .collect(),
            committed: Log::new(),
            written: 0,
            proposals: Vec::new(),
            is_unclean_allowed: seed.is_multiple_of(5),
            met: BTreeMap::new(),
            trace: vec![format!("SEED_OFFSET={seed}")],
        };
        (1..=NODES).for_each(|node| model.start(NodeId(node)));
        model.settle();
        let replication_factor = model.random.i16(2..=4);
        let others = [("a", 3), ("z", 3)]
            .into_iter()
            .filter(|_| round_records < ROUND_RECORDS);
        for (name, num_partitions) in others.chain([(TOPIC, 1)]) {
            let topic = CreatableTopic {
                name: name.into(),
                num_partitions,
                replication_factor,
                ..Default::default()
            };
            model.request(move |draft| {
                draft.create_topics(CreateTopicsRequest {
                    topics: vec![topic],
                    ..Default::default()
                })
            });
        }
        model
    }

    fn partition(&self) -> Partition {
        Partition::clone(&self.image.topic(TOPIC).unwrap().partitions[0])
    }

    fn node(&mut self, node: NodeId) -> &mut Node {
        self.nodes.get_mut(&node).unwrap()
    }

    fn session(&self, node: NodeId) -> Option<BrokerSession> {
        self.nodes.get(&node)?.session
    }

    fn leader_session(&self) -> Option<BrokerSession> {
        self.session(self.partition().leader?)
    }

    fn is_present(&self, node: NodeId) -> bool {
        self.nodes[&node].is_heard && self.image.is_live(node)
    }

    fn is_complete(&self, node: NodeId) -> bool {
        !self.is_wiped(node) && self.nodes[&node].log.starts_with(&self.committed)
    }

    /// And the controller has yet to learn of it.
    fn is_wiped(&self, node: NodeId) -> bool {
        let registered = self.image.brokers.get(&node);
        registered.is_some_and(|it| it.directory.as_u64_pair().1 != self.nodes[&node].directory)
    }

    fn complete_candidates(&self) -> Vec<NodeId> {
        let partition = self.partition();
        let nodes = partition.nodes();
        nodes
            .filter(|&node| partition.is_candidate(node) && self.is_complete(node))
            .collect()
    }

    fn can_spare(&self, node: NodeId) -> bool {
        self.complete_candidates().iter().any(|&it| it != node)
    }

    fn meet(&mut self, situation: &'static str, has_come: bool) {
        *self.met.entry(situation).or_default() += usize::from(has_come);
    }

    /// One round of the controller, after which every property is checked.
    fn round(&mut self, decide: impl FnOnce(&mut Draft)) {
        let heard = self.nodes.iter().filter(|(_, node)| node.is_heard);
        let mut draft = draft(&self.image, heard.map(|(&id, _)| id).collect());
        draft.capacity = self.round_records;
        decide(&mut draft);
        let responses = self.backlog.advance(&mut draft);
        draft.image.index += 1;
        let before = self.image.topic(TOPIC).map(|_| self.partition());
        self.image = draft.image;
        let mut started = Vec::new();
        for (caller, response) in responses {
            match caller {
                Caller::Starting(start @ Start(id, _)) if self.nodes[&id].start == Some(start) => {
                    let node = self.node(id);
                    node.session = Some(session_in(id, response).unwrap());
                    (node.start, node.unsealed_from) = (None, None);
                    started.push(id);
                }
                Caller::Waiting => self.is_answered = true,
                _ => {}
            }
        }
        if let Some(before) = before {
            draft
                .warnings
                .retain(|it| it.contains(&format!(" of {TOPIC}:")));
            self.follow(&before, &draft.warnings);
        }
        started.into_iter().for_each(|id| self.hear(id));
    }

    fn settle(&mut self) {
        while !self.backlog.is_empty() {
            self.round(|_| ());
        }
    }

    /// Runs rounds until the request is answered. It is sent again to each new controller.
    fn request<T: 'static>(
        &mut self,
        begin: impl FnOnce(&mut Draft) -> Steps<T> + Clone + 'static,
    ) {
        let begin = |draft: &mut Draft| begin(draft).map(|_| done());
        self.is_answered = false;
        self.backlog.push(Caller::Waiting, begin.clone());
        while !self.is_answered {
            if self.random.u8(..16) == 0 {
                self.change_controller();
                self.backlog.push(Caller::Waiting, begin.clone());
            }
            self.round(|_| ());
        }
    }

    /// The new one knows only the image.
    fn change_controller(&mut self) {
        self.trace.push("    a new controller".into());
        self.backlog = Backlog::new();
        for start @ Start(id, _) in Vec::from_iter(self.nodes.values().filter_map(|it| it.start)) {
            let is_halfway = self
                .image
                .brokers
                .get(&id)
                .is_some_and(|it| it.incarnation == 0);
            if is_halfway {
                self.meet("a registration is cut short", true);
            }
            self.send_registration(start);
        }
    }

    fn follow(&mut self, before: &Partition, warnings: &[String]) {
        let after = self.partition();
        if after != *before {
            self.trace.push(format!("    {after:?}"));
        }
        assert_eq!(after.broken_rule(), None);
        if warnings
            .iter()
            .any(|it| it.contains("after an unclean election"))
        {
            assert!(self.is_unclean_allowed, "{warnings:?}");
            let log = &self.nodes[&after.leader.unwrap()].log;
            let kept = self
                .committed
                .iter()
                .zip(log)
                .take_while(|(one, other)| one == other);
            self.committed.truncate(kept.count());
            self.meet("an unclean election", true);
        }
        for (id, node) in &mut self.nodes {
            if after.slot_on(*id).is_none() {
                (node.log, node.unsealed_from) = (Log::new(), None);
            }
            // A journal is sealed sooner than a set changes.
            if after.isr != before.isr && node.session.is_some() {
                node.unsealed_from = None;
            }
        }

        assert_ne!(
            self.complete_candidates(),
            [NodeId::ZERO; 0],
            "no candidate has all that is committed"
        );
        let is_settled = self.backlog.is_settled();
        if after.leader.is_none() && is_settled {
            let could_lead = |node| {
                after.is_candidate(node) && self.is_present(node) && !after.is_in_doubt(node)
            };
            assert!(
                !after.nodes().any(could_lead),
                "a fit candidate is not elected"
            );
        }
        if let Some(leader) = after.leader {
            if !self.image.is_live(leader) {
                assert!(!is_settled, "a fenced node leads");
                self.meet("a fenced node has yet to be replaced", true);
            }
            let knew_doubts = after.doubted_in_isr().all(|node| before.is_in_doubt(node));
            assert!(
                knew_doubts || after.leader_epoch > before.leader_epoch,
                "the leader could miss a doubt"
            );
            let is_running = self.session(leader).is_some();
            assert!(
                !is_running || self.is_complete(leader),
                "the leader lacks committed records"
            );
            assert!(
                !is_running || self.nodes[&leader].old_epoch < Some(after.leader_epoch),
                "a restarted node leads in its old epoch"
            );
        }
        if after.leader != before.leader
            && let Some(leader) = after.leader
        {
            assert!(self.is_present(leader), "a silent node is elected");
            self.meet(
                "an eligible replica is elected",
                before.elr.contains(&leader),
            );
            self.meet("a replica in doubt is elected", before.is_in_doubt(leader));
        }
        self.meet(
            "a reassignment ends",
            !before.adding_replicas.is_empty() && after.nodes().eq(before.target_replicas.clone()),
        );
    }

    fn start(&mut self, id: NodeId) {
        if self.session(id).is_some() || self.nodes[&id].start.is_some() {
            return;
        }
        // A node with a new directory is refused until its old session has run out.
        if self.is_wiped(id) {
            self.fence(id);
        }
        let start = Start(id, self.random.u64(..));
        self.node(id).start = Some(start);
        self.send_registration(start);
        self.round(|_| ());
    }

    fn send_registration(&mut self, start @ Start(id, _): Start) {
        let broker = broker(id, self.nodes[&id].directory);
        let doubted_logs = self.nodes[&id].unsealed_from.map(|_| {
            let log = &self.nodes[&id].log;
            vec![RecoveredLogT {
                partition: self.partition().key().into(),
                end: LogEndT {
                    epoch: log.last().map_or(-1, |record| record.0.0),
                    offset: log.len() as i64,
                },
            }]
        });
        self.backlog.push(Caller::Starting(start), |draft| {
            draft.begin(registration(draft, broker, doubted_logs))
        });
    }

    fn hear(&mut self, id: NodeId) {
        self.node(id).is_heard = self.session(id).is_some();
        if self.nodes[&id].is_heard {
            self.round(|draft| {
                draft.set_broker_state(id, BrokerState::Live);
                draft.note_present_node();
            });
        }
    }

    fn fence(&mut self, id: NodeId) {
        if !self.nodes[&id].is_heard && self.image.is_live(id) {
            self.round(|draft| draft.set_broker_state(id, BrokerState::Fenced));
        }
    }

    /// Most often it recovers.
    fn impair(&mut self, id: NodeId) {
        let mut is_ill = || self.random.u8(..5) == 0;
        let impairment = Impairment {
            is_disk_full: is_ill(),
            is_unreachable: is_ill(),
            cannot_dial: is_ill(),
        };
        self.settle();
        if self.is_present(id) {
            let before = self.partition();
            self.round(|draft| draft.set_impairment(id, impairment));
            self.settle();
            let after = self.partition();
            let is_spared = !after.isr.contains(&id) && before.isr.contains(&id);
            assert!(
                !is_spared || after.has_min_isr(),
                "too few are left in sync"
            );
            self.meet(
                "an impaired leader gives way",
                before.is_led_by(id) && !after.is_led_by(id),
            );
        }
    }

    fn kill(&mut self, id: NodeId) {
        let partition = self.partition();
        let node = self.node(id);
        (node.session, node.start, node.is_heard) = (None, None, false);
        if partition.is_led_by(id) {
            node.old_epoch = Some(partition.leader_epoch);
        }
    }

    fn stop(&mut self, id: NodeId) {
        if let Some(session) = self.session(id) {
            self.request(move |draft| Steps::done(draft.controlled_shutdown(session).unwrap()));
            assert!(
                !self.partition().is_led_by(id),
                "a node stops while it leads"
            );
            self.kill(id);
            self.node(id).unsealed_from = None;
        }
    }

    fn wipe(&mut self, id: NodeId) {
        if self.can_spare(id) {
            self.kill(id);
            *self.node(id) = Node {
                directory: self.nodes[&id].directory + 1,
                old_epoch: self.nodes[&id].old_epoch,
                ..Node::default()
            };
        }
    }

    /// Comparing two logs makes up for damage to one of them, so only one is damaged at a time. One counts
    /// as damaged for as long as the controller knows it by where it ended then.
    fn lose_last_write(&mut self, id: NodeId) {
        let (partition, complete) = (self.partition(), self.complete_candidates());
        let is_sound = |node| !partition.is_candidate(node) || complete.contains(&node);
        if let Some(length) = self.nodes[&id].unsealed_from
            && self.can_spare(id)
            && partition.nodes().all(is_sound)
            && partition
                .doubts
                .iter()
                .all(|it| it.end.unwrap().offset.0 >= self.committed.len() as i64)
        {
            self.kill(id);
            self.node(id).log.truncate(length);
            let has_lost = partition.is_candidate(id) && !self.is_complete(id);
            self.meet("a candidate loses a committed write", has_lost);
        }
    }

    fn report_damage(&mut self, id: NodeId) {
        self.settle();
        if let Some(session) = self.session(id).filter(|_| self.can_spare(id)) {
            let partitions = vec![self.partition().key().into()];
            self.request(move |draft| {
                draft
                    .record_lost_replicas(LostReplicasT {
                        session: session.into(),
                        partitions,
                    })
                    .unwrap()
            });
            assert!(!self.partition().is_candidate(id) || self.is_unclean_allowed);
            if self.partition().is_candidate(id) {
                return;
            }
            let node = self.node(id);
            (node.log, node.unsealed_from) = (Log::new(), None);
        }
    }

    fn retire(&mut self, id: NodeId) {
        self.settle();
        if self.session(id).is_none() && self.can_spare(id) {
            self.request(move |draft| {
                draft.unregister(UnregisterBrokerRequest {
                    broker_id: id.0,
                    is_forced: true,
                })
            });
        }
    }

    fn write(&mut self) {
        let partition = self.partition();
        if let Some(session) = self.leader_session() {
            self.written += 1;
            let (record, leader) = (
                (partition.leader_epoch, self.written),
                self.node(session.node),
            );
            leader.unsealed_from = Some(leader.log.len());
            leader.log.push(record);
            self.commit();
        }
    }

    fn copy(&mut self, id: NodeId) {
        let partition = self.partition();
        let are_running = self.leader_session().and(self.session(id)).is_some();
        if are_running && partition.slot_on(id).is_some() {
            let (log, follower) = (
                self.nodes[&partition.leader.unwrap()].log.clone(),
                self.node(id),
            );
            if log != follower.log {
                let shared = log
                    .iter()
                    .zip(&follower.log)
                    .take_while(|(one, other)| one == other);
                follower.unsealed_from = Some(shared.count());
                follower.log = log;
            }
            self.commit();
        }
    }

    /// By the real leader's rule. It also waits for the followers that have been proposed.
    fn commit(&mut self) {
        let partition = self.partition();
        let log = &self.nodes[&partition.leader.unwrap()].log;
        let whole = ReplicaOffsets {
            start: Offset::ZERO,
            flushed: Offset(log.len() as i64),
        };
        let is_level = |node| self.nodes[&node].log == *log;
        let mut leadership = LeaderState::new(&partition, Offset::ZERO, Instant::now());
        for node in partition.nodes().filter(|&node| is_level(node)) {
            leadership.update_follower(node, whole);
        }
        let proposed = self.proposals.iter().map(|it| &it.proposals[0]);
        let mut joining = proposed
            .filter(|it| it.epoch == partition.partition_epoch.0)
            .flat_map(|it| &it.joining);
        if leadership.isr_offsets(&partition, whole) == Some(whole)
            && joining.all(|it| is_level(NodeId(it.node)))
        {
            assert!(log.starts_with(&self.committed));
            self.committed = log.clone();
        }
    }

    /// The leader asks to drop the follower if it is in sync, and otherwise to add it if it has caught up.
    fn propose(&mut self, id: NodeId) {
        let partition = self.partition();
        let Some(leader) = self.leader_session() else {
            return;
        };
        let is_in_isr = partition.isr.contains(&id);
        let has_caught_up = self.nodes[&id].log == self.nodes[&leader.node].log;
        let proposal = IsrChangeT {
            partition: partition.key().into(),
            epoch: partition.partition_epoch.0,
            leaving: Vec::from_iter(is_in_isr.then_some(id.0)),
            joining: Vec::from_iter(
                self.session(id)
                    .filter(|_| !is_in_isr && has_caught_up)
                    .map(Into::into),
            ),
        };
        self.proposals.push(AlterPartitionT {
            leader: leader.into(),
            proposals: vec![proposal],
        });
    }

    fn deliver(&mut self, age: usize) {
        if let Some(proposals) = self.proposals.iter().rev().nth(age).cloned() {
            self.settle();
            let before = self.partition();
            let is_stale = proposals.proposals[0].epoch != before.partition_epoch.0;
            self.request(|draft| {
                draft.begin(ControllerRequest::AlterPartition(Box::new(proposals)))
            });
            let after = self.partition();
            let has_changed = !after.isr.iter().all(|it| before.isr.contains(it));
            assert!(!(is_stale && has_changed), "a stale proposal took effect");
            self.meet("a follower rejoins", has_changed);
        }
    }

    fn catch_up(&mut self, id: NodeId) {
        self.copy(id);
        if !self.partition().isr.contains(&id) {
            self.propose(id);
            self.deliver(0);
        }
    }

    fn reassign(&mut self, cancels: bool) {
        let mut nodes = Vec::from_iter(1..=NODES);
        self.random.shuffle(&mut nodes);
        nodes.truncate(self.random.usize(1..=nodes.len()));
        let topic = ReassignableTopic {
            name: TOPIC.into(),
            partitions: vec![ReassignablePartition {
                partition_index: 0,
                replicas: (!cancels).then_some(nodes),
            }],
        };
        self.request(|draft| {
            draft.reassign(AlterPartitionReassignmentsRequest {
                allow_replication_factor_change: true,
                topics: vec![topic],
                ..Default::default()
            })
        });
    }

    fn force_election(&mut self) {
        if self.is_unclean_allowed {
            self.request(|draft| {
                draft.elect_leaders(ElectLeadersRequest {
                    election_type: 1,
                    topic_partitions: None,
                    ..Default::default()
                })
            });
        }
    }

    fn configure(&mut self) {
        let mut settings = Overrides::new();
        settings.insert("min.insync.replicas", self.random.u8(1..=3).to_string());
        settings.insert(
            "unclean.leader.election.enable",
            (self.is_unclean_allowed && self.random.bool()).to_string(),
        );
        self.round(|draft| draft.write(settings_record(ConfigResource::Topic, TOPIC, &settings)));
    }

    fn step(&mut self) {
        type Step = (&'static str, usize, fn(&mut Model, NodeId));
        const WEIGHTED: [Step; 23] = [
            ("write", 6, |model, _| model.write()),
            ("replicate", 6, |model, _| {
                (1..=NODES).for_each(|node| model.copy(NodeId(node)))
            }),
            ("catch up", 10, Model::catch_up),
            ("propose", 3, Model::propose),
            ("deliver", 3, |model, age| model.deliver(age.0 as usize - 1)),
            ("kill", 3, Model::kill),
            ("stop", 1, Model::stop),
            ("start", 10, Model::start),
            ("silence", 1, |model, node| {
                model.node(node).is_heard = false
            }),
            ("hear", 3, Model::hear),
            ("fence", 5, Model::fence),
            ("impair", 2, Model::impair),
            ("wipe", 1, Model::wipe),
            ("lose the last write", 3, Model::lose_last_write),
            ("report damage", 1, Model::report_damage),
            ("retire", 1, Model::retire),
            ("reassign", 1, |model, _| model.reassign(false)),
            ("cancel", 1, |model, _| model.reassign(true)),
            ("force", 1, |model, _| model.force_election()),
            ("configure", 1, |model, _| model.configure()),
            ("prefer", 1, |model, _| {
                let elect = |draft: &mut Draft| draft.restore_preferred_leaders().map(|()| done());
                model.backlog.push(Caller::Nobody, elect);
                model.round(|_| ())
            }),
            ("round", 8, |model, _| model.round(|_| ())),
            ("change the controller", 2, |model, _| {
                model.change_controller()
            }),
        ];
        let mut deck = WEIGHTED
            .iter()
            .flat_map(|step| std::iter::repeat_n(step, step.1));
        let (name, _, step) = deck.nth(self.random.usize(..deck.clone().count())).unwrap();
        let node = NodeId(self.random.i32(1..=NODES));
        self.trace.push(format!("{name} {node}"));
        step(self, node);
    }

    fn heal(&mut self) {
        self.trace.push("heal".into());
        self.image = restored(&self.image);
        for node in 1..=NODES {
            self.start(NodeId(node));
            self.settle();
            self.hear(NodeId(node));
            self.round(|draft| draft.set_impairment(NodeId(node), Impairment::default()));
        }
        self.settle();
        // A change of leader or of replicas can make a follower copy again.
        for _ in 0..3 {
            (1..=NODES).for_each(|node| self.catch_up(NodeId(node)));
        }
        let partition = self.partition();
        assert!(partition.leader.is_some());
        assert_eq!(partition.isr.len(), partition.replicas.len());
        assert!(partition.target_replicas.is_empty() && partition.doubts.is_empty());
    }
}

/// `SEED_OFFSET` chooses the first seed.
fn try_seeds(round_records: fn(u64) -> usize, situations: usize) {
    let first = std::env::var("SEED_OFFSET").map_or(0u64, |text| text.parse().unwrap());
    let mut met = BTreeMap::<_, usize>::new();
    for seed in (0..SEEDS).map(|it| first.wrapping_add(it)) {
        let mut model = Model::new(seed, round_records(seed));
        (0..STEPS).for_each(|_| model.step());
        model.heal();
        for (situation, count) in &model.met {
            *met.entry(*situation).or_default() += count;
        }
    }
    assert!(
        met.len() == situations && met.values().all(|&count| count >= 20),
        "{met:?}"
    );
}

#[test]
fn no_election_loses_a_committed_record_and_a_healed_partition_becomes_whole() {
    try_seeds(|_| ROUND_RECORDS, 7);
}

#[test]
fn nor_does_one_whose_changes_take_many_rounds_and_controllers() {
    try_seeds(|seed| 1 + seed as usize % 3, 9);
}
