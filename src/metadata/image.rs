//! The cluster's metadata at one index of the metadata log: Kafka's `MetadataImage`. A clone shares all that
//! it does not change.

use std::sync::Arc;
use std::time::Duration;

use imbl::{HashMap, OrdMap, Vector};
use ringlane_common::config::{BrokerSettings, GroupSettings, Layers, Overrides, TopicSettings};
use ringlane_common::security::{Acls, Quotas, Users};
use ringlane_protocol::{NodeId, TopicIdPartition};
use ringlane_schema::cluster::{
    BrokerState, ClusterSecretT, ClusterT, ConfigResource, DecoyKeyT, ExclusionT, MetadataRecordT,
    ProducerIdsT, SettingT, SettingsT, TopicT, VersionRangeT, VersionT,
};
use uuid::Uuid;

use super::memory::settings_bytes;
use super::{
    AUDIT_TOPIC, AuditOutbox, Broker, BrokerSession, ClusterVersion, MirrorImage, Partition,
    RemoteImage,
};

pub const REGISTRY_TOPIC: &str = "__ringlane_schemas";
pub const GROUPS_TOPIC: &str = "__consumer_offsets";
pub const TRANSACTIONS_TOPIC: &str = "__transaction_state";

/// Whether only the broker may write to the topic.
pub fn is_internal(name: &str) -> bool {
    matches!(name, GROUPS_TOPIC | TRANSACTIONS_TOPIC) || is_reserved(name)
}

/// An internal topic that only nodes create, configure and write, each with one partition.
pub fn is_reserved(name: &str) -> bool {
    matches!(name, AUDIT_TOPIC | REGISTRY_TOPIC)
}

#[derive(Clone, Debug)]
pub struct Topic {
    pub id: Uuid,
    pub name: Arc<str>,
    pub overrides: Arc<Overrides>,
    /// The overrides and defaults, as they apply on this node.
    pub settings: Arc<TopicSettings>,
    pub partitions: Vector<Arc<Partition>>,
}

impl Topic {
    pub fn partition(&self, index: i32) -> Option<&Arc<Partition>> {
        self.partitions.get(usize::try_from(index).ok()?)
    }

    /// The partitions that are new, or have had a record, since `before`. It skips the chunks that the two
    /// share, so a few changes to a large topic cost little.
    pub fn partitions_changed_since(&self, before: &Self) -> Vec<Arc<Partition>> {
        let (mut earlier, mut start, mut changed) = (before.partitions.focus(), 0, Vec::new());
        for chunk in self.partitions.leaves() {
            if start >= earlier.len() || !std::ptr::eq(chunk, earlier.chunk_at(start).1) {
                for (index, partition) in (start..).zip(chunk) {
                    if (earlier.get(index)).is_none_or(|it| !Arc::ptr_eq(it, partition)) {
                        changed.push(partition.clone());
                    }
                }
            }
            start += chunk.len();
        }
        changed
    }

    fn records(&self) -> impl Iterator<Item = MetadataRecordT> {
        let topic = MetadataRecordT::Topic(Box::new(TopicT {
            id: self.id.into(),
            name: self.name.to_string(),
        }));
        let settings = (!self.overrides.is_empty())
            .then(|| settings_record(ConfigResource::Topic, &self.name, &self.overrides));
        let partitions = self.partitions.iter().map(|it| (&**it).into());
        [topic].into_iter().chain(settings).chain(partitions)
    }
}

/// What has been placed on a node.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub replicas: u32,
    /// For followers, and for preferred leaders, so that each kind is spread over the shards.
    pub next_slots: [u32; 2],
    pub preferred_leaders: u32,
}

