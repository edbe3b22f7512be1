//! Checks tokens on a thread of its own, which also keeps the provider's keys up to date.
//!
//! Keys stay in force until a fetch replaces them, and a token whose key is known never waits for a fetch.

use std::cell::{Cell, RefCell};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use jsonwebtoken::dangerous::insecure_decode_claims;
use ringlane_runtime::{
    Charge, Inbox, ReplyTo, Sender, Signal, inbox, now, sleep_until, spawn, start_service_thread,
    timeout,
};

use super::OAuthOptions;
use super::claims::{Identity, TokenError};
use super::keys::{KeySet, signed_claims};
use crate::security::endpoint::Location;
use crate::security::workers::yield_to_shards;
use crate::security::{Meter, Users};

const SAVED_KEYS_FILE: &str = "oauth-keys.json";
const FILE_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// Tokens with unknown keys cause a fetch at most this often, after a burst of [`EARLY_FETCH_BURST`].
const EARLY_FETCH_INTERVAL: Duration = Duration::from_secs(5);
const EARLY_FETCH_BURST: u32 = 3;

/// Why a token was refused, and its subject if its signature is good, or else nothing.
type Refusal = (TokenError, String);

struct Check {
    token: String,
    now_ms: i64,
    reply: ReplyTo<Result<Identity, Refusal>>,
    _memory: Option<Charge>,
}

#[derive(Clone, Copy, Default)]
pub struct KeyStatus {
    pub keys: usize,
    /// The last fetch failed.
    pub is_failing: bool,
}

#[derive(Clone)]
pub struct TokenVerifier {
    checks: Sender<Check>,
    status: Arc<Mutex<KeyStatus>>,
}

struct Keys {
    options: OAuthOptions,
    /// With the JWKS that they are from.
    keys: RefCell<Option<(KeySet, String)>>,
    status: Arc<Mutex<KeyStatus>>,
    /// The numbers of fetches that have begun and ended, and the one that a token has asked for.
    begun: Cell<u64>,
    ended: Cell<u64>,
    wanted: Cell<u64>,

    changed: Signal,
}

/// The other end of a [`TokenVerifier`], whose checks wait until this is started.
pub struct KeyKeeper {
    options: OAuthOptions,
    queue: Inbox<Check>,
    status: Arc<Mutex<KeyStatus>>,
}

impl KeyKeeper {
    /// Fetched keys are kept in `directory`, so that a start does not need the provider. Must be called on a thread
    /// that is not pinned to a core.
    pub fn start(self, directory: &Path) -> Result<(), String> {
        let (
            Self {
                options,
                queue,
                status,
            },
            path,
        ) = (self, directory.join(SAVED_KEYS_FILE));
        let saved = options.read_saved(&path);
        let saves = start_saver(options.clone(), path)?;
        let serve = async move || {
            yield_to_shards();
            let keys = Rc::new(Keys {
                options,
                keys: RefCell::new(saved.and_then(|it| Some((KeySet::parse(&it).ok()?, it)))),
                status,
                begun: Cell::new(0),
                ended: Cell::new(0),
                wanted: Cell::new(0),

                changed: Signal::default(),
            });
            keys.report(false);
            spawn(keys.clone().refresh_forever(saves));
            while let Some(check) = queue.next().await {
                let keys = keys.clone();
                spawn(async move {
                    check
                        .reply
                        .send(keys.verify(&check.token, check.now_ms).await)
                });
            }
        };
        start_service_thread("oauth", serve)
            .map(drop)
            .map_err(|it| it.to_string())
    }
}

impl TokenVerifier {
    pub fn new(options: OAuthOptions) -> Result<(Self, KeyKeeper), String> {
        options.check_files()?;
        let ((checks, queue), status) = (inbox(), Arc::<Mutex<KeyStatus>>::default());
        Ok((
            Self {
                checks,
                status: status.clone(),
            },
            KeyKeeper {
                options,
                queue,
                status,
            },
        ))
    }

    /// `reserved` are the users whose names a token may not have. `memory` is held until the check has ended, even if the
    /// caller has gone.
    pub async fn verify(
        &self,
        token: &str,
        now_ms: i64,
        reserved: Option<&Users>,
        memory: Option<Charge>,
    ) -> Result<Identity, Refusal> {
        let asked = self.checks.ask(|reply| Check {
            token: token.into(),
            now_ms,
            reply,
            _memory: memory,
        });
        let identity = asked
            .await
            .unwrap_or(Err((TokenError::NoKeys, String::new())))?;
        match reserved.and_then(|it| it.get(&identity.user)) {
            Some(_) => Err((TokenError::NamesScramUser, identity.user)),
            None => Ok(identity),
        }
    }

    pub fn status(&self) -> KeyStatus {
        *self
            .status
            .lock()
            .expect("no panic happens under this lock")
    }
}

