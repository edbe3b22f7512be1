//! The options with which every client command uses TLS and logs in.

use std::path::PathBuf;

use clap::Args;
use ringlane_client::{Login, Security};
use ringlane_common::config::Mechanism;
use ringlane_common::security::{read_secret, tls};

use super::{Outcome, values};

const PASSWORD_VARIABLE: &str = "RINGLANE_PASSWORD";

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
    /// SCRAM-SHA-256, SCRAM-SHA-512 or PLAIN
    #[arg(long, global = true, value_name = "NAME", default_value = "SCRAM-SHA-256", value_parser = mechanism)]
    mechanism: Mechanism,
}

fn mechanism(text: &str) -> Result<Mechanism, &'static str> {
    Mechanism::from_name(text).ok_or("expected SCRAM-SHA-256, SCRAM-SHA-512 or PLAIN")
}

impl SecurityOptions {
    pub fn load(self) -> Outcome<Security> {
        if self.tls_cert.is_some() != self.tls_key.is_some() {
            return Err("--tls-cert and --tls-key go together".into());
        }
        let identity = self.tls_cert.as_deref().zip(self.tls_key.as_deref());
        let has_tls = self.tls || self.tls_ca.is_some() || identity.is_some();
        let tls = has_tls
            .then(|| tls::client_config(self.tls_ca.as_deref(), identity))
            .transpose()?;
        let (user, password) = match (self.user, self.password_file) {
            (None, None) => return Ok(Security { tls, login: None }),
            (None, Some(_)) => return Err("--password-file needs --user".into()),
            (Some(user), Some(path)) => (user, read_secret(&path)?),
            (Some(user), None) => match std::env::var(PASSWORD_VARIABLE) {
                Ok(password) if !password.is_empty() => (user, password),
                _ => {
                    return Err(format!(
                        "--user needs a password, in --password-file or {PASSWORD_VARIABLE}"
                    )
                    .into());
                }
            },
        };
        Ok(Security {
            tls,
            login: Some(Login {
                mechanism: self.mechanism,
                user,
                password,
            }),
        })
    }
}
