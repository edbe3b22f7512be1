//! What a broker must have to itself: its data directory and its ports.

use std::fs::{self, File, TryLockError};
use std::io;
use std::net::TcpListener;
use std::path::Path;
use std::time::Duration;

use ringlane_common::config::{HostPort, ListenerSpec, is_localhost};
use ringlane_metadata::Endpoint;
use ringlane_runtime::{host, now, sleep};
use ringlane_storage::DataDir;

use super::Failure;

/// How long to wait for a lock or a port. The kernel keeps them after a process's exit, until it has torn
/// down that process's rings.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY_AFTER: Duration = Duration::from_millis(10);

async fn wait_for_release<T, E>(
    is_taken: impl Fn(&E) -> bool,
    attempt: impl Fn() -> Result<T, E>,
) -> Result<T, E> {
    let deadline = now() + RELEASE_TIMEOUT;
    loop {
        match attempt() {
            Err(error) if is_taken(&error) && now() < deadline => sleep(RETRY_AFTER).await,
            outcome => return outcome,
        }
    }
}

pub async fn take_lock(lock: &File) -> Result<(), TryLockError> {
    wait_for_release(
        |error| matches!(error, TryLockError::WouldBlock),
        || lock.try_lock(),
    )
    .await
}

/// Makes the directory if it is missing, and locks it for as long as the file stays open.
pub async fn lock_directory(path: &Path) -> Result<(DataDir, File), Failure> {
    let unusable = |error: io::Error| {
        format!(
            "cannot use {} as the data directory: {error}",
            path.display()
        )
    };
    let absolute = std::path::absolute(path).map_err(unusable)?;
    let made = absolute
        .ancestors()
        .take_while(|directory| !directory.exists())
        .count();
    fs::create_dir_all(&absolute).map_err(unusable)?;
    for parent in absolute.ancestors().skip(1).take(made) {
        File::open(parent)
            .and_then(|parent| parent.sync_all())
            .map_err(unusable)?;
    }
    let directory = DataDir(absolute.canonicalize().map_err(unusable)?);
    let lock = File::options()
        .create(true)
        .append(true)
        .open(directory.lock())
        .map_err(unusable)?;
    match take_lock(&lock).await {
        Ok(()) => Ok((directory, lock)),
        Err(TryLockError::WouldBlock) => Err(format!(
            "{} is locked: another broker is using it",
            directory.0.display()
        )
        .into()),
        Err(TryLockError::Error(error)) => Err(unusable(error).into()),
    }
}

pub async fn bind(address: &str, flag: &str) -> Result<TcpListener, Failure> {
    let bound = wait_for_release(
        |error: &io::Error| error.kind() == io::ErrorKind::AddrInUse,
        || TcpListener::bind(address),
    )
    .await;
    Ok(bound.map_err(|error| {
        format!("cannot listen on {address}: {error}; choose another address with {flag}")
    })?)
}

/// Where clients are told to find a listener. `for_peers` is where other nodes are told to find this one.
pub fn advertised(
    spec: &ListenerSpec,
    listener: &TcpListener,
    for_peers: Option<&HostPort>,
) -> io::Result<Endpoint> {
    let bound = listener.local_addr()?;
    let (host, port) = match &spec.advertise {
        Some(given) => (given.host.clone(), given.port),
        None if bound.ip().is_unspecified() => {
            let host = match (host::name(), for_peers) {
                (name, Some(address)) if is_localhost(&name) => address.host.clone(),
                (name, _) => name,
            };
            tracing::info!(listen = %bound, host, "advertising this host's name; --advertise chooses another");
            (host, 0)
        }
        None => (
            spec.bind
                .rsplit_once(':')
                .map_or("", |(host, _)| host)
                .trim_matches(['[', ']'])
                .to_owned(),
            0,
        ),
    };
    Ok(Endpoint {
        host,
        port: if port == 0 { bound.port() } else { port },
    })
}
