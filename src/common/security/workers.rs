//! Threads for the cryptography of logins, which would hold a shard for up to milliseconds at a time.

use std::io;

use ringlane_runtime::{Budget, reply_channel};

type Job = Box<dyn FnOnce() + Send>;

#[derive(Clone)]
pub struct Workers {
    jobs: flume::Sender<Job>,
    /// Bounds the queue. A job waits for a permit in its connection's task, so it is dropped if the connection closes.
    permits: Budget,
}

impl Workers {
    /// Must be called on a thread that is not pinned to a core, because the new threads inherit its affinity.
    pub fn start(name: &str, threads: usize) -> io::Result<Self> {
        let (jobs, queue) = flume::unbounded::<Job>();
        for _ in 0..threads {
            let queue = queue.clone();
            std::thread::Builder::new()
                .name(name.into())
                .spawn(move || {
                    yield_to_shards();
                    queue.into_iter().for_each(|job| job());
                })?;
        }
        Ok(Self {
            jobs,
            permits: Budget::new(2 * threads),
        })
    }

    /// `None` if the process is ending.
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Option<T> {
        let permit = self.permits.reserve(1).await;
        let (reply, outcome) = reply_channel();
        let job = move || {
            reply.send(work());
            drop(permit);
        };
        self.jobs.send(Box::new(job)).ok()?;
        outcome.await
    }
}

/// Lowers the calling thread's priority, so that a storm of logins takes little from the shards that share its core.
pub(super) fn yield_to_shards() {
    // On Linux a priority belongs to a thread. Anyone may lower it.
    let _ = rustix::process::nice(10);
}
