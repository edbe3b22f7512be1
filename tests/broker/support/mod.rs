//! What the tests share: the real binary as a process, and a blocking client for it.

#![allow(
    dead_code,
    unused_imports,
    reason = "each test binary uses a part of it"
)]

mod broker;
mod certificates;
mod client;
mod http;
mod login;
mod port;
mod provider;
mod registry;
mod requests;
mod session;

use std::process::Command;
use std::time::{Duration, Instant};

pub use broker::Broker;
pub use certificates::{Authority, certificate_for};
pub use client::{Client, usual_version};
pub use http::Metrics;
pub use login::{AUDIT_TOPIC, acl, password_of};
pub use port::Port;
pub use provider::{Provider, SigningKey, base64url, now_s};
pub use registry::{Registry, avro_with, framed};
pub use requests::*;
pub use ringlane_protocol::messages::{EARLIEST, LATEST};
pub use session::{Session, keys_of};

/// How long anything may take. Only a failing test waits this long.
pub const TIMEOUT: Duration = Duration::from_secs(60);
pub const BINARY: &str = env!("CARGO_BIN_EXE_ringlane");

/// Asks until there is an answer.
#[track_caller]
pub fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        if let Some(answer) = attempt() {
            return answer;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    eventually(what, || holds().then_some(()));
}

/// A command that the variables of whoever runs the tests do not reach.
pub fn clean_command(program: &str) -> Command {
    let mut command = Command::new(program);
    command.env_clear();
    command.envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
    command
}
