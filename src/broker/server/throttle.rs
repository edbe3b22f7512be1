//! Enforces client quotas (KIP-13) on a connection.
//!
//! A response that exceeds a quota is sent at once with its throttle time, and the connection is
//! not read until that has passed (KIP-219).

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringlane_common::security::quotas::{FETCHED, PRODUCED};
use ringlane_common::security::{Meter, Quotas};
use ringlane_metadata::Image;
use ringlane_runtime::{now, sleep_until};

use super::connection_context::ConnectionContext;
use super::request_context::RequestContext;

/// How soon throttling ends once the quota has changed.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// The longest that `throttle_time_ms` can say.
const MAX_THROTTLE_TIME: Duration = Duration::from_millis(i32::MAX as u64);

#[derive(Clone, Copy)]
pub(super) enum QuotaType {
    Produce,
    Fetch,
}

/// The result of a quota lookup, valid while the quotas and the client id stay the same.
struct CachedMeter {
    quotas: Quotas,
    client_id: String,
    meter: Option<Arc<Meter>>,
}

#[derive(Default)]
pub(super) struct Throttle {
    cached: RefCell<[Option<CachedMeter>; 2]>,
    throttled_until: Cell<Option<(QuotaType, Instant)>>,
    /// Whether the connection has fetched under a quota.
    has_fetched: Cell<bool>,
}

fn look_up(
    connection: &ConnectionContext,
    image: &Image,
    quota_type: QuotaType,
    client_id: &str,
) -> Option<Arc<Meter>> {
    let key = [PRODUCED, FETCHED][quota_type as usize];
    let (rate, entity) =
        image
            .quotas
            .rate(key, connection.authenticator.principal().user(), client_id)?;
    Some(
        connection
            .server
            .shared
            .quota_meters
            .find((key, entity), rate, now()),
    )
}

/// `None` if no quota applies.
pub(super) fn meter(
    context: &RequestContext,
    image: &Image,
    quota_type: QuotaType,
) -> Option<Arc<Meter>> {
    let (connection, client_id) = (&*context.connection, &context.header.client_id);
    if image.quotas.by_entity.is_empty() || connection.is_node {
        return None;
    }
    let cached = &mut connection.throttle.cached.borrow_mut()[quota_type as usize];
    cached.take_if(|cached| {
        !cached.quotas.is_copy_of(&image.quotas) || cached.client_id != *client_id
    });
    let find = || CachedMeter {
        quotas: image.quotas.clone(),
        client_id: client_id.clone(),
        meter: look_up(connection, image, quota_type, client_id),
    };
    cached.get_or_insert_with(find).meter.clone()
}

/// Counts bytes, and returns the response's `throttle_time_ms`.
pub(super) fn record_bytes(
    connection: &ConnectionContext,
    meter: &Meter,
    quota_type: QuotaType,
    bytes: usize,
) -> i32 {
    let now = now();
    let throttle_time = meter.add(bytes, now).min(MAX_THROTTLE_TIME);
    if !throttle_time.is_zero() {
        connection
            .throttle
            .throttled_until
            .set(Some((quota_type, now + throttle_time)));
        connection
            .server
            .shard
            .metrics
            .borrow_mut()
            .throttled_seconds += throttle_time;
    }
    throttle_time.as_millis() as i32
}

impl Throttle {
    pub fn has_quota(&self) -> bool {
        (self.cached.borrow().iter().flatten()).any(|cached| cached.meter.is_some())
    }

    pub fn is_throttled(&self) -> bool {
        self.throttled_until.get().is_some()
    }
}

pub(super) async fn wait_out_throttle(connection: &ConnectionContext) {
    let Some((quota_type, until)) = connection.throttle.throttled_until.take() else {
        return;
    };
    let still_applies = || {
        connection.throttle.cached.borrow()[quota_type as usize]
            .as_ref()
            .is_some_and(|cached| {
                let current = look_up(
                    connection,
                    &connection.server.shard.image(),
                    quota_type,
                    &cached.client_id,
                );
                current.as_ref().map(Arc::as_ptr) == cached.meter.as_ref().map(Arc::as_ptr)
            })
    };
    loop {
        sleep_until(until.min(now() + CHECK_INTERVAL)).await;
        if now() >= until || !still_applies() {
            return;
        }
    }
}

/// On a connection's first fetch, returns the throttle time that its quota still owes. Without
/// this, a client could avoid throttling by reconnecting.
pub(super) fn throttle_first_fetch(connection: &ConnectionContext, meter: &Meter) -> i32 {
    match connection.throttle.has_fetched.replace(true) {
        true => 0,
        false => record_bytes(connection, meter, QuotaType::Fetch, 0),
    }
}
