//! Encoded responses on their way to a socket. Vectored writes send records without copying them.

use std::cell::Cell;
use std::collections::VecDeque;
use std::io::IoSlice;
use std::time::Instant;

use bytes::{Buf, Bytes};
use ringlane_common::security::Channel;
use ringlane_runtime::{Charge, now, timeout};

use super::close_reason::CloseReason;
use super::stall::{CHECK_INTERVAL, StallDetector};

/// The kernel's limit for one write.
const MAX_SLICES: usize = 1024;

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
            let slices: Vec<_> = self
                .parts
                .iter()
                .take(MAX_SLICES)
                .map(|part| IoSlice::new(part))
                .collect();
            match timeout(CHECK_INTERVAL, stream.write(&slices))
                .await
                .transpose()?
            {
                Some(count) => {
                    self.advance(count);
                    stall.record(count);
                    last_active.set(now());
                }
                // The client is slow. Each slice keeps a whole cache block alive but is charged
                // only for its own bytes, so the rest of the response is copied.
                None if !std::mem::replace(&mut is_copied, true) => {
                    self.parts
                        .iter_mut()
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

    fn advance(&mut self, mut count: usize) {
        while let Some(sent) = self.parts.pop_front_if(|part| part.len() <= count) {
            count -= sent.len();
        }
        if let Some(first) = self.parts.front_mut() {
            first.advance(count);
        }
    }
}
