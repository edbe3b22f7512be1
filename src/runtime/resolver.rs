//! Resolves host names for all threads. A look-up blocks, so it takes a thread, but each name has only one
//! look-up at a time.

use std::collections::BTreeMap;
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use super::{now, timeout_at};

/// A changed address is noticed after this long.
const REUSE_FOR: Duration = Duration::from_millis(500);
/// A look-up that takes longer goes on, and its answer serves a later call.
const TIMEOUT: Duration = Duration::from_secs(1);
/// Replaces [`TIMEOUT`] for a name whose earlier addresses can be tried meanwhile.
const REFRESH_TIMEOUT: Duration = Duration::from_millis(100);

#[derive(Clone, Default)]
pub struct Resolver(Arc<Mutex<BTreeMap<String, Name>>>);

#[derive(Default)]
struct Name {
    /// The result of the last look-up that succeeded, so that nodes find each other while name servers are
    /// down.
    addresses: Vec<SocketAddr>,
    /// The error of the last look-up that failed.
    error: Option<String>,
    answered: Option<Instant>,
    /// When the running look-up began, and a channel that closes at its end.
    running: Option<(Instant, flume::Receiver<()>)>,
}

impl Resolver {
    /// The addresses of `HOST:PORT`, at least one.
    pub async fn resolve(&self, address: &str) -> io::Result<Vec<SocketAddr>> {
        if let Ok(literal) = address.parse() {
            return Ok(vec![literal]);
        }
        if let Some((deadline, ended)) = self.refresh(address)? {
            timeout_at(deadline, ended.recv_async()).await;
        }
        let name = &self.names()[address];
        if name.addresses.is_empty() {
            let unanswered = "the look-up of its name has had no answer yet";
            return Err(io::Error::other(
                name.error.as_deref().unwrap_or(unanswered),
            ));
        }
        Ok(name.addresses.clone())
    }

    fn names(&self) -> MutexGuard<'_, BTreeMap<String, Name>> {
        self.0.lock().expect("no panic happens under this lock")
    }

    /// Starts a look-up if one is due. Returns the one that runs, and until when to wait for it.
    fn refresh(&self, address: &str) -> io::Result<Option<(Instant, flume::Receiver<()>)>> {
        let mut names = self.names();
        let name = names.entry(address.into()).or_default();
        if name.running.is_none() && name.answered.is_none_or(|at| at.elapsed() >= REUSE_FOR) {
            let ((end, ended), resolver, address) =
                (flume::bounded(0), self.clone(), address.to_owned());
            let thread = std::thread::Builder::new().name("look-up".into());
            thread.spawn(move || {
                resolver.look_up(&address);
                drop::<flume::Sender<()>>(end);
            })?;
            name.running = Some((now(), ended));
        }
        let timeout = match name.addresses.is_empty() {
            true => TIMEOUT,
            false => REFRESH_TIMEOUT,
        };
        Ok((name.running.clone()).map(|(began, ended)| (began + timeout, ended)))
    }

    fn look_up(&self, address: &str) {
        let found = address.to_socket_addrs();
        let mut names = self.names();
        let name = names.get_mut(address).expect("no name is ever removed");
        match found {
            Ok(addresses) => name.addresses = addresses.collect(),
            Err(error) => name.error = Some(error.to_string()),
        }
        (name.answered, name.running) = (Some(Instant::now()), None);
    }
}
