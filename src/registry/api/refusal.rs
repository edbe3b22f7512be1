//! The API's errors. The first three digits of a code are its HTTP status.

use serde_json::json;

use crate::limits::MAX_REQUEST_BYTES;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub code: u16,
    pub message: String,
}

impl Refusal {
    pub fn new(code: u16, message: impl Into<String>) -> Self {
        Self {
            code,
            message: message.into(),
        }
    }

    pub fn too_large() -> Self {
        Self::new(
            413,
            format!("A request may have {MAX_REQUEST_BYTES} bytes."),
        )
    }

    /// Serializers ask for routes that only some registries have, and go on after exactly this.
    pub(super) fn no_route() -> Self {
        Self::new(404, "HTTP 404 Not Found")
    }

    pub(super) fn invalid_schema(problem: String) -> Self {
        Self::new(42201, format!("Invalid schema: {problem}"))
    }

    pub fn status(&self) -> u16 {
        if self.code < 1000 {
            self.code
        } else {
            self.code / 100
        }
    }

    pub fn body(&self) -> String {
        json!({"error_code": self.code, "message": self.message}).to_string()
    }
}
