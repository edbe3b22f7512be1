//! One connection's task: it reads requests, starts them, and writes their responses in order.
//!
//! Produce requests are pipelined. Any other request starts when all before it have been answered,
//! and is answered before the next starts, as in Kafka.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::convert::Infallible;
use std::future::{pending, poll_fn};
use std::net::{IpAddr, SocketAddr};
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::future::{LocalBoxFuture, select};
use futures::{FutureExt, poll};
use ringlane_common::config::BrokerSettings;
use ringlane_common::security::{Channel, Principal};
use ringlane_runtime::{
    Accepted, Signal, now, race, sleep, timeout, timeout_at, wait_for_turn, yield_if_due,
};

use super::acceptor::{ConnectionPermit, NewConnection};
use super::api::{self, StartedRequest};
use super::authenticator::Authenticator;
use super::close_reason::CloseReason;
use super::connection_context::ConnectionContext;
use super::frames::FrameReader;
use super::handover::MovingConnection;
use super::isolation::until_unserviceable;
use super::outgoing::Outgoing;
use super::{ListenerSecurity, Server, authenticator, connection_rate, shown, throttle};
use crate::audit::Actor;
use crate::shard::Shard;

/// Past this many unanswered requests, the socket is no longer read.
const MAX_IN_FLIGHT: usize = 1024;
/// After reading has ended, the requests in flight get this long to be answered.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a connection whose login has been revoked waits for the response to the request that did so.
const OWN_CHANGE_TIMEOUT: Duration = Duration::from_secs(30);
/// A little more than the send buffer that Kafka gives a connection.
const MAX_UNSENT_BYTES: usize = 128 << 10;
/// After reading this much, a connection lets the shard's other work go first.
const TURN_BYTES: usize = 128 << 10;
/// The longest pause between two checks of the socket's send queue.
const MAX_DRAIN_CHECK_INTERVAL: Duration = Duration::from_millis(500);

/// A response in progress. It is polled only when the responses before it are ready.
pub(super) type PendingResponse = LocalBoxFuture<'static, Result<Outgoing, CloseReason>>;

struct Connection {
    context: Rc<ConnectionContext>,
    stream: Channel,
    queue: RefCell<VecDeque<PendingResponse>>,
    /// Requests that have been started, and whose responses are not yet written.
    in_flight: Cell<usize>,
    written: Signal,
    /// At least the number of bytes in the socket's send queue. It saves asking the kernel for each
    /// request.
    unsent_upper_bound: Cell<usize>,
    last_active: Cell<Instant>,
}

/// Why a shard stops serving a connection.
enum End {
    Closed(CloseReason),
    /// It has no request in flight, and goes to this shard with the bytes that have been read from it.
    Moves(usize, Bytes),
}

pub(super) async fn run(server: Rc<Server>, new_connection: NewConnection) {
    let (shard, address) = (server.shard.clone(), new_connection.socket.peer);
    let serve = pin!(admit_and_serve(server, new_connection));
    counted(&shard, address, serve).await;
}

/// Goes on with a connection that another shard has served so far.
pub(super) async fn resume(server: Rc<Server>, moving: MovingConnection) {
    let (shard, address) = (server.shard.clone(), moving.address);
    let serve = pin!(async move {
        let mut context =
            ConnectionContext::new(server, address, moving.listener, moving.login.into());
        context.affinity.home = moving.home;
        let connection = Connection::new(context, moving.channel.attach()?);
        (connection.serve(now(), moving.unread, moving.permit)).await
    });
    counted(&shard, address, serve).await;
}

/// Keeps the shard's metrics of connections. `serve` returns `Ok` if the connection has moved on. It is borrowed,
/// because an `async fn` would store a future that it owns twice.
async fn counted(
    shard: &Shard,
    address: SocketAddr,
    serve: Pin<&mut impl Future<Output = Result<(), CloseReason>>>,
) {
    shard.metrics.borrow_mut().connections += 1;
    let outcome = serve.await;
    let metrics = &mut *shard.metrics.borrow_mut();
    metrics.connections -= 1;
    let Err(reason) = outcome else {
        metrics.moved_connections += 1;
        return;
    };
    if let Some(label) = reason.label() {
        let so_far = metrics.dropped_connections.entry(label).or_default();
        *so_far += 1;
        // A flood of bad connections must not flood the log.
        if *so_far <= 100 || so_far.is_power_of_two() {
            let detail = reason.to_string();
            tracing::info!(client = %address, reason = label, detail, so_far, "closed a connection");
        }
    }
}

