//! A running node's checks of its own health. It sends a heartbeat only if its shards answer and its disk
//! makes progress, and it tells the shards when they are fenced or cut off.

mod connectivity;
mod probes;
mod stall;

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use futures::future::join_all;
use probes::Probes;
pub use probes::answer_probes;
use ringlane_metadata::Image;
use ringlane_runtime::{DiskActivity, now, sleep, spawn, timeout};
use ringlane_schema::cluster::BrokerState;
use stall::{DiskState, Sample, StallDetector};

use crate::controller::{Health, NodeReport};
use crate::shard::{Connectivity, Message, NodeShared, ShardHealth};

/// How each of a node's threads uses the disk.
pub struct Disks {
    pub controller: Arc<DiskActivity>,
    pub shards: Vec<Arc<DiskActivity>>,
}

impl Disks {
    pub fn new(shards: usize) -> Self {
        Self {
            controller: Arc::default(),
            shards: (0..shards).map(|_| Arc::default()).collect(),
        }
    }

    fn sample(&self, node: &NodeShared, shards: &[ShardHealth]) -> Sample {
        let all = self.shards.iter().chain([&self.controller]);
        let disks: Vec<_> = all.map(|disk| disk.progress()).collect();
        // A commit that waits for free space is no stall: the node says that its disk is full.
        let commits = (shards
            .iter()
            .map(|it| it.committing_since.filter(|_| !it.is_disk_full)))
        .chain([node.controller.status().log_busy_since()]);
        let blocked_since = commits
            .zip(&disks)
            .filter_map(|(since, disk)| since.and(since.max(disk.writes.last_success)));
        Sample {
            blocked_since: blocked_since.collect(),
            disks,
        }
    }
}

fn image_of(node: &NodeShared) -> Arc<Image> {
    (node.controller.image()).expect("a registered node has an image")
}

pub fn start(node: &Arc<NodeShared>, disks: Arc<Disks>) {
    let probes = Probes::new(node.clone());
    let disk_state = Rc::new(Cell::new(DiskState::Moving));
    spawn(send_heartbeats(
        node.clone(),
        disks,
        probes.clone(),
        disk_state.clone(),
    ));
    spawn(assess_forever(node.clone(), probes, disk_state));
}

async fn send_heartbeats(
    node: Arc<NodeShared>,
    disks: Arc<Disks>,
    probes: Rc<Probes>,
    last_disk_state: Rc<Cell<DiskState>>,
) {
    let (mut detector, mut is_disk_full) = (StallDetector::default(), false);
    let mut pings = None;
    loop {
        let image = image_of(&node);
        let (interval, session) = (image.heartbeat_interval(), image.session_timeout());
        let next = sleep(interval);
        let ping_all = || join_all(node.shards.iter().map(|shard| shard.ask(Message::Ping)));
        let answers = timeout(interval, pings.get_or_insert_with(ping_all)).await;
        pings.take_if(|_| answers.is_some());
        let shards: Option<Vec<ShardHealth>> = answers.and_then(|it| it.into_iter().collect());
        if let Some(shards) = &shards {
            is_disk_full = shards.iter().any(|it| it.is_disk_full);
        }
        let sample = shards.map(|shards| disks.sample(&node, &shards));
        let disk_state = detector.check(sample.as_ref(), session, now());
        last_disk_state.set(disk_state);
        (node.controller.status()).set_disk(disk_state == DiskState::Stalled, is_disk_full);
        if disk_state == DiskState::Moving {
            node.controller.heartbeat(NodeReport {
                session: node.session,
                is_disk_full,
                failed_dials: probes.failed_dials(&image),
            });
        }
        next.await;
    }
}

async fn assess_forever(
    node: Arc<NodeShared>,
    probes: Rc<Probes>,
    disk_state: Rc<Cell<DiskState>>,
) {
    // Every node starts out fenced.
    let is_started = |image: &Image| {
        (image.broker_of(node.session)).is_none_or(|own| own.state != BrokerState::Fenced)
    };
    let mut last = None;
    loop {
        let (image, health) = (image_of(&node), node.controller.health());
        probes.follow(&image);
        if last.is_none() && is_started(&image) {
            last = Some((health, Connectivity::Informed));
        }
        if let Some((last_health, last_connectivity)) = &mut last {
            let connectivity = connectivity::assess(&image, health, &probes.states());
            log_health(std::mem::replace(last_health, health), health);
            if connectivity != *last_connectivity {
                log_connectivity(last_connectivity, &connectivity, health, disk_state.get());
                (node.shards.iter())
                    .for_each(|it| it.send(Message::Connectivity(connectivity.clone())));
                *last_connectivity = connectivity;
            }
        }
        sleep(image.heartbeat_interval() / 2).await;
    }
}

fn log_health(before: Health, health: Health) {
    match (before.is_disk_stalled, health.is_disk_stalled) {
        (false, true) => tracing::error!(
            "the disk or a shard has made no progress for broker.session.timeout.ms, so this node sends no heartbeats"
        ),
        (true, false) => tracing::info!("the disk and the shards make progress again"),
        _ => {}
    }
    match (before.has_controller, health.has_controller) {
        (true, false) => tracing::warn!("this node hears from no controller"),
        (false, true) => tracing::info!("this node hears from the controller again"),
        _ => {}
    }
}

fn log_connectivity(
    before: &Connectivity,
    connectivity: &Connectivity,
    health: Health,
    disk_state: DiskState,
) {
    let cause = match (disk_state, health.has_controller) {
        (DiskState::Waiting | DiskState::Stalled, _) => "its disk or a shard is stalled",
        (DiskState::Moving, false) => "it cannot reach the controller",
        (DiskState::Moving, true) => "its heartbeats did not reach the controller in time",
    };
    match (before, connectivity) {
        (Connectivity::CutOff { .. }, Connectivity::CutOff { .. }) => {}
        (_, Connectivity::CutOff { from }) => tracing::warn!(
            nodes = ?from,
            "this node is cut off from the other nodes, which may have elected new leaders: it refuses writes, and closes connections so that clients ask another node"
        ),
        (_, Connectivity::Fenced) => tracing::warn!(
            "this node is fenced, because {cause}: it sends clients to the new leaders"
        ),
        (_, Connectivity::Informed) => tracing::info!("this node is no longer fenced or cut off"),
    }
}
