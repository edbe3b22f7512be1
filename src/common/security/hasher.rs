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
                    yield_to_shards();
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

    /// The stored key of the credential that the password matches. It takes as long for an unknown user as for a real
    /// one.
    pub async fn check(&self, users: &Users, user: &str, password: &[u8]) -> Option<Vec<u8>> {
        let permit = self.permits.reserve(1).await;
        let (reply, is_match) = reply_channel();
        let credential = users.credential(user, &Hash::ALL);
        let stored_key = credential.stored_key.clone();
        let _ = self.checks.send(Check {
            credential,
            password: password.into(),
            reply,
            _permit: permit,
        });
        is_match.await?.then_some(stored_key)
    }
}

/// Lowers the calling thread's priority, so that a storm of logins takes little from the shards that share its core.
pub(super) fn yield_to_shards() {
    // On Linux a priority belongs to a thread. Anyone may lower it.
    let _ = rustix::process::nice(10);
}
