//! What the admin port and the schema registry's port share: HTTP/1.1 by hyper, with one request to a connection, and who
//! is let in.

mod access;
mod message;
mod reach;
mod server;

pub use access::{Access, Caller, Port, Visitor};
pub use message::{Request, Response, TEXT};
pub use reach::{Authentication, KafkaListener};
pub use server::{Site, serve};
