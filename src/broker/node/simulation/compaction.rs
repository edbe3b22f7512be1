//! A compacted topic. Every replica must end with each key's last value, and without deleted keys.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use ringlane_protocol::batch::BatchBuilder;
use ringlane_runtime::wall_ms;

use super::client::{Client, values};
use super::clocks::TOLERANCE_MS;
use super::cluster::{Cluster, eventually};
use super::history::History;
use super::workload::{append_once, create_topic, pause, spawn_workload};

pub const TOPIC: &str = "table";
const MIN_LAG_MS: i64 = 4_000;

#[derive(Default)]
pub struct CompactionModel {
    /// Each live key's offset.
    rows: RefCell<BTreeMap<u8, i64>>,
    end: Cell<i64>,
    /// When each acknowledged record was sent, by offset.
    sent_ms: RefCell<BTreeMap<i64, i64>>,
}

pub async fn start(cluster: &Rc<Cluster>, history: &Rc<History>) {
    let min_lag_ms = [0, MIN_LAG_MS][fastrand::usize(..2)];
    let settings = [
        ("min.compaction.lag.ms", &*min_lag_ms.to_string()),
        ("cleanup.policy", "compact"),
        ("segment.bytes", "4000"),
        ("min.cleanable.dirty.ratio", "0.1"),
    ];
    create_topic(&mut Client::new(cluster), TOPIC, 1, &settings).await;
    spawn_workload(
        cluster,
        history,
        None,
        async |client,
               History {
                   compaction: table, ..
               },
               producer| {
            pause(300).await;
            // Some keys are seldom written, so that a wrongly restored value is not overwritten before the
            // check.
            let (key, is_live) = (fastrand::u8(..) >> fastrand::u8(..8), fastrand::u8(..3) > 0);
            let sent_ms = wall_ms();
            let make = |producer| {
                let mut builder = BatchBuilder::default();
                builder.push(sent_ms, Some(&[key]), is_live.then_some(&[0; 300]), &[]);
                builder.finish(producer)
            };
            let offset = append_once(client, (TOPIC, 0), producer, make).await?;
            table.end.set(offset + 1);
            table.sent_ms.borrow_mut().insert(offset, sent_ms);
            let rows = &mut *table.rows.borrow_mut();
            rows.remove(&key);
            rows.extend(is_live.then_some((key, offset)));
            Some(())
        },
    );
    spawn_workload(cluster, history, (), async move |client, history, ()| {
        pause(6000).await;
        check_lag(client, &history.compaction, min_lag_ms).await
    });
}

/// No replica may have compacted away a record that is younger than `min.compaction.lag.ms`.
async fn check_lag(client: &mut Client, table: &CompactionModel, min_lag_ms: i64) -> Option<()> {
    let (node, end) = (
        fastrand::choice(client.describe(TOPIC, 0).await?.replica_nodes)?,
        table.end.get(),
    );
    let log = client.read_log(node, TOPIC, end).await?;
    let present: BTreeMap<_, _> = log.iter().flat_map(values).collect();
    for (offset, sent_ms) in table.sent_ms.borrow().range(..end) {
        let age_ms = wall_ms() - sent_ms;
        assert!(
            present.contains_key(offset) || age_ms + TOLERANCE_MS >= min_lag_ms,
            "node {node} has compacted offset {offset}, which is {age_ms} ms old"
        );
    }
    Some(())
}

pub async fn check(client: &mut Client, table: &CompactionModel) {
    let read_all = async || {
        let mut logs = Vec::new();
        for node in client.describe(TOPIC, 0).await?.replica_nodes {
            logs.push((node, client.read_log(node, TOPIC, table.end.get()).await?));
        }
        Some(logs)
    };
    for (node, log) in eventually("the table to be read", read_all).await {
        let mut rows = BTreeMap::new();
        for batch in log {
            let mut records = batch.records().unwrap();
            while let Some(record) = records.next_record().unwrap() {
                let key = record.key.unwrap()[0];
                rows.remove(&key);
                rows.extend(record.value.map(|_| (key, record.offset)));
            }
        }
        assert_eq!(rows, *table.rows.borrow(), "the table on node {node}");
    }
}
