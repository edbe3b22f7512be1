use ringlane_protocol::ErrorCode;
use ringlane_protocol::messages::*;

use super::host::Host;
use super::requests::*;

fn host() -> Host {
    Host::new(&[("t", 4)])
}

/// Lets time pass while a member sends heartbeats and does nothing else.
fn linger(host: &mut Host, member: &str, generation: i32, ms: u64) {
    for _ in 0..ms / 1000 {
        host.ask(heartbeat(member, generation));
        host.advance(1000);
    }
}

#[test]
fn the_leader_alone_sees_the_members_and_the_others_wait_for_its_assignment() {
    let mut host = host();
    let (a, first) = host.newcomer(join(""));
    let (b, second) = host.newcomer(join(""));
    host.advance(2 * INITIAL_DELAY_MS);
    let (leader, follower) = (host.joined(first), host.joined(second));
    assert_eq!(
        (leader.generation_id, &leader.leader, leader.members.len()),
        (1, &a, 2)
    );
    assert_eq!(
        (
            follower.generation_id,
            &follower.leader,
            follower.members.len()
        ),
        (1, &a, 0)
    );
    assert_eq!(leader.members[0].metadata, join("").protocols[0].metadata);

    let waiting = host.send(sync(&b, 1, &[]));
    assert!(host.waiting.contains_key(&waiting));
    assert_eq!(host.state(), "classic CompletingRebalance");
    let response = host.ask(sync(&a, 1, &[(&b, named("t", 0..4))]));
    assert!(response.assignment.is_empty());
    assert_eq!(
        synced(&host.take::<SyncGroupRequest>(waiting).unwrap()),
        named("t", 0..4)
    );
    assert_eq!(host.state(), "classic Stable");
}

#[test]
fn the_first_rebalance_waits_while_members_keep_arriving_but_not_past_its_timeout() {
    let mut lone = host();
    lone.newcomer(join(""));
    lone.advance(INITIAL_DELAY_MS - 1);
    assert_eq!(lone.waiting.len(), 1);
    lone.advance(1);
    assert!(lone.waiting.is_empty());

    let mut host = host();
    for arrived in 1..=REBALANCE_MS / 2000 {
        assert_eq!(host.waiting.len() as u64, arrived - 1);
        host.newcomer(join(""));
        host.advance(2000);
    }
    assert!(host.waiting.is_empty());
}

#[test]
fn a_client_before_version_4_joins_without_first_fetching_an_id() {
    for version in 0..4 {
        let mut host = host();
        let call_id = host.send_at(version, join(""));
        host.advance(INITIAL_DELAY_MS);
        let response = host.joined(call_id);
        assert_eq!(
            (response.error_code, response.generation_id),
            (ErrorCode::NONE, 1)
        );
        assert!(response.member_id.starts_with("client-"));
    }
}

#[test]
fn heartbeats_fail_while_joins_are_collected_and_commits_while_syncs_are() {
    let mut host = host();
    let [a] = host.form([join("")]);
    host.newcomer(join(""));
    assert_eq!(
        host.ask(heartbeat(&a, 1)).error_code,
        ErrorCode::REBALANCE_IN_PROGRESS
    );
    assert_eq!(
        host.ask(sync(&a, 1, &[])).error_code,
        ErrorCode::REBALANCE_IN_PROGRESS
    );
    assert_eq!(host.try_commit(&a, 1, 0), ErrorCode::NONE);

    assert_eq!(host.ask(join(&a)).generation_id, 2);
    assert_eq!(host.ask(heartbeat(&a, 2)).error_code, ErrorCode::NONE);
    assert_eq!(host.try_commit(&a, 2, 0), ErrorCode::REBALANCE_IN_PROGRESS);
}

#[test]
fn strangers_and_other_generations_are_refused() {
    let mut host = host();
    assert_eq!(
        host.ask(heartbeat("x", 1)).error_code,
        ErrorCode::UNKNOWN_MEMBER_ID
    );
    assert_eq!(host.ask(join("x")).error_code, ErrorCode::UNKNOWN_MEMBER_ID);
    assert_eq!(host.state(), "none");
    let [a] = host.form([join("")]);
    for (member, generation, error) in [
        ("x", 1, ErrorCode::UNKNOWN_MEMBER_ID),
        (&a, 2, ErrorCode::ILLEGAL_GENERATION),
    ] {
        assert_eq!(host.ask(heartbeat(member, generation)).error_code, error);
        assert_eq!(host.ask(sync(member, generation, &[])).error_code, error);
        assert_eq!(host.try_commit(member, generation, 0), error);
    }
    assert_eq!(host.ask(join("x")).error_code, ErrorCode::UNKNOWN_MEMBER_ID);
    assert_eq!(
        host.ask(leave("x", None)).members[0].error_code,
        ErrorCode::UNKNOWN_MEMBER_ID
    );
    assert_eq!(
        host.ask_at(2, leave("x", None)).error_code,
        ErrorCode::UNKNOWN_MEMBER_ID
    );
    assert_eq!(host.state(), "classic Stable");
}