/// Saves each JWKS that it is sent. It has a thread, so that a slow disk holds up no login.
fn start_saver(options: OAuthOptions, path: PathBuf) -> Result<flume::Sender<String>, String> {
    let (saves, queue) = flume::unbounded::<String>();
    let save_each = move || {
        for jwks in queue {
            if let Err(error) = options.save(&path, jwks) {
                // An older copy could bring back a key that has been withdrawn.
                let _ = std::fs::remove_file(&path);
                tracing::warn!(?path, %error, "cannot save the OAuth keys, so the next start needs the provider");
            }
        }
    };
    let thread = std::thread::Builder::new().name("oauth-keys".into());
    thread
        .spawn(save_each)
        .map_err(|error| format!("cannot start a thread: {error}"))?;
    Ok(saves)
}

impl Keys {
    async fn verify(&self, token: &str, now_ms: i64) -> Result<Identity, Refusal> {
        let (expectations, began, last_begun) =
            (&self.options.expectations, now(), self.begun.get());
        let signed = || signed_claims(token, self.keys.borrow().as_ref().map(|it| &it.0));
        let may_have_new_key = |outcome: &Result<_, TokenError>| {
            matches!(
                outcome,
                Err(TokenError::UnknownKey | TokenError::WrongSignature | TokenError::NoKeys)
            )
        };
        let mut outcome = signed();
        if may_have_new_key(&outcome)
            && insecure_decode_claims(token)
                .is_ok_and(|claims| expectations.check(&claims, now_ms).is_ok())
        {
            // A fetch that is under way may have begun before the key was published, so it takes one more to be sure.
            for fetch in self.ended.get() + 1..=last_begun + 1 {
                self.wanted.set(self.wanted.get().max(fetch));
                self.changed.notify();
                self.changed.until(|| self.ended.get() >= fetch).await;
                outcome = signed();
                if !may_have_new_key(&outcome) {
                    break;
                }
            }
        }
        let claims = outcome.map_err(|error| (error, String::new()))?;
        (expectations.check(&claims, now_ms + (now() - began).as_millis() as i64)).map_err(
            |error| {
                (
                    error,
                    expectations.subject(&claims).unwrap_or_default().into(),
                )
            },
        )
    }

    async fn refresh_forever(self: Rc<Self>, saves: flume::Sender<String>) {
        let options = &self.options;
        let is_file = matches!(options.location, Location::File(_));
        let early_fetches = Meter::new(
            1.0 / EARLY_FETCH_INTERVAL.as_secs_f64(),
            EARLY_FETCH_INTERVAL * EARLY_FETCH_BURST,
            now(),
        );
        let (mut backoff, mut logged) = (options.first_backoff, None);
        loop {
            self.begun.update(|count| count + 1);
            let outcome = options
                .fetch()
                .await
                .and_then(|jwks| self.adopt(jwks, Some(&saves).filter(|_| !is_file)));
            self.ended.set(self.begun.get());
            self.changed.notify();
            let problem = outcome.err();
            self.report(problem.is_some());
            let pause = match problem {
                _ if is_file => FILE_CHECK_INTERVAL,
                None => options.refresh_interval,
                Some(_) => backoff.min(options.max_backoff),
            };
            backoff = if problem.is_some() {
                2 * pause
            } else {
                options.first_backoff
            };
            match &problem {
                _ if problem == logged => {}
                Some(problem) if self.keys.borrow().is_none() => tracing::error!(
                    problem,
                    "there are no OAuth keys, so every token is refused"
                ),
                Some(problem) => tracing::warn!(
                    problem,
                    "cannot refresh the OAuth keys; those that are known stay in force"
                ),
                None => tracing::info!("the OAuth keys can be refreshed again"),
            }
            logged = problem;

            let due = now() + pause;
            let is_wanted = timeout(
                pause,
                self.changed.until(|| self.wanted.get() > self.begun.get()),
            )
            .await
            .is_some();
            if is_wanted
                && !is_file
                && let wait = early_fetches.add(1, now())
                && !wait.is_zero()
            {
                if due < now() + wait {
                    early_fetches.refund(1);
                }
                sleep_until(due.min(now() + wait)).await;
            }
        }
    }

    /// A JWKS without keys counts too, since that is how a provider withdraws its only key.
    fn adopt(&self, jwks: String, saves: Option<&flume::Sender<String>>) -> Result<(), String> {
        if self
            .keys
            .borrow()
            .as_ref()
            .is_none_or(|(_, known)| *known != jwks)
        {
            let keys = KeySet::parse(&jwks).map_err(|it| format!("{}: {it}", self.options.url))?;
            tracing::info!(
                url = self.options.url,
                keys = keys.count(),
                "loaded the OAuth keys"
            );
            saves.inspect(|it| drop(it.send(jwks.clone())));
            self.keys.replace(Some((keys, jwks)));
        }
        Ok(())
    }

    fn report(&self, is_failing: bool) {
        let keys = self.keys.borrow().as_ref().map_or(0, |it| it.0.count());
        *self
            .status
            .lock()
            .expect("no panic happens under this lock") = KeyStatus { keys, is_failing };
    }
}
