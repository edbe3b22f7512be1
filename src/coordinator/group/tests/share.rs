//! Share groups' members, and who may store their share partitions.

use bytes::Bytes;
use ringlane_protocol::ErrorCode;
use ringlane_protocol::messages::*;

use super::host::Host;

fn beat(host: &mut Host, member: &str, member_epoch: i32) -> ShareGroupHeartbeatResponse {
    host.ask(ShareGroupHeartbeatRequest {
        group_id: "g".into(),
        member_id: member.into(),
        member_epoch,
        rack_id: None,
        subscribed_topic_names: (member_epoch == 0).then(|| vec!["jobs".into()]),
    })
}

fn load(host: &mut Host, partition: i32, leader_epoch: i32) -> ReadShareStateResponse {
    host.ask(ReadShareStateRequest {
        group_id: "g".into(),
        topic_id: host.world.id("jobs"),
        partition,
        leader_epoch,
    })
}

fn store(host: &mut Host, state_epoch: i64, sequence: i64) -> ErrorCode {
    let request = WriteShareStateRequest {
        group_id: "g".into(),
        topic_id: host.world.id("jobs"),
        partition: 0,
        state_epoch,
        sequence,
        start_offset: sequence,
        snapshot: Bytes::from(sequence.to_string()),
    };
    host.ask(request).error_code
}

#[test]
fn members_get_every_partition_and_new_ones_are_read_from_their_start() {
    let mut host = Host::new(&[("jobs", 1)]);
    let first = beat(&mut host, "a", 0).member_epoch;
    assert_eq!(beat(&mut host, "a", first).assignment, None);
    assert_eq!(load(&mut host, 0, 0).start_offset, -1);
    host.set_topic("jobs", 2);
    // The second is a heartbeat whose reply was lost.
    for _ in 0..2 {
        let assignment = beat(&mut host, "a", first).assignment.unwrap();
        assert_eq!(assignment.topic_partitions[0].partitions, [0, 1]);
    }
    assert_eq!(load(&mut host, 1, 0).start_offset, 0);
    assert_eq!(
        beat(&mut host, "a", 9).error_code,
        ErrorCode::FENCED_MEMBER_EPOCH
    );
    host.restart();
    host.advance(45_000);
    assert_eq!(
        beat(&mut host, "a", first + 1).error_code,
        ErrorCode::UNKNOWN_MEMBER_ID
    );
}

#[test]
fn only_the_latest_leader_stores_and_only_forwards() {
    let mut host = Host::new(&[("jobs", 1)]);
    beat(&mut host, "a", 0);
    let old = load(&mut host, 0, 1).state_epoch;
    assert_eq!(store(&mut host, old, 2), ErrorCode::NONE);
    assert_eq!(store(&mut host, old, 1), ErrorCode::FENCED_STATE_EPOCH);
    let new = load(&mut host, 0, 2);
    assert_eq!((new.start_offset, &new.snapshot[..]), (2, &b"2"[..]));
    host.restart();
    assert_eq!(store(&mut host, old, 3), ErrorCode::FENCED_STATE_EPOCH);
    assert_eq!(
        load(&mut host, 0, 1).error_code,
        ErrorCode::FENCED_LEADER_EPOCH
    );
    assert_eq!(store(&mut host, new.state_epoch, 1), ErrorCode::NONE);
}

#[test]
fn share_partitions_outlive_the_retention_of_offsets_but_not_their_topic() {
    const MONTH_MS: u64 = 30 * 86_400_000;
    let mut host = Host::new(&[("jobs", 1)]);
    beat(&mut host, "a", 0);
    beat(&mut host, "a", -1);
    host.advance(MONTH_MS);
    assert_eq!(load(&mut host, 0, 0).error_code, ErrorCode::NONE);
    host.delete_topic("jobs");
    host.advance(MONTH_MS);
    assert_eq!(
        (
            host.coordinator.group_count(),
            host.coordinator.held_bytes()
        ),
        (0, 0)
    );
}