fn check_connection_limits(
    permit: &ConnectionPermit,
    address: IpAddr,
    settings: &BrokerSettings,
) -> Result<(), CloseReason> {
    let (max_total, max_per_address) = (
        settings.max_connections,
        settings.max_connections_from(address),
    );
    if permit.total_connections > max_total as usize {
        Err(CloseReason::TooManyConnections(format!(
            "max.connections is {max_total}"
        )))
    } else if permit.connections_from_address > max_per_address as usize {
        Err(CloseReason::TooManyConnections(format!(
            "max.connections.per.ip is {max_per_address} for its address"
        )))
    } else {
        Ok(())
    }
}

async fn admit_and_serve(
    server: Rc<Server>,
    new_connection: NewConnection,
) -> Result<(), CloseReason> {
    let NewConnection {
        socket,
        listener,
        security,
        mut permit,
    } = new_connection;
    let (address, settings) = (socket.peer, server.shard.image().settings.clone());
    check_connection_limits(&permit, address.ip(), &settings)?;
    let pool = &server.shard.pools.connections;
    if !pool.has_room(security.connection_bytes()) {
        pool.note_shortage();
        let detail = "--memory has no room for another connection";
        return Err(CloseReason::TooManyConnections(detail.into()));
    }
    permit.memory = Some(pool.overdraw(security.connection_bytes()));
    // Boxed, so that an open connection's task does not keep the room for this.
    let (connection, setup_deadline) =
        Box::pin(set_up(server, socket, listener, security, settings)).await?;
    connection.serve(setup_deadline, Bytes::new(), permit).await
}

/// Also returns the time by which the client must have logged in.
async fn set_up(
    server: Rc<Server>,
    socket: Accepted,
    listener: usize,
    security: ListenerSecurity,
    settings: Arc<BrokerSettings>,
) -> Result<(Connection, Instant), CloseReason> {
    let address = socket.peer;
    connection_rate::admit(&server, address.ip()).await?;
    // In a storm of new connections, the work of established ones goes on between any two.
    wait_for_turn().await;
    let deadline = now() + Duration::from_millis(settings.connection_setup_timeout_ms as u64);
    let mut stream = security.open(
        socket,
        security.verifiers.is_none(),
        &server.shard.pools.tls,
    )?;
    let certified = timeout_at(
        deadline,
        certified_principal(&mut stream, &security, address.ip(), &settings),
    )
    .await;
    let certified = certified.ok_or(CloseReason::SetupTimedOut)?;
    let audit = |user, outcome| {
        server.audit_login(
            || Actor::client(user, address, server.listener_name(listener)),
            "SSL",
            outcome,
        )
    };
    match &certified {
        Ok(Some(principal)) => audit(principal.user(), Ok(principal)),
        Err(reason @ (CloseReason::Tls(_) | CloseReason::UnmappedSubject(_))) => {
            audit("", Err(reason.to_string()))
        }
        _ => {}
    }
    let principal = certified?.unwrap_or_else(|| Principal::anonymous(address.ip()));
    let authenticator = Authenticator::new(principal, security.verifiers);
    let context = ConnectionContext::new(server, address, listener, authenticator);
    Ok((Connection::new(context, stream), deadline))
}

/// Runs the TLS handshake, if the listener has TLS. `None` if the client has shown no certificate.
async fn certified_principal(
    stream: &mut Channel,
    security: &ListenerSecurity,
    address: IpAddr,
    settings: &BrokerSettings,
) -> Result<Option<Principal>, CloseReason> {
    if let Some(workers) = &security.handshakes {
        stream.answer_hello(workers).await?;
    }
    stream.handshake().await?;
    let Some(subject) = stream.subject().transpose()? else {
        return Ok(None);
    };
    match settings.ssl_principal_mapping_rules.user_of(&subject) {
        Some(user) => Ok(Some(Principal::new(&user, address))),
        None => Err(CloseReason::UnmappedSubject(shown(&subject).into())),
    }
}

