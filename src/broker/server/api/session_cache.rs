//! Keeps fetch sessions between requests, on the shard of the connection that last used them.
//!
//! As in Kafka, a session may go on over another connection. If that is on another shard, the
//! session moves there. One whose connection has closed is kept for a short while.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::join_all;

use super::session::{Luggage, NO_SESSION, OPENING_EPOCH, Session};
use crate::server::Server;
use crate::server::connection::Peer;
use ringlane_protocol::ErrorCode;
use ringlane_protocol::messages::FetchRequest;
use ringlane_runtime::{Budget, Charge, Inbox, ReplyTo, Sender, inbox, now, sleep, spawn};

const FIRST_WITH_TOPIC_IDS: i16 = 13;
const CLOSING_EPOCH: i32 = -1;
/// A client has one for each broker. A proxy may bring more, which then send full requests.
const SESSIONS_PER_CONNECTION: usize = 8;
/// One partition of a session, on this shard and on its owner together.
const PARTITION_BYTES: usize = 512;
/// A session whose connection has closed goes between one and two of these after its last use.
const GRACE: Duration = Duration::from_secs(10);

/// Asks a shard to give up the session with this id.
struct Claim(i32, ReplyTo<Option<Luggage>>);

/// How each shard's cache is reached.
#[derive(Clone)]
pub(in crate::server) struct SessionLinks(Arc<[(Sender<Claim>, Inbox<Claim>)]>);

impl SessionLinks {
    pub fn new(shards: usize) -> Self {
        Self((0..shards).map(|_| inbox()).collect())
    }
}

/// One connection's part.
#[derive(Default)]
pub(in crate::server) struct Sessions {
    /// For fetches outside any session.
    spare: Option<Session>,
    /// Each session that it used last has a weak reference to this.
    presence: Rc<()>,
    pub share: Option<Rc<crate::shard::queues::ShareConnection>>,
}

struct Kept {
    session: Session,
    connection: Weak<()>,
    since: Instant,
}

/// One shard's part.
#[derive(Default)]
pub(in crate::server) struct SessionCache(RefCell<HashMap<i32, Kept>>);

impl SessionCache {
    pub fn start(server: &Rc<Server>) {
        let (giver, sweeper) = (server.clone(), server.clone());
        spawn(async move {
            let (_, claims) = &giver.commons.session_links.0[giver.shard.index];
            while let Some(Claim(id, reply)) = claims.next().await {
                reply.send(giver.sessions.take(id).map(Session::pack));
            }
        });
        spawn(async move {
            loop {
                sleep(GRACE).await;
                sweeper.sessions.drop_orphans(GRACE);
            }
        });
    }

    fn take(&self, id: i32) -> Option<Session> {
        Some(self.0.borrow_mut().remove(&id)?.session)
    }

    fn drop_orphans(&self, unused_for: Duration) {
        let now = now();
        let stays =
            |kept: &Kept| kept.connection.strong_count() > 0 || now - kept.since < unused_for;
        self.0.borrow_mut().retain(|_, kept| stays(kept));
    }

    /// Unlike `try_reserve`, it never goes past the capacity.
    fn afford(&self, pool: &Budget, amount: usize) -> Option<Charge> {
        if amount > pool.available() {
            self.drop_orphans(Duration::ZERO);
        }
        (amount <= pool.available()).then(|| pool.overdraw(amount))
    }
}

/// A session that is in the middle of a fetch is not found.
async fn find(server: &Server, id: i32) -> Option<Session> {
    if id == NO_SESSION {
        return None;
    }
    if let Some(session) = server.sessions.take(id) {
        return Some(session);
    }
    let links = server.commons.session_links.0.iter();
    let answers = join_all(links.map(|(shard, _)| shard.ask(|reply| Claim(id, reply)))).await;
    let luggage = answers.into_iter().find_map(Option::flatten)?;
    Some(Session::unpack(server, luggage))
}

/// Takes out the request's session, with the request applied to it, and says whether the response
/// must list all its partitions.
pub(super) async fn resume(
    peer: &Peer,
    request: &FetchRequest,
    version: i16,
) -> Result<(Session, bool), ErrorCode> {
    let (server, cache) = (&*peer.server, &peer.server.sessions);
    let has_topic_ids = version >= FIRST_WITH_TOPIC_IDS;
    let is_full = matches!(request.session_epoch, OPENING_EPOCH | CLOSING_EPOCH);
    let principal = peer.login.principal();
    let found =
        (find(server, request.session_id).await).filter(|session| session.user == principal.name);
    let mut session = if is_full {
        let reused = found.or_else(|| peer.sessions.borrow_mut().spare.take());
        let mut session = reused.unwrap_or_else(|| Session::new(server));
        session.restart(has_topic_ids);
        session.user.clone_from(&principal.name);
        session
    } else {
        found.ok_or(ErrorCode::FETCH_SESSION_ID_NOT_FOUND)?
    };
    let error = if is_full {
        None
    } else if session.next_epoch != request.session_epoch {
        Some(ErrorCode::INVALID_FETCH_SESSION_EPOCH)
    } else {
        (session.has_topic_ids != has_topic_ids).then_some(ErrorCode::FETCH_SESSION_TOPIC_ID_ERROR)
    };
    if error.is_none() {
        session.next_epoch = session.next_epoch.checked_add(1).unwrap_or(1);
        session.apply(request);
        session.authorize(peer);
    }

    session.memory = None;
    let bytes = (1 + session.entries.len()) * PARTITION_BYTES;
    session.memory = cache.afford(&server.shard.pools.sessions, bytes);
    if let Some(code) = error {
        keep(peer, session);
        return Err(code);
    }
    if session.memory.is_none() && !is_full {
        return Err(ErrorCode::FETCH_SESSION_ID_NOT_FOUND);
    }
    if request.session_epoch == OPENING_EPOCH
        && session.memory.is_some()
        && Rc::weak_count(&peer.sessions.borrow().presence) < SESSIONS_PER_CONNECTION
    {
        session.slot = cache.afford(&server.commons.session_slots, 1);
        if session.slot.is_some() {
            session.id = std::iter::repeat_with(|| fastrand::i32(1..))
                .find(|id| !cache.0.borrow().contains_key(id))
                .expect("the sequence is endless");
        }
    }
    Ok((session, is_full))
}

pub(super) fn keep(peer: &Peer, session: Session) {
    let own = &mut *peer.sessions.borrow_mut();
    match session.id {
        _ if session.memory.is_none() => {}
        NO_SESSION => own.spare = Some(session),
        id => {
            let kept = Kept {
                session,
                connection: Rc::downgrade(&own.presence),
                since: now(),
            };
            peer.server.sessions.0.borrow_mut().insert(id, kept);
        }
    }
}
