use bytes::Bytes;
use ringlane_common::config::MigrationPolicy;
use ringlane_protocol::messages::*;
use ringlane_protocol::{ErrorCode, encode_embedded};

use super::host::Host;
use super::requests::*;

fn owning(member: &str, owned: &Named) -> JoinGroupRequest {
    JoinGroupRequest {
        protocols: vec![protocol("range", &["t"], owned)],
        ..join(member)
    }
}

fn offering(member: &str, names: [&str; 2]) -> JoinGroupRequest {
    JoinGroupRequest {
        protocols: names
            .map(|name| protocol(name, &["t"], &Named::new()))
            .into(),
        ..join(member)
    }
}

/// A cooperative classic member has both partitions of "t" in generation 2.
fn classic_owner() -> (Host, String) {
    let mut host = Host::new(&[("t", 2)]);
    let [old] = host.form([join("")]);
    host.ask(join(&old));
    host.ask(sync(&old, 2, &[(&old, named("t", 0..2))]));
    (host, old)
}

#[test]
fn a_running_group_moves_to_the_consumer_protocol_and_back() {
    let (mut host, old) = classic_owner();
    assert_eq!(host.try_commit(&old, 2, 0), ErrorCode::NONE);
    assert_eq!(host.step(enter("new", &["t"])), (3, Some(Named::new())));
    assert_eq!(host.try_commit(&old, 2, 1), ErrorCode::NONE);
    host.restart();

    assert_eq!(
        host.ask(heartbeat(&old, 2)).error_code,
        ErrorCode::REBALANCE_IN_PROGRESS
    );
    assert_eq!(host.ask(owning(&old, &named("t", 0..2))).generation_id, 2);
    assert_eq!(synced(&host.ask(sync(&old, 2, &[]))), named("t", [0]));
    assert_eq!(host.step(beat("new", 3)), (3, None));
    assert_eq!(host.ask(owning(&old, &named("t", [0]))).generation_id, 3);
    assert_eq!(synced(&host.ask(sync(&old, 3, &[]))), named("t", [0]));
    assert_eq!(host.step(beat("new", 3)), (3, Some(named("t", [1]))));
    assert_eq!(host.ask(heartbeat(&old, 3)).error_code, ErrorCode::NONE);
    assert_eq!(host.state(), "consumer Stable");

    host.step(beat("new", -1));
    assert_eq!(host.state(), "classic PreparingRebalance");
    assert_eq!(host.try_commit(&old, 3, 0), ErrorCode::NONE);
    let response = host.ask(owning(&old, &named("t", [0])));
    assert_eq!((response.generation_id, response.leader), (4, old));
    assert_eq!(host.offsets().len(), 2);
}

#[test]
fn an_upgrade_waits_for_what_a_cooperative_member_is_still_giving_up() {
    let (mut host, old) = classic_owner();
    host.ask(owning(&old, &named("t", 0..2)));
    host.ask(sync(&old, 3, &[(&old, named("t", [0]))]));
    assert_eq!(host.step(enter("new", &["t"])), (4, Some(Named::new())));
    host.ask(owning(&old, &named("t", [0])));
    assert_eq!(host.step(beat("new", 4)), (4, Some(named("t", [1]))));
}

#[test]
fn an_upgrade_sends_waiting_members_round_again() {
    let (mut host, _) = classic_owner();
    let (waiting, call_id) = host.newcomer(join(""));
    host.step(enter("new", &["t"]));
    assert_eq!(
        host.joined(call_id).error_code,
        ErrorCode::REBALANCE_IN_PROGRESS
    );
    assert_eq!(host.ask(join(&waiting)).error_code, ErrorCode::NONE);
}

#[test]
fn a_change_of_protocol_between_a_join_and_its_sync_is_never_fatal() {
    let naming = |name: &str, request| SyncGroupRequest {
        protocol_name: Some(name.into()),
        ..request
    };
    let mut host = Host::new(&[("t", 3)]);
    let [_, _, outvoted] = host.form([
        offering("", ["x", "y"]),
        offering("", ["x", "y"]),
        offering("", ["y", "x"]),
    ]);
    host.step(enter("new", &["t"]));
    let response = host.ask(naming("x", sync(&outvoted, 1, &[])));
    assert_eq!(response.error_code, ErrorCode::REBALANCE_IN_PROGRESS);

    let response = host.ask(offering(&outvoted, ["y", "x"]));
    assert_eq!(response.protocol_name.unwrap(), "y");
    host.step(beat("new", -1));
    let response = host.ask(naming("y", sync(&outvoted, response.generation_id, &[])));
    assert_eq!(response.error_code, ErrorCode::REBALANCE_IN_PROGRESS);
}

