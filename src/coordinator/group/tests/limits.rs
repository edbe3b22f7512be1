use ringlane_protocol::ErrorCode;
use ringlane_protocol::messages::*;

use super::host::Host;
use super::requests::*;
use crate::group::limits::*;

fn commit_to(host: &mut Host, group_id: String, partitions: &Named) -> ErrorCode {
    let request = OffsetCommitRequest {
        group_id,
        ..commit("", -1, partitions, 1)
    };
    host.ask(request).topics[0].partitions[0].error_code
}

#[test]
fn ids_metadata_and_subscriptions_are_refused_past_their_limits() {
    let mut host = Host::new(&[("t", 1)]);
    let long = "x".repeat(ID_BYTES + 1);
    assert_eq!(
        commit_to(&mut host, long.clone(), &named("t", [0])),
        ErrorCode::INVALID_GROUP_ID
    );
    assert_eq!(
        host.ask(static_join("", &long)).error_code,
        ErrorCode::INVALID_REQUEST
    );
    assert_eq!(
        host.ask(enter(&long, &["t"])).error_code,
        ErrorCode::INVALID_REQUEST
    );
    assert_eq!(
        host.ask(enter("a", &[&*long; 1024])).error_code,
        ErrorCode::INVALID_REQUEST
    );
    let mut request = join("");
    request.protocols[0].metadata = vec![0; MEMBER_BYTES].into();
    assert_eq!(host.ask(request).error_code, ErrorCode::MESSAGE_TOO_LARGE);
    let protocols = vec![join("").protocols.remove(0); PROTOCOLS + 1];
    assert_eq!(
        host.ask(JoinGroupRequest {
            protocols,
            ..join("")
        })
        .error_code,
        ErrorCode::MESSAGE_TOO_LARGE
    );
    assert!(host.log.is_empty());

    assert_eq!(
        commit_to(&mut host, long[1..].into(), &named("t", [0])),
        ErrorCode::NONE
    );
    host.step(enter(&long[1..], &["t"]));
    host.restart();
}

#[test]
fn an_oversized_assignment_fails_the_leaders_sync_and_starts_another_rebalance() {
    let mut host = Host::new(&[]);
    let (a, _) = host.newcomer(join(""));
    host.advance(INITIAL_DELAY_MS);
    let mut request = sync(&a, 1, &[(&a, Named::new())]);
    request.assignments[0].assignment = vec![0; MEMBER_BYTES + 1].into();
    assert_eq!(host.ask(request).error_code, ErrorCode::MESSAGE_TOO_LARGE);
    assert_eq!(host.state(), "classic PreparingRebalance");
}

#[test]
fn a_group_has_a_limited_number_of_different_regexes() {
    let mut host = Host::new(&[]);
    host.world.group_settings.consumer_assignment_interval_ms = 1000;
    let mut error_code = |member: usize, pattern: usize| {
        let subscribed_topic_regex = Some(pattern.to_string());
        host.ask(ConsumerGroupHeartbeatRequest {
            subscribed_topic_regex,
            ..enter(&member.to_string(), &[])
        })
        .error_code
    };
    assert!((0..REGEXES_PER_GROUP).all(|index| error_code(index, index) == ErrorCode::NONE));
    assert_eq!(
        error_code(1000, 1000),
        ErrorCode::INVALID_REGULAR_EXPRESSION
    );
    assert_eq!(error_code(1000, 0), ErrorCode::NONE);
}

#[test]
fn a_flood_of_new_groups_is_refused_while_running_ones_carry_on_and_grow() {
    let mut host = Host::new(&[("t", 4)]);
    host.world.memory_bytes = 1 << 20;
    let [a] = host.form([join("")]);
    let error_codes: Vec<_> = (0..1000)
        .map(|index| commit_to(&mut host, index.to_string(), &named("t", [0])))
        .collect();
    assert_eq!(
        (error_codes[0], error_codes[999]),
        (ErrorCode::NONE, ErrorCode::COORDINATOR_NOT_AVAILABLE)
    );
    assert!(host.world.is_short.get());
    let response = host.ask(ConsumerGroupHeartbeatRequest {
        group_id: "new".into(),
        ..enter("a", &["t"])
    });
    assert!(response.error_message.unwrap().contains("memory"));

    assert_eq!(host.try_commit(&a, 1, 3), ErrorCode::NONE);
    host.newcomer(join(""));
    assert_eq!(host.ask(join(&a)).members.len(), 2);
    assert!(host.coordinator.held_bytes() <= host.world.memory_bytes);
}

