//! Holds a connection to its quotas. As in Kafka, a response that goes past one is sent at once
//! and names a pause, during which the connection is not read.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::connection::Peer;
use super::exchange::Exchange;
use ringlane_common::security::quotas::{FETCHED, PRODUCED};
use ringlane_common::security::{Meter, Quotas};
use ringlane_metadata::Image;
use ringlane_runtime::{now, sleep_until};

/// How soon a pause ends once its quota has changed.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// The longest that `throttle_time_ms` can say.
const LONGEST_PAUSE: Duration = Duration::from_millis(i32::MAX as u64);

#[derive(Clone, Copy)]
pub(super) enum Flow {
    Produced,
    Fetched,
}

/// A meter, and what it was found by.
struct Found {
    quotas: Quotas,
    client_id: String,
    meter: Option<Arc<Meter>>,
}

#[derive(Default)]
pub(super) struct Throttle {
    found: RefCell<[Option<Found>; 2]>,
    pause: Cell<Option<(Flow, Instant)>>,
    /// Whether it has fetched under a quota.
    has_fetched: Cell<bool>,
}

fn look_up(peer: &Peer, image: &Image, flow: Flow, client_id: &str) -> Option<Arc<Meter>> {
    let key = [PRODUCED, FETCHED][flow as usize];
    let (rate, sharers) = image
        .quotas
        .rate(key, peer.login.principal().user(), client_id)?;
    Some(peer.server.commons.meters.find((key, sharers), rate, now()))
}

/// `None` if no quota applies.
pub(super) fn meter(exchange: &Exchange, image: &Image, flow: Flow) -> Option<Arc<Meter>> {
    let (peer, client_id) = (&*exchange.peer, &exchange.header.client_id);
    if image.quotas.by_entity.is_empty() || peer.is_node {
        return None;
    }
    let found = &mut peer.throttle.found.borrow_mut()[flow as usize];
    found.take_if(|found| !found.quotas.is_copy_of(&image.quotas) || found.client_id != *client_id);
    let find = || Found {
        quotas: image.quotas.clone(),
        client_id: client_id.clone(),
        meter: look_up(peer, image, flow, client_id),
    };
    found.get_or_insert_with(find).meter.clone()
}

/// Counts bytes, and returns the response's `throttle_time_ms`.
pub(super) fn charge(peer: &Peer, meter: &Meter, flow: Flow, bytes: usize) -> i32 {
    let now = now();
    let pause = meter.add(bytes, now).min(LONGEST_PAUSE);
    if !pause.is_zero() {
        peer.throttle.pause.set(Some((flow, now + pause)));
        peer.server.shard.metrics.borrow_mut().throttled_seconds += pause;
    }
    pause.as_millis() as i32
}

impl Throttle {
    pub fn is_paused(&self) -> bool {
        self.pause.get().is_some()
    }
}

pub(super) async fn sit_out(peer: &Peer) {
    let Some((flow, until)) = peer.throttle.pause.take() else {
        return;
    };
    let still_applies = || {
        peer.throttle.found.borrow()[flow as usize]
            .as_ref()
            .is_some_and(|found| {
                let present = look_up(peer, &peer.server.shard.image(), flow, &found.client_id);
                present.as_ref().map(Arc::as_ptr) == found.meter.as_ref().map(Arc::as_ptr)
            })
    };
    loop {
        sleep_until(until.min(now() + CHECK_INTERVAL)).await;
        if now() >= until || !still_applies() {
            return;
        }
    }
}

/// The pause that a connection's first fetch is in, or a client could skip each by connecting again.
pub(super) fn owed_on_arrival(peer: &Peer, meter: &Meter) -> i32 {
    match peer.throttle.has_fetched.replace(true) {
        true => 0,
        false => charge(peer, meter, Flow::Fetched, 0),
    }
}
