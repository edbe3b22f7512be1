//! A node from start to stop: recovery, registration, serving and controlled shutdown.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use futures::lock::Mutex;
use ringlane_common::config::{Overrides, RestoreSource};
use ringlane_common::security::User;
use ringlane_metadata::{Broker, ClusterVersion, Endpoint, Image};
use ringlane_protocol::NodeId;
use ringlane_runtime::{Inbox, ReplyTo, Sender, inbox, race, sleep, spawn, timeout};
use ringlane_schema::cluster::VersionRangeT;
use ringlane_storage::{DataDir, ProducerState};

use super::cluster_port::ClusterPort;
use super::object_store::Attachment;
use super::origin::Origin;
use super::platform::{Platform, launch};
use super::resources::Resources;
use super::restore::Restore;
use super::{Failure, disk_usage, health, identity, membership, peer_port, protection, threads};
use crate::audit::{self, AuditQueue};
use crate::backup;
use crate::controller::{ControllerLink, Event, StopReason};
use crate::peer::{Credentials, Peers, Socket};
use crate::registry::RegistryLink;
use crate::remote::ObjectStores;
use crate::server::{NewConnection, SharedState};
use crate::shard::{Accounts, Message, NodeShared};

/// Everything acknowledged is durable already, so a shard that cannot finish is not waited for.
const STOP_TIMEOUT: Duration = Duration::from_secs(3);
/// A pause before exit, so that the acknowledgements of the last flush reach their sockets.
const FINAL_RESPONSE_DELAY: Duration = Duration::from_millis(30);

pub struct NodeConfig {
    pub directory: DataDir,
    pub node_id: Option<NodeId>,
    pub listeners: Vec<ringlane_common::config::ListenerSpec>,
    pub endpoints: Vec<Endpoint>,
    /// Empty if it does not listen for other nodes.
    pub peer_address: String,
    /// `None` too in a simulation, whose network has no secrets.
    pub cluster_port: Option<ClusterPort>,
    /// `None` where `cluster_port` is.
    pub origin: Option<Origin>,
    pub voters: BTreeMap<NodeId, String>,
    pub overrides: Overrides,
    pub first_user: Option<User>,
    pub object_stores: Arc<ObjectStores>,
    pub restore: Option<RestoreSource>,
    pub resources: Resources,
}

impl NodeConfig {
    pub(super) fn is_on_copy(&self) -> bool {
        self.origin.as_ref().is_some_and(|origin| origin.is_copy)
    }
}

/// What every thread starts from.
pub(super) struct NodeContext {
    pub config: NodeConfig,
    pub platform: Arc<dyn Platform>,
    pub shards: Vec<Sender<Message>>,
    pub controller: ControllerLink,
    pub disks: Arc<health::Disks>,
    pub accounts: Arc<Accounts>,
    pub audit: Arc<AuditQueue>,
    pub registry: RegistryLink,
}

pub struct Lifecycle {
    context: Arc<NodeContext>,
    inboxes: Vec<Inbox<Message>>,
    events: Inbox<Event>,
    callers: Inbox<Box<dyn Socket>>,
}

impl Lifecycle {
    /// Also returns where other nodes' connections are to be handed in.
    pub fn new(config: NodeConfig, platform: Arc<dyn Platform>) -> (Self, Sender<Box<dyn Socket>>) {
        let (shards, inboxes) = config.resources.cpus.iter().map(|_| inbox()).unzip();
        let ((controller, events), (port, callers)) = (ControllerLink::new(), inbox());
        (
            Self {
                context: Arc::new(NodeContext {
                    disks: Arc::new(health::Disks::new(config.resources.cpus.len())),
                    accounts: Arc::new(Accounts::new(
                        config.resources.memory,
                        config.resources.store.cache_bytes,
                        config.resources.watches_resident_memory,
                    )),
                    audit: Arc::new(AuditQueue::new(controller.clone())),
                    registry: RegistryLink::default(),
                    config,
                    platform,
                    shards,
                    controller,
                }),
                inboxes,
                events,
                callers,
            },
            port,
        )
    }

