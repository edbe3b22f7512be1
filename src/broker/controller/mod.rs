//! The controller, which does the job of Kafka's KRaft quorum (KIP-595, KIP-631).
//!
//! Every node has a controller thread. It keeps the node's copy of the metadata log as a Raft voter or
//! learner, gives the shards a new image as entries commit, and carries the node's requests and heartbeats to
//! the active controller. On the Raft leader it is the active controller: see `active`, and `decide` for the
//! rules.

mod active;
mod balancer;
mod consensus;
mod decide;
pub(crate) mod encoding;
mod founding;
mod impairments;
mod link;
mod log_files;
mod mesh;
mod messages;
mod raft_log;
mod requests;
mod restores;
mod securing;
mod sessions;
mod snapshots;
mod standby;
mod status;

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use active::ActiveController;
use bytes::Bytes;
use consensus::{Consensus, LeaderAndTerm, TICK};
pub use decide::{
    HeldLog, PARTITIONS_PER_REQUEST, ROUND_RECORDS, Refounding, ResourceType, check_topic_name,
    names_this_node,
};
use founding::Founding;
use link::Condition;
pub use link::{ControllerLink, ControllerReply, Event, NodeReport, StopReason, Update};
use mesh::{ChannelId, Mesh};
pub use raft_log::{RaftLog, StoredLog};
use requests::PendingRequests;
use ringlane_metadata::{Image, MajorityClock};
use ringlane_protocol::NodeId;
use ringlane_runtime::{Disk, Inbox, ReplyTo, now, race, random_id, timeout_at, yield_if_due};
use ringlane_schema::cluster::PortSecurityT;
pub use ringlane_schema::cluster::{
    ControllerRequestT as ControllerRequest, ControllerResponseT as ControllerResponse,
};
use ringlane_schema::peer::{HeadT, HeartbeatT, RaftMessageT};
use ringlane_storage::{DataDir, OpenError};
use sessions::Sessions;
pub use snapshots::{decode_image, encode_image};
use standby::{Before, Standby};
pub use status::{Health, Status};

use crate::peer::Peers;

/// A tick this late means that the thread was held up, and has heard nobody meanwhile.
const STALL: Duration = Duration::from_millis(700);
const EVENTS_PER_TURN: usize = 1024;

pub struct Controller {
    consensus: Consensus,
    peers: Arc<Peers>,
    mesh: Rc<Mesh>,
    clock: Arc<MajorityClock>,
    status: Arc<Status>,
    incarnation: u64,
    /// From the node's registration, for its heartbeats.
    port_security: Option<PortSecurityT>,
    published: Arc<Image>,
    awaiting: Vec<(Condition, ReplyTo<Arc<Image>>)>,
    requests: PendingRequests,
    founding: Founding,
    /// Present while this node is the Raft leader.
    active: Option<ActiveController>,
    leader_and_term: Option<LeaderAndTerm>,
    /// The last other node to lead, and when it was last heard.
    last_leader: Option<(u64, Instant)>,
    /// When each member was last heard.
    members_heard: BTreeMap<u64, Instant>,
    last_heartbeat: Option<(NodeReport, Instant)>,
    sent_heartbeat: Option<Rc<HeartbeatT>>,
    /// Where another node has said that the controller is.
    redirect: Option<(NodeId, String)>,
    /// The nodes in `--voters` that are not in the image and have not been dialled yet. They may belong to
    /// another cluster, so this node does not register with itself before it has tried them.
    untried_voters: BTreeSet<NodeId>,
    /// The nodes in `--voters` that refuse this node's connections, and why.
    refusals: BTreeMap<NodeId, String>,
    resignation: Option<ReplyTo<()>>,
}

/// The connection on which a member has been heard, or else one to the address of its node.
fn channel_to(mesh: &Rc<Mesh>, image: &Image, member: u64) -> Option<ChannelId> {
    (mesh.to_member(member)).or_else(|| dial_member(mesh, image, member))
}

