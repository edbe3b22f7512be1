//! The Kafka client with which a shard calls a mirror's source. Its errors are text for an operator, and hold no secret.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use ringlane_common::config::{BrokerSettings, Mechanism};
use ringlane_common::security::Login;
use ringlane_common::security::oauth::{TokenOptions, TokenSource};
use ringlane_common::security::tls::{ClientTls, Pem};
use ringlane_protocol::messages::*;
use ringlane_protocol::{ApiKey, ErrorCode, Request, decode_response, encode_request};
use ringlane_runtime::{Charge, now, timeout};
use ringlane_schema::cluster::{MirrorSourceT, MirrorT};
use rustls::ClientConfig;

use crate::peer::Wire;
use crate::shard::ShardContext;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Until the first byte of a response.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
/// The rest of a response must come at least this fast.
const SLOWEST_BYTES_PER_SECOND: usize = 100_000;
/// Brokers close an idle connection after ten minutes, and so would fail its next request.
const IDLE_LIMIT: Duration = Duration::from_secs(60);
/// As a response's size: TLS's first bytes for an alert.
const TLS_ALERT: usize = 0x1503;

/// The versions whose fields this client fills in.
fn usable_versions(api: ApiKey) -> (i16, i16) {
    match api {
        ApiKey::Fetch => (11, 15),
        ApiKey::Metadata => (7, 12),
        ApiKey::ListOffsets => (4, 7),
        ApiKey::ListGroups => (4, 5),
        ApiKey::OffsetFetch => (5, 9),
        ApiKey::SaslHandshake => (1, 1),
        _ => (*api.versions().start(), *api.versions().end()),
    }
}

pub(super) struct Connection {
    context: Rc<ShardContext>,
    wire: Box<dyn Wire>,
    address: String,
    client_id: String,
    versions: BTreeMap<ApiKey, i16>,
    correlation_id: i32,
    used_at: Instant,
    /// Shortly before the broker would ask for another login (KIP-368).
    expires: Option<Instant>,
}

impl Connection {
    pub fn version(&self, api: ApiKey) -> Option<i16> {
        self.versions.get(&api).copied()
    }

    pub fn limit_version(&mut self, api: ApiKey, most: i16) {
        self.versions
            .entry(api)
            .and_modify(|it| *it = most.min(*it));
    }

    pub fn is_stale(&self) -> bool {
        now() - self.used_at > IDLE_LIMIT || self.expires.is_some_and(|it| it <= now())
    }

    /// Also returns the memory of the response. After an error the connection must be dropped.
    pub async fn call_holding<R: Request>(
        &mut self,
        request: &R,
    ) -> Result<(R::Response, Charge), String> {
        let address = &self.address;
        let version = self.version(R::KEY).ok_or_else(|| format!("{address} has no version of {} that a mirror can use: it must be Kafka 2.6 or later", R::KEY))?;
        let lost = |error: io::Error| format!("lost the connection to {address}: {error}");
        let silent = || format!("{address} does not answer in time");
        self.correlation_id = self.correlation_id.wrapping_add(1);
        let frame = Bytes::from(
            encode_request(self.correlation_id, &self.client_id, version, request).to_vec(),
        );
        let asked = async {
            self.wire
                .send(vec![frame.slice(size_of::<i32>()..)])
                .await?;
            self.wire.next_length().await
        };
        let bytes = timeout(ANSWER_TIMEOUT, asked)
            .await
            .ok_or_else(silent)?
            .map_err(lost)?;
        let most = self.context.node.memory.total / 4;
        if bytes >> 16 == TLS_ALERT {
            return Err(format!(
                "{address} speaks TLS: give --source-config a file with security.protocol=SSL or SASL_SSL"
            ));
        } else if bytes > most {
            return Err(format!(
                "{address} announced a response of {bytes} bytes: either it is not a Kafka listener, or that is too much for --memory"
            ));
        }
        let memory = self.context.pools.mirrors.reserve(bytes).await;
        let limit = ANSWER_TIMEOUT + Duration::from_secs((bytes / SLOWEST_BYTES_PER_SECOND) as u64);
        let frame = timeout(limit, self.wire.receive(bytes))
            .await
            .ok_or_else(silent)?
            .map_err(lost)?;
        self.used_at = now();
        match decode_response::<R>(&frame, version, &mut { most }) {
            Ok((id, response)) if id == self.correlation_id => Ok((response, memory)),
            Ok(_) => Err(format!("{address} answered a request that was not sent")),
            Err(error) => Err(format!(
                "{address} does not answer in Kafka's protocol: {error}"
            )),
        }
    }

    pub async fn call<R: Request>(&mut self, request: &R) -> Result<R::Response, String> {
        Ok(self.call_holding(request).await?.0)
    }

    async fn negotiate(&mut self) -> Result<(), String> {
        for offered in self.call(&ApiVersionsRequest::default()).await?.api_keys {
            if let Some(api) = ApiKey::from_code(offered.api_key) {
                let (least, most) = usable_versions(api);
                let version = most.min(offered.max_version);
                self.versions
                    .extend((version >= least.max(offered.min_version)).then_some((api, version)));
            }
        }
        Ok(())
    }

