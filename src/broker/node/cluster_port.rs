//! What protects this node's cluster port: the operator's secret, or else one that the cluster generated.
//!
//! A generated secret is kept in a file, since the metadata log may be behind at a start. It is pending
//! until every node has it. Once it is required, the file has the effect of `--cluster-secret`.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::net::TcpListener;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

use ringlane_common::config::{BrokerSettings, ListenerSpec, Startup};
use ringlane_common::security::read_secret;
use ringlane_schema::cluster::{ClusterSecretT, PortSecurityT};
use ringlane_storage::DataDir;

use super::Failure;
use super::protection::{authentication, is_exposed};
use crate::http::Authentication;
use crate::peer::{ClusterSecret, GENERATED_SECRET_FILE, Guard};

const PENDING_FILE: &str = "cluster.secret.pending";
const DRAFT_FILE: &str = "cluster.secret.draft";

pub struct ClusterPort {
    /// What the node tells the controller about its port. It is as of the node's start.
    pub port_security: PortSecurityT,
    guard: Guard,
    directory: DataDir,
}

/// Whether someone who reaches the cluster port at `port` may have to log in, or is bound by ACLs. An
/// anonymous listener on another address may be out of that caller's reach.
fn has_logins(
    startup: &Startup,
    settings: &BrokerSettings,
    listeners: &[TcpListener],
    port: &TcpListener,
) -> bool {
    let asks_who = |spec: &ListenerSpec| authentication(startup, spec) != Authentication::Anonymous;
    let ip_of = |bound: &TcpListener| bound.local_addr().ok().map(|it| it.ip().to_canonical());
    let any_is_exposed = listeners.iter().any(is_exposed);
    let is_as_reachable = |bound: &TcpListener| match is_exposed(port) {
        true => ip_of(bound).is_some_and(|it| it.is_unspecified() || Some(it) == ip_of(port)),
        false => is_exposed(bound),
    };
    let lets_anyone_in = |(spec, bound): (&ListenerSpec, &TcpListener)| {
        !asks_who(spec) && (!any_is_exposed || is_as_reachable(bound))
    };
    settings.authorizer_enable
        || (startup.listeners.iter().any(asks_who)
            && !startup.listeners.iter().zip(listeners).any(lets_anyone_in))
}

impl ClusterPort {
    /// Gives `guard` the stored secret, unless it requires the operator's.
    pub fn open(
        startup: &Startup,
        listeners: &[TcpListener],
        bound: &TcpListener,
        guard: Guard,
        directory: DataDir,
    ) -> Result<Self, Failure> {
        for (name, is_required) in [(GENERATED_SECRET_FILE, true), (PENDING_FILE, false)] {
            let path = directory.0.join(name);
            if !guard.requires_secret() && path.try_exists()? {
                let secret = ClusterSecret::read(&path)
                    .map_err(|problem| format!("{problem}; copy {name} from another node"))?;
                guard.set_generated_secret(secret, is_required);
            }
        }
        let options = &startup.security;
        if options.cluster_previous_secret.is_some()
            || options.cluster_optional != Default::default()
        {
            let exceptions = guard
                .exceptions()
                .into_iter()
                .filter(|(_, is_made)| *is_made);
            tracing::warn!(
                admits = ?Vec::from_iter(exceptions.map(|(name, _)| name)),
                "the cluster port's protection is being changed. Once every node has logged this, restart each without --cluster-optional and --cluster-previous-secret"
            );
        }
        let port_security = PortSecurityT {
            has_logins: has_logins(startup, &startup.settings(), listeners, bound),
            is_port_open: is_exposed(bound) && !guard.requires_secret(),
        };
        if port_security.is_port_open {
            let consequence = match port_security.has_logins {
                true => {
                    "Since clients must log in or ACLs are on, no cluster is founded without --cluster-secret, and an existing one generates a secret once every node runs this release"
                }
                false => "See --cluster-secret",
            };
            tracing::warn!(
                "the cluster port listens beyond loopback without authentication: anyone who can reach it can act as a node. {consequence}"
            );
        }
        Ok(Self {
            port_security,
            guard,
            directory,
        })
    }

    /// Returns once the secret is durable and in use. It blocks the thread, at most twice in a start.
    pub fn adopt(&self, secret: &ClusterSecretT) -> io::Result<()> {
        // The metadata log holds the secret too, so it is made private as well.
        for log in [self.directory.controller(), self.directory.metadata_copy()] {
            if let Err(error) = fs::set_permissions(&log, Permissions::from_mode(0o700)) {
                tracing::warn!(?log, %error, "cannot make the metadata log private to this user");
            }
        }
        if self.guard.requires_secret() {
            return Ok(());
        }
        let root = &self.directory.0;
        let (pending, required) = (root.join(PENDING_FILE), root.join(GENERATED_SECRET_FILE));
        if read_secret(&pending).ok().as_ref() != Some(&secret.text) {
            write_private(&root.join(DRAFT_FILE), &secret.text)?;
            fs::rename(root.join(DRAFT_FILE), &pending)?;
        }
        if secret.is_required {
            fs::rename(&pending, &required)?;
        }
        File::open(root)?.sync_all()?;
        self.guard
            .set_generated_secret(ClusterSecret::new(&secret.text), secret.is_required);
        if secret.is_required {
            tracing::warn!(
                file = ?required,
                "the cluster port now requires the secret that the cluster generated: give a new or wiped node a copy of this file with --cluster-secret"
            );
        }
        Ok(())
    }
}

fn write_private(path: &Path, line: &str) -> io::Result<()> {
    let mut file = File::options()
        .write(true)
        .create(true)
        .truncate(true)
        .mode(0o600)
        .open(path)?;
    writeln!(file, "{line}")?;
    file.sync_all()
}
