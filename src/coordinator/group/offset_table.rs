//! A group's committed offsets. Most groups that a cluster remembers are empty, and hold nothing else, so the usual
//! offset takes 24 bytes.

use std::collections::BTreeMap;

use ringlane_protocol::{LeaderEpoch, Offset, Timestamp};
use uuid::Uuid;

use super::record::{Name, OffsetAndMetadata};

/// The most partitions in a block, which bounds what an insertion moves.
const BLOCK_PARTITIONS: i32 = 128;
/// A block, with its share of a tree node that is half full.
const BLOCK_BYTES: usize = 256;
/// The first node of the tree of blocks.
const TREE_BYTES: usize = 1024;
const DETAILS_BYTES: usize = size_of::<(i32, Details)>();

#[derive(Clone, Copy, Debug)]
struct Entry {
    partition: i32,
    raw_leader_epoch: i32,
    offset: Offset,
    committed_ms: Timestamp,
}

/// What few offsets have.
#[derive(Clone, Debug)]
struct Details {
    topic_id: Uuid,
    metadata: Box<str>,
    expires_ms: Option<Timestamp>,
}

/// The offsets of neighbouring partitions. Both lists are in order of partition.
struct Block {
    /// That of the entries without details.
    topic_id: Uuid,
    entries: Vec<Entry>,
    details: Vec<(i32, Details)>,
}

impl Block {
    fn unpack(&self, entry: &Entry) -> OffsetAndMetadata {
        let found = (self.details).binary_search_by_key(&entry.partition, |it| it.0);
        let details = found.ok().map(|index| &self.details[index].1);
        OffsetAndMetadata {
            topic_id: details.map_or(self.topic_id, |it| it.topic_id),
            offset: entry.offset,
            leader_epoch: LeaderEpoch::from_raw(entry.raw_leader_epoch),
            metadata: details.map(|it| it.metadata.clone()).unwrap_or_default(),
            committed_ms: entry.committed_ms,
            expires_ms: details.and_then(|it| it.expires_ms),
        }
    }

    fn list_bytes(&self) -> usize {
        self.entries.capacity() * size_of::<Entry>() + self.details.capacity() * DETAILS_BYTES
    }
}

/// Sets or removes the item at the outcome of a search, and returns the one that was there.
fn put<T>(list: &mut Vec<T>, place: Result<usize, usize>, item: Option<T>) -> Option<T> {
    match (place, item) {
        (Ok(index), Some(item)) => Some(std::mem::replace(&mut list[index], item)),
        (Ok(index), None) => Some(list.remove(index)),
        (Err(index), Some(item)) => {
            list.insert(index, item);
            None
        }
        (Err(_), None) => None,
    }
}

#[derive(Default)]
pub struct OffsetTable {
    /// By topic, and by partition divided by [`BLOCK_PARTITIONS`]. None is empty.
    blocks: BTreeMap<(Name, i32), Block>,
    count: usize,
    block_bytes: usize,
}

impl OffsetTable {
    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    pub fn len(&self) -> usize {
        self.count
    }

    pub fn held_bytes(&self) -> usize {
        self.block_bytes + TREE_BYTES * usize::from(!self.is_empty())
    }

    /// About how much more memory the table would take with these offsets of one topic. It is nothing if they only
    /// replace others.
    pub fn growth(&self, topic: &Name, offsets: &[(i32, OffsetAndMetadata)]) -> usize {
        let details_bytes = |offset: &OffsetAndMetadata| match offset.metadata.len() {
            0 if offset.expires_ms.is_none() => 0,
            bytes => 2 * DETAILS_BYTES + bytes,
        };
        let (mut bytes, mut last_new_block) = (0, None);
        for (partition, offset) in offsets {
            let held = self.get(topic, *partition);
            bytes += details_bytes(offset).saturating_sub(held.as_ref().map_or(0, details_bytes));
            if held.is_none() {
                let block = Some(partition.div_euclid(BLOCK_PARTITIONS));
                let is_another = std::mem::replace(&mut last_new_block, block) != block;
                bytes +=
                    2 * size_of::<Entry>() + usize::from(is_another) * (BLOCK_BYTES + topic.len());
            }
        }
        bytes + TREE_BYTES * usize::from(self.is_empty())
    }

