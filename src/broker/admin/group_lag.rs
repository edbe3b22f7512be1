//! The lag of the consumer groups that this node coordinates, for `/metrics`.
//!
//! Finding those that are furthest behind takes a pass over all of them, which can outlast a scrape. So a
//! scrape starts a pass, and shows the one before if passes are slow.

use std::cell::{Cell, RefCell};
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use ringlane_common::metrics::{ByGroupAndTopic, MAX_NAMED_SERIES};
use ringlane_metadata::Image;
use ringlane_runtime::{Sender, Signal, now, spawn, timeout, yield_if_due};

use super::progress::{KnownBounds, Progress, is_share_group, progress_of};
use crate::internal_client::{InternalClient, Lookups};
use crate::shard::Message;

/// The offsets of this many groups are in memory at once.
const GROUPS_AT_ONCE: usize = 50;
/// A scrape waits this long for its pass, unless the last one took longer.
const QUICK_PASS: Duration = Duration::from_secs(1);

/// By the shard that coordinates the group.
type Lags = BTreeMap<usize, ByGroupAndTopic>;

#[derive(Default)]
pub(super) struct GroupLag {
    last: RefCell<Lags>,
    is_running: Cell<bool>,
    is_slow: Cell<bool>,
    finished: Signal,
}

impl GroupLag {
    pub async fn latest(self: &Rc<Self>, image: &Arc<Image>, shards: &[Sender<Message>]) -> Lags {
        if !self.is_running.replace(true) {
            let (own, shard, image) = (self.clone(), shards[0].clone(), image.clone());
            let shards = shards.len();
            spawn(async move {
                let (started, client, image) = (now(), InternalClient::Through(&shard), &*image);
                *own.last.borrow_mut() = largest(Lookups { client, image }, shards).await;
                own.is_slow.set(now() - started > QUICK_PASS);
                own.is_running.set(false);
                own.finished.notify();
            });
        }
        let finished = self.finished.until(|| !self.is_running.get());
        if !self.is_slow.get() && timeout(QUICK_PASS, finished).await.is_none() {
            self.is_slow.set(true);
        }
        self.last.borrow().clone()
    }
}

async fn largest(lookups: Lookups<'_>, shards: usize) -> Lags {
    let own = lookups.image.node_id;
    let (mut groups, _) = lookups.groups([own].into_iter()).await;
    groups.retain(|group| !is_share_group(group));
    let (mut bounds, mut largest) = (KnownBounds::new(), BTreeMap::new());
    for some in groups.chunks(GROUPS_AT_ONCE) {
        let names = some.iter().map(|it| it.group_id.as_str());
        for (group, rows) in progress_of(lookups, names, &mut bounds).await {
            let slot = lookups
                .coordinator_partition(&group)
                .and_then(|home| home.slot_on(own));
            let group: Arc<str> = group.into();
            for of_topic in rows.chunk_by(|one, other| one.topic == other.topic) {
                // A topic is left out if one partition's lag is unknown, since a partial sum would look like
                // a lower lag.
                if let Some(lag) = of_topic.iter().map(Progress::lag).sum::<Option<i64>>() {
                    let names = (group.clone(), of_topic[0].topic.as_str().into());
                    largest.insert((Reverse(lag), names), slot.unwrap_or(0) as usize % shards);
                }
                if largest.len() > MAX_NAMED_SERIES {
                    largest.pop_last();
                }
            }
        }
        yield_if_due().await;
    }
    let mut lags = Lags::new();
    for ((Reverse(lag), names), shard) in largest {
        lags.entry(shard).or_default().insert(names, lag as u64);
    }
    lags
}
