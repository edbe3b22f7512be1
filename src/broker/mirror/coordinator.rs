//! The work that one node does for all mirrors: it carries out commands, and follows each source's topics, groups and
//! ACLs. It keeps nothing that another node would need, and two may do it at once for a while.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::join_all;
use regex::Regex;
use ringlane_metadata::{Image, Topic};
use ringlane_protocol::messages::*;
use ringlane_protocol::{ApiError, ErrorCode, TopicIdPartition};
use ringlane_runtime::{Gate, now, sleep, spawn, timeout};
use ringlane_schema::cluster::{MirrorRemovalT, MirrorSourceT, MirrorState, MirrorT, PutMirrorT};

use super::schemas::checked_registry;
use super::source::Source;
use super::steps::Step;
use crate::controller::{ControllerRequest, check_topic_name};
use crate::shard::{ShardClient, ShardContext};

pub(super) const CALL_TIMEOUT: Duration = Duration::from_secs(5);
const CONTROLLER_TIMEOUT: Duration = Duration::from_secs(10);
/// How long `create` waits for the first refresh, so that its topics exist when it returns.
const FIRST_REFRESH_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_ADDRESSES: usize = 100;
/// For a regular expression, an address, a user and a password each.
const MAX_TEXT_BYTES: usize = 16 << 10;
/// Several times the largest bundle of public roots.
const MAX_PEM_BYTES: usize = 1 << 20;

pub(super) fn refusal(problem: impl ToString) -> ApiError {
    ApiError::new(ErrorCode::INVALID_REQUEST, problem)
}

/// Matches whole names. Without an expression, all of them.
pub(super) fn pattern(expression: &Option<String>) -> Result<Regex, regex::Error> {
    let expression = expression.as_deref().unwrap_or("(?s).*");
    // By itself first, so that an error shows it as it was typed.
    Regex::new(expression).and_then(|_| Regex::new(&format!("^(?:{expression})$")))
}

/// What the last refresh of a mirror found.
#[derive(Clone, Default)]
pub(super) struct Findings {
    pub refreshed_at: Option<Instant>,
    pub problems: Vec<String>,
    /// By name, why a topic of the source is not copied, or not followed in full.
    pub topic_problems: BTreeMap<String, String>,
    /// Each topic of the source has been looked at.
    pub has_all_topics: bool,
    pub groups: usize,
    pub missing_users: Vec<String>,
}

/// One mirror, as the coordinating node works on it.
pub(super) struct Tended {
    pub source: RefCell<Rc<Source>>,
    pub findings: RefCell<Findings>,
    /// Why the last copy of the source's schema registry was not complete.
    pub registry_problem: RefCell<Option<String>>,
    /// Held during a refresh, so that none writes older offsets over those of a promotion.
    pub gate: Gate,
}

pub(super) struct Coordinator {
    pub context: Rc<ShardContext>,
    pub client: ShardClient,
    tended: RefCell<BTreeMap<String, Rc<Tended>>>,
}

impl Coordinator {
    pub fn new(context: Rc<ShardContext>, client: ShardClient) -> Rc<Self> {
        Rc::new(Self {
            context,
            client,
            tended: RefCell::default(),
        })
    }

    /// Starts to refresh each mirror that is new to this node.
    pub fn reconcile(self: &Rc<Self>, image: &Image) {
        if image.mirror_coordinator() == Some(image.node_id) {
            image
                .mirrors
                .by_name
                .values()
                .filter(|it| !it.is_promoted)
                .for_each(|it| drop(self.tend(it)));
        }
    }