#[derive(Clone, Debug)]
pub struct Image {
    /// The index of the last log entry that it includes.
    pub index: u64,
    /// The node that holds this copy, and whose settings it resolves.
    pub node_id: NodeId,
    /// Empty until the cluster is founded.
    pub cluster_id: Arc<str>,
    pub layers: Arc<Layers>,
    pub settings: Arc<BrokerSettings>,
    pub brokers: OrdMap<NodeId, Arc<Broker>>,
    pub node_overrides: OrdMap<NodeId, Overrides>,
    pub group_overrides: OrdMap<String, Overrides>,
    pub users: Users,
    pub acls: Acls,
    pub quotas: Quotas,
    /// Only if the controller has generated one.
    pub secret: Option<ClusterSecretT>,
    /// By directory id.
    pub exclusions: OrdMap<Uuid, ExclusionT>,
    pub usage: OrdMap<NodeId, Usage>,
    pub producer_ids_end: i64,
    pub remote: RemoteImage,
    pub mirrors: MirrorImage,
    pub audit: AuditOutbox,
    /// The memory of the settings of topics and groups.
    pub(crate) settings_bytes: usize,
    version: ClusterVersion,
    by_name: OrdMap<Arc<str>, Arc<Topic>>,
    by_id: HashMap<Uuid, Arc<Topic>>,
    by_metric_name: HashMap<String, Arc<str>>,
    topic_defaults: Arc<TopicSettings>,
    group_defaults: Arc<GroupSettings>,
    /// Of the groups that have overrides.
    group_settings: OrdMap<String, GroupSettings>,
}

/// Kafka's metrics write periods as underscores, so it refuses names that differ only in those.
fn metric_name(name: &str) -> String {
    name.replace('.', "_")
}

pub fn settings_record(
    subject: ConfigResource,
    name: &str,
    overrides: &Overrides,
) -> MetadataRecordT {
    let settings = overrides
        .iter()
        .map(|(name, value)| SettingT {
            name: name.into(),
            value: value.into(),
        })
        .collect();
    MetadataRecordT::Settings(Box::new(SettingsT {
        subject,
        name: name.into(),
        settings,
    }))
}

impl Image {
    pub fn empty(node_id: NodeId, startup: Overrides) -> Self {
        let layers = Layers {
            startup,
            ..Layers::default()
        };
        Self {
            index: 0,
            node_id,
            cluster_id: "".into(),
            settings: Arc::new(layers.broker()),
            topic_defaults: Arc::new(layers.topic(&Overrides::new())),
            group_defaults: Arc::new(layers.group(&Overrides::new())),
            layers: Arc::new(layers),
            brokers: OrdMap::new(),
            node_overrides: OrdMap::new(),
            group_overrides: OrdMap::new(),
            group_settings: OrdMap::new(),
            users: Users::default(),
            acls: Acls::default(),
            quotas: Quotas::default(),
            secret: None,
            exclusions: OrdMap::new(),
            usage: OrdMap::new(),
            producer_ids_end: 0,
            remote: RemoteImage::default(),
            mirrors: MirrorImage::default(),
            audit: AuditOutbox::default(),
            settings_bytes: 0,
            version: ClusterVersion::V1,
            by_name: OrdMap::new(),
            by_id: HashMap::new(),
            by_metric_name: HashMap::new(),
        }
    }

    /// Nodes store and say only what this version allows. It never goes back, and a shard sees it only
    /// once the node's manifest is durably of that format. Another node's image may not show it yet.
    pub fn version(&self) -> ClusterVersion {
        self.version
    }

    /// Whether the node is serving, as far as the controller knows.
    pub fn is_live(&self, node: NodeId) -> bool {
        self.live_broker(node).is_some()
    }

    pub fn live_broker(&self, node: NodeId) -> Option<&Arc<Broker>> {
        self.brokers
            .get(&node)
            .filter(|broker| broker.state == BrokerState::Live)
    }

    pub fn live_brokers(&self) -> impl Iterator<Item = &Arc<Broker>> {
        self.brokers
            .values()
            .filter(|broker| broker.state == BrokerState::Live)
    }

