//! A fetch session (KIP-227): the partitions that a consumer reads, and the changes to them that
//! their owning shards have yet to be told.
//!
//! Each owning shard keeps its part of the session between fetches, so a fetch costs in proportion
//! to the partitions that changed. A connection's sessionless fetches share a session too, and each
//! is compared with the one before.

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;
use std::sync::{Arc, Weak};

use ringlane_common::security::Acls;
use ringlane_common::security::acl::{Operation, Resource};
use ringlane_metadata::Image;
use ringlane_protocol::messages::{FetchPartition, FetchRequest};
use ringlane_protocol::{ErrorCode, LeaderEpoch, Offset};
use ringlane_runtime::Charge;
use slab::Slab;
use uuid::Uuid;

use super::delayed_fetch::Subscriptions;
use crate::replica::{
    DelayedFetchId, FetchPosition, PartitionOffsets, PartitionReadResult, ReadOutcome, Token,
    current_leader_epoch,
};
use crate::server::Server;
use crate::server::api::routing::partitions::{topic_by_id, topic_by_name};
use crate::server::authorizer::Authorizer;
use crate::server::connection_context::ConnectionContext;
use crate::shard::{Message, Route, Shard};

pub(super) const INVALID_SESSION_ID: i32 = 0;
pub(super) const INITIAL_EPOCH: i32 = 0;

type PartitionError = (Token, ErrorCode);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum TopicKey {
    Name(Arc<str>),
    Id(Uuid),
}

pub(super) struct CachedPartition {
    pub topic: TopicKey,
    /// The fetch offset and the limits that the consumer last sent.
    pub requested: FetchPartition,
    /// Lower values are read and listed first.
    pub order: u64,
    /// The log start offset, last stable offset and high watermark that the consumer was last sent.
    pub last_sent: Option<PartitionOffsets>,
    pub route: Option<Route>,
    /// Whether its token is in `FetchSession::changed`.
    is_changed: bool,
}

/// The changes to a session that one owning shard has yet to be told.
#[derive(Default)]
pub(super) struct ShardChanges {
    pub reset: bool,
    pub forgotten: Vec<Token>,
    pub updated: Vec<(Token, FetchPosition)>,
}

impl ShardChanges {
    pub fn is_empty(&self) -> bool {
        !self.reset && self.forgotten.is_empty() && self.updated.is_empty()
    }
}

#[derive(Default)]
struct OwningShard {
    partition_count: usize,
    changes: ShardChanges,
}

pub(super) struct FetchSession {
    pub id: i32,
    /// Names the session on the owning shards.
    pub delayed_fetch_id: DelayedFetchId,
    pub partitions: Slab<CachedPartition>,
    pub next_epoch: i32,
    pub has_topic_ids: bool,
    /// `None` if the shard has no memory to keep the session after this fetch.
    pub memory: Option<Charge>,
    pub slot: Option<Charge>,
    /// The principal that opened the session. No other may use it.
    pub principal: String,
    pub subscriptions: Subscriptions,
    shard: Rc<Shard>,
    /// The image at the last reset.
    image: Weak<Image>,
    /// The ACLs that every partition has been checked against.
    checked_acls: Option<(Acls, Arc<[String]>)>,
    /// The partitions that the client may not read, in the current fetch.
    denied: HashMap<Token, ErrorCode>,
    tokens: HashMap<(TopicKey, i32), Token>,
    changed: Vec<Token>,
    next_order: u64,
    /// The shards that own some of its partitions, by index.
    owners: BTreeMap<usize, OwningShard>,
}

/// A session on its way to another shard.
pub(super) struct DetachedSession {
    principal: String,
    id: i32,
    next_epoch: i32,
    has_topic_ids: bool,
    partitions: Slab<CachedPartition>,
    tokens: HashMap<(TopicKey, i32), Token>,
    next_order: u64,
    slot: Option<Charge>,
}

impl FetchSession {
    pub fn new(server: &Server) -> Self {
        let number = server.fetch_sessions.next_delayed_fetch_number();
        Self {
            id: INVALID_SESSION_ID,
            delayed_fetch_id: DelayedFetchId {
                shard: server.shard.index,
                number,
            },
            partitions: Slab::new(),
            principal: String::new(),
            subscriptions: Subscriptions::default(),
            shard: server.shard.clone(),
            image: Weak::new(),
            checked_acls: None,
            denied: HashMap::new(),
            next_epoch: INITIAL_EPOCH,
            has_topic_ids: false,
            tokens: HashMap::new(),
            changed: Vec::new(),
            next_order: 0,
            owners: BTreeMap::new(),
            memory: None,
            slot: None,
        }
    }

