//! A network that delays, repeats and loses frames, breaks connections, and can be cut in any direction.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use bytes::Bytes;

use crate::peer::{Network, Socket, Wire};
use ringlane_runtime::{Io, Sender, now, sleep, sleep_until, timeout};
use ringlane_schema::peer::{ConnectionKind, Packet};
use ringlane_schema::verified;

/// After this, the kernel gives up on a connection that is cut.
const SILENCE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct State {
    pub ports: BTreeMap<i32, Sender<Box<dyn Socket>>>,
    /// Nothing gets from the first host to the second.
    pub cuts: BTreeSet<(i32, i32)>,
    /// The first host cannot open connections to the second.
    blocked_dials: BTreeSet<(i32, i32)>,
    /// The chance of each kind of mishap, for each frame.
    pub mishaps: f64,
    /// How many requests and responses have been kept, to arrive a second time.
    pub repeated_calls: u64,
    /// A leader's connection breaks when it would carry records or producers to a follower.
    pub stops_records: bool,
    ends: Vec<Weak<End>>,
}

#[derive(Clone, Default)]
pub struct Net(pub Arc<Mutex<State>>);

impl Net {
    pub fn state(&self) -> std::sync::MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    pub fn seen_from(&self, host: i32) -> Arc<dyn Network> {
        Arc::new(Host(self.clone(), host))
    }

    /// The host's process has ended.
    pub fn hang_up(&self, host: i32) {
        let port = self.state().ports.remove(&host);
        drop(port);
        let ends: Vec<_> = self.state().ends.iter().filter_map(Weak::upgrade).collect();
        ends.iter()
            .filter(|end| end.host == host)
            .for_each(|end| end.close());
    }

    /// As a firewall does, which may let the open connections go on, or else drops their packets too.
    pub fn block_dials(&self, pairs: impl Iterator<Item = (i32, i32)>) {
        let (state, keeps_open_ones) = (&mut *self.state(), fastrand::bool());
        state.blocked_dials.extend(pairs);
        for end in state.ends.iter().filter_map(Weak::upgrade) {
            let is_dropped = !keeps_open_ones && state.blocked_dials.contains(&end.dialled);
            end.is_dropped.fetch_or(is_dropped, Relaxed);
        }
    }

    pub fn repair(&self) {
        let state = &mut *self.state();
        (state.cuts, state.blocked_dials, state.mishaps) = Default::default();
        for end in state.ends.iter().filter_map(Weak::upgrade) {
            end.is_dropped.store(false, Relaxed);
        }
    }

    fn is_cut(&self, from: i32, to: i32) -> bool {
        self.state().cuts.contains(&(from, to))
    }

    fn mishap(&self) -> bool {
        fastrand::f64() < self.state().mishaps
    }
}

struct Host(Net, i32);

impl Network for Host {
    fn connect<'a>(&'a self, address: &'a str) -> Io<'a, Box<dyn Socket>> {
        Box::pin(async move {
            // A host's port for clients is tried only to see whether it is open.
            let host = address.strip_suffix(":1").unwrap_or(address);
            let (Self(net, from), to) = (self, host.parse().map_err(io::Error::other)?);
            let is_blocked = net.state().blocked_dials.contains(&(*from, to));
            if is_blocked || net.is_cut(*from, to) || net.is_cut(to, *from) {
                sleep(Duration::from_secs(1)).await;
                return Err(ErrorKind::TimedOut.into());
            }
            sleep(latency()).await;
            let port = net
                .state()
                .ports
                .get(&to)
                .cloned()
                .ok_or(ErrorKind::ConnectionRefused)?;
            let (there, back, connection_kind) =
                (flume::unbounded(), flume::unbounded(), Arc::default());
            let end = |host, other, sender, frames| {
                let end = Arc::new(End {
                    net: net.clone(),
                    host,
                    other,
                    dialled: (*from, to),
                    is_dropped: AtomicBool::new(false),
                    sender: Mutex::new(Some(sender)),
                    frames,
                    connection_kind: Arc::clone(&connection_kind),
                    sent: Mutex::default(),
                });
                net.state().ends.retain(|end| end.strong_count() > 0);
                net.state().ends.push(Arc::downgrade(&end));
                Box::new(end) as Box<dyn Socket>
            };
            port.send(end(to, *from, back.0, there.1));
            Ok(end(*from, to, there.0, back.1))
        })
    }
}

