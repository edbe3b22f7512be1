//! Listing, describing and deleting, and what the host is given to route and to refuse calls with.

use ringlane_protocol::ErrorCode;
use ringlane_protocol::messages::*;

use super::host::{Host, call};
use super::requests::*;
use crate::group::ReplayError;
use crate::{GroupCoordinator, Reply, Request, partition_for};

fn describe(ids: &[&str]) -> DescribeGroupsRequest {
    DescribeGroupsRequest {
        groups: strings(ids),
        ..Default::default()
    }
}

fn describe_consumer(ids: &[&str]) -> ConsumerGroupDescribeRequest {
    ConsumerGroupDescribeRequest {
        group_ids: strings(ids),
        ..Default::default()
    }
}

fn delete(ids: &[&str]) -> DeleteGroupsRequest {
    DeleteGroupsRequest {
        groups_names: strings(ids),
    }
}

/// A stable classic group "g", a stable consumer group "c", and "o", which has only offsets.
fn three_groups() -> Host {
    let mut host = Host::new(&[("t", 2)]);
    host.form([static_join("", "i")]);
    host.step(ConsumerGroupHeartbeatRequest {
        group_id: "c".into(),
        ..enter("a", &["t"])
    });
    host.ask(OffsetCommitRequest {
        group_id: "o".into(),
        ..commit("", -1, &named("t", 0..2), 1)
    });
    host
}

#[test]
fn groups_are_listed_by_state_and_type_in_any_case() {
    let mut host = three_groups();
    let mut list = |states: &[&str], types: &[&str]| -> String {
        let request = ListGroupsRequest {
            states_filter: strings(states),
            types_filter: strings(types),
        };
        host.ask(request)
            .groups
            .into_iter()
            .map(|group| group.group_id)
            .collect()
    };
    assert_eq!(list(&[], &[]), "cgo");
    assert_eq!(list(&["STABLE ", "nonsense"], &[]), "cg");
    assert_eq!(list(&[], &["Classic"]), "go");
    assert_eq!(list(&["empty"], &["consumer"]), "");
    assert_eq!(list(&[], &["share"]), "");
}

#[test]
fn a_classic_group_is_described_with_its_members_metadata_and_assignments() {
    let mut host = three_groups();
    let group = host.ask(describe(&[GROUP])).groups.remove(0);
    assert_eq!(
        [group.group_state, group.protocol_type, group.protocol_data],
        ["Stable", "consumer", "range"]
    );
    let member = &group.members[0];
    assert_eq!(
        [&member.client_id, &member.client_host],
        ["client", "/127.0.0.1"]
    );
    assert_eq!(member.group_instance_id.as_deref(), Some("i"));
    assert_eq!(member.member_metadata, join("").protocols[0].metadata);
    assert_eq!(member.member_assignment, assignment(&named("t", [0])));
}

#[test]
fn a_consumer_group_is_described_with_what_members_have_and_should_have() {
    let mut host = Host::new(&[("t", 2)]);
    host.step(enter("a", &["t", "absent", "t"]));
    host.step(enter("b", &["t"]));
    let group = host.ask(describe_consumer(&[GROUP])).groups.remove(0);
    assert_eq!(
        (
            &*group.group_state,
            group.group_epoch,
            group.assignment_epoch
        ),
        ("Reconciling", 3, 3)
    );
    let a = &group.members[0];
    assert_eq!((a.member_epoch, a.member_type), (2, 1));
    assert_eq!(a.subscribed_topic_names, ["absent", "t"]);
    let (has, should) = (
        &a.assignment.topic_partitions[0],
        &a.target_assignment.topic_partitions[0],
    );
    assert_eq!(
        (&*has.topic_name, &*has.partitions, &*should.partitions),
        ("t", &[0, 1][..], &[0][..])
    );
}

#[test]
fn each_describe_api_disowns_the_other_kind_of_group() {
    let mut host = three_groups();
    for (version, error) in [(5, ErrorCode::NONE), (6, ErrorCode::GROUP_ID_NOT_FOUND)] {
        for group in host.ask_at(version, describe(&["c", "absent"])).groups {
            assert_eq!((group.error_code, &*group.group_state), (error, "Dead"));
        }
    }
    for group in host.ask(describe_consumer(&[GROUP, "absent"])).groups {
        assert_eq!(group.error_code, ErrorCode::GROUP_ID_NOT_FOUND);
    }
}

#[test]
fn only_a_group_without_members_can_be_deleted_and_nothing_of_it_remains() {
    let mut host = three_groups();
    let mut error_codes = |ids| -> Vec<_> {
        host.ask(delete(ids))
            .results
            .iter()
            .map(|it| it.error_code)
            .collect()
    };
    assert_eq!(error_codes(&["g", "c"]), [ErrorCode::NON_EMPTY_GROUP; 2]);
    assert_eq!(
        error_codes(&["o", "absent"]),
        [ErrorCode::NONE, ErrorCode::GROUP_ID_NOT_FOUND]
    );
    host.advance(CONSUMER_SESSION_MS);
    host.ask(delete(&["g", "c"]));
    host.compact_fully();
    assert_eq!((host.log.len(), host.coordinator.held_bytes()), (0, 0));
}