fn dial_member(mesh: &Rc<Mesh>, image: &Image, member: u64) -> Option<ChannelId> {
    let broker = image.brokers.values().find(|it| it.member == member)?;
    Some(mesh.to_node(broker.id, &broker.peer_address))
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
        let is_untried =
            |node: &NodeId| *node != image.node_id && !image.brokers.contains_key(node);
        Ok(Self {
            consensus: Consensus::new(log).map_err(|error| OpenError::damaged(path, error))?,
            mesh: Mesh::new(peers.clone(), link.0.clone()),
            clock: link.1.clone(),
            status: link.2.clone(),
            incarnation: random_id().as_u64_pair().1,
            port_security: None,
            awaiting: Vec::new(),
            requests: PendingRequests::default(),
            founding: Founding::new(&peers),
            active: None,
            leader_and_term: None,
            last_leader: None,
            members_heard: BTreeMap::new(),
            last_heartbeat: None,
            sent_heartbeat: None,
            redirect: None,
            untried_voters: peers.listed.keys().copied().filter(is_untried).collect(),
            refusals: BTreeMap::new(),
            resignation: None,
            published: image,
            peers,
        })
    }

    pub fn image(&self) -> Arc<Image> {
        self.consensus.image()
    }

    /// For a data directory that may have been restored from a backup.
    pub fn suspect_copy(&mut self) {
        self.consensus.suspect_copy();
    }

    /// Each update is published before the responses that it results from are passed on.
    pub async fn run(mut self, events: Inbox<Event>, publish: impl AsyncFn(Update)) -> StopReason {
        let mut next_tick = now() + TICK;
        let mut standby = Standby::new(self.mesh.clone(), self.status.clone());
        loop {
            let before = Before {
                image: self.published.clone(),
                term: self
                    .leader_and_term
                    .map_or(0, |leader_and_term| leader_and_term.term),
                leader: (self.last_leader.filter(|_| self.active.is_none()))
                    .and_then(|(member, _)| self.mesh.to_member(member)),
                heartbeat: self.sent_heartbeat.clone(),
            };
            let may_have_more = race(self.work(&publish), standby.serve(&events, before)).await;
            self.status.set_log_busy_since(None);
            let wake_at = match may_have_more || !standby.deferred.is_empty() {
                true => now(),
                false => next_tick,
            };
            yield_if_due().await;
            let first = timeout_at(wake_at, events.next()).await.flatten();
            for event in (standby.deferred.drain(..).chain(first))
                .chain(std::iter::from_fn(|| events.try_next()).take(EVENTS_PER_TURN))
            {
                if let Err(reason) = self.handle(event) {
                    return reason;
                }
            }
            let now = now();
            if now >= next_tick {
                if let Some(active) = self.active.as_mut().filter(|_| now - next_tick > STALL) {
                    active.sessions.restart_timers(now);
                }
                self.consensus.tick();
                self.note_majority(now);
                next_tick = now + TICK;
            }
        }
    }

    /// On the active controller, health reports a controller for as long as a majority of the voters answers.
    fn note_majority(&mut self, now: Instant) {
        (self.members_heard).retain(|&member, _| self.consensus.includes(member));
        if self.active.is_some() {
            let heard = |member: &u64| match *member == self.consensus.member() {
                true => Some(now),
                false => self.members_heard.get(member).copied(),
            };
            let mut times: Vec<_> = self
                .consensus
                .log()
                .roles()
                .voters
                .iter()
                .map(heard)
                .collect();
            times.sort_unstable();
            if let Some(&Some(at)) = times.get(times.len().saturating_sub(1) / 2) {
                self.status.note_controller(at, self.published.index);
            }
        }
    }

    /// Starts at most one round, so that heartbeats are heard between two. True if another may be due.
    async fn work(&mut self, publish: &impl AsyncFn(Update)) -> bool {
        self.settle(publish).await;
        self.send_requests();
        if self.peers.own.cluster_id.get().is_none()
            && let Some((voters, changes)) = self.founding.founding_records()
        {
            self.consensus.found(voters, changes).await;
            self.settle(publish).await;
            self.send_requests();
        }
        let Some(active) = self.active.as_mut().filter(|_| self.consensus.may_decide()) else {
            return false;
        };
        if self.resignation.is_some() && !self.consensus.resign() {
            self.resignation = None;
        }
        self.resignation.is_some()
            || self.consensus.adjust_roles()
            || active.start_round(&mut self.consensus, self.incarnation, now())
    }

    async fn settle(&mut self, publish: &impl AsyncFn(Update)) {
        let (mesh, log) = (&self.mesh, self.consensus.log());
        let send = |message: RaftMessageT, snapshot_data: Bytes| {
            if let Some(channel) = channel_to(mesh, &log.image(), message.to) {
                // The silent connection may be one that the member opened, while one that this node dials
                // still works.
                let is_small = message.entries.is_empty() && message.snapshot.is_none();
                if is_small
                    && mesh.is_silent(channel)
                    && let Some(own) = dial_member(mesh, &log.image(), message.to)
                    && own != channel
                {
                    mesh.send(own, HeadT::RaftMessage(Box::new(message.clone())));
                }
                let head = HeadT::RaftMessage(Box::new(message));
                mesh.send_with(channel, head, snapshot_data);
            }
        };
        self.consensus.settle(send).await;
        (self.status).set_voting(log.roles().voters.contains(&self.consensus.member()));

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
                self.repeat_heartbeat();
            }
        }
        self.awaiting
            .extract_if(.., |(condition, _)| condition(&image))
            .for_each(|(_, reply)| reply.send(image.clone()));
        self.follow_leader_change();
        for (origin, answer) in self
            .active
            .as_mut()
            .map(|active| active.take_responses(image.index))
            .unwrap_or_default()
        {
            self.deliver_response(origin, answer);
        }
    }

    fn follow_leader_change(&mut self) {
        let leader_and_term = self.consensus.leader_and_term();
        if std::mem::replace(&mut self.leader_and_term, leader_and_term) != leader_and_term {
            let sessions = || Sessions::new(now(), self.last_leader);
            self.active = self
                .consensus
                .leads()
                .then(|| ActiveController::new(sessions(), now()));
            if self.active.is_some() && self.published.brokers.len() > 1 {
                tracing::info!(
                    node = %self.published.node_id,
                    "this node is now the controller"
                );
            }
            self.note_majority(now());
            // A new controller elects no leader that it has not heard from, so it is sent a heartbeat at
            // once.
            if leader_and_term.is_some() {
                self.repeat_heartbeat();
            }
        }
        if self.active.is_none() && leader_and_term.is_some() {
            self.resignation = None;
        }
    }

    /// Sends the last heartbeat again, unless the shards have been silent since.
    fn repeat_heartbeat(&mut self) {
        let recent = self.last_heartbeat.clone();
        if let Some((report, _)) = recent.filter(|(_, at)| now() - *at < 2 * STALL) {
            self.send_heartbeat(&report);
        }
    }
}
