//! Two ends of a shared connection, joined in memory.

use std::collections::VecDeque;
use std::task::{Poll, Waker};

use bytes::Bytes;
use fastrand::Rng;
use ringlane_schema::peer::{StreamBatchT, StreamEventT, StreamOperation};

use super::streams::{MAX_BATCH_BYTES, StreamId, Streams};
use super::*;

const WINDOW: usize = 8 << 10;
const IDLE: &Waker = Waker::noop();

struct Pair([Streams; 2]);

impl Pair {
    fn with_streams(count: usize) -> (Self, Vec<StreamId>) {
        let mut pair = Self([Streams::new(true, WINDOW), Streams::new(false, WINDOW)]);
        let ids = (0..count).map(|_| pair.0[0].open()).collect();
        pair.settle();
        (pair, ids)
    }

    /// False if that end has nothing to send.
    fn pass(&mut self, from: usize) -> bool {
        let Poll::Ready(Ok((batch, payload))) = self.0[from].poll_batch(IDLE) else {
            return false;
        };
        let payload = payload.concat();
        assert!(payload.len() + 16 * batch.events.len() + 100 < MAX_BATCH_BYTES);
        (self.0[1 - from].take_in(batch, &payload, &mut Vec::new())).unwrap();
        true
    }

    fn settle(&mut self) {
        while self.pass(0) | self.pass(1) {}
    }

    fn send(&mut self, id: StreamId, length: usize) {
        self.0[0].send(id, vec![vec![7; length].into()]).unwrap();
        self.settle();
    }

    fn receive(&mut self, id: StreamId) -> Result<usize, ErrorKind> {
        loop {
            if let Poll::Ready(frame) = self.0[1].poll_frame(id, usize::MAX, IDLE) {
                return frame.map(|it| it.len()).map_err(|it| it.kind());
            }
            assert!(self.pass(0) | self.pass(1), "the frame never comes");
        }
    }
}

#[test]
fn stalled_streams_hold_no_more_than_the_window_and_block_no_other() {
    let (mut pair, ids) = Pair::with_streams(1001);
    for &stalled in &ids[1..] {
        while pair.0[0].poll_sent(stalled, IDLE).is_ready() {
            pair.send(stalled, 100);
            assert!(pair.0[1].held_bytes() <= WINDOW);
        }
    }
    for length in [0, 1, 100, 3 << 20] {
        pair.send(ids[0], length);
        assert_eq!(pair.receive(ids[0]), Ok(length));
        pair.settle();
    }
}

#[test]
fn a_large_frame_tells_its_length_and_stays_with_its_sender_until_it_is_received() {
    let (mut pair, ids) = Pair::with_streams(1);
    pair.send(ids[0], 1 << 20);
    let length = pair.0[1].poll_length(ids[0], IDLE);
    assert!(matches!(length, Poll::Ready(Ok(0x10_0000))));
    let refused = pair.0[1].poll_frame(ids[0], 1000, IDLE);
    assert!(matches!(refused, Poll::Ready(Err(_))));
    pair.settle();
    assert_eq!(pair.0[1].held_bytes(), 0);
    assert!(pair.0[0].poll_sent(ids[0], IDLE).is_pending());
    assert_eq!(pair.receive(ids[0]), Ok(1 << 20));
}

#[test]
fn credit_comes_back_from_frames_that_are_received_or_closed_upon() {
    let (mut pair, ids) = Pair::with_streams(100);
    for (turn, id) in ids.into_iter().enumerate() {
        pair.0[0].send(id, vec![vec![0; 1000].into()]).unwrap();
        assert!(pair.0[0].poll_sent(id, IDLE).is_ready(), "it was offered");
        match turn % 3 {
            0 => assert_eq!(pair.receive(id), Ok(1000)),
            1 => pair.settle(),
            _ => {}
        }
        pair.0[1].close(id);
        pair.settle();
    }
}

