//! Keeps the shard's replicas in step with the image.

use std::rc::Rc;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::replica::Replica;
use super::watch::Watch;
use super::{Log, Shard, Store};
use crate::controller::Update;
use ringlane_metadata::{Partition, Topic};
use ringlane_protocol::TopicIdPartition;

impl Shard {
    /// Matches the recovered logs with the image. A crash may have come between a change to the
    /// image and the change to the store that follows from it.
    pub(super) fn adopt_logs(self: &Rc<Self>, store: &Store) {
        let mut logs: FxHashMap<_, _> = store
            .logs()
            .into_iter()
            .map(|log| ((log.key(), log.slot()), log))
            .collect();
        let recovered = &mut |key, slot| {
            logs.remove(&(key, slot))
                .unwrap_or_else(|| store.create(key, slot))
        };
        for topic in self.image().topics() {
            for partition in &topic.partitions {
                self.host(store, topic, partition, recovered, &mut Vec::new());
            }
        }
        logs.values().for_each(|log| self.delete_log(store, log));
        self.update_coordinators(false);
    }

    pub(super) fn take_image(self: &Rc<Self>, Update { image, topics }: Update) {
        // Those that were sent while the shard was starting.
        if image.index < self.image.borrow().index {
            return;
        }
        let before = self.image.replace(image.clone());
        self.image_changed.notify();
        let Some(store) = self.store.as_ref().filter(|_| !self.is_stopping.get()) else {
            return;
        };
        let (mut woken, mut any_deleted) = (Vec::new(), false);
        for &topic_id in topics.iter() {
            match (before.topic_by_id(topic_id), image.topic_by_id(topic_id)) {
                (_, Some(topic)) => {
                    for partition in &topic.partitions {
                        self.host(
                            store,
                            topic,
                            partition,
                            &mut |key, slot| store.create(key, slot),
                            &mut woken,
                        );
                    }
                }
                (Some(deleted), None) => {
                    any_deleted = true;
                    deleted.partitions.iter().for_each(|partition| {
                        self.drop_replica(store, partition.key(), &mut woken)
                    });
                }
                (None, None) => {}
            }
        }
        if any_deleted {
            self.traffic.borrow_mut().forget_deleted_topics(&image);
        }
        if !topics.is_empty() {
            self.retry_parked(&mut woken);
            self.update_coordinators(any_deleted);
            self.replication.progressed.notify();
        } else if !image.acls.is_copy_of(&before.acls) {
            self.update_coordinators(false);
        }
        self.report_to(woken);
    }

    /// Makes, updates or drops this shard's replica of the partition.
    pub(super) fn host(
        self: &Rc<Self>,
        store: &Store,
        topic: &Topic,
        partition: &Arc<Partition>,
        log_for: &mut dyn FnMut(TopicIdPartition, u32) -> Rc<Log>,
        woken: &mut Vec<Rc<Watch>>,
    ) {
        let (key, slot) = (partition.key(), self.node.slot_in(self.index, partition));
        let hosted = self.replicas.borrow().get(&key).cloned();
        let replica = match hosted {
            Some(replica) if Some(replica.log.slot()) == slot => {
                let same_settings = Arc::ptr_eq(
                    &replica.settings.replace(topic.settings.clone()),
                    &topic.settings,
                );
                if Arc::ptr_eq(&replica.partition.replace(partition.clone()), partition)
                    && same_settings
                {
                    return;
                }
                replica
            }
            _ => {
                self.drop_replica(store, key, woken);
                let Some(slot) = slot else { return };
                let replica = Rc::new(Replica::new(
                    log_for(key, slot),
                    topic.settings.clone(),
                    partition.clone(),
                ));
                self.replicas.borrow_mut().insert(key, replica.clone());
                self.count_producers(&replica);
                replica
            }
        };
        replica.log.set_replicated(partition.replicas.len() > 1);
        self.assume_role(&replica, woken);
        replica.alert_watchers(woken);
    }

    pub(super) fn drop_replica(
        &self,
        store: &Store,
        key: TopicIdPartition,
        woken: &mut Vec<Rc<Watch>>,
    ) {
        let removed = self.replicas.borrow_mut().remove(&key);
        if let Some(replica) = removed {
            replica.remove(woken);
            self.count_producers(&replica);
            self.delete_log(store, &replica.log);
        }
    }

    fn delete_log(&self, store: &Store, log: &Rc<Log>) {
        let reason = match self.image().topic_by_id(log.key().topic_id) {
            Some(_) => "the replica has been moved off this node",
            None => "the topic has been deleted",
        };
        self.log_deletion(log.key(), log.start_offset()..log.end_offset(), reason);
        store.delete(log);
    }
}
