//! Record batches: what clients write is accepted unchanged, and what is false is refused.

use std::io::Write;

use bytes::{Bytes, BytesMut};
use kafka_protocol::records as theirs;
use lz4_flex::frame::{BlockMode, BlockSize, FrameEncoder, FrameInfo};
use ringlane_protocol::ErrorCode;
use ringlane_protocol::batch::*;
use ringlane_protocol::compression::InflateError;

use crate::hostile::mutate;

const NOW: i64 = 1_800_000_000_000;
const RULES: Rules = Rules {
    max_batch_bytes: 8 << 20,
    max_inflated_record_bytes: usize::MAX,
    now_ms: NOW,
    log_append_time: false,
    timestamp_before_max_ms: i64::MAX,
    timestamp_after_max_ms: 3_600_000,
    require_keys: false,
    allow_zstd: true,
};
const COMPRESSED: [Compression; 4] = [
    Compression::Gzip,
    Compression::Snappy,
    Compression::Lz4,
    Compression::Zstd,
];

fn check(bytes: &Bytes) -> Result<Batch, BatchError> {
    check_with(bytes, RULES)
}

fn check_with(bytes: &Bytes, rules: Rules) -> Result<Batch, BatchError> {
    validate(bytes, &rules, &mut { MAX_INFLATED_BYTES })
}

fn value(index: i32) -> Vec<u8> {
    format!("value {index} ").repeat(10).into_bytes()
}

fn build(codec: Compression, count: i32) -> Bytes {
    let mut builder = BatchBuilder::new(codec);
    for index in 0..count {
        let headers = [Header {
            key: b"name",
            value: Some(b"text"),
        }];
        builder.push(
            NOW + i64::from(index),
            Some(b"key"),
            Some(&value(index)),
            &headers,
        );
    }
    builder.finish(Producer::NONE)
}

/// An edited batch with a checksum that matches, so that the edit is what gets judged.
fn edited(bytes: &Bytes, edit: impl FnOnce(&mut Batch)) -> Bytes {
    let mut batch = Batch::parse(bytes).unwrap();
    edit(&mut batch);
    batch.seal();
    batch.to_bytes()
}

fn recompressed(plain: &Bytes, codec: Compression, compress: impl Fn(&[u8]) -> Vec<u8>) -> Bytes {
    edited(plain, |batch| {
        batch.header.attributes = codec as i16;
        batch.body = compress(&batch.body).into();
    })
}

fn lz4(info: FrameInfo) -> impl Fn(&[u8]) -> Vec<u8> {
    move |plain| {
        let mut encoder = FrameEncoder::with_frame_info(info.clone(), Vec::new());
        encoder.write_all(plain).unwrap();
        encoder.finish().unwrap()
    }
}

fn assert_accepted_as_sent(bytes: &Bytes, count: i32) {
    let batch = check(bytes).unwrap();
    assert_eq!(batch.to_bytes(), bytes);
    let mut records = batch.records().unwrap();
    for index in 0..count {
        let record = records.next_record().unwrap().unwrap();
        assert_eq!(
            (record.offset, record.timestamp),
            (index.into(), NOW + i64::from(index))
        );
        assert_eq!(record.value.unwrap(), value(index));
    }
    assert_eq!(records.next_record(), Ok(None));
}

#[test]
fn every_codec_agrees_with_the_reference_in_both_directions() {
    for codec in Compression::ALL {
        let ours = build(codec, 3000);
        assert_accepted_as_sent(&ours, 3000);
        let set = theirs::RecordBatchDecoder::decode(&mut ours.clone()).unwrap();
        assert_eq!(set.compression as i16, codec as i16);
        assert_eq!(set.records[2999].value.as_deref(), Some(&value(2999)[..]));
        let mut rewritten = BytesMut::new();
        let options = theirs::RecordEncodeOptions {
            version: 2,
            compression: set.compression,
        };
        theirs::RecordBatchEncoder::encode(&mut rewritten, &set.records, &options).unwrap();
        assert_accepted_as_sent(&rewritten.freeze(), 3000);
    }
}

#[test]
fn the_framings_of_other_clients_are_accepted() {
    let plain = build(Compression::None, 3000);
    let size = (plain.len() - HEADER_BYTES) as u64;
    let raw_snappy = |plain: &[u8]| snap::raw::Encoder::new().compress_vec(plain).unwrap();
    assert_accepted_as_sent(&recompressed(&plain, Compression::Snappy, raw_snappy), 3000);
    // Java and librdkafka, Go, kafka-python, and every option at once.
    for info in [
        FrameInfo::new().block_size(BlockSize::Max64KB),
        FrameInfo::new()
            .block_size(BlockSize::Max4MB)
            .content_checksum(true),
        FrameInfo::new()
            .block_size(BlockSize::Max64KB)
            .content_size(Some(size)),
        FrameInfo::new()
            .block_checksums(true)
            .content_checksum(true)
            .content_size(Some(size)),
    ] {
        assert_accepted_as_sent(&recompressed(&plain, Compression::Lz4, lz4(info)), 3000);
    }
    for level in [1, 19] {
        let streamed = |plain: &[u8]| zstd::encode_all(plain, level).unwrap();
        assert_accepted_as_sent(&recompressed(&plain, Compression::Zstd, streamed), 3000);
    }
}

