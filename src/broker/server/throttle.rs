//! Enforces client quotas (KIP-13, KIP-124, KIP-599) on a connection.
//!
//! A response that exceeds a quota is sent at once with its throttle time, and the connection is
//! not read until that has passed (KIP-219).

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringlane_common::security::quotas::{FETCHED, MUTATIONS, PRODUCED, REQUEST_TIME};
use ringlane_common::security::{Meter, Quotas};
use ringlane_metadata::Image;
use ringlane_runtime::{now, sleep_until};

use super::connection_context::ConnectionContext;
use super::request_context::RequestContext;

/// An idle client may use this much time's worth of its quota at once.
pub(super) const BURST: Duration = Duration::from_secs(1);
/// Kafka's. Applications create their topics all at once, when they are deployed.
const MUTATION_BURST: Duration = Duration::from_secs(11);
/// As in Kafka, so that one slow request, or a stall of the machine, does not cost a client its group's session.
const MAX_REQUEST_THROTTLE: Duration = Duration::from_secs(1);
const NANOS_PER_PERCENT: f64 = 1e7;
/// How soon throttling ends once the quota has changed.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// The longest that `throttle_time_ms` can say.
const MAX_THROTTLE_TIME: Duration = Duration::from_millis(i32::MAX as u64);

#[derive(Clone, Copy)]
pub(super) enum QuotaType {
    Produce,
    Fetch,
    RequestTime,
    Mutation,
}

/// The result of a quota lookup, valid while the quotas and the client id stay the same.
struct CachedMeter {
    quotas: Quotas,
    client_id: String,
    meter: Option<Arc<Meter>>,
}

#[derive(Default)]
pub(super) struct Throttle {
    cached: RefCell<[Option<Box<CachedMeter>>; 4]>,
    throttled_until: Cell<Option<(QuotaType, Instant)>>,
    /// Whether the connection has fetched under a quota.
    has_fetched: Cell<bool>,
    /// While `request_percentage` applies: when the connection's task last began to run, or its time was last counted.
    running_since: Cell<Option<Instant>>,
    /// The time for which the task has run, and that has yet to be counted.
    uncounted: Cell<Duration>,
    /// The connection's own task is running. An audited change is answered in another.
    is_polled: Cell<bool>,
}

fn look_up(
    connection: &ConnectionContext,
    image: &Image,
    quota_type: QuotaType,
    client_id: &str,
) -> Option<Arc<Meter>> {
    let (key, scale, burst) = match quota_type {
        QuotaType::Produce => (PRODUCED, 1.0, BURST),
        QuotaType::Fetch => (FETCHED, 1.0, BURST),
        QuotaType::RequestTime => (REQUEST_TIME, NANOS_PER_PERCENT, BURST),
        QuotaType::Mutation => (MUTATIONS, 1.0, MUTATION_BURST),
    };
    let (rate, entity) =
        image
            .quotas
            .rate(key, connection.authenticator.principal().user(), client_id)?;
    Some(
        connection
            .server
            .shared
            .quota_meters
            .find((key, entity), rate * scale, burst, now()),
    )
}

/// `None` if no quota applies.
pub(super) fn meter(
    context: &RequestContext,
    image: &Image,
    quota_type: QuotaType,
) -> Option<Arc<Meter>> {
    let (connection, client_id) = (&*context.connection, &context.header.client_id);
    if image.quotas.by_entity.is_empty()
        || connection.is_node
        || connection.authenticator.awaits_first_authentication()
    {
        return None;
    }
    let cached = &mut connection.throttle.cached.borrow_mut()[quota_type as usize];
    cached.take_if(|cached| {
        !cached.quotas.is_copy_of(&image.quotas) || cached.client_id != *client_id
    });
    let find = || {
        Box::new(CachedMeter {
            quotas: image.quotas.clone(),
            client_id: client_id.clone(),
            meter: look_up(connection, image, quota_type, client_id),
        })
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
    impose(connection, quota_type, meter.add(bytes, now()))
}

/// Stops reading the connection for `throttle_time`, unless it is throttled for longer already. Returns the response's
/// `throttle_time_ms`.
pub(super) fn impose(
    connection: &ConnectionContext,
    quota_type: QuotaType,
    throttle_time: Duration,
) -> i32 {
    let (throttle_time, throttled_until) = (
        throttle_time.min(MAX_THROTTLE_TIME),
        &connection.throttle.throttled_until,
    );
    if !throttle_time.is_zero() {
        let until = now() + throttle_time;
        if throttled_until
            .get()
            .is_none_or(|(_, before)| before < until)
        {
            throttled_until.set(Some((quota_type, until)));
        }
        connection
            .server
            .shard
            .metrics
            .borrow_mut()
            .throttled_seconds += throttle_time;
    }
    throttle_time.as_millis() as i32
}

/// Call for each request. The connection's task is timed for as long as `request_percentage` applies to it.
pub(super) fn update_timing(context: &RequestContext) {
    let is_timed = meter(
        context,
        &context.shard().image_ref(),
        QuotaType::RequestTime,
    )
    .is_some();
    let running_since = &context.connection.throttle.running_since;
    running_since.set(is_timed.then(|| running_since.get().unwrap_or_else(now)));
}

/// Counts the time that the connection has taken since its last response, and returns this one's `throttle_time_ms`.
pub(super) fn record_request_time(context: &RequestContext) -> i32 {
    let (connection, throttle) = (&context.connection, &context.connection.throttle);
    let Some(since) = throttle.running_since.get() else {
        return 0;
    };
    let (now, meter) = (
        now(),
        meter(
            context,
            &context.shard().image_ref(),
            QuotaType::RequestTime,
        ),
    );
    throttle.running_since.set(Some(now));
    let spent = throttle.uncounted.take() + (now - since) * u32::from(throttle.is_polled.get());
    let throttle_time = meter.map_or(Duration::ZERO, |it| it.add(spent.as_nanos() as usize, now));
    impose(
        connection,
        QuotaType::RequestTime,
        throttle_time.min(MAX_REQUEST_THROTTLE),
    )
}

impl Throttle {
    /// Runs one poll of the connection's task.
    pub fn timed<T>(&self, poll: impl FnOnce() -> T) -> T {
        self.running_since.update(|since| since.map(|_| now()));
        self.is_polled.set(true);
        let outcome = poll();
        self.is_polled.set(false);
        if let Some(since) = self.running_since.get() {
            self.uncounted.update(|before| before + (now() - since));
        }
        outcome
    }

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
