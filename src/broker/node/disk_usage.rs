//! Reports this node's free space and the sizes of its replicas to the controller, for
//! `auto.rebalance.enable`.

use std::sync::Arc;

use futures::future::join_all;
use ringlane_metadata::Image;
use ringlane_runtime::sleep;
use ringlane_schema::peer::DiskUsageT;

use crate::shard::{Message, NodeShared};

pub async fn report_forever(node: Arc<NodeShared>) {
    loop {
        let is_on = |image: &Image| image.rebalance_interval().is_some();
        let image = node.controller.until(is_on).await;
        let next = sleep(image.rebalance_interval().expect("it was waited for"));
        drop(image);
        if let Some(usage) = measure(&node).await {
            node.controller.report_disk(usage).await;
        }
        next.await;
    }
}

/// `None` if a shard has no working store. The node then gets no replicas.
async fn measure(node: &NodeShared) -> Option<DiskUsageT> {
    let answers = join_all(node.shards.iter().map(|it| it.ask(Message::DiskUsage))).await;
    let shards: Vec<DiskUsageT> = answers.into_iter().collect::<Option<_>>()?;
    shards.into_iter().reduce(|mut all, shard| {
        all.replicas.extend(shard.replicas);
        all
    })
}
