//! The client's side of TLS and of SASL authentication.

use std::io;
use std::sync::Arc;
use std::time::Duration;

pub use ringlane_common::security::Login;

use ringlane_common::security::tls;
use ringlane_protocol::ErrorCode;
use ringlane_protocol::messages::{SaslAuthenticateRequest, SaslHandshakeRequest};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::connection::Connection;
use super::error::check;
use super::{Error, Result};

#[derive(Default)]
pub struct Security {
    pub tls: Option<Arc<rustls::ClientConfig>>,
    pub login: Option<Login>,
}

pub(super) trait Socket: AsyncRead + AsyncWrite + Unpin {}

impl<T: AsyncRead + AsyncWrite + Unpin> Socket for T {}

/// [`Error::Tls`], which is not retriable, if TLS itself caused the error. Otherwise the error that
/// `otherwise` makes.
pub(super) fn classify_io_error(
    address: &str,
    cause: io::Error,
    otherwise: fn(String, io::Error) -> Error,
) -> Error {
    match cause.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(error) => Error::Tls {
            address: address.into(),
            cause: tls::explain(error),
        },
        None => otherwise(address.into(), cause),
    }
}

impl Security {
    pub(super) async fn connect(&self, address: &str) -> io::Result<Box<dyn Socket>> {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        let Some(config) = &self.tls else {
            return Ok(Box::new(stream));
        };
        let handshake =
            TlsConnector::from(config.clone()).connect(tls::server_name(address)?, stream);
        Ok(Box::new(handshake.await.map_err(
            |cause| match cause.kind() {
                io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset => io::Error::other(
                    "it hung up on the TLS handshake, as a listener without TLS does",
                ),
                _ => cause,
            },
        )?))
    }
}

impl Security {
    /// Authenticates, and returns the session's lifetime if the broker limits it (KIP-368).
    pub(super) async fn log_in(
        login: &Login,
        connection: &mut Connection,
        address: &str,
    ) -> Result<Option<Duration>> {
        let subject = || format!("logging in to {address} {login}");
        let mechanism = login.mechanism().name().into();
        let offer = connection.call(&SaslHandshakeRequest { mechanism }).await?;
        let problem = match offer.error_code {
            ErrorCode::ILLEGAL_SASL_STATE => "this listener has no SASL".into(),
            _ => format!("choose a --mechanism from {}", offer.mechanisms.join(", ")),
        };
        check(offer.error_code, Some(&problem), subject)?;

        let mut lifetime_ms = 0;
        let send = async |token: String| {
            let response = connection
                .call(&SaslAuthenticateRequest {
                    auth_bytes: token.into(),
                })
                .await?;
            lifetime_ms = response.session_lifetime_ms;
            check(
                response.error_code,
                response.error_message.as_deref(),
                subject,
            )
            .map(|()| response.auth_bytes)
        };
        (login.exchange(send).await?).map_err(|cause| Error::Login {
            subject: subject(),
            cause,
        })?;
        Ok((lifetime_ms > 0).then(|| Duration::from_millis(lifetime_ms as u64)))
    }
}
