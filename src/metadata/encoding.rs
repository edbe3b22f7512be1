//! Metadata records as bytes: the content of a Raft entry, or of a snapshot.

use bytes::Bytes;
use flatbuffers::{FlatBufferBuilder, WIPOffset};
use ringlane_schema::cluster::{
    MetadataBatch, MetadataBatchArgs, MetadataRecordT, RecordEntry, RecordEntryT,
};
use ringlane_schema::verified;

use crate::Image;

/// Takes one record at a time, since an image's records together are several times the size of their encoding.
#[derive(Default)]
pub struct BatchEncoder {
    builder: FlatBufferBuilder<'static>,
    entries: Vec<WIPOffset<RecordEntry<'static>>>,
}

impl BatchEncoder {
    pub fn push(&mut self, change: MetadataRecordT) {
        let entry = RecordEntryT { change }.pack(&mut self.builder);
        self.entries.push(entry);
    }

    pub fn finish(mut self) -> Bytes {
        let records = Some(self.builder.create_vector(&self.entries));
        let batch = MetadataBatch::create(&mut self.builder, &MetadataBatchArgs { records });
        self.builder.finish_minimal(batch);
        // The builder's buffer is up to twice as large.
        Bytes::copy_from_slice(self.builder.finished_data())
    }
}

pub fn encode_records(changes: impl IntoIterator<Item = MetadataRecordT>) -> Vec<u8> {
    let mut encoder = BatchEncoder::default();
    changes.into_iter().for_each(|change| encoder.push(change));
    encoder.finish().into()
}

/// A new leader's first entry is empty.
pub fn decode_records(bytes: &[u8]) -> Result<impl Iterator<Item = MetadataRecordT>, String> {
    let batch = (!bytes.is_empty()).then(|| verified::<MetadataBatch>(bytes));
    let entries = batch.transpose()?.into_iter().flat_map(|it| it.records());
    Ok(entries.map(|entry| entry.unpack().change))
}

impl Image {
    /// What a snapshot of that index is applied to, on this node.
    pub fn emptied_at(&self, index: u64) -> Self {
        let mut image = Self::empty(self.node_id, self.layers.startup.clone());
        image.index = index;
        image
    }

    /// This node's view of an encoded image.
    pub fn restored(&self, encoded: &[u8], index: u64) -> Result<Self, String> {
        let mut image = self.emptied_at(index);
        decode_records(encoded)?.try_for_each(|change| image.apply(change, &mut Vec::new()))?;
        Ok(image)
    }
}
