//! Model clients come, go, crash and lose replies, while topics change and the coordinator restarts.

use std::collections::BTreeMap;

use fastrand::Rng;
use ringlane_protocol::ErrorCode;

use super::client::{Client, Kind};
use super::for_seeds;
use super::host::Host;
use super::requests::*;

const TOPICS: [&str; 3] = ["t", "u", "v"];
const KINDS: [Kind; 3] = [Kind::Eager, Kind::Cooperative, Kind::Consumer];

pub struct Simulation {
    pub host: Host,
    pub clients: Vec<Client>,
    random: Rng,
    loses_replies: bool,
    acknowledged: BTreeMap<(String, i32), i64>,
}

impl Simulation {
    pub fn new(host: Host, random: Rng) -> Self {
        Self {
            host,
            clients: Vec::new(),
            random,
            loses_replies: false,
            acknowledged: BTreeMap::new(),
        }
    }

    fn small(mut random: Rng) -> Self {
        let mut host = Host::new(&[("t", random.i32(1..12)), ("u", random.i32(1..4))]);
        host.world.group_settings.consumer_assignment_interval_ms = 1000 * random.i32(0..2);
        Self::new(host, random)
    }

    pub fn add(&mut self, kind: Kind, topics: &[&'static str]) -> &mut Client {
        self.clients
            .push(Client::new(kind, topics.to_vec(), &mut self.random));
        self.clients.last_mut().unwrap()
    }

    /// Runs the clients, checking after each of their steps that no partition has two readers.
    pub fn run(&mut self, ms: u64) {
        let end_ms = self.host.world.elapsed_ms + ms;
        while let Some(next) =
            (0..self.clients.len()).min_by_key(|it| self.clients[*it].wakes_at_ms)
            && self.clients[next].wakes_at_ms < end_ms
        {
            let client = &mut self.clients[next];
            self.host.advance(
                client
                    .wakes_at_ms
                    .saturating_sub(self.host.world.elapsed_ms),
            );
            let before = client.owned.clone();
            let loses = self.loses_replies && self.random.u8(..10) == 0;
            client.act(&mut self.host, &mut self.random, loses);
            for gained in &client.owned - &before {
                let readers = self.clients.iter().filter(|it| it.owned.contains(&gained));
                assert_eq!(
                    readers.count(),
                    1,
                    "{gained:?} has two readers: {:#?}",
                    self.clients
                );
            }
        }
        self.host.advance(end_ms - self.host.world.elapsed_ms);
    }

    /// Whether exactly the subscribed partitions are being read, each by a subscriber.
    pub fn has_converged(&mut self) -> bool {
        let readable = |client: &Client| -> Named {
            let topics = self
                .host
                .world
                .topics
                .iter()
                .filter(|(name, _)| client.topics.contains(&name.as_str()));
            topics
                .flat_map(|(name, (_, count))| named(name, 0..*count))
                .collect()
        };
        let read: Named = self
            .clients
            .iter()
            .flat_map(|it| it.owned.clone())
            .collect();
        self.clients.iter().all(Client::is_at_rest)
            && self
                .clients
                .iter()
                .all(|it| it.owned.is_subset(&readable(it)))
            && read == self.clients.iter().flat_map(readable).collect()
            && (self.clients.is_empty() || self.host.state().ends_with("Stable"))
    }

    /// Allows for a crashed member's session, and a few rounds of heartbeats after it.
    #[track_caller]
    fn settle(&mut self) {
        self.loses_replies = false;
        self.run(CONSUMER_SESSION_MS + 30_000);
        assert!(
            self.has_converged(),
            "{}: {:#?}",
            self.host.state(),
            self.clients
        );
        self.clients
            .iter_mut()
            .for_each(|client| client.revoked.clear());
    }

    fn restart(&mut self) {
        match self.random.u8(..3) {
            0 => self.host.compact_fully(),
            1 => self.host.compact(|| self.random.bool()),
            _ => {}
        }
        self.host.restart();
    }

    fn some_topics(&mut self) -> Vec<&'static str> {
        TOPICS
            .into_iter()
            .filter(|_| self.random.u8(..4) > 0)
            .collect()
    }

    fn disturb(&mut self, kinds: &[Kind]) {
        let kind = *self.random.choice(kinds).unwrap();
        let topics = self.some_topics();
        let someone = self.random.choice(0..self.clients.len());
        match (self.random.u8(..12), someone) {
            (0..3, _) if self.clients.len() < 8 => {
                let instance = self.random.bool().then(|| self.random.u64(..).to_string());
                self.add(kind, &topics).instance = instance;
            }
            (3, Some(index)) => self.clients.remove(index).close(&mut self.host),
            (4, Some(index)) => drop(self.clients.remove(index)),
            // As in Kafka, a rejoin that a classic static member owes is lost when it restarts.
            (5, Some(index)) if self.clients[index].is_at_rest() => {
                let earlier = self.clients.remove(index);
                self.add(kind, &earlier.topics)
                    .instance
                    .clone_from(&earlier.instance);
                earlier.close(&mut self.host);
            }
            (6, Some(index)) if self.clients[index].is_at_rest() => {
                (self.clients[index].topics, self.clients[index].has_news) = (topics, true);
            }
            (7, _) if self.clients.iter().all(Client::is_at_rest) => self.grow_a_topic(),
            (8 | 9, _) => self.restart(),
            (_, Some(index)) => self.commit(index),
            (_, None) => {}
        }
    }

