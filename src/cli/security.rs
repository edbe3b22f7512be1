//! The options with which every client command uses TLS and logs in.

use std::path::{Path, PathBuf};

use clap::Args;
use ringlane_client::{Login, Security};
use ringlane_common::config::{ClientProperties, Mechanism};
use ringlane_common::security::oauth::{TokenOptions, TokenSource};
use ringlane_common::security::read_secret;
use ringlane_common::security::tls::Pem;

use super::{Outcome, values, warn};

const PASSWORD_VARIABLE: &str = "RINGLANE_PASSWORD";
const CLIENT_SECRET_VARIABLE: &str = "RINGLANE_OAUTH_CLIENT_SECRET";

#[derive(Args)]
#[command(next_help_heading = "Security options")]
pub struct SecurityOptions {
    /// Use TLS, trusting the system's authorities
    #[arg(long, global = true)]
    tls: bool,
    /// Use TLS, trusting the certificates in this PEM file
    #[arg(long, global = true, value_name = "FILE", env = "RINGLANE_TLS_CA")]
    tls_ca: Option<PathBuf>,
    /// Use TLS, and show this certificate
    #[arg(long, global = true, value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// The key of --tls-cert
    #[arg(long, global = true, value_name = "FILE")]
    tls_key: Option<PathBuf>,
    /// Log in with SASL, by the password in --password-file or RINGLANE_PASSWORD
    #[arg(long, global = true, value_name = "NAME", env = "RINGLANE_USER", value_parser = values::name)]
    user: Option<String>,
    /// The file whose one line is the password of --user
    #[arg(long, global = true, value_name = "FILE")]
    password_file: Option<PathBuf>,
    /// SCRAM-SHA-256, SCRAM-SHA-512 or PLAIN [default: SCRAM-SHA-256]
    #[arg(long, global = true, value_name = "NAME", value_parser = mechanism)]
    mechanism: Option<Mechanism>,
    /// Log in with the OAuth token in this file, which is read again for each login
    #[arg(
        long,
        global = true,
        value_name = "FILE",
        env = "RINGLANE_OAUTH_TOKEN_FILE"
    )]
    oauth_token_file: Option<PathBuf>,
    /// Log in with OAuth tokens from this endpoint, which --oauth-client-id gets with its secret
    #[arg(
        long,
        global = true,
        value_name = "URL",
        env = "RINGLANE_OAUTH_TOKEN_ENDPOINT"
    )]
    oauth_token_endpoint: Option<String>,
    /// The client whose secret is in --oauth-client-secret-file or RINGLANE_OAUTH_CLIENT_SECRET
    #[arg(
        long,
        global = true,
        value_name = "ID",
        env = "RINGLANE_OAUTH_CLIENT_ID"
    )]
    oauth_client_id: Option<String>,
    /// The file whose one line is the secret of --oauth-client-id
    #[arg(long, global = true, value_name = "FILE")]
    oauth_client_secret_file: Option<PathBuf>,
    /// The scope to ask the token endpoint for
    #[arg(
        long,
        global = true,
        value_name = "SCOPE",
        env = "RINGLANE_OAUTH_SCOPE"
    )]
    oauth_scope: Option<String>,
    /// Trust the certificates in this PEM file for the token endpoint [default: the system's]
    #[arg(long, global = true, value_name = "FILE", env = "RINGLANE_OAUTH_CA")]
    oauth_ca: Option<PathBuf>,
    /// A Kafka client's properties file, for the brokers, TLS and the login. The other options go before it
    #[arg(
        long,
        global = true,
        value_name = "FILE",
        env = "RINGLANE_COMMAND_CONFIG"
    )]
    command_config: Option<PathBuf>,
}

fn mechanism(text: &str) -> Result<Mechanism, &'static str> {
    Mechanism::from_name(text).ok_or("expected SCRAM-SHA-256, SCRAM-SHA-512, PLAIN or OAUTHBEARER")
}

/// Reads a `client.properties`, and says what it ignores.
pub fn read_properties(path: &Path) -> Outcome<ClientProperties> {
    let file = ClientProperties::read(path)?;
    for address in &file.bootstrap {
        values::address(address)
            .map_err(|problem| format!("{path:?}: bootstrap.servers: {problem}"))?;
    }
    if !file.ignored.is_empty() {
        warn(format!("{path:?}: ignoring {}", file.ignored.join(", ")));
    }
    Ok(file)
}

