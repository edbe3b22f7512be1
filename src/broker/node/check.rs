//! `serve --check`: what would stop a start on this host, as far as that shows without claiming or changing anything.

use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::path::Path;

use ringlane_common::config::Startup;
use ringlane_common::security::check_user_name;
use ringlane_common::security::tls::Tls;
use ringlane_remote::S3Options;
use ringlane_storage::DataDir;
use rustix::fs::{Access, access};

use super::identity::FOREIGN_NAMES;
use super::resources::Resources;
use crate::peer::ClusterSecret;

pub fn check(startup: &Startup) -> Vec<String> {
    let (mut problems, security) = (Vec::new(), &startup.security);
    problems.extend(Resources::plan(startup).err().map(|it| it.to_string()));
    problems.extend(check_directory(&startup.data_dir).err());
    problems.extend(security.tls.iter().flat_map(Tls::problems));
    problems.extend(
        security
            .oauth
            .as_ref()
            .and_then(|it| it.check_files().err()),
    );
    let secrets = [&security.cluster_secret, &security.cluster_previous_secret];
    problems.extend(
        secrets
            .into_iter()
            .flatten()
            .filter_map(|it| Some(ClusterSecret::read(it).err()?.to_string())),
    );
    let first_user = security
        .first_user
        .as_ref()
        .and_then(|it| check_user_name(&it.0.0).err());
    problems.extend(first_user.map(|it| format!("RINGLANE_BOOTSTRAP_USER: {it}")));

    let options = S3Options::from_settings(&startup.settings());
    for url in startup
        .object_store
        .iter()
        .chain(startup.restore.as_ref().map(|it| &it.url))
    {
        problems.extend(options.check(url).err().map(|it| format!("{url}: {it}")));
    }

    let listeners = startup
        .listeners
        .iter()
        .map(|it| ("--listen", it.bind.as_str()));
    let mut taken = Vec::new();
    for (flag, address) in listeners
        .chain([("--admin-listen", startup.admin_listen.as_str())])
        .chain(
            startup
                .registry_listen
                .as_deref()
                .map(|it| ("--registry-listen", it)),
        )
    {
        problems.extend(
            check_address(address, &mut taken)
                .err()
                .map(|it| format!("{flag}: cannot listen on {address}: {it}")),
        );
    }
    // A node waits for its own name to resolve, so only a port that is taken twice is a problem.
    if let Some(address) = startup
        .cluster_listen
        .as_ref()
        .filter(|it| !it.is_host_name())
    {
        problems.extend(
            check_address(&address.to_string(), &mut taken)
                .err()
                .map(|it| format!("--cluster-listen: cannot listen on {address}: {it}")),
        );
    }
    problems
}

/// A port that is in use passes, since the node that this one is to replace may have it.
fn check_address(address: &str, taken: &mut Vec<SocketAddr>) -> Result<(), String> {
    let resolved = Vec::from_iter(address.to_socket_addrs().map_err(|it| it.to_string())?);
    let any_port = Vec::from_iter(resolved.iter().map(|it| SocketAddr::new(it.ip(), 0)));
    let ip = TcpListener::bind(&any_port[..])
        .and_then(|it| it.local_addr())
        .map_err(|it| it.to_string())?
        .ip();
    let own = SocketAddr::new(ip, resolved[0].port());
    let overlaps = |other: &SocketAddr| {
        other.port() == own.port()
            && (other.ip() == ip || other.ip().is_unspecified() || ip.is_unspecified())
    };
    if own.port() != 0 && taken.iter().any(overlaps) {
        return Err("another of this node's listeners has that port".into());
    }
    taken.push(own);
    Ok(())
}

fn check_directory(path: &Path) -> Result<(), String> {
    let unusable = |cause: &dyn std::fmt::Display| {
        format!(
            "cannot use {} as the data directory: {cause}",
            path.display()
        )
    };
    let absolute = std::path::absolute(path).map_err(|it| unusable(&it))?;
    let existing = absolute
        .ancestors()
        .find(|it| it.exists())
        .unwrap_or(&absolute);
    if !existing.is_dir() {
        return Err(unusable(&format!(
            "{} is not a directory",
            existing.display()
        )));
    }
    access(existing, Access::WRITE_OK | Access::EXEC_OK).map_err(|it| unusable(&it))?;
    match FOREIGN_NAMES.iter().find(|it| path.join(it).exists()) {
        Some(name) if !DataDir(path.into()).manifest().exists() => Err(unusable(&format!(
            "it holds {name:?} but no manifest, so it is not Ringlane's"
        ))),
        _ => Ok(()),
    }
}
