//! Responses on their way to a socket. Records go out from where they lie, by vectored writes.

use std::cell::Cell;
use std::collections::VecDeque;
use std::io::IoSlice;
use std::time::Instant;

use bytes::{Buf, Bytes};

use super::Hangup;
use super::progress::{CHECK_INTERVAL, Progress};
use ringlane_common::security::Channel;
use ringlane_runtime::{Charge, now, timeout};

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
    ) -> Result<(), Hangup> {
        let mut progress = Progress::default();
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
                    progress.note(count);
                    last_active.set(now());
                }
                // Each slice keeps a whole block of the cache alive, for which it is not charged.
                None if !std::mem::replace(&mut is_copied, true) => {
                    self.parts
                        .iter_mut()
                        .for_each(|part| *part = Bytes::copy_from_slice(part));
                }
                None => {}
            }
            if !self.parts.is_empty()
                && progress.must_go(now(), self.charges.iter().any(Charge::is_wanted))
            {
                return Err(Hangup::because(
                    "stalled",
                    "it stopped reading a response, while others waited for memory",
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
