//! Decides when a thread runs its tasks, and when it enters its ring.
//!
//! glommio polls the tasks, but must never run out of them: it would then park in its own reactor, which costs about
//! ten system calls and a `membarrier` each time. So every task has a waker of ours, the scheduler counts the
//! runnable tasks, and the last one that is polled waits in the ring until there is another.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use slab::Slab;

use super::ring::{self, Wait, WakeQueue};
use super::{service, timer};

/// How long a task may run before [`yield_if_due`] yields. Short beside a flush and a network round trip.
const SLICE: Duration = Duration::from_micros(500);
/// A busy thread enters its ring this often. Entering costs about a hundredth of this.
const TURN: Duration = Duration::from_micros(100);
const MAX_CATCH_UP_TURNS: usize = 256;
/// A task that runs this long without waiting has held up every client of its shard.
const STALL: Duration = Duration::from_millis(100);
/// While both can run, foreground tasks get this many times the time of background tasks.
const FOREGROUND_SHARES: u32 = 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Priority {
    Foreground,
    Background,
}

/// How this thread has spent its time since it started.
#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    pub busy: Duration,
    pub stalls: u64,
    pub messages_sent: u64,
}

struct Task {
    priority: Priority,
    /// Makes glommio poll the task.
    schedule: Waker,
    is_woken: bool,
}

struct Scheduler {
    tasks: Slab<Task>,
    /// The number of tasks in glommio's queue.
    runnable: usize,
    /// Background tasks that are woken, and not yet in glommio's queue.
    held: VecDeque<usize>,
    /// How long foreground tasks may run before the next background task.
    foreground_credit: Duration,
    wake_queue: Arc<WakeQueue>,
    woken_elsewhere: Vec<usize>,
    poll_started: Instant,
    last_turn: Instant,
    stalls: u64,
    is_stopped: bool,
}

thread_local! {
    static SCHEDULER: RefCell<Option<Scheduler>> = const { RefCell::new(None) };
}

fn with_scheduler<T>(act: impl FnOnce(&mut Scheduler) -> T) -> T {
    SCHEDULER.with_borrow_mut(|it| act(it.as_mut().expect("this is an executor thread")))
}

struct TaskWaker {
    key: usize,
    wake_queue: Arc<WakeQueue>,
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        let was_local = SCHEDULER.try_with(|scheduler| match &mut *scheduler.borrow_mut() {
            Some(scheduler) if Arc::ptr_eq(&scheduler.wake_queue, &self.wake_queue) => {
                scheduler.wake(self.key);
                true
            }
            _ => false,
        });
        if was_local != Ok(true) {
            self.wake_queue.push(self.key);
        }
    }
}

pub(super) fn start(wake_queue: Arc<WakeQueue>) {
    SCHEDULER.set(Some(Scheduler {
        tasks: Slab::new(),
        runnable: 0,
        held: VecDeque::new(),
        foreground_credit: Duration::ZERO,
        wake_queue,
        woken_elsewhere: Vec::new(),
        poll_started: Instant::now(),
        last_turn: Instant::now(),
        stalls: 0,
        is_stopped: false,
    }));
}

/// No task is polled after this, so glommio runs out of tasks and can return.
pub(super) fn stop() {
    with_scheduler(|scheduler| scheduler.is_stopped = true);
    ring::turn(Wait::No);
}

pub(super) fn is_current() -> bool {
    SCHEDULER.with_borrow(Option::is_some)
}

pub fn load() -> Load {
    SCHEDULER.with_borrow(|scheduler| {
        scheduler.as_ref().map_or_else(Load::default, |it| Load {
            busy: (clock_gettime(ClockId::ThreadCPUTime).try_into()).unwrap_or_default(),
            stalls: it.stalls,
            messages_sent: super::inbox::MESSAGES_SENT.get(),
        })
    })
}

/// When the running task was last polled. It reads no clock, and is at most a slice behind [`super::now`].
pub fn coarse_now() -> Instant {
    SCHEDULER.with_borrow(|scheduler| {
        scheduler
            .as_ref()
            .map_or_else(timer::now, |it| it.poll_started)
    })
}

/// Wraps `future` as a task, which the caller must give to glommio at once.
pub(super) fn task(
    priority: Priority,
    future: impl Future<Output = ()> + 'static,
) -> impl Future<Output = ()> + 'static {
    let (key, wake_queue) = with_scheduler(|scheduler| {
        scheduler.runnable += 1;
        let key = scheduler.tasks.insert(Task {
            priority,
            schedule: Waker::noop().clone(),
            is_woken: true,
        });
        (key, scheduler.wake_queue.clone())
    });
    let waker = Waker::from(Arc::new(TaskWaker { key, wake_queue }));
    // Boxed, since an `async` block would store the future twice.
    let mut future = Some(Box::pin(future));
    poll_fn(move |context| {
        if !with_scheduler(|scheduler| scheduler.begin_poll(key, context.waker())) {
            return Poll::Pending;
        }
        let running = future.as_mut().expect("a finished task is not polled");
        let poll = running.as_mut().poll(&mut Context::from_waker(&waker));
        if poll.is_ready() {
            future = None;
        }
        let now = Instant::now();
        with_scheduler(|scheduler| scheduler.end_poll(key, poll.is_ready(), now));
        until_runnable(now);
        poll
    })
}

