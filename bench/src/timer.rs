//! A timer for pacing. Tokio's own rounds up to a millisecond, which would show in every latency.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub struct Timer {
    timer: AsyncFd<OwnedFd>,
    set_for_us: Option<u64>,
}

impl Timer {
    #[expect(
        deprecated,
        reason = "it is unsound only for a type that can swap its descriptor"
    )]
    pub fn new() -> io::Result<Self> {
        let timer = timerfd_create(
            TimerfdClockId::Monotonic,
            TimerfdFlags::NONBLOCK | TimerfdFlags::CLOEXEC,
        )?;
        Ok(Self {
            timer: AsyncFd::with_interest(timer, Interest::READABLE)?,
            set_for_us: None,
        })
    }

    /// Waits until `at_us` on the clock that now reads `now_us`. It may return early.
    pub async fn wait(&mut self, at_us: u64, now_us: u64) -> io::Result<()> {
        if self.set_for_us.replace(at_us) != Some(at_us) {
            // Zero would switch the timer off.
            let delay = Duration::from_micros(at_us.saturating_sub(now_us).max(1));
            let it_value = Timespec::try_from(delay).map_err(io::Error::other)?;
            let once = Itimerspec {
                it_value,
                it_interval: Timespec::default(),
            };
            timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once)?;
        }
        // Setting the timer clears its count, so it is never read.
        self.timer.readable().await?.clear_ready();
        self.set_for_us = None;
        Ok(())
    }
}
