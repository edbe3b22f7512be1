//! What the active controller has yet to decide, and in which order.
//!
//! Reconciling comes first, so a failover waits for no request, and a request never meets a partition that is
//! behind its brokers. Requests then run one at a time, so no topic comes or goes under one. A response waits
//! for the reconciling that its request has caused: a controlled shutdown is answered once the node leads
//! nothing.

use std::collections::VecDeque;

use super::reconcile::Unreconciled;
use super::{Draft, Steps};
use crate::controller::ControllerResponse;

type Begin = Box<dyn FnOnce(&mut Draft) -> Steps<ControllerResponse>>;

/// `Tag` says whom a response is for.
pub struct Backlog<Tag> {
    /// For the next sweep. One that is under way goes on to its end, so that the last partitions get their
    /// turn however often brokers change.
    unreconciled: Unreconciled,
    sweep: Option<Steps<()>>,
    waiting: VecDeque<(Tag, Begin)>,
    running: Option<(Tag, Steps<ControllerResponse>)>,
    decided: Option<(Tag, ControllerResponse)>,
}

impl<Tag> Backlog<Tag> {
    /// It starts with every partition to reconcile, since the last controller may have stopped halfway.
    pub fn new() -> Self {
        Self {
            unreconciled: Unreconciled::ALL,
            sweep: None,
            waiting: VecDeque::new(),
            running: None,
            decided: None,
        }
    }

    pub fn push(
        &mut self,
        tag: Tag,
        begin: impl FnOnce(&mut Draft) -> Steps<ControllerResponse> + 'static,
    ) {
        self.waiting.push_back((tag, Box::new(begin)));
    }

    /// Whether no change is half made.
    pub fn is_settled(&self) -> bool {
        self.unreconciled.is_empty() && self.sweep.is_none() && self.running.is_none()
    }

    pub fn is_empty(&self) -> bool {
        self.is_settled() && self.waiting.is_empty()
    }

    /// Works until the draft is full. Returns the responses that are due once it has committed.
    pub fn advance(&mut self, draft: &mut Draft) -> Vec<(Tag, ControllerResponse)> {
        let mut responses = Vec::new();
        while self.reconcile(draft) {
            responses.extend(self.decided.take());
            let next = self.running.take().or_else(|| {
                let (tag, begin) = self.waiting.pop_front_if(|_| !draft.is_full())?;
                draft.visits += 1;
                Some((tag, begin(draft)))
            });
            let Some((tag, mut steps)) = next else { break };
            match steps.advance(draft) {
                Some(response) => self.decided = Some((tag, response)),
                None => {
                    self.running = Some((tag, steps));
                    self.unreconciled.take_from(&mut draft.unreconciled);
                    break;
                }
            }
        }
        responses
    }

    /// False if the draft fills first.
    fn reconcile(&mut self, draft: &mut Draft) -> bool {
        self.unreconciled.take_from(&mut draft.unreconciled);
        while self.sweep.is_some() || !self.unreconciled.is_empty() {
            let start = || std::mem::take(&mut self.unreconciled).sweep(&draft.image);
            if self
                .sweep
                .get_or_insert_with(start)
                .advance(draft)
                .is_none()
            {
                return false;
            }
            self.sweep = None;
        }
        true
    }
}