    pub fn get(&self, topic: &Name, partition: i32) -> Option<OffsetAndMetadata> {
        let key = (topic.clone(), partition.div_euclid(BLOCK_PARTITIONS));
        let block = self.blocks.get(&key)?;
        let found = (block.entries).binary_search_by_key(&partition, |it| it.partition);
        Some(block.unpack(&block.entries[found.ok()?]))
    }

    /// In order of topic and partition.
    pub fn iter(&self) -> impl Iterator<Item = (&Name, i32, OffsetAndMetadata)> {
        self.blocks.iter().flat_map(|((topic, _), block)| {
            (block.entries.iter()).map(move |entry| (topic, entry.partition, block.unpack(entry)))
        })
    }

    pub fn set(&mut self, topic: Name, partition: i32, offset: Option<OffsetAndMetadata>) {
        let key = (topic, partition.div_euclid(BLOCK_PARTITIONS));
        let own_bytes = BLOCK_BYTES + key.0.len();
        let block = self.blocks.entry(key.clone()).or_insert_with(|| {
            self.block_bytes += own_bytes;
            Block {
                topic_id: offset.as_ref().map_or(Uuid::nil(), |it| it.topic_id),
                entries: Vec::new(),
                details: Vec::new(),
            }
        });
        self.block_bytes -= block.list_bytes();
        self.count -= block.entries.len();

        let entry = offset.as_ref().map(|it| Entry {
            partition,
            raw_leader_epoch: LeaderEpoch::to_raw(it.leader_epoch),
            offset: it.offset,
            committed_ms: it.committed_ms,
        });
        let place = (block.entries).binary_search_by_key(&partition, |it| it.partition);
        put(&mut block.entries, place, entry);

        let is_unusual = |it: &OffsetAndMetadata| {
            it.topic_id != block.topic_id || !it.metadata.is_empty() || it.expires_ms.is_some()
        };
        let details = offset.filter(is_unusual).map(|it| Details {
            topic_id: it.topic_id,
            metadata: it.metadata,
            expires_ms: it.expires_ms,
        });
        self.block_bytes += details.as_ref().map_or(0, |it| it.metadata.len());
        let place = block.details.binary_search_by_key(&partition, |it| it.0);
        let replaced = put(&mut block.details, place, details.map(|it| (partition, it)));
        self.block_bytes -= replaced.map_or(0, |(_, it)| it.metadata.len());

        self.count += block.entries.len();
        if block.entries.is_empty() {
            self.block_bytes -= own_bytes;
            self.blocks.remove(&key);
        } else {
            self.block_bytes += block.list_bytes();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_holds_what_a_map_would_and_gives_all_its_memory_back() {
        for seed in 0..50 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut table, mut model) = (OffsetTable::default(), BTreeMap::new());
            for _ in 0..2000 {
                let key = (
                    Name::from(["a", "b"][random.usize(..2)]),
                    random.i32(-3..300),
                );
                let offset = (random.u8(..3) > 0).then(|| OffsetAndMetadata {
                    topic_id: Uuid::from_u128(u128::from(random.u8(..10) == 0)),
                    offset: Offset(random.i64(..)),
                    leader_epoch: LeaderEpoch::from_raw(random.i32(-1..3)),
                    metadata: ["", "", "note"][random.usize(..3)].into(),
                    committed_ms: Timestamp(random.i64(..)),
                    expires_ms: (random.u8(..10) == 0).then_some(Timestamp(5)),
                });
                table.set(key.0.clone(), key.1, offset.clone());
                assert_eq!(table.get(&key.0, key.1), offset);
                match offset {
                    Some(offset) => model.insert(key, offset),
                    None => model.remove(&key),
                };
            }
            let held = table
                .iter()
                .map(|(topic, index, it)| ((topic.clone(), index), it));
            assert!(held.eq(model.clone()) && table.len() == model.len());
            (model.into_keys()).for_each(|(topic, index)| table.set(topic, index, None));
            assert_eq!((table.held_bytes(), table.blocks.len()), (0, 0));
        }
    }
}
