//! A share group (KIP-932) as a job queue. A record whose acceptance or rejection was confirmed is never
//! delivered again, and every record ends accepted or in the dead-letter topic.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;

use ringlane_protocol::messages::*;
use ringlane_protocol::{ErrorCode, dead_letter};
use ringlane_runtime::spawn;

use super::client::Client;
use super::cluster::{Cluster, eventually};
use super::history::History;
use super::workload::{append_once, batch, create_topic, pause, spawn_workload};

const TOPIC: &str = "jobs";
const DEAD_LETTERS: &str = "dlq.jobs";
const GROUP: &str = "workers";
const ACCEPT: i8 = 1;
const RELEASE: i8 = 2;
const REJECT: i8 = 3;

/// The offsets of the jobs, by how far each has got.
#[derive(Default)]
pub struct ShareGroupModel {
    produced: RefCell<BTreeSet<i64>>,
    /// A worker has sent its acceptance.
    accepted: RefCell<BTreeSet<i64>>,
    /// The broker has confirmed an acceptance or a rejection.
    settled: RefCell<BTreeSet<i64>>,
}

pub async fn start(cluster: &Rc<Cluster>, history: &Rc<History>) {
    let client = &mut Client::new(cluster);
    create_topic(client, TOPIC, 1, &[]).await;
    create_topic(
        client,
        DEAD_LETTERS,
        1,
        &[("errors.deadletterqueue.group.enable", "true")],
    )
    .await;
    let settings = [
        ("share.auto.offset.reset", "earliest"),
        ("share.record.lock.duration.ms", "3000"),
        (dead_letter::NAME, DEAD_LETTERS),
    ];
    let configs = settings.map(|(name, value)| IncrementalAlterableConfig {
        name: name.into(),
        config_operation: 0,
        value: Some(value.into()),
    });
    let resource = IncrementalAlterConfigsResource {
        resource_type: 32,
        resource_name: GROUP.into(),
        configs: configs.into(),
    };
    let altered = client
        .call_any(&IncrementalAlterConfigsRequest {
            resources: vec![resource],
            validate_only: false,
        })
        .await;
    assert_eq!(altered.unwrap().responses[0].error_code, ErrorCode::NONE);

    spawn_workload(cluster, history, None, async |client, history, producer| {
        pause(1000).await;
        let offset = append_once(client, (TOPIC, 0), producer, |it| {
            batch(&["job".into()], it)
        })
        .await?;
        history.jobs.produced.borrow_mut().insert(offset);
        Some(())
    });
    for name in ["first", "second"] {
        let (mut client, history) = (Client::new(cluster), history.clone());
        spawn(async move {
            loop {
                work(&mut client, &history.jobs, name).await;
                client.back_off().await;
            }
        });
    }
}

/// Joins the group, opens a share session, and fetches and acknowledges until a request fails.
async fn work(client: &mut Client, jobs: &ShareGroupModel, name: &str) -> Option<()> {
    let join = ShareGroupHeartbeatRequest {
        group_id: GROUP.into(),
        member_id: name.into(),
        subscribed_topic_names: Some(vec![TOPIC.into()]),
        ..Default::default()
    };
    let coordinator = client.coordinator(GROUP, 0).await?;
    let topic_id = client
        .call(coordinator, &join)
        .await?
        .assignment?
        .topic_partitions
        .pop()?
        .topic_id;
    let (leader, mut acknowledgements) = (client.leader(TOPIC, 0).await, Vec::<(i64, i8)>::new());
    for share_session_epoch in 0.. {
        let acknowledge = |&(offset, kind): &(i64, i8)| AcknowledgementBatch {
            first_offset: offset,
            last_offset: offset,
            acknowledge_types: vec![kind],
        };
        let partition = ShareFetchPartition {
            partition_index: 0,
            acknowledgement_batches: acknowledgements.iter().map(acknowledge).collect(),
        };
        let request = ShareFetchRequest {
            group_id: Some(GROUP.into()),
            member_id: Some(name.into()),
            share_session_epoch,
            max_wait_ms: 400,
            max_records: 5,
            topics: vec![ShareFetchTopic {
                topic_id,
                partitions: vec![partition],
            }],
            ..Default::default()
        };
        let offsets_with = |kinds: &'static [i8]| {
            acknowledgements
                .iter()
                .filter(|(_, kind)| kinds.contains(kind))
                .map(|it| it.0)
        };
        jobs.accepted.borrow_mut().extend(offsets_with(&[ACCEPT]));
        let settled_before = jobs.settled.borrow().clone();
        let response = client
            .call(leader, &request)
            .await
            .filter(|it| it.error_code == ErrorCode::NONE)?;
        let data = response
            .responses
            .into_iter()
            .flat_map(|it| it.partitions)
            .next();
        if data
            .as_ref()
            .is_some_and(|it| it.acknowledge_error_code == ErrorCode::NONE)
        {
            jobs.settled
                .borrow_mut()
                .extend(offsets_with(&[ACCEPT, REJECT]));
        }
        let data = Some(data.unwrap_or_default()).filter(|it| it.error_code == ErrorCode::NONE)?;
        acknowledgements.clear();
        for offset in data
            .acquired_records
            .iter()
            .flat_map(|it| it.first_offset..=it.last_offset)
        {
            assert!(
                !settled_before.contains(&offset),
                "job {offset} was settled, and came back"
            );
            acknowledgements.push((
                offset,
                [ACCEPT, ACCEPT, ACCEPT, RELEASE, REJECT][fastrand::usize(..5)],
            ));
        }
        pause(300).await;
    }
    None
}

pub async fn check(client: &mut Client, jobs: &ShareGroupModel) {
    eventually("every job to be accepted or dead-lettered", async || {
        let (leader, mut ended) = (
            client.describe(DEAD_LETTERS, 0).await?.leader_id,
            jobs.accepted.borrow().clone(),
        );
        for batch in client.read_log(leader, DEAD_LETTERS, 0).await? {
            let mut letters = batch.records().unwrap();
            while let Some(letter) = letters.next_record().unwrap() {
                let offset = letter
                    .headers
                    .iter()
                    .find(|it| it.key == b"__dlq.errors.offset")
                    .unwrap()
                    .value;
                ended.insert(str::from_utf8(offset.unwrap()).unwrap().parse().unwrap());
            }
        }
        jobs.produced.borrow().is_subset(&ended).then_some(())
    })
    .await;
}
