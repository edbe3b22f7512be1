//! Checks passwords on threads of its own, since each check would hold a shard for milliseconds.

use std::io;

use super::Users;
use super::scram::{Credential, Hash, is_password_of};
use ringlane_runtime::{Budget, Charge, ReplyTo, reply_channel};

/// About a thousand checks a second, and all the processor time that a flood of logins can take.
const THREADS: usize = 2;

struct Check {
    credential: Credential,
    password: Vec<u8>,
    reply: ReplyTo<bool>,
    _turn: Charge,
}

#[derive(Clone)]
pub struct Hasher {
    checks: flume::Sender<Check>,
    /// A check waits with its connection, and so goes when that does.
    turns: Budget,
}

impl Hasher {
    /// Call it on a thread that is not pinned, since the new threads inherit that.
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
            turns: Budget::new(2 * THREADS),
        })
    }

    /// It takes as long for a user that does not exist.
    pub async fn is_password(&self, users: &Users, user: &str, password: &[u8]) -> bool {
        let turn = self.turns.reserve(1).await;
        let (reply, verdict) = reply_channel();
        let _ = self.checks.send(Check {
            credential: users.credential(user, &Hash::ALL),
            password: password.into(),
            reply,
            _turn: turn,
        });
        verdict.await == Some(true)
    }
}
