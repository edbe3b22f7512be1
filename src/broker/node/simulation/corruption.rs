//! Corrupts segments on several replicas at once. No batch is damaged on two nodes, so all can be repaired.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::{Path, PathBuf};

use ringlane_protocol::batch::BatchHeader;
use uuid::Uuid;

use super::cluster::{Cluster, Node};

const SECTOR: usize = 512;

/// A topic's id and a partition's number.
type PartitionName = (Uuid, String);

#[derive(Default)]
pub struct Corruption {
    pub uncompacted_topics: BTreeSet<Uuid>,
    /// The partition, node and offsets of all damage so far. It may stay unnoticed for the whole run.
    damaged: Vec<(PartitionName, i32, Range<i64>)>,
}

fn partition_of(segment: &Path) -> PartitionName {
    let directory = segment.parent().unwrap().file_name().unwrap();
    let mut parts = directory.to_str().unwrap().split('-');
    (
        parts.next().unwrap().parse().unwrap(),
        parts.next().unwrap().into(),
    )
}

fn segments(node: &Node) -> Vec<PathBuf> {
    let mut files = node.disk.borrow().files();
    files
        .retain(|path| path.starts_with("/logs") && path.extension().is_some_and(|it| it == "log"));
    files
}

/// The positions and offsets of each batch that starts in the file, up to any earlier damage.
fn batches(bytes: &[u8]) -> Vec<(Range<usize>, Range<i64>)> {
    let (mut found, mut position) = (Vec::<(_, Range<i64>)>::new(), 0);
    while let Some(Ok(header)) = bytes.get(position..).map(BatchHeader::parse)
        && (bytes.get(position..position + header.size))
            .is_none_or(ringlane_protocol::batch::checksum_matches)
        && found
            .last()
            .is_none_or(|(_, last)| last.end == header.base_offset)
    {
        let positions = position..bytes.len().min(position + header.size);
        found.push((positions, header.base_offset..header.next_offset()));
        position += header.size;
    }
    found
}

impl Corruption {
    /// Each replica compacts on its own, so in a compacted topic only one node's replica may be damaged.
    /// Elsewhere the damaged offsets must not overlap.
    fn allows(&self, partition: &PartitionName, node: i32, offsets: &Range<i64>) -> bool {
        let is_disjoint = |other: &Range<i64>| {
            self.uncompacted_topics.contains(&partition.0)
                && (other.end <= offsets.start || offsets.end <= other.start)
        };
        (self.damaged.iter())
            .all(|(name, on, other)| name != partition || *on == node || is_disjoint(other))
    }

    /// Flips a bit, wipes a sector, or cuts the file short.
    fn damage(&mut self, node: &Node, path: &Path) {
        node.disk.borrow().damage(path, |bytes| {
            let batches = batches(bytes);
            let Some((chosen, _)) = fastrand::choice(&batches) else {
                return;
            };
            let (at, kind) = (fastrand::usize(chosen.clone()), fastrand::u8(..8));
            let hit = match kind {
                0 => at / SECTOR * SECTOR..usize::MAX,
                1 => at / SECTOR * SECTOR..(at / SECTOR + 1) * SECTOR,
                _ => at..at + 1,
            };
            let starting_at = |position| batches.iter().find(|(it, _)| it.contains(&position));
            let last = starting_at(hit.end - 1).map_or(i64::MAX, |(_, offsets)| offsets.end);
            let (partition, offsets) = (
                partition_of(path),
                starting_at(hit.start).unwrap().1.start..last,
            );
            if !self.allows(&partition, node.id, &offsets) {
                return;
            }
            tracing::info!(node = node.id, ?path, ?hit, ?offsets, "SIM corrupt");
            self.damaged.push((partition, node.id, offsets));
            match kind {
                0 => bytes.truncate(hit.start),
                1 => bytes
                    .iter_mut()
                    .take(hit.end)
                    .skip(hit.start)
                    .for_each(|it| *it = 0),
                _ => bytes[at] ^= 1 << fastrand::u8(..8),
            }
        });
    }
}

/// Picks a partition, and damages each of its replicas that it can. The nodes may be running.
pub fn damage_replicas(cluster: &Cluster) {
    let Some(chosen) = fastrand::choice(segments(cluster.random_node())) else {
        return;
    };
    for node in cluster.nodes() {
        let mut files = segments(node);
        files.retain(|path| partition_of(path) == partition_of(&chosen));
        if let Some(path) = fastrand::choice(files) {
            cluster.corruption.borrow_mut().damage(node, &path);
        }
    }
}

/// Flips a bit of `text`, in every segment of the node that holds it.
pub fn flip_bit_in(node: &Node, text: &str) {
    let flip = |bytes: &mut Vec<u8>| {
        let at = bytes
            .windows(text.len())
            .position(|it| it == text.as_bytes());
        at.inspect(|&at| bytes[at] ^= 1).is_some()
    };
    let files = segments(node).into_iter();
    let flipped = files.filter(|path| node.disk.borrow().damage(path, flip));
    assert!(flipped.count() > 0, "node {} has no {text}", node.id);
}
