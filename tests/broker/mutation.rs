//! Seeded requests of every served API and version: odd values in every field, then changed bytes.

use std::collections::BTreeSet;
use std::io::Write;
use std::time::Duration;

use bytes::Bytes;
use ringlane_protocol::batch::{Batch, Compression, Serial};
use ringlane_protocol::messages::*;
use ringlane_protocol::{ApiKey, ErrorCode, Records, Request, decode_response, encode_request};
use uuid::Uuid;

use crate::support::*;

const REQUESTS_PER_API: usize = 240;
/// Some requests ask to wait, which the test does not.
const WAIT: Duration = Duration::from_millis(30);

/// Values that often name something real, so that requests get past their first checks.
pub struct Source {
    pub random: fastrand::Rng,
    pub topic_id: Uuid,
}

impl Source {
    fn pick<T: Copy>(&mut self, usual: &[T], odd: &[T]) -> T {
        let choices = if self.random.u8(..5) == 0 { odd } else { usual };
        choices[self.random.usize(..choices.len())]
    }

    fn number(&mut self, field: &str, min: i64, max: i64) -> i64 {
        let usual: &[i64] = match field {
            "resource_type" => &[2, 2, 4, 32],
            "session_timeout_ms" | "rebalance_timeout_ms" => &[20],
            "key_type" => &[0],
            _ => &[-1, 0, 0, 1, 1, 2],
        };
        self.pick(usual, &[min, min + 1, -3, -2, 100, max - 1, max])
    }

    fn text(&mut self, field: &str) -> String {
        let usual: &[&str] = match field {
            "name" => &["t", "t", "t", "u", "segment.ms", "retention.bytes"],
            "value" => &["1", "-1", "9223372036854775807", "compact"],
            "member_id" => &["", "m"],
            "protocol_type" => &["consumer"],
            "server_assignor" => &["uniform", "range"],
            _ => &["t"],
        };
        let long = "é".repeat(16_383);
        let odd = ["", "..", "(", "\0", "1", "__consumer_offsets", &long];
        self.pick(usual, &odd).into()
    }

    /// With a true checksum, whatever else is wrong.
    fn batch(&mut self) -> Bytes {
        let mut producer = idempotent(Odd::odd(self, ""), Odd::odd(self, ""));
        producer.epoch = Odd::odd(self, "");
        let codec = self.pick(&Compression::ALL, &Compression::ALL);
        let mut bytes = batch_with(codec, producer, ["a", "b"]).to_vec();
        if self.random.bool() {
            self.mutate(&mut bytes);
        }
        let bytes = Bytes::from(bytes);
        Batch::parse(&bytes).map_or(bytes, |mut batch| {
            batch.seal();
            batch.to_bytes()
        })
    }

    fn mutate(&mut self, bytes: &mut Vec<u8>) {
        for _ in 0..self.random.usize(1..4) {
            let Some(last) = bytes.len().checked_sub(1) else {
                return;
            };
            let (place, byte) = (self.random.usize(..=last), self.random.u8(..));
            match self.random.u8(..6) {
                0 => bytes.truncate(place),
                1 => bytes.insert(place, byte),
                2 => bytes[place..=last.min(place + 3)].fill(0xff),
                3 => bytes[place] = byte,
                _ => bytes[place] ^= 1 << (byte % 8),
            }
        }
    }
}

pub trait Odd {
    fn odd(source: &mut Source, field: &str) -> Self;
}

macro_rules! odd {
    ($source:ident, $field:ident; $($type:ty => $value:expr,)*) => {$(
        impl Odd for $type {
            #[allow(unused_variables, reason = "most types are the same in any field")]
            fn odd($source: &mut Source, $field: &str) -> Self {
                $value
            }
        }
    )*};
}

odd! { source, field;
    bool => source.random.bool(),
    i8 => source.number(field, i8::MIN.into(), i8::MAX.into()) as i8,
    i16 => source.number(field, i16::MIN.into(), i16::MAX.into()) as i16,
    u16 => source.random.u16(..),
    i32 => source.number(field, i32::MIN.into(), i32::MAX.into()) as i32,
    i64 => source.number(field, i64::MIN, i64::MAX),
    f64 => source.pick(&[1.0], &[f64::NAN, f64::INFINITY, -1.0]),
    Uuid => source.pick(&[source.topic_id], &[Uuid::nil(), Uuid::max()]),
    String => source.text(field),
    Bytes => source.batch(),
    ErrorCode => ErrorCode(Odd::odd(source, field)),
    Serial => Serial(Odd::odd(source, field)),
    Records => Records(vec![source.batch()]),
}

impl<T: Odd> Odd for Option<T> {
    fn odd(source: &mut Source, field: &str) -> Self {
        (source.random.u8(..3) > 0).then(|| T::odd(source, field))
    }
}

