//! Work and memory, counted in records and allocations so that the machine's speed plays no part.

use allocation_counter::measure;
use ringlane_protocol::messages::*;

use super::client::Kind;
use super::host::{Host, call};
use super::requests::*;
use super::simulation::Simulation;
use crate::{GroupCoordinator, Request};

/// Starts all members at once, with ten partitions for each, and runs until they have settled.
fn settled(kind: Kind, members: usize) -> Simulation {
    let mut host = Host::new(&[("t", 10 * members as i32)]);
    host.world.group_settings.consumer_assignment_interval_ms = 1000;
    let mut simulation = Simulation::new(host, fastrand::Rng::with_seed(1));
    for _ in 0..members {
        simulation.add(kind, &["t"]);
    }
    // Twice the initial delay, or one heartbeat interval and a few short ones.
    simulation.run(7000);
    assert!(
        simulation
            .clients
            .iter()
            .all(|it| it.is_at_rest() && it.owned.len() == 10)
    );
    simulation
}

#[test]
fn two_hundred_members_settle_in_one_round_and_write_in_proportion_to_their_number() {
    for kind in [Kind::Cooperative, Kind::Consumer] {
        let bytes_written = |members| -> usize {
            let log = settled(kind, members).host.log;
            log.iter()
                .map(|it| it.key.len() + it.value.as_ref().map_or(0, Vec::len))
                .sum()
        };
        assert!(bytes_written(200) < 11 * bytes_written(20), "{kind:?}");
    }
}

#[test]
fn a_heartbeat_or_a_commit_allocates_a_few_times_whatever_the_groups_size() {
    for kind in [Kind::Cooperative, Kind::Consumer] {
        let Simulation {
            mut host, clients, ..
        } = settled(kind, 200);
        let (id, epoch) = (&clients[0].id, clients[0].epoch);
        let commit = commit(id, epoch, &named("t", [0]), 1);
        host.ask(commit.clone());
        let heartbeat: Request = match kind {
            Kind::Consumer => beat(id, epoch).into(),
            _ => heartbeat(id, epoch).into(),
        };
        for (request, records) in [(heartbeat, 0), (commit.into(), 1)] {
            host.advance(1);
            let (call, context) = (call(9, request), host.world.context(0));
            let heap = measure(|| {
                assert_eq!(
                    host.coordinator.handle(0, call, &context).records.len(),
                    records
                )
            });
            assert!(
                heap.count_total <= 16 && heap.bytes_total < 4096,
                "{kind:?}: {heap:?}"
            );
        }
    }
}

#[test]
fn the_estimate_of_memory_covers_what_is_held_and_is_not_far_above() {
    let in_groups = |count: usize, send: &dyn Fn(&mut Host, String)| {
        let mut host = Host::new(&[("t", 1), ("wide", 2000)]);
        (0..count).for_each(|index| send(&mut host, format!("group-{index}")));
        host
    };
    let committing = |partitions: Named| {
        move |host: &mut Host, group_id| {
            host.ask(OffsetCommitRequest {
                group_id,
                ..commit("", -1, &partitions, 1)
            });
        }
    };
    let entering = |topic| {
        move |host: &mut Host, group_id| {
            host.step(ConsumerGroupHeartbeatRequest {
                group_id,
                ..enter("a", &[topic])
            });
        }
    };
    let hosts = [
        (
            "small offsets",
            in_groups(200, &committing(named("t", [0]))),
        ),
        (
            "wide offsets",
            in_groups(3, &committing(named("wide", 0..2000))),
        ),
        ("small consumer", in_groups(200, &entering("t"))),
        ("wide consumer", in_groups(3, &entering("wide"))),
        (
            "small classic",
            in_groups(200, &|host, group_id| {
                host.send(JoinGroupRequest {
                    group_id,
                    ..static_join("", "i")
                });
            }),
        ),
        ("emptied", {
            let mut host = in_groups(200, &entering("t"));
            host.advance(CONSUMER_SESSION_MS);
            host
        }),
        ("large classic", settled(Kind::Cooperative, 100).host),
        ("large consumer", settled(Kind::Consumer, 100).host),
    ];
    let mut misjudged = Vec::new();
    for (name, host) in hosts {
        let coordinator: GroupCoordinator = host.coordinator;
        let estimate = coordinator.held_bytes() as i64;
        let actual = -measure(|| drop(coordinator)).bytes_current;
        if !(actual..3 * actual).contains(&estimate) {
            misjudged.push((name, estimate, actual));
        }
    }
    assert_eq!(misjudged, []);
}
