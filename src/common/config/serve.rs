//! The options of `ringlane serve`. Flags beat variables, which beat the file.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::path::PathBuf;

use ringlane_runtime::RingFeatures;

use super::error::quote;
use super::layers::Layers;
use super::object_store::{RestoreSource, StoreUrl};
use super::overrides::Overrides;
use super::schema::Scope;
use super::security::{SecurityFlags, SecurityOptions};
use super::sources::{Sources, StartupError, VARIABLE_PREFIX};
use super::table::BrokerSettings;
use super::value::{Scheme, Value, items};

pub const DEFAULT_DATA_DIR: &str = "./ringlane-data";
const DEFAULT_LISTEN: &str = "127.0.0.1:9092";
const DEFAULT_ADMIN_LISTEN: &str = "127.0.0.1:9644";
/// The size of the kernel's `cpu_set_t`, which pinning uses.
const MAX_CPUS: usize = 1024;

#[derive(Clone, Debug, Default, clap::Args)]
pub struct ServeFlags {
    /// Where data is kept [default: ./ringlane-data]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Address for Kafka clients; repeatable. SCHEME is plaintext, ssl, sasl_plaintext or sasl_ssl [default: 127.0.0.1:9092]
    #[arg(long, value_name = "[SCHEME://]HOST:PORT")]
    listen: Vec<String>,
    /// Address that clients are told to use: one for each --listen, in the same order
    #[arg(long, value_name = "HOST:PORT")]
    advertise: Vec<String>,
    /// Address for the console, the probes and /metrics [default: 127.0.0.1:9644]
    #[arg(long, value_name = "HOST:PORT")]
    admin_listen: Option<String>,
    /// Address for the schema registry's REST API, usually on port 8081 [default: none]
    #[arg(long, value_name = "HOST:PORT")]
    registry_listen: Option<String>,
    /// Number of shards, each a thread [default: one for each CPU]
    #[arg(long, value_name = "N")]
    shards: Option<String>,
    /// CPUs to pin shards to, such as 2-5,8 [default: all that are allowed]
    #[arg(long, value_name = "LIST")]
    cpus: Option<String>,
    /// Ceiling on memory, such as 2GiB [default: 512MiB a shard, at most half of the host's]
    #[arg(long, value_name = "SIZE")]
    memory: Option<String>,
    /// Which features of io_uring to use: auto, or baseline for only those of Linux 5.15 [default: auto]
    #[arg(long, value_name = "FEATURES")]
    io_uring: Option<String>,
    /// This broker's id [default: 1]
    #[arg(long, value_name = "N")]
    node_id: Option<String>,
    /// Address for the other nodes of a cluster [default: this node's entry in --voters]
    #[arg(long, value_name = "HOST:PORT")]
    cluster_listen: Option<String>,
    /// Address that the other nodes are told to use [default: --cluster-listen; for a wildcard, the entry in --voters or the host's name]
    #[arg(long, value_name = "HOST:PORT")]
    cluster_advertise: Option<String>,
    /// The nodes that found the cluster, or through which it is found. A node that lists itself votes
    #[arg(long, value_name = "ID@HOST:PORT,...")]
    voters: Option<String>,
    /// Where tiered topics and the backup are kept: s3://BUCKET/PREFIX or file:///DIR
    #[arg(long, value_name = "URL")]
    object_store: Option<String>,
    /// Make a new cluster from the backup at this URL. Once that is done, it has no effect
    #[arg(long, value_name = "URL")]
    restore_from: Option<String>,
    /// The restore point to take, as `ringlane backup describe` lists them [default: the latest]
    #[arg(long, value_name = "N")]
    restore_point: Option<String>,
    /// TOML file of options and settings
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// A broker setting, such as log.retention.hours=24; repeatable
    #[arg(long, value_name = "NAME=VALUE")]
    set: Vec<String>,
    /// Report every problem with the options, the settings and the files that they name, and do not start
    #[arg(long)]
    pub check: bool,
    #[command(flatten)]
    security: SecurityFlags,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Startup {
    pub data_dir: PathBuf,
    /// Never empty.
    pub listeners: Vec<ListenerSpec>,
    pub admin_listen: String,
    pub registry_listen: Option<String>,
    pub shards: Option<usize>,
    /// Ascending, without repeats, never empty.
    pub cpus: Option<Vec<usize>>,
    pub memory: Option<u64>,
    pub ring_features: RingFeatures,
    pub node_id: Option<i32>,
    pub cluster_listen: Option<HostPort>,
    /// Set only together with `cluster_listen`.
    pub cluster_advertise: Option<HostPort>,
    /// By node id. Empty for a node on its own.
    pub voters: BTreeMap<i32, HostPort>,
    pub object_store: Option<StoreUrl>,
    pub restore: Option<RestoreSource>,
    pub security: SecurityOptions,
    /// Validated broker settings: the `startup` layer.
    pub overrides: Overrides,
    pub warnings: Vec<String>,
}

impl Startup {
    /// The broker settings without dynamic overrides, which is correct for those that cannot change while the
    /// broker runs.
    pub fn settings(&self) -> BrokerSettings {
        let startup = self.overrides.clone();
        Layers {
            startup,
            ..Layers::default()
        }
        .broker()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ListenerSpec {
    pub scheme: Scheme,
    /// `HOST:PORT`, for `ToSocketAddrs`. Port 0 asks for any free port.
    pub bind: String,
    pub advertise: Option<HostPort>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostPort {
    /// An IPv6 address has no brackets here.
    pub host: String,
    /// In an advertised address, 0 stands for the port that the listener got.
    pub port: u16,
}

impl HostPort {
    pub fn is_wildcard(&self) -> bool {
        self.host
            .parse()
            .is_ok_and(|ip: IpAddr| ip.is_unspecified())
    }

    /// Whether the host is a name that may resolve to different addresses on different hosts.
    pub fn is_host_name(&self) -> bool {
        self.host.parse::<IpAddr>().is_err() && !is_localhost(&self.host)
    }
}

/// Whether the name means loopback on every host.
pub fn is_localhost(name: &str) -> bool {
    let name = name.trim_end_matches('.').to_ascii_lowercase();
    let name = name.trim_end_matches(".localdomain");
    name == "localhost" || name.ends_with(".localhost")
}

impl fmt::Display for HostPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.contains(':') {
            true => write!(f, "[{}]:{}", self.host, self.port),
            false => write!(f, "{}:{}", self.host, self.port),
        }
    }
}

impl ServeFlags {
    /// Combines the flags with the process's variables and the settings file. What has a problem is left at its default.
    pub fn resolve(self) -> (Startup, Vec<StartupError>) {
        self.resolve_with(std::env::vars_os())
    }