impl<T: Odd> Odd for Vec<T> {
    fn odd(source: &mut Source, field: &str) -> Self {
        let count = source.pick(&[0, 1, 1, 1, 2], &[0, 4]);
        (0..count).map(|_| T::odd(source, field)).collect()
    }
}

/// The product's declarations are read a second time, by a macro that implements [`Odd`].
#[allow(unused_imports, dead_code)]
#[path = "../../src/protocol/messages/mod.rs"]
mod messages;

mod declare {
    macro_rules! structs {
        ($(
            $(#[$doc:meta])*
            $name:ident {$(
                $(#[$field_doc:meta])*
                $field:ident: $type:ty $([$($versions:tt)*])? $(= $default:expr)?,
            )*}
        )*) => {$(
            impl $crate::mutation::Odd for ringlane_protocol::messages::$name {
                #[allow(unused_variables, reason = "a message may have no fields")]
                fn odd(source: &mut $crate::mutation::Source, _: &str) -> Self {
                    Self { $($field: $crate::mutation::Odd::odd(source, stringify!($field)),)* }
                }
            }
        )*};
    }
    pub(super) use structs;
    pub(super) use structs as empty;
}

/// Returns whether a response came, which must then be well formed.
fn try_one<R: Request + Odd>(broker: &mut Broker, source: &mut Source) -> bool {
    let version = source.random.i16(R::VERSIONS);
    let frame = encode_request(1, "", version, &R::odd(source, "")).to_vec();
    // The size, the API, its version and the correlation id stay true.
    let (head, mut body) = (&frame[4..12], frame[12..].to_vec());
    if source.random.u8(..3) == 0 {
        source.mutate(&mut body);
    }
    let size = ((head.len() + body.len()) as i32).to_be_bytes();
    let mut client = Client::connect(broker.address())
        .unwrap_or_else(|_| panic!("the broker ended at {}: {}", R::KEY, broker.wait_exit()));
    client.set_patience(WAIT);
    let sent = client.stream.write_all(&[&size, head, &body].concat());
    let response = sent.and_then(|()| client.receive_frame());
    let mut budget = usize::MAX;
    response.is_ok_and(|frame| {
        decode_response::<R>(&frame, version, &mut budget)
            .unwrap()
            .0
            == 1
    })
}

macro_rules! dispatch {
    ($($code:literal $name:ident, $versions:expr, $flexible:expr, $request:ident => $response:ident;)*) => {
        fn try_api(api: ApiKey, broker: &mut Broker, source: &mut Source) -> bool {
            match api {
                $(ApiKey::$name => try_one::<$request>(broker, source),)*
                _ => panic!("{api} is advertised, but is not one of Kafka's"),
            }
        }
    };
}
ringlane_protocol::with_apis!(dispatch);

/// `MUTATION_SEED` tries other requests.
#[test]
fn no_request_ends_the_broker_or_spoils_its_data() {
    let seed = std::env::var("MUTATION_SEED").map_or(1, |seed| seed.parse().unwrap());
    let mut broker = Broker::started(&[
        "--shards=2",
        "--memory=128MiB",
        "--set=group.initial.rebalance.delay.ms=0",
        "--set=group.min.session.timeout.ms=1",
        "--set=log.retention.check.interval.ms=50",
        "--set=log.cleaner.backoff.ms=50",
    ]);
    let mut client = broker.client();
    client.create_topic("bystander", 1, &[]);
    client.produce("bystander", 0, batch(["safe"])).unwrap();
    let served = client.call(&ApiVersionsRequest::default()).api_keys;
    let api = |served: &ApiVersion| ApiKey::from_code(served.api_key).unwrap();
    let mut unanswered: BTreeSet<_> = served.iter().map(api).collect();
    let mut source = Source {
        random: fastrand::Rng::with_seed(seed),
        topic_id: Uuid::nil(),
    };
    for _ in 0..REQUESTS_PER_API {
        // It may have been deleted.
        client.call(&create_topic_request("t", 2, 1, &[]));
        client.call(&produce_request("t", 1, [(0, batch(["a"]))]));
        source.topic_id = client.topic("t").topic_id;
        for api in served.iter().map(api) {
            if try_api(api, &mut broker, &mut source) {
                unanswered.remove(&api);
            }
        }
    }
    assert!(unanswered.is_empty(), "{unanswered:?}");
    assert!(broker.peak_rss_bytes() <= 160 << 20);

    // Whatever it accepted, it must be able to read back. Offsets are committed only now, because
    // deleting their topic is a valid request.
    let groups = || (0..32).map(|n| format!("bystander-{n}"));
    groups().for_each(|group| client.commit(&group, "bystander", 0, 1));
    broker.kill_and_start();
    let mut client = broker.client();
    assert_eq!(client.values("bystander", 0), ["safe"]);
    groups().for_each(|group| assert_eq!(client.committed(&group, "bystander", 0), 1));
    assert!(!broker.log().contains("ERROR"));
}
