//! Creates and deletes topics. A created topic must exist until it is deleted, and must never reappear
//! afterwards.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;

use ringlane_protocol::ErrorCode;
use ringlane_protocol::batch::Producer;
use ringlane_protocol::messages::*;
use uuid::Uuid;

use super::client::Client;
use super::cluster::Cluster;
use super::history::History;
use super::workload::{batch, pause, spawn_workload};

#[derive(Default)]
pub struct TopicsModel {
    /// Created, and not asked to be deleted.
    kept: RefCell<BTreeSet<Uuid>>,
    deleted: RefCell<BTreeSet<Uuid>>,
}

pub fn start(cluster: &Rc<Cluster>, history: &Rc<History>) {
    spawn_workload(
        cluster,
        history,
        (),
        async |client, History { topics, .. }, ()| {
            pause(8000).await;
            let name = format!("brief-{}", fastrand::u32(..));
            let wanted = CreatableTopic {
                name: name.clone(),
                num_partitions: 1,
                replication_factor: 3,
                ..Default::default()
            };
            let request = CreateTopicsRequest {
                topics: vec![wanted],
                ..Default::default()
            };
            let created = client.call_any(&request).await?.topics.pop()?;
            let topic_id = (created.error_code == ErrorCode::NONE).then_some(created.topic_id)?;
            topics.kept.borrow_mut().insert(topic_id);
            let _ = client
                .produce(&name, 0, 1, batch(&["brief".into()], Producer::NONE))
                .await;
            if fastrand::u8(..4) > 0 {
                topics.kept.borrow_mut().remove(&topic_id);
                let request = DeleteTopicsRequest {
                    topics: vec![DeleteTopicState {
                        name: None,
                        topic_id,
                    }],
                    ..Default::default()
                };
                let deleted = client.call_any(&request).await?.responses.pop()?;
                topics
                    .deleted
                    .borrow_mut()
                    .extend((deleted.error_code == ErrorCode::NONE).then_some(topic_id));
            }
            Some(())
        },
    );
}

pub async fn check(client: &mut Client, topics: &TopicsModel) {
    let cluster = client.cluster.clone();
    // This brings every node's image up to date.
    cluster.heal().await;
    for node in cluster.nodes() {
        let metadata = client
            .call(
                node.id,
                &MetadataRequest {
                    topics: None,
                    ..Default::default()
                },
            )
            .await;
        let present: BTreeSet<_> = metadata
            .unwrap()
            .topics
            .iter()
            .map(|it| it.topic_id)
            .collect();
        assert!(
            topics.kept.borrow().is_subset(&present),
            "node {} lacks a topic",
            node.id
        );
        assert!(
            topics.deleted.borrow().is_disjoint(&present),
            "node {} has a deleted topic",
            node.id
        );
    }
}