    async fn log_in(&mut self, login: &Login) -> Result<(), String> {
        let (began, address, mut lifetime_ms) = (now(), self.address.clone(), 0);
        let refused = |reason: &str| format!("{address} refused the login {login}: {reason}");
        let offer = self
            .call(&SaslHandshakeRequest {
                mechanism: login.mechanism().name().into(),
            })
            .await?;
        match offer.error_code {
            ErrorCode::NONE => {}
            ErrorCode::ILLEGAL_SASL_STATE => return Err(refused("its listener has no SASL")),
            _ => {
                return Err(refused(&format!(
                    "sasl.mechanism must be one of {}",
                    offer.mechanisms.join(", ")
                )));
            }
        }
        let send = async |token: String| {
            let response = self
                .call(&SaslAuthenticateRequest {
                    auth_bytes: token.into(),
                })
                .await?;
            lifetime_ms = response.session_lifetime_ms.max(0) as u64;
            match response.error_code {
                ErrorCode::NONE => Ok(response.auth_bytes),
                code => Err(refused(&response.error_message.unwrap_or(code.to_string()))),
            }
        };
        (login.exchange(send).await?)
            .map_err(|cause| format!("cannot log in to {address} {login}: {cause}"))?;
        self.expires = began
            .checked_add(Duration::from_millis(lifetime_ms / 10 * 7))
            .filter(|_| lifetime_ms > 0);
        Ok(())
    }
}

pub(super) struct Source {
    context: Rc<ShardContext>,
    pub mirror: Arc<MirrorT>,
    /// An error fails every call.
    pub security: Result<(Option<Arc<ClientConfig>>, Option<Login>), String>,
    brokers: RefCell<BTreeMap<i32, String>>,
    /// By address. A call takes its connection out, so one that fails closes it.
    idle: RefCell<BTreeMap<String, Connection>>,
}

fn security_of(
    source: &MirrorSourceT,
    settings: &BrokerSettings,
) -> Result<(Option<Arc<ClientConfig>>, Option<Login>), String> {
    let pem = |origin: &str, text: &Option<String>| {
        Some(Pem {
            origin: origin.into(),
            text: text.clone()?,
        })
    };
    let tls = ClientTls {
        authorities: pem("the source's authorities", &source.authorities),
        identity: pem("the mirror's certificate", &source.certificate)
            .zip(pem("the mirror's key", &source.key)),
        checks_name: source.checks_name,
    };
    let login = |name: &String| {
        let mechanism = Mechanism::from_name(name).ok_or("the SASL mechanism is not supported")?;
        if mechanism != Mechanism::OAuthBearer {
            let (user, password) = source
                .user
                .clone()
                .zip(source.password.clone())
                .ok_or("SASL needs a user and a password")?;
            return Ok(Login::Password {
                mechanism,
                user,
                password,
            });
        }
        let tokens = TokenSource::new(TokenOptions {
            url: source.token_url.clone().unwrap_or_default(),
            client_id: source.user.clone(),
            client_secret: source.password.clone(),
            scope: source.token_scope.clone(),
            authorities: pem(
                "the token endpoint's authorities",
                &source.token_authorities,
            ),
            extensions: source.extensions.clone().unwrap_or_default(),
        })?;
        // Whoever may create a mirror could otherwise have any of this node's files sent to a source of their own.
        match tokens.file() {
            Some(file) if !settings.mirror_token_files.iter().any(|it| file == it) => Err(format!(
                "the token file {file:?} is not in this node's mirror.token.files"
            )),
            _ => Ok(Login::Token(tokens)),
        }
    };
    Ok((
        source.has_tls.then(|| tls.config()).transpose()?,
        source.mechanism.as_ref().map(login).transpose()?,
    ))
}

impl Source {
    pub fn new(context: &Rc<ShardContext>, mirror: Arc<MirrorT>) -> Rc<Self> {
        Rc::new(Self {
            context: context.clone(),
            security: security_of(&mirror.source, &context.image_ref().settings),
            mirror,
            brokers: RefCell::default(),
            idle: RefCell::default(),
        })
    }

    /// Those of the last metadata.
    pub fn brokers(&self) -> Vec<i32> {
        self.brokers.borrow().keys().copied().collect()
    }

