//! Topics with retention by time and by size, and a model of what must still be in them.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use ringlane_protocol::ErrorCode;
use ringlane_runtime::wall_ms;

use super::client::{Client, values};
use super::clocks::TOLERANCE_MS;
use super::cluster::{Cluster, eventually};
use super::history::History;
use super::workload::{
    append_once, create_topic, pause, random_timestamp, spawn_workload, timestamped_batch,
};

pub const BY_TIME: &str = "by-time";
pub const BY_SIZE: &str = "by-size";
const RETENTION_MS: i64 = 15_000;
const VALUE_BYTES: usize = 930;
/// The size of a batch with one such value.
const BATCH_BYTES: i64 = 1_000;
const RETAINED_BATCHES: i64 = 20;
/// How many batches the leader may have beyond the acknowledged ones.
const UNACKNOWLEDGED_BATCHES: i64 = 1;

struct Acknowledged {
    value: String,
    /// The earliest time from which retention may count the record's age.
    age_from_ms: i64,
}

#[derive(Default)]
pub struct RetentionModel(RefCell<BTreeMap<(&'static str, i64), Acknowledged>>);

impl RetentionModel {
    fn end(&self, topic: &'static str) -> i64 {
        let records = self.0.borrow();
        let last = records.range((topic, 0)..(topic, i64::MAX)).next_back();
        last.map_or(0, |((_, offset), _)| offset + 1)
    }

    /// Every record before `start` must be past the topic's retention.
    fn check_start(&self, topic: &'static str, node: i32, start: i64) {
        let (end, now_ms) = (self.end(topic), wall_ms());
        for ((_, offset), record) in self.0.borrow().range((topic, 0)..(topic, start)) {
            let age_ms = now_ms - record.age_from_ms;
            let is_due = match topic {
                BY_TIME => age_ms + TOLERANCE_MS > RETENTION_MS,
                _ => end + UNACKNOWLEDGED_BATCHES - offset > RETAINED_BATCHES,
            };
            assert!(
                is_due,
                "node {node} has deleted offset {offset} of {topic}, which is {age_ms} ms old and ends at {end}"
            );
        }
    }

    /// Returns the replica's log start offset, once it serves every acknowledged record from there on.
    async fn check_replica(
        &self,
        client: &mut Client,
        topic: &'static str,
        node: i32,
    ) -> Option<i64> {
        let end = self.end(topic);
        let data = client.fetch(node, topic, 0, end, 0).await;
        let start = data
            .filter(|it| it.error_code == ErrorCode::NONE)?
            .log_start_offset;
        self.check_start(topic, node, start);
        let log = client.read_from(node, topic, start, end).await?;
        let log: BTreeMap<_, _> = log.iter().flat_map(values).collect();
        for ((_, offset), record) in self.0.borrow().range((topic, start.min(end))..(topic, end)) {
            let found = log.get(offset);
            assert_eq!(found, Some(&record.value), "{topic} on node {node}");
        }
        Some(start)
    }
}

pub async fn start(cluster: &Rc<Cluster>, history: &Rc<History>) {
    let has_append_times = fastrand::u8(..4) == 0;
    let timestamps = ["CreateTime", "LogAppendTime"][usize::from(has_append_times)];
    let (time, size) = (
        RETENTION_MS.to_string(),
        (RETAINED_BATCHES * BATCH_BYTES).to_string(),
    );
    for (topic, retention_ms, retention_bytes) in [(BY_TIME, &*time, "-1"), (BY_SIZE, "-1", &*size)]
    {
        let settings = [
            ("segment.bytes", "6000"),
            ("retention.ms", retention_ms),
            ("retention.bytes", retention_bytes),
            ("message.timestamp.type", timestamps),
        ];
        create_topic(&mut Client::new(cluster), topic, 1, &settings).await;
        spawn_workload(
            cluster,
            history,
            None,
            async move |client, history, producer| {
                pause(600).await;
                let (value, sent_ms, timestamp) = (
                    format!("{:x}", fastrand::u64(..)),
                    wall_ms(),
                    random_timestamp(),
                );
                let make = |producer| {
                    let batch =
                        timestamped_batch(&format!("{value:VALUE_BYTES$}"), timestamp, producer);
                    assert_eq!(batch.len() as i64, BATCH_BYTES);
                    batch
                };
                let offset = append_once(client, (topic, 0), producer, make).await?;
                let age_from_ms = match has_append_times || timestamp < 0 {
                    true => sent_ms,
                    false => timestamp.min(sent_ms),
                };
                let records = &mut history.retention.0.borrow_mut();
                records.insert((topic, offset), Acknowledged { value, age_from_ms });
                Some(())
            },
        );
        spawn_workload(cluster, history, (), async move |client, history, ()| {
            pause(4000).await;
            let node = fastrand::choice(client.describe(topic, 0).await?.replica_nodes)?;
            let checked = history.retention.check_replica(client, topic, node).await;
            checked.map(drop)
        });
    }
}

/// Every replica must also delete what is due, whatever the timestamps were.
pub async fn check(client: &mut Client, retention: &RetentionModel) {
    for (topic, most_kept) in [(BY_SIZE, RETAINED_BATCHES + 6), (BY_TIME, 0)] {
        eventually("retention to delete what is due", async || {
            for node in client.describe(topic, 0).await?.replica_nodes {
                let start = retention.check_replica(client, topic, node).await?;
                (retention.end(topic) - start <= most_kept).then_some(())?;
            }
            Some(())
        })
        .await;
    }
}
