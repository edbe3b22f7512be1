//! Idempotent producers that write one batch, and retry it long afterwards. Every leader must detect the
//! duplicate, even after the record has been deleted.

use std::cell::RefCell;
use std::rc::Rc;

use bytes::Bytes;

use super::client::Client;
use super::cluster::{Cluster, eventually};
use super::history::History;
use super::workload::{
    append_once, create_topic, pause, random_timestamp, spawn_workload, timestamped_batch,
};

pub const TOPIC: &str = "retried";

/// Each producer's acknowledged batch, and its offset.
#[derive(Default)]
pub struct RetryModel(RefCell<Vec<(Bytes, i64)>>);

impl RetryModel {
    pub async fn write(&self, client: &mut Client, timestamp: i64) -> Option<()> {
        let mut sent = Bytes::new();
        let make = |producer| {
            sent = timestamped_batch("payment", timestamp, producer);
            sent.clone()
        };
        let offset = append_once(client, (TOPIC, 0), &mut None, make).await?;
        self.0.borrow_mut().push((sent, offset));
        Some(())
    }

    async fn retry(&self, client: &mut Client, index: usize) -> Option<()> {
        let (batch, offset) = self.0.borrow()[index].clone();
        let again = client.produce(TOPIC, 0, -1, batch).await.ok()?;
        assert_eq!(again, offset, "a retry was stored a second time");
        Some(())
    }
}

pub async fn start(cluster: &Rc<Cluster>, history: &Rc<History>) {
    create_topic(
        &mut Client::new(cluster),
        TOPIC,
        1,
        &[("retention.ms", "-1")],
    )
    .await;
    spawn_workload(
        cluster,
        history,
        (),
        async |client, History { retries, .. }, ()| {
            pause(1500).await;
            retries.write(client, random_timestamp()).await?;
            if fastrand::u8(..10) == 0 {
                // -1 stands for the high watermark.
                client.delete_records(TOPIC, 0, -1).await?;
            }
            let index = fastrand::usize(..retries.0.borrow().len());
            retries.retry(client, index).await
        },
    );
}

pub async fn check(client: &mut Client, retries: &RetryModel) {
    let count = retries.0.borrow().len();
    assert!(count > 0);
    for index in 0..count {
        eventually("a retry to be answered", async || {
            let outcome = retries.retry(client, index).await;
            if outcome.is_none() {
                client.back_off().await;
            }
            outcome
        })
        .await;
    }
}
