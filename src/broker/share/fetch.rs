//! ShareFetch on one shard: acquires records from several share partitions, or waits for the first that has some.

use std::rc::Rc;

use super::{Claim, Demand, Findings, SharePartitionManager};
use ringlane_protocol::TopicIdPartition;

impl SharePartitionManager {
    pub(super) async fn acquire_records(
        self: &Rc<Self>,
        mut demand: Demand,
        keys: Vec<TopicIdPartition>,
    ) -> Findings {
        let mut findings = Findings::new();
        for key in keys {
            let found = match self.get_or_load(&demand.member.group, key) {
                Ok(host) if host.may_have_records() => {
                    host.acquire(&demand, findings.is_empty()).await
                }
                Ok(_) => continue,
                Err(error) => Err(error),
            };
            if let Some(found) = found.transpose() {
                let has_room = demand.deduct(&found);
                findings.push((key, found));
                if !has_room {
                    break;
                }
            }
        }
        findings
    }

    pub(super) fn delay_fetch(
        self: &Rc<Self>,
        demand: Demand,
        keys: Vec<TopicIdPartition>,
        claim: Claim,
    ) {
        for key in keys {
            let host = match self.get_or_load(&demand.member.group, key) {
                Ok(host) => host,
                Err(error) => {
                    return (claim.take().into_iter())
                        .for_each(|it| it.send(vec![(key, Err(error.clone()))]));
                }
            };
            host.add_delayed_fetch(&demand, &claim);
        }
    }
}
