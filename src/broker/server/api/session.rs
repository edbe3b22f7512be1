//! Fetch sessions: the partitions that a consumer reads, and what their owners have yet to be told.
//!
//! A fetch outside any session uses one too, filled afresh.

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;
use std::sync::Arc;

use slab::Slab;
use uuid::Uuid;

use super::routing::{topic_named, topic_with_id};
use crate::server::Server;
use crate::server::access::Access;
use crate::server::connection::Peer;
use crate::shard::{Bounds, Message, Route, Shard, Token, Wanted, WatchId};
use ringlane_common::security::Acls;
use ringlane_common::security::acl::Operation::Read;
use ringlane_protocol::ErrorCode;
use ringlane_protocol::messages::{FetchPartition, FetchRequest};
use ringlane_runtime::Charge;

pub(super) const NO_SESSION: i32 = 0;
pub(super) const OPENING_EPOCH: i32 = 0;

type Failure = (Token, ErrorCode);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum TopicKey {
    Name(Arc<str>),
    Id(Uuid),
}

pub(super) struct Entry {
    pub topic: TopicKey,
    pub asked: FetchPartition,
    pub turn: u64,
    /// What the consumer was last told.
    pub known: Bounds,
    pub route: Option<Route>,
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
    pub next_epoch: i32,
    pub has_topic_ids: bool,
    pub memory: Option<Charge>,
    pub slot: Option<Charge>,
    /// Who opened it. Nobody else may go on with it.
    pub user: String,
    shard: Rc<Shard>,
    /// Those that every entry has been checked against.
    checked_against: Option<Acls>,
    /// The entries that may not be read, in the fetch that is under way.
    denied: HashMap<Token, ErrorCode>,
    tokens: HashMap<(TopicKey, i32), Token>,
    changed: Vec<Token>,
    next_turn: u64,
    /// The shards that have a watch for it.
    owners: BTreeMap<usize, Owner>,
}

/// What a session takes with it to another shard.
pub(super) struct Luggage {
    user: String,
    id: i32,
    next_epoch: i32,
    has_topic_ids: bool,
    entries: Slab<Entry>,
    tokens: HashMap<(TopicKey, i32), Token>,
    next_turn: u64,
    slot: Option<Charge>,
}

impl Session {
    pub fn new(server: &Server) -> Self {
        let number = server.watches_made.replace(server.watches_made.get() + 1);
        Self {
            id: NO_SESSION,
            watch: WatchId {
                shard: server.shard.index,
                number,
            },
            entries: Slab::new(),
            user: String::new(),
            shard: server.shard.clone(),
            checked_against: None,
            denied: HashMap::new(),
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

    pub fn pack(mut self) -> Luggage {
        Luggage {
            user: std::mem::take(&mut self.user),
            id: self.id,
            next_epoch: self.next_epoch,
            has_topic_ids: self.has_topic_ids,
            entries: std::mem::take(&mut self.entries),
            tokens: std::mem::take(&mut self.tokens),
            next_turn: self.next_turn,
            slot: self.slot.take(),
        }
    }

    /// It has a new watch, so the owners are told of every partition again.
    pub fn unpack(server: &Server, luggage: Luggage) -> Self {
        let mut session = Self::new(server);
        Luggage {
            user: session.user,
            id: session.id,
            next_epoch: session.next_epoch,
            has_topic_ids: session.has_topic_ids,
            entries: session.entries,
            tokens: session.tokens,
            next_turn: session.next_turn,
            slot: session.slot,
        } = luggage;
        for (token, entry) in &mut session.entries {
            (entry.route, entry.is_changed) = (None, true);
            session.changed.push(token);
        }
        session
    }

    pub fn restart(&mut self, has_topic_ids: bool) {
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

    pub fn apply(&mut self, request: &FetchRequest) {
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

    /// Finds what the client may not read, among the changed entries, or all if the ACLs have changed.
    pub fn authorize(&mut self, peer: &Peer) {
        self.denied.clear();
        if !peer.server.is_authorizing {
            return;
        }
        let image = self.shard.image();
        let Some(access) = Access::limited(peer, &image) else {
            return;
        };
        if !self
            .checked_against
            .as_ref()
            .is_some_and(|acls| acls.is_copy_of(&image.acls))
        {
            self.checked_against = Some(image.acls.clone());
            let tokens: Vec<_> = self.entries.iter().map(|(token, _)| token).collect();
            tokens.into_iter().for_each(|token| self.note_change(token));
        }
        let mut verdicts = HashMap::new();
        for (token, entry) in self
            .changed
            .iter()
            .filter_map(|&token| Some((token, self.entries.get(token)?)))
        {
            let response = verdicts
                .entry(&entry.topic)
                .or_insert_with(|| match &entry.topic {
                    TopicKey::Name(name) => access.require_on_topic(Read, name, Uuid::nil()),
                    TopicKey::Id(id) => access.require_on_id(Read, *id),
                });
            self.denied.extend(response.err().map(|code| (token, code)));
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
    pub fn take_changes(&mut self) -> (Vec<(usize, Changes)>, Vec<Failure>) {
        let (image, mut failures) = (self.shard.image(), Vec::new());
        for token in std::mem::take(&mut self.changed) {
            let Some(entry) = self.entries.get_mut(token).filter(|entry| entry.is_changed) else {
                continue;
            };
            entry.is_changed = false;
            let topic = match &entry.topic {
                _ if let Some(&code) = self.denied.get(&token) => Err(code),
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
