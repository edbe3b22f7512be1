//! Transactional producers of both protocols, and readers that must see each transaction wholly or
//! not at all.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use super::client::{Client, batches, values};
use super::cluster::{Cluster, eventually};
use super::history::History;
use super::workload::{batch, create_topic, keep_doing, pause};
use ringlane_protocol::ErrorCode;
use ringlane_protocol::batch::{Marker, Producer};
use ringlane_protocol::messages::*;

const TOPIC: &str = "ledger";
const PARTITIONS: i32 = 3;
const READ_COMMITTED: i8 = 1;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fate {
    NotAskedToCommit,
    InDoubt,
    Committed,
}

#[derive(Debug)]
struct Attempt {
    partitions: Vec<i32>,
    fate: Fate,
}

/// Every transaction, by the name that is the value of its records and the group of its offset.
#[derive(Default)]
pub struct Ledger {
    attempts: RefCell<BTreeMap<String, Attempt>>,
    /// By partition: the names that a reader was shown.
    seen: RefCell<BTreeSet<(i32, String)>>,
}

struct Session {
    id: String,
    /// KIP-890's protocol, and not the older one.
    is_modern: bool,
    identity: Option<(i64, i16)>,
    sequences: BTreeMap<i32, i32>,
}

pub async fn start(cluster: &Rc<Cluster>, history: &Rc<History>) {
    let client = &mut Client::new(cluster);
    create_topic(client, TOPIC, PARTITIONS, &[]).await;
    eventually("the transactions' topic", async || {
        client.coordinator("any", 1).await
    })
    .await;
    for number in 0..3 {
        let session = Session {
            id: format!("writer {number}"),
            is_modern: number > 0,
            identity: None,
            sequences: BTreeMap::new(),
        };
        keep_doing(
            cluster,
            history,
            session,
            async |client, history, session| {
                pause(500).await;
                let outcome = session.transact(client, &history.ledger).await;
                // As an application does that has met an error, it starts again, which aborts.
                session.identity = session.identity.filter(|_| outcome.is_some());
                outcome
            },
        );
    }
    for partition in 0..PARTITIONS {
        keep_doing(cluster, history, 0, async move |client, history, offset| {
            pause(300).await;
            let node = fastrand::choice(client.describe(TOPIC, partition).await?.replica_nodes)?;
            // Also from inside a transaction.
            let from = if fastrand::u8(..10) == 0 {
                fastrand::i64(0..=*offset)
            } else {
                *offset
            };
            *offset = read(client, &history.ledger, node, partition, from)
                .await?
                .1;
            Some(())
        });
    }
}

/// Repeats a request while its error may pass, but not for ever. Sets `was_repeated` if it does.
async fn insist<T>(
    client: &mut Client,
    was_repeated: &mut bool,
    mut attempt: impl AsyncFnMut(&mut Client) -> Option<(ErrorCode, T)>,
) -> Option<T> {
    for _ in 0..8 {
        match attempt(client).await {
            Some((ErrorCode::NONE, value)) => return Some(value),
            Some((code, _)) if !code.is_retriable() => {
                assert_ne!(code, ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER);
                return None;
            }
            _ => client.back_off().await,
        }
        *was_repeated = true;
    }
    None
}

impl Session {
    async fn init(&mut self, client: &mut Client) -> Option<(i64, i16)> {
        let request = InitProducerIdRequest {
            transactional_id: Some(self.id.clone()),
            transaction_timeout_ms: 5000,
            ..Default::default()
        };
        self.sequences.clear();
        insist(client, &mut false, async |client| {
            let coordinator = client.coordinator(&self.id, 1).await?;
            let it = client.call(coordinator, &request).await?;
            Some((it.error_code, (it.producer_id, it.producer_epoch)))
        })
        .await
    }