#[test]
fn lz4_blocks_that_java_cannot_read_are_refused() {
    let linked = lz4(FrameInfo::new().block_mode(BlockMode::Linked));
    let bytes = recompressed(&build(Compression::None, 10), Compression::Lz4, linked);
    assert!(
        check(&bytes)
            .unwrap_err()
            .to_string()
            .contains("independent blocks")
    );
}

#[test]
fn null_and_empty_fields_and_repeated_headers_survive() {
    let headers = [
        Header {
            key: b"a",
            value: None,
        },
        Header {
            key: b"a",
            value: Some(b""),
        },
        Header {
            key: b"",
            value: Some(b"x"),
        },
    ];
    let empty = Some(&b""[..]);
    for codec in Compression::ALL {
        let mut builder = BatchBuilder::new(codec);
        builder.push(NOW, None, empty, &headers);
        let size = builder.size_with(NOW - 500, empty, None, &[]);
        builder.push(NOW - 500, empty, None, &[]);
        assert_eq!(builder.size(), size);
        let batch = check(&builder.finish(Producer::NONE)).unwrap();
        let mut records = batch.records().unwrap();
        let first = records.next_record().unwrap().unwrap();
        assert_eq!((first.key, first.value), (None, empty));
        assert!(first.headers.iter().eq(headers));
        let second = records.next_record().unwrap().unwrap();
        assert_eq!(
            (second.key, second.value, second.timestamp),
            (empty, None, NOW - 500)
        );
    }
}

#[test]
fn any_flipped_bit_under_the_checksum_is_corruption() {
    let good = build(Compression::None, 2);
    for bit in 17 * 8..good.len() * 8 {
        let mut bytes = good.to_vec();
        bytes[bit / 8] ^= 1 << (bit % 8);
        assert_eq!(
            check(&bytes.into()).unwrap_err().code(),
            ErrorCode::CORRUPT_MESSAGE
        );
    }
}

#[test]
fn false_counts_are_refused_in_every_codec() {
    for codec in Compression::ALL {
        let counted = |count: i32, delta: i32| {
            check(&edited(&build(codec, 5), |batch| {
                batch.header.record_count = count;
                batch.header.last_offset_delta = delta;
            }))
            .unwrap_err()
        };
        assert_eq!(counted(4, 3), BatchError::SurplusRecords(4));
        assert_eq!(counted(6, 5), BatchError::MalformedRecord { index: 5 });
        for (count, delta) in [(5, 9), (0, -1), (-1, -2), (i32::MAX, i32::MAX - 1)] {
            assert_eq!(
                counted(count, delta).code(),
                ErrorCode::INVALID_RECORD,
                "{codec} {count}"
            );
        }
    }
}

#[test]
fn a_cut_or_padded_body_is_refused_in_every_codec() {
    for codec in Compression::ALL {
        let good = build(codec, 3);
        for len in 0..good.len() {
            assert!(check(&good.slice(..len)).is_err());
        }
        for len in 0..good.len() - HEADER_BYTES {
            let cut = edited(&good, |batch| batch.body.truncate(len));
            assert_eq!(
                check(&cut).unwrap_err().code(),
                ErrorCode::INVALID_RECORD,
                "{codec} {len}"
            );
        }
        let padded = edited(&good, |batch| {
            batch.body = [&batch.body[..], &[0]].concat().into()
        });
        assert_eq!(
            check(&padded).unwrap_err().code(),
            ErrorCode::INVALID_RECORD,
            "{codec}"
        );
    }
}

#[test]
fn headers_that_break_a_rule_get_kafkas_code() {
    let good = build(Compression::None, 3);
    let code = |edit: fn(&mut BatchHeader)| {
        check(&edited(&good, |batch| edit(&mut batch.header)))
            .unwrap_err()
            .code()
    };
    assert_eq!(
        code(|header| header.base_offset = 1),
        ErrorCode::INVALID_RECORD
    );
    assert_eq!(
        code(|header| header.attributes = BatchHeader::CONTROL),
        ErrorCode::INVALID_RECORD
    );
    assert_eq!(
        code(|header| header.producer_id = 1),
        ErrorCode::INVALID_RECORD
    );
    assert_eq!(
        code(|header| header.attributes = 5),
        ErrorCode::UNSUPPORTED_COMPRESSION_TYPE
    );
    assert_eq!(
        code(|header| header.base_timestamp += 3_600_000),
        ErrorCode::INVALID_TIMESTAMP
    );
    assert_eq!(
        check(&good.repeat(2).into()),
        Err(BatchError::MoreThanOneBatch(good.len()))
    );
    let mut old_format = good.to_vec();
    old_format[16] = 1;
    assert_eq!(
        check(&old_format.into()).unwrap_err().code(),
        ErrorCode::INVALID_RECORD
    );
}

