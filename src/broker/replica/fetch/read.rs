//! Works out what a fetch returns for each partition. Nothing here waits: records that are not cached are
//! only listed, to be read from disk afterwards.

use std::rc::Rc;

use super::{DelayedFetch, FetchManager};
use crate::replica::{Bounds, Isolation, News, Replica, Report, Wanted};
use ringlane_protocol::ErrorCode;
use ringlane_protocol::batch::HEADER_BYTES;
use ringlane_storage::{Derived, Plan, Slice, Want};

#[derive(Default)]
pub(super) struct ReadPlan {
    pub reports: Vec<Report>,
    /// Records to read from disk, each with the index of its entry in `reports`.
    pub stored: Vec<(usize, Rc<Replica>, Want)>,
    pub bytes: usize,
    pub memory: usize,
    pub is_full: bool,
    pub cache_hits: u64,
}

impl FetchManager {
    pub(super) fn plan_read(&self, delayed: &DelayedFetch, max_bytes: usize) -> ReadPlan {
        let mut read_plan = ReadPlan::default();
        let partitions = delayed.partitions.borrow();
        delayed.changed.borrow_mut().retain(|&(_, token)| {
            let wanted = &partitions[&token];
            let (bounds, news) = match self.replicas.online_replica(wanted.key) {
                Err(code) => (Bounds::UNKNOWN, News::Failed(code)),
                Ok((replica, _)) => {
                    match self.check_read_replica(
                        &replica,
                        wanted,
                        delayed.rack.borrow().as_deref(),
                    ) {
                        Some(news) => (replica.bounds(), news),
                        None => (
                            replica.bounds(),
                            read_plan.add_partition(
                                replica,
                                wanted,
                                delayed.isolation.get(),
                                max_bytes,
                            ),
                        ),
                    }
                }
            };
            let has_update = !matches!(news, News::Bounds)
                || bounds != wanted.known
                || wanted.offset < bounds.high_watermark;
            if has_update {
                read_plan.reports.push(Report {
                    token,
                    bounds,
                    news,
                });
            }
            has_update
        });
        read_plan
    }

    /// `None` if this replica is to serve the consumer. Otherwise an error, or a preferred read replica
    /// (KIP-392). A follower never reports a bad offset, since it may only be behind: it sends the consumer to
    /// the leader.
    fn check_read_replica(
        &self,
        replica: &Replica,
        wanted: &Wanted,
        rack: Option<&str>,
    ) -> Option<News> {
        let (image, partition, own) = (
            self.context.image_ref(),
            replica.partition(),
            self.context.node.session.node,
        );
        let Some(state) = replica.leader_state() else {
            let may_serve = rack.is_some()
                && partition.isr.contains(&own)
                && !replica.is_truncating()
                && check_fetch_offset(replica, wanted).is_none();
            return (!may_serve).then(|| {
                News::Failed(
                    replica
                        .check_epoch(wanted.leader_epoch)
                        .err()
                        .unwrap_or(ErrorCode::NOT_LEADER_OR_FOLLOWER),
                )
            });
        };
        let is_in_rack = |node| {
            image
                .live_broker(node)
                .is_some_and(|broker| broker.rack.as_deref() == rack)
        };
        let has_offset = |node| {
            state
                .follower_offsets(node)
                .is_some_and(|offsets| (offsets.start..=offsets.flushed).contains(&wanted.offset))
        };
        check_fetch_offset(replica, wanted).or_else(|| {
            rack.filter(|_| !is_in_rack(own))?;
            partition
                .isr
                .iter()
                .copied()
                .find(|&node| is_in_rack(node) && has_offset(node))
                .map(News::Nearer)
        })
    }
}

/// Checks the consumer's leader epoch and offset, and whether its last fetched epoch diverges from the log
/// (KIP-320).
fn check_fetch_offset(replica: &Replica, wanted: &Wanted) -> Option<News> {
    if let Err(code) = replica.check_epoch(wanted.leader_epoch) {
        return Some(News::Failed(code));
    }
    let out_of_range = Some(News::Failed(ErrorCode::OFFSET_OUT_OF_RANGE));
    if wanted.offset < replica.log.start_offset() {
        return out_of_range;
    }
    if wanted.last_fetched_epoch >= 0 {
        match replica.end_of_epoch(wanted.last_fetched_epoch) {
            None => return out_of_range,
            Some((epoch, end_offset))
                if epoch < wanted.last_fetched_epoch || end_offset < wanted.offset =>
            {
                return Some(News::Diverged { epoch, end_offset });
            }
            Some(_) => {}
        }
    }
    out_of_range.filter(|_| wanted.offset > replica.log.end_offset())
}

impl ReadPlan {
    /// Plans to return as many of the partition's records as fit. The caller must push its entry to `reports`
    /// next.
    fn add_partition(
        &mut self,
        replica: Rc<Replica>,
        wanted: &Wanted,
        isolation: Isolation,
        max_bytes: usize,
    ) -> News {
        let mut want = Want {
            offset: wanted.offset,
            end_offset: replica.bounds().end(isolation),
            max_bytes: wanted.max_bytes.min(max_bytes.saturating_sub(self.bytes)),
            at_least_one: self.bytes == 0,
            every_batch: false,
        };
        // The inner `None` means that the aborted transactions are not in memory, and must be found in the log.
        let mut aborts = (isolation == Isolation::ReadCommitted && want.offset < want.end_offset)
            .then(|| replica.log.state().aborts_from(want.offset));
        if let Some(Some(known)) = &aborts
            && known.until < want.end_offset
        {
            let narrowed = Want {
                end_offset: known.until,
                ..want
            };
            match replica.log.plan(narrowed) {
                Plan::Resident(slice) if slice.bytes != HEADER_BYTES => want = narrowed,
                // The range whose aborts are known may have no record. `read_stable` then goes on to the next
                // range.
                _ => aborts = Some(None),
            }
        }
        self.is_full |=
            self.bytes > 0 && want.max_bytes < HEADER_BYTES && want.offset < want.end_offset;
        let plan = match replica.log.plan(want) {
            Plan::Resident(Slice {
                bytes: bytes @ 1.., ..
            }) if matches!(aborts, Some(None)) => {
                want.max_bytes = bytes;
                Plan::Stored {
                    bytes,
                    memory: 2 * bytes,
                }
            }
            plan => plan,
        };
        match plan {
            Plan::Resident(slice) if slice.bytes == 0 => News::Bounds,
            Plan::Resident(slice) => {
                self.bytes += slice.bytes;
                self.memory += slice.bytes;
                self.cache_hits += 1;
                let aborted = aborts.flatten().map(|aborts| aborts.among(&slice));
                News::Records(slice, aborted.unwrap_or_default())
            }
            Plan::Stored { bytes, memory } => {
                self.bytes += bytes;
                self.memory += memory;
                self.stored.push((self.reports.len(), replica, want));
                News::Bounds
            }
        }
    }
}
