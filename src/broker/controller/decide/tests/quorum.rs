//! Retiring nodes, and refounding a cluster.

use std::collections::BTreeMap;

use ringlane_metadata::Partition;
use ringlane_protocol::messages::*;
use ringlane_protocol::{ErrorCode, Timestamp};
use ringlane_schema::cluster::{BrokerState, LogEndT, MetadataRecordT, VersionRangeT};

use super::*;
use crate::controller::decide::{HeldLog, Member, Quorum, Refounding, founding_of, refounded_term};

/// Nodes 1 to `voters` vote. Directory 0 is each node's first.
fn node(id: i32, directory: u64, voters: i32) -> Broker {
    Broker {
        is_voter: id <= voters,
        versions: Some(VersionRangeT::OWN),
        ..broker(NodeId(id), directory)
    }
}

/// At version 1, with every node live, and a topic `t` with these replicas.
fn cluster(nodes: i32, voters: i32, replicas: &[&[i32]]) -> Image {
    let mut draft = draft(
        &Image::empty(NodeId(1), Default::default()),
        (1..=nodes).map(NodeId).collect(),
    );
    for id in 1..=nodes {
        register(&mut draft, node(id, 0, voters), None).unwrap();
        draft.set_broker_state(NodeId(id), BrokerState::Live);
    }
    let assignment = |(partition_index, nodes): (i32, &&[i32])| CreatableReplicaAssignment {
        partition_index,
        broker_ids: nodes.to_vec(),
    };
    let topic = CreatableTopic {
        name: "t".into(),
        num_partitions: -1,
        replication_factor: -1,
        assignments: (0..).zip(replicas).map(assignment).collect(),
        ..Default::default()
    };
    if !replicas.is_empty() {
        draft.finish(|it| {
            it.create_topics(CreateTopicsRequest {
                topics: vec![topic],
                ..Default::default()
            })
        });
    }
    draft.image.index = 10;
    draft.image
}

/// A round in which the nodes in `down` are fenced, and Raft has yet to promote those in `learners`.
fn round(image: &Image, down: &[i32], learners: &[i32]) -> Draft {
    let member = |broker: &std::sync::Arc<Broker>| Member {
        id: broker.member,
        votes: broker.is_voter && !learners.contains(&broker.id.0),
        last_index: image.index,
        heard_at: None,
    };
    let present = image.brokers.keys().filter(|it| !down.contains(&it.0));
    let context = ControllerContext {
        present: present.copied().collect(),
        quorum: Quorum {
            term: 1,
            members: image.brokers.values().map(member).collect(),
        },
        ..ControllerContext::default()
    };
    let mut draft = Draft::new(image, Rc::new(context));
    for &node in down {
        draft.set_broker_state(NodeId(node), BrokerState::Fenced);
    }
    draft.reconcile_all();
    draft
}

fn upgraded(image: &Image) -> Image {
    let mut draft = round(image, &[], &[]);
    draft.raise_version();
    draft.image
}

fn retire(draft: &mut Draft, broker_id: i32, is_forced: bool) -> Result<(), String> {
    let response = draft.finish(|it| {
        it.unregister(UnregisterBrokerRequest {
            broker_id,
            is_forced,
        })
    });
    response.error_message.map_or(Ok(()), Err)
}

/// Why a directory that has been in the cluster is refused.
fn refusal(draft: &mut Draft, broker: Broker) -> String {
    let registration = RegistrationT {
        broker: Box::new(broker.into()),
        ..RegistrationT::default()
    };
    match draft.decide(ControllerRequest::Registration(Box::new(registration))) {
        ControllerResponse::ErrorResponse(it)
            if it.code == ErrorCode::BROKER_ID_NOT_REGISTERED.0 =>
        {
            it.message
        }
        other => panic!("{other:?}"),
    }
}

fn partition(image: &Image, index: usize) -> Partition {
    Partition::clone(&image.topic("t").unwrap().partitions[index])
}

#[test]
fn a_directory_that_was_retired_at_version_1_is_refused_with_no_record_of_it() {
    let mut draft = round(&cluster(4, 4, &[]), &[], &[]);
    retire(&mut draft, 4, false).unwrap();
    assert!(!(draft.records.iter()).any(|it| matches!(it, MetadataRecordT::Exclusion(_))));
    assert!(refusal(&mut draft, node(4, 0, 4)).contains("node 4 has been retired"));
    register(&mut draft, node(4, 1, 4), None).unwrap();
}

