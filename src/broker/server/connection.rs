//! One connection's task: it reads requests, starts them, and writes their responses in order.
//!
//! Produce requests overlap. Any other request starts when all before it have been answered, and
//! is answered before the next starts, as in Kafka.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::convert::Infallible;
use std::future::{pending, poll_fn};
use std::net::{IpAddr, SocketAddr};
use std::pin::pin;
use std::rc::Rc;
use std::task::Poll;
use std::time::{Duration, Instant};

use futures::future::{LocalBoxFuture, select};
use futures::poll;

use super::accept::Seat;
use super::api::{self, Sessions, SharedTopics, Started};
use super::frames::Frames;
use super::login::{self, Login};
use super::outgoing::Outgoing;
use super::stranded::{Activity, until_stranded};
use super::throttle::{self, Throttle};
use super::{Hangup, Incoming, Server};
use ringlane_common::config::BrokerSettings;
use ringlane_common::security::{Channel, Principal};
use ringlane_runtime::{
    Signal, now, race, sleep, timeout, timeout_at, wait_for_turn, yield_if_due,
};

/// Past this many unanswered requests, the socket is no longer read.
const MAX_IN_FLIGHT: usize = 1024;
/// Once no more can be read, requests that were already started get this long to be answered.
const LAST_RESPONSES: Duration = Duration::from_secs(1);
/// A little more than the send buffer that Kafka gives a connection.
const MAX_UNSENT_BYTES: usize = 128 << 10;
/// After reading this much, a connection lets the shard's other work go first.
const TURN_BYTES: usize = 128 << 10;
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
    pub login: Login,
    pub throttle: Throttle,
    pub shared_topics: SharedTopics,
    pub activity: Activity,
}

impl Peer {
    pub fn new(server: Rc<Server>, address: SocketAddr, listener: usize, login: Login) -> Self {
        Self {
            server,
            address,
            listener,
            is_node: false,
            sessions: RefCell::default(),
            login,
            throttle: Throttle::default(),
            shared_topics: SharedTopics::default(),
            activity: Activity::default(),
        }
    }
}

struct Connection {
    peer: Rc<Peer>,
    stream: Channel,
    queue: RefCell<VecDeque<Pending>>,
    /// Started, and not yet written.
    in_flight: Cell<usize>,
    written: Signal,
    /// No more than this is waiting in the socket.
    most_unsent: Cell<usize>,
    last_active: Cell<Instant>,
}

pub(super) async fn run(server: Rc<Server>, incoming: Incoming) {
    let (shard, address) = (server.shard.clone(), incoming.socket.peer);
    shard.metrics.borrow_mut().connections += 1;
    let Err(hangup) = admit_and_serve(server, incoming).await;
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

fn check_seat(seat: &Seat, address: IpAddr, settings: &BrokerSettings) -> Result<(), Hangup> {
    let (in_all, per_address) = (
        settings.max_connections,
        settings.max_connections_from(address),
    );
    if seat.number > in_all as usize {
        Err(Hangup::because(
            "too_many",
            format!("max.connections is {in_all}"),
        ))
    } else if seat.number_at_address > per_address as usize {
        Err(Hangup::because(
            "too_many",
            format!("max.connections.per.ip is {per_address} for its address"),
        ))
    } else {
        Ok(())
    }
}

fn too_slow() -> Hangup {
    Hangup::because(
        "login",
        "it did not finish TLS and SASL within connection.setup.timeout.ms",
    )
}

async fn admit_and_serve(server: Rc<Server>, incoming: Incoming) -> Result<Infallible, Hangup> {
    let Incoming {
        socket,
        listener,
        entrance,
        seat,
    } = incoming;
    let (address, settings) = (socket.peer, server.shard.image().settings.clone());
    check_seat(&seat, address.ip(), &settings)?;
    let setup_ends = now() + Duration::from_millis(settings.connection_setup_timeout_ms as u64);
    let stream = entrance.open(socket, entrance.hasher.is_none())?;
    timeout_at(setup_ends, stream.handshake())
        .await
        .ok_or_else(too_slow)??;
    let principal = match stream.subject().transpose()? {
        Some(subject) => Principal::new(&subject, address.ip()),
        None => Principal::anonymous(address.ip()),
    };
    let login = Login::new(principal, entrance.hasher);
    let (queue, in_flight, written, most_unsent) = Default::default();
    let connection = Connection {
        peer: Rc::new(Peer::new(server, address, listener, login)),
        stream,
        queue,
        in_flight,
        written,
        most_unsent,
        last_active: Cell::new(now()),
    };
    Err(connection.serve(setup_ends).await)
}

impl Connection {
    async fn serve(&self, setup_ends: Instant) -> Hangup {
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
        let traffic = async { select(reading, writing).await.factor_first().0 };
        let watch = async {
            let login = &self.peer.login;
            if timeout_at(setup_ends, self.written.until(|| !login.is_unknown()))
                .await
                .is_none()
            {
                return too_slow();
            }
            self.until_idle().await;
            Hangup::because("idle", "it was silent for connections.max.idle.ms")
        };
        let stranded = until_stranded(&self.peer.server.shard, &self.peer.activity);
        race(traffic, race(watch, stranded)).await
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

    async fn read_requests(&self) -> Result<Infallible, Hangup> {
        let mut frames = Frames::new(&self.peer.server, &self.stream, &self.last_active);
        let (mut may_overlap, mut bytes_in_turn) = (true, 0);
        loop {
            // Reading ahead is how a client that hangs up during a long poll is noticed.
            let login = &self.peer.login;
            frames.allow_tokens(login.is_unknown());
            let size = frames.head().await?;
            self.peer.activity.requests.update(|count| count + 1);
            // These waits can be long, so the rest of the frame is left in the socket meanwhile.
            let is_produce = frames.is_produce();
            self.until_in_flight(if may_overlap && is_produce {
                MAX_IN_FLIGHT - 1
            } else {
                0
            })
            .await;
            if !is_produce {
                self.until_caught_up().await?;
            }
            if bytes_in_turn >= TURN_BYTES {
                bytes_in_turn = 0;
                wait_for_turn().await;
            }
            bytes_in_turn += size;
            if self.peer.throttle.is_paused() {
                throttle::sit_out(&self.peer).await;
            }
            if !login.is_open() {
                let limit = self
                    .peer
                    .server
                    .shard
                    .image()
                    .settings
                    .sasl_server_max_receive_size;
                if size > limit as usize {
                    let detail = format!(
                        "before its login, a request announces {size} bytes, but sasl.server.max.receive.size is {limit}"
                    );
                    return Err(Hangup::because("too_large", detail));
                }
            }
            let oversize = frames.oversize(size);
            let frame = match oversize {
                None => frames.take(size).await?,
                Some(oversize) => Box::pin(oversize.read_produce(&mut frames)).await?,
            };
            let started = match login.expects_bare_token() {
                true => Started {
                    response: Box::pin(login::answer_bare_token(self.peer.clone(), frame)),
                    may_overlap: false,
                },
                false => api::start(&self.peer, frame, oversize).await?,
            };
            may_overlap = started.may_overlap;
            self.queue.borrow_mut().push_back(started.response);
            self.in_flight.update(|count| count + 1);
            yield_if_due().await;
        }
    }

    async fn write_responses(&self) -> Result<Infallible, Hangup> {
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
            if self.peer.login.has_failed() {
                return Err(login::failure());
            }
            self.in_flight.update(|in_flight| in_flight - count);
            (self.peer.activity.responses).update(|before| before + count as u64);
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
