use ringlane_protocol::ErrorCode;
use ringlane_protocol::messages::{ConsumerGroupHeartbeatRequest as Heartbeat, *};

use super::host::Host;
use super::requests::*;

/// "a" is at epoch 2 with all four partitions of "t", and "b" has joined at epoch 3 to take two.
fn contested() -> Host {
    let mut host = Host::new(&[("t", 4)]);
    assert_eq!(host.step(enter("a", &["t"])), (2, Some(named("t", 0..4))));
    assert_eq!(host.step(enter("b", &["t"])), (3, Some(Named::new())));
    host
}

/// Both are at epoch 3: "a" with partitions 0 and 1, and "b" with 2 and 3.
fn shared() -> Host {
    let mut host = contested();
    host.step(beat("a", 2));
    host.step(host.report("a", 2, &named("t", 0..2)));
    host.step(beat("b", 3));
    assert_eq!(host.state(), "consumer Stable");
    host
}

fn with_instance(request: Heartbeat) -> Heartbeat {
    Heartbeat {
        instance_id: Some("i".into()),
        ..request
    }
}

fn with_regex(pattern: &str, request: Heartbeat) -> Heartbeat {
    Heartbeat {
        subscribed_topic_regex: Some(pattern.into()),
        ..request
    }
}

#[test]
fn a_partition_is_handed_over_only_once_its_owner_reports_it_gone() {
    let mut host = contested();
    assert_eq!(host.step(beat("a", 2)), (2, Some(named("t", 0..2))));
    assert_eq!(host.step(beat("a", 2)), (2, None));
    assert_eq!(host.step(host.report("a", 2, &named("t", 0..3))), (2, None));
    assert_eq!(host.step(beat("b", 3)), (3, None));
    assert_eq!(host.state(), "consumer Reconciling");

    assert_eq!(host.step(host.report("a", 2, &named("t", 0..2))), (3, None));
    assert_eq!(host.step(beat("b", 3)), (3, Some(named("t", 2..4))));
    assert_eq!(host.state(), "consumer Stable");
}

#[test]
fn only_a_member_that_waits_for_partitions_is_told_to_ask_often() {
    let mut host = contested();
    host.world.group_settings.consumer_heartbeat_interval_ms = 7000;
    assert_eq!(host.ask(beat("a", 2)).heartbeat_interval_ms, 7000);
    assert_eq!(host.ask(beat("b", 3)).heartbeat_interval_ms, 500);
    host.step(host.report("a", 2, &named("t", 0..2)));
    assert_eq!(host.ask(beat("b", 3)).heartbeat_interval_ms, 7000);
}

#[test]
fn a_settled_members_heartbeats_write_nothing_and_a_full_one_gets_the_assignment_again() {
    let mut host = shared();
    let written = host.log.len();
    assert_eq!(host.step(beat("a", 3)), (3, None));
    let topic_partitions = Some(host.world.by_id(&named("t", 0..2)));
    let full = Heartbeat {
        member_epoch: 3,
        topic_partitions,
        ..enter("a", &["t"])
    };
    assert_eq!(host.step(full), (3, Some(named("t", 0..2))));
    host.set_topic("unrelated", 1);
    assert_eq!(host.step(beat("a", 3)), (3, None));
    assert_eq!(host.log.len(), written);
}

#[test]
fn the_previous_epoch_is_good_only_with_proof_that_nothing_revoked_is_still_owned() {
    let mut host = shared();
    for request in [
        beat("a", 2),
        host.report("a", 2, &named("t", 0..3)),
        host.report("a", 1, &named("t", 0..2)),
        beat("a", 4),
    ] {
        assert_eq!(host.ask(request).error_code, ErrorCode::FENCED_MEMBER_EPOCH);
    }
    assert_eq!(
        host.step(host.report("a", 2, &named("t", 0..2))),
        (3, Some(named("t", 0..2)))
    );
    // A fenced member rejoins, and nobody else is disturbed.
    assert_eq!(host.step(enter("a", &["t"])), (3, Some(named("t", 0..2))));
    assert_eq!(host.state(), "consumer Stable");
}

