//! Accepts connections, and deals them out to the shards in turn.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use crate::runtime::{Accepted, Budget, Charge, Listener, Postbox, breathe, sleep};

const RETRY_AFTER: Duration = Duration::from_millis(100);

pub struct Incoming {
    pub(super) socket: Accepted,
    /// Its listener's place in `--listen`.
    pub(super) listener: usize,
    pub(super) seat: Seat,
}

/// A connection's place among all those of the process.
pub(super) struct Seat {
    /// How many were open when it came, itself included.
    pub number: usize,
    _charge: Charge,
}

pub struct Doorway {
    shards: Vec<Postbox<Incoming>>,
    /// As many as memory and descriptors allow.
    seats: Budget,
    admitted: Cell<usize>,
    refused: Cell<u64>,
}

impl Doorway {
    pub fn new(shards: Vec<Postbox<Incoming>>, max_connections: usize) -> Rc<Self> {
        Rc::new(Self {
            shards,
            seats: Budget::new(max_connections),
            admitted: Cell::new(0),
            refused: Cell::new(0),
        })
    }

    pub async fn accept_forever(self: Rc<Self>, place: usize, listener: Listener) {
        loop {
            match listener.accept().await {
                Ok(socket) => self.admit(place, socket),
                Err(error) => {
                    self.note_refusal(&error.to_string());
                    sleep(RETRY_AFTER).await;
                }
            }
            breathe().await;
        }
    }

    fn admit(&self, listener: usize, socket: Accepted) {
        let Some(charge) = self.seats.try_reserve(1) else {
            return self.note_refusal(&format!(
                "--memory and the limit on open files allow {}",
                self.seats.capacity()
            ));
        };
        let seat = Seat {
            number: self.seats.used(),
            _charge: charge,
        };
        let turn = self.admitted.replace(self.admitted.get() + 1);
        self.shards[turn % self.shards.len()].send(Incoming {
            socket,
            listener,
            seat,
        });
    }

    fn note_refusal(&self, cause: &str) {
        self.refused.update(|refused| refused + 1);
        if self.refused.get().is_power_of_two() {
            tracing::warn!(
                cause,
                so_far = self.refused.get(),
                "cannot take another connection"
            );
        }
    }
}