    pub fn shards(&self) -> Vec<Sender<Message>> {
        self.context.shards.clone()
    }

    pub fn accounts(&self) -> &Accounts {
        &self.context.accounts
    }

    pub fn audit(&self) -> Arc<AuditQueue> {
        self.context.audit.clone()
    }

    pub fn registry(&self) -> RegistryLink {
        self.context.registry.clone()
    }

    pub fn controller(&self) -> ControllerLink {
        self.context.controller.clone()
    }

    /// `on_ready` is called with the sender through which each shard takes new connections.
    pub async fn run(
        self,
        stop: Inbox<()>,
        on_ready: impl FnOnce(&Arc<NodeShared>, &Image, Vec<Sender<NewConnection>>),
    ) -> Result<(), Failure> {
        let (end, stop_reasons) = inbox();
        let interrupted = async || {
            let stopped = async {
                stop.next().await;
                None
            };
            race(stopped, stop_reasons.next()).await
        };
        // A signal may stop the node at any moment of its recovery. `end` is cloned so that a failed start,
        // which drops its copy, does not look like a stop.
        let started = race(
            async { Ok(self.start(end.clone(), on_ready).await) },
            async { Err(interrupted().await) },
        );
        let reason = match started.await {
            Ok(node) => {
                let (node, reason) = (node?, interrupted().await);
                if reason.is_none() {
                    audit::Writer::flush(&node).await;
                    membership::controlled_shutdown(&node).await;
                }
                timeout(
                    STOP_TIMEOUT,
                    join_all(node.shards.iter().map(|shard| shard.ask(Message::Stop))),
                )
                .await;
                sleep(FINAL_RESPONSE_DELAY).await;
                reason
            }
            Err(reason) => reason,
        };
        match reason {
            Some(StopReason::Refused(reason)) => return Err(reason.into()),
            Some(StopReason::Retired) => {
                tracing::info!("stopped, since this node has been retired from the cluster")
            }
            None => tracing::info!("stopped"),
        }
        Ok(())
    }

