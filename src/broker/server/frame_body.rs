//! Reads the rest of a frame whose head has arrived, into memory that is reserved first.
//!
//! A frame that turns out to arrive slowly moves to the pool for slow frames, and waits there if that is full. So
//! clients on slow links hold up only each other. Test: `slow_uploads_hold_up_nobody`.

use std::cell::Cell;
use std::pin::pin;
use std::time::{Duration, Instant};

use bytes::Bytes;
use ringlane_common::security::Channel;
use ringlane_runtime::{Budget, Charge, now, timeout, timeout_at};

use super::close_reason::CloseReason;
use super::stall::{CHECK_INTERVAL, StallDetector};
use crate::shard::{Pools, SMALL_FRAME_BYTES};

/// Long enough for the ring to notice bytes that are in the socket already.
const FIRST_CHECK: Duration = Duration::from_millis(5);
/// A frame is slow if, at its rate so far, the rest would take longer than this.
const SLOW_AFTER: Duration = Duration::from_secs(1);

pub(super) struct FrameBody<'a> {
    pools: &'a Pools,
    size: usize,
    frame: Vec<u8>,
    charge: Charge,
    stall: StallDetector,
    /// Set after a wait for memory, until the socket has had a chance to deliver.
    first_check: Option<Instant>,
    /// When reading began. `None` once the frame counts as slow.
    fast_since: Option<Instant>,
}

impl<'a> FrameBody<'a> {
    pub async fn start(pools: &'a Pools, size: usize, head: Bytes) -> Self {
        let mut body = Self {
            pools,
            size,
            frame: Vec::new(),
            charge: pools.frames.overdraw(0),
            stall: StallDetector::default(),
            first_check: None,
            fast_since: None,
        };
        let pool = match size <= SMALL_FRAME_BYTES {
            true => &pools.frames,
            false => &pools.large_frames,
        };
        if !body.try_reserve(pool) {
            let charge = pool.reserve(body.needed_bytes()).await;
            body.take_after_wait(charge);
        }
        body.frame.extend_from_slice(&head);
        body.fast_since = Some(now());
        body
    }

    fn needed_bytes(&self) -> usize {
        self.size * (1 + usize::from(self.size > SMALL_FRAME_BYTES))
    }

    /// Returns whether `pool` had room at once. If not, only what has been read stays charged.
    fn try_reserve(&mut self, pool: &Budget) -> bool {
        let Some(charge) = pool.try_reserve(self.needed_bytes()) else {
            self.frame.shrink_to_fit();
            self.charge.resize(self.frame.len());
            // A healthy client fills the socket during the wait, so the wait counts towards a stall, and the
            // first check can come at once.
            self.stall = StallDetector::since(now());
            return false;
        };
        self.take(charge);
        true
    }

    fn take(&mut self, charge: Charge) {
        self.charge = charge;
        self.frame.reserve_exact(self.size - self.frame.len());
    }

    fn take_after_wait(&mut self, charge: Charge) {
        self.first_check = Some(now() + FIRST_CHECK);
        self.take(charge);
    }

    /// What has been read stays in its first pool during the wait, so it must not keep others waiting there.
    async fn move_to_slow_frames(&mut self) -> Result<(), CloseReason> {
        let pool = &self.pools.slow_frames;
        if self.try_reserve(pool) {
            return Ok(());
        }
        let (mut reserved, mut wanted) = (pin!(pool.reserve(self.needed_bytes())), None);
        loop {
            if let Some(charge) = timeout(CHECK_INTERVAL, &mut reserved).await {
                self.take_after_wait(charge);
                return Ok(());
            }
            if !self.charge.has_waiters() {
                wanted = None;
            } else if (wanted.get_or_insert_with(StallDetector::default)).should_close(now(), true)
            {
                return Err(self.stalled());
            }
        }
    }

    fn stalled(&self) -> CloseReason {
        CloseReason::Stalled(format!(
            "it stopped after {} of {} bytes of a request, while others waited for memory",
            self.frame.len(),
            self.size
        ))
    }

    /// A frame that is half read stays where it is, since it would give back little.
    fn has_become_slow(&self, now: Instant) -> bool {
        let (read, left) = (self.frame.len(), self.size - self.frame.len());
        self.fast_since.is_some_and(|since| {
            let took = now - since;
            took >= CHECK_INTERVAL
                && read < left
                && took.mul_f64(left as f64 / read.max(1) as f64) > SLOW_AFTER
        })
    }

    pub async fn read(
        mut self,
        stream: &Channel,
        last_active: &Cell<Instant>,
    ) -> Result<Bytes, CloseReason> {
        loop {
            let deadline = self.first_check.unwrap_or_else(|| now() + CHECK_INTERVAL);
            let read = timeout_at(deadline, stream.read_into(&mut self.frame, self.size)).await;
            let now = now();
            match read.transpose()? {
                Some(0) => return Err(CloseReason::ClosedByClient),
                Some(count) => {
                    self.stall.record(count);
                    last_active.set(now);
                }
                None => {}
            }
            if self.frame.len() == self.size {
                return Ok(self.charge.hold(self.frame));
            }
            // One read of TLS may give only the rest of a record, however much is in the socket.
            self.first_check.take_if(|at| now >= *at);
            if self.first_check.is_none() && self.stall.should_close(now, self.charge.has_waiters())
            {
                return Err(self.stalled());
            }
            if self.has_become_slow(now) {
                self.fast_since = None;
                // Boxed, because every connection's future would otherwise have room for the wait.
                Box::pin(self.move_to_slow_frames()).await?;
            }
        }
    }
}
