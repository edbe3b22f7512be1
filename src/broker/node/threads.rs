//! Starting the controller's thread and the shards'.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use futures::future::join_all;
use futures::lock::Mutex;
use ringlane_metadata::Image;
use ringlane_runtime::{Disk, Inbox, ReplyTo, Sender, inbox};
use ringlane_schema::cluster::RecoveredLogT;
use ringlane_storage::{Manifest, OpenError, SpaceClaims, StoreLocation, retry_transient};

use super::lifecycle::NodeContext;
use super::platform::launch;
use super::{Failure, identity};
use crate::controller::{Controller, Event, RaftLog, StopReason, Update};
use crate::peer::Peers;
use crate::replication::{give_up_store, log_end};
use crate::server;
use crate::server::{NewConnection, SharedState};
use crate::shard::{Message, NodeShared, Shard, Store};

/// Returns the image that the node's copy of the log gives, which may be behind the cluster's.
pub(super) async fn start_controller(
    context: &Arc<NodeContext>,
    peers: &Arc<Peers>,
    manifest: Arc<Mutex<Manifest>>,
    events: Inbox<Event>,
    end: Sender<StopReason>,
) -> Result<Arc<Image>, Failure> {
    let (own, peers) = (context.clone(), peers.clone());
    let main = async move |started: ReplyTo<_>| match open_controller(&own, &peers).await {
        Ok((controller, disk)) => {
            let adopted = RefCell::new(None);
            // A new cluster version or secret is made durable here, before any other thread acts on the
            // image.
            let prepare = async |image: &Image| {
                if image.version() > peers.own.version() {
                    identity::raise_format(
                        &*disk,
                        &own.config.directory,
                        &manifest,
                        image.version(),
                    )
                    .await;
                    peers.own.raise_version(image.version());
                }
                if let (Some(port), Some(secret)) = (&own.config.cluster_port, &image.secret)
                    && adopted.replace(Some(secret.clone())).as_ref() != Some(secret)
                {
                    retry_transient(async || port.adopt(secret)).await;
                }
            };
            prepare(&controller.image()).await;
            let (status, shards) = (own.controller.status(), own.shards.clone());
            status.start_publishing(controller.image(), move |update| {
                (shards.iter()).for_each(|shard| shard.send(Message::Image(update.clone())))
            });
            started.send(Ok(controller.image()));
            let publish = async |update: Update| {
                prepare(&update.image).await;
                let live = update.image.live_brokers();
                peers.set_live(live.map(|broker| (broker.id, broker.epoch)).collect());
                status.publish(update)
            };
            end.send(controller.run(events, publish).await);
        }
        Err(failure) => started.send(Err(failure)),
    };
    launch(&*context.platform, "controller".into(), None, main).await
}

async fn open_controller(
    context: &NodeContext,
    peers: &Arc<Peers>,
) -> Result<(Controller, Rc<dyn Disk>), Failure> {
    let disk = context.disks.controller.watch(context.platform.disk()?);
    let (config, own) = (&context.config, peers.own.node_id);
    let open = || {
        Controller::open(
            disk.clone(),
            &config.directory,
            Image::empty(own, config.overrides.clone()),
            peers.clone(),
            &context.controller,
        )
    };
    let mut controller = match open().await {
        Err(damage @ OpenError::Damaged { .. })
            if config.voters.keys().any(|&voter| voter != own) =>
        {
            tracing::error!(%damage, "setting the metadata log aside, to copy it from the other voters");
            RaftLog::set_aside(&*disk, &config.directory).await?;
            RaftLog::format(disk.clone(), &config.directory).await?;
            open().await?
        }
        opened => opened.map_err(identity::advise_repair)?,
    };
    if config.is_on_copy() {
        controller.suspect_copy();
    }
    Ok((controller, disk))
}

type StartSignal = (
    Arc<NodeShared>,
    Arc<Image>,
    SharedState,
    ReplyTo<Result<Sender<NewConnection>, Failure>>,
);

/// A shard that has opened its store, and waits for the node to register.
pub(super) struct Recovered {
    pub is_in_doubt: bool,
    pub logs: Vec<RecoveredLogT>,
    go: Sender<StartSignal>,
}

