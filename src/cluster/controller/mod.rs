//! A node's controller thread. It keeps the node's copy of the metadata log, carries the node's
//! petitions and heartbeats to the leader, and is that leader when elected.

mod consensus;
mod court;
pub(crate) mod encoding;
mod founding;
mod link;
mod log_files;
mod mesh;
mod messages;
mod pleas;
mod raft_log;
mod securing;
mod sessions;

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use link::{ControllerLink, Ending, Event, Ruling, Update};

use super::{Image, MajorityClock, Session};
use crate::peer::Peers;
use crate::runtime::{Disk, Inbox, ReplyTo, breathe, now, random_id, timeout_at};
use crate::schema::cluster::ExposureT;
use crate::schema::peer::{HeadT, RaftMessageT};
use crate::storage::{DataDir, OpenError};
use consensus::{Consensus, Reign, TICK};
use court::Court;
use founding::Founding;
use link::Condition;
use mesh::{ChannelId, Mesh};
use pleas::Pleas;
pub use raft_log::{RaftLog, StoredLog};
use sessions::Sessions;

/// A tick this late means that the thread was held up, and has heard nobody meanwhile.
const STALL: Duration = Duration::from_millis(700);
const EVENTS_PER_TURN: usize = 1024;

pub struct Controller {
    consensus: Consensus,
    peers: Arc<Peers>,
    mesh: Rc<Mesh>,
    clock: Arc<MajorityClock>,
    incarnation: u64,
    /// From the node's registration, for its heartbeats.
    exposure: Option<ExposureT>,
    published: Arc<Image>,
    awaiting: Vec<(Condition, ReplyTo<Arc<Image>>)>,
    pleas: Pleas,
    founding: Founding,
    /// While this node leads.
    court: Option<Court>,
    reign: Option<Reign>,
    /// The last other node to lead, and when it was last heard.
    last_leader: Option<(u64, Instant)>,
    last_beat: Option<(Session, Instant)>,
    /// Where another node has said that the controller is.
    referral: Option<(i32, String)>,
    /// Listed voters that are not in the cluster, and have not been tried. They may have one of their own.
    strangers: BTreeSet<i32>,
    /// Listed voters that will have nothing to do with this node, and why.
    refusals: BTreeMap<i32, String>,
    resignation: Option<ReplyTo<()>>,
}

/// The connection on which a member has been heard, or else one to the address of its node.
fn way_to(mesh: &Rc<Mesh>, image: &Image, member: u64) -> Option<ChannelId> {
    mesh.to_member(member).or_else(|| {
        let broker = image
            .brokers
            .values()
            .find(|broker| broker.member == member)?;
        Some(mesh.to_node(broker.id, &broker.peer_address))
    })
}

impl Controller {
    /// Recovers the log. `empty` gives the node's id and start-up settings.
    pub async fn open(
        disk: Rc<dyn Disk>,
        directory: &DataDir,
        empty: Image,
        peers: Arc<Peers>,
        link: &ControllerLink,
    ) -> Result<Self, OpenError> {
        let path = &directory.controller();
        let log = RaftLog::open(disk, directory, empty).await?;
        let image = log.image();
        if !image.cluster_id.is_empty()
            && **peers
                .own
                .cluster_id
                .get_or_init(|| image.cluster_id.to_string())
                != *image.cluster_id
        {
            return Err(OpenError::Refused(format!(
                "{} belongs to another cluster than its data directory",
                path.display()
            )));
        }
        let is_stranger = |node: &i32| *node != image.node_id && !image.brokers.contains_key(node);
        Ok(Self {
            consensus: Consensus::new(log).map_err(|error| OpenError::damaged(path, error))?,
            mesh: Mesh::new(peers.clone(), link.0.clone()),
            clock: link.1.clone(),
            incarnation: random_id().as_u64_pair().1,
            exposure: None,
            awaiting: Vec::new(),
            pleas: Pleas::default(),
            founding: Founding::new(&peers),
            court: None,
            reign: None,
            last_leader: None,
            last_beat: None,
            referral: None,
            strangers: peers.listed.keys().copied().filter(is_stranger).collect(),
            refusals: BTreeMap::new(),
            resignation: None,
            published: image,
            peers,
        })
    }

