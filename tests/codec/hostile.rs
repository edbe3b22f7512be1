//! Cut, mutated and arbitrary messages: no panic, and no allocation beyond the budget.

use std::fmt::Debug;

use bytes::Bytes;
use proptest::prelude::*;
use ringlane_protocol::messages::*;
use ringlane_protocol::{
    ApiKey, DecodeErrorKind, HeaderError, Records, Request, RequestHeader, decode_request,
    decode_response, encode_response,
};

use crate::samples::{Sample, Source};
use crate::{read_request, read_response, request_body, response_body, response_header};

const BUDGET: usize = 2048;

/// Overwrites a few places, mostly with what makes a length huge, null or endless.
pub fn mutate(bytes: &[u8], random: &mut fastrand::Rng) -> Vec<u8> {
    const PATCHES: &[&[u8]] = &[
        &[0],
        &[0x7f],
        &[0xff],
        &[0x7f, 0xff, 0xff, 0xff],
        &[0xff, 0xff, 0xff, 0xff, 0x0f],
        &[0x80; 11],
    ];
    let mut bytes = bytes.to_vec();
    for _ in 0..random.usize(1..4) {
        let start = random.usize(..=bytes.len());
        let noise = [random.u8(..)];
        let patch = PATCHES
            .get(random.usize(..2 * PATCHES.len()))
            .copied()
            .unwrap_or(&noise);
        let end = bytes.len().min(start + patch.len());
        bytes.splice(start..end, patch.iter().copied());
    }
    bytes
}

fn assert_within_budget<R: Request>(version: i16, body: &[u8]) {
    // A first clone allocates the count of references, which is not the decoder's doing.
    let request = Bytes::copy_from_slice(body).clone();
    let response = Bytes::from([response_header(R::KEY, version), body].concat()).clone();
    let heap = allocation_counter::measure(|| {
        drop(decode_request::<R>(&request, version, &mut { BUDGET }));
        drop(decode_response::<R>(&response, version, &mut { BUDGET }));
    });
    assert!(
        heap.bytes_max <= BUDGET as u64,
        "{} v{version} took {} bytes for {body:?}",
        R::KEY,
        heap.bytes_max
    );
}

fn check_cut_and_mutated<R: Request + Sample + Debug>()
where
    R::Response: Sample + Debug,
{
    let mut random = fastrand::Rng::with_seed(R::KEY.code() as u64);
    for version in R::VERSIONS {
        let request = request_body(version, &R::sample(&mut Source::new(0)));
        let response = response_body::<R>(version, &Sample::sample(&mut Source::new(0)));
        for len in 0..request.len() {
            let error = read_request::<R>(&request.slice(..len), version).unwrap_err();
            assert_eq!(error.problem, DecodeErrorKind::Truncated);
        }
        for len in 0..response.len() {
            let error = read_response::<R>(&response.slice(..len), version).unwrap_err();
            assert_eq!(error.problem, DecodeErrorKind::Truncated);
        }
        for _ in 0..200 {
            assert_within_budget::<R>(version, &mutate(&request, &mut random));
            assert_within_budget::<R>(version, &mutate(&response, &mut random));
        }
    }
}

macro_rules! tests {
    ($($code:literal $name:ident, $versions:expr, $flexible:expr, $request:ident => $response:ident;)*) => {
        #[test]
        fn cut_messages_are_refused_and_mutated_ones_stay_within_the_budget() {
            $(check_cut_and_mutated::<$request>();)*
        }

        proptest! {
            #[test]
            fn arbitrary_bytes_stay_within_the_budget(
                bytes in prop::collection::vec(prop_oneof![3 => 0..4_u8, 1 => any::<u8>()], 0..300),
            ) {
                let _ = RequestHeader::decode(&bytes.clone().into());
                $(for version in $versions {
                    assert_within_budget::<$request>(version, &bytes);
                })*
            }
        }
    };
}
ringlane_protocol::with_apis!(tests);

#[test]
fn a_count_beyond_the_frame_is_refused_by_name() {
    let error = read_request::<MetadataRequest>(&Bytes::from_static(&[0x7f, 0xff, 0xff, 0xff]), 1);
    assert_eq!(
        error.unwrap_err().to_string(),
        "MetadataRequest.topics runs past the end of the message"
    );
}

#[test]
fn elements_that_are_small_on_the_wire_are_charged_at_their_size_in_memory() {
    let request = DescribeGroupsRequest {
        groups: vec![String::new(); 100_000],
        ..Default::default()
    };
    let body = request_body(5, &request);
    let error = decode_request::<DescribeGroupsRequest>(&body, 5, &mut (10 * body.len()));
    assert_eq!(error.unwrap_err().problem, DecodeErrorKind::OverBudget);
}

#[test]
fn a_string_that_is_not_utf8_is_replaced_within_the_budget() {
    let body = [&1000_i16.to_be_bytes()[..], &[0xff; 1000]].concat();
    assert_within_budget::<SaslHandshakeRequest>(1, &body);
    let request: SaslHandshakeRequest = read_request(&body.into(), 1).unwrap();
    assert_eq!(request.mechanism, "\u{fffd}".repeat(1000));
}

#[test]
fn null_is_refused_where_the_version_has_none() {
    let null = Bytes::from_static(&[0xff; 4]);
    assert_eq!(
        read_request::<MetadataRequest>(&null, 1).unwrap().topics,
        None
    );
    let error = read_request::<MetadataRequest>(&null, 0).unwrap_err();
    assert_eq!(error.problem, DecodeErrorKind::UnexpectedNull);
}

#[test]
fn unknown_tagged_fields_are_skipped() {
    let body = Bytes::from_static(b"\x02a\x02b\x02\x05\x03xyz\x09\x00");
    let request: ApiVersionsRequest = read_request(&body, 3).unwrap();
    assert_eq!(request.client_software_version, "b");
}

#[test]
fn an_unknown_api_or_version_still_gives_the_correlation_id() {
    let decode = |bytes: &'static [u8]| RequestHeader::decode(&bytes.into()).unwrap_err();
    assert_eq!(
        decode(&[9, 9, 0, 1, 0, 0, 0, 5]),
        HeaderError::UnknownApi {
            api_key: 0x909,
            api_version: 1,
            correlation_id: 5
        }
    );
    assert_eq!(
        decode(&[0, 18, 0, 99, 0, 0, 0, 5]),
        HeaderError::UnsupportedVersion {
            api_key: ApiKey::ApiVersions,
            api_version: 99,
            correlation_id: 5
        }
    );
}

#[test]
fn large_records_are_framed_by_reference() {
    let (large, small) = (Bytes::from(vec![1; 100_000]), Bytes::from(vec![2; 10]));
    let response = |records| FetchResponse {
        responses: vec![FetchableTopicResponse {
            partitions: vec![PartitionData {
                records: Records(records),
                ..Default::default()
            }],
            ..Default::default()
        }],
        ..Default::default()
    };
    let slices = vec![large.clone(), large.clone(), small, large.clone()];
    let frame = encode_response::<FetchRequest>(7, 12, &response(slices.clone()));
    assert_eq!(
        frame
            .parts()
            .iter()
            .filter(|part| part.as_ptr() == large.as_ptr())
            .count(),
        3
    );
    let bytes = Bytes::from(frame.to_vec());
    assert_eq!(bytes[..4], (frame.len() as u32 - 4).to_be_bytes());
    let decoded = decode_response::<FetchRequest>(&bytes.slice(4..), 12, &mut { BUDGET }).unwrap();
    assert_eq!(decoded, (7, response(vec![slices.concat().into()])));
}