#[test]
fn groups_go_to_the_partitions_that_kafka_picks() {
    // Java's hashes are 99162322, -2147483648, -782153014 and 1772899.
    let ids = ["hello", "polygenelubricants", "Hello, World!?", "😀"];
    assert_eq!(ids.map(|id| partition_for(id, 50)), [22, 0, 14, 49]);
}

#[test]
fn a_call_for_many_groups_is_split_by_partition_and_answered_in_its_own_order() {
    let ids = ["o", "g", "absent", "c", "x", "y"];
    let mut fetch_all = fetch();
    fetch_all.groups = (ids.iter())
        .map(|id| OffsetFetchRequestGroup {
            group_id: id.to_string(),
            topics: None,
            ..Default::default()
        })
        .collect();
    let requests: [(i16, Request); 4] = [
        (9, fetch_all.into()),
        (6, describe(&ids).into()),
        (1, describe_consumer(&ids).into()),
        (2, delete(&ids).into()),
    ];
    let answer = |host: &mut Host, call| {
        let context = host.world.context(0);
        host.coordinator
            .handle(0, call, &context)
            .replies
            .remove(0)
            .1
    };
    for (version, request) in requests {
        let whole = call(version, request);
        let (parts, gather) = whole.clone().split(4);
        assert!((2..ids.len()).contains(&parts.len()));
        let mut host = three_groups();
        let replies = parts
            .into_iter()
            .map(|(_, part)| answer(&mut host, part))
            .collect();
        assert_eq!(gather.merge(replies), answer(&mut three_groups(), whole));
    }
}

#[test]
fn a_list_leaves_out_partitions_led_elsewhere_but_not_those_still_loading() {
    for partitions in [1, 3] {
        let cases = [
            (ErrorCode::NOT_COORDINATOR, ErrorCode::NONE),
            (
                ErrorCode::COORDINATOR_LOAD_IN_PROGRESS,
                ErrorCode::COORDINATOR_LOAD_IN_PROGRESS,
            ),
        ];
        for (error, error_code) in cases {
            let (parts, gather) = call(5, ListGroupsRequest::default()).split(partitions);
            let merged = gather.merge(parts.iter().map(|(_, part)| part.refuse(error)).collect());
            assert_eq!(
                merged,
                ListGroupsResponse {
                    error_code,
                    ..Default::default()
                }
                .into()
            );
        }
    }
}

#[test]
fn while_loading_each_call_gets_an_answer_that_clients_survive() {
    let mut host = Host::new(&[("t", 1)]);
    host.coordinator = GroupCoordinator::new(1);
    let loading = ErrorCode::COORDINATOR_LOAD_IN_PROGRESS;
    assert_eq!(host.ask_at(0, join("")).error_code, loading);
    assert_eq!(
        host.ask(sync("a", 1, &[])).error_code,
        ErrorCode::REBALANCE_IN_PROGRESS
    );
    assert_eq!(host.ask(heartbeat("a", 1)).error_code, ErrorCode::NONE);
    assert_eq!(host.ask(enter("a", &[])).error_code, loading);
    assert_eq!(host.try_commit("", -1, 0), loading);
    assert_eq!(host.ask(fetch()).groups[0].error_code, loading);
    assert_eq!(host.ask_at(7, fetch()).error_code, loading);
    assert_eq!(host.ask(delete(&[GROUP])).results[0].error_code, loading);
    assert!(host.log.is_empty());
}

#[test]
fn a_reply_that_fails_shows_nothing_uncommitted() {
    let mut host = Host::new(&[("t", 1)]);
    let error = ErrorCode::COORDINATOR_NOT_AVAILABLE;
    let requests: [Request; 3] = [
        commit("", -1, &named("t", [0]), 1).into(),
        fetch().into(),
        enter("a", &["t"]).into(),
    ];
    for request in requests {
        let call = call(9, request);
        let context = host.world.context(0);
        let mut reply = host
            .coordinator
            .handle(0, call.clone(), &context)
            .replies
            .remove(0)
            .1;
        reply.fail(error);
        match (reply, call.refuse(error)) {
            (Reply::OffsetFetch(failed), Reply::OffsetFetch(refused)) => {
                assert_eq!(failed.groups, refused.groups)
            }
            (failed, refused) => assert_eq!(failed, refused),
        }
    }
}

#[test]
fn a_damaged_or_newer_record_is_an_error_and_never_a_panic() {
    let mut coordinator = GroupCoordinator::new(0);
    assert!(matches!(
        coordinator.replay(&[], None),
        Err(ReplayError::Key)
    ));
    assert!(matches!(
        coordinator.replay(&[99, 0, 0], None),
        Err(ReplayError::Unknown(_))
    ));
    for record in three_groups().log {
        let (key, value) = (record.key, record.value.unwrap());
        assert!(coordinator.replay(&key[..3], Some(&value)).is_err());
        assert!(coordinator.replay(&key, Some(&value[..4])).is_err());
        for position in 0..value.len() {
            let mut damaged = value.clone();
            damaged[position] ^= 0x81;
            // Checksums catch this before it gets here, and some changes make another valid record.
            drop(coordinator.replay(&key, Some(&damaged)));
        }
    }
}
