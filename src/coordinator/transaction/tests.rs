//! The coordinator with a fake clock, and a log in memory in which every write commits at once.

use std::collections::BTreeSet;

use ringlane_common::config::{BrokerSettings, GroupSettings, Layers, Overrides};
use ringlane_protocol::batch::Serial;
use ringlane_protocol::{ProducerId, Timestamp};
use uuid::Uuid;

use super::*;
use crate::{MetadataView, StoredRecord, TopicInfo};

const TIMEOUT_MS: i32 = 60_000;
const TOPIC: TopicInfo = TopicInfo {
    name: "t",
    id: Uuid::max(),
    partitions: 4,
};

impl MetadataView for TopicInfo<'_> {
    fn topic_by_name(&self, name: &str) -> Option<TopicInfo<'_>> {
        Some(*self).filter(|it| it.name == name)
    }

    fn topic_by_id(&self, id: Uuid) -> Option<TopicInfo<'_>> {
        Some(*self).filter(|it| it.id == id)
    }

    fn topics(&self) -> Box<dyn Iterator<Item = TopicInfo<'_>> + '_> {
        Box::new(std::iter::once(*self))
    }

    fn may_describe(&self, _: &ringlane_common::security::Principal, _: &str) -> bool {
        true
    }

    fn group_settings(&self, _: &str) -> GroupSettings {
        Layers::default().group(&Overrides::new())
    }
}

struct Host {
    coordinator: TransactionCoordinator,
    settings: BrokerSettings,
    memory_bytes: usize,
    started: Instant,
    elapsed_ms: u64,
    log: Vec<StoredRecord>,
    host_tasks: Vec<Decision>,
    replies: BTreeMap<CallId, Reply>,
    calls: u64,
}

impl Host {
    fn new() -> Self {
        let mut host = Self {
            coordinator: TransactionCoordinator::default(),
            settings: Layers::default().broker(),
            memory_bytes: 1 << 30,
            started: Instant::now(),
            elapsed_ms: 0,
            log: Vec::new(),
            host_tasks: Vec::new(),
            replies: BTreeMap::new(),
            calls: 0,
        };
        host.reload();
        host
    }

    fn drive(
        &mut self,
        step: impl FnOnce(&mut TransactionCoordinator, &Context) -> Effects<Reply>,
    ) {
        let context = Context {
            now: self.started + Duration::from_millis(self.elapsed_ms),
            wall_ms: Timestamp(1_800_000_000_000 + self.elapsed_ms as i64),
            clock: ringlane_metadata::ClockCheck::Passed,
            settings: &self.settings,
            metadata: &TOPIC,
            spare_bytes: self
                .memory_bytes
                .saturating_sub(self.coordinator.held_bytes()),
            reply_bytes: usize::MAX,
            is_short: &Default::default(),
        };
        let effects = step(&mut self.coordinator, &context);
        self.log.extend(effects.records);
        for (call_id, reply) in effects.replies {
            match reply {
                Ok(Answer::Decided(decision)) => self.host_tasks.push(decision),
                reply => assert_eq!(self.replies.insert(call_id, reply), None),
            }
        }
    }

    fn reload(&mut self) {
        self.coordinator = TransactionCoordinator::default();
        self.host_tasks.clear();
        for record in &self.log {
            self.coordinator
                .replay(&record.key, record.value.as_deref())
                .unwrap();
        }
        self.drive(|coordinator, context| {
            coordinator.loaded(context);
            coordinator.tick(context)
        });
    }

    fn wait(&mut self, ms: u64) {
        self.elapsed_ms += ms;
        self.drive(TransactionCoordinator::tick);
    }

    /// `None` if the call is delayed.
    fn call(&mut self, id: &str, action: Action) -> Option<Reply> {
        self.calls += 1;
        let call_id = self.calls;
        self.drive(|it, context| it.handle(call_id, Call::For(id.into(), action), context));
        self.replies.remove(&call_id)
    }

    fn identity(&mut self, id: &str, action: Action) -> Result<ProducerIdAndEpoch, ErrorCode> {
        self.call(id, action).unwrap().map(|answer| match answer {
            Answer::Producer(producer) => producer,
            other => panic!("{other:?}"),
        })
    }

    fn init(
        &mut self,
        id: &str,
        current: Option<ProducerIdAndEpoch>,
    ) -> Result<ProducerIdAndEpoch, ErrorCode> {
        let spare_id = ProducerId(self.calls as i64);
        self.identity(
            id,
            Action::InitProducerId {
                timeout_ms: TIMEOUT_MS,
                current,
                spare_id,
            },
        )
    }