    async fn transact(&mut self, client: &mut Client, ledger: &Ledger) -> Option<()> {
        let (producer_id, producer_epoch) = match self.identity {
            Some(identity) => identity,
            None => self.init(client).await?,
        };
        self.identity = Some((producer_id, producer_epoch));
        let name = format!("{}/{}", self.id, ledger.attempts.borrow().len());
        let partitions: Vec<i32> = (0..PARTITIONS).filter(|_| fastrand::u8(..3) > 0).collect();
        let attempt = Attempt {
            partitions: partitions.clone(),
            fate: Fate::NotAskedToCommit,
        };
        ledger.attempts.borrow_mut().insert(name.clone(), attempt);
        let note = |fate| ledger.attempts.borrow_mut().get_mut(&name).unwrap().fate = fate;
        let repeated_calls = client.cluster.net.state().repeated_calls;
        let (id, is_modern, repeated) = (&self.id, self.is_modern, &mut false);

        if !is_modern {
            let topics = vec![AddPartitionsToTxnTopic {
                name: TOPIC.into(),
                partitions: (0..PARTITIONS).collect(),
            }];
            let request = AddPartitionsToTxnRequest {
                v3_and_below_transactional_id: id.clone(),
                v3_and_below_producer_id: producer_id,
                v3_and_below_producer_epoch: producer_epoch,
                v3_and_below_topics: topics,
                ..Default::default()
            };
            let offsets = AddOffsetsToTxnRequest {
                transactional_id: id.clone(),
                producer_id,
                producer_epoch,
                group_id: name.clone(),
            };
            insist(client, repeated, async |client| {
                let coordinator = client.coordinator(id, 1).await?;
                let added = client.call_version(coordinator, 3, &request).await?;
                match added.results_by_topic_v3_and_below[0].results_by_partition[0]
                    .partition_error_code
                {
                    ErrorCode::NONE => {
                        Some((client.call(coordinator, &offsets).await?.error_code, ()))
                    }
                    code => Some((code, ())),
                }
            })
            .await?;
        }
        for partition in partitions {
            let sequence = self.sequences.entry(partition).or_default();
            let producer = Producer {
                id: producer_id,
                epoch: producer_epoch,
                base_sequence: *sequence,
                transactional: true,
            };
            let (bytes, version) = (
                batch(std::slice::from_ref(&name), producer),
                if is_modern { 12 } else { 10 },
            );
            insist(client, repeated, async |client| {
                let sent = client
                    .produce_as(Some(id), version, (TOPIC, partition), -1, bytes.clone())
                    .await;
                Some((sent.err().unwrap_or_default(), ()))
            })
            .await?;
            *sequence += 1;
        }
        let request = TxnOffsetCommitRequest {
            transactional_id: id.clone(),
            group_id: name.clone(),
            producer_id,
            producer_epoch,
            topics: vec![TxnOffsetCommitRequestTopic {
                name: TOPIC.into(),
                partitions: vec![TxnOffsetCommitRequestPartition {
                    committed_offset: 1,
                    ..Default::default()
                }],
                ..Default::default()
            }],
            ..Default::default()
        };
        insist(client, repeated, async |client| {
            let coordinator = client.coordinator(&name, 0).await?;
            let response = client
                .call_version(coordinator, if is_modern { 5 } else { 3 }, &request)
                .await?;
            Some((response.topics[0].partitions[0].error_code, ()))
        })
        .await?;

        let committed = match fastrand::u8(..12) {
            // It is left to the timeout, or to the next start.
            0 => {
                pause(8000).await;
                return None;
            }
            choice => choice > 3,
        };
        note(if committed {
            Fate::InDoubt
        } else {
            Fate::NotAskedToCommit
        });
        let request = EndTxnRequest {
            transactional_id: id.clone(),
            producer_id,
            producer_epoch,
            committed,
        };
        let next = insist(client, repeated, async |client| {
            let coordinator = client.coordinator(id, 1).await?;
            let it = client
                .call_version(coordinator, if is_modern { 5 } else { 3 }, &request)
                .await?;
            Some((it.error_code, (it.producer_id, it.producer_epoch)))
        })
        .await?;
        note(if committed {
            Fate::Committed
        } else {
            Fate::NotAskedToCommit
        });
        if is_modern {
            self.identity = Some(next);
            self.sequences.clear();
        } else if *repeated || client.cluster.net.state().repeated_calls > repeated_calls {
            // In the older protocol a late copy of a request cannot be told from the next transaction's.
            self.identity = None;
        }
        Some(())
    }
}

