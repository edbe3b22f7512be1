//! Starts executor threads and spawns tasks on them, in the one way that avoids glommio's faults.
//!
//! - glommio can park with runnable tasks when its preemption timer fires, so the timer is set to a
//!   year and [`time_slice`] ends time slices instead.
//! - A parked task that is dropped is never freed, so tasks are always detached and stop by signal.

use std::cell::Cell;
use std::sync::{LazyLock, mpsc};
use std::time::Duration;
use std::{io, thread};

use glommio::{Latency, LocalExecutorBuilder, Placement, Shares, TaskQueueHandle};

use super::{host, reply, service, time_slice, timer};

const NEVER: Duration = Duration::from_secs(365 * 24 * 3600);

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

#[derive(Clone, Copy)]
struct Queues {
    foreground: TaskQueueHandle,
    background: TaskQueueHandle,
}

thread_local! {
    static QUEUES: Cell<Option<Queues>> = const { Cell::new(None) };
}

/// Runs the future that `main` makes on a new thread with an executor of its own, pinned to `cpu`
/// if one is given. Returns once the executor is up. The thread ends when the future does.
pub fn start_thread<F: Future<Output = ()> + 'static>(
    name: String,
    cpu: Option<usize>,
    main: impl FnOnce() -> F + Send + 'static,
) -> Result<thread::JoinHandle<()>, StartError> {
    let lockable = host::raise_limit(rustix::process::Resource::Memlock) as u64;
    if lockable < host::LEAST_LOCKED_BYTES {
        return Err(StartError::Memlock(lockable));
    }
    // glommio panics where io_uring is refused, so ask the kernel first.
    io_uring::IoUring::new(2).map_err(StartError::IoUring)?;
    let (started, outcome) = mpsc::channel();
    let run = move || match make_executor(cpu) {
        Ok(executor) => executor.run(async move {
            let services = start_services();
            let failed = services.is_err();
            let _ = started.send(services.map_err(StartError::Thread));
            if !failed {
                let (finished, done) = futures::channel::oneshot::channel();
                spawn(async move {
                    main().await;
                    let _ = finished.send(());
                });
                let _ = done.await;
            }
        }),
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

fn make_executor(cpu: Option<usize>) -> Result<glommio::LocalExecutor, StartError> {
    if let Some(id) = cpu
        && !core_affinity::set_for_current(core_affinity::CoreId { id })
    {
        return Err(StartError::Pin(id));
    }
    LocalExecutorBuilder::new(Placement::Unbound)
        .preempt_timer(NEVER)
        // Files go through our own ring, so glommio gets the fewest registered buffers that it takes.
        .io_memory(0)
        .make()
        .map_err(|error| StartError::IoUring(error.into()))
}

fn start_services() -> io::Result<()> {
    let executor = glommio::executor();
    QUEUES.set(Some(Queues {
        foreground: executor.create_task_queue(
            Shares::Static(1000),
            Latency::Matters(NEVER),
            "foreground",
        ),
        background: executor.create_task_queue(
            Shares::Static(100),
            Latency::NotImportant,
            "background",
        ),
    }));
    time_slice::start()?;
    timer::start()?;
    reply::start();
    let (wake_sender, wake_receiver) = flume::bounded(1);
    let _ = WATCHDOG.send(wake_sender);
    spawn(async move { while wake_receiver.recv_async().await.is_ok() {} });
    Ok(())
}

/// Wakes every executor once a second: a safety net, should one ever park with runnable tasks.
static WATCHDOG: LazyLock<mpsc::Sender<flume::Sender<()>>> = LazyLock::new(|| {
    let (register, registered) = mpsc::channel::<flume::Sender<()>>();
    thread::spawn(move || {
        let mut executors = Vec::new();
        loop {
            thread::sleep(Duration::from_secs(1));
            executors.extend(registered.try_iter());
            executors.retain(|wake_sender| {
                wake_sender.try_send(()) != Err(flume::TrySendError::Disconnected(()))
            });
        }
    });
    register
});

/// Starts a task on this thread. It cannot be cancelled: it must end by itself.
pub fn spawn(task: impl Future<Output = ()> + 'static) {
    spawn_into(|queues| queues.foreground, task);
}

/// As [`spawn`], for work that gets a tenth of the processor while other tasks want it.
pub fn spawn_background(task: impl Future<Output = ()> + 'static) {
    spawn_into(|queues| queues.background, task);
}

fn spawn_into(queue: fn(Queues) -> TaskQueueHandle, task: impl Future<Output = ()> + 'static) {
    #[cfg(any(test, feature = "simulation"))]
    if super::sim::is_running() {
        return super::sim::spawn(task);
    }
    let Some(queues) = QUEUES.get() else {
        assert!(
            service::is_current(),
            "tasks are spawned on executor threads and service threads"
        );
        return drop(tokio::task::spawn_local(task));
    };
    glommio::spawn_local_into(time_slice::metered(task), queue(queues))
        .expect("task queues last as long as their thread")
        .detach();
}
