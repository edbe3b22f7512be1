//! What a leader makes of its followers' requests and reports.

use std::cmp::Ordering;
use std::rc::Rc;

use super::feed::{Feed, Subscription};
use crate::partition::Holding;
use crate::shard::replica::Replica;
use crate::shard::watch::Watch;
use crate::shard::{Log, Shard};
use ringlane_protocol::TopicIdPartition;
use ringlane_schema::cluster::LogEndT;
use ringlane_schema::peer::{FollowT, PieceKind, WantsT};

/// Two logs that have a record of the same epoch at the same offset agree up to there.
fn divergence(log: &Log, follower: &LogEndT) -> Option<(PieceKind, LogEndT)> {
    let (start, (epoch, offset)) = (log.start_offset(), log.end_of_epoch(follower.epoch));
    let is_out_of_range = match follower.epoch {
        _ if follower.offset < start => true,
        ..0 => follower.offset > log.end_offset(),
        // Deleted records cannot be compared, and the follower's producers may come from others than the leader's.
        _ => {
            offset.min(follower.offset) <= start && log.epoch_at(start - 1) != Some(follower.epoch)
        }
    };
    if is_out_of_range {
        return Some((PieceKind::OutOfRange, LogEndT::default()));
    }
    (follower.epoch >= 0 && (epoch < follower.epoch || offset < follower.offset))
        .then_some((PieceKind::Diverged, LogEndT { epoch, offset }))
}

impl Shard {
    pub(super) fn take_wants(
        self: &Rc<Self>,
        feed: &Rc<Feed>,
        WantsT {
            forgotten,
            follows,
            progress,
        }: WantsT,
    ) {
        let subscription = |ticket| feed.subscriptions.borrow().get(&ticket).cloned();
        let mut woken = Vec::new();
        for ticket in forgotten {
            feed.parked.borrow_mut().remove(&ticket);
            subscription(ticket).inspect(|subscription| subscription.end());
        }
        for follow in follows {
            self.subscribe(feed, follow, &mut woken);
        }
        for report in progress {
            if let Some(subscription) =
                subscription(report.ticket).filter(|subscription| subscription.divergence.is_none())
            {
                let holding = Holding {
                    start: report.start_offset,
                    flushed: report.flushed_offset.min(subscription.offset.get()),
                };
                self.note_holding(
                    &subscription.replica,
                    feed.follower.node,
                    holding,
                    &mut woken,
                );
            } else if let Some(follow) = feed.parked.borrow_mut().get_mut(&report.ticket) {
                (follow.start_offset, follow.flushed_offset) =
                    (report.start_offset, report.flushed_offset);
            }
        }
        self.replication.progressed.notify();
        self.report_to(woken);
    }

    /// Call when a replica may have come to lead.
    pub(in crate::shard) fn retry_parked(self: &Rc<Self>, woken: &mut Vec<Rc<Watch>>) {
        let feeds: Vec<_> = self
            .replication
            .feeds
            .borrow()
            .iter()
            .map(|(_, feed)| feed.clone())
            .collect();
        for feed in feeds {
            feed.parked
                .take()
                .into_values()
                .for_each(|follow| self.subscribe(&feed, follow, woken));
        }
    }

    fn subscribe(&self, feed: &Rc<Feed>, follow: FollowT, woken: &mut Vec<Rc<Watch>>) {
        let (node, replica) = (
            feed.follower.node,
            self.replicas
                .borrow()
                .get(&TopicIdPartition::from(&follow.partition))
                .cloned(),
        );
        let is_ready = |replica: &Replica| {
            replica.leads() && replica.partition.borrow().slot_on(node).is_some()
        };
        let replica = match replica
            .map(|replica| (replica.leader_epoch().cmp(&follow.leader_epoch), replica))
        {
            Some((Ordering::Equal, replica)) if is_ready(&replica) => replica,
            // The follower asks again when it sees the newer epoch.
            Some((Ordering::Greater, _)) => return,
            _ => {
                feed.parked.borrow_mut().insert(follow.ticket, follow);
                return;
            }
        };
        let has_asked = (replica.leadership.borrow().as_ref()).is_some_and(|it| it.has_asked(node));
        if !replica
            .leadership
            .borrow_mut()
            .as_mut()
            .is_some_and(|leadership| leadership.admit(&feed.follower, follow.ticket))
        {
            return;
        }
        let earlier = replica
            .subscriptions
            .borrow()
            .iter()
            .find(|earlier| earlier.feed.follower.node == node)
            .cloned();
        earlier.inspect(|earlier| earlier.end());
        // From another leader it may have copied records whose tombstones or markers are gone here.
        let is_amid_compacted =
            follow.end.epoch >= 0 && follow.end.offset < replica.log.clean_offset();
        let divergence = match is_amid_compacted && !has_asked {
            true => Some((PieceKind::OutOfRange, LogEndT::default())),
            false => divergence(&replica.log, &follow.end),
        };
        let lacks_producers = follow.end.epoch < 0 && follow.end.offset > 0 && self.has_format_2();
        // One that lacks them reports once they are durable, and must not count as in sync before.
        if divergence.is_none() && !lacks_producers {
            let holding = Holding {
                start: follow.start_offset,
                flushed: follow.flushed_offset.min(follow.end.offset),
            };
            self.note_holding(&replica, node, holding, woken);
        }
        Subscription::start(feed, &replica, &follow, divergence, lacks_producers);
    }

    fn note_holding(
        &self,
        replica: &Rc<Replica>,
        node: i32,
        holding: Holding,
        woken: &mut Vec<Rc<Watch>>,
    ) {
        if let Some(leadership) = &mut *replica.leadership.borrow_mut() {
            leadership.note(node, holding);
        }
        replica.advance(woken);
        if !replica.partition.borrow().isr.contains(&node) {
            self.consider_proposing(replica);
        }
    }
}
