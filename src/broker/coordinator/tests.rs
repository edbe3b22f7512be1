//! One shard on a simulated disk, with a groups' topic of one partition.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use ringlane_common::config::Overrides;
use ringlane_coordinator::{Call, Reply, Request};
use ringlane_metadata::{BrokerSession, Image, Partition, Replica};
use ringlane_protocol::batch::Batch;
use ringlane_protocol::messages::*;
use ringlane_protocol::{BrokerEpoch, ErrorCode, LeaderEpoch, NodeId, Offset};
use ringlane_runtime::sim::{self, SimDisk};
use ringlane_runtime::{Awaited, Disk, inbox, now, sleep};
use ringlane_schema::cluster::{
    ConfigResource, MetadataRecordT, SettingT, SettingsT, TopicRemovalT, TopicT,
};
use ringlane_storage::{DataDir, Limits, Manifest, ProducerState, SpaceClaims};
use uuid::Uuid;

use super::*;
use crate::controller::{ControllerLink, Update};
use crate::peer::{Credentials, Peers, Tcp};
use crate::shard::{Message, NodeShared, Shard, Store};

const NODE: NodeId = NodeId(1);
const OTHER_NODE: NodeId = NodeId(2);
const GROUPS: Uuid = Uuid::from_u128(1);
const ORDERS: Uuid = Uuid::from_u128(2);
const ORDERS_PARTITIONS: i32 = 1000;
const MOMENT: Duration = Duration::from_millis(500);

fn placed(
    topic: Uuid,
    index: i32,
    node: NodeId,
    leader: NodeId,
    leader_epoch: i32,
) -> MetadataRecordT {
    MetadataRecordT::from(&Partition {
        topic_id: topic,
        index,
        replicas: vec![Replica { node, slot: 0 }],
        isr: vec![node],
        leader: Some(leader),
        leader_epoch: LeaderEpoch(leader_epoch),
        min_isr: 1,
        ..Partition::default()
    })
}

fn changed(mut image: Image, changes: impl IntoIterator<Item = MetadataRecordT>) -> Update {
    let mut topics = Vec::new();
    for change in changes {
        image.apply(change, &mut topics).unwrap();
    }
    Update {
        image: Arc::new(image),
        topics: topics.into(),
    }
}

struct Rig(Rc<Shard>);

impl Rig {
    async fn start(disk: SimDisk) -> Self {
        let (disk, directory): (Rc<dyn Disk>, _) = (Rc::new(disk), DataDir("/".into()));
        let memory = crate::shard::MemoryPlan {
            total: 256 << 20,
            shards: 1,
        };
        let limits = Limits::new(memory.usual_cache(), 64);
        let found = directory.read_manifest(&*disk).await.unwrap();
        let manifest = found.unwrap_or_else(|| Manifest::new("cluster".into(), NODE));
        let arranged = directory.arrange_shards::<ProducerState>(&disk, manifest, 1, limits);
        let place = directory.store(&arranged.await.unwrap(), 0);
        let store = Store::open(disk, &place, limits, SpaceClaims::default()).await;

        let topic = |id: Uuid, name: &str| {
            let (id, name) = (id.into(), name.into());
            MetadataRecordT::Topic(Box::new(TopicT { id, name }))
        };
        let mut changes = vec![topic(GROUPS, GROUPS_TOPIC), topic(ORDERS, "orders")];
        changes.push(placed(GROUPS, 0, NODE, NODE, 0));
        changes.extend(
            (0..ORDERS_PARTITIONS).map(|index| placed(ORDERS, index, OTHER_NODE, OTHER_NODE, 0)),
        );
        let image = changed(Image::empty(NODE, Overrides::new()), changes).image;
        let (sender, messages) = inbox();
        let node = Arc::new(NodeShared {
            session: BrokerSession {
                node: NODE,
                epoch: BrokerEpoch(1),
            },
            peers: Arc::new(Peers::new(
                Credentials::new(NODE, "", ringlane_metadata::ClusterVersion::V1),
                BTreeMap::new(),
                Arc::new(Tcp::new(Default::default())),
            )),
            object_stores: {
                let (options, open) = (
                    ringlane_remote::S3Options::from_settings(&image.settings),
                    Box::new(|_: &_| unreachable!()),
                );
                Arc::new(
                    crate::remote::ObjectStores::new(
                        None,
                        options,
                        crate::remote::RemoteLimits::new(memory),
                        open,
                    )
                    .unwrap(),
                )
            },
            registry: Default::default(),
            leader_throttle: Default::default(),
            follower_throttle: Default::default(),
            mirror_throttles: Default::default(),
            data_dir: directory.0,
            memory,
            accounts: crate::shard::Accounts::new(memory, limits.cache_bytes, false).into(),
            shards: vec![sender],
            controller: ControllerLink::new().0,
            audit: crate::audit::AuditQueue::new(ControllerLink::new().0).into(),
        });
        let shard = Shard::start(0, node, messages, Some(store.unwrap()), image);
        sleep(MOMENT).await;
        Self(shard)
    }