    pub fn detach(mut self) -> DetachedSession {
        DetachedSession {
            principal: std::mem::take(&mut self.principal),
            id: self.id,
            next_epoch: self.next_epoch,
            has_topic_ids: self.has_topic_ids,
            partitions: std::mem::take(&mut self.partitions),
            tokens: std::mem::take(&mut self.tokens),
            next_order: self.next_order,
            slot: self.slot.take(),
        }
    }

    /// The session gets a new `delayed_fetch_id`, so its owning shards are told of every partition again.
    pub fn attach(server: &Server, detached: DetachedSession) -> Self {
        let mut session = Self::new(server);
        DetachedSession {
            principal: session.principal,
            id: session.id,
            next_epoch: session.next_epoch,
            has_topic_ids: session.has_topic_ids,
            partitions: session.partitions,
            tokens: session.tokens,
            next_order: session.next_order,
            slot: session.slot,
        } = detached;
        for (token, cached) in &mut session.partitions {
            (cached.route, cached.is_changed) = (None, true);
            session.changed.push(token);
        }
        session
    }

    /// Whether a sessionless fetch may be applied without a reset. After a change of metadata, a topic's name may
    /// mean another topic.
    pub fn can_be_reused(&self, has_topic_ids: bool, principal: &str) -> bool {
        self.id == INVALID_SESSION_ID
            && (self.has_topic_ids, &*self.principal) == (has_topic_ids, principal)
            && self.image.as_ptr() == Arc::as_ptr(&self.shard.image_ref())
    }

    pub fn reset(&mut self, has_topic_ids: bool) {
        self.image = Arc::downgrade(&self.shard.image_ref());
        (self.id, self.next_epoch, self.has_topic_ids, self.slot) =
            (INVALID_SESSION_ID, INITIAL_EPOCH, has_topic_ids, None);
        (self.partitions, self.tokens, self.changed) = Default::default();
        for owner in self.owners.values_mut() {
            *owner = OwningShard {
                partition_count: 0,
                changes: ShardChanges {
                    reset: true,
                    ..ShardChanges::default()
                },
            };
        }
    }

    /// Adds, updates and forgets the partitions that the request lists. A full fetch forgets all others.
    pub fn apply(&mut self, request: &FetchRequest, is_full_fetch: bool) {
        let (has_topic_ids, earlier_orders) = (self.has_topic_ids, ..=self.next_order);
        let key = |name: &str, id| {
            if has_topic_ids {
                TopicKey::Id(id)
            } else {
                TopicKey::Name(name.into())
            }
        };
        for listed in &request.topics {
            let topic = key(&listed.topic, listed.topic_id);
            for requested in &listed.partitions {
                let token = *self
                    .tokens
                    .entry((topic.clone(), requested.partition))
                    .or_insert_with(|| {
                        self.next_order += 1;
                        let (topic, requested) = (topic.clone(), requested.clone());
                        self.partitions.insert(CachedPartition {
                            topic,
                            requested,
                            order: self.next_order,
                            last_sent: None,
                            route: None,
                            is_changed: false,
                        })
                    });
                let cached = &mut self.partitions[token];
                let is_known = is_full_fetch && earlier_orders.contains(&cached.order);
                if is_known {
                    self.next_order += 1;
                    cached.order = self.next_order;
                }
                if !is_known || cached.requested != *requested {
                    cached.requested = requested.clone();
                    self.mark_changed(token);
                }
            }
        }
        if is_full_fetch {
            let is_unlisted =
                |_: &_, token: &mut Token| earlier_orders.contains(&self.partitions[*token].order);
            let unlisted: Vec<_> = self.tokens.extract_if(is_unlisted).collect();
            return unlisted
                .into_iter()
                .for_each(|(_, token)| self.forget(token));
        }
        for forgotten in &request.forgotten_topics_data {
            let topic = key(&forgotten.topic, forgotten.topic_id);
            for &partition in &forgotten.partitions {
                if let Some(token) = self.tokens.remove(&(topic.clone(), partition)) {
                    self.forget(token);
                }
            }
        }
    }

    fn forget(&mut self, token: Token) {
        self.reroute(token, None);
        self.partitions.remove(token);
    }

    /// What a full response says of the partitions that no shard has reported, once the others are marked as changed.
    pub fn unchanged_partitions(&self) -> impl Iterator<Item = PartitionReadResult> {
        (self.partitions.iter())
            .filter(|(_, cached)| !cached.is_changed && cached.last_sent.is_some())
            .map(|(token, cached)| PartitionReadResult {
                token,
                bounds: cached.last_sent,
                read_outcome: ReadOutcome::NoRecords,
            })
    }

