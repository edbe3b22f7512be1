//! A tiered topic that keeps next to nothing locally, and a model of what reads and lookups by time must find.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use ringlane_protocol::ErrorCode;
use ringlane_protocol::batch::Producer;
use ringlane_protocol::messages::{EARLIEST, EARLIEST_LOCAL, LATEST};

use super::client::{Client, batches, values};
use super::cluster::{Cluster, eventually};
use super::history::History;
use super::workload::{append_once, create_topic, pause, spawn_workload, timestamped_batch};

pub const TOPIC: &str = "tiered";
pub const SEGMENT_BYTES: i64 = 4000;
/// The size of each batch, which has one record.
pub const BATCH_BYTES: i64 = 1000;
const VALUE_BYTES: usize = 930;

/// ListOffsets' special timestamps.
pub const MAX_TIMESTAMP: i64 = -3;
pub const LATEST_TIERED: i64 = -5;
pub const EARLIEST_PENDING_UPLOAD: i64 = -6;

#[derive(Default)]
pub struct TieredModel {
    /// Each acknowledged record's timestamp, by offset. The one producer leaves no gap.
    timestamps: RefCell<BTreeMap<i64, i64>>,
    /// The highest log start offset that DeleteRecords has asked for.
    pub asked_start: Cell<i64>,
    producer: Cell<Option<Producer>>,
    /// The node that acknowledged the last record, and a leader epoch in which it led.
    last_leader: Cell<(i32, i32)>,
}

pub async fn create(client: &mut Client, settings: &[(&str, &str)]) {
    let segment_bytes = SEGMENT_BYTES.to_string();
    let own = [
        ("remote.storage.enable", "true"),
        ("segment.bytes", &*segment_bytes),
        ("local.retention.bytes", "1"),
        ("retention.ms", "-1"),
    ];
    create_topic(client, TOPIC, 1, &[&own, settings].concat()).await;
}

impl TieredModel {
    pub fn end(&self) -> i64 {
        self.timestamps.borrow().len() as i64
    }

    pub async fn write(&self, client: &mut Client, count: usize) {
        for _ in 0..count {
            // Timestamps rise on the whole, but not from one record to the next.
            let (offset, mut producer) = (self.end(), self.producer.take());
            let timestamp = 1000 + 10 * offset + fastrand::i64(0..200);
            let make = |producer| {
                timestamped_batch(&format!("{offset:<VALUE_BYTES$}"), timestamp, producer)
            };
            let stored = eventually("a producer id", async || {
                append_once(client, (TOPIC, 0), &mut producer, make).await
            })
            .await;
            assert_eq!(stored, offset, "a record was stored twice, or lost");
            self.producer.set(producer);
            self.last_leader
                .set((client.leader(TOPIC, 0).await, client.known_epoch(TOPIC, 0)));
            self.timestamps.borrow_mut().insert(offset, timestamp);
        }
    }

    /// For the records that an unclean election has lost.
    pub fn forget_from(&self, offset: i64) {
        self.timestamps.borrow_mut().split_off(&offset);
        self.producer.set(None);
    }

    pub async fn trim(&self, client: &mut Client, offset: i64) -> Option<()> {
        self.asked_start.update(|it| it.max(offset));
        client.delete_records(TOPIC, 0, offset).await
    }

    /// Fetches once, and returns the next offset. A record that exists is never out of range.
    pub async fn read(&self, client: &mut Client, node: i32, offset: i64) -> Option<i64> {
        // A consumer that has seen a later leader epoch is refused by a deposed leader (KIP-320).
        let (_, epoch) = self.last_leader.get();
        let data = client
            .fetch_in_epoch(node, (TOPIC, 0), offset, 0, epoch)
            .await?;
        let data = match data.error_code {
            ErrorCode::FENCED_LEADER_EPOCH => client.fetch(node, TOPIC, 0, offset, 0).await?,
            _ => data,
        };
        let may_be_gone = offset < self.asked_start.get();
        assert!(
            data.error_code != ErrorCode::OFFSET_OUT_OF_RANGE || may_be_gone,
            "node {node} lacks offset {offset}"
        );
        let mut next = offset;
        for (at, value) in batches(&data).flat_map(|it| values(&it)) {
            assert_eq!((at, value), (next, next.to_string()), "on node {node}");
            next += 1;
        }
        (data.error_code == ErrorCode::NONE).then_some(next)
    }

