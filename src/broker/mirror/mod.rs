//! Mirrors: topics that copy another cluster's at the same offsets, until they are promoted.
//!
//! Each leader fetches its own partition from the source, and its followers copy it as they would any records. Where to
//! go on follows from the log alone, so nothing is stored for a change of leader on either side.
//!
//! | Module | Job |
//! |---|---|
//! | `source` | The Kafka client for a source. |
//! | `follower`, `fetcher`, `session` | A shard's partitions of one mirror, and its fetch loop for each of the source's brokers. |
//! | `partition` | Checks the source's batches, and appends them. |
//! | `steps` | What a shard tells the coordinating node, and does for it. |
//! | `coordinator` | Carries out commands, and refreshes each mirror. |
//! | `topics`, `offsets`, `acls` | Follow the source's topics and settings, groups, and ACLs. |
//! | `promote` | Makes topics writable. |

mod acls;
mod coordinator;
mod fetcher;
mod follower;
mod offsets;
mod partition;
mod promote;
mod schemas;
mod session;
mod source;
mod steps;
mod topics;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use coordinator::Coordinator;
use follower::Follower;
use ringlane_common::metrics::Metrics;
use ringlane_protocol::messages::*;
use ringlane_runtime::{ReplyTo, sleep, spawn};

use crate::replica::{FetchManager, ReplicaManager};
use crate::shard::{ShardClient, ShardContext};

/// Of the node that coordinates mirrors.
pub const COORDINATING_SHARD: usize = 0;
/// A stream of new images costs at most one pass over the shard's replicas in this time.
const RECONCILE_PAUSE: Duration = Duration::from_millis(50);

pub enum MirrorMessage {
    Step(Box<MirrorStepRequest>, ReplyTo<Vec<MirrorPartition>>),
    Alter(Box<AlterMirrorRequest>, ReplyTo<AlterMirrorResponse>),
    Describe(
        Box<DescribeMirrorsRequest>,
        ReplyTo<DescribeMirrorsResponse>,
    ),
}

/// The components of a shard that mirrors work with.
#[derive(Clone)]
struct Local {
    context: Rc<ShardContext>,
    replicas: Rc<ReplicaManager>,
    fetches: Rc<FetchManager>,
}

pub struct Mirrors {
    local: Local,
    /// By mirror.
    followers: RefCell<BTreeMap<String, Rc<Follower>>>,
    coordinator: Rc<Coordinator>,
}

impl Mirrors {
    pub fn new(
        context: &Rc<ShardContext>,
        replicas: &Rc<ReplicaManager>,
        fetches: &Rc<FetchManager>,
        client: &ShardClient,
    ) -> Rc<Self> {
        Rc::new(Self {
            local: Local {
                context: context.clone(),
                replicas: replicas.clone(),
                fetches: fetches.clone(),
            },
            followers: RefCell::default(),
            coordinator: Coordinator::new(context.clone(), client.clone()),
        })
    }

    pub fn start(self: &Rc<Self>) {
        spawn(self.clone().reconcile_forever());
    }

    pub fn handle(self: &Rc<Self>, message: MirrorMessage) {
        let mirrors = self.clone();
        spawn(async move {
            match message {
                MirrorMessage::Step(request, reply) => reply.send(mirrors.step(&request).await),
                MirrorMessage::Alter(request, reply) => {
                    reply.send(mirrors.coordinator.alter(*request).await)
                }
                MirrorMessage::Describe(request, reply) => {
                    reply.send(mirrors.coordinator.describe(*request).await)
                }
            }
        });
    }

    /// Keeps a follower for each mirror, with the partitions that the shard leads.
    async fn reconcile_forever(self: Rc<Self>) {
        let context = &self.local.context;
        loop {
            let image = context.image();
            let mirrors = &image.mirrors.by_name;
            self.followers.borrow_mut().retain(|name, follower| {
                let stays = mirrors.contains_key(name);
                if !stays {
                    follower.end();
                }
                stays
            });
            for (name, mirror) in mirrors {
                let start = || Follower::start(self.local.clone(), mirror.clone());
                let follower = self
                    .followers
                    .borrow_mut()
                    .entry(name.clone())
                    .or_insert_with(start)
                    .clone();
                follower.reconcile(mirror);
            }
            if context.index == COORDINATING_SHARD {
                self.coordinator.reconcile(&image);
            }
            context.until_image(image.index + 1).await;
            if !mirrors.is_empty() {
                sleep(RECONCILE_PAUSE).await;
            }
        }
    }

    pub fn measure(&self, metrics: &mut Metrics) {
        for (name, follower) in &*self.followers.borrow() {
            let (mut lag, mut silence, mut stopped) = (0, Duration::ZERO, 0);
            for partition in follower.partitions().iter().filter(|it| it.is_following()) {
                let status = partition.status();
                lag += status.lag().unwrap_or(0) as u64;
                silence = silence.max(partition.silence());
                stopped += u64::from(status.is_stopped);
            }
            metrics.mirror_lag_records.insert(name.clone(), lag);
            metrics
                .mirror_silence_seconds
                .insert(name.clone(), silence.as_secs());
            metrics
                .mirror_stopped_partitions
                .insert(name.clone(), stopped);
        }
    }
}
