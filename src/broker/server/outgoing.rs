//! Encoded responses on their way to a socket. Vectored writes send records without copying them.

use std::cell::Cell;
use std::collections::VecDeque;
use std::time::Instant;

use bytes::Bytes;
use ringlane_common::security::Channel;
use ringlane_runtime::{Charge, now, timeout};

use super::close_reason::CloseReason;
use super::stall::{CHECK_INTERVAL, StallDetector};

/// A slice of this size is half of the largest block in the cache.
const MOSTLY_OWN_BYTES: usize = 128 << 10;

#[derive(Default)]
pub(super) struct Outgoing {
    pub parts: VecDeque<Bytes>,
    pub charges: Vec<Charge>,
}

impl Outgoing {
    pub fn extend(&mut self, next: Self) {
        self.parts.extend(next.parts);
        self.charges.extend(next.charges);
    }

    pub fn bytes(&self) -> usize {
        self.parts.iter().map(Bytes::len).sum()
    }

    pub async fn send(
        mut self,
        stream: &Channel,
        last_active: &Cell<Instant>,
    ) -> Result<(), CloseReason> {
        let mut stall = StallDetector::default();
        let mut is_copied = false;
        while !self.parts.is_empty() {
            match timeout(CHECK_INTERVAL, stream.send(&mut self.parts))
                .await
                .transpose()?
            {
                Some(count) => {
                    stall.record(count);
                    last_active.set(now());
                }
                // The client is slow. Each slice keeps a whole cache block alive but is charged
                // only for its own bytes, so the small ones are copied.
                None if !std::mem::replace(&mut is_copied, true) => {
                    (self.parts.iter_mut())
                        .filter(|part| part.len() < MOSTLY_OWN_BYTES)
                        .for_each(|part| *part = Bytes::copy_from_slice(part));
                }
                None => {}
            }
            if !self.parts.is_empty()
                && stall.should_close(now(), self.charges.iter().any(Charge::has_waiters))
            {
                return Err(CloseReason::Stalled(
                    "it stopped reading a response, while others waited for memory".into(),
                ));
            }
        }
        Ok(())
    }
}
