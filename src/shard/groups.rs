//! Hosts a group coordinator on each partition of the groups' topic that this shard leads.
//!
//! A coordinator's records go into its partition, and its replies wait until they are committed.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Instant;

use slab::Slab;
use uuid::Uuid;

use super::replica::Replica;
use super::{Shard, Store};
use crate::cluster::{GROUPS_TOPIC, Image, Topic};
use crate::config::GroupSettings;
use crate::coordinator::{
    Call, Catalog, Context, Effects, GroupCoordinator, Reply, Request, TopicInfo,
};
use crate::protocol::ErrorCode;
use crate::protocol::batch::{Batch, BatchBuilder, Compression, Producer};
use crate::runtime::{ReplyTo, Signal, breathe, now, reply_channel, spawn, timeout_at, wall_ms};
use crate::storage::LogKey;

pub(super) struct GroupHost {
    replica: Rc<Replica>,
    store: Rc<Store>,
    leader_epoch: i32,
    /// Or the error that calls get instead.
    coordinator: RefCell<Result<GroupCoordinator, ErrorCode>>,
    held_bytes: Cell<usize>,
    tickets: RefCell<Slab<ReplyTo<Reply>>>,
    /// When the host's task will next tick, unless `hurried` is notified.
    alarm: Cell<Option<Instant>>,
    hurried: Signal,
}

fn info(topic: &Topic) -> TopicInfo<'_> {
    TopicInfo {
        name: &topic.name,
        id: topic.id,
        partitions: topic.partitions.len() as i32,
    }
}

impl Catalog for Image {
    fn topic_by_name(&self, name: &str) -> Option<TopicInfo<'_>> {
        self.topic(name).map(|topic| info(topic))
    }

    fn topic_by_id(&self, id: Uuid) -> Option<TopicInfo<'_>> {
        self.topic_by_id(id).map(|topic| info(topic))
    }

    fn topics(&self) -> Box<dyn Iterator<Item = TopicInfo<'_>> + '_> {
        Box::new(self.topics().map(|topic| info(topic)))
    }

    fn group_settings(&self, group_id: &str) -> GroupSettings {
        self.group_settings(group_id)
    }
}

impl GroupHost {
    fn is_loading(&self) -> bool {
        matches!(
            *self.coordinator.borrow(),
            Err(ErrorCode::COORDINATOR_LOAD_IN_PROGRESS)
        )
    }

    /// `None` once the coordinator is gone.
    fn deadline(&self) -> Option<Option<Instant>> {
        self.coordinator
            .borrow()
            .as_ref()
            .ok()
            .map(GroupCoordinator::next_deadline)
    }

    async fn replay(&self) -> Result<GroupCoordinator, String> {
        let (committed, outcome) = reply_channel();
        self.replica.when_committed(|result| committed.send(result));
        outcome
            .await
            .and_then(Result::ok)
            .ok_or("the partition was lost while loading")?;

        let mut coordinator = GroupCoordinator::new(fastrand::u64(..));
        let mut replay = |batch: &Batch| -> Result<(), Box<dyn std::error::Error>> {
            let mut records = batch.records()?;
            while let Some(record) = records.next_record()? {
                coordinator.replay(record.key.unwrap_or_default(), record.value)?;
            }
            Ok(())
        };
        let log = &self.replica.log;
        let visit = |batch: &Batch, _| {
            replay(batch)
                .err()
                .map(|error| format!("at offset {}: {error}", batch.header.base_offset))
        };
        let problem = self
            .store
            .scan(log, 0, log.end_offset(), visit)
            .await
            .map_err(|error| error.to_string())?;
        problem.map_or(Ok(coordinator), Err)
    }

    fn carry_out(&self, Effects { records, replies }: Effects<Reply>) {
        if !records.is_empty() {
            let (mut builder, now_ms) = (BatchBuilder::new(Compression::None), wall_ms());
            records.iter().for_each(|record| {
                builder.push(now_ms, Some(&record.key), record.value.as_deref(), &[])
            });
            let mut batch = Batch::parse(&builder.finish(Producer::NONE))
                .expect("the builder makes whole batches");
            self.replica.append(&self.store, &mut batch, now_ms);
        }
        if !replies.is_empty() {
            let redeem =
                |(ticket, reply)| (self.tickets.borrow_mut().remove(ticket as usize), reply);
            let held: Vec<(ReplyTo<Reply>, Reply)> = replies.into_iter().map(redeem).collect();
            self.replica.when_committed(|committed| {
                for (asker, mut reply) in held {
                    if committed.is_err() {
                        reply.fail(ErrorCode::NOT_COORDINATOR);
                    }
                    asker.send(reply);
                }
            });
        }
    }
}

impl Shard {
    pub(super) fn call_coordinator(&self, partition: i32, call: Call, asker: ReplyTo<Reply>) {
        let host = self.group_hosts.borrow().get(&partition).cloned();
        let host = host.ok_or(if self.store.is_some() {
            ErrorCode::NOT_COORDINATOR
        } else {
            ErrorCode::COORDINATOR_NOT_AVAILABLE
        });
        let ready = host.and_then(|host| {
            host.coordinator.borrow().as_ref().map_err(|code| *code)?;
            let writes = !matches!(
                call.request,
                Request::OffsetFetch(_)
                    | Request::ListGroups(_)
                    | Request::DescribeGroups(_)
                    | Request::ConsumerGroupDescribe(_)
                    | Request::Heartbeat(_)
            );
            let is_stuck = host.replica.check_online().is_err()
                || (writes && host.store.spare_bytes_with_reserve() < 0);
            if is_stuck {
                Err(ErrorCode::COORDINATOR_NOT_AVAILABLE)
            } else {
                Ok(host)
            }
        });
        match ready {
            Ok(host) => {
                let ticket = host.tickets.borrow_mut().insert(asker) as u64;
                self.drive(&host, |coordinator, context| {
                    coordinator.handle(ticket, call, context)
                });
            }
            Err(code) => asker.send(call.refuse(code)),
        }
    }

