//! A group's members, with the indexes that keep a join from looking at all of them.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use ringlane_common::config::AssignorKind;
use ringlane_protocol::{ApiError, ErrorCode};
use uuid::Uuid;

use super::limits;
use super::record::{HeapSize, MemberMetadata, Name};
use super::state::count_down;
use super::subscription::Subscription;
use crate::MetadataView;

/// The ids and partition counts of the topics that a subscription covers, in order of id.
pub type Topics = Rc<[(Uuid, i32)]>;

#[derive(Default)]
pub struct Members {
    by_id: BTreeMap<Name, MemberMetadata>,
    instances: BTreeMap<String, Name>,
    /// How many members offer each classic protocol.
    protocols: BTreeMap<String, usize>,
    assignors: BTreeMap<AssignorKind, usize>,
    subscriptions: BTreeMap<Rc<Subscription>, Subscribers>,
    classic_members: usize,
    regexes: usize,
    bytes: usize,
}

#[derive(Default)]
struct Subscribers {
    count: usize,
    /// A cache, with the version of the topics that it was made from.
    topics: Option<(u64, Topics)>,
}

impl Subscribers {
    fn cached_bytes(&self) -> usize {
        self.topics
            .as_ref()
            .map_or(0, |(_, topics)| size_of_val(&**topics))
    }
}

impl Members {
    /// Only `Group::apply` may call this.
    pub(super) fn set(&mut self, id: Name, member_metadata: Option<MemberMetadata>) {
        let earlier = self.by_id.remove(&id);
        if let Some(instance) = earlier
            .as_ref()
            .and_then(|earlier| earlier.instance_id.as_ref())
            && self.instances.get(instance) == Some(&id)
        {
            self.instances.remove(instance);
        }
        // Adding before subtracting keeps the cache of a subscription that has not changed.
        if let Some(mut member_metadata) = member_metadata {
            // Equal subscriptions share an allocation, but each member is charged, since responses and
            // records repeat it.
            if let Some(subscription) = &mut member_metadata.subscription
                && let Some((first, _)) = self.subscriptions.get_key_value(subscription)
            {
                *subscription = first.clone();
            }
            self.index(&id, &member_metadata);
            self.by_id.insert(id.clone(), member_metadata);
        }
        if let Some(earlier) = earlier {
            self.unindex(&id, earlier);
        }
    }

    fn index(&mut self, id: &Name, member_metadata: &MemberMetadata) {
        self.bytes += id.len() + member_metadata.heap_size();
        self.classic_members += usize::from(member_metadata.classic.is_some());
        if let Some(instance) = &member_metadata.instance_id {
            self.instances.insert(instance.clone(), id.clone());
        }
        for (name, _) in member_metadata.protocols() {
            *self.protocols.entry(name.clone()).or_default() += 1;
        }
        if let Some(assignor) = member_metadata.assignor {
            *self.assignors.entry(assignor).or_default() += 1;
        }
        if let Some(subscription) = &member_metadata.subscription {
            let subscribers = self.subscriptions.entry(subscription.clone()).or_default();
            self.regexes += usize::from(subscribers.count == 0 && subscription.regex().is_some());
            subscribers.count += 1;
        }
    }

    fn unindex(&mut self, id: &Name, member_metadata: MemberMetadata) {
        self.bytes -= id.len() + member_metadata.heap_size();
        self.classic_members -= usize::from(member_metadata.classic.is_some());
        for (name, _) in member_metadata
            .classic
            .into_iter()
            .flat_map(|classic| classic.protocols)
        {
            count_down(&mut self.protocols, name);
        }
        if let Some(assignor) = member_metadata.assignor {
            count_down(&mut self.assignors, assignor);
        }
        if let Some(subscription) = member_metadata.subscription
            && let Some(subscribers) = self.subscriptions.get_mut(&subscription)
        {
            subscribers.count -= 1;
            if subscribers.count == 0 {
                self.bytes -= subscribers.cached_bytes();
                self.regexes -= usize::from(subscription.regex().is_some());
                self.subscriptions.remove(&subscription);
            }
        }
    }

    pub fn len(&self) -> usize {
        self.by_id.len()
    }

