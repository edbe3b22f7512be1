//! A model of a well-behaved consumer in each protocol, with one request in flight at a time.

use std::collections::BTreeMap;

use fastrand::Rng;
use ringlane_protocol::ErrorCode;
use ringlane_protocol::messages::*;

use super::host::Host;
use super::requests::*;
use crate::CallId;
use crate::group::embedded;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// Gives up all of its partitions before it rejoins.
    Eager,
    Cooperative,
    Consumer,
}

#[derive(Debug, PartialEq)]
enum Next {
    Join,
    /// With the assignments, if it leads.
    Sync(Vec<(String, Named)>),
    Heartbeat,
}

#[derive(Debug)]
pub struct Client {
    pub kind: Kind,
    pub instance: Option<String>,
    pub topics: Vec<&'static str>,
    /// Its classic protocols, most preferred first.
    protocols: [&'static str; 2],
    pub id: String,
    pub epoch: i32,
    /// What it is reading.
    pub owned: Named,
    /// All that it has given up, for a test to clear and inspect.
    pub revoked: Named,
    /// How often it was told that it is not the member it thought it was.
    pub times_fenced: usize,
    pub wakes_at_ms: u64,
    /// Whether it must join, or send a full heartbeat, at the next opportunity.
    pub has_news: bool,
    in_flight: Option<CallId>,
    lost_last_reply: bool,
    next: Next,
    told_protocol: Option<String>,
    /// The consumer protocol's latest assignment, which it may take a while to act on.
    assigned: Named,
    reported: Option<Vec<TopicPartitions>>,
}

impl Client {
    pub fn new(kind: Kind, topics: Vec<&'static str>, random: &mut Rng) -> Self {
        Self {
            kind,
            instance: None,
            topics,
            protocols: if random.bool() {
                ["x", "y"]
            } else {
                ["y", "x"]
            },
            id: match kind {
                Kind::Consumer => format!("{:016x}", random.u64(..)),
                _ => String::new(),
            },
            epoch: 0,
            owned: Named::new(),
            revoked: Named::new(),
            times_fenced: 0,
            wakes_at_ms: 0,
            has_news: true,
            in_flight: None,
            lost_last_reply: false,
            next: Next::Join,
            told_protocol: None,
            assigned: Named::new(),
            reported: None,
        }
    }

    pub fn is_at_rest(&self) -> bool {
        let has_caught_up = match self.kind {
            Kind::Consumer => self.epoch > 0 && self.owned == self.assigned,
            _ => self.next == Next::Heartbeat,
        };
        has_caught_up && !self.has_news
    }

    /// Sends a request, or acts on the reply to the last. `loses` loses that reply instead, but
    /// never two in a row, since the consumer protocol fences a member that misses two epochs.
    pub fn act(&mut self, host: &mut Host, random: &mut Rng, loses: bool) {
        let mut pause_ms = random.u64(..100);
        match self.in_flight {
            None if self.kind == Kind::Consumer => {
                self.in_flight = Some(self.send_beat(host, random))
            }
            None => self.in_flight = Some(self.send_classic(host)),
            Some(call_id) if host.waiting.contains_key(&call_id) => {}
            Some(call_id) => {
                self.in_flight = None;
                self.lost_last_reply = loses && !self.lost_last_reply;
                if self.lost_last_reply {
                    self.has_news |= self.kind == Kind::Consumer || self.next != Next::Heartbeat;
                } else if self.kind == Kind::Consumer {
                    pause_ms += self.on_beat(host, call_id);
                } else {
                    pause_ms += self.on_classic(host, call_id);
                }
            }
        }
        self.wakes_at_ms = host.world.elapsed_ms + pause_ms;
    }

    /// Stops reading and says so. A static member's partitions are kept for its successor.
    pub fn close(self, host: &mut Host) {
        match (self.kind, &self.instance) {
            (Kind::Consumer, None) => drop(host.ask(beat(&self.id, -1))),
            (Kind::Consumer, Some(_)) => drop(host.ask(ConsumerGroupHeartbeatRequest {
                instance_id: self.instance,
                ..beat(&self.id, -2)
            })),
            (_, None) => drop(host.ask(leave(&self.id, None))),
            (_, Some(_)) => {}
        }
    }

    fn own(&mut self, partitions: Named) {
        self.revoked.extend(&self.owned - &partitions);
        self.owned = partitions;
    }

    fn start_over(&mut self) {
        self.times_fenced += usize::from(self.epoch > 0);
        self.own(Named::new());
        self.assigned.clear();
        (self.epoch, self.has_news) = (0, true);
    }

    fn send_beat(&mut self, host: &mut Host, random: &mut Rng) -> CallId {
        if random.u8(..4) > 0 {
            self.own(self.assigned.clone());
        }
        let mut request = beat(&self.id, self.epoch);
        if std::mem::take(&mut self.has_news) {
            request = ConsumerGroupHeartbeatRequest {
                member_epoch: self.epoch,
                ..enter(&self.id, &self.topics)
            };
            self.reported = None;
        }
        let owned = Some(host.world.by_id(&self.owned));
        if owned != self.reported {
            request.topic_partitions.clone_from(&owned);
            self.reported = owned;
        }
        request.instance_id.clone_from(&self.instance);
        host.send(request)
    }

