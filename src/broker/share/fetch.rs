//! ShareFetch on one shard: acquires records from several share partitions, or waits for the first that has some.

use std::rc::Rc;

use ringlane_protocol::TopicIdPartition;

use super::{CompletionClaim, ShareFetchParams, ShareFetchResult, SharePartitionManager};

impl SharePartitionManager {
    pub(super) async fn acquire_records(
        self: &Rc<Self>,
        mut params: ShareFetchParams,
        keys: Vec<TopicIdPartition>,
    ) -> ShareFetchResult {
        let mut fetch_result = ShareFetchResult::new();
        for key in keys {
            let found = match self.get_or_load(&params.member.group, key) {
                Ok(host) if host.may_have_records() => host.acquire(&params).await,
                Ok(_) => continue,
                Err(error) => Err(error),
            };
            if let Some(found) = found.transpose() {
                let has_room = params.deduct(&found);
                fetch_result.push((key, found));
                if !has_room {
                    break;
                }
            }
        }
        fetch_result
    }

    pub(super) fn delay_fetch(
        self: &Rc<Self>,
        params: ShareFetchParams,
        keys: Vec<TopicIdPartition>,
        claim: CompletionClaim,
    ) {
        for key in keys {
            let host = match self.get_or_load(&params.member.group, key) {
                Ok(host) => host,
                Err(error) => {
                    return (claim.take().into_iter())
                        .for_each(|it| it.send(vec![(key, Err(error.clone()))]));
                }
            };
            host.add_delayed_fetch(&params, &claim);
        }
    }
}
