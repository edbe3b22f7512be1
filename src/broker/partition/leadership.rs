//! A leader's rules: what is committed, and which followers should join or leave the ISR.
//!
//! Only the controller changes the set. Until it has ruled on a proposal, the leader waits for the
//! members of the old set and of the new, so the outcome cannot matter to what is committed.

use std::time::{Duration, Instant};

use ringlane_metadata::{BrokerSession, Partition};
use ringlane_schema::cluster::IsrChangeT;

/// The longest that a follower may be behind for the high watermark to wait for it.
const CLOSE_BEHIND: Duration = Duration::from_millis(400);

/// The leader's own log.
#[derive(Clone, Copy, Debug)]
pub struct Extent {
    pub start: i64,
    pub high_watermark: i64,
    pub end: i64,
}

/// What is durable on a follower whose log is known to match the leader's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Holding {
    pub start: i64,
    pub flushed: i64,
}

struct Follower {
    node: i32,
    /// The session's epoch and the ticket of its latest request. Earlier ones are void.
    request: (i64, u64),
    holding: Option<Holding>,
    /// When the leader last had no more than the follower now has.
    caught_up_at: Instant,
    /// The leader's end at some review, until the follower reaches it.
    goal: (i64, Instant),
    /// Out of sync but close behind. Under steady writes it would never draw level with the high
    /// watermark, so the watermark waits for it.
    is_awaited: bool,
    /// It fell behind and has not reported since. What it held then is no reason to take it back.
    is_silent: bool,
}

pub struct Leadership {
    pub epoch: i32,
    /// Records before it are from earlier leaders, which may have committed them.
    pub epoch_start: i64,
    followers: Vec<Follower>,
    proposal: Option<IsrChangeT>,
}

impl Leadership {
    pub fn new(partition: &Partition, end_offset: i64, now: Instant) -> Self {
        let mut leadership = Self {
            epoch: partition.leader_epoch,
            epoch_start: end_offset,
            followers: Vec::new(),
            proposal: None,
        };
        leadership.take_record(partition, end_offset, now);
        leadership
    }

    /// For each later record of the same leader epoch.
    pub fn take_record(&mut self, partition: &Partition, end_offset: i64, now: Instant) {
        self.proposal
            .take_if(|proposal| proposal.epoch != partition.epoch);
        for node in partition.nodes().filter(|&node| node != partition.leader) {
            match self
                .followers
                .iter_mut()
                .find(|follower| follower.node == node)
            {
                Some(follower) => follower.is_awaited = false,
                None => self.followers.push(Follower {
                    node,
                    request: (0, 0),
                    holding: None,
                    caught_up_at: now,
                    goal: (end_offset, now),
                    is_awaited: false,
                    is_silent: false,
                }),
            }
        }
    }

    pub fn has_asked(&self, node: i32) -> bool {
        self.followers
            .iter()
            .any(|follower| follower.node == node && follower.request.1 > 0)
    }

    /// False if the node is no follower, or has made a later request.
    pub fn admit(&mut self, session: &BrokerSession, ticket: u64) -> bool {
        let request = (session.epoch, ticket);
        let follower = self
            .followers
            .iter_mut()
            .find(|follower| follower.node == session.node && follower.request < request);
        follower
            .map(|follower| {
                (follower.request, follower.holding, follower.is_awaited) = (request, None, false)
            })
            .is_some()
    }

    /// For the request that was admitted last.
    pub fn note(&mut self, node: i32, Holding { start, flushed }: Holding) {
        if let Some(follower) = self
            .followers
            .iter_mut()
            .find(|follower| follower.node == node)
        {
            follower.is_silent = false;
            let before = follower.holding.unwrap_or(Holding { start, flushed });
            follower.holding = Some(Holding {
                start: start.max(before.start),
                flushed: flushed.max(before.flushed),
            });
        }
    }

    pub fn holding(&self, node: i32) -> Option<Holding> {
        self.followers
            .iter()
            .find(|follower| follower.node == node)?
            .holding
    }

    pub fn proposal(&self) -> Option<&IsrChangeT> {
        self.proposal.as_ref()
    }

    /// What the leader and every follower that counts all hold. `None` while nothing can be committed.
    pub fn common(&self, partition: &Partition, own: Holding) -> Option<Holding> {
        let is_joining = |node| {
            self.proposal
                .iter()
                .flat_map(|proposal| &proposal.joining)
                .any(|session| session.node == node)
        };
        let counts = |follower: &&Follower| {
            partition.isr.contains(&follower.node)
                || follower.is_awaited
                || is_joining(follower.node)
        };
        (partition.has_min_isr() && partition.doubted_in_isr().next().is_none()).then_some(())?;
        self.followers
            .iter()
            .filter(counts)
            .try_fold(own, |common, follower| {
                let Holding { start, flushed } = follower.holding?;
                Some(Holding {
                    start: start.min(common.start),
                    flushed: flushed.min(common.flushed),
                })
            })
    }

    /// The offset that every replica has reached, in sync or not.
    pub fn floor(&self, high_watermark: i64) -> i64 {
        let reached = self
            .followers
            .iter()
            .map(|follower| follower.holding.map_or(0, |holding| holding.flushed));
        reached.fold(high_watermark, i64::min)
    }

    /// Notes who has kept up since the last review.
    pub fn review(
        &mut self,
        partition: &Partition,
        end_offset: i64,
        now: Instant,
        may_join: impl Fn(&BrokerSession) -> bool,
    ) {
        for follower in &mut self.followers {
            let (goal, set_at) = follower.goal;
            let reached = follower
                .holding
                .map(|holding| holding.flushed)
                .filter(|&flushed| flushed >= goal);
            follower.is_awaited = reached.is_some()
                && !partition.isr.contains(&follower.node)
                && may_join(&follower.session());
            if let Some(flushed) = reached {
                follower.caught_up_at =
                    follower
                        .caught_up_at
                        .max(if flushed >= end_offset { now } else { set_at });
                // Reaching an old goal shows that it moves, but not that it is close.
                follower.is_awaited &= now - follower.caught_up_at < CLOSE_BEHIND;
                follower.goal = (end_offset, now);
            }
        }
    }

    /// Makes a proposal if one is called for and none is out. `may_join` says that the controller would take it.
    pub fn propose(
        &mut self,
        partition: &Partition,
        log: Extent,
        max_lag: Duration,
        now: Instant,
        may_join: impl Fn(&BrokerSession) -> bool,
    ) -> bool {
        if self.proposal.is_some() {
            return false;
        }
        let needed = log.high_watermark.max(self.epoch_start);
        let (mut leaving, mut joining) = (Vec::new(), Vec::new());
        for follower in &mut self.followers {
            if partition.isr.contains(&follower.node) {
                let is_level = follower
                    .holding
                    .is_some_and(|holding| holding.flushed >= log.end);
                if !is_level && now - follower.caught_up_at > max_lag {
                    follower.is_silent = true;
                    leaving.push(follower.node);
                }
            } else if follower
                .holding
                .is_some_and(|holding| holding.flushed >= needed && holding.start >= log.start)
                && !follower.is_silent
                && may_join(&follower.session())
            {
                follower.caught_up_at = now;
                joining.push(follower.session());
            }
        }
        let is_called_for = !leaving.is_empty() || !joining.is_empty();
        self.proposal = is_called_for.then(|| IsrChangeT {
            partition: partition.key().into(),
            epoch: partition.epoch,
            leaving,
            joining,
        });
        is_called_for
    }
}

impl Follower {
    fn session(&self) -> BrokerSession {
        BrokerSession {
            node: self.node,
            epoch: self.request.0,
        }
    }
}