    async fn start(
        self,
        end: Sender<StopReason>,
        on_ready: impl FnOnce(&Arc<NodeShared>, &Image, Vec<Sender<NewConnection>>),
    ) -> Result<Arc<NodeShared>, Failure> {
        let Self {
            context,
            inboxes,
            events,
            callers,
        } = self;
        let NodeContext {
            config,
            platform,
            shards,
            controller,
            disks,
            accounts,
            audit,
            registry,
        } = &*context;
        let (disk, memory) = (platform.disk()?, config.resources.memory);
        let manifest = identity::establish(&disk, &config.directory, config.node_id).await?;
        let own = Credentials::new(manifest.node_id, &manifest.cluster_id, manifest.format());
        let peers = Arc::new(Peers::new(own, config.voters.clone(), platform.network()));

        // The manifest is shared, because the controller's thread rewrites it when the cluster version rises.
        let stored = Arc::new(Mutex::new(manifest));

        let image =
            threads::start_controller(&context, &peers, stored.clone(), events, end).await?;
        if config.peer_address.is_empty() && image.brokers.len() > 1 {
            return Err(format!(
                "{} belongs to a cluster of {} nodes: give --cluster-listen and --voters",
                config.directory.0.display(),
                image.brokers.len()
            )
            .into());
        }
        peer_port::start(callers, &peers, &context);
        let manifest = {
            let mut stored = stored.lock().await;
            *stored = config
                .directory
                .arrange_shards::<ProducerState>(
                    &disk,
                    stored.clone(),
                    shards.len() as u32,
                    config.resources.store,
                )
                .await?;
            stored.clone()
        };
        let recovered = threads::recover_shards(&context, &manifest, inboxes).await?;

        let broker = Broker {
            id: manifest.node_id,
            directory: manifest.directory_id,
            endpoints: config.endpoints.clone(),
            rack: image.settings.broker_rack.clone(),
            max_replicas: memory.replicas().try_into().unwrap_or(u32::MAX),
            peer_address: config.peer_address.clone(),
            shards: shards.len() as u32,
            is_voter: config.voters.is_empty() || config.voters.contains_key(&manifest.node_id),
            versions: Some(VersionRangeT::OWN),
            ..Broker::default()
        };
        // A copied directory may lack records that were acknowledged after the copy was made, so its replicas
        // must not lead before they have been compared with others. Test:
        // `a_restored_replica_that_still_counts_as_in_sync_does_not_lead`.
        let is_in_doubt = config.is_on_copy() || recovered.iter().any(|shard| shard.is_in_doubt);
        let logs = recovered.iter().flat_map(|shard| shard.logs.clone());
        let port_security = config
            .cluster_port
            .as_ref()
            .map(|port| port.port_security.clone());
        let (session, image) = membership::register(
            controller,
            broker,
            logs.collect(),
            is_in_doubt,
            port_security,
            &image,
        )
        .await?;
        config.origin.iter().for_each(Origin::record);
        if manifest.cluster_id.is_empty() {
            let mut stored = stored.lock().await;
            stored.cluster_id = image.cluster_id.to_string();
            config.directory.write_manifest(&*disk, &stored).await?;
        }

        // A restore that cannot begin must not leave the new store claimed.
        let object_stores = config.object_stores.clone();
        let restore = Restore::prepare(&object_stores, config.restore.as_ref(), &image).await?;
        let attachment = Attachment {
            stores: object_stores.clone(),
            controller: controller.clone(),
            session,
        };
        attachment.establish(&image).await?;

        let node = Arc::new(NodeShared {
            session,
            data_dir: config.directory.0.clone(),
            memory,
            accounts: accounts.clone(),
            shards: shards.clone(),
            controller: controller.clone(),
            audit: audit.clone(),
            registry: registry.clone(),
            peers,
            object_stores: object_stores.clone(),
            leader_throttle: Default::default(),
            follower_throttle: Default::default(),
            mirror_throttles: Default::default(),
        });
        let shared = SharedState::new(
            memory,
            image.settings.max_incremental_fetch_session_cache_slots as usize,
            &config.listeners,
        );
        let connection_senders = join_all(
            recovered
                .into_iter()
                .map(|shard| shard.start(node.clone(), image.clone(), shared.clone())),
        )
        .await;
        let connection_senders = connection_senders.into_iter().collect::<Result<_, _>>()?;
        spawn(node.accounts.node.clone().supervise_forever());
        health::start(&node, disks.clone());
        spawn(disk_usage::report_forever(node.clone()));
        if let Some(interval) = image.settings.scrub_interval() {
            spawn(identity::rewrite_forever(
                disk.clone(),
                config.directory.clone(),
                stored,
                interval,
            ));
        }
        if let Some(restore) = restore {
            restore.run(&object_stores, controller).await?;
        }
        if object_stores.root.is_some() {
            let own = node.clone();
            let main = async move |started: ReplyTo<_>| {
                started.send(Ok(()));
                backup::run(own).await
            };
            launch(&**platform, "backup".into(), None, main).await?;
        }

        audit::Writer::start(&node, &image);
        if let Some(user) = &config.first_user {
            if image.settings.audit_log_enable {
                // A new cluster's version rises within a heartbeat, and only then can the user be audited.
                timeout(
                    image.session_timeout(),
                    controller.until(|it| it.version() >= ClusterVersion::V2),
                )
                .await;
            }
            protection::add_first_user(controller, user).await;
        }
        on_ready(
            &node,
            &*membership::until_live(controller, session).await,
            connection_senders,
        );
        Ok(node)
    }
}
