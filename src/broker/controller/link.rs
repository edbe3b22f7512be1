//! How the other threads of a node reach its controller thread.

use std::sync::Arc;
use std::time::{Duration, Instant};

use uuid::Uuid;

use super::mesh::ChannelId;
use crate::controller::{Health, Petition, Status, Verdict};
use crate::peer::{Caller, DialError};
use ringlane_metadata::{Image, MajorityClock, Session};
use ringlane_runtime::{Charge, Inbox, Postbox, ReplyTo, inbox, now};
use ringlane_schema::peer::{DiskUsageT, HeadT, HeartbeatT};

/// A new image, for the shards.
#[derive(Clone)]
pub struct Update {
    pub image: Arc<Image>,
    /// The topics that differ from the image before, deleted ones included.
    pub topics: Arc<[Uuid]>,
}

pub struct Ruling {
    pub verdict: Verdict,
    /// Images from this index on show its effect.
    pub index: u64,
}

/// Why a node cannot go on in its cluster.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ending {
    Retired,
    Refused(String),
}

/// The part of a heartbeat that the node's other threads know.
#[derive(Clone)]
pub struct NodeReport {
    pub session: Session,
    pub is_disk_full: bool,
    pub failed_dials: Vec<Session>,
}

impl NodeReport {
    pub(super) fn fill(&self, beat: HeartbeatT) -> HeartbeatT {
        HeartbeatT {
            session: self.session.clone(),
            is_disk_full: self.is_disk_full,
            failed_dials: Some(self.failed_dials.clone()),
            ..beat
        }
    }
}

pub(super) type Condition = Box<dyn Fn(&Image) -> bool + Send>;

pub enum Event {
    Plea(Petition, Instant, ReplyTo<Ruling>),
    Await(Condition, ReplyTo<Arc<Image>>),
    Beat(NodeReport),
    DiskUsage(Box<DiskUsageT>, ReplyTo<()>),
    Resign(ReplyTo<()>),
    Caller(Caller),
    Dialled(i32, Option<DialError>),
    Heard(ChannelId, HeadT, Charge),
}

#[derive(Clone)]
pub struct ControllerLink(
    pub(super) Postbox<Event>,
    pub(super) Arc<MajorityClock>,
    pub(super) Arc<Status>,
);

impl ControllerLink {
    pub fn new() -> (Self, Inbox<Event>) {
        let (postbox, events) = inbox();
        (
            Self(postbox, Arc::new(MajorityClock::new()), Arc::default()),
            events,
        )
    }

    pub fn clock(&self) -> &MajorityClock {
        &self.1
    }

    pub fn status(&self) -> &Status {
        &self.2
    }

    /// The newest that the shards have been sent. `None` until the metadata log has been read.
    pub fn image(&self) -> Option<Arc<Image>> {
        self.2.image()
    }

    pub fn health(&self) -> Health {
        self.2.health()
    }

    /// `None` if no controller answers in time. The petition may then have had its effect, or not.
    pub async fn ask(&self, petition: Petition, patience: Duration) -> Option<Ruling> {
        self.0
            .ask(|reply| Event::Plea(petition, now() + patience, reply))
            .await
    }

    /// The first image that meets the condition. The shards have been sent it.
    pub async fn until(&self, condition: impl Fn(&Image) -> bool + Send + 'static) -> Arc<Image> {
        match self
            .0
            .ask(|reply| Event::Await(Box::new(condition), reply))
            .await
        {
            Some(image) => image,
            None => std::future::pending().await,
        }
    }

    /// Says that the node's shards are working.
    pub fn beat(&self, report: NodeReport) {
        self.0.send(Event::Beat(report));
    }

    /// Returns once it has been passed on, so that reports do not pile up behind a stalled disk.
    pub async fn report_disk(&self, usage: DiskUsageT) {
        self.0
            .ask(|reply| Event::DiskUsage(Box::new(usage), reply))
            .await;
    }

    /// Returns once another voter is the controller, or none can be.
    pub async fn resign(&self) {
        self.0.ask(Event::Resign).await;
    }

    pub fn take_caller(&self, caller: Caller) {
        self.0.send(Event::Caller(caller));
    }
}
