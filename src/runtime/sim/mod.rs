//! A seeded executor with a fake clock. One seed decides the order of tasks and every delay, so any
//! failure replays.

mod disk;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

pub use disk::{Hang, INJECTED, SimDisk};
use futures::future::LocalBoxFuture;

use super::timer;

const START_WALL_MS: i64 = 1_800_000_000_000;
/// A test that has not ended after this much simulated time is stuck.
const TIMEOUT: Duration = Duration::from_secs(24 * 3600);

/// The tasks that one crash ends. A task belongs to the process of the task that spawned it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Process(u64);

struct World {
    rng: fastrand::Rng,
    started: Instant,
    elapsed: Duration,
    tasks: BTreeMap<u64, (Process, Waker, LocalBoxFuture<'static, ()>)>,
    runnable: Arc<Mutex<Vec<u64>>>,
    last_id: u64,
    current: Process,
    /// The paused processes, each with the tasks that have been woken meanwhile.
    paused: Vec<(Process, Vec<u64>)>,
    /// How far each process's time of day is off.
    skews_ms: BTreeMap<Process, i64>,
    /// The processes that may exit by themselves, each with the handler that runs when it does.
    exit_handlers: BTreeMap<Process, Box<dyn FnOnce()>>,
}

/// What a task unwinds with, to end its process.
struct Exit;

thread_local! {
    static WORLD: RefCell<Option<World>> = const { RefCell::new(None) };
}

fn world<T>(act: impl FnOnce(&mut World) -> T) -> T {
    WORLD.with_borrow_mut(|world| act(world.as_mut().expect("a simulation is running")))
}

struct TaskWaker {
    id: u64,
    runnable: Arc<Mutex<Vec<u64>>>,
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        self.runnable.lock().unwrap().push(self.id);
    }
}

/// Names the seed when a test fails, and clears the thread for the next run.
struct Run(u64);

impl Drop for Run {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the simulation failed with seed {}", self.0);
        }
        let tasks = world(|world| std::mem::take(&mut world.tasks));
        drop((
            tasks,
            world(|world| std::mem::take(&mut world.exit_handlers)),
        ));
        drop(WORLD.take());
    }
}

/// Runs `test` to its end, then drops every other task.
pub fn run(seed: u64, test: impl Future<Output = ()> + 'static) {
    WORLD.set(Some(World {
        rng: fastrand::Rng::with_seed(seed),
        started: Instant::now(),
        elapsed: Duration::ZERO,
        tasks: BTreeMap::new(),
        runnable: Arc::default(),
        last_id: 0,
        current: Process(0),
        paused: Vec::new(),
        skews_ms: BTreeMap::new(),
        exit_handlers: BTreeMap::new(),
    }));
    fastrand::seed(seed);
    let _run = Run(seed);
    spawn(test);
    while world(|world| world.tasks.contains_key(&1)) {
        if !step() {
            let next = timer::next_deadline()
                .expect("deadlock: no task is runnable and none has a deadline");
            world(|world| {
                world.elapsed = world.elapsed.max(next - world.started);
                assert!(world.elapsed < TIMEOUT, "the test is stuck");
            });
            timer::wake_due(next);
        }
    }
}

/// Polls one runnable task, chosen at random. False if there is none.
fn step() -> bool {
    let chosen = world(|world| {
        let mut runnable = world.runnable.lock().unwrap();
        let count = runnable.len();
        (count > 0).then(|| runnable.swap_remove(world.rng.usize(..count)))
    });
    let Some(id) = chosen else { return false };
    let take = |world: &mut World| {
        let process = world.tasks.get(&id)?.0;
        match world
            .paused
            .iter_mut()
            .find(|(paused, _)| *paused == process)
        {
            Some((_, woken)) => woken.push(id),
            None => return world.tasks.remove(&id),
        }
        None
    };
    if let Some((process, waker, mut task)) = world(take) {
        world(|world| world.current = process);
        let poll = || task.as_mut().poll(&mut Context::from_waker(&waker));
        match catch_unwind(AssertUnwindSafe(poll)) {
            Ok(Poll::Ready(())) => {}
            Ok(Poll::Pending) => drop(world(|world| {
                world.tasks.insert(id, (process, waker, task))
            })),
            Err(cause) if cause.is::<Exit>() => {
                drop(task);
                world(|world| world.exit_handlers.remove(&process))
                    .expect("only such a process exits")();
            }
            Err(cause) => resume_unwind(cause),
        }
    }
    true
}

