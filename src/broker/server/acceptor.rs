//! The acceptor: accepts connections within the limit of the process, and assigns them to the
//! shards round-robin.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use ringlane_common::security::tls::Tls;
use ringlane_common::security::{Channel, TLS_SESSION_BYTES, Workers};
use ringlane_runtime::{Accepted, Budget, Charge, Listener, Sender, Stream, sleep, yield_if_due};

use super::Verifiers;
use crate::shard::CONNECTION_BYTES;

const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

/// A listener's security protocol: TLS, SASL, both or neither.
#[derive(Clone)]
pub struct ListenerSecurity {
    pub tls: Option<Tls>,
    /// Present with TLS on a Kafka listener.
    pub handshakes: Option<Workers>,
    /// Present if clients must authenticate with SASL.
    pub verifiers: Option<Verifiers>,
}

impl ListenerSecurity {
    /// The memory that an idle connection takes.
    pub(super) fn connection_bytes(&self) -> usize {
        CONNECTION_BYTES + self.tls.as_ref().map_or(0, |_| TLS_SESSION_BYTES)
    }

    /// Wraps the socket. The caller then runs the TLS handshake.
    pub(super) fn open(
        &self,
        socket: Accepted,
        may_request_certificate: bool,
        buffers: &Budget,
    ) -> io::Result<Channel> {
        let mut session = self
            .tls
            .as_ref()
            .map(|tls| tls.accept(may_request_certificate))
            .transpose()?;
        if let Some(session) = &mut session {
            session.charge_buffers_to(buffers);
        }
        Ok(Channel::new(Stream::new(socket)?, session))
    }
}

/// An accepted socket on its way to the shard that will serve it.
pub struct NewConnection {
    pub(super) socket: Accepted,
    /// The index of its listener in `--listen`.
    pub(super) listener: usize,
    pub(super) security: ListenerSecurity,
    pub(super) permit: ConnectionPermit,
}

/// Counts a connection against the limits until it is dropped.
pub(super) struct ConnectionPermit {
    /// The connections that were open when this one was accepted, itself included.
    pub total_connections: usize,
    /// The same count, for the client's IP address only.
    pub connections_from_address: usize,
    /// The shard that takes the connection charges it.
    pub memory: Option<Charge>,
    _charge: Charge,
    _address: Arc<()>,
}

pub struct Acceptor {
    shards: Vec<Sender<NewConnection>>,
    /// One unit for each connection that memory and file descriptors allow.
    permits: Budget,
    /// Each permit holds a reference to the entry for its address, so the reference count is the
    /// number of connections from there.
    addresses: RefCell<HashMap<IpAddr, Arc<()>>>,
    admitted: Cell<usize>,
    rejected: Cell<u64>,
}

impl Acceptor {
    pub fn new(shards: Vec<Sender<NewConnection>>, max_connections: usize) -> Rc<Self> {
        Rc::new(Self {
            shards,
            permits: Budget::new(max_connections),
            addresses: RefCell::default(),
            admitted: Cell::new(0),
            rejected: Cell::new(0),
        })
    }

    pub async fn accept_forever(
        self: Rc<Self>,
        index: usize,
        listener: Listener,
        security: ListenerSecurity,
    ) {
        loop {
            match listener.accept().await {
                Ok(socket) => self.admit(index, &security, socket),
                Err(error) => {
                    self.record_rejection(&error.to_string());
                    sleep(ACCEPT_BACKOFF).await;
                }
            }
            yield_if_due().await;
        }
    }

    fn admit(&self, listener: usize, security: &ListenerSecurity, socket: Accepted) {
        let Some(charge) = self.permits.try_reserve(1) else {
            return self.record_rejection(&format!(
                "--memory and the limit on open files allow {}",
                self.permits.capacity()
            ));
        };
        let addresses = &mut *self.addresses.borrow_mut();
        if addresses.len() > 2 * self.permits.used() {
            addresses.retain(|_, entry| Arc::strong_count(entry) > 1);
        }
        let address = addresses
            .entry(socket.peer.ip().to_canonical())
            .or_default();
        let permit = ConnectionPermit {
            total_connections: self.permits.used(),
            connections_from_address: Arc::strong_count(address),
            memory: None,
            _charge: charge,
            _address: address.clone(),
        };
        let sequence = self.admitted.replace(self.admitted.get() + 1);
        self.shards[sequence % self.shards.len()].send(NewConnection {
            socket,
            listener,
            security: security.clone(),
            permit,
        });
    }

    fn record_rejection(&self, cause: &str) {
        self.rejected.update(|rejected| rejected + 1);
        if self.rejected.get().is_power_of_two() {
            tracing::warn!(
                cause,
                so_far = self.rejected.get(),
                "cannot take another connection"
            );
        }
    }
}