    fn with_context<T>(&self, work: impl FnOnce(&Context) -> T) -> T {
        let image = self.image();
        let spare_bytes = self
            .node
            .memory
            .groups()
            .saturating_sub(self.group_bytes.get());
        work(&Context {
            now: now(),
            wall_ms: wall_ms(),
            settings: &image.settings,
            catalog: &*image,
            spare_bytes,
        })
    }

    /// Does nothing unless the coordinator is loaded.
    fn drive(
        &self,
        host: &GroupHost,
        step: impl FnOnce(&mut GroupCoordinator, &Context) -> Effects<Reply>,
    ) {
        let Ok(coordinator) = &mut *host.coordinator.borrow_mut() else {
            return;
        };
        host.carry_out(self.with_context(|context| step(coordinator, context)));
        self.weigh(host, coordinator.held_bytes());
        if coordinator
            .next_deadline()
            .is_some_and(|deadline| host.alarm.get().is_none_or(|alarm| deadline < alarm))
        {
            host.hurried.notify();
        }
    }

    fn weigh(&self, host: &GroupHost, bytes: usize) {
        self.group_bytes
            .update(|total| total + bytes - host.held_bytes.replace(bytes));
    }

    /// Call after the topics of the image have changed, and the replicas have followed.
    pub(super) fn update_coordinators(self: &Rc<Self>, topics_were_deleted: bool) {
        let hosts: Vec<_> = self
            .group_hosts
            .borrow()
            .iter()
            .map(|(&partition, host)| (partition, host.clone()))
            .collect();
        for (partition, host) in hosts {
            if host.replica.check_online().is_err()
                || host.replica.leader_epoch() != host.leader_epoch
            {
                self.unload(partition);
            }
            self.drive(&host, |coordinator, context| {
                if topics_were_deleted {
                    coordinator.topics_deleted(context)
                } else {
                    coordinator.topics_changed()
                }
                Effects::default()
            });
        }
        let image = self.image();
        let Some((topic, store)) = image.topic(GROUPS_TOPIC).zip(self.store.as_ref()) else {
            return;
        };
        for partition in 0..topic.partitions.len() as i32 {
            let Some(replica) = self
                .replicas
                .borrow()
                .get(&LogKey {
                    topic_id: topic.id,
                    partition,
                })
                .cloned()
            else {
                continue;
            };
            if !self.group_hosts.borrow().contains_key(&partition) {
                let host = Rc::new(GroupHost {
                    leader_epoch: replica.leader_epoch(),
                    replica,
                    store: store.clone(),
                    coordinator: RefCell::new(Err(ErrorCode::COORDINATOR_LOAD_IN_PROGRESS)),
                    held_bytes: Cell::new(0),
                    tickets: RefCell::default(),
                    alarm: Cell::new(None),
                    hurried: Signal::default(),
                });
                self.group_hosts
                    .borrow_mut()
                    .insert(partition, host.clone());
                spawn(self.clone().run_coordinator(partition, host));
            }
        }
    }

    async fn run_coordinator(self: Rc<Self>, partition: i32, host: Rc<GroupHost>) {
        let replayed = host.replay().await;
        if !host.is_loading() {
            return;
        }
        *host.coordinator.borrow_mut() = replayed.map_err(|problem| {
            tracing::error!(
                partition,
                problem,
                "cannot load a partition of {GROUPS_TOPIC}; its groups are unavailable"
            );
            ErrorCode::COORDINATOR_NOT_AVAILABLE
        });
        self.drive(&host, |coordinator, context| {
            coordinator.loaded(context);
            Effects::default()
        });
        while let Some(alarm) = host.deadline() {
            host.alarm.set(alarm);
            let hurried = host.hurried.until(|| host.deadline() != Some(alarm));
            match alarm {
                Some(alarm) => drop(timeout_at(alarm, hurried).await),
                None => hurried.await,
            }
            self.drive(&host, GroupCoordinator::tick);
            breathe().await;
        }
    }

    fn unload(&self, partition: i32) {
        let Some(host) = self.group_hosts.borrow_mut().remove(&partition) else {
            return;
        };
        if let Ok(coordinator) = host.coordinator.replace(Err(ErrorCode::NOT_COORDINATOR)) {
            for (ticket, reply) in
                self.with_context(|context| coordinator.unload(ErrorCode::NOT_COORDINATOR, context))
            {
                host.tickets
                    .borrow_mut()
                    .remove(ticket as usize)
                    .send(reply);
            }
        }
        self.weigh(&host, 0);
        host.hurried.notify();
    }

    pub(super) fn stop_coordinators(&self) {
        let partitions: Vec<i32> = self.group_hosts.borrow().keys().copied().collect();
        partitions
            .into_iter()
            .for_each(|partition| self.unload(partition));
    }

    pub(super) fn group_count(&self) -> usize {
        self.group_hosts
            .borrow()
            .values()
            .map(|host| {
                host.coordinator
                    .borrow()
                    .as_ref()
                    .map_or(0, GroupCoordinator::group_count)
            })
            .sum()
    }
}
