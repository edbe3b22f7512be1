//! Time slices: keeps a busy executor noticing sockets, disks and other threads.
//!
//! glommio leaves its tasks for the reactor only when none is runnable or its latency ring has a
//! completion. So after each slice of work we cause a completion, by sending a byte to a socket
//! that is being read on that ring.

use std::cell::{Cell, OnceCell};
use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures::FutureExt;
use glommio::net::UnixDatagram;

use super::{ring, service, spawn};

/// Short beside a flush and a network round trip; long beside the few system calls of a reactor turn.
const SLICE: Duration = Duration::from_micros(500);
/// A task that runs this long without waiting has held up every client of its shard.
const STALL: Duration = Duration::from_millis(100);

/// How this thread has spent its time since it started.
#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    pub busy: Duration,
    pub stalls: u64,
}

#[derive(Default)]
struct SliceState {
    preempt_sender: OnceCell<UnixDatagram>,
    /// True from the sending of a preemption byte until a reader task has received it.
    is_preempt_pending: Cell<bool>,
    slice_used: Cell<Duration>,
    poll_started: Cell<Option<Instant>>,
    load: Cell<Load>,
}

thread_local! {
    static SLICE_STATE: SliceState = SliceState::default();
}

pub fn load() -> Load {
    SLICE_STATE.with(|state| state.load.get())
}

pub(super) fn start() -> io::Result<()> {
    let (preempt_sender, preempt_receiver) = UnixDatagram::pair()?;
    SLICE_STATE.with(|state| drop(state.preempt_sender.set(preempt_sender)));
    let preempt_receiver = Rc::new(preempt_receiver);
    // A reader's next receive reaches the kernel only on the next reactor turn. So there are two readers, and
    // one always has a receive pending that can cause that turn.
    for _ in 0..2 {
        let preempt_receiver = preempt_receiver.clone();
        spawn(async move {
            loop {
                // SIGSTOP and SIGCONT end a receive with EINTR. Any outcome means the reactor ran.
                let _ = preempt_receiver.recv(&mut [0]).await;
                SLICE_STATE.with(|state| state.is_preempt_pending.set(false));
            }
        });
    }
    Ok(())
}

/// Runs `task`, counting the time of each poll against the slice.
pub(super) async fn metered(task: impl Future<Output = ()>) {
    let mut task = pin!(task);
    poll_fn(|context| {
        let started = Instant::now();
        let outer = SLICE_STATE.with(|state| state.poll_started.replace(Some(started)));
        let poll = task.as_mut().poll(context);
        SLICE_STATE.with(|state| {
            state.poll_started.set(outer);
            state.account(started.elapsed());
        });
        // A finished journal write must not wait for the end of the slice.
        ring::reap();
        poll
    })
    .await;
}

impl SliceState {
    fn account(&self, spent: Duration) {
        let mut load = self.load.get();
        load.busy += spent;
        if spent >= STALL {
            load.stalls += 1;
            if load.stalls.is_power_of_two() {
                tracing::warn!(
                    millis = spent.as_millis(),
                    stalls = load.stalls,
                    "a task held its thread"
                );
            }
        }
        self.load.set(load);

        self.slice_used.set(self.slice_used.get() + spent);
        if self.slice_used.get() >= SLICE
            && !self.is_preempt_pending.get()
            && let Some(preempt_sender) = self.preempt_sender.get()
        {
            self.slice_used.set(Duration::ZERO);
            // At most one byte is ever queued, so the send completes at once.
            self.is_preempt_pending.set(matches!(
                preempt_sender.send(&[0]).now_or_never(),
                Some(Ok(_))
            ));
        }
    }
}

/// Lets other tasks run if this one has used up a slice. Every loop that can stay busy calls it.
pub async fn yield_if_due() {
    #[cfg(any(test, feature = "simulation"))]
    if super::sim::is_running() {
        return super::sim::maybe_yield().await;
    }
    match SLICE_STATE.with(|state| state.poll_started.get()) {
        Some(started) if started.elapsed() >= SLICE => {
            glommio::executor().yield_task_queue_now().await
        }
        None if service::is_current() => tokio::task::yield_now().await,
        _ => {}
    }
}
