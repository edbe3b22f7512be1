//! The one Kafka client, for the commands and the load generator. It knows nothing of the broker.
//!
//! It runs on a current-thread tokio runtime. This file owns the list of brokers, the idle
//! connections to them, and the rule for retries.

mod cluster;
mod connection;
mod error;
mod fetcher;
mod groups;
mod login;
mod member;
mod mirrors;
mod monitoring;
mod offsets;
mod producer;
mod registry;
mod rights;
mod security;
mod share_consumer;
mod share_groups;
mod topics;
mod transactions;

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant, UNIX_EPOCH};

pub use cluster::{Assignment, Election, Reassignment};
use connection::Connection;
pub use error::{Error, Result};
pub use fetcher::{Fetched, Fetcher};
pub use groups::{Group, GroupMember, GroupProtocol};
pub use login::{Login, Security};
pub use member::Member;
pub use monitoring::NodeAnswer;
pub use offsets::{Offsets, TopicPartition};
pub use producer::{
    Acknowledged, Acks, NewRecord, Producer, ProducerOptions, REQUEST_BYTES, partition_of_key,
};
pub use ringlane_common::position::Position;
use ringlane_protocol::Request;
use ringlane_protocol::messages::{MetadataRequest, MetadataRequestTopic, MetadataResponse};
pub use share_consumer::{AcknowledgeType, ShareConsumer};
pub use topics::{NewTopic, SettingChange, Topic};

/// The time allowed for all bootstrap addresses together. It is short because a wrong address is often
/// silent, and a user is waiting.
const BOOTSTRAP_TIMEOUT: Duration = Duration::from_secs(8);
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// A cluster as seen from outside. Clones share their connections.
#[derive(Clone)]
pub struct Client(Rc<Shared>);

/// What another thread needs to make a client of its own.
#[derive(Clone)]
pub struct ClientConfig {
    bootstrap: Vec<String>,
    timeout: Duration,
    security: Arc<Security>,
}

impl ClientConfig {
    /// `timeout` bounds each response, and each series of retries.
    pub fn new(bootstrap: Vec<String>, timeout: Duration, security: Security) -> Self {
        Self {
            bootstrap,
            timeout,
            security: security.into(),
        }
    }

    pub fn is_anonymous(&self) -> bool {
        self.security.login.is_none()
    }
}

struct Shared {
    bootstrap: Vec<String>,
    timeout: Duration,
    security: Arc<Security>,
    brokers: RefCell<BTreeMap<i32, String>>,
    /// By address. A call takes its connection out, so a failed or cancelled call closes it.
    idle: RefCell<HashMap<String, Connection>>,
}

impl Client {
    pub fn config(&self) -> ClientConfig {
        ClientConfig {
            bootstrap: self.0.bootstrap.clone(),
            timeout: self.0.timeout,
            security: self.0.security.clone(),
        }
    }

    /// Reaches one of the bootstrap addresses, or fails at once.
    pub async fn connect(
        ClientConfig {
            bootstrap,
            timeout,
            security,
        }: ClientConfig,
    ) -> Result<Self> {
        let client = Self(Rc::new(Shared {
            bootstrap,
            timeout,
            security,
            brokers: RefCell::default(),
            idle: RefCell::default(),
        }));
        let time_limit = timeout.min(BOOTSTRAP_TIMEOUT / client.0.bootstrap.len() as u32);
        client.metadata_within(time_limit, Some(&[]), false).await?;
        Ok(client)
    }

    pub fn timeout(&self) -> Duration {
        self.0.timeout
    }

    /// Asks about the named topics, or all of them, and learns the brokers' addresses.
    pub async fn metadata(
        &self,
        topics: Option<&[&str]>,
        create: bool,
    ) -> Result<MetadataResponse> {
        self.metadata_within(self.response_timeout(), topics, create)
            .await
    }

    async fn metadata_within(
        &self,
        time_limit: Duration,
        topics: Option<&[&str]>,
        create: bool,
    ) -> Result<MetadataResponse> {
        let named = |name: &&str| MetadataRequestTopic {
            name: Some((*name).to_owned()),
            ..Default::default()
        };
        let request = MetadataRequest {
            topics: topics.map(|names| names.iter().map(named).collect()),
            allow_auto_topic_creation: create,
            ..Default::default()
        };
        let response = self.call_any_within(time_limit, &request).await?;
        error::check(response.error_code, None, || {
            "the cluster's metadata".to_owned()
        })?;
        let brokers = response.brokers.iter();
        self.0.brokers.replace(
            brokers
                .map(|broker| (broker.node_id, address(&broker.host, broker.port)))
                .collect(),
        );
        Ok(response)
    }

