//! Checks passwords on threads of its own, since each check would hold a shard for milliseconds.

use std::io;

use ringlane_runtime::{Budget, Charge, ReplyTo, reply_channel};

use super::Users;
use super::scram::{Credential, Hash, is_password_of};

/// About a thousand checks a second, and all the processor time that a flood of logins can take.
const THREADS: usize = 2;

struct Check {
    credential: Credential,
    password: Vec<u8>,
    reply: ReplyTo<bool>,
    _permit: Charge,
}

#[derive(Clone)]
pub struct Hasher {
    checks: flume::Sender<Check>,
    /// Bounds the queue. A check waits for a permit in its connection's task, so it is dropped if
    /// the connection closes.
    permits: Budget,
}

impl Hasher {
    /// Must be called on a thread that is not pinned to a core, because the new threads inherit its
    /// affinity.
    pub fn start() -> io::Result<Self> {
        let (checks, queue) = flume::unbounded::<Check>();
        for _ in 0..THREADS {
            let queue = queue.clone();
            std::thread::Builder::new()
                .name("passwords".into())
                .spawn(move || {
                    for check in queue {
                        check
                            .reply
                            .send(is_password_of(&check.credential, &check.password));
                    }
                })?;
        }
        Ok(Self {
            checks,
            permits: Budget::new(2 * THREADS),
        })
    }

    /// Takes as long for an unknown user as for a real one.
    pub async fn is_password(&self, users: &Users, user: &str, password: &[u8]) -> bool {
        let permit = self.permits.reserve(1).await;
        let (reply, is_match) = reply_channel();
        let _ = self.checks.send(Check {
            credential: users.credential(user, &Hash::ALL),
            password: password.into(),
            reply,
            _permit: permit,
        });
        is_match.await == Some(true)
    }
}
