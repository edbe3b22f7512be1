//! The fetch session cache (KIP-227). A session is kept on the shard of the connection that last
//! used it.
//!
//! As in Kafka, a session may continue on another connection. If that is on another shard, the
//! session moves there. A session whose connection has closed is kept for a short while.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::join_all;
use ringlane_protocol::ErrorCode;
use ringlane_protocol::messages::FetchRequest;
use ringlane_runtime::{Budget, Charge, Inbox, ReplyTo, Sender, inbox, now, sleep, spawn};

use super::session::{DetachedSession, FetchSession, INITIAL_EPOCH, INVALID_SESSION_ID};
use crate::server::Server;
use crate::server::connection_context::ConnectionContext;

const FIRST_WITH_TOPIC_IDS: i16 = 13;
const FINAL_EPOCH: i32 = -1;
/// A client has one session for each broker. A proxy may bring more, and those get full fetches.
const SESSIONS_PER_CONNECTION: usize = 8;
/// The memory for one partition of a session, on this shard and on its owner together.
const PARTITION_BYTES: usize = 512;
/// A session whose connection has closed is evicted between one and two of these after its last
/// use.
const EVICTION_INTERVAL: Duration = Duration::from_secs(10);

/// Asks a shard to give up the session with this id.
struct HandOver(i32, ReplyTo<Option<DetachedSession>>);

/// The inbox of each shard's cache.
#[derive(Clone)]
pub(in crate::server) struct FetchSessionInboxes(Arc<[(Sender<HandOver>, Inbox<HandOver>)]>);

impl FetchSessionInboxes {
    pub fn new(shards: usize) -> Self {
        Self((0..shards).map(|_| inbox()).collect())
    }
}

/// A connection's state for fetch sessions.
#[derive(Default)]
pub(in crate::server) struct ConnectionFetchSessions {
    /// Reused for the connection's sessionless fetches.
    sessionless: Option<FetchSession>,
    /// Each session that this connection used last holds a weak reference to this, which counts
    /// those sessions and tells them when the connection closes.
    liveness: Rc<()>,
}

struct CachedSession {
    session: FetchSession,
    connection: Weak<()>,
    last_used: Instant,
}

/// One shard's sessions, apart from those with a fetch in progress.
#[derive(Default)]
pub(in crate::server) struct FetchSessionCache {
    by_id: RefCell<HashMap<i32, CachedSession>>,
    delayed_fetches_created: Cell<u64>,
}

impl FetchSessionCache {
    /// Starts the tasks that hand sessions over to other shards, and evict those of closed
    /// connections.
    pub fn start(server: &Rc<Server>) {
        let (receiver, sweeper) = (server.clone(), server.clone());
        spawn(async move {
            let (_, requests) = &receiver.shared.fetch_session_inboxes.0[receiver.shard.index];
            while let Some(HandOver(id, reply)) = requests.next().await {
                reply.send(receiver.fetch_sessions.take(id).map(FetchSession::detach));
            }
        });
        spawn(async move {
            loop {
                sleep(EVICTION_INTERVAL).await;
                sweeper.fetch_sessions.evict_disconnected(EVICTION_INTERVAL);
            }
        });
    }

    pub(super) fn next_delayed_fetch_number(&self) -> u64 {
        self.delayed_fetches_created
            .replace(self.delayed_fetches_created.get() + 1)
    }

    fn take(&self, id: i32) -> Option<FetchSession> {
        Some(self.by_id.borrow_mut().remove(&id)?.session)
    }

    fn evict_disconnected(&self, unused_for: Duration) {
        let now = now();
        let is_kept = |cached: &CachedSession| {
            cached.connection.strong_count() > 0 || now - cached.last_used < unused_for
        };
        self.by_id.borrow_mut().retain(|_, cached| is_kept(cached));
    }

    /// Unlike [`Budget::try_reserve`], it never exceeds the pool's capacity. It evicts the sessions
    /// of closed connections to make room.
    fn try_reserve(&self, pool: &Budget, amount: usize) -> Option<Charge> {
        if !pool.has_room(amount) {
            self.evict_disconnected(Duration::ZERO);
        }
        pool.has_room(amount).then(|| pool.overdraw(amount))
    }
}