    /// The node's record, unless it has registered again or been retired since.
    pub fn broker_of(&self, session: BrokerSession) -> Option<&Arc<Broker>> {
        (self.brokers.get(&session.node)).filter(|broker| broker.epoch == session.epoch)
    }

    pub fn session_timeout(&self) -> Duration {
        Duration::from_millis(self.settings.broker_session_timeout_ms as u64)
    }

    pub fn heartbeat_interval(&self) -> Duration {
        Duration::from_millis(self.settings.broker_heartbeat_interval_ms as u64)
    }

    /// The layers of settings with the topic's defaults, which depend on its replication factor.
    pub fn layers_of(&self, topic: &Topic) -> Layers {
        self.layers.fitted_to(
            topic
                .partition(0)
                .map_or(1, |partition| partition.replication_factor()),
        )
    }

    pub fn topic(&self, name: &str) -> Option<&Arc<Topic>> {
        self.by_name.get(name)
    }

    pub fn topic_by_id(&self, id: Uuid) -> Option<&Arc<Topic>> {
        self.by_id.get(&id)
    }

    pub fn partition(&self, key: TopicIdPartition) -> Option<&Arc<Partition>> {
        self.topic_by_id(key.topic_id)?.partition(key.partition)
    }

    /// In order of name.
    pub fn topics(&self) -> impl ExactSizeIterator<Item = &Arc<Topic>> {
        self.by_name.values()
    }

    pub fn topics_from(&self, name: &str) -> impl Iterator<Item = &Arc<Topic>> {
        self.by_name
            .range(Arc::<str>::from(name)..)
            .map(|(_, topic)| topic)
    }

    pub fn colliding_name(&self, name: &str) -> Option<&Arc<str>> {
        self.by_metric_name.get(&metric_name(name))
    }

    pub fn group_settings(&self, group_id: &str) -> GroupSettings {
        let own = self.group_settings.get(group_id);
        own.unwrap_or(&self.group_defaults).clone()
    }

    /// `None` unless the controller rebalances by itself.
    pub fn rebalance_interval(&self) -> Option<Duration> {
        (self.settings.auto_rebalance_enable && self.version() >= ClusterVersion::V2)
            .then(|| Duration::from_millis(self.settings.auto_rebalance_interval_ms as u64))
    }

    pub fn partitions(&self) -> impl Iterator<Item = &Partition> {
        self.topics()
            .flat_map(|topic| &topic.partitions)
            .map(|it| &**it)
    }

    /// Whether a reassignment is under way that the controller did not start to rebalance.
    pub fn has_other_moves(&self) -> bool {
        (self.partitions()).any(|it| !it.target_replicas.is_empty() && !it.is_rebalancing)
    }
    /// `None` at the latest version.
    pub fn next_version(&self) -> Option<ClusterVersion> {
        ClusterVersion::known(self.version().number() + 1)
    }

    /// The nodes, fenced or not, that are not recorded as knowing the next version.
    pub fn outdated_nodes(&self) -> Vec<NodeId> {
        let Some(next) = self.next_version() else {
            return Vec::new();
        };
        self.brokers
            .values()
            .filter(|broker| !VersionRangeT::or_first_release(&broker.versions).contains(next))
            .map(|broker| broker.id)
            .collect()
    }

