//! One broker, through the real binary and its sockets.

mod requests;
mod support;