    fn end(
        &mut self,
        producer: ProducerIdAndEpoch,
        commits: bool,
        bumps_epoch: bool,
    ) -> Result<ProducerIdAndEpoch, ErrorCode> {
        let spare_id = Some(ProducerId(self.calls as i64));
        self.identity(
            "a",
            Action::EndTxn {
                producer,
                commits,
                bumps_epoch,
                spare_id,
            },
        )
    }

    fn add_partitions(
        &mut self,
        producer: ProducerIdAndEpoch,
        partition: i32,
    ) -> Option<Result<(), ErrorCode>> {
        Some(self.call("a", adding(producer, partition))?.map(drop))
    }

    fn write_markers(&mut self) -> Vec<Marker> {
        let host_tasks = mem::take(&mut self.host_tasks);
        for it in &host_tasks {
            self.call(
                &it.transactional_id,
                Action::MarkersWritten(it.marker.serial),
            );
        }
        host_tasks.into_iter().map(|it| it.marker).collect()
    }
}

fn adding(producer: ProducerIdAndEpoch, partition: i32) -> Action {
    let partitions = [(TOPIC.name.into(), [partition].into())].into();
    Action::AddPartitions {
        producer,
        partitions,
        verify_only: false,
    }
}

#[test]
fn the_next_transaction_waits_for_the_markers_but_not_for_ever() {
    let mut host = Host::new();
    let first = host.init("a", None).unwrap();
    host.add_partitions(first, 0).unwrap().unwrap();
    let second = host.end(first, true, true).unwrap();
    assert_eq!(host.add_partitions(second, 1), None);
    host.wait(1000);
    assert_eq!(
        host.replies.pop_first().unwrap().1,
        Err(ErrorCode::CONCURRENT_TRANSACTIONS)
    );
    assert_eq!(host.add_partitions(second, 1), None);
    host.write_markers();
    let added = Answer::PartitionsAdded {
        serial: Serial(1),
        missing: Partitions::new(),
    };
    assert_eq!(host.replies.pop_first().unwrap().1, Ok(added));
}

#[test]
fn an_open_transaction_outlasts_reloads_until_its_timeout() {
    let mut host = Host::new();
    let producer = host.init("a", None).unwrap();
    host.add_partitions(producer, 0).unwrap().unwrap();
    host.wait(TIMEOUT_MS as u64 - 1);
    host.reload();
    assert_eq!(host.host_tasks, []);
    host.wait(1);
    let marker = host.write_markers()[0];
    assert_eq!(
        (marker.commits, marker.producer_epoch),
        (false, producer.epoch.0 + 1)
    );
    assert_eq!(
        host.end(producer, true, false),
        Err(ErrorCode::PRODUCER_FENCED)
    );
    assert_eq!(
        host.end(producer, true, true),
        Err(ErrorCode::INVALID_TXN_STATE)
    );
    // The same producer may go on, in either protocol.
    assert_eq!(
        host.end(producer, false, true).unwrap().epoch,
        producer.epoch.next()
    );
    assert_eq!(
        host.init("a", Some(producer)).unwrap().epoch,
        producer.epoch.next()
    );
}

#[test]
fn a_producer_that_runs_out_of_epochs_gets_a_new_id_however_it_does() {
    for way in ["commit", "timeout", "init"] {
        let mut host = Host::new();
        let mut last = TransactionMetadata::new(ProducerId(77), TIMEOUT_MS);
        last.producer.epoch = ProducerIdAndEpoch::LAST_EPOCH;
        host.log.push(record::encode("a", Some(&last)));
        host.reload();
        let old = last.producer;
        if way != "init" {
            host.add_partitions(old, 0).unwrap().unwrap();
        }
        match way {
            "commit" => drop(host.end(old, true, true).unwrap()),
            "timeout" => host.wait(TIMEOUT_MS as u64),
            _ => {}
        }
        host.reload();
        for marker in host.write_markers() {
            assert_eq!((marker.producer_id, marker.producer_epoch), (77, i16::MAX));
        }
        let mut ask = || match way {
            "init" => host.init("a", Some(old)).unwrap(),
            _ => host.end(old, way == "commit", true).unwrap(),
        };
        let (new, again) = (ask(), ask());
        assert!(new.id.0 != 77 && new.epoch.0 == 0 && again == new, "{way}");
        assert_eq!(
            host.add_partitions(old, 0),
            Some(Err(ErrorCode::PRODUCER_FENCED))
        );
        assert_eq!(host.add_partitions(new, 0), Some(Ok(())));
    }
}

