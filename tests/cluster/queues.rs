//! A job queue while the leaders of its partition, its group and its dead letters are killed.

use std::collections::{BTreeMap, BTreeSet};

use ringlane_protocol::batch::{BatchBuilder, Compression, Producer};

use crate::harness::*;
use crate::support::*;

#[allow(dead_code, reason = "each test binary uses a part of it")]
#[path = "../broker/worker.rs"]
mod worker;

use worker::*;

const JOBS: i64 = 600;
const KEYS: i64 = 20;

fn response(job: &Job) -> i8 {
    match job.offset % 10 {
        0 => REJECT,
        1 if job.delivery == 1 => RELEASE,
        _ => ACCEPT,
    }
}

/// What the workers have been told.
#[derive(Default)]
struct Ledger {
    /// The verdict was sent, and it was confirmed.
    done: BTreeSet<i64>,
    confirmed: BTreeSet<i64>,
    latest_of_key: BTreeMap<i64, i64>,
}

impl Ledger {
    /// Works until `count` jobs are done, with a new session after any failure.
    fn work(&mut self, cluster: &Cluster, worker: &mut Worker, count: i64) {
        wait_until("the jobs", || {
            if self.round(worker).is_none() {
                let leader = cluster.partitions("jobs")[0].leader_id;
                if cluster.up.contains(&leader) {
                    (worker.client, worker.epoch) = (cluster.client(leader), 0);
                }
            }
            self.done.len() as i64 >= count
        });
    }

    fn round(&mut self, worker: &mut Worker) -> Option<()> {
        let jobs = worker.try_fetch().ok()?.ok()?;
        for Job { offset, .. } in &jobs {
            assert!(!self.confirmed.contains(offset), "{offset} came back");
            assert!(
                *offset < KEYS || self.done.contains(&(offset - KEYS)),
                "{offset} is early"
            );
            assert!(self.latest_of_key.insert(offset % KEYS, *offset) <= Some(*offset));
        }
        let verdicts: Vec<_> = jobs.iter().map(|job| (job.offset, response(job))).collect();
        let settled = verdicts.iter().filter(|it| it.1 != RELEASE).map(|it| it.0);
        self.done.extend(settled.clone());
        worker
            .try_acknowledge(0, &verdicts)
            .ok()
            .filter(|code| code.is_ok())?;
        self.confirmed.extend(settled);
        Some(())
    }
}

#[test]
fn no_job_is_lost_or_reordered_while_leaders_are_killed() {
    let mut cluster = Cluster::started(&["group.share.min.record.lock.duration.ms=1000"]);
    cluster.create_on("jobs", &[&[1, 2, 3]], &[]);
    cluster.create_on(
        "dlq.jobs",
        &[&[2, 3, 1]],
        &[("errors.deadletterqueue.group.enable", "true")],
    );
    let settings = [
        ("share.auto.offset.reset", "earliest"),
        ("share.ordering", "key"),
        ("share.record.lock.duration.ms", "3000"),
        ("share.delivery.count.limit", "10"),
        ("errors.deadletterqueue.topic.name", "dlq.jobs"),
        ("errors.deadletterqueue.copy.record.enable", "true"),
    ];
    cluster.any_client().set_group("g", &settings).unwrap();
    let mut builder = BatchBuilder::new(Compression::Lz4);
    for job in 0..JOBS {
        builder.push(
            0,
            Some(&[(job % KEYS) as u8]),
            Some(&job.to_be_bytes()),
            &[],
        );
    }
    let jobs = builder.finish(Producer::NONE);
    cluster.at_leader("jobs", 0, |mut client| {
        client.produce("jobs", 0, jobs.clone())
    });

    let coordinator = |cluster: &Cluster| cluster.any_client().find_coordinator("g").node_id;
    let mut worker = Worker::join(cluster.client(coordinator(&cluster)), "g", "jobs");
    let mut ledger = Ledger::default();
    for round in 0..3 {
        ledger.work(&cluster, &mut worker, 200 * round + 50);
        let victim = match round {
            0 => cluster.settle("jobs")[0].leader_id,
            1 => coordinator(&cluster),
            _ => cluster.settle("dlq.jobs")[0].leader_id,
        };
        // With records in hand, whose locks die with the leader or else expire.
        let _ = worker.try_fetch();
        cluster.kill(&[victim]);
        ledger.work(&cluster, &mut worker, 200 * round + 200);
        cluster.start(&[victim]);
        for topic in ["jobs", "dlq.jobs", "__consumer_offsets"] {
            cluster.settle(topic);
        }
    }
    wait_until("the queue to be empty", || {
        ledger.work(&cluster, &mut worker, JOBS);
        cluster.json("group describe g")["depth"] == 0
    });
    let letters = cluster.at_leader("dlq.jobs", 0, |mut client| {
        client
            .offset("dlq.jobs", 0, LATEST)
            .map(|_| client.values("dlq.jobs", 0))
    });
    let dead = letters
        .iter()
        .map(|value| i64::from_be_bytes(value[..].try_into().unwrap()));
    assert_eq!(BTreeSet::from_iter(dead), (0..JOBS).step_by(10).collect());
}
