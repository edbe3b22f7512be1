//! Keeps the shard's replicas in step with the image.

use std::rc::Rc;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::replica::Replica;
use super::watch::Watch;
use super::{Log, Shard, Store};
use crate::cluster::{Partition, Topic, Update};
use crate::storage::LogKey;

impl Shard {
    /// Matches the recovered logs with the image. A crash may have come between a change to the
    /// image and the change to the store that follows from it.
    pub(super) fn adopt_logs(self: &Rc<Self>, store: &Store) {
        let mut logs = FxHashMap::default();
        for log in store.logs() {
            self.producer_count
                .update(|count| count + log.state().count());
            logs.insert((log.key(), log.slot()), log);
        }
        let recovered = &mut |key, slot| {
            logs.remove(&(key, slot))
                .unwrap_or_else(|| store.create(key, slot))
        };
        for topic in self.image().topics() {
            self.host(topic, recovered, &mut Vec::new());
        }
        logs.values().for_each(|log| self.delete_log(store, log));
        self.update_coordinators(false);
    }

    pub(super) fn take_image(self: &Rc<Self>, Update { image, topics }: Update) {
        let before = self.image.replace(image.clone());
        self.image_changed.notify();
        let Some(store) = self.store.as_ref().filter(|_| !self.is_stopping.get()) else {
            return;
        };
        let (mut woken, mut any_deleted) = (Vec::new(), false);
        for &topic_id in topics.iter() {
            match (before.topic_by_id(topic_id), image.topic_by_id(topic_id)) {
                (_, Some(topic)) => {
                    self.host(topic, &mut |key, slot| store.create(key, slot), &mut woken)
                }
                (Some(deleted), None) => {
                    any_deleted = true;
                    for partition in 0..deleted.partitions.len() as i32 {
                        self.drop_replica(
                            store,
                            LogKey {
                                topic_id,
                                partition,
                            },
                            &mut woken,
                        );
                    }
                }
                (None, None) => {}
            }
        }
        if !topics.is_empty() {
            self.update_coordinators(any_deleted);
        }
        self.report_to(woken);
    }

    /// The slot of this shard's replica of the partition, if it has one.
    fn own_slot(&self, partition: &Partition) -> Option<u32> {
        self.slot_of(partition)
            .filter(|&slot| slot as usize % self.node.shards.len() == self.index)
    }

    pub(super) fn placed_here(&self) -> usize {
        self.image()
            .topics()
            .flat_map(|topic| &topic.partitions)
            .filter_map(|partition| self.own_slot(partition))
            .count()
    }

    fn host(
        &self,
        topic: &Topic,
        log_for: &mut dyn FnMut(LogKey, u32) -> Rc<Log>,
        woken: &mut Vec<Rc<Watch>>,
    ) {
        let replicas = &mut *self.replicas.borrow_mut();
        for partition in &topic.partitions {
            let Some(slot) = self.own_slot(partition) else {
                continue;
            };
            let key = LogKey {
                topic_id: topic.id,
                partition: partition.index,
            };
            let new = || {
                Rc::new(Replica::new(
                    log_for(key, slot),
                    topic.settings.clone(),
                    partition.clone(),
                ))
            };
            let replica = replicas.entry(key).or_insert_with(new);
            replica.settings.replace(topic.settings.clone());
            if !Arc::ptr_eq(&replica.partition.replace(partition.clone()), partition) {
                replica.alert_watchers(woken);
            }
        }
    }

    fn drop_replica(&self, store: &Store, key: LogKey, woken: &mut Vec<Rc<Watch>>) {
        let removed = self.replicas.borrow_mut().remove(&key);
        if let Some(replica) = removed {
            replica.remove(woken);
            self.delete_log(store, &replica.log);
        }
    }

    fn delete_log(&self, store: &Store, log: &Rc<Log>) {
        self.producer_count
            .update(|count| count - log.state().count());
        store.delete(log);
    }
}