    fn change(&self, change: MetadataRecordT) {
        let update = changed((*self.0.image()).clone(), [change]);
        self.0.send(0, Message::Image(update));
    }

    fn host(&self) -> Rc<CoordinatorHost<GroupCoordinator>> {
        self.0.coordinators().groups.host(0)
    }

    fn call(&self, version: i16, request: impl Into<Request>) -> Awaited<Reply> {
        let call = Box::new(Call {
            version,
            client_id: "client".into(),
            client_host: Ipv4Addr::LOCALHOST.into(),
            principal: None,
            request: request.into(),
        });
        self.0.ask(0, |reply| Message::Group(0, call, reply))
    }

    /// It waits for the first rebalance's delay of three seconds.
    fn join(&self) -> impl Future<Output = ErrorCode> + use<> {
        let request = JoinGroupRequest {
            group_id: "joined".into(),
            session_timeout_ms: 10_000,
            rebalance_timeout_ms: 10_000,
            protocol_type: "workers".into(),
            protocols: vec![JoinGroupRequestProtocol {
                name: "any".into(),
                ..Default::default()
            }],
            ..Default::default()
        };
        let reply = self.call(3, request);
        async { answer::<JoinGroupResponse>(reply).await.error_code }
    }

    fn commit(
        &self,
        offset: i64,
        count: i32,
        metadata: &str,
    ) -> impl Future<Output = ErrorCode> + use<> {
        let partition = |partition_index| OffsetCommitRequestPartition {
            partition_index,
            committed_offset: offset,
            committed_metadata: Some(metadata.into()),
            ..Default::default()
        };
        let request = OffsetCommitRequest {
            group_id: "g".into(),
            generation_id_or_member_epoch: -1,
            topics: vec![OffsetCommitRequestTopic {
                name: "orders".into(),
                partitions: (0..count).map(partition).collect(),
                ..Default::default()
            }],
            ..Default::default()
        };
        let reply = self.call(7, request);
        async { answer::<OffsetCommitResponse>(reply).await.topics[0].partitions[0].error_code }
    }

    async fn offsets(&self) -> Result<Vec<i64>, ErrorCode> {
        let request = OffsetFetchRequest {
            group_id: "g".into(),
            topics: None,
            ..Default::default()
        };
        let response: OffsetFetchResponse = answer(self.call(7, request)).await;
        let partitions = response.topics.iter().flat_map(|topic| &topic.partitions);
        match response.error_code {
            ErrorCode::NONE => Ok(partitions.map(|it| it.committed_offset).collect()),
            code => Err(code),
        }
    }

