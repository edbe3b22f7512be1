//! Members of a consumer group (KIP-848). Once faults have stopped, each partition must have one owner.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use ringlane_protocol::ErrorCode;
use ringlane_protocol::messages::*;
use ringlane_runtime::spawn;

use super::client::Client;
use super::cluster::{Cluster, eventually};
use super::history::History;
use super::records::{PARTITIONS, TOPIC};
use super::workload::pause;

const GROUP: &str = "members";

/// By member: its epoch, and the partitions that it owns.
#[derive(Default)]
pub struct ConsumerGroupModel(RefCell<BTreeMap<&'static str, (i32, Vec<TopicPartitions>)>>);

pub fn start(cluster: &Rc<Cluster>, history: &Rc<History>) {
    for name in ["first", "second"] {
        let (mut client, history) = (Client::new(cluster), history.clone());
        spawn(async move {
            loop {
                pause(2000).await;
                heartbeat(&mut client, &history.members, name).await;
            }
        });
    }
}

async fn heartbeat(
    client: &mut Client,
    members: &ConsumerGroupModel,
    name: &'static str,
) -> Option<()> {
    let (member_epoch, owned) = members.0.borrow_mut().entry(name).or_default().clone();
    let request = ConsumerGroupHeartbeatRequest {
        group_id: GROUP.into(),
        member_id: name.into(),
        member_epoch,
        rebalance_timeout_ms: 10_000,
        subscribed_topic_names: Some(vec![TOPIC.into()]),
        topic_partitions: Some(owned.clone()),
        ..Default::default()
    };
    let coordinator = client.coordinator(GROUP, 0).await?;
    let response = client.call(coordinator, &request).await?;
    let state = match response.error_code {
        ErrorCode::NONE => (
            response.member_epoch,
            response.assignment.map_or(owned, |it| it.topic_partitions),
        ),
        ErrorCode::FENCED_MEMBER_EPOCH | ErrorCode::UNKNOWN_MEMBER_ID => Default::default(),
        code => {
            assert!(code.is_retriable(), "{code} for a heartbeat");
            return Some(());
        }
    };
    members.0.borrow_mut().insert(name, state);
    Some(())
}

pub async fn check(ConsumerGroupModel(members): &ConsumerGroupModel) {
    eventually(
        "each partition to have one owner, and each member one",
        async || {
            let members = members.borrow();
            let all = members.values().flat_map(|(_, owned)| owned);
            let mut owned: Vec<_> = all.flat_map(|topic| topic.partitions.clone()).collect();
            owned.sort_unstable();
            (owned.into_iter().eq(0..PARTITIONS)
                && members.values().all(|(_, owned)| !owned.is_empty()))
            .then_some(())
        },
    )
    .await;
}
