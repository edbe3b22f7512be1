//! The streams of one shared connection, with no I/O.
//!
//! A small frame is sent at once while the connection has credit, which comes back as frames are received.
//! Any other is offered, and its bytes follow once its receiver asks for it. So the connection can always be
//! read, and a stream whose receiver has stalled holds up no other: at worst it uses up the credit, and the
//! others' frames take a round trip more. Unread frames never take more memory than the credit. HTTP/2 and
//! yamux give each stream a window, whose sum grows with the square of the shards.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind};
use std::task::{Poll, Waker};

use bytes::Bytes;
use ringlane_schema::peer::{StreamBatchT, StreamEventT, StreamOperation};

use crate::peer::protocol_error;

/// The most credit that one end gives.
pub const MAX_WINDOW_BYTES: usize = 1 << 20;
/// A larger frame is always offered. The round trip is then no longer than the frame takes to send.
const SMALL_FRAME_BYTES: usize = 64 << 10;
/// What a frame takes in its queue, besides its bytes.
const FRAME_OVERHEAD_BYTES: usize = 64;
/// Large frames take turns of this many bytes.
const CHUNK_BYTES: usize = 128 << 10;
const CHUNKS_PER_BATCH: usize = 4;
const EVENTS_PER_BATCH: usize = 1024;
pub const MAX_BATCH_BYTES: usize = MAX_WINDOW_BYTES + (CHUNKS_PER_BATCH + 1) * CHUNK_BYTES;
/// More than the links of one kind between two nodes of 256 shards.
const MAX_STREAMS: usize = 1 << 17;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct StreamId(u64);

enum Arrival {
    Small(Bytes),
    Offered { length: usize },
    Accepted { length: usize, buffer: Vec<u8> },
}

/// A frame that has been offered.
struct Departure {
    unsent: VecDeque<Bytes>,
    is_accepted: bool,
}

#[derive(Default)]
struct Stream {
    arrivals: VecDeque<Arrival>,
    departure: Option<Departure>,
    /// The other end has closed it.
    is_ended: bool,
    receiver: Option<Waker>,
    sender: Option<Waker>,
}

#[derive(Default)]
pub struct Streams {
    open: BTreeMap<StreamId, Stream>,
    last_id: u64,
    /// This end dialled, and so opens the streams.
    is_caller: bool,
    /// Each with the bytes that it carries.
    events: VecDeque<(StreamEventT, Vec<Bytes>)>,
    /// The streams that have an accepted frame to send, in turn.
    sending: VecDeque<StreamId>,
    /// What this end may send without an offer.
    credit: usize,
    /// What the other end may.
    granted: usize,
    /// What it gets with the next batch.
    owed: usize,
    window: usize,
    writer: Option<Waker>,
    failure: Option<ErrorKind>,
}

fn wake(waker: &mut Option<Waker>) {
    waker.take().into_iter().for_each(Waker::wake);
}

fn event(StreamId(stream): StreamId, operation: StreamOperation, length: usize) -> StreamEventT {
    StreamEventT {
        stream,
        length: length.try_into().expect("a frame's length has 32 bits"),
        operation,
    }
}

impl Arrival {
    fn length(&self) -> usize {
        match self {
            Self::Small(frame) => frame.len(),
            Self::Offered { length } | Self::Accepted { length, .. } => *length,
        }
    }

    fn is_whole(&self) -> bool {
        match self {
            Self::Small(_) => true,
            Self::Offered { .. } => false,
            Self::Accepted { length, buffer } => buffer.len() == *length,
        }
    }

    fn credit(&self) -> usize {
        match self {
            Self::Small(frame) => frame.len() + FRAME_OVERHEAD_BYTES,
            _ => 0,
        }
    }
}

impl Departure {
    fn take_chunk(&mut self, payload: &mut Vec<Bytes>) -> usize {
        let mut length = 0;
        while let Some(mut part) = self.unsent.pop_front_if(|_| length < CHUNK_BYTES) {
            if length + part.len() > CHUNK_BYTES {
                self.unsent.push_front(part.split_off(CHUNK_BYTES - length));
            }
            length += part.len();
            payload.push(part);
        }
        length
    }
}

impl Streams {
    /// `window` is the credit that the other end gets.
    pub fn new(is_caller: bool, window: usize) -> Self {
        assert!(window <= MAX_WINDOW_BYTES);
        Self {
            is_caller,
            window,
            owed: window,
            ..Self::default()
        }
    }

    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    /// Ends every stream. Frames that have arrived whole can still be received.
    pub fn fail(&mut self, kind: ErrorKind) {
        self.failure.get_or_insert(kind);
        self.events.clear();
        wake(&mut self.writer);
        for stream in self.open.values_mut() {
            wake(&mut stream.receiver);
            wake(&mut stream.sender);
        }
    }

    fn push(&mut self, event: StreamEventT, bytes: Vec<Bytes>) {
        if !self.has_failed() {
            self.events.push_back((event, bytes));
            wake(&mut self.writer);
        }
    }

    fn stream(&mut self, id: StreamId) -> &mut Stream {
        self.open
            .get_mut(&id)
            .expect("only its owner closes a stream")
    }