#[test]
fn a_static_member_changes_protocol_both_ways_and_nobody_else_rebalances() {
    let mut host = Host::new(&[("t", 2)]);
    let [other, _] = host.form([join(""), static_join("", "i")]);
    let upgraded = ConsumerGroupHeartbeatRequest {
        instance_id: Some("i".into()),
        ..enter("new", &["t"])
    };
    assert_eq!(host.step(upgraded), (1, Some(named("t", [1]))));
    assert_eq!(host.state(), "consumer Stable");

    let downgraded = host.ask(static_join("", "i")).member_id;
    assert_eq!(
        synced(&host.ask(sync(&downgraded, 1, &[]))),
        named("t", [1])
    );
    assert_eq!(host.state(), "classic Stable");
    assert_eq!(host.ask(heartbeat(&other, 1)).error_code, ErrorCode::NONE);
}

#[test]
fn a_classic_member_that_ignores_a_consumer_groups_rebalance_is_removed() {
    let (mut host, old) = classic_owner();
    host.step(enter("new", &["t"]));
    for _ in 0..REBALANCE_MS / 1000 {
        assert_eq!(
            host.ask(heartbeat(&old, 2)).error_code,
            ErrorCode::REBALANCE_IN_PROGRESS
        );
        host.advance(1000);
    }
    assert_eq!(host.step(beat("new", 3)), (4, Some(named("t", 0..2))));
}

#[test]
fn the_policy_says_which_way_a_running_group_may_move() {
    use MigrationPolicy::*;
    for (policy, up, down) in [
        (Bidirectional, true, true),
        (Upgrade, true, false),
        (Downgrade, false, true),
        (Disabled, false, false),
    ] {
        let (mut host, _) = classic_owner();
        host.world.settings.group_consumer_migration_policy = policy;
        let expected = if up {
            ErrorCode::NONE
        } else {
            ErrorCode::GROUP_ID_NOT_FOUND
        };
        assert_eq!(host.ask(enter("new", &["t"])).error_code, expected);

        host.world.settings.group_consumer_migration_policy = Bidirectional;
        host.step(enter("new", &["t"]));
        host.world.settings.group_consumer_migration_policy = policy;
        let is_barred = host.ask(join("")).error_code == ErrorCode::INCONSISTENT_GROUP_PROTOCOL;
        assert_eq!(is_barred, policy == Disabled);
        host.step(beat("new", -1));
        assert_eq!(host.state().starts_with("classic"), down);
    }
}

#[test]
fn an_empty_group_takes_either_protocol_whatever_the_policy_and_keeps_its_offsets() {
    let mut host = Host::new(&[("t", 1)]);
    host.world.settings.group_consumer_migration_policy = MigrationPolicy::Disabled;
    host.try_commit("", -1, 0);
    host.step(enter("new", &["t"]));
    host.step(beat("new", -1));
    host.form([join("")]);
    assert_eq!(
        (host.state(), host.offsets().len()),
        ("classic Stable".into(), 1)
    );
}

#[test]
fn a_group_whose_assignments_cannot_be_carried_over_stays_classic() {
    let with_data = ConsumerProtocolAssignment {
        user_data: Some("state".into()),
        ..Default::default()
    };
    let cases = [
        ("connect", Bytes::new(), "not all consumers"),
        ("consumer", Bytes::from("?"), "malformed"),
        ("consumer", encode_embedded(0, &with_data), "user data"),
    ];
    for (protocol_type, assignment, cause) in cases {
        let mut host = Host::new(&[("t", 1)]);
        let (old, _) = host.newcomer(JoinGroupRequest {
            protocol_type: protocol_type.into(),
            ..join("")
        });
        host.advance(INITIAL_DELAY_MS);
        let mut request = sync(&old, 1, &[(&old, Named::new())]);
        request.assignments[0].assignment = assignment;
        host.ask(request);
        let response = host.ask(enter("new", &["t"]));
        assert_eq!(response.error_code, ErrorCode::GROUP_ID_NOT_FOUND);
        assert!(response.error_message.unwrap().contains(cause));
        assert_eq!(host.state(), "classic Stable");
    }
}