    /// Asks the first broker that answers, starting with those already connected.
    async fn call_any<R: Request>(&self, request: &R) -> Result<R::Response> {
        self.call_any_within(Duration::MAX, request).await
    }

    /// How long a broker may be silent before it counts as frozen. With several brokers this is a part of the
    /// timeout, which leaves time to try another.
    fn response_timeout(&self) -> Duration {
        match self.0.brokers.borrow().len() {
            0 | 1 => self.0.timeout,
            _ => self.0.timeout / 4,
        }
    }

    async fn call_any_within<R: Request>(
        &self,
        waited: Duration,
        request: &R,
    ) -> Result<R::Response> {
        let mut addresses = self.0.bootstrap.clone();
        let brokers = self.0.brokers.borrow().clone().into_values();
        addresses.extend(brokers.filter(|address| !self.0.bootstrap.contains(address)));
        addresses.sort_by_key(|address| !self.0.idle.borrow().contains_key(address));
        let mut first_error = None;
        for address in addresses {
            let call = self.call_address(address.clone(), request);
            let answer = tokio::time::timeout(waited, call).await;
            match answer.unwrap_or(Err(Error::TimedOut { address, waited })) {
                Err(error) if error.is_retriable() => first_error = first_error.or(Some(error)),
                outcome => return outcome,
            }
        }
        Err(first_error.expect("there is a bootstrap address"))
    }

    async fn call_broker<R: Request>(&self, id: i32, request: &R) -> Result<R::Response> {
        self.call_address(self.address_of(id)?, request).await
    }

    async fn call_address<R: Request>(&self, address: String, request: &R) -> Result<R::Response> {
        let idle = self.0.idle.borrow_mut().remove(&address);
        let mut connection = match idle.filter(|connection| !connection.is_expiring()) {
            Some(connection) => connection,
            None => Connection::open(&address, self.0.timeout, &self.0.security).await?,
        };
        let response = connection.call(request).await?;
        self.0.idle.borrow_mut().insert(address, connection);
        Ok(response)
    }

    /// A connection for one producer or fetcher to keep.
    async fn open(&self, broker: i32) -> Result<Connection> {
        Connection::open(
            &self.address_of(broker)?,
            self.response_timeout(),
            &self.0.security,
        )
        .await
    }

    fn address_of(&self, broker: i32) -> Result<String> {
        self.0
            .brokers
            .borrow()
            .get(&broker)
            .cloned()
            .ok_or(Error::UnknownBroker(broker))
    }

    /// How long a broker may work on a request. Under the timeout, so that its own error arrives.
    fn broker_timeout_ms(&self) -> i32 {
        i32::try_from(self.0.timeout.as_millis() * 9 / 10).unwrap_or(i32::MAX)
    }

    /// Repeats `attempt` while it fails with a retriable error, up to the timeout.
    async fn retry<T>(&self, mut attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
        let mut backoff = Backoff::new(self.0.timeout);
        loop {
            match attempt().await {
                Ok(value) => return Ok(value),
                Err(error) => tokio::time::sleep(backoff.after(error)?).await,
            }
        }
    }
}

/// Milliseconds since 1970, as records hold them.
pub fn timestamp_now() -> i64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as i64
}

/// `host:port`, as sockets take it.
pub fn address(host: &str, port: i32) -> String {
    if host.contains(':') {
        format!("[{host}]:{port}")
    } else {
        format!("{host}:{port}")
    }
}

/// Spaces out the retries of one series of failures, and ends them after a timeout.
struct Backoff {
    time_limit: Duration,
    first_failure: Option<Instant>,
}

impl Backoff {
    fn new(time_limit: Duration) -> Self {
        Self {
            time_limit,
            first_failure: None,
        }
    }

    /// How long to pause before another attempt, or `error` if there is to be none.
    fn after(&mut self, error: Error) -> Result<Duration> {
        let waited = match error {
            Error::TimedOut { waited, .. } => waited,
            _ => Duration::ZERO,
        };
        self.pause(waited)
            .filter(|_| error.is_retriable())
            .ok_or(error)
    }

    /// The pause after a failure that took `waited` to show, or `None` once the timeout has passed.
    fn pause(&mut self, waited: Duration) -> Option<Duration> {
        let failing_for = self
            .first_failure
            .get_or_insert_with(Instant::now)
            .elapsed();
        (failing_for + waited < self.time_limit)
            .then(|| failing_for.clamp(FIRST_PAUSE, LONGEST_PAUSE))
    }

    fn succeeded(&mut self) {
        self.first_failure = None;
    }
}