    pub fn tend(self: &Rc<Self>, mirror: &Arc<MirrorT>) -> (Rc<Tended>, Rc<Source>) {
        let mut is_new = false;
        let new = || {
            is_new = true;
            Rc::new(Tended {
                source: RefCell::new(Source::new(&self.context, mirror.clone())),
                findings: RefCell::default(),
                registry_problem: RefCell::default(),
                gate: Gate::default(),
            })
        };
        let tended = self
            .tended
            .borrow_mut()
            .entry(mirror.name.clone())
            .or_insert_with(new)
            .clone();
        if is_new {
            spawn(self.clone().refresh_while_coordinating(mirror.name.clone()));
            spawn(
                self.clone()
                    .follow_registry(mirror.name.clone(), Rc::downgrade(&tended)),
            );
        } else if tended.source.borrow().mirror != *mirror {
            tended
                .source
                .replace(Source::new(&self.context, mirror.clone()));
        }
        let source = tended.source.borrow().clone();
        (tended, source)
    }

    async fn refresh_while_coordinating(self: Rc<Self>, name: String) {
        loop {
            let image = self.context.image();
            let is_due =
                image.mirror_coordinator() == Some(image.node_id) && !self.context.is_stopping();
            let Some(mirror) = image
                .mirrors
                .by_name
                .get(&name)
                .filter(|it| is_due && !it.is_promoted)
            else {
                return drop(self.tended.borrow_mut().remove(&name));
            };
            let (tended, source) = self.tend(mirror);
            let guard = tended.gate.enter().await;
            self.refresh(&tended, &source).await;
            drop(guard);
            sleep(Duration::from_millis(
                image.settings.mirror_refresh_interval_ms as u64,
            ))
            .await;
        }
    }

    /// ACLs come first, so that a new topic is never open to someone whom the source denies.
    pub async fn refresh(&self, tended: &Tended, source: &Source) {
        let mut found = Findings::default();
        match source.metadata(None).await {
            Ok(metadata) => {
                let acls = self.follow_acls(source, &mut found).await;
                let topics = match acls {
                    Ok(()) => self.follow_topics(source, &metadata, &mut found).await,
                    Err(_) => Err("new topics and settings wait for the ACLs".into()),
                };
                let offsets = async {
                    self.copy_offsets(source, &self.source_groups(source).await?, None)
                        .await
                }
                .await;
                found.has_all_topics = topics.is_ok();
                found.groups = *offsets.as_ref().unwrap_or(&0);
                found.problems.extend(
                    [acls.err(), topics.err(), offsets.err()]
                        .into_iter()
                        .flatten(),
                );
                found.refreshed_at = Some(now());
            }
            Err(problem) => {
                found = Findings {
                    problems: vec![problem],
                    has_all_topics: false,
                    ..tended.findings.borrow().clone()
                }
            }
        }
        let (before, mirror) = (tended.findings.replace(found.clone()), &source.mirror.name);
        for problem in found
            .problems
            .iter()
            .filter(|it| !before.problems.contains(it))
        {
            tracing::warn!(
                mirror,
                problem,
                "a mirror does not follow its source in full"
            );
        }
        for (topic, problem) in found
            .topic_problems
            .iter()
            .filter(|(name, it)| before.topic_problems.get(*name) != Some(it))
        {
            tracing::warn!(mirror, topic, problem, "a mirror does not follow a topic");
        }
    }

    pub async fn ask_controller(&self, request: ControllerRequest) -> Result<(), ApiError> {
        self.context
            .request(request, CONTROLLER_TIMEOUT)
            .await
            .map(drop)
    }

