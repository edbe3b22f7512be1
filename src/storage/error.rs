//! Storage's errors, and the policy for I/O errors: wait out a transient one, and stop the process on any other.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ringlane_runtime::sleep;

const RETRY_AFTER: Duration = Duration::from_millis(200);

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("{} is damaged: {problem}", path.display())]
    Damaged { path: PathBuf, problem: String },
    /// The directory is intact, but this process may not use it. Nothing in it was changed.
    #[error("{0}")]
    Refused(String),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl OpenError {
    pub fn damaged(path: &Path, problem: impl ToString) -> Self {
        Self::Damaged {
            path: path.to_owned(),
            problem: problem.to_string(),
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("the records have been deleted")]
    Gone,
    #[error("{0}")]
    Damaged(String),
    /// A transient error, such as a shortage of file descriptors. The same read may succeed later.
    #[error(transparent)]
    Unavailable(io::Error),
}

impl ReadError {
    /// For a read whose aborted transactions were looked up before a repair changed them.
    pub fn recopied() -> Self {
        Self::Unavailable(io::Error::other("the log was repaired during the read"))
    }
}

/// Whether the error is a shortage of space, memory or descriptors, after which the disk's contents can still be
/// trusted.
pub fn is_transient(error: &io::Error) -> bool {
    use io::ErrorKind::{OutOfMemory, QuotaExceeded, ResourceBusy, StorageFull};
    matches!(
        error.kind(),
        StorageFull | QuotaExceeded | OutOfMemory | ResourceBusy
    )
}

/// Stops the process. A failed flush is never retried, since the retry can succeed with data lost.
pub fn halt(error: &dyn std::fmt::Display) -> ! {
    #[cfg(any(test, feature = "simulation"))]
    if ringlane_runtime::sim::is_running() {
        ringlane_runtime::sim::exit_if_allowed();
        panic!("storage failed: {error}");
    }
    tracing::error!(%error, "storage failed; stopping, so that a restart recovers from the disk");
    std::process::exit(1)
}

/// Sleeps after a transient error, so that the caller can retry. Halts on any other error.
pub async fn wait_or_halt(error: io::Error) {
    if !is_transient(&error) {
        halt(&error);
    }
    tracing::debug!(%error, "a write has to wait");
    sleep(RETRY_AFTER).await;
}

/// Repeats `attempt` until it succeeds. Halts on an error that is not transient.
pub async fn retry_transient<T>(mut attempt: impl AsyncFnMut() -> io::Result<T>) -> T {
    let mut reported = false;
    loop {
        match attempt().await {
            Ok(value) => return value,
            Err(error) => {
                if is_transient(&error) && !std::mem::replace(&mut reported, true) {
                    tracing::warn!(%error, "a write has to wait");
                }
                wait_or_halt(error).await;
            }
        }
    }
}
