//! Starting the controller's thread and the shards'.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use futures::future::join_all;
use futures::lock::Mutex;

use super::life::Ground;
use super::platform::launch;
use super::{Failure, identity};
use crate::controller::{Controller, Ending, Event, RaftLog, Update};
use crate::peer::Peers;
use crate::server;
use crate::server::{Commons, Incoming};
use crate::shard::{Message, Node, Shard, Store, give_up_store, log_end};
use ringlane_metadata::Image;
use ringlane_runtime::{Disk, Inbox, Postbox, ReplyTo, inbox};
use ringlane_schema::cluster::RecoveredLogT;
use ringlane_storage::{Manifest, OpenError, SpaceClaims, StorePlace, persist};

/// Returns the image that the node's copy of the log gives, which may be behind the cluster's.
pub(super) async fn start_controller(
    ground: &Arc<Ground>,
    peers: &Arc<Peers>,
    manifest: Arc<Mutex<Manifest>>,
    events: Inbox<Event>,
    end: Postbox<Ending>,
) -> Result<Arc<Image>, Failure> {
    let (own, peers) = (ground.clone(), peers.clone());
    let main = async move |started: ReplyTo<_>| match open_controller(&own, &peers).await {
        Ok((controller, disk)) => {
            let adopted = RefCell::new(None);
            // What an image asks of this node is durable before any other thread acts on the image.
            let prepare = async |image: &Image| {
                if image.version() > peers.own.version() {
                    identity::raise_format(&*disk, &own.plan.directory, &manifest, image.version())
                        .await;
                    peers.own.raise_version(image.version());
                }
                if let (Some(port), Some(secret)) = (&own.plan.cluster_port, &image.secret)
                    && adopted.replace(Some(secret.clone())).as_ref() != Some(secret)
                {
                    persist(async || port.adopt(secret)).await;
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
    launch(&*ground.platform, "controller".into(), None, main).await
}

async fn open_controller(
    ground: &Ground,
    peers: &Arc<Peers>,
) -> Result<(Controller, Rc<dyn Disk>), Failure> {
    let disk = ground.disks.controller.watch(ground.platform.disk()?);
    let (plan, own) = (&ground.plan, peers.own.node_id);
    let open = || {
        Controller::open(
            disk.clone(),
            &plan.directory,
            Image::empty(own, plan.overrides.clone()),
            peers.clone(),
            &ground.controller,
        )
    };
    let mut controller = match open().await {
        Err(damage @ OpenError::Damaged { .. })
            if plan.voters.keys().any(|&voter| voter != own) =>
        {
            tracing::error!(%damage, "setting the metadata log aside, to copy it from the other voters");
            RaftLog::set_aside(&*disk, &plan.directory).await?;
            RaftLog::format(disk.clone(), &plan.directory).await?;
            open().await?
        }
        opened => opened.map_err(identity::advise_repair)?,
    };
    if plan.is_on_copy() {
        controller.suspect_copy();
    }
    Ok((controller, disk))
}

type Go = (
    Arc<Node>,
    Arc<Image>,
    Commons,
    ReplyTo<Result<Postbox<Incoming>, Failure>>,
);

/// A shard that has opened its store, and waits for the node to register.
pub(super) struct Recovered {
    pub is_in_doubt: bool,
    pub logs: Vec<RecoveredLogT>,
    go: Postbox<Go>,
}

impl Recovered {
    /// Returns where it takes its clients.
    pub async fn start(
        self,
        node: Arc<Node>,
        image: Arc<Image>,
        commons: Commons,
    ) -> Result<Postbox<Incoming>, Failure> {
        self.go
            .ask(|reply| (node, image, commons, reply))
            .await
            .ok_or("a thread ended while it was starting")?
    }
}

pub(super) async fn recover_shards(
    ground: &Arc<Ground>,
    manifest: &Manifest,
    inboxes: Vec<Inbox<Message>>,
) -> Result<Vec<Recovered>, Failure> {
    let claims = SpaceClaims::default();
    let launch_shard = |(index, messages): (usize, _)| {
        let thread = ShardThread {
            ground: ground.clone(),
            index,
            place: ground.plan.directory.store(manifest, index as u32),
            claims: claims.clone(),
        };
        let cpu = ground.plan.resources.cpus[index];
        launch(
            &*ground.platform,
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
    ground: Arc<Ground>,
    index: usize,
    place: StorePlace,
    claims: SpaceClaims,
}

impl ShardThread {
    async fn run(self, messages: Inbox<Message>, started: ReplyTo<Result<Recovered, Failure>>) {
        let opened = async {
            let disk = self.ground.disks.shards[self.index].watch(self.ground.platform.disk()?);
            Ok((self.open_store(&disk).await?, disk))
        };
        let (store, disk) = match opened.await {
            Ok(opened) => opened,
            Err(failure) => return started.send(Err(failure)),
        };
        let (go, orders) = inbox();
        let logs = store.iter().flat_map(|store| store.logs());
        started.send(Ok(Recovered {
            is_in_doubt: store.as_ref().is_some_and(|store| !store.was_sealed()),
            logs: logs
                .map(|log| RecoveredLogT {
                    partition: log.key().into(),
                    end: log_end(&log),
                })
                .collect(),
            go,
        }));
        let Some((node, image, commons, reply)) = orders.next().await else {
            return;
        };
        let ready = match store {
            Some(store) => Ok((Some(store), image)),
            None => self.replace_store(&disk, &node, image).await,
        };
        match ready {
            Ok((store, image)) => {
                // The controller has recorded it.
                store.iter().for_each(|store| store.clear_doubt());
                let (shard, (door, arrivals)) = (
                    Shard::start(self.index, node, messages, store, image),
                    inbox(),
                );
                reply.send(Ok(door));
                server::serve(shard, commons, arrivals).await;
            }
            Err(failure) => reply.send(Err(failure)),
        }
    }

    /// `None` if it is damaged.
    async fn open_store(&self, disk: &Rc<dyn Disk>) -> Result<Option<Rc<Store>>, Failure> {
        match Store::open(
            disk.clone(),
            &self.place,
            self.ground.plan.resources.store,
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
        node: &Node,
        image: Arc<Image>,
    ) -> Result<(Option<Rc<Store>>, Arc<Image>), Failure> {
        let (image, is_replaceable) = give_up_store(node, self.index, image).await;
        if !is_replaceable {
            return Ok((None, image));
        }
        Store::reset(disk, &self.place, self.ground.plan.resources.store).await?;
        Ok((self.open_store(disk).await?, image))
    }
}
