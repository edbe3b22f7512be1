//! Clocks and deadlines: one ordered map for each thread. An executor thread waits in its ring until the first
//! deadline, and a service thread has a timerfd.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use futures::future::{Either, select};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// Stands in for longer waits, which could overflow an `Instant`.
const LONGEST_WAIT: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

#[derive(Default)]
struct Deadlines {
    waiting: BTreeMap<(Instant, u64), Waker>,
    next_id: u64,
    /// Every deadline up to this has been taken from `waiting`, unless it was added later.
    woken_until: Option<Instant>,
    timerfd: Option<OwnedFd>,
    /// When the timerfd fires. Most sleeps are dropped early, and it is then left to fire needlessly, to save
    /// a system call.
    armed_for: Option<Instant>,
}

thread_local! {
    static DEADLINES: RefCell<Deadlines> = RefCell::default();
}

pub fn now() -> Instant {
    #[cfg(any(test, feature = "simulation"))]
    if let Some(now) = super::sim::now() {
        return now;
    }
    Instant::now()
}

/// Milliseconds since the Unix epoch. It can jump; measure intervals with [`now`].
pub fn wall_ms() -> i64 {
    #[cfg(any(test, feature = "simulation"))]
    if let Some(now) = super::sim::wall_ms() {
        return now;
    }
    SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .map_or(0, |since| since.as_millis() as i64)
}

fn new_timerfd() -> io::Result<OwnedFd> {
    let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
    Ok(timerfd_create(TimerfdClockId::Monotonic, flags)?)
}

fn on_timer() {
    wake_due(now());
    DEADLINES.with_borrow_mut(|deadlines| {
        let next = deadlines.first();
        deadlines.arm(next);
    });
}

/// The timerfd of a service thread, which tokio polls.
pub(super) struct ServiceTimer {
    timerfd: OwnedFd,
    expired: AsyncFd<OwnedFd>,
}

impl ServiceTimer {
    pub fn new() -> io::Result<Self> {
        let timerfd = new_timerfd()?;
        // SAFETY: the `AsyncFd` owns this duplicate, so it stays open and is never swapped for another.
        let expired =
            unsafe { AsyncFd::register_with_interest(timerfd.try_clone()?, Interest::READABLE) }?;
        Ok(Self { timerfd, expired })
    }

    pub fn start(self) {
        DEADLINES.with_borrow_mut(|deadlines| deadlines.timerfd = Some(self.timerfd));
        super::spawn(async move {
            while let Ok(mut readiness) = self.expired.readable().await {
                readiness.clear_ready();
                on_timer();
            }
        });
    }
}

pub(super) fn wake_due(now: Instant) {
    DEADLINES.with_borrow_mut(|deadlines| deadlines.woken_until = Some(now));
    while let Some(waker) = DEADLINES.with_borrow_mut(|deadlines| {
        let first = deadlines.waiting.first_entry()?;
        (first.key().0 <= now).then(|| first.remove())
    }) {
        waker.wake();
    }
}

pub(super) fn next_deadline() -> Option<Instant> {
    DEADLINES.with_borrow(Deadlines::first)
}

impl Deadlines {
    fn first(&self) -> Option<Instant> {
        self.waiting.first_key_value().map(|((at, _), _)| *at)
    }

    /// Setting a timerfd also clears its readiness.
    fn arm(&mut self, at: Option<Instant>) {
        let Some(timerfd) = &self.timerfd else { return };
        // Zero disarms.
        let wait = at.map_or(Duration::ZERO, |at| {
            at.saturating_duration_since(now())
                .max(Duration::from_nanos(1))
        });
        let setting = Itimerspec {
            it_interval: Timespec::default(),
            it_value: Timespec {
                tv_sec: wait.as_secs() as i64,
                tv_nsec: wait.subsec_nanos().into(),
            },
        };
        timerfd_settime(timerfd, TimerfdTimerFlags::empty(), &setting)
            .expect("the timerfd and the time are valid");
        self.armed_for = at;
    }
}

/// Completes at a deadline. Dropping it removes the deadline.
pub struct Sleep {
    at: Instant,
    /// Its id in the thread's deadlines, and the waker that it has there.
    registered: Option<(u64, Waker)>,
}

pub fn sleep_until(at: Instant) -> Sleep {
    Sleep {
        at,
        registered: None,
    }
}

pub fn sleep(duration: Duration) -> Sleep {
    sleep_until(now() + duration.min(LONGEST_WAIT))
}

impl Future for Sleep {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        let at = self.at;
        // A connection's timeouts are polled with each of its requests, so this case reads no clock.
        if let Some((_, waker)) = &self.registered
            && waker.will_wake(context.waker())
            && DEADLINES.with_borrow(|deadlines| deadlines.woken_until < Some(at))
        {
            return Poll::Pending;
        }
        if at <= now() {
            return Poll::Ready(());
        }
        DEADLINES.with_borrow_mut(|deadlines| {
            deadlines.next_id += 1;
            let id = (self.registered.as_ref()).map_or(deadlines.next_id, |(id, _)| *id);
            self.registered = Some((id, context.waker().clone()));
            deadlines.waiting.insert((at, id), context.waker().clone());
            if deadlines.armed_for.is_none_or(|armed| at < armed) {
                deadlines.arm(Some(at));
            }
        });
        Poll::Pending
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        if let Some((id, _)) = self.registered {
            let _ = DEADLINES
                .try_with(|deadlines| deadlines.borrow_mut().waiting.remove(&(self.at, id)));
        }
    }
}

/// The future's output, or `None` if the deadline comes first.
pub async fn timeout_at<T>(deadline: Instant, future: impl Future<Output = T>) -> Option<T> {
    match select(pin!(future), sleep_until(deadline)).await {
        Either::Left((output, _)) => Some(output),
        Either::Right(_) => None,
    }
}

pub async fn timeout<T>(limit: Duration, future: impl Future<Output = T>) -> Option<T> {
    timeout_at(now() + limit.min(LONGEST_WAIT), future).await
}