#[test]
fn with_no_memory_to_spare_a_group_still_commits_and_rebalances() {
    let mut host = Host::new(&[("t", 4)]);
    host.step(enter("a", &["t"]));
    host.step(enter("b", &["t"]));
    host.try_commit("a", 2, 0);
    host.world.memory_bytes = 0;
    assert_eq!(host.try_commit("a", 2, 0), ErrorCode::NONE);
    assert_eq!(
        host.try_commit("a", 2, 1),
        ErrorCode::COORDINATOR_NOT_AVAILABLE
    );
    assert_eq!(
        host.ask(enter("c", &["t"])).error_code,
        ErrorCode::COORDINATOR_NOT_AVAILABLE
    );
    host.step(beat("a", -1));
    assert_eq!(host.step(beat("b", 3)), (4, Some(named("t", 0..4))));
}

#[test]
fn partitions_that_do_not_fit_in_memory_are_assigned_once_they_do() {
    let mut host = Host::new(&[("t", 1)]);
    host.world.memory_bytes = 100_000;
    host.step(enter("a", &["t"]));
    host.set_topic("t", 2000);
    assert_eq!(host.step(beat("a", 2)), (2, None));
    assert_eq!(host.state(), "consumer Assigning");
    assert!(host.coordinator.held_bytes() <= host.world.memory_bytes);
    host.world.memory_bytes = 1 << 20;
    assert_eq!(host.step(beat("a", 2)), (3, Some(named("t", 0..2000))));
}

#[test]
fn a_group_stays_classic_if_its_partitions_would_not_fit_in_memory() {
    let mut host = Host::new(&[("t", 2000)]);
    host.world.memory_bytes = 100_000;
    let (a, _) = host.newcomer(join(""));
    host.advance(INITIAL_DELAY_MS);
    host.ask(sync(&a, 1, &[(&a, named("t", 0..2000))]));
    assert_eq!(
        host.ask(enter("b", &["t"])).error_code,
        ErrorCode::COORDINATOR_NOT_AVAILABLE
    );
    assert_eq!(host.state(), "classic Stable");
}

#[test]
fn no_commit_or_deletion_writes_without_bound() {
    let mut host = Host::new(&[("t", 20_000)]);
    let ids = ["a", "b", "c"].map(|letter| letter.repeat(ID_BYTES));
    assert_eq!(
        commit_to(&mut host, ids[0].clone(), &named("t", 0..20_000)),
        ErrorCode::INVALID_COMMIT_OFFSET_SIZE
    );
    for id in &ids {
        assert_eq!(
            commit_to(&mut host, id.clone(), &named("t", 0..10_000)),
            ErrorCode::NONE
        );
    }
    let results = host
        .ask(DeleteGroupsRequest {
            groups_names: ids.to_vec(),
        })
        .results;
    assert_eq!(
        (results[1].error_code, results[2].error_code),
        (ErrorCode::NONE, ErrorCode::COORDINATOR_LOAD_IN_PROGRESS)
    );
    assert_eq!(
        host.ask(DeleteGroupsRequest {
            groups_names: ids[2..].to_vec()
        })
        .results[0]
            .error_code,
        ErrorCode::NONE
    );
}

#[test]
fn a_fetch_that_repeats_itself_cannot_build_a_huge_reply() {
    let mut host = Host::new(&[("t", 1)]);
    let mut request = commit("", -1, &named("t", [0]), 1);
    request.topics[0].partitions[0].committed_metadata = Some("x".repeat(4096));
    host.ask(request);
    let mut request = fetch();
    request.groups = vec![request.groups[0].clone(); 10_000];
    let groups = host.ask(request).groups;
    assert_eq!(
        (groups[0].error_code, groups[999].error_code),
        (ErrorCode::NONE, ErrorCode::INVALID_REQUEST)
    );
}

#[test]
fn a_tick_does_a_bounded_share_of_a_mass_expiry() {
    let mut host = Host::new(&[("t", 1)]);
    for index in 0..5000 {
        host.step(ConsumerGroupHeartbeatRequest {
            group_id: index.to_string(),
            ..enter("a", &["t"])
        });
    }
    host.world.elapsed_ms += 3_600_000;
    let written = host.log.len();
    host.tick();
    assert!((1..3000).contains(&(host.log.len() - written)));
    host.advance(3_600_000);
    assert_eq!(host.coordinator.group_count(), 0);
}