    pub fn open(&mut self) -> StreamId {
        assert!(self.is_caller);
        self.last_id += 1;
        let id = StreamId(self.last_id);
        self.open.insert(id, Stream::default());
        self.push(event(id, StreamOperation::Open, 0), Vec::new());
        id
    }

    pub fn close(&mut self, id: StreamId) {
        let stream = self.open.remove(&id).expect("a stream is closed once");
        self.give_back(stream.arrivals.iter().map(Arrival::credit).sum());
        if !stream.is_ended {
            self.push(event(id, StreamOperation::Close, 0), Vec::new());
        }
    }

    fn give_back(&mut self, credit: usize) {
        self.owed += credit;
        if self.is_credit_due() {
            wake(&mut self.writer);
        }
    }

    /// Less than this waits for a batch that is sent anyway.
    fn is_credit_due(&self) -> bool {
        self.owed > self.window / 4
    }

    /// The frame is on its way once [`Self::poll_sent`] is ready.
    pub fn send(&mut self, id: StreamId, mut parts: Vec<Bytes>) -> io::Result<()> {
        let (has_failed, stream) = (self.has_failed(), self.stream(id));
        if has_failed || stream.is_ended || stream.departure.is_some() {
            return Err(ErrorKind::BrokenPipe.into());
        }
        parts.retain(|part| !part.is_empty());
        let length: usize = parts.iter().map(Bytes::len).sum();
        if length <= SMALL_FRAME_BYTES && length + FRAME_OVERHEAD_BYTES <= self.credit {
            self.credit -= length + FRAME_OVERHEAD_BYTES;
            self.push(event(id, StreamOperation::Frame, length), parts);
        } else {
            self.stream(id).departure = Some(Departure {
                unsent: parts.into(),
                is_accepted: false,
            });
            self.push(event(id, StreamOperation::Offer, length), Vec::new());
        }
        Ok(())
    }

    pub fn poll_sent(&mut self, id: StreamId, waker: &Waker) -> Poll<io::Result<()>> {
        let (has_failed, stream) = (self.has_failed(), self.stream(id));
        if stream.departure.is_none() {
            Poll::Ready(Ok(()))
        } else if has_failed || stream.is_ended {
            Poll::Ready(Err(ErrorKind::BrokenPipe.into()))
        } else {
            stream.sender = Some(waker.clone());
            Poll::Pending
        }
    }

    pub fn poll_length(&mut self, id: StreamId, waker: &Waker) -> Poll<io::Result<usize>> {
        match self.stream(id).arrivals.front() {
            Some(arrival) => Poll::Ready(Ok(arrival.length())),
            None => self.wait_to_receive(id, waker),
        }
    }

    pub fn poll_frame(
        &mut self,
        id: StreamId,
        max_bytes: usize,
        waker: &Waker,
    ) -> Poll<io::Result<Bytes>> {
        let length = std::task::ready!(self.poll_length(id, waker))?;
        if length > max_bytes {
            let problem = format!("a frame of {length} bytes is past the limit of {max_bytes}");
            return Poll::Ready(Err(protocol_error(problem)));
        }
        let arrivals = &mut self.stream(id).arrivals;
        if let Arrival::Offered { .. } = arrivals[0] {
            let buffer = Vec::with_capacity(length);
            arrivals[0] = Arrival::Accepted { length, buffer };
            self.push(event(id, StreamOperation::Accept, 0), Vec::new());
        }
        let Some(arrival) = self.stream(id).arrivals.pop_front_if(|it| it.is_whole()) else {
            return self.wait_to_receive(id, waker);
        };
        self.give_back(arrival.credit());
        Poll::Ready(Ok(match arrival {
            Arrival::Small(frame) => frame,
            Arrival::Accepted { buffer, .. } => buffer.into(),
            Arrival::Offered { .. } => unreachable!("an offer is not whole"),
        }))
    }

    fn wait_to_receive<T>(&mut self, id: StreamId, waker: &Waker) -> Poll<io::Result<T>> {
        let (failure, stream) = (self.failure, self.stream(id));
        match failure.or(stream.is_ended.then_some(ErrorKind::UnexpectedEof)) {
            Some(kind) => Poll::Ready(Err(kind.into())),
            None => {
                stream.receiver = Some(waker.clone());
                Poll::Pending
            }
        }
    }

