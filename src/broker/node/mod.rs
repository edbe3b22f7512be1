//! One broker process: claims its ports and its directory, and lives until it is told to stop.
//!
//! The controller and each shard have a thread. One more accepts connections, and another answers HTTP.

mod carriers;
mod check;
mod claims;
mod cluster_address;
mod cluster_port;
mod disk_usage;
mod health;
mod identity;
mod lifecycle;
mod membership;
mod object_store;
mod origin;
mod peer_port;
mod platform;
mod protection;
mod resources;
mod restore;
#[cfg(test)]
mod simulation;
mod threads;

use std::net::TcpListener;
use std::sync::Arc;

use bytesize::ByteSize;
pub use check::check;
pub use claims::take_lock;
use cluster_port::ClusterPort;
use futures::future::LocalBoxFuture;
use lifecycle::{Lifecycle, NodeConfig};
use origin::Origin;
use platform::Machine;
use protection::Protection;
use resources::Resources;
use ringlane_common::config::Startup;
use ringlane_protocol::NodeId;
use ringlane_remote::S3Options;
use ringlane_runtime::{Inbox, Listener, inbox, race, spawn};

use crate::admin::{self, AdminOptions, Phase};
use crate::http::{Access, Port};
use crate::remote::{ObjectStores, RemoteLimits};
use crate::server::{Acceptor, LogLimit};
use crate::{peer, registry};

/// One thread can sign and send about as much as this many shards take in.
const SHARDS_PER_STORE_THREAD: usize = 2;

pub type Failure = Box<dyn std::error::Error + Send + Sync>;

/// Serves until `stop` has a message. It runs on an executor thread, which it keeps for its listeners.
pub fn run(startup: Startup, stop: Inbox<()>) -> LocalBoxFuture<'static, Result<(), Failure>> {
    // An `async fn` is compiled in the crate that awaits it. Boxing keeps the node's code out of the binary's crate.
    Box::pin(serve(startup, stop))
}

fn open_object_stores(startup: &Startup, resources: &Resources) -> Result<ObjectStores, String> {
    let options = S3Options::from_settings(&startup.settings());
    let (own_options, threads) = (
        options.clone(),
        resources.cpus.len().div_ceil(SHARDS_PER_STORE_THREAD),
    );
    let open = Box::new(move |url: &_| ringlane_remote::open(url, &own_options, threads));
    ObjectStores::new(
        startup.object_store.as_ref(),
        options,
        RemoteLimits::new(resources.memory),
        open,
    )
}