#[test]
fn a_join_that_does_not_fit_the_group_is_refused_without_a_rebalance() {
    let mut host = host();
    host.form([join("")]);
    let mut error = |edit: fn(&mut JoinGroupRequest)| {
        let mut request = join("");
        edit(&mut request);
        host.ask(request).error_code
    };
    assert_eq!(error(|it| it.group_id.clear()), ErrorCode::INVALID_GROUP_ID);
    assert_eq!(
        error(|it| it.session_timeout_ms = 5999),
        ErrorCode::INVALID_SESSION_TIMEOUT
    );
    assert_eq!(
        error(|it| it.session_timeout_ms = 1_800_001),
        ErrorCode::INVALID_SESSION_TIMEOUT
    );
    let inconsistent = ErrorCode::INCONSISTENT_GROUP_PROTOCOL;
    assert_eq!(
        error(|it| it.protocol_type = "connect".into()),
        inconsistent
    );
    assert_eq!(
        error(|it| it.protocols[0].name = "other".into()),
        inconsistent
    );
    assert_eq!(error(|it| it.protocols.clear()), inconsistent);
    host.world.settings.group_max_size = 1;
    assert_eq!(
        host.ask(join("")).error_code,
        ErrorCode::GROUP_MAX_SIZE_REACHED
    );
    assert_eq!(host.state(), "classic Stable");
}

#[test]
fn members_vote_among_the_protocols_that_all_offer() {
    let mut host = host();
    let offering = |names: &[&str]| JoinGroupRequest {
        protocols: names
            .iter()
            .map(|name| protocol(name, &["t"], &Named::new()))
            .collect(),
        ..join("")
    };
    let [a, ..] = host.form([
        offering(&["z", "y", "x"]),
        offering(&["z", "x", "y"]),
        offering(&["x", "y"]),
    ]);
    assert_eq!(host.ask(sync(&a, 1, &[])).protocol_name.unwrap(), "x");
    let mistaken = SyncGroupRequest {
        protocol_name: Some("y".into()),
        ..sync(&a, 1, &[])
    };
    assert_eq!(
        host.ask(mistaken).error_code,
        ErrorCode::INCONSISTENT_GROUP_PROTOCOL
    );
}

#[test]
fn a_rejoin_rebalances_only_if_it_comes_from_the_leader_or_brings_new_metadata() {
    for (who, topic, rebalances) in [(1, "t", false), (1, "u", true), (0, "t", true)] {
        let mut host = host();
        let members = host.form([join(""), join("")]);
        let protocols = vec![protocol("range", &[topic], &Named::new())];
        host.send(JoinGroupRequest {
            protocols,
            ..join(&members[who])
        });
        assert_eq!(host.state() == "classic PreparingRebalance", rebalances);
        assert_eq!(host.waiting.len(), usize::from(rebalances));
    }
}

#[test]
fn a_silent_member_is_removed_when_its_session_ends() {
    let mut host = host();
    let [a, b] = host.form([join(""), join("")]);
    host.advance(SESSION_MS - 1);
    // A commit counts as a sign of life.
    assert_eq!(host.try_commit(&b, 1, 1), ErrorCode::NONE);
    assert_eq!(host.state(), "classic Stable");
    host.advance(1);
    assert_eq!(
        host.ask(heartbeat(&a, 1)).error_code,
        ErrorCode::UNKNOWN_MEMBER_ID
    );
    let response = host.ask(join(&b));
    assert_eq!(
        (
            response.generation_id,
            response.leader,
            response.members.len()
        ),
        (2, b, 1)
    );
}

#[test]
fn a_member_that_does_not_rejoin_in_time_is_removed_unless_it_is_static() {
    for (laggard, members_after) in [(join(""), 1), (static_join("", "i"), 2)] {
        let mut host = host();
        let [a, b] = host.form([join(""), laggard]);
        let call_id = host.send(join(&a));
        linger(&mut host, &b, 1, REBALANCE_MS - 1000);
        assert_eq!(host.waiting.len(), 1, "waiting outlasts a session");
        host.advance(1000);
        assert_eq!(host.joined(call_id).members.len(), members_after);
    }
}

