//! Copies another registry, with its ids, through its REST API. Nothing is ever deleted for good here, since records that
//! have been copied may need it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use reqwest::{Client, StatusCode, Url};
use ringlane_common::security::tls::ClientTls;
use ringlane_common::security::{Login, endpoint};
use ringlane_registry::api::{Answer, Refusal, Unrestricted, subject_path};
use ringlane_registry::{Change, Config, Version};
use ringlane_runtime::now;
use rustls::ClientConfig;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::Service;
use super::service::context;
use crate::audit::Actor;

/// Room for the names of several hundred thousand subjects.
const MAX_ANSWER_BYTES: usize = 32 << 20;
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(10);

pub struct SourceRegistry {
    pub mirror: String,
    pub url: Url,
    pub tls: Option<Arc<ClientConfig>>,
    pub login: Option<Login>,
}

enum Failure {
    /// Nothing more can be copied for now.
    Source(String),
    /// Other subjects may still be copied.
    Subject(String),
}

struct Copy<'a> {
    service: &'a Service,
    source: &'a SourceRegistry,
    client: Client,
    /// The URL, without any login. A mirror's name would not do, since another mirror may get it.
    origin: String,
}

impl Service {
    pub(super) async fn copy(&self, source: &SourceRegistry) -> Result<(), String> {
        let client = endpoint::client_with(&source.url, || {
            source
                .tls
                .clone()
                .map_or_else(|| ClientTls::default().config(), Ok)
        })?;
        self.replica.catch_up(now() + CATCH_UP_TIMEOUT).await?;
        let (Failure::Source(problem) | Failure::Subject(problem)) = match (Copy {
            service: self,
            source,
            client,
            origin: source.url.origin().ascii_serialization()
                + source.url.path().trim_end_matches('/'),
        })
        .all()
        .await
        {
            Ok(()) => return Ok(()),
            Err(failure) => failure,
        };
        Err(problem)
    }
}