impl Connection {
    fn new(context: ConnectionContext, stream: Channel) -> Self {
        let (queue, in_flight, written, unsent_upper_bound) = Default::default();
        Self {
            context: Rc::new(context),
            stream,
            queue,
            in_flight,
            written,
            unsent_upper_bound,
            last_active: Cell::new(now()),
        }
    }

    /// Returns `Ok` once the connection has been sent to another shard.
    async fn serve(
        mut self,
        setup_deadline: Instant,
        mut unread: Bytes,
        permit: ConnectionPermit,
    ) -> Result<(), CloseReason> {
        let (shard, channel) = loop {
            match self.until_end(setup_deadline, unread).await {
                End::Closed(reason) => return Err(reason),
                End::Moves(shard, left) => {
                    unread = left;
                    // Without a free descriptor, or with zero-copy sends outstanding, the connection stays.
                    if let Ok(channel) = self.stream.detach() {
                        break (shard, channel);
                    }
                }
            }
        };
        let context = &self.context;
        let moving = MovingConnection {
            channel,
            unread,
            login: context.authenticator.take_login(),
            address: context.address,
            listener: context.listener,
            home: context.affinity.home,
            permit,
        };
        context.server.shared.handovers.send(shard, moving);
        Ok(())
    }

    async fn until_end(&self, setup_deadline: Instant, unread: Bytes) -> End {
        let reading = async {
            match self.read_requests(unread).await {
                Ok((shard, unread)) => End::Moves(shard, unread),
                Err(reason) => {
                    timeout(DRAIN_TIMEOUT, self.until_in_flight(0)).await;
                    End::Closed(reason)
                }
            }
        };
        let writing = async {
            let Err(reason) = self.write_responses().await;
            End::Closed(reason)
        };
        // `writing` registers no waker for new requests: it finds them because it is always polled
        // after `reading`.
        let (reading, writing) = (pin!(reading), pin!(writing));
        let mut both = select(reading, writing);
        let traffic = poll_fn(|context| self.context.throttle.timed(|| both.poll_unpin(context)))
            .map(|it| it.factor_first().0);
        let timeouts = async {
            let authenticator = &self.context.authenticator;
            let logged_in = self
                .written
                .until(|| !authenticator.awaits_first_authentication());
            if timeout_at(setup_deadline, logged_in).await.is_none() {
                return CloseReason::SetupTimedOut;
            }
            race(
                pin!(self.until_idle().map(|()| CloseReason::Idle)),
                pin!(self.until_revoked()),
            )
            .await
        };
        // They are pinned here, because `race` would store a future that it owns twice.
        let (timeouts, unserviceable) = (
            pin!(timeouts),
            pin!(until_unserviceable(
                &self.context.server.shard,
                &self.context.activity
            )),
        );
        race(traffic, race(timeouts, unserviceable).map(End::Closed)).await
    }

    async fn until_in_flight(&self, at_most: usize) {
        self.written.until(|| self.in_flight.get() <= at_most).await;
    }

    /// Waits until the client has read its earlier responses, so that the next does not hold memory
    /// while it waits for the socket. It polls, because the kernel has no event for this that does
    /// not also limit writes.
    async fn until_socket_drained(&self) -> Result<(), CloseReason> {
        let mut pause = Duration::from_millis(1);
        while self.unsent_upper_bound.get() > MAX_UNSENT_BYTES {
            let unsent = self.stream.unsent_bytes()?;
            self.unsent_upper_bound.set(unsent);
            if unsent > MAX_UNSENT_BYTES {
                sleep(pause).await;
                pause = MAX_DRAIN_CHECK_INTERVAL.min(pause + pause / 4);
            }
        }
        Ok(())
    }