/// Enters the ring if that is due, and returns when glommio has a task to poll.
fn until_runnable(mut now: Instant) {
    loop {
        let (is_idle, is_turn_due) = with_scheduler(|scheduler| {
            scheduler.admit_woken();
            let is_idle = scheduler.runnable == 0 && !scheduler.is_stopped;
            (is_idle, now - scheduler.last_turn >= TURN)
        });
        if is_idle {
            ring::turn(match timer::next_deadline() {
                Some(deadline) if deadline <= now => Wait::No,
                Some(deadline) => Wait::AtMost(deadline - now),
                None => Wait::Forever,
            });
            now = Instant::now();
        } else if !is_turn_due {
            return with_scheduler(|scheduler| scheduler.poll_started = now);
        } else if ring::has_work() {
            ring::turn(Wait::No);
            now = Instant::now();
        }
        // After a stall, a timeout must not fire before an answer that has arrived. The kernel completes only a few
        // operations in each turn.
        if timer::next_deadline().is_some_and(|deadline| deadline <= now) {
            for _ in (0..MAX_CATCH_UP_TURNS).take_while(|_| ring::has_work()) {
                ring::turn(Wait::No);
            }
        }
        timer::wake_due(now);
        with_scheduler(|scheduler| scheduler.last_turn = now);
    }
}

impl Scheduler {
    /// A waker may outlive its task. It then wakes nothing, or needlessly wakes the task that has its key now.
    fn wake(&mut self, key: usize) {
        if let Some(task) = self.tasks.get_mut(key)
            && !std::mem::replace(&mut task.is_woken, true)
        {
            match task.priority {
                Priority::Foreground => self.schedule(key),
                Priority::Background => self.held.push_back(key),
            }
        }
    }

    fn schedule(&mut self, key: usize) {
        self.runnable += 1;
        self.tasks[key].schedule.wake_by_ref();
    }

    fn admit_woken(&mut self) {
        self.wake_queue.take(&mut self.woken_elsewhere);
        for index in 0..self.woken_elsewhere.len() {
            self.wake(self.woken_elsewhere[index]);
        }
        self.woken_elsewhere.clear();
        if (self.runnable == 0 || self.foreground_credit.is_zero())
            && let Some(key) = self.held.pop_front()
        {
            self.foreground_credit = Duration::ZERO;
            self.schedule(key);
        }
    }

    /// False if the thread is stopping.
    fn begin_poll(&mut self, key: usize, schedule: &Waker) -> bool {
        let task = &mut self.tasks[key];
        assert!(task.is_woken, "only the scheduler wakes glommio's tasks");
        task.is_woken = false;
        task.schedule.clone_from(schedule);
        self.runnable -= 1;
        !self.is_stopped
    }

    fn end_poll(&mut self, key: usize, is_finished: bool, now: Instant) {
        let (spent, priority) = (now - self.poll_started, self.tasks[key].priority);
        self.foreground_credit = match priority {
            Priority::Foreground => self.foreground_credit.saturating_sub(spent),
            Priority::Background => self.foreground_credit + spent * FOREGROUND_SHARES,
        };
        // A task that woke itself in its last poll is not polled again.
        if is_finished && self.tasks.remove(key).is_woken {
            match priority {
                Priority::Foreground => self.runnable -= 1,
                Priority::Background => self.held.retain(|held| *held != key),
            }
        }
        if spent >= STALL {
            self.stalls += 1;
            if self.stalls.is_power_of_two() {
                let (millis, stalls) = (spent.as_millis(), self.stalls);
                let thread = std::thread::current();
                tracing::warn!(
                    thread = thread.name(),
                    millis,
                    stalls,
                    "a task held its thread"
                );
            }
        }
    }
}

/// Lets other tasks run if this one has used up a slice. Every loop that can stay busy calls it.
pub async fn yield_if_due() {
    #[cfg(any(test, feature = "simulation"))]
    if super::sim::is_running() {
        return super::sim::maybe_yield().await;
    }
    match SCHEDULER.with_borrow(|scheduler| Some(scheduler.as_ref()?.poll_started)) {
        Some(started) if started.elapsed() >= SLICE => futures_lite::future::yield_now().await,
        None if service::is_current() => tokio::task::yield_now().await,
        _ => {}
    }
}
