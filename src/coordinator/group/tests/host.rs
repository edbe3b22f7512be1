//! A host with a fake clock and a log in memory, in which every write commits at once.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use bytes::Bytes;
use ringlane_common::config::{BrokerSettings, GroupSettings, Layers, Overrides};
use ringlane_metadata::ClockCheck;
use ringlane_protocol as protocol;
use ringlane_protocol::{ErrorCode, decode_response, encode_response};
use uuid::Uuid;

use crate::{
    Call, CallId, Context, Effects, GroupCoordinator, MetadataView, Reply, Request, StoredRecord,
    TopicInfo,
};

/// A request of the group coordinator's.
pub trait Api: protocol::Request<Response: TryFrom<Reply, Error = Reply>> + Into<Request> {}
impl<R: protocol::Request<Response: TryFrom<Reply, Error = Reply>> + Into<Request>> Api for R {}

/// All that a coordinator is told.
pub struct World {
    pub topics: BTreeMap<String, (Uuid, i32)>,
    names: BTreeMap<Uuid, String>,
    pub settings: BrokerSettings,
    pub group_settings: GroupSettings,
    pub memory_bytes: usize,
    started: Instant,
    pub elapsed_ms: u64,
    pub clock: ClockCheck,
    pub is_short: std::cell::Cell<bool>,
}

impl World {
    pub fn context(&self, held_bytes: usize) -> Context<'_> {
        Context {
            now: self.started + Duration::from_millis(self.elapsed_ms),
            wall_ms: ringlane_protocol::Timestamp(1_800_000_000_000 + self.elapsed_ms as i64),
            clock: self.clock,
            settings: &self.settings,
            metadata: self,
            spare_bytes: self.memory_bytes.saturating_sub(held_bytes),
            reply_bytes: self.memory_bytes / 4,
            is_short: &self.is_short,
        }
    }

    pub fn id(&self, topic: &str) -> Uuid {
        self.topics[topic].0
    }

    /// Knows deleted topics too.
    pub fn name(&self, id: Uuid) -> &str {
        &self.names[&id]
    }
}

impl MetadataView for World {
    fn topic_by_name(&self, name: &str) -> Option<TopicInfo<'_>> {
        let (name, &(id, partitions)) = self.topics.get_key_value(name)?;
        Some(TopicInfo {
            name,
            id,
            partitions,
        })
    }

    fn topic_by_id(&self, id: Uuid) -> Option<TopicInfo<'_>> {
        self.topic_by_name(self.names.get(&id)?)
            .filter(|topic| topic.id == id)
    }

    fn topics(&self) -> Box<dyn Iterator<Item = TopicInfo<'_>> + '_> {
        Box::new(
            self.topics
                .keys()
                .filter_map(|name| self.topic_by_name(name)),
        )
    }

    fn may_describe(&self, _: &ringlane_common::security::Principal, _: &str) -> bool {
        true
    }

    fn group_settings(&self, _: &str) -> GroupSettings {
        self.group_settings.clone()
    }
}

pub struct Host {
    pub world: World,
    pub coordinator: GroupCoordinator,
    pub log: Vec<StoredRecord>,
    /// The version of each call that has yet to be answered.
    pub waiting: BTreeMap<CallId, i16>,
    answers: BTreeMap<CallId, (i16, Reply)>,
    /// Counts tickets and loads alike.
    serial: u64,
}

impl Host {
    /// Has Kafka's default settings, except that the assignor runs without delay.
    pub fn new(topics: &[(&str, i32)]) -> Self {
        let layers = Layers::default();
        let mut world = World {
            topics: BTreeMap::new(),
            names: BTreeMap::new(),
            is_short: Default::default(),
            settings: layers.broker(),
            group_settings: layers.group(&Overrides::new()),
            memory_bytes: usize::MAX,
            started: Instant::now(),
            elapsed_ms: 0,
            clock: ClockCheck::Passed,
        };
        world.group_settings.consumer_assignment_interval_ms = 0;
        let mut host = Self {
            world,
            coordinator: GroupCoordinator::new(0),
            log: Vec::new(),
            waiting: BTreeMap::new(),
            answers: BTreeMap::new(),
            serial: 0,
        };
        host.coordinator.loaded(&host.world.context(0));
        for (name, partitions) in topics {
            host.set_topic(name, *partitions);
        }
        host
    }

    /// Creates or grows a topic.
    pub fn set_topic(&mut self, name: &str, partitions: i32) {
        let fresh = Uuid::from_u128(self.world.names.len() as u128 + 1);
        let topic = self.world.topics.entry(name.into()).or_insert((fresh, 0));
        topic.1 = partitions;
        self.world.names.insert(topic.0, name.into());
        self.coordinator.topics_changed();
    }