pub(super) fn held_bytes(session: &FetchSession) -> usize {
    (1 + session.partitions.len()) * PARTITION_BYTES
}

/// Takes a session from whichever shard has it. One with a fetch in progress is not found.
async fn find(server: &Server, id: i32) -> Option<FetchSession> {
    if id == INVALID_SESSION_ID {
        return None;
    }
    if let Some(session) = server.fetch_sessions.take(id) {
        return Some(session);
    }
    let inboxes = server.shared.fetch_session_inboxes.0.iter();
    let answers = join_all(inboxes.map(|(shard, _)| shard.ask(|reply| HandOver(id, reply)))).await;
    let detached = answers.into_iter().find_map(Option::flatten)?;
    Some(FetchSession::attach(server, detached))
}

/// Takes the request's session out of the cache, or creates one, and applies the request to it.
/// Also returns whether this is a full fetch, whose response lists every partition.
pub(super) async fn resume(
    connection: &ConnectionContext,
    request: &FetchRequest,
    version: i16,
) -> Result<(FetchSession, bool), ErrorCode> {
    let (server, cache) = (&*connection.server, &connection.server.fetch_sessions);
    let has_topic_ids = version >= FIRST_WITH_TOPIC_IDS;
    let is_full_fetch = matches!(request.session_epoch, INITIAL_EPOCH | FINAL_EPOCH);
    let principal = connection.authenticator.principal();
    let found = (find(server, request.session_id).await)
        .filter(|session| session.principal == principal.name);
    let mut session = if is_full_fetch {
        let reused = found.or_else(|| connection.fetch_sessions.borrow_mut().sessionless.take());
        let mut session = reused.unwrap_or_else(|| FetchSession::new(server));
        if request.session_epoch == INITIAL_EPOCH
            || !session.can_be_reused(has_topic_ids, &principal.name)
        {
            session.reset(has_topic_ids);
            session.principal.clone_from(&principal.name);
        }
        session
    } else {
        found.ok_or(ErrorCode::FETCH_SESSION_ID_NOT_FOUND)?
    };
    let error = if is_full_fetch {
        None
    } else if session.next_epoch != request.session_epoch {
        Some(ErrorCode::INVALID_FETCH_SESSION_EPOCH)
    } else {
        (session.has_topic_ids != has_topic_ids).then_some(ErrorCode::FETCH_SESSION_TOPIC_ID_ERROR)
    };
    if error.is_none() {
        session.next_epoch = session.next_epoch.checked_add(1).unwrap_or(1);
        session.apply(request, is_full_fetch);
        session.authorize(connection);
    }

    let (pool, bytes) = (&server.shard.pools.sessions, held_bytes(&session));
    session.memory.take_if(|it| it.bytes() != bytes);
    if session.memory.is_none() {
        session.memory = cache.try_reserve(pool, bytes);
    }
    if session.memory.is_none() {
        pool.note_shortage();
    }
    if let Some(code) = error {
        store(connection, session);
        return Err(code);
    }
    if session.memory.is_none() && !is_full_fetch {
        return Err(ErrorCode::FETCH_SESSION_ID_NOT_FOUND);
    }
    if request.session_epoch == INITIAL_EPOCH
        && session.memory.is_some()
        && Rc::weak_count(&connection.fetch_sessions.borrow().liveness) < SESSIONS_PER_CONNECTION
    {
        session.slot = cache.try_reserve(&server.shared.fetch_session_slots, 1);
        if session.slot.is_some() {
            session.id = std::iter::repeat_with(|| fastrand::i32(1..))
                .find(|id| !cache.by_id.borrow().contains_key(id))
                .expect("the sequence is endless");
        }
    }
    Ok((session, is_full_fetch))
}

/// Puts a session back after its fetch.
pub(super) fn store(connection: &ConnectionContext, session: FetchSession) {
    let own = &mut *connection.fetch_sessions.borrow_mut();
    match session.id {
        _ if session.memory.is_none() => {}
        INVALID_SESSION_ID => own.sessionless = Some(session),
        id => {
            let cached = CachedSession {
                session,
                connection: Rc::downgrade(&own.liveness),
                last_used: now(),
            };
            connection
                .server
                .fetch_sessions
                .by_id
                .borrow_mut()
                .insert(id, cached);
        }
    }
}
