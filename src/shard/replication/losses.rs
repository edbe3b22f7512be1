//! Damaged replicas. Each first gives up its claim to lead, and is emptied only once that is recorded,
//! so that no leader counts on records that it no longer has.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use crate::cluster::{Image, Partition, Petition, Verdict};
use crate::runtime::sleep;
use crate::schema::cluster::LossesT;
use crate::shard::replica::Replica;
use crate::shard::{Node, Shard};

const CHECK_INTERVAL: Duration = Duration::from_millis(500);
const PATIENCE: Duration = Duration::from_secs(10);

/// Returns an image that shows the losses, unless the controller did not answer.
async fn report<'a>(
    node: &Node,
    partitions: impl Iterator<Item = &'a Arc<Partition>>,
) -> Option<Arc<Image>> {
    let losses = LossesT {
        session: node.session.clone(),
        partitions: partitions.map(|partition| partition.key().into()).collect(),
    };
    let ruling = node
        .controller
        .ask(Petition::Losses(Box::new(losses)), PATIENCE)
        .await?;
    matches!(ruling.verdict, Verdict::Done(_)).then_some(())?;
    Some(
        node.controller
            .until(move |image| image.index >= ruling.index)
            .await,
    )
}

/// For a shard whose store is damaged as a whole, before its node is live. Returns a newer image, and
/// whether other nodes have all that the store held.
pub async fn give_up_store(node: &Node, shard: usize, image: Arc<Image>) -> (Arc<Image>, bool) {
    let image = loop {
        match report(node, node.partitions_of(shard, &image)).await {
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

impl Shard {
    pub(in crate::shard) async fn mend_forever(self: Rc<Self>) {
        let own = self.node.session.node;
        let mut given_up: Vec<Rc<Replica>> = Vec::new();
        loop {
            self.image_changed
                .until(|| self.image.borrow().brokers.len() > 1)
                .await;
            sleep(CHECK_INTERVAL).await;
            let mut damaged = self.all_replicas();
            damaged.retain(|replica| {
                replica.log.damage().is_some()
                    && !given_up.iter().any(|other| Rc::ptr_eq(other, replica))
            });
            let image = self.image();
            let mut lost: Vec<_> = match self.store {
                Some(_) => damaged
                    .iter()
                    .map(|replica| replica.partition.borrow().clone())
                    .collect(),
                None => self
                    .node
                    .partitions_of(self.index, &image)
                    .filter(|partition| partition.is_candidate(own))
                    .cloned()
                    .collect(),
            };
            lost.retain(|partition| partition.has_candidate_besides(own));
            if !lost.is_empty()
                && let Some(image) = report(&self.node, lost.iter()).await
            {
                self.until_image(image.index).await;
                let is_out = |replica: &Rc<Replica>| {
                    lost.iter()
                        .any(|partition| partition.key() == replica.log.key())
                        && !replica.partition.borrow().is_candidate(own)
                };
                given_up.extend(damaged.into_iter().filter(is_out));
            }
            given_up.retain(|replica| !self.renew(replica));
        }
    }

    /// Replaces the log with an empty one, once another node leads. False if that has to wait.
    fn renew(self: &Rc<Self>, replica: &Rc<Replica>) -> bool {
        let (image, key, partition) = (
            self.image(),
            replica.log.key(),
            replica.partition.borrow().clone(),
        );
        let is_hosted = self
            .replicas
            .borrow()
            .get(&key)
            .is_some_and(|hosted| Rc::ptr_eq(hosted, replica));
        let Some((topic, store)) = image
            .topic_by_id(key.topic_id)
            .zip(self.store.as_ref())
            .filter(|_| is_hosted && !self.is_stopping.get())
        else {
            return true;
        };
        if !image.is_live(partition.leader) || partition.is_candidate(self.node.session.node) {
            return false;
        }
        tracing::warn!(
            topic = &*topic.name,
            key.partition,
            from = partition.leader,
            "refilling a damaged replica"
        );
        let mut woken = Vec::new();
        self.drop_replica(store, key, &mut woken);
        self.host(
            store,
            topic,
            &partition,
            &mut |key, slot| store.create(key, slot),
            &mut woken,
        );
        self.report_to(woken);
        true
    }
}