#[test]
fn idle_ids_expire_and_open_ones_do_not() {
    let mut host = Host::new();
    host.settings.transactional_id_expiration_ms = 1000;
    host.settings
        .transaction_remove_expired_transaction_cleanup_interval_ms = 2000;
    host.reload();
    let open = host.init("a", None).unwrap();
    host.add_partitions(open, 0).unwrap().unwrap();
    host.init("idle", None).unwrap();
    host.wait(2000);
    host.reload();
    assert_eq!(
        host.call("idle", Action::Describe),
        Some(Err(ErrorCode::TRANSACTIONAL_ID_NOT_FOUND))
    );
    assert_eq!(host.end(open, true, false), Ok(open));
}

#[test]
fn a_flood_of_ids_stays_within_memory_and_none_is_forgotten() {
    let mut host = Host::new();
    host.memory_bytes = 2 << 20;
    let mut producer = host.init("a", None).unwrap();
    for _ in 0..2 {
        host.add_partitions(producer, 0).unwrap().unwrap();
        producer = host.end(producer, true, true).unwrap();
        host.write_markers();
    }
    let idle = host.init("idle", None).unwrap();
    for number in 0..30_000 {
        let refusal = host.init(&format!("brief {number}"), None).err();
        assert!(refusal.is_none_or(|code| number > 3000 && code.is_retriable()));
        host.wait(1);
        assert!(host.coordinator.held_bytes() <= host.memory_bytes);
    }
    assert_eq!(host.add_partitions(producer, 0), Some(Ok(())));
    assert_eq!(host.init("idle", Some(idle)).unwrap().id, idle.id);
}

#[test]
fn whatever_the_calls_and_crashes_a_transaction_has_one_outcome() {
    let mut prepared = 0;
    for seed in 0..300 {
        let (mut random, mut host) = (fastrand::Rng::with_seed(seed), Host::new());
        let mut identities = vec![host.init("a", None).unwrap()];
        let mut decisions = BTreeMap::<i32, Decision>::new();
        let mut added = BTreeMap::<i32, BTreeSet<i32>>::new();
        for _ in 0..200 {
            let recent = identities.len().saturating_sub(3);
            let (producer, partition) = (
                identities[random.usize(recent..identities.len())],
                random.i32(0..5),
            );
            let (commits, bumps_epoch, spare_id) =
                (random.bool(), random.bool(), ProducerId(host.calls as i64));
            let action = match random.u8(..12) {
                0 => Action::InitProducerId {
                    timeout_ms: TIMEOUT_MS,
                    current: random.bool().then_some(producer),
                    spare_id,
                },
                1..=4 => adding(producer, partition),
                5..=7 => Action::EndTxn {
                    producer,
                    commits,
                    bumps_epoch,
                    spare_id: None,
                },
                other => {
                    match other {
                        8 => host.reload(),
                        9 => host.wait(random.u64(..40_000)),
                        _ => drop(host.write_markers()),
                    }
                    continue;
                }
            };
            let (before, stored) = (host.coordinator.table.get("a").cloned(), host.log.len());
            match (host.call("a", action.clone()), action) {
                (Some(Ok(Answer::PartitionsAdded { serial, .. })), _) => {
                    assert!(!decisions.contains_key(&serial.0), "seed {seed}");
                    added.entry(serial.0).or_default().insert(partition);
                }
                (Some(Ok(Answer::Producer(given))), action) => {
                    identities.push(given);
                    if let Action::EndTxn { commits: true, .. } = action {
                        let state = host.coordinator.table.get("a").unwrap().state;
                        assert!(matches!(
                            state,
                            TransactionState::PrepareCommit | TransactionState::CompleteCommit
                        ));
                    }
                }
                (Some(Err(ErrorCode::CONCURRENT_TRANSACTIONS)), Action::InitProducerId { .. }) => {}
                _ => assert_eq!(
                    (host.coordinator.table.get("a"), host.log.len()),
                    (before.as_ref(), stored)
                ),
            }
            for decision in &host.host_tasks {
                let serial = decision.marker.serial.0;
                assert_eq!(
                    decisions.entry(serial).or_insert(decision.clone()),
                    decision,
                    "seed {seed}"
                );
                assert!(
                    added
                        .remove(&serial)
                        .unwrap_or_default()
                        .is_subset(&decision.partitions[TOPIC.name])
                );
            }
        }
        prepared += decisions.len();
    }
    assert!(prepared > 1000, "only {prepared} were decided");
}
