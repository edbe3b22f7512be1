//! The threads, the disk and the network that a node runs on: the machine's, or a simulation's.

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use futures::future::LocalBoxFuture;
use ringlane_runtime::{DirectDisk, Disk, ReplyTo, reply_channel, start_thread};

use super::Failure;
use crate::peer::{Guard, Network, Tcp};

pub type ThreadMain = Box<dyn FnOnce() -> LocalBoxFuture<'static, ()> + Send>;

pub trait Platform: Send + Sync {
    fn start_thread(
        &self,
        name: String,
        cpu: Option<usize>,
        main: ThreadMain,
    ) -> Result<(), Failure>;
    /// For the thread that calls it.
    fn disk(&self) -> io::Result<Rc<dyn Disk>>;
    fn network(&self) -> Arc<dyn Network>;
}

pub struct Machine {
    pub data_dir: PathBuf,
    pub lock: File,
    pub guard: Guard,
}

impl Platform for Machine {
    fn start_thread(
        &self,
        name: String,
        cpu: Option<usize>,
        main: ThreadMain,
    ) -> Result<(), Failure> {
        Ok(start_thread(name, cpu, main).map(drop)?)
    }

    fn disk(&self) -> io::Result<Rc<dyn Disk>> {
        Ok(Rc::new(DirectDisk::new(&self.data_dir, &self.lock)?))
    }

    fn network(&self) -> Arc<dyn Network> {
        Arc::new(Tcp::new(self.guard.clone()))
    }
}

/// Runs `main` on a thread of its own, and waits for it to say that it has started.
pub async fn launch<T: Send + 'static>(
    platform: &dyn Platform,
    name: String,
    cpu: Option<usize>,
    main: impl AsyncFnOnce(ReplyTo<Result<T, Failure>>) + Send + 'static,
) -> Result<T, Failure> {
    let (started, outcome) = reply_channel();
    let main: ThreadMain = Box::new(move || {
        Box::pin(async move {
            main(started).await;
            // Other threads may still hold replies and buffers that belong to this one.
            std::future::pending::<()>().await;
        })
    });
    platform.start_thread(name, cpu, main)?;
    outcome
        .await
        .ok_or("a thread ended while it was starting")?
}