    /// Applies one metadata record, and adds the topics that it touches to `touched`.
    pub fn apply(
        &mut self,
        change: MetadataRecordT,
        touched: &mut Vec<Uuid>,
    ) -> Result<(), String> {
        match change {
            MetadataRecordT::Cluster(cluster) => self.cluster_id = cluster.id.into(),
            MetadataRecordT::Broker(broker) => {
                self.brokers
                    .insert(NodeId(broker.id), Arc::new((*broker).into()));
                self.count_voters();
            }
            MetadataRecordT::BrokerRemoval(removal) => {
                self.brokers.remove(&NodeId(removal.id));
                self.count_voters();
            }
            MetadataRecordT::Topic(topic) => {
                let name: Arc<str> = topic.name.into();
                self.by_metric_name.insert(metric_name(&name), name.clone());
                let (id, settings) = (Uuid::from(&topic.id), self.topic_defaults.clone());
                self.put(
                    Topic {
                        id,
                        name,
                        overrides: Arc::default(),
                        settings,
                        partitions: Vector::new(),
                    },
                    touched,
                );
            }
            MetadataRecordT::TopicRemoval(removal) => {
                let topic = self.take(Uuid::from(&removal.id))?;
                self.settings_bytes -= settings_bytes(&topic.overrides);
                self.by_metric_name.remove(&metric_name(&topic.name));
                self.remote.remove_topic(topic.id);
                self.mirrors.topics.remove(&topic.id);
                topic
                    .partitions
                    .iter()
                    .for_each(|partition| self.count_out(partition));
                touched.push(topic.id);
            }
            MetadataRecordT::Partition(partition) => {
                self.set_partition(Arc::new((&*partition).into()), touched)?
            }
            MetadataRecordT::Settings(settings) => self.set_settings(*settings, touched)?,
            MetadataRecordT::ProducerIds(ids) => self.producer_ids_end = ids.end,
            MetadataRecordT::User(user) => self.users.apply(*user),
            MetadataRecordT::DecoyKey(decoy) => self.users.decoy_key = Uuid::from(&decoy.key),
            MetadataRecordT::Acl(acl) => self.acls.apply(*acl)?,
            MetadataRecordT::Quota(quota) => self.quotas.apply(*quota),
            MetadataRecordT::ClusterSecret(secret) => self.secret = Some(*secret),
            MetadataRecordT::Exclusion(exclusion) => {
                let directory = Uuid::from(&exclusion.directory);
                self.exclusions.insert(directory, *exclusion);
            }
            MetadataRecordT::ObjectStore(store) => self.remote.set_store(*store),
            MetadataRecordT::BackupStatus(status) => self.remote.set_backup(status),
            MetadataRecordT::Restoration(it) => self.remote.restoration = Some(it.into()),
            MetadataRecordT::PartitionRemoteLog(record) => {
                let key = TopicIdPartition::from(&record.partition);
                self.partition(key)
                    .ok_or("a remote log is recorded for an unknown partition")?;
                self.remote.set_log(key, (&*record.log).into());
            }
            MetadataRecordT::Mirror(it) => {
                drop(self.mirrors.by_name.insert(it.name.clone(), it.into()))
            }
            MetadataRecordT::MirrorRemoval(it) => self.mirrors.remove(&it.name),
            MetadataRecordT::MirrorAcls(it) => {
                drop(self.mirrors.acls.insert(it.mirror.clone(), it.into()))
            }
            MetadataRecordT::MirroredTopic(it) => {
                drop(self.mirrors.topics.insert((&it.id).into(), it.into()))
            }
            MetadataRecordT::AuditEntry(entry) => self.audit.add(*entry),
            MetadataRecordT::AuditRemoval(it) => {
                it.ids.iter().for_each(|id| self.audit.remove(id.into()))
            }
            MetadataRecordT::Version(version) => {
                self.version = ClusterVersion::known(version.number)
                    .filter(|&next| next >= self.version)
                    .ok_or_else(|| {
                        format!(
                            "this program cannot go from cluster version {} to {}",
                            self.version, version.number
                        )
                    })?
            }
            MetadataRecordT::NONE => {
                return Err("a record is of a kind that this version does not know".into());
            }
        }
        Ok(())
    }

