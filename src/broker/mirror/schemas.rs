//! Has the registry's thread follow a source's schema registry.

use std::rc::{Rc, Weak};
use std::time::Duration;

use reqwest::Url;
use ringlane_common::config::Mechanism;
use ringlane_common::security::Login;
use ringlane_protocol::ApiError;
use ringlane_protocol::messages::MirrorRegistry;
use ringlane_runtime::{now, sleep};
use ringlane_schema::cluster::MirrorRegistryT;

use super::coordinator::{Coordinator, Tended, refusal};
use super::source::Source;
use crate::registry::SourceRegistry;

const MAX_TEXT_BYTES: usize = 16 << 10;
/// A pass asks about every subject. The pause is at least this many times as long, up to a limit, to spare the source.
const PAUSE_FACTOR: u32 = 5;
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

pub(super) fn checked_registry(
    MirrorRegistry {
        url,
        user_info,
        shares_login,
    }: MirrorRegistry,
    brings_login: bool,
) -> Result<Option<Box<MirrorRegistryT>>, ApiError> {
    let is_usable = |it: Url| {
        matches!(it.scheme(), "http" | "https")
            && it.username().is_empty()
            && it.password().is_none()
            && it.query().is_none()
    };
    if url.is_empty() {
        Ok(None)
    } else if !url.parse().is_ok_and(is_usable)
        || url.len() + user_info.as_ref().map_or(0, String::len) > MAX_TEXT_BYTES
    {
        Err(refusal(
            "--registry must be an http:// or https:// URL. Its login goes in --source-config, as basic.auth.user.info.",
        ))
    } else if shares_login && !brings_login {
        Err(refusal(
            "The stored password or token is not sent to a new address: give --source-config again.",
        ))
    } else {
        Ok(Some(Box::new(MirrorRegistryT {
            url,
            user_info,
            shares_login,
        })))
    }
}

impl Coordinator {
    /// It has a task of its own, since a first copy can take minutes. It ends once this node no longer tends the mirror.
    pub(super) async fn follow_registry(self: Rc<Self>, mirror: String, tended: Weak<Tended>) {
        while let Some(tended) = tended.upgrade() {
            let (source, began) = (tended.source.borrow().clone(), now());
            let problem = self.copy_registry(&source).await.err();
            if let Some(problem) = problem
                .as_ref()
                .filter(|_| problem != *tended.registry_problem.borrow())
            {
                tracing::warn!(
                    mirror,
                    problem,
                    "a mirror does not follow its source in full"
                );
            }
            tended.registry_problem.replace(problem);
            drop((tended, source));
            let interval = Duration::from_millis(
                self.context.image_ref().settings.mirror_refresh_interval_ms as u64,
            );
            sleep(interval.max(LONGEST_PAUSE.min((now() - began) * PAUSE_FACTOR))).await;
        }
    }

    pub(super) async fn copy_registry(&self, source: &Source) -> Result<(), String> {
        let Some(registry) = &source.mirror.registry else {
            return Ok(());
        };
        let (tls, brokers_login) = source.security.clone()?;
        let own_login = registry.user_info.as_ref().map(|it| {
            let (user, password) = it.split_once(':').unwrap_or((it, ""));
            Login::Password {
                mechanism: Mechanism::Plain,
                user: user.into(),
                password: password.into(),
            }
        });
        let (url, login) = (
            registry
                .url
                .parse()
                .expect("it was checked when it was given"),
            own_login.or(brokers_login.filter(|_| registry.shares_login)),
        );
        let copied = self
            .context
            .node
            .registry
            .copy(SourceRegistry {
                mirror: source.mirror.name.clone(),
                url,
                tls,
                login,
            })
            .await;
        copied.map_err(|it| format!("not all schemas are copied: {it}"))
    }
}
