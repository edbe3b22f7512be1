//! One connection's task: it reads requests, starts them, and writes their responses in order.
//!
//! Produce requests overlap. Any other request starts when all before it have been answered, and
//! is answered before the next starts, as in Kafka.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::{pending, poll_fn};
use std::net::SocketAddr;
use std::pin::pin;
use std::rc::Rc;
use std::task::Poll;
use std::time::{Duration, Instant};

use futures::future::{Either, LocalBoxFuture, select};
use futures::poll;

use super::api::{self, Sessions};
use super::frames::Frames;
use super::outgoing::Outgoing;
use super::{Hangup, Incoming, Server};
use crate::runtime::{Signal, Stream, breathe, now, sleep, timeout};

/// Past this many unanswered requests, the socket is no longer read.
const MAX_IN_FLIGHT: usize = 1024;
/// Once no more can be read, requests that were already started get this long to be answered.
const LAST_RESPONSES: Duration = Duration::from_secs(1);
/// A little more than the send buffer that Kafka gives a connection.
const MAX_UNSENT_BYTES: usize = 128 << 10;
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// A response being made. It is polled only when those before it are ready.
pub(super) type Pending = LocalBoxFuture<'static, Result<Outgoing, Hangup>>;

/// What handlers know of their connection.
pub(super) struct Peer {
    pub server: Rc<Server>,
    pub address: SocketAddr,
    pub listener: usize,
    /// A node of the cluster, not a client.
    pub is_node: bool,
    pub sessions: RefCell<Sessions>,
}

struct Connection {
    peer: Rc<Peer>,
    stream: Stream,
    queue: RefCell<VecDeque<Pending>>,
    /// Started, and not yet written.
    in_flight: Cell<usize>,
    written: Signal,
    /// No more than this is waiting in the socket.
    most_unsent: Cell<usize>,
    last_active: Cell<Instant>,
}

pub(super) async fn run(
    server: Rc<Server>,
    Incoming {
        socket,
        listener,
        seat,
    }: Incoming,
) {
    let (shard, address) = (server.shard.clone(), socket.peer);
    shard.metrics.borrow_mut().connections += 1;
    let limit = shard.image().settings.max_connections as usize;
    let hangup = match Stream::new(socket) {
        Err(error) => error.into(),
        Ok(_) if seat.number > limit => {
            Hangup::because("too_many", format!("max.connections is {limit}"))
        }
        Ok(stream) => {
            let peer = Rc::new(Peer {
                server,
                address,
                listener,
                is_node: false,
                sessions: RefCell::default(),
            });
            let (queue, in_flight, written, most_unsent) = Default::default();
            Connection {
                peer,
                stream,
                queue,
                in_flight,
                written,
                most_unsent,
                last_active: Cell::new(now()),
            }
            .serve()
            .await
        }
    };
    let metrics = &mut *shard.metrics.borrow_mut();
    metrics.connections -= 1;
    if let Hangup::Dropped { reason, detail } = hangup {
        let so_far = metrics.dropped_connections.entry(reason).or_default();
        *so_far += 1;
        // A flood of bad connections must not flood the log.
        if *so_far <= 100 || so_far.is_power_of_two() {
            tracing::info!(client = %address, reason, detail, so_far, "closed a connection");
        }
    }
}

impl Connection {
    async fn serve(&self) -> Hangup {
        let reading = async {
            let Err(hangup) = self.read_requests().await;
            timeout(LAST_RESPONSES, self.until_in_flight(0)).await;
            hangup
        };
        let writing = async {
            let Err(hangup) = self.write_responses().await;
            hangup
        };
        // Writing is polled after reading every time, which is how it learns of new requests.
        let (reading, writing) = (pin!(reading), pin!(writing));
        match select(select(reading, writing), pin!(self.until_idle())).await {
            Either::Left((ended, _)) => ended.factor_first().0,
            Either::Right(_) => {
                Hangup::because("idle", "it was silent for connections.max.idle.ms")
            }
        }
    }

    async fn until_in_flight(&self, at_most: usize) {
        self.written.until(|| self.in_flight.get() <= at_most).await;
    }

    /// A client that has not read its last responses gets no other, which would hold memory while
    /// it waited for the socket. The kernel has no event for this that leaves writes unlimited.
    async fn until_caught_up(&self) -> Result<(), Hangup> {
        let mut pause = Duration::from_millis(1);
        while self.most_unsent.get() > MAX_UNSENT_BYTES {
            let unsent = self.stream.unsent_bytes()?;
            self.most_unsent.set(unsent);
            if unsent > MAX_UNSENT_BYTES {
                sleep(pause).await;
                pause = LONGEST_PAUSE.min(pause + pause / 4);
            }
        }
        Ok(())
    }

    async fn read_requests(&self) -> Result<std::convert::Infallible, Hangup> {
        let mut frames = Frames::new(&self.peer.server, &self.stream, &self.last_active);
        let mut may_overlap = true;
        loop {
            // Reading ahead is how a client that hangs up during a long poll is noticed.
            let size = frames.head().await?;
            self.until_in_flight(if may_overlap { MAX_IN_FLIGHT - 1 } else { 0 })
                .await;
            let started = api::start(&self.peer, frames.take(size).await?).await?;
            may_overlap = started.may_overlap;
            if !may_overlap {
                self.until_in_flight(0).await;
                self.until_caught_up().await?;
            }
            self.queue.borrow_mut().push_back(started.response);
            self.in_flight.update(|count| count + 1);
            breathe().await;
        }
    }

    async fn write_responses(&self) -> Result<std::convert::Infallible, Hangup> {
        loop {
            let next = || self.queue.borrow_mut().pop_front();
            let mut outgoing = poll_fn(|_| next().map_or(Poll::Pending, Poll::Ready))
                .await
                .await?;
            // One flush completes many requests, whose responses can share a write.
            let (mut count, mut outcome) = (1, Ok(()));
            while outcome.is_ok()
                && let Some(mut response) = next()
            {
                let Poll::Ready(ready) = poll!(&mut response) else {
                    self.queue.borrow_mut().push_front(response);
                    break;
                };
                outcome = ready.map(|ready| outgoing.extend(ready));
                count += 1;
            }
            self.most_unsent.update(|bytes| bytes + outgoing.bytes());
            outgoing.send(&self.stream, &self.last_active).await?;
            outcome?;
            self.in_flight.update(|in_flight| in_flight - count);
            self.written.notify();
        }
    }

    async fn until_idle(&self) {
        let Ok(limit_ms) = self
            .peer
            .server
            .shard
            .image()
            .settings
            .connections_max_idle_ms
            .try_into()
        else {
            return pending().await;
        };
        while let Some(left) =
            Duration::from_millis(limit_ms).checked_sub(now() - self.last_active.get())
        {
            sleep(left).await;
        }
    }
}