impl SecurityOptions {
    /// Also returns the brokers that `--command-config` names.
    pub fn load(self) -> Outcome<(Security, Vec<String>)> {
        if self.tls_cert.is_some() != self.tls_key.is_some() {
            return Err("--tls-cert and --tls-key go together".into());
        }
        let ClientProperties {
            bootstrap,
            mut tls,
            login,
            ..
        } = self
            .command_config
            .as_deref()
            .map(read_properties)
            .transpose()?
            .unwrap_or_default();
        if self.tls {
            tls.get_or_insert_default();
        }
        if let Some(path) = &self.tls_ca {
            tls.get_or_insert_default().authorities = Some(Pem::read(path)?);
        }
        if let Some((certificate, key)) = self.tls_cert.as_ref().zip(self.tls_key.as_ref()) {
            tls.get_or_insert_default().identity = Some((Pem::read(certificate)?, Pem::read(key)?));
        }
        let security = Security {
            tls: tls.map(|it| it.config()).transpose()?,
            login: self.login(login)?,
        };
        Ok((security, bootstrap))
    }

    /// `from_file` is that of `--command-config`.
    fn login(&self, from_file: Option<Login>) -> Outcome<Option<Login>> {
        let in_file = from_file
            .as_ref()
            .map(Login::mechanism)
            .filter(|it| *it != Mechanism::OAuthBearer);
        let mechanism = self.mechanism.or(in_file).unwrap_or(Mechanism::ScramSha256);
        let login = match (&self.user, self.token_options()?, from_file) {
            (Some(_), Some(_), _) => {
                return Err(
                    "give either --user (RINGLANE_USER) or an OAuth token, not both".into(),
                );
            }
            (None, ..) if self.password_file.is_some() => {
                return Err("--password-file needs --user".into());
            }
            (None, Some(options), _) => Some(Login::Token(TokenSource::new(options)?)),
            (Some(user), ..) => {
                let password = secret(self.password_file.as_deref(), PASSWORD_VARIABLE)?;
                let password = password.ok_or(format!(
                    "--user needs a password, in --password-file or {PASSWORD_VARIABLE}"
                ))?;
                Some(Login::Password {
                    mechanism,
                    user: user.clone(),
                    password,
                })
            }
            (None, None, Some(Login::Password { user, password, .. })) => Some(Login::Password {
                mechanism,
                user,
                password,
            }),
            (None, None, other) => other,
        };
        let has_token = matches!(login, Some(Login::Token(_)));
        match self.mechanism {
            Some(Mechanism::OAuthBearer) if !has_token => {
                Err("OAUTHBEARER needs --oauth-token-file or --oauth-token-endpoint".into())
            }
            Some(other) if has_token && other != Mechanism::OAuthBearer => {
                Err(format!("{} needs --user, and no token", other.name()).into())
            }
            _ => Ok(login),
        }
    }

    fn token_options(&self) -> Outcome<Option<TokenOptions>> {
        match (&self.oauth_token_file, &self.oauth_token_endpoint) {
            (Some(_), Some(_)) => {
                Err("give either --oauth-token-file or --oauth-token-endpoint, not both".into())
            }
            (Some(path), None) => Ok(Some(TokenOptions::for_file(path)?)),
            (None, None)
                if self.oauth_client_id.is_some() || self.oauth_client_secret_file.is_some() =>
            {
                Err("an OAuth client needs --oauth-token-endpoint".into())
            }
            (None, None) => Ok(None),
            // The endpoint is often exported for a whole shell.
            (None, Some(_)) if self.user.is_some() && self.oauth_client_id.is_none() => Ok(None),
            (None, Some(url)) => {
                let secret = secret(
                    self.oauth_client_secret_file.as_deref(),
                    CLIENT_SECRET_VARIABLE,
                )?;
                let (id, secret) = self.oauth_client_id.clone().zip(secret).ok_or(format!(
                    "--oauth-token-endpoint needs --oauth-client-id, and its secret in --oauth-client-secret-file or {CLIENT_SECRET_VARIABLE}"
                ))?;
                Ok(Some(TokenOptions {
                    url: url.clone(),
                    client_id: Some(id),
                    client_secret: Some(secret),
                    scope: self.oauth_scope.clone(),
                    authorities: self.oauth_ca.as_deref().map(Pem::read).transpose()?,
                    extensions: Vec::new(),
                }))
            }
        }
    }
}

/// From the file if one is named, and otherwise from the variable.
fn secret(file: Option<&Path>, variable: &str) -> Outcome<Option<String>> {
    let from_variable = || std::env::var(variable).ok().filter(|it| !it.is_empty());
    Ok(file.map(read_secret).transpose()?.or_else(from_variable))
}
