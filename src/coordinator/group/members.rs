//! A group's members, with the indexes that keep a join from looking at all of them.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use uuid::Uuid;

use super::limits;
use super::record::{HeapSize, MemberMetadata, Name};
use super::state::count_down;
use super::subscription::Subscription;
use crate::MetadataView;
use ringlane_common::config::AssignorKind;
use ringlane_protocol::ApiError;
use ringlane_protocol::ErrorCode;

/// The ids and partition counts of the topics that a subscription covers, in order of id.
pub type Topics = Rc<[(Uuid, i32)]>;

#[derive(Default)]
pub struct Members {
    profiles: BTreeMap<Name, MemberMetadata>,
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
    /// For `Group::apply` alone.
    pub(super) fn set(&mut self, id: Name, profile: Option<MemberMetadata>) {
        let earlier = self.profiles.remove(&id);
        if let Some(instance) = earlier
            .as_ref()
            .and_then(|earlier| earlier.instance_id.as_ref())
            && self.instances.get(instance) == Some(&id)
        {
            self.instances.remove(instance);
        }
        // Adding before subtracting keeps the cache of a subscription that has not changed.
        if let Some(mut profile) = profile {
            // Shared, but charged to each member, since descriptions and records repeat it.
            if let Some(subscription) = &mut profile.subscription
                && let Some((first, _)) = self.subscriptions.get_key_value(subscription)
            {
                *subscription = first.clone();
            }
            self.index(&id, &profile);
            self.profiles.insert(id.clone(), profile);
        }
        if let Some(earlier) = earlier {
            self.unindex(&id, earlier);
        }
    }

    fn index(&mut self, id: &Name, profile: &MemberMetadata) {
        self.bytes += id.len() + profile.heap_size();
        self.classic_members += usize::from(profile.classic.is_some());
        if let Some(instance) = &profile.instance_id {
            self.instances.insert(instance.clone(), id.clone());
        }
        for (name, _) in profile.protocols() {
            *self.protocols.entry(name.clone()).or_default() += 1;
        }
        if let Some(assignor) = profile.assignor {
            *self.assignors.entry(assignor).or_default() += 1;
        }
        if let Some(subscription) = &profile.subscription {
            let subscribers = self.subscriptions.entry(subscription.clone()).or_default();
            self.regexes += usize::from(subscribers.count == 0 && subscription.regex().is_some());
            subscribers.count += 1;
        }
    }

    fn unindex(&mut self, id: &Name, profile: MemberMetadata) {
        self.bytes -= id.len() + profile.heap_size();
        self.classic_members -= usize::from(profile.classic.is_some());
        for (name, _) in profile
            .classic
            .into_iter()
            .flat_map(|terms| terms.protocols)
        {
            count_down(&mut self.protocols, name);
        }
        if let Some(assignor) = profile.assignor {
            count_down(&mut self.assignors, assignor);
        }
        if let Some(subscription) = profile.subscription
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
        self.profiles.len()
    }

    pub fn is_empty(&self) -> bool {
        self.profiles.is_empty()
    }

    pub fn held_bytes(&self) -> usize {
        self.bytes
    }

    pub fn get(&self, id: &str) -> Option<&MemberMetadata> {
        self.profiles.get(id)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Name, &MemberMetadata)> {
        self.profiles.iter()
    }

    pub fn ids(&self) -> impl Iterator<Item = &Name> {
        self.profiles.keys()
    }

    /// The member that holds a static instance id.
    pub fn holder(&self, instance_id: Option<&str>) -> Option<Name> {
        self.instances.get(instance_id?).cloned()
    }

    /// Finds the member that a request speaks for.
    pub fn identify(&self, member_id: &str, instance_id: Option<&str>) -> Result<Name, ApiError> {
        let unknown = |what: &str| {
            ApiError::new(
                ErrorCode::UNKNOWN_MEMBER_ID,
                format!("The group has no member with this {what} id."),
            )
        };
        if instance_id.is_none() {
            let found = self.profiles.get_key_value(member_id);
            return found
                .map(|(id, _)| id.clone())
                .ok_or_else(|| unknown("member"));
        }
        match self.holder(instance_id) {
            Some(holder) if *holder == *member_id => Ok(holder),
            Some(holder) => Err(ApiError::new(
                ErrorCode::FENCED_INSTANCE_ID,
                format!("Member {holder} has taken over this instance id."),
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

    /// Each member votes for its favourite among the protocols that all offer.
    pub fn elect_protocol(&self) -> String {
        let mut votes: BTreeMap<&str, usize> = BTreeMap::new();
        for profile in self.profiles.values() {
            if let Some((name, _)) = profile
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
        let Some(principal) = &self.profiles[member].principal else {
            return topics;
        };
        // A member that names a topic is told of a denial, by its heartbeat or by its fetch.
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
        let client_of = |(id, profile): (&Name, &MemberMetadata)| {
            // Equal subscriptions are one allocation.
            let subscription = profile.subscription.as_ref().map(Rc::as_ptr);
            (id.clone(), (subscription, profile.principal.clone()))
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

    /// False if a member's metadata hides what it reads.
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
        (&self.profiles, &self.instances, subscribers, counts)
    }
}
