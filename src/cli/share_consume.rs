//! `ringlane consume --share-group` (KIP-932). A record is acknowledged only once it has been written out.

use std::cell::Cell;
use std::pin::pin;

use clap::ValueEnum;
use ringlane_client::{AcknowledgeType, Client, Offsets, ShareConsumer, Topic};
use ringlane_protocol::ErrorCode;

use super::record_format::Format;
use super::registry::Decoder;
use super::{Interrupts, Outcome, output, warn};

const RECORDS_PER_POLL: u64 = 500;

#[derive(Clone, Copy, ValueEnum)]
pub enum Acknowledge {
    /// It is done
    Accept,
    /// It is to be tried again
    Release,
    /// It is given up, and goes to the group's dead-letter topic if there is one
    Reject,
}

pub struct Worker<'a> {
    pub client: &'a Client,
    pub group: String,
    pub format: Format,
    pub decoder: Decoder,
    pub acknowledge: Acknowledge,
    /// Stop when every record before these is acknowledged or archived.
    pub ends: Option<Offsets>,
    pub records_left: u64,
}

impl Worker<'_> {
    pub async fn run(mut self, topics: Vec<Topic>, starts: Offsets) -> Outcome {
        self.set_missing_start_offsets(starts).await?;
        let mut interrupts = Interrupts::catch()?;
        let mut consumer = ShareConsumer::new(self.client, &self.group, topics);
        let is_stopped = Cell::new(false);
        let shutdown_deadline = async {
            tokio::select! {
                () = interrupts.next() => {}
                _ = output::closed_pipe() => {}
            }
            is_stopped.set(true);
            let _ = tokio::time::timeout(super::consume::SHUTDOWN_TIMEOUT, interrupts.next()).await;
        };
        let work = async {
            let outcome = self.work(&mut consumer, &is_stopped).await;
            outcome.and(consumer.close().await.map_err(Into::into))
        };
        tokio::select! {
            outcome = pin!(work) => outcome,
            () = shutdown_deadline => Err("interrupted before the last records were acknowledged".into()),
        }
    }

    /// Sets the start offsets of the topics that the group has not read yet, unless it has members or
    /// `share.auto.offset.reset`.
    async fn set_missing_start_offsets(&self, mut starts: Offsets) -> Outcome {
        let begun = self.client.share_partitions(&self.group).await?;
        starts.retain(|partition, _| !begun.keys().any(|it| it.topic == partition.topic));
        let settings = self
            .client
            .group_settings(&self.group)
            .await
            .unwrap_or_default();
        if starts.is_empty() || settings.contains_key("share.auto.offset.reset") {
            return Ok(());
        }
        match self
            .client
            .reset_share_partitions(&self.group, &starts)
            .await
        {
            Err(error) if error.code() == Some(ErrorCode::NON_EMPTY_GROUP) => Ok(()),
            outcome => Ok(outcome?),
        }
    }

    async fn work(&mut self, consumer: &mut ShareConsumer, is_stopped: &Cell<bool>) -> Outcome {
        let acknowledge_type = match self.acknowledge {
            Acknowledge::Accept => AcknowledgeType::Accept,
            Acknowledge::Release => AcknowledgeType::Release,
            Acknowledge::Reject => AcknowledgeType::Reject,
        };
        while self.records_left > 0 && !is_stopped.get() {
            let polled = consumer
                .poll(self.records_left.min(RECORDS_PER_POLL) as usize)
                .await?;
            if polled.is_empty() && self.is_at_end().await? {
                break;
            }
            for acquired in polled {
                let mut missing = Vec::new();
                acquired.for_each(|record| -> Outcome {
                    missing.extend(self.decoder.missing(record));
                    Ok(())
                })?;
                for id in missing {
                    self.decoder.load(id).await?;
                }
                let (mut text, mut unprinted) = (Vec::new(), i64::MAX);
                acquired.for_each(|record| {
                    if self.records_left == 0 {
                        unprinted = unprinted.min(record.offset);
                        return Ok(());
                    }
                    self.records_left -= 1;
                    self.format.print(
                        &acquired.partition,
                        record,
                        self.decoder.decode(&acquired.partition.topic, record),
                        &mut text,
                    )
                })?;
                tokio::task::spawn_blocking(move || output::write(&text)).await??;
                let acknowledge_type = |offset| {
                    if offset < unprinted {
                        acknowledge_type
                    } else {
                        AcknowledgeType::Release
                    }
                };
                if let Err(error) = consumer.acknowledge(&acquired, acknowledge_type).await {
                    warn(format!("{error}; some records may be delivered again"));
                }
            }
        }
        Ok(())
    }

    async fn is_at_end(&self) -> Outcome<bool> {
        let Some(ends) = &self.ends else {
            return Ok(false);
        };
        let share_partitions = self.client.share_partitions(&self.group).await?;
        Ok(ends.iter().all(|(partition, end)| {
            share_partitions
                .get(partition)
                .is_some_and(|state| state.start_offset >= *end || state.lag == 0)
        }))
    }
}