async fn serve(startup: Startup, stop: Inbox<()>) -> Result<(), Failure> {
    let resources = Resources::plan(&startup)?;
    let settings = startup.settings();

    let mut protection = Protection::load(&startup, &settings)?;
    let object_stores = Arc::new(open_object_stores(&startup, &resources)?);
    let (directory, lock) = claims::lock_directory(&startup.data_dir).await?;
    if let Some(keeper) = protection.key_keeper.take() {
        keeper.start(&directory.0)?;
    }
    if directory.unfenced().try_exists()? {
        return Err(
            "`ringlane repair` was cut short while it ended transactions: run it again".into(),
        );
    }
    let mut listeners: Vec<TcpListener> = Vec::new();
    for spec in &startup.listeners {
        listeners.push(claims::bind(&spec.bind, "--listen").await?);
    }
    let admin_listener = claims::bind(&startup.admin_listen, "--admin-listen").await?;
    let registry_listener = match &startup.registry_listen {
        Some(address) => Some(claims::bind(address, "--registry-listen").await?),
        None => None,
    };
    let bound = async { Some(cluster_address::bind(&startup, &listeners).await) };
    let Some(peer_listener) = race(bound, async { stop.next().await.and(None) })
        .await
        .transpose()?
    else {
        tracing::info!("stopped");
        return Ok(());
    };
    let peer_address = (peer_listener.as_ref())
        .map(|bound| cluster_address::advertised(&startup, bound))
        .transpose()?;
    protection::warn_of_open_ports(&startup, &settings, &listeners, &admin_listener);
    let cluster_port = peer_listener
        .as_ref()
        .map(|bound| {
            ClusterPort::open(
                &startup,
                &listeners,
                bound,
                protection.peers.clone(),
                directory.clone(),
            )
        })
        .transpose()?;
    let endpoints = startup
        .listeners
        .iter()
        .zip(&listeners)
        .map(|(spec, bound)| claims::advertised(spec, bound, peer_address.as_ref()))
        .collect::<Result<_, _>>()?;
    let kafka_listeners = protection::kafka_listeners(&startup, &listeners)?;
    let config = NodeConfig {
        node_id: startup.node_id.map(NodeId),
        peer_address: peer_address.map_or_else(String::new, |address| address.to_string()),
        origin: (cluster_port.as_ref())
            .map(|_| Origin::read(&directory))
            .transpose()?,
        cluster_port,
        voters: startup
            .voters
            .iter()
            .map(|(&node, address)| (NodeId(node), address.to_string()))
            .collect(),
        overrides: startup.overrides,
        first_user: protection.first_user,
        object_stores: object_stores.clone(),
        restore: startup.restore,
        directory: directory.clone(),
        listeners: startup.listeners,
        endpoints,
        resources: resources.clone(),
    };
    let (lifecycle, callers) = Lifecycle::new(
        config,
        Arc::new(Machine {
            data_dir: directory.0.clone(),
            lock,
            guard: protection.peers.clone(),
        }),
    );

    let admin_address = admin_listener.local_addr()?;
    let access = |port, address, security| Access {
        port,
        address,
        security,
        kafka_listeners: kafka_listeners.clone(),
        audit: lifecycle.audit(),
        controller: lifecycle.controller(),
        refusals: LogLimit::default(),
    };
    let registry_port =
        (registry_listener.zip(startup.registry_listen)).map(|(listener, address)| {
            (
                access(Port::Registry, address, protection.registry),
                listener,
            )
        });
    registry_port
        .iter()
        .for_each(|(access, listener)| protection::warn_of_open_registry(access, listener));
    let started_node = registry::start(registry_port).await?;
    let admin_options = AdminOptions {
        access: access(Port::Admin, startup.admin_listen, protection.admin),
        node_id: startup
            .node_id
            .map(NodeId)
            .unwrap_or(identity::LONE_NODE_ID),
        metrics_need_login: settings.admin_metrics_login_enable,
        tls: protection.tls,
        cluster_port: protection.peers.clone(),
        inflation: lifecycle.accounts().inflation_pool(),
        object_store: object_stores.stats.clone(),
        registry: lifecycle.registry(),
        parsed_record_bytes: resources.memory.parsed_record(),
    };
    let phase = admin::start(
        admin_listener,
        admin_options,
        lifecycle.shards(),
        lifecycle.controller(),
    )
    .await?;
    if let Some(listener) = peer_listener {
        spawn(peer::accept_forever(
            Listener::new(listener)?,
            protection.peers,
            move |socket| callers.send(socket),
        ));
    }
    let addresses: Vec<_> = listeners
        .iter()
        .map(|listener| Ok(listener.local_addr()?.to_string()))
        .collect::<Result<_, Failure>>()?;
    let listeners: Vec<_> = listeners
        .into_iter()
        .map(Listener::new)
        .collect::<Result<_, _>>()?;

    let (stopping, stopped) = inbox();
    let readiness = phase.clone();
    spawn(async move {
        stop.next().await;
        readiness.advance_to(Phase::Stopping);
        stopping.send(());
    });
    lifecycle
        .run(stopped, |node, image, connection_senders| {
            started_node.send(node.clone());
            let acceptor = Acceptor::new(connection_senders, resources.connections);
            for (place, (listener, listener_security)) in
                listeners.into_iter().zip(protection.listeners).enumerate()
            {
                spawn(
                    acceptor
                        .clone()
                        .accept_forever(place, listener, listener_security),
                );
            }
            phase.advance_to(Phase::Serving);
            tracing::info!(
                listen = %addresses.join(","),
                admin = %admin_address,
                node = %image.node_id,
                cluster = %image.cluster_id,
                cluster_version = %image.version(),
                shards = resources.cpus.len(),
                memory = %ByteSize(resources.memory.total as u64),
                data = ?directory.0,
                "ready"
            );
        })
        .await
}
