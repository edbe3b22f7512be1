use ringlane_protocol::ErrorCode;
use ringlane_protocol::batch::Serial;
use ringlane_protocol::messages::*;
use uuid::Uuid;

use super::host::Host;
use super::requests::*;
use crate::{CompleteTransaction, TxnOffsetCommit};

const RETENTION_MS: u64 = 60_000;

/// Keeps offsets for a minute and looks for expired ones every second.
fn forgetful() -> Host {
    let mut host = Host::new(&[("t", 2), ("u", 1)]);
    host.world.settings.offsets_retention_minutes = 1;
    host.world.settings.offsets_retention_check_interval_ms = 1000;
    host.restart();
    host
}

fn one_of_each() -> Named {
    &named("t", [0]) | &named("u", [0])
}

fn fetch_listed(name: &str, topic_id: Uuid, indexes: &[i32]) -> OffsetFetchRequest {
    let mut request = fetch();
    let (name, partition_indexes) = (name.to_owned(), indexes.to_vec());
    request.topics = Some(vec![OffsetFetchRequestTopic {
        name: name.clone(),
        partition_indexes: partition_indexes.clone(),
    }]);
    request.groups[0].topics = Some(vec![OffsetFetchRequestTopics {
        name,
        topic_id,
        partition_indexes,
    }]);
    request
}

fn delete(host: &mut Host, topic: &str) -> ErrorCode {
    let partitions = vec![OffsetDeleteRequestPartition { partition_index: 0 }];
    let topics = vec![OffsetDeleteRequestTopic {
        name: topic.into(),
        partitions,
    }];
    let response = host.ask(OffsetDeleteRequest {
        group_id: GROUP.into(),
        topics,
    });
    response
        .topics
        .first()
        .map_or(response.error_code, |topic| topic.partitions[0].error_code)
}

#[test]
fn a_commit_comes_back_whole_in_every_version_after_a_restart() {
    let mut host = Host::new(&[("t", 2)]);
    let mut request = commit("", -1, &named("t", [0]), i64::MAX);
    let partition = &mut request.topics[0].partitions[0];
    (
        partition.committed_leader_epoch,
        partition.committed_metadata,
    ) = (5, Some("né".into()));
    host.ask(request);
    host.compact_fully();
    host.restart();
    for version in 1..=10 {
        let response = host.ask_at(version, fetch_listed("t", host.world.id("t"), &[1, 0]));
        macro_rules! fields {
            ($topic:expr) => {
                ($topic.partitions.iter())
                    .map(|it| {
                        (
                            it.error_code,
                            it.committed_offset,
                            it.committed_leader_epoch,
                            it.metadata.as_deref(),
                        )
                    })
                    .collect()
            };
        }
        let fetched: Vec<_> = match version {
            ..8 => fields!(response.topics[0]),
            _ => fields!(response.groups[0].topics[0]),
        };
        let epoch = if version < 5 { -1 } else { 5 };
        assert_eq!(
            fetched,
            [
                (ErrorCode::NONE, -1, -1, Some("")),
                (ErrorCode::NONE, i64::MAX, epoch, Some("né"))
            ]
        );
    }
}

#[test]
fn a_group_that_does_not_exist_has_no_offsets_and_is_not_created_by_a_fetch() {
    let mut host = Host::new(&[]);
    let response = host.ask_at(7, fetch_listed("t", Uuid::nil(), &[0]));
    let partition = &response.topics[0].partitions[0];
    assert_eq!(
        (partition.committed_offset, partition.error_code),
        (-1, ErrorCode::NONE)
    );
    assert!(host.offsets().is_empty());
    assert_eq!(host.state(), "none");
}

#[test]
fn version_10_goes_by_topic_id() {
    let mut host = Host::new(&[("t", 1)]);
    for (id, error) in [
        (host.world.id("t"), ErrorCode::NONE),
        (Uuid::max(), ErrorCode::UNKNOWN_TOPIC_ID),
    ] {
        let mut request = commit("", -1, &named("", [0]), 3);
        request.topics[0].topic_id = id;
        let topic = host.ask_at(10, request).topics.remove(0);
        assert_eq!(
            (topic.topic_id, topic.partitions[0].error_code),
            (id, error)
        );
        let fetched = host.ask_at(10, fetch_listed("", id, &[0]));
        assert_eq!(fetched.groups[0].topics[0].partitions[0].error_code, error);
    }
    assert_eq!(host.offsets(), [(("t".into(), 0), 3)]);
}

