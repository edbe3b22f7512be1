//! Accepts connections, and deals them out to the shards in turn.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use ringlane_common::security::tls::Tls;
use ringlane_common::security::{Channel, Hasher};
use ringlane_runtime::{Accepted, Budget, Charge, Listener, Sender, Stream, sleep, yield_if_due};

const RETRY_AFTER: Duration = Duration::from_millis(100);

/// What a listener asks of its clients.
#[derive(Clone)]
pub struct Entrance {
    pub tls: Option<Tls>,
    /// Present if they must log in.
    pub hasher: Option<Hasher>,
}

impl Entrance {
    /// The handshake is still to come. `may_ask`: for the client's certificate.
    pub fn open(&self, socket: Accepted, may_ask: bool) -> io::Result<Channel> {
        let session = self
            .tls
            .as_ref()
            .map(|tls| tls.accept(may_ask))
            .transpose()?;
        Ok(Channel::new(Stream::new(socket)?, session))
    }
}

pub struct Incoming {
    pub(super) socket: Accepted,
    /// Its listener's place in `--listen`.
    pub(super) listener: usize,
    pub(super) entrance: Entrance,
    pub(super) seat: Seat,
}

/// A connection's place among all those of the process.
pub(super) struct Seat {
    /// How many were open when it came, itself included.
    pub number: usize,
    /// The same, of those from its address.
    pub number_at_address: usize,
    _charge: Charge,
    _address: Arc<()>,
}

pub struct Doorway {
    shards: Vec<Sender<Incoming>>,
    /// As many as memory and descriptors allow.
    seats: Budget,
    /// Each open connection holds a reference to its address's entry.
    addresses: RefCell<HashMap<IpAddr, Arc<()>>>,
    admitted: Cell<usize>,
    refused: Cell<u64>,
}

impl Doorway {
    pub fn new(shards: Vec<Sender<Incoming>>, max_connections: usize) -> Rc<Self> {
        Rc::new(Self {
            shards,
            seats: Budget::new(max_connections),
            addresses: RefCell::default(),
            admitted: Cell::new(0),
            refused: Cell::new(0),
        })
    }

    pub async fn accept_forever(
        self: Rc<Self>,
        place: usize,
        listener: Listener,
        entrance: Entrance,
    ) {
        loop {
            match listener.accept().await {
                Ok(socket) => self.admit(place, &entrance, socket),
                Err(error) => {
                    self.note_refusal(&error.to_string());
                    sleep(RETRY_AFTER).await;
                }
            }
            yield_if_due().await;
        }
    }

    fn admit(&self, listener: usize, entrance: &Entrance, socket: Accepted) {
        let Some(charge) = self.seats.try_reserve(1) else {
            return self.note_refusal(&format!(
                "--memory and the limit on open files allow {}",
                self.seats.capacity()
            ));
        };
        let addresses = &mut *self.addresses.borrow_mut();
        if addresses.len() > 2 * self.seats.used() {
            addresses.retain(|_, entry| Arc::strong_count(entry) > 1);
        }
        let address = addresses
            .entry(socket.peer.ip().to_canonical())
            .or_default();
        let seat = Seat {
            number: self.seats.used(),
            number_at_address: Arc::strong_count(address),
            _charge: charge,
            _address: address.clone(),
        };
        let turn = self.admitted.replace(self.admitted.get() + 1);
        self.shards[turn % self.shards.len()].send(Incoming {
            socket,
            listener,
            entrance: entrance.clone(),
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