    /// The answers of the present leaders of the topics' partitions.
    pub async fn ask_leaders(
        &self,
        step: Step,
        topics: &[&Arc<Topic>],
        producer_ids: Vec<i64>,
    ) -> BTreeMap<TopicIdPartition, MirrorPartition> {
        let request = MirrorStepRequest {
            step: step as i8,
            topic_ids: topics.iter().map(|it| it.id).collect(),
            producer_ids,
        };
        let leaders = BTreeSet::from_iter(
            topics
                .iter()
                .flat_map(|it| &it.partitions)
                .filter_map(|it| it.leader),
        );
        let answers = join_all(
            leaders
                .into_iter()
                .map(|node| self.client.call(node, &request, CALL_TIMEOUT)),
        )
        .await;
        let image = self.context.image();
        let keyed = |it: MirrorPartition| {
            (
                TopicIdPartition {
                    topic_id: it.topic_id,
                    partition: it.partition,
                },
                it,
            )
        };
        let is_current = |(key, it): &(TopicIdPartition, MirrorPartition)| {
            image
                .partition(*key)
                .is_some_and(|known| known.leader_epoch.0 <= it.leader_epoch)
        };
        answers
            .into_iter()
            .flatten()
            .flat_map(|it| it.partitions)
            .map(keyed)
            .filter(is_current)
            .collect()
    }

    fn mirror(&self, name: &str) -> Result<Arc<MirrorT>, ApiError> {
        let found = self.context.image_ref().mirrors.by_name.get(name).cloned();
        found.ok_or_else(|| refusal(format!("There is no mirror {name:?}.")))
    }

    pub async fn alter(self: &Rc<Self>, request: AlterMirrorRequest) -> AlterMirrorResponse {
        let outcome = async {
            match request.action {
                CREATE_MIRROR => self.put(request, None).await,
                CHANGE_MIRROR => {
                    self.put(request.clone(), Some(self.mirror(&request.name)?))
                        .await
                }
                PROMOTE_MIRROR => {
                    self.promote(&self.mirror(&request.name)?, &request.topics, request.force)
                        .await
                }
                DELETE_MIRROR => {
                    self.delete(&self.mirror(&request.name)?, request.force)
                        .await
                }
                action => Err(refusal(format!("Action {action} is unknown."))),
            }
        };
        let failed = |ApiError { code, message }| AlterMirrorResponse {
            error_code: code,
            error_message: message,
            ..Default::default()
        };
        outcome.await.unwrap_or_else(failed)
    }

    async fn delete(
        self: &Rc<Self>,
        mirror: &Arc<MirrorT>,
        force: bool,
    ) -> Result<AlterMirrorResponse, ApiError> {
        let response = match force {
            true => self.promote(mirror, &[], true).await?,
            false => AlterMirrorResponse::default(),
        };
        if response.waiting_for.is_none() {
            self.ask_controller(ControllerRequest::MirrorRemoval(Box::new(MirrorRemovalT {
                name: mirror.name.clone(),
            })))
            .await?;
        }
        Ok(response)
    }

    /// Creates a mirror, or changes `before`.
    async fn put(
        self: &Rc<Self>,
        request: AlterMirrorRequest,
        before: Option<Arc<MirrorT>>,
    ) -> Result<AlterMirrorResponse, ApiError> {
        if before.is_none() && self.mirror(&request.name).is_ok() {
            return Err(refusal(format!("Mirror {} already exists.", request.name)));
        }
        let mut mirror = changed(before.as_deref(), request)?;
        if before.as_ref().is_none_or(|it| it.source != mirror.source) {
            let source = Source::new(&self.context, Arc::new(mirror.clone()));
            let metadata = source
                .metadata(Some(Vec::new()))
                .await
                .map_err(|it| refusal(format!("The source cannot be used: {it}.")))?;
            mirror.source_cluster_id = metadata.cluster_id.unwrap_or_default();
            if *mirror.source_cluster_id == *self.context.image_ref().cluster_id {
                return Err(refusal("The source is this cluster."));
            }
            let reached = join_all(source.brokers().into_iter().map(|it| source.connect(it))).await;
            if let Some(Err(problem)) = reached
                .first()
                .filter(|_| reached.iter().all(Result::is_err))
            {
                return Err(refusal(format!(
                    "The source cannot be used at the addresses that its brokers advertise: {problem}."
                )));
            }
        }
        let name = mirror.name.clone();
        self.ask_controller(ControllerRequest::PutMirror(Box::new(PutMirrorT {
            mirror: Box::new(mirror),
            is_new: before.is_none(),
        })))
        .await?;
        let (tended, _) = self.tend(&self.mirror(&name)?);
        let refreshed = async {
            while tended.findings.borrow().refreshed_at.is_none() {
                sleep(Duration::from_millis(20)).await;
            }
        };
        if before.is_none() {
            timeout(FIRST_REFRESH_TIMEOUT, refreshed).await;
        }
        Ok(AlterMirrorResponse::default())
    }

