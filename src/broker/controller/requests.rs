//! This node's requests to the active controller. Each is sent again until it is answered or its time is up.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use ringlane_runtime::ReplyTo;
use ringlane_schema::peer::{RequestEnvelopeT, ResponseEnvelopeT};

use super::ControllerReply;
use super::consensus::LeaderAndTerm;
use crate::controller::ControllerRequest;

/// A request is repeated in case its connection broke. A repeat that crosses the response is decided a second
/// time, so this is long.
const REPEAT_AFTER: Duration = Duration::from_secs(3);
/// A registration may be repeated freely, and it is how nodes find each other.
const REPEAT_REGISTRATION_AFTER: Duration = Duration::from_millis(100);
/// But it may list the end of every log, which takes each node that gets it a fraction of this to read.
const REPEAT_LATER_PER_LOG: Duration = Duration::from_micros(10);

struct Pending {
    request: ControllerRequest,
    deadline: Instant,
    reply: ReplyTo<ControllerReply>,
    sent: Option<(Option<LeaderAndTerm>, Instant)>,
    was_repeated: bool,
}

#[derive(Default)]
pub struct PendingRequests {
    pending: BTreeMap<u64, Pending>,
    made: u64,
}

impl PendingRequests {
    pub fn add(
        &mut self,
        request: ControllerRequest,
        deadline: Instant,
        reply: ReplyTo<ControllerReply>,
    ) {
        self.made += 1;
        self.pending.insert(
            self.made,
            Pending {
                request,
                deadline,
                reply,
                sent: None,
                was_repeated: false,
            },
        );
    }

    pub fn answer(
        &mut self,
        ResponseEnvelopeT {
            number,
            response,
            index,
        }: ResponseEnvelopeT,
    ) {
        if let Some(pending) = self.pending.remove(&number) {
            pending.reply.send(ControllerReply {
                response,
                index,
                was_repeated: pending.was_repeated,
            });
        }
    }

    /// The requests to send now. Only a registration goes out while no controller is known.
    pub fn take_due(
        &mut self,
        leader_and_term: Option<LeaderAndTerm>,
        now: Instant,
    ) -> Vec<RequestEnvelopeT> {
        self.pending.retain(|_, pending| now < pending.deadline);
        let mut due = Vec::new();
        for (&number, pending) in &mut self.pending {
            let is_registration = matches!(pending.request, ControllerRequest::Registration(_));
            let pause = match &pending.request {
                ControllerRequest::Registration(registration) => {
                    let logs = registration.doubted_logs.as_ref().map_or(0, Vec::len);
                    REPEAT_REGISTRATION_AFTER + REPEAT_LATER_PER_LOG * logs as u32
                }
                _ => REPEAT_AFTER,
            };
            if (leader_and_term.is_some() || is_registration)
                && pending
                    .sent
                    .is_none_or(|(to, at)| to != leader_and_term || now - at >= pause)
            {
                pending.was_repeated = pending.sent.replace((leader_and_term, now)).is_some();
                due.push(RequestEnvelopeT {
                    number,
                    request: pending.request.clone(),
                });
            }
        }
        due
    }
}
