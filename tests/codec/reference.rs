//! Our codec beside the `kafka-protocol` crate, for every message and version that both know.

use std::fmt::Debug;

use bytes::{Bytes, BytesMut};
use kafka_protocol::messages as theirs;
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Message};
use ringlane_protocol::{
    Request, RequestHeader, encode_request, encode_response, messages as ours,
};

use crate::leaves::{Leaves, leaves};
use crate::samples::{Sample, Source};
use crate::{read_request, read_response, request_body, response_body};

/// Kafka renamed these after the release that the crate follows.
const RENAMED: &[(&str, &str)] = &[("generationid", "generationidormemberepoch")];

/// Flags that only Ringlane has, each with its path on the other side, which keeps it as an unknown tag.
const OWN_TAGS: &[(&str, &str)] = &[("isforced", "tag10000")];

/// Both must read the same value under the same name, and write the same bytes.
fn compare<Ours: Sample + Debug, Theirs: Decodable + Encodable + Debug>(
    version: i16,
    write: impl Fn(&Ours) -> Bytes,
    read: impl Fn(&Bytes) -> Ours,
) {
    let context = format!("{} v{version}", std::any::type_name::<Ours>());
    for seed in 0..20 {
        let written = write(&Ours::sample(&mut Source::new(seed)));
        let mut rest = written.clone();
        let their_message = Theirs::decode(&mut rest, version).expect(&context);
        assert!(rest.is_empty(), "{context} has surplus bytes");
        let mut rewritten = BytesMut::new();
        their_message
            .encode(&mut rewritten, version)
            .expect(&context);
        assert_eq!(written, rewritten, "{context}");

        let our_message = read(&rewritten.freeze());
        assert_eq!(write(&our_message), written, "{context}");
        let (mut ours, mut theirs) = (leaves(&our_message), leaves(&their_message));
        for &(old, new) in RENAMED.iter().filter(|(_, new)| ours.contains_key(*new)) {
            if let Some(values) = theirs.remove(old) {
                theirs.insert(new.into(), values);
            }
        }
        for &(flag, tag) in OWN_TAGS {
            let is_set = ours.remove(flag).is_some_and(|it| it == ["true"]);
            assert_eq!(theirs.remove(tag).is_some(), is_set, "{context} {flag}");
        }
        assert_agree(&ours, &theirs, &context);
        assert_agree(&theirs, &ours, &context);
    }
}

fn assert_agree(one: &Leaves, other: &Leaves, context: &str) {
    const DEFAULTS: &[&str] = &[
        "0",
        "-1",
        "false",
        "None",
        "\"\"",
        "00000000-0000-0000-0000-000000000000",
    ];
    for (path, values) in one {
        match other.get(path) {
            Some(other_values) => assert_eq!(values, other_values, "{context} {path}"),
            // A field of a version that only one side knows.
            None => assert!(
                values
                    .iter()
                    .all(|value| DEFAULTS.contains(&value.as_str())),
                "{context}: only one side has {path} = {values:?}"
            ),
        }
    }
}

fn compare_headers<
    R: Request + Default,
    TheirRequest: HeaderVersion,
    TheirResponse: HeaderVersion,
>(
    version: i16,
) where
    R::Response: Default,
{
    let mut frame = Bytes::from(encode_request(7, "test", version, &R::default()).to_vec());
    assert_eq!(frame.split_to(4), (frame.len() as u32).to_be_bytes()[..]);
    let (our_header, body) = RequestHeader::decode(&frame).unwrap();
    let header =
        theirs::RequestHeader::decode(&mut frame, TheirRequest::header_version(version)).unwrap();
    assert_eq!(frame, body);
    assert_eq!(
        (
            header.request_api_key,
            header.request_api_version,
            header.correlation_id
        ),
        (R::KEY.code(), version, 7)
    );
    assert_eq!(header.client_id.as_deref(), Some("test"));
    assert_eq!(
        our_header,
        RequestHeader {
            api_key: R::KEY,
            api_version: version,
            correlation_id: 7,
            client_id: "test".into()
        }
    );

    let response = R::Response::default();
    let mut frame = Bytes::from(encode_response::<R>(7, version, &response).to_vec()).slice(4..);
    let header =
        theirs::ResponseHeader::decode(&mut frame, TheirResponse::header_version(version)).unwrap();
    assert_eq!(header.correlation_id, 7);
    assert_eq!(frame, response_body::<R>(version, &response));
}

fn shared_versions<R: Request, Theirs: Message>() -> Vec<i16> {
    let known = Theirs::VERSIONS.min..=Theirs::VERSIONS.max;
    let shared: Vec<_> = R::VERSIONS
        .filter(|version| known.contains(version))
        .collect();
    assert!(!shared.is_empty());
    shared
}

macro_rules! tests {
    ($($code:literal $name:ident, $versions:expr, $flexible:expr, $request:ident => $response:ident;)*) => {$(
        #[test]
        #[allow(non_snake_case)]
        fn $name() {
            type Ours = ours::$request;
            assert_eq!(theirs::ApiKey::$name as i16, Ours::KEY.code());
            for version in shared_versions::<Ours, theirs::$request>() {
                compare_headers::<Ours, theirs::$request, theirs::$response>(version);
                compare::<Ours, theirs::$request>(
                    version,
                    |request| request_body(version, request),
                    |body| read_request(body, version).unwrap(),
                );
            }
            for version in shared_versions::<Ours, theirs::$response>() {
                compare::<ours::$response, theirs::$response>(
                    version,
                    |response| response_body::<Ours>(version, response),
                    |body| read_response::<Ours>(body, version).unwrap(),
                );
            }
        }
    )*};
}
ringlane_protocol::with_apis!(tests);

#[test]
fn subscriptions_and_assignments() {
    fn check<
        Ours: Sample + Debug + ringlane_protocol::Wire,
        Theirs: Decodable + Encodable + Debug,
    >() {
        for version in 0..=3_i16 {
            compare::<Ours, Theirs>(
                version,
                |message| ringlane_protocol::encode_embedded(version, message).slice(2..),
                |body| {
                    let bytes = [&version.to_be_bytes()[..], body].concat().into();
                    ringlane_protocol::decode_embedded(&bytes, &mut 4096)
                        .unwrap()
                        .1
                },
            );
        }
    }
    check::<ours::ConsumerProtocolSubscription, theirs::ConsumerProtocolSubscription>();
    check::<ours::ConsumerProtocolAssignment, theirs::ConsumerProtocolAssignment>();
}
