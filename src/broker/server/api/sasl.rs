//! SaslHandshake (KIP-43) and SaslAuthenticate (KIP-152), which drive the connection's
//! [`authenticator`]. Both are open to every client.

use bytes::Bytes;
use ringlane_protocol::messages::*;
use ringlane_protocol::{ApiError, ErrorCode};

use super::handler::{Admission, Handler, allow};
use crate::server::authenticator;
use crate::server::authorizer::Authorizer;
use crate::server::request_context::RequestContext;

impl Handler for SaslHandshakeRequest {
    fn authorize(&mut self, _: &Authorizer, _: i16) -> Admission<Self::Response> {
        Ok(allow())
    }

    async fn handle(self, context: &RequestContext) -> Self::Response {
        let (connection, version) = (&context.connection, context.version());
        if !connection.authenticator.accepts_handshake(version) {
            return self.error_response(version, &ErrorCode::ILLEGAL_SASL_STATE.into());
        }
        let image = context.shard().image();
        let enabled = &image.settings.sasl_enabled_mechanisms;
        let selected =
            authenticator::select_mechanism(connection, version, &self.mechanism, enabled);
        SaslHandshakeResponse {
            error_code: selected.err().unwrap_or(ErrorCode::NONE),
            mechanisms: enabled
                .iter()
                .map(|mechanism| mechanism.name().into())
                .collect(),
        }
    }

    fn error_response(self, _: i16, error: &ApiError) -> Self::Response {
        SaslHandshakeResponse {
            error_code: error.code,
            mechanisms: Vec::new(),
        }
    }
}

impl Handler for SaslAuthenticateRequest {
    fn authorize(&mut self, _: &Authorizer, _: i16) -> Admission<Self::Response> {
        Ok(allow())
    }

    async fn handle(mut self, context: &RequestContext) -> Self::Response {
        let (connection, version) = (&context.connection, context.version());
        if connection.authenticator.is_ready() {
            let error = ApiError::new(
                ErrorCode::ILLEGAL_SASL_STATE,
                "No SASL exchange is under way.",
            );
            return self.error_response(version, &error);
        }
        // An unauthenticated client must not hold request memory while it waits for a verifier, so
        // the token is copied out of its frame. One byte past the limit is enough to reject it.
        let kept = self
            .auth_bytes
            .len()
            .min(connection.authenticator.max_message_bytes() + 1);
        let token = self.auth_bytes[..kept].to_vec();
        self.auth_bytes = Bytes::new();
        context.release_request();
        let _memory = context.shard().pools.connections.overdraw(kept);
        let reply = match authenticator::evaluate_token(connection, &token).await {
            Ok(reply) => reply,
            Err(message) => {
                return self.error_response(
                    version,
                    &ApiError::new(ErrorCode::SASL_AUTHENTICATION_FAILED, message),
                );
            }
        };
        SaslAuthenticateResponse {
            error_message: None,
            auth_bytes: reply.into(),
            session_lifetime_ms: match connection.authenticator.is_ready() {
                true => connection.authenticator.session_lifetime().as_millis() as i64,
                false => 0,
            },
            ..Default::default()
        }
    }

    fn error_response(self, _: i16, error: &ApiError) -> Self::Response {
        SaslAuthenticateResponse {
            error_code: error.code,
            error_message: error.message.clone(),
            ..Default::default()
        }
    }
}