fn latency() -> Duration {
    Duration::from_micros(fastrand::u64(30..600))
}

fn packet(frame: &[u8]) -> Packet<'_> {
    verified::<Packet>(&frame[8..]).unwrap()
}

fn has_records(frame: &[u8]) -> bool {
    (packet(frame).head_as_replica_fetch_response()).is_some_and(|it| {
        it.partitions().iter().any(|it| it.bytes() > 0)
            || it.producers().is_some_and(|it| !it.is_empty())
    })
}

struct End {
    net: Net,
    host: i32,
    other: i32,
    /// The caller and the callee.
    dialled: (i32, i32),
    is_dropped: AtomicBool,
    sender: Mutex<Option<flume::Sender<(Instant, Bytes)>>>,
    frames: flume::Receiver<(Instant, Bytes)>,
    connection_kind: Arc<Mutex<Option<ConnectionKind>>>,
    /// How many frames, and one of them to send again later.
    sent: Mutex<(usize, Option<Bytes>)>,
}

impl End {
    fn close(&self) {
        self.sender.lock().unwrap().take();
    }

    /// The frames that arrive in place of one. A stream loses one only by breaking; the controller's
    /// own queues drop messages, so there any one may go missing or be overtaken.
    fn mangle(&self, frame: Bytes) -> Vec<Bytes> {
        let (count, stash) = &mut *self.sent.lock().unwrap();
        let connection_kind = *self
            .connection_kind
            .lock()
            .unwrap()
            .get_or_insert_with(|| packet(&frame).head_as_hello().unwrap().connection_kind());
        *count += 1;
        let mut frames = vec![frame.clone()];
        if *count > 1 {
            frames.extend(stash.take_if(|_| fastrand::u8(..8) == 0));
            if self.net.mishap() {
                self.net.state().repeated_calls +=
                    u64::from(connection_kind == ConnectionKind::Calls);
                *stash = Some(frame);
            }
            if connection_kind == ConnectionKind::Controller && self.net.mishap() {
                frames.remove(0);
            }
        }
        frames
    }
}

impl Socket for Arc<End> {
    fn open(&self) -> io::Result<Box<dyn Wire>> {
        Ok(Box::new(self.clone()))
    }

    fn origin(&self) -> String {
        self.other.to_string()
    }
}

impl Wire for Arc<End> {
    fn send(&self, parts: Vec<Bytes>) -> Io<'_, ()> {
        Box::pin(async move {
            let frame = Bytes::from(parts.concat());
            let is_stopped = self.net.state().stops_records && has_records(&frame);
            if is_stopped || self.net.mishap() && fastrand::u8(..4) == 0 {
                self.close();
            }
            let is_late = self.net.mishap() && fastrand::bool();
            let at = now() + latency() * if is_late { fastrand::u32(..2000) } else { 1 };
            let sender = self
                .sender
                .lock()
                .unwrap()
                .clone()
                .ok_or(ErrorKind::BrokenPipe)?;
            self.mangle(frame)
                .into_iter()
                .try_for_each(|frame| sender.send((at, frame)))
                .map_err(|_| ErrorKind::BrokenPipe.into())
        })
    }

    fn receive(&self, max_bytes: usize) -> Io<'_, Bytes> {
        Box::pin(async move {
            let next = self.frames.recv_async().await;
            let passable = async {
                while self.is_dropped.load(Relaxed) || self.net.is_cut(self.other, self.host) {
                    sleep(Duration::from_millis(50)).await;
                }
            };
            timeout(SILENCE, passable)
                .await
                .ok_or(ErrorKind::TimedOut)?;
            let (at, frame) = next.map_err(|_| ErrorKind::UnexpectedEof)?;
            sleep_until(at).await;
            assert!(frame.len() <= max_bytes);
            Ok(frame)
        })
    }
}
