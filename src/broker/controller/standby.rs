//! What the controller's thread still does while it waits for a write of the metadata log: it passes
//! heartbeats on, and answers from the last image. So a busy disk does not look like a dead node.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use raft::prelude::MessageType;
use ringlane_metadata::Image;
use ringlane_runtime::{Inbox, now, sleep, timeout, wall_ms};
use ringlane_schema::peer::{HeadT, HeartbeatT};

use super::Event;
use super::mesh::{ChannelId, Mesh};
use crate::controller::Status;

/// The standby starts only after this long. Most writes end sooner, and events can wait for those.
const DELAY: Duration = Duration::from_millis(50);
/// Past this many deferred events, the oldest of those that other nodes repeat anyway is dropped.
const MAX_DEFERRED: usize = 256;

pub struct Standby {
    mesh: Rc<Mesh>,
    status: Arc<Status>,
    /// The events to handle once the write has ended.
    pub deferred: VecDeque<Event>,
}

/// The controller's state before the write.
pub struct Before {
    pub image: Arc<Image>,
    pub term: u64,
    /// `None` if this node leads, or knows no leader.
    pub leader: Option<ChannelId>,
    pub heartbeat: Option<Rc<HeartbeatT>>,
}

impl Standby {
    pub fn new(mesh: Rc<Mesh>, status: Arc<Status>) -> Self {
        Self {
            mesh,
            status,
            deferred: VecDeque::new(),
        }
    }

    /// Never returns. The caller drops it when the write has ended, which loses no event.
    pub async fn serve<T>(&mut self, events: &Inbox<Event>, mut before: Before) -> T {
        let started = now();
        sleep(DELAY).await;
        self.status.set_log_busy_since(Some(started));
        loop {
            if let Some(Some(event)) = timeout(DELAY, events.next()).await {
                self.take(event, &mut before);
            } else {
                sleep(Duration::from_millis(1)).await;
            }
            // Dropping a request to the controller tells its sender that it has timed out.
            (self.deferred).retain(|it| !matches!(it, Event::Request(_, due, _) if *due <= now()));
        }
    }

    fn take(&mut self, event: Event, before: &mut Before) {
        match event {
            Event::Await(condition, reply) if condition(&before.image) => {
                return reply.send(before.image.clone());
            }
            Event::Caller(caller) => return self.mesh.accept(caller),
            Event::Heartbeat(ref report) => {
                if let Some((leader, last)) = before.leader.zip(before.heartbeat.as_deref()) {
                    let heartbeat = HeartbeatT {
                        wall_ms: Some(wall_ms()),
                        ..report.fill(last.clone())
                    };
                    self.mesh
                        .send(leader, HeadT::Heartbeat(Box::new(heartbeat)));
                }
                self.deferred
                    .retain(|it| !matches!(it, Event::Heartbeat(_)));
            }
            Event::Heard(channel, HeadT::RaftMessage(ref message), _) => {
                let from_leader = [MessageType::MsgHeartbeat, MessageType::MsgAppend];
                if message.term >= before.term
                    && from_leader.iter().any(|&it| it as i32 == message.kind)
                {
                    (before.term, before.leader) = (message.term, Some(channel));
                    self.status.note_controller(now(), message.commit);
                }
            }
            _ => {}
        }
        if self.deferred.len() >= MAX_DEFERRED {
            let is_repeated = |it: &Event| matches!(it, Event::Heard(..) | Event::Dialled(..));
            let oldest = self.deferred.iter().position(is_repeated);
            oldest.and_then(|place| self.deferred.remove(place));
        }
        self.deferred.push_back(event);
    }
}
