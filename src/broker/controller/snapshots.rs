//! Snapshots of the metadata image. A large one takes longer than an election timeout to encode or to decode,
//! so both let the thread's other tasks run, and one encoding serves every member and both checkpoints.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use raft::prelude::Snapshot;
use ringlane_metadata::{BatchEncoder, Image, decode_records};
use ringlane_runtime::{Gate, now, yield_if_due};

/// A fraction of a millisecond's work.
const RECORDS_PER_TURN: usize = 256;
/// Members that need a snapshot tend to come together, as after a network partition.
const KEEP_FOR: Duration = Duration::from_secs(10);

pub async fn encode_image(image: &Image) -> Bytes {
    let mut encoder = BatchEncoder::default();
    for (count, record) in (1..).zip(image.records()) {
        encoder.push(record);
        if count % RECORDS_PER_TURN == 0 {
            yield_if_due().await;
        }
    }
    encoder.finish()
}

/// The image in `data`, as the node that holds `own` sees it.
pub async fn decode_image(own: &Image, data: &[u8], index: u64) -> Result<Image, String> {
    let mut image = own.emptied_at(index);
    for (count, record) in (1..).zip(decode_records(data)?) {
        image.apply(record, &mut Vec::new())?;
        if count % RECORDS_PER_TURN == 0 {
            yield_if_due().await;
        }
    }
    Ok(image)
}

/// The latest snapshot, for as long as it is in use.
#[derive(Default)]
pub(super) struct SnapshotCache {
    latest: RefCell<Option<(Snapshot, Instant)>>,
    encoding: Gate,
    /// A task is encoding one for a member.
    pub is_requested: Cell<bool>,
    #[cfg(test)]
    pub encodings: Cell<usize>,
}

impl SnapshotCache {
    pub fn get(&self, is_usable: impl Fn(&Snapshot) -> bool) -> Option<Snapshot> {
        let latest = &mut *self.latest.borrow_mut();
        let (snapshot, used_at) = latest.as_mut().filter(|(it, _)| is_usable(it))?;
        *used_at = now();
        Some(snapshot.clone())
    }

    pub fn put(&self, snapshot: Snapshot) {
        self.latest.replace(Some((snapshot, now())));
    }

    /// `current` gives the log's image, and a snapshot that lacks only its data. The log may have moved on by
    /// the time that this returns.
    pub async fn get_or_encode(
        &self,
        is_usable: impl Fn(&Snapshot) -> bool,
        current: impl FnOnce() -> (Arc<Image>, Snapshot),
    ) -> Snapshot {
        let _alone = self.encoding.enter().await;
        if let Some(snapshot) = self.get(is_usable) {
            return snapshot;
        }
        self.latest.take();
        let (image, mut snapshot) = current();
        snapshot.data = encode_image(&image).await;
        #[cfg(test)]
        self.encodings.update(|count| count + 1);
        // One that was installed meanwhile is newer.
        (self.latest.borrow_mut()).get_or_insert_with(|| (snapshot.clone(), now()));
        snapshot
    }

    pub fn forget_unused(&self) {
        (self.latest.borrow_mut()).take_if(|(_, used_at)| now() - *used_at >= KEEP_FOR);
    }
}
