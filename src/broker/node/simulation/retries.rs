//! Producers that write once, and retry long afterwards. Every leader must know them all, even once
//! their records are deleted.

use std::cell::RefCell;
use std::rc::Rc;

use bytes::Bytes;

use super::client::Client;
use super::cluster::{Cluster, eventually};
use super::history::History;
use super::workload::{append_once, create_topic, dated_batch, keep_doing, odd_timestamp, pause};

pub const TOPIC: &str = "retried";

/// Each producer's acknowledged batch, and its offset.
#[derive(Default)]
pub struct Retries(RefCell<Vec<(Bytes, i64)>>);

impl Retries {
    pub async fn write(&self, client: &mut Client, timestamp: i64) -> Option<()> {
        let mut sent = Bytes::new();
        let make = |producer| {
            sent = dated_batch("payment", timestamp, producer);
            sent.clone()
        };
        let offset = append_once(client, (TOPIC, 0), &mut None, make).await?;
        self.0.borrow_mut().push((sent, offset));
        Some(())
    }

    async fn retry(&self, client: &mut Client, place: usize) -> Option<()> {
        let (batch, offset) = self.0.borrow()[place].clone();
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
    keep_doing(
        cluster,
        history,
        (),
        async |client, History { retries, .. }, ()| {
            pause(1500).await;
            retries.write(client, odd_timestamp()).await?;
            if fastrand::u8(..10) == 0 {
                // -1 stands for all that is committed.
                client.delete_records(TOPIC, 0, -1).await?;
            }
            let place = fastrand::usize(..retries.0.borrow().len());
            retries.retry(client, place).await
        },
    );
}

pub async fn check(client: &mut Client, retries: &Retries) {
    let count = retries.0.borrow().len();
    assert!(count > 0);
    for place in 0..count {
        eventually("a retry to be answered", async || {
            let outcome = retries.retry(client, place).await;
            if outcome.is_none() {
                client.back_off().await;
            }
            outcome
        })
        .await;
    }
}
