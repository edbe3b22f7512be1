//! What the fuzzers call. It is built into the crate, to reach parsers that are private.

mod schemas;

use bytes::Bytes;
use ringlane_metadata::{Image, decode_records};
use ringlane_protocol::batch::{self, Batch, BatchBuilder, Compression, Marker, Producer, Rules};
use ringlane_protocol::messages::*;
use ringlane_protocol::{ApiKey, NodeId, Request, RequestHeader, decode_request, encode_request};
use ringlane_schema::peer::HeadT;
use ringlane_storage::fuzz::{checkpoint, framing, journal, segment};

use crate::controller::encoding::unpack;
use crate::peer::Link;

pub type Target = fn(&[u8]);

/// Each with the heap that it may use, on an input of at most 4 KiB.
pub const TARGETS: [(&str, Target, u64); 10] = [
    ("request", request, 4 << 20),
    // Room for the largest window that a zstd stream may ask for.
    ("batch", batch, 160 << 20),
    ("peer", peer, 4 << 20),
    ("journal", journal, 8 << 20),
    ("segment", segment, 8 << 20),
    ("checkpoint", checkpoint, 8 << 20),
    ("framing", framing, 8 << 20),
    // Room for a record that is written as 16 MiB of JSON, or encoded from defaults.
    ("avro", schemas::avro, 256 << 20),
    ("protobuf", schemas::protobuf, 256 << 20),
    ("json-schema", schemas::json_schema, 256 << 20),
];
const BUDGET_BYTES: usize = 1 << 20;

/// What decodes must encode to bytes that decode to the same again.
fn round_trip<R: Request>(body: &Bytes, version: i16) {
    let encoded = |body: &Bytes| {
        let request = decode_request::<R>(body, version, &mut { BUDGET_BYTES }).ok()?;
        let frame = Bytes::from(encode_request(0, "", version, &request).to_vec()).slice(4..);
        Some(RequestHeader::decode(&frame).unwrap().1)
    };
    if let Some(once) = encoded(body) {
        assert_eq!(encoded(&once), Some(once));
    }
}

pub fn request(input: &[u8]) {
    let Ok((header, body)) = RequestHeader::decode(&Bytes::copy_from_slice(input)) else {
        return;
    };
    macro_rules! decode {
        ($($code:literal $name:ident, $versions:expr, $flexible:expr, $request:ident => $response:ident;)*) => {
            match header.api_key {
                $(ApiKey::$name => round_trip::<$request>(&body, header.api_version),)*
                _ => {}
            }
        };
    }
    ringlane_protocol::with_apis!(decode);
}

/// The input is a codec, a count and a body. A header with the right checksum is made for them.
pub fn batch(input: &[u8]) {
    batch::batches(&Bytes::copy_from_slice(input))
        .flatten()
        .for_each(|it| _ = Marker::read(&it.header, &it.body));
    let [codec, count, body @ ..] = input else {
        return;
    };
    let mut batch = Batch::parse(&BatchBuilder::default().finish(Producer::NONE)).unwrap();
    let compression = Compression::ALL[usize::from(codec & 127) % Compression::ALL.len()];
    let mut bytes = Vec::new();
    // Chance would seldom put sound records inside a sound stream.
    match codec >> 7 == 1 && compression != Compression::None {
        true => compression.compress(body, &mut bytes),
        false => bytes.extend(body),
    }
    batch.body = bytes.into();
    batch.header.attributes = compression as i16;
    (batch.header.record_count, batch.header.last_offset_delta) =
        ((*count).into(), i32::from(*count) - 1);
    batch.seal();
    let rules = Rules {
        max_batch_bytes: BUDGET_BYTES,
        max_inflated_record_bytes: BUDGET_BYTES,
        now_ms: 0,
        log_append_time: false,
        timestamp_before_max_ms: i64::MAX,
        timestamp_after_max_ms: i64::MAX,
        require_keys: false,
        allow_zstd: true,
    };
    // What is accepted must be readable.
    if let Ok(accepted) = batch::validate(&batch.to_bytes(), &rules, &mut { BUDGET_BYTES }) {
        let mut records = accepted.records().unwrap();
        for offset in 0..i64::from(*count) {
            assert_eq!(records.next_record().unwrap().unwrap().offset, offset);
        }
    }
}

pub fn peer(input: &[u8]) {
    drop(Link::parse(Bytes::copy_from_slice(input)));
    let lead = [input.len() as u32, crc32fast::hash(input)].map(u32::to_le_bytes);
    if let Ok((HeadT::RaftMessage(message), _)) =
        Link::parse([&lead.concat(), input].concat().into())
    {
        drop(unpack(*message));
    }
    let mut image = Image::empty(NodeId(1), Default::default());
    let mut changes = decode_records(input).into_iter().flatten();
    let _ = changes.try_for_each(|change| image.apply(change, &mut Vec::new()));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn inputs_that_once_broke_a_parser_no_longer_do() {
        let check = |name: &str, input: &[u8]| {
            let found = TARGETS.into_iter().find(|(known, ..)| *known == name);
            let (_, target, most_heap_bytes) = found.expect("findings are named after a target");
            let heap = allocation_counter::measure(|| target(input));
            assert!(heap.bytes_max < most_heap_bytes, "{name}: {heap:?}");
        };
        TARGETS.iter().for_each(|(name, ..)| check(name, &[]));
        let findings = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fuzz/findings");
        for target in std::fs::read_dir(findings).unwrap().map(Result::unwrap) {
            for file in std::fs::read_dir(target.path()).unwrap() {
                let input = std::fs::read(file.unwrap().path()).unwrap();
                check(target.file_name().to_str().unwrap(), &input);
            }
        }
    }
}