    pub(super) fn resolve_with(
        self,
        environment: impl IntoIterator<Item = (OsString, OsString)>,
    ) -> (Startup, Vec<StartupError>) {
        let sources = &mut self.gather(environment);
        let data_dir = sources.take_path("data.dir");
        let node_id = sources.take("node.id", |text| number(text, 0, i32::MAX));
        let voters = sources.take("voters", voter_list).unwrap_or_default();
        let cluster_listen = sources
            .take("cluster.listen", host_port)
            .or_else(|| voters.get(&node_id?).cloned());
        let of_cluster = ["node.id", "voters", "cluster.listen"];
        if !voters.is_empty() && node_id.is_none() {
            sources.refuse_unless(
                &of_cluster,
                "--voters",
                "a node of a cluster needs --node-id",
            );
        } else if !voters.is_empty() && cluster_listen.is_none() {
            sources.refuse_unless(
                &of_cluster,
                "--voters",
                "a node that is not in the list needs --cluster-listen",
            );
        }
        let cluster_advertise = sources.take("cluster.advertise", |text| {
            Some(host_port(text)?)
                .filter(|address| !address.is_wildcard())
                .ok_or_else(|| "an address that other nodes can connect to, not a wildcard".into())
        });
        if cluster_advertise.is_some() && cluster_listen.is_none() {
            sources.refuse_unless(
                &of_cluster,
                "--cluster-advertise",
                "it needs --cluster-listen, or an entry for this node in --voters",
            );
        }
        let mut startup = Startup {
            data_dir: self
                .data_dir
                .or(data_dir)
                .unwrap_or(DEFAULT_DATA_DIR.into()),
            listeners: listeners(sources),
            admin_listen: sources
                .take("admin.listen", host_port)
                .map_or(DEFAULT_ADMIN_LISTEN.into(), |address| address.to_string()),
            registry_listen: sources
                .take("registry.listen", host_port)
                .map(|address| address.to_string()),
            shards: sources.take("shards", |text| number(text, 1, MAX_CPUS)),
            cpus: sources.take("cpus", cpu_list),
            memory: sources.take("memory", size),
            ring_features: sources
                .take("io.uring", ring_features)
                .unwrap_or(RingFeatures::Current),
            node_id,
            cluster_advertise: cluster_advertise.filter(|_| cluster_listen.is_some()),
            cluster_listen,
            voters,
            object_store: sources.take_url("object.store"),
            restore: restore_source(sources),
            security: SecurityOptions::take(sources),
            overrides: broker_settings(sources),
            warnings: std::mem::take(&mut sources.warnings),
        };
        let settings = startup.settings();
        startup
            .security
            .reconcile(&startup.listeners, &settings, sources);
        check_object_store(&startup, &settings, sources);
        (startup, std::mem::take(&mut sources.problems))
    }

