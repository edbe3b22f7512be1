//! Paces all of a node's dials to a peer that cannot be reached.
//!
//! While a peer is down, one dial at a time is tried, after a pause that grows. The others wait for it, and
//! fail with its error or go ahead once it has succeeded. So no dial fails for an attempt that ended before it began.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use ringlane_protocol::{BrokerEpoch, NodeId};
use ringlane_runtime::{now, timeout_at};

use super::DialError;

const FIRST_PAUSE: Duration = Duration::from_millis(25);
/// How long a peer that is back can go unnoticed.
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// An outage is forgotten when nobody has dialled for this long: the node was retired, or its address has
/// changed.
const FORGET_AFTER: Duration = Duration::from_secs(60);

/// A node, and the address that it has registered.
pub(super) type Target = (NodeId, String);

#[derive(Default)]
pub(super) struct Backoff(Mutex<State>);

#[derive(Default)]
struct State {
    outages: BTreeMap<Target, Outage>,
    /// Numbers the failures, so that a waiting dial can tell a new one.
    failures: u64,
    /// For each live node, the epoch of its session.
    live: BTreeMap<NodeId, BrokerEpoch>,
}

struct Outage {
    error: DialError,
    failure: u64,
    pause: Duration,
    /// `None` while a dial is being tried.
    retry_at: Option<Instant>,
    /// Nothing is sent: dropping it wakes the dials that wait.
    changed: (flume::Sender<()>, flume::Receiver<()>),
}

enum Step<'a> {
    Dial(Attempt<'a>),
    Fail(DialError),
    Wait(Option<Instant>, flume::Receiver<()>),
}

/// A dial that is being tried. If its caller gives up, a waiting one takes its place.
struct Attempt<'a> {
    backoff: &'a Backoff,
    target: &'a Target,
    began: Instant,
    /// The failure that it retries.
    after: Option<u64>,
    epoch: Option<BrokerEpoch>,
}

impl Backoff {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().expect("no panic happens under this lock")
    }

    pub async fn pace<T>(
        &self,
        target: &Target,
        dial: impl Future<Output = Result<T, DialError>>,
    ) -> Result<T, DialError> {
        let mut seen = None;
        let attempt = loop {
            match self.next_step(target, &mut seen) {
                Step::Dial(attempt) => break attempt,
                Step::Fail(error) => return Err(error),
                Step::Wait(Some(at), changed) => drop(timeout_at(at, changed.recv_async()).await),
                Step::Wait(None, changed) => drop(changed.recv_async().await),
            }
        };
        let outcome = dial.await;
        match &outcome {
            Err(error) if error.concerns_every_connection() => attempt.fail(error),
            _ => self.clear(target.0),
        }
        outcome
    }

    fn next_step<'a>(&'a self, target: &'a Target, seen: &mut Option<u64>) -> Step<'a> {
        let state = &mut *self.state();
        let mut after = None;
        if let Some(outage) = state.outages.get_mut(target) {
            if *seen.get_or_insert(outage.failure) != outage.failure {
                return Step::Fail(outage.error.clone());
            }
            if outage.retry_at.take_if(|at| *at <= now()).is_none() {
                return Step::Wait(outage.retry_at, outage.changed.1.clone());
            }
            after = Some(outage.failure);
        }
        Step::Dial(Attempt {
            backoff: self,
            target,
            began: now(),
            after,
            epoch: state.live.get(&target.0).copied(),
        })
    }

    /// The node has answered.
    pub fn clear(&self, node: NodeId) {
        self.state().outages.retain(|target, _| target.0 != node);
    }

    /// Forgets the failures of each node that has become live, or has a new session.
    pub fn set_live(&self, live: BTreeMap<NodeId, BrokerEpoch>) {
        let state = &mut *self.state();
        let is_back = |node| live.contains_key(node) && live.get(node) != state.live.get(node);
        let back: Vec<NodeId> = live.keys().filter(|node| is_back(*node)).copied().collect();
        state.outages.retain(|(node, _), _| !back.contains(node));
        state.live = live;
    }
}

impl Attempt<'_> {
    fn fail(&self, error: &DialError) {
        let state = &mut *self.backoff.state();
        let epoch = state.live.get(&self.target.0);
        if epoch.is_some_and(|&epoch| Some(epoch) != self.epoch) {
            return;
        }
        let pause = match state.outages.get(self.target) {
            None => FIRST_PAUSE,
            Some(outage) if Some(outage.failure) == self.after => {
                LONGEST_PAUSE.min(2 * outage.pause)
            }
            // Of the dials that were under way when the peer went down, only the first counts.
            Some(_) => return,
        };
        let is_forgotten = |at| now().saturating_duration_since(at) > FORGET_AFTER;
        (state.outages).retain(|_, outage| !outage.retry_at.is_some_and(is_forgotten));
        state.failures += 1;
        let outage = Outage {
            error: error.clone(),
            failure: state.failures,
            pause,
            // A dial that timed out has paused already.
            retry_at: Some(self.began + pause),
            changed: flume::bounded(0),
        };
        state.outages.insert(self.target.clone(), outage);
    }
}