    /// Reads every record from `offset` on, from the leader.
    pub async fn read_all(&self, client: &mut Client, mut offset: i64) {
        while offset < self.end() {
            offset = eventually("a fetch with records", async || {
                let leader = client.leader(TOPIC, 0).await;
                let next = self.read(client, leader, offset).await;
                if next.is_none() {
                    client.back_off().await;
                }
                next.filter(|&it| it > offset)
            })
            .await;
        }
    }

    /// The answer must be right for the records and some log start offset that were there during the request.
    pub async fn check_lookup(&self, client: &mut Client, target: i64) -> Option<()> {
        let (start, mut end) = (client.list_offset(TOPIC, 0, EARLIEST).await?.0, self.end());
        // A leader that has been deposed, and has not heard so, answers for the records that it has.
        if client.leader(TOPIC, 0).await != self.last_leader.get().0 {
            end = end.min(client.list_offset(TOPIC, 0, LATEST).await?.0);
        }
        let (offset, timestamp) = client.list_offset(TOPIC, 0, target).await?;
        let (records, sure_from) = (self.timestamps.borrow(), self.asked_start.get());
        assert!(
            start <= sure_from && (offset < 0 || offset >= start),
            "{offset} is before {start}"
        );
        assert!(records.get(&offset).is_none_or(|&it| it == timestamp));
        let is_better = |&(&at, &time): &(&i64, &i64)| match target {
            MAX_TIMESTAMP => time > timestamp || (time == timestamp && at < offset),
            _ => time >= target && (offset < 0 || at < offset),
        };
        assert!(offset < 0 || timestamp >= target);
        assert_eq!(
            records.range(sure_from.min(end)..end).find(is_better),
            None,
            "{target} gave offset {offset}, at {timestamp}"
        );
        Some(())
    }

    /// Waits until every closed segment is uploaded, and gone from the leader's disk.
    pub async fn until_tiered(&self, client: &mut Client) {
        let least = self.end() - 2 * SEGMENT_BYTES / BATCH_BYTES;
        eventually("the closed segments to be tiered", async || {
            let (local, _) = client.list_offset(TOPIC, 0, EARLIEST_LOCAL).await?;
            let (pending, _) = client
                .list_offset(TOPIC, 0, EARLIEST_PENDING_UPLOAD)
                .await?;
            assert!(
                local <= pending,
                "offsets {pending} to {local} are on neither tier"
            );
            (local >= least).then_some(())
        })
        .await;
    }
}

pub async fn start(cluster: &Rc<Cluster>, history: &Rc<History>) {
    create(&mut Client::new(cluster), &[]).await;
    spawn_workload(cluster, history, (), async |client, history, ()| {
        pause(400).await;
        history.tiered.write(client, 1).await;
        Some(())
    });
    spawn_workload(
        cluster,
        history,
        0,
        async |client, History { tiered, .. }, offset| {
            pause(400).await;
            let node = fastrand::choice(client.describe(TOPIC, 0).await?.replica_nodes)?;
            if fastrand::u8(..5) == 0 || *offset < tiered.asked_start.get() {
                *offset = fastrand::i64(tiered.asked_start.get()..=tiered.end());
            }
            *offset = tiered.read(client, node, *offset).await?;
            Some(())
        },
    );
    spawn_workload(
        cluster,
        history,
        (),
        async |client, History { tiered, .. }, ()| {
            pause(1500).await;
            match fastrand::u8(..30) {
                0 => {
                    tiered
                        .trim(client, tiered.end() - (tiered.end() >> fastrand::u8(..6)))
                        .await
                }
                1..8 => tiered.check_lookup(client, MAX_TIMESTAMP).await,
                _ => {
                    tiered
                        .check_lookup(client, fastrand::i64(900..1300 + 10 * tiered.end()))
                        .await
                }
            }
        },
    );
}

pub async fn check(client: &mut Client, tiered: &TieredModel) {
    tiered.until_tiered(client).await;
    tiered.read_all(client, tiered.asked_start.get()).await;
}