    async fn connect_to(&self, address: &str) -> Result<Connection, String> {
        let idle = self.idle.borrow_mut().remove(address);
        if let Some(connection) = idle.filter(|it| !it.is_stale()) {
            return Ok(connection);
        }
        let (tls, login) = self.security.as_ref().map_err(Clone::clone)?;
        let dialled = self
            .context
            .node
            .peers
            .network
            .connect_as_client(address, tls.as_ref());
        let wire = timeout(CONNECT_TIMEOUT, dialled)
            .await
            .unwrap_or(Err(io::ErrorKind::TimedOut.into()));
        let wire = wire.map_err(|error| match error.kind() {
            io::ErrorKind::InvalidData => format!("TLS with {address} failed: {error}"),
            io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset if tls.is_some() => {
                format!("{address} hung up on the TLS handshake, as a listener without TLS does")
            }
            _ => format!("cannot connect to {address}: {error}"),
        })?;
        let mut connection = Connection {
            context: self.context.clone(),
            wire,
            address: address.into(),
            client_id: format!("ringlane-mirror-{}", self.mirror.name),
            versions: BTreeMap::from([(ApiKey::ApiVersions, 0)]),
            correlation_id: 0,
            used_at: now(),
            expires: None,
        };
        connection.negotiate().await?;
        if let Some(login) = login {
            connection.log_in(login).await?;
        }
        // Another cluster may have been given the address.
        let request = MetadataRequest {
            topics: Some(Vec::new()),
            allow_auto_topic_creation: false,
            ..Default::default()
        };
        let hint = if login.is_none() {
            ". If its listener has SASL, give --source-config a file with a login"
        } else {
            ""
        };
        let cluster_id = connection
            .call(&request)
            .await
            .map_err(|it| it + hint)?
            .cluster_id
            .unwrap_or_default();
        match &self.mirror.source_cluster_id {
            own if own.is_empty() || *own == cluster_id => Ok(connection),
            own => Err(format!(
                "{address} belongs to cluster {cluster_id}, and the mirror's source is cluster {own}"
            )),
        }
    }

    pub async fn connect(&self, broker: i32) -> Result<Connection, String> {
        let address = self.brokers.borrow().get(&broker).cloned();
        self.connect_to(&address.ok_or_else(|| format!("the source has no broker {broker}"))?)
            .await
    }

    /// For a connection whose last call has succeeded.
    pub fn keep(&self, connection: Connection) {
        self.idle
            .borrow_mut()
            .insert(connection.address.clone(), connection);
    }

    pub async fn call<R: Request>(&self, broker: i32, request: &R) -> Result<R::Response, String> {
        self.call_on(self.connect(broker).await?, request).await
    }

    async fn call_on<R: Request>(
        &self,
        mut connection: Connection,
        request: &R,
    ) -> Result<R::Response, String> {
        let response = connection.call(request).await?;
        self.keep(connection);
        Ok(response)
    }

    /// Asks one broker after another, those with a connection first. The order varies, so that one that is cut off from
    /// its cluster does not keep giving its stale view.
    pub async fn call_any<R: Request>(&self, request: &R) -> Result<R::Response, String> {
        let mut addresses = Vec::from_iter(
            self.brokers
                .borrow()
                .values()
                .chain(&self.mirror.source.bootstrap)
                .cloned(),
        );
        addresses.sort();
        addresses.dedup();
        fastrand::shuffle(&mut addresses);
        let prefers_idle = fastrand::u8(..8) > 0;
        addresses.sort_by_key(|it| prefers_idle && !self.idle.borrow().contains_key(it));
        let mut first_error = None;
        for address in addresses {
            match async {
                self.call_on(self.connect_to(&address).await?, request)
                    .await
            }
            .await
            {
                Err(error) => first_error = first_error.or(Some(error)),
                response => return response,
            }
        }
        Err(first_error.unwrap_or("the source has no address".into()))
    }

    /// About the named topics, or all of them. It learns the brokers' addresses.
    pub async fn metadata(&self, names: Option<Vec<String>>) -> Result<MetadataResponse, String> {
        let named = |name| MetadataRequestTopic {
            name: Some(name),
            ..Default::default()
        };
        let request = MetadataRequest {
            topics: names.map(|it| it.into_iter().map(named).collect()),
            allow_auto_topic_creation: false,
            ..Default::default()
        };
        let response = self.call_any(&request).await?;
        let address = |it: &MetadataResponseBroker| match it.host.contains(':') {
            true => (it.node_id, format!("[{}]:{}", it.host, it.port)),
            false => (it.node_id, format!("{}:{}", it.host, it.port)),
        };
        self.brokers
            .replace(response.brokers.iter().map(address).collect());
        Ok(response)
    }

    /// One broker's offsets of `partitions`, which are in order of topic, each with the leader epoch that it must have.
    pub async fn list_offsets(
        &self,
        broker: i32,
        partitions: &[(&str, i32, i32)],
        timestamp: i64,
        isolation_level: i8,
    ) -> Result<BTreeMap<(String, i32), Result<i64, ErrorCode>>, String> {
        let entry = |&(name, partition_index, current_leader_epoch)| {
            (
                name,
                ListOffsetsPartition {
                    partition_index,
                    current_leader_epoch,
                    timestamp,
                },
            )
        };
        let topic = |(name, partitions): (&str, _)| ListOffsetsTopic {
            name: name.into(),
            partitions,
        };
        let request = ListOffsetsRequest {
            replica_id: -1,
            isolation_level,
            topics: by_topic(partitions.iter().map(entry)).map(topic).collect(),
            ..Default::default()
        };
        let mut offsets = BTreeMap::new();
        for topic in self.call(broker, &request).await?.topics {
            for it in topic.partitions {
                offsets.insert(
                    (topic.name.clone(), it.partition_index),
                    it.error_code
                        .is_ok()
                        .then_some(it.offset)
                        .ok_or(it.error_code),
                );
            }
        }
        Ok(offsets)
    }
}
