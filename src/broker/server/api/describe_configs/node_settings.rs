//! This node's `ringlane serve` flags, described as Kafka's read-only broker configs.

use ringlane_common::config::{Description, HostPort, Kind, Source, Synonym};
use ringlane_metadata::Image;

use crate::server::Server;

pub(super) fn describe(server: &Server, image: &Image) -> Vec<Description> {
    let (listeners, broker) = (&server.shared.listeners, image.brokers.get(&image.node_id));
    let endpoints = broker.iter().flat_map(|broker| &broker.endpoints);
    let (mut bound, mut advertised, mut protocols) = (Vec::new(), Vec::new(), Vec::new());
    for (index, (spec, endpoint)) in listeners.iter().zip(endpoints).enumerate() {
        let protocol = spec.scheme.name().to_ascii_uppercase();
        // Kafka's listeners have names, which must differ.
        let name = match listeners[..index]
            .iter()
            .filter(|it| it.scheme == spec.scheme)
            .count()
        {
            0 => protocol.clone(),
            earlier => format!("{protocol}_{}", earlier + 1),
        };
        let (host, port) = (endpoint.host.clone(), endpoint.port);
        bound.push(format!("{name}://{}", spec.bind));
        advertised.push(format!("{name}://{}", HostPort { host, port }));
        protocols.push(format!("{name}:{protocol}"));
    }
    let roles = match broker.is_some_and(|broker| broker.is_voter) {
        true => "broker,controller",
        false => "broker",
    };
    let (id, data_dir) = (
        image.node_id.to_string(),
        server.shard.node.data_dir.display(),
    );
    [
        (
            "advertised.listeners",
            Kind::List,
            advertised.join(","),
            "--advertise",
        ),
        ("broker.id", Kind::Int, id.clone(), "--node-id"),
        (
            "listener.security.protocol.map",
            Kind::String,
            protocols.join(","),
            "--listen",
        ),
        ("listeners", Kind::List, bound.join(","), "--listen"),
        ("log.dirs", Kind::List, data_dir.to_string(), "--data-dir"),
        ("node.id", Kind::Int, id, "--node-id"),
        ("process.roles", Kind::List, roles.into(), "--voters"),
    ]
    .map(|(name, kind, value, flag)| Description {
        name,
        value: Some(value.clone()),
        source: Source::Startup,
        kind,
        read_only: true,
        synonyms: vec![Synonym {
            name,
            value,
            source: Source::Startup,
        }],
        documentation: format!("Follows from `{flag}`."),
    })
    .into()
}