#[test]
fn the_partitions_of_a_member_that_leaves_or_falls_silent_go_to_the_rest() {
    let mut host = shared();
    assert_eq!(host.step(beat("b", -1)), (-1, None));
    assert_eq!(host.step(beat("a", 3)), (4, Some(named("t", 0..4))));

    let mut host = shared();
    host.advance(CONSUMER_SESSION_MS - 1);
    assert_eq!(host.step(beat("a", 3)), (3, None));
    host.advance(1);
    assert_eq!(host.step(beat("a", 3)), (4, Some(named("t", 0..4))));
    assert_eq!(
        host.ask(beat("b", 3)).error_code,
        ErrorCode::UNKNOWN_MEMBER_ID
    );
    host.step(beat("a", -1));
    assert_eq!(host.state(), "consumer Empty");
}

#[test]
fn a_member_that_clings_to_a_partition_is_removed_even_across_a_restart() {
    for restarts in [false, true] {
        let mut host = contested();
        host.step(beat("a", 2));
        if restarts {
            host.restart();
        }
        host.advance(REBALANCE_MS - 1);
        host.step(beat("a", 2));
        host.advance(1);
        assert_eq!(
            host.ask(beat("a", 2)).error_code,
            ErrorCode::UNKNOWN_MEMBER_ID
        );
        assert_eq!(host.step(beat("b", 3)), (4, Some(named("t", 0..4))));
    }
}

#[test]
fn a_burst_of_joins_shares_one_run_of_the_assignor() {
    let mut host = Host::new(&[("t", 4)]);
    host.world.group_settings.consumer_assignment_interval_ms = 1000;
    host.step(enter("a", &["t"]));
    for member in ["b", "c", "d"] {
        assert_eq!(host.step(enter(member, &["t"])), (2, Some(Named::new())));
    }
    host.advance(999);
    assert_eq!(host.step(beat("a", 2)), (2, None));
    assert_eq!(host.state(), "consumer Assigning");
    host.advance(1);
    assert_eq!(host.step(beat("a", 2)), (2, Some(named("t", [0]))));
}

#[test]
fn a_topic_that_is_dropped_from_a_subscription_is_revoked_before_the_assignor_runs() {
    let mut host = Host::new(&[("t", 1), ("u", 1)]);
    host.world.group_settings.consumer_assignment_interval_ms = 1000;
    host.step(enter("a", &["t", "u"]));
    let narrower = Heartbeat {
        subscribed_topic_names: Some(strings(&["u"])),
        ..beat("a", 2)
    };
    assert_eq!(host.step(narrower), (2, Some(named("u", [0]))));
}

#[test]
fn the_assignment_follows_topics_as_they_are_created_grown_and_deleted() {
    let mut host = Host::new(&[]);
    assert_eq!(host.step(enter("a", &["t"])), (2, Some(Named::new())));
    host.set_topic("t", 1);
    assert_eq!(host.step(beat("a", 2)), (3, Some(named("t", [0]))));
    host.set_topic("t", 2);
    host.restart();
    assert_eq!(host.step(beat("a", 3)), (4, Some(named("t", 0..2))));

    host.delete_topic("t");
    host.set_topic("t", 2);
    assert_eq!(host.step(beat("a", 4)), (4, Some(Named::new())));
    let response = host.ask(host.report("a", 4, &Named::new()));
    assert_eq!(
        response.assignment.unwrap().topic_partitions[0].topic_id,
        host.world.id("t")
    );
}