    pub async fn describe(
        &self,
        DescribeMirrorsRequest { name }: DescribeMirrorsRequest,
    ) -> DescribeMirrorsResponse {
        let image = self.context.image();
        if let Some(Err(ApiError { code, message })) = name.as_ref().map(|it| self.mirror(it)) {
            return DescribeMirrorsResponse {
                error_code: code,
                error_message: message,
                mirrors: Vec::new(),
            };
        }
        let named = image
            .mirrors
            .by_name
            .values()
            .filter(|it| name.as_ref().is_none_or(|name| *name == it.name));
        DescribeMirrorsResponse {
            mirrors: join_all(named.map(|it| self.describe_one(&image, it))).await,
            ..Default::default()
        }
    }

    async fn describe_one(&self, image: &Image, mirror: &MirrorT) -> DescribedMirror {
        let tended = self
            .tended
            .borrow()
            .get(&mirror.name)
            .filter(|_| !mirror.is_promoted)
            .cloned();
        let (mut found, own) = (
            tended
                .map(|it| {
                    let mut found = it.findings.borrow().clone();
                    found.problems.extend(it.registry_problem.borrow().clone());
                    found
                })
                .unwrap_or_default(),
            image.topics_of_mirror(&mirror.name),
        );
        let unpromoted = Vec::from_iter(
            own.iter()
                .filter(|(_, it)| it.state != MirrorState::Promoted)
                .map(|(it, _)| *it),
        );
        let mut statuses = self
            .ask_leaders(Step::Status, &unpromoted, Vec::new())
            .await;
        let mut topics = Vec::new();
        for (topic, mirrored) in own {
            let partitions = topic
                .partitions
                .iter()
                .filter(|_| mirrored.state != MirrorState::Promoted)
                .map(|it| {
                    let problem = if it.leader.is_some() {
                        "its leader here does not answer"
                    } else {
                        "it has no leader here"
                    };
                    statuses
                        .remove(&it.key())
                        .unwrap_or_else(|| MirrorPartition {
                            partition: it.index,
                            problem: Some(problem.into()),
                            ..Default::default()
                        })
                });
            let state = match mirrored.state {
                MirrorState::Following => "following",
                MirrorState::Sealing => "promoting",
                _ => "promoted",
            };
            topics.push(DescribedMirrorTopic {
                name: topic.name.to_string(),
                state: state.into(),
                problem: found.topic_problems.remove(&*topic.name),
                partitions: partitions.collect(),
            });
        }
        let refused = |(name, problem)| DescribedMirrorTopic {
            name,
            state: "refused".into(),
            problem: Some(problem),
            partitions: Vec::new(),
        };
        topics.extend(found.topic_problems.into_iter().map(refused));
        let source = &mirror.source;
        DescribedMirror {
            name: mirror.name.clone(),
            bootstrap: source.bootstrap.clone(),
            source_cluster_id: mirror.source_cluster_id.clone(),
            security_protocol: [["PLAINTEXT", "SSL"], ["SASL_PLAINTEXT", "SASL_SSL"]]
                [usize::from(source.mechanism.is_some())][usize::from(source.has_tls)]
            .into(),
            user: source.user.clone(),
            topic_pattern: mirror.topics.clone(),
            group_pattern: mirror.groups.clone(),
            throttle: mirror.throttle,
            is_promoted: mirror.is_promoted,
            refreshed_ago_ms: found
                .refreshed_at
                .map_or(-1, |it| (now() - it).as_millis() as i64),
            groups: found.groups as i32,
            problems: found.problems,
            missing_users: found.missing_users,
            topics,
        }
    }
}

