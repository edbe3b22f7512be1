//! The shard's regular look at its replicas, and the proposals for ISRs that follow from it.

use std::rc::Rc;
use std::time::Duration;

use crate::controller::ControllerRequest;
use crate::partition::Extent;
use crate::shard::Shard;
use crate::shard::replica::Replica;
use ringlane_metadata::{BrokerSession, Image, Partition};
use ringlane_protocol::ErrorCode;
use ringlane_runtime::{now, sleep, yield_if_due};
use ringlane_schema::cluster::AlterPartitionT;

const REVIEW_INTERVAL: Duration = Duration::from_millis(250);
const TIMEOUT: Duration = Duration::from_secs(10);

fn may_join(image: &Image, partition: &Partition, session: &BrokerSession) -> bool {
    image.is_live(session.node)
        && image.broker_of(session).is_some()
        && !image.is_excluded(partition, session.node)
}

fn max_lag(image: &Image) -> Duration {
    Duration::from_millis(image.settings.replica_lag_time_max_ms as u64)
}

impl Shard {
    /// It serves partitions with several replicas, so a node on its own leaves it asleep.
    pub(in crate::shard) async fn review_forever(self: Rc<Self>) {
        let is_replicated = |replica: &Rc<Replica>| replica.partition.borrow().replicas.len() > 1;
        loop {
            self.image_changed
                .until(|| {
                    self.image.borrow().brokers.len() > 1
                        || self.replicas.borrow().values().any(is_replicated)
                })
                .await;
            sleep((max_lag(&self.image()) / 4).clamp(REVIEW_INTERVAL / 10, REVIEW_INTERVAL)).await;
            for replicas in self.all_replicas().chunks(64) {
                replicas
                    .iter()
                    .filter(|_| !self.is_stopping.get())
                    .for_each(|replica| self.review(replica));
                yield_if_due().await;
            }
            self.replication.progressed.notify();
        }
    }

    fn review(self: &Rc<Self>, replica: &Rc<Replica>) {
        let (now, mut woken) = (now(), Vec::new());
        replica
            .commit_waiters
            .fail(ErrorCode::REQUEST_TIMED_OUT, |deadline| {
                deadline.is_some_and(|deadline| deadline <= now)
            });
        if let Some(leadership) = &mut *replica.leadership.borrow_mut() {
            leadership.review(
                &replica.partition.borrow(),
                replica.log.end_offset(),
                now,
                |session| may_join(&self.image.borrow(), &replica.partition.borrow(), session),
            );
        }
        if replica.leads() {
            replica.advance(&mut woken);
            self.consider_proposing(replica);
        } else if replica.following.borrow().is_none() && replica.check_online().is_ok() {
            self.assume_role(replica, &mut woken);
            if replica.leads() {
                self.retry_parked(&mut woken);
            }
        }
        self.report_to(woken);
    }

    pub(super) fn consider_proposing(&self, replica: &Rc<Replica>) {
        let (image, partition) = (self.image.borrow(), replica.partition.borrow());
        let log = Extent {
            start: replica.log.start_offset(),
            high_watermark: replica.high_watermark(),
            end: replica.log.end_offset(),
        };
        if let Some(leadership) = &mut *replica.leadership.borrow_mut()
            && replica.check_online().is_ok()
            && leadership.propose(&partition, log, max_lag(&image), now(), |session| {
                may_join(&image, &partition, session)
            })
        {
            self.replication
                .proposers
                .borrow_mut()
                .push(replica.clone());
            self.replication.proposed.notify();
        }
    }

    /// A proposal is out until its partition's record changes, so it is repeated until then.
    pub(in crate::shard) async fn propose_forever(self: Rc<Self>) {
        let proposers = &self.replication.proposers;
        let proposal_of =
            |replica: &Rc<Replica>| replica.leadership.borrow().as_ref()?.proposal().cloned();
        loop {
            self.replication
                .proposed
                .until(|| !proposers.borrow().is_empty())
                .await;
            let (replicas, proposals): (Vec<_>, Vec<_>) = proposers
                .take()
                .into_iter()
                .filter_map(|replica| Some((replica.clone(), proposal_of(&replica)?)))
                .unzip();
            if proposals.is_empty() {
                continue;
            }
            let lagging = proposals
                .iter()
                .filter(|proposal| !proposal.leaving.is_empty());
            if let Some(first) = lagging.clone().next() {
                tracing::warn!(shard = self.index, partitions = lagging.count(), followers = ?first.leaving, "followers have fallen behind, and are to leave their in-sync sets");
            }
            let request = AlterPartitionT {
                leader: self.node.session.clone(),
                proposals: proposals.clone(),
            };
            // The records tell the outcome.
            let _ = self
                .request(
                    ControllerRequest::AlterPartition(Box::new(request)),
                    TIMEOUT,
                )
                .await;
            // A refused follower would be proposed again at once, as fast as the controller commits.
            let is_any_left_out = replicas.iter().zip(&proposals).any(|(replica, sent)| {
                let isr = &replica.partition.borrow().isr;
                sent.joining.iter().any(|it| !isr.contains(&it.node))
            });
            let unanswered = replicas
                .into_iter()
                .zip(proposals)
                .filter(|(replica, sent)| proposal_of(replica).as_ref() == Some(sent));
            let unanswered: Vec<_> = unanswered.map(|(replica, _)| replica).collect();
            if is_any_left_out || !unanswered.is_empty() {
                proposers.borrow_mut().extend(unanswered);
                sleep(REVIEW_INTERVAL).await;
            }
        }
    }
}