#[test]
fn a_regex_matches_whole_names_as_in_re2() {
    let cases: [(&str, &[&str]); 8] = [
        ("a", &["a"]),
        ("a|b", &["a"]),
        ("a.*", &["a", "a.b", "axb"]),
        ("(^a.b)|(^xa)", &["a.b", "axb", "xa"]),
        (r"\Qa.b\E", &["a.b"]),
        (r"(?i)\w\QA", &["xa"]),
        (r"a\\Q|a\.b", &["a.b"]),
        ("", &[]),
    ];
    for (pattern, matches) in cases {
        let mut host = Host::new(&[("a", 1), ("a.b", 1), ("axb", 1), ("xa", 1)]);
        let expected = matches.iter().flat_map(|topic| named(topic, [0])).collect();
        assert_eq!(
            host.step(with_regex(pattern, enter("m", &[]))).1,
            Some(expected),
            "{pattern}"
        );
    }
}

#[test]
fn a_regex_adds_to_the_names_picks_up_new_topics_and_ends_when_emptied() {
    let mut host = Host::new(&[("t", 1)]);
    host.step(with_regex("u.*", enter("a", &["t"])));
    host.set_topic("u1", 1);
    assert_eq!(
        host.step(beat("a", 2)),
        (3, Some(&named("t", [0]) | &named("u1", [0])))
    );
    assert_eq!(
        host.step(with_regex("", beat("a", 3))),
        (3, Some(named("t", [0])))
    );
}

#[test]
fn a_bad_regex_is_refused_with_its_fault() {
    let mut host = Host::new(&[]);
    let cases = [
        ("[a", "unclosed"),
        ("a)(b", "unopened"),
        ("a\\", "incomplete"),
        ("(a{1000}){1000}", "size limit"),
    ];
    for (pattern, fault) in cases {
        let response = host.ask(with_regex(pattern, enter("a", &[])));
        assert_eq!(response.error_code, ErrorCode::INVALID_REGULAR_EXPRESSION);
        assert!(response.error_message.unwrap().contains(fault), "{pattern}");
    }
    assert!(host.log.is_empty());
}

#[test]
fn a_static_member_that_leaves_for_a_while_keeps_its_partitions_for_one_session() {
    let mut host = Host::new(&[("t", 1), ("u", 1)]);
    host.step(with_instance(enter("a", &["t"])));
    host.step(enter("other", &["t"]));
    host.step(beat("a", 2));
    assert_eq!(
        host.ask(with_instance(enter("b", &["t"]))).error_code,
        ErrorCode::UNRELEASED_INSTANCE_ID
    );
    assert_eq!(host.step(with_instance(beat("a", -2))), (-2, None));
    assert_eq!(
        host.step(with_instance(enter("b", &["t"]))),
        (3, Some(named("t", [0])))
    );
    assert_eq!(
        host.ask(with_instance(beat("a", 3))).error_code,
        ErrorCode::FENCED_INSTANCE_ID
    );

    host.step(with_instance(beat("b", -2)));
    host.advance(CONSUMER_SESSION_MS - 1);
    assert_eq!(host.step(beat("other", 3)), (3, None));
    host.advance(1);
    assert_eq!(host.step(beat("other", 3)), (4, Some(named("t", [0]))));
}

#[test]
fn a_static_member_that_restarts_without_its_regex_loses_it() {
    let mut host = Host::new(&[("t", 1), ("u", 1)]);
    host.step(with_instance(with_regex("u", enter("a", &[]))));
    host.step(with_instance(beat("a", -2)));
    assert_eq!(
        host.step(with_instance(enter("b", &["t"]))).1,
        Some(named("t", [0]))
    );
}

#[test]
fn the_group_uses_the_assignor_that_most_members_ask_for() {
    let mut host = Host::new(&[("t", 2)]);
    let mut assignor_after = |member: &str, asked: Option<&str>| {
        host.step(Heartbeat {
            server_assignor: asked.map(String::from),
            ..enter(member, &["t"])
        });
        let request = ConsumerGroupDescribeRequest {
            group_ids: strings(&[GROUP]),
            ..Default::default()
        };
        host.ask(request).groups.remove(0).assignor_name
    };
    assert_eq!(assignor_after("a", None), "uniform");
    assert_eq!(assignor_after("b", Some("range")), "range");
    assert_eq!(assignor_after("c", Some("uniform")), "uniform");
}

