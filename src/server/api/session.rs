//! Fetch sessions: the partitions that a consumer reads, and what their owners have yet to be told.
//!
//! A session belongs to its connection. A fetch outside any session uses one too, filled afresh.

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use slab::Slab;
use uuid::Uuid;

use super::routing::{topic_named, topic_with_id};
use crate::protocol::ErrorCode;
use crate::protocol::messages::{FetchPartition, FetchRequest};
use crate::runtime::{Budget, Charge};
use crate::server::Server;
use crate::shard::{Bounds, Message, Route, Shard, Token, Wanted, WatchId};

const FIRST_WITH_TOPIC_IDS: i16 = 13;
const NO_SESSION: i32 = 0;
const OPENING_EPOCH: i32 = 0;
const CLOSING_EPOCH: i32 = -1;
/// A client has one for each broker. A proxy may bring more, which then send full requests.
const SESSIONS_PER_CONNECTION: usize = 8;
/// One partition of a session, on this shard and on its owner together.
const PARTITION_BYTES: usize = 512;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum TopicKey {
    Name(Rc<str>),
    Id(Uuid),
}

pub(super) struct Entry {
    pub topic: TopicKey,
    pub asked: FetchPartition,
    pub turn: u64,
    /// What the consumer was last told.
    pub known: Bounds,
    route: Option<Route>,
    /// Its token is in `Session::changed`.
    is_changed: bool,
}

/// What one shard's watch has yet to be told.
#[derive(Default)]
pub(super) struct Changes {
    pub reset: bool,
    pub forgotten: Vec<Token>,
    pub updated: Vec<(Token, Wanted)>,
}

#[derive(Default)]
struct Owner {
    partitions: usize,
    changes: Changes,
}

pub(super) struct Session {
    pub id: i32,
    pub watch: WatchId,
    pub entries: Slab<Entry>,
    shard: Rc<Shard>,
    next_epoch: i32,
    has_topic_ids: bool,
    tokens: HashMap<(TopicKey, i32), Token>,
    changed: Vec<Token>,
    next_turn: u64,
    /// The shards that have a watch for it.
    owners: BTreeMap<usize, Owner>,
    memory: Option<Charge>,
    slot: Option<Charge>,
}

#[derive(Default)]
pub(in crate::server) struct Sessions(Vec<Session>);

/// Unlike `try_reserve`, it never goes past the capacity.
fn afford(pool: &Budget, amount: usize) -> Option<Charge> {
    (amount <= pool.available()).then(|| pool.overdraw(amount))
}

impl Sessions {
    /// Takes out the request's session, with the request applied to it, and says whether the response
    /// must list all its partitions.
    pub(super) fn resume(
        &mut self,
        server: &Server,
        request: &FetchRequest,
        version: i16,
    ) -> Result<(Session, bool), ErrorCode> {
        let has_topic_ids = version >= FIRST_WITH_TOPIC_IDS;
        let is_full = matches!(request.session_epoch, OPENING_EPOCH | CLOSING_EPOCH);
        let place = self
            .0
            .iter()
            .position(|session| session.id == request.session_id);
        let mut session = if is_full {
            let reused =
                place.or_else(|| self.0.iter().position(|session| session.id == NO_SESSION));
            let mut session =
                reused.map_or_else(|| Session::new(server), |place| self.0.swap_remove(place));
            session.restart(has_topic_ids);
            session
        } else {
            let place = place
                .filter(|_| request.session_id != NO_SESSION)
                .ok_or(ErrorCode::FETCH_SESSION_ID_NOT_FOUND)?;
            if self.0[place].next_epoch != request.session_epoch {
                return Err(ErrorCode::INVALID_FETCH_SESSION_EPOCH);
            }
            if self.0[place].has_topic_ids != has_topic_ids {
                return Err(ErrorCode::FETCH_SESSION_TOPIC_ID_ERROR);
            }
            self.0.swap_remove(place)
        };
        session.next_epoch = session.next_epoch.checked_add(1).unwrap_or(1);
        session.apply(request);

        session.memory = None;
        session.memory = afford(
            &server.shard.pools.sessions,
            (1 + session.entries.len()) * PARTITION_BYTES,
        );
        if session.memory.is_none() && !is_full {
            return Err(ErrorCode::FETCH_SESSION_ID_NOT_FOUND);
        }
        if request.session_epoch == OPENING_EPOCH
            && session.memory.is_some()
            && self.0.len() < SESSIONS_PER_CONNECTION
        {
            session.slot = afford(&server.commons.session_slots, 1);
            if session.slot.is_some() {
                let is_free = |id: &i32| self.0.iter().all(|other| other.id != *id);
                session.id = std::iter::repeat_with(|| fastrand::i32(1..))
                    .find(is_free)
                    .expect("the sequence is endless");
            }
        }
        Ok((session, is_full))
    }

    pub(super) fn keep(&mut self, session: Session) {
        if session.memory.is_some() && self.0.iter().all(|other| other.id != session.id) {
            self.0.push(session);
        }
    }
}