/// Reads as a consumer does. Returns the names, the next offset and the high watermark.
async fn read(
    client: &mut Client,
    ledger: &Ledger,
    node: i32,
    partition: i32,
    mut offset: i64,
) -> Option<(Vec<String>, i64, i64)> {
    let data = client
        .fetch(node, TOPIC, partition, offset, READ_COMMITTED)
        .await;
    let data = data.filter(|data| data.error_code == ErrorCode::NONE)?;
    let (mut ahead, mut aborting, mut names) = (
        data.aborted_transactions.clone()?,
        BTreeSet::new(),
        Vec::new(),
    );
    for batch in batches(&data) {
        let header = batch.header;
        offset = header.next_offset();
        assert!(offset <= data.last_stable_offset);
        aborting.extend(
            ahead
                .extract_if(.., |it| it.first_offset < offset)
                .map(|it| it.producer_id),
        );
        match Marker::read(&header, &batch.body) {
            Some(marker) if !marker.commits => drop(aborting.remove(&header.producer_id)),
            None if !aborting.contains(&header.producer_id) => {
                names.extend(values(&batch).into_iter().map(|it| it.1))
            }
            _ => {}
        }
    }
    for name in &names {
        let fate = ledger.attempts.borrow()[name].fate;
        assert_ne!(
            fate,
            Fate::NotAskedToCommit,
            "node {node} showed {name} in partition {partition}"
        );
        ledger.seen.borrow_mut().insert((partition, name.clone()));
    }
    Some((names, offset, data.high_watermark))
}

/// Whether the transaction's offset is committed. `None` while that is unstable or unknown.
async fn has_offset(client: &mut Client, name: &str) -> Option<bool> {
    let topics = vec![OffsetFetchRequestTopic {
        name: TOPIC.into(),
        partition_indexes: vec![0],
    }];
    let request = OffsetFetchRequest {
        group_id: name.into(),
        topics: Some(topics),
        require_stable: true,
        ..Default::default()
    };
    let coordinator = client.coordinator(name, 0).await?;
    let response = client.call(coordinator, &request).await?;
    let found = response.topics.first().map(|topic| &topic.partitions[0]);
    found
        .filter(|it| it.error_code == ErrorCode::NONE)
        .map(|it| it.committed_offset == 1)
}

pub async fn check(client: &mut Client, ledger: &Ledger) {
    let mut expected = BTreeMap::<i32, BTreeSet<String>>::new();
    for (name, attempt) in ledger.attempts.take() {
        let is_committed =
            eventually("stable offsets", async || has_offset(client, &name).await).await;
        let is_allowed =
            attempt.fate == Fate::InDoubt || is_committed == (attempt.fate == Fate::Committed);
        assert!(is_allowed, "the offset of {name} goes against {attempt:?}");
        for partition in attempt.partitions.iter().filter(|_| is_committed) {
            expected.entry(*partition).or_default().insert(name.clone());
        }
        ledger.attempts.borrow_mut().insert(name, attempt);
    }
    for partition in 0..PARTITIONS {
        let expected = expected.remove(&partition).unwrap_or_default();
        let read_all = async || {
            let (replicas, mut logs) = (
                client.describe(TOPIC, partition).await?.replica_nodes,
                Vec::new(),
            );
            for node in replicas {
                let (mut log, mut offset) = (Vec::new(), 0);
                loop {
                    let (names, next, high_watermark) =
                        read(client, ledger, node, partition, offset).await?;
                    log.extend(names);
                    if next >= high_watermark {
                        break;
                    }
                    offset = Some(next).filter(|next| *next > offset)?;
                }
                logs.push(Some(log).filter(|log| log.len() >= expected.len())?);
            }
            Some(logs)
        };
        for mut log in
            eventually("every commit to show, and no transaction to hang", read_all).await
        {
            log.sort();
            assert!(
                log.iter().eq(&expected),
                "partition {partition} shows {log:?}, not {expected:?}"
            );
        }
        let seen = ledger.seen.borrow();
        let mut vanished = seen
            .iter()
            .filter(|(at, name)| *at == partition && !expected.contains(name));
        assert_eq!(vanished.next(), None);
    }
}