    pub fn image(&self) -> Arc<Image> {
        self.consensus.image()
    }

    /// Each update is published before the rulings that it results from are passed on.
    pub async fn run(mut self, events: Inbox<Event>, publish: impl AsyncFn(Update)) -> Ending {
        let mut next_tick = now() + TICK;
        loop {
            let wake_at = if self.work(&publish).await {
                now()
            } else {
                next_tick
            };
            breathe().await;
            let first = timeout_at(wake_at, events.next()).await.flatten();
            for event in first
                .into_iter()
                .chain(std::iter::from_fn(|| events.try_next()).take(EVENTS_PER_TURN))
            {
                if let Err(ending) = self.handle(event) {
                    return ending;
                }
            }
            let now = now();
            if now >= next_tick {
                if let Some(court) = self.court.as_mut().filter(|_| now - next_tick > STALL) {
                    court.sessions.restart_timers(now);
                }
                self.consensus.tick();
                next_tick = now + TICK;
            }
        }
    }

    /// Starts at most one round, so that heartbeats are heard between two. True if another may be due.
    async fn work(&mut self, publish: &impl AsyncFn(Update)) -> bool {
        self.settle(publish).await;
        self.send_pleas();
        if self.peers.own.cluster_id.get().is_none()
            && let Some((voters, changes)) = self.founding.charter()
        {
            self.consensus.found(voters, changes).await;
            self.settle(publish).await;
            self.send_pleas();
        }
        let Some(court) = self.court.as_mut().filter(|_| self.consensus.may_decide()) else {
            return false;
        };
        if self.resignation.is_some() && !self.consensus.resign() {
            self.resignation = None;
        }
        self.resignation.is_some()
            || self.consensus.adjust_roles()
            || court.sit(&mut self.consensus, self.incarnation, now())
    }

    async fn settle(&mut self, publish: &impl AsyncFn(Update)) {
        let (mesh, log) = (&self.mesh, self.consensus.log());
        let send = |message: RaftMessageT| {
            if let Some(channel) = way_to(mesh, &log.image(), message.to) {
                mesh.send(channel, HeadT::RaftMessage(Box::new(message)));
            }
        };
        self.consensus.settle(send).await;

        let image = self.image();
        if image.index != self.published.index {
            self.peers
                .own
                .cluster_id
                .get_or_init(|| image.cluster_id.to_string());
            let mut topics = std::mem::take(&mut self.consensus.touched);
            topics.sort_unstable();
            topics.dedup();
            publish(Update {
                image: image.clone(),
                topics: topics.into(),
            })
            .await;
            let before = std::mem::replace(&mut self.published, image.clone());
            // The cluster ports stay open until the controller hears that this node has the secret.
            if before.secret.is_none() && image.secret.is_some() {
                self.repeat_beat();
            }
        }
        self.awaiting
            .extract_if(.., |(condition, _)| condition(&image))
            .for_each(|(_, reply)| reply.send(image.clone()));
        self.follow_reign();
        for (origin, ruling) in self
            .court
            .as_mut()
            .map(|court| court.take_rulings(image.index))
            .unwrap_or_default()
        {
            self.pass_ruling(origin, ruling);
        }
    }

    fn follow_reign(&mut self) {
        let reign = self.consensus.reign();
        if std::mem::replace(&mut self.reign, reign) != reign {
            let sessions = || Sessions::new(now(), self.last_leader);
            self.court = self
                .consensus
                .leads()
                .then(|| Court::new(sessions(), now()));
            if self.court.is_some() && self.published.brokers.len() > 1 {
                tracing::info!(
                    node = self.published.node_id,
                    "this node is now the controller"
                );
            }
            // The new controller elects nobody that it has not heard from.
            if reign.is_some() {
                self.repeat_beat();
            }
        }
        if self.court.is_none() && reign.is_some() {
            self.resignation = None;
        }
    }

    /// Sends the last heartbeat again, unless the shards have been silent since.
    fn repeat_beat(&mut self) {
        let recent = self.last_beat.clone();
        if let Some((session, _)) = recent.filter(|(_, at)| now() - *at < 2 * STALL) {
            self.send_beat(session);
        }
    }
}
