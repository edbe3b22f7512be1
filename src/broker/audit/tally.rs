//! Decides which events are listed and which are only counted, so that a flood neither fills the audit log nor hides
//! what other clients do.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Actor, Event, Kind, Outcome};

pub(super) const WINDOW: Duration = Duration::from_secs(10);
const LISTED_FAILURES_PER_SOURCE: u64 = 20;
const LISTED_LOGINS_PER_SOURCE: u64 = 2000;
/// Once a window has listed this many events of an outcome, each further source has only its first listed.
const LISTED_FAILURES: u64 = 200;
const LISTED_LOGINS: u64 = 20_000;
/// The events of further sources are counted together.
const FAILING_SOURCES: usize = 200;
const LOGIN_SOURCES: usize = 10_000;

#[derive(Default)]
struct Counts {
    listed: u64,
    unlisted: u64,
}

/// The events of one outcome.
#[derive(Default)]
struct Sources {
    counts: BTreeMap<(Kind, Actor), Counts>,
    listed: u64,
}

/// The events of one window.
#[derive(Default)]
pub(super) struct Tally {
    failures: Sources,
    successes: Sources,
}

impl Tally {
    /// Whether to list the event. If not, it is counted. Without `has_room`, none is listed.
    pub fn admit(&mut self, event: &Event, has_room: bool) -> bool {
        let is_success = event.outcome == Outcome::Success;
        let (sources, per_source, in_all, max_sources) = match is_success {
            // Each request to an HTTP port is a login.
            true if matches!(event.actor.listener, Some("admin" | "registry")) => {
                (&mut self.successes, 1, LISTED_LOGINS, LOGIN_SOURCES)
            }
            true => (
                &mut self.successes,
                LISTED_LOGINS_PER_SOURCE,
                LISTED_LOGINS,
                LOGIN_SOURCES,
            ),
            false => (
                &mut self.failures,
                LISTED_FAILURES_PER_SOURCE,
                LISTED_FAILURES,
                FAILING_SOURCES,
            ),
        };
        // A failed login can claim any name.
        let is_proven = is_success || event.kind != Kind::Login;
        let actor = Actor {
            principal: event.actor.principal.clone().filter(|_| is_proven),
            address: event.actor.address,
            listener: event.actor.listener,
            ..Actor::default()
        };
        let source = (event.kind, actor);
        if sources.counts.len() >= max_sources && !sources.counts.contains_key(&source) {
            sources
                .counts
                .entry((event.kind, Actor::default()))
                .or_default()
                .unlisted += 1;
            return false;
        }
        let counts = sources.counts.entry(source).or_default();
        let is_listed = has_room
            && counts.listed
                < if sources.listed < in_all {
                    per_source
                } else {
                    1
                };
        counts.listed += u64::from(is_listed);
        counts.unlisted += u64::from(!is_listed);
        sources.listed += u64::from(is_listed);
        is_listed
    }

    /// One event for each source that had some counted.
    pub fn into_counts(self) -> impl Iterator<Item = Event> {
        let of = |outcome, sources: Sources| {
            let unlisted = sources
                .counts
                .into_iter()
                .filter(|(_, counts)| counts.unlisted > 0);
            unlisted.map(move |((kind, actor), counts)| Event {
                count: Some(counts.unlisted),
                ..Event::new(kind, outcome, actor)
            })
        };
        of(Outcome::Failure, self.failures).chain(of(Outcome::Success, self.successes))
    }
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, SocketAddr};

    use super::*;

    fn failed_login(host: u32, user: u32) -> Event {
        let address = SocketAddr::from((Ipv4Addr::from(host), user as u16));
        Event::login(
            Actor::client(&user.to_string(), address, "sasl_ssl"),
            "PLAIN",
            Err("wrong".into()),
        )
    }

    #[test]
    fn one_flood_hides_no_other_source() {
        let mut tally = Tally::default();
        let listed = (0..10_000)
            .filter(|&user| tally.admit(&failed_login(1, user), true))
            .count();
        assert_eq!(listed, 20);
        assert!(tally.admit(&failed_login(2, 0), true));
        let counts = Vec::from_iter(tally.into_counts().map(|it| (it.actor.address, it.count)));
        assert_eq!(counts, [(Some(Ipv4Addr::from(1).into()), Some(9980))]);
    }

    #[test]
    fn every_event_is_listed_or_counted_in_a_bounded_number_of_records() {
        for seed in 0..20 {
            let (mut tally, mut random) = (Tally::default(), fastrand::Rng::with_seed(seed));
            let hosts = 1 << seed;
            let listed = (0..5000)
                .filter(|&user| {
                    tally.admit(
                        &failed_login(random.u32(..hosts), user),
                        random.u8(..10) > 0,
                    )
                })
                .count();
            let counts = Vec::from_iter(tally.into_counts().filter_map(|it| it.count));
            assert_eq!(listed as u64 + counts.iter().sum::<u64>(), 5000);
            assert!(listed + counts.len() <= LISTED_FAILURES as usize + 2 * FAILING_SOURCES + 1);
        }
    }
}