    fn set_partition(
        &mut self,
        partition: Arc<Partition>,
        touched: &mut Vec<Uuid>,
    ) -> Result<(), String> {
        let mut topic = self.take(partition.topic_id)?;
        for (place, replica) in partition.replicas.iter().enumerate() {
            let usage = self.usage.entry(replica.node).or_default();
            usage.replicas += 1;
            usage.preferred_leaders += u32::from(place == 0);
            // A reassignment puts its new replicas last, also the one that is to lead.
            let is_preferred =
                (partition.target_replicas.first()).map_or(place == 0, |&it| it == replica.node);
            let next_slot = &mut usage.next_slots[usize::from(is_preferred)];
            *next_slot = replica.slot.wrapping_add(1).max(*next_slot);
        }
        match partition.index as usize {
            index if index < topic.partitions.len() => {
                self.count_out(&topic.partitions.set(index, partition))
            }
            index if index == topic.partitions.len() => topic.partitions.push_back(partition),
            index => {
                return Err(format!(
                    "partition {index} of {} is recorded before the one below it",
                    topic.name
                ));
            }
        }
        self.put(topic, touched);
        Ok(())
    }

    fn count_out(&mut self, partition: &Partition) {
        for (place, replica) in partition.replicas.iter().enumerate() {
            let usage = self.usage.entry(replica.node).or_default();
            usage.replicas -= 1;
            usage.preferred_leaders -= u32::from(place == 0);
        }
    }

    /// Only the broker's own defaults follow the number of voters.
    fn count_voters(&mut self) {
        let voters = self
            .brokers
            .values()
            .filter(|broker| broker.is_voter)
            .count();
        if voters != self.layers.copies {
            self.layers = Arc::new(self.layers.fitted_to(voters));
            self.settings = Arc::new(self.layers.broker());
        }
    }

    fn set_settings(
        &mut self,
        SettingsT {
            subject,
            name,
            settings,
        }: SettingsT,
        touched: &mut Vec<Uuid>,
    ) -> Result<(), String> {
        let overrides: Overrides = settings
            .into_iter()
            .map(|setting| (setting.name, setting.value))
            .collect();
        let before = match subject {
            ConfigResource::Topic => Some(self.topic(&name).map(|it| &*it.overrides)),
            ConfigResource::Group => Some(self.group_overrides.get(&name)),
            _ => None,
        };
        if let Some(freed) = before.map(|it| it.map_or(0, settings_bytes)) {
            self.settings_bytes = self.settings_bytes + settings_bytes(&overrides) - freed;
        }
        let mut layers = (*self.layers).clone();
        match subject {
            ConfigResource::Topic => {
                let id = self
                    .topic(&name)
                    .ok_or("settings are recorded for an unknown topic")?
                    .id;
                let topic = Topic {
                    overrides: Arc::new(overrides),
                    ..self.take(id)?
                };
                self.put(self.resolved(topic), touched);
            }
            ConfigResource::Group if overrides.is_empty() => {
                self.group_settings.remove(&name);
                self.group_overrides.remove(&name);
            }
            ConfigResource::Group => {
                self.group_settings
                    .insert(name.clone(), layers.group(&overrides));
                self.group_overrides.insert(name, overrides);
            }
            ConfigResource::Node => {
                let node = name
                    .parse()
                    .map(NodeId)
                    .map_err(|_| "settings are recorded for a malformed node id")?;
                if node == self.node_id {
                    layers.node = overrides.clone();
                }
                self.node_overrides.insert(node, overrides);
            }
            ConfigResource::Cluster => layers.cluster = overrides,
            _ => {
                return Err(
                    "settings are recorded for a subject that this version does not know".into(),
                );
            }
        }
        if layers != *self.layers {
            self.settings = Arc::new(layers.broker());
            self.topic_defaults = Arc::new(layers.topic(&Overrides::new()));
            self.group_defaults = Arc::new(layers.group(&Overrides::new()));
            let resolve = |(group, own): (&String, _)| (group.clone(), layers.group(own));
            self.group_settings = self.group_overrides.iter().map(resolve).collect();
            self.layers = Arc::new(layers);
            for topic in self.by_name.clone().values() {
                self.put(self.resolved((**topic).clone()), touched);
            }
        }
        Ok(())
    }