    fn grow_a_topic(&mut self) {
        let name = self.random.choice(TOPICS).unwrap();
        let count = self
            .host
            .world
            .topics
            .get(name)
            .map_or(0, |(_, count)| *count);
        self.host.set_topic(name, count + 1);
        // A classic leader notices in its metadata, and the others' rejoins do no harm.
        for client in self
            .clients
            .iter_mut()
            .filter(|it| it.kind != Kind::Consumer)
        {
            client.has_news = true;
        }
    }

    fn commit(&mut self, index: usize) {
        let (client, offset) = (&self.clients[index], self.random.i64(0..));
        let response = self
            .host
            .ask(commit(&client.id, client.epoch, &client.owned, offset));
        for (partition, topic) in client.owned.iter().zip(response.topics) {
            match topic.partitions[0].error_code {
                ErrorCode::NONE => drop(self.acknowledged.insert(partition.clone(), offset)),
                error => assert_ne!(client.kind, Kind::Consumer, "an owner's commit got {error}"),
            }
        }
    }
}

fn survives_chaos(kinds: &[Kind]) {
    for_seeds(100, |random| {
        let mut simulation = Simulation::small(random);
        for _ in 0..3 {
            simulation.loses_replies = true;
            for _ in 0..40 {
                simulation.disturb(kinds);
                let scale_ms = simulation.random.choice([50, 500, 8000]).unwrap();
                let pause_ms = simulation.random.u64(..scale_ms);
                simulation.run(pause_ms);
            }
            simulation.settle();
            assert_eq!(
                simulation.host.offsets(),
                Vec::from_iter(simulation.acknowledged.clone())
            );

            let written = simulation.host.log.len();
            simulation.host.restart();
            simulation.run(20_000);
            assert_eq!(
                simulation.host.log.len(),
                written,
                "a settled group stays so"
            );
            assert!(
                simulation
                    .clients
                    .iter()
                    .all(|client| client.revoked.is_empty())
            );
        }
    });
}

#[test]
fn a_classic_group_survives_chaos() {
    survives_chaos(&[Kind::Eager, Kind::Cooperative]);
}

#[test]
fn a_consumer_group_survives_chaos() {
    survives_chaos(&[Kind::Consumer]);
}

#[test]
fn a_group_that_keeps_changing_protocol_survives_chaos() {
    survives_chaos(&KINDS);
}

#[test]
fn a_join_or_a_leave_never_pauses_a_partition_that_stays_put() {
    for_seeds(50, |random| {
        let mut simulation = Simulation::small(random);
        simulation.add(Kind::Consumer, &TOPICS);
        simulation.settle();
        for _ in 0..10 {
            let joins = simulation.clients.len() == 1 || simulation.random.u8(..3) > 0;
            if joins {
                simulation.add(Kind::Consumer, &TOPICS);
            } else {
                let index = simulation.random.usize(..simulation.clients.len());
                simulation.clients.remove(index).close(&mut simulation.host);
            }
            simulation.loses_replies = true;
            for _ in 0..10 {
                simulation.run(3000);
                simulation.restart();
            }
            let moved = simulation
                .clients
                .last()
                .filter(|_| joins)
                .map(|it| it.owned.clone());
            let revoked: Named = simulation
                .clients
                .iter()
                .flat_map(|it| it.revoked.clone())
                .collect();
            assert_eq!(revoked, moved.unwrap_or_default());
            simulation.settle();
        }
    });
}

#[test]
fn a_rolling_change_of_clients_takes_a_group_to_the_consumer_protocol_and_back() {
    for_seeds(50, |random| {
        let mut simulation = Simulation::small(random);
        let classic = simulation
            .random
            .choice([Kind::Eager, Kind::Cooperative])
            .unwrap();
        let is_static = simulation.random.bool();
        for index in 0..4 {
            simulation.add(classic, &TOPICS).instance = is_static.then(|| index.to_string());
        }
        simulation.settle();
        for (kind, state) in [
            (Kind::Consumer, "consumer Stable"),
            (classic, "classic Stable"),
        ] {
            for _ in 0..4 {
                let earlier = simulation.clients.remove(0);
                simulation
                    .add(kind, &TOPICS)
                    .instance
                    .clone_from(&earlier.instance);
                earlier.close(&mut simulation.host);
                simulation.run(2000);
                simulation.restart();
                simulation.settle();
                assert!(
                    simulation
                        .clients
                        .iter()
                        .all(|client| client.times_fenced == 0)
                );
            }
            assert_eq!(simulation.host.state(), state);
        }
    });
}