pub fn is_running() -> bool {
    WORLD.with_borrow(Option::is_some)
}

pub(super) fn now() -> Option<Instant> {
    WORLD.with_borrow(|world| world.as_ref().map(|world| world.started + world.elapsed))
}

pub(super) fn wall_ms() -> Option<i64> {
    WORLD.with_borrow(|world| {
        world.as_ref().map(|world| {
            START_WALL_MS
                + world.elapsed.as_millis() as i64
                + world.skews_ms.get(&world.current).unwrap_or(&0)
        })
    })
}

pub(super) fn spawn(task: impl Future<Output = ()> + 'static) {
    spawn_in(world(|world| world.current), task);
}

fn spawn_in(process: Process, task: impl Future<Output = ()> + 'static) {
    world(|world| {
        world.last_id += 1;
        let waker = Waker::from(Arc::new(TaskWaker {
            id: world.last_id,
            runnable: world.runnable.clone(),
        }));
        waker.wake_by_ref();
        world
            .tasks
            .insert(world.last_id, (process, waker, Box::pin(task)));
    });
}

pub fn start_process(main: impl Future<Output = ()> + 'static) -> Process {
    let process = world(|world| Process(world.last_id + 1));
    spawn_in(process, main);
    process
}

/// Runs `main` as a process, which ends when it does.
pub async fn run_process<T: 'static>(main: impl Future<Output = T> + 'static) -> T {
    let (sender, output) = futures::channel::oneshot::channel();
    let process = start_process(async move { drop(sender.send(main.await)) });
    let output = output.await.expect("nothing else ends the process");
    kill(process);
    output
}

/// Ends a process at once, wherever its tasks are.
pub fn kill(process: Process) {
    // Dropping a task can spawn another, which must not outlive the process.
    let killer = world(|world| std::mem::replace(&mut world.current, process));
    let take = |world: &mut World| {
        world
            .tasks
            .extract_if(.., |_, task| task.0 == process)
            .collect::<Vec<_>>()
    };
    while !world(take).is_empty() {}
    world(|world| world.current = killer);
    resume(process);
}

pub fn set_clock_skew(process: Process, skew_ms: i64) {
    world(|world| world.skews_ms.insert(process, skew_ms));
}

/// Lets the process end itself with [`exit_if_allowed`]. `on_exit` then runs, and must [`kill`] the process.
pub fn allow_exit(process: Process, on_exit: impl FnOnce() + 'static) {
    drop(world(|world| {
        world.exit_handlers.insert(process, Box::new(on_exit))
    }));
}

/// Ends the current process, if [`allow_exit`] was called for it. Otherwise it returns.
pub fn exit_if_allowed() {
    if is_running() && world(|world| world.exit_handlers.contains_key(&world.current)) {
        resume_unwind(Box::new(Exit));
    }
}

/// Stops running the process's tasks until [`resume`], as SIGSTOP does.
pub fn pause(process: Process) {
    resume(process);
    world(|world| world.paused.push((process, Vec::new())));
}

pub fn resume(process: Process) {
    world(|world| {
        let resumed = world
            .paused
            .extract_if(.., |(paused, _)| *paused == process);
        world
            .runnable
            .lock()
            .unwrap()
            .extend(resumed.flat_map(|(_, woken)| woken));
    });
}

pub(super) async fn maybe_yield() {
    if world(|world| world.rng.bool()) {
        futures_lite::future::yield_now().await;
    }
}
