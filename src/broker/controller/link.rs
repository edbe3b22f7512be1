//! How the other threads of a node reach its controller thread.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ringlane_metadata::{BrokerSession, Image, MajorityClock};
use ringlane_protocol::{ApiError, ErrorCode, NodeId};
use ringlane_runtime::{Charge, Inbox, ReplyTo, Sender, inbox, now, timeout};
use ringlane_schema::peer::{DiskUsageT, HeadT, HeartbeatT};
use uuid::Uuid;

use super::mesh::ChannelId;
use crate::controller::{ControllerRequest, ControllerResponse, Health, Status};
use crate::peer::{Caller, DialError};

/// A new image, for the shards.
#[derive(Clone)]
pub struct Update {
    pub image: Arc<Image>,
    /// The topics that differ from the image before, deleted ones included.
    pub topics: Arc<[Uuid]>,
}

pub struct ControllerReply {
    pub response: ControllerResponse,
    /// Images from this index on show the request's effect.
    pub index: u64,
    /// It was sent more than once, so it may be refused only because it had already taken effect.
    pub was_repeated: bool,
}

/// Why a node cannot go on in its cluster.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum StopReason {
    Retired,
    Refused(String),
}

/// The part of a heartbeat that the node's other threads know.
#[derive(Clone)]
pub struct NodeReport {
    pub session: BrokerSession,
    pub is_disk_full: bool,
    pub failed_dials: Vec<BrokerSession>,
}

impl NodeReport {
    pub(super) fn fill(&self, heartbeat: HeartbeatT) -> HeartbeatT {
        HeartbeatT {
            session: self.session.into(),
            is_disk_full: self.is_disk_full,
            failed_dials: Some(self.failed_dials.iter().map(|&it| it.into()).collect()),
            ..heartbeat
        }
    }
}

pub(super) type Condition = Box<dyn Fn(&Image) -> bool + Send>;

pub enum Event {
    Request(ControllerRequest, Instant, ReplyTo<ControllerReply>),
    Await(Condition, ReplyTo<Arc<Image>>),
    Heartbeat(NodeReport),
    DiskUsage(Box<DiskUsageT>, ReplyTo<()>),
    Resign(ReplyTo<()>),
    Caller(Caller),
    Dialled(NodeId, Option<DialError>),
    Heard(ChannelId, HeadT, Charge),
}

#[derive(Clone)]
pub struct ControllerLink(
    pub(super) Sender<Event>,
    pub(super) Arc<MajorityClock>,
    pub(super) Arc<Status>,
);

impl ControllerLink {
    pub fn new() -> (Self, Inbox<Event>) {
        let (sender, events) = inbox();
        (Self(sender, Arc::default(), Arc::default()), events)
    }

    pub fn clock(&self) -> &MajorityClock {
        &self.1
    }

    pub fn status(&self) -> &Status {
        &self.2
    }

    /// The newest image that the shards have been sent. `None` until the metadata log has been read.
    pub fn image(&self) -> Option<Arc<Image>> {
        self.2.image()
    }

    pub fn health(&self) -> Health {
        self.2.health()
    }

    /// Sends a request to the active controller. `None` if there is no answer in time, in which case the
    /// request may or may not have taken effect.
    pub async fn ask(
        &self,
        request: ControllerRequest,
        limit: Duration,
    ) -> Option<ControllerReply> {
        let reply = self
            .0
            .ask(|reply| Event::Request(request, now() + limit, reply))
            .await?;
        if reply.was_repeated {
            self.2.count_repeat();
        }
        Some(reply)
    }

    /// As [`Self::ask`], for a request whose response says nothing. Returns an image that shows its effect.
    pub async fn request(
        &self,
        request: ControllerRequest,
        limit: Duration,
    ) -> Result<Arc<Image>, ApiError> {
        let ControllerReply {
            response, index, ..
        } = self
            .ask(request, limit)
            .await
            .ok_or_else(ApiError::controller_timed_out)?;
        if let ControllerResponse::ErrorResponse(refusal) = response {
            return Err(ApiError::new(ErrorCode(refusal.code), refusal.message));
        }
        timeout(limit, self.until(move |image| image.index >= index))
            .await
            .ok_or_else(ApiError::controller_timed_out)
    }

    /// Waits for an image that meets the condition. The shards have been sent that image already.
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

    /// Sends a heartbeat, which says that the node's shards and disk are working.
    pub fn heartbeat(&self, report: NodeReport) {
        self.0.send(Event::Heartbeat(report));
    }

    /// Returns once the report has been passed on, so that reports do not pile up behind a stalled disk.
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