    /// Checks Read on the topics of the changed partitions, or of all partitions if the ACLs or the
    /// client's groups have changed.
    pub fn authorize(&mut self, connection: &ConnectionContext) {
        self.denied.clear();
        if !connection.server.is_authorizer_enabled {
            return;
        }
        let image = self.shard.image();
        let Some(authorizer) = Authorizer::for_connection(connection, &image) else {
            return;
        };
        if !self.checked_acls.as_ref().is_some_and(|(acls, groups)| {
            acls.is_copy_of(&image.acls) && Arc::ptr_eq(groups, &authorizer.principal.groups)
        }) {
            self.checked_acls = Some((image.acls.clone(), authorizer.principal.groups.clone()));
            let tokens: Vec<_> = self.partitions.iter().map(|(token, _)| token).collect();
            tokens
                .into_iter()
                .for_each(|token| self.mark_changed(token));
        }
        let mut by_topic = HashMap::new();
        for (token, cached) in self
            .changed
            .iter()
            .filter_map(|&token| Some((token, self.partitions.get(token)?)))
        {
            let result = by_topic
                .entry(&cached.topic)
                .or_insert_with(|| match &cached.topic {
                    TopicKey::Name(name) => {
                        authorizer.require(Operation::Read, Resource::Topic, name)
                    }
                    TopicKey::Id(id) => authorizer.require_on_topic_id(Operation::Read, *id),
                });
            self.denied.extend(result.err().map(|code| (token, code)));
        }
    }

    pub fn mark_changed(&mut self, token: Token) {
        if !std::mem::replace(&mut self.partitions[token].is_changed, true) {
            self.changed.push(token);
        }
    }

    /// Called for a partition that returned records, so that it cannot starve the others.
    pub fn move_to_back(&mut self, token: Token) {
        self.next_order += 1;
        self.partitions[token].order = self.next_order;
    }

    fn reroute(&mut self, token: Token, route: Option<Route>) {
        let before = std::mem::replace(&mut self.partitions[token].route, route);
        if before != route {
            if let Some(before) = before {
                let owner = self.owners.entry(before.shard).or_default();
                owner.partition_count -= 1;
                owner.changes.forgotten.push(token);
            }
            if let Some(route) = route {
                self.owners.entry(route.shard).or_default().partition_count += 1;
            }
        }
    }

    /// Returns the changes for each shard that must be read, and the errors of partitions that are
    /// denied or have no replica on this node.
    pub fn take_changes(&mut self) -> (Vec<(usize, ShardChanges)>, Vec<PartitionError>) {
        let (image, mut failures) = (self.shard.image(), Vec::new());
        for token in std::mem::take(&mut self.changed) {
            let Some(cached) = self
                .partitions
                .get_mut(token)
                .filter(|cached| cached.is_changed)
            else {
                continue;
            };
            cached.is_changed = false;
            let topic = match &cached.topic {
                _ if let Some(&code) = self.denied.get(&token) => Err(code),
                TopicKey::Name(name) => topic_by_name(&image, name),
                TopicKey::Id(id) => topic_by_id(&image, *id),
            };
            let route = topic.and_then(|topic| self.shard.route(topic, cached.requested.partition));
            self.reroute(token, route.ok());
            let CachedPartition {
                requested,
                order,
                last_sent,
                ..
            } = &self.partitions[token];
            match route {
                Ok(Route { key, shard }) => {
                    let position = FetchPosition {
                        key,
                        turn: *order,
                        offset: Offset(requested.fetch_offset),
                        max_bytes: requested.partition_max_bytes.max(0) as usize,
                        leader_epoch: current_leader_epoch(requested.current_leader_epoch),
                        last_fetched_epoch: LeaderEpoch::from_raw(requested.last_fetched_epoch),
                        known: *last_sent,
                    };
                    self.owners
                        .entry(shard)
                        .or_default()
                        .changes
                        .updated
                        .push((token, position));
                }
                Err(code) => failures.push((token, code)),
            }
        }
        for (owner, _) in self
            .owners
            .extract_if(.., |_, owner| owner.partition_count == 0)
        {
            self.shard
                .send(owner, Message::CloseFetchSession(self.delayed_fetch_id));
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

impl Drop for FetchSession {
    fn drop(&mut self) {
        self.owners.keys().for_each(|&owner| {
            self.shard
                .send(owner, Message::CloseFetchSession(self.delayed_fetch_id))
        });
    }
}
