//! Tells the controller of replicas that may no longer be elected. A damaged store is reset only after the
//! controller has recorded that, so that no election counts on records that are gone.
//! Test: `a_shard_with_a_damaged_journal_is_refilled_only_if_others_hold_it_all`.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use ringlane_metadata::{Image, Partition};
use ringlane_runtime::sleep;
use ringlane_schema::cluster::LostReplicasT;

use super::RepairManager;
use crate::controller::{ControllerRequest, ControllerResponse};
use crate::shard::NodeShared;

const CHECK_INTERVAL: Duration = Duration::from_millis(500);
const TIMEOUT: Duration = Duration::from_secs(10);

/// Returns an image that shows the losses, unless the controller did not answer.
pub async fn report_lost_replicas<'a>(
    node: &NodeShared,
    partitions: impl Iterator<Item = &'a Arc<Partition>>,
) -> Option<Arc<Image>> {
    let losses = LostReplicasT {
        session: node.session.into(),
        partitions: partitions.map(|partition| partition.key().into()).collect(),
    };
    let answer = node
        .controller
        .ask(ControllerRequest::LostReplicas(Box::new(losses)), TIMEOUT)
        .await?;
    matches!(answer.response, ControllerResponse::Done(_)).then_some(())?;
    Some(
        node.controller
            .until(move |image| image.index >= answer.index)
            .await,
    )
}

/// For a shard whose store is damaged as a whole, before its node is live. Returns a newer image, and
/// whether other nodes have all that the store held.
pub async fn give_up_store(
    node: &NodeShared,
    shard: usize,
    image: Arc<Image>,
) -> (Arc<Image>, bool) {
    let image = loop {
        match report_lost_replicas(node, node.partitions_of(shard, &image)).await {
            Some(image) => break image,
            None => sleep(CHECK_INTERVAL).await,
        }
    };
    let own = node.session.node;
    let is_replaceable = image.brokers.len() > 1
        && node
            .partitions_of(shard, &image)
            .all(|partition| partition.has_candidate_besides(own) && !partition.is_candidate(own));
    (image, is_replaceable)
}

impl RepairManager {
    /// For a shard that runs without its store, since that may hold the last copy of some partition.
    pub async fn report_lost_store_forever(self: Rc<Self>) {
        let own = self.context.node.session.node;
        loop {
            self.context
                .image_changed()
                .until(|| self.context.image_ref().brokers.len() > 1)
                .await;
            sleep(CHECK_INTERVAL).await;
            let image = self.context.image();
            let lost = || {
                (self.context.node.partitions_of(self.context.index, &image))
                    .filter(|it| it.is_candidate(own) && it.has_candidate_besides(own))
            };
            if lost().next().is_some()
                && let Some(image) = report_lost_replicas(&self.context.node, lost()).await
            {
                self.context.until_image(image.index).await;
            }
        }
    }
}