#[test]
fn a_retired_directory_stays_refused_after_a_snapshot_and_once_its_id_is_used_again() {
    let mut draft = round(&upgraded(&cluster(4, 4, &[])), &[], &[]);
    retire(&mut draft, 4, false).unwrap();
    register(&mut draft, node(4, 1, 4), None).unwrap();
    let mut draft = round(&restored(&draft.image), &[4], &[]);
    assert!(refusal(&mut draft, node(4, 0, 4)).contains("an empty --data-dir"));
    // One that was only replaced may be the better copy.
    register(&mut draft, node(3, 1, 4), None).unwrap_err();
    draft.set_broker_state(NodeId(3), BrokerState::Fenced);
    register(&mut draft, node(3, 1, 4), None).unwrap();
    register(&mut draft, node(3, 0, 4), None).unwrap();
}

#[test]
fn a_voter_retires_without_force_only_if_the_rest_survive_one_more_failure() {
    let cases: [(i32, &[i32], &[i32], bool); 9] = [
        (2, &[], &[], false),
        (3, &[], &[], false),
        (3, &[2], &[], false),
        (4, &[], &[], true),
        (4, &[2], &[], true),
        (4, &[3], &[], false),
        (4, &[], &[4], false),
        (5, &[], &[], true),
        (5, &[3], &[], false),
    ];
    for (voters, down, learners, is_safe) in cases {
        let image = upgraded(&cluster(voters, voters, &[]));
        let mut draft = round(&image, down, learners);
        let outcome = retire(&mut draft, 2, false);
        assert_eq!(outcome.is_ok(), is_safe, "{voters} {down:?} {learners:?}");
        if let Err(message) = outcome {
            assert!(message.contains("retire 2 --force"), "{message}");
            assert!(
                draft.image.brokers.contains_key(&NodeId(2)) && draft.image.exclusions.is_empty()
            );
            retire(&mut draft, 2, true).unwrap();
        }
    }
}

#[test]
fn force_does_not_give_up_the_majority_and_a_plain_broker_needs_none() {
    let mut draft = round(&upgraded(&cluster(4, 3, &[])), &[3], &[]);
    assert!(
        retire(&mut draft, 2, true)
            .unwrap_err()
            .contains("no majority")
    );
    retire(&mut draft, 4, false).unwrap();
}

#[test]
fn a_dead_node_with_replicas_needs_force_unless_its_partitions_have_one_to_spare() {
    let cases: [(&[i32], bool); 3] = [(&[4], false), (&[1, 2, 4], false), (&[1, 2, 3, 4], true)];
    for (replicas, is_safe) in cases {
        let mut draft = round(&upgraded(&cluster(4, 3, &[replicas])), &[4], &[]);
        let outcome = retire(&mut draft, 4, false);
        assert_eq!(outcome.is_ok(), is_safe, "{replicas:?}");
        assert!(outcome.err().is_none_or(|it| it.contains("t-0 would have")));
    }
}

/// On node 1, whose logs of the partitions in `held` end in epoch 7, at offset 100.
fn refound(image: &Image, held: &[usize], intact: &[i32], now_ms: i64) -> Image {
    let log = |&index: &usize| {
        let end = LogEndT {
            epoch: 7,
            offset: 100,
        };
        (
            partition(image, index).key(),
            HeldLog {
                slot: 5,
                end: (&end).into(),
            },
        )
    };
    let refounding = Refounding {
        image,
        last_index: image.index,
        held: &BTreeMap::from_iter(held.iter().map(log)),
        intact: &intact.iter().copied().map(NodeId).collect(),
        now_ms: Timestamp(now_ms),
    };
    restored(&refounding.image())
}

/// The node registers, as asked with its log of `t`'s first partition, and becomes live.
fn come_back(image: &Image, broker: Broker, offset: i64) -> Image {
    let id = broker.id;
    let mut draft = draft(image, image.brokers.keys().copied().collect());
    if let Err(response) = register(&mut draft, broker.clone(), None) {
        assert!(matches!(response, ControllerResponse::StaleBrokerEpoch(it) if it.wants_logs));
        let log = RecoveredLogT {
            partition: partition(image, 0).key().into(),
            end: LogEndT { epoch: 7, offset },
        };
        register(&mut draft, broker, Some(vec![log])).unwrap();
    }
    draft.set_broker_state(id, BrokerState::Live);
    draft.reconcile_all();
    draft.image
}