impl Copy<'_> {
    /// `None` if the source has no such thing.
    async fn get<T: DeserializeOwned>(&self, target: &str) -> Result<Option<T>, Failure> {
        let url = format!("{}{target}", self.source.url.as_str().trim_end_matches('/'));
        let request = match &self.source.login {
            None => self.client.get(&url),
            Some(Login::Password { user, password, .. }) => {
                self.client.get(&url).basic_auth(user, Some(password))
            }
            Some(Login::Token(tokens)) => self
                .client
                .get(&url)
                .bearer_auth(tokens.token().await.map_err(Failure::Source)?),
        };
        match endpoint::send(request, MAX_ANSWER_BYTES)
            .await
            .map_err(|it| Failure::Source(format!("cannot fetch {url}: {it}")))?
        {
            (StatusCode::NOT_FOUND, _) => Ok(None),
            (StatusCode::OK, body) => serde_json::from_slice(&body).map(Some).map_err(|_| {
                Failure::Source(format!("{url} does not answer as a schema registry does"))
            }),
            (StatusCode::FORBIDDEN, _) => Err(Failure::Subject(format!(
                "{url} answered {}",
                StatusCode::FORBIDDEN
            ))),
            (status, _) => Err(Failure::Source(format!("{url} answered {status}"))),
        }
    }

    async fn commit(
        &self,
        decide: impl Fn(ringlane_registry::api::Context) -> Result<Vec<Change>, Refusal>,
    ) -> Result<(), Failure> {
        let (replica, actor) = (
            &self.service.replica,
            Actor::internal(format!("Mirror:{}", self.source.mirror)),
        );
        let decide = || {
            let image = replica.node.image();
            let is_following = image
                .mirrors
                .by_name
                .get(&self.source.mirror)
                .is_some_and(|it| !it.is_promoted);
            is_following
                .then_some(())
                .ok_or_else(|| Refusal::new(503, "the mirror has been promoted"))?;
            decide(context(&replica.catalog(), &Unrestricted, &image)).map(|changes| Answer {
                body: String::new(),
                changes,
            })
        };
        self.service
            .commit(&actor, decide)
            .await
            .map(drop)
            .map_err(|it| {
                if it.status() < 500 {
                    Failure::Subject(it.message)
                } else {
                    Failure::Source(it.message)
                }
            })
    }

    async fn all(&self) -> Result<(), Failure> {
        // Records are copied even if the source's registry never answers.
        self.commit(|it| Ok(Vec::from_iter(it.reservation_above(0))))
            .await?;
        let listed = self
            .get::<BTreeSet<String>>("/subjects?deleted=true")
            .await?;
        let mut left = listed
            .ok_or_else(|| Failure::Source(format!("{} has no /subjects", self.source.url)))?;
        left.extend(self.copied_subjects());

        self.config(None).await?;
        // A subject fails until those that it refers to have been copied.
        loop {
            let (sequence, mut failed) = (
                self.service.replica.catalog().state().sequence(),
                Vec::new(),
            );
            for subject in left {
                match self.subject(&subject).await {
                    Err(Failure::Subject(problem)) => failed.push((subject, problem)),
                    outcome => outcome?,
                }
            }
            match failed.first() {
                None => return Ok(()),
                Some((subject, problem))
                    if sequence == self.service.replica.catalog().state().sequence() =>
                {
                    return Err(Failure::Subject(format!(
                        "{} subject(s) are not copied in full, such as {subject:?}: {problem}",
                        failed.len()
                    )));
                }
                Some(_) => left = failed.into_iter().map(|it| it.0).collect(),
            }
        }
    }

    /// The source no longer lists one that it has deleted permanently.
    fn copied_subjects(&self) -> Vec<String> {
        let catalog = self.service.replica.catalog();
        let state = catalog.state();
        let is_copied = |subject: &&str| {
            state
                .versions(subject, false)
                .any(|it| state.is_copied_from(it.1, &self.origin))
        };
        state
            .subjects_from("")
            .filter(is_copied)
            .map(Into::into)
            .collect()
    }

    async fn subject(&self, subject: &str) -> Result<(), Failure> {
        if matches!(subject, "." | "..") {
            return Err(Failure::Subject("no URL can name it".into()));
        }
        let path = subject_path("subjects", subject);
        let all: BTreeSet<i32> = self
            .get(&format!("{path}/versions?deleted=true"))
            .await?
            .unwrap_or_default();
        let described = async |number: i32| {
            self.get::<Value>(&format!("{path}/versions/{number}?deleted=true"))
                .await
        };
        let own = |number: i32| {
            self.service
                .replica
                .catalog()
                .state()
                .version(subject, number)
        };
        // The subject may be this cluster's own, or the source may have deleted it for good and made it again.
        if let Some((number, known)) = all.iter().rev().find_map(|&it| Some((it, own(it)?)))
            && let Some(other) = described(number).await?.filter(|it| it["id"] != known.id)
        {
            return Err(Failure::Subject(format!(
                "its version {number} has the id {} here, and {} at the source",
                known.id, other["id"]
            )));
        }
        let live: BTreeSet<i32> = self
            .get(&format!("{path}/versions"))
            .await?
            .unwrap_or_default();
        for &number in all.union(&live) {
            if own(number).is_none_or(|it| it.is_deleted && live.contains(&number))
                && let Some(version) = described(number).await?
            {
                self.commit(|it| it.copy(&self.origin, subject, version.clone()))
                    .await?;
            }
        }
        self.commit(|it| {
            let state = it.catalog.state();
            let is_sources = |it: &(i32, Version)| {
                all.contains(&it.0) || state.is_copied_from(it.1, &self.origin)
            };
            let versions = Vec::from_iter(
                state
                    .versions(subject, false)
                    .filter(is_sources)
                    .map(|it| it.0)
                    .filter(|it| !live.contains(it)),
            );
            Ok(Vec::from_iter((!versions.is_empty()).then(|| {
                Change::Deletion {
                    subject: subject.into(),
                    versions,
                    is_permanent: false,
                }
            })))
        })
        .await?;
        self.config(Some(subject)).await
    }

    async fn config(&self, subject: Option<&str>) -> Result<(), Failure> {
        let found = self
            .get::<Value>(&subject.map_or("/config".into(), |it| subject_path("config", it)))
            .await?;
        let config = found.map(|it| Config {
            level: serde_json::from_value(it["compatibilityLevel"].clone()).ok(),
            normalize: it["normalize"].as_bool(),
        });
        self.commit(|it| {
            Ok(Vec::from_iter(
                (it.catalog.state().own_config(subject) != config).then(|| Change::Config {
                    subject: subject.map(Into::into),
                    config,
                }),
            ))
        })
        .await
    }
}
