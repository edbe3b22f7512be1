//! The threads that move shared connections. Each starts when it is first needed, so a small cluster has none.

use std::rc::Rc;
use std::sync::Arc;

use ringlane_runtime::{Inbox, Sender, inbox, spawn};

use super::Failure;
use super::lifecycle::NodeContext;
use super::peer_port::PeerPort;
use crate::peer::{CarrierJob, carrier_threads};

/// Runs on the listener's thread, since a thread that a shard started would be pinned to that shard's CPU.
pub(super) async fn assign_forever(
    jobs: Inbox<CarrierJob>,
    context: Arc<NodeContext>,
    port: PeerPort,
) {
    let most = carrier_threads(context.shards.len());
    let mut carriers = Vec::new();
    for turn in 0.. {
        let Some(job) = jobs.next().await else { return };
        if carriers.len() < most {
            match start(&context, carriers.len(), port.clone()) {
                Ok(carrier) => carriers.push(carrier),
                Err(error) => {
                    tracing::error!(%error, "cannot start a thread for connections to other nodes")
                }
            }
        }
        match carriers.len() {
            0 => carry(job, Rc::new(port.clone())),
            count => carriers[turn % count].send(job),
        }
    }
}

fn start(
    context: &NodeContext,
    index: usize,
    port: PeerPort,
) -> Result<Sender<CarrierJob>, Failure> {
    let (carrier, jobs) = inbox();
    let main = async move || {
        let port = Rc::new(port);
        while let Some(job) = jobs.next().await {
            carry(job, port.clone());
        }
    };
    let name = format!("carrier-{index}");
    (context.platform).start_thread(name, None, Box::new(|| Box::pin(main())))?;
    Ok(carrier)
}

fn carry(job: CarrierJob, port: Rc<PeerPort>) {
    spawn(async move {
        // Streams take no place among the ungreeted connections: their node has been admitted already.
        let admit = |stream| {
            let port = port.clone();
            spawn(async move {
                match port.peers.admit(stream).await {
                    Ok(caller) => port.hand_to_shard(caller),
                    Err(error) => tracing::debug!(%error, "refused a stream"),
                }
            })
        };
        job.run(&port.peers, admit).await
    });
}