impl Recovered {
    /// Returns the sender through which the shard takes new connections.
    pub async fn start(
        self,
        node: Arc<NodeShared>,
        image: Arc<Image>,
        shared: SharedState,
    ) -> Result<Sender<NewConnection>, Failure> {
        self.go
            .ask(|reply| (node, image, shared, reply))
            .await
            .ok_or("a thread ended while it was starting")?
    }
}

pub(super) async fn recover_shards(
    context: &Arc<NodeContext>,
    manifest: &Manifest,
    inboxes: Vec<Inbox<Message>>,
) -> Result<Vec<Recovered>, Failure> {
    let claims = SpaceClaims::default();
    let launch_shard = |(index, messages): (usize, _)| {
        let thread = ShardThread {
            context: context.clone(),
            index,
            place: context.config.directory.store(manifest, index as u32),
            claims: claims.clone(),
        };
        let cpu = context.config.resources.cpus[index];
        launch(
            &*context.platform,
            format!("shard-{index}"),
            cpu,
            async move |started| thread.run(messages, started).await,
        )
    };
    join_all(inboxes.into_iter().enumerate().map(launch_shard))
        .await
        .into_iter()
        .collect()
}

struct ShardThread {
    context: Arc<NodeContext>,
    index: usize,
    place: StoreLocation,
    claims: SpaceClaims,
}

impl ShardThread {
    async fn run(self, messages: Inbox<Message>, started: ReplyTo<Result<Recovered, Failure>>) {
        let opened = async {
            let disk = self.context.disks.shards[self.index].watch(self.context.platform.disk()?);
            Ok((self.open_store(&disk).await?, disk))
        };
        let (store, disk) = match opened.await {
            Ok(opened) => opened,
            Err(failure) => return started.send(Err(failure)),
        };
        let (go, orders) = inbox();
        let logs = store.iter().flat_map(|store| store.logs());
        started.send(Ok(Recovered {
            is_in_doubt: store.as_ref().is_some_and(|store| store.is_in_doubt()),
            logs: logs
                .map(|log| RecoveredLogT {
                    partition: log.key().into(),
                    end: log_end(&log).into(),
                })
                .collect(),
            go,
        }));
        let Some((node, image, shared, reply)) = orders.next().await else {
            return;
        };
        let ready = match store {
            Some(store) => Ok((Some(store), image)),
            None => self.replace_store(&disk, &node, image).await,
        };
        match ready {
            Ok((store, image)) => {
                // The registration has told the controller of the doubt, so the journal may be sealed again.
                store.iter().for_each(|store| store.clear_doubt());
                let (shard, (connection_sender, arrivals)) = (
                    Shard::start(self.index, node, messages, store, image),
                    inbox(),
                );
                reply.send(Ok(connection_sender));
                server::serve(shard, shared, arrivals).await;
            }
            Err(failure) => reply.send(Err(failure)),
        }
    }

    /// `None` if the shard's journal or checkpoint is damaged.
    async fn open_store(&self, disk: &Rc<dyn Disk>) -> Result<Option<Rc<Store>>, Failure> {
        match Store::open(
            disk.clone(),
            &self.place,
            self.context.config.resources.store,
            self.claims.clone(),
        )
        .await
        {
            Err(damage @ OpenError::Damaged { .. }) => {
                tracing::error!(shard = self.index, %damage, "the shard's partitions are offline, and its files are left untouched unless other nodes hold them all");
                Ok(None)
            }
            opened => Ok(Some(opened?)),
        }
    }

    async fn replace_store(
        &self,
        disk: &Rc<dyn Disk>,
        node: &NodeShared,
        image: Arc<Image>,
    ) -> Result<(Option<Rc<Store>>, Arc<Image>), Failure> {
        let (image, is_replaceable) = give_up_store(node, self.index, image).await;
        if !is_replaceable {
            return Ok((None, image));
        }
        Store::reset(disk, &self.place, self.context.config.resources.store).await?;
        Ok((self.open_store(disk).await?, image))
    }
}