    async fn heartbeat(&self, member: &str, member_epoch: i32) -> ConsumerGroupHeartbeatResponse {
        let request = ConsumerGroupHeartbeatRequest {
            group_id: "consumers".into(),
            member_id: member.into(),
            member_epoch,
            rebalance_timeout_ms: 10_000,
            subscribed_topic_names: Some(vec!["orders".into()]),
            topic_partitions: Some(Vec::new()),
            ..Default::default()
        };
        answer(self.call(1, request)).await
    }
}

async fn answer<R: TryFrom<Reply, Error = Reply>>(reply: Awaited<Reply>) -> R {
    reply.await.unwrap().try_into().unwrap()
}

fn with_rig(test: impl AsyncFn(Rig, SimDisk) + Copy + 'static) {
    for seed in 0..5 {
        sim::run(seed, async move {
            let disk = SimDisk::new(1 << 30);
            test(Rig::start(disk.clone()).await, disk).await;
        });
    }
}

#[test]
fn a_new_epoch_refuses_waiting_calls_and_loads_the_groups_again() {
    with_rig(async |rig, _| {
        let (joining, committing) = (rig.join(), rig.commit(7, 1, ""));
        rig.change(placed(GROUPS, 0, NODE, NODE, 1));
        assert_eq!(
            rig.offsets().await,
            Err(ErrorCode::COORDINATOR_LOAD_IN_PROGRESS)
        );
        assert_eq!(joining.await, ErrorCode::NOT_COORDINATOR);
        assert_eq!(committing.await, ErrorCode::NOT_COORDINATOR);
        sleep(MOMENT).await;
        assert_eq!(rig.offsets().await, Ok(vec![7]));
    });
}

#[test]
fn only_the_leader_holds_groups() {
    with_rig(async |rig, _| {
        assert_eq!(rig.commit(7, 1, "").await, ErrorCode::NONE);
        let joining = rig.join();
        rig.change(placed(GROUPS, 0, NODE, OTHER_NODE, 1));
        assert_eq!(joining.await, ErrorCode::NOT_COORDINATOR);
        sleep(MOMENT).await;
        assert_eq!(rig.offsets().await, Err(ErrorCode::NOT_COORDINATOR));
        assert_eq!(
            (
                rig.0
                    .coordinators()
                    .groups
                    .total(GroupCoordinator::group_count),
                rig.0.pools.groups.used()
            ),
            (0, 0)
        );

        rig.change(placed(GROUPS, 0, NODE, NODE, 2));
        sleep(MOMENT).await;
        assert_eq!(rig.offsets().await, Ok(vec![7]));
    });
}

#[test]
fn deleting_the_groups_topic_unloads_its_groups() {
    with_rig(async |rig, _| {
        assert_eq!(rig.commit(7, 1, "").await, ErrorCode::NONE);
        let id = GROUPS.into();
        rig.change(MetadataRecordT::TopicRemoval(Box::new(TopicRemovalT {
            id,
        })));
        assert_eq!(
            (
                rig.0
                    .coordinators()
                    .groups
                    .total(GroupCoordinator::group_count),
                rig.0.pools.groups.used()
            ),
            (0, 0)
        );
    });
}

#[test]
fn a_failed_commit_refuses_every_waiting_call() {
    with_rig(async |rig, _| {
        let (started, joining, committing) = (now(), rig.join(), rig.commit(7, 1, ""));
        rig.host().replica.remove(&mut Vec::new());
        assert_eq!(joining.await, ErrorCode::NOT_COORDINATOR);
        assert_eq!(committing.await, ErrorCode::NOT_COORDINATOR);
        assert_eq!(
            (
                now(),
                rig.0
                    .coordinators()
                    .groups
                    .total(GroupCoordinator::group_count)
            ),
            (started, 0)
        );
    });
}

#[test]
fn damage_refuses_waiting_calls_with_no_other_event() {
    with_rig(async |rig, _| {
        let joining = rig.join();
        sleep(MOMENT).await;
        rig.host().replica.log.report_damage("by the test");
        assert_eq!(joining.await, ErrorCode::NOT_COORDINATOR);
        assert_eq!(
            rig.offsets().await,
            Err(ErrorCode::COORDINATOR_NOT_AVAILABLE)
        );
    });
}