#[test]
fn the_rules_of_the_topic_and_the_request_apply() {
    let good = build(Compression::Zstd, 3);
    assert!(
        check_with(
            &good,
            Rules {
                max_batch_bytes: good.len(),
                ..RULES
            }
        )
        .is_ok()
    );
    let error = check_with(
        &good,
        Rules {
            max_batch_bytes: good.len() - 1,
            ..RULES
        },
    );
    assert_eq!(error.unwrap_err().code(), ErrorCode::MESSAGE_TOO_LARGE);
    let error = check_with(
        &good,
        Rules {
            allow_zstd: false,
            ..RULES
        },
    );
    assert_eq!(error, Err(BatchError::ZstdNotAllowed));

    let mut builder = BatchBuilder::new(Compression::Lz4);
    builder.push(NOW, Some(b""), None, &[]);
    builder.push(NOW, None, None, &[]);
    let error = check_with(
        &builder.finish(Producer::NONE),
        Rules {
            require_keys: true,
            ..RULES
        },
    );
    let Err(BatchError::Records(errors)) = error else {
        panic!("{error:?}")
    };
    assert_eq!(
        errors.listed,
        [(1, ringlane_protocol::batch::RecordError::MissingKey)]
    );
}

#[test]
fn timestamps_are_set_and_the_checksum_follows() {
    let good = build(Compression::Gzip, 3);
    let unset = edited(&good, |batch| batch.header.max_timestamp = -1);
    assert_eq!(check(&unset).unwrap().to_bytes(), good);

    let batch = check_with(
        &good,
        Rules {
            log_append_time: true,
            now_ms: 42,
            ..RULES
        },
    )
    .unwrap();
    assert!(checksum_matches(&batch.to_bytes()));
    assert_eq!(
        batch
            .records()
            .unwrap()
            .next_record()
            .unwrap()
            .unwrap()
            .timestamp,
        42
    );
}

#[test]
fn bombs_are_refused_without_being_held_in_memory() {
    let zeros = vec![0; 1 << 20];
    for codec in COMPRESSED {
        for (count, size) in [(65, zeros.len()), (1, MAX_INFLATED_BYTES)] {
            let mut builder = BatchBuilder::new(codec);
            let value = zeros.repeat(size / zeros.len());
            (0..count).for_each(|_| builder.push(NOW, None, Some(&value), &[]));
            let bomb = builder.finish(Producer::NONE);
            let heap = allocation_counter::measure(|| {
                assert!(matches!(
                    check(&bomb),
                    Err(BatchError::Inflate(InflateError::TooLarge { .. }))
                ));
            });
            assert!(
                heap.bytes_max < 1 << 20,
                "{codec} took {} bytes",
                heap.bytes_max
            );
        }
    }
}

#[test]
fn a_snappy_block_cannot_claim_memory_that_it_could_not_fill() {
    let claims_32_mib = |_: &[u8]| vec![0x80, 0x80, 0x80, 0x10, 0, 0];
    let bytes = recompressed(
        &build(Compression::None, 1),
        Compression::Snappy,
        claims_32_mib,
    );
    let heap = allocation_counter::measure(|| assert!(check(&bytes).is_err()));
    assert!(heap.bytes_max < 1 << 20);
}

#[test]
fn the_batches_of_one_request_share_its_budget() {
    let inflated = build(Compression::None, 100).len() - HEADER_BYTES;
    for codec in COMPRESSED {
        let bytes = build(codec, 100);
        let mut budget = 2 * inflated + 10;
        assert!(validate(&bytes, &RULES, &mut budget).is_ok());
        assert!(validate(&bytes, &RULES, &mut budget).is_ok());
        assert_eq!(budget, 10);
        let error = validate(&bytes, &RULES, &mut budget).unwrap_err();
        assert_eq!(error.code(), ErrorCode::MESSAGE_TOO_LARGE);
    }
}

#[test]
fn a_mutated_batch_is_either_refused_or_readable() {
    let mut random = fastrand::Rng::with_seed(1);
    for codec in Compression::ALL {
        let good = build(codec, 4);
        for _ in 0..5000 {
            let _ = check(&mutate(&good, &mut random).into());
            let bytes = edited(&good, |batch| {
                batch.body = mutate(&batch.body, &mut random).into()
            });
            let batch = Batch::parse(&bytes).unwrap();
            let mut records = batch.records().unwrap();
            let readable = (0..4).all(|_| matches!(records.next_record(), Ok(Some(_))));
            assert!(check(&bytes).is_err() || readable, "{codec} {bytes:?}");
        }
    }
}

#[test]
fn a_fetch_may_end_in_a_cut_batch() {
    let two = Bytes::from(build(Compression::None, 1).repeat(2));
    for len in 0..=two.len() {
        let whole: Result<Vec<_>, _> = batches(&two.slice(..len)).collect();
        assert_eq!(whole.unwrap().len(), len / (two.len() / 2));
    }
}