    /// Returns how long to pause.
    fn on_beat(&mut self, host: &mut Host, call_id: CallId) -> u64 {
        let response = host.take::<ConsumerGroupHeartbeatRequest>(call_id).unwrap();
        match response.error_code {
            ErrorCode::NONE => self.epoch = response.member_epoch,
            ErrorCode::UNRELEASED_INSTANCE_ID => {
                self.has_news = true;
                return 1000;
            }
            _ => panic!("{self:?} got {response:?}"),
        }
        if let Some(assigned) = host.world.given(&response) {
            // It takes partitions at once and gives them up at leisure, which is the worst case.
            self.owned.extend(assigned.iter().cloned());
            self.assigned = assigned;
        }
        match host.world.by_id(&self.assigned) == *self.reported.as_ref().unwrap() {
            true => response.heartbeat_interval_ms as u64,
            false => 0,
        }
    }

    fn send_classic(&mut self, host: &mut Host) -> CallId {
        if std::mem::take(&mut self.has_news) {
            self.next = Next::Join;
        }
        let group_instance_id = self.instance.clone();
        match &self.next {
            Next::Join => {
                if self.kind == Kind::Eager {
                    self.own(Named::new());
                }
                let protocols = self
                    .protocols
                    .map(|name| protocol(name, &self.topics, &self.owned))
                    .into();
                host.send(JoinGroupRequest {
                    group_instance_id,
                    protocols,
                    ..join(&self.id)
                })
            }
            Next::Sync(shares) => {
                let shares: Vec<_> = shares
                    .iter()
                    .map(|(id, share)| (&**id, share.clone()))
                    .collect();
                let protocol_name = self.told_protocol.clone();
                host.send(SyncGroupRequest {
                    group_instance_id,
                    protocol_name,
                    ..sync(&self.id, self.epoch, &shares)
                })
            }
            Next::Heartbeat => host.send(HeartbeatRequest {
                group_instance_id,
                ..heartbeat(&self.id, self.epoch)
            }),
        }
    }

    /// Returns how long to pause.
    fn on_classic(&mut self, host: &mut Host, call_id: CallId) -> u64 {
        let error = match self.next {
            Next::Join => self.on_join(host.joined(call_id), host),
            Next::Sync(_) => self.on_sync(host.take::<SyncGroupRequest>(call_id).unwrap()),
            Next::Heartbeat => host.take::<HeartbeatRequest>(call_id).unwrap().error_code,
        };
        match error {
            ErrorCode::NONE if self.next == Next::Heartbeat => return 3000,
            ErrorCode::NONE => {}
            ErrorCode::MEMBER_ID_REQUIRED
            | ErrorCode::REBALANCE_IN_PROGRESS
            | ErrorCode::NOT_COORDINATOR => self.has_news = true,
            ErrorCode::ILLEGAL_GENERATION => self.start_over(),
            // A restart forgets those who have yet to be given anything.
            ErrorCode::UNKNOWN_MEMBER_ID if self.owned.is_empty() => {
                self.id.clear();
                (self.epoch, self.has_news) = (0, true);
            }
            _ => panic!("{self:?} got {error}"),
        }
        0
    }

    fn on_join(&mut self, response: JoinGroupResponse, host: &Host) -> ErrorCode {
        if matches!(
            response.error_code,
            ErrorCode::NONE | ErrorCode::MEMBER_ID_REQUIRED
        ) {
            self.id = response.member_id;
        }
        if response.error_code == ErrorCode::NONE {
            (self.epoch, self.told_protocol) = (response.generation_id, response.protocol_name);
            self.next = Next::Sync(deal(&response.members, host));
        }
        response.error_code
    }

    fn on_sync(&mut self, response: SyncGroupResponse) -> ErrorCode {
        if response.error_code == ErrorCode::NONE {
            let partitions = synced(&response);
            self.has_news |= !self.owned.is_subset(&partitions);
            self.own(partitions);
            self.next = Next::Heartbeat;
        }
        response.error_code
    }
}

/// A leader's assignor: round robin, withholding what another member still claims.
fn deal(members: &[JoinGroupResponseMember], host: &Host) -> Vec<(String, Named)> {
    let subscriptions: Vec<ConsumerProtocolSubscription> = members
        .iter()
        .map(|member| embedded::decode(&member.metadata).unwrap().1)
        .collect();
    let claims: BTreeMap<_, usize> = (subscriptions.iter().enumerate())
        .flat_map(|(member, it)| {
            unlisted(&it.owned_partitions)
                .into_iter()
                .map(move |partition| (partition, member))
        })
        .collect();
    let mut shares: Vec<_> = members
        .iter()
        .map(|it| (it.member_id.clone(), Named::new()))
        .collect();
    for (topic, (_, count)) in &host.world.topics {
        let readers =
            (0..members.len()).filter(|member| subscriptions[*member].topics.contains(topic));
        for (partition, member) in named(topic, 0..*count).into_iter().zip(readers.cycle()) {
            if claims
                .get(&partition)
                .is_none_or(|claimant| *claimant == member)
            {
                shares[member].1.insert(partition);
            }
        }
    }
    shares
}