impl Session {
    fn new(server: &Server) -> Self {
        let number = server.watches_made.replace(server.watches_made.get() + 1);
        Self {
            id: NO_SESSION,
            watch: WatchId {
                shard: server.shard.index,
                number,
            },
            entries: Slab::new(),
            shard: server.shard.clone(),
            next_epoch: OPENING_EPOCH,
            has_topic_ids: false,
            tokens: HashMap::new(),
            changed: Vec::new(),
            next_turn: 0,
            owners: BTreeMap::new(),
            memory: None,
            slot: None,
        }
    }

    fn restart(&mut self, has_topic_ids: bool) {
        (self.id, self.next_epoch, self.has_topic_ids, self.slot) =
            (NO_SESSION, OPENING_EPOCH, has_topic_ids, None);
        (self.entries, self.tokens, self.changed) = Default::default();
        for owner in self.owners.values_mut() {
            *owner = Owner {
                partitions: 0,
                changes: Changes {
                    reset: true,
                    ..Changes::default()
                },
            };
        }
    }

    fn apply(&mut self, request: &FetchRequest) {
        let has_topic_ids = self.has_topic_ids;
        let key = |name: &str, id| {
            if has_topic_ids {
                TopicKey::Id(id)
            } else {
                TopicKey::Name(name.into())
            }
        };
        for wanted in &request.topics {
            let topic = key(&wanted.topic, wanted.topic_id);
            for asked in &wanted.partitions {
                let token = *self
                    .tokens
                    .entry((topic.clone(), asked.partition))
                    .or_insert_with(|| {
                        self.next_turn += 1;
                        let (topic, asked) = (topic.clone(), asked.clone());
                        self.entries.insert(Entry {
                            topic,
                            asked,
                            turn: self.next_turn,
                            known: Bounds::UNKNOWN,
                            route: None,
                            is_changed: false,
                        })
                    });
                self.entries[token].asked = asked.clone();
                self.note_change(token);
            }
        }
        for forgotten in request
            .forgotten_topics_data
            .iter()
            .filter(|_| request.session_epoch > OPENING_EPOCH)
        {
            let topic = key(&forgotten.topic, forgotten.topic_id);
            for &partition in &forgotten.partitions {
                if let Some(token) = self.tokens.remove(&(topic.clone(), partition)) {
                    self.reroute(token, None);
                    self.entries.remove(token);
                }
            }
        }
    }

    pub fn note_change(&mut self, token: Token) {
        if !std::mem::replace(&mut self.entries[token].is_changed, true) {
            self.changed.push(token);
        }
    }

    pub fn send_to_back(&mut self, token: Token) {
        self.next_turn += 1;
        self.entries[token].turn = self.next_turn;
    }

    fn reroute(&mut self, token: Token, route: Option<Route>) {
        let before = std::mem::replace(&mut self.entries[token].route, route);
        if before != route {
            if let Some(before) = before {
                let owner = self.owners.entry(before.shard).or_default();
                owner.partitions -= 1;
                owner.changes.forgotten.push(token);
            }
            if let Some(route) = route {
                self.owners.entry(route.shard).or_default().partitions += 1;
            }
        }
    }

    /// The changes for each shard that must be polled, and the partitions that have no owner here.
    pub fn take_changes(&mut self) -> (Vec<(usize, Changes)>, Vec<(Token, ErrorCode)>) {
        let (image, mut failures) = (self.shard.image(), Vec::new());
        for token in std::mem::take(&mut self.changed) {
            let Some(entry) = self.entries.get_mut(token).filter(|entry| entry.is_changed) else {
                continue;
            };
            entry.is_changed = false;
            let topic = match &entry.topic {
                TopicKey::Name(name) => topic_named(&image, name),
                TopicKey::Id(id) => topic_with_id(&image, *id),
            };
            let route = topic.and_then(|topic| self.shard.route(topic, entry.asked.partition));
            self.reroute(token, route.ok());
            let Entry {
                asked, turn, known, ..
            } = &self.entries[token];
            match route {
                Ok(Route { key, shard }) => {
                    let wanted = Wanted {
                        key,
                        turn: *turn,
                        offset: asked.fetch_offset,
                        max_bytes: asked.partition_max_bytes.max(0) as usize,
                        leader_epoch: asked.current_leader_epoch,
                        last_fetched_epoch: asked.last_fetched_epoch,
                        known: *known,
                    };
                    self.owners
                        .entry(shard)
                        .or_default()
                        .changes
                        .updated
                        .push((token, wanted));
                }
                Err(code) => failures.push((token, code)),
            }
        }
        for (owner, _) in self.owners.extract_if(.., |_, owner| owner.partitions == 0) {
            self.shard.send(owner, Message::Unwatch(self.watch));
        }
        (
            self.owners
                .iter_mut()
                .map(|(&shard, owner)| (shard, std::mem::take(&mut owner.changes)))
                .collect(),
            failures,
        )
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.owners
            .keys()
            .for_each(|&owner| self.shard.send(owner, Message::Unwatch(self.watch)));
    }
}
