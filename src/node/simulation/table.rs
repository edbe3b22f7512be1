//! A compacted topic. Every replica must end with each key's last value, and without deleted keys.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use super::client::Client;
use super::cluster::{Cluster, eventually};
use super::history::History;
use super::workload::{append_once, create_topic, keep_doing, pause};
use crate::protocol::batch::BatchBuilder;
use crate::runtime::wall_ms;

const TOPIC: &str = "table";

#[derive(Default)]
pub struct Table {
    /// Each live key's offset.
    rows: RefCell<BTreeMap<u8, i64>>,
    end: Cell<i64>,
}

pub async fn start(cluster: &Rc<Cluster>, history: &Rc<History>) {
    let settings = [
        ("cleanup.policy", "compact"),
        ("segment.bytes", "4000"),
        ("min.cleanable.dirty.ratio", "0.1"),
    ];
    create_topic(&mut Client::new(cluster), TOPIC, 1, &settings).await;
    keep_doing(
        cluster,
        history,
        None,
        async |client, History { table, .. }, producer| {
            pause(300).await;
            // Some keys are seldom written, so that a value that came back would stay.
            let (key, is_live) = (fastrand::u8(..) >> fastrand::u8(..8), fastrand::u8(..3) > 0);
            let make = |producer| {
                let mut builder = BatchBuilder::default();
                builder.push(wall_ms(), Some(&[key]), is_live.then_some(&[0; 300]), &[]);
                builder.finish(producer)
            };
            let offset = append_once(client, (TOPIC, 0), producer, make).await?;
            table.end.set(offset + 1);
            let rows = &mut *table.rows.borrow_mut();
            rows.remove(&key);
            rows.extend(is_live.then_some((key, offset)));
            Some(())
        },
    );
}

pub async fn check(client: &mut Client, table: &Table) {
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
