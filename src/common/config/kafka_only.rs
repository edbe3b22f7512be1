//! The settings of Kafka's brokers that Ringlane does not take, and what to do about each.

use Fate::{NoMeaning, Replaced, Unsupported};

#[derive(Clone, Copy)]
pub(super) enum Fate {
    /// By this option or setting.
    Replaced(&'static str),
    NoMeaning(&'static str),
    Unsupported(&'static str),
}

/// Names separated by spaces, where `*` stands for any text. The first match counts.
const FATES: &[(&str, Fate)] = &[
    ("log.dir log.dirs", Replaced("data.dir")),
    ("listeners", Replaced("listen")),
    ("advertised.listeners", Replaced("advertise")),
    ("broker.id", Replaced("node.id")),
    (
        "controller.quorum.voters controller.quorum.bootstrap.servers",
        Replaced("voters"),
    ),
    (
        "ssl.keystore.location ssl.keystore.certificate.chain",
        Replaced("tls.cert"),
    ),
    ("ssl.keystore.key", Replaced("tls.key")),
    (
        "ssl.truststore.location ssl.truststore.certificates",
        Replaced("tls.client.ca"),
    ),
    ("authorizer.class.name", Replaced("authorizer.enable")),
    (
        "listener.name.*.oauthbearer.sasl.jaas.config listener.name.*.oauthbearer.sasl.server.callback.handler.class",
        Unsupported(
            "Tokens are JWTs, which the sasl.oauthbearer settings describe: give their keys, issuer and audience there.",
        ),
    ),
    (
        "sasl.jaas.config listener.name.*.sasl.jaas.config",
        Unsupported(
            "Users are stored in the cluster: give the first as bootstrap.user, and make the others with `ringlane user create`.",
        ),
    ),
    (
        "listener.name.*",
        Unsupported("All listeners have the same settings: give this one without its prefix."),
    ),
    (
        "process.roles",
        NoMeaning("Every node is a broker, and those in `voters` are controllers too."),
    ),
    (
        "controller.listener.names listener.security.protocol.map early.start.listeners",
        NoMeaning("Listeners have no names: each has its scheme in `listen`."),
    ),
    (
        "inter.broker.listener.name security.inter.broker.protocol sasl.mechanism.inter.broker.protocol sasl.mechanism.controller.protocol sasl.login.* sasl.client.callback.handler.class ssl.endpoint.identification.algorithm",
        NoMeaning(
            "Nodes talk on the cluster port, which `cluster.secret` and `cluster.tls.ca` protect.",
        ),
    ),
    (
        "inter.broker.protocol.version log.message.format.version log.message.downconversion.enable unstable.*",
        NoMeaning(
            "A cluster raises its version by itself, and stores record batches of format v2.",
        ),
    ),
    (
        "zookeeper.* broker.id.generation.enable reserved.broker.max.id control.plane.listener.name password.encoder.*",
        NoMeaning("There is no ZooKeeper: the nodes in `voters` keep the metadata."),
    ),
    (
        "controller.* metadata.* internal.metadata.* initial.broker.registration.timeout.ms server.max.startup.time.ms",
        NoMeaning("The metadata log needs no tuning, and is kept in the data directory."),
    ),
    (
        "replica.socket.* replica.high.watermark.checkpoint.interval.ms request.timeout.ms socket.connection.setup.* replication.quota.* add.partitions.to.txn.* follower.fetch.last.tiered.offset.enable",
        NoMeaning("Replication and calls between nodes need no tuning."),
    ),
    (
        "leader.imbalance.per.broker.percentage unclean.leader.election.interval.ms controlled.shutdown.*",
        NoMeaning("The controller moves every leader that is due, and does not give up."),
    ),
    (
        "*.purgatory.purge.interval.requests socket.listen.backlog.size log.cleaner.io.buffer.load.factor log.flush.start.offset.checkpoint.interval.ms offsets.commit.required.acks",
        NoMeaning("Queues and buffers are sized from `--memory`, and every write is flushed."),
    ),
    (
        "alter.log.dirs.* num.replica.alter.log.dirs.threads log.dir.failure.timeout.ms cordoned.log.dirs",
        NoMeaning("A node has one data directory."),
    ),
    (
        "remote.log.* rsm.config.* rlmm.config.*",
        NoMeaning("Tiered storage is built in: give `object.store`."),
    ),
    (
        "ssl.keystore.type ssl.truststore.type ssl.keystore.password ssl.truststore.password ssl.key.password ssl.allow.*",
        NoMeaning("Certificates and keys are PEM files without a password."),
    ),
    (
        "ssl.keymanager.algorithm ssl.trustmanager.algorithm ssl.provider ssl.secure.random.implementation security.providers",
        NoMeaning("It chooses a part of Java's TLS."),
    ),
    (
        "ssl.protocol",
        NoMeaning("ssl.enabled.protocols chooses the versions of TLS."),
    ),
    (
        "sasl.oauthbearer.token.endpoint.url sasl.oauthbearer.client.* sasl.oauthbearer.scope sasl.oauthbearer.header.urlencode sasl.oauthbearer.assertion.*",
        NoMeaning(
            "Nodes need no token: they talk on the cluster port, which `cluster.secret` and `cluster.tls.ca` protect.",
        ),
    ),
    (
        "sasl.kerberos.* delegation.token.*",
        Unsupported("Clients log in with SCRAM, PLAIN, OAuth or a certificate."),
    ),
    (
        "metric.reporters metrics.* kafka.metrics.* telemetry.* auto.include.jmx.reporter",
        Unsupported("Metrics are at /metrics on the admin port, in Prometheus's format."),
    ),
    (
        "*.class *.class.name config.providers config.providers.*",
        Unsupported("Ringlane runs no Java plug-ins."),
    ),
    (
        "group.streams.*",
        Unsupported("Kafka Streams works with group.protocol=classic, its default."),
    ),
    (
        "transaction.two.phase.commit.enable",
        Unsupported("Transactions cannot take part in a two-phase commit."),
    ),
    (
        "log.message.timestamp.difference.max.ms",
        Unsupported(
            "As in Kafka 4, give log.message.timestamp.before.max.ms and log.message.timestamp.after.max.ms.",
        ),
    ),
    (
        "confluent.*",
        Unsupported("It is a setting of Confluent's broker."),
    ),
];

/// For a name that Ringlane does not take.
pub(super) fn fate(name: &str) -> Option<Fate> {
    let matches = |pattern: &str| match pattern.split_once('*') {
        Some((start, end)) => name
            .strip_prefix(start)
            .is_some_and(|rest| rest.ends_with(end)),
        None => name == pattern,
    };
    let found = FATES
        .iter()
        .find(|(patterns, _)| patterns.split(' ').any(matches));
    found.map(|(_, fate)| *fate)
}

/// The rest of a sentence that says that it is Kafka's setting.
pub(super) fn advice(name: &str) -> Option<String> {
    Some(match fate(name)? {
        Replaced(option) => format!(": here it is {option}"),
        NoMeaning(reason) => format!(" that has no meaning here, so remove it. {reason}"),
        Unsupported(reason) => format!(" that is not supported. {reason}"),
    })
}