#[test]
fn frames_that_have_arrived_outlast_their_stream_and_their_connection() {
    let (mut pair, ids) = Pair::with_streams(2);
    ids.iter().for_each(|&id| pair.send(id, 5));
    pair.0[0].close(ids[0]);
    pair.settle();
    assert_eq!(pair.receive(ids[0]), Ok(5));
    assert_eq!(pair.receive(ids[0]), Err(ErrorKind::UnexpectedEof));
    pair.0[1].fail(ErrorKind::TimedOut);
    assert_eq!(pair.receive(ids[1]), Ok(5));
    assert_eq!(pair.receive(ids[1]), Err(ErrorKind::TimedOut));
}

#[test]
fn each_stream_delivers_its_frames_whole_and_in_order_in_both_directions() {
    for seed in 0..10 {
        let ((mut pair, ids), mut random) = (Pair::with_streams(4), Rng::with_seed(seed));
        let source = Bytes::from_iter(std::iter::repeat_with(|| random.u8(..)).take(1 << 19));
        let mut expected: BTreeMap<_, VecDeque<Bytes>> = BTreeMap::new();
        let mut received = 0;
        while received < 300 {
            let (end, id) = (random.usize(..2), *random.choice(&ids).unwrap());
            match random.u8(..3) {
                0 if pair.0[end].poll_sent(id, IDLE).is_ready() => {
                    let length = random.usize(..source.len()) >> random.u8(..20);
                    let frame = source.slice(source.len() - length..);
                    let cut = random.usize(..=length);
                    let parts = vec![frame.slice(..cut), frame.slice(cut..)];
                    pair.0[end].send(id, parts).unwrap();
                    expected.entry((1 - end, id)).or_default().push_back(frame);
                }
                1 => {
                    if let Poll::Ready(frame) = pair.0[end].poll_frame(id, usize::MAX, IDLE) {
                        assert!(frame.ok() == expected.get_mut(&(end, id)).unwrap().pop_front());
                        received += 1;
                    }
                }
                _ => drop(pair.pass(end)),
            }
        }
    }
}

#[test]
fn what_no_node_would_send_is_an_error() {
    use StreamOperation as Op;
    let cases: [&[(Op, usize)]; 7] = [
        &[(Op::Open, 0)],
        &[(Op::Frame, WINDOW)],
        &[(Op::Frame, 3 * WINDOW)],
        &[(Op::Accept, 0)],
        &[(Op::Offer, 1), (Op::Chunk, 1)],
        &[(Op::Offer, 1), (Op::Offer, 1)],
        &[(Op(99), 0)],
    ];
    for case in cases {
        let event = |&(operation, length): &(Op, usize)| StreamEventT {
            stream: 1,
            length: length as u32,
            operation,
        };
        let batch = StreamBatchT {
            events: case.iter().map(event).collect(),
            credit: 0,
        };
        let outcome =
            Pair::with_streams(1).0.0[1].take_in(batch, &[0; 2 * WINDOW], &mut Vec::new());
        assert!(outcome.is_err(), "{case:?}");
    }
}

#[test]
fn links_past_the_first_few_share_a_fixed_number_of_connections() {
    let sharing = Sharing::new(LinkLimits::DEFAULT);
    let (jobs, dials) = ringlane_runtime::inbox();
    sharing.start(jobs, Budget::new(1 << 20));
    let route = |connection_kind, may_share| {
        let hello = HelloT {
            connection_kind,
            ..HelloT::default()
        };
        sharing.route(&hello, "", may_share)
    };
    use ConnectionKind as Kind;
    let kinds = [
        Kind::Live,
        Kind::Refill,
        Kind::Throttled,
        Kind::Calls,
        Kind::Repair,
    ];
    let links = Vec::from_iter((0..64 * 64).flat_map(|_| kinds.map(|kind| route(kind, true))));
    let direct = links.iter().filter(|it| matches!(it, Route::Direct(_)));
    let connections = direct.count() + std::iter::from_fn(|| dials.try_next()).count();
    assert_eq!(
        2 * (connections + UNSHARED_CONNECTIONS),
        LinkLimits::DEFAULT.connections_with_one(1)
    );
    assert!(matches!(route(Kind::Live, false), Route::Direct(_)));
    drop(links);
    assert!(matches!(route(Kind::Live, true), Route::Direct(_)));
}