    pub fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }

    pub fn held_bytes(&self) -> usize {
        self.bytes
    }

    pub fn get(&self, id: &str) -> Option<&MemberMetadata> {
        self.by_id.get(id)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Name, &MemberMetadata)> {
        self.by_id.iter()
    }

    pub fn ids(&self) -> impl Iterator<Item = &Name> {
        self.by_id.keys()
    }

    /// The member with this `group.instance.id` (KIP-345).
    pub fn static_member(&self, instance_id: Option<&str>) -> Option<Name> {
        self.instances.get(instance_id?).cloned()
    }

    /// Validates a request's member id and instance id, and returns the member's id.
    pub fn identify(&self, member_id: &str, instance_id: Option<&str>) -> Result<Name, ApiError> {
        let unknown = |what: &str| {
            ApiError::new(
                ErrorCode::UNKNOWN_MEMBER_ID,
                format!("The group has no member with this {what} id."),
            )
        };
        if instance_id.is_none() {
            let found = self.by_id.get_key_value(member_id);
            return found
                .map(|(id, _)| id.clone())
                .ok_or_else(|| unknown("member"));
        }
        match self.static_member(instance_id) {
            Some(static_member) if *static_member == *member_id => Ok(static_member),
            Some(static_member) => Err(ApiError::new(
                ErrorCode::FENCED_INSTANCE_ID,
                format!("Member {static_member} has taken over this instance id."),
            )),
            None => Err(unknown("instance")),
        }
    }

    pub fn all_are_classic(&self) -> bool {
        self.classic_members == self.len()
    }

    /// Whether every classic member offers the protocol.
    pub fn all_offer(&self, protocol: &str) -> bool {
        self.protocols.get(protocol).copied().unwrap_or(0) == self.classic_members
    }

    /// Each member votes for its most preferred protocol among those that all members support.
    pub fn elect_protocol(&self) -> String {
        let mut votes: BTreeMap<&str, usize> = BTreeMap::new();
        for member_metadata in self.by_id.values() {
            if let Some((name, _)) = member_metadata
                .protocols()
                .iter()
                .find(|(name, _)| self.all_offer(name))
            {
                *votes.entry(name).or_default() += 1;
            }
        }
        let winner = votes.into_iter().max_by_key(|(_, votes)| *votes);
        winner.map(|(name, _)| name.into()).unwrap_or_default()
    }

    /// The assignor that most members ask for, or else the first of those allowed.
    pub fn elect_assignor(&self, allowed: &[AssignorKind]) -> AssignorKind {
        let winner = allowed
            .iter()
            .rev()
            .max_by_key(|assignor| self.assignors.get(assignor));
        winner.copied().unwrap_or(AssignorKind::Uniform)
    }

    pub fn has_room_for_regex(&self, subscription: &Subscription) -> bool {
        self.regexes < limits::REGEXES_PER_GROUP || self.subscriptions.contains_key(subscription)
    }

    /// The topics that a member subscribes to. Members with equal subscriptions share one `Rc`,
    /// unless ACLs hide some of its topics from them.
    pub fn topics_of(&mut self, member: &str, metadata: &dyn MetadataView, version: u64) -> Topics {
        let Some(subscription) = self.get(member).and_then(|it| it.subscription.clone()) else {
            return Topics::default();
        };
        let topics = self.resolve(&subscription, metadata, version);
        let Some(principal) = &self.by_id[member].principal else {
            return topics;
        };
        // A topic subscribed to by name is not filtered: the member's heartbeat or fetch reports the
        // authorization error.
        let named: BTreeSet<&str> = subscription.names().collect();
        let is_visible = |(id, _): &(Uuid, i32)| {
            metadata.topic_by_id(*id).is_some_and(|topic| {
                named.contains(topic.name) || metadata.may_describe(principal, topic.name)
            })
        };
        let visible: Topics = topics.iter().copied().filter(is_visible).collect();
        if visible.len() == topics.len() {
            topics
        } else {
            visible
        }
    }

    /// [`Self::topics_of`] each member, in order. Members that ACLs leave the same topics share one `Rc`.
    pub fn topics_of_each(&mut self, metadata: &dyn MetadataView, version: u64) -> Vec<Topics> {
        let (mut by_client, mut distinct) = (BTreeMap::new(), BTreeSet::<Topics>::new());
        let client_of = |(id, member_metadata): (&Name, &MemberMetadata)| {
            // Equal subscriptions are one allocation.
            let subscription = member_metadata.subscription.as_ref().map(Rc::as_ptr);
            (
                id.clone(),
                (subscription, member_metadata.principal.clone()),
            )
        };
        let members: Vec<_> = self.iter().map(client_of).collect();
        let topics_of = |(id, client): (Name, _)| {
            let shared = by_client.entry(client).or_insert_with(|| {
                let topics = self.topics_of(&id, metadata, version);
                distinct.get(&topics).cloned().unwrap_or_else(|| {
                    distinct.insert(topics.clone());
                    topics
                })
            });
            shared.clone()
        };
        members.into_iter().map(topics_of).collect()
    }

    pub fn has_regexes(&self) -> bool {
        self.regexes > 0
    }

    /// The topics that any member subscribes to, whatever the ACLs.
    pub fn all_topics(&mut self, metadata: &dyn MetadataView, version: u64) -> BTreeMap<Uuid, i32> {
        let subscriptions: Vec<_> = self.subscriptions.keys().cloned().collect();
        let mut topics = BTreeMap::new();
        for subscription in subscriptions {
            topics.extend(
                self.resolve(&subscription, metadata, version)
                    .iter()
                    .copied(),
            );
        }
        topics
    }

    /// False if a classic member's metadata is not a consumer's subscription, as with Connect workers.
    pub fn knows_all_subscriptions(&self) -> bool {
        self.subscriptions
            .values()
            .map(|subscribers| subscribers.count)
            .sum::<usize>()
            == self.len()
    }

    fn resolve(
        &mut self,
        subscription: &Subscription,
        metadata: &dyn MetadataView,
        version: u64,
    ) -> Topics {
        let Some(subscribers) = self.subscriptions.get_mut(subscription) else {
            return Topics::default();
        };
        if let Some((cached_version, topics)) = &subscribers.topics
            && *cached_version == version
        {
            return topics.clone();
        }
        let topics: Topics = subscription.resolve(metadata).into_iter().collect();
        self.bytes -= subscribers.cached_bytes();
        subscribers.topics = Some((version, topics.clone()));
        self.bytes += subscribers.cached_bytes();
        topics
    }

    /// Frees the caches of what the subscriptions cover.
    pub fn forget_topics(&mut self) {
        for subscribers in self.subscriptions.values_mut() {
            self.bytes -= subscribers.cached_bytes();
            subscribers.topics = None;
        }
    }

    #[cfg(test)]
    pub fn durable(&self) -> impl std::fmt::Debug {
        let subscriptions = self.subscriptions.iter();
        let subscribers: Vec<_> = subscriptions.map(|(key, it)| (key, it.count)).collect();
        let counts = (
            &self.protocols,
            &self.assignors,
            self.classic_members,
            self.regexes,
        );
        (&self.by_id, &self.instances, subscribers, counts)
    }
}
