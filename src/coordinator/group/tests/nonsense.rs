//! Requests in any order, from clients that follow no protocol.

use fastrand::Rng;
use ringlane_common::config::MigrationPolicy;
use ringlane_protocol::messages::*;

use super::for_seeds;
use super::host::Host;
use super::requests::*;
use crate::group::record::Partitions;

fn send_anything(host: &mut Host, random: &mut Rng) {
    let group = host.coordinator.groups.get(GROUP);
    let mut ids = strings(&["", "a", "b"]);
    ids.extend(
        group
            .iter()
            .flat_map(|it| it.members.ids())
            .map(|id| id.to_string()),
    );
    let id = &random.choice(ids).unwrap();
    let (generation, own) = group.map_or((0, 0), |it| {
        (it.metadata().epoch, it.current_assignment(id).epoch)
    });
    let epoch = random
        .choice([generation, own, own, own - 1, 0, -1, -2, i32::MAX])
        .unwrap();
    let instance = random.choice([None, None, Some("i"), Some("j")]).unwrap();
    let instance_id = instance.map(String::from);
    let some = named("t", (-1..5).filter(|_| random.bool()));
    let topics = random.choice([&["t"][..], &["t", "u"], &[]]).unwrap();
    let rebalance_timeout_ms = random.choice([i32::MIN, 0, 5000, 60_000]).unwrap();
    match random.u8(..12) {
        0..3 => {
            let name = random.choice(["x", "x", "y"]).unwrap();
            let mut request = JoinGroupRequest {
                group_instance_id: instance_id,
                rebalance_timeout_ms,
                protocols: vec![protocol(name, topics, &some)],
                ..join(id)
            };
            match random.u8(..10) {
                0 => request.protocol_type = "connect".into(),
                1 => request.protocols[0].metadata.truncate(random.usize(..12)),
                _ => {}
            }
            host.send_at(random.i16(0..10), request)
        }
        3 => host.send(sync(id, epoch, &[(id, some.clone()), ("a", some)])),
        4 => host.send(heartbeat(id, epoch)),
        5 => host.send_at(random.i16(0..6), leave(id, instance)),
        6 => host.send_at(
            random.i16(0..2),
            ConsumerGroupHeartbeatRequest {
                instance_id,
                rebalance_timeout_ms,
                subscribed_topic_regex: random.bool().then(|| "[tu]".into()),
                server_assignor: random.bool().then(|| "range".into()),
                ..enter(id, topics)
            },
        ),
        7 => host.send(ConsumerGroupHeartbeatRequest {
            instance_id,
            ..beat(id, epoch)
        }),
        8 if host.world.topics.contains_key("t") => host.send(host.report(id, epoch, &some)),
        9 => host.send(commit(id, epoch, &some, 1)),
        10 => host.send(DeleteGroupsRequest {
            groups_names: strings(&[GROUP]),
        }),
        _ => host.send(ConsumerGroupDescribeRequest {
            group_ids: strings(&[GROUP]),
            ..Default::default()
        }),
    };
}

fn change_anything(host: &mut Host, random: &mut Rng) {
    use MigrationPolicy::*;
    match random.u8(..40) {
        0 => host.delete_topic("t"),
        1..4 => host.set_topic(random.choice(["t", "u"]).unwrap(), 4),
        4 => {
            host.world.settings.group_consumer_migration_policy = random
                .choice([Bidirectional, Bidirectional, Upgrade, Downgrade, Disabled])
                .unwrap()
        }
        5 => host.world.settings.group_max_size = random.i32(1..6),
        6 => host.world.memory_bytes = random.choice([8000, usize::MAX, usize::MAX]).unwrap(),
        7 => {
            host.compact(|| random.bool());
            host.restart();
        }
        8..16 => host.advance(random.u64(..8000)),
        _ => {}
    }
}

#[test]
fn nonsense_is_answered_once_gives_no_partition_two_owners_and_leaves_nothing_behind() {
    for_seeds(200, |mut random| {
        let mut host = Host::new(&[("t", 4)]);
        host.world.settings.offsets_retention_minutes = 1;
        host.world.group_settings.consumer_assignment_interval_ms = 1000 * random.i32(0..2);
        for _ in 0..300 {
            send_anything(&mut host, &mut random);
            change_anything(&mut host, &mut random);
            for group in host.coordinator.groups.values() {
                let mut seen = Partitions::new();
                let mut owned = group
                    .members
                    .ids()
                    .flat_map(|id| group.current_assignment(id).owned());
                assert!(owned.all(|partition| seen.insert(*partition)));
            }
        }
        host.advance(3_600_000);
        assert!(host.waiting.is_empty());
        host.compact_fully();
        assert_eq!((host.log.len(), host.coordinator.held_bytes()), (0, 0));
        assert_eq!(host.coordinator.timers.len(), 0);
    });
}