    fn resolved(&self, topic: Topic) -> Topic {
        let settings = match topic.overrides.is_empty() {
            true => self.topic_defaults.clone(),
            false => Arc::new(self.layers.topic(&topic.overrides)),
        };
        Topic { settings, ..topic }
    }

    fn take(&mut self, id: Uuid) -> Result<Topic, String> {
        let topic = self
            .by_id
            .remove(&id)
            .ok_or_else(|| format!("a record names the unknown topic {id}"))?;
        self.by_name.remove(&topic.name);
        Ok(Arc::unwrap_or_clone(topic))
    }

    fn put(&mut self, topic: Topic, touched: &mut Vec<Uuid>) {
        if touched.last() != Some(&topic.id) {
            touched.push(topic.id);
        }
        let topic = Arc::new(topic);
        self.by_id.insert(topic.id, topic.clone());
        self.by_name.insert(topic.name.clone(), topic);
    }

    /// The records that lead from an empty image to this one.
    pub fn records(&self) -> impl Iterator<Item = MetadataRecordT> {
        let mut records = vec![
            MetadataRecordT::Cluster(Box::new(ClusterT {
                id: self.cluster_id.to_string(),
            })),
            MetadataRecordT::ProducerIds(Box::new(ProducerIdsT {
                end: self.producer_ids_end,
            })),
            settings_record(ConfigResource::Cluster, "", &self.layers.cluster),
            MetadataRecordT::DecoyKey(Box::new(DecoyKeyT {
                key: self.users.decoy_key.into(),
            })),
        ];
        if self.version > ClusterVersion::V1 {
            let number = self.version.number();
            records.push(MetadataRecordT::Version(Box::new(VersionT { number })));
        }
        records.extend(
            self.secret
                .clone()
                .map(Box::new)
                .map(MetadataRecordT::ClusterSecret),
        );
        let exclusions = self.exclusions.values().cloned();
        records.extend(exclusions.map(Box::new).map(MetadataRecordT::Exclusion));
        let users = (self.users.iter()).map(|user| MetadataRecordT::User(Box::new(user.clone())));
        let acls = (self.acls.iter()).map(|acl| MetadataRecordT::Acl(Box::new(acl.record(false))));
        let quotas = (self.quotas.by_entity.iter())
            .map(|(entity, rates)| MetadataRecordT::Quota(Box::new(entity.record(rates))));
        let brokers = (self.brokers.values()).map(|broker| Broker::clone(broker).into());
        let of_nodes = (self.node_overrides.iter())
            .map(|(node, own)| settings_record(ConfigResource::Node, &node.to_string(), own));
        let of_groups = (self.group_overrides.iter())
            .map(|(group, own)| settings_record(ConfigResource::Group, group, own));
        (records.into_iter().chain(users).chain(acls).chain(quotas))
            .chain(brokers.chain(of_nodes).chain(of_groups))
            .chain(self.topics().flat_map(|topic| topic.records()))
            .chain(self.remote.records())
            .chain(self.mirrors.records())
            .chain(self.audit.records())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_partitions_that_had_a_record_count_as_changed() {
        let mut image = Image::empty(NodeId(1), Overrides::new());
        let topic = MetadataRecordT::Topic(Box::default());
        image.apply(topic, &mut Vec::new()).unwrap();
        let mut random = fastrand::Rng::with_seed(0);
        for _ in 0..200 {
            let before = image.topic("").unwrap().clone();
            let count = before.partitions.len() as i32;
            let mut written = Vec::from_iter((0..count).filter(|_| random.u16(..500) == 0));
            written.extend(count..count + random.i32(0..50));
            for &index in &written {
                let partition = Partition {
                    index,
                    ..Partition::default()
                };
                image.apply((&partition).into(), &mut Vec::new()).unwrap();
            }
            let changed = image.topic("").unwrap().partitions_changed_since(&before);
            assert_eq!(Vec::from_iter(changed.iter().map(|it| it.index)), written);
        }
    }
}
