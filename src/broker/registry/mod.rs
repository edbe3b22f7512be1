//! The schema registry of a node: a thread that follows the registry's topic, and answers the REST API, the shards and the
//! console from its copy. Schemas are parsed only here. `ringlane-registry` has the rules.

mod end_lookup;
mod link;
mod mirror;
mod port;
mod replica;
mod rights;
mod service;

use std::error::Error;
use std::net::TcpListener;
use std::rc::Rc;
use std::sync::Arc;

pub use link::{Asker, Found, Purpose, RegistryLink};
pub use mirror::SourceRegistry;
pub use port::MAX_CONNECTIONS;
use ringlane_runtime::{ReplyTo, prepare_listener, reply_channel, spawn, start_service_thread};
pub use service::Service;

use crate::http::{self, Access};
use crate::shard::NodeShared;

/// Starts the thread, which waits to be sent the node once that serves.
pub async fn start(
    port: Option<(Access, TcpListener)>,
) -> Result<ReplyTo<Arc<NodeShared>>, Box<dyn Error + Send + Sync>> {
    port.iter()
        .try_for_each(|(_, listener)| prepare_listener(listener))?;
    let ((started, outcome), (node_sender, node)) = (reply_channel(), reply_channel());
    start_service_thread("registry", async move || {
        let port = match port
            .map(|(access, it)| tokio::net::TcpListener::from_std(it).map(|it| (access, it)))
            .transpose()
        {
            Ok(port) => port,
            Err(error) => return started.send(Err(error)),
        };
        started.send(Ok(()));
        let Some(node) = node.await else { return };
        let service = Service::start(node);
        if let Some((access, listener)) = port {
            spawn(http::serve(
                Rc::new(port::RegistryPort::new(access, service.clone())),
                listener,
            ));
        }
        service.answer_forever().await;
    })?;
    outcome
        .await
        .ok_or("the registry's thread ended while it was starting")??;
    Ok(node_sender)
}