#[test]
fn in_version_0_the_coordinator_chooses_the_member_id() {
    let mut host = Host::new(&[("t", 1)]);
    let member = host.ask_at(0, enter("", &["t"])).member_id.unwrap();
    assert_eq!(host.step(beat(&member, 2)), (2, None));
}

#[test]
fn a_bad_heartbeat_is_refused_with_its_cause_and_changes_nothing() {
    let mut host = shared();
    host.world.settings.group_consumer_max_size = 2;
    let written = host.log.len();
    let mut check = |edit: fn(&mut Heartbeat), error: ErrorCode, cause: &str| {
        let mut request = enter("c", &["t"]);
        edit(&mut request);
        let response = host.ask(request);
        assert_eq!(response.error_code, error, "{cause}");
        assert!(response.error_message.unwrap().contains(cause), "{cause}");
    };
    let invalid = ErrorCode::INVALID_REQUEST;
    check(|it| it.group_id = " ".into(), invalid, "group id");
    check(|it| it.member_id.clear(), invalid, "member id");
    check(
        |it| it.instance_id = Some("".into()),
        invalid,
        "instance id",
    );
    check(|it| it.rack_id = Some("".into()), invalid, "rack id");
    check(
        |it| it.rebalance_timeout_ms = -1,
        invalid,
        "rebalance timeout",
    );
    check(|it| it.topic_partitions = None, invalid, "empty list");
    check(
        |it| it.subscribed_topic_names = None,
        invalid,
        "topic names",
    );
    check(|it| it.member_epoch = -2, invalid, "instance id");
    check(|it| it.member_epoch = -3, invalid, "epoch");
    check(
        |it| it.server_assignor = Some("x".into()),
        ErrorCode::UNSUPPORTED_ASSIGNOR,
        "uniform, range",
    );
    check(
        |it| it.member_epoch = 3,
        ErrorCode::UNKNOWN_MEMBER_ID,
        "no member",
    );
    check(
        |it| (it.group_id, it.member_epoch) = ("h".into(), 3),
        ErrorCode::GROUP_ID_NOT_FOUND,
        "no consumer group",
    );
    check(
        |_| {},
        ErrorCode::GROUP_MAX_SIZE_REACHED,
        "group.consumer.max.size",
    );
    assert_eq!(host.log.len(), written);
}

#[test]
fn a_commit_at_an_older_epoch_is_good_for_what_the_member_has_owned_since() {
    let mut host = contested();
    host.step(beat("a", 2));
    assert_eq!(
        host.try_commit("a", 2, 3),
        ErrorCode::NONE,
        "while revoking"
    );
    host.step(host.report("a", 2, &named("t", 0..2)));
    host.step(beat("b", 3));
    assert_eq!(host.try_commit("a", 2, 0), ErrorCode::NONE);
    for (member, epoch, index) in [
        ("a", 2, 3),
        ("b", 2, 3),
        ("a", 1, 0),
        ("a", 4, 0),
        ("a", -1, 0),
    ] {
        assert_eq!(
            host.try_commit(member, epoch, index),
            ErrorCode::STALE_MEMBER_EPOCH
        );
    }
    assert_eq!(host.try_commit("", -1, 0), ErrorCode::UNKNOWN_MEMBER_ID);
    let old = host.ask_at(8, commit("a", 3, &named("t", [0]), 1));
    assert_eq!(
        old.topics[0].partitions[0].error_code,
        ErrorCode::UNSUPPORTED_VERSION
    );
}

#[test]
fn a_member_that_names_itself_in_a_fetch_must_be_current() {
    let mut host = shared();
    let cases = [
        ("a", 3, ErrorCode::NONE),
        ("a", 2, ErrorCode::STALE_MEMBER_EPOCH),
        ("x", 3, ErrorCode::UNKNOWN_MEMBER_ID),
    ];
    for (member, epoch, error) in cases {
        let mut request = fetch();
        (request.groups[0].member_id, request.groups[0].member_epoch) =
            (Some(member.into()), epoch);
        assert_eq!(host.ask(request).groups[0].error_code, error);
    }
}