    /// The next packet to send, with its payload.
    pub fn poll_batch(&mut self, waker: &Waker) -> Poll<io::Result<(StreamBatchT, Vec<Bytes>)>> {
        if let Some(kind) = self.failure {
            return Poll::Ready(Err(kind.into()));
        }
        let (mut events, mut payload) = (Vec::new(), Vec::new());
        for (event, bytes) in (self.events).drain(..self.events.len().min(EVENTS_PER_BATCH)) {
            events.push(event);
            payload.extend(bytes);
        }
        let most_events = events.len() + CHUNKS_PER_BATCH;
        while let Some(id) = self.sending.pop_front_if(|_| events.len() < most_events) {
            let Some(stream) = self.open.get_mut(&id).filter(|it| !it.is_ended) else {
                continue;
            };
            let departure = stream.departure.as_mut().expect("it has been accepted");
            // An empty frame is whole as soon as it is accepted.
            if let length @ 1.. = departure.take_chunk(&mut payload) {
                events.push(event(id, StreamOperation::Chunk, length));
            }
            match stream.departure.take_if(|it| it.unsent.is_empty()) {
                Some(_) => wake(&mut stream.sender),
                None => self.sending.push_back(id),
            }
        }
        if events.is_empty() && !self.is_credit_due() {
            self.writer = Some(waker.clone());
            return Poll::Pending;
        }
        let credit = std::mem::take(&mut self.owed);
        self.granted += credit;
        let credit = credit as u32;
        Poll::Ready(Ok((StreamBatchT { events, credit }, payload)))
    }

    /// Adds the streams that the other end opens to `opened`, which the caller must close even after an error.
    pub fn take_in(
        &mut self,
        batch: StreamBatchT,
        mut payload: &[u8],
        opened: &mut Vec<StreamId>,
    ) -> io::Result<()> {
        self.credit += batch.credit as usize;
        if self.credit > MAX_WINDOW_BYTES {
            return Err(protocol_error("a node gives more credit than any has"));
        }
        for StreamEventT {
            stream,
            length,
            operation,
        } in batch.events
        {
            let (id, length) = (StreamId(stream), length as usize);
            let mut bytes = || {
                payload
                    .split_off(..length)
                    .ok_or("a stream's bytes are cut short")
            };
            let outcome = match operation {
                StreamOperation::Open => self.on_open(id).map(|()| opened.push(id)),
                StreamOperation::Frame => bytes().and_then(|bytes| self.on_frame(id, bytes)),
                StreamOperation::Offer => self.on_arrival(id, Arrival::Offered { length }),
                StreamOperation::Accept => self.on_accept(id),
                StreamOperation::Chunk => bytes().and_then(|bytes| self.on_chunk(id, bytes)),
                StreamOperation::Close => {
                    self.on_close(id);
                    Ok(())
                }
                _ => Err("a stream's event is of an unknown kind"),
            };
            outcome.map_err(protocol_error)?;
        }
        Ok(())
    }

    fn on_open(&mut self, id: StreamId) -> Result<(), &'static str> {
        if self.is_caller || id.0 <= self.last_id || self.open.len() >= MAX_STREAMS {
            return Err("a node opens a stream that it may not");
        }
        self.last_id = id.0;
        self.open.insert(id, Stream::default());
        Ok(())
    }

    fn on_frame(&mut self, id: StreamId, bytes: &[u8]) -> Result<(), &'static str> {
        // A copy, since a slice would keep the whole batch in memory.
        let arrival = Arrival::Small(Bytes::copy_from_slice(bytes));
        let left = self.granted.checked_sub(arrival.credit());
        self.granted = left.ok_or("a node sends more than its credit")?;
        self.on_arrival(id, arrival)
    }

    /// Like the other events, it may cross this end's closing of the stream.
    fn on_arrival(&mut self, id: StreamId, arrival: Arrival) -> Result<(), &'static str> {
        match self.open.get_mut(&id) {
            None => self.give_back(arrival.credit()),
            Some(stream) if stream.arrivals.back().is_some_and(|it| !it.is_whole()) => {
                return Err("a frame starts before the last has ended");
            }
            Some(stream) => {
                stream.arrivals.push_back(arrival);
                wake(&mut stream.receiver);
            }
        }
        Ok(())
    }

    fn on_accept(&mut self, id: StreamId) -> Result<(), &'static str> {
        if let Some(stream) = self.open.get_mut(&id) {
            let offered = stream.departure.as_mut().filter(|it| !it.is_accepted);
            offered
                .ok_or("a node accepts what was not offered")?
                .is_accepted = true;
            self.sending.push_back(id);
            wake(&mut self.writer);
        }
        Ok(())
    }

    fn on_chunk(&mut self, id: StreamId, bytes: &[u8]) -> Result<(), &'static str> {
        let Some(stream) = self.open.get_mut(&id) else {
            return Ok(());
        };
        match stream.arrivals.front_mut() {
            Some(Arrival::Accepted { length, buffer }) if buffer.len() + bytes.len() <= *length => {
                buffer.extend_from_slice(bytes);
                if buffer.len() == *length {
                    wake(&mut stream.receiver);
                }
                Ok(())
            }
            _ => Err("a node sends what was not accepted"),
        }
    }

    fn on_close(&mut self, id: StreamId) {
        if let Some(stream) = self.open.get_mut(&id) {
            stream.is_ended = true;
            wake(&mut stream.receiver);
            wake(&mut stream.sender);
        }
    }

    /// The memory of frames that have arrived, in whole or in part, and have not been received.
    #[cfg(test)]
    pub fn held_bytes(&self) -> usize {
        let held = |arrival: &Arrival| match arrival {
            Arrival::Accepted { length, .. } => *length,
            other => other.credit(),
        };
        self.open
            .values()
            .flat_map(|it| &it.arrivals)
            .map(held)
            .sum()
    }
}
