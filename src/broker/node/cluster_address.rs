//! Where the cluster port listens, and where other nodes are told to find it.
//!
//! A host may resolve its own name to loopback, as Debian does, while the others resolve it to the
//! host's address. And a name may not resolve until some time after the start, as in Kubernetes.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, UdpSocket};
use std::time::Duration;

use futures::future::join_all;
use ringlane_common::config::{HostPort, Startup};
use ringlane_runtime::{Resolver, host, now, sleep};

use super::protection::is_exposed;
use super::{Failure, claims};

/// Twice as long as Kubernetes' name server remembers that a name does not exist.
const RESOLVE_TIMEOUT: Duration = Duration::from_secs(60);
const RETRY_AFTER: Duration = Duration::from_millis(250);

/// `None` for a node on its own. `listeners` are those for clients.
pub async fn bind(
    startup: &Startup,
    listeners: &[TcpListener],
) -> Result<Option<TcpListener>, Failure> {
    let Some(given) = &startup.cluster_listen else {
        return Ok(None);
    };
    let address = match given.is_host_name() {
        true => wait_for_address(startup, given, listeners)
            .await?
            .to_string(),
        false => given.to_string(),
    };
    let bound = claims::bind(&address, "--cluster-listen").await?;
    for (spec, listener) in startup.listeners.iter().zip(listeners) {
        if is_exposed(&bound) && !is_exposed(listener) && spec.advertise.is_none() {
            tracing::warn!(
                listen = spec.bind,
                "this listener is on loopback, so clients on other hosts cannot reach this node through it: give --listen the host's address, or 0.0.0.0"
            );
        }
    }
    Ok(Some(bound))
}

async fn wait_for_address(
    startup: &Startup,
    given: &HostPort,
    listeners: &[TcpListener],
) -> Result<SocketAddr, Failure> {
    let is_wildcard =
        |bound: &TcpListener| bound.local_addr().is_ok_and(|it| it.ip().is_unspecified());
    let serves_every_interface = listeners.iter().any(is_wildcard);
    let (resolver, deadline, mut reported) =
        (Resolver::default(), now() + RESOLVE_TIMEOUT, String::new());
    loop {
        let obstacle = match choose(&resolver, startup, given, serves_every_interface).await {
            Ok(ip) => return Ok(SocketAddr::new(ip, given.port)),
            Err(obstacle) => format!(
                "cannot listen on {given}: {obstacle}; choose another address with --cluster-listen"
            ),
        };
        if now() >= deadline {
            return Err(obstacle.into());
        }
        if obstacle != reported {
            tracing::warn!("waiting for names to resolve: {obstacle}");
            reported = obstacle;
        }
        sleep(RETRY_AFTER).await;
    }
}

fn is_loopback(ip: IpAddr) -> bool {
    ip.to_canonical().is_loopback()
}

/// The name's own address, unless that is on loopback and another voter is not.
async fn choose(
    resolver: &Resolver,
    startup: &Startup,
    given: &HostPort,
    serves_every_interface: bool,
) -> Result<IpAddr, String> {
    let resolve = async |name: &HostPort| resolver.resolve(&name.to_string()).await;
    let found = resolve(given).await.map_err(|error| error.to_string())?;
    let own: Vec<IpAddr> = (found.iter().map(SocketAddr::ip))
        .filter(|&ip| UdpSocket::bind((ip, 0)).is_ok())
        .collect();
    let Some(&first) = own.first() else {
        return Err(format!("{} is not an address of this host", found[0].ip()));
    };
    if !is_loopback(first) {
        return Ok(first);
    }

    let others = (startup.voters.iter()).filter(|&(&node, _)| Some(node) != startup.node_id);
    let answers = join_all(others.map(|(_, name)| resolve(name))).await;
    let known = || answers.iter().flatten();
    let mut remote: Vec<SocketAddr> = known()
        .filter(|addresses| !is_loopback(addresses[0].ip()))
        .flatten()
        .copied()
        .filter(|address| !is_loopback(address.ip()))
        .collect();
    if remote.is_empty() {
        if known().next().is_none() && !answers.is_empty() {
            return Err("it is on loopback here, and no other voter's name resolves".into());
        }
        tracing::info!(
            name = given.host,
            "the cluster port listens on loopback, where this name and every known voter are: a node on another host needs a --cluster-listen here"
        );
        return Ok(first);
    }
    remote.sort_by_key(SocketAddr::is_ipv6);
    let source = (remote.iter().find_map(|&voter| source_address(voter).ok()))
        .ok_or("it is on loopback here, and there is no route to another voter")?;
    // The cluster port opens on no interface that neither clients nor the other voters use.
    let chosen = match own.into_iter().find(|&ip| !is_loopback(ip)) {
        Some(named) => named,
        None if !serves_every_interface => source,
        None if source.is_ipv4() => Ipv4Addr::UNSPECIFIED.into(),
        None => Ipv6Addr::UNSPECIFIED.into(),
    };
    tracing::info!(
        name = given.host,
        listen = %chosen,
        "this name is on loopback here, but other voters are not, so the cluster port listens beyond it; --cluster-listen chooses another address"
    );
    Ok(chosen)
}

/// The address from which this host would reach `to`. Connecting a UDP socket sends nothing.
fn source_address(to: SocketAddr) -> io::Result<IpAddr> {
    let any: IpAddr = match to {
        SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect(to)?;
    Ok(socket.local_addr()?.ip())
}

/// Where other nodes are told to find the cluster port.
pub fn advertised(startup: &Startup, listener: &TcpListener) -> io::Result<HostPort> {
    let port = listener.local_addr()?.port();
    let listed = startup.node_id.and_then(|node| startup.voters.get(&node));
    let specific = (startup.cluster_listen.as_ref()).filter(|given| !given.is_wildcard());
    let mut address = match startup.cluster_advertise.as_ref().or(specific).or(listed) {
        Some(given) => given.clone(),
        None => HostPort {
            host: host::name(),
            port,
        },
    };
    if address.port == 0 {
        address.port = port;
    }
    Ok(address)
}
