//! Transactions: starting and ending a producer's, and finding those that hold readers back.

use ringlane_protocol::batch;
use ringlane_protocol::messages::*;

use super::error::check;
use super::{Client, Result, TopicPartition};

/// The default of Kafka's Java producer.
const TIMEOUT_MS: i32 = 60_000;

fn subject(id: &str) -> String {
    format!("transactional id {id:?}")
}

fn identity(id: i64, epoch: i16) -> batch::Producer {
    batch::Producer {
        id,
        epoch,
        base_sequence: 0,
        transactional: true,
    }
}

impl Client {
    async fn transaction_coordinator(&self, id: &str) -> Result<i32> {
        let request = FindCoordinatorRequest {
            key_type: TRANSACTION_KEY,
            coordinator_keys: vec![id.to_owned()],
            ..Default::default()
        };
        let found = self.call_any(&request).await?.coordinators.pop();
        let found = found.ok_or_else(|| super::Error::MissingResult(subject(id)))?;
        check(found.error_code, found.error_message.as_deref(), || {
            subject(id)
        })?;
        if self.address_of(found.node_id).is_err() {
            self.metadata(Some(&[]), false).await?;
        }
        Ok(found.node_id)
    }

    /// Aborts the id's open transaction, if there is one, and fences its producer.
    pub async fn init_transactions(
        &self,
        id: &str,
        timeout_ms: Option<i32>,
    ) -> Result<batch::Producer> {
        let request = InitProducerIdRequest {
            transactional_id: Some(id.to_owned()),
            transaction_timeout_ms: timeout_ms.unwrap_or(TIMEOUT_MS),
            ..Default::default()
        };
        self.retry(async || {
            let response = self
                .call_broker(self.transaction_coordinator(id).await?, &request)
                .await?;
            check(response.error_code, None, || subject(id))?;
            Ok(identity(response.producer_id, response.producer_epoch))
        })
        .await
    }

    pub async fn transaction(&self, id: &str) -> Result<TransactionState> {
        let request = DescribeTransactionsRequest {
            transactional_ids: vec![id.to_owned()],
        };
        self.retry(async || {
            let mut response = self
                .call_broker(self.transaction_coordinator(id).await?, &request)
                .await?;
            let state = response
                .transaction_states
                .pop()
                .ok_or_else(|| super::Error::MissingResult(subject(id)))?;
            check(state.error_code, None, || subject(id)).map(|()| state)
        })
        .await
    }

    /// The transactions of these producers on every broker, sorted by transactional id (KIP-664). Empty
    /// `producer_ids` selects all.
    pub async fn transactions(&self, producer_ids: &[i64]) -> Result<Vec<ListedTransaction>> {
        let request = ListTransactionsRequest {
            producer_id_filters: producer_ids.to_vec(),
            ..Default::default()
        };
        self.retry(async || {
            let mut listed = Vec::new();
            for broker in self.metadata(Some(&[]), false).await?.brokers {
                let response = self.call_broker(broker.node_id, &request).await?;
                check(response.error_code, None, || {
                    format!("the transactions of broker {}", broker.node_id)
                })?;
                listed.extend(response.transaction_states);
            }
            listed.sort_by(|one, other| one.transactional_id.cmp(&other.transactional_id));
            Ok(listed)
        })
        .await
    }

    /// The producers with a transaction open in each partition.
    pub async fn open_transactions(
        &self,
        partitions: &[TopicPartition],
    ) -> Result<Vec<(TopicPartition, ProducerState)>> {
        self.retry(async || {
            let mut open = Vec::new();
            for (leader, led) in self.by_leader(partitions).await?.0 {
                let topics = by_topic(led.iter().map(|led| (&led.topic, led.partition))).map(
                    |(name, partition_indexes)| DescribeProducersTopic {
                        name: name.clone(),
                        partition_indexes,
                    },
                );
                let request = DescribeProducersRequest {
                    topics: topics.collect(),
                };
                for topic in self.call_broker(leader, &request).await?.topics {
                    for result in topic.partitions {
                        let partition = TopicPartition::new(&topic.name, result.partition_index);
                        check(result.error_code, result.error_message.as_deref(), || {
                            partition.to_string()
                        })?;
                        let producers = result
                            .active_producers
                            .into_iter()
                            .filter(|it| it.current_txn_start_offset >= 0);
                        open.extend(producers.map(|producer| (partition.clone(), producer)));
                    }
                }
            }
            open.sort_by_key(|(partition, it)| (partition.clone(), it.current_txn_start_offset));
            Ok(open)
        })
        .await
    }
}

/// A transactional producer's connection to its coordinator. It speaks KIP-890's protocol only.
pub(super) struct TransactionManager {
    pub id: String,
    coordinator: Option<super::Connection>,
}

impl TransactionManager {
    pub fn new(id: &str) -> Self {
        Self {
            id: id.to_owned(),
            coordinator: None,
        }
    }

    /// Commits, and returns the producer id and epoch for the next transaction.
    pub async fn commit(
        &mut self,
        client: &Client,
        producer: batch::Producer,
    ) -> Result<batch::Producer> {
        let request = EndTxnRequest {
            transactional_id: self.id.clone(),
            producer_id: producer.id,
            producer_epoch: producer.epoch,
            committed: true,
        };
        client
            .retry(async || {
                let mut connection = match self.coordinator.take() {
                    Some(connection) => connection,
                    None => {
                        client
                            .open(client.transaction_coordinator(&self.id).await?)
                            .await?
                    }
                };
                let response = connection.call(&request).await?;
                check(response.error_code, None, || subject(&self.id))?;
                self.coordinator = Some(connection);
                Ok(identity(response.producer_id, response.producer_epoch))
            })
            .await
    }
}