#[test]
fn each_partition_of_a_commit_gets_its_own_error_code() {
    let mut host = Host::new(&[("t", 2)]);
    let mut request = commit("", -1, &(&named("s", [0]) | &named("t", -1..3)), 1);
    request.topics[2].partitions[0].committed_metadata = Some("x".repeat(4097));
    request.topics[3].partitions[0].committed_metadata = Some("x".repeat(4096));
    let errors: Vec<_> = host
        .ask(request)
        .topics
        .iter()
        .map(|it| it.partitions[0].error_code)
        .collect();
    let unknown = ErrorCode::UNKNOWN_TOPIC_OR_PARTITION;
    assert_eq!(
        errors,
        [
            unknown,
            unknown,
            ErrorCode::OFFSET_METADATA_TOO_LARGE,
            ErrorCode::NONE,
            unknown
        ]
    );
    assert_eq!(host.offsets(), [(("t".into(), 1), 1)]);
}

#[test]
fn an_outsider_may_commit_only_while_the_group_has_no_members() {
    let mut host = Host::new(&[("t", 1)]);
    assert_eq!(host.try_commit("x", 1, 0), ErrorCode::GROUP_ID_NOT_FOUND);
    let old = host.ask_at(8, commit("x", 1, &named("t", [0]), 1));
    assert_eq!(
        old.topics[0].partitions[0].error_code,
        ErrorCode::ILLEGAL_GENERATION
    );
    assert_eq!(host.try_commit("", -1, 0), ErrorCode::NONE);
    let [a] = host.form([join("")]);
    assert_eq!(host.try_commit("", -1, 0), ErrorCode::UNKNOWN_MEMBER_ID);
    host.ask(leave(&a, None));
    assert_eq!(host.try_commit("", -1, 0), ErrorCode::NONE);
}

#[test]
fn offsets_can_be_deleted_unless_a_member_may_be_reading_their_topic() {
    let joins: [fn(&mut Host); 2] = [
        |host| drop(host.form([join("")])),
        |host| drop(host.step(enter("a", &["t"]))),
    ];
    for join in joins {
        let mut host = forgetful();
        assert_eq!(delete(&mut host, "t"), ErrorCode::GROUP_ID_NOT_FOUND);
        host.ask(commit("", -1, &one_of_each(), 1));
        join(&mut host);
        assert_eq!(delete(&mut host, "t"), ErrorCode::GROUP_SUBSCRIBED_TO_TOPIC);
        assert_eq!(
            delete(&mut host, "s"),
            ErrorCode::UNKNOWN_TOPIC_OR_PARTITION
        );
        assert_eq!(delete(&mut host, "u"), ErrorCode::NONE);
        host.restart();
        assert_eq!(host.offsets(), [(("t".into(), 0), 1)]);
    }
    let mut host = forgetful();
    host.form([JoinGroupRequest {
        protocol_type: "connect".into(),
        ..join("")
    }]);
    assert_eq!(delete(&mut host, "u"), ErrorCode::NON_EMPTY_GROUP);
}

#[test]
fn a_deleted_topics_offsets_are_hidden_at_once_and_soon_erased() {
    let mut host = Host::new(&[("t", 1), ("u", 1)]);
    host.ask(commit("", -1, &one_of_each(), 1));
    host.delete_topic("t");
    host.set_topic("t", 1);
    assert_eq!(host.offsets(), [(("u".into(), 0), 1)]);
    let listed = host.ask_at(7, fetch_listed("t", Uuid::nil(), &[0]));
    assert_eq!(listed.topics[0].partitions[0].committed_offset, -1);
    host.advance(1000);
    host.compact_fully();
    assert_eq!(host.log.len(), 2, "the group and one offset");
}

#[test]
fn an_outsiders_offsets_expire_one_by_one_and_take_the_group_with_them() {
    let mut host = forgetful();
    host.try_commit("", -1, 0);
    host.advance(5000);
    host.try_commit("", -1, 1);
    host.advance(RETENTION_MS - 5001);
    assert_eq!(host.offsets().len(), 2);
    host.advance(1);
    assert_eq!(host.offsets(), [(("t".into(), 1), 7)]);
    host.advance(5000);
    host.compact_fully();
    assert_eq!((host.log.len(), host.coordinator.held_bytes()), (0, 0));
}

#[test]
fn offsets_do_not_expire_by_a_clock_that_is_unchecked_or_skewed() {
    use ringlane_metadata::ClockCheck::{Passed, Pending, Skewed};
    let mut host = forgetful();
    host.try_commit("", -1, 0);
    host.world.clock = Pending;
    host.try_commit("", -1, 1);
    for clock in [Pending, Skewed { by_ms: 1 << 30 }] {
        host.world.clock = clock;
        host.advance(2 * RETENTION_MS);
        assert_eq!(host.offsets().len(), 2);
    }
    // The second commit's time was unknown, so its retention starts now.
    host.world.clock = Passed;
    host.advance(RETENTION_MS / 2);
    assert_eq!(host.offsets(), [(("t".into(), 1), 7)]);
    host.restart();
    host.advance(RETENTION_MS);
    assert_eq!(host.offsets(), []);
}