    pub fn delete_topic(&mut self, name: &str) {
        self.world.topics.remove(name);
        self.coordinator.topics_deleted(&self.world.context(0));
    }

    pub fn send_at(&mut self, version: i16, request: impl Into<Request>) -> CallId {
        self.serial += 1;
        self.waiting.insert(self.serial, version);
        let context = self.world.context(self.coordinator.held_bytes());
        let effects = self
            .coordinator
            .handle(self.serial, call(version, request), &context);
        self.carry_out(effects);
        self.serial
    }

    /// Uses the newest version that names topics.
    pub fn send<R: Api>(&mut self, request: R) -> CallId {
        self.send_at((*R::VERSIONS.end()).min(9), request)
    }

    /// The answer, if it has come, as a client would decode it.
    pub fn take<R: Api>(&mut self, call_id: CallId) -> Option<R::Response> {
        let (version, reply) = self.answers.remove(&call_id)?;
        let frame = encode_response::<R>(0, version, &reply.try_into().unwrap());
        let (body, mut budget) = (Bytes::from(frame.to_vec()).slice(4..), usize::MAX);
        Some(decode_response::<R>(&body, version, &mut budget).unwrap().1)
    }

    #[track_caller]
    pub fn ask<R: Api>(&mut self, request: R) -> R::Response {
        let call_id = self.send(request);
        self.take::<R>(call_id).expect("an answer at once")
    }

    #[track_caller]
    pub fn ask_at<R: Api>(&mut self, version: i16, request: R) -> R::Response {
        let call_id = self.send_at(version, request);
        self.take::<R>(call_id).expect("an answer at once")
    }

    /// Moves the clock, stopping at each deadline on the way.
    pub fn advance(&mut self, ms: u64) {
        let end_ms = self.world.elapsed_ms + ms;
        for _ in 0..1_000_000 {
            let deadline = self.coordinator.next_deadline().unwrap();
            let due_ms = (deadline - self.world.started).as_millis() as u64;
            if due_ms > end_ms {
                self.world.elapsed_ms = end_ms;
                return;
            }
            self.world.elapsed_ms = self.world.elapsed_ms.max(due_ms);
            self.tick();
        }
        panic!("the coordinator's deadlines never pass");
    }

    pub fn tick(&mut self) {
        let context = self.world.context(self.coordinator.held_bytes());
        let effects = self.coordinator.tick(&context);
        self.carry_out(effects);
    }

    fn carry_out(&mut self, effects: Effects<Reply>) {
        self.log.extend(effects.records);
        for (call_id, reply) in effects.replies {
            let version = self.waiting.remove(&call_id).expect("one answer to a call");
            self.answers.insert(call_id, (version, reply));
        }
    }

    /// Drops those of the superseded records that `drops` picks.
    pub fn compact(&mut self, mut drops: impl FnMut() -> bool) {
        let mut later = BTreeSet::new();
        self.log.reverse();
        self.log
            .retain(|record| later.insert(record.key.clone()) || !drops());
        self.log.reverse();
    }

    /// Keeps the last record of each key, unless it is a tombstone.
    pub fn compact_fully(&mut self) {
        self.compact(|| true);
        self.log.retain(|record| record.value.is_some());
    }

    /// Checks that the log gives the same durable state, and carries on from the log.
    /// Calls that were waiting get NOT_COORDINATOR.
    pub fn restart(&mut self) {
        self.serial += 1;
        let mut replayed = GroupCoordinator::new(self.serial);
        for record in &self.log {
            replayed
                .replay(&record.key, record.value.as_deref())
                .unwrap();
        }
        assert_eq!(durable(&replayed), durable(&self.coordinator));
        let context = self.world.context(0);
        replayed.loaded(&context);
        let earlier = std::mem::replace(&mut self.coordinator, replayed);
        let replies = earlier.unload(ErrorCode::NOT_COORDINATOR, &context);
        self.carry_out(Effects {
            records: Vec::new(),
            replies,
        });
        assert!(self.waiting.is_empty(), "calls were left unanswered");
    }
}

pub fn call(version: i16, request: impl Into<Request>) -> Call {
    Call {
        version,
        client_id: "client".into(),
        client_host: Ipv4Addr::LOCALHOST.into(),
        principal: None,
        request: request.into(),
    }
}

fn durable(coordinator: &GroupCoordinator) -> Vec<String> {
    let groups = coordinator.groups.iter();
    groups
        .map(|(id, group)| format!("{id}: {:?}", group.durable()))
        .collect()
}
