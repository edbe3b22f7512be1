//! Starts executor threads and spawns tasks on them.
//!
//! glommio only polls the tasks. Its reactor never runs, because the [`scheduler`] does all the waiting in the
//! thread's own ring.

use std::sync::mpsc;
use std::time::Duration;
use std::{io, thread};

use glommio::{LocalExecutorBuilder, Placement, TaskQueueHandle};

use super::scheduler::{self, Priority};
use super::{RingFeatures, host, ring, service};

/// glommio's preemption timer would send it to its reactor, where it can park with runnable tasks.
const NEVER: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(
        "io_uring is unavailable: {0}. Ringlane needs Linux 5.15 or later, the sysctl \
         kernel.io_uring_disabled=0 and, in a container, a seccomp profile that allows \
         io_uring_setup, io_uring_enter and io_uring_register"
    )]
    IoUring(io::Error),
    #[error(
        "the hard limit on locked memory is {0} bytes, and the broker needs 512 KiB; raise it with \
         LimitMEMLOCK=64M in a unit, --ulimit memlock=67108864 for a container, or \
         raiseMemlock=true in the Helm chart"
    )]
    Memlock(u64),
    #[error("cannot pin a thread to CPU {0}; choose allowed CPUs with --cpus")]
    Pin(usize),
    #[error("cannot start a thread: {0}")]
    Thread(io::Error),
}

/// Runs the future that `main` makes on a new thread with an executor of its own, pinned to `cpu`
/// if one is given. Returns once the executor is up. The thread ends when the future does.
///
/// Its ring has the features of the calling thread's, or else all that the kernel has.
pub fn start_thread<F: Future<Output = ()> + 'static>(
    name: String,
    cpu: Option<usize>,
    main: impl FnOnce() -> F + Send + 'static,
) -> Result<thread::JoinHandle<()>, StartError> {
    let features = match scheduler::is_current() {
        true => ring::features(),
        false => RingFeatures::Current,
    };
    start_thread_with(features, name, cpu, main)
}

/// As [`start_thread`], with at most these features.
pub fn start_thread_with<F: Future<Output = ()> + 'static>(
    features: RingFeatures,
    name: String,
    cpu: Option<usize>,
    main: impl FnOnce() -> F + Send + 'static,
) -> Result<thread::JoinHandle<()>, StartError> {
    let lockable = host::raise_limit(rustix::process::Resource::Memlock) as u64;
    if lockable < host::LEAST_LOCKED_BYTES {
        return Err(StartError::Memlock(lockable));
    }
    let (started, outcome) = mpsc::channel();
    let run = move || match make_executor(features, cpu) {
        Ok(executor) => executor.run(scheduler::task(Priority::Foreground, async move {
            let _ = started.send(Ok(()));
            main().await;
            scheduler::stop();
        })),
        Err(error) => drop(started.send(Err(error))),
    };
    let thread = thread::Builder::new()
        .name(name)
        .spawn(run)
        .map_err(StartError::Thread)?;
    outcome
        .recv()
        .expect("an executor thread reports before it ends")?;
    Ok(thread)
}

fn make_executor(
    features: RingFeatures,
    cpu: Option<usize>,
) -> Result<glommio::LocalExecutor, StartError> {
    if let Some(id) = cpu
        && !core_affinity::set_for_current(core_affinity::CoreId { id })
    {
        return Err(StartError::Pin(id));
    }
    // This comes first, because glommio panics where io_uring is refused.
    scheduler::start(ring::start(features).map_err(StartError::IoUring)?);
    LocalExecutorBuilder::new(Placement::Unbound)
        .preempt_timer(NEVER)
        // glommio does no I/O, so it gets the fewest registered buffers that it takes.
        .io_memory(0)
        .make()
        .map_err(|error| StartError::IoUring(error.into()))
}

/// Starts a task on this thread. It cannot be cancelled: it must end by itself.
pub fn spawn(task: impl Future<Output = ()> + 'static) {
    spawn_into(Priority::Foreground, task);
}

/// As [`spawn`], for work that gets a tenth of the processor while other tasks want it.
pub fn spawn_background(task: impl Future<Output = ()> + 'static) {
    spawn_into(Priority::Background, task);
}

fn spawn_into(priority: Priority, task: impl Future<Output = ()> + 'static) {
    #[cfg(any(test, feature = "simulation"))]
    if super::sim::is_running() {
        return super::sim::spawn(task);
    }
    if !scheduler::is_current() {
        assert!(
            service::is_current(),
            "tasks are spawned on executor threads and service threads"
        );
        return drop(tokio::task::spawn_local(task));
    }
    // glommio never frees a task that is dropped while it waits, so tasks are detached.
    glommio::spawn_local_into(scheduler::task(priority, task), TaskQueueHandle::default())
        .expect("the default queue lasts as long as its thread")
        .detach();
}
