//! Ringlane's own request for the schema registry.

use super::*;

structs! {
    /// One request of the REST API, so that commands need no second address or login. It is served as those in
    /// `monitoring` are.
    CallRegistryRequest {
        method: String,
        /// The path and the query.
        target: String,
        body: Bytes,
    }

    CallRegistryResponse {
        /// As in HTTP.
        status: i16,
        body: Bytes,
    }
}