    /// Returns `Ok` if the connection is to move, with the shard and the bytes that are not yet handled.
    async fn read_requests(&self, unread: Bytes) -> Result<(usize, Bytes), CloseReason> {
        let server = &*self.context.server;
        let mut frames = FrameReader::new(server, &self.stream, &self.last_active, unread);
        let (mut may_overlap, mut bytes_in_turn) = (true, 0);
        loop {
            // Reading the next request's head at once detects a client that disconnects during a
            // delayed fetch.
            let authenticator = &self.context.authenticator;
            frames.allow_tokens(authenticator.awaits_first_authentication());
            let size = frames.head().await?;
            let (current, limits) = (server.shard.index, &server.shared.handovers.limits);
            if let Some(shard) = self.context.affinity.next_shard(current, limits, now)
                && self.context.can_move()
            {
                self.until_in_flight(0).await;
                if self.context.can_move() && !self.stream.holds_bytes() {
                    return Ok((shard, frames.into_unread()));
                }
            }
            self.context.activity.requests.update(|count| count + 1);
            // These waits can be long, so the rest of the frame is left in the socket meanwhile.
            let is_produce = frames.is_produce();
            self.until_in_flight(if may_overlap && is_produce {
                MAX_IN_FLIGHT - 1
            } else {
                0
            })
            .await;
            if !is_produce {
                self.until_socket_drained().await?;
            }
            if bytes_in_turn >= TURN_BYTES || authenticator.awaits_first_authentication() {
                bytes_in_turn = 0;
                wait_for_turn().await;
            }
            bytes_in_turn += size;
            if self.context.throttle.is_throttled() {
                throttle::wait_out_throttle(&self.context).await;
                // A change must not be made long after its client gave up on it. With `acks=0` a producer awaits no answer.
                if !is_produce && self.stream.is_closed_by_peer() {
                    return Err(CloseReason::ClosedByClient);
                }
            }
            if !authenticator.is_ready() {
                let limit = self
                    .context
                    .server
                    .shard
                    .image()
                    .settings
                    .sasl_server_max_receive_size;
                if size > limit as usize {
                    let detail = format!(
                        "before its login, a request announces {size} bytes, but sasl.server.max.receive.size is {limit}"
                    );
                    return Err(CloseReason::RequestTooLarge(detail));
                }
            }
            let oversize = frames.oversize(size);
            let frame = match oversize {
                None => frames.take(size).await?,
                Some(oversize) => Box::pin(oversize.read_produce(&mut frames)).await?,
            };
            let started = match authenticator.expects_raw_token() {
                true => StartedRequest {
                    response: Box::pin(authenticator::handle_raw_token(
                        self.context.clone(),
                        frame,
                    )),
                    may_overlap: false,
                },
                false => api::start(&self.context, frame, oversize).await?,
            };
            may_overlap = started.may_overlap;
            self.queue.borrow_mut().push_back(started.response);
            self.in_flight.update(|count| count + 1);
            yield_if_due().await;
        }
    }

    async fn write_responses(&self) -> Result<Infallible, CloseReason> {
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
            self.unsent_upper_bound
                .update(|bytes| bytes + outgoing.bytes());
            outgoing.send(&self.stream, &self.last_active).await?;
            outcome?;
            if self.context.authenticator.has_failed() {
                return Err(CloseReason::AuthenticationFailed);
            }
            self.in_flight.update(|in_flight| in_flight - count);
            (self.context.activity.responses).update(|before| before + count as u64);
            self.written.notify();
        }
    }

    async fn until_revoked(&self) -> CloseReason {
        let ConnectionContext {
            server,
            authenticator,
            is_altering_users,
            ..
        } = &*self.context;
        if !authenticator.has_session() {
            return pending().await;
        }
        (server.users_changed)
            .until(|| authenticator.is_revoked(&server.shard.image_ref()))
            .await;
        // A user that changes its own password is still told the outcome.
        if is_altering_users.get() {
            Box::pin(timeout(OWN_CHANGE_TIMEOUT, self.until_in_flight(0))).await;
        }
        CloseReason::LoginRevoked
    }

    async fn until_idle(&self) {
        let Ok(limit_ms) = self
            .context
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