/// The mirror that a request asks for, if it is within the limits.
fn changed(before: Option<&MirrorT>, mut request: AlterMirrorRequest) -> Result<MirrorT, ApiError> {
    check_topic_name(&request.name)
        .map_err(|it| refusal(it.to_string().replace("topic", "mirror")))?;
    let mut mirror = before.cloned().unwrap_or(MirrorT {
        name: request.name,
        throttle: i64::MAX,
        ..Default::default()
    });
    let has_new_address = request
        .bootstrap
        .iter()
        .any(|it| !mirror.source.bootstrap.contains(it));
    if has_new_address && request.security.is_empty() && mirror.source.mechanism.is_some() {
        return Err(refusal(
            "The stored password or token is not sent to a new address: give --source-config again.",
        ));
    }
    if let Some(registry) = request.registry.pop() {
        mirror.registry = checked_registry(registry, !request.security.is_empty())?;
    }
    if let Some(MirrorSecurity {
        has_tls,
        checks_name,
        authorities,
        certificate,
        key,
        mechanism,
        user,
        password,
        token_url,
        token_scope,
        token_authorities,
        extensions,
    }) = request.security.pop()
    {
        let bootstrap = std::mem::take(&mut mirror.source.bootstrap);
        *mirror.source = MirrorSourceT {
            bootstrap,
            has_tls,
            checks_name,
            authorities,
            certificate,
            key,
            mechanism,
            user,
            password,
            token_url,
            token_scope,
            token_authorities,
            extensions: Some(extensions),
        };
    }
    if !request.bootstrap.is_empty() {
        mirror.source.bootstrap = request.bootstrap;
    }
    (mirror.topics, mirror.groups) = (
        request.topic_pattern.or(mirror.topics),
        request.group_pattern.or(mirror.groups),
    );
    mirror.throttle = if request.throttle < 0 {
        mirror.throttle
    } else {
        request.throttle
    };
    let source = &mirror.source;
    let has_long_text = [
        &mirror.topics,
        &mirror.groups,
        &source.mechanism,
        &source.user,
        &source.password,
        &source.token_url,
        &source.token_scope,
        &source.extensions.as_ref().map(|it| it.join(",")),
    ]
    .into_iter()
    .flatten()
    .chain(&source.bootstrap)
    .any(|it| it.len() > MAX_TEXT_BYTES);
    if !(1..=MAX_ADDRESSES).contains(&source.bootstrap.len()) {
        return Err(refusal(format!(
            "A source needs 1 to {MAX_ADDRESSES} addresses."
        )));
    } else if mirror.throttle == 0 {
        return Err(refusal("The throttle must be above 0."));
    } else if has_long_text {
        return Err(refusal(format!(
            "An expression, an address, a user and a password may each have {MAX_TEXT_BYTES} bytes."
        )));
    } else if [
        &source.authorities,
        &source.certificate,
        &source.key,
        &source.token_authorities,
    ]
    .into_iter()
    .flatten()
    .any(|it| it.len() > MAX_PEM_BYTES)
    {
        return Err(refusal(format!(
            "Certificates and keys may have {MAX_PEM_BYTES} bytes."
        )));
    }
    for (flag, expression) in [("--topics", &mirror.topics), ("--groups", &mirror.groups)] {
        let last_line = |error: regex::Error| {
            error
                .to_string()
                .lines()
                .last()
                .unwrap_or_default()
                .replace("error: ", "")
        };
        pattern(expression).map_err(|error| {
            refusal(format!(
                "{flag} is not a regular expression, such as 'orders|logs-.*': {}.",
                last_line(error)
            ))
        })?;
    }
    Ok(mirror)
}