#[test]
fn a_leader_that_never_syncs_is_removed() {
    let mut host = host();
    let (a, _) = host.newcomer(join(""));
    let (b, _) = host.newcomer(join(""));
    host.advance(2 * INITIAL_DELAY_MS);
    let call_id = host.send(sync(&b, 1, &[]));
    linger(&mut host, &a, 1, REBALANCE_MS);
    assert_eq!(
        host.take::<SyncGroupRequest>(call_id).unwrap().error_code,
        ErrorCode::REBALANCE_IN_PROGRESS
    );
    assert_eq!(host.ask(join(&b)).leader, b);
}

#[test]
fn an_id_that_is_never_used_holds_a_rebalance_up_for_one_session() {
    let mut host = host();
    let [a] = host.form([join("")]);
    host.ask(join(""));
    let call_id = host.send(join(&a));
    host.advance(SESSION_MS - 1);
    assert_eq!(host.waiting.len(), 1);
    host.advance(1);
    assert_eq!(host.joined(call_id).members.len(), 1);
}

#[test]
fn a_repeated_join_releases_the_one_before_it() {
    let mut host = host();
    let (a, first) = host.newcomer(join(""));
    let second = host.send(join(&a));
    assert_eq!(
        host.joined(first).error_code,
        ErrorCode::REBALANCE_IN_PROGRESS
    );
    host.advance(INITIAL_DELAY_MS);
    assert_eq!(host.joined(second).members.len(), 1);
}

#[test]
fn members_leave_by_id_or_are_removed_by_instance_id() {
    let mut host = host();
    let [a, _] = host.form([join(""), static_join("", "i")]);
    assert_eq!(
        host.ask(leave(&a, Some("i"))).members[0].error_code,
        ErrorCode::FENCED_INSTANCE_ID
    );
    assert_eq!(
        host.ask(leave("", Some("i"))).members[0].error_code,
        ErrorCode::NONE
    );
    assert_eq!(host.state(), "classic PreparingRebalance");
    assert_eq!(host.ask_at(0, leave(&a, None)).error_code, ErrorCode::NONE);
    assert_eq!(host.state(), "classic Empty");
}

#[test]
fn a_static_member_restarts_without_a_rebalance_and_fences_its_earlier_self() {
    let mut host = host();
    let [a, earlier] = host.form([join(""), static_join("", "i")]);
    let later = host.ask(static_join("", "i"));
    assert_eq!(
        synced(&host.ask(sync(&later.member_id, 1, &[]))),
        named("t", [1])
    );
    assert_eq!(host.ask(heartbeat(&a, 1)).error_code, ErrorCode::NONE);

    let group_instance_id = Some("i".to_owned());
    let zombie = HeartbeatRequest {
        group_instance_id,
        ..heartbeat(&earlier, 1)
    };
    assert_eq!(host.ask(zombie).error_code, ErrorCode::FENCED_INSTANCE_ID);
    assert_eq!(
        host.ask(static_join(&earlier, "i")).error_code,
        ErrorCode::FENCED_INSTANCE_ID
    );
}

#[test]
fn a_static_leader_that_restarts_is_kept_from_assigning() {
    let mut host = host();
    host.form([static_join("", "i"), join("")]);
    let new = host.ask(static_join("", "i"));
    assert_eq!(
        (&new.leader, new.skip_assignment, new.members.len()),
        (&new.member_id, true, 2)
    );
    let old = host.ask_at(8, static_join("", "i"));
    assert_eq!((&old.leader, old.members.len()), (&new.member_id, 0));
    assert_eq!(
        synced(&host.ask(sync(&old.member_id, 1, &[]))),
        named("t", [0])
    );
}

#[test]
fn members_carry_on_after_a_restart_and_the_silent_still_expire() {
    let mut host = host();
    let [a, b] = host.form([join(""), join("")]);
    host.advance(SESSION_MS - 1);
    host.restart();
    host.advance(SESSION_MS - 1);
    assert_eq!(host.ask(heartbeat(&a, 1)).error_code, ErrorCode::NONE);
    assert_eq!(synced(&host.ask(sync(&a, 1, &[]))), named("t", [0]));
    host.advance(1);
    assert_eq!(
        host.ask(heartbeat(&b, 1)).error_code,
        ErrorCode::UNKNOWN_MEMBER_ID
    );
}

#[test]
fn a_restart_midway_through_a_rebalance_does_not_wait_for_a_member_that_never_learnt_its_id() {
    let mut host = host();
    let [a] = host.form([join("")]);
    let call_id = host.send_at(3, join(""));
    host.restart();
    assert_eq!(host.joined(call_id).error_code, ErrorCode::NOT_COORDINATOR);
    host.advance(0);
    assert_eq!(host.ask(join(&a)).generation_id, 2);
}