#[test]
fn a_subscribed_topics_offsets_last_until_a_retention_after_the_last_member() {
    for is_classic in [true, false] {
        let mut host = forgetful();
        host.ask(commit("", -1, &one_of_each(), 1));
        let member = match is_classic {
            true => host.form([join("")])[0].clone(),
            false => host.ask(enter("a", &["t"])).member_id.unwrap(),
        };
        for _ in 0..2 * RETENTION_MS / 5000 {
            match is_classic {
                true => drop(host.ask(heartbeat(&member, 1))),
                false => drop(host.step(beat(&member, 2))),
            }
            host.advance(5000);
        }
        host.ask(leave(&member, None));
        host.restart();
        host.advance(RETENTION_MS - 1);
        assert_eq!(host.offsets(), [(("t".into(), 0), 1)]);
        host.advance(1);
        assert_eq!(host.state(), "none");
    }
}

#[test]
fn old_offsets_survive_a_rebalance_that_is_briefly_without_members() {
    let mut host = forgetful();
    let [a] = host.form([join("")]);
    host.try_commit(&a, 1, 0);
    for _ in 0..2 * RETENTION_MS / 5000 {
        host.ask(heartbeat(&a, 1));
        host.advance(5000);
    }
    assert_eq!(host.ask(join("")).error_code, ErrorCode::MEMBER_ID_REQUIRED);
    host.send(join(&a));
    host.ask(leave(&a, None));
    host.advance(1000);
    assert_eq!(host.state(), "classic PreparingRebalance");
    host.advance(2 * SESSION_MS);
    assert_eq!(host.offsets().len(), 1);
}

#[test]
fn an_old_client_chooses_its_own_retention() {
    let mut host = forgetful();
    host.ask_at(
        4,
        OffsetCommitRequest {
            retention_time_ms: 2000,
            ..commit("", -1, &named("t", [0]), 1)
        },
    );
    host.restart();
    host.advance(1999);
    assert_eq!(host.offsets().len(), 1);
    host.advance(1);
    assert!(host.offsets().is_empty());
}

#[test]
fn the_offsets_of_a_redrive_never_expire() {
    let mut host = forgetful();
    for group_id in ["jobs.redrive", "jobs"] {
        host.ask(OffsetCommitRequest {
            group_id: group_id.into(),
            ..commit("", -1, &named("t", [0]), 1)
        });
    }
    host.restart();
    host.advance(3 * RETENTION_MS);
    let left = host.ask(ListGroupsRequest::default()).groups;
    assert_eq!(
        Vec::from_iter(left.iter().map(|it| &it.group_id)),
        ["jobs.redrive"]
    );
}

fn commit_in_transaction(
    host: &mut Host,
    producer_id: i64,
    serial: i32,
    partition_index: i32,
    committed_offset: i64,
) {
    let partitions = vec![TxnOffsetCommitRequestPartition {
        partition_index,
        committed_offset,
        ..Default::default()
    }];
    let request = TxnOffsetCommitRequest {
        group_id: GROUP.into(),
        producer_id,
        topics: vec![TxnOffsetCommitRequestTopic {
            name: "t".into(),
            partitions,
            ..Default::default()
        }],
        ..Default::default()
    };
    let commit = TxnOffsetCommit {
        request,
        serial: Serial(serial),
        asked_at: host.world.context(0).now,
    };
    host.send_at(5, commit);
}

fn commit_transaction(host: &mut Host, producer_id: i64, serial: i32) {
    let end = CompleteTransaction {
        producer_id: ringlane_protocol::ProducerId(producer_id),
        serial: Serial(serial),
        commits: true,
    };
    host.send_at(0, end);
}

#[test]
fn offsets_whose_abort_was_lost_are_not_committed_by_the_producers_next_transaction() {
    let mut host = Host::new(&[("t", 2)]);
    (0..2).for_each(|number| commit_in_transaction(&mut host, 0, number, number, 5));
    commit_transaction(&mut host, 0, 1);
    assert_eq!(host.offsets(), [(("t".into(), 1), 5)]);
}

#[test]
fn the_later_txn_offset_commit_wins_though_the_clock_was_unchecked() {
    for order in [[1, 2], [2, 1]] {
        let mut host = Host::new(&[("t", 1)]);
        host.world.clock = ringlane_metadata::ClockCheck::Pending;
        commit_in_transaction(&mut host, 1, 0, 0, 10);
        host.advance(10);
        host.world.clock = ringlane_metadata::ClockCheck::Passed;
        commit_in_transaction(&mut host, 2, 0, 0, 20);
        (order.into_iter()).for_each(|producer_id| commit_transaction(&mut host, producer_id, 0));
        assert_eq!(host.offsets(), [(("t".into(), 0), 20)]);
    }
}