#[test]
fn a_survivor_that_was_out_of_sync_leads_alone_and_the_lost_replicas_are_added_again() {
    let before = round(&cluster(3, 3, &[&[2, 3, 1], &[2, 3, 1]]), &[1], &[]).image;
    assert!(!partition(&before, 0).is_candidate(NodeId(1)));
    let after = come_back(&refound(&before, &[0], &[], 0), node(1, 0, 3), 100);
    for index in 0..2 {
        let it = partition(&after, index);
        assert!(it.is_led_by(NodeId(1)) && it.has_min_isr());
        assert_eq!(
            (
                NodeId::to_raw_list(&it.adding_replicas),
                NodeId::to_raw_list(&it.target_replicas)
            ),
            (vec![2, 3], vec![2, 3, 1])
        );
    }
    let voters = after.brokers.values().filter(|it| it.is_voter);
    assert_eq!(Vec::from_iter(voters.map(|it| it.id.0)), [1]);

    let mut draft = round(&after, &[], &[]);
    assert!(refusal(&mut draft, node(2, 0, 3)).contains("refounded without"));
    register(&mut draft, node(2, 1, 3), None).unwrap();
    assert!(draft.image.brokers[&NodeId(2)].is_voter);
}

#[test]
fn of_the_replicas_that_are_left_the_longest_leads_once_they_have_been_compared() {
    // Node 4 is a plain broker, or a voter that is said to be intact.
    for (voters, intact) in [(3, &[][..]), (4, &[4])] {
        for (offset, leader) in [(99, 1), (101, 4)] {
            let before = cluster(4, voters, &[&[1, 2, 4]]);
            let alone = come_back(&refound(&before, &[0], intact, 0), node(1, 0, voters), 100);
            assert_eq!(partition(&alone, 0).leader, None);
            let both = come_back(&alone, node(4, 0, voters), offset);
            assert_eq!(partition(&both, 0).leader, Some(NodeId(leader)));
        }
    }
}

#[test]
fn a_log_that_the_last_entries_moved_off_the_survivor_is_kept() {
    let after = refound(&cluster(3, 3, &[&[2, 3], &[2, 3]]), &[0], &[], 0);
    let after = come_back(&after, node(1, 0, 3), 100);
    let (held, lost) = (partition(&after, 0), partition(&after, 1));
    assert_eq!(
        (held.leader, held.slot_on(NodeId(1))),
        (Some(NodeId(1)), Some(5))
    );
    assert!(lost.leader.is_none() && lost.isr.is_empty());
}

#[test]
fn counters_pass_those_of_the_lost_quorum_and_of_a_refounding_that_was_missed() {
    const NOW_MS: i64 = 1_800_000_000_000;
    let stale = cluster(3, 3, &[&[1, 2, 3]]);
    let counters = |image: &Image| {
        let epoch = partition(image, 0).leader_epoch.0.into();
        [image.index as i64, image.producer_ids_end, epoch]
    };
    let is_far_past = |new: &Image, old: &Image, by: i64| {
        (counters(new).into_iter().zip(counters(old))).all(|(new, old)| new > old + by)
    };
    for now_ms in [0, NOW_MS] {
        let first = refound(&stale, &[0], &[], now_ms);
        assert!(is_far_past(&first, &stale, 1_000_000));
        let again = refound(&first, &[0], &[], 0);
        assert!(is_far_past(&again, &first, 1_000_000));
        assert_eq!(partition(&again, 0).isr, [NodeId(1)]);
    }
    let [first, next_day] = [0, 86_400_000].map(|ms| refound(&stale, &[0], &[], NOW_MS + ms));
    assert!(is_far_past(&next_day, &first, 1000));
    let term = refounded_term(9, Timestamp(NOW_MS));
    assert!(founding_of(9) < founding_of(term));
    assert!(founding_of(term + 9) < founding_of(refounded_term(term + 9, Timestamp(0))));
}