    fn gather(&self, environment: impl IntoIterator<Item = (OsString, OsString)>) -> Sources {
        let mut variables: BTreeMap<String, OsString> = environment
            .into_iter()
            .filter_map(|(name, value)| Some((name.into_string().ok()?, value)))
            .filter(|(name, _)| name.starts_with(VARIABLE_PREFIX))
            .collect();
        let mut sources = Sources::default();
        let named_file = variables
            .remove("RINGLANE_CONFIG")
            .filter(|path| !path.is_empty());
        if let Some(path) = self.config.clone().or(named_file.map(PathBuf::from)) {
            sources.add_file(&path);
        }
        sources.add_variables(&variables);
        for pair in &self.set {
            match pair.split_once('=') {
                Some((name, value)) => sources.add(name, value, "--set"),
                None => sources.refuse("--set", format!("{} is not NAME=VALUE", quote(pair))),
            }
        }
        let joined = |list: &[String]| (!list.is_empty()).then(|| list.join(","));
        for (flag, value) in [
            ("listen", &joined(&self.listen)),
            ("advertise", &joined(&self.advertise)),
            ("admin-listen", &self.admin_listen),
            ("registry-listen", &self.registry_listen),
            ("shards", &self.shards),
            ("cpus", &self.cpus),
            ("memory", &self.memory),
            ("io-uring", &self.io_uring),
            ("node-id", &self.node_id),
            ("cluster-listen", &self.cluster_listen),
            ("cluster-advertise", &self.cluster_advertise),
            ("voters", &self.voters),
            ("object-store", &self.object_store),
            ("restore-from", &self.restore_from),
            ("restore-point", &self.restore_point),
        ]
        .into_iter()
        .chain(self.security.by_name())
        {
            if let Some(value) = value {
                sources.add(flag, value, &format!("--{flag}"));
            }
        }
        sources
    }
}

/// Validates whatever is left in `sources` once the options are taken, as broker settings.
fn broker_settings(sources: &mut Sources) -> Overrides {
    let mut layers = Layers::default();
    for (name, given) in std::mem::take(&mut sources.given) {
        let setting = &Scope::Broker.rows()[&name];
        if let Err(error) = setting.check(&given.text) {
            sources.refuse(given.origin, error);
            continue;
        } else if !setting.honoured {
            sources
                .warnings
                .push(format!("{name} has no effect. {}", setting.meaning));
        }
        layers.startup.insert(name, &given.text);
    }
    for error in layers.broken_relations(Scope::Broker, &Overrides::new()) {
        sources.refuse("settings conflict", error);
    }
    layers.startup
}

fn listeners(sources: &mut Sources) -> Vec<ListenerSpec> {
    let is_given = sources.given.contains_key("listen");
    let binds: Option<Vec<_>> = sources.take("listen", |list| match items(list).next() {
        None => Err("at least one HOST:PORT".into()),
        Some(_) => items(list)
            .map(|item| kafka_address(item).map(|(scheme, address)| (scheme, address.to_string())))
            .collect(),
    });
    let is_refused = is_given && binds.is_none();
    let binds = binds.unwrap_or_else(|| vec![(Scheme::Plaintext, DEFAULT_LISTEN.to_owned())]);
    let advertised = sources.take("advertise", |list| {
        let addresses: Vec<HostPort> = items(list)
            .map(|item| Ok(kafka_address(item)?.1))
            .collect::<Result<_, String>>()?;
        if addresses.iter().any(HostPort::is_wildcard) {
            Err("an address that clients can connect to, not a wildcard".into())
        } else if addresses.len() != binds.len() && !is_refused {
            Err(format!(
                "one address for each listener, of which there are {}",
                binds.len()
            ))
        } else {
            Ok(addresses)
        }
    });
    let mut advertised = advertised.into_iter().flatten();
    binds
        .into_iter()
        .map(|(scheme, bind)| ListenerSpec {
            scheme,
            bind,
            advertise: advertised.next(),
        })
        .collect()
}

fn restore_source(sources: &mut Sources) -> Option<RestoreSource> {
    let point = sources.take("restore.point", |text| number(text, 1, u64::MAX));
    let url = sources.take_url("restore.from");
    if url.is_none() && point.is_some() {
        sources.refuse_unless(
            &["restore.from"],
            "--restore-point",
            "it needs --restore-from",
        );
    }
    url.map(|url| RestoreSource { url, point })
}

fn check_object_store(startup: &Startup, settings: &BrokerSettings, sources: &mut Sources) {
    match (&startup.object_store, &startup.restore) {
        (Some(StoreUrl::Directory(store)), _) if std::path::absolute(&startup.data_dir).is_ok_and(|it| store.starts_with(it)) => {
            sources.refuse("--object-store", "it must be outside --data-dir, or it would be lost with the node")
        }
        (None, _) if settings.object_store_backup_enable => sources.refuse_unless(&["object.store"], "object.store.backup.enable", "it needs --object-store"),
        (Some(own), Some(source)) if *own == source.url => sources.refuse("--object-store", "it must differ from --restore-from: a restored cluster writes under a prefix of its own"),
        _ => {}
    }
}

fn ring_features(text: &str) -> Result<RingFeatures, String> {
    match text.to_ascii_lowercase().as_str() {
        "auto" => Ok(RingFeatures::Current),
        "baseline" => Ok(RingFeatures::Baseline),
        _ => Err("auto or baseline".into()),
    }
}

pub(super) fn voter_list(list: &str) -> Result<BTreeMap<i32, HostPort>, String> {
    let mut voters = BTreeMap::new();
    for item in items(list) {
        let (id, address) = item.split_once('@').ok_or("a list of ID@HOST:PORT")?;
        let (id, address) = (number(id.trim(), 0, i32::MAX)?, host_port(address.trim())?);
        if address.is_wildcard() || address.port == 0 {
            return Err(
                "a list of addresses that other nodes can connect to, with no wildcard or port 0"
                    .into(),
            );
        }
        if voters.values().any(|other| *other == address) || voters.insert(id, address).is_some() {
            return Err("a list in which no id and no address is repeated".into());
        }
    }
    Ok(voters)
}

fn kafka_address(text: &str) -> Result<(Scheme, HostPort), String> {
    let (scheme, address) = text.split_once("://").unwrap_or(("plaintext", text));
    let unknown = || {
        format!(
            "[SCHEME://]HOST:PORT, where SCHEME is {}",
            Scheme::expected()
        )
    };
    Ok((
        Scheme::from_name(scheme).ok_or_else(unknown)?,
        host_port(address)?,
    ))
}

/// An empty host means every IPv4 interface, as in Kafka's `PLAINTEXT://:9092`.
pub(super) fn host_port(text: &str) -> Result<HostPort, String> {
    let parse = || {
        let (host, port) = text.rsplit_once(':')?;
        let in_name = |byte: u8| byte.is_ascii_alphanumeric() || b".-_".contains(&byte);
        let host = match host.strip_prefix('[') {
            Some(rest) => rest
                .strip_suffix(']')
                .filter(|ip| ip.parse::<Ipv6Addr>().is_ok())?,
            None if host.is_empty() => "0.0.0.0",
            None => Some(host).filter(|host| host.len() <= 253 && host.bytes().all(in_name))?,
        };
        Some(HostPort {
            host: host.into(),
            port: port.parse().ok()?,
        })
    };
    parse()
        .ok_or_else(|| "HOST:PORT, with a port up to 65535 and an IPv6 address in brackets".into())
}

fn number<T: std::str::FromStr + PartialOrd + fmt::Display>(
    text: &str,
    min: T,
    max: T,
) -> Result<T, String> {
    text.parse()
        .ok()
        .filter(|number| (&min..=&max).contains(&number))
        .ok_or_else(|| format!("a whole number from {min} to {max}"))
}

fn cpu_list(text: &str) -> Result<Vec<usize>, String> {
    let parse = || {
        let mut cpus = BTreeSet::new();
        for item in items(text) {
            let (first, last) = item.split_once('-').unwrap_or((item, item));
            let first = number(first.trim(), 0, MAX_CPUS - 1).ok()?;
            cpus.extend(first..=number(last.trim(), first, MAX_CPUS - 1).ok()?);
        }
        (!cpus.is_empty()).then(|| cpus.into_iter().collect())
    };
    parse().ok_or_else(|| {
        format!("CPU numbers below {MAX_CPUS} and rising ranges of them, such as 2-5,8")
    })
}

fn size(text: &str) -> Result<u64, String> {
    text.parse()
        .ok()
        .map(|size: bytesize::ByteSize| size.as_u64())
        .filter(|bytes| *bytes > 0)
        .ok_or_else(|| "a size such as 512MiB or 4GiB".into())
}
