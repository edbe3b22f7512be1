//! One broker process: starts its threads in order, and stops them.
//!
//! The controller and each shard have a thread. One more accepts connections and answers HTTP.

mod claims;
mod identity;
mod resources;

use std::fs::File;
use std::net::TcpListener;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytesize::ByteSize;
use futures::future::join_all;

use crate::admin::Admin;
use crate::cluster::{Broker, Controller, ControllerLink, Endpoint, Image};
use crate::config::Startup;
use crate::partition::Producers;
use crate::runtime::{
    DirectDisk, Disk, Inbox, Listener, Postbox, ReplyTo, inbox, reply_channel, sleep, spawn,
    start_thread, timeout,
};
use crate::server::{self, Commons, Doorway, Incoming};
use crate::shard::{Message, Node, Shard, Store};
use crate::storage::{DataDir, Manifest, OpenError, SpaceClaims};
use resources::Resources;

pub type Failure = Box<dyn std::error::Error + Send + Sync>;

/// Everything acknowledged is durable already, so a shard that cannot finish is not waited for.
const STOP_PATIENCE: Duration = Duration::from_secs(3);
/// For the acknowledgements of the last flush to reach their sockets.
const LAST_WORDS: Duration = Duration::from_millis(30);

/// What every thread starts from.
struct Ground {
    startup: Startup,
    resources: Resources,
    directory: DataDir,
    lock: File,
}

impl Ground {
    fn disk(&self) -> std::io::Result<Rc<dyn Disk>> {
        Ok(Rc::new(DirectDisk::new(&self.directory.0, &self.lock)?))
    }
}

/// Serves until `stop` has a message. It runs on an executor thread, which it keeps for its listeners.
pub async fn run(startup: Startup, stop: Inbox<()>) -> Result<(), Failure> {
    let resources = Resources::plan(&startup)?;
    let (directory, lock) = claims::lock_directory(&startup.data_dir)?;
    let listeners: Vec<TcpListener> = startup
        .listeners
        .iter()
        .map(|spec| claims::bind(&spec.bind, "--listen"))
        .collect::<Result<_, _>>()?;
    let admin_listener = claims::bind(&startup.admin_listen, "--admin-listen")?;
    let endpoints = startup
        .listeners
        .iter()
        .zip(&listeners)
        .map(|(spec, bound)| claims::advertised(spec, bound))
        .collect::<Result<_, _>>()?;
    let ground = Arc::new(Ground {
        startup,
        resources,
        directory,
        lock,
    });

    let (shards, inboxes): (Vec<Postbox<Message>>, Vec<_>) =
        ground.resources.cpus.iter().map(|_| inbox()).unzip();
    let admin = Admin::new(shards.clone());
    let admin_address = admin_listener.local_addr()?;
    spawn(admin.clone().serve(Listener::new(admin_listener)?));

    let starting = std::pin::pin!(start(&ground, endpoints, &shards, inboxes));
    let futures::future::Either::Left((started, _)) =
        futures::future::select(starting, std::pin::pin!(stop.next())).await
    else {
        // Recovery can be cut short at any moment.
        return Ok(());
    };
    let (manifest, arrivals) = started?;
    let doorway = Doorway::new(arrivals, ground.resources.connections);
    let mut addresses = Vec::new();
    for (place, listener) in listeners.into_iter().enumerate() {
        addresses.push(listener.local_addr()?.to_string());
        spawn(
            doorway
                .clone()
                .accept_forever(place, Listener::new(listener)?),
        );
    }
    admin.is_ready.set(true);
    tracing::info!(
        listen = %addresses.join(","),
        admin = %admin_address,
        node = manifest.node_id,
        cluster = %manifest.cluster_id,
        shards = shards.len(),
        memory = %ByteSize(ground.resources.memory.total as u64),
        data = ?ground.directory.0,
        "ready"
    );

    stop.next().await;
    admin.is_ready.set(false);
    timeout(
        STOP_PATIENCE,
        join_all(shards.iter().map(|shard| shard.ask(Message::Stop))),
    )
    .await;
    sleep(LAST_WORDS).await;
    tracing::info!("stopped");
    Ok(())
}