#[test]
fn members_stay_and_leave_on_a_full_disk() {
    with_rig(async |rig, disk| {
        let epoch = rig.heartbeat("a", 0).await.member_epoch;
        disk.set_capacity(disk.used_bytes() + (2 << 20));
        sleep(MOMENT).await;
        let refused = ErrorCode::COORDINATOR_NOT_AVAILABLE;
        assert_eq!(rig.commit(7, 1, "").await, refused);
        assert_eq!(rig.heartbeat("b", 0).await.error_code, refused);
        assert_eq!(rig.heartbeat("a", epoch).await.error_code, ErrorCode::NONE);
        assert_eq!(rig.heartbeat("a", -1).await.error_code, ErrorCode::NONE);
    });
}

#[test]
fn a_groups_settings_follow_its_own_and_the_clusters() {
    let set = |subject, name: &str, settings: &[(&str, &str)]| {
        let setting = |&(name, value): &(&str, &str)| SettingT {
            name: name.into(),
            value: value.into(),
        };
        MetadataRecordT::Settings(Box::new(SettingsT {
            subject,
            name: name.into(),
            settings: settings.iter().map(setting).collect(),
        }))
    };
    let mut image = Image::empty(NODE, Overrides::new());
    let mut after = |change| {
        image.apply(change, &mut Vec::new()).unwrap();
        let settings = image.group_settings("g");
        (
            settings.consumer_heartbeat_interval_ms,
            settings.consumer_assignment_interval_ms,
        )
    };
    let own = [("consumer.heartbeat.interval.ms", "6000")];
    let shared = [("group.consumer.assignment.interval.ms", "50")];
    assert_eq!(after(set(ConfigResource::Group, "g", &own)), (6000, 1000));
    assert_eq!(after(set(ConfigResource::Cluster, "", &shared)), (6000, 50));
    assert_eq!(after(set(ConfigResource::Group, "g", &[])), (5000, 50));
}

#[test]
fn a_commit_of_many_batches_is_loaded_wholly_or_not_at_all() {
    sim::run(0, async {
        let all = ORDERS_PARTITIONS;
        let rig = Rig::start(SimDisk::new(1 << 30)).await;
        assert_eq!(rig.commit(1, all, "").await, ErrorCode::NONE);
        assert_eq!(rig.commit(2, all, &"x".repeat(2100)).await, ErrorCode::NONE);
        let (host, mut batches) = (rig.host(), Vec::new());
        let keep = |batch: &Batch, _| {
            batches.push(batch.clone());
            None::<()>
        };
        let log = &host.replica.log;
        host.store
            .scan(log, Offset::ZERO, log.log_end_offset(), keep)
            .await
            .unwrap();
        // The first commit, then three pieces staged, written and cleared.
        assert_eq!(batches.len(), 1 + 3 + 3 + 1);

        for kept in 1..=batches.len() {
            let rig = Rig::start(SimDisk::new(1 << 30)).await;
            rig.host().commit(batches[..kept].to_vec(), Vec::new());
            let expected = vec![if kept > 3 { 2 } else { 1 }; all as usize];
            for epoch in [1, 2] {
                rig.change(placed(GROUPS, 0, NODE, NODE, epoch));
                sleep(MOMENT).await;
                assert_eq!(rig.offsets().await.as_ref(), Ok(&expected), "{kept}");
            }
            // A step that the load finished must not be finished again, over later ones.
            assert_eq!(rig.commit(3, all, "").await, ErrorCode::NONE);
            rig.change(placed(GROUPS, 0, NODE, NODE, 3));
            sleep(MOMENT).await;
            assert_eq!(rig.offsets().await, Ok(vec![3; all as usize]));
        }
    });
}