impl Drop for Attempt<'_> {
    fn drop(&mut self) {
        if let Some(outage) = self.backoff.state().outages.get_mut(self.target)
            && Some(outage.failure) == self.after
        {
            (outage.retry_at, outage.changed) = (Some(now()), flume::bounded(0));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::io::ErrorKind;

    use futures::future::{join, join_all};
    use ringlane_runtime::{sim, sleep, timeout};

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[derive(Default)]
    struct Peer {
        backoff: Backoff,
        is_up: Cell<bool>,
        /// How long a dial takes to fail.
        delay: Duration,
        attempts: Cell<u32>,
    }

    impl Peer {
        async fn dial(&self) -> bool {
            let attempt = async {
                self.attempts.update(|attempts| attempts + 1);
                if self.is_up.get() {
                    return Ok(());
                }
                sleep(self.delay).await;
                Err(DialError::Unreachable {
                    address: "b".into(),
                    cause: ErrorKind::ConnectionRefused.into(),
                })
            };
            self.backoff
                .pace(&(NodeId(2), "b".into()), attempt)
                .await
                .is_ok()
        }

        /// As a follower does.
        async fn dial_until_up(&self) {
            while !self.dial().await {
                sleep(SECOND / 10).await;
            }
        }

        async fn reach_longest_pause(&self) {
            for _ in 0..8 {
                assert!(!self.dial().await);
            }
        }
    }

    fn live(nodes: &[(i32, i64)]) -> BTreeMap<NodeId, BrokerEpoch> {
        (nodes
            .iter()
            .map(|&(node, epoch)| (NodeId(node), BrokerEpoch(epoch))))
        .collect()
    }

    #[test]
    fn many_callers_share_few_attempts_and_all_connect_soon_after_the_peer_is_back() {
        for seed in 0..20 {
            sim::run(seed, async move {
                let peer = Peer {
                    delay: [Duration::ZERO, SECOND][seed as usize % 2],
                    ..Peer::default()
                };
                let outage = async {
                    sleep(2 * SECOND).await;
                    peer.attempts.set(0);
                    sleep(10 * SECOND + fastrand::u32(..1000) * SECOND / 1000).await;
                    assert!(
                        (9..=23).contains(&peer.attempts.get()),
                        "{:?}",
                        peer.attempts
                    );
                    peer.is_up.set(true);
                    now()
                };
                let callers = join_all((0..64).map(|_| peer.dial_until_up()));
                let (back, _) = join(outage, callers).await;
                assert!(now() - back <= peer.delay.max(LONGEST_PAUSE) + SECOND / 5);
            });
        }
    }

    #[test]
    fn a_dial_never_fails_for_an_earlier_attempt() {
        sim::run(0, async {
            let peer = Peer::default();
            peer.reach_longest_pause().await;
            peer.is_up.set(true);
            assert!(peer.dial().await);
        });
    }

    #[test]
    fn a_peer_that_registers_anew_is_dialled_at_once() {
        sim::run(0, async {
            let peer = Peer::default();
            peer.backoff.set_live(live(&[(2, 7)]));
            peer.reach_longest_pause().await;
            let began = now();
            let restart = async {
                peer.backoff.set_live(live(&[(2, 7), (3, 8)]));
                sleep(SECOND / 10).await;
                assert_eq!(peer.attempts.get(), 8);
                peer.is_up.set(true);
                peer.backoff.set_live(live(&[(2, 9), (3, 8)]));
            };
            assert!(join(peer.dial(), restart).await.0);
            assert!(now() - began < SECOND / 5);
        });
    }

    #[test]
    fn a_caller_that_gives_up_leaves_its_attempt_to_another() {
        sim::run(0, async {
            let peer = Peer {
                delay: SECOND,
                ..Peer::default()
            };
            peer.reach_longest_pause().await;
            let later = async {
                sleep(SECOND / 10).await;
                peer.is_up.set(true);
                timeout(SECOND / 2, peer.dial()).await
            };
            let outcomes = join(timeout(SECOND / 5, peer.dial()), later).await;
            assert_eq!(outcomes, (None, Some(true)));
        });
    }
}