/// Returns where each shard takes its connections.
async fn start(
    ground: &Arc<Ground>,
    endpoints: Vec<Endpoint>,
    shards: &[Postbox<Message>],
    inboxes: Vec<Inbox<Message>>,
) -> Result<(Manifest, Vec<Postbox<Incoming>>), Failure> {
    let (controller, pleas) = ControllerLink::new();
    let (own, subscribers) = (ground.clone(), shards.to_vec());
    let (manifest, image) =
        launch(
            "controller".into(),
            None,
            async move |started| match open_controller(&own, endpoints).await {
                Ok((manifest, controller)) => {
                    started.send(Ok((manifest, controller.image())));
                    controller
                        .run(pleas, |update| {
                            subscribers
                                .iter()
                                .for_each(|shard| shard.send(Message::Image(update.clone())))
                        })
                        .await;
                }
                Err(failure) => started.send(Err(failure)),
            },
        )
        .await?;

    let memory = ground.resources.memory;
    let node = Arc::new(Node {
        cluster_id: manifest.cluster_id.clone(),
        data_dir: ground.directory.0.clone(),
        memory,
        shards: shards.to_vec(),
        controller,
    });
    let commons = Commons::new(
        memory,
        image.settings.max_incremental_fetch_session_cache_slots as usize,
    );
    let claims = SpaceClaims::default();
    let launch_shard = |(index, messages): (usize, Inbox<Message>)| {
        let (ground, manifest, claims) = (ground.clone(), manifest.clone(), claims.clone());
        let (node, image, commons) = (node.clone(), image.clone(), commons.clone());
        launch(
            format!("shard-{index}"),
            ground.resources.cpus[index],
            async move |started| match open_store(&ground, &manifest, index, claims).await {
                Ok(store) => {
                    let (shard, (door, arrivals)) =
                        (Shard::start(index, node, messages, store, image), inbox());
                    started.send(Ok(door));
                    server::serve(shard, commons, arrivals).await;
                }
                Err(failure) => started.send(Err(failure)),
            },
        )
    };
    let doors = join_all(inboxes.into_iter().enumerate().map(launch_shard)).await;
    Ok((
        manifest.clone(),
        doors.into_iter().collect::<Result<_, _>>()?,
    ))
}

/// Runs `main` on a thread of its own, and waits for it to say that it has started.
async fn launch<T: Send + 'static>(
    name: String,
    cpu: Option<usize>,
    main: impl AsyncFnOnce(ReplyTo<Result<T, Failure>>) + Send + 'static,
) -> Result<T, Failure> {
    let (started, outcome) = reply_channel();
    start_thread(name, cpu, move || async move {
        main(started).await;
        // Other threads may still hold replies and buffers that belong to this one.
        std::future::pending::<()>().await;
    })?;
    outcome
        .await
        .ok_or("a thread ended while it was starting")?
}

async fn open_controller(
    ground: &Ground,
    endpoints: Vec<Endpoint>,
) -> Result<(Manifest, Controller), Failure> {
    let Ground {
        startup,
        resources,
        directory,
        ..
    } = ground;
    let disk = ground.disk()?;
    let manifest = identity::establish(&*disk, directory, startup.node_id).await?;
    let empty = Image::empty(manifest.node_id, startup.overrides.clone());
    let own = Broker {
        id: manifest.node_id,
        epoch: 0,
        directory: manifest.directory_id.into(),
        endpoints,
        rack: empty.settings.broker_rack.clone(),
        max_replicas: resources.memory.replicas().try_into().unwrap_or(u32::MAX),
    };
    let controller = Controller::open(disk.clone(), &directory.controller(), empty, own).await?;
    let manifest = directory
        .arrange_shards::<Producers>(
            &disk,
            manifest,
            resources.cpus.len() as u32,
            resources.store,
        )
        .await?;
    Ok((manifest, controller))
}

/// `None` if it is damaged.
async fn open_store(
    ground: &Ground,
    manifest: &Manifest,
    shard: usize,
    claims: SpaceClaims,
) -> Result<Option<Rc<Store>>, Failure> {
    match Store::open(
        ground.disk()?,
        &ground.directory.store(manifest, shard as u32),
        ground.resources.store,
        claims,
    )
    .await
    {
        Err(damage @ OpenError::Damaged { .. }) => {
            tracing::error!(shard, %damage, "the shard's partitions are offline, and its files are left untouched");
            Ok(None)
        }
        opened => Ok(Some(opened?)),
    }
}
