//! Metadata records as bytes: the content of a Raft entry, or of a snapshot.

use ringlane_schema::cluster::{MetadataBatch, MetadataBatchT, MetadataRecordT, RecordEntryT};
use ringlane_schema::{to_bytes, verified};

use crate::Image;

pub fn encode_records(changes: Vec<MetadataRecordT>) -> Vec<u8> {
    let records = changes
        .into_iter()
        .map(|change| RecordEntryT { change })
        .collect();
    to_bytes(|builder| MetadataBatchT { records }.pack(builder))
}

/// A new leader's first entry is empty.
pub fn decode_records(bytes: &[u8]) -> Result<Vec<MetadataRecordT>, String> {
    if bytes.is_empty() {
        return Ok(Vec::new());
    }
    Ok(verified::<MetadataBatch>(bytes)?
        .records()
        .iter()
        .map(|record| record.unpack().change)
        .collect())
}

impl Image {
    pub fn encoded(&self) -> Vec<u8> {
        encode_records(self.records())
    }

    /// This node's view of an encoded image.
    pub fn restored(&self, encoded: &[u8], index: u64) -> Result<Self, String> {
        let mut image = Self::empty(self.node_id, self.layers.startup.clone());
        decode_records(encoded)?
            .into_iter()
            .try_for_each(|change| image.apply(change, &mut Vec::new()))?;
        image.index = index;
        Ok(image)
    }
}
